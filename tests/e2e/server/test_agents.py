"""Tool calls through the `openai` and `anthropic` packages, with a model that recites its replies."""

import contextlib
import json
import os

import anthropic
import openai
import protocols
import pytest
import scripted
from protocols import CHAT, MESSAGES, PATHS, RESPONSES
from scripted import call
from serving import serve

CONTEXT = 4096
FILE = ' "é€" <a>\n\t12\n'
WRITE = {"path": "12", "text": FILE, "mode": 12, "force": True}
TYPES = {"path": "string", "text": "string", "mode": "integer", "force": "boolean"}
TOOLS = {"write": {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}}
TOOLS["list"] = {"type": "object", "properties": {}}

TWO_CALLS = f"Two steps.\n</think>\n\nI will write it.\n\n{call('write', **WRITE)}\n{call('list')}"
PLAIN = "Easy.\n</think>\n\nAll is done. Bye."
FORCED = call("write", mode=7).partition(">\n")[2].partition(">\n")[2]
CODEX = f"Patch.\n</think>\n\n{call('patch', input='*** 1')}\n{call('fs.list')}\nThat is all."
ASK = [("system", "Be brief."), ("user", "Write it.")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return scripted.write_model(tmp_path_factory.mktemp("scripted"), [TWO_CALLS, PLAIN, FORCED, CODEX])


@pytest.fixture(scope="module")
def server(model):
    with serve("-m", model.directory, "--context", CONTEXT) as running:
        yield running


@pytest.fixture(scope="module")
def clients(server):
    """Both packages check every reply and event against their own types."""
    options = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("ANTHROPIC_", "OPENAI_"))]:
            patch.delenv(name)
        with (
            openai.OpenAI(base_url=server.url + "/v1", **options) as first,
            anthropic.Anthropic(base_url=server.url, **options) as second,
        ):
            yield {CHAT: first.chat.completions, MESSAGES: second.messages, RESPONSES: first.responses}


def read_chat(reply):
    (choice,) = reply.choices
    calls = [(c.id, c.function.name, c.function.arguments) for c in choice.message.tool_calls or []]
    return (
        getattr(choice.message, "reasoning_content", ""),
        choice.message.content,
        calls,
        choice.finish_reason,
    )


def read_message(reply):
    texts = [
        "".join(getattr(b, kind) for b in reply.content if b.type == kind) for kind in ("thinking", "text")
    ]
    calls = [
        (b.id, b.name, json.dumps(b.input, ensure_ascii=False)) for b in reply.content if b.type == "tool_use"
    ]
    return *texts, calls, reply.stop_reason


def read_response(reply):
    reasoning = "".join(item.content[0].text for item in reply.output if item.type == "reasoning")
    calls = [
        (item.call_id, item.name, item.arguments) for item in reply.output if item.type == "function_call"
    ]
    return reasoning, reply.output_text, calls, reply.status


def stream_chat(client, fields):
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.create(**fields, stream=True):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def stream_message(client, fields):
    with client.stream(**fields) as stream:
        return stream.get_final_message()


def stream_response(client, fields):
    """Also checks that the deltas, the finished items and the last event agree."""
    with client.stream(**fields) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    reply = events[-1].response
    assert events[-1].type == f"response.{reply.status}"
    done = [event.item for event in events if event.type == "response.output_item.done"]
    for item, final in zip(done, reply.output, strict=True):
        text = "".join(e.delta for e in events if e.type.endswith(".delta") and e.item_id == item.id)
        for each in (item.to_dict(), final.to_dict(warnings=False)):
            assert text == each.get("arguments", each.get("input", each.get("content", [{}])[0].get("text")))
        assert (item.id, item.status) == (final.id, final.status)
    return reply


READERS = {CHAT: read_chat, MESSAGES: read_message, RESPONSES: read_response}
STREAMERS = {CHAT: stream_chat, MESSAGES: stream_message, RESPONSES: stream_response}


