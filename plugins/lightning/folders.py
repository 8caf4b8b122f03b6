"""Lightning's checkpoints in the engine's sharded format: a folder that all ranks write and read."""

import io
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwise.engines import Engine
from shardwise.engines.errors import CheckpointError
from shardwise.engines.training.averaging import WeightAverage


class InFolder(dict[str, Any]):
    """Stands in a loaded checkpoint for a state_dict that can be read only into its prepared object."""

    def __init__(self, path: str, *, averaged: bool = False) -> None:
        self.path, self.averaged = path, averaged

    def load(self, engine: Engine, *, strict: bool = True, **objects: Any) -> None:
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
) -> None:
    """All ranks must call. Weights and optimizer state come from the objects, and the rest from `checkpoint`."""
    rest = dict(checkpoint)
    objects: dict[str, Any] = {"model": module}
    weights = rest.pop("state_dict")
    if isinstance(weights, WeightAverage):
        objects["average"], weights = weights, rest.pop("current_model_state")
    if weights.keys() != module.state_dict().keys():
        raise CheckpointError(
            "on_save_checkpoint changed the keys of state_dict, but a sharded checkpoint is written from the "
            "model itself. Leave them, or use checkpoint_format='full'."
        )
    if "optimizer_states" in rest:
        objects |= named_optimizers(optimizers)
        rest["optimizer_states"] = []
    # Hyperparameters and callback states may be any objects, which the engine's format does not take.
    torch.save(rest, stream := io.BytesIO())
    serialised = engine.parallelism.world.lockstep.broadcast("saving a checkpoint", stream.getvalue())
    engine.save(path, lightning=torch.frombuffer(bytearray(serialised), dtype=torch.uint8), **objects)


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
    if "optimizer_states" in checkpoint:
        checkpoint["optimizer_states"] = InFolder(path)
    return checkpoint


def is_folder(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and os.path.isdir(path)
