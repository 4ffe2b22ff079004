"""`idem bench`, and the scripts of bench/ on tiny shapes. Nothing here judges a speed."""

import base64
import importlib
import json
import re
import subprocess
import sys

import gguf
import numpy as np
import pytest
from conftest import BUILD, HAS_XGRAMMAR, ROOT

PLAIN = ("--shape", "tiny-plain:f32", "--device", "cpu")
IDEM = ("--idem", BUILD / "idem")


def script(name, *args, status=0, packages=False):
    command = [sys.executable, *([] if packages else ["-S"]), ROOT / "bench" / name, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == status, done.stderr
    return done


def test_report_renders_the_latest_results(tmp_path):
    def prefill(idem_ms):
        results = {"shape": "9b", "tokens": [128], "ms": {"idem": [idem_ms], "floor": [4]}}
        return {"run": "then", "host": {"device": "a card"}, "status": "measured", "results": results}

    paths = [tmp_path / f"{i}.json" for i in range(3)]
    for path, record in zip(paths, [prefill(9), prefill(5), {"status": "failed"}], strict=True):
        path.write_text(
            json.dumps({"sections": {"prefill-9b": record, "flashqla": {"status": "not installed"}}})
        )
    page = script("report/run.py", "--render", *paths).stdout
    assert "| idem, tokens/s | 25,600 |" in page and "| 1.25x |" in page and "device: a card" in page
    assert "Not measured: not installed." in page


def test_comparison_goes_on_without_the_peer(tmp_path):
    script("peers/random_gguf.py", "tiny-moe", "--directory", tmp_path, packages=True)
    work = [
        "--prefill",
        9,
        "--one",
        "4+2",
        "--many",
        "4+2",
        "--sequences",
        3,
        "--requests",
        "5+3",
        "--repeat",
        1,
    ]
    options = [*IDEM, "--device", "cpu", "--llama", tmp_path, "--json", tmp_path / "results.json"]
    done = script("peers/llama.py", tmp_path / "tiny-moe.gguf", *work, *options, status=1)
    assert done.stderr.count("llama.cpp failed") == 4
    records = json.loads((tmp_path / "results.json").read_text())
    assert [record["details"]["sequences"] for record in records] == [1, 1, 3, 1]
    assert records[-1]["tokens_per_s"] == pytest.approx(8000 / records[-1]["details"]["total_ms"])

    half = [
        record | {"engine": "llama.cpp", "tokens_per_s": record["tokens_per_s"] / 2} for record in records
    ]
    (tmp_path / "peer.json").write_text(json.dumps(half))
    table = script("peers/llama.py", "--earlier", tmp_path / "results.json", tmp_path / "peer.json").stdout
    assert table.count("| 2.00x |") == 4 and "| tiny-moe | Whole request, 5 + 3 |" in table


@pytest.mark.parametrize(("type_name", "error"), [("Q4_K", 0.085), ("Q6_K", 0.02)])
def test_k_quants_read_back(monkeypatch, type_name, error):
    """Steps of 1/15 of a group's range, or 1/31 of its largest value, leave these errors in normal values."""
    monkeypatch.syspath_prepend(ROOT / "bench")
    matrix = np.random.default_rng(0).standard_normal((16, 512), np.float32)
    matrix[3, :256] = 0
    blocks = importlib.import_module("quantize").quantize(matrix, type_name)
    values = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[type_name])
    assert (values - matrix).std() <= error and not values[3, :256].any()


@pytest.mark.long
def test_load():
    work = [
        "--clients",
        1,
        5,
        "--input",
        70,
        "--output",
        4,
        "--beside",
        300,
        "--verify",
        2,
        "--temperature",
        1,
    ]
    done = script("load.py", *IDEM, f"--serve={' '.join(PLAIN)}", *work, packages=True)
    alone, many, beside = map(json.loads, done.stdout.splitlines())
    assert (alone["requests"], many["requests"], many["verified"], many["different"]) == (2, 10, 2, 0)
    assert many["tokens_per_s"] / many["output_tokens_per_s"] == pytest.approx(74 / 4, rel=0.01)
    assert (beside["verified"], beside["different"]) == (1, 0) and beside["reply_tokens_per_s"] > 0


