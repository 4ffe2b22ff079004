"""Times idem and llama.cpp on the same GGUF files, in tokens/s. It needs no Python package.

  prefill   a prompt, to its first new token
  one       one sequence that generates after a prompt
  many      several sequences that generate together, each after a prompt of its own; one timed run
  requests  a prompt and its reply, timed as a whole; the figure counts the tokens of both

Prompts are random ids, and nothing is cached. Only idem's times include choosing each token. Every figure is
printed and saved as soon as it is known, and a program that fails or times out does not stop the rest.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
CASES = ["prefill", "one", "many", "requests"]
PEER = "llama.cpp"
ENGINES = ["idem", "portable", PEER]  # `portable` is idem with --kernels portable
PEER_CONTEXT_STEP = 256  # llama.cpp pads each sequence's context to this

Record = dict[str, Any]
Figures = Iterator[tuple[str, float]]  # the work, and its tokens/s


class Failure(Exception):
    pass


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def request_mix(text: str) -> tuple[int, int]:
    n_prompt, n_reply = map(positive, text.split("+"))
    return n_prompt, n_reply


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("models", type=Path, nargs="*", metavar="GGUF", help="as random_gguf.py writes them, or real ones")
    add("--idem", type=Path, default=ROOT / "build/idem", help="the executable")
    add(
        "--llama",
        type=Path,
        metavar="FOLDER",
        help="holds llama-bench and llama-batched-bench; default: PATH",
    )
    add("--device", choices=["cuda", "hip", "cpu"], default="cuda")
    add("--engines", choices=ENGINES, nargs="+", default=["idem", PEER])
    add("--cases", choices=CASES, nargs="+", default=CASES)
    add("--prefill", type=positive, nargs="+", default=[4096], metavar="N", help="prompt lengths")
    add("--one", type=request_mix, default=(512, 128), metavar="PROMPT+STEPS")
    add("--many", type=request_mix, default=(1024, 64), metavar="PROMPT+STEPS")
    add("--sequences", type=positive, nargs="+", default=[8, 32, 128], metavar="N", help="for `many`")
    mixes = [(512, 512), (4096, 256), (32768, 512)]
    add("--requests", type=request_mix, nargs="+", default=mixes, metavar="PROMPT+REPLY")
    add("--repeat", type=positive, default=3, help="timed runs after a warm-up; the median counts")
    add("--threads", type=positive, default=len(os.sched_getaffinity(0)))
    add("--timeout", type=positive, default=180, help="seconds for one program")
    add("--earlier", type=Path, nargs="+", default=[], metavar="JSON", help="results to start the table from")
    add("--json", type=Path, help="where the results go")
    add("--markdown", type=Path, help="where the table goes, besides standard output")
    args = parser.parse_args()
    for path in [*args.models, *args.earlier]:
        if not path.is_file():
            parser.error(f"{path} is not a file")
    if not args.models and not args.earlier:
        parser.error("give a GGUF file, or --earlier")
    return args


def commas(values: list[int]) -> str:
    return ",".join(map(str, values))


def prefill_name(n_prompt: int) -> str:
    return f"Prefill of {n_prompt}"


def decode_name(n_sequences: int, n_prompt: int) -> str:
    return f"Generating after {n_prompt}, {n_sequences} sequence{'s' if n_sequences > 1 else ''}"


def request_name(n_prompt: int, n_reply: int) -> str:
    return f"Whole request, {n_prompt} + {n_reply}"


class Engine:
    def __init__(self, name: str, model: Path, args: argparse.Namespace) -> None:
        self.name, self.model, self.args = name, model, args
        self.command = ""  # the last one
        self.details: Record = {}  # its last line

    def run(self, *words: object) -> Iterator[Record]:
        """Yields each line of the program's output that is a JSON object, as it comes."""
        command = [str(word) for word in words]
        self.command = shlex.join(Path(w).name if w in (command[0], str(self.model)) else w for w in command)
        n_lines, deadline = 0, time.monotonic() + self.args.timeout
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, errors="replace") as process:
                timer = threading.Timer(self.args.timeout, process.kill)
                timer.start()
                try:
                    for line in process.stdout or ():
                        if line.startswith("{"):
                            self.details = json.loads(line.rstrip(",\n"))
                            n_lines += 1
                            yield self.details
                    process.wait()
                finally:
                    timer.cancel()
                    process.kill()
            if process.returncode or not n_lines:
                log.seek(0)
                cause = "timed out" if time.monotonic() > deadline else f"ended with {process.returncode}"
                raise Failure(f"`{self.command}` {cause} after {n_lines} results:\n{log.read()[-1500:]}")


class Idem(Engine):
    def bench(self, prompts: list[int], n_steps: int, *options: object) -> Iterator[Record]:
        args, kernels = self.args, "portable" if self.name == "portable" else "auto"
        common = ["-m", self.model, "--device", args.device, "--kernels", kernels, "--threads", args.threads]
        work = ["--prompt", commas(prompts), "--generate", n_steps, *(options or ["--repeat", args.repeat])]
        return self.run(args.idem.resolve(), "bench", *common, *work, "--json")

    def prefill(self) -> Figures:
        for row in self.bench(self.args.prefill, 0):
            yield prefill_name(row["prompt_tokens"]), 1e3 * row["prompt_tokens"] / row["prefill_ms"]

    def one(self) -> Figures:
        n_prompt, n_steps = self.args.one
        for row in self.bench([n_prompt], n_steps):
            yield decode_name(1, n_prompt), row["decode_tokens_per_s"]

    def many(self) -> Figures:
        n_prompt, n_steps = self.args.many
        for row in self.bench([n_prompt], n_steps, "--sequences", commas(self.args.sequences), "--repeat", 1):
            yield decode_name(row["sequences"], n_prompt), row["decode_tokens_per_s"]

    def requests(self) -> Figures:
        for n_prompt, n_reply in self.args.requests:
            for row in self.bench([n_prompt], n_reply):
                yield request_name(n_prompt, n_reply), 1e3 * (n_prompt + n_reply) / row["total_ms"]


