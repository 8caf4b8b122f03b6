"""Runs the steps of a transfer in order, while the caller computes."""

import atexit
import collections
import threading
import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

_IDLE_SECONDS = 5.0


class Job(Generic[T]):
    def __init__(self, worker: "Worker", function: Callable[[], T]) -> None:
        self.done = False
        self._worker = worker
        self._function: Callable[[], T] | None = function
        self._error: BaseException | None = None

    def result(self) -> T:
        """Wait for the job, and return what it returned or raise what it raised."""
        self._worker.complete(self)
        if self._error is not None:
            raise self._error
        return self._value

    def wait(self, seconds: float) -> bool:
        """Whether a job that runs in the background is done within that time."""
        return self._worker.wait_for(self, seconds)

    def run(self) -> None:
        function, self._function = self._function, None  # which may hold large buffers
        assert function is not None
        try:
            self._value = function()
        except BaseException as error:
            self._error = error
            if not isinstance(error, Exception):  # Ctrl-C, in a thread that waits for a later job
                raise


class Worker:
    """Runs jobs one at a time, in order: in its thread, or in that of a caller who would wait for them anyway.

    `interrupt` must make a job that waits for another rank fail.
    """

    def __init__(self, name: str, interrupt: Callable[[], None]) -> None:
        self._name, self._interrupt = name, interrupt
        self._jobs: collections.deque[Job[object]] = collections.deque()
        self._changed = threading.Condition()
        self._busy = self._closed = False
        self._waiters = 0
        self._thread: threading.Thread | None = None
        _workers.add(self)

    def submit(self, function: Callable[[], T], background: bool = True) -> Job[T]:
        """Without `background`, the job may not start before its result is asked for."""
        job = Job(self, function)
        with self._changed:
            self._jobs.append(job)  # type: ignore[arg-type]
            if background:
                if self._thread is None:
                    self._thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
                    self._thread.start()
                self._changed.notify_all()
        return job

    def complete(self, job: Job[T]) -> None:
        while not job.done:
            with self._changed:
                self._waiters += 1
                self._changed.wait_for(lambda: job.done or not self._busy)
                self._waiters -= 1
                if job.done:
                    return
                self._busy = True
            self._run_next()

    def wait_for(self, job: Job[T], seconds: float) -> bool:
        with self._changed:
            self._waiters += 1
            try:
                return self._changed.wait_for(lambda: job.done, seconds)
            finally:
                self._waiters -= 1

    def close(self) -> None:
        with self._changed:
            self._closed, thread = True, self._thread
            unfinished = self._busy or bool(self._jobs)
            self._changed.notify_all()
        if thread is not None and thread is not threading.current_thread() and thread.is_alive():
            thread.join(0.5)
            if unfinished and thread.is_alive():
                self._interrupt()
                thread.join(_IDLE_SECONDS)
        self._interrupt = lambda: None  # a gloo group's threads poll for as long as anything refers to it

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or (self._jobs and not self._busy), _IDLE_SECONDS)
                if not self._jobs or (self._closed and self._busy):
                    self._thread = None
                    return
                if self._busy:
                    continue
                self._busy = True
            self._run_next()

    def _run_next(self) -> None:
        job = self._jobs.popleft()
        try:
            job.run()
        finally:
            with self._changed:
                job.done, self._busy = True, False
                if self._jobs or self._waiters:  # an idle thread is left to sleep
                    self._changed.notify_all()


_workers: weakref.WeakSet[Worker] = weakref.WeakSet()


@atexit.register
def _close_workers() -> None:
    """A thread that returns from gloo while the interpreter ends aborts the process."""
    for worker in list(_workers):
        worker.close()
