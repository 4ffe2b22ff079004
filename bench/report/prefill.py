"""Times prefill on random bf16 weights: idem, transformers with flash-linear-attention (FLA), and the floor.

The floor is the model's matrix products alone in torch (cuBLAS), without the output head. Both engines keep
their cache and compute the logits of the last token only. Times are medians after a warm-up.
"""

import argparse
import functools
import gc
import importlib.metadata
import importlib.util
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from markup import print_table
from networks import ROOT, Shape, default_device, describe_host, hide_fla, random_network

# As `idem --shape` has them.
SHAPES = {
    "0.8b": Shape(24, 1024, 3584, 8, 2, 16, 16, tied=True),
    "2b": Shape(24, 2048, 6144, 8, 2, 16, 16, tied=True),
    "4b": Shape(32, 2560, 9216, 16, 4, 16, 32, tied=True),
    "9b": Shape(32, 4096, 12288, 16, 4, 16, 32),
    "27b": Shape(64, 5120, 17408, 24, 4, 16, 48),
    "tiny": Shape(4, 256, 512, 4, 2, 2, 6, n_vocab=1000),
}
FLOOR = "floor"
ATTENTION_INTERVAL, HEAD_SIZE, GDN_HEAD_SIZE = 4, 256, 128


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="9b")
    parser.add_argument("--tokens", type=int, nargs="+", default=[512, 4096], help="prompt lengths")
    parser.add_argument("--kernels", choices=["auto", "portable"], nargs="+", default=["auto"])
    parser.add_argument("--device", choices=["cuda", "cpu"], default=default_device())
    parser.add_argument("--repeat", type=int, default=7)
    parser.add_argument("--idem", type=Path, default=ROOT / "build/idem", help="the executable")
    parser.add_argument("--json", type=Path, help="also write the results here")
    return parser.parse_args()


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def median_ms(work: Callable[[], object], args: argparse.Namespace) -> float:
    """After one warm-up, as `idem bench` does it."""
    seconds = []
    for _ in range(1 + args.repeat):
        start = time.perf_counter()
        work()
        if args.device == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return 1e3 * statistics.median(seconds[1:])