@pytest.fixture
def ask(clients, model):
    """Returns (reasoning, answer, [(id, name, arguments)], ending), which must be the same when streamed."""

    def run(path, reply=TWO_CALLS, turns=ASK, max_tokens=1000, **more):
        fields = protocols.request(path, turns, TOOLS, max_tokens) | more
        fields["extra_body"] = {"seed": 1, "logit_bias": model.pick(reply) if reply != TWO_CALLS else {}}
        whole = READERS[path](clients[path].create(**fields))
        assert READERS[path](STREAMERS[path](clients[path], fields)) == whole
        return whole

    return run


def by_path(path, *values):
    return values[PATHS.index(path)]


def rendered(server, path, body):
    return server.call("/detokenize", {"tokens": server.call(f"{path}/render", body)["token_ids"]})["prompt"]


def prompt_of(server, turns, **fields):
    return rendered(server, CHAT, protocols.request(CHAT, turns, TOOLS) | fields)


# ---- Replies ----


@pytest.mark.parametrize("path", PATHS)
def test_calls_are_typed_by_the_schema(ask, path):
    reasoning, answer, calls, ending = ask(path)
    assert (reasoning, answer) == ("Two steps.\n", "I will write it.")
    assert [(name, json.loads(text)) for _, name, text in calls] == [("write", WRITE), ("list", {})]
    assert ending == by_path(path, "tool_calls", "tool_use", "completed")
    later = ask(path, turns=[*ASK, ("assistant", "", "No.", []), ("user", "Do.")])[2]
    assert len({key for key, _, _ in calls + later}) == 4
    assert ask(path, PLAIN) == (
        "Easy.\n",
        "All is done. Bye.",
        [],
        by_path(path, "stop", "end_turn", "completed"),
    )


@pytest.mark.parametrize("path", PATHS)
def test_a_reply_that_is_cut_off_anywhere(ask, path):
    seen = set()
    for max_tokens in range(1, 38, 3):
        _, _, calls, ending = ask(path, max_tokens=max_tokens)
        assert ending == by_path(path, "length", "max_tokens", "incomplete")
        seen |= {text for _, name, text in calls if name == "write"}
    assert len(seen) > 2
    for text in seen:  # a client must never find half a value in JSON that it can read
        with contextlib.suppress(*[json.JSONDecodeError] * (path != MESSAGES)):
            given = json.loads(text)
            assert given == WRITE or (path == MESSAGES and given.items() < WRITE.items())


@pytest.mark.parametrize("path", PATHS)
def test_tool_choice(ask, path):
    named = by_path(
        path,
        {"type": "function", "function": {"name": "write"}},
        {"type": "tool", "name": "write"},
        {"type": "function", "name": "write"},
    )
    reasoning, answer, calls, _ = ask(path, FORCED, tool_choice=named)
    assert (reasoning, answer, [c[1:] for c in calls]) == ("", "", [("write", '{"mode": 7}')])
    single = {"parallel_tool_calls": False}
    if path == MESSAGES:
        single = {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}
    _, _, calls, ending = ask(path, **single)
    assert ([c[1] for c in calls], ending) == (
        ["write"],
        by_path(path, "tool_calls", "tool_use", "completed"),
    )
    _, answer, calls, _ = ask(path, tool_choice={"type": "none"} if path == MESSAGES else "none")
    assert (answer, calls) == (TWO_CALLS.partition("</think>\n\n")[2], [])


def test_stop_strings_spare_reasoning_and_calls(ask, clients, model):
    assert ask(CHAT, stop=["steps", "12", "it.!"]) == ask(CHAT)
    assert ask(CHAT, stop="write")[1:] == ("I will ", [], "stop")
    assert ask(MESSAGES, PLAIN, stop_sequences=["x", ". B"])[1:] == ("All is done", [], "stop_sequence")
    reply = clients[MESSAGES].create(**protocols.request(MESSAGES, ASK), stop_sequences=["x", "ll w"])
    assert reply.stop_sequence == "ll w"


