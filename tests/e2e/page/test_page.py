"""The chat page, in Chromium, against real servers."""

import base64
import json
import math
import re
import socket
from pathlib import Path

import numpy as np
import pytest
import scripted
from browsing import OTHER_NAME, PHONE, Chat, launch, visit
from conftest import ROOT
from playwright.sync_api import expect
from serving import HYBRID, serve, wait_until

FILES = ROOT / "src/server/page/files"
HTML = '<script>window.ran = 1</script> <img src="x" onerror="window.ran = 2"> <b>plain</b> &amp;'
CODE = f'print("</code></pre>")  # {"a long line " * 12}'
REASONING = "First <i>think</i> about it, **hard**."
ANSWER = f"""## Findings

{HTML}

- [a script](javascript:window.ran=3) and [a site](https://site.example/a)
- ![a picture](https://site.example/secret.png), naïve 🙂

```python
{CODE}
```

| Name | Size |
|---|--:|
| <iframe src=x> | $x^2$ |

{scripted.call("run", command="ls")}"""
PNG = bytes.fromhex(
    "89504e470d0a1a0a0000000d49484452000000010000000108000000003a7e9b55"
    "0000000a49444154789c636000000002000148afa4710000000049454e44ae426082"
)


@pytest.fixture(scope="module")
def browser():
    with launch() as launched:
        yield launched


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    model = scripted.write_model(tmp_path_factory.mktemp("reciter"), [f"{REASONING}\n</think>\n\n{ANSWER}"])
    with serve("-m", model.directory, "--context", 2048) as server:
        yield server


@pytest.fixture(scope="module")
def hybrid():
    with serve(*HYBRID, "--sequences", 1) as server:
        yield server


@pytest.fixture
def chat(browser, reciter):
    with visit(browser, reciter.url, permissions=["clipboard-read", "clipboard-write"]) as tab:
        yield tab


@pytest.fixture
def babble(browser, hybrid):
    """Its replies are 24 random bytes."""
    with visit(browser, hybrid.url) as tab:
        tab.configure({"Max tokens": 24})
        yield tab


def contents(body):
    return [message["content"] for message in body["messages"]]


# ---- What a reply shows ----


def test_html_and_scripts_in_a_reply_stay_text(chat):
    chat.say(HTML)
    answer = chat.reply.locator(".answer")
    expect(answer.locator("h3")).to_have_text("Findings")
    expect(answer.locator("p").first).to_have_text(HTML)
    expect(answer.locator("pre")).to_have_text(CODE)
    expect(answer.locator("td")).to_have_text(["<iframe src=x>", "x2"])
    expect(answer).to_contain_text("[a script](javascript:window.ran=3)")
    expect(answer).to_contain_text("<function=run>")
    expect(chat.page.locator(".bubble")).to_have_text(HTML)
    links = answer.locator("a").evaluate_all("links => links.map((link) => [link.href, link.rel])")
    assert links == [[f"https://site.example/{path}", "noopener noreferrer"] for path in ("a", "secret.png")]

    reasoning = chat.reply.locator(".reasoning")
    expect(reasoning.locator(".markdown")).to_be_hidden()
    reasoning.locator("summary").click()
    expect(reasoning.locator(".markdown")).to_have_text(REASONING.replace("*", ""))
    foreign = chat.page.locator("#thread, #chats").locator("script, img, iframe, b, i")
    expect(foreign).to_have_count(0)

    chat.button("Copy the code").click()
    assert chat.page.evaluate("navigator.clipboard.readText()") == CODE
    chat.button("Probabilities").click()
    assert ANSWER in chat.reply.locator(".tokens .text").text_content()
    expect(foreign).to_have_count(0)
    assert chat.page.evaluate("window.ran") is None


