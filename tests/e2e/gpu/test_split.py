"""Layers on several devices, KV pages in host memory, and the int8 KV."""

import json
import re

import pytest
from conftest import BUILD
from models import assert_logprobs_match, random_ids
from serving import serve

EMULATOR = BUILD / "emulator"
needs_emulator = pytest.mark.skipif(
    not (EMULATOR / "libcuda.so.1").exists(), reason="the emulator needs x86-64"
)
PAIR = ["--device", "cuda:0,cuda:1"]


def emulating(cards, mib=2048):
    return {"LD_LIBRARY_PATH": str(EMULATOR), "IDEM_EMULATE": cards, "IDEM_EMULATE_MIB": str(mib)}


@pytest.fixture
def info(idem):
    def run(cards, *options, shape="tiny", mib=2048):
        return json.loads(
            idem("info", "--shape", shape, "--json", *options, env=emulating(cards, mib)).stdout
        )

    return run


def assert_checks_pass(idem, *options, env=None):
    report = idem("check", *options, env=env).stdout
    assert re.search(r"^[1-9]\d* passed, 0 failed, 0 skipped", report, re.MULTILINE)


@needs_emulator
@pytest.mark.parametrize(
    ("math", "only"),
    [
        ("f16", "split/tiny/,split/tiny-next/"),
        ("bf16", "kv-int8/,kv-host/tiny-plain/plain,kv-host/tiny-next/"),
    ],
)
def test_self_test_on_two_cards(idem, math, only):
    assert_checks_pass(idem, *PAIR, "--math", math, "--only", only, env=emulating("sm_86,sm_86"))


def test_random_workload_of_the_cache_across_devices(idem):
    devices = ["--device", "cpu,cpu", "--split", "3,1", "--kv", "int8", "--threads", 1]
    assert_checks_pass(idem, "--shape", "tiny:f32", *devices, "--only", "cache/,promise/model/batch")


def test_server_gives_the_reply_of_one_device():
    request = {"prompt": list(range(100)), "max_tokens": 3, "n": 2, "seed": 1, "echo": True, "logprobs": 2}
    replies = []
    for device in ["cpu", "cpu,cpu,cpu"]:
        with serve("--shape", "tiny-next:f32", "--device", device, "--threads", 1) as server:
            replies.append(server.call("/v1/completions", request))
    for field in ["choices", "system_fingerprint"]:
        assert replies[0][field] == replies[1][field]


@needs_emulator
def test_only_mixed_cards_have_the_split_in_their_fingerprint(info):
    def fingerprint(cards, *options):
        return info(cards, *options)["fingerprint"]

    alone = fingerprint("sm_86")
    assert alone == fingerprint("sm_86,sm_86", *PAIR, "--split", "1,3", "--kv-memory", "1")
    assert alone == fingerprint("sm_86", "--device", "cuda,cuda:0")
    assert fingerprint("sm_86", "--kv", "int8") == alone.replace("kv-bf16", "kv-int8") != alone
    mixed = [fingerprint("sm_86,sm_89", *PAIR, "--split", split) for split in ["1,3", "2,2", "3,1"]]
    assert len({alone, *mixed}) == 4 and fingerprint("sm_86,sm_89", *PAIR) in mixed
    assert fingerprint("sm_86,sm_89", "--device", "cuda:0,cuda:0,cuda:1", "--split", "1,1,2") == mixed[1]


@needs_emulator
def test_layers_follow_the_memory_and_a_card_named_twice_is_shared(info):
    options = ["--device", "cuda:0,cuda:1,cuda:0", "--context", 4096, "--gpu-memory", "2G"]
    plan = info("sm_86,sm_86", *options, shape="0.8b:q4_k_m", mib=4096)["plan"]
    first, second, third = shares = plan["split"]
    assert [share["first_layer"] for share in shares] == [0, first["layers"], 24 - third["layers"]]
    assert second["layers"] > first["layers"] + third["layers"]  # theirs are the embedding and the head too
    assert first["available_bytes"] == third["available_bytes"] == second["available_bytes"] // 2
    assert plan["available_bytes"] + plan["driver_bytes"] == 2 * 2**31
    assert all(share["total_bytes"] <= share["available_bytes"] for share in shares)
    assert sum(share["total_bytes"] for share in shares) == plan["total_bytes"]


@needs_emulator
@pytest.mark.parametrize(("kv", "value_bytes"), [("auto", 2), ("int8", 34 / 32)])
def test_a_context_that_does_not_fit_goes_to_the_host_before_dense_weights_do(info, kv, value_bytes):
    plan = info("sm_86", "--context", 65536, "--kv", kv, "--draft", "off", shape="0.8b:q4_k_m", mib=1500)[
        "plan"
    ]
    assert plan["kv_bytes"] + plan["kv_host_bytes"] == 65536 * 6 * 2 * 2 * 256 * value_bytes
    assert plan["kv_host_bytes"] > 0 and "streamed_bytes" not in plan
    assert plan["total_bytes"] <= plan["available_bytes"]


@needs_emulator
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--device", "cuda:0,"], "no list of devices"),
        (["--device", "auto,cuda:1"], "no list of devices"),
        (["--device", "cuda:0,gpu"], "unknown device 'gpu'"),
        (["--device", "cuda:0,cuda:2"], "there is no cuda:2"),
        (["--device", "cuda:0,cpu"], "the CPU cannot share a model with a GPU"),
        (["--device", ",".join(["cuda"] * 5)], "5 devices are named, but the model has only 4 layers"),
        (["--device", ",".join(["cuda"] * 9)], "more than 8 devices"),
        ([*PAIR, "--split", "4"], "for each device, and 2 are named"),
        (["--split", "2,2"], "for each device, and 1 is named"),
        ([*PAIR, "--split", "2,3"], "the split has 5 layers, and the model 4"),
        ([*PAIR, "--gpu-memory", "1M"], "too little memory on cuda:0"),
    ],
)
def test_refusals_name_their_cause(idem, options, message):
    done = idem(
        "score", "--shape", "tiny", *options, stdin="[1, 2]", status=None, env=emulating("sm_86,sm_86")
    )
    assert done.returncode in (1, 2) and message in done.stderr and not done.stdout


def test_int8_kv_is_near_transformers_and_can_be_compared(idem, models):
    model, ids = models("qwen3_5"), random_ids(70)
    command = ["score", "-m", model.directory, "--device", "cpu", "--math", "f32"]
    scored = json.loads(idem(*command, "--kv", "int8", stdin=json.dumps(ids)).stdout)
    assert_logprobs_match(scored, model.logprobs(ids), tolerance=0.05)
    compared = json.loads(idem(*command, "--compare-kv", "int8", stdin=json.dumps(ids)).stdout)
    assert (compared["reference"]["kv"], compared["compared"]["kv"]) == ("f32", "int8")
    assert 0 < compared["kl_median"] < 1e-3
