"""Tools in prompts and replies, under Qwen's own chat templates."""

import contextlib
import json
import random

import pytest
import scripted
import vocabulary
from conftest import BUILD
from conversations import TYPES, random_call
from text_api import ARGUMENT, UNSUPPORTED, TextApi

QUERY = [("user", "Q")]


@pytest.fixture(scope="module")
def api():
    with contextlib.closing(TextApi(BUILD / "libidem.so")) as opened:
        yield opened


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return scripted.write_model(tmp_path_factory.mktemp("model"), ["Hello"]).directory


@pytest.fixture(params=vocabulary.TEMPLATES.values(), ids=vocabulary.TEMPLATES)
def reference(request, api, directory):
    """Opens a model that has the template, and gives transformers' way to apply it."""
    import transformers

    (directory / "chat_template.jinja").write_text(request.param)
    api.open(directory)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(directory / "tokenizer.json"))
    tokenizer.chat_template = request.param
    return lambda messages, **options: tokenizer.apply_chat_template(messages, tokenize=False, **options)


def map_json(values):
    return [json.dumps(value) for value in values]


def test_a_reply_that_the_template_writes_is_read_back(api, reference):
    rng = random.Random(1)
    question = [{"role": "user", "content": "Q"}]
    start = reference(question, add_generation_prompt=True, enable_thinking=True)
    for _ in range(200):
        calls = [random_call(rng, f"f{i}") for i in range(rng.randrange(3))]
        if any(str(v).endswith("</parameter>") for call in calls for v in call["arguments"].values()):
            continue  # that may be a closing tag written twice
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
    (directory / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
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
