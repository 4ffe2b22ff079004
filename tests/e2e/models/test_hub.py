"""Downloads by hub name, against a mock hub and against huggingface_hub's own use of the cache."""

import contextlib
import ctypes
import email.utils
import fcntl
import hashlib
import json
import os
import random
import resource
import signal
import subprocess
import time
from pathlib import Path

import huggingface_hub
import pytest
from conftest import BUILD
from mock_hub import MockHub

REPO = "owner/model"
WEIGHTS = "model.safetensors"
DATA = random.Random(0).randbytes(300_000)
SHA256 = hashlib.sha256(DATA).hexdigest()
MODEL = {"config.json": b"{}", "tokenizer.json": b"[1]", "chat_template.jinja": b"", WEIGHTS: DATA}
EXTRAS = {"README.md": b"#", "pytorch_model.bin": b"p", "onnx/model.safetensors": b"o", "m-Q8_0.gguf": b"g"}
GGUFS = [
    "mmproj-F16.gguf",
    "M-0.8B.mmproj-Q8_0.gguf",
    "mtp-M-0.8B-Q8_0.gguf",
    "imatrix_data.gguf",
    "M-0.8B-UD-Q4_K_M.gguf",
    "M-0.8B-Q4_K_M.gguf",
    "M-0.8B-UD-Q5_K_XL.gguf",
    "M-0.8B-Q8_0.gguf",
    "M-0.8B-MTP.q6_k.gguf",
    "BF16/M-0.8B-BF16-00002-of-00002.gguf",
    "BF16/M-0.8B-BF16-00001-of-00002.gguf",
    "a b/100% é?#-Q2_K.gguf",
]


@pytest.fixture
def hub():
    with contextlib.closing(MockHub(REPO, MODEL | EXTRAS)) as hub:
        yield hub


class Client:
    """Runs the hub_fetch tool with a home of its own, and nothing else of the caller's environment."""

    def __init__(self, hub, home):
        self.home, self.cache = home, home / ".cache/huggingface/hub"
        self.repo = self.cache / "models--owner--model"
        self.env = {"HOME": str(home), "HF_ENDPOINT": hub.main.url}

    def start(self, name=REPO, preexec_fn=None, **env):
        return subprocess.Popen(
            [BUILD / "tests/hub_fetch", name],
            env=self.env | env,
            preexec_fn=preexec_fn,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
        )

    def finish(self, process, status):
        try:
            out, message = process.communicate(timeout=60)
        finally:
            process.kill()
        assert process.returncode == status and len(message.splitlines()) == status, message
        self.lines = out.splitlines()
        return message

    def fetch(self, name=REPO, **options):
        self.finish(self.start(name, **options), 0)
        return Path(self.lines[-1])

    def error(self, name=REPO, **options):
        return self.finish(self.start(name, **options), 1)

    def snapshot_files(self):
        root = self.repo / "snapshots"
        return {
            str(Path(*p.relative_to(root).parts[1:])): p.read_bytes() for p in root.rglob("*") if p.is_file()
        }


@pytest.fixture
def client(hub, tmp_path):
    return Client(hub, tmp_path)


def serve_ggufs(hub, names):
    hub.files = {"config.json": b"{}"} | {name: name.encode() for name in names}


def refuse(code):
    return lambda handler, data: handler.reply(code, b"<html>no</html>")


def wait_for_line(process, line):
    assert f"{line}\n" in iter(process.stdout.readline, "")


def stall_after(hub, n_bytes):
    def fault(handler, data):
        handler.send_file(data, n_sent=n_bytes)
        hub.released.wait(60)

    return fault


# ---- Choosing files ----


def test_a_model_is_fetched_without_what_it_does_not_need(hub, client):
    assert client.fetch() == client.repo / "snapshots" / hub.commit
    assert client.snapshot_files() == MODEL
    progress = [int(line.split()[1]) for line in client.lines if line.startswith(WEIGHTS)]
    assert progress == sorted(set(progress)) and progress[-1] == len(DATA)
    assert os.readlink(Path(client.lines[-1], WEIGHTS)) == f"../../blobs/{SHA256}"


