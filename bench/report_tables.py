"""Turns the records of report.py into tables, and judges them against the targets."""

import re
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from markup import Table, markdown_table, table_rows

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
    stages = dict.fromkeys(name for step in steps for name in step["stages"])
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
        *(
            row(f"Stage `{name}`, ms", [s["stages"].get(name, 0) for s in steps], "{:,.1f}")
            for name in stages
        ),
    ]


def phase_speed(phase: Results) -> float:
    return float(1e3 * phase["tokens"] / phase["ms"])


def streaming_table(results: Results) -> Table:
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
    "streaming": streaming_table,
    "llama.cpp": None,
    "flashqla": kernel_table,
}


def section_text(name: str, records: Records, old_text: str = "") -> str:
    """Only results replace a table that the page has."""
    record, make_table = records.get(name), SECTIONS[name]
    if not record:
        return old_text
    if "results" not in record:
        return old_text if table_rows(old_text) else f"Not measured: {record['status']}.\n"
    results = record["results"]
    text = markdown_table(make_table(results) if make_table else prefill_table(name, records))
    if "setup" in results:
        text += "\n" + "; ".join(f"{key}: {value}" for key, value in results["setup"].items()) + ".\n"
    return text


def runs_table(records: Records, old_text: str) -> Table:
    runs: dict[tuple[str, str], list[str]] = {}
    for names, run, host in table_rows(old_text):
        if kept := [name for name in names.split(", ") if "results" not in records.get(name.strip("`"), {})]:
            runs[run, host] = kept
    for name, record in records.items():
        if "results" in record:
            host = "; ".join(f"{key}: {value}" for key, value in record["host"].items())
            runs.setdefault((record["run"], host), []).append(f"`{name}`")
    return [["Sections", "Started, UTC", "Host"], *([", ".join(names), *run] for run, names in runs.items())]


class Bar(NamedTuple):
    what: str
    section: str
    figure: Callable[[Results], float]
    at_most: bool
    target: float
    form: str = "{:.2f}x"


def time_over_floor(n_tokens: int, results: Results) -> float:
    return ratios(results["ms"]["idem"], results["ms"]["floor"])[results["tokens"].index(n_tokens)]


def bandwidth_share(context: int, results: Results) -> float:
    return bandwidth_shares(results)[results["tokens"].index(context)]


def product_summary(label: str, results: Results) -> float:
    return float(re.findall(rf"{label}: ([\d.]+)", results["table"][-1][0])[0])


def kernel_speed(n_tokens: int, results: Results) -> float:
    return float(results["table"][-1][results["table"][0].index(str(n_tokens))])


def floor_bar(what: str, section: str, n_tokens: int, target: float) -> Bar:
    what = f"{what}, {n_tokens} tokens: time over the cuBLAS products'"
    return Bar(what, section, partial(time_over_floor, n_tokens), True, target)


def kernel_bar(what: str, section: str, peer: str, n_tokens: int, target: float) -> Bar:
    what = f"{what}, {n_tokens} tokens: speed against {peer}"
    return Bar(what, section, partial(kernel_speed, n_tokens), False, target)


def decode_bar(context: int, target: float) -> Bar:
    what = f"Decode, 9B, context of {context}: share of the copy bandwidth"
    return Bar(what, "decode", partial(bandwidth_share, context), False, target, "{:.1%}")


def product_bar(label: str, target: float) -> Bar:
    what = f"Products, speed against cuBLAS: {label.lower()}"
    return Bar(what, "products", partial(product_summary, label), False, target)


def selection_bar(context: int) -> Bar:
    what = f"QSA scores and selection, context of {context}: speed against PyTorch"
    return Bar(what, "selection", lambda r: selection_speeds(r)[r["tokens"].index(context)], False, 4)


def prompt_speed(n_tokens: int, results: Results) -> float:
    return float(1e3 * n_tokens / median_steps(results)[0, n_tokens]["ms"])


def long_prompt_bar(model: str, section: str, target: float) -> Bar:
    what = f"Prefill, {model}, 32768 tokens: tokens/s"
    return Bar(what, section, partial(prompt_speed, 32768), False, target, "{:,.0f}")


BARS = [
    *(
        floor_bar(f"Prefill, {shape.upper()}", f"prefill-{shape}", n_tokens, target)
        for shape in ("9b", "27b")
        for n_tokens, target in {128: 1.5, 1024: 1.25, 4096: 1.25, 16384: 1.25}.items()
    ),
    floor_bar("Portable kernels, 9B", "portable", 4096, 2.2),
    Bar(
        "Prefill, 27B in Q4_K_M, 4096 tokens: tokens/s",
        "prefill-q4",
        lambda results: 1e3 * results["tokens"] / results["ms"],
        False,
        9000,
        "{:,.0f}",
    ),
    Bar(
        "The same: memory beyond weights and KV",
        "prefill-q4",
        lambda results: (results["plan"]["scratch_bytes"] + results["plan"]["state_bytes"]) / GIB,
        True,
        4,
        "{:.2f} GiB",
    ),
    product_bar("Geometric mean", 0.97),
    product_bar("lowest", 0.8),
    *(
        kernel_bar("Gated DeltaNet", "gdn", "FLA", n_tokens, target)
        for n_tokens, target in {64: 1, 256: 1, 2048: 2, 16384: 2, 32768: 2}.items()
    ),
    *(kernel_bar("Attention", "attention", "cuDNN", n_tokens, 0.9) for n_tokens in (4096, 32768)),
    decode_bar(128, 0.7),
    decode_bar(131072, 0.6),
    Bar("Loading 9B", "load", lambda results: statistics.median(results["seconds"]), True, 4, "{:.2f} s"),
    *map(selection_bar, (131072, 240000)),
    long_prompt_bar("35B-A3B in Q4_K_M", "prefill-moe", 40000),
    long_prompt_bar("Flash-Next in IQ3_S", "prefill-next", 10000),
    Bar(
        "The same, 240000 tokens: share of that speed",
        "prefill-next",
        lambda results: prompt_speed(240000, results) / prompt_speed(32768, results),
        False,
        0.7,
        "{:.1%}",
    ),
    Bar(
        "Streaming Flash-Next in 16 GiB, 32768 tokens: tokens/s",
        "streaming",
        lambda results: phase_speed(results["runs"][0]["timed"]["prefill"]),
        False,
        6000,
        "{:,.0f}",
    ),
    Bar(
        "The same: peak by the driver's count",
        "streaming",
        lambda results: results["runs"][0]["peak_bytes"] / GIB,
        True,
        16,
        "{:.2f} GiB",
    ),
    Bar(
        "The same: digests of the logits, with and without the budget",
        "streaming",
        lambda results: len({run["digest"] for run in results["runs"]}),
        True,
        1,
        "{}",
    ),
]


def bars_table(records: Records, old_text: str = "") -> Table:
    """A section without results keeps its old rows, unless their targets have changed."""
    old = {(what, target): rest for what, target, *rest in table_rows(old_text)}
    table = [["What", "Target", "Measured", "Result"]]
    for bar in BARS:
        table.append([bar.what, f"{'at most' if bar.at_most else 'at least'} {bar.form.format(bar.target)}"])
        results = records.get(bar.section, {}).get("results")
        if not results or results.get("shape") == "tiny":
            table[-1] += ({} if results else old).get((bar.what, table[-1][1]), ["", "not measured"])
            continue
        figure = bar.figure(results)
        met = figure <= bar.target if bar.at_most else figure >= bar.target
        table[-1] += [bar.form.format(figure), "met" if met else "**missed**"]
    return table
