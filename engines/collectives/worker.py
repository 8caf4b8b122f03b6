"""A thread that runs the steps of a transfer in order, while the caller computes."""

import atexit
import functools
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_workers: weakref.WeakSet["Worker"] = weakref.WeakSet()


class Worker:
    """`interrupt` must make a job that waits for another rank fail.

    A `ThreadPoolExecutor` would hold the process at its exit until such a job timed out.
    """

    def __init__(self, name: str, interrupt: Callable[[], None]) -> None:
        self._interrupt = interrupt
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        _workers.add(self)

    def submit(self, function: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((future, function))
        if self._thread.ident is None:
            self._thread.start()
        return future

    def close(self) -> None:
        self._jobs.put(None)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(0.5)
            if self._thread.is_alive():
                self._interrupt()
                self._thread.join(5)
        self._interrupt = lambda: None  # a gloo group's threads poll for as long as anything refers to it

    def _serve(self) -> None:
        for future, function in iter(self._jobs.get, None):
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)
            del future, function  # which may hold large buffers


@functools.cache
def close_workers_at_exit() -> None:
    """Call it before any exit handler is registered that needs a worker, since the first to come runs last.

    A thread that returns from gloo while the interpreter ends aborts the process.
    """
    atexit.register(_close_workers)


def _close_workers() -> None:
    for worker in list(_workers):
        worker.close()
