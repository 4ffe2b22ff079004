"""Every type decodes random bytes to the values that the `gguf` package gives, bit for bit."""

import subprocess

import gguf
import numpy as np
import pytest
from conftest import BUILD

DECODER = BUILD / "tests" / "decode_blocks"
N_BLOCKS = 2000  # enough to meet every entry of every codebook
Q2_0 = 42  # newer than the package
NAMES = """F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS IQ3_S IQ3_XXS IQ2_S
IQ2_XS IQ2_XXS IQ1_S IQ1_M MXFP4 NVFP4"""
TYPES = [gguf.GGMLQuantizationType[name] for name in NAMES.split()]


def random_blocks(type_id, block_bytes):
    return np.random.default_rng(type_id).integers(0, 256, (N_BLOCKS, block_bytes), dtype=np.uint8)


def assert_decodes_to(type_id, blocks, expected):
    done = subprocess.run([DECODER, str(type_id)], input=blocks.tobytes(), capture_output=True, check=True)
    assert np.isfinite(expected).mean() > 0.9
    np.testing.assert_array_equal(np.frombuffer(done.stdout, np.float32), expected.ravel())


def test_every_type_is_compared():
    assert {int(line) for line in subprocess.check_output([DECODER]).split()} == {*TYPES, Q2_0}


@pytest.mark.parametrize("kind", TYPES, ids=lambda kind: kind.name)
def test_type_decodes_as_the_gguf_package(kind):
    blocks = random_blocks(kind.value, gguf.GGML_QUANT_SIZES[kind][1])
    with np.errstate(all="ignore"):
        assert_decodes_to(kind.value, blocks, gguf.quants.dequantize(blocks, kind))


def test_q2_0_decodes_by_its_formula():
    blocks = random_blocks(Q2_0, 18)
    codes = (blocks[:, 2:, None] >> np.array([0, 2, 4, 6]) & 3).reshape(N_BLOCKS, 64)
    with np.errstate(all="ignore"):
        expected = blocks[:, :2].copy().view(np.float16).astype(np.float32) * (codes - 1).astype(np.float32)
    assert_decodes_to(Q2_0, blocks, expected)
