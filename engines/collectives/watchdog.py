"""Turns a failed collective into an error that names the rank at fault, and frees the ranks that still wait."""

import atexit
import contextlib
import json
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
import torch.distributed as dist

from shardwise.engines.collectives.clock import Clock
from shardwise.engines.errors import PeerError, ShardwiseError

T = TypeVar("T")

CLOSED = "This engine is closed. Call release(model) before close() to keep a model."

_BEAT_SECONDS = 0.4
_STORE_SECONDS = 15 * _BEAT_SECONDS
_NAMED_RANKS = 16
_TIMED_OUT = re.compile(r"timed out|timing out|operation timeout", re.IGNORECASE)
_LOST_BY_NCCL = re.compile(r"ncclRemoteError|remote process exited|closed by remote peer", re.IGNORECASE)
_LOST = re.compile(r"timed out|timeout|connection|broken pipe|socket closed", re.IGNORECASE)


class Watchdog:
    """While this rank is blocked on the others, a thread counts up its key in the store.

    When a collective fails, the ranks whose counters stand still are the ones that never came: every healthy
    rank is blocked too. The first verdict is left in the store, where the blocked ranks find it and give up. A
    rank that is not blocked for long never touches the store.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        self.store, self._rank, self._size, self._timeout = store, rank, size, timeout
        #: Each makes all waits on one connection fail, here and on the other ranks. Any thread may call it.
        self.interrupts: list[Callable[[], object]] = []
        #: Called by the thread at every beat, with the store and whether this rank is blocked.
        self.inspections: list[Callable[[dist.Store, bool], object]] = []
        #: Why the ranks can no longer talk, once that is so.
        self.verdict: ShardwiseError | None = None
        #: Is told of each wait.
        self.clock = Clock(torch.device("cpu"))
        self._blocked_since: dict[int, float] = {}
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="shardwise-watchdog", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # a thread that returns from the store while Python ends aborts it

    @contextlib.contextmanager
    def waiting(self, activity: str) -> Iterator[None]:
        """Wrap a blocking call to torch.distributed, and nothing else."""
        thread = threading.get_ident()
        outermost = thread not in self._blocked_since
        if outermost:
            self._blocked_since[thread] = time.monotonic()
        try:
            with self.clock.span("waiting", activity):
                yield
        except ShardwiseError:
            raise
        except (RuntimeError, OSError) as error:
            if self.verdict is None:
                if not is_about_a_peer(error):
                    raise
                self._stop(self._inquire(error))
            raise self._error(activity, error) from error
        finally:
            if outermost:
                del self._blocked_since[thread]

    def abort(self, verdict: ShardwiseError) -> None:
        """End all traffic. Every rank's next wait raises `verdict`, or an earlier one."""
        if self.verdict is None:
            first = within(_STORE_SECONDS, lambda: self._publish(verdict))
            self._stop(first or verdict)

    def raise_if_aborted(self, activity: str) -> None:
        if self.verdict is not None:
            raise self._error(activity, None)

    def adopt_verdict(self) -> None:
        """Give up if another rank has."""
        if verdict := self._published():
            self._stop(verdict)

    def leave(self, cause: str) -> None:
        """Say why this rank ends, for the others to quote when they miss it."""
        within(_BEAT_SECONDS * 5, lambda: self.store.set(f"cause/{self._rank}", cause))

    def close(self) -> None:
        atexit.unregister(self.close)
        self._closed.set()
        if self._thread is not threading.current_thread():
            self._thread.join(5 * _BEAT_SECONDS)
        self.interrupts, self.inspections = [], []

    def _error(self, activity: str, cause: Exception | None) -> ShardwiseError:
        if not isinstance(self.verdict, PeerError):
            return ShardwiseError(str(self.verdict))
        # gloo's errors say no more than ours. NCCL's may name the link or the device at fault.
        quoted = isinstance(cause, dist.DistBackendError)
        return PeerError(
            f"{self.verdict} Rank {self._rank} was waiting in: {activity}. "
            "All ranks must call the engine's methods together, in the same order."
            + (f" The backend said: {' '.join(str(cause).split())}" if quoted else "")
        )

    def _stop(self, verdict: ShardwiseError) -> None:
        if self.verdict is None:
            self.verdict = verdict
            for interrupt in list(self.interrupts):
                interrupt()

    def _watch(self) -> None:
        while not self._closed.wait(_BEAT_SECONDS):
            since = min(self._blocked_since.copy().values(), default=None)
            blocked = since is not None and time.monotonic() - since > _BEAT_SECONDS
            try:
                if blocked:
                    self.store.add(f"beat/{self._rank}", 1)
                    self.adopt_verdict()
                for inspect in list(self.inspections) if self.verdict is None else ():
                    inspect(self.store, blocked)
            except (
                dist.DistNetworkError
            ):  # the store has ended with its process, and torch logs every attempt
                return
            except RuntimeError:
                continue

    def _inquire(self, error: Exception) -> ShardwiseError:
        timed_out = isinstance(error, TimeoutError) or bool(_TIMED_OUT.search(str(error)))
        found = within(_STORE_SECONDS, lambda: self._find_absent(timed_out))
        return found or self._blame("Rank 0" if self._has_frozen_the_store() else "Another rank", timed_out)

    def _has_frozen_the_store(self) -> bool:
        """Unless a launcher does, rank 0 serves it. One that has ended refuses at once, and proves nothing."""

        def ask() -> bool:
            with contextlib.suppress(RuntimeError):
                self.store.check(["verdict"])
            return True

        is_rank_zeros = self._rank > 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        return is_rank_zeros and not within(5 * _BEAT_SECONDS, ask)

    def _find_absent(self, timed_out: bool) -> ShardwiseError | None:
        if timed_out:  # gloo then hangs up on all, who would take this rank for one that left
            self.store.set("timed out", "")
        if self.store.add("inquiries", 1) > 1:  # one rank reads the counters for all
            for _ in range(10 * round(_STORE_SECONDS)):
                if verdict := self._published():
                    return verdict
                time.sleep(0.1)
            return None
        if verdict := self._published():
            return verdict
        absent = [rank for rank in range(self._size) if rank != self._rank]
        if len(absent) > 1:
            before = {rank: self.store.add(f"beat/{rank}", 0) for rank in absent}
            time.sleep(5 * _BEAT_SECONDS)
            absent = [rank for rank in absent if self.store.add(f"beat/{rank}", 0) == before[rank]]
        names = ("Rank " if len(absent) == 1 else "Ranks ") + ", ".join(map(str, absent[:_NAMED_RANKS]))
        names += f" and {len(absent) - _NAMED_RANKS} more" * (len(absent) > _NAMED_RANKS)
        verdict = self._blame(names if absent else "Another rank", self.store.check(["timed out"]))
        if key := next((f"cause/{rank}" for rank in absent if self.store.check([f"cause/{rank}"])), None):
            verdict = PeerError(f"{verdict} {self.store.get(key).decode()}")
        return self._publish(verdict)

    def _blame(self, who: str, timed_out: bool) -> PeerError:
        if timed_out:
            return PeerError(f"{who} stalled: no answer within timeout={self._timeout:g} seconds.")
        return PeerError(f"{who} left early, by an error, a signal or the end of its program.")

    def _publish(self, verdict: ShardwiseError) -> ShardwiseError | None:
        """The first verdict stands: later ones would also blame the ranks that left because of it."""
        self.store.compare_set("verdict", "", json.dumps([isinstance(verdict, PeerError), str(verdict)]))
        return self._published()

    def _published(self) -> ShardwiseError | None:
        if not self.store.check(["verdict"]):
            return None
        about_a_peer, text = json.loads(self.store.get("verdict"))
        return PeerError(text) if about_a_peer else ShardwiseError(text)


