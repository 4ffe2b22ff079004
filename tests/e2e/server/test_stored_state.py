"""The server stores no conversation, and never answers as though one that a request refers to were empty."""

import json
import os

import anthropic
import protocols
import pytest
import scripted
from protocols import MESSAGES, PATHS, RESPONSES
from serving import serve

CALL = scripted.call("weather", city="Oslo")
ANSWER = "It rains in Oslo."


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = scripted.write_model(tmp_path_factory.mktemp("scripted"), [CALL, ANSWER], after_result=ANSWER)
    with serve("-m", model.directory, "--context", 4096) as running:
        yield running


@pytest.mark.parametrize("stream", [False, True])
def test_the_tool_runner_of_anthropics_package_finishes_its_loop(server, monkeypatch, stream):
    for name in [name for name in os.environ if name.startswith("ANTHROPIC_")]:
        monkeypatch.delenv(name)
    cities = []

    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Tells the weather."""
        cities.append(city)
        return "rain"

    question = {"role": "user", "content": "How is it in Oslo?"}
    with anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0) as client:
        runner = client.beta.messages.tool_runner(
            model="any", max_tokens=100, tools=[weather], messages=[question], stream=stream, max_iterations=3
        )
        last = runner.until_done()
    assert cities == ["Oslo"] and [block.text for block in last.content] == [ANSWER]
    first, refused, second = server.log()[-3:]
    assert [line["status"] for line in (first, refused, second)] == [200, 400, 200]
    assert second["reused"] + second["read"] > first["reused"] + first["read"]  # it came with its history


@pytest.mark.parametrize("path", [*PATHS, f"{MESSAGES}/count_tokens", f"{RESPONSES}/render"])
@pytest.mark.parametrize(
    "fields",
    [
        {"thread": {"type": "continue", "previous_message_id": "msg_1"}},
        {"resumption": {"type": "enabled", "token": "t"}},
        {"previous_response_id": "resp_1"},
        {"conversation": {"id": "conv_1"}},
        {"session_params": {"id": "s"}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_reference_is_refused_by_name_on_every_route(server, path, fields):
    protocol = next(known for known in PATHS if path.startswith(known))
    message = server.refusal(400, path, protocols.request(protocol, [("user", "a")]) | fields)
    assert f"'{next(iter(fields))}' is not supported" in message and "whole history" in message


def test_a_thread_is_refused_with_the_code_on_which_clients_resend(server):
    """Even without messages, which is how a paused turn is continued."""
    body = {"messages": [], "thread": {"type": "continue", "previous_message_id": "msg_1"}, "stream": True}
    status, data = server.fetch(MESSAGES, body)
    assert (status, json.loads(data)["error"]["details"]) == (
        400,
        {"error_code": "thread_unsupported_request"},
    )


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        (RESPONSES, {"conversation": "conv_1"}, "'conversation'"),
        (RESPONSES, {"prompt": {"id": "pmpt_1"}}, "'prompt'"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference"),
        (RESPONSES, {"input": [{"id": "msg_1"}]}, "'input[0]."),
        (MESSAGES, {"container": "container_1"}, "'container'"),
        (MESSAGES, {"resumption": {"type": "enabled"}}, "'resumption'"),  # it changes a reply that is cut off
    ],
)
def test_other_things_that_a_provider_stores_are_refused_too(server, path, fields, words):
    assert words in server.refusal(400, path, protocols.request(path, [("user", "a")]) | fields)


@pytest.mark.parametrize("path", PATHS)
def test_asking_to_store_changes_nothing(server, path):
    body = protocols.request(path, [("user", "a")])
    fields = {"thread": {"type": "create"}, "resumption": {"type": "disabled"}}
    fields |= {"store": True, "previous_response_id": None}
    assert server.call(f"{path}/render", body | fields) == server.call(f"{path}/render", body)
