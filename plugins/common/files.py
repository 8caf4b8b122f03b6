"""The ordinary files that a host's checkpoints consist of, which rank 0 writes to a disk or an object store."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from shardwise.engines import Engine
from shardwise.engines.checkpoint import locate
from shardwise.engines.errors import CheckpointError
from shardwise.plugins.common.agreement import on_every_rank, on_rank_zero


def write_whole(engine: Engine, content: Any, path: str | os.PathLike[str]) -> None:
    """All ranks must call. Rank 0 writes its `content` with `torch.save`, and all return once it is there."""
    write_file(engine, path, lambda draft: torch.save(content, draft))


def read_whole(engine: Engine, path: str | os.PathLike[str]) -> Any:
    """All ranks must call. Each reads the file's tensors to its CPU, and all raise if one cannot."""

    def read() -> Any:
        with locate(path).reading() as local:
            return torch.load(local, map_location="cpu", weights_only=True)

    return on_every_rank(engine, read, label="reading a checkpoint's file", kind=CheckpointError)


def write_file(engine: Engine, path: str | os.PathLike[str], write: Callable[[Path], object]) -> None:
    """All ranks must call. Rank 0 calls `write` on a draft, which then takes the place of `path`."""

    def replace() -> None:
        location = locate(path)
        location.parent.create_folder()
        with location.writing() as draft:
            write(draft)

    on_rank_zero(engine, replace, label="writing a checkpoint's file", kind=CheckpointError)
