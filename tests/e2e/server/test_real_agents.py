"""`make test-long`: Claude Code and Codex CLI from their makers' PyPI packages, as in docs/guide/agents.md.

The model recites a tool call, and an answer once it has seen a result. Server and client share a network
namespace with nothing but loopback, and the client gets an empty home and environment.
"""

import contextlib
import importlib.metadata
import re
import subprocess

import pytest
import scripted
from conftest import ROOT
from serving import PATIENCE, serve

pytestmark = pytest.mark.long

ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
ANSWER = "Read it.\n</think>\n\nThe work is finished."
TEXT = '12 "é"\n\t<b>\n'


def setting(language, server, context):
    """The block of the docs that is in this language and holds a URL."""
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/guide/agents.md").read_text(), re.DOTALL)
    (block,) = (block for block in blocks if "http://127.0.0.1:8080" in block)
    return block.replace("http://127.0.0.1:8080", server.url).replace("131072", str(context))


@contextlib.contextmanager
def serving_a_call(tmp_path, call, context=1 << 17):
    if subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make a network namespace with unshare and ip")
    (tmp_path / "model").mkdir()
    model = scripted.write_model(tmp_path / "model", [f"One step.\n</think>\n\n{call}", ANSWER], ANSWER)
    with serve("-m", model.directory, "--context", context, launcher=ISOLATED) as server:
        yield server


def run_client(server, home, *command):
    join = ["nsenter", "--target", str(server.process.pid), "--user", "--net", "--preserve-credentials"]
    env = {"HOME": str(home), "PATH": "/usr/bin:/bin"}
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": PATIENCE}
    return subprocess.run([*join, *command], cwd=home, env=env, **options)


def claude(server, home, *args, context=1 << 17):
    program = importlib.metadata.distribution("claude-agent-sdk").locate_file(
        "claude_agent_sdk/_bundled/claude"
    )
    script = setting("sh", server, context).replace("\nclaude\n", '\nexec "$@"\n')
    return run_client(server, home, "sh", "-c", script, "sh", program, "--print", *args)


def codex(server, home, *args, context=1 << 17):
    program = importlib.metadata.distribution("openai-codex-cli-bin").locate_file("codex_cli_bin/bin/codex")
    (home / ".codex").mkdir(exist_ok=True)
    quiet = "[analytics]\nenabled = false\n[features]\nplugins = false\n"
    config = "check_for_update_on_startup = false\n" + setting("toml", server, context) + quiet
    (home / ".codex/config.toml").write_text(config)
    return run_client(server, home, program, "exec", "--skip-git-repo-check", *args)


def assert_second_turn_is_cached(server, path):
    first, second = (line for line in server.log() if line["path"] == path)
    print(first, second, sep="\n")
    assert (first["status"], second["status"]) == (200, 200)
    assert second["reused"] >= first["read"] - 16


def test_claude_code(tmp_path):
    target = tmp_path / "12"
    with serving_a_call(tmp_path, scripted.call("Write", file_path=target, content=TEXT)) as server:
        done = claude(server, tmp_path, "--permission-mode", "acceptEdits", "Write the file.")
        assert done.stdout == "The work is finished.\n", done.stderr
        assert target.read_text() == TEXT
        assert_second_turn_is_cached(server, "/v1/messages")


def test_codex(tmp_path):
    (tmp_path / "notes").write_text("what the notes say")
    with serving_a_call(
        tmp_path, scripted.call("exec_command", cmd="cat notes", yield_time_ms=20000)
    ) as server:
        done = codex(server, tmp_path, "Read the notes.")
        assert done.stdout == "The work is finished.\n" and "what the notes say" in done.stderr, done.stderr
        assert_second_turn_is_cached(server, "/v1/responses")


@pytest.mark.parametrize(("client", "words"), [(claude, "Prompt is too long"), (codex, "ran out of room")])
def test_the_client_recognizes_a_full_context(tmp_path, client, words):
    with serving_a_call(tmp_path, "", context=1024) as server:
        done = client(server, tmp_path, "Hello.")
        assert words in done.stdout + done.stderr
