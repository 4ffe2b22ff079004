"""Under any load, a reply equals that of the same request sent alone to a server with no cache."""

import concurrent.futures
import random

from serving import HYBRID, encode_request, join_chunks, serve

N_CLIENTS, N_ROUNDS = 64, 2
PATH = "/v1/completions"
# Choices that start with a page each and outgrow the context. On an idle server, some must give way.
OUTGROWING = {"prompt": list(range(58)), "n": 4, "max_tokens": 12, "stop": None, "ignore_eos": True}


def random_request(rng, stems):
    stem = rng.choice(stems)
    prompt = stem[: rng.choice([len(stem), rng.randint(1, len(stem))])] + rng.choices(
        range(1000), k=rng.randint(0, 8)
    )
    return {
        "prompt": prompt,
        "max_tokens": rng.choice([0, 1, 1, 2, 2, 4, 12]),
        "n": rng.choice([1, 1, 1, 2]),
        "seed": rng.getrandbits(32),
        "temperature": rng.choice([0, 1]),
        "echo": rng.random() < 0.3,
        "logprobs": rng.choice([0, 1, 3]),
        "stop": rng.choice([None, None, "e"]),
        "cache_salt": rng.choice([None, None, None, "salt"]),
        "return_token_ids": True,
    }


def run_client(server, seed, stems):
    """Returns (request, choices) pairs. Some requests continue the reply before; some are abandoned."""
    rng = random.Random(seed)
    answered = []
    for _ in range(N_ROUNDS):
        request = random_request(rng, stems)
        if answered and rng.random() < 0.4:
            last = answered[-1][1][0]
            request["prompt"] = last["prompt_token_ids"] + last["token_ids"] + [rng.randrange(1000)]
        if seed % 16 == 0:
            request |= OUTGROWING
        if rng.random() < 0.3:
            with server.connect(
                encode_request(PATH, request | {"stream": True, "max_tokens": 200})
            ) as client:
                if rng.random() < 0.7:
                    client.recv(1)
        if rng.random() < 0.5:
            answered.append((request, join_chunks(server.call(PATH, request | {"stream": True}))))
        else:
            answered.append((request, server.call(PATH, request)["choices"]))
    return answered


def test_random_workload():
    rng = random.Random(0)
    trunk = rng.choices(range(1000), k=70)
    stems = [trunk[: rng.randint(0, 70)] + rng.choices(range(1000), k=rng.randint(1, 80)) for _ in range(6)]
    tight = ["--context", 384, "--chunk", 48, "--cache-memory", 1]
    with serve(*HYBRID, *tight) as server, concurrent.futures.ThreadPoolExecutor(N_CLIENTS) as pool:
        results = [run_client(server, 0, stems)]
        results += list(pool.map(lambda seed: run_client(server, seed, stems), range(1, N_CLIENTS + 1)))
        server.wait_for("reserved_jobs", 0)
        metrics = server.metrics()
    for name in (
        "tokens_reused_total",
        "evictions_total",
        "preemptions_total",
        'requests_total{status="499"}',
    ):
        assert metrics[name] > 0, name
    with serve(*HYBRID, "--context", 384, "--no-cache") as server:
        for request, choices in (pair for answered in results for pair in answered):
            # Floats are printed with the digits that tell their bits.
            assert server.call(PATH, request)["choices"] == choices, request


def test_prompts_that_arrive_together_read_their_prefix_once():
    shared = random.Random(1).choices(range(1000), k=369)
    with serve(*HYBRID) as server:
        server.complete([[*shared, i, i] for i in range(200)], max_tokens=1)
        assert server.metrics()["tokens_read_total"] == 369 + 200 * 2
