"""Times the products of prefill that are not plain 16-bit ones, each followed at once by its peer in PyTorch.

fp8        the 27B's projections in fp8 math, beside cuBLAS with the same block scales. idem's time includes
           quantizing the input, and the peer's does not. Then its whole prefill, over those products alone.
quantized  GGUF weights at the row counts of an agent's follow-up, beside cuBLAS in bf16.
experts    a layer of the 35B-A3B, beside torch._grouped_mm. idem's time includes routing, gathering and the
           weighted sum, and the peer's does not.
"""

import argparse
import itertools
import json
import statistics
import subprocess
from collections.abc import Callable
from pathlib import Path

import torch
from markup import Table, print_table
from moe import EXPERTS, grouped_products
from networks import ROOT
from operations import PROJECTIONS, ROTATED_BYTES, Timer, cublas, peer_microseconds, random, time_graph

BLOCK, N_LAYERS = 128, 64
# Its matrices that are FP8, and how many of each it has.
FP8_27B = {(16384, 5120): 48, (14336, 5120): 16, (5120, 6144): 64, (34816, 5120): 64, (5120, 17408): 64}
FOLLOW_UP_ROWS = [64, 128, 256, 512]


def block_scaled(n: int, k: int, n_rows: int) -> Callable[[], object]:
    """The weights take turns, so that none is in L2."""

    def codes(*shape: int) -> torch.Tensor:
        return (100 * random(*shape)).clamp(-448, 448).to(torch.float8_e4m3fn)

    weights = itertools.cycle([codes(n, k).T for _ in range(1 + ROTATED_BYTES // (n * k))])
    rows = codes(n_rows, k)
    scales = [
        torch.rand(shape, device="cuda").T for shape in [(k // BLOCK, n_rows), (n // BLOCK, k // BLOCK)]
    ]
    return lambda: torch._scaled_mm(rows, next(weights), scales[0], scales[1], out_dtype=torch.bfloat16)


def all_products_ms(products: dict[tuple[int, int], Callable[[], object]]) -> float:
    """Layer by layer, and for as long as idem's prefills, since the card slows at its power limit."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for layer in range(N_LAYERS):
            for shape, count in FP8_27B.items():
                if (layer + 1) * count // N_LAYERS > layer * count // N_LAYERS:
                    products[shape]()
    graph.replay()
    return statistics.median(time_graph(graph, 1) for _ in range(3)) / 1e3


def fp8(args: argparse.Namespace) -> Table:
    timer = Timer(args, "fp8")
    table = [["FP8: microseconds, idem / cuBLAS"], *([f"{n} x {k}"] for n, k in FP8_27B)]
    table.append(["The whole prefill / all those products, ms"])
    for n_rows in args.fp8_rows:
        products = {shape: block_scaled(*shape, n_rows) for shape in FP8_27B}
        table[0].append(f"{n_rows} rows")
        for row, (shape, product) in zip(table[1:], products.items(), strict=False):
            ours = timer("matmul FP8", *shape, n_rows)
            row.append(f"{ours:.0f} / {peer_microseconds(product, ours):.0f}")
        command = [args.idem, "bench", "--shape=27b:fp8", f"--prompt={n_rows}", "--generate=0", "--json"]
        whole, floor = (
            json.loads(subprocess.check_output(command))[0]["prefill_ms"],
            all_products_ms(products),
        )
        table[-1].append(f"{whole:.1f} / {floor:.1f} = {whole / floor:.2f}")
    return table


def quantized(args: argparse.Namespace) -> Table:
    timer = Timer(args, "bf16")
    table = [["Time over cuBLAS's in bf16", *(f"{n_rows} rows" for n_rows in FOLLOW_UP_ROWS)]]
    for name, type_name in itertools.product(["9B gate and up", "9B down", "27B GDN input"], args.types):
        table.append([f"{name}, {type_name}"])
        for n_rows in FOLLOW_UP_ROWS:
            ours = timer("matmul", type_name, *PROJECTIONS[name], n_rows)
            table[-1].append(f"{ours / cublas(*PROJECTIONS[name], n_rows, ours):.2f}")
    return table


def experts(args: argparse.Namespace) -> Table:
    shape, counts = EXPERTS["35B-A3B"], [4096, 16384]
    table = [["Experts: microseconds, idem / peer in bf16", *(f"{count} tokens" for count in counts)]]
    for math, type_name in [("bf16", "Q4_K"), ("bf16", "BF16"), ("fp8", "FP8")]:
        timer = Timer(args, math)
        table.append([type_name])
        for count in counts:
            ours = timer("moe", type_name, type_name, *shape[:4], count)
            table[-1].append(f"{ours:.0f} / {grouped_products('cuda', shape, count):.0f}")
    return table


def main() -> None:
    sections = {"fp8": fp8, "quantized": quantized, "experts": experts}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", choices=sections, nargs="+", default=list(sections))
    parser.add_argument("--fp8-rows", type=int, nargs="+", default=[4096, 8192])
    parser.add_argument("--types", nargs="+", default=["Q4_K", "Q6_K", "Q8_0"])
    parser.add_argument("--idem", type=Path, default=ROOT / "build/idem")
    parser.add_argument("--timer", type=Path, default=ROOT / "build/kernel_times")
    parser.set_defaults(device="cuda", kernels="auto")
    args = parser.parse_args()
    for name in args.only:
        print_table(sections[name](args))


if __name__ == "__main__":
    main()