def test_the_policy_would_stop_what_a_fault_let_through(chat, reciter):
    breaches = chat.page.evaluate(
        """async (elsewhere) => {
            const seen = [];
            const violation = "securitypolicyviolation";
            const all = new Promise((resolve) => document.addEventListener(violation, (event) => {
                if (seen.push(event.effectiveDirective) === 4) resolve();
            }));
            try { document.body.innerHTML = "<b>"; } catch {}
            new Image().src = elsewhere;
            fetch(elsewhere).catch(() => {});
            document.body.setAttribute("style", "color: red");
            await all;
            return seen.sort();
        }""",
        f"http://{OTHER_NAME}:{reciter.port}/health",
    )
    assert breaches == ["connect-src", "img-src", "require-trusted-types-for", "style-src-attr"]
    chat.faults.clear()


def test_figures_and_probabilities_are_the_servers(babble, hybrid):
    babble.say("A question of some length. " * 12)
    babble.say("And then another one.")
    figures = " | ".join(babble.reply.locator(".figures li").all_inner_texts())
    pattern = r"(\d+) tokens? \|.* prompt [\d.,]+ tok/s \| (\d+) of (\d+) reused \| seed (\d+)"
    n_tokens, n_reused, n_prompt, seed = map(int, re.fullmatch(pattern, figures).groups())
    logged = [line for line in hybrid.log() if "generated" in line][-1]
    assert (n_tokens, n_reused, n_prompt - n_reused) == (
        logged["generated"],
        logged["reused"],
        logged["read"],
    )
    assert n_reused > 0

    again = hybrid.call("/v1/chat/completions", babble.bodies[-1] | {"seed": seed, "stream": False})
    entries = again["choices"][0]["logprobs"]["content"]
    babble.button("Probabilities").click()
    babble.reply.locator(".tokens .text").press("End")
    expect(babble.reply.locator(".details p")).to_contain_text(f"Token {n_tokens} ·")
    expect(babble.reply.locator(".details p")).to_contain_text(f"logprob {entries[-1]['logprob']}")
    expect(babble.reply.locator(".chosen")).to_contain_text(f"{math.exp(entries[-1]['logprob']):.1%}")

    verdict = babble.repeat_cold()
    expect(verdict).to_contain_text("The bits are equal.")
    warm, cold = (row.locator("td").all_inner_texts() for row in verdict.locator("tbody tr").all())
    assert (warm[0], cold[0]) == (f"{n_reused} of {n_prompt}", f"0 of {n_prompt}") and warm[2] == cold[2]


def test_colours_follow_probabilities(babble, chat):
    bands = set()
    for tab in (chat, babble):  # one recites, and the other guesses
        tab.configure({"Seed": 1})
        tab.say("Hello")
        tab.button("Probabilities").click()
        logprob = float(tab.reply.locator(".tokens .details p").inner_text().split("logprob ")[1])
        band = sum(np.exp(logprob) < least for least in (0.9, 0.5, 0.2, 0.05))
        expect(tab.reply.locator(".tokens .text span").first).to_contain_class(f"band-{band}")
        bands.add(band)
    assert len(bands) == 2


def test_the_chosen_token_is_told_from_others_of_its_spelling(babble):
    def spell_alike(chunks, entries):
        first = entries[0]
        first["logprob"] = math.log(0.25)
        first["top_logprobs"] = [{"token": first["token"], "logprob": math.log(p)} for p in (0.5, 0.25, 0.1)]

    babble.configure({"Seed": 1})
    babble.alter_replies(spell_alike)
    babble.say("Hello")
    babble.button("Probabilities").click()
    assert babble.reply.locator(".chosen").inner_text().endswith("25.0%")


@pytest.mark.parametrize("other_weights", [False, True])
def test_one_bit_of_one_logprob_changes_the_verdict(babble, other_weights):
    def flip_a_bit(chunks, entries):
        entries[2]["logprob"] = float(np.nextafter(np.float32(entries[2]["logprob"]), np.float32(0)))
        chunks[-1]["system_fingerprint"] += "-other" * other_weights

    babble.configure({"Seed": 1})
    babble.say("Hello")
    babble.alter_replies(flip_a_bit)
    verdict = babble.repeat_cold()
    expect(verdict).to_contain_text("The runs differ from token 3 on.")
    expect(verdict).to_contain_text("fingerprint was" if other_weights else "a fault in idem")
    assert len(set(verdict.locator("code").all_inner_texts())) == 2


