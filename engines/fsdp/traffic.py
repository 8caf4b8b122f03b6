"""Sends a unit's all-gathers and reduce-scatters through the collectives seam."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.engines.collectives import Collectives, Finish
from shardwise.engines.fsdp.scratch import Scratch


@dataclasses.dataclass
class Traffic:
    #: The ranks that hold one copy of the model between them.
    shards: Collectives
    #: Under hybrid sharding, the ranks that hold the same shards as this one.
    copies: Collectives | None
    scratch: Scratch = dataclasses.field(default_factory=Scratch)

    def allocate(self, numel: int, dtype: torch.dtype, device: torch.device, *, briefly: bool) -> Tensor:
        if briefly and device.type == "cpu":
            return self.scratch.take(numel, dtype)
        return torch.empty(numel, dtype=dtype, device=device)


class _Pending(dist.Work):
    def __init__(self, finish: Finish) -> None:
        super().__init__()
        self._finish = finish

    def wait(self, timeout: object = None) -> bool:
        self._finish()
        return True


class AllGather:
    """FSDP2 calls this on its all-gather stream, with the input already in its place in the output."""

    def __init__(self, traffic: Traffic, before: Callable[[], None]) -> None:
        self._traffic, self._before = traffic, before

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self._traffic.allocate(size[0], dtype, device, briefly=True)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False
    ) -> dist.Work | None:
        self._before()
        shards = self._traffic.shards
        finish = shards.start_all_gather(output_tensor, [input_tensor.numel()] * shards.size)
        if output_tensor.is_cpu:  # which has no streams to overlap a prefetch on
            return _Pending(finish)
        finish()
        return None


class ReduceScatter:
    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self._next_is_input = True

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        """FSDP2 asks for the input, and then for the output, which lives on as the gradients."""
        is_input, self._next_is_input = self._next_is_input, not self._next_is_input
        return self._traffic.allocate(size[0], dtype, device, briefly=is_input)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        shards, copies = self._traffic.shards, self._traffic.copies
        shards.start_reduce_scatter(output_tensor, input_tensor, [output_tensor.numel()] * shards.size)()
        if copies is not None:
            copies.start_all_reduce(output_tensor)()
        if op == dist.ReduceOp.SUM:  # for fp16 and fp64, FSDP2 divides by itself
            output_tensor.mul_(shards.size)
