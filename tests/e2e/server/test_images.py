"""Images in requests."""

import json
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import SANITIZED
from serving import HYBRID, TINY, serve
from towers import data_url, image_part, in_base64, noise, save

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
PAD = 997  # in the byte tokenizer of the tiny shapes
FILE, OTHER = save(noise(200, 130)), save(noise(200, 130, 1))  # of 24 tokens
SETTINGS = {"max_tokens": 6, "seed": 1, "logprobs": True, "ignore_eos": True}


@pytest.fixture(scope="module")
def server():
    with serve(*HYBRID) as running:
        yield running


def text(words, kind="text"):
    return {"type": kind, "text": words}


def block(file):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": in_base64(file)}}


def item(file):
    return {"type": "input_image", "image_url": data_url(file), "detail": "auto"}


def chat(*parts, **fields):
    return {"messages": [{"role": "user", "content": list(parts)}]} | SETTINGS | fields


def render(server, path, body):
    return server.call(f"{path}/render", body)["token_ids"]


def shown(server, ids):
    return server.call("/detokenize", {"tokens": ids})["prompt"].replace("<|image_pad|>" * 24, "#")


def test_the_protocols_agree_on_images_from_users_and_tools(server):
    def user(*parts):
        return {"role": "user", "content": list(parts)}

    calls = [{"id": name, "function": {"name": "f", "arguments": "{}"}} for name in "ab"]
    uses = [{"type": "tool_use", "id": name, "name": "f", "input": {}} for name in "ab"]
    results = {"b": (OTHER, "B"), "a": (FILE, "A")}  # out of order
    bodies = {
        CHAT: {
            "messages": [
                user(text("é"), image_part(FILE), text("?")),
                {"role": "assistant", "tool_calls": calls},
                *(
                    {"role": "tool", "tool_call_id": name, "content": [text(words), image_part(file)]}
                    for name, (file, words) in results.items()
                ),
            ]
        },
        MESSAGES: {
            "messages": [
                user(text("é"), block(FILE), text("?")),
                {"role": "assistant", "content": uses},
                user(
                    *(
                        {"type": "tool_result", "tool_use_id": name, "content": [text(words), block(file)]}
                        for name, (file, words) in results.items()
                    )
                ),
            ]
        },
        RESPONSES: {
            "input": [
                user(text("é", "input_text"), item(FILE), text("?", "input_text")),
                *(
                    {"type": "function_call", "call_id": name, "name": "f", "arguments": "{}"}
                    for name in "ab"
                ),
                *(
                    {
                        "type": "function_call_output",
                        "call_id": name,
                        "output": [text(words, "input_text"), item(file)],
                    }
                    for name, (file, words) in results.items()
                ),
            ]
        },
    }
    ids = render(server, CHAT, bodies[CHAT])
    assert all(render(server, path, body) == ids for path, body in bodies.items())
    assert server.call(f"{MESSAGES}/count_tokens", bodies[MESSAGES]) == {"input_tokens": len(ids)}
    prompt = shown(server, ids).replace("<|vision_start|>#<|vision_end|>", "#")
    assert "é#?" in prompt and prompt.index("A#\n</tool_response>") < prompt.index("B#\n</tool_response>")

    settings = {
        "max_tokens": 12,
        "max_output_tokens": 12,
        "temperature": 0,
        "logit_bias": {"256": -100, "258": -100},
    }
    replies = {path: server.call(path, body | settings) for path, body in bodies.items()}
    answer = replies[CHAT]["choices"][0]["message"]["content"]
    assert (
        answer
        == replies[MESSAGES]["content"][0]["text"]
        == replies[RESPONSES]["output"][0]["content"][0]["text"]
    )
    in_order = bodies[CHAT]["messages"][:2] + bodies[CHAT]["messages"][:1:-1]
    first, second = (
        server.call(CHAT, {"messages": m} | SETTINGS)["choices"] for m in (in_order, bodies[CHAT]["messages"])
    )
    assert first == second


