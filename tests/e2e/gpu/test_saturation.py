"""Activations beyond the range of f16: right by default or refused, and counted in `f16` math."""

import json

import numpy as np
import protocols
import pytest
from conftest import BUILD
from serving import serve

EMULATOR = BUILD / "emulator"
LOUD = 7  # the only token that saturates
needs_rdna2 = pytest.mark.skipif(
    not (EMULATOR / "rdna2.so").exists(), reason="RDNA2 is not emulated in this build"
)


@pytest.fixture(scope="module")
def loud_model(models, tmp_path_factory):
    """Only one token has a first channel, which the first norm multiplies by 1e5 and nothing then reads."""
    contents = models("llama").to_gguf()
    tensors = contents.tensors
    for name in ["token_embd", "blk.0.attn_norm", "blk.0.attn_q", "blk.0.attn_k", "blk.0.attn_v"]:
        tensors[f"{name}.weight"] = tensors[f"{name}.weight"].copy()
        tensors[f"{name}.weight"][..., 0] = 0
    tensors["token_embd.weight"][LOUD, 0] = 100
    tensors["blk.0.attn_norm.weight"][0] = 1e5
    return contents.write(tmp_path_factory.mktemp("loud") / "loud.gguf")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not (EMULATOR / "libcuda.so.1").exists():
        pytest.skip("the emulator is not built: it needs x86-64")
    return request.param


@pytest.fixture
def command(idem, loud_model, device):
    def run(name, math, *args, stdin=""):
        options = ["-m", loud_model, "--device", device, "--math", math, *args]
        done = idem(name, *options, stdin=stdin, env={"LD_LIBRARY_PATH": str(EMULATOR)})
        return [json.loads(line) for line in done.stdout.splitlines()], done.stderr

    return run


def test_score_counts_saturated_tokens(command, device):
    shared = [1, LOUD, 2, LOUD, 3, 4]
    prompts = [[*shared, LOUD], [*shared, 5], shared[:3], [8, 9]]
    stdin = "\n".join(json.dumps(ids) for ids in prompts)
    split = ["--device", f"{device},{device}", "--chunk", 16]
    for options, cached in [
        ([], [0, 5, 2, 0]),
        (["--no-cache", "--chunk", 3], [0] * 4),
        (split, [0, 5, 2, 0]),
    ]:
        replies, stderr = command("score", "f16", *options, stdin=stdin)
        assert [reply.get("saturated_tokens") for reply in replies] == [3, 2, 1, None]
        assert [reply["cached_tokens"] for reply in replies] == cached
        assert "at 6 tokens" in stderr and "--math bf16" in stderr
    replies, stderr = command("score", "bf16", stdin=stdin)
    assert not any("saturated_tokens" in reply for reply in replies) and "f16 at" not in stderr


def test_a_comparison_tells_which_side_saturated(command):
    (result,), stderr = command("score", "bf16", "--compare", "f16", stdin=json.dumps([1, LOUD, 2, LOUD, 3]))
    assert result["compared"]["saturated_tokens"] == 2 and "saturated_tokens" not in result["reference"]
    assert "at 2 tokens" in stderr


def test_run_tells_of_saturation(command, idem, loud_model):
    text = "("
    assert json.loads(idem("tokenize", "-m", loud_model, stdin=text).stdout) == [LOUD]
    (reply,), stderr = command("run", "f16", "--raw", "--json", "--max-tokens", 1, text)
    assert reply["saturated_tokens"] == 1 and "f16 at 1 token " in stderr


def test_the_server_tells_of_saturation(loud_model, device):
    options = ["-m", loud_model, "--device", device, "--math", "f16", "--context", 512]
    with serve(*options, env={"LD_LIBRARY_PATH": str(EMULATOR)}) as server:
        assert "saturated_tokens" not in server.complete([8, 9], max_tokens=1)
        assert "f16" not in server.log_path.read_text().replace(str(loud_model), "")
        for _ in ("read", "reused"):
            assert server.complete([[1, LOUD, 2, LOUD, 3], [LOUD]], max_tokens=1)["saturated_tokens"] == 3
        assert [line.get("saturated_tokens") for line in server.log()] == [None, 3, 3]
        assert server.metrics()["tokens_saturated_total"] == 6
        assert server.complete([LOUD], max_tokens=1, stream=True)[-1]["saturated_tokens"] == 1
        assert server.call("/v1/embeddings", {"input": [1, LOUD]})["saturated_tokens"] == 1
        for path in protocols.PATHS:
            body = protocols.request(path, [("user", "(")], max_tokens=1)
            assert server.call(path, body)["saturated_tokens"] == 1
            events = protocols.parse_stream(server.fetch(path, body | {"stream": True})[1])
            last = events[-2] if path == protocols.MESSAGES else events[-1]
            assert last.get("response", last)["saturated_tokens"] == 1
        assert server.call("/v1/rerank", {"query": "(", "documents": ["d"]})["saturated_tokens"] == 1
        question = {"state": "(", "questions": {"q": {"type": "noul", "instructions": "Is it?"}}}
        assert server.call("/v1/systemone", question)["saturated_tokens"] == 1
        assert server.log_path.read_text().count("use --math bf16") == 1


