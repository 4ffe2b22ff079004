"""The fields that clients of vLLM and llama.cpp send, in every protocol, and embeddings."""

import json
import shutil

import numpy as np
import openai
import pytest
from protocols import CHAT, MESSAGES, PATHS, RESPONSES, request
from serving import IM_END, TINY, serve
from tokenizers import Tokenizer, processors

COMPLETIONS, EMBEDDINGS = "/v1/completions", "/v1/embeddings"
ASK = [("user", "Hello")]
LETTERS = {str(ord(letter)): 30 for letter in "abcdef"}


@pytest.fixture(scope="module")
def server():
    with serve(*TINY, "--context", 400) as started:
        yield started


def ask(server, path, thinking=False, **fields):
    body = {"prompt": "Hello", "max_tokens": 12} if path == COMPLETIONS else request(path, ASK, max_tokens=12)
    return server.call(path, body | {"seed": 1, "enable_thinking": thinking, "logit_bias": LETTERS} | fields)


def parts(reply):
    """(reasoning, answer)"""
    if "choices" in reply:
        message = reply["choices"][0].get("message", {})
        return message.get("reasoning_content", ""), message.get("content", reply["choices"][0].get("text"))
    blocks = reply.get("content") or [part for item in reply.get("output", []) for part in item["content"]]
    texts = {block["type"]: block.get("text", block.get("thinking")) for block in blocks}
    return texts.get("thinking", texts.get("reasoning_text", "")), texts.get(
        "text", texts.get("output_text", "")
    )


def text(server, path, **fields):
    return parts(ask(server, path, **fields))[1]


@pytest.mark.parametrize("path", [COMPLETIONS, *PATHS])
def test_sampling_and_stopping(server, path):
    plain, greedy = text(server, path), text(server, path, temperature=0)
    assert len(plain) == 12 and text(server, path, min_p=1) == greedy != plain
    penalized = text(server, path, temperature=0, repetition_penalty=1.5)
    assert penalized == text(server, path, temperature=0, repeat_penalty=1.5, repeat_last_n=-1) != greedy
    assert text(server, path, temperature=0, repeat_penalty=1.5, repeat_last_n=0) == greedy
    assert text(server, path, stop_token_ids=[ord(plain[3])]) == plain[: plain.index(plain[3])]
    assert len(text(server, path, min_tokens=5, logit_bias=LETTERS | {str(IM_END): 100})) == 5
    assert text(server, path, n_predict=3) == plain[:3]
    assert set(text(server, path, logit_bias=[[ord("a"), 100], [ord("b"), False]])) == {"a"}


@pytest.mark.parametrize("path", [COMPLETIONS, *PATHS])
def test_minus_one_is_no_limit_and_a_fresh_seed(server, path):
    limit = "max_output_tokens" if path == RESPONSES else "max_tokens"
    assert len(text(server, path, **{limit: -1})) > 300
    assert ask(server, path, seed=-1)["seed"] != ask(server, path, seed=-1)["seed"]


@pytest.mark.parametrize("path", PATHS)
def test_a_budget_ends_the_reasoning(server, path):
    whole, nothing = parts(ask(server, path, True))
    assert (len(whole), nothing) == (12, "")
    spellings = [{"thinking_token_budget": 4}, {"reasoning_budget_tokens": 4}, {"thinking_budget_tokens": 4}]
    for spelling in spellings + [{"thinking": {"type": "enabled", "budget_tokens": 4}}] * (path == MESSAGES):
        body = request(path, ASK, max_tokens=12) | {"seed": 1, "logit_bias": LETTERS} | spelling
        reasoning, answer = parts(server.call(path, body))
        assert (reasoning.strip(), len(answer)) == (whole[:4], 4)
    assert parts(ask(server, path, True, reasoning_budget_tokens=-1)) == (whole, "")
    assert parts(ask(server, path, True, thinking_token_budget=0))[0].strip() == ""
    assert text(server, path, thinking_token_budget=1) == text(server, path)


@pytest.mark.parametrize("path", [COMPLETIONS, *PATHS])
def test_prompt_logprobs_equal_an_echo(server, path):
    reply = ask(server, path, prompt_logprobs=2)
    first, *entries = (reply["choices"][0] if path == COMPLETIONS else reply)["prompt_logprobs"]
    ids = list(b"Hello")
    if path != COMPLETIONS:
        ids = server.call(f"{path}/render", request(path, ASK) | {"enable_thinking": False})["token_ids"]
    echo = server.complete(ids, echo=True, logprobs=2, max_tokens=0)["choices"][0]["logprobs"]
    assert first is None
    assert [int(next(iter(entry))) for entry in entries] == ids[1:]
    assert [next(iter(entry.values()))["logprob"] for entry in entries] == echo["token_logprobs"][1:]
    for entry, top in zip(entries, echo["top_logprobs"][1:], strict=True):
        ranked = {item["rank"]: item["logprob"] for item in entry.values()}
        assert [ranked[1], ranked[2]] == list(top.values())[:2]
    assert parts(reply) == parts(ask(server, path))


def test_prompt_logprobs_leave_the_other_logprobs_alone(server):
    for path, fields in [(CHAT, {"logprobs": True, "top_logprobs": 1}), (COMPLETIONS, {"logprobs": 1})]:
        choices = [ask(server, path, **fields, **more)["choices"][0] for more in [{}, {"prompt_logprobs": 3}]]
        assert choices[0]["logprobs"] == choices[1]["logprobs"]