def is_about_a_peer(error: BaseException) -> bool:
    """Whether another rank's absence explains the error. Most of NCCL's and CUDA's are this rank's own."""
    text = str(error)
    if isinstance(error, dist.DistBackendError):
        return bool(_LOST_BY_NCCL.search(text) or _TIMED_OUT.search(text))
    if isinstance(error, TimeoutError | ConnectionError | dist.DistError):
        return True
    return "CUDA" not in text and "NCCL" not in text and bool(_LOST.search(text))


def polling_pause(ranks: int) -> float:
    """Seconds between two looks at the store, so that it can serve all ranks when all look."""
    return max(0.01, ranks / 4000)


def summary(error: BaseException) -> str:
    """The error's class and text, as one sentence."""
    text = " ".join(f"{type(error).__name__}: {error}".split())[:2000].removesuffix(":")
    return text if text.endswith(".") else f"{text}."


def within(seconds: float, *functions: Callable[[], T]) -> T | None:
    """Call all at once, and return the first result that comes in time. A store that is cut off never answers."""
    results: list[T] = []

    def call(function: Callable[[], T]) -> None:
        with contextlib.suppress(RuntimeError):
            results.append(function())

    threads = [threading.Thread(target=call, args=[function], daemon=True) for function in functions]
    deadline = time.monotonic() + seconds
    for thread in threads:
        try:
            thread.start()
        except RuntimeError:  # Python 3.12 starts none while it ends
            thread.run()
    for thread in filter(threading.Thread.is_alive, threads):
        thread.join(max(deadline - time.monotonic(), 0))
    return results[0] if results else None
