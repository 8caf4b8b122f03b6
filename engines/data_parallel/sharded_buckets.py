"""The buckets of which each rank keeps a shard: a run of the buffer, or some rows of each parameter."""

import operator
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from shardwise.engines import compat
from shardwise.engines.data_parallel.buckets import Bucket, Route, Slot
from shardwise.engines.data_parallel.layout import FlatBuffer
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.modules.offload import start_download
from shardwise.engines.sharding.gradient import GradientPieces, ShardedGradient
from shardwise.engines.sharding.on_demand import Gathered
from shardwise.engines.sharding.shards import local

_GRADIENT = operator.attrgetter("gradient")
#: For up to this many slots, views are quickly made anew.
_FEW = 64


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

    def recycle(self) -> bool:
        """Empty `attached` for the next gradient, unless the user has kept it. A new one takes microseconds."""
        if _references(self) != _UNSHARED:
            return False
        self.attached.pieces.reduced = self.attached.pieces.unreduced = None
        return True

    def own_slice(self, full: Tensor) -> Tensor:
        return full

    @override
    def poison(self) -> None:
        like, self.dirty = local(self.parameter), True
        self.pieces().unreduced = like.new_full(self.shape, torch.nan, dtype=self.layout.sum_dtype)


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
        for slot, gradient, term in zip(self.slots, self.gradients(), means, strict=True):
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
            if slot.attached is not None and not slot.recycle():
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
        for slot, gradient in zip(self.slots, self.gradients(), strict=True):
            if slot.attached is not None and slot.attached is not gradient and not slot.recycle():
                slot.attached.pieces.move_out()
                slot.attached = None
            if type(gradient) is ShardedGradient:
                pieces, slot.attached = slot.pieces(), gradient
                gradient, pieces.unreduced, earlier = pieces.unreduced, None, pieces.reduced
                carried |= earlier is not None
                if earlier is not None and self._in_place and not self.is_offloaded:
                    # It lies where it is about to be overwritten.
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
                if slot.gradient is None and slot.attached is not None:
                    slot.gradient, slot.attached = slot.attached, None
                    slot.gradient.pieces.reduced = mean
                elif slot.gradient is None:
                    slot.gradient = ShardedGradient(
                        slot.parameter, GradientPieces(slot.gather_gradient, mean)
                    )
                elif (pieces := slot.pieces()).reduced is None:
                    pieces.reduced = mean

    @override
    def gradients(self) -> Iterator[Any]:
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
