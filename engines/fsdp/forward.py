"""Has each unit gathered for its forward, through module hooks, and tells backward where it will meet the unit."""

import functools
import itertools
import sys
from collections.abc import Collection, Container, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.compat import fsdp as internals
from shardwise.engines.data_parallel.options import FullyShardedOptions
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.fsdp.backward import Backward, Call
from shardwise.engines.fsdp.collectives import UnitCollectives
from shardwise.engines.fsdp.drift import ForwardDrift
from shardwise.engines.fsdp.hooks import ModuleHook
from shardwise.engines.fsdp.outputs import entry_nodes, tensors_in, with_inner_nodes
from shardwise.engines.fsdp.residency import Residency
from shardwise.engines.fsdp.unit import Unit
from shardwise.engines.ranks.world import World
from shardwise.engines.sharding.on_demand import expire_views


class Forward:
    """`replicated` holds the parameters outside units whose gradients are reduced."""

    def __init__(
        self,
        collectives: UnitCollectives,
        options: FullyShardedOptions,
        world: World,
        replicated: Container[Tensor],
    ) -> None:
        self._collectives, self._options, self._replicated = collectives, options, replicated
        self._residency = Residency(collectives)
        self.backward = Backward(collectives, self._residency, options, world)
        self.drift = ForwardDrift(world.lockstep)
        # A GPU's collective queues behind the work before it, so it overlaps only with what comes after.
        self._prefetches = options.forward_prefetch + (world.device.type != "cpu")
        self._ticks, self._indices = itertools.count(), itertools.count(1)
        #: The running calls, each with the exception that was being handled when it started.
        self._running: list[tuple[Call, BaseException | None]] = []

    def add(self, tree: Sequence[Unit]) -> None:
        """A root and the units in it, in order of definition."""
        for unit, following in itertools.zip_longest(tree, tree[1:]):
            unit.index, unit.following = next(self._indices), following
            self._collectives.units[unit.index] = unit
            unit.module.register_forward_pre_hook(ModuleHook(self._before, unit), prepend=True)
            unit.module.register_forward_hook(ModuleHook(self._after, unit), always_call=True)
            self.backward.watch(unit)

    def remove(self, tree: Sequence[Unit]) -> None:
        for unit in tree:
            del self._collectives.units[unit.index]
            self._collectives.hooked.difference_update(unit.members)

    def free(self, units: Collection[Unit]) -> None:
        """Drop the gathered parameters, which a change to the shards has left stale."""
        while any(unit.running for unit in units):  # a KeyboardInterrupt skips the hooks
            self._pop()
        self.backward.latest = None
        self._residency.free(units)

    def _before(self, unit: Unit, *_: object) -> None:
        with internals.outside_transforms():
            self._start(unit)

    def _start(self, unit: Unit) -> None:
        recomputing = compat.in_backward()
        if recomputing:
            self.backward.join()
        elif not self._running:
            self.backward.forget_failed()
            self._residency.drop_spent_pins()
        self._residency.enter(unit)
        unit.start_forward()
        self._running.append((Call(unit, next(self._ticks), internals.next_node_number()), sys.exception()))
        if unit.replaced and torch.is_grad_enabled():
            self._refuse_unprepared(unit)
        following = unit.following
        for _depth in range(0 if recomputing else self._prefetches):
            if following is not None:
                self._residency.prefetch(following)
                following = following.following

    def _refuse_unprepared(self, unit: Unit) -> None:
        for name, tensor in unit.replaced.items():
            if type(tensor) is nn.Parameter and tensor.requires_grad and tensor not in self._replicated:
                raise ShardwiseError(
                    f"'{name}' was replaced after prepare, and each rank would train its own copy of the new "
                    "parameter. Replace it before, or prepare an optimizer that holds it: prepare(model, optimizer)."
                )

    def _after(self, unit: Unit, _: object, args: Any, output: Any) -> Any:
        """Also runs when forward has raised."""
        if not internals.in_transform():
            return self._end(unit, output)
        # Its tensors wrap those of the graph that backward will run, so no hook can be put on that.
        with internals.outside_transforms():
            self._residency.pin(unit)
            return self._end(unit, None)

    def _end(self, unit: Unit, output: Any) -> Any:
        if not self._running or self._running[-1][0].unit is not unit:  # an earlier hook raised
            return None
        (call, handling), recomputing = self._running[-1], compat.in_backward()
        returned = sys.exception() is handling
        try:
            with torch.no_grad():
                self.drift.record(unit)
                unit.write_back()
            tensors = list(tensors_in(output))
            if any(map(unit.owns_memory_of, tensors)):  # a view of a weight, which is about to be freed
                output = compat.tree_map(functools.partial(_outliving, unit), output)
                tensors = list(tensors_in(output))
            if returned and torch.is_grad_enabled():
                self._await_backward(call, tensors, recomputing=recomputing)
        finally:
            self._pop()
            (self._residency.expect if recomputing else self._residency.release)(unit)
        if not self._running and not recomputing:
            expire_views()
            if unit.is_root:
                self._residency.expect_nothing()
            if returned:
                self._collectives.turns.after_forward(is_root=unit.is_root, recorded=torch.is_grad_enabled())
        return output

    def _await_backward(self, call: Call, outputs: list[Tensor], *, recomputing: bool) -> None:
        unit, last_node = call.unit, internals.next_node_number() - 1
        call.ended = next(self._ticks)
        if last_node < call.first_node:
            return
        nodes = entry_nodes(outputs, call.first_node)
        is_observed = not unit.is_root and unit.is_observed
        for node in (with_inner_nodes(nodes, call.first_node, last_node) if is_observed else nodes).values():
            node.register_prehook(functools.partial(self.backward.enter, call))
        if recomputing:
            return
        if not outputs:
            self._residency.pin(unit)
        if nodes:
            call.previous, call.has_tail = self.backward.latest, max(nodes) < last_node
            self.backward.latest = call
        # A root's backward starts where its forward ends.
        unit.is_kept |= unit.is_root or (bool(nodes) and self._options.sharding == "grad_op")

    def _pop(self) -> None:
        unit = self._running.pop()[0].unit
        unit.running -= 1
        unit.leave()


def _outliving(unit: Unit, value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) and unit.owns_memory_of(value) else value