def run_idem(args: argparse.Namespace, *words: object) -> Any:
    """Returns the JSON that a command prints."""
    command = [str(word) for word in (args.idem, *words, "--device", args.device, "--json")]
    done = subprocess.run(command, stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(f"`{' '.join(command)}` failed")
    return json.loads(done.stdout)


def time_idem(args: argparse.Namespace, *options: object) -> list[float]:
    """The options name the model."""
    prompts = ",".join(map(str, args.tokens))
    lines = run_idem(args, "bench", *options, "--generate", 0, "--repeat", args.repeat, "--prompt", prompts)
    return [line["prefill_ms"] for line in lines]


def count_fla_calls(work: Callable[[], object]) -> int:
    """transformers falls back to a slow loop if FLA fails to import, so watch which code really runs."""
    n_calls = 0

    def watch(frame: Any, event: str, _: object) -> None:
        nonlocal n_calls
        if event == "call" and frame.f_code.co_name == "chunk_gated_delta_rule":
            n_calls += frame.f_globals["__name__"].startswith("fla.")

    sys.setprofile(watch)
    try:
        work()
    finally:
        sys.setprofile(None)
    return n_calls


def prefill(network: Any, n_tokens: int) -> Callable[[], Any]:
    ids = torch.randint(network.config.vocab_size, (1, n_tokens), device=network.device)
    return functools.partial(network, ids, use_cache=True, logits_to_keep=1)


def verify_peer(network: Any, args: argparse.Namespace) -> str:
    """Returns what ran the Gated DeltaNet."""
    work = prefill(network, args.tokens[0])
    if not work().logits.isfinite().all():
        sys.exit("transformers gave logits that are not finite")
    if args.device == "cpu":
        return "transformers' own, as FLA needs a GPU"
    n_calls, n_layers = count_fla_calls(work), network.config.layer_types.count("linear_attention")
    if n_calls != n_layers:
        sys.exit(f"FLA ran in {n_calls} of {n_layers} layers: transformers did not pick it up")
    return f"FLA {sys.modules['fla'].__version__}, seen running in all {n_layers} layers"


def projections(shape: Shape) -> list[tuple[int, int]]:
    """(outputs, inputs) of each layer's four matrices: those that share an input are joined, as in idem."""
    queries, keys = shape.n_heads * HEAD_SIZE, shape.n_kv_heads * HEAD_SIZE
    gdn_keys, gdn_values = shape.n_gdn_key_heads * GDN_HEAD_SIZE, shape.n_gdn_value_heads * GDN_HEAD_SIZE
    width, sizes = shape.hidden_size, []
    for layer in range(1, shape.n_layers + 1):
        if layer % ATTENTION_INTERVAL:
            sizes += [(2 * (gdn_keys + gdn_values + shape.n_gdn_value_heads), width), (width, gdn_values)]
        else:
            sizes += [(2 * (queries + keys), width), (width, queries)]
        sizes += [(2 * shape.ffn_size, width), (width, shape.ffn_size)]
    return sizes


def time_floor(matrices: list[torch.Tensor], n_tokens: int, args: argparse.Namespace) -> float:
    widths = {matrix.shape[1] for matrix in matrices}
    inputs = {width: matrices[0].new_empty(n_tokens, width).normal_() for width in widths}

    def multiply(matrices: Iterable[torch.Tensor]) -> None:
        for matrix in matrices:
            torch.nn.functional.linear(inputs[matrix.shape[1]], matrix)

    if args.device == "cpu":
        return median_ms(lambda: multiply(matrices), args)
    # As a graph, so that Python's launches are no part of it. cuBLAS must meet each size before the capture.
    multiply({matrix.shape: matrix for matrix in matrices}.values())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        multiply(matrices)
    return median_ms(graph.replay, args)


def time_floors(args: argparse.Namespace) -> list[float]:
    matrices = [
        torch.empty(n, k, dtype=torch.bfloat16, device=args.device).normal_(0, k**-0.5)
        for n, k in projections(SHAPES[args.shape])
    ]
    return [time_floor(matrices, n_tokens, args) for n_tokens in args.tokens]


@torch.no_grad()
def time_transformers(args: argparse.Namespace, host: dict[str, str]) -> list[float]:
    """Adds to `host` what it ran on."""
    if args.device == "cpu":
        hide_fla()
    else:
        importlib.import_module("fla.ops.gated_delta_rule")  # transformers would swallow the error
        host["triton"] = importlib.metadata.version("triton")
        note("FLA compiles and tunes its kernels on first use, unless Triton's cache has them")
    network = random_network(SHAPES[args.shape], args.device)
    host["Gated DeltaNet"] = verify_peer(network, args)
    host["causal-conv1d"] = "installed" if importlib.util.find_spec("causal_conv1d") else "not installed"
    host["attention"] = network.config._attn_implementation
    return [median_ms(prefill(network, n_tokens), args) for n_tokens in args.tokens]


def release_memory() -> None:
    """Two copies of the 27B shape do not fit on one card."""
    gc.collect()
    torch.cuda.empty_cache()


def idem_version(args: argparse.Namespace) -> str:
    return subprocess.check_output([args.idem, "--version"], text=True).split()[-1]


def report(tokens: list[int], ours: dict[str, list[float]], peers: dict[str, list[float]]) -> None:
    rows = [["Tokens", *map(str, tokens)]]
    rows += [[f"{name}, ms", *(f"{ms:.1f}" for ms in times)] for name, times in (peers | ours).items()]
    for name, times in ours.items():
        rows.append(
            [f"{name}, tokens/s", *(f"{1e3 * n / ms:,.0f}" for n, ms in zip(tokens, times, strict=True))]
        )
        for peer, theirs in peers.items():
            ratios = (f"{other / ms:.2f}x" for ms, other in zip(times, theirs, strict=True))
            rows.append([f"{name}, speed against {peer}", *ratios])
    print_table(rows)


def main() -> None:
    args = parse_arguments()
    # idem goes first, while torch holds no device memory.
    ours = {
        "idem" if name == "auto" else f"idem ({name})": time_idem(
            args, "--shape", f"{args.shape}:bf16", "--kernels", name
        )
        for name in args.kernels
    }
    note(f"{ours} ms")
    host = describe_host(args.device) | {"idem": idem_version(args)}
    peers = {"transformers" if args.device == "cpu" else "transformers + FLA": time_transformers(args, host)}
    note(f"{peers} ms")
    release_memory()
    peers[FLOOR] = time_floors(args)

    print(f"Prefill of the {args.shape} shape, random bf16 weights, median of {args.repeat}.\n")
    report(args.tokens, ours, peers)
    print("; ".join(f"{key}: {value}" for key, value in host.items()) + ".")
    if args.json:
        results = {"shape": args.shape, "host": host, "tokens": args.tokens, "prefill_ms": peers | ours}
        args.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
