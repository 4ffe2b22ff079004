"""Tokenizing, decoding and chat rendering, against the tokenizers library and transformers."""

import contextlib
import json
import random
from pathlib import Path

import gguf
import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
import vocabulary
from conftest import BUILD
from text_api import ARGUMENT, FORMAT, UNSUPPORTED, TextApi
from tokenizers import AddedToken, Tokenizer

N_TOKENS, N_VOCAB, WIDTH = 3000, 3072, 64
TAGS = vocabulary.SPECIAL_TAGS + vocabulary.PLAIN_TAGS + vocabulary.LATE_TAGS
# U+11A7 follows the Hangul final consonants' base, and must not be taken for one.
AWKWARD = [*TAGS, "<tts_text_bos", "<|im_", "\u0338", "가", "\u11a7", "\u11a8", "\u0b47", "\u0b3e"]

# One Llama layer, by its names in safetensors and in GGUF. No test here runs it.
MATRICES = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}


def weights(n_vocab):
    yield "model.embed_tokens.weight", "token_embd.weight", np.zeros((n_vocab, WIDTH), np.float32)
    yield "model.norm.weight", "output_norm.weight", np.ones(WIDTH, np.float32)
    for name, gguf_name in (MATRICES | NORMS).items():
        values = np.ones(WIDTH if name in NORMS else (WIDTH, WIDTH), np.float32)
        yield f"model.layers.0.{name}.weight", f"blk.0.{gguf_name}.weight", values


def write_directory(directory, tokenizer=None, n_vocab=N_VOCAB, **options):
    config = {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": n_vocab}
    config |= {"hidden_size": WIDTH, "intermediate_size": WIDTH, "tie_word_embeddings": True}
    (directory / "config.json").write_text(json.dumps(config))
    tensors = {name: values for name, _, values in weights(n_vocab)}
    safetensors.numpy.save_file(tensors, directory / "model.safetensors")
    if tokenizer:
        vocabulary.write_directory(directory, tokenizer, **options)
    return directory


def write_gguf(directory, tokenizer, n_vocab=N_VOCAB, edit=lambda keys: None, **options):
    writer = gguf.GGUFWriter(directory / "model.gguf", "llama")
    writer.add_block_count(1)
    writer.add_context_length(64)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(1)
    writer.add_head_count_kv(1)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e4)
    vocabulary.write_gguf(writer, tokenizer, n_vocab, **options)
    edit(writer.kv_data[0])
    for _, name, values in weights(n_vocab):
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return directory / "model.gguf"


@contextlib.contextmanager
def editing(path):
    data = json.loads(path.read_text("utf-8"))
    yield data
    path.write_text(json.dumps(data))


@contextlib.contextmanager
def fails(status, text):
    with pytest.raises(ValueError) as caught:
        yield
    assert caught.value.args[0] == status and text in caught.value.args[1], caught.value.args


@pytest.fixture(scope="module")
def api():
    with contextlib.closing(TextApi(BUILD / "libidem.so")) as opened:
        yield opened


@pytest.fixture(scope="module")
def qwen():
    return vocabulary.train("qwen35", N_TOKENS)


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    """A directory with the real tokenizer files."""
    directory = write_directory(tmp_path_factory.mktemp("smollm2"), n_vocab=49152)
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        try:
            path = huggingface_hub.hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name)
        except (OSError, huggingface_hub.errors.HfHubHTTPError) as error:
            pytest.skip(f"SmolLM2's {name} cannot be fetched: {type(error).__name__}")
        (directory / name).write_bytes(Path(path).read_bytes())
    return directory


def assert_same_ids(api, reference, n_texts=2000, extra=()):
    rng = random.Random(1)
    for _ in range(n_texts):
        text = vocabulary.random_text(rng, rng.randrange(16), [*AWKWARD, *extra])
        if rng.random() < 0.05:
            text += vocabulary.random_text(rng, 2) * rng.randrange(100)
        assert api.tokenize(text) == reference.encode(text).ids, ascii(text)


# ---- Encoding ----


