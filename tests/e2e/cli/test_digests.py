"""The bits that are pinned for this numerics version, on the CPU and on each emulated generation."""

import re

import pytest
from conftest import BUILD, SANITIZED

KINDS = [
    *(("cpu", None, math) for math in ["f32", "f16", "bf16", "int8"]),
    *(("cuda", "sm_86", math) for math in ["f16", "bf16", "int8"]),
    *(("hip", "gfx1030", math) for math in ["f16", "int8"]),
    *(("hip", card, math) for card in ["gfx1100", "gfx1201"] for math in ["f16", "bf16", "int8"]),
]


@pytest.mark.parametrize(("device", "card", "math"), KINDS)
def test_digests_are_the_pinned_ones(idem, device, card, math):
    if card and not (BUILD / "emulator/rdna4.so").exists():
        pytest.skip("the emulator is not built: it needs x86-64")
    env = {"LD_LIBRARY_PATH": str(BUILD / "emulator"), "IDEM_EMULATE": card} if card else {}
    # Sanitized kernels are slow, and other tests take them through every shape.
    only = "digest/tiny-plain" if card and SANITIZED else "digest/"
    done = idem("check", "--device", device, "--math", math, "--only", only, env=env, status=None)
    assert re.search(r"^[1-9]\d* passed, 0 failed, 0 skipped", done.stdout, re.MULTILINE), done.stdout
