"""The weights of split layers and their gradients, which user code can still treat as whole ones."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement, Replicate
from torch.utils.weak import WeakIdKeyDictionary

from shardwise.engines import compat
from shardwise.engines.collectives.lockstep import Lockstep
from shardwise.engines.compat import fsdp as dtensor
from shardwise.engines.compat import hooks
from shardwise.engines.modules.gradient_hooks import is_the_engines
from shardwise.engines.sharding.on_demand import (
    Gathered,
    ShardedWeight,
    call_on_whole,
    expire_views,
    guard_assignments,
    whole_copy,
)
from shardwise.engines.sharding.proxy import Operation
from shardwise.engines.tensor_parallel.split_activation import (
    DIFFERENTIATING,
    SplitActivation,
    SplitTensor,
    spread,
)


class SplitParameter(SplitTensor, ShardedWeight):
    """Outside its layer, each use gathers it within the tensor group and writes any change back.

    Its gradient, `data` and `detach()` are of this class too.
    """

    __slots__ = ()
    _lockstep: Lockstep

    @classmethod
    def of(cls, whole: nn.Parameter, mesh: Any, placement: Placement, lockstep: Lockstep) -> Tensor:
        """`whole` must be the same on all ranks of the group."""
        guard_assignments()
        part = spread(whole.detach(), mesh, [placement])
        parameter = cls._adopt(nn.Parameter(part, whole.requires_grad), lockstep)
        table = hooks.gradient_hooks(whole) or {}
        table.update({key: functools.partial(_on_whole_gradient, hook=hook) for key, hook in table.items()})
        hooks.share_hooks(whole, parameter)
        return parameter

    def gathered(self) -> Gathered:
        self._lockstep.barrier(f"reading a split tensor of shape {tuple(self.shape)}")
        with compat.without_subclass_overrides():
            whole = self.full_tensor().clone()
        return Gathered(whole, self._write, lambda _: torch.autograd.graph.increment_version(self))

    def shortcut(self, operation: Operation) -> Any:
        name, value = operation.name, operation.args[-1] if len(operation.args) > 1 else None
        if name == "grad":
            return None if self.grad is None else self._adopt(self.grad, self._lockstep)
        if name == "grad=" and value is not None and not isinstance(value, DTensor):
            return operation.function(self, spread(value.detach(), self.device_mesh, self.placements))
        if name == "register_hook" and value is not None and not is_the_engines(value):
            return self.register_hook(functools.partial(_on_whole_gradient, hook=value))
        if operation.rescales and not isinstance(value, Tensor):
            expire_views()
            return operation.run()
        return super().shortcut(operation)

    @classmethod
    def compute(cls, operation: Operation) -> Any:
        has_activation = any(isinstance(one, SplitActivation) for one in operation.tensors)
        if has_activation or operation.function in DIFFERENTIATING:
            return SplitActivation.compute(operation)
        return call_on_whole(operation)

    def alias(self) -> Tensor:
        alias = self._adopt(compat.dtensor_like(compat.local_tensor(self).detach(), self), self._lockstep)
        vars(self).setdefault("_aliases", WeakIdKeyDictionary())[alias] = None
        return alias

    def assign(self, values: Tensor) -> None:
        whole = whole_copy(values)
        for alias in vars(self).pop("_aliases", ()):
            dtensor.set_local(alias, compat.local_tensor(self).detach().clone())
        self._write(whole)
        torch.autograd.graph.increment_version(self)

    def _write(self, whole: Tensor) -> None:
        own = compat.local_tensor(spread(whole.detach(), self.device_mesh, self.placements))
        compat.local_tensor(self).data.copy_(own)

    @classmethod
    def _adopt(cls, tensor: Any, lockstep: Lockstep) -> Any:
        tensor.__class__, tensor._lockstep = cls, lockstep
        return tensor


def _on_whole_gradient(gradient: Any, *, hook: Callable[[Tensor], Tensor | None]) -> Tensor | None:
    if not isinstance(gradient, DTensor):  # under fsdp, and after release
        return hook(gradient)
    whole = gradient.full_tensor().clone()
    result = hook(whole)
    placements = [one if one.is_shard() else Replicate() for one in gradient.placements]
    return spread(whole if result is None else result, gradient.device_mesh, placements)
