"""After an error: finds out whether every rank has one, and so whether they can still act together.

The other ranks may be blocked in a collective that this one will never join, so it asks through the store,
with a deadline, and sends no message until all are known to be listening.
"""

import contextlib
import threading
import time
import traceback
import uuid

import torch.distributed as dist

from shardwise.engines import Engine
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.hosting import default_store
from shardwise.engines.ranks.preemption import Preempted

#: How long a rank that has failed waits for the others to fail too.
_GRACE_SECONDS = 5.0


class Failures:
    """All ranks must make it together, when a run starts."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._run = engine.broadcast(uuid.uuid4().hex, label="starting a run")

    def is_shared(self, error: BaseException) -> bool:
        """Whether all ranks have failed and are in step. `error` gets an earlier cause as a note."""
        engine = self._engine
        if engine.world_size == 1 or isinstance(error, Preempted):
            return True
        if isinstance(error, KeyboardInterrupt) or not dist.is_initialized():
            return False
        verdict: list[bool] = []
        # In a thread, because the store never answers if its host is a stalled rank.
        inquiry = threading.Thread(target=self._inquire, args=(error, verdict), daemon=True)
        inquiry.start()
        inquiry.join(_GRACE_SECONDS + 3)
        if verdict != [True]:
            return False
        try:
            engine.barrier(label="recovering from an error")
        except ShardwiseError:  # some failed in the middle of a collective
            return False
        return True

    def abandon(self, error: BaseException) -> None:
        """End the engine without waiting for other ranks. Those that wait for this one fail at once."""
        self._engine.__exit__(type(error), error, error.__traceback__)

    def _inquire(self, error: BaseException, verdict: list[bool]) -> None:
        engine, deadline = self._engine, time.monotonic() + _GRACE_SECONDS
        summary = "".join(traceback.format_exception_only(error)).rstrip()
        own = f"Rank {engine.rank} failed first:\n{''.join(traceback.format_exception(error)).rstrip()}"
        with contextlib.suppress(RuntimeError):  # the store's host may be the rank that has ended
            store = dist.PrefixStore(f"shardwise/failure/{self._run}", default_store())
            first = store.compare_set("first", "", own).decode()
            if not first.endswith(summary):
                error.add_note(f"\n{first}")
            failed = store.add("failed", 1)
            while failed < engine.world_size and time.monotonic() < deadline and not store.check(["verdict"]):
                time.sleep(0.02)
                failed = store.add("failed", 0)
            # The first verdict stands, so that no rank waits for one that has given up.
            found = "all" if failed == engine.world_size else "some"
            verdict.append(store.compare_set("verdict", "", found) == b"all")
