"""idem verify: replies pass, however they were made, and each way of changing one is caught."""

import json
import random
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import BUILD, HAS_XGRAMMAR, ROOT
from serving import serve

MODEL = ["--shape", "tiny-plain:f32", "--device", "cpu", "--threads", 1]
CHAT = [{"role": "user", "content": "Hello"}]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def run(idem, *args, records, status=0, env=None):
    done = idem(*args, stdin=lines(records), status=status, env=env)
    return [json.loads(line) for line in done.stdout.splitlines()]


def random_settings(rng, max_tokens):
    choices = {
        "top_k": [5, 40],
        "top_p": [0.5, 0.95],
        "min_p": [0.05],
        "repetition_penalty": [0.2, 1.3],
        "presence_penalty": [-2, 1.5],
        "frequency_penalty": [-1, 0.3],
        "logit_bias": [{"65": 7, "66": 6, "3": -100}],
        "min_tokens": [3],
        "stop_token_ids": [[65], [66, 9]],
        "ignore_eos": [True],
    }
    settings = {key: rng.choice(values) for key, values in choices.items() if rng.random() < 0.4}
    return settings | {"temperature": rng.choice([0.7, 1, 1.5]), "max_tokens": rng.randint(1, max_tokens)}


def flip_a_bit(reply, index, bit=0):
    logprobs = np.float32(reply["logprobs"])
    logprobs.view(np.uint32)[index] ^= 1 << bit
    return reply | {"logprobs": logprobs.tolist()}


def swap_a_token(reply, index):
    ids = list(reply["ids"])
    ids[index] = (ids[index] + 1) % 256
    return reply | {"ids": ids}


def assert_all_verified(verdicts, replies):
    assert [(v["verified"], v["tokens"]) for v in verdicts] == [(True, len(r["ids"])) for r in replies]


@pytest.mark.parametrize(
    ("shape", "device", "n_replies", "max_tokens"),
    [("tiny-plain:f32", "cpu", 24, 130), ("tiny:f32", "cpu", 6, 40), ("tiny-plain", "cuda", 4, 5)],
)
def test_replies_verify_however_they_are_read(idem, shape, device, n_replies, max_tokens):
    env = {"LD_LIBRARY_PATH": str(BUILD / "emulator")}
    if device == "cuda" and not (BUILD / "emulator/libcuda.so.1").exists():
        pytest.skip("the emulator is not built: it needs x86-64")
    rng, model = random.Random(3), ["--shape", shape, "--device", device, "--threads", 1]
    records = [
        {"prompt": "ab" * rng.randint(1, 4)} | random_settings(rng, max_tokens) for _ in range(n_replies)
    ]
    records += [{"prompt": "a", "max_tokens": 0}, {"prompt": "a", "temperature": 0, "max_tokens": 2}]
    records += [{"prompt": "a", "logit_bias": {"9": 100}, "stop_token_ids": [9], "min_tokens": 2}]
    replies = run(idem, "run", *model, "--batch", "-", records=records, env=env)
    assert_all_verified(run(idem, "verify", *model, records=replies, env=env), replies)
    if device == "cpu":
        assert {reply["finish_reason"] for reply in replies} == {"stop", "length"}
        assert_all_verified(
            run(idem, "verify", *model, "--chunk", 7, "--context", 192, records=replies), replies
        )


@pytest.fixture(scope="module")
def reply(idem):
    record = {"id": "r", "messages": CHAT, "temperature": 1, "max_tokens": 20, "ignore_eos": True}
    return run(idem, "run", *MODEL, "--batch", "-", records=[record])[0]


def test_each_change_is_caught_and_named(idem, reply):
    def cut(count):
        return {"ids": reply["ids"][:count], "logprobs": reply["logprobs"][:count]}

    # Its logprobs are true, so only the draw can tell.
    swapped = swap_a_token(reply, 19)
    (scored,) = run(idem, "score", *MODEL, records=[reply["prompt_ids"] + swapped["ids"]])
    changes = [
        (flip_a_bit(reply, 0), 0, "logprobs[0]"),
        (flip_a_bit(reply, 13, bit=31), 13, f"logprobs[13], of token {reply['ids'][13]},"),
        (swap_a_token(reply, 7), 7, f"draw {reply['ids'][7]}"),
        (swapped | {"logprobs": scored["logprobs"][-20:], "text": None}, 19, "ids[19]"),
        (reply | {"seed": reply["seed"] + 1}, 0, "ids[0]"),
        (reply | {"choice": 1}, 0, "ids[0]"),
        (reply | {"top_k": 1}, 0, "ids[0]"),
        (reply | {"prompt_ids": [1, *reply["prompt_ids"][1:]]}, 0, "[0]"),
        (reply | cut(19), None, "ids[19] is missing"),
        (reply | cut(0) | {"finish_reason": "stop"}, None, "ids[0] is missing"),
        (reply | {"max_tokens": 5}, None, "ids[5] comes after max_tokens"),
        (reply | {"stop_token_ids": [reply["ids"][0]]}, None, "ids[1] comes after a stop token"),
        (reply | {"finish_reason": "stop"}, None, "its tokens give length"),
        (reply | {"text": reply["text"] + "!"}, None, "its text"),
        (reply | {"text": ""}, None, "from byte 0"),
        (
            reply | {"fingerprint": "0" + reply["fingerprint"]},
            None,
            "bits are equal; its fingerprint differs in weights",
        ),
    ]
    done = idem(
        "verify", *MODEL, stdin=lines(r for changed, _, _ in changes for r in (changed, reply)), status=1
    )
    verdicts = [json.loads(line) for line in done.stdout.splitlines()]
    assert verdicts[1::2] == [{"id": "r", "verified": True, "tokens": 20}] * len(changes)
    for verdict, (_, first, message) in zip(verdicts[::2], changes, strict=True):
        assert (verdict["verified"], verdict.get("first_different")) == (False, first), verdict
        assert message in verdict["error"] and f"line {verdict['line']}: {verdict['error']}" in done.stderr
    assert (verdicts[6]["different_draws"], verdicts[6]["different_logprobs"]) == (1, 0)
    assert f"{len(changes)} of {2 * len(changes)} lines failed" in done.stderr


@pytest.mark.parametrize(
    ("options", "part"),
    [(["--shape", "tiny-plain:bf16"], "weights"), (["--math", "bf16"], "math"), (["--kv", "int8"], "kv")],
)
def test_another_fingerprint_is_named_and_measured(idem, reply, options, part):
    (verdict,) = run(idem, "verify", *MODEL, *options, records=[reply], status=1)
    (scored,) = run(idem, "score", *MODEL, *options, records=[reply["prompt_ids"] + reply["ids"]])
    distances = np.abs(np.float32(scored["logprobs"][-20:]) - np.float32(reply["logprobs"]))
    assert verdict["fingerprint_differs"] == [part] and f"differs in {part} (" in verdict["error"]
    assert verdict["max_logprob_distance"] == pytest.approx(distances.max()) and distances.max() > 0
    assert verdict["mean_logprob_distance"] == pytest.approx(distances.mean(), rel=1e-5)


def test_another_template_leaves_the_bits(idem, reply, tmp_path):
    (tmp_path / "template").write_text("{{ messages[0].content }}")
    (verdict,) = run(idem, "verify", *MODEL, "--chat-template", tmp_path / "template", records=[reply])
    assert verdict["verified"] and verdict["fingerprint_differs"] == ["text"]


def test_lines_that_cannot_be_checked_fail(idem, reply):
    bad = [
        ({"error": "too long", "line": 1}, "holds an error"),
        (reply | {"prompt_ids": None}, 'no "prompt_ids"'),
        (reply | {"ids": None}, '"ids" must be'),
        (reply | {"ids": [1000] * 20}, "outside the vocabulary"),
        (reply | {"logprobs": None}, "each of the 20"),
        (reply | {"logprobs": reply["logprobs"][1:]}, "each of the 20"),
        (reply | {"logprobs": [float("nan")] * 20}, "logprobs[0] is not"),
        (reply | {"seed": None}, 'no "seed"'),
        (reply | {"finish_reason": "tired"}, '"finish_reason" must be'),
        (reply | {"prompt_ids": [1] * 60}, "80 tokens > a context of 64"),
    ]
    verdicts = run(idem, "verify", *MODEL, "--context", 64, records=[line for line, _ in bad], status=1)
    for verdict, (_, message) in zip(verdicts, bad, strict=True):
        assert verdict["verified"] is False and message in verdict["error"]
    assert "nothing to verify" in idem("verify", *MODEL, status=1).stderr


