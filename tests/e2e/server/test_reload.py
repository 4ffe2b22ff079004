"""POST /reload and SIGHUP."""

import itertools
import json
import os
import shutil
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
from conftest import BUILD
from serving import TINY, encode_request, join_chunks, read_response, serve, wait_until

EMULATOR = BUILD / "emulator"
REQUEST = {"prompt": list(range(5, 115)), "max_tokens": 4, "seed": 1, "logprobs": 1, "ignore_eos": True}
ENDLESS = {"prompt": [5], "max_tokens": 8000, "ignore_eos": True, "stream": True}


def install(source, path):
    """As the manual says: a new file, then a rename."""
    os.replace(shutil.copyfile(source, f"{path}.new"), path)


def reload(server):
    return server.call("/reload", method="POST")["system_fingerprint"]


def fingerprint(server):
    return server.call("/v1/models")["data"][0]["system_fingerprint"]


def answer(server, request=REQUEST):
    reply = server.complete(**request)
    if not request.get("stream"):
        return reply["system_fingerprint"], reply["choices"]
    (name,) = {chunk["system_fingerprint"] for chunk in reply}
    return name, join_chunks(reply)


def cold(*args, requests=(REQUEST,), **options):
    with serve(*args, "--no-cache", **options) as server:
        return [answer(server, request) for request in requests]


@pytest.fixture(scope="module")
def versions(models, tmp_path_factory):
    """Two sets of weights of one model, and a model of another family and type."""
    folder, contents = tmp_path_factory.mktemp("versions"), models("qwen3_5").to_gguf()
    first = contents.write(folder / "first.gguf")
    contents.tensors["blk.0.ffn_up.weight"] = contents.tensors["blk.0.ffn_up.weight"] * 1.01
    other = models("llama").to_gguf().write(folder / "other.gguf", "Q8_0")
    return [first, contents.write(folder / "second.gguf"), other]


@pytest.fixture
def path(versions, tmp_path):
    return shutil.copyfile(versions[0], tmp_path / "model.gguf")


def test_twenty_reloads_under_32_clients(versions, path):
    requests = [
        REQUEST | {"prompt": REQUEST["prompt"][: 79 + i], "seed": i, "stream": i % 2 == 0} for i in range(32)
    ]
    expected = {
        (name, i): choices
        for version in versions
        for i, (name, choices) in enumerate(cold("-m", version, requests=requests))
    }
    assert len({json.dumps(choices) for choices in expected.values()}) == 3 * 32
    stop, seen = threading.Event(), []

    def client(i):
        while not stop.is_set():
            name, choices = answer(server, requests[i])
            assert choices == expected[name, i]
            seen.append(name)

    with serve("-m", path) as server, ThreadPoolExecutor(32) as pool:
        clients = [pool.submit(client, i) for i in range(32)]
        try:
            for version in itertools.islice(itertools.cycle(versions), 1, 21):
                install(version, path)
                old, new = fingerprint(server), reload(server)
                assert new != old and answer(server, requests[1]) == (new, expected[new, 1])
                wait_until(lambda new=new: new in seen[-8:] or any(each.done() for each in clients))
        finally:
            stop.set()
        for each in clients:
            each.result()
        metrics = server.metrics()
        assert (metrics["reloads_total"], metrics["reloads_failed_total"]) == (20, 0)
        assert metrics["tokens_generated_total"] == 4 * (len(seen) + 20)
        assert {line["status"] for line in server.log()} == {200}
        print(len(seen), "replies")


def write_adapter(folder, seed):
    rng, stem = np.random.default_rng(seed), "base_model.model.model.layers.0.self_attn.o_proj"
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 2}')
    factors = {f"{stem}.lora_A.weight": (2, 384), f"{stem}.lora_B.weight": (256, 2)}
    tensors = {name: rng.normal(0, 0.1, shape).astype(np.float32) for name, shape in factors.items()}
    (folder / "adapter_model.safetensors").write_bytes(safetensors.numpy.save(tensors))


