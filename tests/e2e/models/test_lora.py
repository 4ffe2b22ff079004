"""--lora, against the merge of the `peft` package."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest
import safetensors.numpy
from conftest import BUILD
from models import assert_logprobs_match, edit_json, network_logprobs, random_ids

EMULATOR = BUILD / "emulator"
IDS = random_ids(40)
UP = "base_model.model.model.layers.0.mlp.up_proj"


def make_adapter(network, directory, **settings):
    """Saves a random adapter, merges it into the network, and returns its path."""
    import peft
    import torch

    torch.manual_seed(0)
    config = {"r": 4, "lora_alpha": 2, "target_modules": "all-linear", "init_lora_weights": False}
    wrapped = peft.get_peft_model(network, peft.LoraConfig(**config | settings))
    wrapped.save_pretrained(directory, save_embedding_layers=False)
    wrapped.merge_and_unload()
    return directory


def score(idem, model, *args, status=0):
    done = idem(
        "score", "-m", model, "--device", "cpu", "--math", "f32", *args, stdin=json.dumps(IDS), status=status
    )
    return done.stderr if status else json.loads(done.stdout)


@pytest.fixture(scope="module")
def adapter(models, tmp_path_factory):
    return make_adapter(models("llama").network(), tmp_path_factory.mktemp("adapter"))


PATTERNS = {
    "rank_pattern": {"up_proj": 7, r"layers\.1\..*_proj": 1, "proj": 9},
    "alpha_pattern": {"^model.layers.0.mlp.down_proj": 9.5},
}


@pytest.mark.filterwarnings("ignore:The following rank_pattern keys")  # "proj" is meant to match nothing
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_5", {}),
        ("qwen3_5", {"use_rslora": True, **PATTERNS}),
        (
            "qwen3_5_moe",
            {"target_modules": r".*(_attn\.\w+_proj|shared_expert\.\w+_proj|shared_expert_gate)"},
        ),
        (
            "qwen4_exp",
            {"target_modules": r".*(ple\.\w+_proj|input_mix_weight_\w+|block_inject_weight|o_proj)"},
        ),
        ("qwen3", {"target_modules": ["q_proj", "lm_head"]}),
        ("llama", PATTERNS),
    ],
)
def test_both_formats_match_peft(idem, models, tmp_path, family, settings):
    model = models(family)
    network = model.network()
    before = network_logprobs(network, IDS)
    adapter = make_adapter(network, tmp_path / "adapter", **settings)
    expected = network_logprobs(network, IDS)
    assert np.abs(expected - before).max() > 0.1
    contents = model.to_gguf()
    paths = [model.directory, contents.write(tmp_path / "model.gguf")]
    if family == "qwen3_5":
        for fused, first, second in [
            ("attn_qkv_gate", "attn_qkv", "attn_gate"),
            ("ssm_beta_alpha", "ssm_beta", "ssm_alpha"),
        ]:
            parts = [contents.tensors.pop(f"blk.0.{name}.weight") for name in (first, second)]
            contents.tensors[f"blk.0.{fused}.weight"] = np.concatenate(parts)
        paths.append(contents.write(tmp_path / "fused.gguf"))
    for path in paths:
        assert_logprobs_match(score(idem, path, "--lora", adapter), expected, 2e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_weights_are_rounded_once(idem, models, tmp_path, dtype):
    """Here the adapter wraps the backbone alone, so its names lack "model."."""
    import torch

    model, kind = models("llama"), getattr(torch, dtype)
    network = model.network()
    for parameter in network.parameters():
        parameter.data = parameter.data.to(kind).float()
    adapter = make_adapter(network.model, tmp_path / "adapter", r=1)
    for parameter in network.parameters():
        parameter.data = parameter.data.to(kind).float()
    scored = score(idem, model.write_directory(tmp_path / "model", dtype), "--lora", adapter)
    assert_logprobs_match(scored, network_logprobs(network, IDS), 2e-4)


def test_the_fingerprint_follows_the_adapter_and_not_the_threads(models, adapter):
    def fingerprint(*args, processors=None):
        command = [
            BUILD / "idem",
            "info",
            "--json",
            "--device",
            "cpu",
            "-m",
            models("llama").directory,
            *args,
        ]
        limit = processors and (lambda: os.sched_setaffinity(0, processors))
        return json.loads(subprocess.check_output(command, preexec_fn=limit))["fingerprint"]

    one = {min(os.sched_getaffinity(0))}
    assert fingerprint("--lora", adapter) == fingerprint("--lora", adapter, processors=one) != fingerprint()


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        ({"alora_invocation_tokens": [1]}, "activated LoRA"),
        ({"r": 5}, "does not have the shape [5, 96]"),
        ({"r": 4097}, "from 1 to 4096"),
        ({"lora_alpha": None}, "'lora_alpha' must give a number"),
        ({"lora_alpha": 1e300}, "not finite"),
        ({"rank_pattern": {"(": 4}}, "not a regular expression"),
    ],
)
def test_bad_configurations(idem, models, adapter, tmp_path, fields, words):
    path = shutil.copytree(adapter, tmp_path / "adapter")
    edit_json(path / "adapter_config.json", **fields)
    assert words in score(idem, models("llama").directory, "--lora", path, status=1)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        (UP.replace(".0.", ".2.") + ".lora_A.weight", "matches nothing: the model has no such matrix"),
        ("base_model.model.lm_head.lora_A.weight", "tied"),
        ("base_model.model.model.embed_tokens.lora_embedding_A", "embedding"),
        ("base_model.model.model.norm.weight", "modules_to_save"),
        (UP + ".lora_B.weight", "has no lora_A"),
    ],
)
def test_every_tensor_must_be_used(idem, models, adapter, tmp_path, name, words):
    path = shutil.copytree(adapter, tmp_path / "adapter")
    safetensors.numpy.save_file({name: np.ones((96, 4), np.float32)}, path / "adapter_model.safetensors")
    message = score(idem, models("llama").directory, "--lora", path, status=1)
    assert name in message and words in message


@pytest.mark.parametrize(
    ("type_name", "modules"),
    [("Q8_0", "all-linear"), ("Q4_0", ["up_proj", "k_proj", "in_proj_z", "out_proj"])],
)
def test_quantized_weights(idem, models, tmp_path, type_name, modules):
    """The second adapter changes only parts of matrices that are multiplied as one."""
    model = models("qwen3_5")
    path = model.to_gguf().write(tmp_path / "model.gguf", type_name)
    network = model.network(type_name)
    before = network_logprobs(network, IDS)
    adapter = make_adapter(network, tmp_path / "adapter", target_modules=modules, r=1)
    for old, new in zip(model.network(type_name).parameters(), network.parameters(), strict=True):
        if not old.equal(new):
            new.data = new.data.half().float()
    expected = network_logprobs(network, IDS)
    assert np.abs(expected - before).max() > 0.5
    assert_logprobs_match(score(idem, path, "--lora", adapter), expected, 2e-4)

    def scores(*args):
        options = ["-m", path, "--lora", adapter, *args]
        return idem("score", *options, stdin=json.dumps(IDS), env={"LD_LIBRARY_PATH": str(EMULATOR)}).stdout

    for math in ["auto", "int8"]:
        options = ["--device", "cpu", "--math", math]
        assert scores(*options) == scores(*options, "--chunk", 3, "--threads", 1)
    if (EMULATOR / "libcuda.so.1").exists():
        options = ["--device", "cuda", "--math", "f16"]
        whole = scores(*options)
        assert_logprobs_match(json.loads(whole), expected, 0.05)
        assert whole == scores(*options, "--chunk", 33)


def test_missing_files(idem, models, adapter, tmp_path):
    model = models("llama").directory
    assert "adapter_config.json" in score(idem, model, "--lora", tmp_path, status=1)
    shutil.copy(adapter / "adapter_config.json", tmp_path)
    assert "adapter_model.safetensors" in score(idem, model, "--lora", tmp_path, status=1)
