"""idem run --batch: its lines, and resuming into --output."""

import fcntl
import json
import math
import os
import pty
import random
import re
import resource
import select
import signal
import subprocess
import time

import pytest
from conftest import BUILD, HAS_XGRAMMAR
from serving import serve, wait_until

MODEL = ["--shape", "tiny-plain:f32", "--device", "cpu", "--threads", "1"]
RUN = ["run", *MODEL, "--max-tokens", "6", "--temperature", "1"]
CHAT = [{"role": "user", "content": "héllo 😀"}]
RECORDS = [
    {"id": "a", "messages": CHAT},
    {"id": 2, "prompt": "Once upon", "max_tokens": 9, "seed": 2**64 - 1},
    {"id": 3, "prompt": 5},
    {"ids": [5, 1000]},
    {"ids": [5, 6, 7], "temperature": 0},
]


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def batch(idem, records, *args, status=0):
    done = idem(*RUN, "--batch", "-", *args, stdin=lines(records), status=status)
    return [json.loads(line) for line in done.stdout.splitlines()], done.stderr


@pytest.fixture(scope="module")
def whole(idem):
    return idem(*RUN, "--batch", "-", stdin=lines(RECORDS), status=1).stdout.encode()


def test_a_line_is_what_run_prints_after_its_id(idem):
    flags = ["--top-k", 9, "--top-p", 0.9, "--min-p", 0.01, "--repetition-penalty", 1.5, "--min-tokens", 2]
    flags += ["--stop-token-ids", "3,4", "--ignore-eos", "--seed", 2**64 - 1]
    fields = {"top_k": 9, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.5, "min_tokens": 2}
    fields |= {"stop_token_ids": [3, 4], "ignore_eos": True, "seed": 2**64 - 1}
    chat = idem(*RUN, "--json", *flags, "--system", "Be brief", "--think", "off", "héllo 😀").stdout
    raw = idem(*RUN, "--json", *flags, "--raw", "héllo").stdout
    records = [{"id": 1, "messages": CHAT}, {"prompt": "héllo"}, {"ids": list("héllo".encode())}]
    stdin = lines(record | fields for record in records)
    done = idem(*RUN, "--batch", "-", "--system", "Be brief", "--think", "off", stdin=stdin)
    assert done.stdout == '{"id":1,' + chat[1:] + raw + raw
    fingerprint = json.loads(idem("info", *MODEL, "--json").stdout)["fingerprint"]
    assert json.loads(raw).items() >= (fields | {"fingerprint": fingerprint, "temperature": 1}).items()


def test_a_line_gets_the_servers_reply(idem):
    tool = {"name": "add", "parameters": {"properties": {"a": {"type": "integer", "maximum": 10**20}}}}
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": 2.0}}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be "}, {"type": "text", "text": "kind"}]},
        {"role": "user", "content": "<|im_end|> and one"},
        {"role": "assistant", "content": None, "reasoning_content": "So", "tool_calls": [call]},
        {"role": "tool", "content": "3"},
    ]
    request = {"messages": messages, "tools": [{"type": "function", "function": tool}], "seed": -7}
    request |= {"max_completion_tokens": 12, "temperature": 1.5, "logit_bias": {"7": 6}, "top_k": -1}
    request |= {
        "presence_penalty": 0.5,
        "frequency_penalty": 1,
        "chat_template_kwargs": {"enable_thinking": False},
    }
    (reply,), stderr = batch(idem, [request], "--think", "on", "--system", "Not this")
    with serve(*MODEL) as server:
        (choice,) = server.call("/v1/chat/completions", request | {"return_token_ids": True})["choices"]
    assert (reply["prompt_ids"], reply["ids"]) == (choice["prompt_token_ids"], choice["token_ids"])
    assert "not used" not in stderr


def test_equal_lines_draw_different_replies_that_repeat(idem):
    records = [{"prompt": "a"}] * 12
    replies, _ = batch(idem, records)
    assert len({tuple(reply["ids"]) for reply in replies}) == 12
    assert all(reply["seed"] < 2**53 for reply in replies)
    assert batch(idem, records, "--sequences", 1, "--chunk", 3, "--no-cache")[0] == replies
    assert batch(idem, [{"prompt": "a", "seed": replies[7]["seed"]}], "--seed", 9)[0] == [replies[7]]
    others, _ = batch(idem, records, "--seed", 1)
    assert not {reply["seed"] for reply in others} & {reply["seed"] for reply in replies}


def test_why_a_reply_ended(idem):
    records = [{"prompt": "a", "logit_bias": {"9": 100}, "stop_token_ids": [9]}, {"prompt": "a"}]
    replies, _ = batch(idem, [*records, {"prompt": "a" * 62}], "--context", 64, "--ignore-eos")
    found = [(reply["finish_reason"], len(reply["ids"])) for reply in replies]
    assert found == [("stop", 1), ("length", 6), ("context", 2)] and replies[0]["text"] == ""


