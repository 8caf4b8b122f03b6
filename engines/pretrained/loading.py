"""`engine.load` of a model folder: all ranks check the files and the fit, and only then does a weight change."""

import functools
import os
import warnings
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from shardwise.engines import compat
from shardwise.engines.checkpoint.agreement import require_same_call
from shardwise.engines.checkpoint.folder import is_checkpoint
from shardwise.engines.checkpoint.history import in_order
from shardwise.engines.checkpoint.loading import ACTIVITY, checking, write
from shardwise.engines.checkpoint.models import titled
from shardwise.engines.errors import CheckpointError
from shardwise.engines.modules import adapters, quantized
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.pretrained import conversion
from shardwise.engines.pretrained.adapter_folders import adapter_configs, holds_adapters, plan_adapters
from shardwise.engines.pretrained.filling import Filling, base_state, quantized_state
from shardwise.engines.pretrained.quantizing import is_bitsandbytes
from shardwise.engines.pretrained.weight_files import MODEL_FILES, WeightFiles, find, find_weights, read_json

_USERS_CALL = 6  # as the stacklevel of a warning that is one of a load's steps
_AS_THE_FOLDER = (
    "Build the model on the meta device, and call "
    "shardwise.plugins.transformers.quantize(model, config.quantization_config) before prepare."
)

#: Models whose adapters came from a folder, and no longer start as copies of base weights.
_adapted: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def is_model_folder(
    path: object, objects: Mapping[str, Any], missing_ok: bool, parallelism: Parallelism
) -> bool:
    """All ranks must call. Whether `load` is the one to read `path`, as rank 0 sees it."""
    found = parallelism.world.rank == 0 and _is_model_folder(path, objects, missing_ok)
    return bool(parallelism.world.lockstep.broadcast(ACTIVITY, found))


def load(
    path: str | os.PathLike[str], objects: Mapping[str, Any], parallelism: Parallelism, *, strict: bool
) -> None:
    """All ranks must call. Fill each model among `objects` from the folder."""
    arguments = [repr(os.fspath(path)), *sorted(objects), f"strict={strict}"]
    require_same_call(parallelism.world.lockstep, ACTIVITY, arguments)
    folder, steps = Path(path).expanduser(), []
    ranks = checking(folder, parallelism)
    for name, model in sorted(objects.items()):
        steps += ranks.on_every_rank(_plan, folder, name, model, parallelism, strict)
    write(steps, folder, objects, parallelism)


def _is_model_folder(path: object, objects: Mapping[str, Any], missing_ok: bool) -> bool:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or not objects:
        return False
    folder = Path(path).expanduser()
    only_models = all(isinstance(value, nn.Module) for value in objects.values())
    try:
        if not os.path.isdir(folder) or (missing_ok and not only_models):  # a run that looks for its state
            return False
        has_weights = find(folder, MODEL_FILES) is not None or holds_adapters(folder)
        if not has_weights and (missing_ok or not (folder / "config.json").is_file()):
            return False
        checkpoints = [folder] if is_checkpoint(folder) else list(map(Path, in_order(folder)))
        # Checkpoints come first, but not Trainer's: the model that it saves beside them may be the best one.
        is_trainers = [(path / "trainer_state.json").is_file() for path in checkpoints]
        return not checkpoints or (has_weights and only_models and all(is_trainers))
    except (OSError, CheckpointError):  # the checkpoint's reader tells all ranks
        return False


def _plan(
    folder: Path, name: str, model: Any, parallelism: Parallelism, strict: bool
) -> list[Callable[[], object]]:
    if not isinstance(model, nn.Module):
        raise CheckpointError(
            f"A model folder holds only weights, and '{name}' is no model. Load the rest from engine.save's."
        )
    model = compat.uncompiled(model)
    base: Any = next(adapters.base_modules(model))[1]
    fillings: list[Filling] = []
    after: list[Callable[[], object]] = []
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    if (weights := find_weights(folder, config)) is not None:
        filling, remember = _plan_base(weights, config.get("quantization_config"), model, base, parallelism)
        fillings.append(filling)
        after.append(remember)
        can_generate = adapters.is_transformers_model(base) and base.can_generate()
        if can_generate and (folder / "generation_config.json").is_file():
            settings = type(base.generation_config).from_pretrained(folder)
            after.append(lambda: setattr(base, "generation_config", settings))
    if holds_adapters(folder) and (weights is None or adapter_configs(model)):
        fillings += plan_adapters(folder, model, parallelism)
        after.append(lambda: _adapted.add(base))
    elif holds_adapters(folder):
        fillings[0].unused.append("the PEFT adapter beside them")
    if not fillings:
        raise CheckpointError(
            f"It has config.json and none of {', '.join(MODEL_FILES)}. Download the weights too."
        )
    for filling in fillings:
        if (omitted := _omitted(filling, strict=strict)) and parallelism.world.rank == 0:
            message = f"Loaded {folder} in part. {omitted}"
            after.append(functools.partial(warnings.warn, message, stacklevel=_USERS_CALL))
    return [*(filling.write for filling in fillings), *after]


def _plan_base(
    weights: Path, method: Any, model: nn.Module, base: Any, parallelism: Parallelism
) -> tuple[Filling, Callable[[], None]]:
    """`method` is how the folder is quantized. Also returns what to call after the load."""
    if method and not is_bitsandbytes(method):
        raise CheckpointError("Its weights are quantized, and not by bitsandbytes. Use the original.")
    files = WeightFiles(weights)
    beside, noted = quantized_state(model) if method else ({}, {})
    state = base_state(model) | beside
    starting = () if base in _adapted else model.modules()
    derived = [one for module in starting for one in adapters.derived_tensors(module)]
    reading = conversion.into_model(base, files.outlines, state)
    filling = Filling(state, files.read, parallelism, derived, unused=reading.unused)
    if method:
        if not noted:
            raise CheckpointError(f"Its weights are quantized, and the model's are not. {_AS_THE_FOLDER}")
        if any(quantized.is_quantized(one.source) for one in derived):
            raise CheckpointError(
                "DoRA starts from dense weights, and these are quantized. Use the original."
            )
        filling.noted = noted
    else:
        layers = {id(layer.weight): layer for layer in quantized.layers(model)}
        filling.to_quantize = {key: layers[id(one)] for key, one in state.items() if id(one) in layers}
    filling.plan(sorted(reading.conversions, key=lambda one: files.files[one.sources[0]]), files.outlines)
    if beside.keys() & filling.unfilled:
        raise CheckpointError(f"It is quantized in another way than the model. {_AS_THE_FOLDER}")
    filling.unfilled, filling.unused = conversion.without_expected(base, filling.unfilled, filling.unused)
    return filling, reading.remember


def _omitted(filling: Filling, *, strict: bool) -> str:
    """Refuse keys that are on one side only, or list them for a warning."""
    listed = titled({"Left unfilled": filling.unfilled, "Left unused": filling.unused})
    if not filling.conversions:
        raise CheckpointError(
            f"None of its keys is the model's. {listed} Pass the model that it was saved from."
        )
    if listed and strict:
        raise CheckpointError(
            f"It does not match the model. {listed} If that is meant, as for a new head, pass strict=False."
        )
    return listed
