"""Follows the units through forward and backward, and has each gathered for just as long as it is needed.

Forward is seen through module hooks. Backward enters a call of a unit at the autograd nodes of its outputs, and
always runs the latest node that is ready. So when it enters one call, it is through with every call that began
after that one ended: those units are freed, and their gradients reduced.
"""

import contextlib
import dataclasses
import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.compat import fsdp as internals
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.fsdp.collectives import UnitCollectives
from shardwise.engines.fsdp.hooks import ModuleHook
from shardwise.engines.fsdp.options import FullyShardedOptions
from shardwise.engines.fsdp.outputs import entry_nodes, tensors_in
from shardwise.engines.fsdp.unit import Unit
from shardwise.engines.sharding.on_demand import expire_views


@dataclasses.dataclass(eq=False, slots=True)
class _Call:
    unit: Unit
    started: int
    first_node: int
    #: The exception that was being handled when it started.
    handling: BaseException | None
    ended: int = 0
    #: The call that ended before it, whose backward comes next.
    previous: "_Call | None" = None
    #: Whether it computed more after its outputs, such as a loss that it left in an attribute.
    has_tail: bool = False


class Runner:
    """`replicated` holds the parameters outside units whose gradients are reduced."""

    def __init__(
        self, collectives: UnitCollectives, options: FullyShardedOptions, replicated: Container[Tensor]
    ) -> None:
        self._collectives, self._options, self._replicated = collectives, options, replicated
        self._sync = True
        ranks = collectives.traffic.shards
        # A GPU's collective queues behind the work before it, so it overlaps only with what comes after.
        self._forward_depth = options.forward_prefetch + (ranks.device.type != "cpu")
        # A transport that keeps this thread busy gains nothing from an early start, and would hold two units.
        self._overlaps = ranks.buffers_in_flight > 1
        self._ticks, self._indices = itertools.count(), itertools.count(1)
        self._forwards: list[_Call] = []
        self._latest: _Call | None = None
        #: The calls that backward is in, each with the id of that backward.
        self._entered: dict[_Call, int] = {}
        self._backwards: set[int] = set()
        self._is_managed = False
        self._with_gradients: set[Unit] = set()
        #: Gathered in advance, or left over from a recomputation.
        self._ahead: list[Unit] = []
        #: Needed by nodes that no hook precedes, such as those of a second derivative.
        self._pinned: set[Unit] = set()
        self._pins_are_spent = False

    def add(self, tree: Sequence[Unit]) -> None:
        """A root and the units in it, in order of definition."""
        for unit, following in itertools.zip_longest(tree, tree[1:]):
            unit.index, unit.following = next(self._indices), following
            self._collectives.units[unit.index] = unit
            unit.module.register_forward_pre_hook(ModuleHook(self._before_forward, unit), prepend=True)
            unit.module.register_forward_hook(ModuleHook(self._after_forward, unit), always_call=True)
            notify = functools.partial(_notify, weakref.WeakMethod(self._on_gradient), unit.index)
            for at, member in enumerate(unit.members):
                divert = functools.partial(
                    _notify, weakref.WeakMethod(self._on_stray_gradient), (unit.index, at)
                )
                for tensor, hook in ((member.whole, notify), (member.parameter, divert)):
                    _after_accumulation(tensor, hook)

    def remove(self, tree: Sequence[Unit]) -> None:
        self.free(tree)
        for unit in tree:
            del self._collectives.units[unit.index]
            self._collectives.hooked.difference_update(unit.members)

    def free(self, units: Iterable[Unit]) -> None:
        """Drop the gathered parameters, which a change to the shards has left stale."""
        self._collectives.recover()
        self._latest = None
        for unit in units:
            while unit.running:  # a KeyboardInterrupt skips the hooks
                self._pop_forward()
            self._pinned.discard(unit)
            if unit.is_fetched:
                unit.free()

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        """Around a backward, so that a rank takes part even if it reaches no unit."""
        self._is_managed = True
        try:
            yield
            self._collectives.turns.after_backward()
        except BaseException:
            self._abandon()
            raise
        finally:
            self._is_managed = False

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        outer, self._sync = self._sync, False
        try:
            yield
        finally:
            self._sync = outer

    def flush(self) -> None:
        """Start to reduce what `no_sync` left, or what the user assigned."""
        self._forget_failed_backward()
        for unit in reversed(self._collectives.units.values()):
            if any(member.has_deferred for member in unit.members):
                self._collectives.reduce(unit)
        self._collectives.finish_reductions()

    def run_accumulation_hooks(self) -> None:
        """Those of `register_post_accumulate_grad_hook`, once `grad` is what one process would have."""
        members, self._collectives.accumulated = self._collectives.accumulated, {}
        with torch.no_grad():
            for member in members:
                for hook in list(member.accumulation_hooks.values()):
                    hook(member.parameter)
        self._collectives.accumulated = {}

    def _before_forward(self, unit: Unit, *_: object) -> None:
        recomputing = compat.in_backward()
        if recomputing:
            self._join_backward()
        elif not self._forwards:
            self._forget_failed_backward()
            self._drop_spent_pins()
        self._enter(unit)
        unit.start_forward()
        self._forwards.append(_Call(unit, next(self._ticks), internals.next_node_number(), sys.exception()))
        if unit.replaced and torch.is_grad_enabled():
            self._refuse_unprepared(unit)
        following = unit.following
        for _depth in range(0 if recomputing else self._forward_depth):
            if following is not None:
                self._prefetch(following)
                following = following.following

    def _refuse_unprepared(self, unit: Unit) -> None:
        for name, tensor in unit.replaced.items():
            if type(tensor) is nn.Parameter and tensor.requires_grad and tensor not in self._replicated:
                raise ShardwiseError(
                    f"'{name}' was replaced after prepare, and each rank would train its own copy of the new "
                    "parameter. Replace it before, or prepare an optimizer that holds it: prepare(model, optimizer)."
                )

    def _after_forward(self, unit: Unit, _: object, args: Any, output: Any) -> Any:
        """Also runs when forward has raised."""
        if not self._forwards or self._forwards[-1].unit is not unit:  # an earlier hook raised
            return None
        call, recomputing = self._forwards[-1], compat.in_backward()
        returned = sys.exception() is call.handling
        try:
            with torch.no_grad():
                unit.write_back()
            tensors = list(tensors_in(output))
            if any(map(unit.owns_memory_of, tensors)):  # a view of a weight, which is about to be freed
                output = compat.tree_map(functools.partial(_outliving, unit), output)
                tensors = list(tensors_in(output))
            if returned and torch.is_grad_enabled():
                self._await_backward(call, tensors, recomputing=recomputing)
        finally:
            self._pop_forward()
            if recomputing:
                self._ahead.append(unit)
            else:
                self._release(unit)
        if not self._forwards and not recomputing:
            expire_views()
            if unit.is_root:
                self._drop_ahead()
            if returned:
                self._collectives.turns.after_forward(is_root=unit.is_root, recorded=torch.is_grad_enabled())
        return output

    def _await_backward(self, call: _Call, outputs: list[Tensor], *, recomputing: bool) -> None:
        unit, last_node = call.unit, internals.next_node_number() - 1
        call.ended = next(self._ticks)
        if last_node < call.first_node:
            return
        nodes = entry_nodes(outputs, call.first_node)
        for node in nodes.values():
            node.register_prehook(functools.partial(self._before_backward, call))
        if recomputing:
            return
        if not outputs:
            self._pin(unit)
        if nodes:
            call.previous, call.has_tail, self._latest = self._latest, max(nodes) < last_node, call
        # A root's backward starts where its forward ends.
        unit.is_kept |= unit.is_root or (bool(nodes) and self._options.sharding == "grad_op")

    def _pop_forward(self) -> None:
        unit = self._forwards.pop().unit
        unit.running -= 1
        unit.leave()

    def _before_backward(self, call: _Call, _: object = None) -> None:
        self._join_backward()
        self._leave([other for other in self._entered if other.started > call.ended])
        if call not in self._entered:
            self._enter_call(call)
        if (previous := call.previous) is not None:
            if previous.has_tail and previous not in self._entered:
                self._enter_call(previous)
            elif self._options.backward_prefetch and self._overlaps:
                self._prefetch(previous.unit)
        if not self._overlaps:
            self._collectives.advance_reductions()

    def _enter_call(self, call: _Call) -> None:
        self._enter(call.unit)
        self._entered[call] = internals.backward_id()
        if torch.is_grad_enabled():  # create_graph
            self._pin(call.unit)

    def _leave(self, calls: list[_Call]) -> None:
        for call in sorted(calls, key=lambda call: -call.started):
            del self._entered[call]
            call.unit.leave()
            call.unit.is_kept = False
            self._release(call.unit)
            self._hand_over(call.unit)

    def _hand_over(self, unit: Unit) -> None:
        self._with_gradients.discard(unit)
        if self._sync:
            self._collectives.reduce(unit)
            return
        expire_views()
        with torch.no_grad():
            for member in unit.members:
                if member in self._collectives.hooked and member.whole.grad is not None:
                    self._collectives.accumulated[member] = None
                member.defer()

    def _on_gradient(self, index: int) -> None:
        if (unit := self._collectives.units.get(index)) is not None and unit not in self._with_gradients:
            self._join_backward()
            self._with_gradients.add(unit)

    def _on_stray_gradient(self, place: tuple[int, int]) -> None:
        """An autograd `Function` that is given a sharded parameter links that into the graph, unasked."""
        if (unit := self._collectives.units.get(place[0])) is not None:
            unit.members[place[1]].take_stray_gradient()
            self._on_gradient(place[0])

    def _join_backward(self) -> None:
        if (backward := internals.backward_id()) not in self._backwards:
            self._backwards.add(backward)
            end = functools.partial(self._end_backward, backward, create_graph=torch.is_grad_enabled())
            compat.after_backward(end)
            # A backward that raises drops its callbacks, and tells nobody else.
            weakref.finalize(end, self._abandon_if_running, backward).atexit = False

    def _end_backward(self, backward: int, *, create_graph: bool) -> None:
        self._leave([call for call, entered_in in self._entered.items() if entered_in == backward])
        if len(self._backwards) > 1:  # that of a reentrant checkpoint
            self._backwards.remove(backward)
            return
        for unit in sorted(self._with_gradients, key=lambda unit: -unit.index):
            self._hand_over(unit)
        self._drop_ahead()
        self._collectives.finish_reductions()
        self._backwards.clear()
        self._latest, self._pins_are_spent = None, not create_graph
        if not self._is_managed:
            self._collectives.turns.after_backward()
            self.run_accumulation_hooks()

    def _abandon_if_running(self, backward: int) -> None:
        if backward in self._backwards:
            self._abandon()

    def _forget_failed_backward(self) -> None:
        if self._backwards and not compat.in_backward():
            self._abandon()

    def _abandon(self) -> None:
        self._backwards.clear()
        while self._entered:
            self._entered.popitem()[0].unit.leave()
        units = self._collectives.units.values()
        for member in itertools.chain.from_iterable(unit.members for unit in units):
            member.whole.grad = None
        self._with_gradients, self._ahead, self._latest = set(), [], None
        self._collectives.abandon(
            [u for u in units if u.is_fetched and not u.is_used and u not in self._pinned]
        )

    def _enter(self, unit: Unit) -> None:
        if not unit.is_fetched:  # what was expected instead has been skipped
            self._drop_ahead()
        self._collectives.fetch(unit)
        self._ahead = [other for other in self._ahead if other is not unit]
        unit.enter()

    def _prefetch(self, unit: Unit) -> None:
        if not unit.is_fetched:
            self._collectives.fetch(unit)
            self._ahead.append(unit)

    def _release(self, unit: Unit) -> None:
        if unit.is_fetched and not (unit.is_used or unit.is_kept or unit in self._pinned):
            unit.free()

    def _drop_ahead(self) -> None:
        while self._ahead:
            self._release(self._ahead.pop())

    def _pin(self, unit: Unit) -> None:
        self._pinned.add(unit)
        self._pins_are_spent = False

    def _drop_spent_pins(self) -> None:
        while self._pins_are_spent and self._pinned:
            self._release(self._pinned.pop())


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


def _outliving(unit: Unit, value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) and unit.owns_memory_of(value) else value
