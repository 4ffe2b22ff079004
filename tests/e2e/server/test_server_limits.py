"""HTTP itself: each limit just past its value, clients that leave or dawdle, signals and failures."""

import contextlib
import http.client
import json
import re
import resource
import select
import signal
import socket
import struct
import time

import protocols
import pytest
from conftest import BUILD
from protocols import CHAT, MESSAGES, PATHS, RESPONSES
from serving import (
    IM_END,
    PATIENCE,
    TINY,
    encode_request,
    join_chunks,
    parse_events,
    read_response,
    serve,
    wait_until,
)

COMPLETIONS = "/v1/completions"
MIB = 1 << 20
CHUNK = 64
ENDLESS = {"prompt": "a", "max_tokens": 10**6, "ignore_eos": True}
ASKED = [("user", "a")]
LONG_PROMPT = {"prompt": "a" * 100_000, "max_tokens": 1}


@pytest.fixture(scope="module")
def running():
    with serve(*TINY, "--yarn", 16, "--context", 1 << 17, "--chunk", CHUNK) as server:
        yield server


@pytest.fixture
def server(running):
    """Every test leaves it idle."""
    yield running
    running.wait_for("reserved_jobs", 0)
    running.wait_for("reserved_bytes", 0)
    running.wait_for("connections", 1)


def test_body_size(server):
    body = b'{"prompt": "a"}'
    assert server.call("/tokenize", body.ljust(32 * MIB))["tokens"] == [97]
    assert str(32 * MIB) in server.refusal(413, "/tokenize", body.ljust(32 * MIB + 1))
    assert server.call("/tokenize", iter([body[:5], body[5:]]))["tokens"] == [97]
    server.refusal(413, "/tokenize", iter([body.ljust(MIB)] * 32 + [b" "]))
    with server.connect(b"POST /tokenize HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n") as client:
        client.sendall(bytes(70 * MIB))  # it is refused long before its end
        status, reply = read_response(client)
    assert status == 413 and str(32 * MIB) in reply["error"]["message"]
    assert [line["status"] for line in server.log()[-4:]] == [413, 200, 413, 413]


def test_a_client_that_asks_before_it_sends(server):
    head, _, body = encode_request("/tokenize", {"prompt": "a"}).partition(b"\r\n\r\n")
    with server.connect(head + b"\r\nExpect: 100-continue\r\n\r\n") as client:
        assert client.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        client.sendall(body)
        assert read_response(client)[1]["tokens"] == [97]


