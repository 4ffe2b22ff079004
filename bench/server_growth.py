"""How the server's processor time grows when its work is ten times as large.

Usage: python3 bench/server_growth.py. Prints a Markdown table.
"""

import argparse
import http.client
import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
N_REPEATS = 3
QUERY = {"role": "user", "content": "Read the files."}
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}, "limit": {"type": "integer"}}}

Requests = list[tuple[str, dict[str, Any]]]


def chat_turns(n: int) -> Requests:
    call = {"id": "a", "function": {"name": "read", "arguments": '{"path": "a.c", "limit": 1}'}}
    turn = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "text"},
    ]
    return [("/v1/chat/completions/render", {"messages": [QUERY, *turn * n]})]


def reversed_results(n: int) -> Requests:
    calls = [{"type": "tool_use", "id": str(i), "name": "read", "input": {"path": "a.c"}} for i in range(n)]
    results = [{"type": "tool_result", "tool_use_id": str(i), "content": "text"} for i in reversed(range(n))]
    messages = [QUERY, {"role": "assistant", "content": calls}, {"role": "user", "content": results}]
    return [("/v1/messages/count_tokens", {"messages": messages})]


def tools(n: int) -> Requests:
    listed = [{"type": "function", "name": f"tool{i}", "parameters": SCHEMA} for i in range(n)]
    return [("/v1/responses/render", {"input": [QUERY], "tools": listed})] * 5


def streams(n: int) -> Requests:
    body = {"messages": [QUERY], "max_tokens": 4, "ignore_eos": True, "stream": True}
    return [("/v1/messages", body | {"seed": seed}) for seed in range(n)]


def prompts(n: int) -> Requests:
    return [("/v1/completions", {"prompt": [f"{i} is a number" for i in range(n)], "max_tokens": 1})]


CASES: list[tuple[str, int, Callable[[int], Requests]]] = [
    ("turns with a call, rendered", 3000, chat_turns),
    ("results of one turn in reverse order, counted", 3000, reversed_results),
    ("tools, rendered five times", 400, tools),
    ("streamed requests, one after another", 30, streams),
    ("prompts in one request", 400, prompts),
]


def processor_seconds(process: int) -> float:
    """Of all its threads, those that have ended too. Linux numbers a process's clock in this way."""
    return time.clock_gettime(~process << 3 | 2)


def measure(idem: str, requests: Requests) -> float:
    command = [idem, "serve", "--shape", "tiny-plain", "--device", "cpu", "--threads", "1", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            assert server.stdout
            client = http.client.HTTPConnection(server.stdout.readline().strip().removeprefix("http://"))
            start = processor_seconds(server.pid)
            for path, body in requests:
                client.request("POST", path, json.dumps(body))
                response = client.getresponse()
                data = response.read()
                if response.status != 200:
                    sys.exit(data.decode())
            return processor_seconds(server.pid) - start
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--idem", default=str(ROOT / "build/idem"))
    idem = parser.parse_args().idem
    print("| Work | Seconds | At ten times | Ratio |\n|---|---|---|---|")
    for what, size, make in CASES:
        small, large = (min(measure(idem, make(n)) for _ in range(N_REPEATS)) for n in (size, 10 * size))
        print(f"| {size:,} {what} | {small:.2f} | {large:.2f} | {large / small:.1f} |", flush=True)


if __name__ == "__main__":
    main()
