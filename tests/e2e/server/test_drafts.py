"""Drafts change no bit of a reply. `idem check` rejects them at every place; these add what it lacks."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import BUILD, HAS_XGRAMMAR
from serving import join_chunks, serve

PATH = "/v1/completions"
EMULATED = {"LD_LIBRARY_PATH": str(BUILD / "emulator")}
# A draft is drawn with the noise of its token. When that drowns the logits, a random layer is often right.
NOISY = {"temperature": 6, "top_k": 0, "top_p": 1}
REPETITIVE = {"temperature": 1, "logit_bias": {"97": 20, "98": 20}}
SETTINGS = [
    {"temperature": 0},
    NOISY,
    NOISY | {"stop": ["a", "b", "c", "d"]},
    NOISY | {"presence_penalty": 1.5, "frequency_penalty": 0.5, "repetition_penalty": 1.2},
    REPETITIVE,
    REPETITIVE | {"stop": "abba"},
    REPETITIVE | {"min_tokens": 9, "stop_token_ids": [98]},
    *[REPETITIVE | {"structured_outputs": {"regex": "(aab|ba)+c"}}] * HAS_XGRAMMAR,
]


def request_of(index):
    rng = random.Random(index)
    request = {"prompt": [7] * 30 + rng.choices(range(250), k=index), "max_tokens": 16, "seed": index}
    return request | {"logprobs": index % 3, "return_token_ids": True} | SETTINGS[index % len(SETTINGS)]


def ask(server, index):
    if index % 2:
        return join_chunks(server.call(PATH, request_of(index) | {"stream": True}))
    return server.call(PATH, request_of(index))["choices"]


@pytest.mark.parametrize("shape", ["tiny:f32", "tiny-moe:q4_k_m", "tiny-next:f32", "tiny-plain:f32"])
def test_64_clients_get_what_they_would_alone_without_drafts(shape):
    with serve("--shape", shape, "--draft", "off") as server:
        expected = [ask(server, index) for index in range(64)]
        assert server.metrics()["draft_proposed_total"] == 0
    for mode in ["auto", "lookup", "mtp"][: 2 if "plain" in shape else 3]:
        with (
            serve("--shape", shape, "--draft", mode, "--sequences", 64) as server,
            ThreadPoolExecutor(64) as pool,
        ):
            assert [ask(server, index) for index in range(len(SETTINGS))] == expected[: len(SETTINGS)]
            assert list(pool.map(lambda index, server=server: ask(server, index), range(64))) == expected
            server.wait_for("reserved_jobs", 0)
            metrics, log = server.metrics(), server.log()
        assert 0 < metrics["draft_accepted_total"] < metrics["draft_proposed_total"]
        assert sum(line.get("accepted", 0) for line in log) == metrics["draft_accepted_total"]
        assert sum(line.get("drafted", 0) for line in log) == metrics["draft_proposed_total"]


@pytest.mark.parametrize("shape", ["tiny:f32", "tiny-next:f32"])
def test_the_draft_layer_guesses_alike_after_a_cache_hit(shape):
    stem = random.Random(0).choices(range(250), k=128)
    request = NOISY | {"prompt": [*stem, 1, 2, 3], "max_tokens": 200, "ignore_eos": True, "seed": 1}

    def counts(server):
        server.call(PATH, request)
        server.wait_for("reserved_jobs", 0)
        *_, line = (line for line in server.log() if "drafted" in line)
        return {key: line[key] for key in ("drafted", "accepted", "reused")}

    with serve("--shape", shape, "--draft", "mtp", "--chunk", 50, "--no-cache") as server:
        cold = counts(server)
    with serve("--shape", shape, "--draft", "mtp") as server:
        server.complete(stem, max_tokens=1)
        server.complete([*stem, 9, 9], max_tokens=9)
        assert counts(server) == cold | {"reused": 128}


def run(idem, *options, n_tokens, temperature=6, env=None):
    """Returns the reply, and how many drafts were accepted and proposed."""
    sampling = ["--temperature", temperature, "--top-k", 0, "--top-p", 1, "--seed", 1, "--ignore-eos"]
    done = idem("run", "--raw", "--json", "--max-tokens", n_tokens, *sampling, *options, "x" * 58, env=env)
    counts = re.search(r"accepted (\d+) of (\d+) drafts\n$", done.stderr)
    return json.loads(done.stdout), *(map(int, counts.groups()) if counts else (0, 0))


def test_auto_follows_the_acceptance(idem):
    model = ["--shape", "tiny:f32", "--device", "cpu"]
    _, n_accepted, _ = run(idem, *model, n_tokens=400, temperature=100)
    assert n_accepted > 200
    _, n_accepted, n_proposed = run(idem, *model, n_tokens=400, temperature=0.7)
    assert 0 < n_proposed - n_accepted < 60


@pytest.mark.skipif(not (BUILD / "emulator/libcuda.so.1").exists(), reason="the emulator needs x86-64")
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ("tiny-next", ["--device", "cuda:0,cuda:1", "--chunk", 40]),
        ("tiny-moe", ["--kv", "int8", "--math", "f16"]),
        ("tiny-moe", ["--kv-memory", 1]),
        ("tiny-moe", ["offload"]),
    ],
)
def test_memory_options_and_several_cards(idem, shape, options):
    env = EMULATED | {"IDEM_EMULATE": "sm_86,sm_86"}
    model = [
        "--shape",
        shape,
        "--device",
        "cuda",
        "--context",
        128,
        "--sequences",
        2,
        "--no-cache",
        "--chunk",
        64,
    ]
    if options == ["offload"]:
        plan = json.loads(idem("info", "--json", *model, "--gpu-memory", "2G", env=env).stdout)["plan"]
        options = ["--gpu-memory", plan["driver_bytes"] + plan["total_bytes"] - (2 << 20)]
        plan = json.loads(idem("info", "--json", *model, *options, "--draft", "mtp", env=env).stdout)["plan"]
        assert plan["expert_layers"] > 0
        assert (
            json.loads(idem("info", "--json", *model, *options, env=env).stdout)["plan"]["draft"] == "lookup"
        )
    expected, _, _ = run(idem, *model, *options, "--draft", "off", n_tokens=12, temperature=3, env=env)
    reply, n_accepted, n_proposed = run(
        idem, *model, *options, "--draft", "mtp", n_tokens=12, temperature=3, env=env
    )
    assert reply == expected and 0 < n_accepted < n_proposed


def test_bench_reports_the_acceptance(idem):
    options = ["--shape", "tiny", "--device", "cpu", "--prompt", 8, "--generate", 24, "--temperature", 6]
    drafts = json.loads(idem("bench", *options, "--draft", "mtp", "--json").stdout)[0]["drafts"]
    assert drafts["passes"] + drafts["accepted"] == 24 and drafts["accepted"] < drafts["proposed"]
    assert (
        f"accepted {drafts['accepted']} of {drafts['proposed']} drafts"
        in idem("bench", *options, "--draft", "mtp").stdout
    )
