"""The promise, through the command line. Floats print so that they read back, so equal text is equal bits."""

import json
import random

import pytest
from conftest import BUILD

EMULATOR = BUILD / "emulator"

# For each device: its options, its environment, the lengths of the prompts that it is given, the chunks that
# cut the first of them, and the tokens to generate. The emulator takes a quarter of a second for a pass.
DEVICES = {
    "cpu": {
        "options": ["--device", "cpu"],
        "env": {},
        "lengths": [200, 1, 65, 2, 64, 130],
        "chunks": [1, 37, 63, 64, 65],
        "generated": 20,
    },
    "emulator": {
        "options": ["--device", "cuda"],
        "env": {"LD_LIBRARY_PATH": str(EMULATOR)},
        "lengths": [72, 1, 9],
        "chunks": [37],
        "generated": 4,
    },
}


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    if request.param == "emulator" and not (EMULATOR / "libcuda.so.1").exists():
        pytest.skip("the emulator is not built: it needs x86-64")
    return DEVICES[request.param]


@pytest.fixture(scope="module", params=["tiny", "tiny-plain"])
def command(request, idem, device):
    def run(name, *args, stdin=""):
        options = ["--shape", request.param, *device["options"]]
        return idem(name, *options, *args, stdin=stdin, env=device["env"]).stdout

    return run


@pytest.fixture(scope="module")
def lines(device):
    rng = random.Random(1)
    return [json.dumps({"ids": rng.choices(range(1000), k=length)}) for length in device["lengths"]]


def score(command, lines, *args):
    return command("score", "--no-cache", "--top", 2, *args, stdin="\n".join(lines)).splitlines()


@pytest.fixture(scope="module")
def alone(command, lines):
    """Each prompt in one pass of its own."""
    scored = score(command, lines, "--sequences", 1, "--chunk", 4096, "--threads", 1)
    logprobs = json.loads(scored[0])["logprobs"]
    assert len(scored) == len(lines) and len(set(logprobs)) > len(logprobs) * 0.9
    return scored


def test_chunk_size(command, lines, alone, device):
    for chunk in device["chunks"]:
        assert score(command, lines[:1], "--chunk", chunk) == alone[:1], chunk


@pytest.mark.parametrize("options", [["--chunk", 4096], ["--chunk", 37, "--sequences", 3]], ids=str)
def test_batch(command, lines, alone, options):
    assert score(command, lines[::-1], *options) == alone[::-1]


def test_few_pages(command, lines, alone, device):
    assert score(command, lines, "--context", max(device["lengths"])) == alone


def test_threads(command, lines, alone):
    assert score(command, lines, "--threads", 3) == alone


def test_later_tokens_and_the_cache_change_nothing(command, alone):
    whole = json.loads(alone[0])
    prompts = [whole["ids"][:70], whole["ids"], whole["ids"][:66]]
    stdin = "\n".join(json.dumps({"ids": ids}) for ids in prompts)
    replies = [json.loads(line) for line in command("score", "--top", 2, stdin=stdin).splitlines()]
    assert [reply["cached_tokens"] for reply in replies] == [0, 69, 65]
    for ids, reply in zip(prompts, replies, strict=True):
        assert reply["logprobs"] == whole["logprobs"][: len(ids)] and reply["top"] == whole["top"][: len(ids)]


def test_generated_equals_rescored(command, device):
    count = device["generated"]
    options = ["--raw", "--json", "--ignore-eos", "--seed", 3, "--temperature", 1, "--max-tokens", count]
    prompt = "Decoding crosses the boundary at 64 tokens, after these words."
    reply = json.loads(command("run", *options, prompt))
    assert len(reply["prompt_ids"]) < 64 < len(reply["prompt_ids"]) + len(reply["ids"])
    (scored,) = map(json.loads, score(command, [json.dumps({"ids": reply["prompt_ids"] + reply["ids"]})]))
    assert scored["logprobs"][-count:] == reply["logprobs"]
    assert json.loads(command("run", *options, "--chunk", 37, prompt)) == reply
