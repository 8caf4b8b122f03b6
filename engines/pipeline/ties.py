"""Parameters that several ranks of one pipeline use. Each has a copy, and all copies get the summed gradient."""

import contextlib
from collections.abc import Iterator, Sequence, Set

import torch
from torch import Tensor

from shardwise.engines.collectives import Collectives
from shardwise.engines.ranks.grid import Grid
from shardwise.engines.ranks.world import World
from shardwise.engines.sharding.shards import local


class Ties:
    def __init__(self, world: World, grid: Grid) -> None:
        self._world, self._grid = world, grid
        #: In one order on all ranks, with the holders' collectives where this rank is one of them.
        self._tied: dict[Tensor, Collectives | None] = {}

    def __contains__(self, parameter: Tensor) -> bool:
        return parameter in self._tied

    def add(self, parameter: Tensor, holders: Sequence[int]) -> None:
        """All ranks must call."""
        pipelines = self._grid.groups("stage")
        partition = [[ranks[index] for index in holders] for ranks in pipelines]
        partition += [
            [rank] for ranks in pipelines for index, rank in enumerate(ranks) if index not in holders
        ]
        collectives = self._world.collectives(partition, lane="ties")
        self._tied[parameter] = collectives if collectives.size > 1 else None
        self.follow_first_holder({parameter})

    def follow_first_holder(self, parameters: Set[Tensor]) -> None:
        """Make the copies of those that are tied equal."""
        for parameter, holders in self._tied.items():
            if holders is not None and parameter in parameters:
                holders.broadcast_([local(parameter)])

    def remove(self, parameters: Sequence[Tensor]) -> None:
        for parameter in parameters:
            self._tied.pop(parameter, None)

    @contextlib.contextmanager
    def summing(self) -> Iterator[None]:
        """Around one batch. Gradients from before it are sums already, and are set aside meanwhile."""
        earlier = {parameter: parameter.grad for parameter in self._tied}
        for parameter in earlier:
            parameter.grad = None
        try:
            yield
            if self._tied:
                self._sum()
        finally:
            for parameter, gradient in earlier.items():
                if gradient is not None:
                    parameter.grad = gradient if parameter.grad is None else gradient.add_(parameter.grad)

    def _sum(self) -> None:
        lockstep = self._world.lockstep_of(self._grid.groups("stage"))
        used = lockstep.any(
            "summing tied gradients", [parameter.grad is not None for parameter in self._tied]
        )
        for (parameter, holders), is_used in zip(self._tied.items(), used, strict=True):
            if is_used and holders is not None:
                gradient = (
                    torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
                )
                parameter.grad = gradient.contiguous()
                holders.sum_(local(parameter.grad))
