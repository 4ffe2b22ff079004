"""`make test-long`: two replicas behind vllm-router on loopback, started as docs/guide/server.md says."""

import concurrent.futures
import contextlib
import http.client
import itertools
import json
import os
import random
import re
import shlex
import signal
import socket
import subprocess
import sys
import time

import protocols
import pytest
from conftest import ROOT
from protocols import CHAT, MESSAGES, PATHS, RESPONSES
from serving import HYBRID, PATIENCE, Client, encode_request, join_chunks, serve, wait_until

pytestmark = pytest.mark.long

COMPLETIONS = "/v1/completions"
ENDLESS = {"model": "any", "max_tokens": 8000, "ignore_eos": True, "stream": True}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def routing(replicas, policy="cache_aware"):
    """Only the addresses differ from the command in the docs."""
    command = re.search(
        r"^vllm-router ((?:.*\\\n)*.*)", (ROOT / "docs/guide/server.md").read_text(), re.MULTILINE
    )[1]
    port, hosts = free_port(), iter(replica.url for replica in replicas)
    command = re.sub(r"http://\S+", lambda _: next(hosts), command.replace("\\\n", ""))
    arguments = [*shlex.split(command), "--policy", policy, "--host", "127.0.0.1", "--port", str(port)]
    arguments += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
    env = {key: os.environ[key] for key in ["PYTHONPATH"] if key in os.environ}  # no proxies, no exporters
    with subprocess.Popen(
        [sys.executable, "-m", "vllm_router.launch_router", *arguments], env=env
    ) as process:
        router = Client(port)

        def is_up():
            assert process.poll() is None
            with contextlib.suppress(ConnectionError):
                return router.fetch("/health")[0] == 200

        try:
            wait_until(is_up)
            yield router
        finally:
            process.kill()


def words(rng, n):
    return "".join(rng.choices("abcdefgh ", k=n))


def n_answered(replica, path):
    return sum(line["path"] == path and line["status"] == 200 for line in replica.log())


@pytest.mark.parametrize(
    ("path", "policy"), [(CHAT, "cache_aware"), (RESPONSES, "cache_aware"), (MESSAGES, "consistent_hash")]
)
def test_a_conversation_stays_with_its_cache(path, policy):
    rng = random.Random(0)
    conversations = [[("user", words(rng, 300))] for _ in range(12)]
    with serve(*HYBRID) as first, serve(*HYBRID) as second, routing([first, second], policy) as router:

        def take_turn(index):
            turns = conversations[index]
            headers = {"X-Session-ID": f"session-{index}"} if path == MESSAGES else {}
            reply = router.call(path, protocols.request(path, turns, max_tokens=2), headers=headers)
            turns += [("assistant", "", words(rng, 40), []), ("user", words(rng, 40))]
            return protocols.usage(reply)

        # New conversations go to the idler replica. Half of them start while the usual one is busy.
        lengths = [take_turn(index)[0] for index in range(6)]
        with router.connect(encode_request(COMPLETIONS, ENDLESS | {"prompt": "z" * 64})):
            wait_until(lambda: first.metrics()["jobs_running"] + second.metrics()["jobs_running"])
            lengths += [take_turn(index)[0] for index in range(6, 12)]
        for replica in (first, second):  # the router passes a disconnect on
            replica.wait_for("reserved_jobs", 0)
        for _, index in itertools.product(range(3), range(12)):
            n_tokens, n_cached = take_turn(index)
            assert (
                n_cached >= lengths[index] - 96
            )  # the farthest that a prompt's last snapshot lies from its end
            lengths[index] = n_tokens
        shares = [n_answered(replica, path) for replica in (first, second)]
    print(f"{path}: 36 later turns hit the cache; the replicas answered {shares}")
    assert sum(shares) == 48 and min(shares) > 0


def random_request(seed):
    rng = random.Random(seed)
    path, text = rng.choice([COMPLETIONS, *PATHS]), words(rng, rng.randint(20, 200))
    body = {"model": "any", "prompt": text, "max_tokens": 48, "logprobs": 1}
    if path != COMPLETIONS:
        body = protocols.request(path, [("user", text)], max_tokens=48) | {"logprobs": True}
    return path, body | {"seed": seed, "temperature": 1, "ignore_eos": True, "stream": rng.random() < 0.5}


def essence(value):
    """A reply or its events, without what may differ: ids, times, cache counts and keep-alives."""
    if isinstance(value, list):
        idle = ["ping", "response.in_progress"]
        kept = [v for v in value if not isinstance(v, dict) or v.get("type") not in idle]
        return [essence(v) for v in kept]
    varying = {"id", "item_id", "created", "created_at", "usage", "sequence_number"}
    return {k: essence(v) for k, v in value.items() if k not in varying} if isinstance(value, dict) else value


def outcome(client, path, body):
    """None if the client must send the request again."""
    try:
        status, data = client.fetch(path, body)
    except http.client.IncompleteRead:
        return None
    if status == 502 and path in (MESSAGES, RESPONSES):  # the router tries again only on the other routes
        return None
    assert status == 200, data
    if not body["stream"]:
        return essence(json.loads(data))
    if not re.search(rb"\[DONE\]|message_stop|response\.incomplete", data):
        return None
    events = protocols.parse_stream(data)
    return essence(join_chunks(events) if path in (COMPLETIONS, CHAT) else events)


def test_a_replica_dies_under_load():
    requests = [random_request(seed) for seed in range(96)]
    failed = set()

    def until_complete(request):
        for _ in range(2 * PATIENCE):
            if (found := outcome(router, *request)) is not None:
                return found
            failed.add(request[1]["seed"])
            time.sleep(0.5)
        raise AssertionError("the router never turned to the other replica")

    with (
        serve(*HYBRID, status=-signal.SIGKILL) as doomed,
        serve(*HYBRID) as survivor,
        routing([doomed, survivor]) as router,
        concurrent.futures.ThreadPoolExecutor(24) as pool,
    ):
        replies = pool.map(until_complete, requests)
        wait_until(
            lambda: (now := doomed.metrics())["tokens_generated_total"] > 700 and now["jobs_running"] > 5
        )
        doomed.process.kill()
        replies = list(replies)
    print(f"{len(replies)} replies; the client had to send {len(failed)} requests again")
    assert failed
    with serve(*HYBRID, "--no-cache") as alone:
        for request, reply in zip(requests, replies, strict=True):
            assert outcome(alone, *request) == reply, request
