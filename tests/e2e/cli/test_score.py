"""idem score: its input formats, streaming, memory and comparisons."""

import gzip
import json
import math
import re
import select
import subprocess
from pathlib import Path

import numpy as np
import pytest
from conftest import BUILD
from serving import END_THINK, IM_END

PLAIN = ["--shape", "tiny-plain", "--device", "cpu"]
RECORDS = '{"text": "héllo 😀"}\n{"ids": [5, 6, 7]}\n'
VALUES = [json.loads(line) for line in RECORDS.splitlines()]


def score(idem, stdin, *args, status=0):
    done = idem("score", *PLAIN, *args, stdin=stdin, status=status)
    return [json.loads(line) for line in done.stdout.splitlines()], done.stderr


@pytest.fixture(scope="module")
def expected(idem):
    return score(idem, RECORDS)[0]


def test_replies(idem, expected):
    assert [reply["ids"] for reply in expected] == [list("héllo 😀".encode()), [5, 6, 7]]
    for reply in expected:
        assert (
            list(reply) == ["ids", "logprobs", "cached_tokens", "fingerprint"]
            and reply["logprobs"][0] is None
        )
        assert len(reply["logprobs"]) == len(reply["ids"]) and max(reply["logprobs"][1:]) < 0
    top = score(idem, "[5, 6]", "--top", 64)[0][0]["top"]
    assert top[0] is None and len(top[1]) == 64
    assert top[1] == sorted(top[1], key=lambda choice: -choice["logprob"])
    assert score(idem, f"[5, {top[1][9]['id']}]")[0][0]["logprobs"][1] == top[1][9]["logprob"]


