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
from shardwise.engines.compat.dtensor import never_traced
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.modules.replaced import current
from shardwise.engines.sharding.on_demand import (
    Gathered,
    GatheredOnDemand,
    call_on_whole,
    converts_nothing,
    expire_views,
    function_name,
    reads_only_metadata,
)
from shardwise.engines.tensor_parallel.split_activation import SplitActivation, SplitTensor

_SCALINGS = frozenset(["mul_", "div_", "__imul__", "__itruediv__"])


@never_traced
class SplitParameter(SplitTensor, GatheredOnDemand):
    """Outside its layer, each use gathers it within the tensor group and writes any change back.

    Its gradient, `data` and `detach()` are of this class too.
    """

    __slots__ = ()
    _lockstep: Lockstep

    @classmethod
    def of(cls, whole: nn.Parameter, mesh: Any, placement: Placement, lockstep: Lockstep) -> Tensor:
        """`whole` must be the same on all ranks of the group."""
        part = _spread(whole.detach(), mesh, [placement])
        parameter = cls._adopt(nn.Parameter(part, whole.requires_grad), lockstep)
        table = hooks.gradient_hooks(whole) or {}
        table.update({key: functools.partial(_on_whole_gradient, hook) for key, hook in table.items()})
        hooks.share_hooks(whole, parameter)
        return parameter

    def gathered(self) -> Gathered:
        self._lockstep.barrier(f"reading a split tensor of shape {tuple(self.shape)}")
        with compat.without_subclass_overrides():
            whole = self.full_tensor().clone()
        return Gathered(whole, self._write, lambda _: torch.autograd.graph.increment_version(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise ShardwiseError(
            "This rank holds only a part of the layers that tensor_parallel splits, so saving it would lose the "
            "rest. Use engine.save(...) or engine.full_state_dict(model), on all ranks."
        )

    def __deepcopy__(self, memo: Any) -> Tensor:
        whole = self.detach().clone()
        return nn.Parameter(whole, self.requires_grad) if isinstance(self, nn.Parameter) else whole

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        leaves = compat.tree_leaves((args, kwargs))
        if any(current(leaf) is not leaf for leaf in leaves):  # released
            args, kwargs = compat.tree_map(current, (args, kwargs))
            return func(*args, **kwargs)
        if SplitActivation in types:
            return SplitActivation.__torch_function__(func, types, args, kwargs)
        with compat.without_subclass_overrides():
            if args and isinstance(args[0], cls):
                result = args[0]._without_gathering(func, args, kwargs)
                if result is not NotImplemented:
                    return result
            if reads_only_metadata(func):
                return func(*args, **kwargs)
        if func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
            with compat.without_subclass_overrides():
                return compat.tree_map(_whole, func(*args, **kwargs))
        return call_on_whole(func, args, kwargs)

    def _without_gathering(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = function_name(func)
        if name == "grad":
            return None if self.grad is None else self._adopt(self.grad, self._lockstep)
        if name == "grad=" and args[1] is not None and not isinstance(args[1], DTensor):
            return func(self, _spread(args[1].detach(), self.device_mesh, self.placements))
        if name == "register_hook" and not _is_the_engines(args[1]):
            return self.register_hook(functools.partial(_on_whole_gradient, args[1]))
        if name == "_has_compatible_shallow_copy_type":  # `Module.to` asks before it assigns `data`
            return True
        if name in ("detach", "data"):
            return self._alias()
        if converts_nothing(func, args, kwargs):
            return self
        if name == "data=":
            return self._assign(args[1])
        is_scaling = name in _SCALINGS and len(args) == 2 and isinstance(args[1], int | float)
        if not kwargs and (name == "zero_" or is_scaling):
            expire_views()
            return func(*args)
        return NotImplemented

    @property
    def __tensor_flatten__(self) -> Any:
        """Hidden, or `Module.to` would swap this object's contents for those of an alias."""
        raise AttributeError("__tensor_flatten__")

    def _alias(self) -> Tensor:
        alias = self._adopt(compat.dtensor_like(compat.local_tensor(self).detach(), self), self._lockstep)
        vars(self).setdefault("_aliases", WeakIdKeyDictionary())[alias] = None
        return alias

    def _assign(self, values: Tensor) -> None:
        """`self.data = values`, after which the aliases that were taken before keep the old values."""
        if values is self:
            return
        if (values.shape, values.dtype) != (self.shape, self.dtype):
            raise ShardwiseError(
                f"A split tensor is {tuple(self.shape)} {self.dtype} and cannot become {tuple(values.shape)} "
                f"{values.dtype}. Cast and resize the model before prepare."
            )
        whole = call_on_whole(Tensor.clone, (values,), None).detach()
        for alias in vars(self).pop("_aliases", ()):
            dtensor.set_local(alias, compat.local_tensor(self).detach().clone())
        expire_views()
        self._write(whole)
        torch.autograd.graph.increment_version(self)

    def _write(self, whole: Tensor) -> None:
        own = compat.local_tensor(_spread(whole.detach(), self.device_mesh, self.placements))
        compat.local_tensor(self).data.copy_(own)

    @classmethod
    def _adopt(cls, tensor: Any, lockstep: Lockstep) -> Any:
        tensor.__class__, tensor._lockstep = cls, lockstep
        return tensor


def _spread(whole: Tensor, mesh: Any, placements: Any) -> Tensor:
    """Without any traffic."""
    return DTensor.from_local(whole, mesh, [Replicate()], run_check=False).redistribute(placements=placements)


def _is_the_engines(hook: Any) -> bool:
    """Such hooks work on this rank's part."""
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("shardwise.engines.")


def _whole(value: Any) -> Any:
    return value.full_tensor() if isinstance(value, DTensor) else value


def _on_whole_gradient(hook: Callable[[Tensor], Tensor | None], gradient: Any) -> Tensor | None:
    if not isinstance(gradient, DTensor):  # under fsdp, and after release
        return hook(gradient)
    whole = gradient.full_tensor().clone()
    result = hook(whole)
    placements = [one if one.is_shard() else Replicate() for one in gradient.placements]
    return _spread(whole if result is None else result, gradient.device_mesh, placements)
