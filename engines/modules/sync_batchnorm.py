"""BatchNorm over the combined batch, on any device. torch's own refuses CPUs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.engines.collectives import Collectives
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.modules.overrides import ForwardOverride

_STOCK_FORWARDS = (nn.BatchNorm1d.forward, nn.SyncBatchNorm.forward)


def refuse_custom_batchnorm(name: str, module: nn.Module) -> None:
    if type(module).forward not in _STOCK_FORWARDS:
        raise ShardwiseError(
            f"sync_bn cannot replace the forward of '{name}', because {type(module).__name__} has its own. "
            "Use torch's BatchNorm there, or turn sync_bn off."
        )


class Synchronised(ForwardOverride):
    """`counted` says whether this rank's batch is real, not a filler that keeps it in step.

    `meet` is called before each collective.
    """

    def __init__(
        self, module: nn.Module, replicas: Collectives, counted: Callable[[], bool], meet: Callable[[], None]
    ) -> None:
        super().__init__(module)
        self._replicas, self._counted, self._meet = replicas, counted, meet

    @torch.compiler.disable
    def __call__(self, input: Tensor) -> Tensor:
        norm: Any = self.module
        if not norm.training or self._replicas.size == 1:
            return self.__wrapped__(input)
        wide = input.to(torch.promote_types(input.dtype, torch.float32))
        count, mean, variance = self._statistics(wide)
        if norm.track_running_stats:
            with torch.no_grad():
                norm.num_batches_tracked += 1
                weight = norm.momentum if norm.momentum is not None else 1 / norm.num_batches_tracked
                norm.running_mean += weight * (mean - norm.running_mean)
                norm.running_var += weight * (variance * count / (count - 1).clamp(min=1) - norm.running_var)
        shape = (1, -1) + (1,) * (input.ndim - 2)
        scale = torch.rsqrt(variance + norm.eps)
        output = (wide - mean.view(shape)) * (scale if norm.weight is None else scale * norm.weight).view(
            shape
        )
        return (output if norm.bias is None else output + norm.bias.view(shape)).to(input.dtype)

    def _statistics(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Combined from each rank's mean and variance, since sums of squares lose the variance's digits."""
        dims = [dim for dim in range(values.ndim) if dim != 1]
        if values.numel():
            variance, mean = torch.var_mean(values, dims, correction=0)
        else:
            variance = mean = values.sum(dims)
        count = torch.full_like(mean, values.numel() // values.shape[1] * self._counted())
        counts, means, variances = _AllRows.apply(
            torch.stack([count, mean, variance]), self._replicas, self._meet
        ).unbind(1)
        total = counts.sum(0)
        mean = (counts * means).sum(0) / total
        return total, mean, (counts * (variances + (means - mean) ** 2)).sum(0) / total


class _AllRows(torch.autograd.Function):
    """Every rank's tensor, stacked. A rank's statistics reach all losses, so their gradients are summed."""

    @staticmethod
    def forward(ctx: Any, row: Tensor, replicas: Collectives, meet: Callable[[], None]) -> Tensor:
        ctx.replicas, ctx.meet = replicas, meet
        rows = row.new_zeros(replicas.size, *row.shape)
        rows[replicas.rank] = row
        meet()
        replicas.sum_(rows)
        return rows

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        ctx.meet()
        ctx.replicas.sum_(total)
        return total[ctx.replicas.rank], None, None
