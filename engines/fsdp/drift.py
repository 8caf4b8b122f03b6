"""Notices a forward that changes its weights differently on each rank.

Each rank keeps its own rows of what it wrote, so no later comparison of the shards would show that.
"""

import warnings

import torch
from torch import Tensor

from shardwise.engines.collectives.lockstep import Lockstep
from shardwise.engines.fsdp.unit import Unit
from shardwise.engines.training.agreement import FIRST_STEPS, INTERVAL
from shardwise.engines.training.checksums import checksum

#: By a unit's index and a member's name, its checksum, or None if that differs between ranks.
_Sums = dict[tuple[int, str], int | None]


class ForwardDrift:
    """Looks at each unit's first forward, in the first steps and now and then."""

    def __init__(self, lockstep: Lockstep) -> None:
        self._lockstep, self._steps = lockstep, 0
        self._sums: dict[int, dict[str, Tensor]] = {}
        self._has_warned = False

    def record(self, unit: Unit) -> None:
        if self._is_due and unit.index not in self._sums:
            unsplit = (member for member in unit.members if member.split is None)
            self._sums[unit.index] = {member.name: checksum(member.whole) for member in unsplit}

    def before_update(self) -> None:
        """All ranks must call."""
        if self._is_due:
            held = {(index, name): one for index, sums in self._sums.items() for name, one in sums.items()}
            own = dict(zip(held, torch.stack([*held.values()]).tolist() if held else [], strict=True))
            merged = self._lockstep.reduce("comparing what forward did to the weights", own, _merge)
            if name := next((name for (_, name), one in merged.items() if one is None), None):
                self._has_warned = True
                warnings.warn(
                    f"The ranks' copies of '{name}' differ. Its forward changes it from each rank's own batch, and "
                    "each keeps only its own rows. Apply such a change after the step.",
                    stacklevel=1,
                )
        self._sums, self._steps = {}, self._steps + 1

    @property
    def _is_due(self) -> bool:
        is_time = self._steps < FIRST_STEPS or not self._steps % INTERVAL
        return is_time and self._lockstep.size > 1 and not self._has_warned


def _merge(lower: _Sums, upper: _Sums) -> _Sums:
    return lower | {key: one if lower.get(key, one) == one else None for key, one in upper.items()}
