"""A loaded model."""

import contextlib
import dataclasses
import functools
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from typing import Any, Literal, TypeAlias, TypeVar

from . import _header as header
from . import _values as values
from ._claim import Claim, judge, read_claim
from ._engine import Engine, Progress
from ._job import Outcome, Task, reply_text
from ._model import LOG_NOTICE, Path, decode, encode, encode_path, open_model
from ._thread import interruptibly
from ._values import Ids, IdsLike
from .chat import ChatOptions, Encoded, Messages, Parts, encode_chat, render_chat, split_reply
from .errors import ArgumentError, Error
from .results import Reply, Score, Verdict
from .sampling import Sampling, settle

T = TypeVar("T")
Prompt: TypeAlias = str | IdsLike
_DEFAULT_SAMPLING, _DEFAULT_CHAT = Sampling(), ChatOptions()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Info:
    fingerprint: str
    device: str
    context: int
    n_vocab: int
    bos_token: str | None
    eos_token: str | None
    chat_template: str | None


class LLM:
    """A model on a device. The options are the command line's, with sizes in bytes; 0 takes the default.

    Each call takes a list and runs its items together. A result never depends on the other items. Threads
    may share an LLM, and their calls take turns."""

    def __init__(
        self,
        model: Path | None = None,
        *,
        shape: str | None = None,
        lora: Path | None = None,
        chat_template: Path | None = None,
        mtp: Path | None = None,
        mmproj: Path | None = None,
        vision: bool | None = None,
        image_tokens: int = 0,
        yarn: float | None = None,
        device: str = "auto",
        split: Sequence[int] = (),
        kernels: Literal["auto", "portable"] = "auto",
        math: Literal["auto", "f32", "f16", "bf16", "int8", "fp8"] = "auto",
        kv: Literal["auto", "int8"] = "auto",
        context: int = 0,
        chunk: int = 0,
        sequences: int = 0,
        threads: int = 0,
        draft: Literal["auto", "off", "lookup", "mtp"] = "auto",
        draft_depth: int = 0,
        gpu_memory: int = 0,
        kv_memory: int = 0,
        cache_memory: int = 0,
        cache_host_memory: int = 0,
        no_cache: bool = False,
        cache_dir: Path | None = None,
        cache_dir_size: int = 0,
    ) -> None:
        layers = tuple(values.whole("each of split", count, 1) for count in values.items("split", split))
        values.whole("the length of split", len(layers), 0, header.MAX_DEVICES)
        sees = (
            True if mmproj and vision is None else vision if vision is None else values.flag("vision", vision)
        )
        options = header.EngineOptions(
            device=values.c_string("device", device),
            split=layers,
            kernels=values.option("kernels", kernels, header.KERNELS),
            math=values.option("math", math, header.MATHS),
            kv=values.option("kv", kv, header.KV_TYPES),
            context=values.whole("context", context),
            chunk=values.whole("chunk", chunk),
            max_sequences=values.whole("sequences", sequences),
            n_threads=values.whole("threads", threads),
            draft=values.option("draft", draft, header.DRAFTS),
            draft_depth=values.whole("draft_depth", draft_depth),
            vision=header.SWITCHES[sees],
            gpu_memory=values.whole("gpu_memory", gpu_memory, 0, 2**60),
            kv_memory=values.whole("kv_memory", kv_memory, 0, 2**60),
            cache_memory=values.whole("cache_memory", cache_memory, 0, 2**60),
            cache_host_memory=values.whole("cache_host_memory", cache_host_memory, 0, 2**60),
            no_cache=values.flag("no_cache", no_cache),
            cache_dir=encode_path("cache_dir", cache_dir),
            cache_dir_size=values.whole("cache_dir_size", cache_dir_size, 0, 2**60),
            on_notice=LOG_NOTICE,
        )
        files = header.ModelOptions(
            yarn_factor=0 if yarn is None else values.real("yarn", yarn, 1, 1024),
            lora=encode_path("lora", lora),
            chat_template=encode_path("chat_template", chat_template),
            mtp=encode_path("mtp", mtp),
            no_mtp=draft in ("off", "lookup"),
            mmproj=encode_path("mmproj", mmproj),
            no_vision=sees is False,
            max_image_tokens=values.whole("image_tokens", image_tokens),
            on_notice=LOG_NOTICE,
        )
        self._engine = Engine(functools.partial(open_model, model, shape, files), options)
        self._finalizer = weakref.finalize(self, self._engine.close)
        self._finalizer.atexit = False
        interruptibly(self._load_first, daemon=True)

    def _load(self, cancelled: threading.Event) -> None:
        with self._turn() as engine:
            engine.load(cancelled)
            self.info = _describe(engine)

    def _load_first(self, cancelled: threading.Event) -> None:
        """The library cannot stop a load. A notebook would keep one that was interrupted in its traceback."""
        self._load(cancelled)
        if cancelled.is_set():
            self.close()

    def reload(self) -> None:
        """Opens the same model and adapter again, for their new weights. If that fails, the old ones stay."""
        interruptibly(self._load)

    def close(self) -> None:
        """Frees the device's memory, as collecting the object also does."""
        self._finalizer()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # ---- Over lists ----

    def generate(
        self,
        prompts: Iterable[Prompt],
        sampling: Sampling | Iterable[Sampling] = _DEFAULT_SAMPLING,
        *,
        progress: Progress = None,
    ) -> list[Reply]:
        """Continues each text or list of ids as it is. `sampling` may be a list, with one for each.
        `progress` is called once for each item that is done, on another thread. It must not call the LLM."""
        given = values.items("prompts", prompts)
        samplings = _one_for_each("sampling", sampling, Sampling, len(given))

        def prepare(engine: Engine, i: int) -> Task:
            return Task(encode(engine.model, "the prompt", given[i]), settle(samplings[i], engine.info))

        return self._run(
            len(given), prepare, lambda engine, i, *job: _make_reply(engine, None, *job), progress
        )

    def chat(
        self,
        conversations: Iterable[Messages],
        sampling: Sampling | Iterable[Sampling] = _DEFAULT_SAMPLING,
        options: ChatOptions | Iterable[ChatOptions] = _DEFAULT_CHAT,
        *,
        progress: Progress = None,
    ) -> list[Reply]:
        """Answers each list of messages. `sampling` and `options` may be lists, with one for each."""
        given = values.items("conversations", conversations)
        samplings = _one_for_each("sampling", sampling, Sampling, len(given))
        chats = _one_for_each("options", options, ChatOptions, len(given))

        def prepare(engine: Engine, i: int) -> Task:
            ids, images, in_reasoning = encode_chat(engine.model, given[i], chats[i], opens_reply=True)
            return Task(
                ids, settle(samplings[i], engine.info), raw=False, in_reasoning=in_reasoning, images=images
            )

        return self._run(
            len(given), prepare, lambda engine, i, *job: _make_reply(engine, chats[i], *job), progress
        )

    def score(
        self,
        prompts: Iterable[Prompt | Messages],
        completions: Iterable[Prompt] | None = None,
        *,
        top: int = 0,
        options: ChatOptions | Iterable[ChatOptions] = _DEFAULT_CHAT,
        progress: Progress = None,
    ) -> list[Score]:
        """Scores each completion after its prompt, or else the prompts. A completion is tokenized apart, so
        give it a word's leading space. `top` adds the best tokens of each position."""
        given = values.items("prompts", prompts)
        endings = None if completions is None else _one_for_each("completions", completions, (), len(given))
        chats = _one_for_each("options", options, ChatOptions, len(given))
        n_top = values.whole("top", top, 0, header.MAX_TOP)

        def prepare(engine: Engine, i: int) -> Task:
            prompt, tags = _encode_any(engine, given[i], chats[i], opens_reply=endings is not None)
            completion = None if endings is None else encode(engine.model, "the completion", endings[i], tags)
            reading = Sampling(max_tokens=0 if completion is None else None, temperature=0, ignore_eos=True)
            return Task(
                prompt.ids,
                settle(reading, engine.info),
                images=prompt.images,
                replay=completion,
                scores_prompt=completion is None,
                n_top=n_top,
            )

        return self._run(len(given), prepare, lambda engine, i, *job: _make_score(engine, *job), progress)

    def verify(
        self, replies: Iterable[Reply | Mapping[str, Any]], *, progress: Progress = None
    ) -> list[Verdict]:
        """Checks replies, or lines of `idem run --batch`, with one read of each. One that cannot be read
        gets a false verdict too."""
        given = values.items("replies", replies)

        def work(cancelled: threading.Event) -> list[Verdict]:
            with self._turn() as engine:
                claims = [_try_claim(engine, reply) for reply in _until(cancelled, given)]
                tasks = [claim.task if isinstance(claim, Claim) else claim for claim in claims]
                return [
                    judge(claim, replay, engine.model, engine.fingerprint)
                    if isinstance(claim, Claim) and isinstance(replay, Outcome)
                    else Verdict(error=str(replay))
                    for claim, replay in zip(claims, engine.run(tasks, cancelled, progress), strict=True)
                ]

        return interruptibly(work)

    # ---- Text and counts ----

    def tokenize(self, text: str) -> Ids:
        """It adds no BOS or EOS. Tags such as <|im_start|> become their tokens."""
        values.utf8("text", text)
        with self._turn() as engine:
            return encode(engine.model, "text", text)

    def decode(self, ids: IdsLike) -> str:
        with self._turn() as engine:
            return decode(engine.model, values.token_ids("ids", ids, engine.info.n_vocab))

    def render(self, messages: Messages, options: ChatOptions = _DEFAULT_CHAT) -> str:
        """The prompt that `chat` reads, for showing. `tokenize` would make tokens of tags in messages."""
        with self._turn() as engine:
            return render_chat(engine.model, messages, options)

    def statistics(self) -> dict[str, int]:
        """The fields of idem_statistics, such as `n_read` and `n_reused`."""
        with self._turn() as engine:
            counts = engine.statistics()
        return {field[0]: getattr(counts, field[0]) for field in counts._fields_}

    # ---- Running ----

    @contextlib.contextmanager
    def _turn(self) -> Iterator[Engine]:
        if os.getpid() != self._engine.process:
            raise Error("an LLM does not survive a fork: open it in the process that uses it")
        with self._engine.lock:
            if not self._finalizer.alive:
                raise Error("this LLM is closed")
            yield self._engine

    def _run(
        self,
        n_items: int,
        prepare: Callable[[Engine, int], Task],
        finish: Callable[[Engine, int, Task, Outcome], T],
        progress: Progress,
    ) -> list[T]:
        def work(cancelled: threading.Event) -> list[T]:
            with self._turn() as engine:
                tasks = [_try_task(engine, prepare, i) for i in _until(cancelled, range(n_items))]
                outcomes = engine.run([*tasks], cancelled, progress)
                results: list[Any] = [
                    finish(engine, i, tasks[i], outcome) if isinstance(outcome, Outcome) else None
                    for i, outcome in enumerate(outcomes)
                ]
            for i, outcome in enumerate(outcomes):
                if isinstance(outcome, Error):
                    outcome.index = i
                    outcome.results = results
                    raise outcome
            return results

        return interruptibly(work)


