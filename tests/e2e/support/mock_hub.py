"""A Hugging Face hub on loopback, with a second server that holds its large files, and faults to order."""

import hashlib
import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

PAGE_SIZE = 4


@dataclass
class Request:
    server: str  # "hub" or "storage"
    path: str
    range: str | None
    authorization: str | None


def is_large(name):
    return name.endswith((".safetensors", ".gguf"))


def git_sha1(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def reply(self, code, body=b"", headers=(), n_sent=None):
        """With n_sent, the connection closes after that much of the body."""
        self.send_response(code)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:n_sent])
        self.close_connection = n_sent is not None

    def wanted(self, n_bytes):
        """The start and end of the range that was asked for."""
        first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        return int(first), min(int(last) + 1, n_bytes) if last else n_bytes

    def send_file(self, data, n_sent=None, headers=()):
        if "Range" not in self.headers:
            return self.reply(200, data, headers, n_sent)
        start, end = self.wanted(len(data))
        content_range = {"Content-Range": f"bytes {start}-{end - 1}/{len(data)}"}
        self.reply(206, data[start:end], {**dict(headers), **content_range}, n_sent)

    def do_GET(self):
        self.server.hub.serve(self)

    do_HEAD = do_GET


class Server(ThreadingHTTPServer):
    def __init__(self, hub, role):
        super().__init__(("127.0.0.1", 0), Handler)
        self.hub, self.role, self.url = hub, role, f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, client_address):
        """Clients hang up on purpose here."""


class MockHub:
    """Serves `files` as `repo`.

    `faults` maps a file's name, "revision" or "tree" to a function that answers in place of the hub; it
    takes the handler and the right body. `edits` maps a file's name to fields that its listing gets instead.
    """

    def __init__(self, repo, files):
        self.repo, self.files, self.commit = repo, files, "a" * 40
        self.faults, self.edits, self.requests = {}, {}, []
        self.released = threading.Event()  # a fault that stalls waits for this
        self.main, self.storage = Server(self, "hub"), Server(self, "storage")

    def close(self):
        self.released.set()
        for server in (self.main, self.storage):
            server.shutdown()
            server.server_close()

    def downloads(self, name):
        return [request for request in self.requests if request.path == f"/storage/{name}"]

    def entry(self, name):
        data = self.files[name]
        entry = {"type": "file", "path": name, "size": len(data), "oid": git_sha1(data)}
        if is_large(name):
            sha256 = hashlib.sha256(data).hexdigest()
            entry["oid"] = git_sha1(sha256.encode())
            entry["lfs"] = {"oid": sha256, "size": len(data), "pointerSize": 134}
        return entry | self.edits.get(name, {})

    def serve(self, handler):
        url = urlsplit(handler.path)
        path, headers = unquote(url.path), handler.headers
        self.requests.append(Request(handler.server.role, path, headers["Range"], headers["Authorization"]))
        name = path.split("/", 5)[-1]
        if path in (f"/api/models/{self.repo}", f"/api/models/{self.repo}/revision/main"):
            self.answer(handler, "revision", json.dumps({"id": self.repo, "sha": self.commit}).encode())
        elif path == f"/api/models/{self.repo}/tree/{self.commit}":
            self.serve_tree(handler, path, int(parse_qs(url.query).get("cursor", ["0"])[0]))
        elif path.startswith((f"/{self.repo}/resolve/{self.commit}/", f"/{self.repo}/resolve/main/")):
            self.resolve(handler, name)
        elif path.startswith("/storage/"):
            name = path.removeprefix("/storage/")
            self.answer(handler, name, self.files[name])
        else:
            handler.reply(404)

    def answer(self, handler, key, body, headers=()):
        if key in self.faults:
            self.faults[key](handler, body)
        else:
            handler.send_file(body, headers=headers)

    def serve_tree(self, handler, path, start):
        folders = sorted({name.rpartition("/")[0] for name in self.files} - {""})
        entries = [{"type": "directory", "path": name, "size": 0, "oid": "d" * 40} for name in folders]
        entries += [self.entry(name) for name in self.files]
        end = start + PAGE_SIZE
        link = {"Link": f'<{self.main.url}{path}?cursor={end}>; rel="next"'} if end < len(entries) else {}
        self.answer(handler, "tree", json.dumps(entries[start:end]).encode(), link)

    def resolve(self, handler, name):
        if name not in self.files:
            return handler.reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": self.commit})
        entry, headers = self.entry(name), {"X-Repo-Commit": self.commit}
        if not is_large(name):
            return self.answer(handler, name, self.files[name], headers | {"ETag": f'"{entry["oid"]}"'})
        headers["Location"] = f"{self.storage.url}/storage/{quote(name)}"
        headers["X-Linked-Etag"], headers["X-Linked-Size"] = f'"{entry["lfs"]["oid"]}"', entry["size"]
        handler.reply(302, b"Found.", headers)