def test_side_files_are_fetched_for_the_loader_to_judge(hub, client):
    names = ["hadamard_packing.json", "adapter_config.json", "1_Pooling/config.json", "2_Dense/config.json"]
    hub.files = MODEL | {name: name.encode() for name in names}
    client.fetch()
    assert client.snapshot_files() == hub.files


def test_shards_are_those_of_the_index(hub, client):
    index = {"weight_map": {"a": "1.safetensors", "b": "2.safetensors", "c": "1.safetensors"}}
    needed = {"config.json": b"{}", "1.safetensors": b"1", "2.safetensors": b"2"}
    needed["model.safetensors.index.json"] = json.dumps(index).encode()
    hub.files = needed | {"consolidated.safetensors": b"x"}
    client.fetch()
    assert client.snapshot_files() == needed


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("", ["M-0.8B-Q8_0.gguf"]),
        (":Q4_K_M", ["M-0.8B-Q4_K_M.gguf"]),
        (":ud-q4_k_m", ["M-0.8B-UD-Q4_K_M.gguf"]),
        (":Q5_K_XL", ["M-0.8B-UD-Q5_K_XL.gguf"]),
        (":Q6_K", ["M-0.8B-MTP.q6_k.gguf"]),
        (":BF16", ["BF16/M-0.8B-BF16-00001-of-00002.gguf", "BF16/M-0.8B-BF16-00002-of-00002.gguf"]),
        (":Q2_K", ["a b/100% é?#-Q2_K.gguf"]),
    ],
)
def test_a_tag_chooses_one_gguf_model(hub, client, tag, expected):
    serve_ggufs(hub, GGUFS)
    assert client.fetch(REPO + tag) == client.repo / "snapshots" / hub.commit / expected[0]
    assert client.snapshot_files() == {name: name.encode() for name in expected}


@pytest.mark.parametrize("tag", ["F16", "Q4_K", "K_M"])
def test_an_unknown_tag_lists_the_tags(hub, client, tag):
    serve_ggufs(hub, GGUFS)
    assert client.error(f"{REPO}:{tag}").endswith(": UD-Q4_K_M Q4_K_M UD-Q5_K_XL Q8_0 q6_k BF16 Q2_K\n")


def test_a_choice_is_never_guessed(hub, client):
    serve_ggufs(hub, ["a-Q4_0.gguf", "b-Q4_0.gguf", "a-F16.gguf"])
    assert "several models" in client.error()
    assert client.error(f"{REPO}:Q4_0").endswith(": a-Q4_0 b-Q4_0\n")
    assert client.fetch(f"{REPO}:b-Q4_0.gguf").name == "b-Q4_0.gguf"


@pytest.mark.parametrize(
    "side_file",
    [
        *(f"{kind}-M-TYPE.gguf" for kind in ["dflash", "eagle3", "dspark", "mtp", "mmproj"]),
        "M-draft-TYPE.gguf",
        "M-mmproj-TYPE.gguf",
        "dflash2/M-DFlash2-TYPE.gguf",
        "eagle3/M-TYPE.gguf",
        "MTP/mtp-M-shared-TYPE.gguf",
    ],
)
def test_drafters_and_vision_towers_are_no_models(hub, client, side_file):
    side_files = [side_file.replace("TYPE", kind) for kind in ["Q4_0", "Q8_0"]]
    serve_ggufs(hub, [*side_files, "M-Q4_K_M.gguf", "M-Q8_0.gguf"])
    assert client.error(f"{REPO}:Q4_0").endswith("with one of: Q4_K_M Q8_0\n")
    assert client.fetch().name == client.fetch(f"{REPO}:Q8_0").name == "M-Q8_0.gguf"
    assert list(client.snapshot_files()) == ["M-Q8_0.gguf"]


@pytest.mark.parametrize(
    ("names", "tag", "expected"),
    [
        (["Letter-Draft-Q4_0.gguf", "Letter-Draft-Q8_0.gguf"], "", 1),
        (["M-Q8_0.gguf", "M-Draftsman-Q4_0.gguf"], ":Q4_0", 1),
        (["M-Q8_0.gguf", "M-draft-Q4_0.gguf"], ":M-draft-Q4_0.gguf", 1),
        (["M-Q8_0.gguf", "MTP/M-MTP-Q8_0.gguf"], ":Q8_0", 0),
        (["M-Q4_0.gguf", "MTP/M-MTP-Q8_0.gguf"], "", 0),
        (["M-Q4_0.gguf", "MTP/M-MTP-Q8_0.gguf"], ":Q8_0", 1),
    ],
)
def test_a_model_whose_name_looks_like_a_drafters(hub, client, names, tag, expected):
    serve_ggufs(hub, names)
    assert client.fetch(REPO + tag).read_text() == names[expected]


