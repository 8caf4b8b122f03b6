"""A bucket: the gradients of one flat buffer, which travel in one collective. `reducer.py` decides when."""

import collections
import dataclasses
import itertools
import operator
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from shardwise.engines import compat
from shardwise.engines.collectives import Collectives, Finish
from shardwise.engines.collectives.base import finished
from shardwise.engines.data_parallel.layout import FlatBuffer, Layout
from shardwise.engines.modules.master_gradients import MasterGradients
from shardwise.engines.sharding.gradient import ShardedGradient
from shardwise.engines.sharding.shards import is_dtensor, local

_GRAD, _IS_SPARSE = operator.attrgetter("grad"), operator.attrgetter("is_sparse")


class Slot:
    """A parameter's place in its buffer, for a gradient that every rank keeps whole."""

    #: The number of the last backward that produced its gradient.
    seen_in = -1
    #: Autograd has added to a reduced gradient in place.
    dirty = False
    #: What the last reduction set `parameter.grad` to.
    attached: Any = None

    def __init__(self, parameter: Tensor, layout: Layout, start: int = 0) -> None:
        self.parameter, self.layout, self.start, self.shape = parameter, layout, start, layout.shape
        self.strides = torch.empty_like(local(parameter), device="meta").stride()  # keeps channels_last

    def within(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.strides, flat.storage_offset() + self.start)

    def poison(self) -> None:
        """Give it a gradient of NaN, which shows later whether the user has zeroed it."""
        self.parameter.grad = torch.full_like(self.parameter, torch.nan)

    def gradient_in(self, view: Tensor) -> Tensor:
        """`attached`, made anew unless it lies in `view`: `grad.data = ...` moves it to other memory."""
        if self.attached is None or not local(self.attached).is_set_to(view):
            # Not a view, which `zero_grad` could not detach and whose version its neighbours would share.
            own = view.data
            self.attached = compat.dtensor_like(own, self.parameter) if is_dtensor(self.parameter) else own
        return self.attached

    def dense(self, gradient: Any) -> Tensor:
        if type(gradient) is not Tensor and is_dtensor(gradient):
            return local(gradient.redistribute(placements=self.parameter.placements))  # type: ignore[attr-defined]
        return gradient.to_dense() if gradient.is_sparse else gradient


@dataclasses.dataclass
class Route:
    """The ranks along the two axes of a layout, and the few buffers through which gradients pass between them."""

    #: Those that a bucket is first reduced over.
    ranks: Collectives
    #: Those that hold the same shards as this rank, under hybrid sharding.
    copies: Collectives | None = None
    #: Of the bucket that was last to give its buffer back and go on to the host.
    finish_download: Finish = finished
    _lent: collections.deque[tuple[Tensor | None, Finish]] = dataclasses.field(
        default_factory=collections.deque
    )
    _spare: Tensor | None = None

    def borrow(self, numel: int, dtype: torch.dtype, finish: Finish) -> Tensor:
        """A flat tensor that is the caller's until `finish` is called. One is filled while the last one travels."""
        self._take_back()
        needed, buffer, self._spare = numel * dtype.itemsize, self._spare, None
        if buffer is None or buffer.numel() < needed:
            del buffer  # before its successor is allocated
            buffer = torch.empty(needed, dtype=torch.uint8, device=self.ranks.device)
        self._lent.append((buffer, finish))
        return buffer[:needed].view(dtype)

    def await_turn(self, finish: Finish) -> None:
        """As `borrow`, for a bucket that needs no buffer. The number in transit bounds their memory."""
        self._take_back()
        self._lent.append((None, finish))

    def _take_back(self) -> None:
        if len(self._lent) >= self.ranks.buffers_in_flight:
            buffer, finish = self._lent.popleft()
            finish()
            self._spare = self._spare if buffer is None else buffer


