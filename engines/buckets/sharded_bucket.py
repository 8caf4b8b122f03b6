"""The bucket of ZeRO: parameters are views of one flat tensor, and each rank owns a segment of it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from typing_extensions import override

from shardwise.engines.buckets.bucket import Bucket, Route, Slot, then
from shardwise.engines.buckets.flat_weights import FlatWeights
from shardwise.engines.buckets.layout import BucketLayout
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.sharding.gradient import GradientPieces, ShardedGradient, gatherer
from shardwise.engines.sharding.on_demand import Gathered


class ShardedBucket(Bucket):
    """With `resident`, gradients are reduced inside a buffer of the bucket's own, as in ZeRO-1.

    Without, they pass through the pool and only this rank's segment is kept, as in ZeRO-2.
    """

    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        layout: BucketLayout,
        route: Route,
        *,
        resident: bool,
        gather_gradient: Callable[[nn.Parameter], Gathered],
    ) -> None:
        super().__init__(parameters, layout, route)
        self._in_place = resident and self.wire_dtype == self.dtype
        self._gatherers = {slot: gatherer(gather_gradient, slot.parameter) for slot in self.slots}
        #: Freed in `attach`. Inside backward, whose arithmetic empties the caches, that takes several times longer.
        self._expired: list[Tensor] = []
        self.weights = FlatWeights(self.slots, self.sizes, route.collectives)
        self._own = self.weights.own
        self._reduced: Tensor | None = None
        self._pieces: list[Tensor] = []

    @override
    def is_unreduced(self, slot: Slot) -> bool:
        return _parts(slot)[1] is not None

    @override
    def defer(self, slot: Slot) -> None:
        gradient = slot.parameter.grad
        if self._in_place and type(gradient) is Tensor and not gradient.is_sparse:
            view = slot.within(self._resident())
            if gradient.data_ptr() != view.data_ptr():
                slot.parameter.grad = view.copy_(gradient).data

    @override
    def start(self) -> list[bool]:
        reduced = self._allocate()
        carried, gradients = zip(*map(_parts, self.slots), strict=True)
        earlier = self._earlier(reduced, carried) if any(carried) else None
        direct = earlier is None and self.wire_dtype == self.dtype
        wire = self._unpacked(gradients[0]) if direct else None
        if wire is None:
            wire, views = self._wire()
            self._pack(views, gradients)
        wide = self.route.wide
        for slot, gradient in zip(self.slots, gradients, strict=True) if wide else ():
            if (total := wide.take_sum(slot.parameter, gradient)) is not None and wire.dtype != self.dtype:
                slot.within(wire).copy_(total)
        for slot, carries in zip(self.slots, carried, strict=True):
            slot.carries, slot.parameter.grad = carries, None
            if isinstance(earlier_gradient := slot.gradient, ShardedGradient):
                earlier_gradient.pieces.unreduced = None
                if not carries:
                    earlier_gradient.expire()  # the user may have kept it
                    self._expired.append(earlier_gradient)
                    slot.gradient = None

        own = wire[self._own]
        self._finish = self.route.collectives.start_reduce_scatter(
            reduced if direct else own, wire, self.sizes
        )
        if not direct and any(slot.parameter in wide for slot in self.slots):
            self._finish = then(self._finish, lambda: self._add_in_fp32(earlier, own, reduced))
        elif earlier is not None:
            self._finish = then(self._finish, lambda: torch.add(earlier, own, out=reduced))
        elif not direct:
            self._finish = then(self._finish, lambda: reduced.copy_(own))
        return [gradient is not None for gradient in gradients]

    @override
    def attach(self, used: Sequence[bool]) -> None:
        self._expired.clear()
        for slot, is_used, piece in zip(self.slots, used, self._pieces, strict=True):
            if is_used or slot.carries:
                if not isinstance(slot.gradient, ShardedGradient):
                    slot.gradient = ShardedGradient(slot.parameter, GradientPieces(self._gatherers[slot]))
                late = slot.parameter.grad
                slot.gradient.pieces.reduced = piece
                slot.gradient.pieces.unreduced = None if late is None else late.to_dense()
                slot.parameter.grad = slot.gradient

    def _earlier(self, reduced: Tensor, carried: Sequence[bool]) -> Tensor:
        """The reduced gradients to add to. A copy, if packing is about to overwrite them."""
        earlier = reduced.clone() if self._in_place else reduced
        for slot, carries in zip(self.slots, carried, strict=True):
            if not carries:
                self._owned(slot, earlier).zero_()
        return earlier

    def _add_in_fp32(self, earlier: Tensor | None, mean: Tensor, reduced: Tensor) -> None:
        wide = self.route.wide
        for slot in self.slots:
            parameter, new = slot.parameter, self._owned(slot, mean)
            if earlier is None:
                total = new.to(torch.float32, copy=True)
            else:
                total = wide.reduced(parameter, self._owned(slot, earlier)).add_(new)
            wide.arrived(parameter, total, self._owned(slot, reduced))

    def _unpacked(self, gradient: Tensor | None) -> Tensor | None:
        """Only the CPU transports leave what they send as it was."""
        flat = self._as_flat(gradient) if self.route.collectives.device.type == "cpu" else None
        if flat is not None:
            self.route.pool.await_turn(self.finish)
        return flat

    def _wire(self) -> tuple[Tensor, list[Tensor]]:
        if self._in_place:
            self.route.pool.await_turn(self.finish)
            return self._resident(), self._views
        wire = self.route.pool.borrow(self.numel, self.wire_dtype, self.finish)
        return wire, [slot.within(wire) for slot in self.slots]

    def _allocate(self) -> Tensor:
        """This rank's segment of the gradients, which a frozen bucket never needs."""
        if self._reduced is None:
            own = self._own
            device = self.route.collectives.device
            self._reduced = (
                self._resident()[own]
                if self._in_place
                else torch.zeros(own.stop - own.start, dtype=self.dtype, device=device)
            )
            self._pieces = [self._owned(slot, self._reduced).data for slot in self.slots]
        return self._reduced

    def _owned(self, slot: Slot, segment: Tensor) -> Tensor:
        """The slot's elements in a tensor that stands for this rank's segment: flat, unless all are there."""
        start, stop = slot.start - self._own.start, slot.start - self._own.start + slot.shape.numel()
        if start >= 0 and stop <= segment.numel():
            return segment.as_strided(slot.shape, slot.strides, segment.storage_offset() + start)
        return segment[max(start, 0) : max(stop, 0)]


def _parts(slot: Slot) -> tuple[bool, Tensor | None]:
    """Whether a reduced gradient exists, and the unreduced one."""
    gradient = slot.parameter.grad
    if type(gradient) is ShardedGradient:
        if not gradient.pieces.belongs_to(slot.parameter):
            raise ShardwiseError(
                "A parameter was given another one's sharded gradient, which is cut differently. "
                "Assign a copy: `parameter.grad = other.grad.clone()`."
            )
        return gradient.pieces.reduced is not None, gradient.pieces.unreduced
    return False, gradient