def test_streaming_the_plots_and_stop(browser, hybrid):
    with visit(browser, hybrid.url) as tab:
        tab.alter_requests(ignore_eos=True)
        tab.button("Activity").click()
        plots = tab.page.locator("#activity figure")
        expect(plots.nth(2)).to_contain_text("0 running")
        n_left = hybrid.metrics().get('requests_total{status="499"}', 0)
        tab.start("Go on")
        expect(tab.reply.locator(".figures")).to_contain_text("tok/s")
        expect(plots.nth(0).locator("b")).to_have_text(re.compile("[1-9]"))
        expect(plots.nth(2)).to_contain_text("1 running")
        expect(plots.nth(3).locator("b").first).to_have_text(re.compile("[1-9]"))
        assert len(plots.nth(0).locator("polyline").get_attribute("points").split()) > 1
        expect(tab.reply).to_have_attribute("aria-busy", "true")
        tab.page.keyboard.press("Escape")
        expect(tab.reply.locator(".ending")).to_have_text("Stopped.")
        hybrid.wait_for('requests_total{status="499"}', n_left + 1)
        expect(tab.repeat_cold()).to_contain_text("The bits are equal.")

        tab.start("Again")
        tab.button("Stop").click()
        expect(tab.page.locator(".ending")).to_have_text(["Stopped.", "Stopped."])


def test_failures_are_told_and_lose_nothing(browser):
    with serve(*HYBRID, "--context", 4096) as server, visit(browser, server.url) as tab:
        tab.say("x" * 5000)
        expect(tab.reply).to_contain_text("prompt is too long")
        tab.alter_requests(ignore_eos=True)
        tab.button("Edit").click()
        tab.page.get_by_label("Edited message").fill("Shorter")
        tab.page.keyboard.press("Enter")
        expect(tab.reply.locator(".figures")).to_contain_text("tok/s")
        server.process.terminate()
        wait_until(lambda: "a second signal" in server.log_path.read_text())
        server.process.terminate()
        expect(tab.reply).to_contain_text("the connection closed before the reply was complete")
        expect(tab.reply.locator(".figures")).to_contain_text("seed")
        server.process.wait()
        tab.button("Another reply").click()
        expect(tab.reply).to_contain_text("the server cannot be reached")
        expect(tab.page.locator(".bubble")).to_have_text("Shorter")


# ---- What is sent ----


def test_settings(chat, reciter):
    chat.say("Defaults")
    defaults = reciter.call("/v1/models")["data"][0]["default_sampling"]
    assert not chat.bodies[0].keys() & {*defaults, "seed", "max_tokens"}

    chat.button("Settings").click()
    shown = {name: chat.page.locator(f"[name={name}]").get_attribute("placeholder") for name in defaults}
    assert {name: float(text.replace("all", "0")) for name, text in shown.items()} == defaults
    chat.page.get_by_label("Thinking").first.select_option("Off")
    chat.page.get_by_label("Seed").fill(str(2**53 + 1))  # which JavaScript would round
    chat.button("Close").click()
    expect(chat.page.locator("#settings :focus:invalid")).to_have_attribute("name", "seed")
    chat.page.get_by_label("Seed").fill("0")
    chat.button("Close").click()
    chat.configure({"System prompt": "Be brief.", "Temperature": 0, "Top k": 3, "Max tokens": 5})

    chat.page.reload()
    expect(chat.reply).to_be_visible()
    chat.say("Mine")
    wanted = {"temperature": 0, "top_k": 3, "seed": 0, "max_tokens": 5}
    assert chat.bodies[1].items() >= wanted.items()
    assert chat.bodies[1]["chat_template_kwargs"] == {"enable_thinking": False}
    assert contents(chat.bodies[1]) == ["Be brief.", "Defaults", ANSWER, "Mine"]
    assert chat.bodies[1]["messages"][2]["reasoning_content"] == f"{REASONING}\n"
    expect(chat.reply).to_contain_text("Cut off")

    first = chat.page.locator(".reply").first
    first.get_by_role("button", name="Run again cold").click()
    expect(first).to_contain_text("The bits are equal.")
    assert contents(chat.bodies[2]) == ["Defaults"] and "temperature" not in chat.bodies[2]