class Bucket:
    """`start` takes the gradients off the parameters, and after `finish`, `attach` gives them the ranks' mean."""

    def __init__(self, buffer: FlatBuffer, slots: Sequence[Any], route: Route) -> None:
        self.buffer, self.slots, self.route = buffer, slots, route
        self.parameters = [slot.parameter for slot in slots]
        self.numel, self.dtype, self.wire_dtype = buffer.numel, buffer.layout.dtype, buffer.layout.wire_dtype
        #: Slots that the running backward has yet to reach.
        self.awaited = 0
        #: Backward passes in a row that used it. A new bucket gets the benefit of the doubt.
        self.streak = 2
        self._stages: Iterator[bool] = iter(())
        self._flat: Tensor | None = None
        self._views: list[Tensor] = []

    def gradients(self) -> Iterator[Any]:
        return map(_GRAD, self.parameters)

    def is_empty(self) -> bool:
        return set(map(type, self.gradients())) == {type(None)}

    def unreduced(self) -> list[bool]:
        """For each slot, whether this rank has a new gradient."""
        return [
            gradient is not None
            and (slot.dirty or gradient is not slot.attached)
            and (type(gradient) is not ShardedGradient or slot.pieces().unreduced is not None)
            for slot, gradient in zip(self.slots, self.gradients(), strict=True)
        ]

    def start(self) -> list[bool]:
        """Returns what `unreduced` would have."""
        fresh = self.unreduced()
        stages = self._reduce(fresh)
        next(stages)
        self._stages = stages
        return fresh

    def advance(self) -> bool:
        """Wait for the running collective, and start the next if there is one. Returns whether it did."""
        return next(self._stages, False)

    def finish(self) -> None:
        while self.advance():
            pass

    def abandon(self) -> None:
        """What is in flight lands nowhere."""
        self._stages = iter(())

    def attach(self, used: Sequence[bool]) -> None:
        """A parameter that no rank used keeps `grad=None`: a zero would still decay it."""
        raise NotImplementedError

    def defer(self, slot: Any) -> None:
        """Keep a gradient that `no_sync` leaves unreduced."""
        raise NotImplementedError

    def _reduce(self, fresh: list[bool]) -> Iterator[bool]:
        """Yields whenever it has started a collective."""
        raise NotImplementedError

    @property
    def memory(self) -> torch.UntypedStorage | None:
        """Of the gradients that it keeps whole."""
        return None if self._flat is None else self._flat.untyped_storage()

    def _resident(self) -> Tensor:
        """The bucket's own buffer for whole gradients, which a frozen bucket never needs."""
        if self._flat is None:
            self._flat = torch.zeros(self.numel, dtype=self.dtype, device=self.route.ranks.device)
            self._views = [slot.within(self._flat) for slot in self.slots]
        return self._flat

    def _as_flat(self, gradient: Tensor | None) -> Tensor | None:
        """A new gradient that fills the bucket, as a flat tensor that can travel without being packed."""
        slot = self.slots[0]
        if type(gradient) is not Tensor or gradient is slot.attached or gradient.numel() != self.numel:
            return None
        if gradient.is_sparse or gradient.is_conj() or gradient.stride() != slot.strides:
            return None
        if not gradient.dtype == self.dtype == self.wire_dtype:
            return None
        return gradient.detach().as_strided((self.numel,), (1,))

    def _pack(self, views: list[Tensor], gradients: list[Any]) -> None:
        if set(map(type, gradients)) != {Tensor} or any(map(_IS_SPARSE, gradients)):
            gradients = [
                view.zero_() if gradient is None else slot.dense(gradient)
                for slot, view, gradient in zip(self.slots, views, gradients, strict=True)
            ]
        compat.foreach_copy_(views, gradients)  # which passes over one that lies there already


