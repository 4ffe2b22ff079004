"""The OpenAI routes, through the `openai` package, and the small routes."""

import json
import random
import re
import shutil

import numpy as np
import openai
import pytest
import safetensors.numpy
import vocabulary
from models import N_VOCAB, edit_json, random_ids
from serving import END_THINK, IM_END, THINK, TINY, join_chunks, serve

# The package calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def server():
    with serve(*TINY, "--context", 384) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=server.url + "/v1", api_key="unused", max_retries=0) as opened:
        yield opened


def only(*tokens):
    """A logit_bias under which just these are drawn. A string stands for its bytes."""
    return {str(i): 100 for token in tokens for i in (token.encode() if isinstance(token, str) else [token])}


def decode(ids):
    tags = {THINK: b"<think>", END_THINK: b"</think>"}
    return b"".join(tags.get(i) or bytes([i]) for i in ids).decode(errors="replace")


def rendered(server, messages, **fields):
    reply = server.call(CHAT, {"messages": messages, "max_tokens": 0, "return_token_ids": True, **fields})
    return server.call("/detokenize", {"tokens": reply["choices"][0]["prompt_token_ids"]})["prompt"]


def test_completion_equals_the_command_line(idem, client):
    sampling = [
        "--seed",
        5,
        "--temperature",
        1,
        "--top-p",
        1,
        "--top-k",
        0,
        "--max-tokens",
        16,
        "--ignore-eos",
    ]
    expected = json.loads(idem("run", *TINY, "--device", "cpu", "--raw", "--json", *sampling, "Hi").stdout)
    reply = client.completions.create(
        model="any",
        prompt="Hi",
        seed=5,
        logprobs=0,
        extra_body={"return_token_ids": True, "ignore_eos": True},
    )
    (choice,) = reply.choices
    assert (choice.text, choice.token_ids) == (expected["text"], expected["ids"])
    assert choice.logprobs.token_logprobs == expected["logprobs"]
    assert (choice.prompt_token_ids, choice.finish_reason) == (expected["prompt_ids"], "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (2, 16, 18)
    assert reply.system_fingerprint in idem("info", *TINY, "--device", "cpu").stdout.split()
    assert [model.id for model in client.models.list()] == [reply.model]


def test_echo_as_the_evaluation_harness_asks(idem, client):
    prompts = [list("é€ and\0".encode()) + [973, 973], [7]]
    lines = "".join(json.dumps(ids) + "\n" for ids in prompts)
    scored = idem("score", *TINY, "--device", "cpu", stdin=lines).stdout.splitlines()
    fields = {"echo": True, "logprobs": 64, "temperature": 0, "logit_bias": only(IM_END)}
    reply = client.completions.create(model="any", prompt=prompts, max_tokens=1, **fields)
    for index, (choice, ids, line) in enumerate(zip(reply.choices, prompts, scored, strict=True)):
        found = choice.logprobs
        assert (choice.index, choice.finish_reason) == (index, "stop")
        assert found.token_logprobs[:-1] == json.loads(line)["logprobs"]
        assert found.tokens[-1] == "<|im_end|>" and found.top_logprobs[0] is None
        assert len(found.tokens) == len(found.top_logprobs) == len(found.text_offset) == len(ids) + 1
        # Partial characters and ids that are spelled alike each keep a key of their own.
        assert all(len(top) >= 64 for top in found.top_logprobs[1:])
        assert all(
            p in top.values() for p, top in zip(found.token_logprobs[1:], found.top_logprobs[1:], strict=True)
        )
    first = reply.choices[0]
    assert first.text == "é€ and\0ll"
    assert first.logprobs.tokens[:2] == ["bytes:\\xc3", "bytes:\\xa9"]
    assert first.logprobs.text_offset == [0, 0, 1, 1, 1, 2, 3, 4, 5, 6, 7, 8, 9]

    (alone,) = client.completions.create(model="any", prompt=prompts[0], max_tokens=0, **fields).choices
    assert (alone.text, alone.logprobs.token_logprobs) == (first.text, first.logprobs.token_logprobs[:-1])
    (greedy,) = client.completions.create(model="any", prompt="Hi", logprobs=1, temperature=0).choices
    assert greedy.logprobs.token_logprobs == [max(top.values()) for top in greedy.logprobs.top_logprobs]


def test_seeds_and_choices(server):
    first, second = (server.complete(["a", "b"], n=2) for _ in range(2))
    assert first["seed"] != second["seed"] and first["choices"] != second["choices"]
    assert server.complete(["a", "b"], n=2, seed=first["seed"])["choices"] == first["choices"]
    texts = [choice["text"] for choice in first["choices"]]
    assert len(set(texts)) == 4 and first["usage"]["prompt_tokens"] == 2
    assert server.complete("b", seed=first["seed"])["choices"][0]["text"] == texts[2]
    greedy = server.complete("a", temperature=0)["choices"]
    assert server.complete("a", top_p=0)["choices"] == server.complete("a", top_k=1)["choices"] == greedy


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_penalties_and_ignore_eos(server, penalty):
    fields = {
        "logit_bias": only("abcdefg", IM_END),
        "temperature": 0,
        "return_token_ids": True,
        "ignore_eos": True,
    }
    plain, penalized = (server.complete("a", **fields, **{penalty: value})["choices"][0] for value in (-2, 2))
    assert len(penalized["token_ids"]) == 16
    assert len(set(plain["token_ids"])) < len(set(penalized["token_ids"]))


def test_stop_strings_and_streams_on_random_text(server):
    rng = random.Random(0)
    n_stopped = 0
    for seed in range(20):
        fields = {"seed": seed, "max_tokens": 24, "temperature": 5, "logit_bias": only("abé"), "n": 2}
        fields |= {"return_token_ids": True, "logprobs": rng.choice([None, 0, 2]), "echo": rng.random() < 0.5}
        free = server.complete("ab", **fields)["choices"]
        stops = fields["stop"] = ["".join(rng.choices("abé", k=rng.randint(1, 4))) for _ in range(2)]
        reply = server.complete("ab", **fields)
        for choice, ids in zip(reply["choices"], (c["token_ids"] for c in free), strict=True):
            n = next((n for n in range(25) if any(stop in decode(ids[:n]) for stop in stops)), None)
            text = decode(ids[:n])
            text = text[: min((text.find(stop) for stop in stops if stop in text), default=None)]
            assert (choice["text"], choice["token_ids"]) == ("ab" * fields["echo"] + text, ids[:n])
            assert choice["finish_reason"] == ("stop" if n else "length")
            n_stopped += bool(n)
        chunks = server.complete("ab", **fields, stream=True, stream_options={"include_usage": True})
        assert join_chunks(chunks) == reply["choices"]
        assert chunks[-1]["usage"]["total_tokens"] == reply["usage"]["total_tokens"]
    assert 5 < n_stopped < 35


def test_streamed_completion(client):
    fields = {"model": "any", "prompt": "Hi", "seed": 1, "max_tokens": 30}
    text = "".join(chunk.choices[0].text for chunk in client.completions.create(**fields, stream=True))
    assert text == client.completions.create(**fields).choices[0].text != ""


def test_chat_with_reasoning(client):
    n_split = 0
    for seed in range(12):
        thinks = seed % 2 == 0
        fields = {"model": "any", "messages": HELLO, "seed": seed, "max_completion_tokens": 20, "n": 2}
        fields |= {"temperature": 5, "logprobs": True, "top_logprobs": 2}
        fields["logit_bias"] = only("a\né", THINK, END_THINK)
        fields["extra_body"] = {"return_token_ids": True, "chat_template_kwargs": {"enable_thinking": thinks}}
        reply = client.chat.completions.create(**fields)
        for choice in reply.choices:
            ids, reasoning = choice.token_ids, ""
            answer = decode(ids)
            answer = answer if thinks else re.sub(r"^(\n*</think>\n*)+", "", answer)  # closed twice
            if thinks or re.match(r"\n*<think>", answer):
                reasoning, _, answer = answer.partition("</think>")
                reasoning = re.sub(r"^(\n*<think>\n*)+", "", reasoning)
                answer = re.sub(r"^\n*(</think>\n*)*", "", answer)
            assert (getattr(choice.message, "reasoning_content", ""), choice.message.content) == (
                reasoning,
                answer,
            )
            assert bytes(b for token in choice.logprobs.content for b in token.bytes).decode(
                errors="replace"
            ) == decode(ids)
            assert {len(token.top_logprobs) for token in choice.logprobs.content} == {2}
            n_split += bool(reasoning and answer)
        *chunks, last = client.chat.completions.create(
            **fields, stream=True, stream_options={"include_usage": True}
        )
        assert join_chunks(chunk.to_dict() for chunk in chunks) == reply.to_dict()["choices"]
        assert (last.choices, last.usage.completion_tokens) == ([], 40)
    assert n_split > 5


def test_the_packages_own_stream_reader(client):
    fields = {
        "model": "any",
        "messages": HELLO,
        "seed": 3,
        "n": 3,
        "temperature": 5,
        "logit_bias": only("abcd", IM_END),
    }
    with client.chat.completions.stream(**fields) as stream:
        streamed = stream.get_final_completion()
    whole = client.chat.completions.create(**fields)
    assert [(c.message.role, c.message.content, c.finish_reason) for c in streamed.choices] == [
        ("assistant", c.message.content, "stop") for c in whole.choices
    ]


def test_messages_are_rendered_for_the_cache(server):
    def parts(*texts):
        return [{"type": "text", "text": text} for text in texts]

    messages = [
        {"role": "system", "content": parts("x-anthropic-billing-header: cch=1f;", "Be ", "brief.")},
        {"role": "developer", "content": "Be kind."},
        {"role": "user", "content": "x-anthropic-billing-header: what is it?"},
        {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": []},
        {"role": "system", "content": "Later."},
    ]
    assert rendered(server, messages, reasoning_effort="high") == (
        "<|im_start|>system\nBe brief.\n\nBe kind.<|im_end|>\n"
        "<|im_start|>user\nx-anthropic-billing-header: what is it?<|im_end|>\n"
        "<|im_start|>assistant\n<think>\nHm.\n</think>\n\n<|im_end|>\n"
        "<|im_start|>system\nLater.<|im_end|>\n<|im_start|>assistant\n<think>\n"
    )
    assert rendered(server, HELLO, reasoning_effort="none").endswith("<think>\n\n</think>\n\n")
    assert rendered(server, HELLO, add_generation_prompt=False).endswith("Hello<|im_end|>\n")


@pytest.mark.parametrize("stream", [False, True])
def test_context(client, stream):
    with pytest.raises(openai.BadRequestError, match="384 tokens > 383 maximum") as caught:
        client.completions.create(model="any", prompt="a" * 384, stream=stream)
    assert caught.value.code == "context_length_exceeded"
    reply = client.completions.create(model="any", prompt="a" * 380, max_tokens=2**40, logit_bias=only("a"))
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("aaaa", "length")


def test_cache_is_reported_and_salted(server):
    def n_cached(**fields):
        return server.complete("x" * 300, max_tokens=1, **fields)["usage"]["prompt_tokens_details"][
            "cached_tokens"
        ]

    assert n_cached(cache_salt="a") == 0
    reused = n_cached(cache_salt="a")
    assert reused >= 300 - 64
    line = server.log()[-1]
    assert (line["status"], line["reused"], line["read"], line["generated"]) == (200, reused, 300 - reused, 1)
    assert n_cached(cache_salt="b") == 0


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [{"type": "function"}]}, "'tools[0].function.name'"),
        ({"tool_choice": "required"}, "a tool must be called, but there is none"),
        ({"response_format": {"type": "yaml"}}, "'response_format.type' is 'yaml'"),
        ({"typical_p": 0.5}, "'typical_p' is not supported"),
        ({"messages": IMAGE}, "'messages[0].content[0].type' is 'image_url'"),
        ({"messages": [*HELLO, {"role": "robot", "content": ""}]}, "'messages[1].role'"),
        ({"messages": ["a"]}, "'messages[0]'"),
        ({"messages": []}, "'messages'"),
        ({"temperature": "1"}, "'temperature'"),
        ({"top_p": 1.5}, "'top_p'"),
        ({"max_tokens": -2}, "'max_tokens'"),
        ({"seed": 1.5}, "'seed'"),
        ({"stream": "true"}, "'stream'"),
        ({"stop": ["a", ""]}, "'stop'"),
        ({"top_logprobs": 2}, "'logprobs'"),
        ({"reasoning_effort": "much"}, "'reasoning_effort'"),
        ({"logit_bias": {"1000": 1}}, "'logit_bias'"),
        ({"logit_bias": {"1x": 1}}, "'logit_bias'"),
        ({"logit_bias": {"1": 101}}, "'logit_bias.1'"),
        ({"prompt": ""}, "'prompt' is empty"),
        ({"prompt": None}, "'prompt' must be"),
        ({"prompt": [[1], [2, 1000]]}, "'prompt[1][1]'"),
        ({"prompt": [1, "a"]}, "'prompt[1]'"),
        ({"prompt": "a", "suffix": "b"}, "'suffix' is not supported"),
    ],
)
def test_bad_fields_are_named(server, fields, named):
    assert named in server.refusal(
        400, "/v1/completions" if "prompt" in fields else CHAT, {"messages": HELLO, **fields}
    )


