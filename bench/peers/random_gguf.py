"""Writes a GGUF file of a real model's shape, with random blocks in the types of Q4_K_M.

idem and llama.cpp both load it. The blocks repeat a small pool, so a file is written at the disk's speed.
"""

import argparse
import base64
import math
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

Q4_K, Q6_K = gguf.GGMLQuantizationType.Q4_K, gguf.GGMLQuantizationType.Q6_K
HEAD_SIZE, GDN_HEAD_SIZE, CONV_WIDTH, ATTENTION_INTERVAL = 256, 128, 4, 4
CHAT_TAGS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
POOL_BLOCKS = 200_003  # a prime, so that rows of a matrix do not repeat
WEIGHT_DEVIATION = 0.005  # small enough that no activation leaves f16's range


class Shape(NamedTuple):
    n_layers: int
    width: int
    ffn_size: int  # with experts, that of each one and of the shared one
    n_heads: int
    n_kv_heads: int
    n_gdn_key_heads: int
    n_gdn_value_heads: int
    n_vocab: int = 248320
    n_experts: int = 0
    n_chosen: int = 0
    tied: bool = False


SHAPES = {
    "0.8b": Shape(24, 1024, 3584, 8, 2, 16, 16, tied=True),
    "9b": Shape(32, 4096, 12288, 16, 4, 16, 32),
    "27b": Shape(64, 5120, 17408, 24, 4, 16, 48),
    "35b-a3b": Shape(40, 2048, 512, 16, 2, 16, 32, n_experts=256, n_chosen=8),
    "tiny": Shape(4, 256, 256, 4, 2, 2, 4, n_vocab=1024),
    "tiny-moe": Shape(4, 256, 256, 4, 2, 2, 4, n_vocab=1024, n_experts=8, n_chosen=2),
}


class Blocks(NamedTuple):
    """A quantized tensor. Sizes are outermost first."""

    sizes: tuple[int, ...]
    kind: Any
    deviation: float = WEIGHT_DEVIATION