class WholeBucket(Bucket):
    """All-reduced in a buffer of its own, of which the parameters' gradients are views.

    Unless it is `hooked`, one step's gradients come from many backward passes, and are reduced at once.
    """

    def __init__(self, buffer: FlatBuffer, route: Route, exact: MasterGradients, *, hooked: bool) -> None:
        super().__init__(buffer, [Slot(p, buffer.layouts[p], at) for p, at in buffer.starts.items()], route)
        self._exact, self._hooked = exact, hooked
        #: For each slot, whether it had a gradient that was reduced earlier.
        self._carries: list[bool] = []
        #: How many tensors were on the buffer when the last reduction ended.
        self._users = 0
        #: Whether there have been more since, which `_users` may have come to include.
        self._has_aliases = False
        #: For each slot, whether the last reduction had a new gradient for it.
        self._used: Sequence[bool] = [False] * len(self.slots)

    @override
    def defer(self, slot: Slot) -> None:
        gradient = slot.parameter.grad
        if gradient is not None and gradient is not slot.attached and not gradient.requires_grad:
            self._leave_what_is_kept([slot])
            kept = slot.gradient_in(slot.within(self._resident()))
            local(kept).copy_(slot.dense(gradient))
            slot.parameter.grad = kept

    @override
    def attach(self, used: Sequence[bool]) -> None:
        exact = self._exact if self._hooked and self._exact else ()
        for slot, is_used, carries in zip(self.slots, used, self._carries, strict=True):
            if is_used or carries:
                late = slot.parameter.grad  # reentrant checkpointing reaches a shared weight twice
                if late is not None:
                    local(slot.attached).add_(slot.dense(late))
                slot.parameter.grad = slot.attached
                if exact and slot.parameter in exact:
                    self._exact.mark_common(slot.parameter, slot.attached)
        self._users, self._used = compat.tensors_on(self._resident().untyped_storage()), used

    def _leave_what_is_kept(self, slots: Sequence[Slot]) -> None:
        """A gradient that the user has kept past `zero_grad`, or an alias of one, must not be overwritten."""
        if self._flat is not None:
            self._has_aliases |= compat.tensors_on(self._flat.untyped_storage()) > self._users
        if self._has_aliases:
            self._leave_buffer_to_aliases()
        for slot in slots:
            is_kept = sys.getrefcount(slot.attached) > 2 and type(slot.attached) is Tensor
            if is_kept and slot.attached is not slot.parameter.grad:
                slot.attached.data, slot.attached = slot.attached.clone(), None

    def _leave_buffer_to_aliases(self) -> None:
        """Once a gradient in it was dropped. The others move to a new one, unless views of them would stay behind."""
        staying = {
            one for one in self.slots if one.attached is not None and one.attached is one.parameter.grad
        }
        was_dropped = not staying or not staying.issuperset(itertools.compress(self.slots, self._used))
        if was_dropped and all(
            type(one.attached) is Tensor and compat.use_count(one.attached) <= 2 for one in staying
        ):
            self._flat, self._has_aliases, self._used = None, False, [False] * len(self.slots)
            for slot in self.slots:
                if slot in staying:
                    slot.attached.data = slot.within(self._resident()).copy_(slot.attached)
                else:
                    slot.attached = None

    @override
    def _reduce(self, fresh: list[bool]) -> Iterator[bool]:
        exact, (wire, common, finish) = self._exact, self._send(fresh)
        yield True
        finish()
        if self.wire_dtype != self.dtype:
            self._resident().copy_(wire)
        for slot, view in zip(self.slots, self._views, strict=True) if exact else ():
            if slot in common:
                exact.arrived(slot.parameter, common[slot].add_(slot.within(wire)), view)
            elif slot.parameter in exact and wire.dtype == torch.float32:
                exact.arrived(slot.parameter, slot.within(wire).clone(), view)

    def _send(self, fresh: list[bool]) -> tuple[Tensor, dict[Slot, Tensor], Finish]:
        self._leave_what_is_kept(self.slots)
        flat, exact = self._resident(), self._exact
        # A gradient that was reduced before is the same on all ranks, so it is its own mean.
        gradients = list(self.gradients())
        self._carries = [one is not None and not new for one, new in zip(gradients, fresh, strict=True)]
        for slot, view in zip(self.slots, self._views, strict=True):
            if type(slot.attached) is not Tensor or not slot.attached.is_set_to(view):
                slot.gradient_in(view)
            slot.dirty, slot.parameter.grad = False, None
        # In fp32: what the ranks share from earlier microbatches and need not round again, and this rank's sum.
        pairs = zip(self.slots, gradients, strict=True) if exact else ()
        known = {slot: exact.take(slot.parameter, gradient) for slot, gradient in pairs}
        common = {slot: shared for slot, (shared, _) in known.items() if shared is not None}
        source = None if common else self._as_flat(gradients[0])
        if source is None:
            self._pack(self._views, gradients)
        is_direct = self.wire_dtype == self.dtype
        wire = flat if is_direct else self.route.borrow(self.numel, self.wire_dtype, self.finish).copy_(flat)
        for slot, (shared, total) in known.items():
            if total is not None and (shared is not None or not is_direct):
                slot.within(wire).copy_(total if shared is None else total.sub_(shared))
        return wire, common, self.route.ranks.start_all_reduce(wire, source)
