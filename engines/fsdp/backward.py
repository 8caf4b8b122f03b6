"""Has each unit gathered for its backward, and its gradients reduced after.

Backward enters a call of a unit at the autograd nodes of its outputs, and always runs the latest node that is
ready. So when it enters one call, it is through with every call that began after that one ended: those units are
freed, and their gradients reduced.
"""

import contextlib
import dataclasses
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from shardwise.engines import compat
from shardwise.engines.compat import fsdp as internals
from shardwise.engines.data_parallel.options import FullyShardedOptions
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.fsdp.collectives import UnitCollectives
from shardwise.engines.fsdp.member import Member
from shardwise.engines.fsdp.residency import Residency
from shardwise.engines.fsdp.unit import Unit
from shardwise.engines.modules import heap
from shardwise.engines.ranks.world import World
from shardwise.engines.sharding.on_demand import expire_views

#: How torch says that a tensor's storage is empty.
_READ_WHILE_FREED = ("storage of size 0", "data is not allocated yet")


@dataclasses.dataclass(eq=False, slots=True)
class Call:
    """One forward of a unit. `started` and `ended` order it among the others."""

    unit: Unit
    started: int
    first_node: int
    ended: int = 0
    #: The call that ended before it, whose backward comes next.
    previous: "Call | None" = None
    #: Whether it computed more after its outputs, such as a loss that it left in an attribute.
    has_tail: bool = False