def test_reasoning_can_be_left_out(server):
    assert parts(ask(server, CHAT, True, include_reasoning=False)) == ("", "")


# Each field, a value that would change the reply, and one that would not.
FIELDS = {
    "mirostat": (2, 0),
    "dry_multiplier": (0.8, 0.0),
    "xtc_probability": (0.5, 0),
    "dynatemp_range": (1, 0),
    "top_n_sigma": (1.5, -1),
    "typical_p": (0.9, 1.0),
    "lora": ([{"id": 0, "scale": 1}], []),
    "samplers": (["temperature"], "edskypmxt"),
    "t_max_predict_ms": (100, -1),
    "reasoning_format": ("none", "auto"),
    "parse_tool_calls": (False, True),
    "bad_words": (["a"], []),
    "allowed_token_ids": ([1], None),
    "min_p": (1.5, 0),
    "repetition_penalty": (0, 1),
    "stop_token_ids": ([10**6], []),
    "thinking_token_budget": (-2, -1),
}


@pytest.mark.parametrize("path", [COMPLETIONS, *PATHS])
def test_a_field_that_is_not_honoured_is_refused_by_name(server, path):
    body = {"prompt": "a"} if path == COMPLETIONS else request(path, ASK)
    for name, (value, _) in FIELDS.items():
        assert f"'{name}" in server.refusal(400, path, body | {name: value})
    assert "'repeat_last_n'" in server.refusal(400, path, body | {"repeat_last_n": 64, "repeat_penalty": 1.1})
    assert "'prompt_logprobs'" in server.refusal(400, path, body | {"prompt_logprobs": 1, "stream": True})
    neutral = {name: value for name, (_, value) in FIELDS.items()} | {"repeat_last_n": 64, "mirostat_tau": 5}
    assert text(server, path, **neutral) == text(server, path)


def test_the_models_penalty_is_the_default_of_chats_and_of_the_command_line(idem, models, tmp_path):
    directory = shutil.copytree(models("qwen3_5").directory, tmp_path / "model")
    (directory / "generation_config.json").write_text('{"repetition_penalty": 20}')
    body = {
        "messages": [{"role": "user", "content": "a"}],
        "max_tokens": 40,
        "temperature": 0,
        "return_token_ids": True,
    }
    flags = [
        "-m",
        directory,
        "--device",
        "cpu",
        "--threads",
        1,
        "--max-tokens",
        40,
        "--temperature",
        0,
        "--json",
        "a",
    ]
    with serve("-m", directory) as server:
        default, same, none = (
            server.call(CHAT, body | more)["choices"][0]["token_ids"]
            for more in [{}, {"repetition_penalty": 20}, {"repetition_penalty": 1}]
        )
    assert default == same != none
    assert json.loads(idem("run", *flags).stdout)["ids"] == default
    assert json.loads(idem("run", "--repetition-penalty", 1, *flags).stdout)["ids"] == none


# ---- Embeddings ----


def test_embeddings_are_the_last_hidden_rows(models):
    import torch

    model = models("qwen3_5")
    inputs = [[5, 6, 7], list(range(1, 200)), [9]]
    with serve("-m", model.directory, "--math", "f32") as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        reply = client.embeddings.create(model="any", input=inputs)  # it asks for base64
        as_floats = server.call(EMBEDDINGS, {"input": inputs[1], "cache_salt": "alone"})
        short = client.embeddings.create(model="any", input=inputs[0], dimensions=8).data[0].embedding
        ids = server.call("/tokenize", {"prompt": "the fox"})["tokens"]
        assert client.embeddings.create(model="any", input="the fox") == client.embeddings.create(
            model="any", input=ids
        )
    assert (reply.usage.prompt_tokens, [item.index for item in reply.data]) == (203, [0, 1, 2])
    assert np.array_equal(np.float32(as_floats["data"][0]["embedding"]), np.float32(reply.data[1].embedding))
    for ids, item in zip(inputs, reply.data, strict=True):
        with torch.no_grad():
            row = model.network().model(torch.tensor([ids])).last_hidden_state[0, -1].numpy()
        np.testing.assert_allclose(item.embedding, row / np.linalg.norm(row), atol=1e-5)
    first = np.array(reply.data[0].embedding[:8])
    np.testing.assert_allclose(short, first / np.linalg.norm(first), atol=1e-6)


def test_an_embedding_models_closing_token_ends_each_text(models, tmp_path):
    directory = shutil.copytree(models("qwen3_5").directory, tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    closing = ("<|endoftext|>", tokenizer.token_to_id("<|endoftext|>"))
    template = processors.TemplateProcessing(single="$A <|endoftext|>", special_tokens=[closing])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    tokenizer.save(str(directory / "tokenizer.json"))
    ids = tokenizer.encode("the fox").ids
    with serve("-m", directory) as server:
        assert server.call(EMBEDDINGS, {"input": "the fox"}) == server.call(EMBEDDINGS, {"input": ids})
        bare = server.call(EMBEDDINGS, {"input": "the fox", "add_special_tokens": False})
        assert bare == server.call(EMBEDDINGS, {"input": ids[:-1]})


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"input": ""}, "'input' is empty"),
        ({"input": ["a", 1.5]}, "'input[1]'"),
        ({"input": "a" * 401}, "prompt is too long"),
        ({"input": "a", "dimensions": 10**6}, "'dimensions'"),
        ({"input": "a", "encoding_format": "bytes"}, "'encoding_format'"),
    ],
)
def test_bad_inputs_for_embeddings(server, fields, named):
    assert named in server.refusal(400, EMBEDDINGS, fields)