def open_writer(path: Path, shape: Shape) -> Any:
    """A writer that has the keys of this shape, but no tokenizer."""
    architecture = "qwen35moe" if shape.n_experts else "qwen35"
    keys = {
        "block_count": shape.n_layers,
        "embedding_length": shape.width,
        "context_length": 262144,
        "full_attention_interval": ATTENTION_INTERVAL,
        "attention.head_count": shape.n_heads,
        "attention.head_count_kv": shape.n_kv_heads,
        "attention.key_length": HEAD_SIZE,
        "attention.value_length": HEAD_SIZE,
        "rope.dimension_count": HEAD_SIZE // 4,
        "ssm.conv_kernel": CONV_WIDTH,
        "ssm.state_size": GDN_HEAD_SIZE,
        "ssm.group_count": shape.n_gdn_key_heads,
        "ssm.time_step_rank": shape.n_gdn_value_heads,
        "ssm.inner_size": shape.n_gdn_value_heads * GDN_HEAD_SIZE,
    }
    if shape.n_experts:
        keys["expert_count"], keys["expert_used_count"] = shape.n_experts, shape.n_chosen
        keys["expert_feed_forward_length"] = keys["expert_shared_feed_forward_length"] = shape.ffn_size
    else:
        keys["feed_forward_length"] = shape.ffn_size
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in keys.items():
        writer.add_uint32(f"{architecture}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e7)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    return writer


def read_tiktoken(path: Path) -> list[bytes]:
    """Each line has a token in base64, and its id."""
    pairs = [line.split() for line in path.read_bytes().splitlines() if line.strip()]
    ids = {base64.b64decode(token, validate=True): int(number) for token, number in pairs}
    return sorted(ids, key=ids.__getitem__)


def add_tokenizer(writer: Any, n_vocab: int, vocabulary: Sequence[bytes] = ()) -> None:
    """The vocabulary and the 256 bytes in byte-level BPE's spelling, one merge, chat tags, and fillers."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    spellings = {byte: chr(byte) for byte in printable} | {
        byte: chr(256 + i) for i, byte in enumerate(others)
    }
    given = ["".join(spellings[byte] for byte in token) for token in vocabulary]
    tokens = [*dict.fromkeys([*given, *spellings.values(), "ab"]), *CHAT_TAGS]
    tokens += [f"w{i}" for i in range(n_vocab - len(tokens))]
    kinds = [gguf.TokenType.CONTROL if token in CHAT_TAGS else gguf.TokenType.NORMAL for token in tokens]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen35")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges(["a b"])
    writer.add_eos_token_id(tokens.index("<|im_end|>"))
    writer.add_add_bos_token(False)


def list_tensors(shape: Shape) -> Iterator[tuple[str, Blocks | np.ndarray]]:
    rng = np.random.default_rng(1)
    width, ffn_size, n_value_heads = shape.width, shape.ffn_size, shape.n_gdn_value_heads

    def constant(size: int, value: float = 1) -> np.ndarray:
        return np.full(size, value, np.float32)

    def normal(*sizes: int) -> np.ndarray:
        return rng.standard_normal(sizes, np.float32) * np.float32(sizes[-1] ** -0.5)

    def mlp(suffix: str, down_type: Any, *n_experts: int) -> dict[str, Blocks]:
        return {
            f"ffn_gate{suffix}.weight": Blocks((*n_experts, ffn_size, width), Q4_K),
            f"ffn_up{suffix}.weight": Blocks((*n_experts, ffn_size, width), Q4_K),
            f"ffn_down{suffix}.weight": Blocks((*n_experts, width, ffn_size), down_type),
        }

    head = Blocks((shape.n_vocab, width), Q6_K)
    yield "token_embd.weight", head if shape.tied else Blocks(head.sizes, Q4_K, deviation=1)
    if not shape.tied:
        yield "output.weight", head
    yield "output_norm.weight", constant(width)
    for layer in range(shape.n_layers):
        finer = Q6_K if layer % 2 else Q4_K  # Q4_K_M gives these tensors more bits in half of the layers
        tensors: dict[str, Blocks | np.ndarray] = {
            "attn_norm.weight": constant(width),
            "post_attention_norm.weight": constant(width),
        }
        if (layer + 1) % ATTENTION_INTERVAL == 0:
            tensors |= {
                "attn_q.weight": Blocks((2 * shape.n_heads * HEAD_SIZE, width), Q4_K),
                "attn_k.weight": Blocks((shape.n_kv_heads * HEAD_SIZE, width), Q4_K),
                "attn_v.weight": Blocks((shape.n_kv_heads * HEAD_SIZE, width), finer),
                "attn_output.weight": Blocks((width, shape.n_heads * HEAD_SIZE), Q4_K),
                "attn_q_norm.weight": constant(HEAD_SIZE),
                "attn_k_norm.weight": constant(HEAD_SIZE),
            }
        else:
            n_channels = (2 * shape.n_gdn_key_heads + n_value_heads) * GDN_HEAD_SIZE
            tensors |= {
                "attn_qkv.weight": Blocks((n_channels, width), finer),
                "attn_gate.weight": Blocks((n_value_heads * GDN_HEAD_SIZE, width), Q4_K),
                "ssm_beta.weight": Blocks((n_value_heads, width), Q4_K),
                "ssm_alpha.weight": Blocks((n_value_heads, width), Q4_K),
                "ssm_out.weight": Blocks((width, n_value_heads * GDN_HEAD_SIZE), Q4_K),
                "ssm_conv1d.weight": normal(n_channels, CONV_WIDTH),
                "ssm_norm.weight": constant(GDN_HEAD_SIZE),
                "ssm_a": constant(n_value_heads, -0.1),
                "ssm_dt.bias": constant(n_value_heads, 0.1),
            }
        if shape.n_experts:
            tensors["ffn_gate_inp.weight"] = normal(shape.n_experts, width)
            tensors["ffn_gate_inp_shexp.weight"] = normal(width)
            tensors |= mlp("_exps", finer, shape.n_experts) | mlp("_shexp", finer)
        else:
            tensors |= mlp("", finer)
        yield from ((f"blk.{layer}.{name}", tensor) for name, tensor in tensors.items())


def random_blocks(kind: Any, deviation: float) -> bytes:
    """Random bytes, with f16 scales that give the weights a mean near 0 and about this deviation."""
    block_bytes = gguf.GGML_QUANT_SIZES[kind][1]
    blocks = np.random.default_rng(1).integers(0, 256, (POOL_BLOCKS, block_bytes), dtype=np.uint8)
    if kind == Q4_K:
        blocks[:, :4] = np.array([deviation / 250, 7.5 * deviation / 250], np.float16).view(np.uint8)
    else:
        blocks[:, -2:] = np.array([deviation / 1360], np.float16).view(np.uint8)
    return blocks.tobytes()


def write_repeated(path: Path, offset: int, n_bytes: int, pattern: bytes) -> None:
    with path.open("r+b") as file:
        file.seek(offset)
        for done in range(0, n_bytes, len(pattern)):
            file.write(memoryview(pattern)[: n_bytes - done])


def write_model(path: Path, shape: Shape, vocabulary: Sequence[bytes] = ()) -> None:
    """The file gets its name only once it is whole."""
    needed = {*vocabulary, *(bytes([byte]) for byte in range(256)), b"ab"}
    shape = shape._replace(n_vocab=max(shape.n_vocab, 64 * math.ceil((len(needed) + len(CHAT_TAGS)) / 64)))
    partial = path.with_name(f"{path.name}.partial")
    writer = open_writer(partial, shape)
    add_tokenizer(writer, shape.n_vocab, vocabulary)
    pools: dict[tuple[Any, float], bytes] = {}
    contents: list[tuple[int, bytes]] = []  # of each tensor: its size, and the bytes that it repeats
    for name, tensor in list_tensors(shape):
        if isinstance(tensor, Blocks):
            if tensor[1:] not in pools:
                pools[tensor[1:]] = random_blocks(tensor.kind, tensor.deviation)
            stored = gguf.quant_shape_to_byte_shape(tensor.sizes, tensor.kind)
            writer.add_tensor_info(name, stored, np.dtype(np.uint8), math.prod(stored), tensor.kind)
            contents.append((math.prod(stored), pools[tensor[1:]]))
        else:
            writer.add_tensor_info(name, tensor.shape, tensor.dtype, tensor.nbytes)
            contents.append((tensor.nbytes, tensor.tobytes()))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    offsets = [writer.ggml_pad(partial.stat().st_size, writer.data_alignment)]
    for n_bytes, _ in contents:
        offsets.append(offsets[-1] + writer.ggml_pad(n_bytes, writer.data_alignment))
    with partial.open("r+b") as file:
        file.truncate(offsets[-1])
    with ThreadPoolExecutor(4) as threads:
        list(
            threads.map(lambda offset, content: write_repeated(partial, offset, *content), offsets, contents)
        )
    partial.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", choices=SHAPES, nargs="+", metavar="SHAPE", help=", ".join(SHAPES))
    parser.add_argument("--directory", type=Path, default=Path("build/models"), help="gets SHAPE.gguf")
    parser.add_argument("--vocabulary", type=Path, help="a .tiktoken file: real tokens, for timing grammars")
    args = parser.parse_args()
    try:
        vocabulary = read_tiktoken(args.vocabulary) if args.vocabulary else []
    except (OSError, ValueError) as error:
        sys.exit(f"{args.vocabulary}: cannot be read as lines of a token in base64 and its id: {error}")
    for name in args.shapes:
        path, start = args.directory / f"{name}.gguf", time.perf_counter()
        try:
            args.directory.mkdir(parents=True, exist_ok=True)
            write_model(path, SHAPES[name], vocabulary)
        except OSError as error:
            sys.exit(f"{path}: {error.strerror}")
        print(
            f"{path}: {path.stat().st_size / 1e9:.2f} GB in {time.perf_counter() - start:.1f} s", flush=True
        )


if __name__ == "__main__":
    main()
