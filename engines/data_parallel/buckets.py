"""A bucket: the gradients of one flat buffer, which travel in one collective. `reducer.py` decides when."""

import collections
import dataclasses
import operator
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from shardwise.engines import compat
from shardwise.engines.collectives import Collectives, Finish
from shardwise.engines.collectives.base import finished
from shardwise.engines.data_parallel.layout import FlatBuffer, Layout
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.modules.masters import MasterGradients
from shardwise.engines.modules.offload import start_download
from shardwise.engines.sharding.gradient import GradientPieces, ShardedGradient
from shardwise.engines.sharding.on_demand import Gathered
from shardwise.engines.sharding.shards import is_dtensor, local

_GRAD, _IS_SPARSE = operator.attrgetter("grad"), operator.attrgetter("is_sparse")
_GRADIENT = operator.attrgetter("gradient")
#: For up to this many slots, views are quickly made anew.
_FEW = 64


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


class ShardedSlot(Slot):
    """For a gradient of which each rank keeps a shard. A plain tensor in `parameter.grad` is not reduced yet."""

    gather_gradient: Callable[[GradientPieces], Gathered]

    def pieces(self) -> GradientPieces:
        """What the gradient consists of, after making a `ShardedGradient` of a missing or plain one."""
        gradient = self.parameter.grad
        if type(gradient) is ShardedGradient:
            if not gradient.pieces.belongs_to(self.parameter):
                raise ShardwiseError(
                    "A parameter was given another one's sharded gradient, which is cut differently. "
                    "Assign a copy: `parameter.grad = other.grad.clone()`."
                )
            return gradient.pieces
        pieces = GradientPieces(self.gather_gradient)
        if gradient is not None:
            pieces.unreduced = self.own_slice(gradient.detach().to_dense()).to(self.layout.sum_dtype)
        with compat.without_subclass_overrides():
            gradient = ShardedGradient(self.parameter, pieces)
        self.parameter.grad = gradient
        return pieces

    def own_slice(self, full: Tensor) -> Tensor:
        return full

    @override
    def poison(self) -> None:
        like, self.dirty = local(self.parameter), True
        self.pieces().unreduced = like.new_full(self.shape, torch.nan, dtype=self.layout.sum_dtype)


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

    def borrow(self, numel: int, dtype: torch.dtype, finish: Finish) -> Tensor:
        """A flat tensor that is the caller's until `finish` is called. One is filled while the last one travels."""
        needed, buffer = numel * dtype.itemsize, self._take_back()
        if buffer is None or buffer.numel() < needed:
            del buffer  # before its successor is allocated
            buffer = torch.empty(needed, dtype=torch.uint8, device=self.ranks.device)
        self._lent.append((buffer, finish))
        return buffer[:needed].view(dtype)

    def await_turn(self, finish: Finish) -> None:
        """As `borrow`, for a bucket that needs no buffer. The number in transit bounds their memory."""
        self._lent.append((self._take_back(), finish))

    def _take_back(self) -> Tensor | None:
        if len(self._lent) < self.ranks.buffers_in_flight:
            return None
        buffer, finish = self._lent.popleft()
        finish()
        return buffer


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

    def unreduced(self) -> list[bool]:
        """For each slot, whether this rank has a new gradient."""
        return [
            gradient is not None
            and (slot.dirty or gradient is not slot.attached)
            and (type(gradient) is not ShardedGradient or slot.pieces().unreduced is not None)
            for slot, gradient in zip(self.slots, map(_GRAD, self.parameters), strict=True)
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
        self._users = compat.tensors_on(self._resident().untyped_storage())

    def _leave_what_is_kept(self, slots: Sequence[Slot]) -> None:
        """A gradient that the user has kept past `zero_grad`, or an alias of one, must not be overwritten."""
        has_aliases = self._flat is not None and compat.tensors_on(self._flat.untyped_storage()) > self._users
        if has_aliases and all(
            one.attached is None or one.attached is not one.parameter.grad for one in self.slots
        ):
            self._flat = None
            for slot in self.slots:
                slot.attached = None
        for slot in slots:
            is_kept = sys.getrefcount(slot.attached) > 2 and type(slot.attached) is Tensor
            if is_kept and slot.attached is not slot.parameter.grad:
                slot.attached.data, slot.attached = slot.attached.clone(), None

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
        gradients = list(map(_GRAD, self.parameters))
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


class ShardedBucket(Bucket):
    """Reduce-scattered, all-reduced among the copies of each shard, and brought to where the state lies.

    A subclass knows the cut.
    """

    slots: Sequence[ShardedSlot]
    #: This rank's shard of each slot's mean, from `finish` until `attach`.
    _means: Sequence[Tensor] = ()

    @property
    def is_offloaded(self) -> bool:
        return self.buffer.layout.state.device == "host" and self.route.ranks.device.type == "cuda"

    @override
    def attach(self, used: Sequence[bool]) -> None:
        means, self._means = self._means, ()
        for slot, is_used, mean in zip(self.slots, used, means, strict=False):
            if is_used and slot.attached is not None and slot.parameter.grad is None:
                slot.attached.pieces.reduced, slot.parameter.grad = mean, slot.attached
            elif is_used and (pieces := slot.pieces()).reduced is None:
                pieces.reduced = mean
                slot.attached = slot.parameter.grad

    @override
    def _reduce(self, fresh: list[bool]) -> Iterator[bool]:
        route, (wire, sizes, mean) = self.route, self._prepare()
        finish = route.ranks.start_reduce_scatter(mean, wire, sizes)
        yield True
        finish()
        del wire
        if route.copies is not None:
            finish = route.copies.start_all_reduce(mean)
            yield True
            finish()
        if self.is_offloaded:  # widened first, since a GPU does that at no cost
            mean, finish = start_download(mean.to(self.slots[0].layout.sum_dtype))
            yield True
            finish()
        means, sums, terms = self._split(mean), [], []
        for slot, gradient, term in zip(self.slots, self._gradients(), means, strict=True):
            if type(gradient) is ShardedGradient and (pieces := gradient.pieces).reduced is not None:
                total = pieces.reduced.to(slot.layout.sum_dtype)
                if self._keeps(mean) and total.dtype == term.dtype:
                    total, term = term, total
                pieces.reduced = total
                sums.append(total)
                terms.append(term)
        if sums:
            compat.foreach_add_(sums, terms)
        self._means = means if len(sums) < len(means) else ()

    def _gradients(self) -> Iterator[Any]:
        return map(_GRAD, self.parameters)

    def _new_mean(self, numel: int) -> Tensor:
        """A sum of 16-bit gradients that is kept in fp32 need not be rounded on the way."""
        widens = self.slots[0].layout.sum_dtype == torch.float32 and self.wire_dtype.itemsize == 2
        dtype = torch.float32 if widens and self.route.copies is None else self.wire_dtype
        return torch.empty(numel, dtype=dtype, device=self.route.ranks.device)

    def _keeps(self, mean: Tensor) -> bool:
        """Whether that memory is the bucket's for good."""
        return False

    def _prepare(self) -> tuple[Tensor, Sequence[int], Tensor]:
        """What to send, the length of each rank's part, and where this rank's arrives."""
        raise NotImplementedError

    def _split(self, mean: Tensor) -> list[Tensor]:
        raise NotImplementedError


class SegmentBucket(ShardedBucket):
    """Where the layout keeps gradients whole, they are reduced in a buffer of the bucket's own, as in ZeRO-1."""

    def __init__(self, buffer: FlatBuffer, route: Route) -> None:
        super().__init__(
            buffer, [ShardedSlot(p, buffer.layouts[p], at) for p, at in buffer.starts.items()], route
        )
        self._own = buffer.segment(route.ranks.rank)
        self._in_place = buffer.layout.is_reduced_in_place
        #: This rank's segment of the gradients, and each slot's part of it.
        self._mean: Tensor | None = None
        self._parts: list[Tensor] = []

    @override
    def defer(self, slot: ShardedSlot) -> None:
        gradient = slot.parameter.grad
        if slot.layout.sum_dtype != self.dtype:
            if (pieces := slot.pieces()).unreduced is not None:
                pieces.unreduced = pieces.unreduced.to(slot.layout.sum_dtype)
        elif self._in_place and type(gradient) is Tensor and not gradient.is_sparse:
            if slot.attached is not None and _references(slot) != _UNSHARED:  # the user has kept it
                slot.attached.pieces.move_out()
                slot.attached = None
            view = slot.within(self._resident())
            if gradient.data_ptr() != view.data_ptr():
                slot.parameter.grad = view.copy_(gradient).data

    def widen(self) -> list[tuple[Tensor, Tensor]]:
        """Let `zero_grad` free the reduced gradients that are not in the bucket's own memory.

        Beside master weights that is all of them, which first move to fp32: the caller copies each pair that is
        returned from its second tensor to its first, and thereby frees the second.
        """
        wide: list[Tensor] = []
        copies = []
        stays = self._mean is not None and self.buffer.layout.sum_dtype == self.dtype
        for at, slot in enumerate(() if stays else self.slots):
            if type(gradient := slot.attached) is ShardedGradient and gradient is slot.parameter.grad:
                pieces, slot.attached = gradient.pieces, None
                if self._mean is not None and pieces.reduced is self._parts[at]:
                    if not wide:
                        copies.append((torch.empty_like(self._mean, dtype=torch.float32), self._mean))
                        wide = self._split(copies[0][0])
                    pieces.reduced = wide[at]
        if wide and not self._in_place:
            self._mean, self._parts = None, []
        return copies

    @override
    def _prepare(self) -> tuple[Tensor, Sequence[int], Tensor]:
        route, sizes = self.route, self.buffer.sizes
        gradients, carried = [], False
        for slot, gradient in zip(self.slots, map(_GRAD, self.parameters), strict=True):
            if slot.attached is not None and slot.attached is not gradient:
                if _references(slot) == _UNSHARED:  # making another costs more than all the rest
                    slot.attached.pieces.reduced = slot.attached.pieces.unreduced = None
                else:  # the user has kept it
                    slot.attached.pieces.move_out()
                    slot.attached = None
            if type(gradient) is ShardedGradient:
                pieces, slot.attached = slot.pieces(), gradient
                gradient, pieces.unreduced, earlier = pieces.unreduced, None, pieces.reduced
                carried |= earlier is not None
                if (
                    earlier is not None and self._in_place and not self.is_offloaded
                ):  # where it is about to be overwritten
                    pieces.reduced = earlier.to(slot.layout.sum_dtype, copy=earlier.dtype == self.dtype)
            else:
                slot.parameter.grad = None
            slot.dirty = False
            gradients.append(gradient)
        # Only the CPU transports leave what they send as it was.
        wire = self._as_flat(gradients[0]) if route.ranks.device.type == "cpu" else None
        if wire is not None or self._in_place:
            route.await_turn(self._vacate)
        if wire is None:
            wire = (
                self._resident()
                if self._in_place
                else route.borrow(self.numel, self.wire_dtype, self._vacate)
            )
            views = self._views
            if not views or views[0].data_ptr() != wire.data_ptr():
                views = [slot.within(wire) for slot in self.slots]
                self._views = views if len(views) > _FEW else []  # which keep a borrowed buffer alive
            self._pack(views, gradients)
        if self.is_offloaded or (not self._in_place and (carried or self.wire_dtype != self.dtype)):
            return wire, sizes, self._new_mean(sizes[route.ranks.rank])
        if self._mean is None:
            mean = self._resident()[self._own] if self._in_place else wire.new_empty(sizes[route.ranks.rank])
            self._parts, self._mean = [part.data for part in self._split(mean)], mean
        return wire, sizes, self._mean

    def _vacate(self) -> None:
        """End the collective. A download that follows is waited for one bucket later, so the device stays busy."""
        if self.advance():
            earlier, self.route.finish_download = self.route.finish_download, self.finish
            earlier()

    @override
    def _keeps(self, mean: Tensor) -> bool:
        return mean is self._mean

    @override
    def _split(self, mean: Tensor) -> list[Tensor]:
        """Each part is flat, unless all of the slot's elements are here."""
        if mean is self._mean:
            return self._parts
        if self.wire_dtype != self.dtype:
            mean = mean.to(self.buffer.layout.sum_dtype)
        parts = []
        for slot in self.slots:
            start, stop = slot.start - self._own.start, slot.start - self._own.start + slot.shape.numel()
            if start >= 0 and stop <= len(mean):
                parts.append(mean.as_strided(slot.shape, slot.strides, mean.storage_offset() + start))
            else:
                parts.append(mean[max(start, 0) : max(stop, 0)])
        return parts


class RowBucket(ShardedBucket):
    """For one reduction of those of a unit's parameters that have gradients. A lone one leaves from where it lies.

    Unless this rank `contributes`, it only adds zeros to a reduction that others need.
    """

    slots: Sequence[Any]

    def __init__(self, buffer: FlatBuffer, slots: Sequence[Any], route: Route, *, contributes: bool) -> None:
        super().__init__(buffer, slots, route)
        self._contributes = contributes

    @override
    def unreduced(self) -> list[bool]:
        return [True] * len(self.slots)

    @override
    def attach(self, used: Sequence[bool]) -> None:
        means, self._means = self._means, ()
        with compat.without_subclass_overrides():
            for slot, mean in zip(self.slots, means, strict=False):
                if slot.gradient is None:
                    slot.gradient = ShardedGradient(
                        slot.parameter, GradientPieces(slot.gather_gradient, mean)
                    )
                elif (pieces := slot.pieces()).reduced is None:
                    pieces.reduced = mean

    @override
    def _gradients(self) -> Iterator[Any]:
        return map(_GRADIENT, self.slots)

    @override
    def _prepare(self) -> tuple[Tensor, Sequence[int], Tensor]:
        ranks, rows = self.route.ranks, []
        for slot in self.slots:
            if (gradient := slot.take_unreduced() if self._contributes else None) is None:
                gradient = torch.zeros(slot.shape, dtype=self.wire_dtype, device=ranks.device)
            if slot.padding:
                gradient = nn.functional.pad(gradient.reshape(-1), (0, slot.padding))
            rows.append(gradient.reshape(ranks.size, slot.length))
        joined = rows[0] if len(rows) == 1 else torch.cat(rows, 1)
        length = joined.shape[1]
        return joined.to(self.wire_dtype).contiguous().view(-1), [length] * ranks.size, self._new_mean(length)

    @override
    def _split(self, mean: Tensor) -> list[Tensor]:
        mean, parts, start = mean.to(self.slots[0].layout.sum_dtype), [], 0
        for slot in self.slots:
            parts.append(slot.unpadded(mean, start))
            start += slot.length
        return parts


def _references(slot: Any) -> tuple[int, int, int]:
    """To the slot's last gradient, from Python and from C++, and to its pieces, which aliases share."""
    return (
        sys.getrefcount(slot.attached),
        compat.use_count(slot.attached),
        sys.getrefcount(slot.attached.pieces),
    )


def _unshared() -> tuple[int, int, int]:
    slot = types.SimpleNamespace(attached=torch.empty(0, device="cpu"))
    slot.attached.pieces = object()
    return _references(slot)


_UNSHARED = _unshared()