class Backward:
    def __init__(
        self, collectives: UnitCollectives, residency: Residency, options: FullyShardedOptions, world: World
    ) -> None:
        self._collectives, self._residency, self._world = collectives, residency, world
        # A transport that keeps this thread busy gains nothing from an early start, and would hold two units.
        self._overlaps = collectives.traffic.shards.buffers_in_flight > 1
        self._prefetches = options.backward_prefetch and self._overlaps
        #: The last call that has ended since the last backward.
        self.latest: Call | None = None
        #: Set by a backward that the engine did not run.
        self.was_plain = False
        #: The ids of the running backwards: more than one inside a reentrant checkpoint.
        self._running: set[int] = set()
        #: The calls that backward is in, each with the id of that backward.
        self._entered: dict[Call, int] = {}
        self._with_gradients: set[Unit] = set()
        self._sync, self._is_engines = True, False
        #: Whether it makes gradients of parameters.
        self._trains = False
        #: A unit that has got gradients in the last backward.
        self._reached: Unit | None = None
        #: After a failure, the members that were given a NaN gradient, which is gone if the user has zeroed it.
        self._marked: list[Member] | None = None

    def watch(self, unit: Unit) -> None:
        notify = functools.partial(_notify, weakref.WeakMethod(self._on_gradient), unit.index)
        for at, member in enumerate(unit.members):
            divert = functools.partial(_notify, weakref.WeakMethod(self._on_stray_gradient), (unit.index, at))
            _after_accumulation(member.whole, notify)
            _after_accumulation(member.parameter, divert)

    @contextlib.contextmanager
    def of_the_engine(self) -> Iterator[None]:
        """Around a backward, so that a rank takes part even if it reaches no unit. Call `abandon` if it raises."""
        self._is_engines, self._reached = True, None
        try:
            yield
            self._collectives.turns.after_backward(is_engines=True)
        except RuntimeError as error:
            if not any(words in str(error) for words in _READ_WHILE_FREED):
                raise
            raise ShardwiseError(
                "Backward reached a unit that was not gathered, through a tensor that the unit did not return. "
                "Return that tensor from the unit's forward, or set sharding='grad_op'."
            ) from error
        finally:
            self._is_engines = False

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        outer, self._sync = self._sync, False
        try:
            yield
        finally:
            self._sync = outer

    def join(self) -> None:
        """From inside a backward, whose end is then seen too."""
        if (backward := internals.backward_id()) not in self._running:
            if not self._running:
                self._trains = internals.reaches_all_leaves()
            self._running.add(backward)
            end = functools.partial(self._end, backward, create_graph=torch.is_grad_enabled())
            compat.after_backward(end, functools.partial(self._fail, backward))

    def enter(self, call: Call, _: object = None) -> None:
        """Before an autograd node of the call runs."""
        self.join()
        self._leave([other for other in self._entered if other.started > call.ended])
        self._enter_once(call)
        if call.previous is not None and call.previous.has_tail:
            self._enter_once(call.previous)
        elif call.previous is not None and self._prefetches:
            self._residency.prefetch(call.previous.unit)
        if not self._overlaps:
            self._collectives.advance_reductions()

    def flush(self, activity: str) -> None:
        """Reduce what `no_sync` left, or what the user assigned. All ranks must call."""
        self.forget_failed()
        self._refuse_lost_gradients(activity)
        waiting = dict(self._collectives.accumulated)  # no hook waits for these gradients
        for unit in reversed(self._collectives.units.values()):
            if any(member.has_deferred for member in unit.members):
                self._collectives.reduce(unit)
        self._collectives.finish_reductions()
        self._collectives.accumulated = waiting

    def run_accumulation_hooks(self) -> None:
        """Those of `register_post_accumulate_grad_hook`, once `grad` is what one process would have."""
        members, self._collectives.accumulated = self._collectives.accumulated, {}
        with torch.no_grad():
            for member in members:
                for hook in list(member.accumulation_hooks.values()):
                    hook(member.parameter)

    def forget_failed(self) -> None:
        """In case autograd's own thread has yet to report the failure."""
        if self._running and not compat.in_backward():
            self.abandon(mark=False)

    def abandon(self, *, mark: bool = True) -> None:
        """After an error in backward on any rank. What was on its way is lost, so the user must zero the rest."""
        self._running.clear()
        while self._entered:
            self._entered.popitem()[0].unit.leave()
        for member in itertools.chain.from_iterable(u.members for u in self._collectives.units.values()):
            member.whole.grad = None
        self._with_gradients, self.latest = set(), None
        self._residency.abandon()
        self._marked = self._marked or []
        trainable = [member for member in self._reached.members if member.trainable] if self._reached else []
        if mark and trainable:
            self._marked.append(member := min(trainable, key=lambda member: member.length))
            member.pieces().unreduced = member.padded.new_full(member.shape, torch.nan)

    def _refuse_lost_gradients(self, activity: str) -> None:
        marked, self._marked = self._marked, None
        if marked is None:
            return
        held = [piece for member in marked if member.gradient is not None for piece in member.pieces().held()]
        if self._world.lockstep.any(activity, [any(piece.isnan().any() for piece in held)])[0]:
            raise ShardwiseError(
                "A backward has failed since the gradients were last zeroed, and some of them were lost with it. "
                "Call zero_grad after catching such an error."
            )

    def _enter_once(self, call: Call) -> None:
        if call not in self._entered:
            self._residency.enter(call.unit)
            self._entered[call] = internals.backward_id()
            if torch.is_grad_enabled():  # create_graph
                self._residency.pin(call.unit)

    def _leave(self, calls: list[Call]) -> None:
        for call in sorted(calls, key=lambda call: -call.started):
            del self._entered[call]
            call.unit.leave()
            call.unit.is_kept = False
            self._residency.release(call.unit)
            self._hand_over(call.unit)

    @torch.no_grad()
    def _hand_over(self, unit: Unit) -> None:
        self._with_gradients.discard(unit)
        if self._sync:
            self._collectives.reduce(unit)
            return
        expire_views()
        for member in unit.members:
            if member in self._collectives.hooked and member.whole.grad is not None:
                self._collectives.accumulated[member] = None
            member.defer()

    def _on_gradient(self, index: int) -> None:
        if (unit := self._collectives.units.get(index)) is not None and unit not in self._with_gradients:
            self.join()
            self._with_gradients.add(unit)
            self._reached, self._trains = unit, True

    def _on_stray_gradient(self, place: tuple[int, int]) -> None:
        """An autograd `Function` that is given a sharded parameter links that into the graph, unasked."""
        if (unit := self._collectives.units.get(place[0])) is not None:
            unit.members[place[1]].take_stray_gradient()
            self._on_gradient(place[0])

    def _end(self, backward: int, *, create_graph: bool) -> None:
        try:
            self._leave([call for call, entered_in in self._entered.items() if entered_in == backward])
            if len(self._running) == 1:
                self._end_outermost(create_graph=create_graph)
        except BaseException:
            self._fail(backward)
            raise
        self._running.remove(backward)
        if not self._running and not self._is_engines:
            self.run_accumulation_hooks()

    def _end_outermost(self, *, create_graph: bool) -> None:
        for unit in sorted(self._with_gradients, key=lambda unit: -unit.index):
            self._hand_over(unit)
        if self._reached is not None and self._world.device.type == "cpu":
            heap.keep_freed_memory(self._freed_in_each_step())
        self._residency.expect_nothing()
        self._collectives.finish_reductions()
        self.latest, self._residency.pins_are_spent = None, not create_graph
        if not self._is_engines:
            self._collectives.turns.after_backward(is_engines=False, trains=self._trains)
            self.was_plain = True

    def _freed_in_each_step(self) -> int:
        """The gradients' shards, and two units with their gradients. Twice that, for the holes between them."""
        units = self._collectives.units.values()
        return 2 * (sum(unit.shard_nbytes for unit in units) + 4 * max(unit.nbytes for unit in units))

    def _fail(self, backward: int) -> None:
        if backward in self._running and not self._is_engines:
            # In autograd's own thread the user may have zeroed the gradients already, and a mark would outlast that.
            self.abandon(mark=threading.current_thread() is threading.main_thread())
            self._world.report_failure(RuntimeError("loss.backward() raised. That rank has the error."))


def _after_accumulation(leaf: Tensor, hook: Callable[[Tensor], None]) -> None:
    """Only a trainable tensor takes a hook, which stays when it freezes."""
    with compat.without_subclass_overrides():
        trainable = leaf.requires_grad
        Tensor.register_post_accumulate_grad_hook(leaf.requires_grad_(True), hook)
        leaf.requires_grad_(trainable)


def _notify(method: weakref.WeakMethod[Callable[[Any], None]], subject: object, _: Tensor) -> None:
    """Weakly, because Python does not collect a cycle through a tensor's hook."""
    if (on_gradient := method()) is not None:
        on_gradient(subject)
