"""The GPU back end and its portable kernels, on the emulated card of tests/emulator."""

import json
import re

import pytest
from conftest import BUILD
from models import FAMILIES, assert_logprobs_match, random_ids

EMULATOR = BUILD / "emulator"
pytestmark = pytest.mark.skipif(not (EMULATOR / "libcuda.so.1").exists(), reason="the emulator needs x86-64")


@pytest.fixture
def gpu(idem):
    return lambda *args, **options: idem(*args, env={"LD_LIBRARY_PATH": str(EMULATOR)}, **options)


@pytest.mark.parametrize(
    ("math", "only"),
    [
        *(("bf16", only) for only in ["embed/", "add_norm/", "summarize/", "gdn/", "attention/", "promise/"]),
        *(("f16", only) for only in ["matmul/", "gdn/batch", "attention/head-64"]),
        *(("bf16", only) for only in ["sample/", "streams/", "ple/", "qsa/"]),
        ("f16", "moe/"),
        ("bf16", "one-hot"),
        ("bf16", "cache/"),
        ("int8", "matmul/"),
    ],
)
def test_self_test(gpu, math, only):
    report = gpu("check", "--device", "cuda", "--math", math, "--only", only).stdout
    assert re.search(r"^[1-9]\d* passed, 0 failed", report, re.MULTILINE)
    skipped = re.findall(r"^skipped (\S+):", report, re.MULTILINE)
    assert all(math == "int8" and name.endswith("/one-hot") for name in skipped)


@pytest.mark.parametrize("family", FAMILIES)
def test_files_against_transformers(gpu, models, tmp_path, family):
    """f16 keeps 11 bits, and logits reach about 8. A wrong order of heads or rows is off by 0.5 or more."""
    model, ids = models(family), random_ids(70)
    gguf = model.to_gguf().write(tmp_path / "model.gguf", "Q8_0")
    for path, expected in [(model.directory, model.logprobs(ids)), (gguf, model.logprobs(ids, "Q8_0"))]:
        done = gpu("score", "-m", path, "--device", "cuda", "--math", "f16", stdin=json.dumps({"ids": ids}))
        assert_logprobs_match(json.loads(done.stdout), expected, tolerance=0.05)


@pytest.mark.parametrize("shape", ["tiny:q4_k_m", "tiny-moe:q8_0"])
def test_decode_steps_are_replayed_as_graphs_with_the_bits_of_a_prompt(idem, tmp_path, shape):
    log = tmp_path / "graphs"
    env = {"LD_LIBRARY_PATH": str(EMULATOR), "IDEM_EMULATE_GRAPHS": str(log)}
    options = ["--shape", shape, "--device", "cuda"]
    command = ["run", *options, "--raw", "--json", "--seed", 1, "--max-tokens", 16, "--ignore-eos", "abc"]
    reply = json.loads(idem(*command, env=env).stdout)
    assert len(log.read_text().split()) >= 10
    log.unlink()
    ids = json.loads(idem("tokenize", "--shape", shape, stdin="abc").stdout) + reply["ids"]
    scored = json.loads(idem("score", *options, stdin=json.dumps(ids), env=env).stdout)
    assert scored["logprobs"][-16:] == reply["logprobs"] and not log.exists()


def test_auto_takes_the_card_and_the_fingerprint_names_it(gpu):
    def fingerprint(*options):
        return json.loads(gpu("info", "--shape", "tiny", "--json", *options).stdout)["fingerprint"]

    assert "emulated-sm86-portable" in fingerprint()
    assert fingerprint() == fingerprint("--device", "cuda:0", "--math", "bf16", "--chunk", 7)
    others = [["--math", "f16"], ["--math", "int8"], ["--math", "f32"], ["--device", "cpu", "--math", "bf16"]]
    assert len({fingerprint(*options) for options in [[], *others]}) == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--shape", "tiny", "--device", "cuda:1"], "there is no cuda:1: this machine has 1 NVIDIA card"),
        (["--shape", "tiny", "--device", "cuda", "--math", "f32"], "f32 math runs only on the CPU"),
        (["--shape", "9b", "--device", "cuda"], r"cuda:0.* GiB"),
        (["--shape", "tiny", "--device", "cuda", "--gpu-memory", "1M"], r"cuda:0.* MiB"),
    ],
)
def test_refusals_name_their_cause(gpu, options, message):
    done = gpu("score", *options, stdin='{"ids": [1, 2]}', status=1)
    assert re.search(message, done.stderr) and not done.stdout


def test_weight_beyond_f16_is_refused_and_runs_in_bf16(gpu, models, tmp_path):
    contents = models("llama").to_gguf()
    contents.tensors["blk.0.ffn_down.weight"] = contents.tensors["blk.0.ffn_down.weight"] * 1e7
    command = ["score", "-m", contents.write(tmp_path / "large.gguf"), "--device", "cuda", "--math"]
    assert "use bf16 math" in gpu(*command, "f16", stdin='{"ids": [1, 2]}', status=1).stderr
    assert json.loads(gpu(*command, "bf16", stdin='{"ids": [1, 2]}').stdout)["logprobs"][1] < 0


@pytest.mark.parametrize("math", ["bf16", "f16", "int8"])
def test_nan_is_an_error(gpu, models, tmp_path, math):
    contents = models("qwen3_5").to_gguf()
    weight = contents.tensors["blk.1.attn_norm.weight"] = contents.tensors["blk.1.attn_norm.weight"].copy()
    weight[3] = float("nan")
    path = contents.write(tmp_path / "damaged.gguf", "Q8_0")
    done = gpu("score", "-m", path, "--device", "cuda", "--math", math, stdin='{"ids": [1, 2]}', status=1)
    assert "not finite" in done.stderr