@pytest.mark.parametrize("shape", ["tiny:f32", "tiny-next:f32"])
def test_replies_under_load_equal_their_cold_runs(shape):
    def request(i):
        files = [save(noise(100 + 40 * (i % 3), 90, seed)) for seed in (i % 4, i % 5)]
        return chat(text("x" * (i % 2)), *map(image_part, files), text(str(i % 7)), seed=i)

    with serve("--shape", shape, "--no-cache", "--draft", "off") as cold:
        expected = [cold.call(CHAT, request(i))["choices"] for i in range(32)]
        assert cold.metrics()["images_encoded_total"] > 32
    with (
        serve("--shape", shape, "--chunk", 13, "--context", 320, "--draft", "mtp") as busy,
        ThreadPoolExecutor(16) as pool,
    ):
        assert list(pool.map(lambda i: busy.call(CHAT, request(i))["choices"], range(32))) == expected
        assert busy.metrics()["images_encoded_total"] == 3 * 5


def test_an_image_is_known_by_its_pixels_and_only_to_its_tenant():
    with serve(*HYBRID, "--api-key", "a", "--api-key", "b") as server:

        def ask(key, *parts):
            server.headers = {"X-Api-Key": key}
            reply = server.call(CHAT, chat(*parts))
            cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
            return reply["choices"], cached, server.metrics()["images_encoded_total"]

        ending = text("y" * 100)
        first, _, _ = ask("a", image_part(FILE), ending)
        again, cached, n_encoded = ask("a", image_part(save(noise(200, 130), "WEBP", lossless=True)), ending)
        assert (again, n_encoded) == (first, 1) and cached > 64
        other, cached, n_encoded = ask("a", image_part(OTHER), ending)
        assert other != first and cached <= 7 and n_encoded == 2
        assert ask("a", text("moved"), image_part(FILE))[2] == 2
        assert ask("b", image_part(FILE), ending) == (first, 0, 3)


def test_the_cache_on_disk_is_keyed_by_the_pixels(tmp_path):
    def ask(file, *options):
        with serve(*HYBRID, *options) as server:
            reply = server.call(CHAT, chat(image_part(file), text("y" * 300)))
            cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
            return reply["choices"], cached > 0, server.metrics()["images_encoded_total"]

    folder = "--cache-dir", tmp_path
    first = ask(FILE, *folder)[0]
    assert ask(FILE, *folder) == (first, True, 0)
    assert ask(OTHER, *folder) == ask(OTHER, "--no-cache")


def test_a_typed_pad_stays_text(server):
    assert render(server, CHAT, chat(text("<|image_pad|>"), image_part(FILE))).count(PAD) == 24


def test_wrapped_base64_and_other_spellings(server):
    wrapped = "\r\n".join(in_base64(FILE)[i : i + 76] for i in range(0, len(FILE) * 2, 76))
    parts = [
        {"type": "image_url", "image_url": "DATA:image/jpeg;charset=utf-8;BASE64," + wrapped},
        {"type": "image", "data": in_base64(FILE), "mimeType": "image/png"},
    ]
    expected = server.call(CHAT, chat(image_part(FILE)))["choices"]
    assert [server.call(CHAT, chat(part))["choices"] for part in parts] == [expected] * 2


def png_claiming(width, height):
    header = b"IHDR" + struct.pack(">2I", width, height) + FILE[24:29]
    return FILE[:12] + header + struct.pack(">I", zlib.crc32(header)) + FILE[33:200]


def jpeg_claiming(width, height):
    file = save(noise(8, 8), "JPEG", progressive=True)
    at = file.index(b"\xff\xc2") + 5
    return file[:at] + struct.pack(">2H", height, width) + file[at + 4 :]


def by_url(url):
    return {"type": "image_url", "image_url": {"url": url}}


