"""/v1/systemone and /v1/rerank, against a plain computation with transformers."""

import json
import math
import random
import shutil
import struct

import numpy as np
import pytest
import vocabulary
from models import edit_json
from serving import TINY, serve

PATH = "/v1/systemone"
FRAME = ("<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n")
REQUEST = {
    "model": "any",
    "state": {"b": [1, 2.50, 1e-5, None, True], "a": {"é": 'say "hi"\n', "Z": {}}},
    "questions": {
        "which": {
            "type": "choice",
            "instructions": "Which? ",
            "criteria": {"z": "last", "a": None, "m": {"k": 1}},
        },
        "how": {"type": "score", "instructions": {"rate": "it"}, "criteria": ["low", ["mid"], "high", "top"]},
        "is": {"type": "noul", "instructions": "Is it?"},
        "means": {"type": "noul", "instructions": "Is it?", "criteria": {"false": "it is not", "true": [1]}},
        "sole": {"type": "choice", "instructions": "", "criteria": {"only": None}},
    },
}


def render(value):
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)


def prompts_of(state, question):
    instructions, criteria = render(question["instructions"]), question.get("criteria")
    if question["type"] == "noul" and criteria:
        instructions += f"\nYes means: {render(criteria['true'])}\nNo means: {render(criteria['false'])}"
    stem = f"Context:\n{render(state)}\n\nQuestion: {instructions}\n"
    if question["type"] == "noul":
        return [stem + "Is the answer to this question yes? Answer Yes or No."]
    if question["type"] == "choice":
        criteria = [key if text is None else f"{key}: {render(text)}" for key, text in criteria.items()]
    return [
        f"{stem}Proposed answer: {render(o)}\nIs this proposed answer correct? Answer Yes or No."
        for o in criteria
    ]


def answer_of(question, scores):
    if question["type"] == "noul":
        return {"noul": 1 / (1 + math.exp(-scores[0]))}
    p = np.exp(scores) / np.exp(scores).sum()
    n, best, places = len(p), p.argmax(), np.arange(len(p))
    if question["type"] == "choice":
        keys = list(question["criteria"])
        confidence = (p[best] - 1 / n) / (1 - 1 / n) if n > 1 else 1
        return {
            "choice": keys[best],
            "probabilities": dict(zip(keys, p, strict=True)),
            "confidence": confidence,
        }
    return {
        "score": places @ p,
        "probabilities": {str(i): p[i] for i in places},
        "confidence": max(0, 1 - abs(places - best) @ p / abs(places - (n - 1) / 2).mean()),
        "legend": {str(i): level for i, level in enumerate(question["criteria"])},
    }


def export_of(model):
    weights = np.random.default_rng(0).standard_normal(model.config.hidden_size) / 4
    head = {"head_weight": weights.tolist(), "head_bias": 0.3, "temperature": 1.7, "max_length": 400}
    return head | {"chat_prefix": "<|im_start|>user\nSo: ", "chat_suffix": "<|im_end|>\n"}


@pytest.mark.parametrize(("family", "exported"), [("qwen3_5", False), ("qwen3_5", True), ("llama", False)])
def test_against_transformers(models, tmp_path, family, exported):
    import torch

    model = models(family)
    network, export = model.network(), export_of(model)
    path = shutil.copytree(model.directory, tmp_path / "model")
    if exported:
        edit_json(path / "open_jev_export.json", **export)
    prefix, suffix = (export["chat_prefix"], export["chat_suffix"]) if exported else FRAME
    yes, no = (model.tokenizer.encode(word).ids[0] for word in ("Yes", "No"))
    lengths = []

    @torch.no_grad()
    def score(prompt):
        ids = model.tokenizer.encode(prefix + prompt + suffix).ids
        lengths.append(len(ids))
        hidden = network.model(torch.tensor([ids]), use_cache=False).last_hidden_state[0, -1]
        if exported:
            return (hidden.numpy() @ export["head_weight"] + export["head_bias"]) / export["temperature"]
        return float(network.lm_head(hidden)[yes] - network.lm_head(hidden)[no])

    with serve("-m", path, "--math", "f32") as server:
        reply = server.call(PATH, REQUEST)
        if exported:
            assert "> 400 maximum" in server.refusal(422, PATH, REQUEST | {"state": "7" * 400})
    assert list(reply["answers"]) == list(REQUEST["questions"])
    for name, question in REQUEST["questions"].items():
        expected = answer_of(question, [score(prompt) for prompt in prompts_of(REQUEST["state"], question)])
        found = reply["answers"][name]
        assert found.pop("type") == question["type"] and found.keys() == expected.keys()
        assert list(found.get("probabilities", [])) == list(expected.get("probabilities", []))
        for key, value in expected.items():
            assert found[key] == (value if key == "legend" else pytest.approx(value, abs=1e-4)), (name, key)
    assert reply["usage"] == {"input_tokens": sum(lengths), "output_tokens": 0}


