"""Small trained tokenizers for tests, written as a Hugging Face directory or as GGUF metadata."""

import functools
import importlib.metadata
import json
import random
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
PATTERNS = {
    "qwen35": CONTRACTIONS
    + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|"
    + SPACES,
    "qwen2": CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES,
}
SPECIAL_TAGS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
PLAIN_TAGS = ["<tool_response>", "</tool_response>", "<think>", "</think>"]
LATE_TAGS = ["<tts_pad>", "<tts_text_bos>", "<tts_text_bos_single>"]

# The `trl` package has copies of many models' chat templates.
TEMPLATE_FOLDER = Path(str(importlib.metadata.distribution("trl").locate_file("trl/chat_templates")))
TEMPLATES = {
    style: (TEMPLATE_FOLDER / f"{name}.jinja").read_text("utf-8")
    for style, name in {
        "qwen3": "qwen3",
        "qwen3.5-small": "qwen3_5_nothink",
        "qwen3.5": "qwen3_5_think",
        "qwen3.6": "qwen3_6",
        "qwen3.8": "qwen3_8",
    }.items()
}

FRAGMENTS = [
    *["the", "The", "quick", "brown", "fox", "ing", "tion", "aaaa", "abab", "a", "I", "x"],
    *["'s", "'S", "'\u017f", "'t", "'re", "'RE", "'ve", "'m", "'ll", "'Ll", "'d", "'", "\u2019s"],
    *["0", "7", "2024", "3.14", "\u00b2", "\u00bd", "\u0663", "\u2167"],
    *[" ", " ", " ", " ", "  ", "    ", "\t", "\n", "\n\n", "\r\n", "\r", "\v", "\f", "\x85", "\xa0"],
    *["\u1680", "\u180e", "\u2003", "\u200b", "\u2028", "\u202f", "\u3000", "\ufeff", "\x1c", "\x1f"],
    *[".", ",", "!?", "...", "--", "==", "()", "{", "<", ">", "|", "<|", "/", "\\", '"', "_", "$"],
    *["caf\u00e9", "cafe\u0301", "\u0301", "\u0323\u0307", "\u0307\u0323", "\u212b", "\u0344", "\ufb01"],
    *["你好", "世界", "。", "한국어", "\u1112\u1161\u11ab", "नमस्ते", "\u0958", "สวัสดี", "مَرْحَبًا", "Привет"],
    *["🍕", "👩\u200d👧", "❤\ufe0f", "\U00020000", "\U0001d15e", "\ufffd", "\x00", "\x7f", "\xad"],
]


def random_text(rng, n_fragments, extra=()):
    return "".join(rng.choices([*FRAGMENTS, *extra], k=n_fragments))


@functools.cache
def _train(pre, n_ordinary):
    tokenizer = Tokenizer(models.BPE())
    if pre == "smollm":
        steps = [
            pre_tokenizers.Digits(individual_digits=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False),
        ]
    else:
        tokenizer.normalizer = normalizers.NFC()
        split = pre_tokenizers.Split(Regex(PATTERNS[pre]), "isolated")
        steps = [split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    # Training on unsplit text makes merges that cross the pieces, so a wrong split changes the ids.
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    rng = random.Random(0)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=n_ordinary, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([random_text(rng, 3) for _ in range(20000)], trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TAGS)
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in PLAIN_TAGS])
    tokenizer.add_special_tokens(LATE_TAGS)
    return tokenizer.to_str()


def train(pre="qwen35", n_tokens=500):
    """A tokenizer of exactly `n_tokens` ids, the last ten being tags. `pre`: qwen35, qwen2 or smollm."""
    tokenizer = Tokenizer.from_str(_train(pre, n_tokens - len(SPECIAL_TAGS + PLAIN_TAGS + LATE_TAGS)))
    assert tokenizer.get_vocab_size() == n_tokens
    return tokenizer


def write_directory(directory, tokenizer, template=TEMPLATES["qwen3.5-small"], merge_strings=False):
    """As in Qwen3.5's files, LATE_TAGS are only in tokenizer_config.json."""
    data = json.loads(tokenizer.to_str())
    added = {str(t["id"]): {k: v for k, v in t.items() if k != "id"} for t in data["added_tokens"]}
    data["added_tokens"] = [t for t in data["added_tokens"] if t["content"] not in LATE_TAGS]
    if merge_strings:
        data["model"]["merges"] = [" ".join(pair) for pair in data["model"]["merges"]]
    config = {"added_tokens_decoder": added, "eos_token": "<|im_end|>", "model_max_length": 10**30}
    if template is not None:
        config["chat_template"] = template
    (Path(directory) / "tokenizer.json").write_text(json.dumps(data, ensure_ascii=False), "utf-8")
    (Path(directory) / "tokenizer_config.json").write_text(json.dumps(config), "utf-8")


def write_gguf(writer, tokenizer, n_vocab, pre="qwen35", template=TEMPLATES["qwen3.5-small"]):
    """Adds the tokenizer's keys to a gguf.GGUFWriter, padded to `n_vocab` as llama.cpp's converter does."""
    data = json.loads(tokenizer.to_str())
    tokens, types = [f"[PAD{i}]" for i in range(n_vocab)], [5] * n_vocab
    for text, i in data["model"]["vocab"].items():
        tokens[i], types[i] = text, 1
    for token in data["added_tokens"]:
        tokens[token["id"]], types[token["id"]] = token["content"], 3 if token["special"] else 4
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_merges([" ".join(pair) for pair in data["model"]["merges"]])
    writer.add_eos_token_id(tokenizer.token_to_id("<|im_end|>"))
    writer.add_add_bos_token(False)
    if template is not None:
        writer.add_chat_template(template)