BAD_PARTS = [
    (image_part(FILE[:-100]), "cut short"),
    (image_part(b"hello"), "no image"),
    (image_part(b""), "empty"),
    (image_part(save(noise(9, 9), "BMP")), "BMP"),
    (image_part(png_claiming(2**31 - 1, 2**31 - 1)), "2147483647 x 2147483647 pixels"),
    (image_part(png_claiming(8000, 8000)), "cut short"),
    (image_part(jpeg_claiming(65000, 65000)), "65000 x 65000 pixels"),
    (image_part(jpeg_claiming(8000, 8000)), "cut short"),
    (image_part(b"GIF89a\xff\xff\xff\xff" + save(noise(9, 9), "GIF")[10:]), "65535 x 65535 pixels"),
    (image_part(save(noise(402, 2))), "200 times"),
    (by_url("data:image/png;base64,?!"), "not base64"),
    (by_url("data:image/png,abc"), "data:image/png;base64,"),
    (by_url("https://example.invalid/a.png"), "by a URL"),
    (by_url("file:///a.png"), "by a path"),
    (by_url("a.png"), "by a path"),
    ({"type": "image", "source": {"type": "url", "url": "https://example.invalid/a.png"}}, "by a URL"),
    ({"type": "input_image", "file_id": "file-1"}, "file id"),
]


def test_bad_images_are_refused_under_a_cap_on_memory():
    cap = [] if SANITIZED else ["prlimit", f"--data={800 << 20}"]
    with serve(*HYBRID, launcher=cap) as server:
        for part, phrase in BAD_PARTS:
            message = server.refusal(400, CHAT, chat(text("a"), part))
            assert phrase in message and "messages[0].content[1]" in message
        assert server.call(CHAT, chat(image_part(FILE)))["choices"]


def test_a_bad_image_in_a_history_becomes_a_note(server):
    for part, phrase in BAD_PARTS[:2] + BAD_PARTS[-2:]:
        messages = [
            {"role": "user", "content": [part]},
            {"role": "assistant", "content": [image_part(FILE)]},
            {"role": "tool", "content": [part, image_part(FILE)]},
        ]
        prompt = shown(server, render(server, CHAT, {"messages": messages}))
        assert (prompt.count(phrase), prompt.count("was left out"), prompt.count("#")) == (2, 3, 1)


def test_too_many_images_ask_for_a_shorter_conversation(server):
    small = image_part(save(noise(64, 64)))
    assert "more than 512 images" in server.refusal(400, CHAT, chat(*[small] * 513))
    assert "prompt is too long" in server.refusal(400, CHAT, chat(*[image_part(FILE)] * 400))


@pytest.mark.parametrize("options", [TINY, (*HYBRID, "--no-vision")])
def test_without_a_tower_an_image_is_refused(options):
    with serve(*options) as server:
        assert "only text" in server.refusal(400, CHAT, chat(image_part(FILE)))
        assert "only text" in server.refusal(422, "/v1/systemone", decision(image_part(FILE)))


def decision(state):
    return {
        "state": state,
        "questions": {"q": {"type": "choice", "instructions": "I", "criteria": {"a": None, "b": None}}},
    }


def test_images_in_a_state(server):
    def decide(state):
        reply = server.call("/v1/systemone", decision(state))
        return reply["answers"], reply["usage"]["input_tokens"]

    first, n_tokens = decide({"screen": image_part(FILE), "step": 3})
    assert decide({"step": 3, "screen": block(FILE)}) == (first, n_tokens)
    assert decide({"screen": image_part(OTHER), "step": 3})[0] != first
    assert n_tokens - decide({"screen": "Picture 1", "step": 3})[1] == 2 * (len("Picture 1: \n") + 26)
    assert decide({"type": "image", "url": "https://example.invalid/a.png"})
    assert "by a URL" in server.refusal(
        422, "/v1/systemone", decision([by_url("https://example.invalid/a.png")])
    )


def test_a_reply_to_an_image_verifies(server, idem):
    request = chat(image_part(FILE), return_token_ids=True)
    [choice] = server.call(CHAT, request)["choices"]
    logprobs = [token["logprob"] for token in choice["logprobs"]["content"]]
    line = request | {
        "prompt_ids": choice["prompt_token_ids"],
        "ids": choice["token_ids"],
        "logprobs": logprobs,
    }
    for file, status in [(FILE, 0), (OTHER, 1)]:
        idem(
            "verify",
            *HYBRID,
            "--device",
            "cpu",
            stdin=json.dumps(line | {"images": [data_url(file)]}),
            status=status,
        )