def test_bodies_that_arrive_at_once(server):
    start = b"POST /tokenize HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % (32 * MIB)
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(server.connect(start.ljust(32 * MIB))) for _ in range(8)]
        assert server.call("/health") and not select.select(clients, [], [], 0)[0]
        clients.append(stack.enter_context(server.connect(start.ljust(MIB // 8))))
        refused = select.select(clients, [], [], PATIENCE)[0][0]
        status, reply = read_response(refused)
        assert status == 503 and str(256 * MIB) in reply["error"]["message"]


def test_header_size(server):
    assert server.call("/health", headers={"X-Filler": "a" * 65000})
    assert server.fetch("/health", headers={"X-Filler": "a" * 65536})[0] == 400


def test_nesting(server):
    def nested(depth):
        return b'{"prompt": "[[\\"[{", "x": %s}' % (b"[" * (depth - 1) + b"]" * (depth - 1))

    assert server.call("/tokenize", nested(64))["count"] == 5
    assert "64 levels" in server.refusal(400, "/tokenize", nested(65))


def test_number_of_json_values(server):
    body = b'{"x": [' + b"0," * (8 * MIB - 9) + b"0]}"  # with the object, its key and its list, one too many
    assert "8388608 JSON values" in server.refusal(400, "/tokenize", body)


@pytest.mark.parametrize(
    ("key", "most", "past"),
    [
        ("n", 128, 129),
        ("logprobs", 64, 65),
        ("stop", ["a"] * 64, ["a"] * 65),
        ("stop", "a" * 256, "a" * 257),
        ("cache_salt", "a" * 1024, "a" * 1025),
    ],
    ids=["n", "logprobs", "stops", "stop bytes", "salt"],
)
def test_field_limits(server, key, most, past):
    server.complete("a", max_tokens=0, **{key: most})
    assert f"'{key}'" in server.refusal(400, COMPLETIONS, {"prompt": "a", key: past})


def test_stop_sequences(server):
    body = protocols.request(MESSAGES, ASKED, max_tokens=0)
    server.call(MESSAGES, body | {"stop_sequences": ["a" * 256] * 64})
    for past in (["a"] * 65, ["a" * 257]):
        assert "'stop_sequences'" in server.refusal(400, MESSAGES, body | {"stop_sequences": past})


def test_number_of_biases(server):
    assert "at most 4096" in server.refusal(
        400, COMPLETIONS, {"prompt": "a", "logit_bias": dict.fromkeys(range(4097), 1)}
    )


@pytest.mark.parametrize("path", PATHS)
def test_number_and_names_of_tools(server, path):
    def refusal(names):
        return server.refusal(
            400, path, protocols.request(path, [("user", "a" * (1 << 17))], dict.fromkeys(names, {}))
        )

    assert "prompt is too long" in refusal([*map(str, range(4095)), "a" * 256])
    assert "at most 4096 tools" in refusal(map(str, range(4097)))
    assert "name' must have 1 to 256 bytes" in refusal(["a" * 257])


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_json_inside_a_string_stays_text_past_the_limits_of_the_body(server, path):
    def prompt(depth):
        calls = [("a", "f", {"x": json.loads("[" * depth + "]" * depth)})]
        ids = server.call(f"{path}/render", protocols.request(path, [*ASKED, ("assistant", "", "", calls)]))
        return server.call("/detokenize", {"tokens": ids["token_ids"]})["prompt"]

    assert "<parameter=x>\n[[" in prompt(63)
    assert '<parameter=arguments>\n{"x": [[' in prompt(64)


def test_memory_that_n_and_tools_multiply(server):
    body = protocols.request(
        CHAT, ASKED, {"f": {"x": [[]] * 110_000}}
    )  # 64 x 5 bytes for each list and choice
    assert "prompt is too long" in server.refusal(400, CHAT, body | {"n": 100})
    assert "too large" in server.refusal(400, CHAT, body | {"n": 128})


def test_queue_length(server):
    assert "at most 4096" in server.refusal(400, COMPLETIONS, {"prompt": ["a"] * 4097})
    assert "4096 sequences" in server.refusal(400, COMPLETIONS, {"prompt": ["a"] * 241, "n": 17})
    with contextlib.ExitStack() as stack:
        for _ in range(16):
            stack.enter_context(
                server.connect(encode_request(COMPLETIONS, ENDLESS | {"prompt": ["a"] * 4096}))
            )
        server.wait_for("reserved_jobs", 65536)
        assert "65536 sequences" in server.refusal(503, COMPLETIONS, {"prompt": ["a"] * 129})
        stack.enter_context(server.connect(encode_request(COMPLETIONS, ENDLESS | {"n": 128})))
        server.wait_for("reserved_jobs", 65536 + 128)


def test_memory_that_n_and_logprobs_multiply(server):
    # About 131072 x (32 + 64 x 16) bytes a choice: 31 of them fit in 4 GiB, with 2 MiB to spare.
    heavy = {"prompt": "a" * 131_071, "logprobs": 64}
    assert "too large" in server.refusal(400, COMPLETIONS, heavy | {"n": 32})
    with server.connect(encode_request(COMPLETIONS, heavy | {"n": 31})):
        wait_until(lambda: server.metrics()["jobs_running"])
        assert "bytes of memory" in server.refusal(503, COMPLETIONS, heavy)


def test_connections(server):
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if most < 2200:
        pytest.skip(f"this user may open only {most} files")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(server.connect()) for _ in range(1024)]
        assert "1024" in server.refusal(503, "/health")
        clients[-1].sendall(b"GET /health HTTP/1.1\r\n\r\n")
        assert read_response(clients[-1])[0] == 200
    wait_until(lambda: server.fetch("/health")[0] == 200)


@pytest.mark.parametrize(
    ("data", "status", "words"),
    [
        (b"GET /v1/nothing HTTP/1.1\r\n\r\n", 404, "no such route"),
        (b"GET /tokenize HTTP/1.1\r\n\r\n", 405, "takes POST"),
        (b"DELETE /health HTTP/1.1\r\n\r\n", 405, "takes GET"),
        (b"OPTIONS /health HTTP/1.1\r\n\r\n", 405, "takes GET"),
        (b"POST /tokenize HTTP/1.1\r\n\r\n", 400, "empty"),
    ],
)
def test_bad_requests_get_json(server, data, status, words):
    with server.connect(data) as client:
        found, reply = read_response(client)
    assert found == status and words in reply["error"]["message"]
    assert server.log()[-1]["method"] == data.split()[0].decode()


@pytest.mark.parametrize("before", [b"", b"GET /health HTTP/1.1\r\n\r\n"], ids=["first", "second"])
@pytest.mark.parametrize("data", [b"hello\r\n\r\n", b"POST /tokenize HTTP/1.1\r\nContent-Length: -1\r\n\r\n"])
def test_what_is_not_http_gets_400_and_is_closed(server, before, data):
    with server.connect(before + data) as client:
        replies = client.makefile("rb").read()
    assert re.findall(rb"HTTP/1.. (\d+)", replies) == [b"200"] * bool(before) + [b"400"]


def test_the_reply_to_head_has_no_body(server):
    with server.connect(b"HEAD /health HTTP/1.1\r\n\r\nGET /health HTTP/1.0\r\n\r\n") as client:
        refusal, head, body = client.makefile("rb").read().split(b"\r\n\r\n")
    assert refusal.startswith(b"HTTP/1.1 405") and head.startswith(b"HTTP/1.0 200") and json.loads(body)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b'{"prompt": "a"', "line 1, column 14"),
        (b'{"prompt": "\xff"}', "0xff"),
        (b'{"prompt": "a", "prompt": "b"}', "duplicate"),
        (b"[]", "must be a JSON object"),
        ('{"prompt": "a"}'.encode("utf-16"), "UTF-16"),
    ],
)
def test_bad_json(server, body, words):
    assert words in server.refusal(400, COMPLETIONS, body)


