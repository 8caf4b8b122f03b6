"""Where Lightning's checkpoints lie: in a file of rank 0's, or in a folder that all ranks write and read."""

import io
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwise.engines import Engine
from shardwise.engines.checkpoint import MANIFEST, Location, in_order, is_checkpoint, locate
from shardwise.engines.errors import CheckpointError, ConfigError
from shardwise.engines.hosting import WeightAverage
from shardwise.plugins.common.agreement import any_rank, on_rank_zero
from shardwise.plugins.common.files import write_whole
from shardwise.plugins.common.state import live_states, made_whole
from shardwise.plugins.lightning.hosts import Host


class InFolder(dict[str, Any]):
    """Stands in a loaded checkpoint for a state_dict that can be read only into its prepared object."""

    def __init__(self, path: str, *, averaged: bool = False) -> None:
        self.path, self.averaged = path, averaged

    def load(self, engine: Engine, *, strict: bool = True, **objects: Any) -> None:
        with live_states([objects["model"]] if "model" in objects else []):
            engine.load(self.path, strict=strict, restore_rng=False, **objects)

    def load_weights(self, engine: Engine, module: nn.Module, strict: bool) -> None:
        if not self.averaged:
            self.load(engine, strict=strict, model=module)
            return
        average = engine.average_weights(module)
        self.load(engine, strict=strict, model=module, average=average)
        average.copy_to_model()


def named_optimizers(optimizers: Sequence[Optimizer]) -> dict[str, Optimizer]:
    """The first has the name that a plain loop would give it."""
    return {f"optimizer_{index}" if index else "optimizer": one for index, one in enumerate(optimizers)}


def save_folder(
    engine: Engine,
    path: str,
    checkpoint: Mapping[str, Any],
    module: nn.Module,
    optimizers: Sequence[Optimizer],
    *,
    strict: bool,
) -> None:
    """All ranks must call. Weights and optimizer state come from the objects, and the rest from `checkpoint`."""
    rest = dict(checkpoint)
    objects: dict[str, Any] = {"model": module}
    weights = rest.pop("state_dict")
    if isinstance(weights, WeightAverage):
        objects["average"], weights = weights, rest.pop("current_model_state")
    elif "current_model_state" in rest:  # of Lightning's own average, on which training has ended
        del rest["current_model_state"], rest["averaging_state"]
    if (
        strict
        and any_rank(engine, weights.keys() != module.state_dict().keys(), label="saving a checkpoint")[0]
    ):
        raise CheckpointError(
            "on_save_checkpoint changed the keys of state_dict, but a sharded checkpoint is written from the "
            "model itself. Leave them, or use checkpoint_format='full'."
        )
    if "optimizer_states" in rest and optimizers:
        objects |= named_optimizers(optimizers)
        rest["optimizer_states"] = []
    rest = made_whole(engine, module, rest)

    def serialise() -> bytes:
        """Hyperparameters and callback states may be any objects, which the engine's format does not take."""
        torch.save(rest, stream := io.BytesIO())
        return stream.getvalue()

    serialised = on_rank_zero(engine, serialise, label="saving a checkpoint", kind=CheckpointError)
    with live_states([module]):
        engine.save(path, lightning=torch.frombuffer(bytearray(serialised), dtype=torch.uint8), **objects)


def save_file(
    engine: Engine, host: Host, writer: Any, checkpoint: Any, path: Any, storage_options: Any
) -> None:
    """All ranks must call. Rank 0 writes its `checkpoint`, through `writer` if that is the user's."""
    # Lightning's own holds the file in memory, and moves it from the temporary folder without an fsync.
    if (
        type(writer) is host.module("plugins").TorchCheckpointIO
        and storage_options is None
        and can_locate(path)
    ):
        write_whole(engine, checkpoint, path)
        return

    def write() -> None:
        writer.save_checkpoint(checkpoint, path, storage_options=storage_options)

    on_rank_zero(engine, write, label="writing a checkpoint's file", kind=CheckpointError)


def open_folder(engine: Engine, path: str, weights_only: bool | None) -> dict[str, Any]:
    """All ranks must call. The checkpoint, with an `InFolder` in place of what is sharded."""
    values = engine.load(path, restore_rng=False) or {}
    if "lightning" not in values:
        raise CheckpointError(
            f"No Trainer wrote {path}, so there is no run to resume. For its weights, call "
            "self.trainer.strategy.engine.load(path, model=...) in on_fit_start."
        )
    stream = io.BytesIO(values["lightning"].numpy().tobytes())
    checkpoint = torch.load(stream, map_location="cpu", weights_only=weights_only is not False)
    checkpoint["state_dict"] = InFolder(path, averaged="averaging_state" in checkpoint)
    if "averaging_state" in checkpoint:
        checkpoint["current_model_state"] = InFolder(path)
    if checkpoint.get("optimizer_states") == []:
        checkpoint["optimizer_states"] = InFolder(path)
    return checkpoint


def can_locate(path: Any) -> bool:
    """Lightning also reads from the web and through fsspec's caches, and a CheckpointIO may take any name."""
    if not isinstance(path, str | os.PathLike) or str(path).startswith(("http://", "https://")):
        return False
    try:
        locate(path)
    except ConfigError:
        return False
    return True


def is_folder(path: Any) -> bool:
    return can_locate(path) and locate(path).is_folder()


def last_checkpoint(callbacks: Sequence[Any]) -> str | None:
    """For `ckpt_path="last"`. Lightning's own search takes an unfinished folder, and drops a URL's scheme."""
    found: list[Location] = []
    for callback in callbacks:
        for one in _named_last(locate(callback.dirpath), callback):
            if one.is_file() or is_checkpoint(one):
                found.append(one)
            elif one.is_folder():
                warnings.warn(f"{one} is unfinished or damaged, and is passed over.", stacklevel=1)
    if len({str(one.parent) for one in found}) == 1 and not any(one.is_file() for one in found):
        order = [locate(saved).name for saved in in_order(found[0].parent.given)]  # which folders record
        return str(max(found, key=lambda one: order.index(one.name)))
    return str(max(found, key=_modified_ns)) if found else None


def mark_as_latest(path: Any, callbacks: Sequence[Any]) -> None:
    """Among files, "last" goes by their times. After a clock was set back, this one's is moved past the others'."""
    saved = locate(path)
    if isinstance(saved.given, Path) and saved.is_file():
        others = [
            one for callback in callbacks for one in _named_last(saved.parent, callback) if one.is_file()
        ]
        if (latest := max(map(_modified_ns, others), default=0)) > saved.modified_ns():
            os.utime(saved.given, ns=(latest + 2 * 10**9,) * 2)  # some file systems count in two seconds


def _named_last(folder: Location, callback: Any) -> list[Location]:
    start, end = callback.CHECKPOINT_NAME_LAST, callback.FILE_EXTENSION
    return [folder / name for name in sorted(folder.names()) if name.startswith(start) and name.endswith(end)]


def _modified_ns(checkpoint: Location) -> int:
    return (checkpoint if checkpoint.is_file() else checkpoint / MANIFEST).modified_ns()
