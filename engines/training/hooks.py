"""Lets a `register_hook` on a parameter do what it would in one process, where it sees the whole batch's gradient.

Where all ranks have a hook and their losses reach its parameter, it is shown the ranks' mean, at the cost of an
all-reduce. A mask or a factor gives the same on each rank's own gradient, so once it is seen to be one it costs
nothing. A hook that only some ranks run cannot wait for the others, and must be of that kind or only look.
"""

import itertools
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.engines import compat
from shardwise.engines.batch.completion import Replicas
from shardwise.engines.compat.hooks import gradient_hooks
from shardwise.engines.compat.subclasses import DispatchMode
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.modules.gradient_hooks import graph_leaf, is_the_engines, leaves_of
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
_RUNNING = "running a hook on"
_RUN_TOGETHER = (
    "That hook is not linear in the gradient, so it needs the mean of all ranks, and only some have reached it. "
    "Edit `grad` after backward instead."
)


class ParameterHooks:
    def __init__(
        self, parallelism: Parallelism, prepared: Prepared, gradients: OwnedGradients, replicas: Replicas
    ) -> None:
        self._parallelism, self._prepared = parallelism, prepared
        self._gradients, self._replicas = gradients, replicas
        #: For the coming backward: a bit for each hooked parameter, and those whose hooks are shown the mean.
        self._bits: dict[Tensor, int] = {}
        self._shared = 0
        self._agreed: Callable[[], _Hooked] | None = None
        self._backward: int | None = None
        parallelism.hooks.take_over = self.follow

    def follow(self, loss: Tensor | None = None) -> None:
        """Before a backward: take over the hooks that are new. Their handles go on working."""
        holds_assigned = bool(self._parallelism.hooks.take_assigned())
        parameters, hooked, asking = self._prepared.parameters, {}, 0
        with compat.without_subclass_overrides():
            tables = list(map(gradient_hooks, parameters))
        for at, parameter in itertools.compress(enumerate(parameters), tables):
            for hook in self._take_over(tables[at] or {}, parameter):
                hooked[parameter] = 1 << at
                asking |= (not hook.scales) << at
        self._shared, self._backward, self._agreed = 0, None, None
        options, parallelism = self._parallelism.options, self._parallelism
        is_shared = self._replicas.size > 1 and not parallelism.splits_forward
        if (
            loss is not None and is_shared and options.batch_statistics == "whole"
        ):  # so a message is about to leave
            leaves = set(leaves_of(loss)) if hooked else set()
            reached = sum(bit for one, bit in hooked.items() if graph_leaf(one) in leaves)
            own = _Hooked(reached, asking, parallelism.hooks.are_any, holds_assigned)
            self._bits, self._agreed = hooked, parallelism.world.lockstep.carry("hooks", own, _Hooked.merge)
        elif holds_assigned:
            parallelism.hooks.mirror_assigned(False)

    def settle(self) -> None:
        """Once the loss is weighed. A hook after accumulation needs the whole batch's sum, under `no_sync` too."""
        if self._agreed is not None:
            agreed, self._agreed = self._agreed(), None
            self._shared = agreed.reached & agreed.asking
            self._parallelism.sync |= agreed.after_accumulation
            if agreed.holds_assigned:
                self._parallelism.hooks.mirror_assigned(True)

    def run(self, hook: "_Hook", parameter: Tensor, gradient: Tensor) -> Tensor | None:
        scale = self._gradients.running_scale
        is_partial = self._replicas.size > 1 or self._parallelism.splits_forward
        if parameter not in self._prepared.parameters or not (is_partial or scale != 1):
            return hook.function(gradient)
        true = gradient if scale == 1 else gradient.float() / scale
        is_shared = self._is_shared(parameter)
        if is_shared or hook.is_linear:
            with _Linearity(shown := self._mean(true) if is_shared else true.clone()) as watch:
                result = hook.call(shown)
            only_looks = result is shown and not watch.has_written
            hook.scales = watch.is_linear and not only_looks
            if only_looks:
                return None
            hook.is_linear = watch.is_linear or not is_partial
        if not (is_shared or hook.is_linear):
            if self._parallelism.splits_forward:
                raise ShardwiseError(
                    f"A hook on {self._prepared.describe(parameter)} is not linear in the gradient, of which a "
                    "pipeline shows it one microbatch's at a time. Edit `grad` afterwards, or use clip_grad_value."
                )
            lockstep = self._parallelism.world.lockstep
            lockstep.log.remedies[_RUNNING] = _RUN_TOGETHER
            number = list(map(id, self._prepared.parameters)).index(id(parameter))
            lockstep.barrier(f"{_RUNNING} {self._prepared.describe(parameter)}, parameter {number}")
            result = hook.call(self._mean(true))
        if scale == 1:
            return result
        # A clamp would hide an overflow from the step.
        return torch.where(gradient.isfinite(), (result * scale).to(gradient.dtype), gradient)

    def _take_over(self, table: dict[Any, Any], parameter: Tensor) -> Iterator["_Hook"]:
        for key, hook in list(table.items()):
            if isinstance(hook, _Hook) and (hook.owner() is not self or hook.parameter() is not parameter):
                hook = hook.function  # from before a `release`
            if callable(hook) and not is_the_engines(hook):
                table[key] = hook = _Hook(hook, self, parameter)
            if isinstance(hook, _Hook):
                yield hook
            else:  # one of the engine's may run a user's, which it then takes by keyword
                yield from self._take_over(getattr(hook, "keywords", {}), parameter)

    def _is_shared(self, parameter: Tensor) -> bool:
        """Whether all ranks run its hooks in this backward, and one of them needs the mean."""
        if self._backward is None:
            self._backward = compat.backward_id()
        return self._backward == compat.backward_id() and bool(self._bits.get(parameter, 0) & self._shared)

    def _mean(self, gradient: Tensor) -> Tensor:
        total = self._replicas.sum(gradient.float() if gradient.itemsize < 4 else gradient)
        return (total / self._replicas.size).to(gradient.dtype)


class _Hooked(NamedTuple):
    """With a bit for each prepared parameter."""

    #: Those that have a hook, and that the loss leads to.
    reached: int
    #: Those with a hook that is not known to be a mask or a factor.
    asking: int
    after_accumulation: bool
    holds_assigned: bool

    def merge(self, other: "_Hooked") -> "_Hooked":
        return _Hooked(self.reached & other.reached, *map(operator.or_, self[1:], other[1:]))


class _Hook:
    """Holds neither its owner nor its parameter, since Python does not collect a cycle through a hook."""

    def __init__(
        self, function: Callable[[Tensor], Tensor | None], owner: ParameterHooks, parameter: Tensor
    ) -> None:
        self.function, self.owner, self.parameter = function, weakref.ref(owner), weakref.ref(parameter)
        #: Whether nothing else has been seen, and whether it was seen to change the gradient so.
        self.is_linear, self.scales = True, False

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
