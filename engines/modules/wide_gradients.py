"""The fp32 values behind 16-bit gradients, kept for as long as sums and factors would otherwise round them.

`parameter.grad` always shows the gradient, rounded, and an edit of it wins as an edit of a weight does. A step
with one backward and no clipping keeps nothing here until the optimizer runs.
"""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from shardwise.engines import compat
from shardwise.engines.modules.gradient_hooks import after_accumulation
from shardwise.engines.precision import widened
from shardwise.engines.sharding.gradient import ShardedGradient
from shardwise.engines.sharding.shards import is_dtensor, local


class WideGradients:
    """A rank that is not `alone` must never step on its own sum, even where that rounds to the ranks' mean."""

    def __init__(self, *, alone: bool) -> None:
        self._alone = alone
        self._hooks: dict[Tensor, list[RemovableHandle]] = {}
        #: What autograd is about to round.
        self._arriving: dict[Tensor, Tensor] = {}
        #: This rank's own sum over microbatches.
        self._sums: dict[Tensor, Tensor | None] = {}
        #: The reduced gradient of this rank's shard.
        self._reduced: dict[Tensor, Tensor] = {}
        #: Whole gradients that are the same on all ranks, unless the parameter is in `_sums`.
        self._common: dict[Tensor, Tensor] = {}

    def __bool__(self) -> bool:
        """Ask this first on paths that run for each gradient: hashing a tensor runs Python."""
        return bool(self._hooks)

    def __contains__(self, parameter: Tensor) -> bool:
        return parameter in self._hooks

    def watch(self, parameter: Tensor) -> None:
        self._hooks[parameter] = [self._hook(parameter), after_accumulation(parameter, self.commit)]

    def unwatch(self, parameter: Tensor) -> None:
        for handle in self._hooks.pop(parameter):
            handle.remove()
        self.forget([parameter])

    def forget(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters if self._hooks else ():
            for table in (self._arriving, self._sums, self._reduced, self._common):
                table.pop(parameter, None)

    def reduced(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        """A reduced gradient in fp32. After editing the result, copy it to `gradient`."""
        if gradient.is_sparse:
            return gradient.float()
        known = self._sums.pop(parameter, None) if self._alone else None
        known = self._reduced.get(parameter) if known is None else known
        wide = self._reduced[parameter] = widened(gradient, known)
        return wide

    def arrived(self, parameter: Tensor, total: Tensor, gradient: Tensor) -> None:
        """A reduction has given the fp32 `total`, which is rounded into `gradient`."""
        self._reduced[parameter] = total
        gradient.copy_(total)

    def take_sum(self, parameter: Tensor, gradient: Tensor | None) -> Tensor | None:
        """The unreduced `gradient` in fp32 if more is known of it, as it is about to be reduced."""
        known = self._sums.pop(parameter, None)
        return None if known is None or gradient is None else widened(local(gradient), known)

    def mark_common(self, parameter: Tensor, gradient: Tensor) -> None:
        """`gradient` is whole and reduced, so a later reduction need only send what is added to it."""
        self._common[parameter] = gradient

    def take_common(self, parameter: Tensor, gradient: Tensor | None) -> Tensor | None:
        """The part of a whole gradient that all ranks have in common. Call it before `take_sum`."""
        self._split_off_common(parameter, gradient)
        common = self._reduced.pop(parameter, None)
        return None if self._common.pop(parameter, None) is None else common

    def commit(self, parameter: Tensor) -> None:
        """After autograd has added a gradient: replace its rounded sum by the rounding of the exact one."""
        if not self._hooks or parameter not in self._hooks:
            return
        total, hooks = self._arriving.pop(parameter, None), self._hooks[parameter]
        if compat.last_gradient_hook(parameter) != hooks[0].id:  # a later hook may have changed the gradient
            hooks[0].remove()
            hooks[0] = self._hook(parameter)
        elif total is not None and (gradient := _accumulator(parameter)) is not None:
            self._sums[parameter] = total
            with torch.no_grad():
                local(gradient).copy_(total)

    def _hook(self, parameter: Tensor) -> RemovableHandle:
        trainable = parameter.requires_grad  # only a trainable parameter takes a hook
        hook = functools.partial(_before_accumulation, weakref.ref(self), weakref.ref(parameter))
        handle = parameter.requires_grad_(True).register_hook(hook)
        parameter.requires_grad_(trainable)
        return handle

    @torch.no_grad()
    def _add(self, parameter: Tensor, new: Any) -> None:
        """Changes nothing that the user sees, since `torch.autograd.grad` calls this hook too."""
        before: Any = _accumulator(parameter)
        self._arriving.pop(parameter, None)
        if parameter.grad is None:
            self.forget([parameter])
        if before is None:
            self._sums.pop(parameter, None)
            return
        self._split_off_common(parameter, before)
        known = self._sums.setdefault(parameter, None)
        if before.is_sparse or before.requires_grad or new is None or new.requires_grad:
            return
        if is_dtensor(before) and before.placements != new.placements:
            return
        total = widened(local(before), known)
        self._arriving[parameter] = total.add_(local(new)) if known is None else total + local(new)

    def _split_off_common(self, parameter: Tensor, gradient: Tensor | None) -> None:
        if gradient is None or self._common.get(parameter) is not gradient:
            self._common.pop(parameter, None)
        elif parameter not in self._sums:
            common = self._sums[parameter] = widened(local(gradient), self._reduced.get(parameter))
            self._reduced[parameter] = common.nan_to_num(0.0, 0.0, 0.0)


def _accumulator(parameter: Tensor) -> Tensor | None:
    """The tensor to which autograd adds this rank's next gradient."""
    gradient = parameter.grad
    return gradient.pieces.unreduced if isinstance(gradient, ShardedGradient) else gradient


def _before_accumulation(
    reference: weakref.ref[WideGradients], parameter: weakref.ref[Tensor], gradient: Tensor
) -> None:
    if (wide := reference()) is not None and (leaf := parameter()) is not None:
        wide._add(leaf, gradient)
