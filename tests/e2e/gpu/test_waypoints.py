"""Snapshots that a GPU takes inside a pass."""

import random

import pytest
from conftest import BUILD
from serving import serve, wait_until

EMULATOR = BUILD / "emulator"
pytestmark = pytest.mark.skipif(not (EMULATOR / "libcuda.so.1").exists(), reason="the emulator needs x86-64")


def serve_on_gpu(*options):
    return serve("--shape", "tiny", "--device", "cuda", *options, env={"LD_LIBRARY_PATH": str(EMULATOR)})


def ask(server, ids):
    reply = server.call("/v1/completions", {"prompt": ids, "max_tokens": 2, "temperature": 0, "logprobs": 2})
    return reply["choices"][0]["logprobs"]


def test_a_cold_prompt_takes_one_pass_and_serves_another_tail():
    rng = random.Random(0)
    first = [rng.randrange(256) for _ in range(240)]
    second = first[:220] + [rng.randrange(256) for _ in range(9)]
    with serve_on_gpu() as server:
        replies = [ask(server, first), ask(server, second)]
        wait_until(lambda: sum("reused" in line for line in server.log()) == 2)
        lines = [line for line in server.log() if "reused" in line]
    assert [(line["reused"], line["passes_to_first_token"]) for line in lines] == [(0, 1), (192, 1)]
    with serve_on_gpu("--no-cache") as server:
        assert [ask(server, first), ask(server, second)] == replies
