"""Starts `idem serve` on a free port of 127.0.0.1, and talks to it."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from conftest import BUILD

PATIENCE = 300  # seconds; only a hang takes this long
TINY = ("--shape", "tiny-plain:f32")  # the quickest, where the kind of model does not matter
HYBRID = ("--shape", "tiny:f32")
IM_END, THINK, END_THINK = 258, 259, 260  # in the byte tokenizer of random shapes


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the server never got there"
        time.sleep(0.01)
    return result


def encode_request(path, body, key=None):
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    head += f"X-Api-Key: {key}\r\n" if key else ""
    return f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data


def read_response(connection):
    """(status, JSON) from a raw socket."""
    response = http.client.HTTPResponse(connection)
    response.begin()
    assert response.getheader("Content-Type") == "application/json"
    return response.status, json.loads(response.read())


def parse_events(data):
    """The chunks of a complete stream."""
    *events, done, nothing = data.decode().split("\n\n")
    assert (done, nothing) == ("data: [DONE]", "")
    assert all(event.startswith("data: ") for event in events)
    return [json.loads(event[len("data: ") :]) for event in events]


def _extend(whole, part):
    for key, value in part.items():
        if isinstance(value, dict):
            _extend(whole.setdefault(key, {}), value)
        elif isinstance(value, str | list) and whole.get(key) is not None:
            whole[key] = whole[key] + value
        elif value is not None or key not in whole:
            whole[key] = value


def join_chunks(chunks):
    """The choices of the unstreamed reply that a stream amounts to."""
    choices = {}
    for part in (part for chunk in chunks for part in chunk["choices"]):
        whole = choices.setdefault(part["index"], {})
        assert not whole.get("finish_reason"), "a chunk came after its choice had ended"
        _extend(whole, {key.replace("delta", "message"): value for key, value in part.items()})
    return list(choices.values())


class Client:
    def __init__(self, port):
        self.port = port
        self.headers = {}  # of every request that fetch sends

    def connect(self, data=b"", window=None):
        """With a small `window` in bytes, a reply that is not read soon holds the server up."""
        connection = socket.socket()
        if window:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, window)
        connection.settimeout(PATIENCE)
        connection.connect(("127.0.0.1", self.port))
        connection.sendall(data)
        return connection

    def fetch(self, path, body=None, headers=None, method=None):
        """(status, bytes). A body that is a dict is sent as JSON."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = (
            ({"Content-Type": "application/json"} if isinstance(body, dict) else {})
            | self.headers
            | (headers or {})
        )
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, PATIENCE)) as connection:
            connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
            response = connection.getresponse()
            return response.status, response.read()

    def call(self, path, body=None, **options):
        status, data = self.fetch(path, body, **options)
        assert status == 200, data
        return parse_events(data) if isinstance(body, dict) and body.get("stream") else json.loads(data)

    def refusal(self, status, path, body=None, **options):
        """The message of an error that must have this status."""
        found, data = self.fetch(path, body, **options)
        assert found == status, data[:500]
        return json.loads(data)["error"]["message"]

    def complete(self, prompt, **fields):
        return self.call("/v1/completions", {"prompt": prompt, **fields})


class Server(Client):
    def __init__(self, process, log_path):
        self.process, self.log_path = process, log_path
        self.url = process.stdout.readline().strip()
        assert self.url.startswith("http://127.0.0.1:"), log_path.read_text()
        super().__init__(int(self.url.rpartition(":")[2]))

    def metrics(self):
        lines = self.fetch("/metrics")[1].decode().splitlines()
        pairs = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return {name.removeprefix("idem_"): int(value) for name, value in pairs}

    def wait_for(self, name, value):
        wait_until(lambda: self.metrics().get(name, 0) == value)

    def log(self):
        return [json.loads(line) for line in self.log_path.read_text().splitlines() if line[:5] != "idem:"]


@contextlib.contextmanager
def serve(*args, env=None, launcher=(), status=0):
    """The server must end cleanly on SIGTERM, so a sanitizer's finding fails the test."""
    command = [
        *launcher,
        BUILD / "idem",
        "serve",
        "--port",
        "0",
        "--device",
        "cpu",
        "--threads",
        "1",
        *map(str, args),
    ]
    environment = {key: value for key, value in os.environ.items() if key != "IDEM_API_KEY"} | (env or {})
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, env=environment) as process,
    ):
        try:
            yield Server(process, Path(log.name))
            process.terminate()
            process.wait(PATIENCE)
        finally:
            process.kill()
            if process.wait() != status:
                print(Path(log.name).read_text()[-6000:])
        assert process.returncode == status
