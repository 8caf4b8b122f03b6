"""One load: all ranks check the files and the fit, and only then does any live state change."""

import contextlib
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.engines.checkpoint.agreement import on_every_rank
from shardwise.engines.checkpoint.history import ATTEMPTS, Found, Run, find
from shardwise.engines.checkpoint.manifest import MANIFEST, Contents, by_token
from shardwise.engines.checkpoint.models import plan_average, plan_module, widen_unprepared
from shardwise.engines.checkpoint.optimizers import parameter_names, plan_optimizer
from shardwise.engines.checkpoint.plain_files import open_plain_file
from shardwise.engines.checkpoint.storage import DiskPath, Location
from shardwise.engines.checkpoint.values import Replacement, access, plan_randomness, read_value
from shardwise.engines.errors import CheckpointError, suggest
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.precision import LossScaler
from shardwise.engines.training.averaging import WeightAverage
from shardwise.engines.training.prepared import Prepared
from shardwise.engines.training.update import parameters_of

T = TypeVar("T")

ACTIVITY = "engine.load"
_USERS_CALL = 4  # as a warning's stacklevel
_KIND_WORDS = {"module": "a model", "optimizer": "an optimizer", "average": "a weight average"}


def kind_of(value: Any) -> str:
    kinds = {nn.Module: "module", Optimizer: "optimizer", WeightAverage: "average"}
    return next((kind for base, kind in kinds.items() if isinstance(value, base)), None) or access(value).kind


@dataclasses.dataclass
class _Plan:
    #: Takes back what has changed, for as long as the load may still be refused.
    undo: contextlib.ExitStack
    replacements: list[Replacement] = dataclasses.field(default_factory=list)
    #: Steps that no longer depend on what the checkpoint holds.
    writes: list[Callable[[], object]] = dataclasses.field(default_factory=list)
    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    #: Warnings about what is left out.
    omissions: list[str] = dataclasses.field(default_factory=list)

    def replace(self) -> None:
        for replacement in self.replacements:
            self.undo.callback(replacement.undo)
            replacement.apply()


def load(
    path: Location,
    objects: Mapping[str, Any],
    scaler: LossScaler | None,
    prepared: Prepared,
    parallelism: Parallelism,
    run: Run,
    *,
    strict: bool,
    missing_ok: bool,
    restore_rng: bool,
) -> dict[str, Any] | None:
    world, lockstep = parallelism.world, parallelism.world.lockstep

    def together(work: Callable[[], T]) -> T:
        return on_every_rank(lockstep, ACTIVITY, f"Cannot load {source}, and nothing was changed.", work)

    def on_rank_zero(work: Callable[[], Any]) -> Any:
        return lockstep.broadcast(ACTIVITY, together(lambda: work() if world.rank == 0 else None))

    def open_and_plan(found: Found, opened: contextlib.ExitStack) -> tuple[Contents, _Plan]:
        def open_source() -> Contents:
            if found.manifest is not None:
                contents = Contents.of(source, found.manifest, world.rank, world.size)
                return opened.enter_context(contextlib.closing(contents))
            kinds = {name: kind_of(value) for name, value in objects.items()}
            return open_plain_file(source, opened.enter_context(source.reading()), kinds)

        def plan_load() -> _Plan:
            plan = _Plan(opened.enter_context(contextlib.ExitStack()))
            if parallelism.options.master_weights:
                plan.omissions += widen_unprepared(objects, contents, prepared, plan.undo)
            return _plan(plan, contents, objects, scaler, parallelism, strict, restore_rng)

        contents = together(open_source)
        if found.manifest is not None:
            together(lambda: contents.verify(world.rank, world.size))
        return contents, together(plan_load)

    with contextlib.ExitStack() as opened:
        for attempt in itertools.count(1):
            source = path
            # Rank 0 chooses, so that all load one checkpoint even while another job is saving.
            found = on_rank_zero(lambda: _find(path, missing_ok=missing_ok))
            run.saw(found.highest)
            for doubt in found.doubts:
                warnings.warn(doubt, stacklevel=_USERS_CALL)
            if found.name is None:
                return None
            source = found.within(path)
            try:
                contents, plan = open_and_plan(found, opened)
                break
            except CheckpointError:
                opened.close()
                if attempt == ATTEMPTS or not on_rank_zero(functools.partial(found.was_replaced, path)):
                    raise
        for omission in plan.omissions:
            warnings.warn(f"Loading {source} in part. {omission}", stacklevel=_USERS_CALL)
        together(plan.replace)
        plan.undo.pop_all()
        with torch.no_grad():
            refusal = f"Loading {source} failed halfway, so the objects hold a mix of old and new state."
            on_every_rank(lockstep, ACTIVITY, refusal, lambda: [write() for write in plan.writes])
    parallelism.publish(_parameters(objects))
    run.saw(max(contents.lineage.values(), default=0))
    trained = {name for name, entry in contents.objects.items() if entry["kind"] in ("module", "optimizer")}
    takes_all = restore_rng and trained <= objects.keys()  # else it borrows another run's weights
    if takes_all and contents.lineage and world.rank == 0:
        with contextlib.suppress(OSError):  # it is then a fork, which removes nothing but its own
            run.resume(source.absolute(), contents.lineage)
    return plan.values


def _find(path: Location, *, missing_ok: bool) -> Found:
    if path.is_file():
        return Found("", None, [], 0)
    if (found := find(path)).name is not None:
        return found
    names = path.names()
    if ".metadata" in names:
        raise CheckpointError(
            "It was written by torch.distributed.checkpoint, whose .metadata is a pickle that could run code. "
            "If you trust it, convert it with torch.distributed.checkpoint.format_utils and load that file."
        )
    if missing_ok:
        return found
    if not names and not path.is_folder():
        raise CheckpointError("It does not exist. Pass missing_ok=True to start afresh in that case.")
    if "config.json" in names and not isinstance(path, DiskPath):
        raise CheckpointError("It is a model folder, and those are read from a disk. Download it first.")
    if by_token(names):
        raise CheckpointError(f"{path / MANIFEST} is missing: it was deleted, or the save never finished.")
    raise CheckpointError(" ".join([f"It has no {MANIFEST}, and nor has any folder in it.", *found.doubts]))


def _plan(
    plan: _Plan,
    contents: Contents,
    objects: Mapping[str, Any],
    scaler: LossScaler | None,
    parallelism: Parallelism,
    strict: bool,
    restore_rng: bool,
) -> _Plan:
    names = parameter_names(objects)
    omissions = None if strict else plan.omissions
    # Models first, whose mismatch says more than that of their optimizer.
    for name, value in sorted(objects.items(), key=lambda item: kind_of(item[1]) != "module"):
        if name not in contents.objects:
            raise CheckpointError(f"It holds nothing named '{name}'. {suggest(name, contents.objects)}")
        entry = contents.objects[name]
        there, here = (_KIND_WORDS.get(kind, "other state") for kind in (entry["kind"], kind_of(value)))
        if there != here:
            raise CheckpointError(f"'{name}' is {there} there and {here} here. Use the keywords of the save.")
        if isinstance(value, nn.Module):
            plan.writes.append(plan_module(name, value, entry, contents, parallelism, omissions))
        elif isinstance(value, Optimizer):  # before any weight changes, as a subclass may refuse its state
            plan.writes.insert(0, plan_optimizer(name, value, names, entry, contents, parallelism))
        elif isinstance(value, WeightAverage):
            plan.writes.append(plan_average(name, value, entry, contents, omissions))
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
        plan.writes.append(plan_randomness(contents, parallelism))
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