def test_each_listed_tag_chooses_its_own_model(hub, client):
    stems = ["M-MAX-Q8_0", "M-MAX-MTP-Q8_0", "M-plus-MAX-MTP-Q8_0", "M-noMTP-Q8_0", "a/M-Q2_K", "b/M-Q2_K"]
    names = [f"{stem}.gguf" for stem in [*stems, "M-Q4_0-long", "M-UD-Q4_0", "M-mix"]]
    serve_ggufs(hub, names)
    tags = client.error().partition("one of:")[2].split()
    assert [client.fetch(f"{REPO}:{tag}").read_text() for tag in tags] == names


def test_a_list_of_tags_that_is_cut_says_so(hub, client):
    serve_ggufs(hub, [f"variant{i}-Q8_0.gguf" for i in range(100)])
    tags, _, rest = client.error().partition("one of:")[2].partition(" (and ")
    assert rest == f"{100 - len(tags.split())} more)\n"


def test_a_name_with_a_control_character_is_passed_over(hub, client):
    serve_ggufs(hub, ["Icon\r", "\x1b[2J-Q8_0.gguf", "model.gguf"])
    assert client.fetch().name == "model.gguf"


def test_the_only_model_needs_no_tag(hub, client):
    serve_ggufs(hub, ["mmproj-F16.gguf", "model.gguf"])
    assert client.fetch().name == "model.gguf"


@pytest.mark.parametrize(
    ("names", "tag", "cause"),
    [
        (["m-Q8_0-00001-of-00002.gguf"], "", "needs 'm-Q8_0-00002-of-00002.gguf'"),
        (["pytorch_model.bin"], "", "neither"),
        ([WEIGHTS], ":Q8_0", "leave the tag out"),
    ],
)
def test_a_repository_without_the_model(hub, client, names, tag, cause):
    serve_ggufs(hub, names)
    assert cause in client.error(REPO + tag)
    assert not client.snapshot_files() and not huggingface_hub.scan_cache_dir(client.cache).warnings


@pytest.mark.parametrize(
    "name", ["model", "a/b/c", "../b", "a/..", "/a", "a/b--c", "a/b:", "a/b.gguf", "a/é"]
)
def test_what_is_not_a_name(hub, client, name):
    assert "not a hub name" in client.error(name)
    assert not hub.requests


# ---- The cache ----


@pytest.mark.parametrize(
    ("env", "cache"),
    [
        ({"XDG_CACHE_HOME": "~/x"}, "x/huggingface/hub"),
        ({"XDG_CACHE_HOME": "~/x", "HF_HOME": "~/h"}, "h/hub"),
        ({"HF_HOME": "~/h", "HF_HUB_CACHE": "~/c"}, "c"),
    ],
)
def test_where_the_cache_is(client, env, cache):
    assert client.fetch(**env).parents[2] == client.home / cache


def test_a_whole_model_needs_no_network_and_a_damaged_one_is_mended(hub, client):
    assert "HF_HUB_OFFLINE forbids" in client.error(HF_HUB_OFFLINE="1") and not hub.requests
    path = client.fetch()
    hub.requests.clear()
    assert client.fetch() == path and len(client.lines) == 1 and not hub.requests

    (path / "tokenizer.json").unlink()
    (path / WEIGHTS).write_bytes(DATA[:-1])
    assert "HF_HUB_OFFLINE forbids" in client.error(HF_HUB_OFFLINE="true")
    client.fetch()
    assert client.snapshot_files() == MODEL


def test_a_tag_of_an_earlier_commit_is_found_offline(hub, client):
    serve_ggufs(hub, GGUFS)
    path = client.fetch(f"{REPO}:BF16")
    hub.commit = "b" * 40
    client.fetch(f"{REPO}:Q8_0")
    assert client.fetch(f"{REPO}:BF16", HF_HUB_OFFLINE="1") == path


