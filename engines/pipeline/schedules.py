"""The order in which one rank runs its stages on the microbatches."""

import functools
from typing import Literal, NamedTuple

from shardwise.engines import compat
from shardwise.engines.pipeline.options import Schedule


class Action(NamedTuple):
    #: F is forward and B backward. I and W are the halves of B: for the inputs, then for the weights.
    kind: Literal["F", "B", "I", "W"]
    stage: int
    microbatch: int


@functools.cache
def order(schedule: Schedule, rank: int, ranks: int, rounds: int, microbatches: int) -> list[Action]:
    """Stage s lives on rank `s % ranks`."""
    if schedule in ("interleaved", "zero_bubble"):
        # torch's orders need whole rounds of microbatches. Leaving some out afterwards keeps them valid.
        padded = -(-microbatches // ranks) * ranks
        actions = compat.pipeline_order(schedule == "zero_bubble", rank, ranks, rounds, padded)
        return [Action(*action) for action in actions if action[2] < microbatches]
    ahead = microbatches if schedule == "gpipe" else min(ranks - 1 - rank, microbatches)
    actions = []
    for index in range(microbatches + ahead):
        actions += [Action("F", rank, index)] * (index < microbatches)
        actions += [Action("B", rank, index - ahead)] * (index >= ahead)
    return actions


def forward_order(rank: int, ranks: int, rounds: int, microbatches: int) -> list[Action]:
    return [
        Action("F", stage, index)
        for stage in range(rank, ranks * rounds, ranks)
        for index in range(microbatches)
    ]
