"""A model's file that changes under a running server. tests/unit/test_changed_files.c has the finer cases."""

import json
import os
import shutil
import subprocess

import pytest
from conftest import BUILD
from serving import serve

REQUEST = {"prompt": [5, 6, 7, 8], "max_tokens": 2, "temperature": 0, "logprobs": 1}
EMULATOR = BUILD / "emulator"


@pytest.fixture
def files(models, tmp_path):
    """A model with an n-gram table, and one of the same size with another table."""
    file = models("qwen4_exp").to_gguf()
    path = file.write(tmp_path / "model.gguf")
    file.tensors["per_layer_token_embd.weight"] = -file.tensors["per_layer_token_embd.weight"]
    return path, file.write(tmp_path / "other.gguf")


def truncate(_other, path):
    os.truncate(path, 1000)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("change", [shutil.copyfile, truncate])
def test_the_request_fails_and_names_the_file(files, change, device):
    if device == "cuda" and not (EMULATOR / "libcuda.so.1").exists():
        pytest.skip("the emulator needs x86-64")
    path, other = files
    options = ["-m", path, "--device", device, "--context", 64]
    with serve(*options, env={"LD_LIBRARY_PATH": str(EMULATOR)}, status=1) as server:
        server.complete(**REQUEST)
        change(other, path)
        status, body = server.fetch("/v1/completions", REQUEST)
        assert status >= 500
        assert "model.gguf: the file was changed while in use" in json.loads(body)["error"]["message"]
        server.process.wait(60)


def test_replacing_by_rename_is_harmless(files):
    path, other = files
    with serve("-m", path, "--no-cache") as server:
        before = server.complete(**REQUEST)["choices"]
        other.replace(path)
        assert server.complete(**REQUEST)["choices"] == before


def test_more_parts_than_the_soft_limit_on_open_files(models, tmp_path):
    path = models("qwen3_5").to_gguf().write(tmp_path / "m.gguf", tensors_per_part=1)
    command = [
        "sh",
        "-c",
        'ulimit -Sn 30 && exec "$@"',
        "sh",
        BUILD / "idem",
        "info",
        "-m",
        path,
        "--device",
        "cpu",
    ]
    assert len(list(tmp_path.iterdir())) > 30
    subprocess.run(command, check=True, capture_output=True, timeout=600)
