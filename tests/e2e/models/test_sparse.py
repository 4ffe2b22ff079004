"""Small random MoE and Flash-Next models against transformers, from every layout of their files."""

import json
import shutil

import numpy as np
import pytest
import safetensors
from conftest import BUILD
from models import (
    NGRAM_EOS,
    SPARSE_FAMILIES,
    Model,
    assert_logprobs_match,
    edit_json,
    network_logprobs,
    random_ids,
)

TABLE = "model.layers.1.ple.ple_embedding.ngram_embedding"
EMULATED = {"LD_LIBRARY_PATH": str(BUILD / "emulator")}
needs_emulator = pytest.mark.skipif(
    not (BUILD / "emulator/libcuda.so.1").exists(), reason="the emulator needs x86-64"
)


def prompt(n_tokens):
    """EOS stands first, alone, twice in a row and one token apart."""
    ids = random_ids(n_tokens)
    for position in (0, 9, 30, 31, 62, 64):
        ids[position] = NGRAM_EOS
    return ids


IDS = prompt(150)  # selection starts at position 19


@pytest.fixture(scope="module")
def score(idem):
    def run(path, *options, ids=IDS):
        command = ["score", "-m", path, "--device", "cpu", "--math", "f32", *options]
        return json.loads(idem(*command, stdin=json.dumps({"ids": ids})).stdout) | {"fingerprint": None}

    return run


def fingerprint(idem, path):
    return json.loads(idem("info", "-m", path, "--device", "cpu", "--json").stdout)["fingerprint"]


def stored_names(directory):
    with safetensors.safe_open(directory / "model.safetensors", "numpy") as file:
        return set(file.keys())


@pytest.mark.parametrize("family", SPARSE_FAMILIES)
def test_directory_in_each_layout(models, score, tmp_path, family):
    model = models(family)
    scored = score(model.directory)
    print(f"{family}: within {assert_logprobs_match(scored, model.logprobs(IDS)):.2g}")
    fused = model.write_directory(tmp_path / "fused", fused=True)
    assert "model.layers.0.mlp.experts.7.up_proj.weight" in stored_names(model.directory)
    assert "model.layers.0.mlp.experts.gate_up_proj" in stored_names(fused)
    if family == "qwen4_exp":
        assert f"{TABLE}.shard_11.weight" in stored_names(model.directory)
        assert f"{TABLE}.weight" in stored_names(fused)
    assert score(fused) == scored
    assert score(model.write_directory(tmp_path / "whole", shard_bytes=500_000, multimodal=True)) == scored


@pytest.mark.parametrize("type_name", ["F32", "BF16", "Q8_0"])
@pytest.mark.parametrize("family", SPARSE_FAMILIES)
def test_gguf(models, score, tmp_path, family, type_name):
    model = models(family)
    path = model.to_gguf().write(tmp_path / "model.gguf", type_name, tensors_per_part=40)
    assert_logprobs_match(score(path), model.logprobs(IDS, type_name))


def test_fused_gguf_with_a_draft_block_gives_the_same_bits(idem, models, score, tmp_path):
    file = models("qwen4_exp").to_gguf()
    plain = file.write(tmp_path / "plain.gguf", "Q8_0")
    fusions = {
        "ffn_gate_up_exps": ["ffn_gate_exps", "ffn_up_exps"],
        "hc_attn_down_inject": ["hc_attn_down", "hc_attn_inject"],
        "hc_ffn_down_inject": ["hc_ffn_down", "hc_ffn_inject"],
    }
    for layer in range(4):
        for whole, parts in fusions.items():
            rows = [file.tensors.pop(f"blk.{layer}.{part}.weight") for part in parts]
            file.tensors[f"blk.{layer}.{whole}.weight"] = np.concatenate(rows, axis=-2)
    file.tensors["blk.0.ffn_gate_inp_shexp.weight"] = file.tensors["blk.0.ffn_gate_inp_shexp.weight"][None]
    file.tensors |= {n.replace("blk.3.", "blk.4."): v for n, v in file.tensors.items() if "blk.3." in n}
    file.keys |= {"{arch}.block_count": 5, "{arch}.nextn_predict_layers": 1}
    file.keys["{arch}.attention.compress_ratios"] += [0]
    fused = file.write(tmp_path / "fused.gguf", "Q8_0")
    assert (score(fused), fingerprint(idem, fused)) == (score(plain), fingerprint(idem, plain))


def test_the_real_budget(score, tmp_path):
    settings = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    settings |= {"ple_layer_ids": [1], "linear_num_value_heads": 2, "num_attention_heads": 2}
    model, ids = Model(tmp_path, "qwen4_exp", indexer_budget=2048, **settings), prompt(2200)
    expected = model.logprobs(ids)
    print(f"within {assert_logprobs_match(score(model.directory, ids=ids), expected):.2g}")
    edit_json(tmp_path / "config.json", indexer_budget=2044)
    with pytest.raises(AssertionError, match="off by"):
        assert_logprobs_match(score(model.directory, ids=ids), expected)


