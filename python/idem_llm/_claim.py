"""Checking a reply against its replay, by the rules of `idem verify`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from . import _images as images
from . import _values as values
from ._job import Outcome, Task, reply_text
from ._library import Handle
from ._model import describe
from .errors import ArgumentError
from .results import Reply, Verdict
from .sampling import Sampling, settle

_PARTS = ["weights", "text", "numerics", "device", "math", "kv"]
_REASONS = ["stop", "length", "context", "stop_string"]


@dataclasses.dataclass(frozen=True, eq=False)
class Claim:
    task: Task
    logprobs: values.Floats
    fingerprint: str | None
    finish_reason: str | None
    text: str | None


# ---- Reading ----


def _read_logprobs(given: object, n_ids: int) -> values.Floats:
    logprobs = values.number_array("logprobs", given, "fiu", "numbers")
    if len(logprobs) != n_ids or not (np.abs(logprobs) <= np.finfo(np.float32).max).all():
        raise ArgumentError(f"logprobs must have a number of 32 bits for each of the {n_ids} ids")
    return logprobs.astype(np.float32)


def _read_sampling(line: dict[str, Any], model: Handle) -> Sampling:
    """Stop strings only cut the reply short, so its replay has none."""
    fields = {field.name: line[field.name] for field in dataclasses.fields(Sampling) if field.name in line}
    fields |= {"stop": (), "max_tokens": line.get("max_completion_tokens", line.get("max_tokens"))}
    sampling = settle(Sampling(**fields), describe(model))
    if sampling.temperature and sampling.top_k != 1 and line.get("seed", -1) == -1:
        raise ArgumentError("found no seed, and no temperature of 0")
    return sampling


def read_claim(model: Handle, reply: Reply | Mapping[str, Any]) -> Claim:
    given = reply.to_dict() if isinstance(reply, Reply) else values.mapping("a reply", reply)
    # Tables have None or NaN in the columns that a row lacks.
    line = {key: value for key, value in given.items() if value is not None and not _is_nan(value)}
    if "error" in line and "ids" not in line:
        raise ArgumentError("it holds an error in place of a reply")
    n_vocab = describe(model).n_vocab
    prompt, ids = (values.token_ids(name, line.get(name), n_vocab) for name in ("prompt_ids", "ids"))
    raw, in_reasoning = (values.flag(name, line.get(name, False)) for name in ("raw", "in_reasoning"))
    for name in ("fingerprint", "text"):
        values.utf8(name, line.get(name, ""))
    values.option("finish_reason", line.get("finish_reason", "stop"), _REASONS)
    files = tuple(map(images.from_text, values.items("images", line.get("images", ()))))
    task = Task(prompt, _read_sampling(line, model), raw, in_reasoning, replay=ids, images=files)
    logprobs = _read_logprobs(line.get("logprobs"), len(ids))
    return Claim(task, logprobs, line.get("fingerprint"), line.get("finish_reason"), line.get("text"))


def _is_nan(value: object) -> bool:
    return isinstance(value, float) and value != value


# ---- Judging ----


def _compare_tokens(claim: Claim, replay: Outcome) -> Verdict:
    claimed = claim.logprobs[: len(replay.ids)]
    other_draws = replay.drawn != replay.ids
    other_logprobs = claimed.view(np.uint32) != replay.logprobs.view(np.uint32)
    different = np.flatnonzero(other_draws | other_logprobs)
    if len(different) == 0:
        return Verdict(tokens=len(claimed))
    i = int(different[0])
    error = f"logprobs[{i}] is {claimed[i]:.9g}, but the model gives {replay.logprobs[i]:.9g}"
    if other_draws[i]:
        error = f"ids[{i}] is {replay.ids[i]}, but its seed and settings draw {replay.drawn[i]}"
    distances = np.abs(claimed.astype(np.float64) - replay.logprobs)
    return Verdict(
        error=error,
        tokens=len(claimed),
        first_different=i,
        different_draws=int(other_draws.sum()),
        different_logprobs=int(other_logprobs.sum()),
        mean_logprob_distance=float(distances.mean()),
        max_logprob_distance=float(distances.max()),
    )


def _fault_of_ending(claim: Claim, replay: Outcome) -> str | None:
    """A reply that names no reason, or one that its tokens cannot show, may end anywhere."""
    n_tokens, reason = len(replay.ids), replay.finish_reason
    if n_tokens < len(claim.logprobs):
        return f"ids[{n_tokens}] comes after {'a stop token' if reason == 'stop' else 'max_tokens'}"
    if claim.finish_reason in (None, "stop_string", reason):
        return None
    if reason == "context":
        return f"ids[{n_tokens}] is missing: the reply has no stop token, and is short of max_tokens"
    return f"its finish_reason is {claim.finish_reason}, but its tokens give {reason}"


def _fault_of_text(claim: Claim, replay: Outcome, model: Handle) -> str | None:
    if claim.text is None:
        return None
    text = reply_text(model, replay)
    is_equal = text.startswith(claim.text) if claim.finish_reason == "stop_string" else text == claim.text
    return None if is_equal else "its text is not that of its ids"


def _parts_of(fingerprint: str) -> list[str]:
    first, *rest = (fingerprint + "/" * (4 - fingerprint.count("/"))).split("/", 4)
    weights, _, text = first.partition("-")
    return [weights, text, *rest]


def judge(claim: Claim, replay: Outcome, model: Handle, fingerprint: str) -> Verdict:
    verdict = _compare_tokens(claim, replay)
    error = verdict.error or _fault_of_ending(claim, replay) or _fault_of_text(claim, replay, model)
    parts = zip(_PARTS, _parts_of(claim.fingerprint or fingerprint), _parts_of(fingerprint), strict=True)
    other_parts = tuple(name for name, theirs, ours in parts if theirs != ours)
    if other_parts and (error or other_parts != ("text",)):  # a text's logits do not depend on it
        error = f"{error or 'all its bits are equal'}; its fingerprint differs in {', '.join(other_parts)}"
    return dataclasses.replace(verdict, error=error, fingerprint_differs=other_parts)
