"""Runs idem and its peers in PyTorch on one card: prefill, decode, loading and each kernel.

Each section is printed as Markdown and saved as JSON when it ends, and one that fails does not stop the rest.
--render prints the tables of saved results, and needs no package.
"""

import argparse
import gc
import json
import sys
import time
import traceback
from pathlib import Path
from typing import Any

from tables import SECTIONS, Records, section_text

ROOT = Path(__file__).resolve().parents[2]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", choices=SECTIONS, nargs="+", metavar="SECTION", help=f"from {', '.join(SECTIONS)}")
    add("--json", type=Path, default=ROOT / "build/report.json", help="where the results go")
    add(
        "--render", type=Path, nargs="+", metavar="FILE", help="measure nothing; later files override earlier"
    )
    add("--rounds", type=positive, default=2, help="turns that idem and its peer each take at prefill")
    add("--repeat", type=positive, default=3, help="timed runs in a turn")
    add("--scratch", type=Path, help="for an 18 GB model; by default /dev/shm if it fits, or else TMPDIR")
    add("--idem", type=Path, default=ROOT / "build/idem", help="the executable")
    add("--timer", type=Path, default=ROOT / "build/kernel_times")
    add("--long-prompts", type=Path, default=ROOT / "build/bench_long")
    add("--offload", type=Path, default=ROOT / "build/bench_offload")
    add(
        "--trial", action="store_true", help="try this script on the CPU, with a tiny shape and short prompts"
    )
    args = parser.parse_args()
    args.device = "cpu" if args.trial else "cuda"
    if not args.render and not args.idem.is_file():
        parser.error(f"{args.idem} is missing: build it, or give its path with --idem")
    return args


def save(records: Records, path: Path) -> None:
    """A run that is killed leaves the last whole file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps({"sections": records}, indent=2) + "\n")
    partial.replace(path)


def measure(args: argparse.Namespace) -> Records:
    import sections  # imports torch

    gc.freeze()  # or each collection between measurements walks all of torch
    host, records = sections.describe(args), {}
    run = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime())
    for name in args.only or SECTIONS:
        start = time.perf_counter()
        record: dict[str, Any] = {"run": run, "host": host}
        try:
            record |= {"status": "measured", "results": sections.run(name, args)}
        except sections.Unavailable as reason:
            record["status"] = str(reason)
        except (Exception, SystemExit):
            record |= {"status": "failed", "error": traceback.format_exc()}
            print(record["error"], file=sys.stderr)
        records[name] = record | {"seconds": round(time.perf_counter() - start, 1)}
        save(records, args.json)
        print(section_text(name, records), flush=True)
    return records


def read_records(paths: list[Path]) -> Records:
    """A section that gave no results does not replace one that did."""
    records: Records = {}
    for path in paths:
        try:
            for name, record in json.loads(path.read_text())["sections"].items():
                if "results" in record or "results" not in records.get(name, {}):
                    records[name] = record
        except OSError as error:
            sys.exit(f"{path}: {error.strerror}")
        except (ValueError, KeyError, TypeError, AttributeError):
            sys.exit(f"{path}: not a file that this script wrote")
    return records


def main() -> None:
    args = parse_arguments()
    if args.render:
        records = read_records(args.render)
        print("\n".join(section_text(name, records) for name in SECTIONS if name in records), end="")
        return
    records = measure(args)
    if failed := [name for name, record in records.items() if record["status"] == "failed"]:
        sys.exit(f"failed: {', '.join(failed)}; the other sections are in {args.json}")


if __name__ == "__main__":
    main()
