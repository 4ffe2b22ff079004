"""The CPU's kernel sets and math modes, on whole models."""

import json
import random

import pytest


@pytest.mark.parametrize(
    ("shape", "math", "n_tokens"),
    [
        ("tiny:f16", "f32", 40),
        ("tiny:q5_k", "bf16", 14),
        ("tiny:q4_k_m", "int8", 270),
        ("tiny-plain:q8_0", "int8", 530),
        ("tiny-moe:q4_k_m", "int8", 40),
        ("tiny-next:iq3_s", "int8", 70),
        ("tiny-next:f16", "f16", 30),
    ],
)
def test_plain_c_gives_the_same_bits(idem, shape, math, n_tokens):
    """The long prompts cross segments of attention, which have 256 keys."""
    line = json.dumps({"ids": random.Random(0).choices(range(1000), k=n_tokens)})
    options = ["score", "--shape", shape, "--device", "cpu", "--math", math, "--top", 2]
    fastest = idem(*options, stdin=line).stdout
    assert len(set(json.loads(fastest)["logprobs"])) > 0.9 * n_tokens
    assert idem(*options, "--kernels", "portable", stdin=line).stdout == fastest
    assert idem(*options, "--chunk", 1, stdin=line).stdout == fastest


@pytest.mark.parametrize(("weights", "math"), [("bf16", "f32"), ("q8_0", "int8"), ("q4_k_m", "int8")])
def test_auto_math_follows_the_weights(idem, weights, math):
    def score(mode):
        options = ["--shape", f"tiny:{weights}", "--device", "cpu", "--math", mode]
        return json.loads(idem("score", *options, stdin='{"ids": [1, 2, 3]}').stdout)["logprobs"]

    assert score("auto") == score(math) != score("bf16")