def test_text_files_as_people_save_them(chat):
    text = "naïve 🙂\n```\nend\n"
    forms = [text.encode(), text.encode("utf-8-sig"), f"\ufeff{text}".encode("utf-16-be")]
    forms += [
        text.replace("\n", "\r\n").encode("utf-16"),
        text.replace("\n", "\r").encode(),
        text[:-1].encode(),
    ]
    chat.attach(*(("<a>.ts", "video/mp2t", data) for data in forms), ("b.txt", "text/plain", b"unwanted"))
    chat.button("Remove b.txt").click()
    chat.say("Read these")
    quoted = f"File: <a>.ts\n````\n{text}````\n\n"
    assert contents(chat.bodies[0]) == [quoted * len(forms) + "Read these"]
    expect(chat.page.locator(".file summary")).to_have_text(["<a>.ts"] * len(forms))


def test_other_files_are_refused_by_name(chat):
    refusals = {
        ("photo.png", "image/png", PNG): "the server does not take this image.*only text",
        ("paper.pdf", "application/pdf", b"%PDF-1.4"): "a PDF cannot be read",
        ("old.txt", "text/plain", "naïve".encode("cp1252")): "it is not text in UTF-8",
        ("data.bin", "application/octet-stream", bytes(8)): "it is not text",
        ("big.log", "text/plain", b"a" * ((8 << 20) + 1)): "it is larger than 8 MiB",
    }
    chat.prompt.fill("Kept")
    chat.attach(*refusals)
    messages = [re.compile(f"{file[0]} was not attached: {reason}") for file, reason in refusals.items()]
    expect(chat.page.locator(".notice")).to_have_text(messages)
    expect(chat.page.locator("#attachments li")).to_have_count(0)
    expect(chat.prompt).to_have_value("Kept")


def test_an_image_is_sent_if_the_server_says_that_it_takes_it(chat):
    chat.page.route("**/render", lambda route: route.fulfill(json={"token_ids": [1]}))
    chat.attach(("photo.png", "image/png", PNG))
    chat.say("Look")
    url = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Look"}]
    assert contents(chat.bodies[0]) == [parts]


# ---- Conversations ----


def test_branches_are_kept_across_tabs_and_reloads(chat):
    bubbles = chat.page.locator(".bubble")
    chat.say("One")
    expect(chat.page.locator("#chats a")).to_have_text(["One"])
    chat.page.get_by_label("Title of the chat").fill("Counting")
    chat.page.keyboard.press("Enter")
    expect(chat.page.locator("#chats a")).to_have_text(["Counting"])
    other = Chat(chat.page.context, chat.page.url)
    other.wait()
    chat.say("Two")
    other.say("Deux")
    other.button("Another reply").click()
    expect(other.reply.locator(".branches")).to_have_text("2 / 2")
    other.wait()
    assert contents(other.bodies[1]) == ["One", ANSWER, "Deux"] and other.faults == []

    chat.page.reload()
    expect(bubbles).to_have_text(["One", "Deux"])
    chat.page.locator(".user").last.get_by_label("Previous version").click()
    expect(bubbles).to_have_text(["One", "Two"])
    with chat.page.expect_download() as download:
        chat.button("Download the chat").click()
    assert download.value.suggested_filename == "Counting.json"
    assert contents(json.loads(Path(download.value.path()).read_bytes())) == ["One", ANSWER, "Two", ANSWER]

    chat.page.locator("#chats li").hover()
    chat.button("Delete Counting").click()
    expect(bubbles).to_have_count(0)
    expect(chat.page.locator("#chats a")).to_have_count(0)
    chat.button("Undo").click()
    chat.page.get_by_role("link", name="Counting").click()
    expect(bubbles).to_have_text(["One", "Two"])


