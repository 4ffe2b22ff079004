"""Conversations in the form of OpenAI's chat completions: their prompts, and the parts of their replies."""

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Mapping, Sequence
from ctypes import byref, c_bool, c_char_p, c_size_t, pointer, string_at
from typing import Any, NamedTuple

from . import _header as header
from . import _images as images
from . import _values as values
from ._library import Handle, call, library
from ._model import take_ids
from .errors import ArgumentError, Error, UnsupportedError
from .results import ToolCall
from .sampling import to_json

Messages = Sequence[Mapping[str, Any]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChatOptions:
    thinking: bool | None = None
    """Whether the model reasons first. None follows its template."""
    tools: Sequence[Mapping[str, Any]] = ()
    continue_final_message: bool = False
    template_kwargs: Mapping[str, Any] | None = None
    """Further variables of the template."""


# ---- Prompts ----


class _Shown(NamedTuple):
    """An image, and where it stands."""

    file: bytes
    message: int
    offset: int


def _read_content(message: Mapping[str, Any], index: int, shown: list[_Shown]) -> bytes | None:
    content = message.get("content")
    if content is None and message["role"] != "assistant":
        raise ArgumentError("it has no content")
    if content is None or isinstance(content, str):
        return values.c_string("content", content)
    text = bytearray()
    for i, given in enumerate(values.items("content", content)):
        part = values.mapping("a part of content", given)
        if (file := images.read_part(part)) is not None:
            shown.append(_Shown(file, index, len(text)))
        elif part.get("text") is None:
            raise UnsupportedError(f"content[{i}] is neither text nor an image")
        else:
            text += values.c_string("text", part["text"]) or b""
    return bytes(text)


def _read_message(message: Mapping[str, Any], index: int, shown: list[_Shown]) -> header.Message:
    role = "system" if message.get("role") == "developer" else message.get("role")
    values.option("role", role, ["system", "user", "assistant", "tool"])
    reasoning = message.get("reasoning_content")
    reasoning = values.c_string("reasoning", message.get("reasoning") if reasoning is None else reasoning)
    return header.Message(values.c_string("role", role), _read_content(message, index, shown), reasoning)


def _read_call(index: int, given: object) -> header.ToolCall:
    """OpenAI's arguments are JSON in a string, and transformers' a dict."""
    outer = values.mapping("a tool call", given)
    function = values.mapping("function", outer.get("function") or outer)
    arguments = function.get("arguments")
    text = (to_json if isinstance(arguments, Mapping) else values.c_string)("arguments", arguments)
    return header.ToolCall(index, values.c_string("name", function.get("name")), text)


def _array(kind: Any, elements: list[Any]) -> Any:
    return (kind * len(elements))(*elements)


def _make_tools(options: ChatOptions, calls: list[header.ToolCall]) -> header.Tools:
    definitions = [to_json("a tool", tool) for tool in values.items("tools", options.tools)]
    return header.Tools(
        _array(c_char_p, definitions), len(definitions), _array(header.ToolCall, calls), len(calls)
    )


def _make_options(options: ChatOptions, names: list[bytes | None], opens_reply: bool) -> header.ChatOptions:
    variables = dict(values.mapping("template_kwargs", options.template_kwargs or {}))
    thinking = variables.pop("enable_thinking", options.thinking)
    return header.ChatOptions(
        thinking=header.SWITCHES[None if thinking is None else values.flag("thinking", thinking)],
        no_generation_prompt=not opens_reply,
        template_kwargs=to_json("template_kwargs", variables),
        names=_array(c_char_p, names),
        continue_final_message=values.flag("continue_final_message", options.continue_final_message),
        lenient=True,
    )


def _call_template(
    name: str, model: Handle, messages: Messages, options: ChatOptions, opens_reply: bool, *outputs: object
) -> tuple[bytes, ...]:
    """Calls idem_chat_encode or idem_chat_render_with_tools, and returns the files of the images."""
    if not isinstance(options, ChatOptions):
        raise ArgumentError(f"options must be ChatOptions, not {type(options).__name__}")
    read, names, calls = [], [], []
    shown: list[_Shown] = []
    for i, message in enumerate(values.items("a conversation", messages)):
        try:
            read.append(_read_message(values.mapping("a message", message), i, shown))
            names.append(values.c_string("name", message.get("name")))
            if message.get("tool_calls") is not None:
                calls += [_read_call(i, given) for given in values.items("tool_calls", message["tool_calls"])]
        except Error as error:
            raise type(error)(f"messages[{i}]: {error}") from None
    tools, settings = _make_tools(options, calls), _make_options(options, names, opens_reply)
    files = tuple(image.file for image in shown)
    with contextlib.ExitStack() as handles:
        settings.images = images.open_all(model, files, handles)
        settings.image_places = _array(header.ImagePlace, [(image.message, image.offset) for image in shown])
        settings.n_images = len(shown)
        call(name, model, _array(header.Message, read), len(read), byref(tools), byref(settings), *outputs)
    return files


class Encoded(NamedTuple):
    ids: values.Ids
    images: tuple[bytes, ...] = ()
    in_reasoning: bool = False


def encode_chat(model: Handle, messages: Messages, options: ChatOptions, opens_reply: bool) -> Encoded:
    ids, count, in_reasoning = header.Ids(), c_size_t(), c_bool()
    outputs = byref(ids), byref(count), byref(in_reasoning)
    files = _call_template("chat_encode", model, messages, options, opens_reply, *outputs)
    return Encoded(take_ids(ids, count), files, in_reasoning.value)


def render_chat(model: Handle, messages: Messages, options: ChatOptions) -> str:
    text = c_char_p()
    _call_template("chat_render_with_tools", model, messages, options, True, byref(text), None)
    rendered = string_at(text).decode()
    library().idem_free(text)
    return rendered


# ---- Replies ----


class Parts(NamedTuple):
    reasoning: str
    answer: str
    tool_calls: list[ToolCall]


def split_reply(
    model: Handle, text: str, options: ChatOptions, in_reasoning: bool, is_cut_off: bool
) -> Parts:
    texts = {header.PART_REASONING: "", header.PART_ANSWER: ""}
    calls = []
    rules = header.ReplyOptions(pointer(_make_tools(options, [])), in_reasoning)
    with Handle("reply", model, byref(rules)) as reply:
        encoded = text.encode()
        call("reply_push", reply, encoded, len(encoded))
        call("reply_finish", reply, is_cut_off)
        found = (library().idem_reply_part(reply, index) for index in itertools.count())
        for part in (address.contents for address in itertools.takewhile(bool, found)):
            content = string_at(part.text, part.n_bytes).decode()
            if part.kind != header.PART_CALL:
                texts[part.kind] += content
            elif part.complete:
                calls.append(ToolCall(part.name.decode(), json.loads(content)))
    return Parts(texts[header.PART_REASONING], texts[header.PART_ANSWER], calls)
