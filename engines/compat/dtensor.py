"""DTensor's private random-state tracker."""

from typing import Any

from torch.distributed.tensor import _random


def keep_random_state_local(mesh: Any) -> None:
    """At its first random operation on a GPU, DTensor would broadcast rank 0's state over the whole world.

    The other stages of a pipeline never join that, and replicas would come to drop the same units.
    """
    if mesh.device_type != "cpu" and not _random._rng_tracker:
        _random._rng_tracker = _random.OffsetBasedRNGTracker(mesh, run_state_sync=False)
