"""Logprobs of small random models against transformers, from every kind of file."""

import json

import pytest
from models import FAMILIES, Model, assert_logprobs_match, network_logprobs, random_ids

IDS = random_ids(150)  # crosses two KV pages and GDN chunks


@pytest.fixture
def score(idem):
    def run(path, *options):
        line = json.dumps({"ids": IDS}) + "\n"
        return json.loads(
            idem("score", "-m", path, "--device", "cpu", "--math", "f32", *options, stdin=line).stdout
        )

    return run


@pytest.mark.parametrize("family", FAMILIES)
def test_directory(models, score, family):
    model = models(family)
    assert_logprobs_match(score(model.directory), model.logprobs(IDS))


@pytest.mark.parametrize(("family", "dtype"), [("qwen3_5", "bfloat16"), ("llama", "float16")])
def test_sharded_16_bit_directory(models, score, tmp_path, family, dtype):
    import torch

    model = models(family)
    model.write_directory(tmp_path, dtype, shard_bytes=200_000, multimodal=family == "qwen3_5")
    names = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(names.values())) > 2
    assert any(name.startswith("model.visual.") for name in names) == (family == "qwen3_5")
    network = model.network()
    for parameter in network.parameters():
        parameter.data = parameter.data.to(getattr(torch, dtype)).float()
    assert_logprobs_match(score(tmp_path), network_logprobs(network, IDS))


@pytest.mark.parametrize("type_name", ["F32", "F16", "BF16", "Q8_0"])
@pytest.mark.parametrize("family", FAMILIES)
def test_split_gguf(models, score, tmp_path, family, type_name):
    model = models(family)
    path = model.to_gguf().write(tmp_path / "model.gguf", type_name, tensors_per_part=9)
    assert_logprobs_match(score(path), model.logprobs(IDS, type_name))


@pytest.mark.parametrize("family", FAMILIES)
def test_other_tying(score, tmp_path, family):
    tied = not FAMILIES[family].get("tie_word_embeddings")
    model = Model(tmp_path / "text", family, tie_word_embeddings=tied)
    expected = model.logprobs(IDS)
    assert_logprobs_match(score(model.directory), expected)
    assert_logprobs_match(score(model.to_gguf().write(tmp_path / "model.gguf")), expected)
    if family == "qwen3_5":
        assert_logprobs_match(score(model.write_directory(tmp_path / "whole", multimodal=True)), expected)


def test_layer_types_override_the_interval(score, tmp_path):
    kinds = ["full_attention", "linear_attention", "full_attention", "linear_attention"]
    model = Model(tmp_path, "qwen3_5", layer_types=kinds, linear_num_value_heads=2)
    expected = model.logprobs(IDS)
    assert_logprobs_match(score(model.directory), expected)
    file = model.to_gguf()
    file.keys["{arch}.attention.recurrent_layers"] = [kind == "linear_attention" for kind in kinds]
    assert_logprobs_match(score(file.write(tmp_path / "model.gguf")), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_yarn(models, score, tmp_path, family):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}
    model = Model(tmp_path, family, rope_parameters=FAMILIES[family]["rope_parameters"] | yarn)
    expected = model.logprobs(IDS)
    scored, plain = score(model.directory), score(models(family).directory)
    assert_logprobs_match(scored, expected)
    assert_logprobs_match(score(model.to_gguf().write(tmp_path / "model.gguf")), expected)
    assert scored != plain
    assert score(models(family).directory, "--yarn", 4) == scored
    assert score(model.directory, "--yarn", 1) == plain