@pytest.mark.parametrize("form", ["pairs", "strings", "gguf"])
@pytest.mark.parametrize("pre", ["qwen35", "qwen2", "smollm"])
def test_ids_equal_the_reference(api, tmp_path, pre, form):
    reference = vocabulary.train(pre, N_TOKENS)
    if form == "gguf":
        api.open(write_gguf(tmp_path, reference, pre=pre))
    else:
        api.open(write_directory(tmp_path, reference, merge_strings=form == "strings"))
    assert_same_ids(api, reference, n_texts=2000 if form == "pairs" else 500)
    assert api.token_bytes(N_TOKENS - 1) == vocabulary.LATE_TAGS[-1].encode()
    assert [api.token_bytes(token) for token in [-1, N_TOKENS, N_VOCAB]] == [b""] * 3


@pytest.mark.parametrize("form", ["directory", "gguf"])
def test_smollm2_ids_equal_the_reference(api, tmp_path, smollm2, form):
    reference = Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
    api.open(smollm2 if form == "directory" else write_gguf(tmp_path, reference, 49152, pre="smollm"))
    assert_same_ids(api, reference)
    source = Path(__file__).read_text("utf-8")
    assert api.tokenize(source) == reference.encode(source).ids


def test_a_byte_without_a_token_is_not_dropped(api, smollm2):
    api.open(smollm2)
    with fails(ARGUMENT, "U+0004"):
        api.tokenize("th\x04e")
    with fails(ARGUMENT, "U+40000"):
        api.tokenize("a\U00040000")


def test_normalized_added_tokens_match_after_the_others(api, tmp_path):
    reference = vocabulary.train("qwen35", N_TOKENS)
    added = ["x<think", "[cafe\u0301]", "[[", "[[["]
    reference.add_tokens([AddedToken(text, normalized=True) for text in added])
    api.open(write_directory(tmp_path, reference))
    assert_same_ids(api, reference, 500, extra=[*added, "[caf\u00e9]", "x<think>", "["] * 4)


@pytest.mark.parametrize("pre", ["qwen35", "smollm"])
def test_long_runs(api, tmp_path, pre):
    reference = vocabulary.train(pre, N_TOKENS)
    api.open(write_directory(tmp_path, reference))
    for unit in ["a", " ", " \n", "\u3000", "=", "7", "\u0307\u0323", "<|im_"]:
        text = "e" + unit * 5001 + "x"
        assert api.tokenize(text) == reference.encode(text).ids, ascii(unit)


@pytest.mark.parametrize(
    "bad", [b"\xff", b"\x80", b"\xc0\x80", b"\xed\xa0\x80", b"\xf4\x90\x80\x80", b"\xe4\xbd"]
)
def test_invalid_utf8_is_located(api, tmp_path, qwen, bad):
    api.open(write_directory(tmp_path, qwen))
    with fails(ARGUMENT, "byte offset 5 "):
        api.tokenize("café".encode() + bad)


def test_an_id_beyond_the_embedding_is_refused(api, tmp_path, qwen):
    api.open(write_directory(tmp_path, qwen, n_vocab=N_TOKENS - 1))
    assert api.tokenize(TAGS[-2]) == [N_TOKENS - 2]
    with fails(FORMAT, f"token {N_TOKENS - 1} ('{TAGS[-1]}')"):
        api.tokenize(TAGS[-1])


def test_a_model_without_a_tokenizer(api, tmp_path):
    api.open(write_directory(tmp_path))
    assert api.token_bytes(0) == b""
    for call, argument in [(api.tokenize, "a"), (api.decode, []), (api.render, [("user", "a")])]:
        with fails(UNSUPPORTED, "no tokenizer"):
            call(argument)


