"""A model's files and its tokenizer."""

import logging
import os
from ctypes import byref, c_size_t, string_at
from typing import Any

import numpy as np

from . import _header as header
from . import _values as values
from ._library import Handle, call, library
from .errors import ArgumentError

log = logging.getLogger("idem_llm")
Path = str | os.PathLike[str]
LOG_NOTICE = header.OnNotice(lambda user, message: log.warning("%s", os.fsdecode(message)))


def encode_path(name: str, path: Path | None) -> bytes | None:
    if not isinstance(path, str | os.PathLike | None) or b"\0" in os.fsencode(path or ""):
        raise ArgumentError(f"{name} must be a name or a path, not {path!r:.40}")
    return None if path is None else os.fsencode(path)


def open_model(name: Path | None, shape: str | None, options: header.ModelOptions) -> Handle:
    if (name is None) == (shape is None):
        raise ArgumentError("give a model, or a shape for random weights")
    announced = set()

    def on_download(user: int, file: bytes, n_done: int, n_total: int) -> None:
        if file not in announced:
            log.warning("downloading %s", os.fsdecode(file))
        announced.add(file)

    options.on_download = header.OnDownload(on_download)
    if shape is not None:
        return Handle("model", values.c_string("shape", shape), byref(options), opener="model_open_random")
    return Handle("model", encode_path("model", name), byref(options))


def describe(model: Handle) -> header.ModelInfo:
    info: header.ModelInfo = library().idem_model_describe(model).contents
    return info


def take_ids(ids: Any, count: c_size_t) -> values.Ids:
    """Copies what the library has handed over, and frees it."""
    array = np.frombuffer(string_at(ids, 4 * count.value), np.int32).copy()
    library().idem_free(ids)
    return array


def encode(model: Handle, name: str, given: object, tags: int = header.TAGS_ALL) -> values.Ids:
    """Takes a string or ids."""
    if not isinstance(given, str):
        return values.token_ids(name, given, describe(model).n_vocab)
    text = values.utf8(name, given)
    ids, count = header.Ids(), c_size_t()
    call(
        "tokenize_pieces", model, byref(header.TextPiece(text, len(text), tags)), 1, byref(ids), byref(count)
    )
    return take_ids(ids, count)


class Decoder(Handle):
    def __init__(self, model: Handle) -> None:
        super().__init__("decoder", model)

    def push(self, token: int) -> bytes:
        size = c_size_t()
        return string_at(library().idem_decoder_push(self, token, byref(size)), size.value)

    def flush(self) -> bytes:
        size = c_size_t()
        return string_at(library().idem_decoder_flush(self, byref(size)), size.value)


def decode(model: Handle, ids: values.Ids) -> str:
    decoder = Decoder(model)
    with decoder:
        return (b"".join(map(decoder.push, ids.tolist())) + decoder.flush()).decode()
