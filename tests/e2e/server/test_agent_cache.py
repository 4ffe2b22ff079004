"""A coding agent's session, replayed against a hybrid model: how many tokens does the server read?"""

import os
import random

import protocols
import pytest
import vocabulary
from models import Model
from protocols import CHAT, MESSAGES, RESPONSES
from serving import serve

N_TURNS = 30
TOOLS = {"read": {"type": "object", "properties": {"path": {"type": "string"}}}, "list": {"type": "object"}}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    small = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "head_dim": 128}
    small |= {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 16384}
    small |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
    return Model(tmp_path_factory.mktemp("model"), "qwen3_5", **small).directory


def session():
    """Yields (conversation, tools, is it a side request?). The replies are recorded ones, not the model's."""
    rng = random.Random(0)

    def words(n):
        return " ".join(rng.choices(["the", "quick", "brown", "fox", "2024", "a"], k=n))

    def stamp():
        return ("system", f"x-anthropic-billing-header: cc_version=2.1; cch={rng.getrandbits(20):05x};")

    turns = [("system", words(100)), ("user", words(20))]
    for turn in range(N_TURNS):
        yield [stamp(), *turns], TOOLS, False
        if turn % 3 == 1:  # a title, or a summary of a page
            yield [stamp(), ("system", "Name the topic."), ("user", words(60))], None, True
        if turn % 7 == 6:
            turns += [("assistant", words(15), words(30), []), ("user", words(20))]
        else:
            calls = [(f"{turn}.{i}", "read", {"path": words(2)}) for i in range(rng.randint(1, 2))]
            results = [("tool", key, words(rng.randint(5, 80))) for key, _, _ in calls]
            turns += [("assistant", words(15), words(rng.choice([0, 8])), calls), *results]
        if turn % 4 == 2:
            turns.append(("system", f"Reminder: {words(8)}"))


def replay(directory, style, path):
    """Returns (reply, is it a side request?) pairs, and the prompt tokens that the engine read."""
    (directory / "chat_template.jinja").write_text(vocabulary.TEMPLATES[style])
    with serve("-m", directory, "--context", 16384) as server:
        more = {"seed": 1, "return_token_ids": True}
        replies = [
            (server.call(path, protocols.request(path, turns, tools, 4) | more), is_side)
            for turns, tools, is_side in session()
        ]
        n_read = sum(line["read"] for line in server.log())
    assert n_read == sum(
        n_tokens - n_cached for n_tokens, n_cached in (protocols.usage(r) for r, _ in replies)
    )
    return replies, n_read


@pytest.mark.parametrize("path", [MESSAGES, pytest.param(RESPONSES, marks=pytest.mark.long)])
def test_a_conversation_that_only_grows_is_read_once(directory, path):
    replies, _ = replay(directory, "qwen3.8", path)
    lengths, cached = zip(*(protocols.usage(reply) for reply, is_side in replies if not is_side), strict=True)
    n_new, n_read = lengths[-1], sum(lengths) - sum(cached)
    print(f"{sum(lengths)} prompt tokens, {n_new} new, {n_read} read")
    assert len(lengths) == N_TURNS and n_read <= 1.1 * n_new


def test_a_template_that_drops_old_reasoning_rereads_only_what_it_changed(directory):
    replies, n_read = replay(directory, "qwen3.5", CHAT)
    prompts = [reply["choices"][0]["prompt_token_ids"] for reply, _ in replies]
    n_new = sum(
        len(ids) - max((len(os.path.commonprefix([ids, earlier])) for earlier in prompts[:i]), default=0)
        for i, ids in enumerate(prompts)
    )
    print(f"{sum(map(len, prompts))} prompt tokens, {n_new} new, {n_read} read")
    assert n_read <= 1.1 * n_new
