"""Structured output, on weights that know nothing of JSON, through the vendors' own packages."""

import concurrent.futures
import json
import re
import sys
import threading

import anthropic
import openai
import pytest
import schemas
import scripted
import vocabulary
from conftest import HAS_XGRAMMAR
from protocols import CHAT, MESSAGES, PATHS, RESPONSES
from schemas import Person, Pets, closed, validate
from serving import END_THINK, HYBRID, IM_END, TINY, join_chunks, serve

pytestmark = pytest.mark.skipif(not HAS_XGRAMMAR, reason="this build has no XGrammar")

ASK = [{"role": "user", "content": "Fill it in."}]
# Without these, a string would take hundreds of tokens, and hardly ever have an escape.
WILD = {"temperature": 1.5, "logit_bias": {str(ord('"')): 7, str(ord("\\")): 6, str(ord("@")): 3}}


@pytest.fixture(scope="module")
def server():
    with serve(*TINY, "--context", 16384) as started:
        yield started


class Clients:
    def __init__(self, server):
        self.openai = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)

    def answer(self, path, schema, **extra):
        """The text of a reply that has ended normally."""
        common = {"model": "any", "extra_body": WILD | extra}
        named = {"name": "form", "schema": schema}
        if path == CHAT:
            given = {"type": "json_schema", "json_schema": named}
            (choice,) = self.openai.chat.completions.create(
                messages=ASK, response_format=given, **common
            ).choices
            assert choice.finish_reason == "stop"
            return choice.message.content
        if path == RESPONSES:
            reply = self.openai.responses.create(
                input=ASK, text={"format": {"type": "json_schema", **named}}, **common
            )
            assert reply.status == "completed"
            return reply.output_text
        given = {"format": {"type": "json_schema", "schema": schema}}
        reply = self.anthropic.messages.create(messages=ASK, max_tokens=3000, output_config=given, **common)
        assert reply.stop_reason == "end_turn"
        return reply.content[-1].text


@pytest.fixture(scope="module")
def clients(server):
    return Clients(server)


def chat(server, **fields):
    return server.call(CHAT, {"messages": ASK, "seed": 1, **WILD, **fields})["choices"]


def texts(server, **fields):
    choices = chat(server, **fields)
    assert {choice["finish_reason"] for choice in choices} == {"stop"}
    return [choice["message"]["content"] for choice in choices]


# ---- Answers ----


@pytest.mark.parametrize(
    ("shape", "n_schemas", "n_each"), [(TINY, 24, 1), pytest.param(HYBRID, 100, 10, marks=pytest.mark.long)]
)
def test_replies_validate_and_equal_their_solitary_runs(shape, n_schemas, n_each):
    asked = [schema for schema in schemas.varied(n_schemas) for _ in range(n_each)]
    assert len({json.dumps(schema) for schema in asked}) == n_schemas
    with serve(*shape, "--context", 16384) as server, concurrent.futures.ThreadPoolExecutor(16) as pool:
        clients = Clients(server)

        def ask(index, **extra):
            return clients.answer(PATHS[index % 3], asked[index], seed=index, **extra)

        together = list(pool.map(ask, range(len(asked))))
        for text, schema in zip(together, asked, strict=True):
            validate(json.loads(text), schema)
        assert [ask(index, cache_salt=str(index)) for index in range(len(asked))] == together
    assert len(set(together)) > 0.8 * len(together)
    print(f"{len(together)} replies, {len(set(together))} different, {sum(map(len, together))} characters")


@pytest.mark.parametrize("model", [Person, schemas.Event])
def test_the_packages_parse_their_own_models(clients, model):
    common = {"model": "any", "extra_body": WILD | {"seed": 2}}
    completion = clients.openai.chat.completions.parse(messages=ASK, response_format=model, **common)
    assert isinstance(completion.choices[0].message.parsed, model)
    response = clients.openai.responses.parse(input=ASK, text_format=model, **common)
    assert response.output_parsed == completion.choices[0].message.parsed


def test_anthropics_package_parses(clients):
    """It moves bounds into descriptions, so only a model without any can be promised."""
    reply = clients.anthropic.messages.parse(
        model="any", messages=ASK, max_tokens=500, output_format=schemas.Dog, extra_body=WILD
    )
    assert reply.parsed_output.kind == "dog"


