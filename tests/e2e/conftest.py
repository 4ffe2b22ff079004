"""Fixtures that every end-to-end test shares. IDEM_BUILD names the build directory (default: build)."""

import functools
import os
import subprocess
from pathlib import Path

import idem_llm
import pytest
from models import Model

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("IDEM_BUILD", ROOT / "build")).resolve()
SANITIZED = "IDEM_SANITIZE:STRING=\n" not in (BUILD / "CMakeCache.txt").read_text()
HAS_XGRAMMAR = "libxgrammar.a" in (BUILD / "build.ninja").read_text()


@pytest.fixture(scope="session")
def idem():
    """Runs the executable and, unless `status` is None, asserts its exit status. Text is UTF-8."""

    def run(*args, stdin="", status=0, env=None):
        done = subprocess.run(
            [BUILD / "idem", *map(str, args)],
            input=stdin.encode() if isinstance(stdin, str) else stdin,
            capture_output=True,
            env={**os.environ, **(env or {})},
            timeout=600,
        )
        done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
        assert status is None or done.returncode == status, done.stderr
        return done

    return run


@pytest.fixture(scope="session")
def library():
    """Has the package idem_llm load this build's library."""
    if SANITIZED:
        pytest.skip("Python cannot load a library with sanitizers")
    idem_llm._library.PATH = BUILD / "libidem.so"


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """models("qwen3_5"), or of another family: a small random Model, made once. Leave its files alone."""
    return functools.cache(lambda family: Model(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def refused(idem):
    """Asserts that a model does not open, and that the message has each phrase."""

    def check(path, *phrases, env=None):
        done = idem("info", "-m", path, "--device", "cpu", status=1, env=env)
        assert done.stdout == ""
        for phrase in phrases:
            assert phrase in done.stderr

    return check
