"""Random Qwen3.5 networks in transformers, their tokenizers, and what the benchmarks say of their host."""

import platform
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

ROOT = Path(__file__).resolve().parents[2]
QWEN35_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class Shape(NamedTuple):
    n_layers: int
    hidden_size: int
    ffn_size: int
    n_heads: int
    n_kv_heads: int
    n_gdn_key_heads: int
    n_gdn_value_heads: int
    n_vocab: int = 248320
    tied: bool = False


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def hide_fla() -> None:
    """Makes transformers use its own Gated DeltaNet in f32. It chooses once, for its first network."""
    sys.modules["fla"] = None  # type: ignore[assignment]


def _randomize(name: str, values: torch.Tensor) -> None:
    """Left at their defaults, the norms hide mistakes and the state forgets at once."""
    if name.endswith("A_log"):
        values.uniform_(-4, 0.5)
    elif name.endswith(("dt_bias", "conv1d.weight")):
        values.normal_(0, 0.5)
    elif name.endswith("norm.weight"):
        # These are stored less 1, but for the GDN's own. The last norm gives the logits a deviation of 2.
        values.normal_(1 if "linear_attn" in name or name == "model.norm.weight" else 0, 0.2)
    else:
        values.normal_(0, values.shape[-1] ** -0.5)


def random_network(shape: Shape, device: str) -> Any:
    """In bf16, made on the device."""
    config = transformers.AutoConfig.for_model(
        "qwen3_5_text",
        num_hidden_layers=shape.n_layers,
        hidden_size=shape.hidden_size,
        intermediate_size=shape.ffn_size,
        num_attention_heads=shape.n_heads,
        num_key_value_heads=shape.n_kv_heads,
        linear_num_key_heads=shape.n_gdn_key_heads,
        linear_num_value_heads=shape.n_gdn_value_heads,
        vocab_size=shape.n_vocab,
        tie_word_embeddings=shape.tied,
        max_position_embeddings=262144,
        rope_parameters={"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    )
    torch.manual_seed(0)
    with torch.device(device):
        network = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, parameter in network.named_parameters():
        _randomize(name, parameter.data)
    return network.eval()


def describe_host(device: str) -> dict[str, str]:
    gpu = torch.device(device).type == "cuda"
    return {
        "device": torch.cuda.get_device_name(device) if gpu else f"{platform.machine()} CPU",
        "torch": str(torch.__version__),
        "transformers": transformers.__version__,
    }


def train_tokenizer(texts: list[str], n_vocab: int) -> Tokenizer:
    """Put together as Qwen3.5's is."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    split = pre_tokenizers.Split(Regex(QWEN35_SPLIT), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=n_vocab, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer
