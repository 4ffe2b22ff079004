"""Mixed requests with two keys, through a cache that is far too small: every reply equals its cold run, no
short request waits for a batch, and memory is flat."""

import collections
import concurrent.futures
import contextlib
import http.client
import json
import random
import re
import time
from pathlib import Path

import pytest
from conftest import HAS_XGRAMMAR
from protocols import CHAT
from serving import PATIENCE, encode_request, join_chunks, parse_events, serve

COMPLETIONS = "/v1/completions"
MODEL = ("--shape", "tiny-moe:q8_0", "--context", 768, "--sequences", 8, "--chunk", 96)  # a quick hybrid
KEYS = ["first", "second"]
N_CLIENTS = 5  # few enough that all could run at once if no batch took more than one sequence
BATCH_TOKENS = 40  # a request that waited for one job of a batch would wait up to this many passes
FEW_PASSES = 12
SHARES = {
    "short": 450,
    "plain": 360,
    "cancel": 50,
    "chat": 30,
    "refused": 43,
    "slow": 20,
    "embedding": 20,
    "rerank": 4,
    "batch": 3,
} | ({"format": 20} if HAS_XGRAMMAR else {})


def make_request(kind, rng, stems):
    """(path, body). Only a short request, of all that end with 200, has two tokens of prompt."""
    stem = rng.choices(stems, [1] + [6] * (len(stems) - 1))[0]
    body = {"seed": rng.getrandbits(32), "temperature": rng.choice([0, 1]), "ignore_eos": True, "logprobs": 1}
    body |= {
        "prompt": stem + rng.choices(range(1000), k=rng.randint(1, 2)),
        "max_tokens": rng.choice([0, 1, 2, 3]),
    }
    word = "".join(rng.choices("abc", k=2))
    if kind == "short":
        body |= {"prompt": rng.choices(range(1000), k=2), "max_tokens": 1}
    elif kind == "plain":
        body |= {"n": rng.choice([1, 1, 1, 2]), "echo": rng.random() < 0.1, "stop": rng.choice([None, "e"])}
    elif kind == "cancel":
        body |= {"max_tokens": 50, "n": rng.choice([1, 4])}
    elif kind == "slow":
        body |= {"echo": True, "logprobs": 64, "n": 2}
    elif kind == "batch":
        body |= {"prompt": [stems[0], stems[1], body["prompt"]], "n": 4, "max_tokens": BATCH_TOKENS}
    elif kind == "refused":
        body |= {"prompt": [body["prompt"], [0] * 800]}
    elif kind == "format":
        body |= {"guided_regex": f"[{word}]+z", "max_tokens": 3}
    elif kind == "embedding":
        return "/v1/embeddings", {"input": body["prompt"], "dimensions": 8}
    elif kind == "chat":
        return CHAT, {"messages": [{"role": "user", "content": word}], "max_tokens": 2, "seed": body["seed"]}
    else:
        return "/v1/rerank", {"query": "q", "documents": [word, "d"]}
    return COMPLETIONS, body


def essence(data, streamed=False):
    """A reply without its id, time and usage. Floats have the digits that tell their bits."""
    if streamed:
        return join_chunks(parse_events(data))
    reply = json.loads(data)
    return reply.get("choices") or reply.get("results") or reply.get("data") or reply["error"]


def make_cases(n_each):
    """{kind: [(path, body, the essence of its reply from an idle server without a cache)]}"""
    rng = random.Random(0)
    stems = [rng.choices(range(1000), k=length) for length in (66, 2, 3, 5)]
    cases = collections.defaultdict(list)
    with serve(*MODEL, "--no-cache") as server:
        for kind, share in SHARES.items():
            for _ in range(max(2, n_each * share // 450)):
                path, body = make_request(kind, rng, stems)
                cases[kind].append((path, body, kind == "cancel" or essence(server.fetch(path, body)[1])))
    return cases


def read_slowly(server, request):
    with server.connect(request, window=2048) as client, http.client.HTTPResponse(client) as response:
        response.begin()
        parts = []
        while part := response.read(4096):
            parts.append(part)
            time.sleep(0.001)
    return b"".join(parts)


def run_client(server, cases, seed, n_requests):
    rng = random.Random(seed)
    kinds = rng.choices(list(SHARES), list(SHARES.values()), k=n_requests - len(SHARES)) + list(SHARES)
    rng.shuffle(kinds)
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, PATIENCE)) as kept:
        for kind in kinds:
            path, body, expected = rng.choice(cases[kind])
            key, streamed = rng.choice(KEYS), path == COMPLETIONS and kind != "refused" and rng.random() < 0.3
            body = body | {
                "stream": streamed,
                "cache_salt": str(rng.random()) if rng.random() < 0.05 else None,
            }
            if kind == "cancel":
                with server.connect(encode_request(path, body | {"stream": True}, key)) as client:
                    client.recv(rng.choice([0, 1, 1]))
                continue
            if kind == "slow":
                data = read_slowly(server, encode_request(path, body, key))
            else:
                kept.request("POST", path, json.dumps(body).encode(), {"X-Api-Key": key})
                data = kept.getresponse().read()
            assert essence(data, streamed) == expected, body


def soak(n_rounds, n_requests, n_cases):
    """Returns the server's resident KiB after each round."""
    cases, sizes = make_cases(n_cases), []
    with (
        serve(*MODEL, "--cache-memory", 1, *(f"--api-key={key}" for key in KEYS)) as server,
        concurrent.futures.ThreadPoolExecutor(N_CLIENTS) as pool,
    ):
        server.headers = {"X-Api-Key": KEYS[0]}
        for first_seed in range(0, n_rounds * N_CLIENTS, N_CLIENTS):
            seeds = range(first_seed, first_seed + N_CLIENTS)
            list(pool.map(lambda seed: run_client(server, cases, seed, n_requests // N_CLIENTS), seeds))
            server.wait_for("reserved_bytes", 0)
            status = Path(f"/proc/{server.process.pid}/status").read_text()
            sizes.append(int(re.search(r"VmRSS:\s*(\d+)", status)[1]))
        metrics, log = server.metrics(), server.log()
    for name in (
        "tokens_reused_total",
        "evictions_total",
        "preemptions_total",
        'requests_total{status="499"}',
    ):
        assert metrics[name] > 0, name
    assert metrics["reserved_jobs"] == metrics["jobs_waiting"] == metrics["jobs_running"] == 0
    assert {line["status"] for line in log} == {200, 400, 499}
    answered = [line for line in log if line["status"] == 200 and "read" in line]
    waits = collections.Counter(
        line["passes_to_first_token"] for line in answered if line["read"] + line["reused"] == 2
    )
    print(f"\npasses to a short request's token: {sorted(waits.items())}\nresident KiB: {sizes}\n{metrics}")
    assert waits.total() > n_rounds * n_requests // 3 and max(waits) <= FEW_PASSES
    return sizes


def test_a_short_soak():
    soak(n_rounds=1, n_requests=400, n_cases=30)


@pytest.mark.long
def test_a_soak_of_100000_requests():
    sizes = soak(n_rounds=10, n_requests=10_000, n_cases=300)
    assert sizes[-1] - sizes[1] < 2048  # a leak of one small allocation a request would be 2500
