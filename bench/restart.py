"""The time to a long conversation's first token: cold, and from --cache-dir after a restart.

Usage: python3 bench/restart.py [--tokens N] [--folder DIR] -- OPTIONS OF IDEM SERVE
The cache is a temporary folder inside DIR. The next turn adds 100 tokens, and is timed twice: with the
entries in the page cache, and after they have been dropped from it. Each reply must equal the cold one.
"""

import argparse
import contextlib
import json
import os
import random
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
TURN_TOKENS = 100


@contextlib.contextmanager
def serve(executable: Path, options: list[str]) -> Iterator[str]:
    command = [str(executable), "serve", "--port", "0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            url = process.stdout.readline().strip()
            if not url:
                raise SystemExit("the server did not start")
            first_token(url, [1, 2, 3])  # touches the weights
            yield url
        finally:
            process.terminate()


def first_token(url: str, prompt: list[int]) -> tuple[float, dict[str, Any]]:
    body = json.dumps({"prompt": prompt, "max_tokens": 1, "seed": 0, "logprobs": 5}).encode()
    request = urllib.request.Request(f"{url}/v1/completions", body, {"Content-Type": "application/json"})
    start = time.perf_counter()
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        reply = json.load(response)
    return time.perf_counter() - start, reply


def drop_from_page_cache(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--idem", type=Path, default=ROOT / "build" / "idem")
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--folder", default=".")
    parser.add_argument("options", nargs="+")
    args = parser.parse_args()
    prompt = random.Random(0).choices(range(256), k=args.tokens + TURN_TOKENS)
    with serve(args.idem, args.options) as url:
        cold_seconds, cold = first_token(url, prompt)
    print(f"cold: {cold_seconds:.3f} s", flush=True)
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        options = [*args.options, "--cache-dir", folder]
        with serve(args.idem, options) as url:
            seconds, _ = first_token(url, prompt[: args.tokens])
        entries = list(Path(folder).glob("*/*"))
        n_bytes = sum(path.stat().st_size for path in entries)
        print(f"cold, while it writes {n_bytes / 2**20:.0f} MiB: {seconds:.3f} s", flush=True)
        for source in ["page cache", "disk"]:
            for path in set(Path(folder).glob("*/*")) - set(entries):
                path.unlink()
            if source == "disk":
                drop_from_page_cache(entries)
            with serve(args.idem, options) as url:
                seconds, reply = first_token(url, prompt)
            if reply["choices"] != cold["choices"]:
                raise SystemExit("the reply differs from the cold one")
            n_cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
            print(
                f"from the {source}: {seconds:.3f} s, {cold_seconds / seconds:.1f}x, {n_cached} tokens cached"
            )


if __name__ == "__main__":
    main()