def emulating(card):
    return {"LD_LIBRARY_PATH": str(EMULATOR), "IDEM_EMULATE": card}


@needs_rdna2
def test_a_card_without_bf16_refuses_huge_weights_unless_told_to_clamp(idem, models, tmp_path):
    def score(weight, card, math, status=0):
        contents = models("llama").to_gguf()
        gate = contents.tensors["blk.0.ffn_gate.weight"] = contents.tensors["blk.0.ffn_gate.weight"].copy()
        gate[0, :2] = [weight, -weight]
        options = ["-m", contents.write(tmp_path / "huge.gguf"), "--device", "hip", "--math", math]
        return idem("score", *options, stdin="[1, 2, 3]", env=emulating(card), status=status)

    assert "beyond 65504" in score(1e6, "gfx1030", "auto", status=1).stderr
    clamped, largest = score(1e6, "gfx1030", "f16"), score(65504, "gfx1030", "f16")
    logprobs = json.loads(clamped.stdout)["logprobs"]
    assert logprobs == json.loads(largest.stdout)["logprobs"] and len(logprobs) == 3
    assert "2 weights are beyond the range of f16" in clamped.stderr and "weights are" not in largest.stderr
    assert "use bf16 math" in score(1e6, "gfx1100", "f16", status=1).stderr


@needs_rdna2
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_1"])
@pytest.mark.parametrize("weight", [1e5, 1e3])
def test_a_card_without_bf16_refuses_huge_quantized_weights(idem, models, tmp_path, kind, weight):
    contents = models("llama").to_gguf()
    gate = contents.tensors["blk.0.ffn_gate.weight"] = contents.tensors["blk.0.ffn_gate.weight"].copy()
    gate[0, 0] = weight
    options = ["-m", contents.write(tmp_path / "huge.gguf", kind), "--device", "hip"]
    done = idem("score", *options, stdin="[1, 2, 3]", env=emulating("gfx1030"), status=int(weight > 65504))
    assert ("a weight is beyond 65504" in done.stderr) == (weight > 65504)


@needs_rdna2
@pytest.mark.parametrize(("device", "math"), [("hip", "auto"), ("hip", "int8"), ("cuda:0,hip:0", "auto")])
def test_a_card_without_bf16_fails_only_the_requests_that_overflow(idem, loud_model, device, math):
    """The second prompt would find the first one's rows in the cache."""
    prompts = [[1, 2, LOUD, 3], [1, 2, LOUD, 3, 4], [1, 2, 3]]
    stdin = "\n".join(json.dumps(ids) for ids in prompts)
    options = ["-m", loud_model, "--device", device, "--math", math]
    done = idem("score", *options, stdin=stdin, env=emulating("sm_86,gfx1030"), status=1)
    *loud, quiet = map(json.loads, done.stdout.splitlines())
    for reply in loud:
        assert "position 2 is beyond 65504" in json.dumps(reply["error"]) and "logprobs" not in reply
    assert len(loud) == 2 and len(quiet["logprobs"]) == 3


@pytest.mark.parametrize(
    ("device", "card"),
    [("cpu", ""), ("cuda", "sm_86"), pytest.param("hip", "gfx1100", marks=needs_rdna2)],
)
@pytest.mark.parametrize("kind", ["F32", "Q8_0"])
def test_defaults_follow_a_model_whose_activations_pass_65504(idem, models, tmp_path, device, card, kind):
    """Powers of two that cancel leave every significand as it was, and so the results' bits too."""
    if card and not (EMULATOR / "libcuda.so.1").exists():
        pytest.skip("the emulator is not built: it needs x86-64")

    def score(factor, *options):
        contents = models("llama").to_gguf()
        total = 1 if kind == "F32" else 2**17  # the scales of blocks are f16, and cannot shrink so far
        for name, scale in [("blk.0.ffn_up.weight", factor), ("blk.0.ffn_down.weight", total / factor)]:
            contents.tensors[name] = contents.tensors[name] * np.float32(scale)
        path = contents.write(tmp_path / "scaled.gguf", kind)
        arguments = ["-m", path, "--device", device, *options]
        return json.loads(idem("score", *arguments, stdin="[1, 2, 3, 4, 5]", env=emulating(card)).stdout)

    assert score(2**17, "--math", "f16")["saturated_tokens"] > 0
    loud = score(2**17)
    assert "saturated_tokens" not in loud and loud["logprobs"] == score(1)["logprobs"]
