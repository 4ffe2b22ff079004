"""Puts a closed-loop load on /v1/completions: each client sends its next request when its last one ends.

Prompts are random ids that no other request shares, and replies are streamed. The script starts a server with
--serve, or uses the one at --url. Each count of clients runs with each --body, first without a schema
and then with each --schema. It needs the package aiohttp.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import itertools
import json
import os
import random
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import aiohttp

ROOT = Path(__file__).resolve().parents[1]
ALONE_TOKENS = 32  # that each reply generates before the long prompt of --beside arrives
BESIDE_MAX_TOKENS = 16384  # of those replies, which must outlast that prompt

Json = dict[str, Any]


class Failure(Exception):
    pass


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def json_object(text: str) -> Json:
    value = json.loads(text)
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("must be a JSON object")
    return value


def schema_file(name: str) -> tuple[str, Json]:
    try:
        return name, json.loads(Path(name).read_bytes())
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"{name}: {error}") from error


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    server = parser.add_mutually_exclusive_group(required=True)
    server.add_argument("--serve", metavar="OPTIONS", help="for `idem serve`, as --serve='--shape 9b:bf16'")
    server.add_argument("--url", help="of a server that runs, without /v1; its key is $IDEM_API_KEY")
    add = parser.add_argument
    add("--idem", type=Path, default=ROOT / "build/idem", help="the executable")
    add("--model", default="any", help="the name that requests give")
    add("--clients", type=positive, nargs="*", default=[32], metavar="N", help="none runs only --beside")
    add("--rounds", type=positive, default=2, help="requests that each client sends")
    add("--input", type=positive, default=1024, help="tokens of a prompt")
    add("--output", type=positive, default=128, help="tokens of a reply")
    add("--vocabulary", type=positive, default=1000, help="prompts have ids below this")
    add("--temperature", type=float, default=0)
    add("--top-p", type=float)
    add("--top-k", type=int)
    add("--body", type=json_object, nargs="+", default=[{}], metavar="JSON", help="more fields of a request")
    add("--schema", type=schema_file, nargs="+", default=[], metavar="FILE", help="that outlasts --output")
    add("--repeat", type=positive, default=1, help="all runs; the first also pays for a schema's new masks")
    add(
        "--verify", type=int, default=0, metavar="N", help="send N requests again alone, and compare the bits"
    )
    add("--beside", type=positive, metavar="TOKENS", help="also time replies while such a prompt is read")
    add("--replies", type=positive, default=1, help="for --beside")
    add("--timeout", type=positive, default=180, help="seconds for the server's start, and for each run")
    add("--json", type=Path, help="where the results go")
    return parser.parse_args()


@dataclasses.dataclass
class Reply:
    body: Json
    start: float = 0
    times: list[float] = dataclasses.field(default_factory=list)  # at which each token arrived
    ids: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)


def milliseconds(seconds: list[float]) -> Json:
    ranked = sorted(seconds)
    places = {"median": len(ranked) // 2, "p99": len(ranked) * 99 // 100, "max": -1}
    return {name: round(1e3 * ranked[place], 2) for name, place in places.items()} if ranked else {}


def gaps(times: list[float]) -> list[float]:
    return [later - earlier for earlier, later in itertools.pairwise(times)]


class Load:
    def __init__(self, session: aiohttp.ClientSession, url: str, args: argparse.Namespace) -> None:
        self.session, self.url, self.args = session, url, args
        self.random = (
            random.Random()
        )  # not seeded: a server that has met these prompts would have them cached

    def prepare(self, n_prompt: int, n_reply: int, fields: Json) -> Reply:
        args = self.args
        sampling = {"temperature": args.temperature, "top_p": args.top_p, "top_k": args.top_k}
        body = {
            "model": args.model,
            "prompt": self.random.choices(range(args.vocabulary), k=n_prompt),
            "max_tokens": n_reply,
            "seed": self.random.getrandbits(31),
            "ignore_eos": True,
            "stream": True,
            "return_token_ids": True,
        }
        return Reply(body | {name: value for name, value in sampling.items() if value is not None} | fields)

    async def send(self, reply: Reply) -> None:
        reply.start = time.perf_counter()
        async with self.session.post(f"{self.url}/v1/completions", json=reply.body) as response:
            if response.status != 200:
                raise Failure(f"status {response.status}: {await response.text()}")
            pending = b""
            async for data in response.content.iter_any():
                now = time.perf_counter()
                *lines, pending = (pending + data).split(b"\n")
                for line in lines:
                    if line.startswith(b"data: {"):
                        self.take_event(reply, json.loads(line.removeprefix(b"data: ")), now)
        if not reply.ids:
            raise Failure("a reply had no token ids")

    @staticmethod
    def take_event(reply: Reply, event: Json, now: float) -> None:
        if "error" in event:
            raise Failure(f"a stream ended in an error: {event['error']}")
        for choice in event["choices"]:
            ids = choice.get("token_ids") or []
            reply.ids += ids
            reply.times += [now] * len(ids)
            reply.logprobs += (choice.get("logprobs") or {}).get("token_logprobs", [])

    def mark_for_verifying(self, replies: list[Reply]) -> list[Reply]:
        """Only these ask for logprobs, so that the others cost what a plain request does."""
        chosen = self.random.sample(replies, min(self.args.verify, len(replies)))
        for reply in chosen:
            reply.body.setdefault("logprobs", 0)
        return chosen

    async def verify(self, replies: list[Reply]) -> Json:
        """A new salt keeps the cache out. idem prints a float so that it reads back to the same bits."""
        n_different = 0
        for reply in replies:
            if len(reply.logprobs) != len(reply.ids):
                raise Failure("a reply that was to be verified lacks logprobs")
            salt = str(self.random.getrandbits(64))
            alone = Reply(reply.body | {"max_tokens": len(reply.ids), "cache_salt": salt})
            await self.send(alone)
            n_different += json.dumps([alone.ids, alone.logprobs]) != json.dumps([reply.ids, reply.logprobs])
        return {"verified": len(replies), "different": n_different} if replies else {}

    async def closed_loop(self, n_clients: int, fields: Json) -> Json:
        args = self.args
        replies = [self.prepare(args.input, args.output, fields) for _ in range(n_clients * args.rounds)]
        chosen, queue = self.mark_for_verifying(replies), iter(replies)

        async def client() -> None:
            for reply in queue:
                await self.send(reply)

        start, processor_start = time.perf_counter(), time.process_time()
        await asyncio.gather(*(client() for _ in range(n_clients)))
        seconds, n_output = time.perf_counter() - start, sum(len(reply.ids) for reply in replies)
        if args.schema and any(len(reply.ids) < reply.body["max_tokens"] for reply in replies):
            raise Failure("a reply ended early, so runs would not compare; does a schema allow a short one?")
        return {
            "clients": n_clients,
            "requests": len(replies),
            "input": args.input,
            "output": args.output,
            "seconds": round(seconds, 3),
            "tokens_per_s": round((len(replies) * args.input + n_output) / seconds, 1),
            "output_tokens_per_s": round(n_output / seconds, 1),
            # Near 1, this script is the limit and not the server.
            "client_busy": round((time.process_time() - processor_start) / seconds, 2),
            "first_token_ms": milliseconds([reply.times[0] - reply.start for reply in replies]),
            "gap_ms": milliseconds([gap for reply in replies for gap in gaps(reply.times)]),
            **await self.verify(chosen),
        }

    async def beside(self, fields: Json) -> Json:
        args = self.args
        replies = [self.prepare(args.input, BESIDE_MAX_TOKENS, fields) for _ in range(args.replies)]
        chosen, long = self.mark_for_verifying(replies), self.prepare(args.beside, 1, {})
        tasks = [asyncio.create_task(self.send(reply)) for reply in replies]

        def check_running() -> None:
            for task in tasks:
                if task.done():
                    raise task.exception() or Failure("a reply ended before the long prompt was read")

        try:
            while min(len(reply.ids) for reply in replies) < ALONE_TOKENS:
                check_running()
                await asyncio.sleep(0.01)
            await self.send(long)
            check_running()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        start, end = long.start, long.times[0]
        before = [[at for at in reply.times if at < start] for reply in replies]
        during = [[at for at in reply.times if start <= at <= end] for reply in replies]
        return {
            "beside": args.beside,
            "replies": args.replies,
            "prompt_seconds": round(end - start, 3),
            "prompt_tokens_per_s": round(args.beside / (end - start), 1),
            "reply_tokens_per_s": round(min(map(len, during)) / (end - start), 1),  # of the slowest
            "gap_ms": milliseconds([gap for times in during for gap in gaps([start, *times, end])]),
            "gap_before_ms": milliseconds([gap for times in before for gap in gaps(times)]),
            **await self.verify(chosen),
        }


@contextlib.asynccontextmanager
async def server_url(args: argparse.Namespace) -> AsyncIterator[str]:
    if args.url:
        yield args.url.rstrip("/")
        return
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        command = ["serve", "--port", "0", *shlex.split(args.serve)]
        process = await asyncio.create_subprocess_exec(
            args.idem, *command, stdout=subprocess.PIPE, stderr=log
        )
        try:
            assert process.stdout
            line = await asyncio.wait_for(process.stdout.readline(), args.timeout)
            log.seek(0)
            print(log.read(), end="", file=sys.stderr, flush=True)  # the server's notices, or why it failed
            if not line:
                raise Failure("the server did not start")
            yield line.decode().split()[-1]
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()


async def run_all(args: argparse.Namespace) -> list[Json]:
    results: list[Json] = []
    key = os.environ.get("IDEM_API_KEY")
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    connector, no_limit = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=None)
    session = aiohttp.ClientSession(connector=connector, timeout=no_limit, headers=headers)
    async with session, server_url(args) as url:
        load = Load(session, url, args)
        await asyncio.wait_for(load.send(load.prepare(args.input, 4, {})), args.timeout)  # a warm-up
        schemas: list[tuple[str, Json]] = [("", {}), *args.schema]
        counts = [*args.clients, *([0] if args.beside else [])]
        runs = itertools.product(range(args.repeat), args.body, counts, schemas)
        for _, body, n_clients, (schema_name, schema) in runs:
            fields = body | ({"json_schema": schema} if schema_name else {})
            run = load.closed_loop(n_clients, fields) if n_clients else load.beside(fields)
            sent = load.prepare(0, 0, fields).body
            settings = {name: sent[name] for name in ["temperature", "top_p", "top_k", *body] if name in sent}
            settings |= {"json_schema": schema_name} if schema_name else {}
            results.append({"body": settings, **await asyncio.wait_for(run, args.timeout)})
            print(json.dumps(results[-1]), flush=True)
            if args.json:
                args.json.write_text(json.dumps(results, indent=1) + "\n")
    return results


def main() -> None:
    args = parse_arguments()
    try:
        results = asyncio.run(run_all(args))
    except TimeoutError:
        sys.exit(f"no end after {args.timeout} s; raise --timeout")
    except (Failure, OSError, aiohttp.ClientError) as error:
        sys.exit(str(error))
    if any(result.get("different") for result in results):
        sys.exit("a request gave other bits alone than under load")


if __name__ == "__main__":
    main()
