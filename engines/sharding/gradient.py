"""What `parameter.grad` is while no rank holds that gradient whole."""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from shardwise.engines import compat
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.sharding.on_demand import (
    Gathered,
    GatheredOnDemand,
    call_on_whole,
    function_name,
    reads_only_metadata,
)
from shardwise.engines.sharding.shards import is_dtensor, local


@dataclasses.dataclass(slots=True)
class GradientPieces:
    """The gradient is the sum of what was reduced and the ranks' mean of what was not."""

    #: Finishes the reduction and assembles the gradient. All ranks must call.
    gather: Callable[[], Gathered]
    #: This rank's shard of the ranks' mean so far. Empty if it owns none of the parameter.
    reduced: Tensor | None = None
    #: The whole gradient of this rank's own batches since then.
    unreduced: Tensor | None = None

    def add(self, gradient: Tensor) -> None:
        if self.unreduced is None:
            self.unreduced = gradient.to_dense() if gradient.is_sparse else gradient.clone()
        else:
            self.unreduced += gradient

    def held(self) -> list[Tensor]:
        return [local(piece) for piece in (self.reduced, self.unreduced) if piece is not None]


def gatherer(method: Callable[[Any], Gathered], parameter: Tensor) -> Callable[[], Gathered]:
    """`method(parameter)`, holding neither, because Python does not collect a cycle through `grad`."""
    references: list[Any] = [weakref.WeakMethod(method), weakref.ref(parameter)]
    return lambda: references[0]()(references[1]())


class ShardedGradient(GatheredOnDemand, Tensor):
    """A tensor of the parameter's shape with no memory of its own.

    The pieces live and die with it, so every way to drop or zero a gradient works, whoever calls it: the
    engine, the optimizer, a module or `parameter.grad = None`.
    """

    pieces: GradientPieces

    def __new__(cls, like: Tensor, pieces: GradientPieces) -> Self:
        gradient = compat.storageless(cls, like)
        gradient.pieces = pieces
        return gradient

    def __init__(self, like: Tensor, pieces: GradientPieces) -> None:
        """Nothing is left to do, but Tensor's own would reject the arguments."""

    def gathered(self) -> Gathered:
        return self.pieces.gather()

    def to_local(self) -> Tensor:
        """This rank's shard, as for a DTensor."""
        reduced = self.pieces.reduced
        return torch.empty(0, dtype=self.dtype, device=self.device) if reduced is None else local(reduced)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedGradient(shape={tuple(self.shape)}, local={self.to_local()!r})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        with compat.without_subclass_overrides():
            if reads_only_metadata(func):
                return func(*args, **(kwargs or {}))
            name, first = function_name(func), args[0] if args else None
            if name in ("data", "detach"):
                return ShardedGradient(args[0], args[0].pieces)
            # Zeroing and scaling act on each piece alone, and need no other rank.
            if name == "_foreach_zero_":
                for gradient in args[0]:
                    for piece in gradient.pieces.held() if isinstance(gradient, cls) else [gradient]:
                        piece.zero_()
                return None
            if isinstance(first, cls) and not kwargs and (name == "zero_" or _scales(name, args)):
                for piece in first.pieces.held():
                    func(piece, *args[1:])
                return first
        return call_on_whole(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached from autograd only, which adds the next backward's gradient."""
        if func not in (torch.ops.aten.add_.Tensor, torch.ops.aten.add.Tensor):
            raise ShardwiseError(
                f"{func} needs a whole gradient, which this engine does not keep. Use 'ddp'."
            )
        gradient, addend = args if isinstance(args[0], cls) else args[::-1]
        pieces = gradient.pieces
        if is_dtensor(addend):  # reduced already, by the gather on demand that it came through
            pieces.reduced = addend.clone() if pieces.reduced is None else pieces.reduced + addend
        else:
            pieces.add(addend.detach())
        return gradient if func is torch.ops.aten.add_.Tensor else cls(gradient, pieces)


def _scales(name: str, args: tuple[Any, ...]) -> bool:
    if name not in ("mul_", "div_", "__imul__", "__itruediv__") or len(args) != 2:
        return False
    return isinstance(args[1], int | float) or (type(args[1]) is Tensor and args[1].ndim == 0)