def test_every_spelling_of_a_schema_gives_the_same_reply(server):
    schema = Person.model_json_schema()
    spellings = [
        {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
        {"response_format": {"type": "json_object", "schema": schema}},
        {"structured_outputs": {"json": json.dumps(schema), "regex": None}},
        {"guided_json": schema},
        {"json_schema": schema, "grammar": ""},
    ]
    (text,) = {texts(server, **spelling)[0] for spelling in spellings}
    Person.model_validate_json(text)
    streamed = server.call(CHAT, {"messages": ASK, "seed": 1, "stream": True, **WILD, **spellings[0]})
    assert join_chunks(streamed)[0]["message"]["content"] == text
    Person.model_validate_json(server.complete("{", **WILD, **spellings[3])["choices"][0]["text"])


def test_any_object(server):
    for text in texts(server, response_format={"type": "json_object"}, n=8):
        assert isinstance(json.loads(text), dict)


@pytest.mark.parametrize(
    "pattern",
    [
        r"\d{2,4}(-|\.)[^\x00-\xff]?",
        r"^(?:ab|c)*?\n{2}$",
        r"(?!a)(?P<x>[a-c\]-]){3}",
        r"|x{,2}}",
        *schemas.PATTERNS,
    ],
)
def test_a_regular_expression(server, pattern):
    found = texts(server, structured_outputs={"regex": pattern}, n=8)
    assert [text for text in found if not re.fullmatch(pattern, text)] == []


def test_a_regular_expression_allows_all_of_its_texts(server):
    found = texts(server, guided_regex=r"(?!00)[01]{2}|\p{Zl}", n=48, temperature=50, logit_bias={})
    assert set(found) == {"01", "10", "11", "\u2028"}


@pytest.mark.parametrize(
    ("bounds", "wanted"),
    [
        ({"type": "integer", "exclusiveMinimum": -2, "maximum": 2.5}, {-1, 0, 1, 2}),
        ({"type": "integer", "minimum": 98, "exclusiveMaximum": 102}, {98, 99, 100, 101}),
        ({"multipleOf": 0.5, "minimum": -0.5, "exclusiveMaximum": 1.5}, {-0.5, 0, 0.5, 1}),
        ({"multipleOf": 150, "minimum": 1, "maximum": 500}, {150, 300, 450}),
        ({"type": "number", "minimum": 0.1, "maximum": 0.1}, {0.1}),
    ],
)
def test_bounds_allow_just_their_numbers(server, bounds, wanted):
    assert {json.loads(text) for text in texts(server, json_schema=bounds, n=48, temperature=50)} == wanted


def test_a_choice(server):
    choices = ["yes", "yes and no", ' "é" @1\n']
    assert set(texts(server, structured_outputs={"choice": choices}, n=32, temperature=50)) == set(choices)


def test_a_grammar_of_llama_cpp(server):
    grammar = (
        'root ::= Token ws "\\x41b" . # a "comment\nToken ::= [0-9]{2}\nws ::= | " " | ( "-"\n | "+" )\n'
    )
    for text in texts(server, grammar=grammar, n=8):
        assert re.fullmatch(r"\d\d[ +-]?Ab.", text, re.DOTALL)


def test_the_format_starts_after_the_reasoning(server):
    eager = {str(END_THINK): 6, str(IM_END): 12}
    for choice in chat(server, guided_choice=["yes", "no"], reasoning_effort="high", logit_bias=eager, n=4):
        assert choice["message"]["reasoning_content"]
        assert choice["message"]["content"] in ["yes", "no"]
    (choice,) = chat(server, guided_choice=["yes"], reasoning_effort="high", thinking_token_budget=3)
    assert choice["message"]["content"] == "yes"


def test_the_gap_after_the_reasoning_takes_nothing_from_the_answer(server):
    thinking = {"reasoning_effort": "high", "thinking_token_budget": 1}
    assert set(texts(server, guided_regex=r"\na|b\n", logit_bias={"10": 50}, n=4, **thinking)) == {"b\n"}
    assert "line break" in server.refusal(400, CHAT, {"messages": ASK, "guided_regex": r"\na", **thinking})
    assert texts(server, guided_regex=r"\na") == ["\na"]


def test_no_think_tag_is_taken_from_the_answer(server):
    for thinking in [{}, {"reasoning_effort": "high", "thinking_token_budget": 1}]:
        (text,) = texts(server, guided_regex=".{9}", logit_bias={str(END_THINK): 50}, **thinking)
        assert len(text) == 9
    assert "think tag" in server.refusal(500, CHAT, {"messages": ASK, "guided_regex": "</think>a"})
    assert server.complete("a", guided_regex="</think>a")["choices"][0]["text"] == "</think>a"
    assert texts(server, guided_regex=" <b>a</b>") == [" <b>a</b>"]


def test_bounds_beyond_64_bits_are_taken(server):
    schema = {"type": "integer", "minimum": 9223372036854775000, "maximum": 9223372036854776000}
    for text in texts(server, json_schema=schema, n=8):
        validate(json.loads(text), schema)


def test_only_a_whole_answer_ends_normally(server):
    asked = {"guided_regex": "ab,c[dx]"}
    for cut in [{"stop": ","}, {"max_tokens": 3}]:
        assert chat(server, **asked, **cut)[0]["finish_reason"] == "length"
    assert set(texts(server, **asked, stop_token_ids=[ord("x"), ord("!")], n=8)) <= {"ab,cd", "ab,cx"}
    assert (
        texts(server, guided_regex="1{0,20}", ignore_eos=True)
        == texts(server, guided_regex="1{0,20}", min_tokens=99)
        == ["1" * 20]
    )


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"type": "array", "items": {"type": "boolean"}, "minItems": 3, "uniqueItems": True}, "uniqueItems"),
        ({"oneOf": [{"type": "null"}, {"type": ["null"]}]}, "oneOf"),
    ],
)
def test_what_no_grammar_promises_is_checked(server, schema, keyword):
    assert f"breaks the schema's '{keyword}'" in server.refusal(
        500, CHAT, {"messages": ASK, "json_schema": schema}
    )


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        *[
            (
                {"json_schema": closed(a={keyword: {"type": "null"}})},
                f"'{keyword}' at #/properties/a is not supported",
            )
            for keyword in ["not", "if", "contains", "dependentSchemas", "unevaluatedProperties"]
        ],
        ({"json_schema": {"$ref": "other.json"}}, "'$ref' at # must point into this schema"),
        ({"json_schema": {"anyOf": [{"$ref": "#"}]}}, "in a circle"),
        ({"json_schema": closed(a={"$ref": "#"})}, "no reply can satisfy"),
        ({"json_schema": {"type": "integer", "minimum": 0.2, "maximum": 0.8}}, "no reply can satisfy"),
        ({"json_schema": {"const": 2**64 - 1}}, "'const' at # must hold no number beyond 64 bits"),
        ({"json_schema": {"enum": [{"a": [-(2**64)]}]}}, "'enum' at # must hold no number beyond 64 bits"),
        ({"json_schema": {"items": {"$id": "urn:a", "items": {"$ref": "#"}}}}, "under an inner '$id'"),
        ({"json_schema": {"type": "text"}}, "'type' at # must be"),
        ({"json_schema": {"minLength": -1}}, "'minLength' at # must be a count"),
        ({"json_schema": {"multipleOf": 3.14159}}, "'multipleOf' at #"),
        ({"json_schema": {"pattern": r"(a)\1"}}, "back-references are not supported"),
        ({"json_schema": {"minItems": 10**9}}, "too complex"),
        ({"guided_json": "{"}, "'guided_json': the schema is not JSON"),
        ({"guided_regex": "(a|b)*a(a|b){30}"}, "too complex"),
        ({"guided_regex": "(a"}, "a group is not closed"),
        ({"guided_regex": 1}, "'guided_regex' must be a string"),
        ({"guided_choice": []}, "one or more strings"),
        ({"grammar": 'root ::= "a"\n missing'}, "line 2"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "both give a format"),
        ({"response_format": {"type": "structural_tag"}}, "'structural_tag', which is not supported"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {}}},
            "'response_format.json_schema.schema'",
        ),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(server, fields, message):
    assert message in server.refusal(400, CHAT, {"messages": ASK, **fields})


