"""The ordinary files that a host's checkpoints consist of, which rank 0 writes."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from shardwise.engines import Engine
from shardwise.engines.errors import CheckpointError
from shardwise.engines.files import replacing
from shardwise.plugins.common.agreement import on_rank_zero


def write_whole(engine: Engine, content: Any, path: str | os.PathLike[str]) -> None:
    """All ranks must call. Rank 0 writes its `content` with `torch.save`, and all return once it is there."""
    write_file(engine, path, lambda draft: torch.save(content, draft))


def write_file(engine: Engine, path: str | os.PathLike[str], write: Callable[[Path], object]) -> None:
    """All ranks must call. Rank 0 calls `write` on a draft, which then takes the place of `path`."""

    def replace() -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with replacing(Path(path)) as draft:
            write(draft)

    on_rank_zero(engine, replace, label="writing a checkpoint's file", kind=CheckpointError)
