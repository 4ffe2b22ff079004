"""Qwen4, which is Flash-Next's design in other sizes, against transformers."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
from conftest import BUILD
from models import QWEN4_FAMILIES, Model, assert_logprobs_match, edit_json, random_ids

IDS = random_ids(150)  # selection starts at position 19
EMULATED = {"LD_LIBRARY_PATH": str(BUILD / "emulator")}
needs_emulator = pytest.mark.skipif(
    not (BUILD / "emulator/libcuda.so.1").exists(), reason="the emulator needs x86-64"
)

# What only the CPU runs, and how a GPU's refusal names it.
CPU_SIZES = {
    "3-streams": ({"hc_count": 3}, "number of residual streams is 3"),
    "blocks-of-16": ({"indexer_compress_ratio": 16, "indexer_budget": 48}, "compression ratio is 16"),
    "index-heads-of-64": ({"indexer_n_heads": 5, "indexer_head_dim": 64}, "indexer's head size is 64"),
    "heads-of-128": ({"head_dim": 128}, "head size in sparse attention is 128"),
    "17-heads-a-group": ({"num_attention_heads": 17, "num_key_value_heads": 1}, "for each KV head is 17"),
}


@pytest.fixture(scope="module")
def score(idem):
    def run(path, *options, device=("cpu", "--math", "f32"), ids=IDS):
        command = ["score", "-m", path, "--device", *device, *options]
        return json.loads(idem(*command, stdin=json.dumps({"ids": ids}), env=EMULATED).stdout) | {
            "fingerprint": None
        }

    return run


@pytest.mark.parametrize("family", QWEN4_FAMILIES)
def test_against_transformers(models, score, tmp_path, family):
    model = models(family)
    scored = score(model.directory)
    print(f"{family}: within {assert_logprobs_match(scored, model.logprobs(IDS)):.2g}")
    assert score(model.directory, "--chunk", 5, "--threads", 3) == scored
    assert score(model.write_directory(tmp_path / "whole", multimodal=True)) == scored

    directory = shutil.copytree(model.directory, tmp_path / "defaults")
    fields = ["indexer_n_heads", "indexer_head_dim", "indexer_compress_ratio", "hc_count"]
    edit_json(directory / "config.json", **dict.fromkeys(fields))
    assert score(directory) == scored
    edit_json(directory / "config.json", indexer_budget=None)  # 2048, so that every token is seen
    assert score(directory)["logprobs"][:20] == scored["logprobs"][:20] and score(directory) != scored


@pytest.mark.parametrize("name", CPU_SIZES)
def test_other_sizes(idem, score, tmp_path, name):
    settings, phrase = CPU_SIZES[name]
    model = Model(tmp_path / "model", "qwen4_exp", linear_num_value_heads=2, **settings)
    scored, expected = score(model.directory), model.logprobs(IDS)
    print(f"{name}: within {assert_logprobs_match(scored, expected):.2g}")
    assert_logprobs_match(score(model.to_gguf().write(tmp_path / "m.gguf")), expected)
    assert score(model.directory, "--chunk", 5) == scored
    assert score(model.directory, "--kv", "int8", "--chunk", 5) == score(model.directory, "--kv", "int8")
    if (BUILD / "emulator/libcuda.so.1").exists():
        done = idem("info", "-m", model.directory, "--device", "cuda", status=1, env=EMULATED)
        assert phrase in done.stderr and "--device cpu" in done.stderr


@needs_emulator
def test_a_gpu_refuses_a_larger_budget(idem, models, tmp_path):
    shutil.copytree(models("qwen4").directory, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", indexer_budget=4096)
    idem("info", "-m", tmp_path, "--device", "cpu")
    assert "budget is 4096" in idem("info", "-m", tmp_path, "--device", "cuda", status=1, env=EMULATED).stderr


@needs_emulator
@pytest.mark.parametrize("family", QWEN4_FAMILIES)
def test_on_the_emulated_gpu(models, score, family):
    """A rounding to f16 now and then changes an expert or a block, so a few tokens may be further off."""
    model, ids, device = models(family), IDS[:70], ("cuda", "--math", "f16")
    scored = score(model.directory, device=device, ids=ids)
    expected = model.logprobs(ids)[np.arange(len(ids) - 1), ids[1:]]
    assert np.quantile(np.abs(np.array(scored["logprobs"][1:]) - expected), 0.8) <= 0.02
    in_host_memory = ["--kv-memory", 1, "--context", 128, "--chunk", 37]
    assert score(model.directory, *in_host_memory, device=device, ids=ids) == scored


def test_the_fingerprint_covers_a_dense_model_s_indexer(idem, models, tmp_path):
    def fingerprint():
        return json.loads(idem("info", "-m", tmp_path, "--device", "cpu", "--json").stdout)["fingerprint"]

    shutil.copytree(models("qwen4").directory, tmp_path, dirs_exist_ok=True)
    found = [fingerprint()]
    for fields in [{"indexer_budget": 32}, {"indexer_budget": 64, "indexer_compress_ratio": 8}]:
        edit_json(tmp_path / "config.json", **fields)
        found.append(fingerprint())
    tensors = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    name = "model.layers.3.self_attn.indexer.k_layernorm.weight"
    safetensors.numpy.save_file(tensors | {name: tensors[name] + 1}, tmp_path / "model.safetensors")
    assert len({*found, fingerprint()}) == 4
