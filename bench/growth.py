"""How processor time and memory grow when the input of `tokenize` or `score` is ten times as large.

Usage: python3 bench/growth.py [--model MODEL]. Prints a Markdown table. It needs GNU time.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WORDS = (ROOT / "LICENSE").read_text().split()
N_REPEATS = 3


def prose(n_bytes: int, seed: int = 0) -> str:
    return " ".join(random.Random(seed).choices(WORDS, k=n_bytes // 3))[:n_bytes]


def records(n_records: int, prefix: str = "") -> list[dict[str, str]]:
    return [{"text": prefix + prose(16, seed)} for seed in range(n_records)]


def lines(n_records: int, prefix: str = "") -> str:
    return "\n".join(map(json.dumps, records(n_records, prefix)))


# What is read, its usual size, and what makes it.
Case = tuple[str, int, Callable[[int], str]]
TOKENIZE: list[Case] = [
    ("bytes of words", 5 * 10**6, prose),
    ("spaces", 2 * 10**6, lambda n: " " * n),
    ("letters in one word", 2 * 10**6, lambda n: "the" * (n // 3)),
    ("combining marks, out of order", 10**6, lambda n: "a" + "\u0307\u0323" * (n // 2)),
    ("unfinished tags", 5 * 10**5, lambda n: "<|im_start" * n),
]
SCORE: list[Case] = [
    ("lines", 500, lines),
    ("lines with one prefix", 500, lambda n: lines(n, prose(200))),
    ("records in one array", 500, lambda n: json.dumps(records(n), indent=1)),
]


def measure(command: list[str], text: str) -> tuple[float, float]:
    """The least processor seconds of a few runs, and the peak MiB."""
    runs = []
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        for _ in range(N_REPEATS):
            # Through `time`, since a process inherits the peak of the one that it was forked from.
            timed = ["time", "-f", "%M", *command, file.name]
            with subprocess.Popen(
                timed, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
            ) as process:
                assert process.stderr
                messages = process.stderr.read()
                _, status, usage = os.wait4(process.pid, 0)
            if status:
                sys.exit(messages)
            runs.append((usage.ru_utime + usage.ru_stime, int(messages.split()[-1]) / 1024))
    return min(runs)


def report(name: str, command: list[str], cases: list[Case]) -> None:
    start_seconds, _ = measure(command, "ab")
    for what, size, make in cases:
        (small, small_mib), (large, large_mib) = (measure(command, make(n)) for n in (size, 10 * size))
        small, large = small - start_seconds, large - start_seconds
        print(
            f"| `{name}`, {size:,} {what} | {small:.2f} | {large:.2f} | {large / small:.1f} "
            f"| {small_mib:.0f} | {large_mib:.0f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for `tokenize`")
    parser.add_argument("--idem", default=str(ROOT / "build/idem"))
    options = parser.parse_args()
    print("| Input | Seconds | At ten times | Ratio | MiB | At ten times |\n|---|---|---|---|---|---|")
    report("tokenize", [options.idem, "tokenize", "-m", options.model], TOKENIZE)
    score = [options.idem, "score", "--shape", "tiny-plain", "--device", "cpu", "--threads", "1"]
    report("score", score, SCORE)
    report("score --window 128", [*score, "--window", "128"], [("bytes of words", 8000, prose)])


if __name__ == "__main__":
    main()