@pytest.mark.parametrize(
    "settings",
    [
        {"ple_layer_ids": [1, 3], "ngram_size": 4, "ple_conv_kernel_size": 2, "ple_embed_dim": 24},
        {"ple_layer_ids": [], "output_gate_type": None, "norm_topk_prob": False, "hc_lowrank": 8},
        {
            "layer_types": ["full_attention", "linear_attention"] * 2,
            "eos_token_id": [NGRAM_EOS, 7],
            "tie_word_embeddings": True,
        },
    ],
    ids=["two-tables", "plain", "two-indexers"],
)
def test_other_flash_next_settings(score, tmp_path, settings):
    model = Model(tmp_path, "qwen4_exp", linear_num_value_heads=2, **settings)
    scored = score(model.directory)
    assert_logprobs_match(scored, model.logprobs(IDS))
    assert score(model.directory, "--chunk", 5) == scored


@pytest.mark.parametrize("kind", ["full_attention", "qwen_sparse_attention", "indexed_attention"])
def test_each_name_of_sparse_attention(idem, models, tmp_path, kind):
    directory = models("qwen4_exp").directory
    shutil.copytree(directory, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", layer_types=["linear_attention"] * 3 + [kind])
    assert fingerprint(idem, tmp_path) == fingerprint(idem, directory)


def test_fp8_table(idem, models, score, tmp_path):
    import safetensors.torch
    import torch

    model, scale = models("qwen4_exp"), torch.tensor([0.002])
    shutil.copytree(model.directory, tmp_path, dirs_exist_ok=True)
    tensors = safetensors.torch.load_file(model.directory / "model.safetensors")
    shards = [f"{TABLE}.shard_{i}.weight" for i in range(12)]
    tensors |= {name: (tensors[name] / scale).clamp(-448, 448).to(torch.float8_e4m3fn) for name in shards}
    safetensors.torch.save_file(tensors | {f"{TABLE}.weight_scale": scale}, tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "fp8"})
    network = model.network()
    network.get_submodule(TABLE).weight.data = torch.cat([tensors[name].float() for name in shards]) * scale
    assert_logprobs_match(score(tmp_path), network_logprobs(network, IDS))
    found = json.loads(idem("info", "-m", tmp_path, "--device", "cpu", "--json").stdout)["model"]
    assert (found["ngram_type"], found["ngram_bytes"]) == ("F8_E4M3", model.weights[f"{TABLE}.weight"].size)


def test_description(idem, models):
    model = models("qwen4_exp")
    found = json.loads(idem("info", "-m", model.directory, "--device", "cpu", "--json").stdout)["model"]
    n_parameters = sum(values.size for values in model.weights.values())
    table_bytes = model.weights[f"{TABLE}.weight"].nbytes
    expected = {
        "architecture": "qwen4_exp",
        "experts": 8,
        "chosen_experts": 3,
        "expert_size": 32,
        "ffn_size": 64,
    }
    expected |= {"streams": 4, "attention_budget": 16, "ngram_layers": 1, "ngram_bytes": table_bytes}
    expected |= {"parameters": n_parameters, "weight_bytes": 4 * n_parameters - table_bytes}
    assert {key: found[key] for key in expected} == expected


def test_the_fingerprint_covers_each_new_weight_and_setting(idem, models, tmp_path):
    def changed(tensor=None, keys=None):
        file = models("qwen4_exp").to_gguf()
        file.tokenizer = None
        file.keys |= {"{arch}." + key: value for key, value in (keys or {}).items()}
        if tensor:
            file.tensors[tensor] = file.tensors[tensor].copy()
            file.tensors[tensor].flat[-1] += 1
        return fingerprint(idem, file.write(tmp_path / "m.gguf"))

    file = models("qwen4_exp").to_gguf()
    marks = ("blk.3.ffn_", "blk.3.hc_", "blk.3.indexer.", "blk.1.ple_", "output_hc", "per_layer")
    found = [changed(), *(changed(name) for name in file.tensors if name.startswith(marks))]
    settings = {"expert_used_count": 2, "expert_weights_norm": False, "attention.indexer.top_k": 20}
    settings |= {"ple.eos_token_id": 2, "ple.layer_multipliers": (3, 5, 7), "ple.head_offsets": (0,) * 4}
    settings |= {"ple.head_vocab_sizes": (5,) * 4}
    found += [changed(keys={key: value}) for key, value in settings.items()]
    assert len(set(found)) == len(found) == 38


@needs_emulator
@pytest.mark.parametrize("family", SPARSE_FAMILIES)
def test_on_the_emulated_gpu(idem, models, tmp_path, family):
    """A rounding to f16 now and then changes an expert or a block, so a few tokens may be further off."""
    model, ids = models(family), IDS[:70]
    command = [
        "score",
        "-m",
        model.to_gguf().write(tmp_path / "m.gguf", "Q8_0"),
        "--device",
        "cuda",
        "--math",
        "f16",
    ]
    done = idem(*command, stdin=json.dumps({"ids": ids}), env=EMULATED)
    expected = model.logprobs(ids, "Q8_0")[np.arange(len(ids) - 1), ids[1:]]
    errors = np.abs(np.array(json.loads(done.stdout)["logprobs"][1:]) - expected)
    assert np.quantile(errors, 0.8) <= 0.02


@needs_emulator
def test_experts_get_a_larger_chunk_on_a_gpu(idem):
    def chunk(shape, *options):
        command = ["info", "--shape", shape, "--yarn", 4, "--json", *options]
        return json.loads(idem(*command, env=EMULATED).stdout)["plan"]["chunk"]

    assert chunk("tiny-moe", "--device", "cuda") == 16384
    assert chunk("tiny-plain", "--device", "cuda") == 4096
    assert chunk("tiny-moe", "--device", "cpu") == 256
