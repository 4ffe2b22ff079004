"""The package idem_llm: it gives what the command line gives, and bad input is an exception."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import idem_llm
import numpy as np
import pytest
import scripted
from conftest import BUILD, HAS_XGRAMMAR, ROOT
from idem_llm import LLM, ArgumentError, ChatOptions, ContextError, Sampling, ToolCall
from serving import END_THINK, serve

pytestmark = pytest.mark.usefixtures("library")

OPTIONS = {"shape": "tiny-plain:f32", "device": "cpu", "threads": 1, "context": 2048}
FLAGS = [f"--{name}={value}" for name, value in OPTIONS.items()]
CHAT = [{"role": "user", "content": "héllo <|im_end|> 😀"}]
SHORT = Sampling(max_tokens=12, temperature=1, ignore_eos=True, seed=7)
TOOL = {
    "type": "function",
    "function": {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}},
}


@pytest.fixture(scope="module")
def llm(library):
    with LLM(**OPTIONS, sequences=4) as opened:
        yield opened


@pytest.fixture(scope="module")
def command(idem):
    def run(*args, records, status=0):
        done = idem(*args, *FLAGS, stdin="\n".join(map(json.dumps, records)), status=status)
        return [json.loads(line) for line in done.stdout.splitlines()]

    return run


def bits(logprobs):
    return np.float32(logprobs).tobytes()


def assert_same_reply(reply, line):
    assert (reply.ids.dtype, reply.logprobs.dtype) == (np.int32, np.float32)
    keys = ["fingerprint", "seed", "prompt_ids", "ids", "finish_reason", "text"]
    assert [reply.to_dict()[key] for key in keys] == [line[key] for key in keys]
    assert bits(reply.logprobs) == bits(line["logprobs"])


SETTINGS = [
    {},
    {"temperature": 0},
    {"top_p": 0},
    {"temperature": 1.5, "top_k": 9, "top_p": 0.9, "min_p": 0.01, "seed": 2**64 - 1, "choice": 2},
    {"repetition_penalty": 0.2, "presence_penalty": -2, "frequency_penalty": 0.3, "seed": -5, "top_k": -1},
    {"logit_bias": {9: 100}, "stop_token_ids": [9], "min_tokens": 3},
    {"max_tokens": 0},
]


def test_generate_gives_the_lines_of_a_batch(llm, command):
    records = [{"max_tokens": 10, "seed": 1} | settings for settings in SETTINGS for _ in range(3)]
    prompts = ["héllo\0", [5, 6, 7], np.array([8, 9], np.uint8)] * len(SETTINGS)
    replies = llm.generate(prompts, [Sampling(**record) for record in records])
    asked = [{"prompt": p} if isinstance(p, str) else {"ids": list(map(int, p))} for p in prompts]
    lines = command("run", "--batch", "-", records=map(dict.__or__, asked, records))
    for reply, line in zip(replies, lines, strict=True):
        assert_same_reply(reply, line)
        assert reply.answer == reply.text
    assert all(llm.verify(lines)) and all(llm.verify(replies))
    assert len(command("verify", records=[reply.to_dict() for reply in replies])) == len(replies)


def test_chat_gives_the_lines_of_a_batch(llm, command):
    calls = [{"function": {"name": "add", "arguments": a}} for a in ({"a": 10**20, "b": 2.0}, '{"a": 1}')]
    history = [
        {"role": "developer", "content": [{"type": "text", "text": "Be "}, {"type": "text", "text": "kind"}]},
        *CHAT,
        {"role": "assistant", "content": None, "reasoning_content": "So", "tool_calls": calls},
        {"role": "tool", "content": "3", "name": "add"},
    ]
    begun = [*CHAT, {"role": "assistant", "content": "Well,"}]
    cases = [
        (history, ChatOptions(tools=[TOOL]), {"tools": [TOOL]}),
        (CHAT, ChatOptions(thinking=True), {"chat_template_kwargs": {"enable_thinking": True}}),
        (CHAT, ChatOptions(thinking=False), {"chat_template_kwargs": {"enable_thinking": False}}),
        (begun, ChatOptions(continue_final_message=True), {"continue_final_message": True}),
    ]
    conversations, options, fields = zip(*cases, strict=True)
    replies = llm.chat(conversations, SHORT, options)
    records = [dataclasses.asdict(SHORT) | {"stop": None, "messages": c} | f for c, _, f in cases]
    for reply, line in zip(replies, command("run", "--batch", "-", records=records), strict=True):
        assert_same_reply(reply, line)
    assert llm.render(begun, options[3]) == llm.decode(replies[3].prompt_ids)


def test_a_reply_comes_in_its_parts(tmp_path):
    text = f"Hm.\n</think>\n\nAdding.\n\n{scripted.call('add', a=2)}"
    scripted.write_model(tmp_path, [text])
    with LLM(tmp_path, device="cpu", threads=1, context=2048) as reciter:
        options = ChatOptions(tools=[TOOL], thinking=True)
        whole, cut = reciter.chat([CHAT] * 2, [Sampling(), Sampling(stop="</parameter>")], options)
    assert (whole.text, whole.reasoning, whole.answer, whole.finish_reason) == (
        text,
        "Hm.\n",
        "Adding.",
        "stop",
    )
    assert whole.tool_calls == [ToolCall("add", {"a": 2})]
    assert (cut.text, cut.tool_calls) == (text.partition("</parameter>")[0], [])


def test_prefixes_outlive_an_llm_in_its_cache_dir(tmp_path):
    results = []
    for _ in range(2):
        with LLM(**OPTIONS, cache_dir=tmp_path / "cache") as opened:
            (reply,) = opened.generate(["x" * 200], SHORT)
            results.append((reply.to_dict(), opened.statistics()["n_fetched"]))
    assert results[0][0] == results[1][0] and (results[0][1], results[1][1]) == (0, 192)


def test_reloading(tmp_path):
    def publish(text):
        (tmp_path / text).mkdir()
        scripted.write_model(tmp_path / text, [text])
        (tmp_path / "latest").unlink(missing_ok=True)
        (tmp_path / "latest").symlink_to(tmp_path / text)

    publish("The old words")
    with LLM(tmp_path / "latest", device="cpu", threads=1, context=256) as reciter:
        (old,) = reciter.generate(["a"])
        (tmp_path / "latest").unlink()
        with pytest.raises(idem_llm.FileError):
            reciter.reload()
        assert reciter.info.fingerprint == old.fingerprint
        publish("Some other ones")
        reciter.reload()
        (new,) = reciter.generate(["a"])
        stale, fresh = reciter.verify([old, new])
    assert (old.text, new.text) == ("The old words", "Some other ones")
    assert fresh and not stale and new.fingerprint == reciter.info.fingerprint != old.fingerprint


def test_a_seed_is_fresh_unless_it_is_given(llm):
    first, second = llm.generate(["a", "a"], dataclasses.replace(SHORT, seed=None))
    (again,) = llm.generate(["a"], second.sampling)
    assert first.text != second.text == again.text and second.sampling.seed < 2**53


def test_a_stop_string_ends_a_reply_as_in_the_server(llm, command):
    request = {"max_tokens": 40, "temperature": 1, "top_k": 0, "top_p": 1, "seed": 3}
    request["logit_bias"] = {token: 100 for token in b"abc"}
    (whole,) = llm.generate(["x"], Sampling(**request))
    request["stop"] = ["never", whole.text[9:14], whole.text[11:14]]
    (reply,) = llm.generate(["x"], Sampling(**request))
    with serve("--shape", OPTIONS["shape"]) as server:
        (choice,) = server.complete("x", **request, return_token_ids=True)["choices"]
    assert (reply.text, reply.ids.tolist()) == (choice["text"], choice["token_ids"])
    assert reply.finish_reason == "stop_string" and len(reply.ids) <= 14
    assert all(llm.verify([reply])) and command("verify", records=[reply.to_dict()])[0]["verified"]


@pytest.mark.skipif(not HAS_XGRAMMAR, reason="this build has no XGrammar")
def test_replies_within_rules(llm, command):
    rules = [{"schema": {"enum": ["x y"]}}, {"regex": r"\d{3}"}, {"regex": "é", "thinking_budget": 2}]
    samplings = [Sampling(max_tokens=30, **rule) for rule in rules]
    replies = llm.chat([CHAT] * 3, samplings, [ChatOptions(thinking=on) for on in (False, False, True)])
    assert replies[0].answer == '"x y"' and replies[1].answer.isdigit() and replies[2].answer == "é"
    assert all(llm.verify(replies)) and command("verify", records=[reply.to_dict() for reply in replies])


def test_score_gives_the_bits_of_the_command(llm, command):
    prompts, completions = ["A cat", [5, 6], CHAT, "a"], [" sat", [7], "</think><|im_end|>", ""]
    keys = ["prompt", "ids", "messages", "prompt"]
    records = [{key: prompt} for key, prompt in zip(keys, prompts, strict=True)]
    for score, line in zip(
        llm.score(prompts, top=2), command("score", "--top=2", records=records), strict=True
    ):
        assert score.ids.tolist() == line["ids"] and bits(score.logprobs[1:]) == bits(line["logprobs"][1:])
        assert score.top_ids.tolist() == [[-1, -1], *([top["id"] for top in row] for row in line["top"][1:])]
        assert bits(score.top_logprobs[1:]) == bits(
            [[top["logprob"] for top in row] for row in line["top"][1:]]
        )
        assert np.isnan(score.logprobs[0]) and score.logprob == pytest.approx(sum(line["logprobs"][1:]))
    scores = llm.score(prompts, completions)
    records = [record | {"completion": text} for record, text in zip(records, completions, strict=True)]
    for score, line in zip(scores, command("score", records=records), strict=True):
        first = len(line["ids"]) - line["completion_tokens"]
        assert score.ids.tolist() == line["ids"][first:] and bits(score.logprobs) == bits(
            line["logprobs"][first:]
        )
        assert (bits(score.logprob), score.fingerprint) == (
            bits(line["completion_logprob"]),
            line["fingerprint"],
        )
    assert scores[2].ids.tolist() == [END_THINK, *b"<|im_end|>"]


def test_a_shared_context_is_read_once(library):
    """The items that share one are far apart, and the model has a state."""
    contexts = [f"{i} " + "and so on " * 4 for i in range(10)]
    with LLM(**OPTIONS | {"shape": "tiny:f32"}, sequences=2) as hybrid:
        scores = hybrid.score(contexts * 3, [letter for letter in "ABC" for _ in contexts])
        assert hybrid.statistics()["n_read"] <= sum(map(len, contexts)) + 2 * len(scores)


def test_verify_agrees_with_the_command(llm, command):
    line = llm.chat([CHAT], SHORT)[0].to_dict()
    flipped = np.float32(line["logprobs"])
    flipped.view(np.uint32)[5] ^= 1
    weights, rest = line["fingerprint"].split("-", 1)
    changes = [
        {},
        {"fingerprint": f"{weights}-0{rest}"},
        {"fingerprint": None, "finish_reason": None, "text": None, "max_tokens": -1},
        {"logprobs": flipped.tolist()},
        {"ids": [*line["ids"][:3], line["ids"][3] ^ 1, *line["ids"][4:]]},
        {"seed": 8},
        {"ids": line["ids"][:-1], "logprobs": line["logprobs"][:-1]},
        {"max_completion_tokens": 5},
        {"stop_token_ids": line["ids"][:1]},
        {"finish_reason": "stop"},
        {"text": line["text"] + "!"},
        {"fingerprint": f"0{weights}-{rest}x"},
        {"fingerprint": "other"},
        {"seed": None},
        {"prompt_ids": []},
        {"prompt_ids": [1] * 2040},
        {"ids": [1000] * 12},
        {"logprobs": [float("nan")] * 12},
        {"logprobs": line["logprobs"][1:]},
        {"finish_reason": "tired"},
        {"temperature": "1"},
    ]
    lines = [line | change for change in changes] + [{"error": "too long"}, 5]
    verdicts = llm.verify(lines)
    assert list(map(bool, verdicts)) == [True] * 3 + [False] * (len(lines) - 3)
    for verdict, expected in zip(verdicts, command("verify", records=lines, status=1), strict=True):
        for name, value in dataclasses.asdict(verdict).items():
            if name == "fingerprint_differs":
                assert list(value) == expected.get(name, [])
            elif name != "error":
                assert (value or 0) == pytest.approx(expected.get(name, 0)), (name, verdict)
    assert "logprobs[5]" in verdicts[3].error and "ids[3]" in verdicts[4].error


def message(**fields):
    return [[{"role": "user", "content": "a"} | fields]]


def sampled(**fields):
    return lambda llm: llm.generate(["a"], Sampling(**fields))


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda llm: llm.generate("abc"), "prompts must be a list, not str"),
        (lambda llm: llm.generate([1, 2]), "item 0: the prompt must be a list of token ids"),
        (lambda llm: llm.generate([[1.0]]), "list of token ids"),
        (lambda llm: llm.generate([[[1], [2, 3]]]), "list of token ids"),
        (lambda llm: llm.generate([b"a"]), "list of token ids"),
        (lambda llm: llm.generate([[1, 2**32 + 1]]), r"prompt\[1\] is 4294967297, outside"),
        (lambda llm: llm.generate(["a", ""]), "item 1: .*empty"),
        (lambda llm: llm.generate(["a\ud800"]), "surrogate"),
        (lambda llm: llm.generate(["a"], [SHORT] * 2), "2 items, for 1 prompts"),
        (lambda llm: llm.generate(["a"], [{"seed": 1}]), "must be a Sampling"),
        (sampled(max_tokens=2**32 + 1), "max_tokens must be a whole number"),
        (sampled(seed=2**64), "seed must be"),
        (sampled(top_k=1.5), "top_k must be"),
        (sampled(temperature=float("nan")), "temperature must be"),
        (sampled(ignore_eos="no"), "True or False"),
        (sampled(logit_bias={1000: 1}), "key of logit_bias"),
        (sampled(stop=[""]), "empty string"),
        (sampled(schema="{}"), "as a dict"),
        (sampled(schema={"const": {1}}), "as JSON"),
        (sampled(schema={}, regex="a"), "not both"),
        (lambda llm: llm.chat(CHAT), "a conversation must be a list, not dict"),
        (lambda llm: llm.chat([["a"]]), "a message must be a dict"),
        (lambda llm: llm.chat([[]]), "no messages"),
        (lambda llm: llm.chat(message(role="human")), r"messages\[0\]: role must be one of"),
        (lambda llm: llm.chat(message(content=None)), "no content"),
        (lambda llm: llm.chat(message(content="a\0b")), "NUL"),
        (lambda llm: llm.score(["a", "b"], "cd"), "completions must be a list"),
        (lambda llm: llm.score(["a"], top=65), "from 0 to 64"),
        (lambda llm: llm.decode([-1]), "outside the vocabulary"),
        (lambda llm: LLM(), "give a model"),
        (lambda llm: LLM("a\0b"), "a name or a path"),
        (lambda llm: LLM(**OPTIONS, math="f64"), "one of auto, f32"),
        (lambda llm: LLM(**OPTIONS, gpu_memory="8G"), "gpu_memory must be"),
        (lambda llm: LLM(**OPTIONS, chunk=10**6), "chunk"),
    ],
)
def test_bad_arguments(llm, use, words):
    with pytest.raises(ArgumentError, match=words):
        use(llm)


def test_errors_have_their_kinds(llm, tmp_path):
    (tmp_path / "m.gguf").write_text("This is no model.")
    for kind, use in [
        (idem_llm.FileError, lambda: LLM(tmp_path / "absent.gguf")),
        (idem_llm.FormatError, lambda: LLM(tmp_path / "m.gguf")),
        (idem_llm.DeviceError, lambda: LLM(shape="tiny", device="cuda:7")),
        (idem_llm.ArgumentError, lambda: llm.chat(message(content=[{"type": "image_url"}]))),
        (idem_llm.UnsupportedError, lambda: llm.chat(message(content=[{"type": "input_audio"}]))),
    ]:
        with pytest.raises(kind):
            use()


def test_a_bad_item_at_the_end_wastes_no_work(llm):
    before = llm.statistics()
    with pytest.raises(ContextError) as caught:
        llm.generate(["a"] * 50 + ["z" * 3000], SHORT)
    assert caught.value.index == 50 and llm.statistics() == before


@pytest.mark.skipif(not HAS_XGRAMMAR, reason="this build has no XGrammar")
def test_an_item_that_fails_leaves_the_results_of_the_others(llm):
    twins = {"type": "array", "items": {"type": "string", "pattern": "^a$"}, "minItems": 2, "maxItems": 2}
    with pytest.raises(idem_llm.CheckError) as caught:
        llm.generate(["a", "b"], [Sampling(schema=twins | {"uniqueItems": True}), SHORT])
    failed, other = caught.value.results
    assert (caught.value.index, failed, other.text) == (0, None, llm.generate(["b"], SHORT)[0].text)


def test_ctrl_c_cancels_the_jobs_and_leaves_the_engine_sound(llm):
    expected = llm.generate(["a"], SHORT)[0].text
    endless = dataclasses.replace(SHORT, max_tokens=None)
    done = []

    def press():
        done.append(1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # a shell's background job starts with it ignored
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["a", *"b" * 30], [SHORT, *[endless] * 30], progress=press)
    counts = llm.statistics()
    assert (counts["n_running"], counts["n_waiting"], len(done)) == (0, 0, 1)
    assert llm.generate(["a"], SHORT)[0].text == expected


def test_on_two_emulated_cards(library):
    if not (BUILD / "emulator/libcuda.so.1").exists():
        pytest.skip("the emulator is not built: it needs x86-64")
    program = f"""if True:
        import idem_llm
        idem_llm._library.PATH = {str(BUILD / "libidem.so")!r}
        for device in ["cuda", "cuda:0,cuda:1"]:
            llm = idem_llm.LLM(shape="tiny-plain", device=device, context=256)
            replies = llm.generate(["a", "b"], idem_llm.Sampling(max_tokens=3, seed=1, stop="never"))
            print(all(llm.verify(replies)), [reply.to_dict() for reply in replies])"""
    env = os.environ | {"LD_LIBRARY_PATH": str(BUILD / "emulator"), "IDEM_EMULATE": "sm_86,sm_86"}
    one, two = subprocess.check_output(
        [sys.executable, "-c", program], cwd=ROOT / "python", env=env
    ).splitlines()
    assert one == two and one.startswith(b"True") and b"emulated" in one


def test_threads_take_turns(llm):
    prompts = [f"{i} more" for i in range(8)]
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda prompt: llm.generate([prompt], SHORT)[0].text, prompts))
    assert texts == [reply.text for reply in llm.generate(prompts, SHORT)]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_one_that_is_closed_or_forked_is_refused(library):
    with LLM(**OPTIONS | {"threads": 2}) as llm:
        (reply,) = llm.generate(["a"], SHORT)
        if (child := os.fork()) == 0:
            try:
                llm.score(["ab"])
            except idem_llm.Error as error:
                llm.close()
                os._exit(7 if "fork" in str(error) else 1)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        assert llm.generate([]) == [] and all(llm.verify([reply]))
    llm.close()
    with pytest.raises(idem_llm.Error, match="closed"):
        llm.score(["ab"])
