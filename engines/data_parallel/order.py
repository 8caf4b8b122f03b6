"""Makes all ranks start the same collective, or finds out that they did not.

By default the ranks must run the same units, and only note what they do. The notes are compared with the next
message that is sent anyway.

With `find_unused_parameters`, a rank asks before each collective. One message tells all the first of the ranks'
requests, and all carry that out: those that did not ask for it add their shards to a gather, and zeros to a
reduction. A rank with nothing left to ask for goes on serving until the others are as far as it is.

Once two passes in a row have made the same requests, those are the plan of the next pass that starts alike. All ranks
then carry out the whole plan without asking, and whatever it lacks is asked for afterwards. So a wrong plan costs
traffic, never correctness.
"""

import collections
import enum
import itertools
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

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

    def abandon(self) -> None:
        """After an error."""


class Server(Protocol):
    """What carries requests out."""

    @property
    def reduces(self) -> bool:
        """Whether this rank's backward would."""

    def serve(self, request: Request) -> None:
        """Another rank's."""

    def settle(self) -> None:
        """Finish what serving has left running."""

    def before_planned_reductions(self) -> None:
        """Note what `take_back` would go back to."""

    def take_back(self, place: int, bits: int) -> None:
        """These parameters were reduced, though no rank had a gradient for them."""


class AnyOrder(SameOrder):
    def __init__(self, lockstep: Lockstep, server: Server) -> None:
        self._lockstep, self._server = lockstep, server
        self.abandon()

    def abandon(self) -> None:
        #: By how a pass starts, the requests of the last such pass, and whether the one before made the same.
        self._passes: dict[Any, tuple[list[Request], bool]] = {}
        #: Changes with them, so that ranks which remember different passes follow no plan.
        self._digest = 0
        self._key: Any = None
        self._running: list[Request] = []
        self._plan: collections.deque[Request] = collections.deque()
        #: For each planned request so far, a mask of what this rank had asked for.
        self._wanted: list[int] = []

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
        self._server.settle()

    def _ask(self, request: Request) -> Request:
        """Returns it with what the other ranks add, once all are about to carry it out."""
        try:
            while not (found := self._follow_plan(request)):
                if (first := self._poll(request))[:4] == request[:4]:
                    return first
                if first.action != Action.WAIT:
                    self._server.serve(first)
        except BaseException:
            self.abandon()
            raise
        return found

    def _follow_plan(self, request: Request) -> Request | None:
        while self._plan:
            self._running.append(planned := self._plan.popleft())
            is_asked = planned[:4] == request[:4] and not request.bits & ~planned.bits
            self._wanted.append((request.bits or 1) * is_asked)
            if is_asked:
                return planned
            self._server.serve(planned)
        return None

    def _poll(self, request: Request) -> Request:
        mine = _Poll(request, hash((self._digest, self._server.reduces)), self._wanted)
        first, digest, wanted = self._lockstep.poll("fsdp: choosing the next unit", mine, _Poll.merge)
        if self._wanted:
            self._drop_unwanted(wanted)
        if self._key is not None and first.phase != self._key[0]:
            self._end_pass()
        if first.action != Action.WAIT:
            if self._key is None:
                self._start_pass(first, is_agreed=digest is not None)
            self._running.append(first)
        return first

    def _start_pass(self, first: Request, *, is_agreed: bool) -> None:
        if not is_agreed:
            self._passes, self._digest = {}, 0
        self._key = *first, self._server.reduces and is_agreed
        requests, is_steady = self._passes.get(self._key, ([], False))
        self._plan.extend(requests[1:] if is_steady else ())
        if self._plan and first.phase == Phase.BACKWARD:
            self._server.before_planned_reductions()

    def _end_pass(self) -> None:
        key, requests, self._key, self._running = self._key, self._running, None, []
        known = requests, self._passes.get(key, ([], False))[0] == requests
        if self._passes.get(key) != known:
            self._passes[key], self._digest = known, hash((self._digest, key, *requests))

    def _drop_unwanted(self, wanted: list[int]) -> None:
        """Make the pass what the ranks would have asked for."""
        planned, self._running, self._wanted = self._running[1:], self._running[:1], []
        idle: dict[int, int] = collections.defaultdict(int)
        for request, bits in zip(planned, wanted, strict=True):
            idle[request.place] |= request.bits
            if bits:
                self._running.append(request._replace(bits=request.bits and bits))
        for request in self._running:
            idle[request.place] &= ~request.bits
        for place, bits in idle.items():
            if bits:
                self._server.take_back(place, bits)


class _Poll(NamedTuple):
    first: Request
    #: None unless all ranks have the same.
    digest: int | None
    wanted: list[int]

    def merge(self, other: "_Poll") -> "_Poll":
        one, two = self.first, other.first
        first = one._replace(bits=one.bits | two.bits) if one[:4] == two[:4] else min(one, two)
        wanted = [a | b for a, b in itertools.zip_longest(self.wanted, other.wanted, fillvalue=0)]
        return _Poll(first, self.digest if self.digest == other.digest else None, wanted)


def _named(unit: "Unit") -> str:
    return f"{getattr(unit, 'activity', _ACTIVITY)} '{unit.name}'"


def _phase() -> Phase:
    """A derivative by the inputs is a part of computing the loss, which only some ranks may take."""
    return Phase.BACKWARD if compat.in_backward() and compat.reaches_all_leaves() else Phase.FORWARD
