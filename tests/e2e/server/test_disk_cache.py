"""--cache-dir. tests/unit/test_disk_cache.c has the policies; here are real models, files and processes."""

import fcntl
import hashlib
import http.client
import json
import os
import random
import shutil
import signal
import stat
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import BUILD
from serving import HYBRID, TINY, serve

EMULATOR = BUILD / "emulator"
ON_EMULATOR = {"LD_LIBRARY_PATH": str(EMULATOR)}
needs_emulator = pytest.mark.skipif(
    not (EMULATOR / "libcuda.so.1").exists(), reason="the emulator needs x86-64"
)
HEADER = struct.Struct("<8sII32sQQ")


def make_ids(key, count=170):
    return random.Random(key).choices(range(256), k=count)


PROMPT = make_ids(0)  # two of its pages are saved


def ask(server, prompt=PROMPT, **fields):
    """The reply, with its logprobs, and the number of cached tokens."""
    reply = server.complete(prompt, max_tokens=3, seed=1, logprobs=2, ignore_eos=True, **fields)
    return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def ask_once(*args, prompt=PROMPT, **options):
    with serve(*args, **options) as server:
        return ask(server, prompt)


def settle(server):
    server.wait_for("disk_unsaved", 0)


def own(folder):
    return folder / f"prefixes-{os.geteuid()}"


def entries(folder):
    return sorted(
        [*own(folder).glob("*.page"), *own(folder).glob("*.state")], key=lambda path: path.name[65:]
    )


def contents(folder):
    return {path.name: path.read_bytes() for path in entries(folder)}