def fetch_commit(hub, client, digit):
    """Updates the model as the manual says, to a commit with other weights."""
    (client.repo / "refs/main").unlink(missing_ok=True)
    hub.commit, hub.files[WEIGHTS] = digit * 40, DATA + digit.encode()
    return client.fetch()


def limit_file_size():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


@pytest.mark.parametrize("digits", ["12", "21"])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [("no room", "free some space"), ("write", "File too large"), ("revision", "503"), (WEIGHTS, "403")],
)
def test_an_update_that_fails_is_an_error(hub, client, digits, fault, cause):
    older, newer = (fetch_commit(hub, client, digit) for digit in digits)
    os.utime(older, (1, 1))
    (client.repo / "refs/main").unlink()
    hub.commit, hub.files[WEIGHTS] = "3" * 40, DATA
    if fault == "no room":
        hub.edits[WEIGHTS] = {"size": 1 << 60}
    if cause.isdigit():
        hub.faults[fault] = refuse(int(cause))
    message = client.error(preexec_fn=limit_file_size if fault == "write" else None)
    assert cause in message and "HF_HUB_OFFLINE=1" in message
    assert client.fetch(HF_HUB_OFFLINE="1") == newer


def test_a_ref_that_has_moved_on_does_not_hide_a_full_disk(hub, client):
    fetch_commit(hub, client, "1")
    hub.commit, hub.files[WEIGHTS] = "2" * 40, DATA
    (client.repo / "refs/main").write_text(hub.commit)
    assert "File too large" in client.error(preexec_fn=limit_file_size)


def obey_permissions():
    """Even as root: takes CAP_DAC_OVERRIDE from the program that runs next."""
    ctypes.CDLL(None).prctl(24, 1, 0, 0, 0)  # PR_CAPBSET_DROP


@pytest.mark.parametrize("hub_has_moved_on", [False, True])
def test_a_cache_that_is_read_only_is_used(hub, client, hub_has_moved_on):
    path = client.fetch()
    (client.repo / f"trees/{hub.commit}.json").unlink()
    folders = [folder for folder in client.cache.rglob("*") if folder.is_dir()]
    for folder in folders:
        folder.chmod(0o555)
    if hub_has_moved_on:
        hub.commit = "b" * 40
    assert client.fetch(preexec_fn=obey_permissions) == path
    assert any("using the copy in the cache" in line for line in client.lines) == hub_has_moved_on
    for folder in folders:
        folder.chmod(0o755)


@pytest.mark.parametrize("tag", ["", ":Q4_0"])
def test_a_cache_as_0_1_0_wrote_it_opens_offline(hub, client, tag):
    kept = ["M-Q4_0-00001-of-00002.gguf", "M-Q4_0-00002-of-00002.gguf"] if tag else list(MODEL)
    hub.files |= {name: name.encode() for name in kept if tag}
    hub.files |= {"adapter_config.json": b"{}", "1_Pooling/config.json": b"{}"}
    snapshot, files = client.repo / "snapshots" / hub.commit, {}
    for folder in ["blobs", "refs", "trees", snapshot]:
        (client.repo / folder).mkdir(parents=True)
    for name, data in hub.files.items():
        entry = hub.entry(name)
        blob = entry.get("lfs", entry)["oid"]
        files[name] = {"size": len(data), "blob_id": entry["oid"]}
        files[name] |= {"lfs_sha256": blob, "lfs_size": len(data)} if "lfs" in entry else {}
        if name in kept:
            (client.repo / "blobs" / blob).write_bytes(data)
            (snapshot / name).symlink_to(f"../../blobs/{blob}")
    (client.repo / f"trees/{hub.commit}.json").write_text(json.dumps({"format_version": 1, "files": files}))
    (client.repo / "refs/main").write_text(hub.commit)
    for env in [{}, {"HF_HUB_OFFLINE": "1"}]:
        assert client.fetch(REPO + tag, **env) == (snapshot / kept[0] if tag else snapshot)
    assert not hub.requests


def test_huggingface_hub_uses_what_idem_fetched(hub, client):
    path = client.fetch()
    options = {"cache_dir": client.cache, "endpoint": hub.main.url, "token": False}
    found = huggingface_hub.snapshot_download(
        REPO, allow_patterns=list(MODEL), local_files_only=True, **options
    )
    assert Path(found) == path
    huggingface_hub.snapshot_download(REPO, **options)
    assert client.snapshot_files() == hub.files and len(hub.downloads(WEIGHTS)) == 1
    scan = huggingface_hub.scan_cache_dir(client.cache)
    assert not scan.warnings and [set(repo.refs) for repo in scan.repos] == [{"main"}]


