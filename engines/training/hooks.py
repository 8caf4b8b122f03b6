"""Lets a `register_hook` on a parameter do what it would in one process, where it sees the whole batch's gradient.

A mask or a factor gives the same on each rank's gradient as on their mean, and costs nothing here. A hook that is
seen to change the gradient in any other way, as a clamp does, gets the ranks' mean from then on.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise.engines import compat
from shardwise.engines.batch.completion import Replicas
from shardwise.engines.compat.hooks import gradient_hooks
from shardwise.engines.compat.subclasses import DispatchMode
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.sharding.proxy import Operation
from shardwise.engines.training.gradients import OwnedGradients
from shardwise.engines.training.prepared import Prepared

#: Operators that are linear in all their arguments together, in their first alone, and in any one alone.
_SUMS = frozenset(
    """add sub rsub neg clone copy _to_copy cat stack sum mean cumsum where index_put index_add index_copy scatter
    scatter_add masked_scatter fill zero""".split()  # noqa: SIM905
)
_SCALINGS = frozenset(
    """div masked_fill masked_select index_fill index index_select gather take flip roll rot90 repeat tril triu
    diag_embed constant_pad_nd _unsafe_view""".split()  # noqa: SIM905
)
_PRODUCTS = frozenset(["mul", "mm", "bmm", "mv", "dot", "addmm", "addcmul", "convolution"])


class ParameterHooks:
    def __init__(
        self, parallelism: Parallelism, prepared: Prepared, gradients: OwnedGradients, replicas: Replicas
    ) -> None:
        self._parallelism, self._prepared = parallelism, prepared
        self._gradients, self._replicas = gradients, replicas

    def follow(self) -> None:
        """Before a backward: take over the hooks that are new. Their handles go on working."""
        parameters = self._prepared.parameters
        with compat.without_subclass_overrides():
            tables = list(map(gradient_hooks, parameters))
        for parameter, table in itertools.compress(zip(parameters, tables, strict=True), tables):
            for key, hook in list((table or {}).items()):
                if isinstance(hook, _Hook) and (
                    hook.owner() is not self or hook.parameter() is not parameter
                ):
                    hook = hook.function  # from before a `release`
                if not str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(
                    "shardwise.engines."
                ):
                    table[key] = _Hook(hook, self, parameter)  # type: ignore[index]

    def run(self, hook: "_Hook", parameter: Tensor, gradient: Tensor) -> Tensor | None:
        scale = self._gradients.running_scale
        is_partial = self._replicas.size > 1 or self._parallelism.splits_forward
        if parameter not in self._prepared.parameters or not (is_partial or scale != 1):
            return hook.function(gradient)
        true = gradient if scale == 1 else gradient.float() / scale
        if hook.is_linear:
            with _Linearity(own := true.clone()) as watch:
                result = hook.call(own)
            if result is own and not watch.has_written:  # it only looks
                return None
            hook.is_linear = watch.is_linear or not is_partial
        if not hook.is_linear:
            if self._parallelism.splits_forward:
                raise ShardwiseError(
                    f"A hook on {self._prepared.describe(parameter)} is not linear in the gradient, of which a "
                    "pipeline shows it one microbatch's at a time. Edit `grad` afterwards, or use clip_grad_value."
                )
            mean = self._replicas.sum(true.float() if true.itemsize < 4 else true) / self._replicas.size
            result = hook.call(mean.to(true.dtype))
        if scale == 1:
            return result
        # A clamp would hide an overflow from the step.
        return torch.where(gradient.isfinite(), (result * scale).to(gradient.dtype), gradient)


class _Hook:
    """Holds neither its owner nor its parameter, since Python does not collect a cycle through a hook."""

    def __init__(
        self, function: Callable[[Tensor], Tensor | None], owner: ParameterHooks, parameter: Tensor
    ) -> None:
        self.function, self.owner, self.parameter = function, weakref.ref(owner), weakref.ref(parameter)
        self.is_linear = True

    def __call__(self, gradient: Any) -> Tensor | None:
        owner, parameter = self.owner(), self.parameter()
        if owner is None or parameter is None or type(gradient) is not Tensor or gradient.is_sparse:
            return self.function(gradient)
        return owner.run(self, parameter, gradient)

    def call(self, gradient: Tensor) -> Tensor:
        """The gradient that the hook leaves."""
        return gradient if (result := self.function(gradient)) is None else result


class _Linearity(DispatchMode):
    """Follows what is computed from `gradient`."""

    def __init__(self, gradient: Tensor) -> None:
        super().__init__()
        self.is_linear, self.has_written = True, False
        self._gradient = gradient.untyped_storage()
        self._derived = {id(self._gradient): self._gradient}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operation = Operation(func, args, kwargs)
        result, name = operation.run(), operation.name.rstrip("_")
        derived = [
            not one.is_sparse and id(one.untyped_storage()) in self._derived for one in operation.tensors
        ]
        if any(derived) and not (func.is_view or name.endswith("_like") or name.startswith("new_")):
            is_alone = sum(derived) == 1 and (name in _PRODUCTS or (name in _SCALINGS and derived[0]))
            self.is_linear &= name in _SUMS or is_alone
            self.has_written |= any(one.untyped_storage() is self._gradient for one in operation.written)
            for one in compat.tree_leaves(result):
                if isinstance(one, Tensor) and not one.is_sparse:
                    self._derived[id(one.untyped_storage())] = one.untyped_storage()
        return result
