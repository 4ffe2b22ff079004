"""Drives the chat page in the system's Chromium."""

import contextlib
import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = 120_000  # only a hang takes this long
OTHER_NAME = "chat.example"  # of 127.0.0.1, in this browser alone
PHONE = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}


@contextlib.contextmanager
def launch():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    expect.set_options(timeout=PATIENCE_MS)
    # No other name resolves, so the browser has no network.
    rules = f"--host-resolver-rules=MAP {OTHER_NAME} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[rules, "--no-proxy-server"])


class Chat:
    """One tab. `faults` has its exceptions, its breaches of the policy, and its requests to other servers."""

    def __init__(self, context, url):
        self.page, self.faults, self.bodies = context.new_page(), [], []
        self.page.set_default_timeout(PATIENCE_MS)
        self.page.on("pageerror", lambda error: self.faults.append(error.stack))
        self.page.on("console", self._note_message)
        self.page.on("request", lambda request: self._note_request(request, url.partition("#")[0]))
        self.page.goto(url)
        self.reply = self.page.locator(".reply").last
        self.prompt = self.page.get_by_label("Message", exact=True)

    def _note_message(self, message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            self.faults.append(message.text)

    def _note_request(self, request, url):
        if not request.url.startswith(url):
            self.faults.append(request.url)
        if request.url.endswith("/v1/chat/completions"):
            self.bodies.append(request.post_data_json)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).last

    def configure(self, fields):
        self.button("Settings").click()
        for label, value in fields.items():
            self.page.locator("#settings").get_by_label(label).fill(str(value))
        self.button("Close").click()

    def start(self, text):
        self.prompt.fill(text)
        self.button("Send").click()

    def wait(self):
        expect(self.reply).to_have_attribute("aria-busy", "false")

    def say(self, text):
        self.start(text)
        self.wait()

    def repeat_cold(self):
        """The verdict's element."""
        self.button("Run again cold").click()
        expect(self.button("Run again cold")).to_be_enabled()
        return self.reply.locator(".proof")

    def attach(self, *files):
        """Each is (name, type, bytes)."""
        payloads = [dict(zip(["name", "mimeType", "buffer"], file, strict=True)) for file in files]
        self.page.locator("#picker").set_input_files(payloads)

    def alter_requests(self, **fields):
        """Adds fields for which the page has no control."""
        self.page.route(
            "**/v1/chat/completions",
            lambda route: route.continue_(post_data=route.request.post_data_json | fields),
        )

    def alter_replies(self, alter):
        """`alter` gets each reply's chunks, and their logprob entries, to change for the page."""

        def relay(route):
            events = route.fetch().text().split("\n\n")
            chunks = [json.loads(event.removeprefix("data: ")) for event in events[:-2]]
            choices = [choice for chunk in chunks for choice in chunk["choices"]]
            alter(chunks, [entry for choice in choices for entry in choice["logprobs"]["content"]])
            altered = [f"data: {json.dumps(chunk)}" for chunk in chunks]
            route.fulfill(body="\n\n".join(altered + events[-2:]))

        self.page.route("**/v1/chat/completions", relay)


@contextlib.contextmanager
def visit(browser, url, **options):
    """A tab in a new profile, which must end without faults."""
    with browser.new_context(**options) as context:
        chat = Chat(context, url)
        yield chat
        assert chat.faults == []
