"""BatchNorm over the combined batch, on any device. torch's own refuses CPUs."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from shardwise.engines.batch.completion import Replicas
from shardwise.engines.compat.subclasses import never_compiled
from shardwise.engines.modules.overrides import SharedForward

#: Gives the replicas, and whether this rank's batch counts.
Context = Callable[[], tuple[Replicas, bool]]


def is_stock(module: nn.Module) -> bool:
    return type(module).forward in (nn.BatchNorm1d.forward, nn.SyncBatchNorm.forward)


class Synchronised(SharedForward[Context]):
    """A deep copy of the model, such as a teacher, keeps it. A pickled one does not."""

    def __call__(self, input: Tensor) -> Tensor:
        norm: Any = self.module
        if self.context is None or not norm.training:
            return self.__wrapped__(input)
        return self._synchronised(norm, input, self.context)

    @never_compiled
    def _synchronised(self, norm: Any, input: Tensor, context: Context) -> Tensor:
        momentum, running = norm.momentum, (None, None)
        if norm.track_running_stats:
            norm.num_batches_tracked.add_(1)
            running = norm.running_mean, norm.running_var
            momentum = 1 / float(norm.num_batches_tracked) if momentum is None else momentum
        return over_all_ranks(input, *running, norm.weight, norm.bias, momentum or 0.0, norm.eps, *context())

    def __deepcopy__(self, memo: dict[int, Any]) -> "Synchronised":
        twin = memo[id(self)] = object.__new__(Synchronised)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


def over_all_ranks(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
    replicas: Replicas,
    counts: bool,
) -> Tensor:
    """As `batch_norm` in training. All replicas must call."""
    arguments = input, running_mean, running_var, weight, bias, momentum, eps, replicas, counts
    if has_torch_function((input,)):
        return handle_torch_function(over_all_ranks, (input,), *arguments)
    return _BatchNorm.apply(*arguments)


class _BatchNorm(torch.autograd.Function):
    """One collective each way. Only the input is kept for backward, and a GPU runs torch's fused kernels."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, *others: Any) -> Tensor:
        running_mean, running_var, weight, bias, momentum, eps, ctx.replicas, counts = others
        if not (input.ndim == 4 and input.is_contiguous(memory_format=torch.channels_last)):
            input = input.contiguous()
        ctx.is_fused = input.is_cuda and bool(input.numel())
        size = input.numel() // input.shape[1]
        if ctx.is_fused:
            mean, inverse = torch.batch_norm_stats(input, eps)
            variance = inverse.double() ** -2 - eps
        elif size:
            wide = input.to(torch.promote_types(input.dtype, torch.float32))
            mean, variance = torch.batch_norm_update_stats(wide, None, None, 0.0)
        else:
            mean = variance = input.new_zeros(input.shape[1], dtype=torch.float32)
        dtype, mean = mean.dtype, mean.double()  # since sums of squares lose the variance's digits
        own = torch.stack([torch.ones_like(mean), mean, variance + mean.square()]) * (size * counts)
        count, first, second = ctx.replicas.sum_(own)
        mean = first / count
        variance = (second / count - mean.square()).clamp(min=0)
        if running_mean is not None:
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_((variance * count / (count - 1).clamp(min=1)).to(running_var.dtype), momentum)
        mean, inverse = mean.to(dtype), (variance + eps).rsqrt().to(dtype)
        ctx.save_for_backward(input, weight, mean, inverse, count[:1])
        ctx.counts = counts
        if ctx.is_fused:
            return torch.batch_norm_elemt(input, weight, bias, mean, inverse, eps)
        scale = inverse if weight is None else inverse * weight
        shift = -mean * scale if bias is None else bias - mean * scale
        return torch.addcmul(_per_channel(shift, input), input, _per_channel(scale, input)).to(input.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, mean, inverse, count = ctx.saved_tensors
        needs_input, _, _, needs_weight, needs_bias, *_ = ctx.needs_input_grad
        if ctx.is_fused:
            gradient = gradient.contiguous(
                memory_format=torch.contiguous_format if input.is_contiguous() else torch.channels_last
            )
            total, moment, _, _ = torch.batch_norm_backward_reduce(
                gradient, input, mean, inverse, weight, True, False, False
            )
        else:
            dims = [dim for dim in range(input.ndim) if dim != 1]
            centred = input - _per_channel(mean, input)
            total, moment = gradient.sum(dims, dtype=mean.dtype), (gradient * centred).sum(dims)
        for_weight = (moment * inverse).to(weight.dtype) if needs_weight else None
        for_bias, for_input = total if needs_bias else None, None
        if needs_input:  # a rank's statistics reach every rank's loss
            total, moment = ctx.replicas.sum_(torch.stack([total, moment])) * ctx.counts
            if ctx.is_fused:
                for_input = torch.batch_norm_backward_elemt(
                    gradient, input, mean, inverse, weight, total, moment, count.int()
                )
            else:
                scale, count = inverse if weight is None else inverse * weight, count.to(mean.dtype)
                centred.mul_(_per_channel(-moment / count * inverse.square(), input))
                centred.add_(gradient).sub_(_per_channel(total / count, input))
                centred.mul_(_per_channel(scale, input))
                for_input = centred.to(input.dtype)
        return for_input, None, None, for_weight, for_bias, None, None, None, None


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view(1, -1, *[1] * (like.ndim - 2))
