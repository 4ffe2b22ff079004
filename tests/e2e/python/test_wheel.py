"""`make test-long`: idem-llm installs into a fresh environment, and runs the README's example there."""

import json
import os
import re
import subprocess
import sys

import pytest
from conftest import ROOT

pytestmark = pytest.mark.long

WITHOUT_GPUS = {"CMAKE_ARGS": "-DIDEM_CUDA=OFF -DIDEM_AMD=OFF"}


def run(*command, cwd="/"):
    done = subprocess.run(command, cwd=cwd, env=os.environ | WITHOUT_GPUS, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(requirement, folder):
    run(sys.executable, "-m", "venv", folder / "venv")
    run(folder / "venv/bin/pip", "install", "--no-cache-dir", requirement)
    return folder / "venv"


def assert_works(venv, idem):
    (example,) = re.findall(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.M | re.S)
    example, n_models = re.subn(r'LLM\("[^"]+"\)', 'LLM(shape="tiny-plain", device="cpu")', example)
    assert n_models == 1 and "True" in run(venv / "bin/python", "-c", example)
    options = ["info", "--shape", "tiny-plain", "--device", "cpu", "--json"]
    installed, built = json.loads(run(venv / "bin/idem", *options)), json.loads(idem(*options).stdout)
    assert installed["fingerprint"] == built["fingerprint"]  # which names XGrammar's version too
    assert (venv / "bin/idem-lm-eval").exists() and list(venv.rglob("idem_llm/py.typed"))
    assert list(venv.rglob("idem_llm-*.dist-info/licenses/notices/libjansson-dev"))


def test_the_wheel_needs_only_glibc(tmp_path, idem):
    run(ROOT / "scripts/wheel.sh", tmp_path / "wheels")
    (wheel,) = (tmp_path / "wheels").glob("idem_llm-*-py3-none-manylinux*.whl")
    venv = install(wheel, tmp_path)
    assert_works(venv, idem)
    (library,) = venv.rglob("libidem.so")
    needed = re.findall(r"(\S+)\.so\S* => (\S+)", run("ldd", library))
    assert {name for name, path in needed if not path.startswith(str(venv))} <= {"libc", "libm", "libz"}


def test_an_install_from_a_git_url(tmp_path, idem):
    commit = run("git", "rev-parse", "HEAD", cwd=ROOT).strip()
    assert_works(install(f"git+{ROOT.as_uri()}@{commit}", tmp_path), idem)
