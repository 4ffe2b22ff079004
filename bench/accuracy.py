"""Measures how far idem's distributions are from f32's, on real text, through the executable alone.

Against transformers in f32, each position counts as its 64 best tokens and one outcome for all the others, so
this KL is a lower bound. It is close for trained weights. The yardstick is transformers' own bf16, measured
in the same way. The exit status is 1 if idem is worse than that, or chooses another greedy token.

Against idem's own f32 on the CPU, the KL is over the whole vocabulary. --quantize adds GGUF files of the same
model, each compared with f32 math on that same file.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from report.networks import (
    ROOT,
    Shape,
    default_device,
    describe_host,
    hide_fla,
    random_network,
    train_tokenizer,
)
from tokenizers import Tokenizer

KERNELS, MATHS = ["auto", "portable"], ["auto", "f32", "f16", "bf16", "int8"]
N_VOCAB, N_TOP = 4096, 64
PROMPT_TOKENS, REPLY_TOKENS = 100, 32
F32_EPSILON = 2**-23  # the least probability that a sum of f32 logprobs can tell from none
KL_HEADING = ["Mean KL", "Median KL", "99th percentile", "Same best token"]


class Failure(Exception):
    pass


class Setup(NamedTuple):
    """The options that choose the bits."""

    device: str
    kernels: str = "auto"
    math: str = "auto"


def parse_setup(text: str) -> Setup:
    setup = Setup(*text.split("/")[:3])
    if text.count("/") > 2 or setup.kernels not in KERNELS or setup.math not in MATHS:
        raise argparse.ArgumentTypeError(f"'{text}' is not DEVICE[/{'|'.join(KERNELS)}[/{'|'.join(MATHS)}]]")
    return setup


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "setups",
        type=parse_setup,
        nargs="*",
        default=[Setup(default_device())],
        metavar="DEVICE[/KERNELS[/MATH]]",
        help="where idem runs, as cuda/portable/f16",
    )
    add("--idem", type=Path, nargs="+", default=[ROOT / "build/idem"], help="executables, to compare builds")
    add(
        "--model",
        type=Path,
        help="a Hugging Face directory, as of train_small.py (default: a random Qwen3.5)",
    )
    add("--layers", type=int, default=8, help="of the random model")
    add("--hidden", type=int, default=1024, help="of the random model")
    add("--text", type=Path, help="default: held_out.txt in the model's directory, or this project's source")
    add("--tokens", type=int, default=3000)
    add("--window", type=int, default=3000, help="tokens of one sequence; train_small.py trains on 512")
    add("--quantize", nargs="+", default=[], choices=["Q8_0", "Q6_K", "Q4_K", "Q4_0"], help="needs `gguf`")
    add("--torch-device", default=default_device())
    add("--timeout", type=int, default=120, help="seconds for one call of idem")
    args = parser.parse_args()
    if min(args.tokens, args.window) < 2:
        parser.error("--tokens and --window must be at least 2")
    return args


def read_text(args: argparse.Namespace) -> str:
    if args.text:
        return str(args.text.read_text("utf-8-sig"))
    if args.model and (args.model / "held_out.txt").exists():
        return str((args.model / "held_out.txt").read_text("utf-8"))
    patterns = ["*.md", "docs/**/*.md", "include/*.h", "src/**/*.[ch]"]
    return "\n".join(path.read_text("utf-8") for pattern in patterns for path in sorted(ROOT.glob(pattern)))


def write_random_model(directory: Path, text: str, args: argparse.Namespace) -> Path:
    n_key_heads = max(2, args.hidden // 256)
    shape = Shape(args.layers, args.hidden, 3 * args.hidden, 8, 2, n_key_heads, 3 * n_key_heads, N_VOCAB)
    random_network(shape, args.torch_device).save_pretrained(directory)
    train_tokenizer([text], N_VOCAB).save(str(directory / "tokenizer.json"))
    return directory


def load_network(directory: Path, dtype: torch.dtype, attention: str, device: str) -> Any:
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(directory, dtype=dtype, attn_implementation=attention).to(device).eval()


def network_logprobs(network: Any, ids: list[int]) -> torch.Tensor:
    """Row i predicts token i + 1. The last token has no row."""
    logits = network(torch.tensor([ids], device=network.device), use_cache=False).logits[0, :-1]
    return logits.float().log_softmax(-1).cpu()


class Distance(NamedTuple):
    mean_kl: float
    median_kl: float
    high_kl: float  # the 99th percentile
    same_best: float  # the share of positions

    def cells(self) -> list[str]:
        return [*(f"{kl:.3e}" for kl in self[:3]), f"{self.same_best:.2%}"]


def measure(reference: torch.Tensor, top_ids: torch.Tensor, top_logprobs: torch.Tensor) -> Distance:
    def with_the_rest(logprobs: torch.Tensor) -> torch.Tensor:
        listed = logprobs.double().exp()
        return torch.cat([listed, (1 - listed.sum(-1, keepdim=True)).clamp(F32_EPSILON)], -1)

    p, q = with_the_rest(reference.gather(-1, top_ids)), with_the_rest(top_logprobs)
    # The terms q - p add up to 0, but cancel the first-order effect of each logprob's rounding.
    kl = (torch.xlogy(p, p) - torch.xlogy(p, q) + q - p).sum(-1)
    same_best = (reference.argmax(-1) == top_ids[:, 0]).double().mean()
    return Distance(*(figure.item() for figure in [kl.mean(), kl.median(), kl.quantile(0.99), same_best]))


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_heading(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row("---", *["--:"] * (len(cells) - 1))


class Comparison:
    def __init__(self, directory: Path, text: str, args: argparse.Namespace) -> None:
        self.directory, self.args = directory, args
        self.tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
        self.text, self.ids = self.excerpt(text, args.tokens)
        starts = range(0, len(self.ids) - 1, args.window)
        self.windows = [self.ids[start : start + args.window] for start in starts]
        self.lines = "".join(f"{window}\n" for window in self.windows)
        self.targets = torch.tensor([[token] for window in self.windows for token in window[1:]])
        self.network = load_network(directory, torch.float32, "eager", args.torch_device)
        self.reference = self.read_windows(self.network)
        bf16 = self.read_windows(load_network(directory, torch.bfloat16, "sdpa", args.torch_device))
        top = bf16.topk(N_TOP)
        self.yardstick = measure(self.reference, top.indices, top.values)
        self.bf16_logprobs = bf16.gather(-1, self.targets)[:, 0]
        # In the logprob of the reference's best token.
        self.bf16_error = (bf16 - self.reference).gather(-1, self.reference.argmax(-1, True)).abs().max()
        self.failures: list[str] = []

    def excerpt(self, text: str, n_tokens: int) -> tuple[str, list[int]]:
        offsets = self.tokenizer.encode(text[: 20 * n_tokens], add_special_tokens=False).offsets
        if len(offsets) < 2:
            raise Failure("the text has fewer than two tokens")
        text = text[: offsets[:n_tokens][-1][1]]
        return text, self.tokenizer.encode(text, add_special_tokens=False).ids

    def read_windows(self, network: Any) -> torch.Tensor:
        return torch.cat([network_logprobs(network, window) for window in self.windows])

    def call(self, idem: Path, words: list[object], stdin: str) -> list[Any]:
        context = max(self.args.window, PROMPT_TOKENS + 2 * REPLY_TOKENS)
        command = [str(word) for word in [idem.resolve(), *words, "--context", context]]
        done = subprocess.run(command, input=stdin.encode(), capture_output=True, timeout=self.args.timeout)
        if done.returncode:
            raise Failure(done.stderr.decode(errors="replace").strip())
        return [json.loads(line) for line in done.stdout.splitlines()]

    def options(self, setup: Setup) -> list[str]:
        return [
            f"--model={self.directory}",
            *(f"--{name}={value}" for name, value in setup._asdict().items()),
        ]

    def name(self, idem: Path, setup: Setup) -> str:
        return f"{idem if len(self.args.idem) > 1 else 'idem'}, `{'/'.join(setup)}`"

    def logprob_cells(self, logprobs: torch.Tensor) -> list[str]:
        error = (logprobs - self.reference.gather(-1, self.targets)[:, 0]).abs().max()
        return [f"{(-logprobs.mean()).exp():.5g}", f"{error:.1e}"]

    def score(self, idem: Path, setup: Setup) -> None:
        if self.call(idem, ["tokenize", *self.options(setup)], self.text) != [self.ids]:
            raise Failure("`idem tokenize` and the tokenizers library give different ids")
        lines = self.call(idem, ["score", *self.options(setup), "--top", N_TOP], self.lines)
        tops = [top for line in lines for top in line["top"][1:]]
        ids, values = (
            torch.tensor([[entry[key] for entry in top] for top in tops]) for key in ("id", "logprob")
        )
        distance = measure(self.reference, ids, values)
        logprobs = torch.tensor([logprob for line in lines for logprob in line["logprobs"][1:]])
        print_row(self.name(idem, setup), *distance.cells(), *self.logprob_cells(logprobs))
        if not distance.mean_kl <= self.yardstick.mean_kl:
            self.failures.append(f"{self.name(idem, setup)}: its KL is worse than transformers' bf16")

    def run(self, idem: Path, setup: Setup) -> None:
        """Given the reply so far, each token must be transformers' choice too, or within bf16's error."""
        prompt, prompt_ids = self.excerpt(self.text, PROMPT_TOKENS)
        options = ["--raw", "--json", "--temperature=0", "--ignore-eos", f"--max-tokens={REPLY_TOKENS}"]
        [reply] = self.call(idem, ["run", *self.options(setup), *options], prompt)
        if reply["prompt_ids"] != prompt_ids or len(reply["ids"]) != REPLY_TOKENS:
            raise Failure("`idem run` read other ids than the tokenizers library, or ended early")
        logprobs = network_logprobs(self.network, prompt_ids + reply["ids"])[len(prompt_ids) - 1 :]
        logprobs = logprobs[:, : self.tokenizer.get_vocab_size()]  # idem never picks the head's padding
        gaps = logprobs.max(-1).values - logprobs[range(REPLY_TOKENS), reply["ids"]]
        if not gaps.max() <= 2 * self.bf16_error:
            self.failures.append(f"{self.name(idem, setup)}: it chose a token far from transformers' best")
        others = f" (the others are within {gaps.max():.3f} of it)" if gaps.any() else ""
        print(
            f"- {self.name(idem, setup)} takes transformers' greedy choice at {(gaps == 0).sum()} of "
            f"{REPLY_TOKENS} steps{others}: {json.dumps(reply['text'])}",
            flush=True,
        )

    def compare_with_f32(self, idem: Path, setup: Setup, label: str, model: Path) -> None:
        """With the device left to `auto`, idem runs f32 on the CPU and the compared mode on the first GPU."""
        words: list[object] = [
            "score",
            "--model",
            model,
            "--device",
            "cpu" if setup.device == "cpu" else "auto",
        ]
        words += ["--kernels", setup.kernels, "--math", "f32", "--compare", setup.math]
        [result] = self.call(idem, words, self.lines)
        if not result["compared"]["device"].startswith(setup.device):
            raise Failure(
                f"asked for {setup.device}, but the comparison ran on {result['compared']['device']}"
            )
        distance = Distance(*(result[key] for key in ("kl_mean", "kl_median", "kl_p99", "top1_agreement")))
        perplexities = [f"{result[side]['perplexity']:.5g}" for side in ("compared", "reference")]
        print_row(self.name(idem, setup), label, result["compared"]["math"], *distance.cells(), *perplexities)


@torch.no_grad()
def compare(directory: Path, text: str, scratch: Path, args: argparse.Namespace) -> list[str]:
    comparison = Comparison(directory, text, args)
    runs = [(idem, setup) for setup in args.setups for idem in args.idem]
    model = args.model or f"A random Qwen3.5 of {args.layers} layers, {args.hidden} wide"
    print(f"{model}: {len(comparison.ids)} tokens of text, in windows of {args.window}.")
    print("; ".join(f"{key}: {value}" for key, value in describe_host(args.torch_device).items()) + ".")

    print_heading("Against transformers in f32", *KL_HEADING, "Perplexity", "Worst logprob error")
    f32_logprobs = comparison.reference.gather(-1, comparison.targets)[:, 0]
    print_row("transformers, f32", "", "", "", "", comparison.logprob_cells(f32_logprobs)[0], "")
    bf16_cells = comparison.logprob_cells(comparison.bf16_logprobs)
    print_row("transformers, bf16", *comparison.yardstick.cells(), *bf16_cells)
    for idem, setup in runs:
        comparison.score(idem, setup)
    print()
    for idem, setup in runs:
        comparison.run(idem, setup)

    print_heading("Against idem in f32", "Weights", "Math", *KL_HEADING, "Perplexity", "The same in f32")
    for label in ["as stored", *args.quantize]:
        path = directory
        if label in args.quantize:
            from quantize import write_gguf  # the only use of the package gguf

            path = scratch / f"{label}.gguf"
            write_gguf(comparison.network, path, label)
        for idem, setup in runs:
            comparison.compare_with_f32(idem, setup, label, path)
    return comparison.failures


def main() -> None:
    args = parse_arguments()
    # FLA's products are TF32 even in an f32 network, and so are cuDNN's by default.
    hide_fla()
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    try:
        text = read_text(args)
        with tempfile.TemporaryDirectory() as scratch:
            directory = args.model or write_random_model(Path(scratch) / "random", text, args)
            failures = compare(directory, text, Path(scratch), args)
    except (Failure, OSError, ValueError, subprocess.TimeoutExpired) as error:
        sys.exit(str(error))
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
