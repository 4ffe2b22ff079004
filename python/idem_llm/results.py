"""What the calls return."""

import base64
import dataclasses
from typing import Any, Literal

from ._values import Floats, Ids
from .sampling import Sampling, has_rules

FinishReason = Literal["stop", "stop_string", "length", "context"]


@dataclasses.dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Reply:
    text: str
    """All that was generated, the reasoning and calls included."""
    answer: str
    reasoning: str
    tool_calls: list[ToolCall]
    """Those that are complete."""
    finish_reason: FinishReason

    prompt_ids: Ids
    images: tuple[bytes, ...] = dataclasses.field(default=(), repr=False)
    """The files of the prompt's images."""
    ids: Ids
    """With the stop token, if one ended the reply."""
    logprobs: Floats
    """Of `ids`, over the whole output head, at temperature 1."""

    fingerprint: str
    sampling: Sampling
    """With its seed, and the model's defaults filled in."""
    raw: bool
    in_reasoning: bool
    """Whether the prompt has opened the reasoning."""
    cached_tokens: int
    saturated_tokens: int

    def to_dict(self) -> dict[str, Any]:
        """As JSON, this is a line for `idem verify`."""
        line: dict[str, Any] = {"fingerprint": self.fingerprint}
        settings = dataclasses.asdict(self.sampling)
        line |= {name: value for name, value in settings.items() if value is not None and value != ()}
        if has_rules(self.sampling):
            line |= {"raw": self.raw, "in_reasoning": self.in_reasoning}
        if self.images:
            line["images"] = [base64.b64encode(file).decode() for file in self.images]
        line |= {name: getattr(self, name).tolist() for name in ("prompt_ids", "ids", "logprobs")}
        return line | {"finish_reason": self.finish_reason, "text": self.text}


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Score:
    """The arrays cover the completion. Without one it is the prompt, whose first token has NaN and -1."""

    logprob: float
    """The sum of `logprobs`, without that NaN."""
    ids: Ids
    logprobs: Floats
    top_ids: Ids
    """[len(ids), top], best first."""
    top_logprobs: Floats

    fingerprint: str
    cached_tokens: int
    saturated_tokens: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Verdict:
    """It is true if the reply verifies. The fields are those of `idem verify`."""

    error: str | None = None
    tokens: int = 0
    first_different: int | None = None
    different_draws: int = 0
    different_logprobs: int = 0
    mean_logprob_distance: float = 0.0
    max_logprob_distance: float = 0.0
    fingerprint_differs: tuple[str, ...] = ()

    @property
    def verified(self) -> bool:
        return self.error is None

    def __bool__(self) -> bool:
        return self.verified
