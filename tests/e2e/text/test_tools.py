"""Tools in prompts and replies, against Qwen's own chat templates, of which the `trl` package has copies."""

import contextlib
import importlib.metadata
import json
import random

import pytest
import scripted
import vocabulary
from conftest import BUILD
from text_api import ARGUMENT, UNSUPPORTED, TextApi

TEMPLATES = ["qwen3", "qwen3_5_nothink", "qwen3_5_think", "qwen3_6", "qwen3_8", "qwen3_8_v2"]
TAGS = ["<think>", "</think>", "<tool_response>", "</tool_response>", "<tool_call>", "</parameter>", "\n"]
NUMBERS = [0, -7, 2**63 - 1, 1.0, -0.0, 1e-5, 1e16, 0.1, 123456.789, 5e-324]
TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
QUERY = [("user", "Q")]


@pytest.fixture(scope="module")
def api():
    with contextlib.closing(TextApi(BUILD / "libidem.so")) as opened:
        yield opened


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return scripted.write_model(tmp_path_factory.mktemp("model"), ["Hello"]).directory


@pytest.fixture(params=TEMPLATES)
def reference(request, api, directory):
    """Opens a model that has the template, and gives transformers' way to apply it."""
    import transformers

    try:
        path = importlib.metadata.distribution("trl").locate_file(f"trl/chat_templates/{request.param}.jinja")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("trl needs Python 3.11")
    (directory / "chat_template.jinja").write_text(path.read_text())
    api.open(directory)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(directory / "tokenizer.json"))
    tokenizer.chat_template = path.read_text()
    return lambda messages, **options: tokenizer.apply_chat_template(messages, tokenize=False, **options)


def random_text(rng):
    return vocabulary.random_text(rng, rng.choice([0, 1, 2, 5]), TAGS * 3).replace("\0", "")


