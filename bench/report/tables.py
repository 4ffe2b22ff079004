"""Turns the records of run.py into tables."""

import statistics
from collections.abc import Callable
from typing import Any

from markup import Table, markdown_table

Results = dict[str, Any]
Records = dict[str, dict[str, Any]]  # by section: run, host, status, seconds and, if measured, results

GIB = 1 << 30
FLOOR = "cuBLAS products alone"


def row(label: str, values: list[float], form: str) -> list[str]:
    return [label, *map(form.format, values)]


def ratios(above: list[float], below: list[float]) -> list[float]:
    return [a / b for a, b in zip(above, below, strict=True)]


def prefill_series(name: str, records: Records) -> dict[str, list[float]]:
    """Milliseconds: idem's, then its peers'."""
    results, peer = records[name]["results"], records.get("transformers", {})
    series = {FLOOR if side == "floor" else side: ms for side, ms in results["ms"].items()}
    theirs = peer.get("results", {})
    if name == "prefill-9b" and all(theirs.get(key) == results[key] for key in ("shape", "tokens")):
        label = "transformers + FLA" if "triton" in theirs["setup"] else "transformers"
        series[label if peer["run"] == records[name]["run"] else f"{label} (another run)"] = theirs["ms"]
    return series


def prefill_table(name: str, records: Records) -> Table:
    tokens, series = records[name]["results"]["tokens"], prefill_series(name, records)
    ours = series["idem"]
    table = [
        row("Tokens", tokens, "{}"),
        row("idem, tokens/s", ratios([1e3 * n for n in tokens], ours), "{:,.0f}"),
    ]
    table += [
        row(f"{side}, ms", ms, "{:.1f}") for side, ms in series.items() if not side.startswith("transformers")
    ]
    for side, ms in series.items():
        if side == FLOOR:
            table.append(row("idem's time over the products'", ratios(ours, ms), "{:.2f}x"))
        elif side != "idem":
            table.append(row(f"idem's speed against {side}", ratios(ms, ours), "{:.2f}x"))
    return table


def transformers_table(results: Results) -> Table:
    return [row("Tokens", results["tokens"], "{}"), row("transformers, ms", results["ms"], "{:.1f}")]


def quantized_table(results: Results) -> Table:
    plan, parts = results["plan"], {"weight": "Weights", "kv": "KV", "state": "State", "scratch": "Scratch"}
    return [
        [f"{results['shape'].upper()} shape, Q4_K_M, `{plan['math']}` math", f"{results['tokens']} tokens"],
        row("ms", [results["ms"]], "{:.1f}"),
        row("Tokens/s", [1e3 * results["tokens"] / results["ms"]], "{:,.0f}"),
        *(row(f"{label}, GiB", [plan[f"{key}_bytes"] / GIB], "{:.2f}") for key, label in parts.items()),
    ]


def bandwidth_shares(results: Results) -> list[float]:
    steps = zip(results["bytes"], results["tokens_per_s"], strict=True)
    return [n_bytes * speed / results["copy_bytes_per_s"] for n_bytes, speed in steps]


def decode_table(results: Results) -> Table:
    return [
        row("Context, tokens", results["tokens"], "{}"),
        row("Tokens/s", results["tokens_per_s"], "{:.1f}"),
        row("Weights, KV and state read for a token, GB", [n / 1e9 for n in results["bytes"]], "{:.2f}"),
        row(
            f"Share of the copy bandwidth, {results['copy_bytes_per_s'] / 1e9:,.0f} GB/s",
            bandwidth_shares(results),
            "{:.1%}",
        ),
    ]


def load_table(results: Results) -> Table:
    seconds = results["seconds"]
    title = f"{results['shape'].upper()} shape, {results['bytes'] / 1e9:.1f} GB of safetensors"
    figures = [statistics.median(seconds), min(seconds), max(seconds)]
    return [[title, "Median", "Least", "Most"], row("Start, load and score two tokens, s", figures, "{:.2f}")]


def kernel_table(results: Results) -> Table:
    return list(results["table"])


def selection_speeds(results: Results) -> list[float]:
    us = results["us"]
    return ratios([a + b for a, b in zip(us["scores"], us["topk"], strict=True)], us["idem"])


def selection_table(results: Results) -> Table:
    labels = {"idem": "idem", "scores": "PyTorch's f32 scores", "topk": "`torch.topk`"}
    return [
        row(f"{results['queries']} queries: context", results["tokens"], "{}"),
        *(row(f"{label}, microseconds", results["us"][key], "{:.0f}") for key, label in labels.items()),
        row("Speed against the two together", selection_speeds(results), "{:.2f}x"),
    ]