@pytest.mark.long
@pytest.mark.skipif(not HAS_XGRAMMAR, reason="this build has no XGrammar")
def test_load_under_a_schema(tmp_path):
    """Only the given vocabulary can spell the second schema's reply in fewer tokens than are asked for."""
    vocabulary, short = tmp_path / "words.tiktoken", tmp_path / "short.json"
    vocabulary.write_bytes(base64.b64encode('"é words here"'.encode()) + b" 0\n")
    short.write_text('{"const": "é words here"}', encoding="utf-8")
    script("peers/random_gguf.py", "tiny", "--vocabulary", vocabulary, "--directory", tmp_path, packages=True)
    work = [
        *IDEM,
        f"--serve=-m {tmp_path}/tiny.gguf --device cpu",
        "--clients",
        3,
        "--input",
        5,
        "--output",
        9,
    ]
    work += ["--body", '{"logit_bias": {"0": 100}}', "--verify", 1, "--schema"]
    schemas = sorted(map(str, (ROOT / "bench/schemas").glob("*.json")))
    runs = map(json.loads, script("load.py", *work, *schemas, packages=True).stdout.splitlines())
    assert [run["body"].get("json_schema") for run in runs] == [None, *schemas]
    assert "ended early" in script("load.py", *work, short, status=1, packages=True).stderr


@pytest.mark.long
def test_accuracy_of_a_trained_model(tmp_path):
    script("train_small.py", tmp_path, "--seconds", 10, "--device", "cpu", packages=True)
    options = [*IDEM, "--model", tmp_path, "--tokens", 128, "--window", 64, "--torch-device", "cpu"]
    page = script("accuracy.py", "cpu/auto/f16", *options, "--quantize", "Q6_K", packages=True).stdout
    stored, quantized = map(float, re.findall(r"\| f16 \|.* \| (\S+) \|$", page, re.M))
    assert quantized == pytest.approx(stored, rel=0.02)  # perplexities: the GGUF file is the same model


def test_follow_ups_come_from_the_cache():
    command = [BUILD / "bench_long", "cpu", "tiny-next"]
    steps = map(json.loads, subprocess.check_output([*command, "40", "150", "70+9", "150+9"]).splitlines())
    assert [(s["cached_tokens"], s["tokens"]) for s in steps] == [(0, 40), (0, 150), (70, 9), (150, 9)]
    refused = subprocess.run([*command, "70+"], capture_output=True, text=True)
    assert refused.returncode == 1 and "a step is N or C+N" in refused.stderr


def test_needle(models, tmp_path):
    model, path = models("qwen3_5").directory, tmp_path / "needle.json"
    options = ["--idem", BUILD / "idem", "--json", path, "--device", "cpu"]
    table = script("needle.py", "-m", model, "--tokens", 500, 8193, *options).stdout
    assert table.count("| missed") == table.count("| skipped") == 5  # the weights are random
    results = json.loads(path.read_text())
    assert results["skipped"] == [8193]
    assert all(300 < trial["prompt_tokens"] <= 500 - 48 for trial in results["trials"])
    assert len({trial["code"] for trial in results["trials"]}) == 5


def test_sequences_generate_together(idem):
    options = ["bench", *PLAIN, "--prompt", 70, "--generate", 3, "--repeat", 1, "--json"]
    rows = json.loads(idem(*options, "--sequences", "1,5", "--chunk", 64, "--top-p", 0.9, "--profile").stdout)
    assert [row["sequences"] for row in rows] == [1, 5]
    for row in rows:
        assert row["decode_tokens_per_s"] * row["step_ms"] == pytest.approx(1000 * row["sequences"])
        calls = {stage["stage"]: stage["calls"] for stage in row["profile"]["decode"]}
        assert calls["head"] == 3  # so each pass had all the sequences
    assert (
        "did not all generate together" in idem(*options, "--sequences", 4, "--context", 256, status=1).stderr
    )
    assert "raise --chunk" in idem(*options, "--sequences", 9, "--chunk", 8, status=1).stderr
    assert "a whole number" in idem("info", *PLAIN, "--sequences", "1,5", status=2).stderr
