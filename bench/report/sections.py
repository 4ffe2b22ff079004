"""The measurements of run.py. Each section returns what JSON can hold."""

import argparse
import functools
import importlib.util
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import moe
import offload
import operations
import prefill
import torch
from networks import Shape, describe_host, hide_fla, random_network

Results = dict[str, Any]

TOKENS = [128, 1024, 4096, 16384]
TOKENS_9B = [128, 512, 1024, 4096, 16384]
DECODE_CONTEXTS = [128, 131072]
DECODE_STEPS = 128
TRIAL_DIVISOR = 64
COPY_BYTES, N_COPIES = 1 << 30, 16
POOL_VALUES = 8 << 20  # random weights, which a model's files repeat


class Unavailable(Exception):
    """Says why a section cannot run here."""


def describe(args: argparse.Namespace) -> dict[str, str]:
    if args.trial:
        hide_fla()
    elif not torch.cuda.is_available():
        sys.exit("torch sees no GPU; --trial tries this script on the CPU")
    return {**describe_host(args.device), "idem": prefill.idem_version(args)}


def setting(args: argparse.Namespace, shape: str, tokens: list[int]) -> argparse.Namespace:
    """The arguments as prefill.py takes them."""
    if args.trial:
        shape, tokens = "tiny", [n // TRIAL_DIVISOR for n in tokens]
    return argparse.Namespace(**vars(args), shape=shape, tokens=tokens)


def alternate(args: argparse.Namespace, sides: dict[str, Callable[[], list[float]]]) -> Results:
    """A card at its power limit slows as it warms, so the sides take turns."""
    rounds: dict[str, list[list[float]]] = {name: [] for name in sides}
    for _ in range(args.rounds):
        for name, time_side in sides.items():
            rounds[name].append(time_side())
            prefill.release_memory()
    medians = {name: list(map(statistics.median, zip(*ms, strict=True))) for name, ms in rounds.items()}
    return {"tokens": args.tokens, "ms": medians, "rounds_ms": rounds}


def against_floor(shape: str, tokens: list[int], kernel_set: str, args: argparse.Namespace) -> Results:
    args = setting(args, shape, tokens)
    sides = {
        "idem": lambda: prefill.time_idem(args, "--shape", f"{args.shape}:bf16", "--kernels", kernel_set),
        "floor": lambda: prefill.time_floors(args),
    }
    return {"shape": args.shape, **alternate(args, sides)}


def transformers_prefill(args: argparse.Namespace) -> Results:
    args = setting(args, "9b", TOKENS_9B)
    setup: dict[str, str] = {}
    ms = prefill.time_transformers(args, setup)
    return {"shape": args.shape, "tokens": args.tokens, "ms": ms, "setup": setup}


def quantized_prefill(args: argparse.Namespace) -> Results:
    args = setting(args, "27b", [4096])
    [n_tokens] = args.tokens
    options = ["--shape", f"{args.shape}:q4_k_m", "--context", n_tokens + 1, "--sequences", 1]
    [ms] = prefill.time_idem(args, *options)
    plan = prefill.run_idem(args, "info", *options)["plan"]
    return {"shape": args.shape, "tokens": n_tokens, "ms": ms, "plan": plan}


def copy_bytes_per_s(args: argparse.Namespace) -> float:
    """Counts the bytes read and the bytes written."""
    n_bytes = COPY_BYTES // (TRIAL_DIVISOR if args.trial else 1)
    source = torch.empty(n_bytes // 4, dtype=torch.float32, device=args.device).normal_()
    target = torch.empty_like(source)
    ms = prefill.median_ms(lambda: [target.copy_(source) for _ in range(N_COPIES)], args)
    return float(2e3 * N_COPIES * n_bytes / ms)


def bytes_per_step(shape: Shape, context: int) -> int:
    """What a GPU must read for a token: bf16 matrices with the head, 16-bit KV, and the f32 state."""
    n_attention = shape.n_layers // prefill.ATTENTION_INTERVAL
    weights = sum(n * k for n, k in prefill.projections(shape)) + shape.n_vocab * shape.hidden_size
    kv = n_attention * context * 2 * shape.n_kv_heads * prefill.HEAD_SIZE
    state = (shape.n_layers - n_attention) * shape.n_gdn_value_heads * prefill.GDN_HEAD_SIZE**2
    return int(2 * weights + 2 * kv + 4 * state)


def decode(args: argparse.Namespace) -> Results:
    """One timed run, since each first reads the whole context."""
    args = setting(args, "9b", DECODE_CONTEXTS)
    bandwidth = copy_bytes_per_s(args)
    options = ["--prompt", ",".join(map(str, args.tokens)), "--generate", DECODE_STEPS, "--repeat", 1]
    lines = prefill.run_idem(args, "bench", "--shape", f"{args.shape}:bf16", *options)
    return {
        "shape": args.shape,
        "tokens": args.tokens,
        "prefill_ms": [line["prefill_ms"] for line in lines],
        "tokens_per_s": [line["decode_tokens_per_s"] for line in lines],
        "bytes": [bytes_per_step(prefill.SHAPES[args.shape], n + DECODE_STEPS // 2) for n in args.tokens],
        "copy_bytes_per_s": bandwidth,
    }


def write_shard(path: Path, shapes: dict[str, list[int]], pool: memoryview) -> None:
    header, n_bytes = {}, 0
    for name, shape in shapes.items():
        start, n_bytes = n_bytes, n_bytes + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, n_bytes]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for done in range(0, n_bytes, len(pool)):
            file.write(pool[: n_bytes - done])


def write_model(network: Any, directory: Path) -> None:
    """Random bf16 safetensors of the network's sizes, in many shards so that threads can write them."""
    n_shards = 16
    shards: dict[str, dict[str, list[int]]] = {}
    for i, (name, parameter) in enumerate(sorted(network.named_parameters(), key=lambda p: p[1].numel())):
        shards.setdefault(f"model-{i % n_shards}.safetensors", {})[name] = list(parameter.shape)
    pool = memoryview((0.02 * torch.randn(POOL_VALUES)).bfloat16().view(torch.uint8).numpy().tobytes())
    with ThreadPoolExecutor(n_shards) as threads:
        list(threads.map(lambda file: write_shard(directory / file, shards[file], pool), shards))
    index = {"weight_map": {name: file for file, shapes in shards.items() for name in shapes}}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))
    network.config.save_pretrained(directory)


def time_first_score(args: argparse.Namespace, directory: str) -> float:
    command = [args.idem, "score", "-m", directory, "--device", args.device]
    start = time.perf_counter()
    output = subprocess.check_output(command, input=b"[1, 2]\n")
    seconds = time.perf_counter() - start
    if not isinstance(json.loads(output)["logprobs"][1], int | float):
        sys.exit(f"idem score gave no logprob: {output!r}")
    return seconds


def load(args: argparse.Namespace) -> Results:
    """From the start of the process to its exit, with default options."""
    args = setting(args, "9b", [])
    network = random_network(prefill.SHAPES[args.shape], "meta")
    n_bytes = 2 * sum(parameter.numel() for parameter in network.parameters())
    fits = os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 1.1 * n_bytes
    folder = args.scratch or ("/dev/shm" if fits else tempfile.gettempdir())
    with tempfile.TemporaryDirectory(prefix="idem-report-", dir=folder) as directory:
        write_model(network, Path(directory))
        seconds = [time_first_score(args, directory) for _ in range(args.repeat)]
    return {"shape": args.shape, "bytes": n_bytes, "folder": str(folder), "seconds": seconds}


def kernel_suite(suite: Callable[[argparse.Namespace], Any], args: argparse.Namespace) -> Results:
    if args.trial:
        raise Unavailable("needs a GPU")
    return {"table": suite(argparse.Namespace(timer=args.timer, device=args.device, kernels="auto"))}


def offloaded(args: argparse.Namespace) -> Results:
    if args.trial:
        raise Unavailable("needs a GPU")
    return offload.measure(args)


def flashqla(args: argparse.Namespace) -> Results:
    if not importlib.util.find_spec("flash_qla"):
        raise Unavailable("not installed")
    rule = importlib.import_module("flash_qla").chunk_gated_delta_rule
    return kernel_suite(functools.partial(operations.gdn_against, "FlashQLA", rule), args)


MEASURES: dict[str, Callable[[argparse.Namespace], Results]] = {
    "prefill-9b": functools.partial(against_floor, "9b", TOKENS_9B, "auto"),
    "transformers": transformers_prefill,
    "prefill-27b": functools.partial(against_floor, "27b", TOKENS, "auto"),
    "portable": functools.partial(against_floor, "9b", [4096], "portable"),
    "prefill-q4": quantized_prefill,
    "decode": decode,
    "load": load,
    **{name: functools.partial(kernel_suite, suite) for name, suite in operations.SUITES.items()},
    "selection": moe.selection,
    "experts": moe.experts,
    "prefill-moe": moe.moe_prefill,
    "prefill-next": moe.flash_next_prefill,
    "offload": offloaded,
    "flashqla": flashqla,
}


def run(name: str, args: argparse.Namespace) -> Results:
    prefill.release_memory()
    with torch.no_grad():
        return MEASURES[name](args)
