"""Files that idem refuses, each with a message that names the cause."""

import gzip
import json
import math
import os
import shutil
import struct

import numpy as np
import pytest
import vocabulary
from models import edit_header, edit_json

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"
HTML_PAGE = b"\n<!DOCTYPE html>\n<html><body>Sign in</body></html>"
YARN = {"rope_type": "yarn", "factor": 2}


@pytest.fixture
def directory(models, tmp_path):
    return shutil.copytree(models("qwen3_5").directory, tmp_path / "model")


def test_paths_that_are_no_model(refused, directory, tmp_path):
    refused(tmp_path / "absent.gguf", "absent.gguf: no such file")
    refused("models/qwen", "models/qwen: no such file", env={"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)})
    refused("https://hub.example/owner/repo/tree/main", "an address", "owner/repo")
    refused(tmp_path, "no config.json")
    refused(directory / "model.safetensors", "give the directory")
    os.mkfifo(tmp_path / "pipe")
    refused(tmp_path / "pipe", "pipe or device")
    (tmp_path / "link.gguf").symlink_to("nowhere")
    refused(tmp_path / "link.gguf", "link to a file that is missing")
    refused(tmp_path, "holds GGUF files")
    (directory / "model.safetensors").unlink()
    refused(directory, "no weights")


def test_a_path_wins_over_a_hub_name(idem, directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path.parent)
    done = idem(
        "info", "-m", f"{tmp_path.name}/model", "--device", "cpu", "--json", env={"HF_HUB_OFFLINE": "1"}
    )
    assert json.loads(done.stdout)["model"]["layers"] == 4


STAND_INS = [
    (LFS_POINTER, "Git LFS pointer"),
    (HTML_PAGE, "HTML page"),
    (b"<!-- proxy -->" + HTML_PAGE, "HTML page"),
    (b"Invalid username or password.", "starts with 'Invalid username"),
    (b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>', "starts with '<?xml"),
    (b"Found. Redirecting to /storage/model", "starts with 'Found. Redirecting"),
    (bytes(4096), "download it again"),
    (gzip.compress(b"{}", mtime=1), "starts with '\\x1f\\x8b"),
    (b"PK\x03\x04\x14" + bytes(25), "starts with 'PK"),
]


@pytest.mark.parametrize(
    "name", ["m.gguf", "model.safetensors", "config.json", "tokenizer.json", "chat_template.jinja"]
)
def test_failed_downloads(refused, directory, name):
    for content, phrase in STAND_INS + [(b"", "empty")] * (name != "chat_template.jinja"):
        (directory / name).write_bytes(content)
        refused(directory / name if name == "m.gguf" else directory, name, phrase)


def test_an_error_in_json(refused, directory):
    (directory / "config.json").write_text('{"error": "Repository not found"}')
    refused(directory, "config.json: a server's error message ('Repository not found')")


@pytest.mark.parametrize(("before", "after"), [("// edited\n", ""), ("```json\n", "\n```\n")])
def test_a_comment_or_fence_in_json(refused, directory, before, after):
    path = directory / "config.json"
    path.write_text("\n" + before + path.read_text() + after)
    refused(directory, "config.json: not valid JSON at line 2")


def test_one_format_under_the_name_of_the_other(refused, models, directory):
    refused(shutil.copy(directory / "model.safetensors", directory / "m.gguf"), "not a GGUF file")
    models("llama").to_gguf().write(directory / "model.safetensors")
    refused(directory, "not a safetensors file (it starts with 'GGUF")


def test_a_header_length_may_look_like_another_format(idem, directory):
    edit_header(directory / "model.safetensors", lambda header: None, n_bytes=0x8B1F)  # gzip's first bytes
    idem("info", "-m", directory, "--device", "cpu")


def test_a_message_cannot_drive_the_terminal(refused, tmp_path):
    refused(tmp_path / "a\x1b[2J\n\udcffé.gguf", "a\\x1b[2J\\x0a\\xffé.gguf: no such file")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_files_saved_on_windows_give_the_same_result(idem, models, tmp_path, encoding):
    directory = models("qwen3").write_directory(tmp_path, shard_bytes=200_000)
    (directory / "chat_template.jinja").write_text(vocabulary.TEMPLATES["qwen3.5"])
    edit_json(directory / "config.json", note="café", limit=[0.0, math.inf], loss=math.nan)
    command = ["run", "-m", directory, "--device", "cpu", "--json", "--seed", 1, "--max-tokens", 3, "café"]
    expected = idem(*command).stdout
    paths = [*directory.glob("*.json"), directory / "chat_template.jinja"]
    assert directory / "model.safetensors.index.json" in paths
    for path in paths:
        blank_lines = "\n\n" if path.suffix == ".json" else ""
        path.write_text(path.read_text("utf-8") + blank_lines, encoding, newline="\r\n")
    assert idem(*command).stdout == expected
    # In a template they are text, which the fingerprint covers.
    paths[-1].write_text(vocabulary.TEMPLATES["qwen3.5"] + "\n\n", encoding, newline="\r\n")
    padded, clean = json.loads(idem(*command).stdout), json.loads(expected)
    assert padded.pop("fingerprint") != clean.pop("fingerprint") and padded == clean


@pytest.mark.parametrize(
    ("rename", "phrase"),
    [
        (lambda name: name.replace("proj.weight", "proj.qweight"), "has no quantization_config for GPTQ"),
        (lambda name: f"mtp.{name}", "only a draft layer"),
        (lambda name: f"model.visual.{name}", "only a vision tower"),
    ],
)
def test_checkpoints_that_only_their_tensors_give_away(refused, directory, rename, phrase):
    def change(header):
        del header["__metadata__"]
        header.update({rename(name): header.pop(name) for name in list(header)})

    edit_header(directory / "model.safetensors", change)
    refused(directory, phrase)


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"model_type": "qwen3_moe"}, "'qwen3_moe', and it is not supported in this version"),
        ({"model_type": "gemma3\x1b"}, "'gemma3\\x1b'"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method 'hqq'"),
        ({"attention_bias": True}, "attention_bias"),
        ({"is_causal": False}, "bidirectional"),
        ({"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ({"tie_word_embeddings": "no"}, "true or false"),
        ({"use_sliding_window": True}, "sliding-window"),
        ({"layer_types": ["sliding_attention"] * 4}, "sliding_attention"),
        ({"layer_types": ["full_attention"]}, "one entry for each layer"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"hidden_size": None}, "'hidden_size' is missing"),
        ({"hidden_size": 10**30}, "'hidden_size' must be a whole number"),
        ({"hidden_size": 60}, "multiple of 8"),
        ({"intermediate_size": 104}, "has shape [96, 64], but the configuration calls for [104, 64]"),
        ({"num_hidden_layers": 3, "layer_types": None}, "cannot use tensor 'model.layers.3."),
        ({"num_hidden_layers": 5, "layer_types": None}, "'model.layers.4.input_layernorm.weight' is missing"),
        ({"head_dim": 80}, "head size is 80"),
        ({"num_key_value_heads": 3}, "cannot share 3"),
        ({"linear_num_key_heads": 4}, "cannot share 4"),
        ({"linear_key_head_dim": 64}, "linear_key_head_dim"),
        ({"max_position_embeddings": 2**24 + 1}, "max_position_embeddings"),
        ({"rms_norm_eps": -1}, "epsilon"),
        ({"rms_norm_eps": math.nan}, "'rms_norm_eps' must be a number"),
        ({"rope_parameters": {"rope_theta": 0}}, "theta"),
        ({"rope_parameters": {"partial_rotary_factor": 0.1}}, "rope turns 25"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "'llama3'"),
        ({"rope_parameters": YARN | {"beta_fast": 16}}, "beta_fast"),
        ({"rope_parameters": YARN | {"attention_factor": 1}}, "attention_factor"),
        ({"rope_parameters": YARN | {"truncate": False}}, "truncate"),
        ({"rope_parameters": YARN | {"factor": 1e6}}, "limit"),
    ],
)
def test_config(refused, directory, fields, phrase):
    edit_json(directory / "config.json", **fields)
    refused(directory, str(directory), phrase)


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"repetition_penalty": 0}, "'repetition_penalty' is 0"),
        ({"min_p": "0.1"}, "'min_p' must be a number"),
        ({"do_sample": "false"}, "'do_sample' must be true or false"),
        ({"typical_p": 0.9}, "'typical_p' asks for"),
        ({"suppress_tokens": [5]}, "'suppress_tokens' asks for"),
        ({"forced_bos_token_id": 0}, "'forced_bos_token_id' asks for"),
    ],
)
def test_generation_config(refused, directory, fields, phrase):
    edit_json(directory / "generation_config.json", **fields)
    refused(directory, "generation_config.json", phrase)


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (lambda header: header.pop("lm_head.weight"), "'lm_head.weight' is missing"),
        (lambda header: header["lm_head.weight"].update(dtype="F8_E5M2"), "has type F8_E5M2"),
        (lambda header: header["lm_head.weight"].update(dtype="F16"), "its shape needs"),
        (lambda header: header["lm_head.weight"].update(shape=[2**40, 2**40]), "impossible size"),
        (lambda header: header["lm_head.weight"].update(shape=[64, 520]), "has shape [64, 520]"),
        (lambda header: header.update({"lm_head.weight": header["model.embed_tokens.weight"]}), "overlap"),
    ],
)
def test_safetensors_header(refused, directory, change, phrase):
    edit_header(directory / "model.safetensors", change)
    refused(directory, phrase)


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("hadamard_packing.json", "Hadamard rotation"),
        ("adapter_config.json", "--lora"),
        ("1_Pooling/config.json", "other than the last token"),
        ("2_Dense/config.json", "dense layer"),
    ],
)
def test_side_files_that_change_the_meaning(refused, directory, name, phrase):
    (directory / name).parent.mkdir(exist_ok=True)
    (directory / name).write_text("{}")
    refused(directory, name, phrase)


