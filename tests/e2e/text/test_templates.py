"""Real chat templates against transformers. IDEM_TEMPLATES may name a folder of further Qwen ones."""

import contextlib
import os
import random
from pathlib import Path

import conversations
import pytest
import scripted
import vocabulary
from conftest import BUILD
from text_api import ARGUMENT, UNSUPPORTED, TextApi

ALL = sorted(vocabulary.TEMPLATE_FOLDER.glob("*.jinja"))
QWENS = [path for path in ALL if path.name.startswith("qwen")]
OTHERS = [path for path in ALL if path not in QWENS]
BOS = {"bos_token": "<s>"}
if folder := os.environ.get("IDEM_TEMPLATES"):
    QWENS += sorted(Path(folder).glob("*.jinja"))


@pytest.fixture(scope="module")
def api():
    with contextlib.closing(TextApi(BUILD / "libidem.so")) as opened:
        yield opened


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return scripted.write_model(tmp_path_factory.mktemp("model"), ["Hello"]).directory


@pytest.fixture(scope="module")
def tokenizer(directory):
    import transformers

    return transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(directory / "tokenizer.json"), eos_token="<|im_end|>"
    )


class Reference:
    """A template as transformers applies it, or None if it fails. idem refuses tools that it would drop."""

    def __init__(self, tokenizer, source):
        self.tokenizer, self.source, self.wants_parts = tokenizer, source, False
        query = [{"role": "user", "content": "Marco"}]
        self.wants_parts = "Marco" not in (self(query) or "")
        function = {"name": "polo", "description": "D", "parameters": {"type": "object", "properties": {}}}
        self.has_tools = "polo" in (self(query, tools=[{"type": "function", "function": function}]) or "")
        call = {"id": "call00000", "type": "function", "function": {"name": "polo", "arguments": {}}}
        reply = {"role": "assistant", "content": "", "tool_calls": [call]}
        self.has_calls = self.has_tools and "polo" in (self([*query, reply]) or "polo")

    def __call__(self, messages, **options):
        if self.wants_parts:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        try:
            return self.tokenizer.apply_chat_template(
                messages, chat_template=self.source, tokenize=False, **BOS, **options
            )
        except Exception:
            return None


def compare(api, directory, tokenizer, path, n_conversations):
    """Asserts that both render alike, or both refuse. Returns how many conversations were rendered."""
    source = path.read_text("utf-8")
    (directory / "chat_template.jinja").write_text(source, "utf-8")
    api.open(directory)
    api.dialect()
    reference, rng, n_rendered = Reference(tokenizer, source), random.Random(path.name), 0
    for _ in range(n_conversations):
        messages = conversations.random_messages(rng, reference.has_calls)
        tools = conversations.random_tools(rng) if reference.has_tools else []
        switches = {key: rng.choice([None, True, False]) for key in ["enable_thinking", "preserve_thinking"]}
        switches["reasoning_effort"] = rng.choice([None, None, "low", "medium", "high", "xhigh"])
        kwargs = rng.choice([{}, {"add_vision_id": True}, {"clear_thinking": False}])
        prompt = rng.random() < 0.7
        given = {key: value for key, value in switches.items() if value is not None} | kwargs
        expected = reference(messages, tools=tools or None, add_generation_prompt=prompt, **given)
        plain, fields = conversations.for_idem(messages, tools)
        try:
            found, in_reasoning = api.render(plain, *switches.values(), prompt, kwargs | BOS, **fields)
        except ValueError as error:
            if error.args[0] != ARGUMENT:
                raise
            assert expected is None, (path.name, error, messages, tools)
            continue
        assert found == expected, (path.name, messages, tools, given)
        assert in_reasoning == (prompt and expected.rstrip().endswith("<think>")), path.name
        n_rendered += 1
    return n_rendered


@pytest.mark.parametrize("path", QWENS, ids=lambda path: path.stem)
def test_qwen_equals_transformers(api, directory, tokenizer, path):
    assert compare(api, directory, tokenizer, path, 100) > 50


@pytest.mark.parametrize(
    "source",
    [
        vocabulary.TEMPLATES["qwen3.6"].replace("# Tools", "# Gadgets"),
        vocabulary.TEMPLATES["qwen3.8"].replace("<|im_start|>assistant", "<|im_start|>butler"),
        "{# reasoning_effort #}" + vocabulary.TEMPLATES["qwen3.5"],
    ],
    ids=["heading", "role", "mention"],
)
def test_an_edited_template_is_not_taken_for_a_stock_one(api, directory, tokenizer, tmp_path, source):
    assert source not in vocabulary.TEMPLATES.values()
    (tmp_path / "edited.jinja").write_text(source, "utf-8")
    assert compare(api, directory, tokenizer, tmp_path / "edited.jinja", 30) > 10


def test_other_templates_equal_transformers_or_are_refused(api, directory, tokenizer):
    refused = {}
    for path in OTHERS:
        try:
            assert compare(api, directory, tokenizer, path, 30) >= 3, path.name
        except ValueError as error:
            assert error.args[0] == UNSUPPORTED
            refused[path.name] = error.args[1]
    print(f"{len(refused)} of {len(OTHERS)} are refused")
    assert [name for name, message in refused.items() if "'strftime_now'" not in message] == [], refused
    assert len(refused) <= len(OTHERS) / 10
