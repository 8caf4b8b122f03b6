"""Has each unit gathered for its forward and its backward, and its gradients reduced after.

Module hooks surround a unit's forward, and tell backward where it will meet the unit: at the autograd nodes of its
outputs. Backward always runs the latest node that is ready. So when it enters one call of a unit, it is through with
every call that began after that one ended: those units are freed, and their gradients reduced.
"""

import contextlib
import dataclasses
import functools
import itertools
import sys
import types
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.compat import fsdp as internals
from shardwise.engines.data_parallel.buckets import Route
from shardwise.engines.data_parallel.gatherer import Gatherer, Unit
from shardwise.engines.data_parallel.options import FullyShardedOptions
from shardwise.engines.data_parallel.order import Action, AnyOrder, Request, SameOrder
from shardwise.engines.data_parallel.reducer import Reducer
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.modules import heap
from shardwise.engines.modules.gradient_hooks import OwnHook
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.sharding.on_demand import expire_views

#: How torch says that a tensor's storage is empty.
_READ_WHILE_FREED = ("storage of size 0", "data is not allocated yet")
_DEEPEST_OUTPUT = 6


class ModuleHook:
    """Calls `function(subject, ...)`, outside any compiled graph.

    A copy of the model is whole, and gets a hook that does nothing.
    """

    def __init__(self, function: Callable[..., Any] | None = None, subject: object = None) -> None:
        self._function = None if function is None else torch.compiler.disable(function)
        self._subject = subject

    def __call__(self, *args: Any) -> Any:
        return None if self._function is None else self._function(self._subject, *args)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ModuleHook, ()


@dataclasses.dataclass(eq=False, slots=True)
class UnitCall:
    """One forward of a unit. `started` and `ended` order it among the others."""

    unit: Unit
    started: int
    first_node: int
    ended: int = 0
    #: The call that ended before it, whose backward comes next.
    previous: "UnitCall | None" = None
    #: Whether it computed more after its outputs, such as a loss that it left in an attribute.
    has_tail: bool = False