def test_several_choices_have_calls_of_their_own(clients):
    reply = clients[CHAT].create(**protocols.request(CHAT, ASK, TOOLS), n=3)
    assert len({call.id for choice in reply.choices for call in choice.message.tool_calls}) == 6


def test_custom_tools_and_namespaces(clients, model, server):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    inner = {"type": "function", "name": "list"}
    tools = [{"type": "custom", "name": "patch", "format": grammar}, {"type": "web_search"}]
    tools.append({"type": "namespace", "name": "fs", "description": "Files.", "tools": [inner]})
    fields = {"model": "any", "input": "Go.", "tools": tools, "extra_body": {"logit_bias": model.pick(CODEX)}}
    for reply in (clients[RESPONSES].create(**fields), stream_response(clients[RESPONSES], fields)):
        _, patch, listing, remark = reply.output
        assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", "*** 1")
        assert (listing.namespace, listing.name, listing.arguments) == ("fs", "list", "{}")
        assert remark.content[0].text == "\nThat is all."
        assert 0 < reply.usage.output_tokens_details.reasoning_tokens < reply.usage.output_tokens

    items = [{"role": "user", "content": "Go."}, patch.to_dict()]
    items += [
        listing.to_dict(),
        {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "ok"},
    ]
    text = {"type": "string", "description": "Plain text in this grammar:\nstart: /.+/"}
    schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    functions = [{"name": "patch", "parameters": schema}, {"name": "fs.list"}]
    turns = [
        ("user", "Go."),
        ("assistant", "", "", [("a", "patch", {"input": "*** 1"}), ("b", "fs.list", {})]),
    ]
    offered = [{"type": "function", "function": function} for function in functions]
    expected = prompt_of(server, [*turns, ("tool", "a", "ok")], tools=offered)
    assert rendered(server, RESPONSES, {"input": items, "tools": tools}) == expected


# ---- Prompts ----


@pytest.mark.parametrize("path", PATHS)
def test_every_protocol_gives_the_same_prompt(server, clients, path):
    calls = [("a", "write", WRITE), ("b", "list", {})]
    turns = [("system", "x-anthropic-billing-header: cch=1f;"), ("system", "Be kind."), *ASK]
    turns += [
        ("assistant", "Hm.", "Yes.", calls),
        ("tool", "b", "x\0"),
        ("tool", "a", "1"),
        ("system", "Late."),
    ]
    text = prompt_of(server, turns)
    assert text.partition("</IMPORTANT>")[2] == (
        "\n\nBe kind.\n\nBe brief.<|im_end|>\n<|im_start|>user\nWrite it.<|im_end|>\n"
        "<|im_start|>assistant\n<think>\nHm.\n</think>\n\nYes.\n\n"
        f"{call('write', **WRITE | {'force': 'true'})}\n{call('list')}<|im_end|>\n"
        "<|im_start|>user\n<tool_response>\n1\n</tool_response>\n<tool_response>\nx\ufffd\n</tool_response>"
        "<|im_end|>\n<|im_start|>system\nLate.<|im_end|>\n<|im_start|>assistant\n<think>\n"
    )
    assert rendered(server, path, protocols.request(path, turns, TOOLS)) == text
    turns[-1] = ("user", "And?")
    assert rendered(server, path, protocols.request(path, turns, TOOLS)) == prompt_of(server, turns)
    required = {"tool_choice": {"type": "any"} if path == MESSAGES else "required"}
    expected = prompt_of(server, ASK) + "\n</think>\n\n<tool_call>\n"
    assert rendered(server, path, protocols.request(path, ASK, TOOLS) | required) == expected