def experts_table(results: Results) -> Table:
    table = [row("Microseconds (speed against PyTorch)", results["tokens"], "{} tokens")]
    for name, layer in results["us"].items():
        for types, us in layer["idem"].items():
            cells = (
                f"{ours:.0f} ({theirs / ours:.2f})" for ours, theirs in zip(us, layer["peer"], strict=True)
            )
            table.append([f"{name}: idem, {types}", *cells])
        table.append(row(f"{name}: `torch._grouped_mm`, BF16", layer["peer"], "{:.0f}"))
    return table


def median_steps(results: Results) -> dict[tuple[int, int], Results]:
    """By the cached and the new tokens: of equal steps, the one of the median time."""
    groups: dict[tuple[int, int], list[Results]] = {}
    for step in results["steps"]:
        groups.setdefault((step["context"], step["tokens"]), []).append(step)
    return {key: sorted(steps, key=lambda step: step["ms"])[len(steps) // 2] for key, steps in groups.items()}


def long_prompts_table(results: Results) -> Table:
    steps = list(median_steps(results).values())
    return [
        [
            "Tokens",
            *(f"{s['tokens']} after {s['context']}" if s["context"] else str(s["tokens"]) for s in steps),
        ],
        row("Taken from the cache", [s["cached_tokens"] for s in steps], "{}"),
        row("To the first token, ms", [s["ms"] for s in steps], "{:,.1f}"),
        row("New tokens/s", [1e3 * s["tokens"] / s["ms"] for s in steps], "{:,.0f}"),
        [
            "Then decode, tokens/s",
            *("" if s["context"] else f"{s['decode_tokens_per_s']:.1f}" for s in steps),
        ],
    ]


def phase_speed(phase: Results) -> float:
    return float(1e3 * phase["tokens"] / phase["ms"])


def offload_table(results: Results) -> Table:
    runs = results["runs"]

    def streamed(label: str, phase: str, figure: Callable[[Results], float], form: str) -> list[str]:
        phases = [run["timed"][phase] for run in runs]
        return [label, *(form.format(figure(p)) if p["uses"] and p["bytes"] else "" for p in phases)]

    def bus_limit(phase: Results) -> float:
        return float(phase["tokens"] * results["bus_bytes_per_s"] / phase["bytes"])

    table = [
        ["`--gpu-memory`", f"{results['budget_bytes'] / GIB:g} GiB", "not given"],
        row("Peak by the driver's count, GiB", [run["peak_bytes"] / GIB for run in runs], "{:.2f}"),
        row("Pinned on the host, GiB", [run["streamed_bytes"] / GIB for run in runs], "{:.2f}"),
        [
            "Cached experts of each layer",
            *(str(run["cached_experts"]) if run["streamed_bytes"] else "all" for run in runs),
        ],
        row("Chunk", [run["chunk"] for run in runs], "{}"),
        row("Loading, s", [run["load_seconds"] for run in runs], "{:.1f}"),
    ]
    for phase, form in {"prefill": "{:,.0f}", "decode": "{:.1f}"}.items():
        phases = [run["timed"][phase] for run in runs]
        table += [
            row(f"{phase.title()} of {phases[0]['tokens']}, tokens/s", list(map(phase_speed, phases)), form),
            streamed("The bus's limit for it, tokens/s", phase, bus_limit, form),
            streamed("Its hit rate", phase, lambda p: p["hits"] / p["uses"], "{:.1%}"),
        ]
    short = [run["short"]["prefill"] for run in runs]
    table.append(row(f"A prompt of {short[0]['tokens']}, ms", [phase["ms"] for phase in short], "{:.0f}"))
    return [*table, ["Digest of the logits", *(f"`{run['digest']}`" for run in runs)]]


# In the order in which they run. None stands for prefill_table, which joins sections.
SECTIONS: dict[str, Callable[[Results], Table] | None] = {
    "prefill-9b": None,
    "prefill-27b": None,
    "portable": None,
    "prefill-q4": quantized_table,
    "decode": decode_table,
    "load": load_table,
    "transformers": transformers_table,
    "products": kernel_table,
    "attention": kernel_table,
    "gdn": kernel_table,
    "quantized": kernel_table,
    "selection": selection_table,
    "experts": experts_table,
    "prefill-moe": long_prompts_table,
    "prefill-next": long_prompts_table,
    "offload": offload_table,
    "flashqla": kernel_table,
}


def section_text(name: str, records: Records) -> str:
    record, make_table = records[name], SECTIONS[name]
    if "results" not in record:
        return f"## {name}\n\nNot measured: {record['status']}.\n"
    results = record["results"]
    table = markdown_table(make_table(results) if make_table else prefill_table(name, records))
    notes = results.get("setup", {}) | record["host"] | {"started, UTC": record["run"]}
    return f"## {name}\n\n{table}\n" + "; ".join(f"{key}: {value}" for key, value in notes.items()) + ".\n"
