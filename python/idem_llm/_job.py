"""One sequence in an engine."""

import contextlib
import dataclasses
from ctypes import byref, sizeof, string_at
from typing import Any

import numpy as np
import numpy.typing as npt

from . import _header as header
from . import _images as images
from . import _values as values
from ._library import Handle, exception_of, library
from ._model import Decoder, decode, describe
from .errors import Error
from .results import FinishReason
from .sampling import Sampling, has_rules, to_json


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    prompt: values.Ids
    sampling: Sampling  # settled
    raw: bool = True
    in_reasoning: bool = False
    replay: values.Ids | None = None  # tokens to read in place of those that would be generated
    scores_prompt: bool = False
    n_top: int = 0
    images: tuple[bytes, ...] = ()  # files, which are decoded only while the job runs


@dataclasses.dataclass(frozen=True, eq=False)
class Outcome:
    """The arrays cover the reply, or the prompt if that was scored."""

    ids: values.Ids
    logprobs: values.Floats
    top: npt.NDArray[np.void]  # [len(ids), n_top] of idem_choice
    drawn: values.Ids  # in a replay
    finish_reason: FinishReason
    n_cached: int
    n_saturated: int


def reply_text(model: Handle, outcome: Outcome) -> str:
    """A final stop token has no text. Nothing has any without a tokenizer."""
    if not describe(model).has_tokenizer:
        return ""
    return decode(model, outcome.ids[:-1] if outcome.finish_reason == "stop" else outcome.ids)


def _make_request(task: Task) -> header.Request:
    sampling = task.sampling
    biases = [header.Bias(*pair) for pair in (sampling.logit_bias or {}).items()]
    stop_ids = np.array(sampling.stop_token_ids, np.int32)
    request = header.Request(
        prompt=task.prompt.ctypes.data_as(header.Ids),
        n_prompt=len(task.prompt),
        max_tokens=values.INT32_MAX if sampling.max_tokens is None else sampling.max_tokens,
        stop_token_ids=np.ctypeslib.as_ctypes(stop_ids),
        n_stop_token_ids=len(stop_ids),
        logit_bias=(header.Bias * len(biases))(*biases),
        n_logit_bias=len(biases),
        prompt_logprobs=task.scores_prompt,
        n_top=task.n_top,
    )
    for name in ("min_tokens", "ignore_eos", "seed", "choice", "temperature", "top_k", "top_p", "min_p"):
        setattr(request, name, getattr(sampling, name))
    for name in ("repetition_penalty", "presence_penalty", "frequency_penalty"):
        setattr(request, name, getattr(sampling, name))
    if task.replay is not None:
        request.replay = task.replay.ctypes.data_as(header.Ids)
        request.n_replay = len(task.replay)
    if task.replay is not None and len(task.replay) == 0:
        request.max_tokens = 0
    return request


def _make_rules(task: Task) -> header.GrammarOptions:
    sampling = task.sampling
    rules = header.GrammarOptions(
        reply=header.ReplyOptions(in_reasoning=task.in_reasoning, plain=task.raw),
        limits_reasoning=sampling.thinking_budget is not None,
        max_reasoning_tokens=sampling.thinking_budget or 0,
    )
    if sampling.schema is not None:
        rules.format = header.FORMAT_JSON
        rules.text = to_json("schema", sampling.schema)
    if sampling.regex is not None:
        rules.format = header.FORMAT_REGEX
        rules.text = sampling.regex.encode()
    return rules


def _copy(address: Any, first: int, end: int) -> npt.NDArray[Any]:
    kind = address._type_
    return np.frombuffer(string_at(address, end * sizeof(kind)), np.dtype(kind))[first:].copy()


class Job:
    def __init__(self, model: Handle, engine: Handle, grammars: Handle, task: Task) -> None:
        self._task = task
        self._stops = [text.encode() for text in task.sampling.stop]
        self._n_stop_bytes = max(map(len, self._stops), default=0)
        self._tail = b""  # of the text, where a stop string may have begun
        self._n_searched = len(task.prompt)
        request = _make_request(task)
        with contextlib.ExitStack() as handles:
            request.images = images.open_all(model, task.images, handles)
            request.n_images = len(task.images)
            if self._stops:
                self._decoder = Decoder(model)
                handles.enter_context(self._decoder)
            if has_rules(task.sampling):
                self._rules = _make_rules(task)  # the grammar points into them
                grammar = handles.enter_context(Handle("grammar", grammars, byref(self._rules)))
                handles.enter_context(Handle("matcher", grammar, byref(request)))
            job = handles.enter_context(Handle("job", engine, byref(request)))
            self._result: header.Result = library().idem_job_result(job).contents
            self._handles = handles.pop_all()

    def close(self) -> None:
        self._handles.close()

    def _has_reached_stop_string(self) -> bool:
        result = self._result
        while self._n_searched < result.n_tokens - (result.finish == header.FINISH_STOP):
            self._tail = self._tail[-self._n_stop_bytes :] + self._decoder.push(result.ids[self._n_searched])
            self._n_searched += 1
            if any(stop in self._tail for stop in self._stops):
                return True
        return False

    def _make_outcome(self, end: int, reason: FinishReason) -> Outcome:
        result, task = self._result, self._task
        first = 0 if task.scores_prompt else len(task.prompt)
        top = _copy(result.top, first * task.n_top, end * task.n_top)
        return Outcome(
            ids=_copy(result.ids, first, end),
            logprobs=_copy(result.logprobs, first, end),
            top=top.reshape(end - first, task.n_top),
            drawn=_copy(result.drawn, 0, end - first if result.drawn else 0),
            finish_reason=reason,
            n_cached=result.n_cached,
            n_saturated=result.n_saturated,
        )

    def poll(self) -> Outcome | Error | None:
        """None while it goes on."""
        result = self._result
        if self._stops and self._has_reached_stop_string():
            return self._make_outcome(self._n_searched, "stop_string")
        if result.finish == header.FINISH_NONE:
            return None
        if result.finish == header.FINISH_ERROR:
            return exception_of(result.error)
        if result.finish == header.FINISH_STOP:
            return self._make_outcome(result.n_tokens, "stop")
        is_at_limit = result.n_tokens - result.n_prompt == self._task.sampling.max_tokens
        return self._make_outcome(result.n_tokens, "length" if is_at_limit else "context")
