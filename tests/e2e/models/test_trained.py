"""Trained models on real text against transformers. A model that cannot be downloaded is a skip."""

import json
from types import SimpleNamespace

import pytest
from models import assert_logprobs_match, network_logprobs

NAMES = ["HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen3.5-0.8B"]
FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer*.json",
    "chat_template.jinja",
    "model*.safetensors*",
]
OPTIONS = ["--device", "cpu", "--math", "f32", "--context", 512]
TEXT = """The lighthouse keeper climbed 142 steps every evening, and he'd counted them since 1987. "It isn't
the stairs that tire me," he said, "it's the waiting."  His café in the village sold crème brûlée for €4.50.

def mean(values):
    return sum(values) / len(values)

灯塔在海边。 The sea was calm 🌊 until morning."""
QUESTION = "Why is the sky blue? Answer in two sentences."


@pytest.fixture(scope="module", params=NAMES)
def trained(request):
    import huggingface_hub
    import torch
    import transformers

    try:
        directory = huggingface_hub.snapshot_download(request.param, allow_patterns=FILES)
    except OSError as error:
        pytest.skip(f"{request.param} cannot be downloaded: {type(error).__name__}")
    return SimpleNamespace(
        directory=directory,
        tokenizer=transformers.AutoTokenizer.from_pretrained(directory),
        network=transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32).eval(),
    )


def test_ids_and_logprobs(idem, trained):
    line = json.dumps({"text": TEXT}) + "\n"
    scored = json.loads(idem("score", "-m", trained.directory, *OPTIONS, stdin=line).stdout)
    assert scored["ids"] == trained.tokenizer.encode(TEXT, add_special_tokens=False)
    assert_logprobs_match(scored, network_logprobs(trained.network, scored["ids"]))


def test_chat_and_greedy_reply(idem, trained):
    import torch

    greedy = ["--temperature", 0, "--max-tokens", 24, "--json"]
    reply = json.loads(idem("run", "-m", trained.directory, *OPTIONS, *greedy, QUESTION).stdout)
    messages = [{"role": "user", "content": QUESTION}]
    prompt = trained.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert reply["prompt_ids"] == prompt

    stops = trained.tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"])
    whole = trained.network.generate(
        torch.tensor([prompt]), max_new_tokens=24, do_sample=False, eos_token_id=stops, pad_token_id=stops[1]
    )
    expected = whole[0, len(prompt) :].tolist()
    assert reply["ids"] == expected
    assert reply["text"] == trained.tokenizer.decode(expected, skip_special_tokens=True)
