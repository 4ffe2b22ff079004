"""Usage, and every command but score."""

import contextlib
import json
import os
import pty
import re
import select
import signal
import subprocess

import pytest
from conftest import BUILD, ROOT
from mock_hub import MockHub

TINY = ["--shape", "tiny", "--device", "cpu"]
PLAIN = ["--shape", "tiny-plain", "--device", "cpu"]
END_OF_THINKING = 260  # in the byte tokenizer
STOP_TOKENS = {256, 258}


def run_json(idem, *args, stdin=""):
    return json.loads(idem("run", *PLAIN, "--json", *args, stdin=stdin).stdout)


def test_version_and_help(idem):
    assert re.fullmatch(r"idem \d+\.\d+\.\d+\n", idem("--version").stdout)
    assert "Usage" in idem(status=2).stderr
    manual = (ROOT / "docs/guide/cli.md").read_text()
    commands = re.findall(r"^  (\w+) ", idem("--help").stdout, re.M)
    assert commands == ["run", "score", "verify", "tokenize", "serve", "bench", "check", "info"]
    for command in commands:
        options = re.findall(r"^  (?:-\w, )?(--[\w-]+)", idem(command, "--help").stdout, re.M)
        assert "--device" in options
        assert [option for option in options if option not in manual] == []
        assert idem("help", command).stdout == idem(command, "--help").stdout


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("walk", "unknown command 'walk'"),
        ("run hello", "no model"),
        ("run --shape tiny -m x hello", "not both"),
        ("run --shape tiny two words", "in quotes"),
        ("run --shape tiny --temp 1", "unknown option '--temp'"),
        ("run --shape tiny --top 1", "another command"),
        ("run --shape tiny --seed", "needs a value"),
        ("run --shape tiny --seed -2", "not '-2'"),
        ("run --shape tiny --seed 18446744073709551616", "--seed takes"),
        ("run --shape tiny --json=yes", "takes no value"),
        ("run --shape tiny --max-tokens 12x", "whole number"),
        ("run --shape tiny --max-tokens=", "whole number"),
        ("run --shape tiny --max-tokens 4294967297", "whole number"),
        ("run --shape tiny --temperature nan", "--temperature takes"),
        ("run --shape tiny --temperature 0,7", "--temperature takes"),
        ("run --shape tiny --top-p 1.5", "from 0 to 1"),
        ("run --shape tiny --raw --system x", "--raw"),
        ("run --shape tiny --batch in hello", "give no PROMPT"),
        ("run --shape tiny --output out hello", "--output is for --batch"),
        ("score --shape tiny --top 65", "from 0 to 64"),
        ("score --shape tiny --top 1 --compare f32", "--top"),
        ("bench --shape tiny --prompt 8,,9", "commas"),
        ("bench --shape tiny --prompt 0", "commas"),
        ("info tiny", "-m"),
        ("info --shape huge", "huge"),
        ("info --shape tiny --chunk 0", "from 1 to"),
        ("info --shape tiny --math f64", "one of auto|f32"),
        ("info --shape tiny --device tpu", "unknown device"),
        ("info --shape tiny --gpu-memory 8X", "a size"),
        ("info --shape tiny --gpu-memory 0x10", "a size"),
    ],
)
def test_bad_usage(idem, args, message):
    assert message in idem(*args.split(), status=2).stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["run", "-m", "./absent.gguf", "hello"], "absent.gguf"),
        (["run", *PLAIN], "the prompt is empty"),
        (["run", *PLAIN, "--raw", "--context", 4, "hello"], "5 tokens > a context of 4"),
        (["tokenize", *PLAIN, "absent.txt"], "absent.txt: No such file"),
        (["tokenize", *PLAIN, "/"], "Is a directory"),
        (["bench", *PLAIN, "--prompt", 8190], "need a context of 8223, but it is 8192"),
        (["info", "--shape", "27b", "--device", "cpu", "--context", 1 << 24], "KV 2.00 TiB for a context of"),
    ],
)
def test_failures_name_their_cause(idem, args, message):
    assert message in idem(*args, status=1).stderr


