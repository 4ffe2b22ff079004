"""Layouts that converters and trainers really write, and the sizes of the published models."""

import json
import math
import os
import shutil
import struct
import subprocess

import numpy as np
import pytest
from conftest import BUILD
from models import assert_logprobs_match, edit_header, network_logprobs, random_ids

IDS = random_ids(40)
EMULATOR = BUILD / "emulator"
F8_E4M3 = 43


@pytest.fixture(scope="module")
def score(idem):
    def run(path):
        command = ["score", "-m", path, "--device", "cpu", "--math", "f32"]
        return json.loads(idem(*command, stdin=json.dumps({"ids": IDS})).stdout) | {"fingerprint": None}

    return run


def test_compress_ratios_of_zero(models, score, refused, tmp_path):
    file = models("qwen4_exp").to_gguf()
    expected = score(file.write(tmp_path / "m.gguf"))
    file.keys["{arch}.attention.compress_ratios"] = [0] * 4
    assert score(file.write(tmp_path / "m.gguf")) == expected
    file.tensors = {name: values for name, values in file.tensors.items() if "indexer" not in name}
    refused(file.write(tmp_path / "m.gguf"), "'blk.3.indexer.q_proj.weight' is missing")


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3", "llama"])
def test_fused_qkv(models, score, tmp_path, family):
    file = models(family).to_gguf()
    expected = score(file.write(tmp_path / "m.gguf", "Q8_0"))
    for name in [name for name in file.tensors if name.endswith("attn_q.weight")]:
        parts = [file.tensors.pop(name.replace("_q.", f"_{part}.")) for part in "qkv"]
        file.tensors[name.replace("_q.", "_qkv.")] = np.concatenate(parts)
    assert score(file.write(tmp_path / "m.gguf", "Q8_0")) == expected


@pytest.mark.parametrize(
    ("text", "head", "unused"),
    [
        ("model.language_model.", "", "model.language_model.visual.norm.weight"),
        ("model.language_model.", "", "model.mtp.norm.weight"),
        ("model.language_model.language_model.language_model.", "", "model.language_model.visual.pos.bias"),
        ("language_model.", "model.", "model.language_model.mtp.layers.0.mlp.up_proj.weight_scale"),
    ],
)
def test_prefixes_of_fine_tunes(models, score, tmp_path, text, head, unused):
    def rename(header):
        del header["__metadata__"]
        for name in list(header):
            prefix = head if name == "lm_head.weight" else text
            header[prefix + name.removeprefix("model.")] = header.pop(name)
        header[unused] = {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]}

    shutil.copytree(models("qwen3_5").directory, tmp_path, dirs_exist_ok=True)
    edit_header(tmp_path / "model.safetensors", rename)
    assert score(tmp_path) == score(models("qwen3_5").directory)


def kept(scales):
    """F32 scales to the 18 significant bits that a matrix keeps."""
    fraction, exponent = np.frexp(scales)
    return np.ldexp(np.ceil(fraction.astype("d") * 2**18 - 0.5), exponent - 18).astype("f")


def write_fp8(file, path, names, scale_of):
    """Stores these tensors as F8_E4M3, as llama.cpp's converter does, and leaves their values in `file`."""
    import torch

    stored = dict(file.tensors)
    for name in names:
        values = torch.tensor(file.tensors[name].copy())
        scales = scale_of(name, len(values) if values.ndim == 3 else 1)
        factor = 1
        if scales is not None:
            used = scales if "per_layer" in name else kept(scales)
            factor = torch.tensor(used).reshape(-1, *[1] * (values.ndim - 1))
        codes = (values / factor).clamp(-448, 448).to(torch.float8_e4m3fn)
        file.tensors[name] = (codes.float() * factor).numpy()
        stored[name] = codes.view(torch.int8).numpy()
        if scales is not None:
            stored[name.replace(".weight", ".scale")] = scales
        if name.startswith("blk."):
            stored[name.replace(".weight", ".input_scale")] = np.full(1, 0.3, np.float32)
    type(file)(file.architecture, file.keys, stored).write(path)
    data = bytearray(path.read_bytes())
    for name in names:
        spelled = struct.pack("<Q", len(name)) + name.encode()
        struct.pack_into("<I", data, data.index(spelled) + len(spelled) + 4 + 8 * stored[name].ndim, F8_E4M3)
    path.write_bytes(data)
    return path


def test_fp8_without_scales_is_exact(models, score, tmp_path):
    import torch

    model = models("llama")
    file = model.to_gguf()
    names = [name for name, values in file.tensors.items() if values.ndim == 2]
    network = model.network()
    for parameter in network.parameters():
        if parameter.ndim == 2:
            parameter.data = parameter.data.to(torch.float8_e4m3fn).float()
    path = write_fp8(file, tmp_path / "m.gguf", names, lambda name, count: None)
    assert_logprobs_match(score(path), network_logprobs(network, IDS))


