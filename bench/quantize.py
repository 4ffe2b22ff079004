"""Converts a dense Qwen3.5 network of transformers to a quantized GGUF file, for accuracy.py.

The K-quants here take each group's range as it is, without llama.cpp's search for better scales. The file has
no tokenizer.
"""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
from peers.random_gguf import GDN_HEAD_SIZE, Shape, open_writer

NAMES = {
    "embed_tokens.weight": "token_embd.weight",
    "norm.weight": "output_norm.weight",
    "lm_head.weight": "output.weight",
    "input_layernorm.weight": "attn_norm.weight",
    "post_attention_layernorm.weight": "post_attention_norm.weight",
    "linear_attn.in_proj_qkv.weight": "attn_qkv.weight",
    "linear_attn.in_proj_z.weight": "attn_gate.weight",
    "linear_attn.in_proj_b.weight": "ssm_beta.weight",
    "linear_attn.in_proj_a.weight": "ssm_alpha.weight",
    "linear_attn.conv1d.weight": "ssm_conv1d.weight",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm.weight": "ssm_norm.weight",
    "linear_attn.out_proj.weight": "ssm_out.weight",
    "self_attn.o_proj.weight": "attn_output.weight",
    **{f"self_attn.{x}_proj.weight": f"attn_{x}.weight" for x in "qkv"},
    **{f"self_attn.{x}_norm.weight": f"attn_{x}_norm.weight" for x in "qk"},
    **{f"mlp.{x}_proj.weight": f"ffn_{x}.weight" for x in ("gate", "up", "down")},
}


def codes(values: np.ndarray, step: np.ndarray, least: int, most: int) -> np.ndarray:
    """The nearest multiples of `step`. A step of 0 stands for values that are all 0."""
    return np.rint(values / np.where(step == 0, 1, step)).clip(least, most).astype(np.int32)


def half_scale(values: np.ndarray, most: int) -> np.ndarray:
    """For each block [groups][1], the f16 unit that brings its largest value to `most`."""
    return (values.max(1, keepdims=True) / most).astype(np.float16)


def block_bytes(*fields: np.ndarray) -> np.ndarray:
    parts = [
        field.view(np.uint8) if field.dtype == np.float16 else field.astype(np.uint8) for field in fields
    ]
    return np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1)


def to_q4_k(values: np.ndarray) -> np.ndarray:
    """Eight groups of 32. A weight is unit * scale * code - offset_unit * offset, of 6, 4 and 6 bits."""
    groups = values.reshape(-1, 8, 32)
    depths = np.maximum(-groups.min(-1, keepdims=True), 0)
    steps = (groups.max(-1, keepdims=True) + depths) / 15
    unit, offset_unit = half_scale(steps, 63), half_scale(depths, 63)
    scales, offsets = codes(steps, unit, 0, 63), codes(depths, offset_unit, 0, 63)
    nibbles = codes(groups + offset_unit * offsets, unit * scales, 0, 15)
    return block_bytes(
        unit,
        offset_unit,
        scales[:, :4] | scales[:, 4:] >> 4 << 6,
        offsets[:, :4] | offsets[:, 4:] >> 4 << 6,
        scales[:, 4:] & 15 | (offsets[:, 4:] & 15) << 4,
        nibbles[:, 0::2] | nibbles[:, 1::2] << 4,
    )


def to_q6_k(values: np.ndarray) -> np.ndarray:
    """Sixteen groups of 16. A weight is unit * scale * (code - 32), of 8 and 6 bits."""
    groups = values.reshape(-1, 16, 16)
    steps = np.abs(groups).max(-1, keepdims=True) / 31
    unit = half_scale(steps, 127)
    scales = codes(steps, unit, 0, 127)
    quarters = (codes(groups, unit * scales, -32, 31) + 32).reshape(-1, 2, 4, 32)  # of each half of a block
    low, high = quarters & 15, quarters >> 4
    packed_high = high[:, :, 0] | high[:, :, 1] << 2 | high[:, :, 2] << 4 | high[:, :, 3] << 6
    return block_bytes(low[:, :, :2] | low[:, :, 2:] << 4, packed_high, scales, unit)


def quantize(matrix: np.ndarray, type_name: str) -> np.ndarray:
    """Returns the bytes of each row."""
    if to_blocks := {"Q4_K": to_q4_k, "Q6_K": to_q6_k}.get(type_name):
        return to_blocks(matrix).reshape(len(matrix), -1)
    return gguf.quants.quantize(matrix, gguf.GGMLQuantizationType[type_name])


def convert(stem: str, values: np.ndarray, shape: Shape) -> np.ndarray:
    """GGUF orders value heads by their place under their key head first, and stores norms with their 1."""

    def reorder(rows: np.ndarray) -> np.ndarray:
        heads = rows.reshape(shape.n_gdn_key_heads, shape.n_gdn_value_heads // shape.n_gdn_key_heads, -1)
        return heads.swapaxes(0, 1).reshape(rows.shape)

    if stem in ("attn_qkv", "ssm_conv1d"):
        keys, rest = np.split(values.reshape(len(values), -1), [2 * shape.n_gdn_key_heads * GDN_HEAD_SIZE])
        return np.concatenate([keys, reorder(rest)])
    if stem in ("attn_gate", "ssm_beta", "ssm_alpha", "ssm_dt"):
        return reorder(values)
    if stem == "ssm_a":
        return reorder(-np.exp(values))
    if stem == "ssm_out":
        return reorder(values.T).T
    return values + 1 if stem.endswith("norm") and stem != "ssm_norm" else values


def write_gguf(network: Any, path: Path, type_name: str) -> None:
    """Every matrix takes the type. Raises ValueError for a network that this cannot convert."""
    config = network.config
    if config.model_type != "qwen3_5_text" or config.hidden_size % 256 or config.intermediate_size % 256:
        raise ValueError("only a dense Qwen3.5 whose widths are multiples of 256 can be quantized")
    shape = Shape(
        config.num_hidden_layers,
        config.hidden_size,
        config.intermediate_size,
        config.num_attention_heads,
        config.num_key_value_heads,
        config.linear_num_key_heads,
        config.linear_num_value_heads,
    )
    writer = open_writer(path, shape)
    for name, parameter in network.named_parameters():
        name, layer = name.removeprefix("model."), ""
        if name.startswith("layers."):
            _, number, name = name.split(".", 2)
            layer = f"blk.{number}."
        stem = NAMES[name].split(".")[0]
        values = np.ascontiguousarray(convert(stem, parameter.detach().float().cpu().numpy(), shape))
        if values.ndim == 2 and stem != "ssm_conv1d":
            kind = gguf.GGMLQuantizationType[type_name]
            writer.add_tensor(layer + NAMES[name], quantize(values, type_name), raw_dtype=kind)
        else:
            writer.add_tensor(layer + NAMES[name], values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