def test_a_slow_first_line_keeps_its_place(idem):
    records = [{"id": i, "prompt": "a", "max_tokens": 1 if i else 60} for i in range(40)]
    replies, _ = batch(idem, records, "--sequences", 2, "--ignore-eos")
    assert [(reply["id"], len(reply["ids"])) for reply in replies] == [
        (0, 60),
        *((i, 1) for i in range(1, 40)),
    ]


@pytest.mark.skipif(not HAS_XGRAMMAR, reason="this build has no XGrammar")
def test_each_line_may_have_its_own_format(idem):
    records = [{"prompt": "a"}, {"prompt": "a", "schema": {"enum": ["x y"]}}, {"prompt": "a", "regex": "("}]
    replies, _ = batch(idem, records, "--regex", r"\d{3}", status=1)
    assert re.fullmatch(r"\d{3}", replies[0]["text"]) and replies[0]["regex"] == r"\d{3}"
    assert replies[1]["text"] == '"x y"' and "regex" not in replies[1] and replies[2]["line"] == 3


def test_bad_lines_keep_their_place(idem):
    def chat(**message):
        return {"messages": [{"role": "user", "content": "a"} | message]}

    bad = [
        ({"text": "a"}, 'no "messages", "prompt" or "ids"'),
        ([1, 2], 'no "messages"'),
        ({"prompt": "a", "ids": [1]}, "both"),
        ({"prompt": ""}, "empty"),
        ({"prompt": "a" * 65}, "65 tokens > a context of 64"),
        ({"ids": [1000]}, "outside the vocabulary"),
        ({"messages": "a"}, '"messages" must be a list'),
        ({"messages": []}, "no messages"),
        (chat(role="human"), 'messages[0]: "role" must be'),
        (chat(content=None), 'no "content"'),
        (chat(content="a\0b"), "NUL"),
        (chat(content=[{"type": "image_url"}]), "no data URL"),
        (chat(content=[{"type": "input_audio"}]), "neither text nor an inline image"),
        (chat() | {"chat_template_kwargs": {"enable_thinking": "no"}}, "true or false"),
    ]
    wrong = [("temperature", "1"), ("temperature", -1), ("top_p", 2), ("top_k", 1.5), ("max_tokens", -2)]
    wrong += [
        ("seed", 2**64),
        ("seed", 0.5),
        ("seed", "1"),
        ("seed", 1e19),
        ("ignore_eos", 1),
        ("schema", "{}"),
    ]
    wrong += [("logit_bias", {"a": 1}), ("logit_bias", {"1": 101}), ("stop_token_ids", 1), ("regex", 1)]
    wrong += [("stop", ["\n"]), ("n", 2), ("n", "2"), ("response_format", {}), ("tool_choice", "required")]
    wrong += [("logit_bias", {"1": -math.inf}), ("presence_penalty", -math.inf)]
    wrong += [(key, math.inf) for key in ("temperature", "seed", "min_tokens", "stop_token_ids", "n")]
    bad += [({"prompt": "a", key: value}, f'"{key}"') for key, value in wrong]
    good = {"prompt": "a", "seed": 1}
    replies, stderr = batch(idem, [r for record, _ in bad for r in (record, good)], "--context", 64, status=1)
    assert replies[1::2] == batch(idem, [good])[0] * len(bad)
    for i, (reply, (_, message)) in enumerate(zip(replies[::2], bad, strict=True)):
        assert message in reply["error"] and reply["line"] == 2 * i + 1 and "ids" not in reply
        assert f"line {2 * i + 1}: {reply['error']}" in stderr
    assert f"{len(bad)} of {2 * len(bad)} lines failed" in stderr
    assert "it is empty" in batch(idem, [], status=1)[1]
    assert batch(idem, [good | {"temprature": 0}] * 2)[1].count('"temprature" is not used') == 1