def test_one_connection_for_many_requests(server):
    fields = {"prompt": "a", "seed": 1, "max_tokens": 200, "logprobs": 64, "ignore_eos": True}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, PATIENCE)) as client:
        replies, sockets = [], set()
        for extra in ({}, {"stream": True}, {"n": 0}, {}):
            client.request("POST", COMPLETIONS, json.dumps(fields | extra))
            replies.append(client.getresponse().read())
            sockets.add(client.sock)
    assert len(sockets) == 1 and len(replies[0]) > MIB // 4  # sent in parts
    assert (
        json.loads(replies[0])["choices"]
        == join_chunks(parse_events(replies[1]))
        == json.loads(replies[3])["choices"]
    )

    ahead = encode_request("/tokenize", {"prompt": "a"}) + encode_request(
        COMPLETIONS, fields | {"stream": True}
    )
    with server.connect(
        ahead.replace(b"completions HTTP/1.1", b"completions HTTP/1.0\r\nConnection: keep-alive")
    ) as client:
        data = client.makefile("rb").read()
    assert b"[97]" in data and parse_events(data.rpartition(b"\r\n\r\n")[2])


def test_the_log_has_one_line_for_a_request(server):
    n_lines = len(server.log())
    text = 'a\n{"status": 200}\x1b[2J\x9b\u2028'
    server.refusal(422, "/v1/systemone", {"state": "", "questions": {text: {}}})
    (line,) = server.log()[n_lines:]
    assert line["status"] == 422
    assert 'a\\x0a{"status": 200}\\x1b[2J\\xc2\\x9b\u2028' in line["error"]
    assert server.log_path.read_text().replace("\n", "").isprintable()


