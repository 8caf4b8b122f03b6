"""The backend's own collectives, for tensors on a GPU."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from shardwise.engines.collectives.base import Collectives, Finish, segments
from shardwise.engines.compat.distributed import all_gather_flat, reduce_scatter_flat


class NativeCollectives(Collectives):
    """NCCL runs these on its own stream, after the work queued so far, and keeps their tensors alive.

    gloo moves GPU tensors by all-reduce and broadcast only, so it gets both patterns from those.
    """

    buffers_in_flight = 2

    @property
    def _nccl(self) -> bool:
        return not self.blocks_the_host

    @override
    def start_reduce_scatter(self, output: Tensor, flat: Tensor, sizes: Sequence[int]) -> Finish:
        if not self._nccl:
            finish = self.start_all_reduce(flat)
            return self._finish("", [], lambda: (finish(), output.copy_(segments(flat, sizes)[self.rank])))
        how: dict[str, Any] = {"op": dist.ReduceOp.AVG, "group": self.group, "async_op": True}
        if len(set(sizes)) == 1:
            work = reduce_scatter_flat(_real(output), _real(flat), **how)
        else:
            work = dist.reduce_scatter(_real(output), [_real(one) for one in segments(flat, sizes)], **how)
        return self._finish("a reduce-scatter", [work])

    @override
    def start_all_gather(self, flat: Tensor, sizes: Sequence[int]) -> Finish:
        parts = segments(flat, sizes)
        if self._nccl and len(set(sizes)) == 1:
            works = [all_gather_flat(flat, parts[self.rank], group=self.group, async_op=True)]
        else:
            works = [
                dist.broadcast(part, group=self.group, group_src=rank, async_op=True)
                for rank, part in enumerate(parts)
                if part.numel()
            ]
        return self._finish("an all-gather", works)

    @override
    def start_all_reduce(self, flat: Tensor, source: Tensor | None = None) -> Finish:
        operation = dist.ReduceOp.AVG if self._nccl else dist.ReduceOp.SUM
        if not self._nccl:  # before the sum, which could overflow in fp16
            torch.mul(flat if source is None else source, 1 / self.size, out=flat)
        elif source is not None:
            flat.copy_(source)
        with self._waiting("an all-reduce"):
            work = dist.all_reduce(flat, op=operation, group=self.group, async_op=True)
        return self._finish("an all-reduce", [work])


def _real(flat: Tensor) -> Tensor:
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat
