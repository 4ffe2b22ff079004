"""MoE and Flash-Next files that idem refuses, each with a message that names the cause."""

import shutil

import numpy as np
import pytest
import safetensors.numpy
from models import edit_header, edit_json

PLE = "model.layers.1.ple.ple_embedding."
SHARD = PLE + "ngram_embedding.shard_{}.weight"
EXPERT = "model.layers.0.mlp.experts.{}.up_proj.weight"


@pytest.fixture
def directory(models, tmp_path):
    return shutil.copytree(models("qwen4_exp").directory, tmp_path / "model")


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"num_experts_per_tok": 9}, "cannot choose 9 of 8"),
        ({"num_experts": 7}, "has shape [8, 64], but the configuration calls for [7, 64]"),
        ({"moe_intermediate_size": 40}, "size of an expert is 40; idem needs a multiple of 32"),
        ({"hidden_size": 72}, "is 72; idem needs a multiple of 32"),
        ({"mlp_only_layers": [0]}, "dense layers"),
        ({"norm_topk_prob": "no"}, "true or false"),
        ({"hc_count": 1}, "at least 2 residual streams"),
        ({"hc_count": 9}, "hc_count"),
        ({"hc_lowrank": 4}, "rank of the hyper-connections is 4"),
        ({"output_gate_type": "tanh"}, "output_gate_type"),
        ({"indexer_n_heads": 65}, "indexer_n_heads"),
        ({"indexer_kv_heads": 2}, "indexer_kv_heads"),
        ({"indexer_head_dim": 100}, "head size of the indexer is 100"),
        ({"indexer_compress_ratio": 2}, "compression ratio is 2"),
        ({"indexer_compress_ratio": 12}, "compression ratio is 12"),
        ({"indexer_budget": None}, "'indexer_budget' is missing"),
        ({"indexer_budget": 18}, "budget is 18"),
        ({"rope_parameters": {"rope_theta": 1e7}}, "rope turns 256"),
        ({"ple_layer_ids": [0]}, "count from 1"),
        ({"ple_layer_ids": [5]}, "beyond the 4"),
        ({"ple_layer_ids": [4]}, "an attention layer"),
        ({"ple_layer_ids": []}, "cannot use tensor 'model.layers.1.ple."),
        ({"ngram_size": 1}, "up to 1 long"),
        ({"ple_embed_dim": 130}, "ple_embed_dim"),
        ({"ple_embed_dim": 132}, "n-gram embedding is 132"),
        ({"ple_conv_kernel_size": 1}, "convolution is 1 long"),
        ({"eos_token_id": None}, "eos_token_id"),
        ({"eos_token_id": 520}, "outside the vocabulary"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method 'hqq'"),
    ],
)
def test_config(refused, directory, fields, phrase):
    edit_json(directory / "config.json", **fields)
    refused(directory, str(directory), phrase)


@pytest.mark.parametrize(
    ("name", "change", "phrase"),
    [
        (EXPERT.format(7), None, "experts.7.up_proj.weight' is missing"),
        (EXPERT.format(3), lambda values: values.astype(np.float16), "expert 0 is F32 and expert 3 is F16"),
        (SHARD.format(0), None, "shard_0.weight' is missing"),
        (SHARD.format(5), None, "in 5 shards"),
        (SHARD.format(11), lambda values: values[:1], "n-gram head 3 takes"),
        (SHARD.format(2), lambda values: values.astype(np.float16), "another type than the table's first"),
        (SHARD.format(2), lambda values: values[:, :16].copy(), "the configuration calls for"),
        (PLE + "layer_multipliers", lambda values: values.astype(np.float32), "must be I64"),
        (PLE + "layer_multipliers", lambda values: -values, "multiplier 0 is -"),
        (PLE + "ngram_heads_vocab_sizes", lambda values: 0 * values, "takes 0 rows"),
        (PLE + "ngram_heads_offsets", lambda values: values - 1, "from row -1"),
        (PLE + "ngram_heads_offsets", lambda values: 0 * values + (2**63 - 1), "n-gram head 0"),
    ],
)
def test_tensors(refused, directory, name, change, phrase):
    tensors = safetensors.numpy.load_file(directory / "model.safetensors")
    values = tensors.pop(name)
    safetensors.numpy.save_file(
        tensors | ({name: change(values)} if change else {}), directory / "model.safetensors"
    )
    refused(directory, phrase)


@pytest.mark.parametrize(
    ("name", "fields", "phrase"),
    [
        (SHARD.format(0), {"dtype": "F8_E4M3"}, "its shape needs"),
        (SHARD.format(0), {"dtype": "F8_E5M2"}, "has type F8_E5M2"),
        (SHARD.format(0), {"dtype": "F8_E4M3", "shape": [2**31, 32]}, "2147483648 rows"),
        (EXPERT.format(0), {"dtype": "F8_E4M3"}, "its shape needs"),
        (PLE + "layer_multipliers", {"data_offsets": [0, 8]}, "its shape needs 24"),
    ],
)
def test_safetensors_header(refused, directory, name, fields, phrase):
    edit_json(directory / "config.json", quantization_config={"quant_method": "fp8"})
    edit_header(directory / "model.safetensors", lambda header: header[name].update(fields))
    refused(directory, name, phrase)


@pytest.mark.parametrize(
    ("key", "value", "phrase"),
    [
        ("expert_count", None, "expert_count"),
        (
            "expert_feed_forward_length",
            64,
            "has shape [8, 32, 64], but the configuration calls for [8, 64, 64]",
        ),
        ("expert_gating_func", 2, "other than a softmax"),
        ("expert_weights_scale", 2.5, "expert_weights_scale"),
        ("hyper_connection.count", 1, "residual streams"),
        ("attention.indexer.head_count", 65, "indexer.head_count"),
        ("attention.indexer.top_k", 18, "budget is 18"),
        ("attention.compress_ratios", [0, 0, 0, 3], "compression ratio is 3"),
        ("ple.layers", [0, 1], "room for one"),
        ("ple.layers", [-1], "beyond the 4"),
        ("ple.eos_token_id", None, "ple.eos_token_id"),
        ("ple.layer_multipliers", (3, 5), "has 2 values, but the configuration calls for 3"),
        ("ple.layer_multipliers", (3, 5, 2**60), "multiplier 2"),
        ("ple.head_offsets", (0,) * 100, "has 100 values"),
        ("ple.head_offsets", (0, 0, 0, 400), "n-gram head 3"),
    ],
)
def test_gguf_keys(refused, models, tmp_path, key, value, phrase):
    file = models("qwen4_exp").to_gguf()
    file.keys["{arch}." + key] = value
    file.keys = {key: value for key, value in file.keys.items() if value is not None}
    refused(file.write(tmp_path / "m.gguf"), "m.gguf", phrase)


def test_gguf_of_a_fork(refused, models, tmp_path):
    file = models("qwen4_exp").to_gguf()
    file.tensors["ple_ngram_embd.0.weight"] = file.tensors.pop("per_layer_token_embd.weight")
    refused(file.write(tmp_path / "m.gguf"), "'ple_ngram_embd.0.weight'", "a fork of llama.cpp")


@pytest.mark.parametrize(
    ("module", "phrase"),
    [
        ("mlp.experts.0.up_proj", "routed experts cannot be adapted"),
        ("self_attn.indexer.index_qk_proj", "the indexer and the n-gram table cannot be adapted"),
    ],
)
def test_lora(idem, models, tmp_path, module, phrase):
    edit_json(tmp_path / "adapter_config.json", peft_type="LORA", r=1, lora_alpha=1)
    name = f"base_model.model.model.layers.3.{module}.lora_A.weight"
    safetensors.numpy.save_file({name: np.ones((1, 64), np.float32)}, tmp_path / "adapter_model.safetensors")
    assert phrase in idem("info", "-m", models("qwen4_exp").directory, "--lora", tmp_path, status=1).stderr
