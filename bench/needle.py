"""Hides a number at five depths of a long text, and asks the model for it through `idem run`.

The text is seeded filler. Decoding is greedy, without reasoning, and an answer counts if it holds the number.
Options that this script does not know go to idem, as `--device cpu` or `--yarn 4`.
"""

import argparse
import json
import random
import re
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from report.markup import Table, markdown_table

DEPTHS = [0, 25, 50, 75, 100]  # percent of the text before the needle
RESERVED_TOKENS = 96  # of a length, for the chat template and the answer
ANSWER_TOKENS = 48
NEEDLE = "The secret code of the lighthouse is {}."
QUESTION = "What is the secret code of the lighthouse?"
FILLER = [
    [
        "In the morning,",
        "After the rain,",
        "Late in autumn,",
        "On market day,",
        "Before dusk,",
        "That winter,",
    ],
    ["the baker", "an old sailor", "the miller's son", "a tired doctor", "the teacher", "a young shepherd"],
    ["carried", "mended", "painted", "sold", "borrowed", "looked for", "cleaned", "left"],
    [
        "a wooden chair",
        "the green boat",
        "a heavy basket",
        "an iron kettle",
        "the long ladder",
        "a wool coat",
    ],
    ["by the river.", "near the mill.", "behind the inn.", "in the square.", "at the farm.", "on the hill."],
]


class Trial(NamedTuple):
    length: int
    depth: int
    prompt_tokens: int
    code: str
    answer: str
    found: bool


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("-m", "--model", required=True)
    parser.add_argument(
        "--tokens", type=int, nargs="+", default=[8192, 32768, 131072], help="context lengths"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the text and the numbers")
    parser.add_argument("--idem", type=Path, default=Path(__file__).resolve().parents[1] / "build/idem")
    parser.add_argument("--json", type=Path, help="also write the results here, with every answer")
    args, options = parser.parse_known_args()
    args.options = options
    if min(args.tokens) < 4 * RESERVED_TOKENS:
        parser.error(f"--tokens must be at least {4 * RESERVED_TOKENS}")
    return args


def idem(args: argparse.Namespace, *words: object, stdin: str = "") -> Any:
    command = [str(word) for word in (args.idem, *words, "-m", args.model)]
    try:
        done = subprocess.run(command, input=stdin.encode(), capture_output=True)
    except OSError as error:
        sys.exit(f"cannot run {args.idem}: {error.strerror}; build it, or give its path with --idem")
    if done.returncode:
        sys.exit(f"`{' '.join(command)}` failed:\n{done.stderr.decode(errors='replace')}")
    return json.loads(done.stdout)


def make_prompt(sentences: list[str], depth: int, code: str) -> str:
    place = len(sentences) * depth // 100
    return " ".join([*sentences[:place], NEEDLE.format(code), *sentences[place:]]) + f"\n\n{QUESTION}"


def make_filler(args: argparse.Namespace, length: int) -> list[str]:
    """As many sentences as leave the prompt within its share of the length."""
    rng = random.Random(f"{args.seed} {length}")
    sentences = [" ".join(map(rng.choice, FILLER)) for _ in range(length // len(FILLER))]
    room = length - RESERVED_TOKENS
    while (n_tokens := len(idem(args, "tokenize", stdin=make_prompt(sentences, 0, "0" * 6)))) > room:
        del sentences[len(sentences) * room // n_tokens :]
    return sentences


def run_length(args: argparse.Namespace, length: int) -> list[Trial]:
    sentences, trials = make_filler(args, length), []
    options = ["--context", length, "--max-tokens", ANSWER_TOKENS, "--temperature", 0, "--think", "off"]
    for depth in DEPTHS:
        code = str(random.Random(f"{args.seed} {length} {depth}").randrange(10**5, 10**6))
        reply = idem(
            args, "run", "--json", *options, *args.options, stdin=make_prompt(sentences, depth, code)
        )
        found = code in re.findall(r"\d+", reply["text"])
        trials.append(Trial(length, depth, len(reply["prompt_ids"]), code, reply["text"], found))
        print(trials[-1], file=sys.stderr, flush=True)
    return trials


def make_table(results: dict[int, list[Trial]]) -> Table:
    rows = [["Context", "Prompt tokens", *(f"Depth {depth}%" for depth in DEPTHS)]]
    for length, trials in results.items():
        cells = ["found" if trial.found else "missed" for trial in trials] or ["skipped"] * len(DEPTHS)
        rows.append([str(length), str(max((trial.prompt_tokens for trial in trials), default="")), *cells])
    return rows


def main() -> None:
    args = parse_arguments()
    info = idem(args, "info", "--json", *args.options)
    limit, plan = info["model"]["max_context"], info["plan"]
    results = {length: run_length(args, length) if length <= limit else [] for length in args.tokens}
    skipped = [length for length in results if length > limit]
    print(markdown_table(make_table(results)))
    print(f"{info['model']['name']} on {plan['device']}, {plan['math']} math.")
    if skipped:
        print(f"Skipped lengths are beyond the model's context of {limit}.")
    if args.json:
        record = {"model": info["model"]["name"], "fingerprint": info["fingerprint"], "seed": args.seed}
        record["skipped"] = skipped
        record["trials"] = [trial._asdict() for trials in results.values() for trial in trials]
        args.json.write_text(json.dumps(record, indent=2) + "\n")


if __name__ == "__main__":
    main()
