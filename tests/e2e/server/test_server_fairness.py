"""No request holds up the others. Waiting is counted in passes, never in seconds."""

import contextlib
import http.client
import json

import pytest
from conftest import BUILD
from protocols import CHAT
from serving import HYBRID, TINY, encode_request, join_chunks, parse_events, serve, wait_until

COMPLETIONS = "/v1/completions"
ENDLESS = {"prompt": "a", "max_tokens": 10**6, "ignore_eos": True}
SEQUENCES = 8
FEW_PASSES = 2  # the one in progress when it came, and its own
MIB = 1 << 20


@pytest.fixture(scope="module")
def running():
    with serve(*TINY, "--yarn", 32, "--context", 1 << 18, "--sequences", SEQUENCES, "--chunk", 64) as server:
        yield server


@pytest.fixture
def server(running):
    yield running
    running.wait_for("reserved_bytes", 0)


def passes_for_one_token(server):
    assert server.complete("b", max_tokens=1, ignore_eos=True)["usage"]["completion_tokens"] == 1
    return [line for line in server.log() if line.get("generated") == 1][-1]["passes_to_first_token"]


@pytest.mark.parametrize(
    "batches",
    [[{"n": 128}], [{"prompt": [str(i) for i in range(4096)]}], [{"n": 128}] * (SEQUENCES - 1)],
    ids=["n", "prompts", "several"],
)
def test_a_short_request_starts_at_once_beside_batches(server, batches):
    with contextlib.ExitStack() as stack:
        for batch in batches:
            stack.enter_context(server.connect(encode_request(COMPLETIONS, ENDLESS | batch)))
        wait_until(lambda: server.metrics()["jobs_waiting"] >= 120 * len(batches))
        server.wait_for("jobs_running", SEQUENCES)  # a batch leaves no sequence idle
        assert max(passes_for_one_token(server) for _ in range(3)) <= FEW_PASSES
        server.wait_for("jobs_running", SEQUENCES)


def test_two_batches_get_half_of_the_sequences_each(server):
    batch = ENDLESS | {"n": 128, "stream": True, "return_token_ids": True}
    with server.connect(encode_request(COMPLETIONS, batch | {"stream": False})):
        server.wait_for("jobs_running", SEQUENCES)
        with (
            server.connect(encode_request(COMPLETIONS, batch)) as client,
            http.client.HTTPResponse(client) as reply,
        ):
            reply.begin()
            lengths = {}
            while max(lengths.values(), default=0) < 30 or len(lengths) < SEQUENCES // 2:
                (choice,) = json.loads(reply.readline().removeprefix(b"data: "))["choices"]
                reply.readline()
                if choice["token_ids"]:
                    lengths[choice["index"]] = lengths.get(choice["index"], 0) + 1
    assert sorted(lengths) == list(range(SEQUENCES // 2))


def test_a_short_request_starts_soon_when_a_batch_holds_every_page():
    batch = {"prompt": [[i] * 65 for i in range(64)], "max_tokens": 400, "ignore_eos": True}
    with (
        serve(*TINY, "--context", 512, "--cache-memory", 1, "--sequences", 16) as server,
        server.connect(encode_request(COMPLETIONS, batch)),
    ):
        wait_until(lambda: server.metrics()["tokens_generated_total"])
        assert max(passes_for_one_token(server) for _ in range(5)) <= 8


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_batch_that_gives_way_has_the_reply_that_it_has_alone(device):
    """A GPU has the next pass queued when a job is paused."""
    if device == "cuda" and not (BUILD / "emulator/libcuda.so.1").exists():
        pytest.skip("the emulator needs x86-64")
    shape, length = (HYBRID, 70) if device == "cpu" else (TINY, 12)
    batch = {
        "prompt": ["one", "two"],
        "n": 2,
        "max_tokens": length,
        "ignore_eos": True,
        "seed": 1,
        "logprobs": 1,
    }
    options = ["--sequences", 3, "--context", 2048, "--device", device]
    with serve(*shape, *options, env={"LD_LIBRARY_PATH": str(BUILD / "emulator")}) as server:
        with server.connect(encode_request(COMPLETIONS, batch | {"stream": True})) as client:
            response = http.client.HTTPResponse(client)
            response.begin()
            assert max(passes_for_one_token(server) for _ in range(3)) <= FEW_PASSES + (device == "cuda")
            disturbed = join_chunks(parse_events(response.read()))
        assert server.metrics()["preemptions_total"] > 0
        assert disturbed == server.call(COMPLETIONS, batch)["choices"]


def test_finished_work_holds_no_sequence_while_its_reply_is_read(server):
    batch = {"prompt": ["a"] * 4096, "max_tokens": 1, "logprobs": 64}  # a reply of 7 MB
    with server.connect(encode_request(COMPLETIONS, batch), window=4096) as client:
        assert client.recv(12) == b"HTTP/1.1 200"
        metrics = server.metrics()
        assert metrics["reserved_jobs"] == 0 and metrics["reserved_bytes"] > 0
        assert len(server.complete(["b"] * 200, max_tokens=0)["choices"]) == 200


def test_chats_without_max_tokens_pay_only_for_what_they_use(server):
    """At 32 bytes for each of 262,144 tokens, 512 of them would reserve more than there is."""
    chat = {"messages": [{"role": "user", "content": "a"}], "ignore_eos": True}
    assert server.call("/v1/models")["data"][0]["max_model_len"] == 1 << 18
    with contextlib.ExitStack() as stack:
        for _ in range(512):
            stack.enter_context(server.connect(encode_request(CHAT, chat)))
        server.wait_for("reserved_jobs", 512)
        wait_until(lambda: server.metrics()["jobs_waiting"] == 512 - SEQUENCES)
        assert server.metrics()["reserved_bytes"] < 16 * MIB


def test_memory_is_counted_as_a_reply_grows(server):
    n_before = server.metrics()["tokens_generated_total"]
    with server.connect(encode_request(COMPLETIONS, ENDLESS | {"logprobs": 64})):
        wait_until(lambda: server.metrics()["tokens_generated_total"] > n_before + 300)
        reserved = server.metrics()["reserved_bytes"]
        n_generated = server.metrics()["tokens_generated_total"] - n_before
    assert 300 * 1056 < reserved < 3 * n_generated * 1056
