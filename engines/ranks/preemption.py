"""The signals that ask a job to stop, and how all ranks come to stop at one step.

A signal reaches ranks at different moments, or only one of them, and its handler runs in the middle of anything.
So a handler only takes note. Between two steps the ranks share their notes, and then save and leave together.
"""

import contextlib
import functools
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

#: A scheduler's stop and its warning, a closed terminal, and Ctrl-C. Windows has only two of them.
SIGNALS = [
    getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGHUP", "SIGINT") if hasattr(signal, name)
]

#: The handlers that each open `handling` has replaced.
_replaced: list[dict[int, Any]] = []


class Preempted(SystemExit):
    """All ranks have stopped at one step for `signal`. Uncaught, it exits with 128 plus that number."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.signal = signal.Signals(number)

    def __reduce__(self) -> tuple[Any, ...]:
        return Preempted, (self.signal,)


class Preemption:
    """Inside this block SIGTERM, SIGUSR1, SIGHUP and the first Ctrl-C are noted, for `agree` to find.

    A signal that the program ignores stays ignored. One that it handles stays its own, except for SIGTERM,
    which both hear. Of nested blocks only the outermost hears anything. A signal that comes after the last
    `agree` takes its usual course when the block ends.

    Forked loader workers leave these signals to their rank.
    """

    _outermost: "Preemption | None" = None

    def __init__(self) -> None:
        #: The signal that has reached this rank, or 0.
        self.noted = 0
        #: The signal for which all ranks stop, or 0.
        self.agreed = 0
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        end_with_torchrun()
        if Preemption._outermost is None:
            self._before = self._stack.enter_context(handling(self._note))
            Preemption._outermost = self
            self._stack.callback(setattr, Preemption, "_outermost", None)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._stack.close()
        if kind is None and self.noted and not self.agreed and not self._is_heard_by_the_program(self.noted):
            signal.raise_signal(self.noted)

    def agree(self, engine: Any) -> int:
        """All ranks must call, between two steps. It costs one small message.

        Args:
            engine: The engine whose ranks are to agree.

        Returns:
            On all ranks, the signal that any has noted, or 0.
        """
        return self.follow(engine.parallelism.world.lockstep.reduce("asking for a signal", self.noted, max))

    def follow(self, highest: int) -> int:
        """As `agree`, for a host that has sent the ranks' `noted` along with a message of its own."""
        self.agreed = self.agreed or highest
        if self.agreed:
            _mute_dead_outputs()
        return self.agreed

    def exit_if_agreed(self) -> None:
        """Call it once the ranks have saved.

        Raises:
            Preempted: They have agreed to stop.
        """
        if self.agreed:
            raise Preempted(self.agreed)

    def dismiss(self) -> None:
        """The work is done, so whatever signal has come has nothing left to stop."""
        self.noted = self.agreed = 0

    def _note(self, number: int, frame: object) -> None:
        self.noted = self.noted or number
        _mute_dead_outputs()
        if number == signal.SIGINT:
            signal.signal(number, self._before[number])
            if os.environ.get("LOCAL_RANK", "0") == "0":
                with contextlib.suppress(OSError):  # not `print`, which this may have interrupted
                    os.write(2, b"\nStopping after this step. Press Ctrl-C again to end at once.\n")
        elif self._is_heard_by_the_program(number):
            self._before[number](number, frame)

    def _is_heard_by_the_program(self, number: int) -> bool:
        return number == signal.SIGTERM and callable(self._before.get(number))


@contextlib.contextmanager
def handling(
    handler: Callable[[int, Any], object], numbers: Iterable[int] = SIGNALS
) -> Iterator[dict[int, Any]]:
    """Give `handler` SIGTERM, and the other signals for which the program has no use. Yields what they had."""
    before: dict[int, Any] = {}
    if threading.current_thread() is threading.main_thread():  # only that one may set handlers
        for number in numbers:
            present = signal.getsignal(number)
            if number == signal.SIGTERM or present in (signal.SIG_DFL, signal.default_int_handler):
                before[number] = signal.SIG_DFL if present is None else present
                signal.signal(number, handler)
    _replaced.append(before)
    try:
        yield before
    finally:
        _replaced[:] = [one for one in _replaced if one is not before]
        _restore(before)


def end_with_torchrun() -> None:
    """Send this rank SIGTERM when its torchrun dies, as that does of SIGUSR1 or SIGKILL without a word."""
    if job := os.environ.get("TORCHELASTIC_RUN_ID"):
        _watch_launcher(os.getpid(), job)


@functools.cache
def _watch_launcher(rank: int, job: str) -> None:
    import psutil  # type: ignore[import-untyped, unused-ignore]

    def watch() -> None:
        with contextlib.suppress(psutil.AccessDenied, psutil.NoSuchProcess, StopIteration):
            # A shell may stand between the two.
            parents = psutil.Process().parents()
            launcher = next(one for one in parents if one.environ().get("TORCHELASTIC_RUN_ID") != job)
            with contextlib.suppress(psutil.NoSuchProcess):
                while launcher.is_running() and launcher.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.5)
            os.kill(rank, signal.SIGTERM)

    threading.Thread(target=watch, name="shardwise-launcher-watch", daemon=True).start()


def leave_signals_to_the_parent() -> None:
    """For a loader's worker, which schedulers and terminals signal too. Its death would fail the rank unsaved."""
    for number in set(SIGNALS) - {signal.SIGTERM}:
        signal.signal(number, signal.SIG_IGN)
    if sys.platform != "linux":
        return
    parent = os.getppid()

    def obey_only_the_parent() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
            pass
        os._exit(0)

    # Blocked, because torch gives each worker a handler of its own.
    if signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]):
        threading.Thread(target=obey_only_the_parent, daemon=True).start()


def _restore(handlers: dict[int, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, handler)


def _after_fork() -> None:
    if Preemption._outermost is not None:
        leave_signals_to_the_parent()
        return
    while _replaced:  # a launcher's, whose child is a rank
        _restore(_replaced.pop())


def _mute_dead_outputs() -> None:
    """The signal may have taken the terminal or `tee` with it, and a failed `print` would prevent the save."""
    if hasattr(select, "poll"):
        poll = select.poll()
        for descriptor in (1, 2):
            poll.register(descriptor, select.POLLERR | select.POLLHUP)
        for descriptor, _ in poll.poll(0):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