@pytest.mark.parametrize("file_by_file", [False, True])
def test_idem_uses_what_huggingface_hub_fetched(hub, client, file_by_file):
    options = {"cache_dir": client.cache, "endpoint": hub.main.url, "token": False}
    if file_by_file:
        for name in MODEL:
            path = Path(huggingface_hub.hf_hub_download(REPO, name, **options)).parent
    else:
        path = Path(huggingface_hub.snapshot_download(REPO, **options))
    hub.requests.clear()
    assert client.fetch(HF_HUB_OFFLINE="1") == path
    hub.faults["revision"] = refuse(503)
    assert client.fetch() == path
    hub.faults.clear()
    assert client.fetch() == path and not hub.downloads(WEIGHTS)


def test_two_processes_download_once(hub, client):
    lock = client.cache / ".locks" / client.repo.name / f"{SHA256}.lock"
    lock.parent.mkdir(parents=True)
    with lock.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        processes = [client.start(), client.start()]
        for process in processes:
            wait_for_line(process, f"{WEIGHTS} 0 {len(DATA)}")
        assert not hub.downloads(WEIGHTS)
    for process in processes:
        client.finish(process, 0)
    assert client.snapshot_files() == MODEL and len(hub.downloads(WEIGHTS)) == 1


# ---- Failures ----


def assert_no_weights(client):
    assert WEIGHTS not in client.snapshot_files()
    assert not (client.repo / "blobs" / SHA256).exists() and not (client.repo / "refs/main").exists()
    assert "HF_HUB_OFFLINE forbids" in client.error(HF_HUB_OFFLINE="1")


def test_a_cut_connection_is_resumed(hub, client):
    hub.faults[WEIGHTS] = lambda handler, data: handler.send_file(data, n_sent=70_000)
    client.fetch()
    assert client.snapshot_files() == MODEL
    ranges = [f"bytes={start}-299999" for start in range(0, len(DATA), 70_000)]
    assert [request.range for request in hub.downloads(WEIGHTS)] == ranges


@pytest.mark.parametrize("server_ignores_range", [False, True])
def test_a_killed_download_is_resumed(hub, client, server_ignores_range):
    hub.faults[WEIGHTS] = stall_after(hub, 1000)
    with client.start() as process:
        wait_for_line(process, f"{WEIGHTS} 1000 {len(DATA)}")
        process.kill()
    assert_no_weights(client)
    hub.faults = {WEIGHTS: lambda handler, data: handler.reply(200, data)} if server_ignores_range else {}
    client.fetch()
    assert client.snapshot_files() == MODEL
    assert [request.range for request in hub.downloads(WEIGHTS)] == ["bytes=0-299999", "bytes=1000-299999"]


@pytest.mark.parametrize("n_left", [1000, len(DATA), len(DATA) + 1])
def test_a_wrong_partial_file_is_replaced(client, n_left):
    (client.repo / "blobs").mkdir(parents=True)
    (client.repo / "blobs" / f"{SHA256}.incomplete").write_bytes(bytes(n_left))
    client.fetch()
    assert client.snapshot_files() == MODEL


