"""`make test-long`: the back end for lm-evaluation-harness."""

import json
import subprocess
import sys

import pytest
from conftest import BUILD, ROOT
from idem_llm import LLM, ChatOptions, Sampling, UnsupportedError
from serving import serve

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("library")]

PASSAGE = "The fox ran over the hill, and then over another one. "
DOCUMENTS = [
    {
        "text": f"{i}. {PASSAGE * (1 + i % 4)}What came next?",
        "choices": ["a river", "b", "the café 🍕", "home"],
    }
    for i in range(12)
]
SAMPLED = {"until": ["e"], "max_gen_toks": 12, "do_sample": True, "temperature": 0.9, "top_k": 20}
TASKS = {
    "choices": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_target": "text"},
    "greedy": {"doc_to_target": "text", "generation_kwargs": {"until": ["o", " a"], "max_gen_toks": 12}},
    "sampled": {"doc_to_target": "text", "generation_kwargs": SAMPLED},
}


@pytest.fixture
def task(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    data = tmp_path / "documents.jsonl"
    data.write_text("\n".join(map(json.dumps, DOCUMENTS)))
    common = {"dataset_path": "json", "test_split": "test", "doc_to_text": "text"}
    common["dataset_kwargs"] = {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path / "cache")}
    return lambda name, **more: {"task": name} | common | TASKS[name] | more


@pytest.fixture
def model(models):
    return models("qwen3_5").directory


def evaluate(backend, arguments, tasks, **options):
    """{task: the responses to each document}"""
    import idem_llm.harness  # noqa: F401
    import lm_eval.tasks

    manager = lm_eval.tasks.TaskManager(include_defaults=False)
    found = lm_eval.simple_evaluate(
        backend, arguments, tasks, task_manager=manager, bootstrap_iters=0, **options
    )
    return {name: [sample["resps"] for sample in samples] for name, samples in found["samples"].items()}


@pytest.mark.parametrize("max_length", [2048, 64])
def test_it_gives_the_same_bits_as_the_server(task, model, max_length):
    with serve("-m", model) as server:
        arguments = {
            "model": "any",
            "base_url": server.url + "/v1/completions",
            "tokenizer_backend": "remote",
            "max_length": max_length + 1,  # that back end keeps one for a token that it has generated
        }
        expected = evaluate("local-completions", arguments, list(map(task, TASKS)), batch_size=4)
    found = evaluate(
        "idem",
        {"pretrained": model, "threads": 1, "max_length": max_length},
        list(map(task, TASKS)),
        device="cpu",
    )
    assert [len(responses) for responses in found.values()] == [len(DOCUMENTS)] * len(TASKS)
    assert found == expected


def test_it_reads_a_shared_context_once(task, model):
    with LLM(model, device="cpu", threads=1, sequences=2) as llm:
        evaluate("idem", {"pretrained": llm}, [task("choices")])
        contexts = sum(len(llm.tokenize(document["text"])) for document in DOCUMENTS)
        # Each choice starts from the context's last token, whose row predicts it.
        choices = sum(1 + len(llm.tokenize(" " + choice)) for each in DOCUMENTS for choice in each["choices"])
        n_read = llm.statistics()["n_read"]
    print(f"read {n_read} tokens, for contexts of {contexts} and choices of {choices}")
    assert n_read <= contexts + choices


def test_repeats_templates_and_what_it_refuses(task, model):
    arguments = {"pretrained": model, "threads": 1, "device": "cpu"}
    repeated = task("sampled", repeats=3, generation_kwargs=SAMPLED | {"until": []})
    ((texts,), *_) = evaluate("idem", arguments, [repeated], limit=1)["sampled"]
    assert len(set(texts)) == 3
    with pytest.raises(UnsupportedError, match="num_beams"):
        evaluate("idem", arguments, [task("greedy", generation_kwargs={"num_beams": 4})], limit=1)
    arguments = {"shape": "tiny-plain:f32", "threads": 1, "device": "cpu"}
    found = evaluate(
        "idem",
        arguments | {"enable_thinking": False},
        [task("greedy", generation_kwargs={"until": [], "max_gen_toks": 9})],
        limit=1,
        apply_chat_template=True,
    )
    with LLM(**arguments) as llm:
        messages = [{"role": "user", "content": DOCUMENTS[0]["text"]}]
        (reply,) = llm.chat([messages], Sampling(temperature=0, max_tokens=9), ChatOptions(thinking=False))
    assert found["greedy"] == [[[reply.text]]]


def test_the_launcher(task, model, tmp_path, idem):
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks/choices.yaml").write_text(json.dumps(task("choices")))
    program = f"from idem_llm import _library, harness; _library.PATH = {str(BUILD / 'libidem.so')!r}"
    program += "; harness.main()"
    options = ["--model", "idem", "--model_args", f"pretrained={model},device=cpu", "--limit", "2"]
    options += ["--tasks", "choices", "--include_path", tmp_path / "tasks", "--output_path", tmp_path / "out"]
    subprocess.run([sys.executable, "-c", program, *options], cwd=ROOT / "python", check=True)
    (results,) = (tmp_path / "out").rglob("results*.json")
    fingerprint = json.loads(idem("info", "-m", model, "--device", "cpu", "--json").stdout)["fingerprint"]
    assert json.loads(results.read_text())["config"]["fingerprint"] == fingerprint
