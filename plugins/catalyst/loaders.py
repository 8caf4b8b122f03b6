"""A prepared loader as Catalyst expects one."""

from typing import Any

from shardwise.engines import Engine


def prepare_loader(core: Engine, loader: Any) -> Any:
    """All ranks must call."""
    prepared = core.prepare_loader(loader)
    for name in ("batch_size", "batch_sampler", "sampler", "dataset", "drop_last"):
        vars(prepared)[name] = getattr(prepared, name, None)  # Catalyst's loader wrappers look only there
    return prepared
