"""The sections of run.py for the MoE models and Flash-Next. With --trial they run on the CPU, tiny."""

import argparse
import json
import subprocess
from typing import Any, NamedTuple

import torch
from operations import Timer, peer_microseconds

Results = dict[str, Any]

INDEX_HEADS, INDEX_HEAD_SIZE, INDEX_BLOCK = 4, 128, 4
LONG_CONTEXTS, FOLLOW_UP = [131072, 240000], 2085
TRIAL_DIVISOR = 256


class Experts(NamedTuple):
    n_experts: int
    n_chosen: int
    width: int
    ffn_size: int
    types: tuple[str, str]  # of gate and up, and of down


EXPERTS = {
    "35B-A3B": Experts(256, 8, 2048, 512, ("Q4_K", "Q4_K")),
    "Flash-Next": Experts(512, 10, 2560, 640, ("IQ3_S", "IQ4_NL")),
}
TRIAL_EXPERTS = {"tiny": Experts(8, 2, 256, 64, ("IQ3_S", "IQ4_NL"))}


def scaled(args: argparse.Namespace, count: int) -> int:
    return count // TRIAL_DIVISOR if args.trial else count


def open_timer(args: argparse.Namespace, math: str) -> Timer:
    return Timer(argparse.Namespace(timer=args.timer, device=args.device, kernels="auto"), math)


def torch_selection(device: str, context: int, n_kept: int, n_queries: int) -> tuple[float, float]:
    """Microseconds for the scores and for their top-k, with no causal mask and no order among the kept."""
    queries = torch.randn(n_queries * INDEX_HEADS, INDEX_HEAD_SIZE, device=device)
    keys = torch.randn(context // INDEX_BLOCK, INDEX_HEAD_SIZE, device=device)

    def score() -> torch.Tensor:
        return (queries @ keys.T).relu_().view(n_queries, INDEX_HEADS, -1).sum(1)

    scores = score()
    top_k = peer_microseconds(lambda: scores.topk(n_kept, sorted=False), 200, device)
    return peer_microseconds(score, 500, device), top_k


def selection(args: argparse.Namespace) -> Results:
    timer = open_timer(args, "f16")
    n_queries, n_kept = (6, 4) if args.trial else (256, 512)
    contexts = [scaled(args, context) for context in LONG_CONTEXTS]
    times = [
        (
            timer("select", context, n_kept, n_queries),
            *torch_selection(args.device, context, n_kept, n_queries),
        )
        for context in contexts
    ]
    return {
        "shape": "tiny" if args.trial else "flash-next",
        "queries": n_queries,
        "tokens": contexts,
        "us": dict(zip(["idem", "scores", "topk"], zip(*times, strict=True), strict=True)),
    }


def grouped_products(device: str, shape: Experts, n_tokens: int) -> float:
    """Microseconds for the two products alone, on rows that are already gathered."""

    def random(*sizes: int) -> torch.Tensor:
        return torch.randn(sizes, device=device, dtype=torch.bfloat16)

    chosen = torch.randn(n_tokens, shape.n_experts, device=device).topk(shape.n_chosen).indices
    ends = chosen.flatten().bincount(minlength=shape.n_experts).cumsum(0).int()
    products = [
        (random(chosen.numel(), k), random(shape.n_experts, n, k).mul_(0.02).transpose(1, 2))
        for n, k in [(2 * shape.ffn_size, shape.width), (shape.width, shape.ffn_size)]
    ]
    return peer_microseconds(lambda: [torch._grouped_mm(x, w, offs=ends) for x, w in products], 2000, device)


def experts(args: argparse.Namespace) -> Results:
    tokens, layers = [scaled(args, n) for n in (4096, 16384)], {}
    timers = {"f16": open_timer(args, "f16"), "bf16": open_timer(args, "bf16")}
    for name, shape in (TRIAL_EXPERTS if args.trial else EXPERTS).items():
        ours = {
            " and ".join(dict.fromkeys(types)): [timers[math]("moe", *types, *shape[:4], n) for n in tokens]
            for math, types in [("f16", shape.types), ("bf16", ("BF16", "BF16"))]
        }
        layers[name] = {"idem": ours, "peer": [grouped_products(args.device, shape, n) for n in tokens]}
    return {"tokens": tokens, "us": layers}


def read_long(args: argparse.Namespace, shape: str, steps: list[tuple[int, int]]) -> Results:
    """A step is the tokens that are cached, and the new ones."""
    words = [f"{scaled(args, n_cached)}+{scaled(args, n_new)}" for n_cached, n_new in steps]
    output = subprocess.check_output([args.long_prompts, args.device, shape, *words])
    lines = [json.loads(line) for line in output.splitlines()]
    setup = {"shape": f"`{shape}`", "math": f"`{lines[0]['math']}`", "chunk": lines[0]["chunk"]}
    return {"shape": "tiny" if args.trial else shape, "steps": lines, "setup": setup}


def moe_prefill(args: argparse.Namespace) -> Results:
    return read_long(args, "tiny-moe:q4_k_m" if args.trial else "35b-a3b:q4_k_m", [(0, 32768)] * 3)


def flash_next_prefill(args: argparse.Namespace) -> Results:
    follow_ups = [(context, FOLLOW_UP) for context in LONG_CONTEXTS for _ in range(3)]
    steps = [(0, 32768), (0, LONG_CONTEXTS[-1]), *follow_ups]
    return read_long(args, "tiny-next:iq3_s" if args.trial else "flash-next:iq3_s", steps)
