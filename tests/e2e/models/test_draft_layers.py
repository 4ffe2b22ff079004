"""The draft (MTP) layer. A wrong one changes no reply, so its logits are compared with others'."""

import contextlib
import functools
import json
import os

import numpy as np
import pytest
from conftest import BUILD
from draft_layers import DraftLayer, draft_logits
from mock_hub import MockHub
from models import random_ids

FAMILIES = ["qwen3_5", "qwen3_5_moe", "qwen4_exp"]
CPU = ["--device", "cpu", "--context", 256]


def prompt_for(family):
    """Past its budget, idem's sparse draft layer cuts its blocks one token later than the references do."""
    return random_ids(16 if family == "qwen4_exp" else 80)


@pytest.fixture(scope="module")
def layers(models, tmp_path_factory):
    return functools.cache(lambda family: DraftLayer(models(family), tmp_path_factory.mktemp("block")))


def describe(idem, path, *options, status=0):
    done = idem("info", "-m", path, *CPU, "--json", *options, status=status)
    return (json.loads(done.stdout) if status == 0 else None), done.stderr


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_from_every_kind_of_file(layers, family, tmp_path):
    layer, ids = layers(family), prompt_for(family)
    expected = layer.logits(ids)
    (tmp_path / "side").mkdir()
    layer.to_gguf(is_side_file=True).write(tmp_path / "side/mtp-small-F32.gguf")
    for path in [
        layer.write_directory(tmp_path / "plain"),
        layer.write_directory(tmp_path / "wrapped", prefix="model."),
        layer.to_gguf().write(tmp_path / "whole.gguf"),
        layer.target.to_gguf().write(tmp_path / "side/small-F32.gguf"),
    ]:
        assert np.abs(draft_logits(BUILD, path, ids) - expected).max() <= 2e-3, path


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_in_emulation(layers, family, tmp_path):
    """f16 rounds each of some hundred values on the way by up to 5e-4 of its size."""
    if not (BUILD / "emulator/libcuda.so.1").exists():
        pytest.skip("the GPU emulator is not built")
    layer, ids = layers(family), prompt_for(family)
    env = os.environ | {"LD_LIBRARY_PATH": str(BUILD / "emulator")}
    logits = draft_logits(BUILD, layer.write_directory(tmp_path / "model"), ids, "cuda", env)
    assert np.abs(logits - layer.logits(ids)).max() <= 5e-2


@pytest.mark.long
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_against_mlx(layers, family, tmp_path):
    import mlx.core as mx
    from mlx_vlm.speculative.drafters import qwen3_5_mtp, qwen4_exp_mtp

    layer, ids = layers(family), prompt_for(family)
    package = qwen4_exp_mtp if layer.has_streams else qwen3_5_mtp
    config = json.loads((layer.target.directory / "config.json").read_text())
    config["rope_parameters"].setdefault("mrope_section", [11, 11, 10])
    drafter = package.Model(package.ModelConfig.from_dict({"text_config": config}))
    weights = drafter.sanitize({name: mx.array(values) for name, values in layer.tensors().items()})
    drafter.load_weights(list(weights.items()))

    def run_cells(embeddings, hidden):
        given, cache = (mx.array(embeddings[None]), mx.array(hidden[None])), drafter.make_cache()
        if layer.has_streams:
            last, onward = drafter._forward_hidden(*given, mx.zeros((1, len(hidden)), mx.int32), cache)
        else:
            last = onward = drafter._forward_hidden(*given, cache, mx.arange(len(hidden))[None])
        return np.array(last[0]), np.array(onward[0])

    logits = draft_logits(BUILD, layer.write_directory(tmp_path / "model"), ids)
    assert np.abs(logits - layer.logits(ids, run_cells)).max() <= 2e-3


def test_the_layer_reaches_neither_the_fingerprint_nor_the_model_size(idem, layers, tmp_path):
    layer = layers("qwen3_5")
    with_layer, _ = describe(idem, layer.write_directory(tmp_path / "model"))
    without, _ = describe(idem, layer.target.directory)
    assert with_layer["model"].pop("mtp_bytes") == sum(values.nbytes for values in layer.tensors().values())
    assert with_layer["model"] | {"name": ""} == without["model"] | {"name": ""}
    assert (with_layer["plan"]["draft"], without["plan"]["draft"]) == ("lookup+mtp", "lookup")
    assert with_layer["fingerprint"] == without["fingerprint"]


def test_a_damaged_layer_fails_only_those_who_ask_for_it(idem, layers, tmp_path):
    missing = "mtp.layers.0.mlp.up_proj.weight"
    directory = layers("qwen3_5").write_directory(tmp_path / "model", without=missing)
    sheet, notices = describe(idem, directory)
    assert sheet["plan"]["draft"] == "lookup" and missing in notices
    assert missing not in describe(idem, directory, "--draft", "off")[1]
    assert missing in describe(idem, directory, "--draft", "mtp", status=1)[1]


def test_a_model_without_a_layer_refuses_mtp(idem, models):
    assert (
        "has no draft (MTP) layer" in describe(idem, models("qwen3").directory, "--draft", "mtp", status=1)[1]
    )


def test_which_side_file_is_taken(idem, layers, tmp_path):
    layer = layers("qwen3_5")
    model = layer.target.to_gguf().write(tmp_path / "Small-UD-Q4_K_XL.gguf")
    side = layer.to_gguf(is_side_file=True).write(tmp_path / "mtp-Other-Q8_0.gguf")
    assert describe(idem, model)[0]["plan"]["draft"] == "lookup"
    assert describe(idem, model, "--mtp", side)[0]["plan"]["draft"] == "lookup+mtp"
    (tmp_path / "MTP").mkdir()
    side.rename(tmp_path / "MTP/mtp-small-shared-Q8_0.gguf")
    assert describe(idem, model)[0]["plan"]["draft"] == "lookup+mtp"
    unfit = layers("qwen3_5_moe").to_gguf(is_side_file=True).write(tmp_path / "moe.gguf")
    assert "blk.4.ffn_gate.weight" in describe(idem, model, "--mtp", unfit, status=1)[1]


def test_a_side_file_is_fetched_only_when_it_is_wanted(idem, layers, tmp_path):
    layer, side = layers("qwen3_5"), "MTP/mtp-M-shared-Q4_K_M.gguf"
    files = {
        "Q8/M-Q8_0.gguf": layer.target.to_gguf().write(tmp_path / "m.gguf").read_bytes(),
        side: layer.to_gguf(is_side_file=True).write(tmp_path / "side.gguf").read_bytes(),
        "MTP/mtp-M-BF16.gguf": b"larger",
    }
    with contextlib.closing(MockHub("owner/model", files)) as hub:

        def draft_of(*options, **env):
            env |= {"HF_HOME": str(tmp_path / "home"), "HF_ENDPOINT": hub.main.url}
            done = idem("info", "-m", "owner/model", *CPU, "--json", *options, env=env)
            return json.loads(done.stdout)["plan"]["draft"], done.stderr

        assert draft_of("--draft", "off")[0] == "off" and not hub.downloads(side)
        draft, notices = draft_of(HF_HUB_OFFLINE="1")
        assert draft == "lookup" and side in notices
        assert draft_of()[0] == draft_of()[0] == draft_of(HF_HUB_OFFLINE="1")[0] == "lookup+mtp"
        assert len(hub.downloads(side)) == 1 and not hub.downloads("MTP/mtp-M-BF16.gguf")
