"""Machines of other habits, through the stand-in drivers: shared memory, rationed pinning, ROCm's folders."""

import json
import re
import shutil

import pytest
from conftest import BUILD
from models import random_ids

EMULATOR = BUILD / "emulator"
MIB, GIB = 1 << 20, 1 << 30
SPARE_MIB = 128  # that idem leaves unpinned where pinning is rationed
pytestmark = pytest.mark.skipif(not (EMULATOR / "libcuda.so.1").exists(), reason="the emulator needs x86-64")


@pytest.fixture
def gpu(idem):
    """Each other keyword is a setting of the emulator: mib=4 sets IDEM_EMULATE_MIB."""

    def run(*args, device="cuda", stdin="", status=0, **settings):
        env = {f"IDEM_EMULATE_{name.upper()}": str(value) for name, value in settings.items()}
        env |= {"LD_LIBRARY_PATH": str(EMULATOR), "IDEM_EMULATE": "sm_86,sm_86,gfx1151"}
        return idem(*args, "--device", device, env=env, stdin=stdin, status=status)

    return run


@pytest.fixture
def plan(gpu):
    return lambda *args, **settings: json.loads(gpu("info", "--json", *args, **settings).stdout)["plan"]


@pytest.fixture
def host(idem):
    cpu = json.loads(idem("info", "--json").stdout)["devices"][0]
    if cpu["free_bytes"] < 8 * GIB:
        pytest.skip("the plan needs 8 GiB of free host memory")
    return cpu


# ---- Cards that share the host's memory ----


def test_the_page_cache_does_not_count_as_used(plan, host):
    mib = host["total_bytes"] // MIB
    found = plan("--shape", "2b:q8_0", mib=mib, cached_mib=mib - 1024)
    assert "streamed_bytes" not in found and found["cache_host_bytes"] == 0
    assert 4 * GIB < found["available_bytes"] < host["total_bytes"] - GIB


@pytest.mark.parametrize("device", ["cuda", "hip"])
def test_one_pool_is_not_counted_twice(gpu, host, device):
    """The cache is made so large that the weights would have to give way."""
    mib = host["total_bytes"] // MIB
    options = ["info", "--shape", "2b:q8_0", "--cache-memory", host["total_bytes"] - 3 * GIB // 2]
    assert "streamed" in gpu(*options, device=device, mib=mib + 1024).stdout
    message = gpu(*options, device=device, mib=mib, cached_mib=0, status=1).stderr
    assert f"too little memory on {device}:0" in message and "streamed" not in message
    options = ["info", "--shape", "2b:q8_0", "--cache-host-memory", host["free_bytes"] - GIB]
    assert "asked for the cache" in gpu(*options, device=device, mib=mib, cached_mib=0, status=1).stderr


def test_an_apu_keeps_to_the_limit_of_its_driver(plan, host):
    assert plan("--shape", "tiny", device="hip", mib=2048, cached_mib=1024)["available_bytes"] < GIB


def test_memory_set_aside_for_an_apu_is_its_own(plan, host):
    found = plan("--shape", "tiny", device="hip", mib=3 * host["total_bytes"] // MIB, cached_mib=0)
    assert found["available_bytes"] > 2 * host["total_bytes"] and found["cache_host_bytes"] > 0


# ---- Rationed pinning, as under WSL2 ----


@pytest.mark.parametrize(("shape", "pin_mib"), [("tiny", 0), ("tiny-next", SPARE_MIB + 2)])
def test_weights_that_cannot_be_pinned_give_the_same_bits(gpu, plan, shape, pin_mib):
    options = ["--shape", shape, "--context", 64, "--sequences", 1, "--no-cache"]
    whole = plan(*options, "--draft", "off", "--no-vision", "--gpu-memory", "2G")
    budget = ["--gpu-memory", whole["driver_bytes"] + whole["total_bytes"] - 3 * MIB]
    assert plan(*options, *budget)["streamed_bytes"] > 2 * MIB
    document = json.dumps({"ids": random_ids(4)})
    rationed = gpu("score", *options, *budget, pin_mib=pin_mib, stdin=document)
    assert "pins too little" in rationed.stderr
    assert rationed.stdout == gpu("score", *options, stdin=document).stdout


@pytest.mark.parametrize(("device", "mib"), [("cuda", 3584), ("cuda:0,cuda:1", 2304)])
def test_a_kv_that_cannot_be_pinned_stays_on_the_card(plan, host, device, mib):
    options = ["--shape", "2b:q8_0", "--context", 131072]
    limit = 256 * MIB
    assert plan(*options, device=device, mib=mib)["kv_host_bytes"] > limit
    rationed = plan(*options, device=device, mib=mib, pin_mib=SPARE_MIB + limit // MIB)
    assert 0 < rationed["kv_host_bytes"] <= limit and rationed["streamed_bytes"] > 0


def test_a_kv_on_the_host_is_as_long_as_can_be_pinned(gpu, plan, host):
    options = ["--shape", "2b:q8_0", "--kv-memory", "64M"]
    settings = {"mib": 24 << 10, "pin_mib": SPARE_MIB + 64}
    assert 60 * MIB < plan(*options, **settings)["kv_host_bytes"] <= 64 * MIB
    refused = gpu("info", *options, "--context", 65536, status=1, **settings)
    assert "64.00 MiB can be pinned" in refused.stderr


# ---- Where ROCm is ----


@pytest.mark.parametrize(
    "library", ["lib/libamdhip64.so.6", "core-7.14/lib/libamdhip64.so.7", "core-10.0/lib/libamdhip64.so.8.1"]
)
def test_the_hip_runtime_is_found_under_rocm_path(idem, tmp_path, library):
    env = {"IDEM_EMULATE": "gfx1100", "LD_LIBRARY_PATH": "", "ROCM_PATH": str(tmp_path)}
    command = ["info", "--shape", "tiny", "--device", "hip"]
    done = idem(*command, env=env, status=None)
    if "no AMD driver" not in done.stderr:
        pytest.skip("this machine has a HIP runtime of its own")
    assert "ROCM_PATH" in done.stderr

    older = tmp_path / "core-7.9/lib/libamdhip64.so.7"
    older.parent.mkdir(parents=True)
    shutil.copy(EMULATOR / "libcuda.so.1", older)
    assert re.search(r"too old \(.*core-7.9.* lacks hipInit", idem(*command, env=env, status=1).stderr)

    (tmp_path / library).parent.mkdir(parents=True)
    shutil.copy(EMULATOR / "libamdhip64.so", tmp_path / library)
    assert "hip:0 (emulated card 0)" in idem(*command, env=env).stdout
