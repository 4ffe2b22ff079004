"""Weights that do not fit the card, on the emulated one: the same bits, the plan, and what is refused."""

import json
import re
import subprocess

import pytest
from conftest import BUILD
from models import random_ids

EMULATOR = BUILD / "emulator"
ENV = {"LD_LIBRARY_PATH": str(EMULATOR)}
MIB, GIB = 1 << 20, 1 << 30
PARTS = ["weight_bytes", "kv_bytes", "state_bytes", "scratch_bytes", "cache_bytes"]
pytestmark = pytest.mark.skipif(not (EMULATOR / "libcuda.so.1").exists(), reason="the emulator needs x86-64")


@pytest.fixture
def gpu(idem):
    def run(*args, card_mib=2048, **options):
        return idem(*args, "--device", "cuda", env=ENV | {"IDEM_EMULATE_MIB": str(card_mib)}, **options)

    return run


@pytest.fixture
def plan(gpu):
    info = ["info", "--json", "--draft", "off"]  # as `score` and `bench` plan
    return lambda *args, **options: json.loads(gpu(*info, *args, **options).stdout)["plan"]


@pytest.fixture
def host_bytes(idem):
    return json.loads(idem("info", "--json").stdout)["devices"][0]["free_bytes"]


def budget_below(whole, n_bytes):
    return whole["driver_bytes"] + whole["total_bytes"] - n_bytes


@pytest.mark.parametrize(
    ("math", "only"), [("bf16", "memory/cache"), ("bf16", "memory/tiny/"), ("f16", "memory/tiny-next/")]
)
def test_self_test(gpu, math, only):
    assert "1 passed, 0 failed, 0 skipped" in gpu("check", "--math", math, "--only", only).stdout


def test_free_memory_is_the_default_budget(gpu, plan):
    options = ["--shape", "tiny:q8_0", "--math", "int8", "--context", 64, "--sequences", 1, "--no-cache"]
    whole = plan(*options, "--no-vision")
    small = -(-budget_below(whole, MIB) // MIB)
    assert "streamed_bytes" not in whole and plan(*options, card_mib=small)["streamed_layers"] >= 3
    document = json.dumps({"ids": random_ids(4)})
    streamed = gpu("score", *options, card_mib=small, stdin=document)
    assert "are streamed from host memory" in streamed.stderr
    assert streamed.stdout == gpu("score", *options, stdin=document).stdout


def test_only_routed_experts_cross_the_bus(plan):
    """The shape has 3 layers of 12 experts, and a token chooses 3."""
    record_bytes, shape = 3 * 64 * 256 * 2, "tiny-next"
    options = ["--shape", shape, "--context", 6, "--sequences", 1, "--no-cache"]
    budget = budget_below(plan(*options, "--gpu-memory", "2G"), 3 * MIB)

    def run(*budget):
        command = [BUILD / "bench_offload", "cuda", shape, "2", "3", *map(str, budget)]
        return json.loads(subprocess.check_output(command, env=ENV))

    streamed, whole = run(budget), run()
    assert streamed["digest"] == whole["digest"] and whole["timed"]["decode"]["uses"] == 0
    assert streamed["card_used_bytes"] <= streamed["planned_bytes"] < whole["planned_bytes"]
    decode = streamed["timed"]["decode"]
    assert decode["uses"] == 3 * 3 * 3 and 0 < decode["hits"] < decode["uses"]
    assert decode["bytes"] == (decode["uses"] - decode["hits"]) * record_bytes


def test_bench_gives_the_hit_rate(gpu, plan):
    """The warm-up has cached the experts of the one token."""
    options = ["--shape", "tiny-next", "--context", 2, "--sequences", 1, "--no-cache"]
    budget = budget_below(plan(*options, "--gpu-memory", "2G"), 3 * MIB)
    command = ["bench", *options, "--gpu-memory", budget, "--prompt", 1, "--generate", 0, "--repeat", 1]
    [line] = json.loads(gpu(*command, "--json").stdout)
    assert line["streaming"] == {"prefill": {"bytes": 0, "hit_rate": 1}}
    assert "prefill streamed 0 B, and found 100.0% of its experts cached" in gpu(*command).stdout


def test_defaults_displace_experts_only(plan, host_bytes):
    if host_bytes < 8 * GIB:
        pytest.skip("the plan needs 8 GiB of free host memory")
    found = plan("--shape", "35b-a3b:iq1_s", "--gpu-memory", "3G", card_mib=24 << 10)
    assert (found["expert_layers"], found["streamed_layers"]) == (40, 0) and found["chunk"] >= 4096


def test_plan_of_a_real_shape(plan):
    def within(budget):
        found = plan("--shape", "2b:q8_0", "--gpu-memory", budget, card_mib=24 << 10)
        assert found["total_bytes"] == sum(found[part] for part in PARTS)
        assert found["total_bytes"] + found["driver_bytes"] <= budget
        return found

    assert "streamed_bytes" not in within(4 * GIB)
    tight = within(2 * GIB)
    assert 3 <= tight["streamed_layers"] <= 24 and tight["context"] >= 4096 and tight["chunk"] >= 1024


@pytest.mark.parametrize(
    ("shape", "budget", "message"),
    [
        (
            "27b",
            "4G",
            r"cuda:0.* 588.00 MiB for the driver \(weights 6\.\d+ GiB even when streamed",
        ),
        (
            "flash-next:f16",
            "24G",
            r"too little host memory: cuda:0.* 23.43 GiB available.* 225.00 GiB of host",
        ),
    ],
)
def test_refusals_give_the_numbers(gpu, host_bytes, shape, budget, message):
    if "host" in message and host_bytes > 200 * GIB:
        pytest.skip("this host has room for it")
    done = gpu("score", "--shape", shape, "--gpu-memory", budget, card_mib=32 << 10, stdin="[1, 2]", status=1)
    assert re.search(message, done.stderr) and not done.stdout
