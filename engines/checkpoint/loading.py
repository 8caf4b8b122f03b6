"""One load: all ranks check the files and the fit, and only then does any live state change."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.engines.checkpoint.agreement import on_every_rank
from shardwise.engines.checkpoint.datafile import MOST_OPEN_FILES
from shardwise.engines.checkpoint.folder import latest
from shardwise.engines.checkpoint.manifest import MANIFEST, OWN_FILE, Contents
from shardwise.engines.checkpoint.models import plan_average, plan_module
from shardwise.engines.checkpoint.optimizers import parameter_names, plan_optimizer
from shardwise.engines.checkpoint.plain_files import open_plain_file
from shardwise.engines.checkpoint.values import Replacement, access, plan_randomness, read_value
from shardwise.engines.errors import CheckpointError, suggest
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.precision import LossScaler
from shardwise.engines.training.averaging import WeightAverage
from shardwise.engines.training.update import parameters_of

ACTIVITY = "engine.load"
_KIND_WORDS = {"module": "a model", "optimizer": "an optimizer", "average": "a weight average"}


def kind_of(value: Any) -> str:
    kinds = {nn.Module: "module", Optimizer: "optimizer", WeightAverage: "average"}
    return next((kind for base, kind in kinds.items() if isinstance(value, base)), None) or access(value).kind


def find(path: Path, *, missing_ok: bool = False) -> tuple[Path, bytes | None] | None:
    """The checkpoint that `path` stands for and its manifest, or a plain file and None."""
    if path.is_file():
        return path, None
    if (found := latest(path)) is not None:
        return found, (found / MANIFEST).read_bytes()
    if (path / ".metadata").is_file():
        raise CheckpointError(
            "It was written by torch.distributed.checkpoint, whose .metadata is a pickle that could run code. "
            "If you trust it, convert it with torch.distributed.checkpoint.format_utils and load that file."
        )
    if missing_ok:
        return None
    if not path.exists():
        raise CheckpointError("It does not exist. Pass missing_ok=True to start afresh in that case.")
    if any(OWN_FILE.fullmatch(inner.name) for inner in path.iterdir()):
        raise CheckpointError(f"{path / MANIFEST} is missing: it was deleted, or the save never finished.")
    raise CheckpointError(f"It has no {MANIFEST}, and nor has any folder in it.")


@dataclasses.dataclass
class _Plan:
    replacements: list[Replacement] = dataclasses.field(default_factory=list)
    #: Steps that no longer depend on what the checkpoint holds.
    writes: list[Callable[[], object]] = dataclasses.field(default_factory=list)
    values: dict[str, Any] = dataclasses.field(default_factory=dict)


def load(
    path: Path,
    objects: Mapping[str, Any],
    scaler: LossScaler | None,
    parallelism: Parallelism,
    *,
    strict: bool,
    missing_ok: bool,
    restore_rng: bool,
) -> dict[str, Any] | None:
    world = parallelism.world

    def together(work: Callable[[], Any]) -> Any:
        return on_every_rank(world.lockstep, ACTIVITY, f"Cannot load {path}, and nothing was changed.", work)

    # Rank 0 chooses, so that all load one checkpoint even while another job is saving.
    found = together(lambda: find(path, missing_ok=missing_ok) if world.rank == 0 else None)
    if (found := world.lockstep.broadcast(ACTIVITY, found)) is None:
        return None
    path, manifest = found
    kinds = {name: kind_of(value) for name, value in objects.items()}
    contents = together(
        lambda: open_plain_file(path, kinds) if manifest is None else Contents.of(path, manifest)
    )
    try:
        together(lambda: _verify(contents, world.rank, world.size))
        plan = together(lambda: _plan(contents, objects, scaler, parallelism, strict, restore_rng))
        try:
            together(lambda: [replacement.apply() for replacement in plan.replacements])
        except CheckpointError:
            for replacement in reversed(plan.replacements):
                replacement.undo()
            raise
        with torch.no_grad():
            refusal = f"Loading {path} failed halfway, so the objects hold a mix of old and new state."
            on_every_rank(world.lockstep, ACTIVITY, refusal, lambda: [write() for write in plan.writes])
    finally:
        contents.close()
    parallelism.publish(_parameters(objects))
    return plan.values


def _verify(contents: Contents, rank: int, size: int) -> None:
    """Each file is checked by one rank: the one that wrote it, if the ranks are as many as they were."""
    for file in contents.files[:MOST_OPEN_FILES]:
        file.hold()
    for file in contents.files[rank::size]:
        file.verify()


def _plan(
    contents: Contents,
    objects: Mapping[str, Any],
    scaler: LossScaler | None,
    parallelism: Parallelism,
    strict: bool,
    restore_rng: bool,
) -> _Plan:
    plan, names = _Plan(), parameter_names(objects)
    # Models first, whose mismatch says more than that of their optimizer.
    for name, value in sorted(objects.items(), key=lambda item: kind_of(item[1]) != "module"):
        if name not in contents.objects:
            raise CheckpointError(f"It holds nothing named '{name}'. {suggest(name, contents.objects)}")
        entry = contents.objects[name]
        there, here = (_KIND_WORDS.get(kind, "other state") for kind in (entry["kind"], kind_of(value)))
        if there != here:
            raise CheckpointError(f"'{name}' is {there} there and {here} here. Use the keywords of the save.")
        if isinstance(value, nn.Module):
            plan.writes.append(plan_module(name, value, entry, contents, parallelism, strict=strict))
        elif isinstance(value, Optimizer):  # before any weight changes, as a subclass may refuse its state
            plan.writes.insert(0, plan_optimizer(name, value, names, entry, contents, parallelism))
        elif isinstance(value, WeightAverage):
            plan.writes.append(plan_average(name, value, entry, contents, strict=strict))
        else:
            plan.replacements.append(Replacement(name, value, entry, contents, parallelism))
            if entry["kind"] == "value":
                plan.values[name] = plan.replacements[-1].state
    for name, entry in contents.objects.items():
        if entry["kind"] == "value" and name not in objects:
            plan.values[name] = read_value(name, entry, contents, parallelism)
    if scaler is not None and "scaler" in contents.run:
        plan.replacements.append(Replacement("scaler", scaler, contents.run["scaler"], contents, parallelism))
    if restore_rng:
        plan.writes += plan_randomness(contents, parallelism)
    return plan


def _parameters(objects: Mapping[str, Any]) -> list[Tensor]:
    """In one order on all ranks."""
    parameters: list[Tensor] = []
    for _, value in sorted(objects.items()):
        if isinstance(value, nn.Module):
            parameters += value.parameters()
        elif isinstance(value, Optimizer):
            parameters += parameters_of(value)
        elif isinstance(value, nn.Parameter):
            parameters.append(value)
    return list(dict.fromkeys(parameters))
