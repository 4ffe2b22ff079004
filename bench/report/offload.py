"""The section of run.py for a model that is larger than its memory budget."""

import argparse
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import prefill
import torch

Results = dict[str, Any]

SHAPE, TOKENS, STEPS, BUDGET_BYTES = "flash-next:iq3_s", 32768, 64, 16 << 30
COPY_BYTES, N_COPIES = 1 << 30, 4
SAMPLE_SECONDS = 0.1


def bus_bytes_per_s(args: argparse.Namespace) -> float:
    source = torch.ones(COPY_BYTES, dtype=torch.uint8, pin_memory=True)
    target = torch.empty_like(source, device=args.device)
    ms = prefill.median_ms(lambda: [target.copy_(source, non_blocking=True) for _ in range(N_COPIES)], args)
    return float(1e3 * N_COPIES * COPY_BYTES / ms)


def used_bytes() -> int:
    """The driver's count for the whole card."""
    free, total = torch.cuda.mem_get_info()
    return int(total - free)


def run(args: argparse.Namespace, *budget: int) -> Results:
    """The peak is over what was in use before the process began, so its context counts."""
    command = [str(word) for word in (args.offload, args.device, SHAPE, TOKENS, STEPS, *budget)]
    before = peak = used_bytes()
    with ThreadPoolExecutor(1) as threads:
        output = threads.submit(subprocess.check_output, command)
        while wait([output], SAMPLE_SECONDS).not_done:
            peak = max(peak, used_bytes())
    results: Results = json.loads(output.result())
    return results | {"peak_bytes": max(peak, results["card_used_bytes"]) - before}


def measure(args: argparse.Namespace) -> Results:
    bus = bus_bytes_per_s(args)
    prefill.release_memory()
    runs = [run(args, BUDGET_BYTES), run(args)]
    setup = {"shape": f"`{SHAPE}`", "math": f"`{runs[0]['math']}`", "bus": f"{bus / 1e9:.1f} GB/s"}
    return {
        "shape": SHAPE,
        "budget_bytes": BUDGET_BYTES,
        "bus_bytes_per_s": bus,
        "runs": runs,
        "setup": setup,
    }
