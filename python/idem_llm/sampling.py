"""All that decides a reply, besides its prompt and the fingerprint."""

import dataclasses
import json
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from . import _header as header
from . import _values as values
from .errors import ArgumentError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling:
    """The fields mean what they do in `idem run --batch`. For the draw, None takes the model's default."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    """None draws a fresh one for each reply, which the reply keeps."""
    choice: int = 0
    """Another value draws another reply from the same seed."""

    min_tokens: int = 0
    ignore_eos: bool = False
    stop_token_ids: Sequence[int] = ()
    stop: str | Sequence[str] = ()
    """The reply ends with the token that completes one of these, and its text before the string."""

    schema: Mapping[str, Any] | bool | None = None
    regex: str | None = None
    thinking_budget: int | None = None


_RANGES = {
    "temperature": (0, 1000),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}


def _limit(name: str, value: int | None) -> int | None:
    """As in the server, -1 is no limit."""
    return None if value is None or values.whole(name, value, -1) == -1 else int(value)


def _settle_draw(given: Sampling, model: header.ModelInfo) -> dict[str, Any]:
    def chosen(name: str) -> Any:
        return getattr(model, name) if getattr(given, name) is None else getattr(given, name)

    draw = {name: values.real(name, chosen(name), *limits) for name, limits in _RANGES.items()}
    # To the library a top_p of 0 is "not set". From a user it is the limit of small values: the best token.
    if given.top_p == 0:
        draw["temperature"] = 0.0
    draw["top_p"] = draw["top_p"] or 1.0
    draw["top_k"] = max(values.whole("top_k", chosen("top_k"), -1), 0)
    draw["choice"] = values.whole("choice", given.choice)
    seed = -1 if given.seed is None else values.whole("seed", given.seed, -(2**63), 2**64 - 1)
    # 53 bits pass through programs whose numbers are doubles.
    draw["seed"] = secrets.randbits(53) if seed == -1 else seed % 2**64
    return draw


def _settle_biases(biases: object, n_vocab: int) -> dict[int, float]:
    """Keys that come from JSON are strings."""
    settled = {}
    for key, bias in values.mapping("logit_bias", biases).items():
        is_spelled = isinstance(key, str) and key.isdecimal() and len(key) < 10
        token = values.whole("a key of logit_bias", int(key) if is_spelled else key, 0, n_vocab - 1)
        settled[token] = values.real(f"logit_bias[{token}]", bias, -100, 100)
    return settled


def _settle_stops(stop: str | Sequence[str]) -> tuple[str, ...]:
    stops = (stop,) if isinstance(stop, str) else tuple(values.items("stop", stop))
    if not all(values.utf8("each of stop", text) for text in stops):
        raise ArgumentError("stop has an empty string")
    return stops


def to_json(name: str, value: object) -> bytes:
    try:
        return values.utf8(name, json.dumps(value, ensure_ascii=False, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{name} cannot be written as JSON: {error}") from None


def settle(given: Sampling, model: header.ModelInfo) -> Sampling:
    """Checks every field, and fills in the defaults and the seed. It shares nothing with `given`."""
    if not isinstance(given, Sampling):
        raise ArgumentError(f"sampling must be a Sampling, not {type(given).__name__}")
    if given.schema is not None and given.regex is not None:
        raise ArgumentError("give schema or regex, not both")
    if not isinstance(given.schema, Mapping | bool | None):
        raise ArgumentError("schema must be a JSON Schema, as a dict")
    values.c_string("regex", given.regex)
    return Sampling(
        **_settle_draw(given, model),
        logit_bias=None if given.logit_bias is None else _settle_biases(given.logit_bias, model.n_vocab),
        max_tokens=_limit("max_tokens", given.max_tokens),
        min_tokens=values.whole("min_tokens", given.min_tokens),
        ignore_eos=values.flag("ignore_eos", given.ignore_eos),
        stop_token_ids=tuple(
            values.token_ids("stop_token_ids", given.stop_token_ids, model.n_vocab).tolist()
        ),
        stop=_settle_stops(given.stop),
        schema=None if given.schema is None else json.loads(to_json("schema", given.schema)),
        regex=given.regex,
        thinking_budget=_limit("thinking_budget", given.thinking_budget),
    )


def has_rules(sampling: Sampling) -> bool:
    return any(rule is not None for rule in (sampling.schema, sampling.regex, sampling.thinking_budget))
