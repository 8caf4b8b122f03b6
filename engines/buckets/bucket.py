"""A bucket: parameters whose gradients travel in one collective. This one leaves them whole on every rank."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.buckets.layout import BucketLayout
from shardwise.engines.buckets.pool import BufferPool
from shardwise.engines.collectives import Collectives, Finish
from shardwise.engines.modules.wide_gradients import WideGradients
from shardwise.engines.sharding.shards import is_dtensor, local


@dataclasses.dataclass(eq=False, slots=True)
class Slot:
    """A parameter's place in its bucket."""

    parameter: nn.Parameter
    bucket: "Bucket"
    start: int
    shape: torch.Size
    strides: tuple[int, ...]
    #: The number of the last backward that produced its gradient.
    seen_in: int = -1
    #: Autograd added to a reduced gradient in place.
    dirty: bool = False
    #: When the bucket was sent, the parameter had a gradient that was reduced earlier.
    carries: bool = False
    #: What `parameter.grad` is set to after a reduction.
    gradient: Tensor | None = None

    def within(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.strides, flat.storage_offset() + self.start)

    def gradient_in(self, view: Tensor) -> Tensor:
        """`gradient`, made anew unless it lies in `view`: `grad.data = ...` moves it to other memory."""
        if self.gradient is None or not local(self.gradient).is_set_to(view):
            # Not a view, which `zero_grad` could not detach and whose version its neighbours would share.
            own = view.data
            self.gradient = compat.dtensor_like(own, self.parameter) if is_dtensor(self.parameter) else own
        return self.gradient


@dataclasses.dataclass
class Route:
    """How the buckets of one reducer travel."""

    collectives: Collectives
    pool: BufferPool
    #: The dtype of real gradients in transit, if not their own.
    dtype: torch.dtype | None
    wide: WideGradients
    #: False where one step's gradients come from many backward passes, which `Reducer.flush` reduces at once.
    hooked: bool = True


