"""A tensor that the program has assigned to `grad` and still holds, while the reduction puts another in its place."""

import functools
import sys
import weakref
from collections.abc import Iterable

from torch import Tensor, UntypedStorage

from shardwise.engines import compat
from shardwise.engines.data_parallel.buckets import Slot
from shardwise.engines.sharding.mirrors import Mirror


class AssignedGradient(Mirror):
    """Follows the gradient after each backward, until that is dropped or replaced."""

    follows_steps = False

    def __init__(self, parameter: Tensor, values: Tensor) -> None:
        self._parameter = parameter
        self._gradient: Tensor | None = None
        super().__init__(values, self._whole, "A tensor was assigned to a parameter's `grad`", self._is_held)
        with compat.trainable(parameter):
            hook = functools.partial(_after_backward, weakref.ref(self))
            weakref.finalize(self, parameter.register_post_accumulate_grad_hook(hook).remove)

    def settle(self) -> None:
        """Once the reduction's own gradient is in place."""
        if self._gradient is None:
            self._gradient = self._parameter.grad

    def _is_held(self) -> bool:
        gradient = self._parameter.grad
        return gradient is not None and (self._gradient is None or self._gradient is gradient)

    def _whole(self) -> Tensor:
        assert self._parameter.grad is not None
        return self._parameter.grad.clone()


def take_assigned(slots: Iterable[Slot], own: UntypedStorage | None = None) -> dict[Slot, Tensor]:
    """Give each parameter a copy of a gradient that the program holds too, unless that lies in `own`."""
    kept = {}
    for slot in slots:
        values = slot.parameter.grad
        if type(values) is not Tensor or values is slot.attached or values.requires_grad or values.is_sparse:
            continue
        if (memory := values.untyped_storage()) is not own:
            slot.parameter.grad = None  # so that what still refers to it is the program's
            is_kept = sys.getrefcount(values) > 2 or compat.tensors_on(memory) > 1
            slot.parameter.grad = values.clone() if is_kept else values
            if is_kept:
                kept[slot] = values
    return kept


def _after_backward(reference: weakref.ref[AssignedGradient], _: Tensor) -> None:
    if (mirror := reference()) is not None and mirror.is_held():
        mirror.settle()
        mirror.refresh()