def test_rendering_gives_the_tokens_that_would_be_read(server):
    body = protocols.request(CHAT, ASK, TOOLS, 0) | {"return_token_ids": True}
    n_passes = server.metrics()["passes_total"]
    ids = server.call(f"{CHAT}/render", body)["token_ids"]
    assert server.call("/v1/completions/render", {"prompt": [ids, [7]]}) == [
        {"token_ids": ids},
        {"token_ids": [7]},
    ]
    assert server.metrics()["passes_total"] == n_passes
    assert server.call(CHAT, body)["choices"][0]["prompt_token_ids"] == ids


def test_what_the_packages_return_can_be_sent_back(server, clients):
    calls = [("a", "write", WRITE), ("b", "list", {})]
    turns = [
        *ASK,
        ("assistant", "Two steps.", "I will write it.", calls),
        ("tool", "a", "1"),
        ("tool", "b", "2"),
    ]
    for path in PATHS:
        body = protocols.request(path, ASK, TOOLS)
        reply = clients[path].create(**body)
        results = [
            ("tool", key, text) for (key, _, _), text in zip(READERS[path](reply)[2], "12", strict=True)
        ]
        key, data = "input" if path == RESPONSES else "messages", reply.to_dict()
        if path == RESPONSES:
            body[key] += data["output"]
        else:
            body[key].append(data["choices"][0]["message"] if path == CHAT else data)
        body[key] += protocols.request(path, results[::-1])[key]
        assert rendered(server, path, body) == prompt_of(server, turns)


def test_arguments_that_are_no_object_do_not_end_the_conversation(server):
    body = protocols.request(CHAT, [*ASK, ("assistant", "", "", [("a", "write", {"s": "\0"})] * 3)])
    for given, text in zip(body["messages"][-1]["tool_calls"], ['{"path": "1', ""], strict=False):
        given["function"]["arguments"] = text
    expected = [call("write", arguments='{"path": "1'), call("write"), call("write", s="\ufffd")]
    assert "\n".join(expected) in prompt_of(server, ASK, messages=body["messages"])


def test_anthropic_fields(server, clients):
    body = protocols.request(MESSAGES, ASK, TOOLS)
    counted = clients[MESSAGES].count_tokens(**{key: body[key] for key in body if key != "max_tokens"})
    assert counted.input_tokens == protocols.usage(server.call(MESSAGES, body))[0]
    unthinking = prompt_of(server, ASK, reasoning_effort="none")
    assert rendered(server, MESSAGES, body | {"thinking": None}) == unthinking
    start = {"role": "assistant", "content": "It is ("}
    assert (
        rendered(server, MESSAGES, body | {"messages": [*body["messages"], start]}) == unthinking + "It is ("
    )

    turns = [*ASK, ("assistant", "Kept.", "No.", []), ("user", "Do.")]
    keep = {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}
    expected = prompt_of(server, turns, chat_template_kwargs={"preserve_thinking": True})
    assert "Kept." in expected
    assert rendered(server, MESSAGES, protocols.request(MESSAGES, turns, TOOLS) | keep) == expected


def test_a_deferred_tool_is_defined_where_it_is_first_referred_to(server):
    reference = [{"type": "tool_reference", "tool_name": "write"}]
    search = ("assistant", "", "", [("a", "list", {}), ("b", "list", {})])
    body = protocols.request(
        MESSAGES, [*ASK, search, ("tool", "a", reference), ("tool", "b", reference)], TOOLS
    )
    body["tools"][0]["defer_loading"] = True
    write, listing = protocols.request(CHAT, ASK, TOOLS)["tools"]
    turns = [*ASK, search, ("tool", "a", json.dumps(write)), ("tool", "b", "write")]
    assert rendered(server, MESSAGES, body) == prompt_of(server, turns, tools=[listing])
    assert server.call(MESSAGES, body)["content"][2]["input"] == WRITE