class Bucket:
    """`start` takes the gradients off the parameters, and `attach` gives them the ranks' mean."""

    def __init__(self, parameters: Sequence[nn.Parameter], layout: BucketLayout, route: Route) -> None:
        self.route, self.sizes, self.numel = route, layout.sizes, sum(layout.sizes)
        self.slots = []
        for index, start in layout.starts.items():
            dense = torch.empty_like(local(parameters[index]), device="meta")  # keeps channels_last
            self.slots.append(Slot(parameters[index], self, start, dense.shape, dense.stride()))
        self.dtype = self.slots[0].parameter.dtype
        self.wire_dtype = route.dtype if route.dtype and self.dtype.is_floating_point else self.dtype
        #: Slots that the running backward has yet to reach.
        self.awaited = 0
        #: Backward passes in a row that used it. A new bucket gets the benefit of the doubt.
        self.streak = 2
        self._finish: Finish | None = None
        self._flat: Tensor | None = None
        self._views: list[Tensor] = []

    def is_unreduced(self, slot: Slot) -> bool:
        gradient = slot.parameter.grad
        return gradient is not None and (slot.dirty or gradient is not slot.gradient)

    def defer(self, slot: Slot) -> None:
        """Keep an unreduced gradient in the bucket's buffer, so that it is not held twice."""
        gradient = slot.parameter.grad
        flat = self._resident()
        if gradient is not None and gradient is not slot.gradient and not gradient.requires_grad:
            kept = slot.gradient_in(slot.within(flat))
            local(kept).copy_(_dense(slot, gradient))
            slot.parameter.grad = kept

    def start(self) -> list[bool]:
        """Send the gradients. Returns, for each slot, whether this rank had a new one."""
        fresh = [self.is_unreduced(slot) for slot in self.slots]
        flat = self._resident()
        for slot, view in zip(self.slots, self._views, strict=True):
            slot.gradient_in(view)
        # A gradient that was reduced before is the same on all ranks, so it is its own mean.
        gradients = [slot.parameter.grad for slot in self.slots]
        direct = self.wire_dtype == self.dtype
        common, sums = self._take_wide(gradients)
        source = None if common else self._as_flat(gradients[0])
        if source is None:
            self._pack(self._views, gradients)
        for slot, gradient, new in zip(self.slots, gradients, fresh, strict=True):
            slot.carries, slot.dirty, slot.parameter.grad = gradient is not None and not new, False, None
        wire = (
            flat if direct else self.route.pool.borrow(self.numel, self.wire_dtype, self.finish).copy_(flat)
        )
        for slot, total in sums.items():
            if slot in common or not direct:
                slot.within(wire).copy_(total.sub_(common[slot]) if slot in common else total)
        self._finish = self.route.collectives.start_all_reduce(wire, source)
        if common or not direct:
            self._finish = then(self._finish, lambda: self._receive(wire, common))
        return fresh

    def finish(self) -> None:
        finish, self._finish = self._finish, None
        if finish is not None:
            finish()

    def attach(self, used: Sequence[bool]) -> None:
        """After `finish`. A parameter that no rank used keeps `grad=None`: a zero would still decay it."""
        wide = self.route.wide if self.route.hooked and self.route.wide else None
        for slot, is_used in zip(self.slots, used, strict=True):
            if is_used or slot.carries:
                late = slot.parameter.grad  # reentrant checkpointing reaches a shared weight twice
                assert slot.gradient is not None
                if late is not None:
                    local(slot.gradient).add_(_dense(slot, late))
                slot.parameter.grad = slot.gradient
                if wide is not None and slot.parameter in wide:
                    wide.mark_common(slot.parameter, slot.gradient)

    def _take_wide(self, gradients: Sequence[Tensor | None]) -> tuple[dict[Slot, Tensor], dict[Slot, Tensor]]:
        """In fp32: what the ranks share from earlier microbatches and need not round again, and the sums."""
        wide, common, sums = self.route.wide, {}, {}
        for slot, gradient in zip(self.slots, gradients, strict=True) if wide else ():
            if slot.parameter in wide:
                if (shared := wide.take_common(slot.parameter, gradient)) is not None:
                    common[slot] = shared
                if (total := wide.take_sum(slot.parameter, gradient)) is not None:
                    sums[slot] = total
        return common, sums

    def _receive(self, wire: Tensor, common: dict[Slot, Tensor]) -> None:
        flat = self._resident()
        if wire is not flat:
            flat.copy_(wire)
        for slot, view in zip(self.slots, self._views, strict=True):
            if slot in common:
                self.route.wide.arrived(slot.parameter, common[slot].add_(slot.within(wire)), view)
            elif slot.parameter in self.route.wide and wire.dtype == torch.float32:
                self.route.wide.arrived(slot.parameter, slot.within(wire).clone(), view)

    def _resident(self) -> Tensor:
        """The bucket's own gradient buffer, which a frozen bucket never needs."""
        if self._flat is None:
            self._flat = torch.zeros(self.numel, dtype=self.dtype, device=self.route.collectives.device)
            self._views = [slot.within(self._flat) for slot in self.slots]
        return self._flat

    def _as_flat(self, gradient: Tensor | None) -> Tensor | None:
        """A new gradient that fills the bucket, as a flat tensor that can travel without being packed."""
        slot = self.slots[0]
        if type(gradient) is not Tensor or gradient is slot.gradient or gradient.numel() != self.numel:
            return None
        if gradient.is_sparse or gradient.is_conj() or gradient.stride() != slot.strides:
            return None
        if not gradient.dtype == self.dtype == self.wire_dtype:
            return None
        return gradient.detach().as_strided((self.numel,), (1,))

    def _pack(self, views: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> None:
        targets, sources = [], []
        for slot, view, gradient in zip(self.slots, views, gradients, strict=True):
            if gradient is None:
                view.zero_()
            elif gradient is not slot.gradient:
                targets.append(view)
                sources.append(_dense(slot, gradient))
        if targets:
            compat.foreach_copy_(targets, sources)


def then(finish: Finish, action: Callable[[], object]) -> Finish:
    def both() -> None:
        finish()
        action()

    return both


def _dense(slot: Slot, gradient: Any) -> Tensor:
    if type(gradient) is not Tensor and is_dtensor(gradient):
        spread: Any = slot.parameter
        return local(gradient.redistribute(placements=spread.placements))
    return gradient.to_dense() if gradient.is_sparse else gradient