@pytest.fixture(scope="module")
def server():
    with serve(*TINY) as running:
        yield running


def noul(server, state, instructions="Is it?"):
    reply = server.call(
        PATH, {"state": state, "questions": {"q": {"type": "noul", "instructions": instructions}}}
    )
    return reply["answers"]["q"]["noul"]


def test_json_is_spelled_as_python_does(server):
    """A legend repeats its levels in the spelling that the prompts use."""
    rng = random.Random(0)
    floats = [struct.unpack("d", rng.randbytes(8))[0] for _ in range(12)] + [2.0**-44, 2.0**89, 5e-324, -0.0]
    floats += [1e16, 1e15 + 0.5, 1e-4, 1e-5, 0.1, 100.0, 1.7976931348623157e308]
    level = {
        "floats": floats,
        "é": -(2**63),
        "z": vocabulary.random_text(rng, 20) + "\b\f\x1f\x7f/",
        "": [[], {}],
    }
    question = {"type": "score", "instructions": "", "criteria": [level, "b"]}
    status, data = server.fetch(PATH, {"state": "", "questions": {"q": question}})
    assert status == 200 and render(level) in data.decode()
    state = {"b": 1e22, "a": ["é\t"]}
    assert noul(server, state) == noul(server, render(state)) != noul(server, json.dumps(state))


def test_ties_go_to_the_earliest_option(server):
    question = {"type": "choice", "instructions": "", "criteria": {"b: x": None, "b": "x"}}
    answer = server.call(PATH, {"state": "", "questions": {"q": question}})["answers"]["q"]
    assert answer == {
        "type": "choice",
        "choice": "b: x",
        "probabilities": {"b: x": 0.5, "b": 0.5},
        "confidence": 0,
    }


def test_rerank(server):
    documents = ["one", "two", {"text": "three"}, "one", ""]
    texts = [d if isinstance(d, str) else d["text"] for d in documents]
    scores = [
        noul(server, f"Query: why\n\nDocument: {text}", "Is the document relevant to the query?")
        for text in texts
    ]
    expected = [
        {"index": i, "relevance_score": scores[i]} for i in sorted(range(5), key=lambda i: -scores[i])
    ]
    fields = {"query": "why", "documents": documents}
    assert server.call("/v1/rerank", fields)["results"] == expected
    (best,) = server.call("/v1/rerank", fields | {"top_n": 1, "return_documents": True})["results"]
    assert best == expected[0] | {"document": {"text": texts[best["index"]]}}
    assert server.call("/v1/rerank", fields | {"documents": []})["results"] == []
    assert "'documents[1]'" in server.refusal(400, "/v1/rerank", fields | {"documents": ["a", 1]})


@pytest.mark.parametrize(
    ("question", "named"),
    [
        ({"type": "choice", "criteria": dict.fromkeys(range(256))}, "criteria"),
        ({"type": "choice", "criteria": {}}, "criteria"),
        ({"type": "score", "criteria": ["a"]}, "criteria"),
        ({"type": "score", "criteria": ["a"] * 11}, "criteria"),
        ({"type": "noul", "criteria": {"true": "a"}}, "criteria"),
        ({"type": "noul", "instructions": None}, "instructions"),
        ({"type": "essay"}, "type"),
    ],
)
def test_one_bad_question_fails_the_request(server, question, named):
    questions = REQUEST["questions"] | {"bad": {"instructions": "?", **question}}
    assert f"'questions.bad.{named}'" in server.refusal(422, PATH, REQUEST | {"questions": questions})


@pytest.mark.parametrize("fields", [{"head_weight": [1.0]}, {"temperature": 0}, {"chat_suffix": None}])
def test_a_damaged_export_stops_the_start(idem, models, tmp_path, fields):
    path = shutil.copytree(models("llama").directory, tmp_path / "model")
    edit_json(path / "open_jev_export.json", **export_of(models("llama")) | fields)
    assert (
        f"open_jev_export.json: '{next(iter(fields))}'"
        in idem("serve", "-m", path, "--port", 0, status=1).stderr
    )
