"""The ranks as a grid of pipeline stages, data replicas and tensor shards."""

import dataclasses
import itertools
from typing import Literal

import numpy

from shardwise.engines.errors import ConfigError

Axis = Literal["stage", "data", "tensor"]
_AXES: tuple[Axis, ...] = ("stage", "data", "tensor")


@dataclasses.dataclass(frozen=True)
class Grid:
    """Neighbouring ranks share a layer, since they talk most and neighbours share a node."""

    world_size: int
    rank: int
    stages: int = 1
    tensor_size: int = 1

    def __post_init__(self) -> None:
        if self.world_size % (self.stages * self.tensor_size):
            parts = [f"{self.stages} pipeline stages"] * (self.stages > 1)
            parts += [f"tensor_parallel.size={self.tensor_size}"] * (self.tensor_size > 1)
            raise ConfigError(
                f"One copy of the model takes {self.stages * self.tensor_size} ranks ({' times '.join(parts)}), "
                f"and there are {self.world_size}. Start a multiple of that, or change the option."
            )

    def size(self, axis: Axis) -> int:
        return self._ranks.shape[_AXES.index(axis)]

    def index(self, axis: Axis) -> int:
        return self.group(axis).index(self.rank)

    def groups(self, axis: Axis) -> list[list[int]]:
        """The ranks, in groups whose members differ along `axis` only."""
        return numpy.moveaxis(self._ranks, _AXES.index(axis), -1).reshape(-1, self.size(axis)).tolist()

    def group(self, axis: Axis) -> list[int]:
        return next(ranks for ranks in self.groups(axis) if self.rank in ranks)

    @property
    def _ranks(self) -> numpy.ndarray:
        return numpy.arange(self.world_size).reshape(self.stages, -1, self.tensor_size)


_meshes = itertools.count()


def mesh_dim(role: str) -> str:
    """A name that no other mesh has. DTensor caches by equal meshes, and would reach for a closed group."""
    return f"{role}-{next(_meshes)}"
