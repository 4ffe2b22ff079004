"""Loading libidem.so, and calling it."""

import ctypes
import functools
from ctypes import POINTER, byref, c_bool, c_char_p, c_int, c_int32, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from . import _header as header
from . import errors

PATH = Path(__file__).with_name("libidem.so")

# In the order of idem_status, from 1.
_ERRORS = [
    errors.ArgumentError,
    errors.FileError,
    errors.FormatError,
    errors.UnsupportedError,
    errors.OutOfMemoryError,
    errors.DeviceError,
    errors.ContextError,
    errors.NotFiniteError,
    errors.NetworkError,
    errors.CheckError,
]

# The arguments of those that return a status, without the last, which is the error.
_P = c_void_p
_FALLIBLE: dict[str, list[Any]] = {
    "model_open": [c_char_p, _P, _P],
    "model_open_random": [c_char_p, _P, _P],
    "image_open": [_P, c_char_p, c_size_t, _P],
    "tokenize_pieces": [_P, _P, c_size_t, _P, _P],
    "decoder_open": [_P, _P],
    "chat_encode": [_P, _P, c_size_t, _P, _P, _P, _P, _P],
    "chat_render_with_tools": [_P, _P, c_size_t, _P, _P, _P, _P],
    "reply_open": [_P, _P, _P],
    "reply_push": [_P, c_char_p, c_size_t],
    "reply_finish": [_P, c_bool],
    "grammar_compiler_open": [_P, _P],
    "grammar_open": [_P, _P, _P],
    "matcher_open": [_P, _P, _P],
    "engine_open": [_P, _P, _P],
    "engine_plan": [_P, _P, _P],
    "engine_reload": [_P, _P],
    "engine_step": [_P],
    "fingerprint": [_P, _P, _P],
    "job_open": [_P, _P, _P],
}
# The result and the arguments of the others.
_INFALLIBLE: dict[str, list[Any]] = {
    "free": [None, _P],
    "model_describe": [POINTER(header.ModelInfo), _P],
    "decoder_push": [_P, _P, c_int32, _P],
    "decoder_flush": [_P, _P, _P],
    "reply_part": [POINTER(header.Part), _P, c_size_t],
    "engine_describe": [POINTER(header.Plan), _P],
    "engine_statistics": [header.Statistics, _P],
    "job_result": [POINTER(header.Result), _P],
}
_CLOSABLE = ["model", "image", "decoder", "reply", "grammar_compiler", "grammar", "matcher", "engine", "job"]


@functools.cache
def library() -> Any:
    loaded = ctypes.CDLL(str(PATH))
    prototypes = _INFALLIBLE | {f"{kind}_close": [None, _P] for kind in _CLOSABLE}
    prototypes |= {name: [c_int, *arguments, _P] for name, arguments in _FALLIBLE.items()}
    for name, (result, *arguments) in prototypes.items():
        function = getattr(loaded, f"idem_{name}")
        function.restype = result
        function.argtypes = arguments
    return loaded


def exception_of(error: header.Error) -> errors.Error:
    return _ERRORS[error.status - 1](error.message.decode())


def call(name: str, *arguments: object) -> None:
    error = header.Error()
    if getattr(library(), f"idem_{name}")(*arguments, byref(error)):
        raise exception_of(error)


class Handle(c_void_p):
    """An object of the library, from idem_KIND_open or from an `opener` of the same form."""

    def __init__(self, kind: str, *arguments: object, opener: str | None = None) -> None:
        super().__init__()
        self._close = getattr(library(), f"idem_{kind}_close")
        call(opener or f"{kind}_open", *arguments, byref(self))

    def close(self) -> None:
        address = self.value
        self.value = None
        self._close(address)

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
