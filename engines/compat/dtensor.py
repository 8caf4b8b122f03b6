"""DTensor's private state that outlives a call: its random-state tracker, and the groups of its meshes."""

from typing import Any, TypeVar

from torch._dynamo import config
from torch.distributed.tensor import _random

Subclass = TypeVar("Subclass", bound=type)


def never_traced(subclass: Subclass) -> Subclass:
    """`torch.compile` cannot follow a subclass of DTensor. It then runs what touches one as it is."""
    config.nontraceable_tensor_subclasses.add(subclass)
    return subclass


def forget_groups(mesh: Any) -> None:
    """DTensor's caches keep a mesh for good, and a gloo group's threads poll for as long as it is referred to."""
    for one in (mesh, getattr(mesh, "_root_mesh", None)):
        getattr(one, "_pg_registry", {}).clear()  # which torch 2.9 does not have


def keep_random_state_local(mesh: Any) -> None:
    """At its first random operation on a GPU, DTensor would broadcast rank 0's state over the whole world.

    The other stages of a pipeline never join that, and replicas would come to drop the same units.
    """
    if mesh.device_type != "cpu" and not _random._rng_tracker:
        _random._rng_tracker = _random.OffsetBasedRNGTracker(mesh, run_state_sync=False)
