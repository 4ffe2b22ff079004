"""Small random models: written by transformers, converted to GGUF, and scored by transformers in f32.

The `models` fixture of conftest.py gives one shared Model for each name in the three tables of families.
Importing this module does not import torch.
"""

import copy
import dataclasses
import json
import re
from pathlib import Path
from unittest import mock

import gguf
import numpy as np
import vocabulary

N_VOCAB = 520  # the tokenizer has 500 ids; the rest are padding
COMMON = {"vocab_size": N_VOCAB, "hidden_size": 64, "intermediate_size": 96, "max_position_embeddings": 8192}
FAMILIES = {
    "qwen3_5": {
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    },
    "qwen3": {
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    },
    "llama": {
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "hidden_size": 96,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e5},
    },
}
NGRAM_EOS = 1
_MOE = FAMILIES["qwen3_5"] | {
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
SPARSE_FAMILIES = {
    "qwen3_5_moe": _MOE,
    "qwen4_exp": _MOE
    | {
        "hc_lowrank": 32,
        "output_gate_type": "sigmoid",
        "ple_layer_ids": [2],
        "ple_embed_dim": 128,
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 100,
        "split_ngram_parts": 12,  # so that shard_10 sorts before shard_2
        "make_ngram_vocab_size_divisible_by": 12,
        "eos_token_id": NGRAM_EOS,
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 128,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
}
# Their indexers are transformers' defaults: 4 heads of 256, and 16 of them. llama.cpp has no layout for them.
QWEN4_FAMILIES = {
    "qwen4_moe": {
        key: value
        for key, value in SPARSE_FAMILIES["qwen4_exp"].items()
        if not key.startswith(("indexer", "output_gate"))
    }
    | {"indexer_budget": 16},
    "qwen4": FAMILIES["qwen3_5"] | {"hc_lowrank": 32, "indexer_budget": 16},
}
HYBRIDS = ["qwen3_5", *SPARSE_FAMILIES, *QWEN4_FAMILIES]
PRE_TOKENIZERS = dict.fromkeys(HYBRIDS, "qwen35") | {"qwen3": "qwen2", "llama": "smollm"}
GGUF_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "self_attn.indexer.index_qk_proj": "indexer.qk_proj",
    "self_attn.indexer.q_layernorm": "indexer.q_norm",
    "self_attn.indexer.k_layernorm": "indexer.k_norm",
    "ple.key_proj": "ple_key",
    "ple.value_proj": "ple_value",
    "ple.norm_key": "ple_norm_key",
    "ple.norm_query": "ple_norm_query",
    "ple.norm_conv": "ple_norm_conv",
    "ple.conv1d": "ple_conv1d",
    "ple.ple_embedding.ngram_embedding": "per_layer_token_embd",
} | {
    f"{module}.{weight}": f"{new_module}_{new_weight}"
    for module, new_module in [
        ("attn_hyper_connection", "hc_attn"),
        ("mlp_hyper_connection", "hc_ffn"),
        ("hyper_connection_mixer", "output_hc"),
    ]
    for weight, new_weight in [
        ("hc_norm", "norm"),
        ("input_mix_weight_down", "down"),
        ("input_mix_weight_up", "up"),
        ("block_inject_weight", "inject"),
    ]
}


def random_ids(n_tokens, seed=0):
    return np.random.default_rng(seed).integers(0, N_VOCAB, n_tokens).tolist()


def network_logprobs(network, ids):
    """[len(ids)][n_vocab]: row i predicts token i + 1. The indexer's ties go to the lower block."""
    import torch

    def stable_topk(scores, k, dim=-1):
        ranked = scores.sort(dim=dim, descending=True, stable=True)
        return torch.return_types.topk([part.narrow(dim, 0, k) for part in ranked])

    with torch.no_grad(), mock.patch.object(torch.Tensor, "topk", stable_topk):
        return network(torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1).numpy()


def assert_logprobs_match(scored, expected, tolerance=2e-3):
    """Compares a line of `idem score` with the rows of network_logprobs, and returns the largest error."""
    ids = scored["ids"]
    assert len(scored["logprobs"]) == len(ids) == len(expected) and scored["logprobs"][0] is None
    errors = np.abs(np.array(scored["logprobs"][1:], float) - expected[np.arange(len(ids) - 1), ids[1:]])
    assert errors.max() <= tolerance, f"off by {errors.max()} at position {errors.argmax() + 1}"
    return errors.max()


def _random_weight(rng, family, name, shape):
    normal = rng.standard_normal(shape)
    if name.endswith("A_log"):
        return rng.uniform(-4, 0.5, shape)  # the default forgets at once, which hides mistakes
    if name.endswith(("dt_bias", "conv1d.weight")):
        return 0.5 * normal
    if "norm" in name:
        zero_centred = family in HYBRIDS and "linear_attn" not in name
        gain = {"model.norm.weight": 2, "model.hyper_connection_mixer.hc_norm.weight": 4}.get(name, 1)
        return 0.2 * normal + gain - zero_centred
    return normal / np.sqrt(shape[-1])


def _takes_the_type(name, values):
    return values.ndim in (2, 3) and len(values) > 1 and "conv" not in name


def _round_trip(values, type_name):
    kind = gguf.GGMLQuantizationType[type_name]
    return gguf.quants.dequantize(gguf.quants.quantize(values, kind), kind)


@dataclasses.dataclass
class Gguf:
    """The contents of a GGUF file, to edit and then write. Tensors are f32, outermost dimension first."""

    architecture: str
    keys: dict  # "{arch}" in a name stands for the architecture; a tuple is an array of u64
    tensors: dict
    tokenizer: object = None
    pre: str = ""

    def write(self, path, type_name="F32", tensors_per_part=0):
        """Matrices take the type. Returns the path, or that of the first part, which has only the keys."""
        split = {"split_max_tensors": tensors_per_part, "small_first_shard": tensors_per_part > 0}
        writer = gguf.GGUFWriter(path, self.architecture, **split)
        adders = {bool: "bool", int: "uint32", float: "float32", str: "string", list: "array"}
        for key, value in self.keys.items():
            name, types = key.format(arch=self.architecture), gguf.GGUFValueType
            if isinstance(value, tuple):
                writer.add_key_value(name, list(value), types.ARRAY, types.UINT64)
            else:
                getattr(writer, f"add_{adders[type(value)]}")(name, value)
        if self.tokenizer:
            vocabulary.write_gguf(writer, self.tokenizer, N_VOCAB, self.pre)
        for name, values in self.tensors.items():
            if values.dtype == np.int8:
                writer.add_tensor(name, values)
                continue
            kind = gguf.GGMLQuantizationType[type_name if _takes_the_type(name, values) else "F32"]
            writer.add_tensor(name, gguf.quants.quantize(np.ascontiguousarray(values), kind), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(Path(path))[0]


class Model:
    """`directory` holds it as F32 safetensors with a tokenizer. `overrides` are fields of config.json."""

    def __init__(self, directory, family, **overrides):
        self.family = family
        self.settings = {
            **COMMON,
            "bos_token_id": None,
            "eos_token_id": None,
            **(FAMILIES | SPARSE_FAMILIES | QWEN4_FAMILIES)[family],
            **overrides,
        }
        self.tokenizer = vocabulary.train(PRE_TOKENIZERS[family])
        network = self._new_network()
        self.config = network.config
        self.buffers = {name.split(".")[-1]: values for name, values in network.named_buffers()}
        rng = np.random.default_rng(1)
        self.weights = {
            name: _random_weight(rng, family, name, tuple(parameter.shape)).astype(np.float32)
            for name, parameter in network.named_parameters()
        }
        self.directory = self.write_directory(directory)

    def _new_network(self):
        import torch
        import transformers

        torch.set_num_threads(1)  # on products this small, more threads only wait for each other
        transformers.logging.disable_progress_bar()
        model_type = f"{self.family}_text" if self.family in HYBRIDS else self.family
        config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(self.settings))
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()

    def network(self, type_name="F32"):
        """The transformers model in f32, with the values that a GGUF file of this type holds."""
        import torch

        network = self._new_network()
        for name, parameter in network.named_parameters():
            values = self.weights[name]
            parameter.data = torch.tensor(
                _round_trip(values, type_name) if _takes_the_type(name, values) else values
            )
        return network

    def logprobs(self, ids, type_name="F32"):
        return network_logprobs(self.network(type_name), ids)

    def write_directory(self, directory, dtype="float32", shard_bytes=10**9, multimodal=False, fused=False):
        """`fused` keeps the experts and the n-gram table in one tensor each, as they are in memory."""
        import torch

        network = _with_vision_tower(self.network()) if multimodal else self.network()
        network.to(getattr(torch, dtype)).save_pretrained(
            directory, max_shard_size=shard_bytes, save_original_format=not fused
        )
        vocabulary.write_directory(directory, self.tokenizer)
        return Path(directory)

    def gguf_tensors(self):
        tensors = dict(self._convert(name, values) for name, values in self.weights.items())
        for name in list(tensors):
            if "ffn_gate_up_exps" in name:
                parts = np.split(tensors.pop(name), 2, axis=1)
                tensors[name.replace("gate_up", "gate")], tensors[name.replace("gate_up", "up")] = parts
            if "indexer.qk_proj" in name:
                parts = np.split(
                    tensors.pop(name), [self.config.indexer_n_heads * self.config.indexer_head_dim]
                )
                tensors[name.replace("qk_", "q_")], tensors[name.replace("qk_", "k_")] = parts
        return tensors

    def to_gguf(self):
        """Converts as llama.cpp's converter does."""
        architecture, tensors = self.family.replace("_", ""), self.gguf_tensors()
        return Gguf(architecture, self._gguf_keys(), tensors, self.tokenizer, PRE_TOKENIZERS[self.family])

    def _gguf_keys(self):
        config, rope = self.config, self.config.rope_parameters
        keys = {
            "block_count": config.num_hidden_layers,
            "context_length": config.max_position_embeddings,
            "embedding_length": config.hidden_size,
            "attention.head_count": config.num_attention_heads,
            "attention.head_count_kv": config.num_key_value_heads,
            "attention.key_length": config.head_dim,
            "attention.value_length": config.head_dim,
            "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
            "rope.freq_base": float(rope["rope_theta"]),
            "rope.dimension_count": int(config.head_dim * rope.get("partial_rotary_factor", 1)),
        }
        if rope["rope_type"] == "yarn":
            keys["rope.scaling.type"] = "yarn"
            keys["rope.scaling.factor"] = float(rope["factor"])
            keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
        if self.family in SPARSE_FAMILIES:
            keys["expert_count"] = config.num_experts
            keys["expert_used_count"] = config.num_experts_per_tok
            keys["expert_feed_forward_length"] = config.moe_intermediate_size
            keys["expert_shared_feed_forward_length"] = config.shared_expert_intermediate_size
        else:
            keys["feed_forward_length"] = config.intermediate_size
        if self.family == "qwen4_exp":
            keys |= self._flash_next_keys()
        if self.family in HYBRIDS:
            keys["full_attention_interval"] = self._attends().index(True) + 1
            keys["rope.dimension_sections"] = [11, 11, 10, 0]
            keys["ssm.conv_kernel"] = config.linear_conv_kernel_dim
            keys["ssm.state_size"] = config.linear_key_head_dim
            keys["ssm.group_count"] = config.linear_num_key_heads
            keys["ssm.time_step_rank"] = config.linear_num_value_heads
            keys["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
        return {"{arch}." + key: value for key, value in keys.items()}

    def _attends(self):
        return [kind != "linear_attention" for kind in self.config.layer_types]

    def _flash_next_keys(self):
        config = self.config
        return {
            "hyper_connection.count": config.hc_count,
            "hyper_connection.low_rank": config.hc_lowrank,
            "attention.indexer.head_count": config.indexer_n_heads,
            "attention.indexer.key_length": config.indexer_head_dim,
            "attention.indexer.top_k": config.indexer_budget,
            "attention.compress_ratios": [config.indexer_compress_ratio * flag for flag in self._attends()],
            "ple.layers": [number - 1 for number in config.ple_layer_ids],
            "ple.ngram_size": config.ngram_size,
            "ple.heads_per_ngram": config.heads_per_ngram,
            "ple.conv_kernel": config.ple_conv_kernel_size,
            "ple.eos_token_id": config.eos_token_id,
            "ple.layer_multipliers": tuple(self.buffers["layer_multipliers"].tolist()),
            "ple.head_vocab_sizes": tuple(self.buffers["ngram_heads_vocab_sizes"].tolist()),
            "ple.head_offsets": tuple(self.buffers["ngram_heads_offsets"].tolist()),
            "embedding_length_per_layer_input": config.ple_embed_dim
            // len(self.buffers["ngram_heads_offsets"]),
        }

    def _convert(self, name, values):
        layer, stem, suffix = re.fullmatch(r"(?:model\.)?(?:layers\.(\d+)\.)?(.+?)(\.weight)?", name).groups(
            ""
        )
        new_stem = GGUF_NAMES[stem]
        if self.family == "llama" and new_stem in ("attn_q", "attn_k"):
            halves = values.reshape(-1, 2, self.config.head_dim // 2, values.shape[1])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        if self.family in HYBRIDS:
            values = self._convert_hybrid(new_stem, values)
            new_stem = "post_attention_norm" if new_stem == "ffn_norm" else new_stem
        suffix = ".weight" if new_stem.endswith("_exps") else suffix
        layer = "" if new_stem == "per_layer_token_embd" else layer
        return (f"blk.{layer}." if layer else "") + new_stem + suffix, values

    def _convert_hybrid(self, stem, values):
        n_key_heads, n_value_heads = self.config.linear_num_key_heads, self.config.linear_num_value_heads

        def tile(rows):
            heads = rows.reshape(n_key_heads, n_value_heads // n_key_heads, -1)
            return heads.swapaxes(0, 1).reshape(rows.shape)

        if stem in ("attn_qkv", "ssm_conv1d"):
            qk, v = np.split(values.reshape(len(values), -1), [2 * n_key_heads * 128])
            return np.concatenate([qk, tile(v)])
        if stem in ("attn_gate", "ssm_beta", "ssm_alpha", "ssm_dt.bias"):
            return tile(values)
        if stem == "ssm_a":
            return tile(-np.exp(values))
        if stem == "ssm_out":
            return tile(values.T).T
        if stem in ("ple_conv1d", "ffn_gate_inp_shexp"):
            return values.squeeze()
        return values + 1 if "norm" in stem and stem != "ssm_norm" else values


def _with_vision_tower(text):
    import transformers

    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2}
    vision |= {"out_hidden_size": text.config.hidden_size, "num_position_embeddings": 4}
    config = transformers.AutoConfig.for_model(
        text.config.model_type.removesuffix("_text"),
        text_config=text.config.to_dict(),
        vision_config=vision,
        tie_word_embeddings=text.config.tie_word_embeddings,
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    return whole


def edit_json(path, **fields):
    """Sets top-level fields of a JSON file, which need not exist."""
    old = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(old | fields))


def edit_header(path, change, n_bytes=0):
    """Applies `change` to the JSON header of a safetensors file."""
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    change(header)
    text = json.dumps(header).encode().ljust(n_bytes)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])