def test_a_keyboard_is_enough(chat):
    keyboard = chat.page.keyboard
    expect(chat.prompt).to_be_focused()
    keyboard.press("Enter")
    keyboard.type("a")
    keyboard.press("Shift+Enter")
    keyboard.type("b")
    keyboard.press("Enter")
    chat.wait()
    assert [contents(body) for body in chat.bodies] == [["a\nb"]]
    keyboard.press("Shift+Tab")
    keyboard.press("Enter")
    expect(chat.reply).to_contain_text("The bits are equal.")
    keyboard.press("Control+Shift+O")
    expect(chat.page.locator("#welcome")).to_be_visible()
    expect(chat.prompt).to_be_focused()
    assert not re.search(
        r"- (button|link|textbox|searchbox)(:|$)", chat.page.locator("body").aria_snapshot(), re.M
    )


def test_a_phone_in_the_dark(browser, reciter):
    with visit(browser, reciter.url, color_scheme="dark", **PHONE) as tab:
        tab.prompt.press_sequentially("a\nb")
        tab.button("Send").tap()
        tab.wait()
        assert contents(tab.bodies[0]) == ["a\nb"]
        tab.button("Activity").tap()
        expect(tab.repeat_cold()).to_contain_text("The bits are equal.")
        spills = (
            "boxes => boxes.filter((box) => box.scrollWidth > box.clientWidth).map((box) => box.outerHTML)"
        )
        assert tab.page.locator("html, main, header, #scroller, .proof").evaluate_all(spills) == []
        expect(tab.button("Send")).to_be_in_viewport(ratio=1)
        expect(tab.page.locator("body")).to_have_css("background-color", "rgb(23, 25, 26)")
        tab.button("Chats").tap()
        tab.page.locator("#new-chat").tap()
        expect(tab.page.locator("#sidebar")).to_be_hidden()
        expect(tab.page.locator("#welcome")).to_be_visible()


# ---- Access ----


def test_an_api_key_under_another_name(browser):
    """Such a page is no secure context, and lacks some of the browser's calls."""
    with serve(*HYBRID, "--api-key", "sesame") as server:
        url = f"http://{OTHER_NAME}:{server.port}/"
        with visit(browser, url) as tab:
            dialog = tab.page.locator("#key")
            for key, reason in [("wrong", "needs one of its API keys"), (" sesame ", "did not accept")]:
                expect(dialog.locator("#key-reason:visible")).to_contain_text(reason)
                dialog.get_by_label("Key", exact=True).fill(key)
                tab.page.keyboard.press("Enter")
            expect(tab.page.locator("#model")).not_to_be_empty()
            tab.page.reload()
            tab.configure({"Max tokens": 4})
            tab.say("Hello")
            expect(tab.repeat_cold()).to_contain_text("The bits are equal.")
            tab.page.locator(".user").get_by_label("Copy").click()
            tab.prompt.press("Control+V")
            expect(tab.prompt).to_have_value("Hello")
            assert "sesame" not in tab.page.evaluate("JSON.stringify(localStorage)")

            other = Chat(tab.page.context, url)
            other.page.get_by_label("Key", exact=True).fill("sesame")
            other.page.get_by_label("Remember it").check()
            other.button("Use this key").click()
            expect(Chat(tab.page.context, url).page.locator("#model")).not_to_be_empty()

        for path in FILES.rglob("*.*"):
            name = f"/page/{path.relative_to(FILES)}".replace("/page/index.html", "/")
            assert server.fetch(name) == (200, path.read_bytes())
        for name in ("/page/", "/page/../page.c", "/page/nothing.js"):
            server.refusal(401, name)
            server.refusal(404, name, headers={"X-Api-Key": "sesame"})
        assert "sesame" not in server.log_path.read_text()


def test_without_a_key_another_name_must_be_allowed(browser, hybrid):
    assert "--allow-origin" in hybrid.refusal(403, "/", headers={"Host": OTHER_NAME})
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    origin = f"http://{OTHER_NAME}:{port}"
    with serve(*HYBRID, "--port", port, "--allow-origin", origin), visit(browser, origin) as tab:
        tab.configure({"Max tokens": 4})
        tab.say("Hello")
        expect(tab.reply.locator(".figures")).to_contain_text("reused")
