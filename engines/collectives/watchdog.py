"""Turns a failed collective into an error that names the rank at fault."""

import contextlib
import threading
import time
from collections.abc import Iterator

import torch.distributed as dist

from shardwise.engines.errors import PeerError, ShardwiseError

_BEAT_SECONDS = 0.4


class Watchdog:
    """While this rank is blocked on the others, a thread counts up its key in the store.

    When a collective fails, the ranks whose counters stand still are the ones that never came: every healthy
    rank is blocked too. A rank that is not blocked for long never touches the store.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout
        self._blocked_since: float | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._beat, name="shardwise-watchdog", daemon=True).start()

    @contextlib.contextmanager
    def waiting(self, activity: str) -> Iterator[None]:
        """Wrap a blocking call to torch.distributed, and nothing else."""
        outer, started = self._blocked_since, time.monotonic()
        self._blocked_since = started
        try:
            yield
        except ShardwiseError:
            raise
        except (RuntimeError, OSError) as error:
            if not _is_about_a_peer(error):
                raise
            raise PeerError(self._explain(activity, error)) from None
        finally:
            self._blocked_since = outer

    def close(self) -> None:
        self._closed.set()

    def _beat(self) -> None:
        while not self._closed.wait(_BEAT_SECONDS):
            since = self._blocked_since
            if since is not None and time.monotonic() - since > _BEAT_SECONDS:
                with contextlib.suppress(RuntimeError):  # the store's host may be the rank that died
                    self._store.add(f"beat/{self._rank}", 1)

    def _explain(self, activity: str, error: Exception) -> str:
        timed_out = isinstance(error, TimeoutError) or "timed out" in str(error).lower()
        verdict = [self._verdict("Another rank", timed_out)]
        # In a thread, because the store never answers if its host is the stalled rank.
        inquiry = threading.Thread(target=lambda: verdict.append(self._inquire(timed_out)), daemon=True)
        inquiry.start()
        inquiry.join(15 * _BEAT_SECONDS)
        return (
            f"{verdict[-1] or verdict[0]} Rank {self._rank} was waiting in: {activity}. "
            "All ranks must call the engine's methods together, in the same order."
        )

    def _inquire(self, timed_out: bool) -> str:
        others = [rank for rank in range(self._size) if rank != self._rank]
        try:
            if not self._store.check(["verdict"]):
                if len(others) > 1:
                    before = {rank: self._store.add(f"beat/{rank}", 0) for rank in others}
                    time.sleep(5 * _BEAT_SECONDS)
                    others = [rank for rank in others if self._store.add(f"beat/{rank}", 0) == before[rank]]
                if not others:
                    return ""
                names = ("Rank " if len(others) == 1 else "Ranks ") + ", ".join(map(str, others))
                # The first verdict stands: later ones would also blame the witnesses that have left.
                self._store.compare_set("verdict", "", self._verdict(names, timed_out))
            return self._store.get("verdict").decode()
        except RuntimeError:
            return ""

    def _verdict(self, who: str, timed_out: bool) -> str:
        if timed_out:
            return f"{who} stalled: no answer within timeout={self._timeout:g} seconds."
        return f"{who} left early, by an error, a signal or the end of its program."


def _is_about_a_peer(error: Exception) -> bool:
    if isinstance(error, TimeoutError | ConnectionError | dist.DistError):
        return True
    return any(sign in str(error).lower() for sign in ("timed out", "timeout", "connection", "broken pipe"))
