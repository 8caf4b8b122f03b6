"""Ranks that split one model must get one batch. With different ones they would train on nonsense."""

from typing import Any

from shardwise.engines.collectives.lockstep import Lockstep
from shardwise.engines.data.fingerprints import fingerprint
from shardwise.engines.errors import ShardwiseError

# Reading a batch waits for the device, and a loader that is wrong is wrong from the start.
_CHECKED_BATCHES = 3


class SameBatch:
    def __init__(self, lockstep: Lockstep, data_rank: int) -> None:
        self._lockstep, self._data_rank, self._checked = lockstep, data_rank, 0

    def check(self, batch: Any) -> None:
        if self._checked >= _CHECKED_BATCHES:
            return
        self._checked += 1
        first: dict[int, tuple[int, bytes | None]] = {}
        seen = self._lockstep.gather("comparing batches", (self._data_rank, fingerprint(batch)))
        for rank, (data_rank, mark) in enumerate(seen):
            other, expected = first.setdefault(data_rank, (rank, mark))
            if mark != expected:
                raise ShardwiseError(
                    f"Ranks {other} and {rank} hold parts of one model but were given different batches. Use "
                    "engine.prepare_loader, or shard by engine.data_rank, and seed augmentations by it too."
                )
