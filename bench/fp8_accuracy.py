"""Sets fp8 math beside the same recipe in PyTorch, on a model of train_small.py.

The large projections get Qwen's FP8: a BF16 scale for each 128 x 128 weights. The recipe quantizes each 128
inputs of a token, multiplies exactly, and has bf16 everywhere else. KL is from the unquantized model in f32,
as accuracy.py measures it. The exit status is 1 if idem's is the greater.
"""

import argparse
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

import safetensors.torch
import torch
from accuracy import KL_HEADING, N_TOP, Comparison, Distance, load_network, measure, print_heading, print_row
from report.networks import ROOT, default_device, hide_fla

BLOCK, FP8_MAX = 128, 448
LARGE = re.compile(r"(in_proj_qkv|in_proj_z|out_proj|[qkvo]_proj|gate_proj|up_proj|down_proj)(\.weight)?$")


def to_fp8(values: torch.Tensor) -> torch.Tensor:
    return values.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)


def quantize(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The codes, the scales and the values."""
    blocks = weight.float().unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
    scales = (blocks.abs().amax((1, 3), keepdim=True) / FP8_MAX).bfloat16()
    codes = to_fp8(blocks / scales)
    return codes.reshape(weight.shape), scales[:, 0, :, 0], (codes.float() * scales).reshape(weight.shape)


class Recipe(torch.nn.Module):
    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self.values = quantize(weight)[2]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        blocks = x.float().unflatten(-1, (-1, BLOCK))
        scales = blocks.abs().amax(-1, keepdim=True).clamp(1e-10) / FP8_MAX
        return ((to_fp8(blocks / scales).float() * scales).flatten(-2) @ self.values.T).bfloat16()


def write_checkpoint(source: Path, directory: Path) -> None:
    shutil.copytree(source, directory, dirs_exist_ok=True)
    tensors = safetensors.torch.load_file(source / "model.safetensors")
    for name in list(filter(LARGE.search, tensors)):
        tensors[name], tensors[f"{name}_scale_inv"], _ = quantize(tensors[name])
    safetensors.torch.save_file(tensors, directory / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
    (directory / "config.json").write_text(json.dumps(config))


def measure_recipe(comparison: Comparison, args: argparse.Namespace) -> Distance:
    network = load_network(args.model, torch.bfloat16, "sdpa", args.torch_device)
    for name, module in list(network.named_modules()):
        if LARGE.search(name):
            network.set_submodule(name, Recipe(module.weight))
    top = comparison.read_windows(network).topk(N_TOP)
    return measure(comparison.reference, top.indices, top.values)


def measure_idem(comparison: Comparison, args: argparse.Namespace, model: Path, math: str) -> Distance:
    words = ["score", "-m", model, "--device", args.device, "--math", math, "--top", N_TOP]
    tops = [top for line in comparison.call(args.idem, words, comparison.lines) for top in line["top"][1:]]
    ids, values = (torch.tensor([[entry[key] for entry in top] for top in tops]) for key in ("id", "logprob"))
    return measure(comparison.reference, ids, values)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--device", default=default_device())
    parser.add_argument("--idem", type=Path, default=ROOT / "build/idem")
    parser.set_defaults(tokens=6000, window=512, timeout=120, torch_device=default_device())
    args = parser.parse_args()
    hide_fla()
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    comparison = Comparison(args.model, (args.model / "held_out.txt").read_text(), args)
    with tempfile.TemporaryDirectory() as scratch:
        write_checkpoint(args.model, Path(scratch))
        recipe, ours = measure_recipe(comparison, args), measure_idem(comparison, args, Path(scratch), "fp8")
        print_heading(f"{len(comparison.ids)} tokens", *KL_HEADING)
        print_row("FP8 weights, the recipe in PyTorch", *recipe.cells())
        print_row("FP8 weights, `fp8`", *ours.cells())
        print_row("FP8 weights, `bf16`", *measure_idem(comparison, args, Path(scratch), "bf16").cells())
        print_row("BF16 weights, `fp8`", *measure_idem(comparison, args, args.model, "fp8").cells())
    sys.exit(ours.mean_kl > recipe.mean_kl)


if __name__ == "__main__":
    main()
