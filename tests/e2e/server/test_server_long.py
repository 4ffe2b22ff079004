"""`make test-long`: lm-evaluation-harness as a client."""

import json
import shutil
from pathlib import Path

import pytest
from models import edit_json
from serving import serve

pytestmark = pytest.mark.long

QUESTIONS = [
    ("The capital of France is", ["Paris", "a large whale", "Berlin"]),
    ("Water freezes when it gets", ["cold enough", "hot", "bored of flowing downhill"]),
    ("Two and two make", ["four", "22", "a café crème"]),
    ("A cat says", ["meow", "你好", "woof, woof"]),
    ("The sun rises in the", ["east", "evening", "west 🍕"]),
    ("Bees are kept for their", ["honey", "wool", "opinions on tax law"]),
    ("To read a long book " + "and then another " * 20 + "takes", ["time", "no time at all", "a spoon"]),
]


def evaluate(directory, backend, arguments):
    """(accuracy, {(context, continuation): (loglikelihood, is_greedy)})"""
    import lm_eval

    data = directory / "questions.jsonl"
    data.write_text(
        "".join(json.dumps({"text": text, "choices": choices}) + "\n" for text, choices in QUESTIONS)
    )
    task = {"task": "local", "dataset_path": "json", "test_split": "test", "output_type": "multiple_choice"}
    task |= {"dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(directory / "cache")}}
    task |= {
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    manager = lm_eval.tasks.TaskManager(include_defaults=False)
    results = lm_eval.simple_evaluate(
        backend, arguments, [task], task_manager=manager, batch_size=4, device="cpu"
    )
    samples = results["samples"]["local"]
    pairs = (pair for s in samples for pair in zip(s["arguments"], s["filtered_resps"], strict=True))
    return results["results"]["local"]["acc,none"], {tuple(asked): tuple(found) for asked, found in pairs}


@pytest.mark.parametrize("name", ["random qwen3_5", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_the_evaluation_harness_agrees_with_its_own_back_end(models, tmp_path, monkeypatch, name):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    import huggingface_hub
    import lm_eval.tasks  # noqa: F401

    if name.startswith("random"):
        path = shutil.copytree(models("qwen3_5").directory, tmp_path / "model")
        edit_json(
            path / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", model_max_length=8192
        )
    else:
        config = huggingface_hub.try_to_load_from_cache(name, "config.json")
        if not isinstance(config, str):
            pytest.skip(f"{name} is not in the Hugging Face cache")
        path = Path(config).parent
    expected_accuracy, expected = evaluate(tmp_path, "hf", {"pretrained": str(path), "dtype": "float32"})
    with serve("-m", path, "--math", "f32") as server:
        arguments = {
            "model": "any",
            "base_url": server.url + "/v1/completions",
            "tokenizer_backend": "remote",
        }
        accuracy, found = evaluate(tmp_path, "local-completions", arguments)
        errors = []
        for (context, continuation), (loglikelihood, is_greedy) in expected.items():
            counts = [
                server.call("/tokenize", {"prompt": text})["count"]
                for text in (context, context + continuation)
            ]
            errors.append(abs(found[context, continuation][0] - loglikelihood) / (counts[1] - counts[0]))
            assert found[context, continuation][1] == is_greedy
    print(f"{name}: {len(errors)} loglikelihoods, off by at most {max(errors):.2g} a token")
    assert len(errors) == 21 and all(error <= 2e-3 for error in errors) and accuracy == expected_accuracy