class Schedule:
    """`after_forward` is shown each unit while it is whole."""

    def __init__(
        self,
        parallelism: Parallelism,
        gatherer: Gatherer,
        reducer: Reducer,
        route: Route,
        after_forward: Callable[[Unit], None],
    ) -> None:
        options, lockstep = parallelism.options, parallelism.world.lockstep
        if not isinstance(options, FullyShardedOptions):  # where the only units are experts
            options = FullyShardedOptions(sharding="grad_op")
        self._parallelism, self._gatherer, self._reducer, self._route = parallelism, gatherer, reducer, route
        self._after_forward, self._keeps = after_forward, options.sharding == "grad_op"
        any_order = options.find_unused_parameters and parallelism.data_size > 1
        self.order = AnyOrder(lockstep, self) if any_order else SameOrder(lockstep)
        # A transport that keeps this thread busy gains nothing from an early start, and would hold two units.
        self._overlaps = route.ranks.buffers_in_flight > 1
        self._ahead = options.forward_prefetch + (self._overlaps or parallelism.device.type != "cpu")
        self._prefetches = options.backward_prefetch and self._overlaps
        self._ticks, self._indices = itertools.count(), itertools.count(1)
        #: The calls in forward, each with torch's frame for it, and the exception that was being handled.
        self._running: list[tuple[UnitCall, types.FrameType | None, BaseException | None]] = []
        #: The last call that has ended since the last backward.
        self._latest: UnitCall | None = None
        #: The calls that backward is in, each with the id of that backward.
        self._entered: dict[UnitCall, int] = {}
        self._with_gradients: set[Unit] = set()
        #: A unit's is paused while it is among those.
        self._hooks: weakref.WeakKeyDictionary[Unit, OwnHook] = weakref.WeakKeyDictionary()
        #: The shards that had no gradient when the ranks last began to follow a plan.
        self._lacking: set[object] = set()

    def add(self, tree: Sequence[Unit]) -> None:
        """A root and the units in it, in order of definition."""
        for unit, following in itertools.zip_longest(tree, tree[1:]):
            unit.index, unit.following = next(self._indices), following
            self._gatherer.units[unit.index] = unit
            unit.module.register_forward_pre_hook(ModuleHook(self._before, unit), prepend=True)
            unit.module.register_forward_hook(ModuleHook(self._after, unit), always_call=True)
            hook = self._hooks[unit] = OwnHook(self._on_gradient, unit.index, None)
            for at, shard in enumerate(unit.shards):
                self._parallelism.hooks.are_any |= bool(shard.accumulation_hooks)
                if shard.layout.dtype.is_floating_point or shard.layout.dtype.is_complex:  # unlike codes
                    hook.register(shard.whole)
                    OwnHook(self._on_gradient, unit.index, at).register(shard.parameter)

    def free(self, units: Collection[Unit]) -> None:
        """Drop the gathered parameters, which a change to the shards has left stale."""
        while any(unit.running for unit in units):
            self._pop()
        self._latest = None
        self._gatherer.free(units)

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Around a backward."""
        try:
            yield
        except RuntimeError as error:
            if not any(words in str(error) for words in _READ_WHILE_FREED):
                raise
            raise ShardwiseError(
                "Backward reached a unit that was not gathered, through a tensor that the unit did not return. "
                "Return that tensor from the unit's forward, or set sharding='grad_op'."
            ) from error

    def after_backward(self, backward: int, *, is_outermost: bool, create_graph: bool) -> None:
        self._leave([call for call, entered_in in self._entered.items() if entered_in == backward])
        if not is_outermost:
            return
        for unit in sorted(self._with_gradients, key=lambda unit: -unit.index):
            self._hand_over(unit)
        if self._reducer.touched and self._parallelism.device.type == "cpu":
            heap.keep_freed_memory(self._freed_in_each_step())
        self._gatherer.expect_nothing()
        self._reducer.finish()
        self._latest, self._gatherer.pins_are_spent = None, not create_graph

    def flush(self) -> None:
        """Reduce what `no_sync` left, or what the user assigned."""
        self._recover()
        waiting = dict(self._parallelism.hooks.due)  # no hook waits for these gradients
        for unit in reversed(self._gatherer.units.values()):
            if unit.has_deferred:
                self._reduce(unit)
        self._reducer.finish()
        self._parallelism.hooks.due = waiting

    def abandon(self) -> None:
        """After an error in backward on any rank."""
        while self._running and not _is_executing(self._running[-1][1]):
            self._pop()
        for call in self._entered:
            call.unit.hide(call)
        for unit in self._gatherer.units.values():
            self._hooks[unit].resume()
            for shard in unit.shards:
                shard.whole.grad = None
        self._entered, self._with_gradients, self._latest = {}, set(), None
        self._gatherer.abandon()
        self.order.abandon()

    def _recover(self) -> None:
        """Ctrl-C skips the hooks that end a forward, and finds each rank in another unit."""
        if self._running and not _is_executing(self._running[-1][1]):
            self.abandon()
            self._parallelism.world.report_failure(KeyboardInterrupt(), "forward")

    def before_message(self) -> None:
        self._recover()
        self.order.before_message()

    def _before(self, unit: Unit, *_: object) -> None:
        with internals.outside_transforms():
            self._start(unit)

    def _start(self, unit: Unit) -> None:
        self._recover()
        if recomputing := compat.in_backward():
            self._reducer.join()
        elif not self._running:
            self._reducer.forget_failed()
            self._gatherer.drop_spent_pins()
        call = UnitCall(unit, next(self._ticks), internals.next_node_number())
        self._running.append((call, _calling_frame(), sys.exception()))
        self._gatherer.enter(unit, call)
        unit.start_forward(call)
        if unit.replaced and torch.is_grad_enabled():
            self._refuse_unprepared(unit)
        following = unit.following
        for _depth in range(0 if recomputing else self._ahead):
            if following is not None:
                self._gatherer.prefetch(following)
                following = following.following

    def _refuse_unprepared(self, unit: Unit) -> None:
        for name, tensor in unit.replaced.items():
            if (
                type(tensor) is nn.Parameter
                and tensor.requires_grad
                and id(tensor) not in self._reducer.places
            ):
                raise ShardwiseError(
                    f"'{name}' was replaced after prepare, and each rank would train its own copy of the new "
                    "parameter. Replace it before, or prepare an optimizer that holds it: prepare(model, optimizer)."
                )

    def _after(self, unit: Unit, _: object, args: Any, output: Any) -> Any:
        """Also runs when forward has raised."""
        if not compat.in_transform():
            return self._end(unit, output)
        # Its tensors wrap those of the graph that backward will run, so no hook can be put on that.
        with internals.outside_transforms():
            self._gatherer.pin(unit)
            return self._end(unit, None)

    def _end(self, unit: Unit, output: Any) -> Any:
        if not self._running or self._running[-1][0].unit is not unit:  # an earlier hook raised
            return None
        (call, _, handling), recomputing = self._running[-1], compat.in_backward()
        returned = sys.exception() is handling
        try:
            if call in unit.running:
                with torch.no_grad():
                    self._after_forward(unit)
                    unit.write_back()
            tensors = list(_tensors_in(output))
            if any(map(unit.owns_memory_of, tensors)):  # a view of a weight, which is about to be freed
                output = compat.tree_map(functools.partial(_outliving, unit), output)
                tensors = list(_tensors_in(output))
            if returned and torch.is_grad_enabled():
                self._await_backward(call, tensors, recomputing=recomputing)
        finally:
            self._pop()
            (self._gatherer.expect if recomputing else self._gatherer.release)(unit)
        if not self._running and not recomputing:
            expire_views()
            if unit.is_root:
                self._gatherer.expect_nothing()
            if returned:
                self.order.after_forward(is_root=unit.is_root, recorded=torch.is_grad_enabled())
        return output

    def _await_backward(self, call: UnitCall, outputs: list[Tensor], *, recomputing: bool) -> None:
        unit, last_node = call.unit, internals.next_node_number() - 1
        call.ended = next(self._ticks)
        if last_node < call.first_node:
            return
        nodes = _entry_nodes(outputs, call.first_node)
        # Hooks may see tensors in its middle, from which a loss may start that skips its outputs.
        hooks = (
            () if unit.is_root else itertools.chain.from_iterable(map(internals.forward_hooks, unit.inner))
        )
        is_observed = not all(isinstance(hook, ModuleHook) for hook in hooks)
        for node in (_with_inner_nodes(nodes, call.first_node, last_node) if is_observed else nodes).values():
            node.register_prehook(functools.partial(self._enter, call))
        if recomputing:
            return
        if not outputs:
            self._gatherer.pin(unit)
        if nodes:
            call.previous, call.has_tail, self._latest = self._latest, max(nodes) < last_node, call
        # A root's backward starts where its forward ends.
        unit.is_kept |= unit.is_root or (bool(nodes) and self._keeps)

    def _pop(self) -> None:
        call = self._running[-1][0]
        call.unit.hide(call)
        self._running.pop()

    def _enter(self, call: UnitCall, _: object = None) -> None:
        """Before an autograd node of the call runs."""
        self._recover()
        self._reducer.join()
        self._leave([other for other in self._entered if other.started > call.ended])
        self._enter_once(call)
        if call.previous is not None and call.previous.has_tail:
            self._enter_once(call.previous)
        elif call.previous is not None and self._prefetches:
            self._gatherer.prefetch(call.previous.unit)
        if not self._overlaps:
            self._reducer.advance()

    def _enter_once(self, call: UnitCall) -> None:
        if call not in self._entered:
            self._entered[call] = compat.backward_id()
            self._gatherer.enter(call.unit, call)
            if torch.is_grad_enabled():  # create_graph
                self._gatherer.pin(call.unit)

    def _leave(self, calls: list[UnitCall]) -> None:
        for call in sorted(calls, key=lambda call: -call.started):
            call.unit.hide(call)
            del self._entered[call]
            call.unit.is_kept = False
            self._gatherer.release(call.unit)
            self._hand_over(call.unit)

    def _on_gradient(self, index: int, stray: int | None, _: Tensor) -> None:
        """An autograd `Function` that is given a sharded parameter links that into the graph, unasked."""
        if (unit := self._gatherer.units.get(index)) is None:
            return
        if stray is not None:
            unit.shards[stray].take_stray_gradient()
        if unit not in self._with_gradients:
            self._reducer.join()
            self._with_gradients.add(unit)
            self._hooks[unit].pause()
            self._reducer.touched.append(unit.shards)
            self._reducer.trains = True

    @torch.no_grad()
    def _hand_over(self, unit: Unit) -> None:
        self._with_gradients.discard(unit)
        self._hooks[unit].resume()
        if self._parallelism.sync:
            self._reduce(unit)
            return
        expire_views()
        for shard in unit.shards:
            if shard.accumulation_hooks and shard.whole.grad is not None:
                self._parallelism.hooks.due[shard.parameter] = shard.accumulation_hooks.values()
            shard.defer()

    def _reduce(self, unit: Unit) -> None:
        own = sum(
            [1 << at for at, one in enumerate(unit.shards) if one.whole.grad is not None or one.has_deferred]
        )
        if unit.shards and (bits := self.order.reduce(unit, own)):
            with self._parallelism.world.clock.span("reduce", unit.name):
                self._start_reductions(unit, bits, contributes=True)

    def _start_reductions(self, unit: Unit, bits: int, *, contributes: bool) -> None:
        expire_views()
        chosen = {shard: None for at, shard in enumerate(unit.shards) if bits >> at & 1}
        for shard in chosen:
            if shard.accumulation_hooks:
                self._parallelism.hooks.due[shard.parameter] = shard.accumulation_hooks.values()
        self._reducer.start(buckets := unit.buckets(chosen, self._route, contributes=contributes))
        if isinstance(self.order, AnyOrder) and any(bucket.route.copies for bucket in buckets):
            self._reducer.advance()  # which starts collectives, and ranks will not be in step again later

    @torch.no_grad()
    def serve(self, request: Request) -> None:
        """Add this rank's shards, or zeros, to what another rank asks for."""
        unit = self._gatherer.units[abs(request.place)]
        with compat.outside_inference_mode():
            if request.action == Action.GATHER:
                for finish in [one.start_gather(keep=False) for one in unit.weights]:
                    finish()
            elif request.action == Action.READ:
                shard = unit.shards[request.shard]
                shard.gather(shard.padded, shard.layout.dtype)
            else:
                self._start_reductions(unit, request.bits, contributes=False)

    @property
    def reduces(self) -> bool:
        return self._parallelism.sync

    def settle(self) -> None:
        self._reducer.finish()

    def before_planned_reductions(self) -> None:
        units = self._gatherer.units.values()
        self._lacking = {shard for unit in units for shard in unit.shards if shard.gradient is None}

    def take_back(self, place: int, bits: int) -> None:
        self.settle()
        for at, shard in enumerate(self._gatherer.units[abs(place)].shards):
            if bits >> at & 1:
                shard.gradient = None if shard in self._lacking else shard.gradient
                self._parallelism.hooks.due.pop(shard.parameter, None)

    def _freed_in_each_step(self) -> int:
        """The gradients' shards, and two units with their gradients. Twice that, for the holes between them."""
        sizes = [sum(one.nbytes for one in unit.weights) for unit in self._gatherer.units.values()]
        return 2 * (2 * sum(sizes) // self._route.ranks.size + 4 * max(sizes, default=0))


def _calling_frame() -> types.FrameType | None:
    """The frame that runs a module's hooks and its forward."""
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and not frame.f_code.co_name.endswith("_call_impl"):
        frame = frame.f_back
    return frame


def _is_executing(frame: types.FrameType | None) -> bool:
    try:
        return frame is None or bool(frame.clear())  # type: ignore[func-returns-value]
    except RuntimeError:
        return True


def _outliving(unit: Unit, value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) and unit.owns_memory_of(value) else value


def _tensors_in(value: Any, depth: int = _DEEPEST_OUTPUT) -> Iterator[Tensor]:
    """Also those in objects that pytree does not know, such as dataclasses and distributions."""
    if isinstance(value, Tensor):
        yield value
    elif depth and not isinstance(value, nn.Module | type):
        if isinstance(value, Mapping):
            inner: Any = value.values()
        elif isinstance(value, list | tuple):
            inner = value
        else:
            inner = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
            inner += getattr(value, "__dict__", {}).values()
        for one in inner:
            yield from _tensors_in(one, depth - 1)


def _entry_nodes(tensors: list[Tensor], first: int) -> dict[int, Any]:
    """By number, the autograd nodes of these outputs that were made from node `first` on.

    A view's base counts too, because an in-place change of the view takes the view's own node out of the graph.
    """
    nodes = {}
    for tensor in tensors:
        for one in (tensor, compat.view_base(tensor)):
            node = None if one is None else one.grad_fn
            if node is not None and (number := internals.node_number(node)) >= first:
                nodes[number] = node
    return nodes


def _with_inner_nodes(nodes: dict[int, Any], first: int, last: int) -> dict[int, Any]:
    """Also all from node `first` to `last` that these lead to."""
    found, unvisited = dict(nodes), list(nodes.values())
    while unvisited:
        for node, _ in unvisited.pop().next_functions:
            if (
                node is not None
                and first <= (number := internals.node_number(node)) <= last
                and number not in found
            ):
                found[number] = node
                unvisited.append(node)
    return found
