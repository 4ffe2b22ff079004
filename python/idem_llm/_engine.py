"""A model on a device, and running many tasks on it."""

import collections
import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from ctypes import byref, create_string_buffer

from . import _header as header
from ._job import Job, Outcome, Task
from ._library import Handle, call, library
from ._model import describe, log
from .errors import Error

Progress = Callable[[], object] | None
IN_FLIGHT_PER_SEQUENCE = 4  # enough that the scheduler finds shared prefixes, and passes stay full


class Engine:
    """Whoever calls it holds `lock`."""

    def __init__(self, open_model: Callable[[], Handle], options: header.EngineOptions) -> None:
        self.lock = threading.Lock()
        self.process = os.getpid()
        self._open_model = open_model
        self._options = options
        self._handle: Handle | None = None
        self._model_handles = contextlib.ExitStack()

    def _fix_split(self, model: Handle) -> None:
        """It may reach the fingerprint, so it must not follow the free memory twice."""
        if b"," in (self._options.device or b""):
            plan = header.Plan()
            call("engine_plan", model, byref(self._options), byref(plan))
            self._options.split = plan.split

    def load(self, cancelled: threading.Event) -> None:
        """Opens the model's files, for the first time or again. A failure leaves the old model in place."""
        with contextlib.ExitStack() as handles:
            model = handles.enter_context(self._open_model())
            grammars = handles.enter_context(Handle("grammar_compiler", model))
            if not self._handle:
                self._fix_split(model)
            fingerprint = create_string_buffer(header.FINGERPRINT_SIZE)
            call("fingerprint", model, byref(self._options), fingerprint)
            if cancelled.is_set():
                raise CancelledError
            if self._handle:
                call("engine_reload", self._handle, model)
            else:
                self._handle = Handle("engine", model, byref(self._options))
            self._model_handles.close()
            self._model_handles = handles.pop_all()
        self.model = model
        self.info = describe(model)
        self.fingerprint = fingerprint.value.decode()
        self.plan: header.Plan = library().idem_engine_describe(self._handle).contents
        self._grammars = grammars
        _warn_of(self.plan)

    def close(self) -> None:
        """It takes the lock itself. A forked child has none of the threads that closing waits for."""
        if os.getpid() != self.process:
            return
        with self.lock:
            if self._handle:
                self._handle.close()
            self._model_handles.close()

    def statistics(self) -> header.Statistics:
        statistics: header.Statistics = library().idem_engine_statistics(self._handle)
        return statistics

    def open_job(self, task: Task) -> Job:
        assert self._handle
        return Job(self.model, self._handle, self._grammars, task)

    def run(
        self, tasks: list[Task | Error], cancelled: threading.Event, progress: Progress
    ) -> list[Outcome | Error]:
        """An error among the tasks is passed through. Those that share a prefix are started together."""
        done: dict[int, Outcome | Error] = {}
        jobs: dict[int, Job] = {}

        def finish(index: int, outcome: Outcome | Error) -> None:
            done[index] = outcome
            if progress:
                progress()

        def start(index: int, task: Task | Error) -> None:
            if isinstance(task, Error):
                return finish(index, task)
            try:
                jobs[index] = self.open_job(task)
            except Error as error:
                finish(index, error)

        waiting = collections.deque(sorted(enumerate(tasks), key=lambda pair: _order(pair[1])))
        try:
            while waiting or jobs:
                if cancelled.is_set():
                    raise CancelledError
                while waiting and len(jobs) < IN_FLIGHT_PER_SEQUENCE * self.plan.max_sequences:
                    start(*waiting.popleft())
                call("engine_step", self._handle)
                for index, job in list(jobs.items()):
                    if outcome := job.poll():
                        jobs.pop(index).close()
                        finish(index, outcome)
        finally:
            for job in jobs.values():
                job.close()
        if n_saturated := sum(
            outcome.n_saturated for outcome in done.values() if isinstance(outcome, Outcome)
        ):
            log.warning("at %d tokens an activation was clamped to the range of f16", n_saturated)
        return [done[index] for index in range(len(tasks))]


def _order(task: Task | Error) -> bytes:
    return task.prompt.tobytes() if isinstance(task, Task) else b""


def _warn_of(plan: header.Plan) -> None:
    if plan.notice:
        log.warning("%s", plan.notice.decode())
    if plan.n_clamped_weights:
        log.warning("%d weights are beyond the range of f16, and were clamped", plan.n_clamped_weights)
    if plan.streamed_bytes:
        log.warning(
            "the weights do not all fit: %d MiB are streamed from the host", plan.streamed_bytes >> 20
        )
