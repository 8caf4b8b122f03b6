"""`save_pretrained` for a model that an engine has prepared."""

import os
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from shardwise.engines import Engine, pretrained
from shardwise.engines.errors import ConfigError


def save_pretrained(
    engine: Engine,
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    max_shard_size: int | str = "2GB",
    dtype: torch.dtype | None = None,
    also: Callable[[Path], object] | None = None,
) -> None:
    """Write a folder that `from_pretrained` reads. All ranks must call, and all return when it is whole.

    A PEFT model saves its adapters. A model with a `save_pretrained` of its own, as diffusers' have, writes its own
    files, and rank 0 then needs memory for all its weights. A kill leaves the old weights or the new ones. If the
    config changes too, it may leave a folder without one, which does not load.

    Args:
        engine: The engine that has prepared the model.
        model: A model of transformers or PEFT.
        folder: A path, or a URL, for which rank 0 writes to a temporary folder first.
        max_shard_size: The size of a file, unless one tensor is larger. Rank 0 needs memory for one.
        dtype: Converts the weights. Without it, master weights are saved in fp32.
        also: Runs on rank 0 and adds files to the same atomic write, as in `also=tokenizer.save_pretrained`.

    Raises:
        CheckpointError: The folder cannot be written.
        ConfigError: The first argument is no engine.
    """
    if not isinstance(engine, Engine):
        raise ConfigError(
            f"save_pretrained takes the engine, the model and a folder, not a {type(engine).__name__} first."
        )
    engine.check_agreement(label="save_pretrained")
    pretrained.save(model, folder, engine.parallelism, max_shard_size=max_shard_size, dtype=dtype, also=also)
