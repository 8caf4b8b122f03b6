"""The ranks as a grid of pipeline stages, replicas and tensor shards.

The replicas hold the same layers and average their gradients. They are divided in two independent ways. By
`data` and `context`: ranks along `data` get different samples, and ranks along `context` get slices of the same
sequences. And by `expert_copy` and `expert`: ranks along `expert` hold different experts, and ranks along
`expert_copy` the same.
"""

import dataclasses
import itertools
from typing import Literal

import numpy

from shardwise.engines.errors import ConfigError

Axis = Literal["stage", "replica", "data", "context", "expert_copy", "expert", "tensor"]


@dataclasses.dataclass(frozen=True)
class Grid:
    """Neighbouring ranks share a layer or a sequence, since they talk most and neighbours share a node."""

    world_size: int
    rank: int
    stages: int = 1
    tensor_size: int = 1
    context_size: int = 1
    expert_size: int = 1

    def __post_init__(self) -> None:
        for name, size in (("context_parallel", self.context_size), ("expert_parallel", self.expert_size)):
            if self.world_size % (ranks := self.stages * self.tensor_size * size):
                parts = [f"{self.stages} pipeline stages"] * (self.stages > 1)
                parts += [f"tensor_parallel.size={self.tensor_size}"] * (self.tensor_size > 1)
                parts += [f"{name}.size={size}"] * (size > 1)
                raise ConfigError(
                    f"One copy of the model takes {ranks} ranks ({' times '.join(parts)}), "
                    f"and there are {self.world_size}. Start a multiple of that, or change the option."
                )

    def size(self, axis: Axis) -> int:
        return self._along(axis).shape[-1]

    def index(self, axis: Axis) -> int:
        return self.group(axis).index(self.rank)

    def groups(self, axis: Axis) -> list[list[int]]:
        """The ranks, in groups whose members differ along `axis` only."""
        return self._along(axis).reshape(-1, self.size(axis)).tolist()

    def group(self, axis: Axis) -> list[int]:
        return next(ranks for ranks in self.groups(axis) if self.rank in ranks)

    def _along(self, axis: Axis) -> numpy.ndarray:
        """The ranks, with `axis` as the last dimension."""
        inner = self.context_size if axis in ("data", "context") else 1
        inner = self.expert_size if axis in ("expert_copy", "expert") else inner
        ranks = numpy.arange(self.world_size).reshape(self.stages, -1, inner, self.tensor_size)
        return numpy.moveaxis(ranks, {"stage": 0, "context": 2, "expert": 2, "tensor": 3}.get(axis, 1), -1)


_meshes = itertools.count()


def mesh_dim(role: str) -> str:
    """A name that no other mesh has. DTensor caches by equal meshes, and would reach for a closed group."""
    return f"{role}-{next(_meshes)}"
