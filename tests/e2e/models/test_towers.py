"""Vision towers, from an image's file to the logprobs, against transformers."""

import contextlib
import functools
import json
import shutil

import gguf
import pytest
from mock_hub import MockHub
from models import HYBRIDS, assert_logprobs_match, edit_json
from towers import Tower, image_part, noise, save

CPU = ["--device", "cpu", "--math", "f32"]
FAMILIES = HYBRIDS[:3]
# The second image is scaled down to the limit, and the third up.
MESSAGES = [
    {
        "role": "user",
        "content": [
            {"type": "text", "text": "the quick "},
            image_part(save(noise(150, 100))),
            image_part(save(noise(230, 410, 1), "JPEG")),
            {"type": "text", "text": " brown fox?"},
        ],
    },
    {"role": "assistant", "content": "2024"},
    {
        "role": "user",
        "content": [image_part(save(noise(20, 9, 2), "WEBP")), {"type": "text", "text": "and the fox"}],
    },
]


@pytest.fixture(scope="module")
def towers(models, tmp_path_factory):
    def make(family):
        return Tower(models(family), tmp_path_factory.mktemp("tower"), 64 if family == "qwen3_5_moe" else 72)

    return functools.cache(make)


def score(idem, path, *options, status=0):
    return idem("score", "-m", path, *CPU, *options, stdin=json.dumps({"messages": MESSAGES}), status=status)


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_from_safetensors_and_from_mmproj(idem, towers, family, tmp_path):
    tower = towers(family)
    ids, inputs = tower.encode(MESSAGES)
    expected = tower.logprobs(ids, inputs)
    for path in (tower.directory, tower.write_gguf(tmp_path)):
        scored = json.loads(score(idem, path).stdout)
        assert scored["ids"] == ids
        assert_logprobs_match(scored, expected)
        for chunk in (1, 7):
            assert json.loads(score(idem, path, "--chunk", chunk).stdout) == scored


def test_a_quantized_mmproj_by_name(idem, towers, tmp_path):
    tower = towers("qwen3_5")
    model = tower.write_gguf(tmp_path)
    (tmp_path / "mmproj-F32.gguf").unlink()
    assert "cannot see images" in score(idem, model, status=1).stdout
    named = tower.mmproj().write(tmp_path / "tower.gguf", "Q8_0")
    expanded = tower.mmproj()
    for tensor in gguf.GGUFReader(named).tensors:
        expanded.tensors[tensor.name] = gguf.quants.dequantize(tensor.data, tensor.tensor_type)
    plain = tower.mmproj().write(tmp_path / "plain.gguf")
    quantized, expected, unquantized = (
        json.loads(score(idem, model, "--mmproj", path).stdout)["logprobs"]
        for path in (named, expanded.write(tmp_path / "expanded.gguf"), plain)
    )
    assert quantized == expected != unquantized


def test_an_mmproj_is_fetched_only_when_it_is_wanted(idem, towers, tmp_path):
    model = towers("qwen3_5").write_gguf(tmp_path)
    side = "mmproj-F16.gguf"
    files = {"M-Q8_0.gguf": model.read_bytes(), side: (tmp_path / "mmproj-F32.gguf").read_bytes()}
    with contextlib.closing(MockHub("owner/model", files)) as hub:

        def sees(*options, **env):
            env |= {"HF_HOME": str(tmp_path / "home"), "HF_ENDPOINT": hub.main.url}
            done = idem("info", "-m", "owner/model", *CPU, "--json", *options, env=env)
            return json.loads(done.stdout)["plan"]["vision"]

        assert not sees("--no-vision") and not hub.downloads(side)
        assert not sees(HF_HUB_OFFLINE="1")
        assert sees() and sees(HF_HUB_OFFLINE="1") and len(hub.downloads(side)) == 1


def describe(idem, path, *options):
    done = idem("info", "-m", path, *CPU, "--json", *options)
    return json.loads(done.stdout), done.stderr


def test_the_tower_and_its_limits_are_in_the_second_part_of_the_fingerprint(idem, towers):
    options = [[], ["--image-tokens", 9], ["--no-vision"]]
    found = [describe(idem, towers("qwen3_5").directory, *more)[0] for more in options]
    weights, texts = zip(*(info["fingerprint"].split("-", 1) for info in found), strict=True)
    assert (len(set(weights)), len(set(texts))) == (1, 3)
    assert [info["model"].get("image_tokens") for info in found] == [40, 9, None]
    assert (
        found[2]["plan"]["scratch_bytes"] < found[0]["plan"]["scratch_bytes"]
        and not found[2]["plan"]["vision"]
    )


@pytest.mark.parametrize(
    ("file", "fields", "phrase"),
    [
        ("config.json", {"deepstack_visual_indexes": [0]}, "deepstack"),
        ("config.json", {"depth": 1}, "blocks.1"),
        ("config.json", {"depth": 3}, "is missing"),
        ("config.json", {"hidden_act": "silu"}, "hidden_act"),
        ("config.json", {"num_heads": 2}, "heads of 144"),
        ("preprocessor_config.json", {"image_mean": [0.48, 0.46, 0.41]}, "image_mean"),
        ("preprocessor_config.json", {"resample": 2}, "bicubic"),
    ],
)
def test_a_tower_that_cannot_be_run_fails_only_images(idem, towers, tmp_path, file, fields, phrase):
    directory = shutil.copytree(towers("qwen3_5").directory, tmp_path / "model")
    if file == "config.json":
        fields = {"vision_config": json.loads((directory / file).read_text())["vision_config"] | fields}
    edit_json(directory / file, **fields)
    info, notices = describe(idem, directory)
    assert "vision_bytes" not in info["model"] and phrase in notices
    assert phrase in json.loads(score(idem, directory, status=1).stdout)["error"]
    assert phrase in idem("info", "-m", directory, *CPU, "--vision", status=1).stderr


@pytest.mark.parametrize(
    ("keys", "phrase"),
    [
        ({"clip.projector_type": "gemma3"}, "not the mmproj"),
        ({"clip.vision.projection_dim": 72}, "projection_dim"),
    ],
)
def test_the_mmproj_of_another_model_is_refused(idem, towers, tmp_path, keys, phrase):
    tower = towers("qwen3_5")
    other = tower.mmproj()
    other.keys |= keys
    path = other.write(tmp_path / "other.gguf")
    assert phrase in score(idem, tower.write_gguf(tmp_path), "--mmproj", path, status=1).stderr