@pytest.mark.parametrize(
    "args", [["--version"], ["run", *PLAIN, "--ignore-eos", "a"], ["score", *PLAIN], ["info"]], ids=str
)
def test_a_full_disk_is_noticed(args):
    with open("/dev/full", "w") as full:
        done = subprocess.run([BUILD / "idem", *args], input=b"[1, 2]", stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 1 and done.stderr.count(b"cannot write to standard output: No space") == 1


def test_tokenize(idem, tmp_path):
    text = "é\r\n😀 "
    path = tmp_path / "text"
    for encoding in ["utf-8", "utf-8-sig", "utf-16"]:
        path.write_bytes(text.encode(encoding))
        assert json.loads(idem("tokenize", *PLAIN, path).stdout) == list(text.encode())
    assert idem("tokenize", *PLAIN).stdout == "[]\n"
    assert "UTF-8" in idem("tokenize", *PLAIN, stdin=b"caf\xe9 au lait", status=1).stderr


def test_run_streams_what_json_reports(idem):
    options = ["--max-tokens", 30, "--ignore-eos", "--seed=18446744073709551615", "--", "-5 + 2?"]
    reply, done = run_json(idem, *options), idem("run", *PLAIN, *options)
    assert list(reply)[:2] == ["fingerprint", "seed"] and reply["seed"] == 2**64 - 1
    assert list(reply)[-5:] == ["prompt_ids", "ids", "logprobs", "finish_reason", "text"]
    assert len(reply["ids"]) == len(reply["logprobs"]) == 30
    assert done.stdout.removesuffix("\n") == reply["text"].removesuffix("\n")
    assert "are random" in done.stderr and re.search(r"generated 30 at [\d.]+ tokens/s", done.stderr)


def test_a_fresh_seed_is_reported_and_repeats(idem):
    first, second = (idem("run", *PLAIN, "--json", "--max-tokens", 20, "hello") for _ in range(2))
    seeds = [re.search(r"--seed (\d+)", done.stderr)[1] for done in (first, second)]
    assert seeds[0] != seeds[1]
    assert run_json(idem, "--max-tokens", 20, "--seed", seeds[0], "hello") == json.loads(first.stdout)


def test_every_way_to_be_greedy(idem):
    ways = [["--temperature", 0], ["--top-k", 1], ["--top-p", 0], ["--top-p", 1e-9, "--top-k", 0]]
    replies = [run_json(idem, "--max-tokens", 8, *way, "hello")["ids"] for way in ways]
    assert replies == replies[:1] * len(ways)


def test_prompt_sources(idem):
    def prompt(*args, stdin=""):
        ids = run_json(idem, "--max-tokens", 0, *args, stdin=stdin)["prompt_ids"]
        return bytes(id if id < 256 else ord("|") for id in ids).decode()

    assert "|user\npiped|" in prompt(stdin="piped\n")
    assert "|user\npiped\n\nasked|" in prompt("asked", stdin="piped\n")
    assert prompt("--system", "Be brief.", "asked").startswith("|system\nBe brief.|\n|user\nasked|")
    assert prompt("--raw", "asked", stdin="piped ") == "piped asked"
    assert "NUL" in idem("run", *PLAIN, stdin="text\0more", status=1).stderr
    with open(os.devnull, "w") as as_nohup_does:
        subprocess.run(
            [BUILD / "idem", "run", *PLAIN, "--max-tokens=1", "a"], stdin=as_nohup_does, check=True
        )


@pytest.mark.parametrize(
    ("args", "stdin", "source", "offset"),
    [
        ([], b"caf\xe9", "standard input", 3),
        (["--raw"], b"caf\xe9", "standard input", 3),
        (["--system", "Be brief.", "asked"], b"a\r\ncaf\xe9\r\n", "standard input", 6),
        (["caf\udce9"], b"piped", "the prompt", 3),
        (["--system", "caf\udce9", "asked"], b"", "--system", 3),
    ],
)
def test_bad_utf8_is_named_by_its_source_before_the_model_opens(idem, args, stdin, source, offset):
    done = idem("run", "-m", "./absent.gguf", *args, stdin=stdin, status=1)
    assert f"idem: {source} is not valid UTF-8 at byte offset {offset} (0xE9)" in done.stderr


def test_a_reply_ends_at_a_stop_token_or_the_context(idem):
    uniform = ["--raw", "--temperature", 1000, "--top-k", 0, "--seed", 1, "a"]
    reply = run_json(idem, *uniform)
    assert reply["ids"][-1] in STOP_TOKENS and not STOP_TOKENS & set(reply["ids"][:-1])
    assert "<|im_end|>" not in reply["text"] and "<|endoftext|>" not in reply["text"]
    assert (
        "context of 9 tokens is full" in idem("run", *PLAIN, "--ignore-eos", "--context", 9, *uniform).stderr
    )


def test_reasoning_goes_to_standard_error(idem):
    options = ["--think", "on", "--temperature", 1000, "--top-k", 0, "--ignore-eos", "--max-tokens", 150, "a"]
    replies = ((seed, run_json(idem, *options, "--seed", seed)) for seed in range(100))
    seed, reply = next(pair for pair in replies if END_OF_THINKING in pair[1]["ids"][10:-10])
    reasoning, answer = reply["text"].split("</think>", 1)
    done = idem("run", *PLAIN, *options, "--seed", seed)
    assert done.stdout.strip("\n") == answer.strip("\n") and reasoning in done.stderr
    cut = idem("run", *PLAIN, *options, "--seed", seed, "--max-tokens", 1)
    assert cut.stdout == "" and "ended inside its reasoning" in cut.stderr


@pytest.mark.parametrize("model", [TINY, PLAIN], ids=["tiny", "tiny-plain"])
def test_chat(idem, model):
    ours, theirs = pty.openpty()
    options = [*model, "--temperature", "0", "--ignore-eos", "--max-tokens", "5", "--context", "100"]
    env = {**os.environ, "LC_ALL": "C", "TERM": "dumb"}
    process = subprocess.Popen(
        [BUILD / "idem", "run", *options], stdin=theirs, stdout=theirs, stderr=theirs, env=env
    )

    def say(line, until=b"\n> "):
        os.write(ours, line.encode())
        heard = b""
        while not heard.endswith(until):
            assert select.select([ours], [], [], 60)[0], heard
            heard += os.read(ours, 4096)
        return heard.decode()

    def count(line):
        """The tokens that were reused, and those that were read."""
        return [int(n or 0) for n in re.search(r"(?:reused (\d+) tokens, )?read (\d+)", say(line)).groups()]

    try:
        say("")
        first = len(run_json(idem, "--max-tokens", 0, "héllo")["prompt_ids"])
        assert count("héllo\n") == [0, first]
        assert "too long" in say("x" * 100 + "\n")
        reused, read = count("héllo\n")
        assert reused + read > first + 10 and reused >= len("<user\nhéllo>\n".encode())
        say("/clear\n")
        assert sum(count("héllo\n")) == first
        assert "/clear  forget" in say("/help\n")
        pasted = "a\tb\n\n/exit\n\té"
        length = len(run_json(idem, "--max-tokens", 0, pasted)["prompt_ids"])
        say("/clear\n")
        assert sum(count(pasted.replace("\n", "\r") + "\r")) == length
        say("/clear\n")
        say(pasted, until=b"\n... ")
        assert sum(count("\n")) == length
        os.write(ours, b"/exit\n")
        assert process.wait(60) == 0
    finally:
        process.send_signal(signal.SIGKILL)
        os.close(ours)
        os.close(theirs)


def test_bench(idem):
    options = ["bench", *TINY, "--prompt", "8,70", "--repeat", 2]
    rows = json.loads(idem(*options, "--generate", 3, "--json").stdout)
    fields = ["prompt_tokens", "sequences", "prefill_ms", "decode_tokens_per_s", "step_ms", "total_ms"]
    assert [list(row) for row in rows] == [fields] * 2
    assert [row["prompt_tokens"] for row in rows] == [8, 70]
    assert all(row["prefill_ms"] > 0 and row["decode_tokens_per_s"] > 0 for row in rows)
    row = json.loads(idem(*options, "--generate", 3, "--json", "--profile", "--chunk", 64).stdout)[1]
    calls = {
        phase: {stage["stage"]: stage["calls"] for stage in stages}
        for phase, stages in row["profile"].items()
    }
    assert (calls["prefill"]["gdn"], calls["prefill"]["head"], calls["decode"]["head"]) == (6, 1, 3)
    assert json.loads(idem(*options, "--generate", 0, "--json").stdout)[0]["decode_tokens_per_s"] is None
    assert re.search(
        r"^ +ffn in +[\d.]+ +[\d.]+% +4$", idem(*options, "--generate", 0, "--profile").stdout, re.M
    )


def test_check(idem):
    done = idem("check", "--device", "cpu", "--size", "small", "--only", "norm")
    *results, summary = done.stdout.splitlines()
    assert results and all(line.startswith("ok") and "norm" in line for line in results)
    assert summary == f"{len(results)} passed, 0 failed, 0 skipped"


def test_check_report_sums_up_the_checks_and_times_the_kernels(idem):
    output = idem("check", "--device", "cpu", "--only", "add_norm/,promise/tiny/chunk-6", "--report").stdout
    results, report = output.split("paste from here to the end")
    rows = {line.split()[0]: line.split()[1:] for line in report.splitlines() if line}
    errors = [float(error) for error in re.findall(r"add_norm/.* within (\S+),", results)]
    assert rows["device"][0] == "cpu" and rows["add_norm"][:3] == [str(len(errors)), "0", "0"]
    assert float(rows["add_norm"][3]) == max(errors) > 0
    same_bits = sum(map(int, re.findall(r"promise/.*: (\d+) values with the same bits", results)))
    assert rows["promise"][:6] == ["3", "0", "0", "-", "-", str(same_bits)]
    speeds = {name: row for name, row in rows.items() if name.startswith("speed/")}
    assert {name.split("/")[1] for name in speeds} >= {"product", "gdn", "attention"}
    assert all(row[1] == "ms" and 0 < float(row[2]) < float("inf") for row in speeds.values())
    assert report.endswith(f"\n{len(errors) + 3} passed, 0 failed, 0 skipped\n")


def test_info(idem):
    def info(*args):
        return json.loads(idem("info", "--json", *args).stdout)

    assert info()["devices"][0]["id"] == "cpu" and "model" not in info()
    usual, tight = (
        info(*TINY),
        info(*TINY, "--context=100", "--chunk=7", "--threads=3", "--gpu-memory=1.5GiB"),
    )
    assert [tight["plan"][key] for key in ("context", "chunk", "threads")] == [100, 7, 3]
    assert usual["fingerprint"] == tight["fingerprint"] and usual["fingerprint"] in idem("info", *TINY).stdout
    stretched = info(*TINY, "--yarn", 2)
    assert stretched["plan"]["context"] == 2 * usual["model"]["max_context"]
    assert len({usual["fingerprint"], stretched["fingerprint"], info(*PLAIN)["fingerprint"]}) == 3


def test_the_library_example_agrees_with_score(idem, models):
    model, texts = models("llama").directory, ["The first text.", "And a second, longer one."]
    lines = subprocess.check_output(
        [BUILD / "tests" / "example_score", model, *texts], text=True
    ).splitlines()
    scored = idem("score", "-m", model, stdin="\n".join(json.dumps({"text": text}) for text in texts)).stdout
    sums = [sum(json.loads(line)["logprobs"][1:]) for line in scored.splitlines()]
    assert [float(line.split("\t")[0]) for line in lines] == pytest.approx(sums, abs=1e-4)


def test_downloads_show_their_progress(idem, models, tmp_path):
    files = {path.name: path.read_bytes() for path in models("llama").directory.iterdir()}
    with contextlib.closing(MockHub("owner/model", files)) as hub:
        env = {"HF_HUB_CACHE": str(tmp_path), "HF_HOME": str(tmp_path), "HF_ENDPOINT": hub.main.url}
        env |= {"HF_HUB_OFFLINE": "0", "HF_TOKEN": "", "no_proxy": "127.0.0.1"}
        first, again = (idem("tokenize", "-m", "owner/model", stdin="text", env=env) for _ in range(2))
    assert re.search(r"downloading model.safetensors: ([\d.]+ MiB) of \1", first.stderr)
    assert again.stdout == first.stdout and again.stderr == ""
