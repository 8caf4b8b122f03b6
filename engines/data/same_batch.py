"""Ranks that split one model must get one batch. With different ones they would train on nonsense."""

from typing import Any

from torch import Tensor

from shardwise.engines import compat
from shardwise.engines.collectives.lockstep import Lockstep, digest
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.sharding.shards import as_bytes

# Reading a batch waits for the device, and a loader that is wrong is wrong from the start.
_CHECKED_BATCHES = 3


def fingerprint(batch: Any) -> bytes:
    leaves = compat.tree_leaves(dict(batch) if hasattr(batch, "keys") else batch)
    tensors = [as_bytes(leaf.to_dense().cpu()) for leaf in leaves if isinstance(leaf, Tensor)]
    plain = repr([leaf for leaf in leaves if isinstance(leaf, str | int | float | bytes)]).encode()
    return digest(plain + b"".join(tensor.numpy().tobytes() for tensor in tensors))


class SameBatch:
    def __init__(self, lockstep: Lockstep, data_rank: int) -> None:
        self._lockstep, self._data_rank, self._checked = lockstep, data_rank, 0

    def check(self, batch: Any) -> None:
        if self._checked >= _CHECKED_BATCHES:
            return
        self._checked += 1
        first: dict[int, tuple[int, bytes]] = {}
        seen = self._lockstep.gather("comparing batches", (self._data_rank, fingerprint(batch)))
        for rank, (data_rank, mark) in enumerate(seen):
            other, expected = first.setdefault(data_rank, (rank, mark))
            if mark != expected:
                raise ShardwiseError(
                    f"Ranks {other} and {rank} hold parts of one model but were given different batches. Use "
                    "engine.prepare_loader, or shard by engine.data_rank, and seed augmentations by it too."
                )