@pytest.mark.parametrize(
    ("field", "value", "status", "text"),
    [
        ("model", None, FORMAT, 'no "model"'),
        ("model.type", "Unigram", UNSUPPORTED, "Unigram"),
        ("model.ignore_merges", True, UNSUPPORTED, "ignore_merges"),
        ("model.byte_fallback", True, UNSUPPORTED, "byte_fallback"),
        ("model.vocab", [], FORMAT, "model.vocab"),
        ("model.vocab.a", -1, FORMAT, "id of token 'a'"),
        ("model.vocab.a", 1 << 22, FORMAT, "id of token 'a'"),
        ("model.vocab.a", 0, FORMAT, "id 0 is given to both"),
        ("model.merges.3", "ab", FORMAT, "merge 3"),
        ("model.merges.3", ["a"], FORMAT, "merge 3"),
        ("model.merges.3", "a absent", FORMAT, "merge 3 needs 'absent'"),
        ("normalizer.type", "NFKC", UNSUPPORTED, "NFKC"),
        ("decoder.type", "Metaspace", UNSUPPORTED, "Metaspace"),
        ("pre_tokenizer", {"type": "Whitespace"}, UNSUPPORTED, "Whitespace"),
        ("pre_tokenizer.pretokenizers.0.pattern.Regex", "[0-9]{1,3}", UNSUPPORTED, "[0-9]{1,3}"),
        ("pre_tokenizer.pretokenizers.1.add_prefix_space", True, UNSUPPORTED, "pre_tokenizer"),
        ("added_tokens.0.lstrip", True, UNSUPPORTED, "lstrip"),
        ("added_tokens.0.id", "7", FORMAT, "id of token '<|endoftext|>'"),
        ("added_tokens.0.id", N_TOKENS, FORMAT, "are both '<|endoftext|>'"),
        ("added_tokens.0", {"id": N_TOKENS, "content": ""}, FORMAT, "1 to 256 bytes"),
        ("added_tokens.0", {"id": N_TOKENS, "content": "x" * 257}, FORMAT, "1 to 256 bytes"),
    ],
)
def test_other_tokenizer_files_are_refused(api, tmp_path, qwen, field, value, status, text):
    write_directory(tmp_path, qwen)
    with editing(tmp_path / "tokenizer.json") as parent:
        *path, last = [int(key) if key.isdigit() else key for key in field.split(".")]
        for key in path:
            parent = parent[key]
        parent[last] = value
    with fails(status, text):
        api.open(tmp_path)


@pytest.mark.parametrize(
    ("key", "change", "status", "text"),
    [
        ("model", lambda _: "llama", UNSUPPORTED, "'llama'"),
        ("pre", lambda _: "llama-bpe", UNSUPPORTED, "'llama-bpe'"),
        ("token_type", lambda types: types[1:], FORMAT, f"{N_VOCAB - 1} entries"),
        ("token_type", lambda types: [6, *types[1:]], FORMAT, "type 6"),
        ("token_type", lambda types: [5] * len(types), FORMAT, "empty"),
        ("merges", lambda _: ["ab"], FORMAT, "merge 0"),
    ],
)
def test_other_gguf_tokenizers_are_refused(api, tmp_path, qwen, key, change, status, text):
    def edit(keys):
        entry = keys[f"tokenizer.ggml.{key}"]
        entry.value = change(entry.value)

    with fails(status, text):
        api.open(write_gguf(tmp_path, qwen, edit=edit))


# ---- Decoding ----


def test_decoding_equals_the_reference(api, tmp_path, qwen):
    api.open(write_directory(tmp_path, qwen))
    rng = random.Random(2)
    for _ in range(1000):
        ids = [rng.randrange(rng.choice([256, N_VOCAB])) for _ in range(rng.randrange(12))]
        assert "".join(api.decode(ids)) == qwen.decode(ids, skip_special_tokens=False), ids


def test_decoding_every_split(api, tmp_path, qwen):
    text = "é你🍕a"
    data = text.encode()
    alphabet = gguf.vocab.bytes_to_unicode()
    write_directory(tmp_path, qwen)
    with editing(tmp_path / "tokenizer.json") as file:
        vocab, ids = file["model"]["vocab"], {}
        for start in range(len(data)):
            for end in range(start + 1, len(data) + 1):
                spelling = "".join(alphabet[byte] for byte in data[start:end])
                ids[start, end] = vocab.setdefault(spelling, N_TOKENS + len(ids))
    api.open(tmp_path)
    for cuts in range(1 << (len(data) - 1)):
        ends = [end for end in range(1, len(data)) if cuts >> (end - 1) & 1] + [len(data)]
        parts = api.decode([ids[piece] for piece in zip([0, *ends[:-1]], ends, strict=True)])
        for i, end in enumerate(ends):
            assert "".join(parts[: i + 1]) == data[:end].decode(errors="ignore")
        assert parts[-1] == ""


