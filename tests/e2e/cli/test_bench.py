"""The parts of bench/ that need neither a GPU nor torch. The records here are made up."""

import json
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from conftest import BUILD, ROOT

PLAIN = ("--shape", "tiny-plain:f32", "--device", "cpu")


def script(name, *args, status=0):
    command = [sys.executable, "-S", ROOT / "bench" / name, *map(str, args)]  # -S: without any package
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


def measured(**results):
    return {"run": "then", "host": {"device": "a <card>"}, "status": "measured", "results": results}


def prefill(*idem_ms):
    tokens = [128, 512, 1024, 4096, 16384]
    return measured(shape="9b", tokens=tokens, ms={"idem": idem_ms, "floor": [4, 10, 20, 80, 320]})


@pytest.fixture
def render(tmp_path):
    page = tmp_path / "performance.md"
    text = (ROOT / "docs/performance.md").read_text()
    page.write_text(re.sub(r"(<!-- table: \S+ -->\n).*?(<!-- end)", r"\1\2", text, flags=re.DOTALL))

    def run(*files, status=0):
        paths = [tmp_path / f"{i}.json" for i in range(len(files))]
        for path, sections in zip(paths, files, strict=True):
            path.write_text(json.dumps({"sections": sections}))
        done = script("report.py", "--docs", tmp_path, "--render", *paths, status=status)
        return done.stderr if status else page.read_text()

    return run


def verdict(page, what):
    [cells] = re.findall(rf"^\| {what}[^|]*\| at [^|]*\| (.*) \| (.*) \|$", page, re.MULTILINE)
    return cells


def test_targets(render):
    decode = {"tokens": [128, 131072], "tokens_per_s": [150, 80], "bytes": [1e10, 1e10]}
    page = render(
        {
            "prefill-9b": prefill(6, 12, 25.05, 88, 400),
            "decode": measured(**decode, copy_bytes_per_s=2e12),
            "load": measured(shape="9b", bytes=1e9, seconds=[9, 3, 2]),
            "products": measured(table=[["Product", "1"], ["Geometric mean: 0.981; lowest: 0.71", "0.98"]]),
            "attention": measured(table=[["Tokens", "4096", "32768"], ["Speed", "0.95", "0.85"]]),
            "flashqla": {"status": "not installed"},
        }
    )
    for what, figure, result in [
        ("Prefill, 9B, 128 ", "1.50x", "met"),
        ("Prefill, 9B, 1024 ", "1.25x", "**missed**"),
        ("Prefill, 27B, 128 ", "", "not measured"),
        ("Decode, 9B, context of 128", "75.0%", "met"),
        ("Decode, 9B, context of 131072", "40.0%", "**missed**"),
        ("Loading", "3.00 s", "met"),
        ("Products.*mean", "0.98x", "met"),
        ("Products.*lowest", "0.71x", "**missed**"),
        ("Attention, 4096", "0.95x", "met"),
        ("Attention, 32768", "0.85x", "**missed**"),
    ]:
        assert verdict(page, what) == (figure, result)
    assert "Not measured: not installed." in page


def test_later_files_win_and_prose_stays(render, tmp_path):
    page = tmp_path / "performance.md"
    page.write_text(page.read_text() + "Last words.\n")
    first, second = {"prefill-9b": prefill(9, 9, 9, 9, 9)}, {"prefill-9b": prefill(5, 12, 22, 88, 400)}
    text = render(first, second, {"prefill-9b": {"status": "failed"}})
    assert verdict(text, "Prefill, 9B, 128 ") == ("1.25x", "met")
    assert text.endswith("Last words.\n") and render(second) == text
    labels = [element.text for element in ElementTree.parse(tmp_path / "prefill.svg").iter()]
    assert "25,600" in labels and "32,000" in labels


def test_sections_without_results_keep_their_tables(render):
    def load(seconds, run):
        return {"load": measured(shape="9b", bytes=1e9, seconds=[seconds]) | {"run": run}}

    first, second = {"prefill-9b": prefill(5, 12, 22, 88, 400)}, load(3, "later")
    render(first, load(9, "then"))
    text = render(second, {"prefill-9b": {"status": "failed"}})
    assert verdict(text, "Prefill, 9B, 128 ") == ("1.25x", "met")
    assert verdict(text, "Loading") == ("3.00 s", "met")
    assert "| `prefill-9b` | then |" in text and "| `load` | later |" in text
    assert render({}) == text == render(first, second)


def test_long_prompt_targets(render):
    def step(context, tokens, ms):
        figures = {"ms": ms, "stages": {"moe": ms / 2}, "decode_tokens_per_s": 50}
        return {"context": context, "tokens": tokens, "cached_tokens": context, **figures}

    steps = [
        step(0, 32768, 2048),
        step(0, 240000, 24000),
        *(step(131072, 2085, ms) for ms in (300, 900, 200)),
    ]
    times = {"idem": [100, 300], "scores": [300, 700], "topk": [150, 200]}
    page = render(
        {
            "prefill-next": measured(steps=steps),
            "selection": measured(queries=256, tokens=[131072, 240000], us=times),
        }
    )
    assert verdict(page, "Prefill, Flash-Next") == ("16,000", "met")
    assert verdict(page, "The same, 240000") == ("62.5%", "**missed**")
    assert verdict(page, "QSA.*131072") == ("4.50x", "met")
    assert verdict(page, "QSA.*240000") == ("3.00x", "**missed**")
    assert "| Stage `moe`, ms | 1,024.0 | 12,000.0 | 150.0 |" in page


def test_streaming_targets(render):
    def run(ms, n_bytes, digest):
        phase = {"tokens": 32768, "ms": ms, "bytes": n_bytes, "uses": n_bytes and 8, "hits": 1}
        sizes = {"peak_bytes": 17 << 30, "streamed_bytes": n_bytes, "cached_experts": 64, "chunk": 16384}
        jobs = {"timed": {"prefill": phase, "decode": phase}, "short": {"prefill": phase}}
        return {**sizes, **jobs, "load_seconds": 9, "digest": digest}

    runs = [run(4096, 80e9, "a"), run(2048, 0, "b")]
    page = render({"streaming": measured(budget_bytes=16 << 30, bus_bytes_per_s=40e9, runs=runs)})
    assert verdict(page, "Streaming") == ("8,000", "met")
    assert verdict(page, "The same: peak") == ("17.00 GiB", "**missed**")
    assert verdict(page, "The same: digests") == ("2", "**missed**")
    assert "| The bus's limit for it, tokens/s | 16,384 |  |\n| Its hit rate | 12.5% |  |" in page


def test_follow_ups_come_from_the_cache():
    command = [BUILD / "bench_long", "cpu", "tiny-next"]
    steps = map(json.loads, subprocess.check_output([*command, "40", "150", "70+9", "150+9"]).splitlines())
    assert [(s["cached_tokens"], s["tokens"]) for s in steps] == [(0, 40), (0, 150), (70, 9), (150, 9)]
    refused = subprocess.run([*command, "70+"], capture_output=True, text=True)
    assert refused.returncode == 1 and "a step is N or C+N" in refused.stderr


def test_lost_marker(render, tmp_path):
    page = tmp_path / "performance.md"
    broken = page.read_text().replace("<!-- end -->", "", 1)
    page.write_text(broken)
    assert "has no `<!-- end -->`" in render({}, status=1)
    assert page.read_text() == broken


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
