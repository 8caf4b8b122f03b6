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
    """All ranks must call, and all return when `folder` is whole. A PEFT model saves its adapters.

    `folder` may be a URL, and rank 0 then writes it to a temporary folder first.

    Rank 0 needs memory for one file of `max_shard_size`. `dtype` converts the weights. `also` runs on rank 0
    and adds files to the same atomic write, as in `also=tokenizer.save_pretrained`.
    """
    if not isinstance(engine, Engine):
        raise ConfigError(
            f"save_pretrained takes the engine, the model and a folder, not a {type(engine).__name__} first."
        )
    engine.check_agreement(label="save_pretrained")
    pretrained.save(model, folder, engine.parallelism, max_shard_size=max_shard_size, dtype=dtype, also=also)
