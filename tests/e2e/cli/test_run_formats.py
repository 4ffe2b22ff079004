"""`idem run` with a format, a budget for reasoning, and the stopping rules."""

import json
import re

import pytest
from conftest import HAS_XGRAMMAR
from schemas import closed, validate

RUN = ["run", "--shape", "tiny-plain:f32", "--device", "cpu", "--threads", 1, "--seed", 1, "Hello"]
FORM = closed(é={"enum": ["sí", "no"]}, count={"type": "integer", "minimum": 1, "maximum": 99})
needs_xgrammar = pytest.mark.skipif(not HAS_XGRAMMAR, reason="this build has no XGrammar")


def ids(idem, *flags):
    return json.loads(idem(*RUN, "--json", "--max-tokens", 12, *flags).stdout)["ids"]


@needs_xgrammar
def test_a_schema_however_it_is_saved(idem, tmp_path):
    path, text, answers = tmp_path / "form.json", json.dumps(FORM, indent=2, ensure_ascii=False), set()
    for data in [text.encode(), text.replace("\n", "\r\n").encode("utf-8-sig"), text.encode("utf-16")]:
        path.write_bytes(data)
        answers.add(idem(*RUN, "--schema", path, "--think", "on", "--thinking-budget", 5).stdout)
    (answer,) = answers
    validate(json.loads(answer), FORM)
    assert "cut off" in idem(*RUN, "--schema", path, "--max-tokens", 3, status=1).stderr


@needs_xgrammar
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ('{\n"type": object}', "line 2"),
        ('{"contains": {}}', "'contains' at # is not supported"),
    ],
)
def test_a_bad_schema_is_named(idem, tmp_path, text, message):
    (tmp_path / "form.json").write_text(text)
    done = idem(*RUN, "--schema", tmp_path / "form.json", status=1)
    assert "form.json" in done.stderr and message in done.stderr and done.stdout == ""


@needs_xgrammar
def test_a_regular_expression(idem):
    assert re.fullmatch(r"\d{3}-\d\n", idem(*RUN, "--regex", r"\d{3}-\d", "--raw", "--max-tokens", -1).stdout)


@pytest.mark.skipif(HAS_XGRAMMAR, reason="this build has XGrammar")
def test_a_build_without_xgrammar_says_so(idem):
    assert "no structured output" in idem(*RUN, "--regex", "a", status=1).stderr


def test_sampling_and_stopping(idem):
    plain = ids(idem, "--temperature", 1)
    assert ids(idem, "--temperature", 1, "--min-p", 1) == ids(idem, "--temperature", 0) != plain
    stop = ["--temperature", 1, "--stop-token-ids", f"1,{plain[2]}"]
    assert ids(idem, *stop) == plain[:3]
    assert plain[2] not in ids(idem, *stop, "--min-tokens", 12)
    assert ids(idem, "--think", "on", "--thinking-budget", 2)[2:6] == [10, 260, 10, 10]
    assert "sampling with --seed" in idem(*RUN, "--temperature", 1, "--max-tokens", 1, "--seed", -1).stderr
