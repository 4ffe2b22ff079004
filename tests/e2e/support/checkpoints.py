"""Quantized checkpoints, packed and expanded by the formats' own packages where those have a writer.

A writer takes matrices by their modules' names, and returns the tensors that stand for them, the values that
those hold, and the quantization_config.
"""

import functools
import json
import re
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import safetensors.torch
import torch
from models import Model, edit_json

LARGE = r"(in_proj_qkv|in_proj_z|out_proj|[qkvo]_proj|gate_proj|up_proj|down_proj)$"
SIZES = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2, "full_attention_interval": 2}
EXPERTS = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128, "num_experts": 4}
SHAPES = {
    "dense": ("qwen3_5", SIZES),
    "moe": ("qwen3_5_moe", SIZES | EXPERTS),
    "ragged": ("qwen3_5", SIZES | {"hidden_size": 192, "intermediate_size": 320}),
}


@functools.cache
def write_source(folder, shape):
    """The directory, under `folder`, of a random model to quantize."""
    family, sizes = SHAPES[shape]
    return Model(folder / f"unquantized-{shape}", family, **sizes).directory


def linear(weight):
    layer = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    layer.weight.data = weight.clone()
    return layer


def blocks(weight, n_rows, n_cols):
    """[group of rows][group of columns][values], filled up with zeros."""
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % n_cols, 0, -weight.shape[0] % n_rows))
    return padded.unflatten(1, (-1, n_cols)).unflatten(0, (-1, n_rows)).transpose(1, 2).flatten(2)


def qwen_fp8(matrices, scale_type=torch.bfloat16):
    tensors, values = {}, {}
    for name, weight in matrices.items():
        scales = (blocks(weight, 128, 128).abs().amax(-1) / 448).to(scale_type)
        spread = scales.float().repeat_interleave(128, 0).repeat_interleave(128, 1)
        spread = spread[: weight.shape[0], : weight.shape[1]]
        codes = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        tensors |= {f"{name}.weight": codes, f"{name}.weight_scale_inv": scales}
        values[name] = codes.float() * spread
    config = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    return tensors, values, config | {"weight_block_size": [128, 128]}


def _calibrate(layer):
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    settings, weight = layer.quantization_scheme.weights, layer.weight.data
    sides = {"tensor": weight.shape, "channel": (1, weight.shape[1]), "block": settings.block_structure}
    groups = blocks(weight, *(sides.get(settings.strategy) or (1, settings.group_size)))
    overall = None
    if hasattr(layer, "weight_global_scale"):
        overall = layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), settings, overall)
    layer.weight_scale.data = scales.reshape(layer.weight_scale.shape).bfloat16().float()
    if hasattr(layer, "weight_zero_point"):
        layer.weight_zero_point.data = zeros.reshape(layer.weight_zero_point.shape)
    for name in ("input_scale", "input_global_scale"):
        if hasattr(layer, name):
            getattr(layer, name).data.fill_(1)


def compressed_tensors(matrices, *presets, **weight_settings):
    """The matrices take the presets in turn."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.compressors.nvfp4 import base as nvfp4

    network = torch.nn.ModuleDict({f"m{i}": linear(weight) for i, weight in enumerate(matrices.values())})
    groups = {}
    for i, preset in enumerate(presets):
        groups[f"group_{i}"] = quantization.preset_name_to_scheme(preset, list(network)[i :: len(presets)])
        for key, value in weight_settings.items():
            setattr(groups[f"group_{i}"].weights, key, value)
    quantization.apply_quantization_config(network, quantization.QuantizationConfig(config_groups=groups))
    for layer in network.values():
        _calibrate(layer)
    compressor = ModelCompressor.from_pretrained_model(network)
    compressor.compress_model(network)
    tensors = {}
    for name, layer in zip(matrices, network.values(), strict=True):
        for key, tensor in layer.state_dict().items():
            is_wide_scale = key == "weight_scale" and tensor.dtype == torch.float32
            tensors[f"{name}.{key}"] = tensor.bfloat16() if is_wide_scale else tensor.clone()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "config.json"
        path.write_text("{}")
        compressor.update_config(folder)
        config = json.loads(path.read_text())["quantization_config"]
    in_f32 = functools.partial(nvfp4.unpack_fp4_from_uint8, dtype=torch.float32)
    with mock.patch.object(nvfp4, "unpack_fp4_from_uint8", in_f32):  # or it rounds to bf16
        compressor.decompress_model(network)
    values = {name: layer.weight.data.float() for name, layer in zip(matrices, network.values(), strict=True)}
    return tensors, values, config


def modelopt(matrices):
    """NVFP4 and FP8 in turn, as compressed-tensors packs them, under ModelOpt's names."""
    packed, values, _ = compressed_tensors(matrices, "NVFP4", "FP8")
    names = {
        "weight_packed": "weight",
        "weight_global_scale": "weight_scale_2",
        "input_global_scale": "input_scale",
    }
    tensors = {}
    for name, tensor in packed.items():
        module, key = name.rsplit(".", 1)
        tensors[f"{module}.{names.get(key, key)}"] = (1 / tensor).squeeze() if "global" in key else tensor
    return tensors, values, {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}


