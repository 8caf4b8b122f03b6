"""Parameters that several ranks of one pipeline use. Each has a copy, and all copies get the summed gradient."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from shardwise.engines.collectives import Collectives
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.modules.master_gradients import MasterGradients
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.precision import widened
from shardwise.engines.ranks.grid import Grid
from shardwise.engines.ranks.world import World
from shardwise.engines.sharding.checksums import checksum
from shardwise.engines.sharding.shards import local
from shardwise.engines.tensor_parallel.copies import follow_first_gradients


class Ties:
    """Sums `are_final` if no reduction over replicas follows."""

    def __init__(self, world: World, grid: Grid, wide: MasterGradients, *, are_final: bool) -> None:
        self._world, self._grid, self._wide, self._are_final = world, grid, wide, are_final
        #: In one order on all ranks, with the holders' collectives where this rank is one of them.
        self._tied: dict[Tensor, Collectives | None] = {}
        #: The fp32 sums behind the 16-bit gradients of weights that have masters.
        self._exact: dict[Tensor, Tensor] = {}

    def __contains__(self, parameter: Tensor) -> bool:
        return parameter in self._tied

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._tied)

    def add(self, parameter: Tensor, holders: Sequence[int]) -> None:
        """All ranks must call."""
        pipelines = self._grid.groups("stage")
        partition = [[ranks[index] for index in holders] for ranks in pipelines]
        partition += [
            [rank] for ranks in pipelines for index, rank in enumerate(ranks) if index not in holders
        ]
        collectives = self._world.collectives(partition, lane="ties")
        self._tied[parameter] = collectives if collectives.size > 1 else None

    def add_everywhere(self, parameters: Sequence[Tensor]) -> None:
        """Those of no model. A gradient from before is on the stages that used one, or alike on all of them."""
        marks = [None if p.grad is None else checksum(p.grad).item() for p in parameters]
        by_stage = self._world.lockstep_of(self._grid.groups("stage")).gather("adopting parameters", marks)
        differing = {
            p: set(seen) for p, *seen in zip(parameters, *by_stage, strict=True) if len(set(seen)) > 1
        }
        is_unclear = any(seen.isdisjoint([None, 0]) for seen in differing.values())
        if self._world.lockstep.any("adopting parameters", [is_unclear])[0]:
            raise ShardwiseError(
                "A parameter of no prepared model has another gradient on each pipeline stage, and nothing tells "
                "which part of it they share. Pass its optimizer to prepare before the first backward."
            )
        for parameter in parameters:
            self.add(parameter, range(self._grid.stages))
            if parameter in differing and (holders := self._tied[parameter]):
                self._sum(parameter, holders, None)

    def remove(self, parameters: Sequence[Tensor]) -> None:
        self.forget(parameters)
        for parameter in parameters:
            self._tied.pop(parameter, None)

    def forget(self, parameters: Sequence[Tensor]) -> None:
        """Their gradients have been used."""
        for parameter in parameters if self._exact else ():
            self._exact.pop(parameter, None)

    def equalise_gradients(self, parallelism: Parallelism) -> None:
        for parameter, holders in self._tied.items():
            if holders is not None:
                follow_first_gradients([parameter], holders, parallelism)

    @contextlib.contextmanager
    def summing(self) -> Iterator[None]:
        """Around one batch. Gradients from before it are sums already, and are set aside meanwhile."""
        held = {parameter: holders for parameter, holders in self._tied.items() if holders is not None}
        earlier = {parameter: parameter.grad for parameter in held}
        for parameter in held:
            parameter.grad = None
        try:
            yield
            if self._tied:
                lockstep = self._world.lockstep_of(self._grid.groups("stage"))
                flags = [parameter in held and parameter.grad is not None for parameter in self._tied]
                for parameter in itertools.compress(
                    self._tied, lockstep.any("summing tied gradients", flags)
                ):
                    if parameter in held:
                        self._sum(parameter, held[parameter], earlier.pop(parameter))
        finally:
            for parameter, gradient in earlier.items():
                parameter.grad = gradient

    @torch.no_grad()
    def _sum(self, parameter: Tensor, holders: Collectives, earlier: Tensor | None) -> None:
        if parameter.grad is None:
            parameter.grad = torch.zeros(parameter.shape, dtype=parameter.dtype, device=parameter.device)
        elif parameter.grad.is_sparse:
            parameter.grad = parameter.grad.to_dense()
        total = gradient = local(parameter.grad)
        if is_wide := parameter in self._wide:
            total = widened(gradient, self._wide.take(parameter, gradient)[1])
        holders.sum_(total := total.contiguous())
        if earlier is not None:
            total += widened(local(earlier), self._exact.get(parameter)) if is_wide else local(earlier)
        gradient.copy_(total)
        if is_wide:
            self._exact[parameter] = total
            if self._are_final:
                self._wide.arrived(parameter, total, gradient)
