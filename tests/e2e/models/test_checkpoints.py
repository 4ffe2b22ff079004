"""Quantized safetensors, against transformers on their expansion."""

import contextlib
import functools
import json
import shutil
from functools import partial

import pytest
from conftest import BUILD
from mock_hub import MockHub
from models import assert_logprobs_match, edit_json, network_logprobs, random_ids

pytest.importorskip("compressed_tensors", reason="it and auto-round need Python 3.11")
import checkpoints  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402

EMULATOR = BUILD / "emulator"
IDS = random_ids(70)
CT = checkpoints.compressed_tensors
# Each writer, and the types that its weights have in memory.
FORMATS = {
    "qwen-fp8": (checkpoints.qwen_fp8, ["FP8"]),
    "qwen-fp8-f32-scales": (partial(checkpoints.qwen_fp8, scale_type=torch.float32), ["FP8"]),
    "fp8-tensor": (lambda matrices: CT(matrices, "FP8"), ["FP8"]),
    "fp8-row": (lambda matrices: CT(matrices, "FP8_DYNAMIC"), ["FP8"]),
    "fp8-block": (lambda matrices: CT(matrices, "FP8_BLOCK"), ["FP8"]),
    "int4": (lambda matrices: CT(matrices, "W4A16"), ["INT4"]),
    "int4-asymmetric-32": (lambda matrices: CT(matrices, "W4A16_ASYM", group_size=32), ["INT4_32"]),
    "nvfp4": (lambda matrices: CT(matrices, "NVFP4"), ["FP4"]),
    "mixed": (lambda matrices: CT(matrices, "NVFP4A16", "FP8_DYNAMIC", "W4A16"), ["FP4", "FP8", "INT4"]),
    "modelopt": (checkpoints.modelopt, ["FP4", "FP8"]),
    "gptq": (checkpoints.gptq, ["INT4"]),
    "awq": (checkpoints.awq, ["INT4_32"]),
    "auto-round": (partial(checkpoints.auto_round, packing_format="auto_round"), ["INT4"]),
    "auto-round-symmetric": (
        partial(checkpoints.auto_round, packing_format="auto_round:auto_gptq", is_symmetric=True),
        ["INT4"],
    ),
    "auto-round-gptqmodel": (
        partial(checkpoints.auto_round, packing_format="auto_round:gptqmodel"),
        ["INT4"],
    ),
    "auto-round-awq": (partial(checkpoints.auto_round, packing_format="auto_round:auto_awq"), ["INT4"]),
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def write(name, shape="dense", modules=checkpoints.LARGE):
        source = checkpoints.write_source(tmp_path_factory.getbasetemp(), shape)
        return checkpoints.write(source, tmp_path_factory.mktemp(name), FORMATS[name][0], modules)

    return write


def reference(directory):
    load = transformers.AutoModelForCausalLM.from_pretrained
    return network_logprobs(load(directory, dtype=torch.float32, attn_implementation="eager").eval(), IDS)


def score(idem, path, *options, **settings):
    return idem("score", "-m", path, "--context", 128, *options, stdin=json.dumps(IDS), **settings)


def scored(idem, path, math="f32", *options):
    return json.loads(score(idem, path, "--device", "cpu", "--math", math, *options).stdout)


def types(idem, path):
    listed = json.loads(idem("info", "-m", path, "--device", "cpu", "--json").stdout)["model"]["types"]
    return sorted({entry.split()[0] for entry in listed.split(", ")} - {"F32"})


@pytest.mark.parametrize("name", FORMATS)
def test_dense_models(idem, written, name):
    quantized, expanded = written(name)
    assert_logprobs_match(scored(idem, quantized), reference(expanded))
    assert types(idem, quantized) == FORMATS[name][1]


@pytest.mark.parametrize("name", ["qwen-fp8", "int4", "nvfp4", "gptq", "awq"])
def test_experts(idem, written, name):
    quantized, expanded = written(name, "moe")
    assert_logprobs_match(scored(idem, quantized), reference(expanded))


@pytest.mark.parametrize("name", ["qwen-fp8", "fp8-row", "nvfp4", "gptq"])
def test_rows_that_are_not_whole_blocks(idem, written, name):
    quantized, expanded = written(name, "ragged")
    assert_logprobs_match(scored(idem, quantized), reference(expanded))


@pytest.mark.parametrize("shape", ["dense", "ragged"])
def test_nvfp4_in_groups_of_32(idem, written, tmp_path, shape):
    def scored_with(n_copies):
        def regroup(tensors):
            for name in [name for name in tensors if name.endswith(".weight_scale")]:
                kept = tensors[name].float()[:, ::2]
                tensors[name] = kept.repeat_interleave(n_copies, 1).to(torch.float8_e4m3fn)

        directory = shutil.copytree(written("nvfp4", shape)[0], tmp_path / str(n_copies))
        checkpoints.edit_tensors(directory, regroup)
        return scored(idem, directory)["logprobs"]

    assert scored_with(1) == scored_with(2) != scored(idem, written("nvfp4", shape)[0])["logprobs"]


def test_a_quantized_head_and_narrow_projections(idem, written):
    quantized, expanded = written("mixed", modules=r"lm_head|in_proj_[ab]$")
    assert_logprobs_match(scored(idem, quantized), reference(expanded))


def test_transformers_reads_the_fp8_file_alike(idem, written):
    quantized, _ = written("qwen-fp8")
    assert_logprobs_match(scored(idem, quantized), reference(quantized))


def test_stacked_fp8_experts(idem, written, tmp_path):
    def stack(tensors):
        for layer in range(checkpoints.SIZES["num_hidden_layers"]):
            stem = f"model.layers.{layer}.mlp.experts"
            for key in ("weight", "weight_scale_inv"):
                gate, up, down = (
                    torch.stack([tensors.pop(f"{stem}.{e}.{part}_proj.{key}") for e in range(4)])
                    for part in ("gate", "up", "down")
                )
                suffix = key.removeprefix("weight")
                tensors[f"{stem}.gate_up_proj{suffix}"] = torch.cat([gate, up], 1)
                tensors[f"{stem}.down_proj{suffix}"] = down

    apart, _ = written("qwen-fp8", "moe")
    stacked = shutil.copytree(apart, tmp_path / "stacked")
    checkpoints.edit_tensors(stacked, stack)
    for math in ("f32", "fp8"):
        assert scored(idem, stacked, math)["logprobs"] == scored(idem, apart, math)["logprobs"]


def test_a_zero_point_of_zero_borrows_from_its_neighbour(idem, written, tmp_path):
    """GPTQModel makes GPTQ's older format by taking 0x11111111 from each whole word."""

    def clear_a_zero_point(tensors):
        for name in tensors:
            if name.endswith(".qzeros"):
                tensors[name] &= ~0xF0

    def lower(tensors):
        for name in tensors:
            if name.endswith(".qzeros"):
                tensors[name] -= 0x11111111

    logprobs = []
    directory = shutil.copytree(written("auto-round-gptqmodel")[0], tmp_path / "m")
    for edit, version in [(clear_a_zero_point, "gptq_v2"), (lower, "gptq")]:
        checkpoints.edit_tensors(directory, edit)
        edit_json(
            directory / "config.json",
            quantization_config={"quant_method": "gptq", "checkpoint_format": version},
        )
        logprobs.append(scored(idem, directory)["logprobs"])
    assert logprobs[0] == logprobs[1]


@pytest.mark.skipif(not (EMULATOR / "libcuda.so.1").exists(), reason="the emulator needs x86-64")
@pytest.mark.parametrize(("name", "shape"), [("mixed", "dense"), ("awq", "moe"), ("qwen-fp8", "moe")])
def test_on_a_gpu(idem, written, name, shape):
    quantized, expanded = written(name, shape)
    env = {"LD_LIBRARY_PATH": str(EMULATOR), "IDEM_EMULATE": "sm_86"}
    results = [
        json.loads(score(idem, path, "--device", "cuda", "--math", "f16", env=env).stdout)["logprobs"]
        for path in (quantized, expanded)
    ]
    # Both round the same values to f16, but that NVFP4's global scale keeps 18 bits.
    assert results[0][1:] == pytest.approx(results[1][1:], rel=0, abs=0.02 if name == "mixed" else 0)


def test_by_hub_name(idem, written, tmp_path):
    quantized, _ = written("qwen-fp8")
    files = {path.name: path.read_bytes() for path in quantized.iterdir()}
    with contextlib.closing(MockHub("owner/model-FP8", files)) as hub:
        env = {"HF_HOME": str(tmp_path), "HF_ENDPOINT": hub.main.url}
        fetched = score(idem, "owner/model-FP8", "--device", "cpu", "--math", "f32", env=env)
    assert json.loads(fetched.stdout) == scored(idem, quantized)


# ---- fp8 math, by the CPU's stand-in ----


def test_fp8_math_keeps_the_promise_and_leaves_the_other_weights(idem, written):
    quantized, _ = written("qwen-fp8", "moe", r"experts\.\d+\.\w+$")
    whole = scored(idem, quantized, "fp8")
    assert "/fp8/" in whole["fingerprint"] and scored(idem, quantized, "fp8", "--chunk", 7) == whole
    # Only the experts are in 8 bits, so it is nearer to f32 than a model whose floats are all quantized.
    errors = []
    for path in written("qwen-fp8", "moe", r"experts\.\d+\.\w+$"):
        pairs = zip(*(scored(idem, path, math)["logprobs"][1:] for math in ("fp8", "f32")), strict=True)
        errors.append(sum(abs(a - b) for a, b in pairs))
    assert 0 < errors[0] < errors[1] / 2


def test_fp8_math_is_refused_where_nothing_could_take_it(idem):
    done = idem("score", "--shape", "tiny:q4_k_m", "--math", "fp8", stdin="[1, 2]", status=1)
    assert "fp8 math needs FP8 or float weights" in done.stderr


# ---- Damage, and variants ----

UP = "model.layers.0.mlp.up_proj."


def spoil(value):
    def edit(tensor):
        tensor.view(-1)[-1] = value
        return tensor

    return edit


@pytest.mark.parametrize(
    ("name", "key", "edit", "phrase"),
    [
        ("qwen-fp8", "weight_scale_inv", spoil(float("nan")), "has a scale that is not finite"),
        ("qwen-fp8", "weight_scale_inv", spoil(1e20), "128 or more"),
        (
            "qwen-fp8",
            "weight_scale_inv",
            lambda scales: scales.T.contiguous(),
            "do not fit 384 x 256 weights",
        ),
        ("qwen-fp8", "weight_scale_inv", lambda scales: scales[:0], "do not fit"),
        ("qwen-fp8", "weight_scale_inv", None, "is missing"),
        ("qwen-fp8", "weight_scale_inv", lambda scales: scales.to(torch.uint8), "as in the MX formats"),
        ("qwen-fp8", "weight_scale_inv", lambda scales: scales.repeat(1, 2), "fewer than 128 columns"),
        ("qwen-fp8", "weight", lambda codes: codes[1:], "has shape [383, 256]"),
        ("qwen-fp8", "weight", lambda codes: codes.to(torch.float8_e5m2), "has type F8_E5M2"),
        ("qwen-fp8", "weight", lambda codes: codes.float(), "its weight is not quantized"),
        ("nvfp4", "weight_scale", spoil(-1.0), "negative or not a number"),
        ("nvfp4", "weight_global_scale", spoil(0), "not finite"),
        ("nvfp4", "weight_global_scale", None, "is missing"),
        ("int4", "weight_packed", lambda words: words.repeat(1, 2), "has shape [384, 64]"),
        ("int4", "weight_scale", lambda scales: scales[:128], "do not fit"),
        ("int4-asymmetric-32", "weight_zero_point", lambda words: words[1:], "has shape [47, 8]"),
        ("gptq", "g_idx", lambda groups: groups.flip(0), "desc_act"),
        ("gptq", "scales", spoil(float("inf")), "not finite"),
        ("gptq", "qzeros", None, "is missing"),
        ("gptq", "bias", spoil(1), "biases are not supported"),
    ],
)
def test_damaged_tensors_are_named(idem, written, tmp_path, name, key, edit, phrase):
    def change(tensors):
        tensor = tensors.pop(UP + key)
        if edit:
            tensors[UP + key] = edit(tensor).clone()

    directory = shutil.copytree(written(name)[0], tmp_path / "m")
    checkpoints.edit_tensors(directory, change)
    error = score(idem, directory, status=1).stderr
    assert phrase in error and UP + key in error


def test_huge_fp4_weights_are_expanded(idem, written, tmp_path):
    quantized, expanded = (shutil.copytree(path, tmp_path / path.name) for path in written("nvfp4"))
    for directory, key, factor in [(quantized, "weight_global_scale", 1 / 256), (expanded, "weight", 256)]:
        checkpoints.edit_tensors(
            directory, lambda tensors, key=key, factor=factor: tensors[UP + key].mul_(factor)
        )
    assert_logprobs_match(scored(idem, quantized), reference(expanded))
    before, after = (
        json.loads(idem("info", "-m", path, "--json").stdout) for path in (written("nvfp4")[0], quantized)
    )
    assert after["model"]["weight_bytes"] - before["model"]["weight_bytes"] == 384 * 2 * (4 * 128 - 76)


def test_a_code_that_is_not_a_number_fails_the_request(idem, written, tmp_path):
    directory = shutil.copytree(written("qwen-fp8")[0], tmp_path / "m")
    checkpoints.edit_tensors(directory, lambda tensors: spoil(float("nan"))(tensors[UP + "weight"]))
    assert "not finite" in score(idem, directory, "--device", "cpu", status=1).stdout


@pytest.mark.parametrize(
    ("config", "phrase"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt 'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [96, 128]}, "weight_block_size '96'"),
        ({"quant_method": "gptq", "bits": 8}, "bits '8'"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        ({"quant_method": "awq", "version": "gemv"}, "version 'gemv'"),
        ({"quant_method": "auto-round", "extra_config": {"lm_head": {"bits": 2}}}, "bits '2'"),
        ({"quant_method": "auto-round", "packing_format": "auto_round:llm_compressor"}, "llm_compressor"),
        ({"quant_method": "compressed-tensors", "format": "int-quantized"}, "format 'int-quantized'"),
        ({"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"}, "mxfp4"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}}, "rotation"),
        (
            {"quant_method": "gptq", "rotation": "hadamard"},
            "'rotation' asks for weights that are stored after",
        ),
        ({"quant_method": "auto-round", "spinquant_config": {"r4": True}}, "'spinquant_config'"),
        ({"quant_method": "fp8", "rotation_config": {"block_size": 32}}, "'rotation_config'"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "GPTQModel's FP8"),
        (
            {"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-24-bitmask"}},
            "sparse-24",
        ),
        (
            {
                "quant_method": "compressed-tensors",
                "config_groups": {"a": {"weights": {"num_bits": 8, "type": "int"}}},
            },
            "integers of num_bits '8'",
        ),
        ({"quant_algo": "W4A8_AWQ"}, "quant_algo 'W4A8_AWQ'"),
        (None, "has no quantization_config"),
    ],
)
def test_other_variants_are_refused_by_name(idem, written, tmp_path, config, phrase):
    directory = shutil.copytree(written("gptq")[0], tmp_path / "m")
    edit_json(directory / "config.json", quantization_config=config)
    assert phrase in score(idem, directory, status=1).stderr
