"""Who may use the server: hosts, origins and API keys."""

import contextlib
import http.client
import json

import protocols
import pytest
from protocols import MESSAGES, PATHS
from serving import PATIENCE, TINY, encode_request, serve, wait_until

PAGE = "https://chat.example"
PREFLIGHT = {
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization,content-type,x-stainless-os",
}


def exchange(server, headers, method="POST", path="/tokenize", body='{"prompt": "a"}'):
    """(status, headers, body). Whatever the Host header says, it goes to the server on 127.0.0.1."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, PATIENCE)) as connection:
        connection.request(method, path, body if method == "POST" else None, headers)
        response = connection.getresponse()
        return response.status, response.headers, response.read()


@pytest.fixture(scope="module")
def default():
    with serve(*TINY) as server:
        yield server


@pytest.fixture(scope="module")
def open_to_pages():
    origins = ["HTTPS://Chat.Example:443/", "http://localhost:5173", "chrome-extension://abc"]
    with serve(*TINY, *(f"--allow-origin={origin}" for origin in origins)) as server:
        yield server


@pytest.mark.parametrize(
    "host",
    ["localhost", "LocalHost:80", "127.0.0.1:8080", "127.1.2.3", "[::1]:8080", "0.0.0.0:1", "a.localhost"],
)
def test_names_of_this_machine_are_served(default, host):
    status, headers, _ = exchange(default, {"Host": host, "Origin": f"http://{host}"})
    assert status == 200 and "Access-Control-Allow-Origin" not in headers


@pytest.mark.parametrize(
    "host",
    ["site.example", "localhost.example", "127.0.0.1.example", "notlocalhost", "192.0.2.1", "[2001:db8::1]"],
)
def test_a_foreign_host_or_origin_is_refused(default, host):
    for headers in ({"Host": f"{host}:8080"}, {"Origin": f"http://{host}"}):
        for path, body in [("/tokenize", {"prompt": "a"}), ("/health", None), ("/nothing", None)]:
            assert f"--allow-origin http://{host}" in default.refusal(403, path, body, headers=headers)
    assert default.log()[-1]["status"] == 403


@pytest.mark.parametrize(
    "origin", ["null", "", "*", "http://localhost@site.example", "http://a.example/localhost"]
)
def test_an_origin_that_names_no_site_is_refused(default, origin):
    status, headers, body = exchange(default, {"Origin": origin}, path=MESSAGES)
    assert status == 403 and json.loads(body)["error"]["type"] == "permission_error"
    assert "Access-Control-Allow-Origin" not in headers


def test_a_page_from_the_servers_own_address_is_served():
    """An unrelated origin for each host lets that host pass, as all do on a server on a network."""
    hosts = ["192.0.2.1", "[2001:db8::1]", "site.example", "192.0.2.1.example"]
    with serve(*TINY, *(f"--allow-origin=other://{host}" for host in hosts)) as server:
        for host in ("192.0.2.1:8080", "192.0.2.1", "[2001:db8::1]:8080"):
            assert exchange(server, {"Host": host, "Origin": f"http://{host}"})[0] == 200
        for host, origin in [
            ("site.example:8080", "http://site.example:8080"),
            ("192.0.2.1.example", "http://192.0.2.1.example"),
            ("192.0.2.1:8080", "http://192.0.2.2:8080"),
            ("192.0.2.1:8080", "http://192.0.2.1:8081"),
            ("192.0.2.1:8080", "http://192.0.2.1"),
            ("192.0.2.1", "https://192.0.2.1"),
        ]:
            status, _, body = exchange(server, {"Host": host, "Origin": origin})
            assert status == 403 and f"pages from '{origin}'" in body.decode()


def test_no_preflight_passes_by_default(default):
    for origin in (PAGE, "http://localhost:5173"):
        status, headers, body = exchange(default, {"Origin": origin} | PREFLIGHT, "OPTIONS")
        assert status == 403 and f"--allow-origin {origin}" in body.decode()
        assert not any(name.startswith("Access-Control") for name in headers)


@pytest.mark.parametrize("origin", [PAGE, "http://localhost:5173", "chrome-extension://abc"])
def test_an_allowed_page_can_read_every_kind_of_reply(open_to_pages, origin):
    status, headers, body = exchange(open_to_pages, {"Origin": origin} | PREFLIGHT, "OPTIONS")
    assert (status, body, headers["Access-Control-Allow-Origin"]) == (204, b"", origin)
    assert headers["Access-Control-Allow-Headers"] == PREFLIGHT["Access-Control-Request-Headers"]
    assert "POST" in headers["Access-Control-Allow-Methods"]
    for path, body, expected in [
        ("/v1/completions", '{"prompt": "a", "max_tokens": 1}', 200),
        ("/v1/completions", '{"prompt": "a", "max_tokens": 1, "stream": true}', 200),
        ("/v1/completions", "{", 400),
        ("/nothing", "{}", 404),
    ]:
        status, headers, _ = exchange(open_to_pages, {"Origin": origin}, path=path, body=body)
        assert (status, headers["Access-Control-Allow-Origin"], headers["Vary"]) == (
            expected,
            origin,
            "Origin",
        )


def test_only_that_origin_and_its_host_are_allowed(open_to_pages):
    for origin in ("http://chat.example", f"{PAGE}:8443", f"{PAGE}.other.example", "https://a.chat.example"):
        assert exchange(open_to_pages, {"Origin": origin})[0] == 403
    assert exchange(open_to_pages, {"Host": "chat.example:8080"})[0] == 200
    assert exchange(open_to_pages, {"Host": "other.example"})[0] == 403


def test_a_star_allows_all():
    with serve(*TINY, "--allow-origin", "*") as server:
        status, headers, _ = exchange(server, {"Origin": PAGE, "Host": "other.example"})
    assert (status, headers["Access-Control-Allow-Origin"]) == (200, PAGE)


def test_a_key_stands_in_for_both_checks_but_not_for_cors():
    with serve(*TINY, "--api-key", "sesame", "--allow-origin", PAGE) as server:
        proxied = {"Host": "proxy.example", "Origin": "https://proxy.example"}
        assert exchange(server, proxied)[0] == 401
        status, headers, _ = exchange(server, proxied | {"X-Api-Key": "sesame"})
        assert status == 200 and "Access-Control-Allow-Origin" not in headers
        assert exchange(server, proxied | PREFLIGHT, "OPTIONS")[0] == 403
        assert exchange(server, {"Origin": PAGE} | PREFLIGHT, "OPTIONS")[0] == 204
        status, headers, _ = exchange(server, {"Origin": PAGE})
        assert (status, headers["Access-Control-Allow-Origin"]) == (401, PAGE)


@pytest.mark.parametrize("source", ["option", "environment"])
def test_api_keys(source):
    args, env = (
        (["--api-key", "sesame", "--api-key", "barley"], {"IDEM_API_KEY": "other"})
        if source == "option"
        else ([], {"IDEM_API_KEY": "sesame  barley "})
    )
    with serve(*TINY, *args, env=env) as server:
        assert server.call("/health")
        for path in ("/v1/models", "/v1/models/any", "/metrics", "/nothing"):
            server.refusal(401, path)
        for wrong in ("Bearer sesam", "Bearer sesamE", "Bearer sesame1", "Bearer other", "Bearer ", "sesame"):
            server.refusal(401, "/tokenize", {"prompt": "a"}, headers={"Authorization": wrong})
        for key in ("sesame", "barley"):
            assert server.call("/v1/models", headers={"Authorization": f"bearer {key}"})
            assert server.call("/v1/models", headers={"x-api-key": key})
        assert json.loads(server.fetch(MESSAGES, {})[1])["error"]["type"] == "authentication_error"
        assert "sesam" not in server.log_path.read_text()


def test_each_key_has_its_own_prefix_cache():
    """The keys and salts are chosen so that joining them carelessly would mix them up."""
    users = [("a", None), ("ab", None), ("a", "b"), ("a:b", None), ("ab", "b")]
    bodies = {path: protocols.request(path, [("user", path)], max_tokens=1) for path in PATHS}
    bodies["/v1/completions"] = {"prompt": "My secret", "max_tokens": 1}
    bodies["/v1/rerank"] = {"query": "q", "documents": ["d"]}
    with serve(*TINY, *(f"--api-key={key}" for key in ("a", "ab", "a:b"))) as server:

        def reused_by_route(key, salt):
            for path, body in bodies.items():
                server.call(path, body | {"cache_salt": salt}, headers={"X-Api-Key": key})
            return [line["reused"] for line in server.log()[-len(bodies) :]]

        cold = [reused_by_route(*user) for user in users]
        warm = [reused_by_route(*user) for user in users]
    assert cold[0][0] == 0 and cold == [cold[0]] * len(users)
    assert warm == [warm[0]] * len(users) and all(a > b for a, b in zip(warm[0], cold[0], strict=True))


def test_keys_do_not_share_a_prompt_that_is_being_read():
    with serve(*TINY, "--api-key=a", "--api-key=b", "--chunk", 16) as server:
        server.headers = {"X-Api-Key": "b"}
        with server.connect(encode_request("/v1/completions", {"prompt": "x" * 8000}, key="a")):
            wait_until(lambda: server.metrics()["tokens_read_total"])
            assert protocols.usage(server.complete("x" * 100, max_tokens=1)) == (100, 0)


@pytest.mark.parametrize(
    ("args", "variable", "words"),
    [
        ([], "", "IDEM_API_KEY"),
        ([], " ", "IDEM_API_KEY"),
        ([], "k " * 257, "1 to 256 keys"),
        (["--api-key=good", "--api-key="], "k", "--api-key must be"),
        (["--api-key=secret"] * 257, "k", "at most 256 times"),
        *[
            (["--allow-origin", origin], "k", "--allow-origin takes")
            for origin in (
                "chat.example",
                "localhost:5173",
                f"{PAGE}/app",
                "https://*.example",
                f"{PAGE},{PAGE}",
                "",
            )
        ],
    ],
)
def test_bad_keys_and_origins_are_bad_usage(idem, args, variable, words):
    message = idem("serve", *TINY, "--port", 0, *args, env={"IDEM_API_KEY": variable}, status=2).stderr
    assert words in message and "secret" not in message


def test_any_name_gives_the_model(default):
    (model,) = default.call("/v1/models")["data"]
    for name in (model["id"], "Qwen/Qwen3.5-0.8B", "Qwen%2FQwen3.5-0.8B"):
        assert default.call(f"/v1/models/{name}") == model
    default.refusal(404, "/v1/models/")
    default.refusal(405, "/v1/models/any", method="DELETE")
