"""Sends a unit's all-gathers and reduce-scatters through the collectives seam."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.engines.collectives import Collectives


@dataclasses.dataclass
class Traffic:
    #: The ranks that hold one copy of the model between them.
    shards: Collectives
    #: Under hybrid sharding, the ranks that hold the same shards as this one.
    copies: Collectives | None


class _Allocating:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class AllGather(_Allocating):
    """FSDP2 calls this on its all-gather stream, with the input already in its place in the output."""

    def __init__(self, traffic: Traffic, before: Callable[[], None]) -> None:
        self._shards, self._before = traffic.shards, before

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False
    ) -> None:
        self._before()
        self._shards.start_all_gather(output_tensor, [input_tensor.numel()] * self._shards.size)()


class ReduceScatter(_Allocating):
    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        shards, copies = self._traffic.shards, self._traffic.copies
        shards.start_reduce_scatter(output_tensor, input_tensor, [output_tensor.numel()] * shards.size)()
        if copies is not None:
            copies.start_all_reduce(output_tensor)()
        if op == dist.ReduceOp.SUM:  # for fp16 and fp64, FSDP2 divides by itself
            output_tensor.mul_(shards.size)