@pytest.mark.long
def test_a_slow_grammar_fails_alone():
    """This grammar reads a text in very many ways, so each of its masks takes longer than the last."""
    rules = "".join(f"a{i} ::= [a-z] | a{i} a{i + 1} | a{i + 1} a{i} a{i + 1}\n" for i in range(300))
    slow = {"messages": ASK, "grammar": f'root ::= a0 "!"\n{rules}a300 ::= a0', "max_tokens": 4000}
    with serve(*TINY) as server, concurrent.futures.ThreadPoolExecutor() as pool:
        alone = texts(server, json_schema=Person.model_json_schema())
        failure = pool.submit(server.refusal, 400, CHAT, slow | {"logit_bias": {str(ord("!")): -100}})
        n_served = 0
        while not failure.done():
            assert texts(server, json_schema=Person.model_json_schema()) == alone
            n_served += 1
            threading.Event().wait(1)
        assert "the grammar is too slow" in failure.result()
        assert n_served > 1


# ---- Calls ----

TOOLS = {
    "write": {
        "type": "object",
        "properties": {
            "path": {"type": "string", "pattern": "^[a-z]+\\.txt$", "maxLength": 9},
            "text": {"type": "string", "minLength": 1, "maxLength": 30},
            "lines": {"type": ["integer", "null"], "minimum": 1},
            "append": {"type": "boolean"},
        },
        "required": ["path", "text"],
    },
    "adopt": Pets.model_json_schema(),
    "wait": None,
}
WRITTEN = {"path": "a.txt", "text": "<b>\n12 </p>", "append": True}
RECITALS = {
    "qwen3.6": scripted.call("write", **WRITTEN),
    "qwen3": f"<tool_call>\n{json.dumps({'name': 'write', 'arguments': WRITTEN})}\n</tool_call>",
}
WRONG = {
    "qwen3.6": scripted.call("wipe", all=1),
    "qwen3": '<tool_call>\n{"name": "wipe", "arguments": {}}\n</tool_call>',
}


@pytest.fixture(scope="module", params=RECITALS)
def reciter(request, tmp_path_factory):
    """It recites a sound call. At a high temperature it strays, in tokens that cross the tags."""
    replies = [f"I will.\n\n{RECITALS[request.param]}", f"No.\n{WRONG[request.param]}", "It is done."]
    directory = tmp_path_factory.mktemp("reciter")
    model = scripted.write_model(directory, replies, replies[2], vocabulary.TEMPLATES[request.param])
    with serve("-m", directory, "--context", 32768) as started:
        started.model, started.replies = model, replies
        yield started


def calls(server, strict, **fields):
    tools = [
        {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}
        for name, schema in TOOLS.items()
    ]
    asked = {
        "tools": tools,
        "reasoning_effort": "none",
        "logit_bias": {},
        "top_k": 0,
        "top_p": 1,
        "max_tokens": 600,
    }
    choices = chat(server, **(asked | fields))
    return [
        [
            (call["function"]["name"], json.loads(call["function"]["arguments"]))
            for call in choice["message"].get("tool_calls", [])
        ]
        for choice in choices
        if choice["finish_reason"] != "length"
    ]


def assert_sound(made):
    for name, arguments in made:
        validate(arguments, TOOLS[name] or {"maxProperties": 0})


def test_strict_tools_leave_a_sound_call_alone(reciter):
    assert (
        calls(reciter, True, temperature=0) == calls(reciter, False, temperature=0) == [[("write", WRITTEN)]]
    )


def test_strict_tools_allow_no_other_call(reciter):
    wrong = {"logit_bias": reciter.model.pick(reciter.replies[1]), "temperature": 1}
    assert calls(reciter, False, **wrong)[0][0][0] == "wipe"
    made = [call for choice in calls(reciter, True, n=8, **wrong) for call in choice]
    assert made
    assert_sound(made)


@pytest.mark.parametrize("strict", [True, False])
def test_forced_calls_are_sound(reciter, strict):
    choices = calls(reciter, strict, tool_choice="required", n=24, temperature=30)
    assert len(choices) > 16 and all(choices)
    assert {name for choice in choices for name, _ in choice} >= {"write", "adopt"}
    assert_sound(call for choice in choices for call in choice)
    for one in [
        {"tool_choice": {"function": {"name": "adopt"}}},
        {"tool_choice": "required", "parallel_tool_calls": False},
    ]:
        choices = calls(reciter, strict, n=8, temperature=30, **one)
        assert {len(choice) for choice in choices} == {1}
        assert_sound(choice[0] for choice in choices)


def test_a_tool_without_a_schema_takes_no_arguments(reciter):
    assert calls(reciter, True, tool_choice={"function": {"name": "wait"}}, temperature=0) == [[("wait", {})]]


def test_only_a_strict_tool_is_refused_for_its_schema(server):
    function = {"name": "f", "parameters": {"properties": {"a": {"if": {}}}}}
    asked = {"messages": ASK, "tool_choice": "required", "max_tokens": 4}
    server.call(CHAT, asked | {"tools": [{"function": function}]})
    message = server.refusal(400, CHAT, asked | {"tools": [{"function": function | {"strict": True}}]})
    assert "the schema of the tool 'f': 'if' at #/properties/a is not supported" in message