@pytest.mark.parametrize(
    ("settings", "status"),
    [
        ({"pooling_mode": "lasttoken", "include_prompt": True}, 0),
        ({"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}, 0),
        ({"pooling_mode": "mean"}, 1),
        ({"pooling_mode": ["lasttoken", "max"]}, 1),
        ({"pooling_mode_mean_tokens": True, "pooling_mode_lasttoken": True}, 1),
    ],
)
def test_only_the_last_token_is_pooled(idem, directory, settings, status):
    (directory / "1_Pooling").mkdir()
    (directory / "1_Pooling/config.json").write_text(json.dumps(settings))
    message = idem("info", "-m", directory, "--device", "cpu", status=status).stderr
    assert ("other than the last token" in message) == bool(status)


@pytest.mark.parametrize("name", ["generation_config.json", "tokenizer_config.json"])
@pytest.mark.parametrize("content", ['{"a": 1,}', "[]", "null", "", "// note\n{}"])
def test_malformed_side_files(refused, directory, name, content):
    (directory / name).write_text(content)
    refused(directory, name)


def test_shards(refused, directory):
    shutil.move(directory / "model.safetensors", directory.parent / "outside.safetensors")
    for shard, phrase in [
        ("two.safetensors", "two.safetensors: no such file"),
        ("../outside.safetensors", "not a file name in the model's folder"),
        (str(directory.parent / "outside.safetensors"), "not a file name in the model's folder"),
        (7, "not a file name in the model's folder"),
    ]:
        edit_json(directory / "model.safetensors.index.json", weight_map={"lm_head.weight": shard})
        refused(directory, phrase)


@pytest.mark.parametrize(
    ("architecture", "keys", "phrase"),
    [
        ("qwen3moe", {}, "'qwen3moe', and it is not supported in this version"),
        ("clip", {}, "mmproj"),
        ("llama", {"general.type": "adapter"}, "an adapter file"),
        ("llama", {"{arch}.expert_count": 8}, "mixture of experts"),
        ("llama", {"{arch}.attention.sliding_window": 4096}, "sliding-window"),
        ("llama", {"{arch}.rope.scaling.factor": 2.0}, "'linear'"),
        ("llama", {"{arch}.rope.scaling.type": "longrope"}, "'longrope'"),
        ("llama", {"{arch}.rope.scaling.yarn_beta_slow": 2.0}, "yarn_beta_slow"),
        ("llama", {"{arch}.rope.dimension_count": 32}, "rope turns 32"),
        ("llama", {"{arch}.attention.head_count_kv": [2, 3]}, "same count"),
        ("llama", {"{arch}.block_count": "two"}, "'llama.block_count' is not an integer"),
        ("llama", {"{arch}.block_count": 1}, "cannot use tensor 'blk.1."),
        ("llama", {"general.sampling.top_p": 7.0}, "'general.sampling.top_p' is 7"),
        (
            "llama",
            {"prism.hadamard.version": 1},
            "'prism.hadamard.version' shows that",
        ),
        ("llama", {"{arch}.final_logit_softcapping": 30.0}, "'llama.final_logit_softcapping' may change"),
        ("llama", {"{arch}.not_yet_invented": 1}, "'llama.not_yet_invented' may change"),
        ("llama", {"{arch}.rope.scaling.yarn_truncate": False}, "yarn_truncate"),
        ("llama", {"{arch}.pooling_type": 1}, "other than the last token"),
        ("llama", {"general.sampling.mirostat": 2}, "'general.sampling.mirostat' asks for"),
        ("llama", {"general.sampling.penalty_repeat": 1.1, "general.sampling.penalty_last_n": 64}, "last_n"),
        ("llama", {"tokenizer.ggml.suppress_tokens": [5]}, "suppress_tokens"),
    ],
)
def test_gguf_keys(refused, models, tmp_path, architecture, keys, phrase):
    file = models("llama").to_gguf()
    file.architecture = architecture
    file.keys |= keys
    refused(file.write(tmp_path / "m.gguf"), "m.gguf", phrase)


@pytest.mark.parametrize(
    ("name", "phrase"), [("rope_freqs.weight", "rope scaling"), ("blk.0.attn_q.bias", "biases")]
)
def test_gguf_tensor_that_would_be_ignored(refused, models, tmp_path, name, phrase):
    file = models("llama").to_gguf()
    file.tensors[name] = np.ones(32, np.float32)
    refused(file.write(tmp_path / "m.gguf"), name, phrase)


def test_nvfp4_with_a_scale_for_each_tensor(idem, refused, models, tmp_path):
    """Such a scale multiplies the product, so a file that ran without it would give wrong answers."""
    name, nvfp4 = b"blk.1.ffn_up.weight", 40
    file = models("qwen3").to_gguf()

    def write():
        path = file.write(tmp_path / "m.gguf")
        data = bytearray(path.read_bytes())
        struct.pack_into("<I", data, data.index(name) + len(name) + 4 + 2 * 8, nvfp4)
        path.write_bytes(data)
        return path

    assert "NVFP4" in idem("info", "-m", write(), "--device", "cpu").stdout
    file.tensors["blk.1.ffn_up.scale"] = np.full(1, 0.5, np.float32)
    refused(write(), "cannot use tensor 'blk.1.ffn_up.scale'", "a scale for a whole tensor")


def test_mtp_side_file(refused, models, tmp_path):
    file = models("qwen3_5").to_gguf()
    file.keys["{arch}.nextn_predict_layers"] = 1
    file.tensors = {n: v for n, v in file.tensors.items() if not n.startswith(("blk.0", "blk.1", "blk.2"))}
    refused(file.write(tmp_path / "m.gguf"), "mtp side file")


@pytest.mark.parametrize(
    ("type_id", "phrase"), [(26, "I32 (id 26)"), (4, "(id 4)"), (144, "unknown (id 144)")]
)
def test_gguf_type(refused, models, tmp_path, type_id, phrase):
    path = models("llama").to_gguf().write(tmp_path / "m.gguf")
    data = bytearray(path.read_bytes())
    name = b"blk.1.ffn_up.weight"
    struct.pack_into("<I", data, data.index(name) + len(name) + 4 + 2 * 8, type_id)
    path.write_bytes(data)
    refused(path, name.decode(), phrase)


def test_split_parts(refused, models, tmp_path):
    models("llama").to_gguf().write(tmp_path / "m.gguf", tensors_per_part=10)
    first, second, third = sorted(tmp_path.iterdir())
    refused(shutil.copy(first, tmp_path / "renamed.gguf"), "must end in '-00001-of-00003.gguf'")
    os.truncate(third, third.stat().st_size - 1)
    refused(first, third.name, "cut short")
    shutil.copy(second, third)
    refused(first, third.name, "not part 3")
    second.unlink()
    refused(first, f"{second.name}: no such file", "all 3 parts")