# ---- Chat ----

XHIGH = (
    "Reasoning effort is set to xhigh. Please think carefully through the task, validate key assumptions, "
    "consider plausible alternatives, and prioritize correctness, consistency, and clarity in the final "
    "answer."
)
LOW = (
    "Reasoning effort is set to low. Keep your thinking brief and focused, moving directly to the conclusion "
    "without unnecessary elaboration."
)
REPLY = "<|im_start|>assistant\n"
THINKING, NOT_THINKING = REPLY + "<think>\n", REPLY + "<think>\n\n</think>\n\n"
QUERY = [("user", "Q")]
TWO_QUERIES = [*QUERY, ("assistant", "A", " R "), *QUERY]
INLINE = [*QUERY, ("assistant", "x<think>\n R\n</think>y</think>\n\n A")]
WRAPPED = "<tool_response>T</tool_response>"
NO_PROMPT = {"prompt": False}


def turn(role, body):
    return f"<|im_start|>{role}\n{body}<|im_end|>\n"


def thought(reasoning, content):
    return turn("assistant", f"<think>\n{reasoning}\n</think>\n\n{content}")


ASKED = turn("user", "Q")
DROPPED, KEPT = ASKED + turn("assistant", "A") + ASKED, ASKED + thought("R", "A") + ASKED
RESULTS = turn("user", "<tool_response>\n1\n</tool_response>\n<tool_response>\n2\n</tool_response>")
TOOL_USE = [*QUERY, ("assistant", "A"), ("tool", "1"), ("tool", "2")]


@pytest.mark.parametrize(
    ("style", "messages", "options", "expected"),
    [
        ("qwen3.5-small", QUERY, {}, ASKED + NOT_THINKING),
        ("qwen3.5-small", QUERY, {"thinking": True}, ASKED + THINKING),
        ("qwen3.5", QUERY, {"effort": "low"}, ASKED + THINKING),
        ("qwen3.5", QUERY, {"thinking": False}, ASKED + NOT_THINKING),
        ("qwen3.5", [("user", "\x1c\u3000\n Q\x85\u2028")], NO_PROMPT, ASKED),
        ("qwen3.5", [("user", " \u200bQ\u180e ")], NO_PROMPT, turn("user", "\u200bQ\u180e")),
        ("qwen3.5", [("system", None), *QUERY], NO_PROMPT, turn("system", "") + ASKED),
        ("qwen3.5", TWO_QUERIES, {"preserve": True}, DROPPED + THINKING),
        ("qwen3.5", INLINE, NO_PROMPT, ASKED + thought("R", " A")),
        ("qwen3.5", [*QUERY, ("assistant", "</think>A", "")], NO_PROMPT, ASKED + thought("", "</think>A")),
        ("qwen3.5", TOOL_USE, {}, ASKED + thought("", "A") + RESULTS + THINKING),
        (
            "qwen3.5",
            [*TWO_QUERIES[:2], ("user", f" {WRAPPED}\n")],
            NO_PROMPT,
            ASKED + thought("R", "A") + turn("user", WRAPPED),
        ),
        ("qwen3.6", TWO_QUERIES, {}, DROPPED + THINKING),
        ("qwen3.6", TWO_QUERIES, {"preserve": True, "thinking": False}, KEPT + NOT_THINKING),
        ("qwen3.8", TWO_QUERIES, {}, turn("system", XHIGH) + KEPT + THINKING),
        ("qwen3.8", TWO_QUERIES, {"preserve": False, "effort": "medium"}, DROPPED + THINKING),
        (
            "qwen3.8",
            [("system", " S "), *QUERY],
            {"effort": "low"},
            turn("system", LOW + "\n\nS") + ASKED + THINKING,
        ),
        ("qwen3.8", [("system", " "), *QUERY], {"thinking": False}, ASKED + NOT_THINKING),
        ("qwen3.8", INLINE, {"thinking": False, "prompt": False}, ASKED + thought("", INLINE[1][1])),
        ("qwen3", [("user", " Q "), ("system", "S")], {}, turn("user", " Q ") + turn("system", "S") + REPLY),
        ("qwen3", TWO_QUERIES, {"thinking": False}, DROPPED + NOT_THINKING),
        ("qwen3", INLINE, NO_PROMPT, ASKED + thought(" R", " A")),
        ("qwen3", [*QUERY, ("assistant", "\nA")], NO_PROMPT, ASKED + thought("", "A")),
        ("qwen3", TOOL_USE, {}, ASKED + turn("assistant", "A") + RESULTS + REPLY),
    ],
    ids=lambda value: value if value in list(vocabulary.TEMPLATES) else "",
)
def test_qwen_chat(api, tmp_path, qwen, style, messages, options, expected):
    api.open(write_directory(tmp_path, qwen, template=vocabulary.TEMPLATES[style]))
    assert api.render(messages, **options) == (expected, expected.endswith(THINKING))