@pytest.mark.parametrize("opening", ["<function=f>", "<function name=f>", "<invoke name=f>"])
def test_a_bare_string_cannot_start_another_call(server, opening):
    schema = closed(a={"type": "string", "pattern": f"^(</invoke>{opening}</invoke>|plain)$"})
    tool = {"function": {"name": "f", "strict": True, "parameters": schema}}
    asked = {"tools": [tool], "tool_choice": {"function": {"name": "f"}}, "logit_bias": {str(ord("<")): 50}}
    (call,) = chat(server, **asked)[0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"a": "plain"}


def test_strict_calls_in_the_other_protocols(clients):
    common = {"model": "any", "extra_body": WILD | {"seed": 3, "parallel_tool_calls": False}}
    tool = openai.pydantic_function_tool(schemas.Cat)
    (choice,) = clients.openai.chat.completions.parse(
        messages=ASK, tools=[tool], tool_choice="required", **common
    ).choices
    assert isinstance(choice.message.tool_calls[0].function.parsed_arguments, schemas.Cat)
    response = clients.openai.responses.parse(input=ASK, tools=[tool], tool_choice="required", **common)
    assert isinstance(response.output[0].parsed_arguments, schemas.Cat)
    refused = {"name": "f", "strict": True, "description": "", "input_schema": {"contains": {}}}
    with pytest.raises(anthropic.BadRequestError, match="'contains' at # is not supported"):
        clients.anthropic.messages.create(messages=ASK, max_tokens=9, tools=[refused], **common)
    with pytest.raises(openai.BadRequestError, match="'contains' at # is not supported"):
        clients.openai.responses.create(
            input=ASK, tools=[refused | {"type": "function", "parameters": {"contains": {}}}], **common
        )


def test_anthropics_tool_runner_with_a_strict_tool_and_a_format(tmp_path):
    """Left to itself, the model would give the wrong types, and then the wrong kind."""
    seen = []

    @anthropic.beta_tool(strict=True)
    def feed(hungry: bool, bowls: int) -> str:
        """Feeds the dog."""
        seen.append((hungry, bowls))
        return "fed"

    replies = [scripted.call("feed", hungry="very", bowls="two"), '{"kind": "wolf", "good": 1}']
    with serve("-m", scripted.write_model(tmp_path, replies, replies[1]).directory) as server:
        runner = Clients(server).anthropic.beta.messages.tool_runner(
            model="any",
            messages=ASK,
            max_tokens=999,
            tools=[feed],
            output_format=schemas.Dog,
            max_iterations=3,
            extra_body={"seed": 1, "temperature": 1},
        )
        assert isinstance(runner.until_done().parsed_output, schemas.Dog)
    assert {(type(hungry), type(bowls)) for hungry, bowls in seen} == {(bool, int)}


def test_a_format_is_refused_for_a_reply_that_is_continued(server):
    body = {"messages": [*ASK, {"role": "assistant", "content": "{"}], "max_tokens": 9, "guided_regex": "a"}
    assert "cannot continue" in server.refusal(400, MESSAGES, body)


# ---- Other clients, and trained weights ----


@pytest.mark.long
@pytest.mark.skipif(sys.version_info < (3, 11), reason="LangChain needs Python 3.11")
@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain(server, method):
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI

    common = {"model": "any", "api_key": "none", "max_retries": 0, "max_tokens": 2000}
    for seed in range(5):
        chat_model = ChatOpenAI(base_url=f"{server.url}/v1", seed=seed, extra_body=WILD, **common)
        assert isinstance(chat_model.with_structured_output(Person, method=method).invoke("Who?"), Person)
    chat_model = ChatAnthropic(base_url=server.url, **common)
    assert isinstance(
        chat_model.with_structured_output(schemas.Dog, method=method).invoke("Who?"), schemas.Dog
    )


def test_a_trained_model_fills_in_a_form(idem, tmp_path):
    import huggingface_hub

    try:
        directory = huggingface_hub.snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            allow_patterns=["*config.json", "tokenizer.json", "model.safetensors"],
        )
    except OSError as error:
        pytest.skip(f"SmolLM2 cannot be downloaded: {type(error).__name__}")
    form = closed(
        name={"type": "string"}, age={"type": "integer"}, city={"enum": ["Oslo", "Lisbon", "Cairo"]}
    )
    (tmp_path / "form.json").write_text(json.dumps(form))
    prompt = "Maria is 34 years old and lives in Lisbon. Give her name, age and city as JSON."
    done = idem(
        "run",
        "-m",
        directory,
        "--device",
        "cpu",
        "--temperature",
        0,
        "--schema",
        tmp_path / "form.json",
        prompt,
    )
    assert json.loads(done.stdout) == {"name": "Maria", "age": 34, "city": "Lisbon"}