@pytest.mark.parametrize(("stream", "reset"), [(False, False), (False, True), (True, False)])
@pytest.mark.parametrize("fields", [LONG_PROMPT, ENDLESS], ids=["prefill", "decode"])
def test_a_disconnect_stops_the_work_within_one_chunk(server, fields, stream, reset):
    before = server.metrics()
    with server.connect(encode_request(COMPLETIONS, fields | {"stream": stream})) as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))
        wait_until(lambda: server.metrics()["passes_total"] > before["passes_total"] + 1)
    n_passes = server.metrics()["passes_total"]
    gone = 'requests_total{status="499"}'
    server.wait_for(gone, before.get(gone, 0) + 1)
    after = server.metrics()
    assert after["passes_total"] <= n_passes + 1 and after["jobs_running"] == 0


def test_a_long_prefill_keeps_its_stream_alive_and_others_moving(server):
    messages = [{"role": "user", "content": LONG_PROMPT["prompt"]}]
    with server.connect(
        encode_request("/v1/chat/completions", {"messages": messages, "stream": True})
    ) as client:
        server.wait_for("jobs_running", 1)
        assert server.complete("b", max_tokens=2, ignore_eos=True)["usage"]["completion_tokens"] == 2
        with http.client.HTTPResponse(client) as response:
            response.begin()
            opening, _, idle = (response.readline() for _ in range(3))
    assert json.loads(opening[6:])["choices"][0]["delta"] == {"role": "assistant", "content": ""}
    assert json.loads(idle[6:])["choices"][0]["delta"] == {}


@pytest.mark.parametrize(
    ("path", "body", "last"),
    [
        (MESSAGES, {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}, b"event: message_stop"),
        (
            RESPONSES,
            {"input": "a", "max_output_tokens": 1, "ignore_eos": True},
            b"event: response.incomplete",
        ),
    ],
)
def test_a_stream_is_counted_before_its_last_event(server, path, body, last):
    """Codex hangs up on that event, and has not left early."""
    for _ in range(30):
        n_lines = len(server.log())
        with server.connect(encode_request(path, body | {"stream": True})) as client:
            assert any(last in line for line in client.makefile("rb"))
        assert [line["status"] for line in server.log()[n_lines:] if line["path"] == path] == [200]


def test_a_long_prefill_keeps_the_streams_of_agents_alive(server):
    """Clients' parsers drop comments, so these are events. The work stops when they leave."""
    expected = {MESSAGES: ["message_start", "ping"], RESPONSES: ["response.created", "response.in_progress"]}
    gone = 'requests_total{status="499"}'
    n_gone = server.metrics().get(gone, 0)
    with contextlib.ExitStack() as stack:
        bodies = {
            path: protocols.request(path, [("user", "b" * 100_000)]) | {"stream": True} for path in expected
        }
        clients = [stack.enter_context(server.connect(encode_request(*pair))) for pair in bodies.items()]
        for client, types in zip(clients, expected.values(), strict=True):
            with http.client.HTTPResponse(client) as response:
                response.begin()
                data = b"".join(response.readline() for _ in range(6))
            assert [event["type"] for event in protocols.parse_stream(data)] == types
    server.wait_for(gone, n_gone + 2)


def test_a_long_reply_is_paid_for_until_it_is_read(server):
    with server.connect(encode_request("/detokenize", {"tokens": [IM_END] * MIB})) as client:
        assert client.recv(12) == b"HTTP/1.1 200"
        assert server.metrics()["reserved_bytes"] > 10 * MIB


def test_clients_that_dawdle_are_dropped():
    large = {"prompt": "a" * 100, "echo": True, "logprobs": 64, "max_tokens": 0, "n": 128}  # a reply of 20 MB
    # A response repeats its tools, also the hosted ones that no prompt holds.
    echoing = {"input": "a", "tools": [{"type": "web_search", "x": "a" * 16 * MIB}], "stream": True}
    with (
        serve(*TINY, "--timeout", 1) as server,
        server.connect() as idle,
        server.connect(b"POST /tokenize HTTP/1.1\r\nX-Slow: ") as slow,
        server.connect(encode_request(COMPLETIONS, large)),
        server.connect(encode_request(COMPLETIONS, large | {"stream": True})),
        server.connect(encode_request(RESPONSES, echoing | {"max_output_tokens": 1})),
    ):
        wait_until(lambda: select.select([slow], [], [], 0.1)[0] or not slow.send(b"a"))
        assert read_response(slow)[0] == 408
        assert idle.recv(1) == b""
        # Had the replies been buffered whole, they would have ended with 200.
        server.wait_for('requests_total{status="499"}', 3)