def test_fields_that_ask_for_nothing_pass(server):
    fields = {"messages": HELLO, "seed": 1, "max_tokens": 4}
    idle = {
        "tools": [],
        "tool_choice": "auto",
        "response_format": {"type": "text"},
        "repetition_penalty": 1.0,
    }
    idle |= {"min_p": 0, "stop": None, "modalities": ["text"], "n": 1.0, "user": "me", "unheard_of": {"a": 1}}
    idle["skip_special_tokens"] = True  # routers add it
    with_mark = b"\xef\xbb\xbf" + json.dumps(fields | idle).encode()
    assert server.call(CHAT, with_mark)["choices"] == server.call(CHAT, fields)["choices"]


@pytest.mark.parametrize("form", ["directory", "gguf"])
def test_tokenizer_routes(models, tmp_path, form):
    model = models("qwen3_5")
    if form == "gguf":
        contents = model.to_gguf()
        contents.keys["tokenizer.ggml.padding_token_id"] = model.tokenizer.token_to_id("<|endoftext|>")
        path = contents.write(tmp_path / "model.gguf")
    else:
        path = shutil.copytree(model.directory, tmp_path / "model")
        edit_json(path / "tokenizer_config.json", pad_token={"content": "<|endoftext|>"})
    text = vocabulary.random_text(random.Random(0), 200)
    with serve("-m", path) as server:
        ids = server.call("/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"]
        assert ids == model.tokenizer.encode(text).ids
        assert server.call("/detokenize", {"tokens": ids})["prompt"] == model.tokenizer.decode(ids)
        assert "'tokens[1]'" in server.refusal(400, "/detokenize", {"tokens": [0, N_VOCAB]})
        assert server.call("/tokenizer_info") == {
            "eos_token": "<|im_end|>",
            "bos_token": None,
            "pad_token": "<|endoftext|>",
            "chat_template": vocabulary.TEMPLATES["qwen3.5-small"],
        }


