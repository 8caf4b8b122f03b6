"""The backend's own collectives, for tensors on a GPU."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from shardwise.engines.collectives.base import (
    ALL_GATHER,
    ALL_REDUCE,
    REDUCE_SCATTER,
    Collectives,
    Finish,
    finished,
    segments,
)
from shardwise.engines.compat.distributed import all_gather_flat, reduce_scatter_flat


class NativeCollectives(Collectives):
    """NCCL runs these on its own stream, after the work queued so far, and keeps their tensors alive.

    Its rings and trees round a 16-bit sum at every hop. An all-to-all would round once, but between nodes it sends
    each rank's share over the network by itself, so fp32 sums are had by sending fp32.
    """

    buffers_in_flight = 2

    @override
    def _reduce_scatter(self, output: Tensor, flat: Tensor, sizes: Sequence[int]) -> Finish:
        how: dict[str, Any] = {"group": self.group, "async_op": True}
        parts = segments(flat, sizes)
        mean = output if output.dtype == flat.dtype else parts[self.rank]
        with self._waiting(REDUCE_SCATTER):
            if len(set(sizes)) == 1:
                work = reduce_scatter_flat(_real(mean), _real(flat), dist.ReduceOp.AVG, **how)
            else:
                work = dist.reduce_scatter(_real(mean), list(map(_real, parts)), dist.ReduceOp.AVG, **how)
        return self._finish(REDUCE_SCATTER, [work], lambda: mean is output or output.copy_(mean))

    @override
    def _all_gather(self, flat: Tensor, sizes: Sequence[int]) -> Finish:
        parts = segments(flat, sizes)
        with self._waiting(ALL_GATHER):
            if len(set(sizes)) == 1:
                works = [all_gather_flat(flat, parts[self.rank], group=self.group, async_op=True)]
            else:
                works = _broadcast_each(parts, self.group)
        return self._finish(ALL_GATHER, works)

    @override
    def _all_reduce(self, flat: Tensor, source: Tensor | None) -> Finish:
        if source is not None:
            flat.copy_(source)
        with self._waiting(ALL_REDUCE):
            work = dist.all_reduce(flat, dist.ReduceOp.AVG, group=self.group, async_op=True)
        return self._finish(ALL_REDUCE, [work])


class GlooOnGpuCollectives(Collectives):
    """gloo moves GPU tensors by all-reduce and broadcast only. 16-bit values travel in fp32."""

    buffers_in_flight = 2

    @override
    def _reduce_scatter(self, output: Tensor, flat: Tensor, sizes: Sequence[int]) -> Finish:
        return self._mean(flat, lambda mean: output.copy_(segments(mean, sizes)[self.rank]))

    @override
    def _all_gather(self, flat: Tensor, sizes: Sequence[int]) -> Finish:
        with self._waiting(ALL_GATHER):
            return self._finish(ALL_GATHER, _broadcast_each(segments(flat, sizes), self.group))

    @override
    def _all_reduce(self, flat: Tensor, source: Tensor | None) -> Finish:
        return self._mean(flat if source is None else source, flat.copy_)

    @override
    def _all_to_all(self, output: Tensor, flat: Tensor, sizes: Sequence[Sequence[int]]) -> Finish:
        super()._all_to_all(on_host := torch.empty_like(output, device="cpu"), flat.cpu(), sizes)()
        output.copy_(on_host)
        return finished

    def _mean(self, flat: Tensor, deliver: Callable[[Tensor], object]) -> Finish:
        total = flat.to(torch.promote_types(flat.dtype, torch.float32), copy=True)
        with self._waiting(ALL_REDUCE):
            work = dist.all_reduce(total, group=self.group, async_op=True)
        return self._finish(ALL_REDUCE, [work], lambda: deliver(total.div_(self.size)))


def _broadcast_each(parts: Sequence[Tensor], group: dist.ProcessGroup | None) -> list[Any]:
    return [
        dist.broadcast(part, group=group, group_src=rank, async_op=True)
        for rank, part in enumerate(parts)
        if part.numel()
    ]


def _real(flat: Tensor) -> Tensor:
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat
