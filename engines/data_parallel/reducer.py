"""Follows each backward, and decides when each bucket travels, so that all ranks send the same in the same order.

A unit's buckets leave when backward is through with the unit (`schedule.py`). For the others a backward pass has a
plan: the trainable buckets that recent passes used, in the order in which rank 0 once saw them fill. All ranks
derive it from what they have agreed on, so it needs no message.

1. A gradient hook sends the next buckets of the plan as soon as they are full.
2. When backward ends, each rank sends the rest of the plan, with zeros for the gradients that it lacks.
3. One small message tells all ranks which parameters any of them used, and which are still unreduced.
4. Buckets with unreduced gradients, which the plan did not foresee, are sent now.

So ranks may use different parameters, parameters may freeze and thaw, and a second model costs nothing in a
pass that does not reach it. A wrong plan costs overlap, never correctness. Beside units the plan is empty, since a
bucket must not travel at a moment that differs between ranks, among the units' collectives.

A backward that fails loses the gradients that were on their way. One gradient is then made NaN, and while the user
has not zeroed that, no reduction ends. On a GPU the error of a plain backward that the engine does not watch
reaches the user before this module hears of it. Such a mark could then outlast `zero_grad`, so any gradient that is
left counts as one.
"""

import collections
import contextlib
import functools
import itertools
import operator
import threading
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.collectives.lockstep import Lockstep, digest
from shardwise.engines.data_parallel.assigned import AssignedGradient, take_assigned
from shardwise.engines.data_parallel.buckets import Bucket, Route, Slot
from shardwise.engines.data_parallel.sharded_buckets import SegmentBucket
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.modules import heap
from shardwise.engines.modules.gradient_hooks import OwnHook, trainable_flags, weakly
from shardwise.engines.sharding.gradient import held_by

if TYPE_CHECKING:
    from shardwise.engines.data_parallel.parallelism import DataParallel
    from shardwise.engines.data_parallel.schedule import Schedule

_ANCHOR = "_shardwise_anchor"
_GRADIENT = operator.attrgetter("gradient")


class Reducer:
    """`lockstep` joins the replicas of `parallelism`."""

    def __init__(self, parallelism: "DataParallel", lockstep: Lockstep) -> None:
        self._parallelism, self._lockstep = parallelism, lockstep
        #: For gradients that stay whole, and for shards where there is one copy of each.
        self.route = Route(parallelism.replicas)
        self.schedule: Schedule | None = None
        self.modules_with_buffers: list[nn.Module] = []
        #: Whether a backward may have ended without giving the buffers the first replica's values.
        self.buffers_lag = False
        #: By the parameter's id, since hashing a tensor runs Python.
        self.places: dict[int, tuple[Bucket, Slot]] = {}
        #: Slots whose gradients the last backward has taken, one of which is marked if it fails.
        self.touched: list[Sequence[Slot]] = []
        #: Whether the running backward makes gradients of parameters.
        self.trains = False
        self._buckets: list[Bucket] = []
        self._undo: dict[Bucket, contextlib.ExitStack] = {}
        self._hooks: dict[Bucket, OwnHook] = {}
        self._orders: dict[bytes, list[int]] = {}
        #: The ids of the running backwards: more than one inside a reentrant checkpoint.
        self._backwards: set[int] = set()
        self._is_engines = self._has_plan = False
        #: Whether a gradient has come for a bucket that may have left, as reentrant checkpointing makes them.
        self._has_late = False
        self._pass = 0
        self._plan_key = b""
        self._trainable: list[Bucket] = []
        self._plan: list[Bucket] = []
        self._filled: list[Bucket] = []
        self._sent: dict[Bucket, list[bool]] = {}
        self._in_flight: list[Bucket] = []
        #: The routes on which a failed backward may have left collectives.
        self._undrained: list[Route] = []
        self._marked: list[Tensor] = []
        #: After a failure that was heard of late, the slots in which to look for gradients that were not zeroed.
        self._suspects: list[Slot] = []
        #: What the program has assigned and still holds, until it has a mirror, and the mirrors until they settle.
        self._kept: dict[Slot, Tensor] = {}
        self._assigned: list[AssignedGradient] = []
        self._failing = threading.RLock()
        parallelism.hooks.take_assigned = weakly(self.take_assigned)
        parallelism.hooks.mirror_assigned = weakly(self.mirror_assigned)
        parallelism.hooks.on_failed_backward = weakly(self._mark_failed)
        lockstep.before_message = weakly(self._before_message)

    def add(self, buckets: Sequence[Bucket]) -> None:
        self._buckets[:0] = buckets  # a model that is prepared later tends to run later
        self._orders.clear()
        anchor, hooks = _Anchor(self), self._parallelism.hooks
        for bucket in buckets:
            undo = self._undo[bucket] = contextlib.ExitStack()
            hook = self._hooks[bucket] = OwnHook(self._on_gradient)
            undo.callback(self._hooks.pop, bucket)
            for slot in bucket.slots:
                parameter = slot.parameter
                self.places[id(parameter)], vars(parameter)[_ANCHOR] = (bucket, slot), anchor
                undo.callback(self.places.pop, id(parameter))
                undo.callback(vars(parameter).pop, _ANCHOR)
                if not self._parallelism.splits_forward:
                    hooks.watch(parameter, always=True)
                    undo.callback(hooks.unwatch, parameter)
                    undo.enter_context(hook.register(parameter))

    def remove(self, parameters: Collection[Tensor]) -> None:
        """Forget these. Others in their buckets, which only whole ones can have, get new buckets."""
        buckets = dict.fromkeys(self.places[one][0] for one in map(id, parameters) if one in self.places)
        self._buckets = [bucket for bucket in self._buckets if bucket not in buckets]
        self._orders.clear()
        for bucket in buckets:
            self._undo.pop(bucket).close()
        gone = set(parameters)
        if staying := [one for bucket in buckets for one in bucket.parameters if one not in gone]:
            self._parallelism.reduce_in_buckets(staying[::-1])

    def mark_unreduced(self) -> None:
        """Stands in for the hooks, where there are none."""
        for _, slot in self.places.values():
            slot.dirty = True

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        """Around the engine's own, so that a rank takes part even if none of its hooks fires."""
        self.forget_failed()
        self._open()
        self._is_engines = self.trains = True
        try:
            if self._parallelism.sync:
                self._make_plan()
            with self.schedule.explaining() if self.schedule else contextlib.nullcontext():
                yield
            self._close()
        except BaseException:
            self._backwards = (
                set()
            )  # or a device's thread, which drops it later, would report a second failure
            raise
        finally:
            self._is_engines = False

    def join(self, reached: Tensor | None = None) -> None:
        """From inside a backward, whose end is then seen too. It has added to the gradient of `reached` already."""
        if (backward := compat.backward_id()) not in self._backwards:
            if not self._backwards and not self._is_engines:
                self._suspects = [slot for slot in self._suspects if slot.parameter is not reached]
                self._open()
                self.trains = compat.reaches_all_leaves()
            self._backwards.add(backward)
            end = functools.partial(self._end, backward, create_graph=torch.is_grad_enabled())
            compat.after_backward(end, functools.partial(self._fail, backward))

    @torch.no_grad()
    def start(self, buckets: Iterable[Bucket]) -> None:
        """Reduce a unit's buckets. Their gradients are in their shards one or two units later."""
        self._drain()
        self.advance()
        for bucket in buckets:
            self._in_flight.append(bucket)
            bucket.start()

    @torch.no_grad()
    def advance(self) -> None:
        for bucket in list(self._in_flight):
            if not bucket.advance():
                bucket.attach([True] * len(bucket.slots))
                self._in_flight.remove(bucket)

    def finish(self) -> None:
        while self._in_flight:
            self.advance()

    @torch.no_grad()
    def flush(self, activity: str) -> None:
        """Reduce what `no_sync` left, or what the user assigned. All ranks must call."""
        self.forget_failed()
        self._recover()
        if self.schedule is not None:
            self.take_assigned()
            self.schedule.flush()
        if any(own := self._unreduced()):
            self.take_assigned()
        self._pass += 1
        # The message also shows that all ranks have reduced the same units.
        *unreduced, is_any_kept = self._agree(activity, [*own, bool(self._kept)])
        if is_any_kept:
            self.mirror_assigned(together=True)
        if any(unreduced):
            self._send_now(self._by_bucket(iter(unreduced)))
            self.follow_first_replica()
        self.touched = []
        while self._assigned:
            self._assigned.pop().settle()
        segments = [one for one in self._buckets if isinstance(one, SegmentBucket)]
        for first in range(8):  # in parts, so that few gradients exist in both dtypes at once
            if copies := [pair for one in segments[first::8] for pair in one.widen()]:
                compat.foreach_copy_([wide for wide, _ in copies], [narrow for _, narrow in copies])

    def take_assigned(self) -> bool:
        """Before a backward or a reduction replaces what the program has put in `grad`. Whether it holds any."""
        for bucket in () if self._parallelism.splits_forward else self._buckets:
            if Tensor in map(type, bucket.gradients()):
                self._kept |= take_assigned(bucket.slots, bucket.memory)
        for unit in self._parallelism.gatherer.units.values():
            if Tensor in map(type, map(_GRADIENT, unit.shards)):
                self._kept |= take_assigned(unit.shards)
        return bool(self._kept)

    def mirror_assigned(self, together: bool) -> None:
        """A mirror is filled by all ranks, so `together` they also make those that only another rank needs."""
        kept, self._kept, slots = self._kept, {}, self._slots()
        flags = [slot in kept for slot in slots]
        wanted = self._lockstep.any("assigned gradients", flags) if together else flags
        for slot in itertools.compress(slots, wanted):
            self._assigned.append(AssignedGradient(slot.parameter, kept.get(slot, torch.zeros(1))))

    def _slots(self) -> list[Slot]:
        units = self._parallelism.gatherer.units.values()
        return [slot for _, slot in self.places.values()] + [one for unit in units for one in unit.shards]

    def forget_failed(self) -> None:
        """In case autograd's own thread has yet to report the failure."""
        with self._failing:
            for backward in () if compat.in_backward() else list(self._backwards):
                self._fail(backward, is_late=True)

    @torch.no_grad()
    def _mark_failed(self) -> None:
        """As the error of a plain backward passes to the user, who has therefore zeroed nothing yet."""
        with self._failing:
            self.forget_failed()
            suspects, self._suspects = self._suspects, []
            self._mark(suspects)

    @torch.no_grad()
    def abandon(self, *, mark: bool = True) -> None:
        """After an error in backward on any rank. It waits for none: what is in flight keeps its memory for now."""
        touched, self.touched = self.touched, []
        idle: set[Slot] = {
            one for unit in self._parallelism.gatherer.units.values() for one in unit.left_behind()
        }
        for bucket, had_gradient in self._sent.items():
            idle.update(itertools.compress(bucket.slots, map(operator.not_, had_gradient)))
        self._undrained += [bucket.route for bucket in self._in_flight] + [self.route]
        for bucket in self._buckets:
            bucket.abandon()
            self._hooks[bucket].resume()
        self._backwards, self._has_plan, self._sent, self._in_flight = set(), False, {}, []
        self._parallelism.hooks.due.clear()
        if self.schedule is not None:
            self.schedule.abandon()
        if mark:
            self._mark(itertools.chain.from_iterable(touched), idle)
        elif any(slot.parameter.requires_grad for slots in touched for slot in slots):
            self._suspects = self._slots()

    def follow_first_replica(self) -> None:
        """Forward changes buffers, such as BatchNorm's, differently on each rank."""
        # A buffer that is no part of the state_dict is a constant or a cache, whose size may differ by rank.
        held = [buffer for module in self.modules_with_buffers for buffer in compat.saved_buffers(module)]
        self.route.ranks.broadcast_(sorted(held, key=lambda buffer: str(buffer.dtype)))

    def _mark(self, slots: Iterable[Slot], idle: Container[Slot] = ()) -> None:
        """One that was `idle` comes last, since the program may no longer be zeroing it."""
        if trainable := [slot for slot in slots if slot.parameter.requires_grad and slot.shape.numel()]:
            slot = min(trainable, key=lambda slot: (slot in idle, slot.shape.numel()))
            slot.poison()
            self._marked.append(slot.parameter)

    def _open(self) -> None:
        self._recover()
        self.touched = []

    def _close(self) -> None:
        if self.schedule is not None:
            self.schedule.order.after_backward(is_engines=self._is_engines, trains=self.trains)
            self.buffers_lag |= not self._is_engines
        if self._has_plan:
            self._end_plan()

    def _end(self, backward: int, *, create_graph: bool) -> None:
        try:
            is_outermost = len(self._backwards) == 1
            if self.schedule is not None:
                self.schedule.after_backward(backward, is_outermost=is_outermost, create_graph=create_graph)
            if is_outermost and not self._is_engines:
                self._close()
                self._parallelism.hooks.run()
        except BaseException as error:
            self._fail(backward, error)
            raise
        self._backwards.discard(backward)

    def _fail(self, backward: int, error: BaseException | None = None, *, is_late: bool = False) -> None:
        with self._failing:
            if backward in self._backwards and not self._is_engines:
                is_late |= error is None and threading.current_thread() is not threading.main_thread()
                self.abandon(mark=not is_late)
                error = error or RuntimeError("loss.backward() raised. That rank has the error.")
                self._parallelism.world.report_failure(error)

    def _before_message(self) -> None:
        self.forget_failed()
        if self.schedule is not None:
            self.schedule.before_message()

    def _drain(self) -> None:
        while self._undrained:
            route = self._undrained.pop()
            for ranks in filter(None, (route.ranks, route.copies)):
                ranks.drain()

    def _recover(self) -> None:
        self._drain()
        suspects, self._suspects = self._suspects, []
        self._mark(slot for slot in suspects if any(piece.any() for piece in held_by(slot.parameter)))
        if self._marked:
            self._marked = [one for one in self._marked if any(piece.isnan().any() for piece in held_by(one))]

    def _unreduced(self, known: Container[Bucket] = ()) -> list[bool]:
        each = ([False] * len(one.slots) if one in known else one.unreduced() for one in self._buckets)
        return list(itertools.chain.from_iterable(each))

    def _agree(self, activity: str, flags: list[bool]) -> Sequence[bool]:
        *agreed, lacks = self._lockstep.any(activity, [*flags, bool(self._marked)])
        self._marked = []
        if lacks:
            raise ShardwiseError(
                "A backward has failed since the gradients were last zeroed, and some of them were lost with it. "
                "Call zero_grad after catching such an error."
            )
        return agreed

    def _on_gradient(self, parameter: Tensor) -> None:
        parallelism, (bucket, slot) = self._parallelism, self.places[id(parameter)]
        if parallelism.masters.narrowed:
            parallelism.masters.gradients.commit(parameter)
        slot.dirty = True
        if not self._has_plan:
            if not self._backwards and not self._is_engines:  # a plain `loss.backward()`
                self.join(parameter)
            if not parallelism.sync:
                with torch.no_grad():
                    bucket.defer(slot)
                parallelism.hooks.add([parameter])
                return
            self._make_plan()
        if bucket.awaited <= 0:
            self._has_late = True
        elif slot.seen_in != self._pass:
            slot.seen_in = self._pass
            bucket.awaited -= 1
            if not bucket.awaited:
                self._on_full(id(parameter))

    def _on_full(self, key: int) -> None:
        """A count takes a gradient that comes twice for two. The one that is then missing comes late."""
        bucket = self.places[key][0]
        bucket.awaited = 0
        self._hooks[bucket].resume()
        self._filled.append(bucket)
        self._send_plan(only_full=True)

    def _make_plan(self) -> None:
        self._pass += 1
        self._has_plan, self._has_late, self._filled, self._sent = True, False, [], {}
        trainable = [trainable_flags(one.parameters) for one in self._buckets]
        for bucket, flags in zip(self._buckets, trainable, strict=True):
            bucket.awaited = flags.count(True)
            # Then each gradient that it has later is new, and only their number matters.
            if bucket.awaited > 1 and not self._parallelism.masters.gradients and bucket.is_empty():
                self._hooks[bucket].count(bucket.awaited, weakly(self._on_full, id(bucket.parameters[0])))
            else:
                self._hooks[bucket].resume()
        self._trainable = [bucket for bucket in self._buckets if bucket.awaited]
        overlaps = self.schedule is None
        self._plan_key = bytes([overlaps and one.awaited > 0 and one.streak >= 2 for one in self._buckets])
        order = self._orders.get(self._plan_key) or itertools.compress(itertools.count(), self._plan_key)
        self._plan = [self._buckets[index] for index in order]
        if overlaps:
            self._lockstep.note("backward", digest(b"".join(trainable)), _explain_frozen)

    @torch.no_grad()
    def _send_plan(self, *, only_full: bool) -> None:
        while len(self._sent) < len(self._plan):
            bucket = self._plan[len(self._sent)]
            if only_full and bucket.awaited > 0:
                return
            self._sent[bucket] = self._send(bucket)

    @torch.no_grad()
    def _end_plan(self) -> None:
        self._has_plan = False
        for hook in self._hooks.values():
            hook.resume()
        self._send_plan(only_full=False)
        flags: list[bool] = []
        for bucket in self._buckets:
            flags += self._sent.get(bucket) or [False] * len(bucket.slots)
        flags += self._unreduced(() if self._has_late else self._sent)
        agreed = iter(self._agree("the end of backward", flags))
        sent, unreduced = self._by_bucket(agreed), self._by_bucket(agreed)
        # At once, so that the ranks' plans stay equal whatever fails on one of them.
        for bucket in self._trainable:
            bucket.streak = bucket.streak + 1 if any(sent[bucket]) or any(unreduced[bucket]) else 0
        for bucket in self._sent:
            bucket.finish()
            bucket.attach(sent[bucket])
        self._sent = {}
        self._send_now(unreduced)
        if self._plan and self._plan_key not in self._orders:
            self._learn_order()
            if self.route.ranks.device.type == "cpu":  # a few buckets' gradients come and go
                heap.keep_freed_memory(4 * max(one.numel * one.dtype.itemsize for one in self._plan))
        self.follow_first_replica()
        self._parallelism.hooks.add(
            slot.parameter
            for bucket in self._trainable
            for slot, *is_used in zip(bucket.slots, sent[bucket], unreduced[bucket], strict=True)
            if any(is_used)
        )

    def _send_now(self, unreduced: dict[Bucket, list[bool]]) -> None:
        buckets = [bucket for bucket in self._buckets if any(unreduced[bucket])]
        for bucket in buckets:
            self._send(bucket)
        for bucket in buckets:
            bucket.finish()
            bucket.attach(unreduced[bucket])

    def _send(self, bucket: Bucket) -> list[bool]:
        self.touched.append(bucket.slots)
        with self._parallelism.world.clock.span("reduce"):
            return bucket.start()

    def _learn_order(self) -> None:
        """The order of definition is only a guess, and a bucket that fills late holds up all behind it."""
        index = {bucket: position for position, bucket in enumerate(self._buckets)}
        order = [index[b] for b in dict.fromkeys(self._filled + self._plan) if self._plan_key[index[b]]]
        self._orders[self._plan_key] = self._lockstep.broadcast("the end of backward", order)

    def _by_bucket(self, flags: Iterator[bool]) -> dict[Bucket, list[bool]]:
        return {bucket: list(itertools.islice(flags, len(bucket.slots))) for bucket in self._buckets}


class _Anchor:
    """Keeps a reducer alive for as long as its parameters are, or a model would silently stop reducing.

    The hook cannot do that: Python does not collect a cycle through one.
    """

    def __init__(self, reducer: Reducer) -> None:
        self._reducer = reducer

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return collections.OrderedDict, ()  # a copy of a parameter is not reduced


def _explain_frozen(*_: object) -> str:
    return (
        "The ranks have frozen different parameters, so they would not train one model. "
        "Set requires_grad alike on all ranks."
    )
