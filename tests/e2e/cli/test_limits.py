"""The limits of docs/guide/limits.md, each just past its value, under caps on memory and processor time."""

import json
import os
import resource
import shutil
import struct
import subprocess

import pytest
from conftest import BUILD, SANITIZED
from models import edit_json

PLAIN = ["--shape", "tiny-plain", "--device", "cpu", "--threads", 1]
MIB = 1 << 20
MEMORY_BYTES, CPU_SECONDS = 1024 * MIB, 30
METADATA_BYTES, INPUT_BYTES, JSON_VALUES = 10**8, 256 * MIB, 2 * 10**7


def capped(*args, status=1, memory_bytes=MEMORY_BYTES):
    def set_caps():
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
        if not SANITIZED:  # a sanitizer reserves terabytes, and has a cap of its own
            resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))

    sanitizer = f"{os.environ.get('ASAN_OPTIONS', '')}:hard_rss_limit_mb={2 * memory_bytes // MIB}"
    done = subprocess.run(
        [BUILD / "idem", *map(str, args)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        env=os.environ | {"ASAN_OPTIONS": sanitizer},
        preexec_fn=set_caps,
    )
    assert done.returncode == status, done.stderr
    return done


def refusal(model, *args):
    return capped("tokenize", "-m", model, *args).stderr


def write_sparse(path, start, n_bytes, end=b""):
    """`start`, zeros up to n_bytes, and `end`. The zeros take no disk."""
    with path.open("wb") as file:
        file.write(start)
        file.truncate(n_bytes)
        file.seek(n_bytes)
        file.write(end)
    return path


@pytest.fixture
def directory(models, tmp_path):
    return shutil.copytree(models("qwen3_5").directory, tmp_path / "model")


# ---- Options ----


@pytest.mark.parametrize(
    ("command", "option", "most"),
    [
        ("info", "--context", 2**24),
        ("info", "--chunk", 32768),
        ("info", "--sequences", 1024),
        ("info", "--threads", 1024),
        ("info", "--yarn", 1024),
        ("run", "--temperature", 1000),
        ("score", "--top", 64),
        ("score", "--window", 2**24),
        ("serve", "--timeout", 86400),
        ("bench", "--prompt", 2**24),
        ("bench", "--generate", 2**24),
        ("bench", "--repeat", 1000),
    ],
)
def test_options(command, option, most):
    message = capped(command, *PLAIN, option, most + 1, status=2).stderr
    assert option in message and f" to {most}" in message
    capped(command, option, most, "--help", status=0)


def test_prompt_lengths():
    assert "up to 32" in capped("bench", *PLAIN, "--prompt", ",".join(["1"] * 33), status=2).stderr


# ---- Input ----


def test_a_whole_text(tmp_path):
    path = write_sparse(tmp_path / "text", b"text", INPUT_BYTES + 1)
    assert "over the limit of 256 MiB" in capped("tokenize", *PLAIN, path).stderr


def test_an_endless_text():
    assert "over the limit of 256 MiB" in capped("score", *PLAIN, "/dev/zero").stderr


def assert_only_line_2_fails(path, cause):
    replies = [json.loads(line) for line in capped("score", *PLAIN, path).stdout.splitlines()]
    assert [reply.get("ids") for reply in replies] == [[1, 2], None, [3, 4]]
    assert replies[1]["line"] == 2 and cause in replies[1]["error"]


@pytest.mark.parametrize("n_bytes", [INPUT_BYTES + 1, INPUT_BYTES + MIB])
def test_a_line(tmp_path, n_bytes):
    path = write_sparse(tmp_path / "lines", b"[1,2]\n", len("[1,2]\n") + n_bytes, b"\n[3,4]")
    assert_only_line_2_fails(path, "over the limit of 256 MiB")


def test_json_in_a_line(tmp_path):
    path = tmp_path / "lines"
    # The first value counts 1, each array 4 more, and each comma 1: one over the limit.
    path.write_text("[1,2]\n[" + "[]," * (JSON_VALUES // 5 - 1) + "0,0]\n[3,4]")
    assert_only_line_2_fails(path, f"over the limit of {JSON_VALUES} JSON values")
    path.write_text("[1,2]\n" + "[" * 2049 + "]" * 2049 + "\n[3,4]")
    assert_only_line_2_fails(path, "more than 2048 levels")


@pytest.mark.skipif(SANITIZED, reason="a sanitizer cannot run under a cap on address space")
def test_a_line_within_the_limits_that_memory_cannot_hold(tmp_path):
    path = tmp_path / "lines"
    path.write_text("[1,2]\n[" + "{}," * 10**6 + "0]\n[3,4]")
    done = capped("score", *PLAIN, "--context", 64, path, memory_bytes=128 * MIB)
    assert "line 2: out of host memory" in done.stderr and "1 of 3 lines failed" in done.stderr


# ---- Model files ----


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "chat_template.jinja"])
def test_a_text_file(directory, name):
    write_sparse(directory / name, b"{", METADATA_BYTES + 1)
    assert f"{name}: it has {METADATA_BYTES + 1} bytes, and the limit is" in refusal(directory)


def test_safetensors(directory):
    path = directory / "model.safetensors"
    write_sparse(path, struct.pack("<Q", METADATA_BYTES + 1) + b"{", 2 * METADATA_BYTES)
    assert f"over the limit of {METADATA_BYTES} bytes" in refusal(directory)
    path.unlink()
    edit_json(directory / "model.safetensors.index.json", weight_map={i: str(i) for i in range(1001)})
    assert "over the limit of 1000 shards" in refusal(directory)


def gguf_key(name, kind, value):
    return struct.pack("<Q", len(name)) + name + struct.pack("<I", kind) + value


SPLIT = {b"split.count": 2**16, b"split.no": 0, b"split.tensors.count": 0}


@pytest.mark.parametrize(
    ("n_tensors", "n_keys", "keys", "cause"),
    [
        (0, 2**16 + 1, b"", "limit of 65536 keys"),
        (2**20 + 1, 0, b"", "limit of 1048576 tensors"),
        # 49 bytes come before the array's own.
        (0, 1, gguf_key(b"a", 9, struct.pack("<IQ", 0, METADATA_BYTES - 48)), "limit of 100000000 bytes"),
        (0, 1, gguf_key(b"a", 9, struct.pack("<IQ", 8, 2**60)), "limit of 100000000 bytes"),
        (0, 3, b"".join(gguf_key(k, 4, struct.pack("<I", v)) for k, v in SPLIT.items()), "65535 parts"),
    ],
    ids=["keys", "tensors", "bytes", "strings", "parts"],
)
def test_gguf(tmp_path, n_tensors, n_keys, keys, cause):
    header = b"GGUF" + struct.pack("<IQQ", 3, n_tensors, n_keys) + keys
    assert cause in refusal(write_sparse(tmp_path / "m.gguf", header, 2 * METADATA_BYTES))


@pytest.mark.parametrize(
    ("field", "most"),
    [
        ("num_hidden_layers", 1024),
        ("num_attention_heads", 1024),
        ("linear_num_value_heads", 1024),
        ("hidden_size", 2**18),
        ("intermediate_size", 2**18),
        ("vocab_size", 2**22),
        ("max_position_embeddings", 2**24),
    ],
)
def test_dimensions(directory, field, most):
    edit_json(directory / "config.json", **{field: most + 1})
    assert f"'{field}' must be a whole number from 1 to {most}" in refusal(directory)


def test_the_largest_dimensions_take_no_memory_before_the_files_bear_them_out(directory):
    sizes = dict.fromkeys(["num_hidden_layers", "num_attention_heads", "linear_num_value_heads"], 1024)
    sizes |= {"hidden_size": 2**18, "intermediate_size": 2**18, "vocab_size": 2**22, "layer_types": None}
    edit_json(directory / "config.json", **sizes)
    assert "the configuration calls for" in refusal(directory)


def test_stop_ids(directory):
    edit_json(directory / "generation_config.json", eos_token_id=list(range(17)))
    assert "at most 16" in refusal(directory)


@pytest.mark.parametrize(
    ("index", "text", "cause"), [(2**22, "<a>", "below 4194304"), (500, "a" * 257, "1 to 256 bytes")]
)
def test_added_tokens(directory, index, text, cause):
    edit_json(directory / "tokenizer_config.json", added_tokens_decoder={index: {"content": text}})
    assert cause in refusal(directory)


def test_merges(directory):
    path = directory / "tokenizer.json"
    edit_json(path, model=json.loads(path.read_text())["model"] | {"merges": [None] * (2**22 + 1)})
    assert "the limit is 4194304" in refusal(directory)


def test_the_rank_of_an_adapter(directory):
    tensor = {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]}
    names = [f"base_model.model.model.layers.0.mlp.up_proj.lora_{letter}.weight" for letter in "AB"]
    header = json.dumps(dict.fromkeys(names, tensor)).encode()
    (directory / "adapter_model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)
    edit_json(directory / "adapter_config.json", peft_type="LORA", r=4097, lora_alpha=1)
    assert "from 1 to 4096" in refusal(directory, "--lora", directory)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"num_experts": 513}, "at most 16 of 512"),
        ({"num_experts": 32, "num_experts_per_tok": 17}, "at most 16 of 512"),
        ({"indexer_head_dim": 520}, "from 1 to 512"),
        ({"indexer_compress_ratio": 128}, "from 4 to 64"),
        ({"ngram_size": 9}, "idem runs 2 to 8"),
        ({"ngram_size": 2, "heads_per_ngram": 65, "ple_embed_dim": 65 * 8}, "at most 64 heads"),
        ({"ngram_size": 2, "heads_per_ngram": 8, "ple_embed_dim": 4097 * 8}, "at most 4096"),
        ({"ple_conv_kernel_size": 9}, "idem runs 2 to 8"),
    ],
)
def test_experts_and_ngrams(models, tmp_path, fields, cause):
    shutil.copy(models("qwen4_exp").directory / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", **fields)
    assert cause in refusal(tmp_path)
