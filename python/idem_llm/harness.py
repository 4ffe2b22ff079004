"""The back end `idem` of lm-evaluation-harness, and `idem-lm-eval`, which is `lm-eval` with it registered."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import lm_eval.models  # noqa: F401  The harness lists its own back ends only while the registry is empty.
import numpy as np
from lm_eval import utils
from lm_eval.__main__ import cli_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from tqdm import tqdm

from ._model import log
from .chat import ChatOptions
from .errors import ArgumentError, ContextError, UnsupportedError
from .llm import LLM
from .sampling import Sampling

T = TypeVar("T")
Pair = tuple[tuple[str, str] | None, list[int], list[int]]  # the texts, the context and the continuation

# As in the server's completions, a task gets the sampling that it states, and not the model's.
_NEUTRAL = Sampling(
    temperature=0, top_k=0, top_p=1, min_p=0, repetition_penalty=1, presence_penalty=0, frequency_penalty=0
)


def _as_in_json(logprob: np.float32) -> float:
    """The double that a client of the server reads. Its sums then have the same bits as those made here."""
    readings = (float(f"{float(logprob):.{n_digits}g}") for n_digits in range(6, 10))
    return next(reading for reading in readings if np.float32(reading) == logprob)


def _with_bar(run: Callable[..., list[T]], *lists: Sequence[Any], hidden: bool, **options: Any) -> list[T]:
    with tqdm(total=len(lists[0]), desc="Running idem", disable=hidden) as bar:
        return run(*lists, progress=bar.update, **options)


@register_model("idem")
class IdemLM(TemplateLM):
    """`pretrained` is the model, or an LLM that is open. Arguments that are not named here go to LLM."""

    def __init__(
        self,
        pretrained: str | LLM | None = None,
        *,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        seed: int = 1234,
        enable_thinking: bool | None = None,
        think_end_token: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.llm = pretrained if isinstance(pretrained, LLM) else LLM(pretrained, **options)
        self.max_length = min(max_length or self.llm.info.context, self.llm.info.context)
        self.max_gen_toks = max_gen_toks
        self.seed = seed
        self.enable_thinking = enable_thinking
        self.think_end_token = think_end_token

    @classmethod
    def create_from_arg_obj(
        cls, arg_dict: dict[str, Any], additional_config: dict[str, Any] | None = None
    ) -> "IdemLM":
        """Batch sizes change nothing. The harness gives "cuda:0" by default, so that means auto."""
        device = (additional_config or {}).get("device")
        defaults: dict[str, Any] = {"device": "auto" if device in (None, "cuda:0") else device}
        return cls(**defaults | arg_dict)

    @classmethod
    def create_from_arg_string(
        cls, arg_string: str, additional_config: dict[str, Any] | None = None
    ) -> "IdemLM":
        return cls.create_from_arg_obj(utils.simple_parse_args_string(arg_string), additional_config)

    def get_model_info(self) -> dict[str, str]:
        return {"fingerprint": self.llm.info.fingerprint}

    # ---- Text ----

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **kwargs: Any) -> list[int]:
        ids: list[int] = self.llm.tokenize(string).tolist()
        return ids

    @property
    def eot_token_id(self) -> int:
        if not self.llm.info.eos_token:
            raise UnsupportedError("this task needs an EOS token, and the model's files name none")
        return self.tok_encode(self.llm.info.eos_token)[0]

    @property
    def prefix_token_id(self) -> int:
        return self.tok_encode(self.llm.info.bos_token)[0] if self.llm.info.bos_token else self.eot_token_id

    @property
    def tokenizer_name(self) -> str:
        """It is the key of the harness's cache of prompts."""
        return f"idem-{self.llm.info.fingerprint.partition('/')[0]}-{self.enable_thinking}"

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str):
            raise ArgumentError("a model has one chat template here: give another as chat_template=FILE")
        return self.llm.info.chat_template if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        options = ChatOptions(thinking=self.enable_thinking, continue_final_message=not add_generation_prompt)
        return self.llm.render(chat_history, options)

    def _fit(self, contexts: list[list[int]], n_following: list[int]) -> list[list[int]]:
        """As the harness's own back ends do, it drops the start of a context that is too long."""
        if max(n_following, default=0) >= self.max_length:
            raise ContextError(
                f"{max(n_following)} tokens leave no room for a context within {self.max_length}"
            )
        fitted = [ids[count - self.max_length :] for ids, count in zip(contexts, n_following, strict=True)]
        if n_cut := sum(len(kept) < len(ids) for kept, ids in zip(fitted, contexts, strict=True)):
            log.warning("%d contexts lose their start, to fit %d tokens", n_cut, self.max_length)
        return fitted

    # ---- Scoring ----

    def _loglikelihood_tokens(
        self, requests: Sequence[Pair], disable_tqdm: bool = False, **kwargs: Any
    ) -> list[tuple[float, bool]]:
        continuations = [continuation for _, _, continuation in requests]
        # The harness moves a context of nothing but blanks into the continuation.
        contexts = [context or [self.prefix_token_id] for _, context, _ in requests]
        contexts = self._fit(contexts, [len(continuation) for continuation in continuations])
        scores = _with_bar(self.llm.score, contexts, continuations, top=1, hidden=disable_tqdm)
        answers = [
            (sum(map(_as_in_json, score.logprobs)), bool((score.logprobs == score.top_logprobs[:, 0]).all()))
            for score in scores
        ]
        for (texts, _, _), answer in zip(requests, answers, strict=True):
            if texts:
                self.cache_hook.add_partial("loglikelihood", texts, answer)
        return answers

    def _windows(self, text: str) -> list[Pair]:
        windows = utils.get_rolling_token_windows(
            self.tok_encode(text), self.prefix_token_id, self.max_length - 1, 1
        )
        return [(None, context, rest) for context, rest in map(utils.make_disjoint_window, windows)]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        documents = [self._windows(*request.args) for request in requests]
        answers = iter(
            self._loglikelihood_tokens([pair for pairs in documents for pair in pairs], disable_tqdm)
        )
        totals = [float(sum(next(answers)[0] for _ in pairs)) for pairs in documents]
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    # ---- Generating ----

    def _sampling(self, given: dict[str, Any], choice: int) -> tuple[Sampling, list[str]]:
        """And the stop strings, which with think_end_token apply only to what follows the reasoning."""
        fields: dict[str, Any] = dict(normalize_gen_kwargs(given, self.max_gen_toks))
        del fields["do_sample"]
        until = [text for text in fields.pop("until") if text]
        fields["max_tokens"] = fields.pop("max_gen_toks")
        if fields.get("num_beams") == 1:
            del fields["num_beams"]
        if unknown := fields.keys() - {field.name for field in dataclasses.fields(Sampling)}:
            raise UnsupportedError(f"idem does not generate with {', '.join(sorted(unknown))}")
        fields = {"seed": self.seed, "choice": choice, "stop": () if self.think_end_token else until} | fields
        return dataclasses.replace(_NEUTRAL, **fields), until

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        # The harness lists one request several times to repeat it, and each repeat draws another reply.
        n_asked: collections.Counter[int] = collections.Counter()
        contexts, samplings, stops = [], [], []
        for request in requests:
            context, given = request.args
            sampling, until = self._sampling(given, n_asked[id(request)])
            n_asked[id(request)] += 1
            contexts.append(self.tok_encode(context) or [self.prefix_token_id])
            samplings.append(sampling)
            stops.append(until)
        contexts = self._fit(contexts, [sampling.max_tokens or 0 for sampling in samplings])
        replies = _with_bar(self.llm.generate, contexts, samplings, hidden=disable_tqdm)
        texts = [
            postprocess_generated_text(reply.text, until, self.think_end_token)
            for reply, until in zip(replies, stops, strict=True)
        ]
        for request, text in zip(requests, texts, strict=True):
            self.cache_hook.add_partial("generate_until", request.args, text)
        return texts


def main() -> None:
    cli_evaluate()
