"""Sharded parameters that user code can still treat as whole ones."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise.engines import compat
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.sharding.gradient import GradientPieces, ShardedGradient, gatherer
from shardwise.engines.sharding.on_demand import (
    Gathered,
    GatheredOnDemand,
    call_on_whole,
    function_name,
    reads_only_metadata,
)

_CONVERSIONS = frozenset(["to", "cpu", "cuda", "float", "double", "half", "bfloat16", "contiguous"])


class ShardedParameter(DTensor, GatheredOnDemand):
    """Outside its unit's forward, as in `model.generate()` or a penalty, each use gathers it on demand."""

    __slots__ = ()
    #: The parameter itself, also on a detached alias of it.
    origin: Tensor
    parallelism: Parallelism

    @classmethod
    def adopt(
        cls, dtensor: Any, parallelism: Parallelism, origin: Tensor | None = None
    ) -> "ShardedParameter":
        dtensor.__class__ = cls
        dtensor.parallelism, dtensor.origin = parallelism, dtensor if origin is None else origin
        return dtensor

    def gathered(self) -> Gathered:
        return Gathered(_Gather.apply(self), self._write)

    def gradient_pieces(self) -> GradientPieces | None:
        """What `grad` consists of, after making it a `ShardedGradient` if FSDP2 or the user assigned it."""
        with compat.without_subclass_overrides():
            gradient = self.grad
            if gradient is None or isinstance(gradient, ShardedGradient):
                return None if gradient is None else gradient.pieces
            if isinstance(gradient, DTensor):
                return self.new_gradient(reduced=gradient)
            return self.new_gradient(unreduced=gradient.to_dense())

    def new_gradient(
        self, *, reduced: Tensor | None = None, unreduced: Tensor | None = None
    ) -> GradientPieces:
        pieces = GradientPieces(gatherer(self.parallelism.gather_gradient, self), reduced, unreduced)
        with compat.without_subclass_overrides():
            self.grad = ShardedGradient(self, pieces)
        return pieces

    def _write(self, whole: Tensor) -> None:
        if (shard := self.parallelism.shard(self.origin)) is not None:
            shard.fill(shard.values, whole.detach())
        self.parallelism.publish([self.origin])

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise ShardwiseError(
            "This rank holds only a shard of the model, so saving or copying it would lose the rest. "
            "Use engine.save(...) or engine.full_state_dict(model), on all ranks."
        )

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.grad:
            raise ShardwiseError(
                "Sharded parameters are not in the graph, so torch.autograd.grad cannot differentiate by them. "
                "Use engine.backward(loss, inputs=...) and read their `grad`, or use engine 'sharded_ddp'."
            )
        if getattr(func, "__name__", "") == "__set__" and func.__self__.__name__ == "data":
            args[0]._write(args[1].clone())
            return None
        with compat.without_subclass_overrides():
            if reads_only_metadata(func):
                return func(*args, **(kwargs or {}))
            name, first = function_name(func), args[0] if args else None
            if isinstance(first, cls):
                if name in ("detach", "data"):
                    # Not `first.detach()`: torch 2.9 cannot take views of a DTensor subclass.
                    alias = compat.dtensor_like(compat.local_tensor(first).detach(), first)
                    return cls.adopt(alias, first.parallelism, first.origin)
                if name in _CONVERSIONS and func(*args, **(kwargs or {})) is first:
                    return first
                if name == "copy_" and type(args[1]) is Tensor and args[1].shape == first.shape:
                    first._write(args[1])  # load_state_dict needs no gather
                    return first
        return call_on_whole(func, args, kwargs)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: ShardedParameter) -> Tensor:
        ctx.parameter, parallelism = parameter.origin, parameter.parallelism
        return parallelism.assemble(
            parameter.origin, compat.local_tensor(parameter), "reading a sharded parameter"
        )

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        parameter, parallelism = ctx.parameter, ctx.parameter.parallelism
        parallelism.world.lockstep.exchange(
            f"reducing the gradient of a parameter of shape {tuple(parameter.shape)}"
        )
        mean = gradient.to_dense().clone(memory_format=torch.contiguous_format)
        parallelism.replicas.start_all_reduce(mean.view(-1))()
        values = torch.empty_like(compat.local_tensor(parameter))
        if (shard := parallelism.shard(parameter)) is not None:
            shard.fill(values, mean)
        if mean.is_cuda:  # FSDP2 may still be writing this parameter's gradient on its own stream
            torch.cuda.synchronize()
        compat.after_backward(parameter.gradient_pieces)
        return compat.dtensor_like(values, parameter)