def random_value(rng, depth=0):
    kind = rng.randrange(6 if depth < 2 else 4)
    if kind == 4:
        return [random_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    if kind == 5:
        return {random_text(rng): random_value(rng, depth + 1) for _ in range(rng.randrange(3))}
    lookalike = rng.choice(["1", "true", "None", "[]", '"a"'])
    return [random_text(rng), lookalike, rng.choice(NUMBERS), rng.choice([True, False, None])][kind]


def random_call(rng, name):
    keys = rng.sample(["path", "z", "a b", "é", '"'], rng.randrange(4))
    return {"name": name, "arguments": {key: random_value(rng) for key in keys}}


def random_message(rng, role):
    message = {"role": role, "content": random_text(rng)}
    if role == "user" and rng.random() < 0.2:
        message["content"] = f"<tool_response>{message['content']}</tool_response>"
    if role == "assistant" and rng.random() < 0.6:
        message["reasoning_content"] = random_text(rng)
    if role == "assistant":
        calls = [random_call(rng, rng.choice("fg")) for _ in range(rng.randrange(3))]
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    return message


def test_rendering_equals_transformers(api, reference):
    rng = random.Random(0)
    for _ in range(400):
        roles = ["system"] * rng.randrange(2) + ["user"]
        roles += rng.choices(["user", "assistant", "assistant", "tool"], k=rng.randrange(7))
        messages = [random_message(rng, role) for role in roles]
        messages[roles.index("user")]["content"] += "?"
        functions = [{"name": name, "parameters": random_value(rng)} for name in "gf"[: rng.randrange(3)]]
        tools = [{"type": "function", "function": function} for function in functions]
        switches = {key: rng.choice([None, True, False]) for key in ["enable_thinking", "preserve_thinking"]}
        switches["reasoning_effort"] = rng.choice([None, "low", "medium", "xhigh"])
        prompt = rng.random() < 0.7
        given = {key: value for key, value in switches.items() if value is not None}
        expected = reference(messages, tools=tools or None, add_generation_prompt=prompt, **given)
        calls = [
            (
                i,
                call["function"]["name"],
                json.dumps(call["function"]["arguments"], indent=rng.choice([None, 1])),
            )
            for i, message in enumerate(messages)
            for call in message.get("tool_calls", [])
        ]
        plain = [(m["role"], m["content"], m.get("reasoning_content")) for m in messages]
        found = api.render(plain, *switches.values(), prompt, tools=map_json(tools), calls=calls)
        assert found == (expected, prompt and expected.endswith("<think>\n")), messages


def map_json(values):
    return [json.dumps(value) for value in values]


def test_a_reply_that_the_template_writes_is_read_back(api, reference):
    rng = random.Random(1)
    question = [{"role": "user", "content": "Q"}]
    start = reference(question, add_generation_prompt=True, enable_thinking=True)
    for _ in range(200):
        calls = [random_call(rng, f"f{i}") for i in range(rng.randrange(3))]
        tools = [{"name": "other"}]
        for call in calls:
            kinds = {
                key: {"type": TYPES.get(type(value), "null")} for key, value in call["arguments"].items()
            }
            tools.append({"name": call["name"], "parameters": {"properties": kinds}})
        answer = rng.choice(["", "a <b>\n\n<tool_call> c"])
        reply = {"role": "assistant", "content": answer, "reasoning_content": "Hm <", "tool_calls": calls}
        text = reference([*question, reply]).removeprefix(start).removesuffix("<|im_end|>\n").encode()
        cuts = sorted(rng.choices(range(len(text)), k=rng.randrange(40)))
        pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        parts = api.parse(pieces, map_json(tools), in_reasoning=start.endswith("<think>\n"))
        expected = [("reasoning", "", "Hm <\n")] + [("answer", "", answer)] * bool(answer)
        expected += [("call", c["name"], json.dumps(c["arguments"], ensure_ascii=False)) for c in calls]
        assert parts == expected, text


@pytest.mark.parametrize(
    ("tools", "words"),
    [
        ({"tools": ["{"]}, "definition of tool 0 must be a JSON object: "),
        ({"tools": ["[]"]}, "definition of tool 0 must be a JSON object"),
        ({"tools": ['{"name": "a>b"}']}, "tool 0 needs a name"),
        ({"tools": map_json([{"name": "a" * 256}, {"name": "a" * 257}])}, "tool 1 needs a name of 1 to 256"),
        ({"tools": ['{"name": "f"}'] * 2}, "two tools are named 'f'"),
        ({"tools": ['{"name": "f"}'], "must_call": "g"}, "'g' must be called"),
        ({"must_call": ""}, "there is none"),
        ({"calls": [(0, "f", None)]}, "messages[0], which is no assistant message"),
        ({"calls": [(9, "f", None)]}, "messages[9], which is no assistant message"),
        ({"calls": [(2, "f", None), (1, "f", None)]}, "call 1 belongs to an earlier message"),
        ({"calls": [(1, None, None)]}, "call 0 needs a name"),
        ({"calls": [(1, "f", "1")]}, "arguments of call 0 must be a JSON object"),
    ],
)
def test_bad_tools_are_refused(api, directory, tools, words):
    (directory / "chat_template.jinja").write_text(vocabulary.TEMPLATES["qwen3.5"])
    api.open(directory)
    with pytest.raises(ValueError) as caught:
        api.render([*QUERY, ("assistant", "A"), ("assistant", "A")], **tools)
    assert caught.value.args[0] == ARGUMENT and words in caught.value.args[1]


def test_a_template_without_tools_says_so(api, directory):
    marker = "You are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>"
    (directory / "chat_template.jinja").write_text(marker)
    api.open(directory)
    with pytest.raises(ValueError, match="has no tools") as caught:
        api.render(QUERY, tools=['{"name": "f"}'])
    assert caught.value.args[0] == UNSUPPORTED


def test_a_required_call_changes_only_the_end_of_the_prompt(api, directory):
    (directory / "chat_template.jinja").write_text(vocabulary.TEMPLATES["qwen3.8"])
    api.open(directory)
    free, _ = api.render(QUERY, tools=['{"name": "f"}'])
    forced = api.render(QUERY, tools=['{"name": "f"}'], must_call="f")
    assert forced == (free + "\n</think>\n\n<tool_call>\n<function=f>\n", False)
