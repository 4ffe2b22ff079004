"""The demo, against a mock hub that serves a small random model under a real name."""

import contextlib
import os
import shutil
import subprocess

import pytest
from conftest import BUILD, ROOT
from mock_hub import MockHub

FIRST, SECOND = "Qwen/Qwen3.5-0.8B", "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def demo(tmp_path, models):
    """Runs the demo. `intercept` is an arm of a shell `case` on idem's arguments, which runs before idem."""

    def run(served, status, intercept="", replaced_files=None):
        shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
        wrapper = tmp_path / "build/idem"
        wrapper.parent.mkdir()
        wrapper.write_text(f'#!/bin/sh\ncase "$*" in {intercept} esac\nexec "$IDEM" "$@"\n')
        wrapper.chmod(0o755)
        files = {
            path.name: path.read_bytes() for path in models("qwen3_5").directory.iterdir() if path.is_file()
        }
        with contextlib.closing(MockHub(served, files | (replaced_files or {}))) as hub:
            env = {"HOME": tmp_path, "HF_ENDPOINT": hub.main.url, "IDEM": BUILD / "idem"}
            done = subprocess.run(
                [tmp_path / "scripts/demo.sh"],
                env=env | {"PATH": os.environ["PATH"]},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                timeout=600,
            )
        assert done.returncode == status, done.stdout
        return done.stdout

    return run


@pytest.mark.parametrize("served", [FIRST, SECOND])
def test_it_uses_the_first_model_that_can_be_fetched(demo, served):
    output = demo(served, 0)
    assert f"idem run -m {served}" in output and output.endswith("Every cut gave the same bits.\n")
    assert (f"{FIRST} could not be fetched" in output) == (served == SECOND)


@pytest.mark.parametrize("status", [0, 1])
def test_without_a_model_it_checks_and_benchmarks(demo, status):
    output = demo("no/model", status, f"check) exit {status};; bench*) echo benchmarked; exit;;")
    assert "random weights" in output and ("benchmarked" in output) == (status == 0)


def test_different_bits_fail_it(demo):
    assert "--chunk 37 changed the logprobs" in demo(FIRST, 1, '*"--chunk 37") printf " ";;')


def test_a_model_that_does_not_load_fails_it(demo):
    output = demo(FIRST, 1, replaced_files={"config.json": b"{}"})
    assert f"idem failed on {FIRST}" in output and "Falling back" not in output