@pytest.mark.parametrize(
    ("messages", "options", "text"),
    [
        ([], {}, "no messages"),
        ([("system", "S")], {}, "No user query"),
        ([("user", WRAPPED)], {}, "No user query"),
        ([*QUERY, ("system", "S")], {}, "System message must be at the beginning"),
        ([*QUERY, ("narrator", "N")], {}, "'narrator'"),
        ([(None, "Q")], {}, "no role"),
        ([("user", b"ab\xff")], {}, "messages[0].content is not valid UTF-8 at byte offset 2"),
        (QUERY, {"effort": "high"}, "reasoning effort high"),
        (QUERY, {"kwargs": "[]"}, "variables must be a JSON object"),
        (QUERY, {"kwargs": {"messages": []}}, "'messages' comes from the conversation"),
    ],
)
def test_bad_conversations_are_refused(api, tmp_path, qwen, messages, options, text):
    api.open(write_directory(tmp_path, qwen, template=vocabulary.TEMPLATES["qwen3.8"]))
    with fails(ARGUMENT, text):
        api.render(messages, **options)


def test_where_the_template_is_found(api, tmp_path, qwen):
    api.open(write_gguf(tmp_path, qwen, template=vocabulary.TEMPLATES["qwen3.5"]))
    assert api.render(QUERY)[0] == ASKED + THINKING
    named = [{"name": "rag", "template": "x"}, {"name": "default", "template": vocabulary.TEMPLATES["qwen3"]}]
    api.open(write_directory(tmp_path, qwen, template=named))
    assert api.render(QUERY)[0] == ASKED + REPLY
    (tmp_path / "chat_template.jinja").write_text(vocabulary.TEMPLATES["qwen3.5-small"])
    api.open(tmp_path)
    assert api.render(QUERY)[0] == ASKED + NOT_THINKING


@pytest.mark.parametrize(("template", "text"), [(None, "no chat template"), ("{% include 'x' %}", "--raw")])
def test_an_unusable_template_fails_only_chat(api, tmp_path, qwen, template, text):
    api.open(write_directory(tmp_path, qwen, template=template))
    assert api.tokenize("the fox") == qwen.encode("the fox").ids
    with fails(UNSUPPORTED, text):
        api.render(QUERY)


def test_smollm2_chat_equals_transformers(api, smollm2):
    import transformers

    reference = transformers.PreTrainedTokenizerFast.from_pretrained(smollm2)
    api.open(smollm2)
    rng = random.Random(3)
    for _ in range(300):
        roles = rng.choices(["system", "user", "assistant", "tool"], k=rng.randrange(1, 6))
        messages = [(role, vocabulary.random_text(rng, 4, TAGS).replace("\0", "")) for role in roles]
        prompt = rng.random() < 0.5
        conversation = [{"role": role, "content": content} for role, content in messages]
        expected = reference.apply_chat_template(conversation, tokenize=False, add_generation_prompt=prompt)
        assert api.render(messages, thinking=rng.choice([None, True, False]), prompt=prompt) == (
            expected,
            False,
        )
