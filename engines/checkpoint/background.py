"""Finishes a save in a thread while training goes on, and sees to it that no failure goes unheard."""

import concurrent.futures.thread  # noqa: F401  (its exit hook must be registered before ours)
import contextlib
import functools
import multiprocessing
import os
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any

from shardwise.engines.errors import CheckpointError


class BackgroundSave:
    """What `engine.save(..., background=True)` returns."""

    def __init__(self, finish: Callable[[], None], *, path: str = "a checkpoint") -> None:
        self._failure: Exception | None = None
        self._path, self._process = path, os.getpid()
        self._thread = threading.Thread(target=self._run, args=(finish,), name="shardwise-save")
        _unheard.append(self)
        _wait_at_exit()
        self._thread.start()

    def done(self) -> bool:
        """Look without waiting.

        Returns:
            Whether `wait` would return or raise at once.
        """
        return not self._thread.is_alive()

    def wait(self) -> None:
        """Return when the checkpoint is durable. Needs no other rank.

        Raises:
            CheckpointError: The save has failed. It is raised once.
        """
        self._thread.join()
        if self in _unheard:
            _unheard.remove(self)
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def _run(self, finish: Callable[[], None]) -> None:
        try:
            finish()
        except Exception as error:
            self._failure = error
            if not isinstance(error, CheckpointError):  # which names the path already
                error.add_note(f"This happened while saving {self._path} in the background.")
            # The next save may be hours away.
            warnings.warn(f"The background save of {self._path} has failed. {error}", stacklevel=1)


#: The saves that nobody has waited for, whether or not their engine still exists.
_unheard: list[BackgroundSave] = []


def wait_for_all() -> None:
    """Wait for every background save of this process, and raise if one has failed that nobody waited for."""
    own = [save for save in _unheard if save._process == os.getpid()]
    for save in own:
        save._thread.join()
    for save in own:
        save.wait()


class _FailsToFlush:
    """Python ends with status 120 if its last flush of stderr fails. Unlike `os._exit`, that skips no cleanup."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        self._stream.flush()
        if sys.is_finalizing():
            raise OSError("A background save has failed.")


def _at_exit() -> None:
    failures = []
    while any(save._process == os.getpid() for save in _unheard):
        try:
            wait_for_all()
        except Exception as error:
            failures.append(error)
    for failure in failures:
        message = " ".join([str(failure), *getattr(failure, "__notes__", [])])
        print(f"The program fails, because a background save did. {message}", file=sys.stderr, flush=True)
    if failures and multiprocessing.parent_process() is not None:
        sys.exit(1)  # such a process may end without that flush, and takes its status from here
    if failures:
        sys.stderr = _FailsToFlush(sys.stderr)


@functools.cache
def _wait_at_exit() -> None:
    # `atexit` comes too late: by then no executor takes work, which a store's driver needs to look up a name. And
    # the children of multiprocessing never run it.
    with contextlib.suppress(RuntimeError):  # Python is ending already
        threading._register_atexit(_at_exit)  # type: ignore[attr-defined]