def test_sighup_takes_an_adapter_that_was_overwritten(tmp_path):
    options = ["--shape", "tiny-plain:q4_k", "--lora", tmp_path]
    write_adapter(tmp_path, 1)
    with serve(*options) as server:
        before = answer(server)
        write_adapter(tmp_path, 2)
        assert answer(server) == before
        server.process.send_signal(signal.SIGHUP)
        server.wait_for("reloads_total", 1)
        after = answer(server)
        wait_until(lambda: f"reloaded; the fingerprint is {after[0]}" in server.log_path.read_text())
    assert [after] == cold(*options) and after[0] != before[0] and after[1] != before[1]


def test_a_bad_file_leaves_the_old_model_and_its_cache(versions, path):
    with serve("-m", path) as server:
        before = answer(server)
        path.unlink()
        assert "model.gguf: no such file" in server.refusal(500, "/reload", method="POST")
        path.write_bytes(versions[1].read_bytes()[:-1000])
        assert "the model was not reloaded" in server.refusal(500, "/reload", {})
        server.process.send_signal(signal.SIGHUP)
        server.wait_for("reloads_failed_total", 3)
        assert answer(server) == before and server.metrics()["tokens_reused_total"] > 0
        path.write_bytes(versions[1].read_bytes())
        assert reload(server) != before[0]


@pytest.mark.skipif(not (EMULATOR / "libcuda.so.1").exists(), reason="the emulator needs x86-64")
@pytest.mark.parametrize("device", ["cuda", "cuda:0,cuda:0"])
def test_weights_that_a_card_refuses_halfway(models, versions, path, tmp_path, device):
    contents = models("qwen3_5").to_gguf()
    contents.tensors["blk.1.ffn_up.weight"] = contents.tensors["blk.1.ffn_up.weight"] * 1e7
    options = ["--device", device, "--math", "f16", "--context", 128]
    env, request = {"LD_LIBRARY_PATH": str(EMULATOR)}, REQUEST | {"prompt": [5, 6], "max_tokens": 2}
    with serve("-m", path, *options, env=env) as server:
        before = answer(server, request)
        install(contents.write(tmp_path / "huge.gguf"), path)
        assert "the range of f16" in server.refusal(500, "/reload", {})
        assert answer(server, request) == before
        install(versions[1], path)
        reload(server)
        assert [answer(server, request)] == cold("-m", path, *options, env=env, requests=[request])


def test_it_needs_the_key_and_takes_no_path(versions):
    with serve(*TINY, "--api-key", "k") as server:
        server.refusal(401, "/reload", {})
        server.headers = {"X-Api-Key": "k"}
        server.refusal(405, "/reload")
        assert "takes no fields" in server.refusal(400, "/reload", {"model": str(versions[0])})
        assert server.metrics()["reloads_total"] == 0


def test_it_waits_for_replies_and_holds_new_requests_back():
    with serve(*TINY) as server:
        running = server.connect(encode_request("/v1/completions", ENDLESS | {"n": 64}))
        wait_until(lambda: server.metrics()["tokens_generated_total"])
        reloading = server.connect(encode_request("/reload", {}))

        def is_held_back():
            """If it is, its client leaves."""
            with server.connect(encode_request("/tokenize", {"prompt": "a"})) as connection:
                connection.settimeout(0.5)
                try:
                    return not connection.recv(1)
                except TimeoutError:
                    return True

        wait_until(is_held_back)
        held = server.connect(encode_request("/v1/completions", REQUEST))
        assert server.call("/health") == {"status": "ok"} and server.metrics()["reloads_total"] == 0
        running.close()
        with reloading, held:
            assert read_response(reloading)[0] == read_response(held)[0] == 200


def test_a_client_that_does_not_read_holds_no_reload_up():
    wordy = {"prompt": [5] * 1000, "max_tokens": 0, "echo": True, "logprobs": 64, "n": 8}
    with serve(*TINY) as server, server.connect(encode_request("/v1/completions", wordy), 4096) as slow:
        slow.recv(1, socket.MSG_PEEK)  # the reply has begun
        reload(server)
        assert not any(line["path"] == "/v1/completions" for line in server.log())
        assert read_response(slow)[0] == 200