def _describe(engine: Engine) -> Info:
    def text(name: str) -> str | None:
        found: bytes | None = getattr(engine.info, name)
        return None if found is None else found.decode(errors="replace")

    return Info(
        fingerprint=engine.fingerprint,
        device=engine.plan.device.decode(),
        context=min(engine.plan.context, engine.info.max_context),
        n_vocab=engine.info.n_vocab,
        bos_token=text("bos_token"),
        eos_token=text("eos_token"),
        chat_template=text("chat_template"),
    )


def _one_for_each(name: str, given: Any, single: type | tuple[()], count: int) -> list[Any]:
    listed = [given] * count if isinstance(given, single) else values.items(name, given)
    if len(listed) != count:
        raise ArgumentError(f"{name} has {len(listed)} items, for {count} prompts")
    return listed


def _until(cancelled: threading.Event, items: Iterable[T]) -> Iterator[T]:
    for item in items:
        if cancelled.is_set():
            raise CancelledError
        yield item


def _try_task(engine: Engine, prepare: Callable[[Engine, int], Task], index: int) -> Task:
    """The library sees each task before any runs, so that a bad one at the end wastes no work."""
    try:
        task = prepare(engine, index)
        engine.open_job(task).close()
    except Error as error:
        error.index = index
        raise
    return task


