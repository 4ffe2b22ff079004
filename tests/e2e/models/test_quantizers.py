"""Whole checkpoints as ModelOpt and GPTQModel export them, against transformers on their expansion."""

import functools
import json
import shutil
import sys

import pytest
from models import assert_logprobs_match, edit_json, network_logprobs, random_ids

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(sys.version_info < (3, 11), reason="they need Python 3.11"),
]

IDS = random_ids(70)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    import checkpoints
    import torch

    with pytest.MonkeyPatch.context() as patch:
        # ModelOpt's imports use it.
        patch.setattr(torch.jit, "script", lambda function: function, raising=False)
        patch.setenv("GPTQMODEL_CPU_WORKERS", "2")  # it fails with the default for two cores
        patch.chdir(tmp_path_factory.mktemp("logs"))  # where it leaves them
        yield functools.partial(checkpoints.write_source, tmp_path_factory.getbasetemp())


def load(directory, dtype):
    import transformers

    model = transformers.AutoModelForCausalLM
    return model.from_pretrained(directory, dtype=dtype, attn_implementation="eager").eval()


def score(idem, path, **settings):
    options = ["--device", "cpu", "--math", "f32", "--context", 128]
    return idem("score", "-m", path, *options, stdin=json.dumps(IDS), **settings)


def assert_scores_as(idem, quantized, expanded):
    assert_logprobs_match(
        json.loads(score(idem, quantized).stdout), network_logprobs(load(expanded, "float32"), IDS)
    )


def expanded_copy(quantized, folder, expand):
    import checkpoints

    shutil.copytree(quantized, folder, ignore=shutil.ignore_patterns("*quant*_config.json"))
    checkpoints.edit_tensors(folder, expand)
    edit_json(folder / "config.json", quantization_config=None)
    return folder


# ---- ModelOpt ----


def modelopt(source, folder, preset):
    import torch
    from modelopt.torch import export, quantization

    network = load(source, "bfloat16")
    quantization.quantize(network, getattr(quantization, preset), lambda model: model(torch.tensor([IDS])))
    export.export_hf_checkpoint(network, export_dir=folder)
    return folder


def expand_modelopt(quantized, folder):
    import torch
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    def expand(tensors):
        for name in [name.removesuffix("_scale") for name in tensors if name.endswith(".weight_scale")]:
            codes, scale = tensors[name], tensors.pop(f"{name}_scale")
            tensors.pop(name.replace(".weight", ".input_scale"), None)
            if codes.dtype == torch.uint8:
                shape = torch.Size([len(codes), 2 * codes.shape[1]])
                tensors[name] = NVFP4QTensor(shape, torch.float32, codes).dequantize(
                    scale=scale,
                    double_scale=tensors.pop(f"{name}_scale_2"),
                    block_sizes={-1: shape[1] // scale.shape[1]},
                )
            else:
                in_blocks = scale.ndim == 4
                tensors[name] = FP8QTensor(codes.shape, torch.float32, codes).dequantize(
                    scale=scale[:, 0, :, 0] if in_blocks else scale.reshape(-1, 1),
                    block_sizes={-1: 128, -2: 128} if in_blocks else None,
                )

    return expanded_copy(quantized, folder, expand)


@pytest.mark.parametrize("shape", ["dense", "moe"])
@pytest.mark.parametrize(
    "preset",
    [
        "FP8_DEFAULT_CFG",
        "FP8_PER_CHANNEL_PER_TOKEN_CFG",
        "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
        "NVFP4_DEFAULT_CFG",
        "NVFP4_MLP_WEIGHT_ONLY_CFG",
        "W4A8_NVFP4_FP8_CFG",
    ],
)
def test_modelopt(idem, source, tmp_path, preset, shape):
    quantized = modelopt(source(shape), tmp_path / "quantized", preset)
    assert_scores_as(idem, quantized, expand_modelopt(quantized, tmp_path / "expanded"))


@pytest.mark.parametrize(
    ("preset", "name"),
    [("INT4_AWQ_CFG", "W4A16_AWQ"), ("INT8_WEIGHT_ONLY_CFG", "W8A16"), ("MXFP8_DEFAULT_CFG", "MXFP8")],
)
def test_what_else_modelopt_writes_is_refused_by_name(idem, source, tmp_path, preset, name):
    assert f"quant_algo '{name}'" in score(idem, modelopt(source("dense"), tmp_path, preset), status=1).stderr


# ---- GPTQModel ----


def gptqmodel(source, folder, **settings):
    import torch
    from gptqmodel import GPTQModel, QuantizeConfig

    settings = {"bits": 4, "group_size": 128, "device": "cpu", "offload_to_disk": False} | settings
    model = GPTQModel.load(str(source), QuantizeConfig(**settings))
    texts = torch.randint(200, (4, 1, 128), generator=torch.Generator().manual_seed(0))
    model.quantize([{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in texts])
    model.save(str(folder))
    return folder


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ("dense", {}),
        ("dense", {"sym": False, "group_size": 32}),
        ("dense", {"sym": False, "format": "gptq_v2", "group_size": -1, "act_group_aware": False}),
        ("moe", {}),
    ],
    ids=["gptq", "asymmetric-32", "v2-whole-rows", "experts"],
)
def test_gptqmodel(idem, source, tmp_path, shape, settings):
    import torch
    from gptqmodel.utils.model_dequant import dequantize_model

    quantized = gptqmodel(source(shape), tmp_path / "quantized", **settings)
    dequantize_model(quantized, tmp_path / "expanded", target_dtype=torch.float32)
    assert_scores_as(idem, quantized, tmp_path / "expanded")


def test_gptqmodels_awq(idem, source, tmp_path):
    """Its dequantize_model ignores AWQ's order within a word, so this expands as its products do."""
    from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm

    def expand(tensors):
        for module in [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]:
            codes, zeros, scales = (tensors.pop(f"{module}.{key}") for key in ("qweight", "qzeros", "scales"))
            tensors[f"{module}.weight"] = dequantize_gemm(codes, zeros, scales.float(), 4, 128).T.contiguous()

    quantized = gptqmodel(
        source("dense"), tmp_path / "quantized", sym=False, quant_method="awq", format="gemm"
    )
    assert_scores_as(idem, quantized, expanded_copy(quantized, tmp_path / "expanded", expand))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"desc_act": True}, "desc_act"),
        ({"bits": 8}, "bits '8'"),
        ({"bits": 8, "quant_method": "fp8", "group_size": -1}, "GPTQModel's FP8"),
    ],
    ids=["desc_act", "8-bits", "fp8"],
)
def test_what_else_gptqmodel_writes_is_refused_by_name(idem, source, tmp_path, settings, cause):
    assert cause in score(idem, gptqmodel(source("dense"), tmp_path, **settings), status=1).stderr
