"""Shares a runner's loaders between ranks that Catalyst has seeded apart."""

from typing import Any

from torch.utils.data import IterableDataset

from shardwise.engines import Engine
from shardwise.engines.data.ownership import begin_alike
from shardwise.engines.ranks import randomness


def prepare_loader(core: Engine, loader: Any) -> Any:
    """All ranks must call."""
    prepared = core.prepare_loader(loader, shard=_differs_by_seed_alone(core, loader) or None)
    for name in ("batch_size", "batch_sampler", "sampler", "dataset", "drop_last"):
        vars(prepared)[name] = getattr(prepared, name, None)  # Catalyst's loader wrappers look only there
    return prepared


def _differs_by_seed_alone(core: Engine, loader: Any) -> bool:
    """Such a stream shuffles and does not split itself, and would pass for a share of each rank's own."""
    is_stream = isinstance(getattr(loader, "dataset", None), IterableDataset)
    if not is_stream or core.data_world_size == 1 or begin_alike(loader, core.parallelism):
        return False
    with randomness.replaying(core.broadcast(randomness.capture(), label="comparing the ranks' streams")):
        return begin_alike(loader, core.parallelism)
