"""The fp32 values behind whole 16-bit gradients. A sharded gradient needs none: its shard is simply kept in fp32.

A gradient is always those values, rounded. Where the two disagree, the user has edited it, and the values follow.
"""

import collections
import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector
from torch.utils.hooks import RemovableHandle

from shardwise.engines import compat
from shardwise.engines.modules.gradient_hooks import OwnHook
from shardwise.engines.precision import widened
from shardwise.engines.sharding.gradient import rescale_each
from shardwise.engines.sharding.proxy import Effect, Operation, Proxy
from shardwise.engines.sharding.shards import is_dtensor, local


def flat_elements(total: int, *, on_gpu: bool) -> int:
    """The most of `total` masters' elements that share a flat tensor, so that a step takes a few operations for all.

    A CPU is quickest on what fits its cache. A GPU pays for each operation, and for a passing copy of one flat tensor.
    """
    return max(2**24, total // 4) if on_gpu else 2**16


class MasterGradients:
    """Keeps whole gradients in fp32 for as long as sums and factors would otherwise round them.

    A step with one backward and no clipping keeps nothing here until the optimizer runs. A rank that is not `alone`
    must never step on its own sum, even where that rounds to the ranks' mean.
    """

    def __init__(self, *, alone: bool) -> None:
        self.alone = alone
        self._hooks: dict[Tensor, list[RemovableHandle]] = {}
        #: What autograd is about to round.
        self._arriving: dict[Tensor, Tensor] = {}
        #: This rank's own sum over microbatches.
        self._sums: dict[Tensor, Any] = {}
        self._reduced: dict[Tensor, Tensor] = {}
        #: Gradients that are the same on all ranks, unless the parameter is in `_sums`.
        self._common: dict[Tensor, Tensor] = {}
        #: The version of each fp16 gradient when it was unscaled, since which it may show small values as zero.
        self._unscaled: dict[Tensor, int] = {}
        self._shown: dict[Tensor, weakref.ref[Tensor]] = {}
        #: Those that `widen` has prepared for their next `reduced`.
        self._widened: set[Tensor] = set()

    def __bool__(self) -> bool:
        """Ask this first on paths that run for each gradient: hashing a tensor runs Python."""
        return bool(self._hooks)

    def __contains__(self, parameter: Tensor) -> bool:
        return parameter in self._hooks

    def watch(self, parameter: Tensor) -> None:
        self._hooks[parameter] = [self._hook(parameter), OwnHook(self.commit).register(parameter)]

    def unwatch(self, parameter: Tensor) -> None:
        self.forget([parameter])
        for handle in self._hooks.pop(parameter, ()):
            handle.remove()

    def forget(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters if self._hooks else ():
            for table in (self._arriving, self._sums, self._reduced, self._common, self._unscaled):
                table.pop(parameter, None)
            self._widened.discard(parameter)
            self._show_plainly(parameter)

    @torch.no_grad()
    def widen(self, parameters: Iterable[Tensor]) -> None:
        """Do the work of `reduced` for many small gradients at once. Call that for each of them next."""
        table = self._sums if self.alone else self._reduced
        groups: dict[Any, dict[Tensor, Tensor]] = collections.defaultdict(dict)
        filled: collections.Counter[bool] = collections.Counter()
        watched = list(filter(self.__contains__, parameters if self._hooks else ()))
        with compat.without_subclass_overrides():
            is_on_gpu = any(one.is_cuda for one in watched[:1])
            capacity = flat_elements(sum(map(Tensor.numel, watched)), on_gpu=is_on_gpu)
        for parameter in watched:
            if (gradient := parameter.grad) is None or type(gradient) not in (Tensor, _Unscaled):
                continue
            if not gradient.is_sparse and gradient.is_contiguous() and gradient.numel() < capacity:
                self._follow_zeroing(parameter, gradient)
                is_known = table.get(parameter) is not None
                filled[is_known] += gradient.numel()
                groups[is_known, filled[is_known] // capacity][parameter] = gradient
        for (is_known, _), group in groups.items():
            known = parameters_to_vector(table[one].contiguous() for one in group) if is_known else None
            wide = widened(parameters_to_vector(group.values()), known)
            pieces = wide.split([gradient.numel() for gradient in group.values()])
            table.update({one: piece.view(one.shape) for one, piece in zip(group, pieces, strict=True)})
            self._widened.update(group)

    def reduced(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        """A reduced gradient in fp32. After editing the result, copy it to `gradient`."""
        if gradient.is_sparse:
            return gradient.float()
        table = self._sums if self.alone else self._reduced
        if parameter in self._widened:
            self._widened.remove(parameter)
        else:
            self._follow_zeroing(parameter, gradient)
            table[parameter] = widened(gradient, table.get(parameter))
        return table[parameter]

    def arrived(self, parameter: Tensor, total: Tensor, gradient: Tensor) -> None:
        """A reduction has given the fp32 `total`, which is rounded into `gradient`."""
        (self._sums if self.alone else self._reduced)[parameter] = total
        gradient.copy_(total)

    def rescale(self, parameter: Tensor, factor: float, *, is_reduced: bool) -> None:
        """Put the loss scale on its gradient, or take it off."""
        self._show_plainly(parameter)
        self._multiply(parameter, factor, is_reduced=is_reduced)
        if factor < 1 and (gradient := parameter.grad) is not None:
            self._unscaled[parameter] = compat.version(gradient)
            if type(gradient) is Tensor:
                self._shown[parameter] = weakref.ref(gradient)
                gradient.__class__ = _Unscaled
                vars(gradient)["scale"] = functools.partial(
                    _multiply_shown, weakref.ref(self), weakref.ref(parameter), is_reduced
                )

    def _show_plainly(self, parameter: Tensor) -> None:
        if (shown := self._shown.pop(parameter, None)) and type(gradient := shown()) is _Unscaled:
            gradient.__class__ = Tensor  # type: ignore[assignment]
            del vars(gradient)["scale"]

    def _multiply(self, parameter: Tensor, factor: float | Tensor, *, is_reduced: bool) -> None:
        assert parameter.grad is not None
        gradient = local(parameter.grad)
        if is_reduced or self.alone:
            total = self.reduced(parameter, gradient)
            if not self.alone:
                self._sums.pop(parameter, None)
        else:
            self._follow_zeroing(parameter, gradient)
            self._split_off_common(parameter, parameter.grad)
            total = self._sums[parameter] = widened(gradient, self._sums.get(parameter))
            if parameter in self._reduced:
                self._reduced[parameter].mul_(factor)
        gradient.copy_(total.mul_(factor))

    def mark_common(self, parameter: Tensor, gradient: Tensor) -> None:
        """`gradient` is reduced, so a later reduction need only send what is added to it."""
        self._common[parameter] = gradient

    def take(self, parameter: Tensor, gradient: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        """Before a reduction: the part of a gradient that all ranks have in common, and all of it, if known."""
        self._show_plainly(parameter)
        self._split_off_common(parameter, gradient)
        common, known = self._reduced.pop(parameter, None), self._sums.pop(parameter, None)
        total = None if known is None or gradient is None else widened(local(gradient), known)
        return None if self._common.pop(parameter, None) is None else common, total

    def commit(self, parameter: Tensor) -> None:
        """After autograd has added a gradient: replace its rounded sum by the rounding of the exact one."""
        if not self._hooks or parameter not in self._hooks:
            return
        total, hooks = self._arriving.pop(parameter, None), self._hooks[parameter]
        if compat.last_gradient_hook(parameter) != hooks[0].id:  # a later hook may have changed the gradient
            hooks[0].remove()
            hooks[0] = self._hook(parameter)
        elif total is not None and parameter.grad is not None:
            self._sums[parameter] = total
            with torch.no_grad():
                local(parameter.grad).copy_(total)

    def _hook(self, parameter: Tensor) -> RemovableHandle:
        hook = functools.partial(_before_accumulation, weakref.ref(self), weakref.ref(parameter))
        with compat.trainable(parameter):
            return parameter.register_hook(hook)

    @torch.no_grad()
    def _add(self, parameter: Tensor, new: Any) -> None:
        """Changes nothing that the user sees, since `torch.autograd.grad` calls this hook too."""
        before: Any = parameter.grad
        self._arriving.pop(parameter, None)
        if before is None:
            self.forget([parameter])
            return
        self._split_off_common(parameter, before)
        known = self._sums.setdefault(parameter, None)
        if before.is_sparse or before.requires_grad or new is None or new.requires_grad:
            return
        if is_dtensor(before) and before.placements != new.placements:
            return
        total = widened(local(before), known)
        self._arriving[parameter] = total.add_(local(new)) if known is None else total + local(new)

    def _follow_zeroing(self, parameter: Tensor, gradient: Tensor) -> None:
        version = self._unscaled.pop(parameter, None) if self._unscaled else None
        if version is not None and parameter.grad is not None and version != compat.version(parameter.grad):
            for known in (self._sums.get(parameter), self._reduced.get(parameter)):
                if known is not None:
                    known.mul_(gradient.any())

    def _split_off_common(self, parameter: Tensor, gradient: Tensor | None) -> None:
        if gradient is None or self._common.get(parameter) is not gradient:
            self._common.pop(parameter, None)
        elif parameter not in self._sums:
            common = self._sums[parameter] = widened(local(gradient), self._reduced.get(parameter))
            self._reduced[parameter] = common.nan_to_num(0.0, 0.0, 0.0)


class _Unscaled(Proxy):
    """An fp16 gradient without the loss scale, which shows its small values coarsely or as zero.

    A factor therefore goes to the fp32 values behind it. All else is done to the plain tensor.
    """

    #: Given this tensor and a factor. Returns False if it is its parameter's gradient no longer.
    scale: Callable[[Tensor, Any], bool]

    def shortcut(self, operation: Operation) -> Any:
        if operation.effect is Effect.ALIASES:
            alias = operation.run()
            alias.__class__, alias.scale = _Unscaled, self.scale
            return alias
        if operation.rescales and len(operation.args) > 1:
            factor = (
                operation.args[1]
                if "mul" in operation.name
                else 1 / torch.as_tensor(operation.args[1]).double()
            )
            if self.scale(self, factor):
                return self
        return operation.run() if all(type(one) in _PLAIN for one in operation.tensors) else NotImplemented

    @classmethod
    def compute(cls, operation: Operation) -> Any:
        if (scaled := rescale_each(operation)) is not None:
            return scaled
        with compat.without_subclass_overrides():
            plain = operation.map(lambda one: one.as_subclass(Tensor) if type(one) is cls else one)
        result = plain.run()
        return operation.args[0] if operation.args and result is plain.args[0] else result


_PLAIN = (Tensor, nn.Parameter, _Unscaled)


def _multiply_shown(
    reference: weakref.ref[MasterGradients],
    leaf: weakref.ref[Tensor],
    is_reduced: bool,
    shown: Tensor,
    factor: Any,
) -> bool:
    exact, parameter = reference(), leaf()
    if exact is None or parameter is None or parameter not in exact._shown:
        return False
    if parameter.grad is None or not parameter.grad.is_set_to(shown):
        return False
    exact._multiply(parameter, factor, is_reduced=is_reduced)
    exact._unscaled[parameter] = compat.version(parameter.grad)
    return True


def _before_accumulation(
    reference: weakref.ref[MasterGradients], parameter: weakref.ref[Tensor], gradient: Tensor
) -> None:
    if (exact := reference()) is not None and (leaf := parameter()) is not None:
        exact._add(leaf, gradient)