def auto_round(matrices, packing_format, group_size=128, is_symmetric=False):
    from auto_round.export.export_to_autoround.export import dynamic_import_quant_linear_for_packing

    packer = dynamic_import_quant_linear_for_packing(packing_format, 4, group_size, is_symmetric)
    tensors, values = {}, {}
    for name, weight in matrices.items():
        groups = blocks(weight, 1, group_size)
        scales = ((groups.amax(-1) - groups.amin(-1)) / 15).half().float()
        zeros = (-groups.amin(-1) / scales).round().clamp(1, 15)
        if is_symmetric:  # the greatest magnitude takes the code -8, so scales have either sign
            scales = (groups.gather(-1, groups.abs().argmax(-1, True))[..., 0] / -8).half().float()
            zeros = torch.full_like(scales, 8)
        spread, middle = (x.repeat_interleave(group_size, 1)[:, : weight.shape[1]] for x in (scales, zeros))
        values[name] = ((weight / spread + middle).round().clamp(0, 15) - middle) * spread
        if "awq" in packing_format:
            layer = packer.from_linear(linear(values[name]), 4, group_size, scales=scales.T, zeros=zeros.T)
        else:
            layer = packer(4, group_size, weight.shape[1], weight.shape[0], False)
            layer.device = "cpu"
            layer.pack(linear(values[name]), scales, zeros)
        tensors |= {f"{name}.{key}": tensor.contiguous() for key, tensor in layer.state_dict().items()}
    config = {"quant_method": "auto-round", "bits": 4, "group_size": group_size, "sym": is_symmetric}
    return tensors, values, config | {"packing_format": packing_format, "data_type": "int"}


def gptq(matrices):
    """With the list of groups and the empty biases that AutoGPTQ writes."""
    tensors, values, _ = auto_round(matrices, "auto_round:auto_gptq")
    for name, weight in matrices.items():
        tensors[f"{name}.g_idx"] = torch.arange(weight.shape[1], dtype=torch.int32) // 128
        tensors[f"{name}.bias"] = torch.zeros(len(weight), dtype=torch.float16)
    return tensors, values, {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False}


def awq(matrices):
    tensors, values, _ = auto_round(matrices, "auto_round:auto_awq", 64)
    return tensors, values, {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}


def edit_tensors(directory, edit):
    path = directory / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
    edit(tensors)
    safetensors.torch.save_file(tensors, path, {"format": "pt"})


def write(source, folder, writer, modules=LARGE):
    """Returns the directories of the checkpoint and of its expansion to F32."""
    stored = safetensors.torch.load_file(source / "model.safetensors")
    names = [name.removesuffix(".weight") for name in stored]
    matrices = {name: stored[f"{name}.weight"] for name in names if re.search(modules, name)}
    packed, values, config = writer(matrices)
    quantized, expanded = (shutil.copytree(source, folder / name) for name in ("quantized", "expanded"))

    def pack(tensors):
        for name in matrices:
            del tensors[f"{name}.weight"]
        tensors |= packed

    edit_tensors(quantized, pack)
    edit_json(quantized / "config.json", quantization_config=config)
    edit_tensors(
        expanded, lambda tensors: tensors.update({f"{n}.weight": v.contiguous() for n, v in values.items()})
    )
    return quantized, expanded
