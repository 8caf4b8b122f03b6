"""One load: all ranks check the files and the fit, and only then does any live state change."""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.engines.checkpoint.agreement import AllOrNone
from shardwise.engines.checkpoint.history import ATTEMPTS, Found, Run, find
from shardwise.engines.checkpoint.manifest import MANIFEST, Contents, by_token
from shardwise.engines.checkpoint.models import plan_average, plan_module, widen_unprepared
from shardwise.engines.checkpoint.optimizers import plan_optimizer
from shardwise.engines.checkpoint.plain_files import open_plain_file
from shardwise.engines.checkpoint.storage import DiskPath, Location
from shardwise.engines.checkpoint.values import (
    LiveState,
    LoadPlan,
    kind_of,
    plan_randomness,
    plan_value,
    read_value,
)
from shardwise.engines.errors import CheckpointError, suggest
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.training.update import parameters_of

ACTIVITY = "engine.load"
_USERS_CALL = 4  # as a warning's stacklevel
_KIND_WORDS = {"module": "a model", "optimizer": "an optimizer", "average": "a weight average"}
_PLANNERS: dict[str, Any] = {"module": plan_module, "optimizer": plan_optimizer, "average": plan_average}


def load(
    path: Location, live: LiveState, run: Run, *, strict: bool, missing_ok: bool, restore_rng: bool
) -> dict[str, Any] | None:
    parallelism, world = live.parallelism, live.parallelism.world
    with contextlib.ExitStack() as opened:
        for attempt in itertools.count(1):
            # Rank 0 chooses, so that all load one checkpoint even while another job is saving.
            found = checking(path, parallelism).on_rank_zero(_find, path, missing_ok=missing_ok)
            run.saw(found.highest)
            for doubt in found.doubts:
                warnings.warn(doubt, stacklevel=_USERS_CALL)
            if found.name is None:
                return None
            source = found.within(path)
            ranks = checking(source, parallelism)
            try:
                contents = ranks.on_every_rank(_open, source, found.manifest, live, opened)
                ranks.on_every_rank(contents.verify, world.rank, world.size)
                plan = LoadPlan(live, contents, strict, opened.enter_context(contextlib.ExitStack()))
                ranks.on_every_rank(_plan_objects, plan, restore_rng=restore_rng)
                break
            except CheckpointError:
                opened.close()
                if attempt == ATTEMPTS or not ranks.on_rank_zero(found.was_replaced, path):
                    raise
        for omission in plan.omissions:
            warnings.warn(f"Loading {source} in part. {omission}", stacklevel=_USERS_CALL)
        ranks.on_every_rank(_call_each, plan.replacements)
        plan.undo.pop_all()
        write(plan.writes, source, live.objects, parallelism)
    run.saw(max(contents.lineage.values(), default=0))
    trained = {name for name, entry in contents.objects.items() if entry["kind"] in ("module", "optimizer")}
    takes_all = restore_rng and trained <= live.objects.keys()  # else it borrows another run's weights
    if takes_all and contents.lineage and world.rank == 0:
        with contextlib.suppress(OSError):  # it is then a fork, which removes nothing but its own
            run.resume(source.absolute(), contents.lineage)
    return plan.values


def checking(source: object, parallelism: Parallelism) -> AllOrNone:
    """For the steps of a load that can still be taken back."""
    return AllOrNone(parallelism.world.lockstep, ACTIVITY, f"Cannot load {source}, and nothing was changed.")


def write(
    steps: Iterable[Callable[[], object]],
    source: object,
    objects: Mapping[str, Any],
    parallelism: Parallelism,
) -> None:
    """All ranks must call. Take the steps that fill `objects`, and bring the new weights to all that need them."""
    refusal = f"Loading {source} failed halfway, so the objects hold a mix of old and new state."
    with torch.no_grad():
        AllOrNone(parallelism.world.lockstep, ACTIVITY, refusal).on_every_rank(_call_each, steps)
    parallelism.publish(_parameters(objects))


def _call_each(steps: Iterable[Callable[[], object]]) -> None:
    for step in steps:
        step()


def _find(path: Location, *, missing_ok: bool) -> Found:
    if path.is_file():
        return Found("", [], 0)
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


def _open(
    source: Location, manifest: bytes | None, live: LiveState, opened: contextlib.ExitStack
) -> Contents:
    if manifest is not None:
        world = live.parallelism.world
        return opened.enter_context(contextlib.closing(Contents.of(source, manifest, world.rank, world.size)))
    kinds = {name: kind_of(value) for name, value in live.objects.items()}
    return open_plain_file(source, opened.enter_context(source.reading()), kinds)


def _plan_objects(plan: LoadPlan, *, restore_rng: bool) -> None:
    live, contents = plan.live, plan.contents
    if live.parallelism.options.master_weights:
        widen_unprepared(plan)
    # Models first, whose mismatch says more than that of their optimizer.
    for name, value in sorted(live.objects.items(), key=lambda item: kind_of(item[1]) != "module"):
        if name not in contents.objects:
            raise CheckpointError(f"It holds nothing named '{name}'. {suggest(name, contents.objects)}")
        entry = contents.objects[name]
        there, here = (_KIND_WORDS.get(kind, "other state") for kind in (entry["kind"], kind_of(value)))
        if there != here:
            raise CheckpointError(f"'{name}' is {there} there and {here} here. Use the keywords of the save.")
        _PLANNERS.get(entry["kind"], plan_value)(name, value, entry, plan)
    for name, entry in contents.objects.items():
        if entry["kind"] == "value" and name not in live.objects:
            plan.values[name] = read_value(name, entry, plan)
    if live.scaler is not None and "scaler" in contents.run:
        plan_value("scaler", live.scaler, contents.run["scaler"], plan)
    if restore_rng:
        plan.writes.append(plan_randomness(contents, live.parallelism))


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