@pytest.mark.parametrize(
    ("name", "fault", "cause"),
    [
        (WEIGHTS, lambda handler, data: handler.send_file(data[::-1]), "does not have the hash"),
        ("config.json", lambda handler, data: handler.send_file(data[::-1]), "does not have the hash"),
        (WEIGHTS, lambda handler, data: handler.reply(200, data + b"!"), "sent more"),
        (WEIGHTS, lambda handler, data: handler.reply(200, data[:10]), "stops after 10 of"),
        (WEIGHTS, lambda handler, data: handler.reply(302, headers={"Location": handler.path}), "redirects"),
        (WEIGHTS, lambda handler, data: handler.reply(302, headers={"Location": "file:///none"}), "not http"),
        (WEIGHTS, refuse(400), "HTTP 400"),
        (WEIGHTS, refuse(403), f"{WEIGHTS}: HTTP 403: access is refused"),
        (WEIGHTS, refuse(503), "HTTP 503: try again later"),
        ("revision", refuse(401), "HTTP 401: there is no such model, or it is private or gated"),
        ("revision", refuse(404), "HTTP 404: not found"),
        ("revision", refuse(200), "not a commit"),
        ("tree", refuse(200), "not a list of files"),
        ("tree", refuse(404), "knows the model but has no list of its files"),
        ("tree", lambda handler, data: handler.reply(200, bytes(17 << 20)), "over 16 MiB"),
        ("tree", lambda handler, data: handler.reply(200, b"[]", {"Link": next_is_self(handler)}), "pages"),
    ],
)
def test_a_bad_reply_is_named_and_leaves_no_model(hub, client, name, fault, cause):
    hub.faults[name] = fault
    message = client.error()
    assert message.startswith(REPO) and cause in message
    assert_no_weights(client)
    hub.faults.clear()
    client.fetch()
    assert client.snapshot_files() == MODEL


def next_is_self(handler):
    return f'<{handler.server.url}{handler.path}>; rel="next"'


def name_another_head(hub):
    hub.faults["revision"] = lambda handler, data: handler.reply(200, json.dumps({"sha": "b" * 40}).encode())


@pytest.mark.parametrize("files", [MODEL, {"m-Q8_0.gguf": b"g"}], ids=["config", "no-config"])
def test_a_mirror_that_lacks_its_head_gives_the_commit_that_it_serves(hub, client, files):
    hub.files = files
    name_another_head(hub)
    client.fetch()
    assert client.snapshot_files() == files
    assert (client.repo / "refs/main").read_text() == hub.commit


@pytest.mark.parametrize("commit", [None, "", "../" * 13 + "a", "a" * 41])
def test_a_served_commit_that_is_no_hash_is_not_used(hub, client, commit):
    name_another_head(hub)
    headers = {} if commit is None else {"X-Repo-Commit": commit}
    hub.faults["config.json"] = lambda handler, data: handler.reply(200, data, headers)
    assert "has no list of its files" in client.error()
    assert sum("/tree/" in request.path for request in hub.requests) == 1


@pytest.mark.parametrize("longest", [1 << 30, 1 << 20])
def test_a_store_that_wants_bounded_ranges(hub, client, longest):
    def store(handler, data):
        start, end = handler.wanted(len(data))
        if handler.headers.get("Range", "-").endswith("-") or end - start > longest:
            return handler.reply(400)
        handler.send_file(data)

    hub.files[WEIGHTS], hub.faults[WEIGHTS] = DATA * 10, store
    assert (client.fetch() / WEIGHTS).read_bytes() == DATA * 10
    assert len(hub.downloads(WEIGHTS)) == (1 if longest > len(DATA) * 10 else 4)


def limit_rate(hub, name, code, headers, seconds):
    """Refuses requests until that long after the first."""
    times = []

    def fault(handler, data):
        times.append(time.monotonic())
        if times[-1] < times[0] + seconds:
            return handler.reply(code, b"busy", headers)
        del hub.faults[name]
        handler.send_file(data)

    hub.faults[name] = fault
    return times


@pytest.mark.parametrize(
    ("name", "code", "headers"),
    [
        ("revision", 429, {"RateLimit": '"pages";r=7;t=900, "api";r=0;t=1'}),
        (WEIGHTS, 429, {"Retry-After": "1", "RateLimit": '"resolvers";r=10;t=900'}),
        ("config.json", 503, {"Retry-After": "1"}),
        ("revision", 429, {}),
    ],
)
def test_a_rate_limit_is_waited_out(hub, client, name, code, headers):
    times = limit_rate(hub, name, code, headers, 1.5 if headers else 0.5)
    client.fetch()
    assert client.snapshot_files() == MODEL and len(times) == 2
    (notice,) = (line for line in client.lines if line.startswith("notice"))
    assert notice.endswith(f"(HTTP {code}); trying again in {2 if headers else 1} s")


@pytest.mark.parametrize("when", ["3600", "9" * 30, email.utils.formatdate(2**32, usegmt=True)])
def test_a_wait_over_the_limit_is_an_error(hub, client, when):
    times = limit_rate(hub, WEIGHTS, 429, {"Retry-After": when}, 3600)
    assert "waits 600 s at most" in client.error() and len(times) == 1