def _try_claim(engine: Engine, reply: Reply | Mapping[str, Any]) -> Claim | Error:
    try:
        return read_claim(engine.model, reply)
    except Error as error:
        return error


def _encode_any(engine: Engine, prompt: Any, options: ChatOptions, opens_reply: bool) -> tuple[Encoded, int]:
    """The prompt, and which tags of a completion become tokens."""
    if isinstance(prompt, Iterable) and isinstance(next(iter(prompt), None), Mapping):
        messages: Any = prompt
        return encode_chat(engine.model, messages, options, opens_reply), header.TAGS_NO_CONTROL
    return Encoded(encode(engine.model, "the prompt", prompt)), header.TAGS_ALL


def _make_reply(engine: Engine, chat: ChatOptions | None, task: Task, outcome: Outcome) -> Reply:
    text = reply_text(engine.model, outcome)
    if outcome.finish_reason == "stop_string":
        text = text[: min(text.index(stop) for stop in task.sampling.stop if stop in text)]
    parts = Parts("", text, [])
    if chat:
        parts = split_reply(engine.model, text, chat, task.in_reasoning, outcome.finish_reason != "stop")
    return Reply(
        **parts._asdict(),
        text=text,
        finish_reason=outcome.finish_reason,
        prompt_ids=task.prompt,
        images=task.images,
        ids=outcome.ids,
        logprobs=outcome.logprobs,
        fingerprint=engine.fingerprint,
        sampling=task.sampling,
        raw=task.raw,
        in_reasoning=task.in_reasoning,
        cached_tokens=outcome.n_cached,
        saturated_tokens=outcome.n_saturated,
    )


def _make_score(engine: Engine, task: Task, outcome: Outcome) -> Score:
    n_unscored = int(task.scores_prompt)
    outcome.top[:n_unscored] = (-1, math.nan)
    return Score(
        logprob=math.fsum(outcome.logprobs[n_unscored:].tolist()),
        ids=outcome.ids,
        logprobs=outcome.logprobs,
        top_ids=outcome.top["id"].copy(),
        top_logprobs=outcome.top["logprob"].copy(),
        fingerprint=engine.fingerprint,
        cached_tokens=outcome.n_cached,
        saturated_tokens=outcome.n_saturated,
    )