# ---- Errors ----


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", PATHS)
def test_a_prompt_past_the_context(clients, path, stream):
    body = protocols.request(path, [("user", "#" * CONTEXT)]) | {"stream": stream}
    package = anthropic if path == MESSAGES else openai
    with pytest.raises(
        package.BadRequestError, match=r"prompt is too long: 4\d+ tokens > 4095 maximum"
    ) as caught:
        clients[path].create(**body)
    if path == MESSAGES:
        assert (caught.value.body["type"], caught.value.body["error"]["type"]) == (
            "error",
            "invalid_request_error",
        )
    else:
        assert caught.value.code == "context_length_exceeded"


def test_a_reply_that_fills_the_context(server):
    n_spare = (
        CONTEXT
        - server.call(MESSAGES + "/count_tokens", protocols.request(MESSAGES, [("user", "#")]))[
            "input_tokens"
        ]
    )
    reply = server.call(
        MESSAGES, protocols.request(MESSAGES, [("user", "#" * (n_spare - 2))], max_tokens=10**9)
    )
    assert (reply["stop_reason"], reply["usage"]["output_tokens"]) == ("model_context_window_exceeded", 3)


def user(*blocks):
    return [{"role": "user", "content": list(blocks)}]


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (CHAT, {"tools": {}}, "'tools' must be a list"),
        (CHAT, {"tools": [{"type": "custom"}]}, "'tools[0].type' is 'custom'"),
        (CHAT, {"tools": [{"function": {"name": "f", "parameters": 1}}]}, "'tools[0].function.parameters'"),
        (CHAT, {"tool_choice": "sometimes"}, "'tool_choice'"),
        (CHAT, {"tool_choice": {"function": {"name": "nope"}}}, "'nope' must be called"),
        (CHAT, {"tool_choice": "required", "add_generation_prompt": False}, "'add_generation_prompt'"),
        (CHAT, {"messages": [{"role": "user", "content": "", "tool_calls": [{}]}]}, "'messages[0].role'"),
        (MESSAGES, {"messages": user({"type": "image"})}, "'messages[0].content[0].type' is 'image'"),
        (MESSAGES, {"messages": [{"role": "tool", "content": ""}]}, "'messages[0].role'"),
        (MESSAGES, {"system": 1}, "'system'"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305"}]}, "'tools[0].type' is 'web_search_20250305'"),
        (MESSAGES, {"tools": [{"name": "f", "defer_loading": True}]}, "not deferred"),
        (MESSAGES, {"tool_choice": {"type": "tool"}}, "'tool_choice.name'"),
        (MESSAGES, {"output_config": {"format": {"type": "json_schema"}}}, "'output_config.format.schema'"),
        (MESSAGES, {"context_management": {"edits": [{"type": "compact"}]}}, "edits[0].type' is 'compact'"),
        (MESSAGES, {"stop_sequences": [""]}, "'stop_sequences'"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "'previous_response_id' is not supported"),
        (RESPONSES, {"text": {"format": {"type": "yaml"}}}, "'text.format.type' is 'yaml'"),
        (
            RESPONSES,
            {"tools": [{"type": "function", "namespace": "a" * 128, "name": "b" * 128}]},
            "1 to 256 bytes",
        ),
        (RESPONSES, {"truncation": "auto"}, "'truncation' is not supported"),
        (RESPONSES, {"input": []}, "'input'"),
        (RESPONSES, {"input": [{"type": "item_reference"}]}, "'input[0].type' is 'item_reference'"),
        (RESPONSES, {"input": user({"type": "input_image"})}, "'input[0].content[0].type' is 'input_image'"),
        (RESPONSES, {"tool_choice": {"type": "web_search"}}, "'tool_choice.type' is 'web_search'"),
        (RESPONSES, {"reasoning": {"effort": "much"}}, "'reasoning.effort'"),
    ],
)
def test_bad_fields_are_named(server, path, fields, named):
    assert named in server.refusal(400, path, protocols.request(path, ASK, TOOLS) | fields)