def notices(server):
    return [line for line in server.log_path.read_text().splitlines() if "cache" in line and "idem:" in line]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder that has PROMPT for the hybrid, and the cold reply."""
    folder = tmp_path_factory.mktemp("saved")
    cold = ask_once(*HYBRID, "--no-cache")
    assert ask_once(*HYBRID, "--cache-dir", folder) == cold
    return folder, cold[0]


@pytest.mark.parametrize(
    "model", ["tiny:f32", "tiny-plain:q8_0", "tiny-next:f32", "tiny-moe:f32 --kv int8"], ids=str
)
def test_a_conversation_outlives_a_restart_with_other_budgets(tmp_path, model):
    model, longer = ["--shape", *model.split()], PROMPT + make_ids(1, 120)
    cold, _ = ask_once(*model, "--no-cache", prompt=longer)
    options = [*model, "--cache-dir", tmp_path / "made" / "here"]
    assert ask_once(*options)[1] == 0
    others = ["--chunk", 37, "--threads", 2, "--kernels", "portable", "--context", 320]
    assert ask_once(*options, *others, prompt=longer) == (cold, 128)
    assert ask_once(*options, prompt=longer) == (cold, 256)


@needs_emulator
def test_cards_share_entries_whatever_their_split_and_memory(tmp_path):
    model = ["--shape", "tiny-next", "--context", 256, "--device", "cuda"]
    cold, _ = ask_once(*model, "--no-cache", env=ON_EMULATOR)
    split, mapped = ["--device", "cuda:0,cuda:0"], ["--kv-memory", "70K"]
    for name, writer, reader in [("a", split, mapped), ("b", mapped, split)]:
        options = [*model, "--cache-dir", tmp_path / name]
        assert ask_once(*options, *writer, env=ON_EMULATOR) == (cold, 0)
        assert ask_once(*options, *reader, env=ON_EMULATOR) == (cold, 128)


def test_idem_run_writes_before_it_ends(idem, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = [
        "run",
        *HYBRID,
        "--device",
        "cpu",
        "--seed",
        1,
        "--max-tokens",
        5,
        "--cache-dir",
        "a b",
        "x" * 200,
    ]
    first, second = idem(*command), idem(*command)
    assert first.stdout == second.stdout and "reused" not in first.stderr
    assert "reused 192 tokens" in second.stderr and entries(tmp_path / "a b")


def test_entries_are_private_and_as_documented(saved):
    def extend(key, data):
        return hashlib.sha256(key + hashlib.sha256(data).digest()).digest()

    folder, _ = saved
    with serve(*HYBRID) as server:
        fingerprint = server.call("/v1/models")["data"][0]["system_fingerprint"]
    sizes = {path.suffix: path.stat().st_size - HEADER.size for path in entries(folder)}
    key = extend(bytes(32), f"1 {fingerprint} {sizes['.page']} {sizes['.state']}".encode())
    key, expected = extend(key, b":"), {}
    for end, suffixes in [(64, [".page"]), (128, [".page", ".state"])]:
        key = extend(key, struct.pack("<64q", *PROMPT[end - 64 : end]))
        for kind, suffix in enumerate(suffixes):
            expected[f"{key.hex()}-{end}{suffix}"] = (b"idem-kv\n", 1, kind, key, sizes[suffix])
    assert {name: HEADER.unpack_from(data)[:5] for name, data in contents(folder).items()} == expected
    assert stat.S_IMODE(own(folder).stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in own(folder).iterdir()} == {0o600}


@pytest.mark.parametrize(
    "model", ["tiny-next:f32", pytest.param("tiny-moe --device cuda", marks=needs_emulator)], ids=str
)
def test_an_entry_has_no_byte_of_another_request(tmp_path, model):
    """Two servers use all their memory for other text, and resume inside a page that went on otherwise."""
    options = ["--shape", *model.split(), "--context", 192, "--sequences", 2, "--cache-memory", 1]
    for other in [300, 400]:
        with serve(*options, "--cache-dir", tmp_path / str(other), env=ON_EMULATOR) as server:
            for start in [[other + 1], [other + 2], PROMPT[:10]]:
                server.complete(start + [other] * 53, max_tokens=0, echo=True, logprobs=0)
            ask(server)
    assert len(entries(tmp_path / "300")) == 3 and contents(tmp_path / "300") == contents(tmp_path / "400")


def test_other_salts_keys_and_fingerprints_miss(tmp_path):
    options = ["--cache-dir", tmp_path, "--api-key", "one", "--api-key", "two"]

    def count_cached(*args, requests=(("one", "a"),)):
        with serve(*options, *args) as server:
            counts = []
            for key, salt in requests:
                server.headers = {"X-Api-Key": key}
                counts.append(ask(server, cache_salt=salt)[1])
            return counts

    assert count_cached(*TINY) == [0]
    assert count_cached(*TINY, requests=[("two", "a"), ("one", "b"), ("one", "a")]) == [0, 0, 128]
    assert count_cached("--shape", "tiny-plain:bf16") == count_cached(*TINY, "--yarn", 2) == [0]


def test_a_reload_finds_the_entries_of_its_own_weights(models, tmp_path):
    gguf, path = models("qwen3_5").to_gguf(), tmp_path / "model.gguf"
    first = gguf.write(tmp_path / "first.gguf")
    gguf.tensors["blk.0.ffn_up.weight"] = gguf.tensors["blk.0.ffn_up.weight"] * 1.01
    versions, seen = [first, gguf.write(tmp_path / "second.gguf")], []
    with serve("-m", shutil.copyfile(first, path), "--cache-dir", tmp_path) as server:
        for version in versions * 2:
            os.replace(shutil.copyfile(version, tmp_path / "new"), path)
            server.call("/reload", {})
            seen.append(ask(server))
            settle(server)
        assert server.metrics()["disk_tokens_total"] == 256
    (one, _), (two, _) = seen[:2]
    assert one != two and seen == [(one, 0), (two, 0), (one, 128), (two, 128)]


def flip(offset):
    def damage(path, _):
        data = bytearray(path.read_bytes())
        data[offset] ^= 2
        path.write_bytes(data)

    return damage


def replace_by_link(path, _):
    path.symlink_to(path.rename(path.with_name("moved")))


DAMAGES = {
    "version": flip(8),
    "last byte": flip(-1),
    "half written": lambda path, _: os.truncate(path, path.stat().st_size // 2),
    "zeros": lambda path, _: path.write_bytes(bytes(path.stat().st_size)),
    "another entry": lambda path, other: shutil.copyfile(other, path),
    "link": replace_by_link,
    "pipe": lambda path, _: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_bad_entry_is_a_miss_and_is_written_again(saved, tmp_path, damage):
    original, cold = saved
    folder = shutil.copytree(original, tmp_path / "copy")
    last_page, state, first_page = entries(folder)
    DAMAGES[damage](state if damage in ["last byte", "half written"] else last_page, first_page)
    (own(folder) / "usage").write_text("no count")
    (own(folder) / "partial").write_text("of a writer that was killed")
    with serve(*HYBRID, "--cache-dir", folder) as server:
        assert ask(server) == (cold, 0)
        settle(server)
        assert notices(server) == []
    assert contents(folder) == contents(original) and not (own(folder) / "partial").exists()


def test_the_folder_may_be_deleted_while_it_serves(tmp_path):
    with serve(*TINY, "--cache-dir", tmp_path / "cache") as server:
        shutil.rmtree(tmp_path / "cache")
        cold, _ = ask(server)
    assert ask_once(*TINY, "--cache-dir", tmp_path / "cache") == (cold, 128)


def test_replicas_share_entries_and_one_limit(tmp_path):
    limit, prompts = 2000000, [make_ids(key) for key in range(24)]
    options = [*TINY, "--cache-dir", tmp_path, "--cache-dir-size", limit]
    with serve(*options) as one, serve(*options) as two, ThreadPoolExecutor(2) as pool:
        (own(tmp_path) / "notes.page").write_text("not an entry")

        def feed(server, own_prompts):
            for prompt in own_prompts:
                ask(server, prompt)
                with open(own(tmp_path) / "usage", "ab") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX)
                    assert sum(path.stat().st_size for path in entries(tmp_path)) <= limit
            settle(server)

        list(pool.map(feed, [one, two], [prompts[:12], prompts[12:]]))
        assert sum(server.metrics()["disk_written_bytes_total"] for server in [one, two]) > 3 * limit
        cold, _ = ask(one, make_ids(24))
        settle(one)
        assert ask(two, make_ids(24)) == (cold, 128) and ask(two, prompts[0])[1] == 0
    assert (own(tmp_path) / "notes.page").exists()


def test_requests_go_on_while_writing_must_wait(saved, tmp_path):
    folder = shutil.copytree(saved[0], tmp_path / "copy")
    with serve(*HYBRID, "--cache-dir", folder) as server, open(own(folder) / "usage", "rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        ask(server, make_ids(1))
        assert ask(server) == (saved[1], 128) and server.metrics()["disk_written_bytes_total"] == 0


def test_a_folder_that_cannot_be_written_is_one_notice_and_is_still_read(saved, tmp_path):
    folder = shutil.copytree(saved[0], tmp_path / "copy")
    with serve(*HYBRID, "--cache-dir", folder, launcher=["prlimit", "--fsize=100000"]) as server:
        for key in range(1, 4):
            ask(server, make_ids(key))
            settle(server)
        assert ask(server) == (saved[1], 128)
        assert notices(server) == [f"idem: {own(folder)}: cannot write to the cache (File too large)"]
    assert sorted(os.listdir(own(folder))) == sorted(os.listdir(own(saved[0])))


def test_bad_folders_and_options_are_refused(idem, tmp_path):
    def refusal(status, *args):
        return idem("run", *TINY, "--device", "cpu", *args, "hi", status=status).stderr

    (tmp_path / "file").touch()
    assert "Not a directory" in refusal(1, "--cache-dir", tmp_path / "file")
    assert "empty name" in refusal(2, "--cache-dir", "")
    assert "not both" in refusal(2, "--cache-dir", tmp_path, "--no-cache")
    assert "needs --cache-dir" in refusal(2, "--cache-dir-size", "1G")
    assert "raise the limit" in refusal(2, "--cache-dir", tmp_path, "--cache-dir-size", "16")
    own(tmp_path).chmod(0o750)
    assert "mode 700" in refusal(1, "--cache-dir", tmp_path)
    own(tmp_path).chmod(0o700)
    own(tmp_path).symlink_to(own(tmp_path).rename(tmp_path / "elsewhere"))
    assert "cannot open" in refusal(1, "--cache-dir", tmp_path)


@pytest.mark.parametrize("n_kills", [6, pytest.param(100, marks=pytest.mark.long)])
def test_kill_9_while_it_writes(tmp_path, n_kills):
    """Each server is asked what its predecessor was killed over, and is killed over a new conversation."""
    rng, options = random.Random(n_kills), [*HYBRID, "--cache-dir", tmp_path, "--cache-dir-size", "20M"]
    partial, n_torn, n_cached, prompts = own(tmp_path) / "partial", 0, 0, [PROMPT]
    with serve(*HYBRID, "--no-cache") as reference, ThreadPoolExecutor(1) as pool:
        for kill in range(n_kills + 1):
            with serve(*options, status=-signal.SIGKILL) as server:
                for prompt in prompts[-2:]:
                    reply, cached = ask(server, prompt)
                    assert reply == ask(reference, prompt)[0]
                    n_cached += cached
                settle(server)
                prompts.append(PROMPT[: rng.choice([0, 140])] + make_ids(kill + 1, 200))
                started = (own(tmp_path) / "usage").stat().st_mtime_ns
                asking = pool.submit(ask, server, prompts[-1])
                while (own(tmp_path) / "usage").stat().st_mtime_ns == started and not asking.done():
                    time.sleep(0.0001)
                time.sleep(rng.choice([0, rng.random() * 0.002, rng.random() * 0.05]))
                server.process.kill()
                assert isinstance(asking.exception(), OSError | http.client.HTTPException | None)
            n_torn += partial.exists()
    assert n_cached > 0
    print(json.dumps({"kills": n_kills + 1, "torn files": n_torn, "cached tokens": n_cached}))