def test_starting_fails_clearly(idem, server):
    assert "in use" in idem("serve", *TINY, "--port", server.port, status=1).stderr


@pytest.mark.skipif(not (BUILD / "emulator/libcuda.so.1").exists(), reason="the emulator needs x86-64")
def test_a_device_that_fails_ends_every_request_and_then_the_server(tmp_path):
    fault = tmp_path / "fault"
    env = {"LD_LIBRARY_PATH": str(BUILD / "emulator"), "IDEM_EMULATE_FAULT": str(fault)}
    bodies = {path: protocols.request(path, ASKED) | {"ignore_eos": True} for path in PATHS}
    with (
        serve(*TINY, "--device", "cuda", "--context", 2048, env=env, status=1) as server,
        contextlib.ExitStack() as stack,
    ):
        assert server.complete("a", max_tokens=1) and server.call("/health")
        waiting = stack.enter_context(server.connect(encode_request(COMPLETIONS, ENDLESS)))
        streams = []
        for path, body in bodies.items():
            client = stack.enter_context(server.connect(encode_request(path, body | {"stream": True})))
            streams.append(http.client.HTTPResponse(client))
            streams[-1].begin()
        fault.touch()
        chat, message, response = (protocols.parse_stream(stream.read())[-1] for stream in streams)
        assert (message["type"], response["type"]) == ("error", "response.failed")
        status, whole = read_response(waiting)
        assert status == 503
        assert all(
            "cuda:0" in each["error"]["message"] for each in (chat, message, response["response"], whole)
        )
        assert server.process.wait(PATIENCE) == 1
        assert [line["status"] for line in server.log()[-4:]] == [503] * 4
        assert re.fullmatch("idem: .*cuda:0.*", server.log_path.read_text().splitlines()[-1])


def start_draining(server, kept):
    """Sends SIGTERM. `kept`, which was open before it, is then turned away."""
    server.process.send_signal(signal.SIGTERM)
    wait_until(lambda: "finishing the requests" in server.log_path.read_text())
    kept.sendall(b"GET /health HTTP/1.1\r\n\r\n")
    assert read_response(kept)[0] == 503


def test_sigterm_finishes_the_requests_in_progress():
    # The reply is larger than the sockets' buffers, so it cannot be complete before it is read.
    large = {"prompt": "a", "max_tokens": 80, "logprobs": 64, "n": 64, "ignore_eos": True, "stream": True}
    with (
        serve(*TINY) as server,
        server.connect() as kept,
        server.connect(encode_request(COMPLETIONS, large)) as client,
    ):
        server.wait_for("reserved_jobs", 64)
        start_draining(server, kept)
        response = http.client.HTTPResponse(client)
        response.begin()
        choices = join_chunks(parse_events(response.read()))
        assert [len(choice["logprobs"]["tokens"]) for choice in choices] == [80] * 64
        assert server.process.wait(PATIENCE) == 0


def test_a_second_signal_cuts_them_off():
    with (
        serve(*TINY) as server,
        server.connect() as kept,
        server.connect(encode_request(COMPLETIONS, ENDLESS)) as client,
    ):
        server.wait_for("jobs_running", 1)
        start_draining(server, kept)
        server.process.send_signal(signal.SIGINT)
        assert client.recv(1) == b"" and server.process.wait(PATIENCE) == 0


def test_a_slow_reader_cannot_keep_the_server_from_ending():
    """It reads often enough never to time out."""
    with (
        serve(*TINY, "--timeout", 2) as server,
        server.connect(encode_request("/detokenize", {"tokens": [IM_END] * 4 * MIB}), window=4096) as client,
    ):
        assert client.recv(12) == b"HTTP/1.1 200"
        server.process.terminate()
        n_bytes = 0
        while server.process.poll() is None:
            n_bytes += len(client.recv(1 << 16))
            time.sleep(0.002)
        assert server.process.returncode == 0 and n_bytes < 30 * MIB