class Llama(Engine):
    def tool(self, name: str, *options: object) -> Iterator[Record]:
        """On a GPU: every layer there, flash attention, and larger batches than the default."""
        setup = ["-ngl", 0] if self.args.device == "cpu" else ["-ngl", 999, "-fa", 1, "-ub", 2048, "-b", 4096]
        program = self.args.llama.resolve() / name if self.args.llama else name
        return self.run(program, "-m", self.model, "-t", self.args.threads, *setup, *options)

    def bench(self, *options: object) -> Iterator[tuple[Record, float]]:
        for row in self.tool("llama-bench", "-r", self.args.repeat, "-o", "jsonl", *options):
            if self.args.device != "cpu" and not row["gpu_info"]:
                raise Failure(f"this llama.cpp has found no GPU: its back ends are {row['backends']}")
            yield row, 1e9 * (row["n_prompt"] + row["n_gen"]) / statistics.median(row["samples_ns"])

    def prefill(self) -> Figures:
        for row, speed in self.bench("-p", commas(self.args.prefill), "-n", 0):
            yield prefill_name(row["n_prompt"]), speed

    def one(self) -> Figures:
        n_prompt, n_steps = self.args.one
        for _, speed in self.bench("-p", 0, "-n", n_steps, "-d", n_prompt):
            yield decode_name(1, n_prompt), speed

    def many(self) -> Figures:
        (n_prompt, n_steps), counts = self.args.many, self.args.sequences
        context = max(counts) * PEER_CONTEXT_STEP * -(-(n_prompt + n_steps) // PEER_CONTEXT_STEP)
        work = ["-c", context, "-npp", n_prompt, "-ntg", n_steps, "-npl", commas(counts)]
        for row in self.tool("llama-batched-bench", *work, "--output-format", "jsonl"):
            yield decode_name(row["pl"], n_prompt), row["speed_tg"]

    def requests(self) -> Figures:
        mixes = [word for mix in self.args.requests for word in ("-pg", commas(mix))]
        for row, speed in self.bench("-p", 0, "-n", 0, *mixes):
            yield request_name(row["n_prompt"], row["n_gen"]), speed


def make_table(records: list[Record]) -> str:
    """A later record replaces an earlier one of the same model, work and engine."""
    speeds: dict[tuple[str, str], dict[str, float]] = {}
    for record in records:
        speeds.setdefault((record["model"], record["work"]), {})[record["engine"]] = record["tokens_per_s"]
    engines = [name for name in ENGINES if any(name in row for row in speeds.values())]
    ours = [name for name in engines if name != PEER] if PEER in engines else []
    rows = [["Model", "Tokens/s", *engines, *(f"{name} / {PEER}" for name in ours)]]
    rows.append(["---", "---"] + ["--:"] * (len(engines) + len(ours)))
    for (model, work), row in speeds.items():
        figures = [
            f"{row[name]:,.{0 if row[name] >= 1000 else 1}f}" if name in row else "" for name in engines
        ]
        ratios = [f"{row[name] / row[PEER]:.2f}x" if name in row and PEER in row else "" for name in ours]
        rows.append([model, work, *figures, *ratios])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def save(records: list[Record], args: argparse.Namespace) -> None:
    """A run that is killed leaves whole files."""
    for path, text in [
        (args.json, json.dumps(records, indent=1) + "\n"),
        (args.markdown, make_table(records)),
    ]:
        if path:
            partial = path.with_name(f"{path.name}.partial")
            partial.write_text(text)
            partial.replace(path)


def measure(engine: Engine, case: str, records: list[Record]) -> None:
    start = time.monotonic()
    for work, speed in getattr(engine, case)():
        model, seconds = engine.model.stem, time.monotonic() - start
        print(f"{model}: {work}: {engine.name} {speed:,.1f} tokens/s ({seconds:.0f} s)", flush=True)
        record = {"model": model, "work": work, "engine": engine.name, "tokens_per_s": speed}
        details = {key: value for key, value in engine.details.items() if key != "model_filename"}
        now = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime())
        records.append(record | {"time": now, "command": engine.command, "details": details})
        save(records, engine.args)


def main() -> None:
    args, n_failed = parse_arguments(), 0
    records = [record for path in args.earlier for record in json.loads(path.read_text())]
    save(records, args)
    for model in args.models:
        for case in args.cases:
            for name in args.engines:  # in turns, since a card slows as it warms
                try:
                    measure((Llama if name == PEER else Idem)(name, model, args), case, records)
                except (Failure, OSError) as error:
                    print(f"{model.stem}: {case}: {name} failed: {error}", file=sys.stderr, flush=True)
                    n_failed += 1
    print("\n" + make_table(records), end="")
    sys.exit(1 if n_failed else 0)


if __name__ == "__main__":
    main()