FORMS = {
    "bom": RECORDS.encode("utf-8-sig"),
    "joined files": b"".join(line.encode("utf-8-sig") for line in RECORDS.splitlines(True)),
    "crlf": RECORDS.replace("\n", "\r\n"),
    "cr": RECORDS.replace("\n", "\r"),
    "blank lines": "\n \t\n" + RECORDS.replace("\n", "\n\n"),
    "no last newline": RECORDS.strip(),
    "utf-16": RECORDS.encode("utf-16"),
    "utf-16 big": ("\ufeff" + RECORDS).encode("utf-16-be"),
    "utf-32": RECORDS.encode("utf-32"),
    "utf-16 unmarked": RECORDS.encode("utf-16-le"),
    "utf-16 pair across reads": (" " * (32766 - RECORDS.index("😀")) + RECORDS).encode("utf-16"),
    "extra fields": RECORDS.replace("}", ', "n": 99999999999999999999999, "meta": {"text": 1}}'),
    "null columns": '{"text": "héllo 😀", "ids": null}\n{"text": null, "ids": [5.0, 6, 7]}',
    "prompt": RECORDS.replace('"text"', '"prompt"'),
    "escapes and a bare array": json.dumps({"text": "héllo 😀"}) + "\n[5,6,7]",
    "not finite": '{"text": "héllo 😀", "ids": NaN, "a": [Infinity]}\n{"ids": [5, 6, 7], "b": -Infinity}',
    "an array": json.dumps(VALUES),
    "an indented array": json.dumps(VALUES, indent=2).replace("\n", "\r\n").encode("utf-16"),
    "indented records": "\n".join(json.dumps(value | {"note": '"}]\\'}, indent=2) for value in VALUES),
    "arrays of ids": json.dumps([list("héllo 😀".encode()), [5, 6, 7]]),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_the_same_input(idem, expected, tmp_path, form):
    path = tmp_path / "input"
    path.write_bytes(FORMS[form].encode() if isinstance(FORMS[form], str) else FORMS[form])
    assert score(idem, "", path)[0] == expected


def test_bad_lines_keep_their_place(idem, expected):
    bad = {
        b'{"text": "cut': "not a JSON object",
        b'{"text": "caf\xe9"}': "save it as UTF-8",
        b'{"text": NaN}': 'no "text"',
        b'{"text": \x1b[2J}': "near '\\x1b'",
        b'{"text": "a", "text": "b"}': "duplicate",
        b'{"content": "a"}': 'no "text"',
        b'{"text": 5}': "must be a string",
        b'{"text": ""}': "empty",
        b'{"text": "a", "ids": [1]}': "both",
        b'{"text": "a", "prompt": "b"}': "both",
        b'{"prompt": "a", "ids": [1]}': "both",
        b'{"prompt": "a", "messages": []}': "both",
        b'{"completion": "a"}': 'no "text"',
        b'{"prompt": "", "completion": "a"}': "prompt is empty",
        b'{"prompt": "a", "completion": 5}': '"completion" must be a string',
        b'{"prompt": "a", "completion": [{"role": "assistant"}]}': "completion[0]",
        b'{"ids": "1 2"}': "must be an array",
        b'{"ids": [1, 2.5]}': "ids[1]",
        b'{"ids": [1, "2"]}': "ids[1]",
        b'{"ids": [4294967297]}': "ids[0]",
        b'{"ids": [1, 1000]}': "outside the vocabulary",
        b'[{"text": "a"}]': "array of objects",
        json.dumps({"text": "x" * 65}).encode(): "65 tokens > a context of 64",
    }
    stdin = b"".join(line + b'\r\n\r\n{"ids": [5, 6, 7]}\r\n' for line in bad)
    replies, stderr = score(idem, stdin, "--context", 64, "--no-cache", status=1)
    assert replies[1::2] == [expected[1]] * len(bad)
    for i, (reply, message) in enumerate(zip(replies[::2], bad.values(), strict=True)):
        assert message in reply["error"] and reply["line"] == 3 * i + 1
        assert f"line {3 * i + 1}: {reply['error']}" in stderr


@pytest.mark.parametrize(
    "parts",
    [
        {"prompt": "A cat", "completion": " sat"},
        {"completion": " sat", "text": "A cat"},
        {"ids": list(b"A cat"), "completion": list(b" sat")},
    ],
)
def test_a_completion_is_scored_after_its_prompt(idem, parts):
    (whole,), _ = score(idem, '{"text": "A cat sat"}')
    (reply,), stderr = score(idem, json.dumps({"id": "q1"} | parts))
    total = np.float32(np.float32(whole["logprobs"][5:]).sum(dtype=np.float64))
    assert np.float32(reply.pop("completion_logprob")) == total
    assert reply == {"id": "q1", "completion_tokens": 4} | whole and "not scored" not in stderr


def test_a_completion_keeps_the_tokens_of_its_prompt(idem, models):
    def replies(*records):
        stdin = "\n".join(map(json.dumps, records))
        done = idem("score", "-m", models("llama").directory, "--device", "cpu", stdin=stdin)
        return [json.loads(line) for line in done.stdout.splitlines()]

    pair = {"prompt": "in t", "completion": "he"}
    prompt, rest, joined, both = replies({"text": "in t"}, {"text": "he"}, {"text": "in the"}, pair)
    assert both["ids"] == prompt["ids"] + rest["ids"] != joined["ids"]
    (empty,) = replies(pair | {"completion": ""})
    assert (empty["completion_tokens"], empty["completion_logprob"]) == (0, 0)


def test_messages_are_scored_as_the_model_would_see_them(idem):
    asked = [{"role": "user", "content": "A <|im_end|> cat"}]
    stdin = json.dumps({"messages": asked, "max_tokens": 5, "ignore_eos": True})
    reply = json.loads(idem("run", *PLAIN, "--batch", "-", stdin=stdin).stdout)
    records = [{"messages": asked, "completion": text} for text in (reply["ids"], "</think><|im_end|>")]
    records.append({"messages": [*asked, {"role": "assistant", "content": "sat"}]})
    (again, tags, whole), stderr = score(idem, "\n".join(map(json.dumps, records)))
    assert again["ids"] == reply["prompt_ids"] + reply["ids"] and again["logprobs"][-5:] == reply["logprobs"]
    assert again["completion_logprob"] == pytest.approx(sum(reply["logprobs"]), rel=1e-6)
    assert tags["ids"] == [*reply["prompt_ids"], END_THINK, *b"<|im_end|>"]
    assert whole["ids"][-5:] == [*b"sat", IM_END, 10] and whole["ids"].count(IM_END) == 2
    assert "completion_logprob" not in whole and "not scored" not in stderr


def test_results_name_their_fingerprint(idem, expected):
    fingerprint = json.loads(idem("info", *PLAIN, "--json").stdout)["fingerprint"]
    assert expected[0]["fingerprint"] == score(idem, "Plain text")[0][0]["fingerprint"] == fingerprint


@pytest.mark.parametrize("indent", [None, 2])
def test_an_id_comes_back_as_it_was_given(idem, indent):
    ids = ["q1", 'é" ,:}\u2028', 0, 2**64 - 1, -1.5, False, {"$oid": "a b", "n": [1, 10**30]}]
    records = [{"meta": {"id": "}"}, "n": 1, "id": id, "ids": [5, 6]} for id in ids]
    records += [{"text": 5, "id": 7}, {"id": None, "ids": [5, 6]}]
    replies, _ = score(idem, "\n".join(json.dumps(record, indent=indent) for record in records), status=1)
    assert repr([reply.get("id") for reply in replies]) == repr([*ids, 7, None])
    assert "error" in replies[-2] and "id" not in replies[-1]


def test_a_field_that_is_left_out_is_named_once(idem):
    _, stderr = score(idem, '{"prompt": "a"}\n' + '{"prompt": "a", "response": "b", "none": null}\n' * 2)
    assert re.findall(r'line (\d): the field "(.*?)" is not scored', stderr) == [("2", "response")]


@pytest.mark.parametrize("name", ["in.json", "input"])
@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(("before", "after"), [("// one, two: [3]\n", ""), ("```json\n", "\n```\n")])
def test_a_comment_or_fence_is_a_bad_line(idem, expected, tmp_path, name, indent, before, after):
    text = before + json.dumps(VALUES, indent=indent) + after
    (tmp_path / name).write_text(text)
    replies, stderr = score(idem, "", tmp_path / name, status=1)
    assert replies[1:3] == expected and f"{name}, line 1: not a JSON object" in stderr
    assert [reply["line"] for reply in replies if "error" in reply] == [1, text.count("\n")][
        : 1 + bool(after)
    ]


@pytest.mark.parametrize(
    "text", ["// A comment\nint x;\n{\n", "```sh\nls\n```\n", "[Music]\n", "# A\n[b](c)\n"]
)
def test_code_and_prose_are_plain_text(idem, text):
    assert score(idem, text)[0][0]["scored_tokens"] == len(text) - 1


def test_nan_in_a_text_is_text(idem):
    assert score(idem, '{"text": "\\" NaN", "x": NaN}')[0][0]["ids"] == list(b'" NaN')


def test_bad_records_in_an_array_keep_their_place(idem, expected):
    stdin = '[\n{\n"text": "cut\n},\nnull, {"ids": [5,\n6, 7]},\n'
    replies, _ = score(idem, stdin, status=1)
    assert [reply.get("line") for reply in replies] == [2, 5, None, 7] and replies[2] == expected[1]
    assert "(line 3)" in replies[0]["error"] and "cut short" in replies[3]["error"]
    assert score(idem, json.dumps([5, 6, 7], indent=1))[0] == expected[1:]


@pytest.mark.parametrize("first", ['{"text": "a"', "{'text': 'a'}", "[1, 2", "["])
def test_a_broken_first_line_is_not_plain_text(idem, first):
    (reply,), _ = score(idem, first, status=1)
    assert "--format text" in reply["error"]
    assert "perplexity" in score(idem, first + "\n", "--format", "text")[0][0]


def test_a_title_does_not_make_records_plain_text(idem, expected):
    replies, _ = score(idem, "My prompts\n" + RECORDS, status=1)
    assert replies[0]["line"] == 1 and replies[1:] == expected


@pytest.mark.parametrize(
    ("stdin", "args", "message"),
    [
        ("", [], "nothing to score"),
        ("\n", ["--format", "jsonl"], "nothing to score"),
        ("plain text".encode("utf-16")[:-1], [], "UTF-16LE, but is cut short"),
        (b"\xff\xfe\x00\xdca\x00", [], "UTF-16LE, but is not valid"),
        (gzip.compress(b"text", mtime=0), [], "a binary file, not text (it starts with '\\x1f\\x8b"),
        (b"%PDF-1.4\n%\xe2\xe3\n", [], "UTF-8"),
        (b"GGUF\x03\0\0\0", [], "starts with 'GGUF"),
        ("version https://git-lfs.github.com/spec/v1\n", [], "Git LFS pointer"),
        ("plain text", ["--top", 1], "--top is for JSON Lines"),
        (RECORDS, ["--window", 4], "--window is for plain text"),
        ("plain text", ["--context", 4], "--window"),
    ],
)
def test_inputs_that_are_refused_whole(idem, stdin, args, message):
    replies, stderr = score(idem, stdin, *args, status=1)
    assert replies == [] and message in stderr


def test_a_web_page_is_text_unless_it_stands_for_records(idem, tmp_path):
    for name in ("page.html", "data.jsonl"):
        (tmp_path / name).write_text("<!DOCTYPE html>\n<html></html>\n")
    assert "perplexity" in score(idem, "", tmp_path / "page.html")[0][0]
    replies, stderr = score(idem, "", tmp_path / "data.jsonl", status=1)
    assert replies == [] and "data.jsonl: an HTML page" in stderr


def test_a_text_saved_on_windows(idem):
    text = "Plain text,\n\nin three lines.\n"
    saved = text.replace("\n", "\r\n").encode("utf-16")
    assert score(idem, saved)[0] == score(idem, text)[0]
    assert score(idem, "mixed\r\nends\n")[0][0]["scored_tokens"] == len("mixed\r\nends\n") - 1

    def prompt_ids(stdin, *args):
        done = idem("run", *PLAIN, "--json", "--max-tokens", 1, *args, stdin=stdin)
        return json.loads(done.stdout)["prompt_ids"]

    assert prompt_ids(saved) == prompt_ids(text)
    assert prompt_ids("a\r\n", "--raw") == list(b"a\r\n")


@pytest.mark.parametrize("window", [1000, 7, 29])
def test_perplexity(idem, window):
    text = "[1] Plain text,\nin two lines.\n"
    pieces = [json.dumps({"text": text[at : at + window]}) for at in range(0, len(text), window)]
    logprobs = [value for reply in score(idem, "\n".join(pieces))[0] for value in reply["logprobs"][1:]]
    (reply,), _ = score(idem, text, *(["--window", window] if window < len(text) else []))
    assert reply["scored_tokens"] == len(logprobs)
    assert reply["perplexity"] == pytest.approx(math.exp(-sum(logprobs) / len(logprobs)), rel=1e-6)


class Conversation:
    """`idem score` driven line by line over pipes."""

    def __init__(self, *args):
        command = [BUILD / "idem", "score", *PLAIN, *map(str, args)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def ask(self, text):
        self.process.stdin.write(text)
        self.process.stdin.flush()
        assert select.select([self.process.stdout], [], [], 120)[0], "no answer"
        return json.loads(self.process.stdout.readline())

    def peak_bytes(self):
        return 1024 * int(
            re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]
        )


def test_each_line_is_answered_before_the_next_arrives(expected):
    talk = Conversation()
    with talk.process:
        assert talk.ask('{"text": "héllo 😀"}\n{"ids": [5,') == expected[0]
        assert talk.ask(" 6, 7]}\r") == expected[1]
        assert talk.ask("\nbroken\n")["line"] == 3
    assert talk.process.returncode == 1


def test_memory_grows_with_the_prompt_by_its_kv_alone(idem):
    options = ["--context", 2048, "--chunk", 64, "--threads", 1]
    kv_bytes = json.loads(idem("info", *PLAIN, *options, "--json").stdout)["plan"]["kv_bytes"]
    talk = Conversation(*options)
    with talk.process:
        talk.ask(json.dumps({"text": "x" * 128}) + "\n")
        before = talk.peak_bytes()
        talk.ask(json.dumps({"text": "x" * 2048}) + "\n")
        growth = talk.peak_bytes() - before
    # Beside the KV: the rotary table, the reply, and a huge page. Keeping the logits would take 8 MB.
    assert kv_bytes / 4 < growth <= kv_bytes + 3_000_000


def test_compare_with_itself(idem):
    text = "The same math gives the same logits. " * 8
    (reply,), _ = score(idem, text, "--math", "f32", "--compare", "f32")
    assert (reply["kl_median"], reply["kl_p99"], reply["top1_agreement"]) == (0, 0, 1)
    (plain,), _ = score(idem, text, "--math", "f32")
    assert reply["scored_tokens"] == plain["scored_tokens"]
    assert reply["reference"]["perplexity"] == reply["compared"]["perplexity"] == plain["perplexity"]


def test_compare_two_models_as_transformers_does(idem, models, tmp_path):
    model = models("llama")
    quantized = model.to_gguf().write(tmp_path / "model.gguf", "Q4_0")
    prompts = [np.random.default_rng(length).integers(0, 500, length).tolist() for length in (300, 40)]
    p, q = (np.concatenate([model.logprobs(ids, kind)[:-1] for ids in prompts]) for kind in ("F32", "Q4_0"))
    kl = (np.exp(p) * (p - q)).sum(axis=1)
    options = ["score", "--device", "cpu", "--math", "f32", "--compare-model", quantized]
    done = idem(*options, "-m", model.directory, stdin=f"{prompts[0]}\n[-1]\n{prompts[1]}", status=1)
    reply = json.loads(done.stdout)
    assert reply["scored_tokens"] == len(kl) and "line 2" in done.stderr
    measured = [reply["kl_median"], reply["kl_p99"], reply["kl_mean"], reply["top1_agreement"]]
    wanted = [*np.quantile(kl, [0.5, 0.99]), kl.mean(), (p.argmax(axis=1) == q.argmax(axis=1)).mean()]
    assert measured == pytest.approx(wanted, rel=1e-3)
    assert "one vocabulary" in idem(*options, "--shape", "tiny", stdin="[1, 2]", status=1).stderr
