"""Times idem's GPU operations one at a time, each followed at once by its peer, on random inputs.

Products are compared with cuBLAS, Gated DeltaNet with flash-linear-attention (FLA), and attention with cuDNN.
idem's times include steps that the peers leave out: the convolution and gate, or the norms, rope and gate.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from markup import Table, print_table
from networks import ROOT, describe_host

PROJECTIONS = {
    "4B GDN input": (12352, 2560),
    "4B mixer output": (2560, 4096),
    "4B attention input": (10240, 2560),
    "4B gate and up": (18432, 2560),
    "4B down": (2560, 9216),
    "9B GDN input": (12352, 4096),
    "9B mixer output": (4096, 4096),
    "9B attention input": (10240, 4096),
    "9B gate and up": (24576, 4096),
    "9B down": (4096, 12288),
    "27B GDN input": (16480, 5120),
    "27B mixer output": (5120, 6144),
    "27B attention input": (14336, 5120),
    "27B gate and up": (34816, 5120),
    "27B down": (5120, 17408),
}
ROW_COUNTS = [1, 32, 107, 300, 1063, 3109]
QUANTIZED_TYPES = ["Q8_0", "Q6_K", "Q4_K", "IQ4_XS", "IQ3_S"]
QUANTIZED_ROW_COUNTS = [1, 32, 300, 3109]
ROTATED_BYTES = 256 << 20


class Timer:
    """bench/programs/kernel_times.c, which answers each line with microseconds."""

    def __init__(self, args: argparse.Namespace, math: str) -> None:
        command = [args.timer, args.device, args.kernels, math]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def __call__(self, *words: object) -> float:
        assert self.process.stdin and self.process.stdout
        print(*words, file=self.process.stdin, flush=True)
        return float(self.process.stdout.readline())


def time_graph(graph: Any, n_calls: int) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(1e3 * start.elapsed_time(end) / n_calls)


def peer_microseconds(call: Callable[[], object], estimate: float, device: str = "cuda") -> float:
    """As the timer does it: the median of 7 samples of about 2 ms. Graphs leave out Python's launches."""
    if device == "cpu":
        return 1e6 * statistics.median(timeit.repeat(call, number=1, repeat=7))
    n_calls = 2 + int(2e3 / max(estimate, 10))
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(n_calls):
            call()
    graph.replay()
    return statistics.median(time_graph(graph, n_calls) for _ in range(7))


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def cublas(n: int, k: int, n_rows: int, estimate: float) -> float:
    """The weights take turns, so that none is in L2."""
    weights = itertools.cycle([0.02 * random(n, k) for _ in range(1 + ROTATED_BYTES // (2 * n * k))])
    rows = random(n_rows, k)
    return peer_microseconds(lambda: torch.nn.functional.linear(rows, next(weights)), estimate)


def rows_heading(n_rows: int) -> str:
    return "1 row" if n_rows == 1 else f"{n_rows} rows"


def products(args: argparse.Namespace) -> Table:
    timer, ratios = Timer(args, "bf16"), []
    table = [["bf16 product: microseconds (speed against cuBLAS)", *map(rows_heading, ROW_COUNTS)]]
    for name, (n, k) in PROJECTIONS.items():
        table.append([f"{name}, {n} x {k}"])
        for n_rows in ROW_COUNTS:
            ours = timer("matmul BF16", n, k, n_rows)
            ratios.append(cublas(n, k, n_rows, ours) / ours)
            table[-1].append(f"{ours:.1f} ({ratios[-1]:.2f})")
    columns = (ratios[i :: len(ROW_COUNTS)] for i in range(len(ROW_COUNTS)))
    summary = f"Geometric mean: {statistics.geometric_mean(ratios):.3f}; lowest: {min(ratios):.2f}"
    return [*table, [summary, *(f"{statistics.geometric_mean(column):.2f}" for column in columns)]]


def quantized(args: argparse.Namespace) -> Table:
    n, k = PROJECTIONS["9B gate and up"]
    table = [[f"{n} x {k}: microseconds", *map(rows_heading, QUANTIZED_ROW_COUNTS)]]
    for math in ["f16", "int8"]:
        timer = Timer(args, math)
        for name in QUANTIZED_TYPES:
            times = [timer("matmul", name, n, k, n_rows) for n_rows in QUANTIZED_ROW_COUNTS]
            table.append([f"{name}, `{math}` math", *(f"{time:.1f}" for time in times)])
    return [*table, ["cuBLAS, bf16", *(f"{cublas(n, k, rows, 100):.1f}" for rows in QUANTIZED_ROW_COUNTS)]]


def compare(title: str, peer: str, lengths: list[int], time: Callable[[int], tuple[float, float]]) -> Table:
    times = [time(n_tokens) for n_tokens in lengths]
    return [
        [f"{title}: tokens", *map(str, lengths)],
        ["idem, microseconds", *(f"{ours:.0f}" for ours, _ in times)],
        [f"{peer}, microseconds", *(f"{theirs:.0f}" for _, theirs in times)],
        ["Speed against it", *(f"{theirs / ours:.3f}" for ours, theirs in times)],
    ]


def gdn_against(peer: str, chunk_gated_delta_rule: Callable[..., object], args: argparse.Namespace) -> Table:
    timer = Timer(args, "bf16")

    def time(n_tokens: int) -> tuple[float, float]:
        ours = timer("gdn 16 48", n_tokens)
        q, k, v = random(1, n_tokens, 16, 128), random(1, n_tokens, 16, 128), random(1, n_tokens, 48, 128)
        g, beta = -0.1 * random(1, n_tokens, 48).float().abs(), random(1, n_tokens, 48).sigmoid()
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return ours, peer_microseconds(lambda: chunk_gated_delta_rule(q, k, v, g, beta, **options), ours)

    return compare("Gated DeltaNet, 16/48 heads", peer, [64, 256, 2048, 16384, 32768], time)


def gdn(args: argparse.Namespace) -> Table:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return gdn_against("FLA chunked", chunk_gated_delta_rule, args)


def attention(args: argparse.Namespace) -> Table:
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention as attend

    timer = Timer(args, "bf16")

    def time(n_tokens: int) -> tuple[float, float]:
        ours = timer("attention 16 4", n_tokens)
        q, k, v = (random(1, n_tokens, n_heads, 256).transpose(1, 2) for n_heads in (16, 4, 4))
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return ours, peer_microseconds(lambda: attend(q, k, v, is_causal=True, enable_gqa=True), ours)

    return compare("Causal attention, 16/4 heads of 256", "cuDNN", [4096, 32768], time)


SUITES = {suite.__name__: suite for suite in (products, quantized, gdn, attention)}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", choices=SUITES, nargs="+", default=list(SUITES))
    parser.add_argument("--kernels", choices=["auto", "portable"], default="auto")
    parser.add_argument("--timer", type=Path, default=ROOT / "build/kernel_times")
    parser.add_argument("--json", type=Path, help="also write the tables here")
    parser.set_defaults(device="cuda")
    args = parser.parse_args()
    host, tables = describe_host("cuda"), {}
    for name in args.suites:
        tables[name] = SUITES[name](args)
        print_table(tables[name])
    print("; ".join(f"{key}: {value}" for key, value in host.items()) + ".")
    if args.json:
        args.json.write_text(json.dumps({"host": host, "tables": tables}, indent=2) + "\n")


if __name__ == "__main__":
    main()
