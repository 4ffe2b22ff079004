"""Ctrl-C. Python raises it only between calls of C, and at any place, be it between opening a job and keeping
its handle. So the work runs on another thread, and the caller's thread only waits."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def interruptibly(work: Callable[[threading.Event], T], *, daemon: bool | None = None) -> T:
    """The event tells the work that the caller has stopped waiting. `daemon` is as in threading.Thread."""
    cancelled = threading.Event()
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work(cancelled))
        except BaseException as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run, name="idem", daemon=daemon).start()
        return future.result()
    finally:
        cancelled.set()
