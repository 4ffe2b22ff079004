"""Files that llama.cpp's own quantizer made, and its logprobs, on the CPU.

Skipped unless llama.cpp's programs are on PATH.
"""

import json
import random
import shutil
import subprocess

import numpy as np
import pytest
import vocabulary
from models import Model

pytestmark = pytest.mark.skipif(
    not (shutil.which("llama-quantize") and shutil.which("llama-perplexity")),
    reason="llama-quantize and llama-perplexity are not on PATH",
)

MIXES = ["Q8_0", "Q4_0", "Q5_1", "Q2_K", "Q3_K_M", "Q4_K_M", "IQ4_XS"]
N_CONTEXT, N_CHUNKS = 128, 8


def llama(program, *args):
    done = subprocess.run([program, *map(str, args)], capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]


def write_text(directory):
    (directory / "text").write_text(vocabulary.random_text(random.Random(0), 2000).replace("\0", ""), "utf-8")


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Holds a model whose rows are wide enough for blocks of 256, and a text."""
    path = tmp_path_factory.mktemp("quantized")
    model = Model(
        path / "source", "qwen3_5", hidden_size=256, intermediate_size=512, linear_num_value_heads=2
    )
    model.to_gguf().write(path / "source.gguf")
    write_text(path)
    return path


def llama_logprobs(model, directory):
    """Returns ids [chunk][position], and llama.cpp's logprobs of those past the middle of each chunk.

    Its attention is kept in f32, so that only its products err, and its passes short, so that no BLAS library
    takes them over in f32.
    """
    saved = directory / "logits"
    sizes = ["-c", N_CONTEXT, "-b", N_CONTEXT, "-ub", 16, "--chunks", N_CHUNKS, "-t", 1, "--no-warmup"]
    exact = ["--device", "none", "-fa", "off", "-ctk", "f32", "-ctv", "f32"]
    llama(
        "llama-perplexity", "-m", model, "-f", directory / "text", *sizes, *exact, "--save-all-logits", saved
    )

    # A header, the ids, and then for each position a step, a least logprob and 16-bit counts of steps.
    data = saved.read_bytes()
    n_context, n_vocab, n_chunks = np.frombuffer(data, np.int32, 3, len("_logits_"))
    assert data.startswith(b"_logits_") and (n_context, n_chunks) == (N_CONTEXT, N_CHUNKS)
    ids = np.frombuffer(data, np.int32, N_CHUNKS * N_CONTEXT, 20).reshape(N_CHUNKS, N_CONTEXT)
    layout = [("step", "f4"), ("least", "f4"), ("counts", "u2", n_vocab + n_vocab % 2)]
    rows = np.frombuffer(data, layout, offset=20 + ids.nbytes)
    targets = ids[:, N_CONTEXT // 2 + 1 :].ravel()
    counts = rows["counts"][np.arange(len(rows)), targets]
    return ids, np.where(counts > 0, rows["least"] + rows["step"] * counts, np.nan)  # 0 stands for any lower


def idem_logprobs(idem, model, math, ids):
    lines = "".join(json.dumps({"ids": chunk.tolist()}) + "\n" for chunk in ids)
    done = idem("score", "-m", model, "--device", "cpu", "--math", math, stdin=lines)
    return np.ravel([json.loads(line)["logprobs"][N_CONTEXT // 2 + 1 :] for line in done.stdout.splitlines()])


def root_mean_square(errors):
    return np.sqrt(np.mean(errors**2))


@pytest.mark.parametrize("mix", MIXES)
def test_f32_matches_the_expansion_and_int8_errs_no_more_than_llama_cpp(idem, directory, mix):
    quantized, expanded = directory / f"{mix}.gguf", directory / f"{mix}-expanded.gguf"
    llama("llama-quantize", directory / "source.gguf", quantized, mix)
    llama("llama-quantize", "--allow-requantize", quantized, expanded, "F32")
    ids, theirs = llama_logprobs(quantized, directory)
    exact = idem_logprobs(idem, expanded, "f32", ids)
    f32_error = np.abs(idem_logprobs(idem, quantized, "f32", ids) - exact).max()

    known = np.isfinite(theirs)
    our_error = root_mean_square((idem_logprobs(idem, quantized, "int8", ids) - exact)[known])
    their_error = root_mean_square((theirs - exact)[known])
    print(f"{mix}: f32 within {f32_error:.2g}; int8 errs by {our_error:.3g}, llama.cpp by {their_error:.3g}")
    assert f32_error <= 2e-3
    assert known.mean() > 0.9 and their_error < 0.1 * exact.std(), "llama.cpp's logprobs were misread"
    assert 0 < our_error <= 1.2 * their_error


def test_mixture_of_experts_agrees_with_llama_cpp(idem, tmp_path):
    """In f32, since a rounding that changes an expert would hide everything else."""
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256}
    source = Model(tmp_path / "source", "qwen3_5_moe", **sizes).to_gguf().write(tmp_path / "source.gguf")
    quantized, expanded = tmp_path / "quantized.gguf", tmp_path / "expanded.gguf"
    llama("llama-quantize", source, quantized, "Q4_K_M")
    llama("llama-quantize", "--allow-requantize", quantized, expanded, "F32")
    write_text(tmp_path)
    ids, theirs = llama_logprobs(expanded, tmp_path)
    known = np.isfinite(theirs)
    errors = [
        np.abs(idem_logprobs(idem, path, "f32", ids) - theirs)[known].max() for path in (expanded, quantized)
    ]
    print(f"within {errors[0]:.2g} from the F32 file and {errors[1]:.2g} from the Q4_K_M one")
    assert known.mean() > 0.9 and max(errors) <= 2e-3
