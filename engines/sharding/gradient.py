"""What `parameter.grad` is while no rank holds that gradient whole. Optimizer state borrows the class."""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from shardwise.engines.compat.subclasses import storageless
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.sharding.on_demand import (
    Gathered,
    GatheredOnDemand,
    call_on_whole,
    expire_views,
    guard_assignments,
    whole_copy,
)
from shardwise.engines.sharding.proxy import Operation
from shardwise.engines.sharding.shards import local


@dataclasses.dataclass(slots=True)
class GradientPieces:
    """The gradient is the sum of what was reduced and the ranks' mean of what was not."""

    #: Finishes the reduction and assembles the gradient. All ranks must call.
    gather: Callable[["GradientPieces"], Gathered]
    #: This rank's shard of the ranks' mean so far. Empty if it owns none of the parameter.
    reduced: Tensor | None = None
    #: The whole gradient of this rank's own batches since then.
    unreduced: Tensor | None = None
    #: False for optimizer state, which is a shard alone.
    is_sum: bool = True

    def add(self, gradient: Tensor) -> None:
        if self.unreduced is None:
            self.unreduced = gradient.to_dense() if gradient.is_sparse else gradient.clone()
        else:
            self.unreduced += gradient

    def move_out(self) -> None:
        """Take memory of its own, because its bucket's is about to be used again."""
        self.reduced, self.unreduced = (
            one if one is None else one.clone() for one in (self.reduced, self.unreduced)
        )

    def widen(self) -> None:
        """For a weight with a master, before a factor that 16 bits would not bear."""
        self.reduced, self.unreduced = (
            one if one is None else one.float() for one in (self.reduced, self.unreduced)
        )

    def held(self) -> list[Tensor]:
        return [local(piece) for piece in (self.reduced, self.unreduced) if piece is not None]

    def belongs_to(self, parameter: Tensor) -> bool:
        """False for what `parameter.grad = other.grad` assigned, which is laid out like the other."""
        return isinstance(self.gather, _Gatherer) and self.gather.parameter() is parameter


def gatherer(method: Callable[[Any], Gathered], parameter: Tensor) -> Callable[[GradientPieces], Gathered]:
    """Gathers by `method(parameter)`."""
    return _Gatherer(weakref.WeakMethod(method), weakref.ref(parameter))


@dataclasses.dataclass(slots=True)
class _Gatherer:
    """Holds neither, because Python does not collect a cycle through `grad`."""

    method: Callable[[], Any]
    parameter: Callable[[], Any]

    def __call__(self, pieces: GradientPieces) -> Gathered:
        method, parameter = self.method(), self.parameter()
        if method is None or parameter is None:
            return _refuse_kept(pieces)
        attached = parameter.grad
        if isinstance(attached, ShardedGradient) and attached.pieces is pieces:
            return method(parameter)
        parameter.grad = ShardedGradient(parameter, pieces)  # one that the user kept past `zero_grad`
        try:
            return method(parameter)
        finally:
            parameter.grad = attached


def _refuse_kept(_: GradientPieces) -> Gathered:
    raise ShardwiseError(
        "This sharded gradient has outlived its parameter or its engine. Keep `parameter.grad.clone()` instead."
    )


def _held_whole(pieces: GradientPieces) -> Gathered:
    assert pieces.unreduced is not None
    return Gathered(pieces.unreduced, lambda _: None)


class ShardedGradient(GatheredOnDemand):
    """A tensor of the parameter's shape with no memory of its own.

    The pieces live and die with it, so every way to drop or zero a gradient works, whoever calls it: the
    engine, the optimizer, a module or `parameter.grad = None`.
    """

    pieces: GradientPieces
    is_alias = False

    def __new__(cls, like: Tensor, pieces: GradientPieces) -> Self:
        guard_assignments()
        gradient = storageless(cls, like)
        gradient.pieces = pieces
        return gradient

    def __init__(self, like: Tensor, pieces: GradientPieces) -> None:
        """Nothing is left to do, but Tensor's own would reject the arguments."""

    def gathered(self) -> Gathered:
        return self.pieces.gather(self.pieces)

    def to_local(self) -> Tensor:
        """This rank's shard, as for a DTensor."""
        reduced = self.pieces.reduced
        return torch.empty(0, dtype=self.dtype, device=self.device) if reduced is None else local(reduced)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedGradient(shape={tuple(self.shape)}, local={self.to_local()!r})"

    def alias(self) -> Tensor:
        alias = ShardedGradient(self, self.pieces)
        alias.is_alias = True
        return alias

    def assign(self, values: Tensor) -> None:
        if isinstance(values, ShardedGradient) and values.pieces is self.pieces:
            return
        values = whole_copy(values)
        if self.is_alias:
            self.pieces = GradientPieces(_held_whole, None, values)
            return
        before, earlier = whole_copy(self), self.pieces
        self.pieces = dataclasses.replace(earlier)
        earlier.gather, earlier.reduced, earlier.unreduced = _held_whole, None, before
        call_on_whole(Operation(Tensor.copy_, (self, values)))

    def shortcut(self, operation: Operation) -> Any:
        is_of_state = not self.pieces.is_sum and operation.writes_each_element and len(operation.tensors) == 1
        if not (operation.rescales or is_of_state):
            return super().shortcut(operation)
        expire_views()
        for piece in self.pieces.held():
            # An offloaded piece takes no factor from the device.
            others = (
                one.cpu() if piece.is_cpu and type(one) is Tensor else one for one in operation.args[1:]
            )
            operation.function(piece, *others, **operation.kwargs)
        return self

    @classmethod
    def compute(cls, operation: Operation) -> Any:
        if operation.name == "_foreach_zero_":  # as `zero_grad` may, on one rank too
            return [gradient.zero_() for gradient in operation.args[0]]
        return rescale_each(operation) or call_on_whole(operation)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Autograd adds the next backward's gradient here."""
        if func not in (torch.ops.aten.add_.Tensor, torch.ops.aten.add.Tensor):
            return super().__torch_dispatch__(func, types, args, kwargs)
        gradient, addend = args if isinstance(args[0], cls) else args[::-1]
        expire_views()
        gradient.pieces.add(addend.detach())
        return gradient if func is torch.ops.aten.add_.Tensor else cls(gradient, gradient.pieces)


def rescale_each(operation: Operation) -> list[Tensor] | None:
    """Run a foreach product or quotient as each tensor's own, which a gradient knows how to do exactly."""
    if operation.name not in ("_foreach_mul_", "_foreach_div_") or operation.kwargs:
        return None
    tensors, factors = operation.args
    each = factors if isinstance(factors, list | tuple) else [factors] * len(tensors)
    return [getattr(one, operation.name[-4:])(factor) for one, factor in zip(tensors, each, strict=True)]


def held_by(parameter: Tensor) -> list[Tensor]:
    """The plain tensors in which this rank keeps a parameter's gradient."""
    if type(gradient := parameter.grad) is ShardedGradient:
        return gradient.pieces.held()
    return [] if gradient is None else [local(gradient)]