def test_a_nan_fails_only_its_request_even_without_a_tokenizer(models, tmp_path):
    path = shutil.copytree(models("qwen3_5").directory, tmp_path / "model")
    (path / "tokenizer.json").unlink()
    weights = safetensors.numpy.load_file(path / "model.safetensors")
    weights["model.embed_tokens.weight"][7] = np.nan
    safetensors.numpy.save_file(weights, path / "model.safetensors")
    prefix = [i for i in random_ids(150) if i != 7]
    fields = {"seed": 1, "max_tokens": 100, "logprobs": 0, "ignore_eos": True, "logit_bias": {"7": -100}}
    with serve("-m", path, "--no-cache") as server:
        expected = server.complete(prefix, **fields)["choices"]
    with serve("-m", path) as server, openai.OpenAI(base_url=server.url + "/v1", api_key="unused") as client:
        beside = client.completions.create(model="any", prompt=prefix, stream=True, extra_body=fields)
        for stream in (False, True):
            body = {"prompt": [prefix, [*prefix, 7]], "max_tokens": 1, "stream": stream, "echo": False}
            status, data = server.fetch("/v1/completions", body)
            assert b"not finite" in data and b"[DONE]" not in data and (status == 500 or stream)
        with pytest.raises(openai.APIError, match="not finite"):
            list(client.completions.create(model="any", prompt=prefix, logit_bias=only(7), stream=True))
        assert join_chunks(chunk.to_dict() for chunk in beside) == expected
        assert server.complete(prefix, **fields)["choices"] == expected
        assert server.call("/health") == {"status": "ok"}
        for route, body in [
            ("/v1/completions", {"prompt": "a"}),
            ("/v1/rerank", {"query": "", "documents": []}),
        ]:
            assert "no tokenizer" in server.refusal(400, route, body)
