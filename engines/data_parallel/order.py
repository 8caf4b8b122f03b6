"""Makes all ranks start the same collective, or finds out that they did not.

By default the ranks must run the same units, and only note what they do. The notes are compared with the next
message that is sent anyway.

With `find_unused_parameters`, a rank asks before each collective. One message tells all the first of the ranks'
requests, and all carry that out: those that did not ask for it add their shards to a gather, and zeros to a
reduction. A rank with nothing left to ask for goes on serving until the others are as far as it is.
"""

import enum
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from shardwise.engines import compat
from shardwise.engines.collectives.lockstep import Lockstep

if TYPE_CHECKING:
    from shardwise.engines.data_parallel.gatherer import Unit

_ACTIVITY = "fsdp unit"
_REMEDY = (
    "Under 'fsdp' they must also run the same units in the same order. If they do not, set "
    "find_unused_parameters=True, or use the option 'wrap' to put what only some run inside a unit that all run."
)


class Phase(enum.IntEnum):
    """Earlier ones are served first, so no gradient reaches a rank that has yet to call `zero_grad`."""

    FORWARD = 0
    AFTER_FORWARD = 1
    BACKWARD = 2
    AFTER_BACKWARD = 3
    DONE = 4


class Action(enum.IntEnum):
    GATHER = 0
    READ = 1
    REDUCE = 2
    WAIT = 3


class Request(NamedTuple):
    phase: int
    #: The unit's index, negated in backward: a rank that skipped a unit waits, and shares the next gather.
    place: int
    action: int
    #: Which parameter to read.
    shard: int = 0
    #: A bit for each parameter to reduce.
    bits: int = 0

    @classmethod
    def of(cls, phase: Phase, unit: "Unit", action: Action, shard: int = 0, bits: int = 0) -> "Request":
        place = -unit.index if phase is Phase.BACKWARD else unit.index
        return cls(int(phase), place, int(action), shard, bits)


class SameOrder:
    def __init__(self, lockstep: Lockstep) -> None:
        self._lockstep = lockstep
        lockstep.log.remedies[_ACTIVITY] = _REMEDY

    def before_message(self) -> None:
        """Before each message of the lockstep."""

    def gather(self, unit: "Unit") -> None:
        self._lockstep.note(f"{_named(unit)}: gathering")

    def read(self, unit: "Unit", shard: int) -> None:
        """A message, since no other may follow before the values are used."""
        self._lockstep.barrier(f"{_named(unit)}: reading '{unit.shards[shard].name}'")

    def reduce(self, unit: "Unit", bits: int) -> int:
        """Returns the parameters that any rank has a gradient for."""
        names = [shard.name for shard in unit.shards]

        def explain(rank: int, ours: bytes, other: int, theirs: bytes) -> str:
            difference = int.from_bytes(ours) ^ int.from_bytes(theirs)
            at = (difference & -difference).bit_length() - 1
            user, idler = (rank, other) if int.from_bytes(ours) >> at & 1 else (other, rank)
            return (
                f"'{names[at]}' got a gradient on rank {user} and none on rank {idler}. "
                "Set find_unused_parameters=True, if requires_grad is the same on both."
            )

        self._lockstep.note(f"{_named(unit)}: reducing", bits.to_bytes(len(names) // 8 + 1), explain)
        return bits

    def after_forward(self, *, is_root: bool, recorded: bool) -> None:
        """Without a backward to come, nothing else would check the gathers before the output is used."""
        if not recorded:
            self._lockstep.barrier("the end of forward")

    def after_backward(self, *, is_engines: bool, trains: bool) -> None:
        """The engine's own ends with a message. Another needs one, to learn whether it raised on some rank."""
        if not is_engines:
            self._lockstep.barrier("the end of backward")

    def meet(self) -> None:
        """Before a collective that a layer makes by itself, in forward or backward."""


class AnyOrder(SameOrder):
    """`serve` carries out another rank's request, and `settle` finishes what that has left running."""

    def __init__(
        self, lockstep: Lockstep, serve: Callable[[Request], None], settle: Callable[[], None]
    ) -> None:
        self._lockstep, self._serve, self._settle = lockstep, serve, settle

    def before_message(self) -> None:
        self._wait(Phase.DONE)

    def gather(self, unit: "Unit") -> None:
        self._ask(Request.of(_phase(), unit, Action.GATHER))

    def read(self, unit: "Unit", shard: int) -> None:
        self._ask(Request.of(_phase(), unit, Action.READ, shard))

    def reduce(self, unit: "Unit", bits: int) -> int:
        return bits and self._ask(Request.of(Phase.BACKWARD, unit, Action.REDUCE, bits=bits)).bits

    def after_forward(self, *, is_root: bool, recorded: bool) -> None:
        """The user's next call may be a collective of their own, in which this rank would serve nobody."""
        if is_root:
            self._wait(Phase.AFTER_FORWARD)

    def after_backward(self, *, is_engines: bool, trains: bool) -> None:
        self._wait(Phase.AFTER_BACKWARD if trains else Phase.AFTER_FORWARD)

    def meet(self) -> None:
        self._wait(Phase.AFTER_BACKWARD if compat.in_backward() else Phase.AFTER_FORWARD)

    def _wait(self, phase: Phase) -> None:
        self._ask(Request(int(phase), 0, int(Action.WAIT)))
        self._settle()

    def _ask(self, request: Request) -> Request:
        while (first := self._lockstep.poll("fsdp: choosing the next unit", request, _first))[:4] != request[
            :4
        ]:
            if first.action != Action.WAIT:
                self._serve(first)
        return first


def _named(unit: "Unit") -> str:
    return f"{getattr(unit, 'activity', _ACTIVITY)} '{unit.name}'"


def _phase() -> Phase:
    """A derivative by the inputs is a part of computing the loss, which only some ranks may take."""
    return Phase.BACKWARD if compat.in_backward() and compat.reaches_all_leaves() else Phase.FORWARD


def _first(one: Request, other: Request) -> Request:
    return one._replace(bits=one.bits | other.bits) if one[:4] == other[:4] else min(one, other)
