"""The little of include/idem.h that is needed to get whole rows of logits, through ctypes."""

import contextlib
import ctypes
import os
from ctypes import (
    POINTER,
    Structure,
    byref,
    c_bool,
    c_char,
    c_char_p,
    c_float,
    c_int,
    c_int32,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from pathlib import Path
from typing import NamedTuple

import numpy as np

# In the order of their enums.
KERNELS = ["auto", "portable"]
MATHS = ["auto", "f32", "f16", "bf16", "int8"]

OnLogits = ctypes.CFUNCTYPE(None, c_void_p, c_size_t, POINTER(c_float))


class Error(Structure):
    _fields_ = [("status", c_int), ("message", c_char * 1024)]


class EngineOptions(Structure):
    _fields_ = [
        ("device", c_char_p),
        ("kernels", c_int),
        ("math", c_int),
        ("kv", c_int),
        ("split", c_int32 * 8),
        ("context", c_int32),
        ("chunk", c_int32),
        ("max_sequences", c_int32),
        ("n_threads", c_int32),
        ("gpu_memory", c_uint64),
        ("kv_memory", c_uint64),
        ("cache_memory", c_uint64),
        ("cache_host_memory", c_uint64),
        ("no_cache", c_bool),
    ]


class PlanNames(Structure):
    """The start of idem_plan."""

    _fields_ = [("device", c_char * 128), ("kernels", c_char * 32), ("math", c_char * 8)]


class Request(Structure):
    _fields_ = [
        ("prompt", POINTER(c_int32)),
        ("n_prompt", c_size_t),
        ("max_tokens", c_int32),
        ("min_tokens", c_int32),
        ("ignore_eos", c_bool),
        ("stop_token_ids", POINTER(c_int32)),
        ("n_stop_token_ids", c_size_t),
        ("cache_salt", c_char_p),
        ("logit_bias", c_void_p),
        ("n_logit_bias", c_size_t),
        ("repetition_penalty", c_float),
        ("presence_penalty", c_float),
        ("frequency_penalty", c_float),
        ("on_mask", c_void_p),
        ("on_mask_due", c_void_p),
        ("mask_user", c_void_p),
        ("temperature", c_float),
        ("top_k", c_int32),
        ("top_p", c_float),
        ("min_p", c_float),
        ("choice", c_uint32),
        ("seed", c_uint64),
        ("prompt_logprobs", c_bool),
        ("last_hidden", c_bool),
        ("n_top", c_int32),
        ("last_ids", POINTER(c_int32)),
        ("n_last_ids", c_size_t),
        ("on_logits", OnLogits),
        ("user", c_void_p),
    ]


class Setup(NamedTuple):
    """The options that choose the bits."""

    device: str
    kernels: str = "auto"
    math: str = "auto"


class IdemError(Exception):
    pass


def _call(library: ctypes.CDLL, name: str, *args: object) -> None:
    error = Error()
    if getattr(library, name)(*args, byref(error)):
        raise IdemError(error.message.decode(errors="replace"))


def _open(library: ctypes.CDLL, stack: contextlib.ExitStack, kind: str, *args: object) -> c_void_p:
    handle = c_void_p()
    _call(library, f"idem_{kind}_open", *args, byref(handle))
    stack.callback(getattr(library, f"idem_{kind}_close"), handle)
    return handle


def read_logits(
    library: ctypes.CDLL, model_path: Path, setup: Setup, ids: list[int], n_vocab: int
) -> tuple[str, np.ndarray]:
    """Returns what the setup resolved to, and logits [len(ids) - 1][n_vocab]: row i predicts token i + 1."""
    logits: np.ndarray = np.full((len(ids) - 1, n_vocab), np.nan, np.float32)

    def keep(_: object, position: int, row: c_void_p) -> None:
        ctypes.memmove(logits[position - 1].ctypes.data, row, logits[0].nbytes)

    options = EngineOptions(setup.device.encode(), KERNELS.index(setup.kernels), MATHS.index(setup.math))
    options.context, options.max_sequences, options.no_cache = len(ids), 1, True
    request = Request((c_int32 * len(ids))(*ids), len(ids), prompt_logprobs=True, on_logits=OnLogits(keep))
    library.idem_engine_describe.restype = POINTER(PlanNames)
    with contextlib.ExitStack() as stack:
        model = _open(library, stack, "model", os.fsencode(model_path), None)
        engine = _open(library, stack, "engine", model, byref(options))
        _call(library, "idem_job_wait", _open(library, stack, "job", engine, byref(request)))
        plan = library.idem_engine_describe(engine).contents
        return b", ".join([plan.device, plan.kernels, plan.math]).decode(), logits