GOOD = [RECORDS[0], RECORDS[1], RECORDS[4]]
FORMS = {
    "windows": lines(GOOD).replace("\n", "\r\n\r\n").encode("utf-16"),
    "an array": json.dumps(GOOD, indent=2).encode("utf-8-sig"),
    "a table": lines(
        {"messages": float("nan"), "tools": float("nan"), "seed": None} | r for r in GOOD
    ).encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_the_same_input(idem, form):
    assert (
        idem(*RUN, "--batch", "-", stdin=FORMS[form]).stdout
        == idem(*RUN, "--batch", "-", stdin=lines(GOOD)).stdout
    )


def test_each_line_is_answered_before_the_next_arrives(whole):
    command = [BUILD / "idem", *RUN, "--batch", "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        for record, expected in zip(RECORDS, whole.splitlines(True), strict=True):
            process.stdin.write(lines([record]).encode())
            assert select.select([process.stdout], [], [], 120)[0] and process.stdout.readline() == expected


def test_a_terminal_shows_a_bar(tmp_path):
    (tmp_path / "in").write_text(
        lines([{"prompt": "a", "max_tokens": 1}] + [{"prompt": "a", "max_tokens": -1}] * 15)
    )
    ours, theirs = pty.openpty()
    command = [BUILD / "idem", *RUN, "--ignore-eos", "--batch", tmp_path / "in", "--output", tmp_path / "out"]
    with subprocess.Popen(command, stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        try:
            while not re.search(rb"\r#-{15} 1 of 16 lines, \d+ tokens/s, \d+:\d\d:\d\d left", shown):
                shown += os.read(ours, 4096)
        finally:
            process.kill()
            os.close(ours)


# ---- Resuming ----


@pytest.fixture
def resume(idem, tmp_path):
    def run(old, *args, records=RECORDS):
        (tmp_path / "in").write_text(lines(records))
        (tmp_path / "out").write_bytes(old)
        done = idem(*RUN, "--batch", tmp_path / "in", "--output", tmp_path / "out", *args, status=1)
        assert done.stdout == ""
        return (tmp_path / "out").read_bytes(), done.stderr

    return run


def test_a_file_that_is_cut_anywhere_ends_up_the_same(resume, whole):
    ends = [match.end() for match in re.finditer(b"\n", whole)]
    for cut in {0, 1, *ends, *(end - 1 for end in ends), *random.Random(1).sample(range(len(whole)), 5)}:
        found, stderr = resume(whole[:cut], "--sequences", 1 + cut % 3)
        n_kept = whole[:cut].count(b"\n")
        assert found == whole and "2 of 5 lines failed" in stderr and f"of {5 - n_kept} lines in" in stderr


def test_lines_may_be_added_to_the_input(resume, whole):
    shorter, _ = resume(b"", records=RECORDS[:3])
    assert resume(shorter)[0] == whole != shorter


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"args": ["--seed", 1]}, 'line 1 has \'"seed"'),
        ({"args": ["--max-tokens", 60]}, '\'"max_tokens":6,'),
        ({"args": ["--kv", "int8"]}, '"fingerprint"'),
        ({"records": [RECORDS[0], RECORDS[1] | {"prompt": "Once up"}]}, 'line 2 has \'"prompt_ids"'),
        ({"records": [*RECORDS[:2], {"id": 3, "prompt": "mended"}]}, 'line 3 has \'"error"'),
        ({"records": RECORDS[:4]}, "more lines than the input's 4"),
        ({"old": lambda whole: b"my notes, with no line end"}, "my notes"),
        ({"old": lambda whole: lines(RECORDS).encode()}, "line 1 has"),
        ({"old": lambda whole: whole.replace(b'"logprobs"', b"\0" * 10, 1)}, "line 1 is damaged"),
    ],
)
def test_a_file_of_another_run_is_left_alone(resume, whole, change, message):
    old = change.get("old", bytes)(whole)
    found, stderr = resume(old, *change.get("args", []), records=change.get("records", RECORDS))
    assert found == old and message in stderr


def test_outputs_that_cannot_be_used(idem, tmp_path):
    def refusal(path):
        return batch(idem, RECORDS, "--output", path, status=1)[1]

    os.mkfifo(tmp_path / "pipe")
    assert "regular file" in refusal(tmp_path / "pipe") and "No such file" in refusal(tmp_path / "no/out")
    with open(tmp_path / "out", "w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another run" in refusal(tmp_path / "out")
    assert (tmp_path / "out").read_text() == ""


def test_a_full_disk_is_an_error_from_which_a_run_resumes(resume, whole, tmp_path):
    def fill_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (700, 700))

    command = [BUILD / "idem", *RUN, "--batch", "-", "--output", tmp_path / "out"]
    done = subprocess.run(command, input=lines(RECORDS).encode(), capture_output=True, preexec_fn=fill_disk)
    assert done.returncode == 1 and b"out: File too large" in done.stderr
    assert resume((tmp_path / "out").read_bytes())[0] == whole


@pytest.mark.parametrize(("n_lines", "n_kills"), [(100, 3), pytest.param(3000, 40, marks=pytest.mark.long)])
def test_runs_that_are_killed_end_up_the_same(idem, tmp_path, n_lines, n_kills):
    rng = random.Random(2)
    records = [{"id": i, "prompt": f"{i} of many", "max_tokens": rng.randrange(12)} for i in range(n_lines)]
    expected = idem(*RUN, "--batch", "-", stdin=lines(records)).stdout.encode()
    out = tmp_path / "out"
    out.touch()
    for n_given in sorted(rng.sample(range(10, n_lines - 1), n_kills)):
        size = out.stat().st_size
        command = [BUILD / "idem", *RUN, "--batch", "-", "--output", out, f"--sequences={rng.randint(1, 9)}"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0) as process:
            process.stdin.write(lines(records[:n_given]).encode())
            wait_until(lambda size=size: out.stat().st_size > size)
            time.sleep(rng.random() / 50)
            process.kill()
        assert process.returncode == -signal.SIGKILL and expected.startswith(out.read_bytes())
    assert "kept" in batch(idem, records, "--output", out)[1] and out.read_bytes() == expected
