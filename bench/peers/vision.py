"""Times a vision tower on one screenshot: idem beside transformers in bf16, with random weights.

    python bench/peers/vision.py --shape 9b:bf16

idem's time is that of a prompt with the image, less that of a text of the same length. Both engines start
from resized pixels in host memory.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import torch
import transformers
from PIL import Image

PATCH, MERGE = 16, 2
LARGE_TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}


def prefill_ms(command: list[str]) -> float:
    [row] = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return float(row["prefill_ms"])


def time_idem(args: argparse.Namespace, n_tokens: int) -> float:
    command = [args.idem, "bench", "--shape", args.shape, "--json", "--generate", "0"]
    command += ["--prompt", str(n_tokens + 8), "--repeat", str(args.repeat), "--kernels", args.kernels]
    with tempfile.NamedTemporaryFile(suffix=".png") as file:
        Image.effect_noise(args.size, 64).convert("RGB").save(file.name, compress_level=1)
        return prefill_ms([*command, "--image", file.name]) - prefill_ms(command)


def time_transformers(args: argparse.Namespace, rows: int, cols: int) -> float:
    from transformers.models.qwen3_5.configuration_qwen3_5 import Qwen3_5VisionConfig
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5VisionModel

    config = Qwen3_5VisionConfig(**LARGE_TOWER, out_hidden_size=args.width, attn_implementation="sdpa")
    with torch.device("cuda"):
        tower = Qwen3_5VisionModel(config).to(torch.bfloat16).eval()
    pixels = torch.randn(rows * cols, 3 * 2 * PATCH * PATCH, dtype=torch.bfloat16).pin_memory()
    grid = torch.tensor([[1, rows, cols]], device="cuda")
    times = []
    with torch.inference_mode():
        for _ in range(args.repeat + 2):
            start = time.perf_counter()
            tower(pixels.cuda(), grid)
            torch.cuda.synchronize()
            times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times[2:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--idem", default=str(Path(__file__).resolve().parents[2] / "build/idem"))
    parser.add_argument("--shape", default="9b:bf16", help="one that has the large tower")
    parser.add_argument("--width", type=int, default=4096, help="that shape's hidden size")
    parser.add_argument("--size", type=int, nargs=2, default=(1920, 1080))
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--repeat", type=int, default=7)
    args = parser.parse_args()
    cols, rows = (round(side / (PATCH * MERGE)) * MERGE for side in args.size)
    ours, theirs = time_idem(args, rows * cols // MERGE**2), time_transformers(args, rows, cols)
    print(f"{torch.cuda.get_device_name()}, {args.size[0]} x {args.size[1]}, {rows * cols} patches")
    print(
        f"idem {ours:.1f} ms, transformers {transformers.__version__} {theirs:.1f} ms: {theirs / ours:.2f}x"
    )


if __name__ == "__main__":
    main()
