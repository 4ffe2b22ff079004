"""The text calls of libidem.so. They run in a process of their own, which can preload a sanitizer."""

import ctypes
import json
import os
import pickle
import re
import subprocess
import sys
from ctypes import POINTER, byref, c_bool, c_char_p, c_int32, c_size_t, c_void_p
from pathlib import Path

from idem_llm import _header as header
from idem_llm._header import SWITCHES, ChatOptions, Error, Message, Part, ReplyOptions, ToolCall, Tools

ARGUMENT, FORMAT, UNSUPPORTED = 1, 3, 4


def make_tools(tools=(), calls=(), must_call=None):
    """Takes definitions in JSON, and (message, name, arguments) tuples."""
    definitions = (c_char_p * len(tools))(*map(to_bytes, tools))
    made = (ToolCall * len(calls))(*[ToolCall(*map(to_bytes, call)) for call in calls])
    return Tools(definitions, len(tools), made, len(calls), to_bytes(must_call))


def make_chat(thinking=None, preserve=None, effort=None, prompt=True, kwargs=None, names=(), **more):
    """A pointer to the tools, or None if none of their fields is given, and the options."""
    tools = {key: more.pop(key) for key in ["tools", "calls", "must_call"] if key in more}
    options = ChatOptions(SWITCHES[thinking], SWITCHES[preserve], to_bytes(effort), not prompt, **more)
    if kwargs is not None:
        options.template_kwargs = to_bytes(kwargs if isinstance(kwargs, str) else json.dumps(kwargs))
    if names:
        options.names = (c_char_p * len(names))(*map(to_bytes, names))
    return ctypes.pointer(make_tools(**tools)) if tools else None, options


def to_bytes(text):
    return text.encode() if isinstance(text, str) else text


class Calls:
    """In the worker. One model is open at a time."""

    def __init__(self, path):
        self.library = ctypes.CDLL(path)
        for name in ["idem_token_bytes", "idem_decoder_push", "idem_decoder_flush"]:
            getattr(self.library, name).restype = c_void_p
        self.library.idem_reply_part.restype = POINTER(Part)
        self.model = c_void_p()

    def _check(self, function, *args):
        error = Error()
        if function(*args, byref(error)):
            raise ValueError(error.status, error.message.decode())

    def _bytes(self, function, *args):
        size = c_size_t()
        return ctypes.string_at(function(*args, byref(size)), size.value)

    def open(self, path):
        self.library.idem_model_close(self.model)
        self._check(self.library.idem_model_open, os.fsencode(path), None, byref(self.model))

    def tokenize(self, text):
        data, ids, n_ids = to_bytes(text), POINTER(c_int32)(), c_size_t()
        self._check(
            self.library.idem_tokenize, self.model, data, c_size_t(len(data)), byref(ids), byref(n_ids)
        )
        result = ids[: n_ids.value]
        self.library.idem_free(ids)
        return result

    def token_bytes(self, token):
        return self._bytes(self.library.idem_token_bytes, self.model, token)

    def decode(self, ids):
        """What each token completes, then what flushing gives."""
        decoder = c_void_p()
        self._check(self.library.idem_decoder_open, self.model, byref(decoder))
        parts = [self._bytes(self.library.idem_decoder_push, decoder, token) for token in ids]
        parts.append(self._bytes(self.library.idem_decoder_flush, decoder))
        self.library.idem_decoder_close(decoder)
        return [part.decode() for part in parts]

    def _chat(self, function, outputs, messages, tools, options):
        array = (Message * len(messages))(*[Message(*map(to_bytes, message)) for message in messages])
        in_reasoning = c_bool()
        arguments = [array, c_size_t(len(array)), *tools, byref(options), *map(byref, outputs)]
        self._check(function, self.model, *arguments, byref(in_reasoning))
        return in_reasoning.value

    def render(self, messages, *switches, **more):
        """Takes (role, content[, reasoning]) tuples. Returns the text and whether it opens reasoning."""
        tools, options = make_chat(*switches, **more)
        text = c_char_p()
        function = self.library.idem_chat_render_with_tools if tools else self.library.idem_chat_render
        in_reasoning = self._chat(function, [text], messages, [tools] if tools else [], options)
        result = text.value.decode(), in_reasoning
        self.library.idem_free(text)
        return result

    def encode(self, messages, *switches, **more):
        tools, options = make_chat(*switches, **more)
        ids, n_ids = POINTER(c_int32)(), c_size_t()
        self._chat(self.library.idem_chat_encode, [ids, n_ids], messages, [tools], options)
        result = ids[: n_ids.value]
        self.library.idem_free(ids)
        return result

    def dialect(self):
        info = header.ChatInfo()
        self._check(self.library.idem_chat_describe, self.model, byref(info))
        return [None, "json", "xml"][info.calls]

    def parse(self, pieces, tools, in_reasoning):
        """The (kind, name, text) of each part of a reply."""
        reply, parts = c_void_p(), []
        options = ReplyOptions(ctypes.pointer(make_tools(tools)), in_reasoning)
        self._check(self.library.idem_reply_open, self.model, byref(options), byref(reply))
        for piece in pieces:
            self._check(self.library.idem_reply_push, reply, piece, c_size_t(len(piece)))
        self._check(self.library.idem_reply_end, reply)
        while found := self.library.idem_reply_part(reply, c_size_t(len(parts))):
            part = found.contents
            parts.append(
                (
                    ["reasoning", "answer", "call"][part.kind],
                    part.name.decode(),
                    ctypes.string_at(part.text).decode(),
                )
            )
        self.library.idem_reply_close(reply)
        return parts


class TextApi:
    """Has the methods of Calls. A failure raises ValueError(status, message)."""

    def __init__(self, library):
        needed = subprocess.run(["ldd", library], capture_output=True, text=True, check=True).stdout
        env = os.environ | {"PYTHONPATH": str(Path(header.__file__).parents[1])}
        if sanitizer := re.search(r"/\S*libasan\S*", needed):
            env |= {"LD_PRELOAD": sanitizer[0], "ASAN_OPTIONS": "detect_leaks=0"}  # Python itself leaks
        command = [sys.executable, __file__, library]
        self.worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env)

    def close(self):
        self.worker.communicate()
        assert self.worker.returncode == 0

    def __getattr__(self, name):
        def call(*args, **options):
            pickle.dump((name, args, options), self.worker.stdin)
            self.worker.stdin.flush()
            result = pickle.load(self.worker.stdout)
            if isinstance(result, ValueError):
                raise result
            return result

        return call


def serve(calls):
    while sys.stdin.buffer.peek(1):
        name, args, options = pickle.load(sys.stdin.buffer)
        try:
            result = getattr(calls, name)(*args, **options)
        except ValueError as error:
            result = error
        pickle.dump(result, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve(Calls(sys.argv[1]))