def test_fp8_with_a_scale_for_each_matrix_expert_and_table(models, score, tmp_path):
    file, rng = models("qwen4_exp").to_gguf(), np.random.default_rng(0)
    marks = ("attn_q.", "attn_qkv.", "ssm_out.", "_exps.", "ffn_down_shexp.", "per_layer")
    names = [name for name in file.tensors if any(mark in name for mark in marks)] + ["output.weight"]
    path = write_fp8(
        file, tmp_path / "m.gguf", names, lambda name, count: rng.uniform(2e-3, 4e-3, count).astype("f")
    )
    assert score(path) == score(file.write(tmp_path / "values.gguf"))


def test_a_scale_that_does_not_fit(models, refused, tmp_path):
    file = models("llama").to_gguf()
    file.tensors["blk.0.ffn_up.scale"] = np.ones(96, np.float32)
    path = write_fp8(file, tmp_path / "m.gguf", ["blk.0.ffn_up.weight"], lambda name, count: None)
    refused(path, "'blk.0.ffn_up.scale' has shape [96]")


def write_hollow_model(directory, config):
    """A model of transformers' shapes in BF16, whose weights are a hole in the file. Returns their number."""
    import torch
    import transformers

    with torch.device("meta"):
        network = transformers.AutoModelForCausalLM.from_config(config)
    header, end = {}, 0
    for name, parameter in network.named_parameters():
        offsets = [end, end + 2 * math.prod(parameter.shape)]
        header[name] = {"dtype": "BF16", "shape": list(parameter.shape), "data_offsets": offsets}
        end = offsets[1]
    text = json.dumps(header).encode()
    config.save_pretrained(directory)
    (directory / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text)
    os.truncate(directory / "model.safetensors", 8 + len(text) + end)
    return end // 2


def plan_on_cards(directory, n_cards):
    """(parameters, bytes of weights, context) on emulated cards of 140 GiB."""
    cards = {"IDEM_EMULATE": ",".join(["sm_86"] * n_cards), "IDEM_EMULATE_MIB": str(140 << 10)}
    command = [BUILD / "tests/plan_model", directory, ",".join(f"cuda:{i}" for i in range(n_cards))]
    env = os.environ | cards | {"LD_LIBRARY_PATH": str(EMULATOR)}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return tuple(map(int, done.stdout.split()))


def sizes(n_layers, hidden, n_heads, n_kv_heads, n_value_heads, ffn, n_experts=0, n_chosen=0):
    fields = {"num_hidden_layers": n_layers, "hidden_size": hidden, "linear_num_value_heads": n_value_heads}
    fields |= {"num_attention_heads": n_heads, "num_key_value_heads": n_kv_heads}
    fields["max_position_embeddings"] = 262144
    fields["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    if not n_experts:
        return fields | {"intermediate_size": ffn}
    fields |= {"num_experts": n_experts, "num_experts_per_tok": n_chosen}
    return fields | {"moe_intermediate_size": ffn, "shared_expert_intermediate_size": ffn}


PUBLISHED = {
    "27B": ("qwen3_5_text", sizes(64, 5120, 24, 4, 48, 17408), 1),
    "35B-A3B": ("qwen3_5_moe_text", sizes(40, 2048, 16, 2, 32, 512, 256, 8), 1),
    "122B-A10B": ("qwen3_5_moe_text", sizes(48, 3072, 32, 2, 64, 1024, 256, 8), 2),
    "397B-A17B": ("qwen3_5_moe_text", sizes(60, 4096, 32, 2, 64, 1024, 512, 10), 8),
    "qwen4-35B-A3B": ("qwen4_moe_text", sizes(40, 2048, 16, 2, 32, 512, 256, 8) | {"hc_lowrank": 256}, 1),
    "qwen4": ("qwen4_text", sizes(40, 2048, 16, 2, 32, 12288), 1),
}


@pytest.mark.skipif(not (EMULATOR / "libcuda.so.1").exists(), reason="the emulator needs x86-64")
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_sizes_plan(tmp_path, name):
    import transformers

    model_type, fields, n_cards = PUBLISHED[name]
    n_parameters = write_hollow_model(tmp_path, transformers.AutoConfig.for_model(model_type, **fields))
    found, weight_bytes, context = plan_on_cards(tmp_path, n_cards)
    (tmp_path / "model.safetensors").unlink()  # its size would alarm whatever copies the temporary folders
    assert found == n_parameters
    assert 2 * n_parameters <= weight_bytes <= 2.05 * n_parameters  # a card pads matrices to whole tiles
    assert context == 262144