@pytest.mark.skipif(not HAS_XGRAMMAR, reason="this build has no XGrammar")
def test_replies_within_rules(idem, tmp_path):
    (tmp_path / "schema").write_text(json.dumps({"type": "array", "items": {"enum": ["a b", 1]}}, indent=2))
    records = [
        {"prompt": "a"},
        {"prompt": "a", "regex": "[a-f]{9}"},
        {"messages": CHAT, "thinking_budget": 4},
    ]
    options = ["--schema", tmp_path / "schema", "--think", "on", "--max-tokens", 30, "--temperature", 1]
    replies = run(idem, "run", *MODEL, "--batch", "-", *options, records=records)
    assert_all_verified(run(idem, "verify", *MODEL, records=replies), replies)
    forbidden = replies[1] | {"ids": [*replies[1]["ids"][:4], ord("z"), *replies[1]["ids"][5:]]}
    verdicts = run(idem, "verify", *MODEL, records=[forbidden, replies[1] | {"regex": "[g-z]{9}"}], status=1)
    assert [verdict["first_different"] for verdict in verdicts] == [4, 0]


def from_the_server(request, response, folder):
    """The lines that the manual's filter makes."""
    (program,) = re.findall(
        r"jq -c --slurpfile asked request.json '(.*?)'", (ROOT / "docs/guide/batches.md").read_text(), re.S
    )
    (folder / "request.json").write_text(json.dumps(request))
    command = ["jq", "-c", "--slurpfile", "asked", "request.json", program]
    done = subprocess.run(
        command, input=json.dumps(response), cwd=folder, capture_output=True, text=True, check=True
    )
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_a_servers_reply_as_the_manual_shows(idem, tmp_path):
    request = {"messages": CHAT, "logprobs": True, "return_token_ids": True, "n": 3, "max_tokens": 9}
    request |= {"temperature": 0.8, "presence_penalty": 1}
    with serve(*MODEL) as server:
        replies = from_the_server(request, server.call("/v1/chat/completions", request), tmp_path)
    assert len(replies) == 3
    assert_all_verified(run(idem, "verify", *MODEL, records=replies), replies)


@pytest.mark.long
def test_a_thousand_replies_made_under_load(idem):
    model, rng = ["--shape", "tiny:f32", "--device", "cpu", "--threads", 2], random.Random(4)
    requests = [
        {"messages": [{"role": "user", "content": f"Question {rng.randrange(200)}"}]}
        | random_settings(rng, 48)
        for _ in range(1000)
    ]
    for request in requests[::2]:  # a random layer's drafts are right only where the noise decides
        request |= {"temperature": 2, "top_k": 0, "top_p": 1, "min_p": 0}

    def ask(request):
        response = server.call("/v1/chat/completions", request | {"logprobs": True, "return_token_ids": True})
        (choice,) = response["choices"]
        found = {"fingerprint": response["system_fingerprint"], "seed": response["seed"]}
        found |= {"prompt_ids": choice["prompt_token_ids"], "ids": choice["token_ids"]}
        return request | found | {"logprobs": [token["logprob"] for token in choice["logprobs"]["content"]]}

    with serve(*model, "--sequences", 24, "--draft", "mtp") as server, ThreadPoolExecutor(32) as clients:
        replies = list(clients.map(ask, requests))
        counts = server.metrics()
    assert counts["draft_proposed_total"] > counts["draft_accepted_total"] > 1000
    assert_all_verified(run(idem, "verify", *model, records=replies), replies)

    sample = [reply for reply in replies if len(set(reply["ids"])) >= 20][:100]
    places = [rng.randrange(len(reply["ids"])) for reply in sample]
    for change in (flip_a_bit, swap_a_token):
        verdicts = run(idem, "verify", *model, records=map(change, sample, places), status=1)
        assert [verdict["first_different"] for verdict in verdicts] == places
    reseeded = run(idem, "verify", *model, records=[r | {"seed": r["seed"] + 1} for r in sample], status=1)
    unnamed = [reply | {"fingerprint": None} for reply in sample]
    other_weights = run(idem, "verify", *model, "--shape", "tiny:bf16", records=unnamed, status=1)
    assert [verdict["verified"] for verdict in reseeded + other_weights] == [False] * 200
    print(f"1000 replies of {sum(len(r['ids']) for r in replies)} tokens verify, and 400 changed ones do not")