def test_a_rate_limit_that_never_ends_is_an_error(hub, client):
    times = limit_rate(hub, WEIGHTS, 429, {"Retry-After": "0"}, 3600)
    assert "HTTP 429: too many requests" in client.error() and len(times) == 6


def test_a_model_in_the_cache_does_not_wait_for_a_rate_limit(hub, client):
    path = client.fetch()
    (client.repo / f"trees/{hub.commit}.json").unlink()
    times = limit_rate(hub, "revision", 429, {"Retry-After": "300"}, 3600)
    assert client.fetch() == path and len(times) == 1 and "HTTP 429" in client.lines[0]


def test_a_stall_times_out(hub, client):
    hub.faults["tree"] = stall_after(hub, 1)
    assert "sent nothing for 1 s" in client.error(HF_HUB_DOWNLOAD_TIMEOUT="1")


def test_a_file_that_cannot_fit_is_not_started(hub, client):
    hub.edits[WEIGHTS] = {"size": 1 << 60}
    assert "free some space" in client.error()
    assert not hub.downloads(WEIGHTS)


def test_a_failed_write_is_reported(client):
    assert "cannot write to the cache (File too large)" in client.error(preexec_fn=limit_file_size)
    assert_no_weights(client)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ({"path": "../../../m-Q8_0.gguf"}, "could leave its folder"),
        ({"path": "a/../../m-Q8_0.gguf"}, "could leave its folder"),
        ({"path": "/m-Q8_0.gguf"}, "could leave its folder"),
        ({"oid": "../" + "a" * 37}, "bad size or hash"),
        ({"lfs": {"oid": "a" * 61 + "/.."}}, "bad size or hash"),
        ({"size": -1}, "bad size or hash"),
        ({"lfs": {"oid": "*" * 64}}, "gated"),
    ],
)
def test_a_bad_listing_writes_nothing(hub, client, edit, cause):
    hub.edits["m-Q8_0.gguf"] = edit
    assert cause in client.error(f"{REPO}:Q8_0")
    assert not list(client.home.iterdir())


def test_the_limits_on_files(hub, client):
    entries = [{"type": "file", "path": str(i), "size": 0, "oid": "a" * 40} for i in range(100_001)]
    hub.faults["tree"] = lambda handler, data: handler.reply(200, json.dumps(entries).encode())
    assert "more than 100000 files" in client.error()
    entries = [entries[0] | {"path": f"m-{i:05}-of-01025.gguf"} for i in range(1, 1026)]
    assert "over 1024 files" in client.error()


def test_a_commit_cannot_leave_its_folder(hub, client):
    hub.commit = "../../" + "a" * 34
    assert "not a commit" in client.error()
    assert not list(client.home.iterdir())


def test_an_index_cannot_leave_its_folder(hub, client):
    index = {"weight_map": {"a": "../a.safetensors"}}
    hub.files = {"config.json": b"{}", "model.safetensors.index.json": json.dumps(index).encode()}
    assert "'../a.safetensors' of tensor 'a' is not a file name" in client.error()


# ---- The token ----


@pytest.mark.parametrize(
    ("env", "encoding", "token"),
    [
        ({}, "utf-8", "hf_file"),
        ({}, "utf-16", "hf_file"),
        ({"HF_TOKEN": "hf_variable"}, "utf-8", "hf_variable"),
    ],
)
def test_the_token_goes_to_the_hub_alone(hub, client, env, encoding, token):
    client.cache.parent.mkdir(parents=True)
    (client.cache.parent / "token").write_bytes(" hf_file\r\n".encode(encoding))
    client.fetch(**env)
    seen = {(request.server, request.authorization) for request in hub.requests}
    assert seen == {("hub", f"Bearer {token}"), ("storage", None)}


@pytest.mark.parametrize(
    "env", [{"HF_TOKEN": "hf_a\r\nX: secret"}, {"HF_ENDPOINT": "hub"}, {"HF_HUB_DOWNLOAD_TIMEOUT": "soon"}]
)
def test_a_bad_setting_is_named(hub, client, env):
    message = client.error(**env)
    assert message.startswith(*env) and "secret" not in message and not hub.requests
