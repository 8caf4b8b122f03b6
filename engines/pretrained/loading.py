"""`engine.load` of a model folder: all ranks check the files and the fit, and only then does a weight change."""

import os
import warnings
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardwise.engines import compat
from shardwise.engines.checkpoint.agreement import on_every_rank
from shardwise.engines.checkpoint.folder import is_checkpoint
from shardwise.engines.checkpoint.history import in_order
from shardwise.engines.checkpoint.models import some
from shardwise.engines.errors import CheckpointError
from shardwise.engines.modules import adapters, quantized
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.pretrained import conversion
from shardwise.engines.pretrained.adapter_folders import adapter_configs, holds_adapters, plan_adapters
from shardwise.engines.pretrained.filling import Filling, base_state, quantized_state
from shardwise.engines.pretrained.quantizing import is_bitsandbytes
from shardwise.engines.pretrained.weight_files import MODEL_FILES, WeightFiles, find, find_weights, read_json

ACTIVITY = "engine.load"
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
    lockstep, folder = parallelism.world.lockstep, Path(path).expanduser()
    calls = lockstep.gather(ACTIVITY, f"{os.fspath(path)!r}, {', '.join(sorted(objects))}, strict={strict}")
    if other := next((call for call in calls if call != calls[0]), None):
        raise CheckpointError(
            f"One rank called {ACTIVITY}({calls[0]}) and another {ACTIVITY}({other}). "
            "All ranks must pass the same path and keywords, because they share one model."
        )
    steps = on_every_rank(
        lockstep,
        ACTIVITY,
        f"Cannot load {folder}, and nothing was changed.",
        lambda: [
            step
            for name in sorted(objects)
            for step in _plan(folder, name, objects[name], parallelism, strict)
        ],
    )
    with torch.no_grad():
        refusal = f"Loading {folder} failed halfway, so the model holds a mix of old and new weights."
        on_every_rank(lockstep, ACTIVITY, refusal, lambda: [step() for step in steps])
    parallelism.publish(
        list(dict.fromkeys(p for name in sorted(objects) for p in objects[name].parameters()))
    )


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
    base = next(adapters.base_modules(model))[1]
    fillings: list[Filling] = []
    after: list[Callable[[], object]] = []
    weights = find_weights(folder)
    if weights is not None:
        fillings.append(_plan_base(folder, weights, model, base, parallelism, after))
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
        after += _judge(filling, folder, strict=strict)
    return [*(filling.write for filling in fillings), *after]


def _plan_base(
    folder: Path,
    weights: Path,
    model: nn.Module,
    base: Any,
    parallelism: Parallelism,
    after: list[Callable[[], object]],
) -> Filling:
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    method, state = config.get("quantization_config"), base_state(model)
    if method and not is_bitsandbytes(method):
        raise CheckpointError("Its weights are quantized, and not by bitsandbytes. Use the original.")
    files = WeightFiles(weights)
    beside, noted = quantized_state(model) if method else ({}, {})
    state |= beside
    derived = (
        [] if base in _adapted else [d for inner in model.modules() for d in adapters.derived_tensors(inner)]
    )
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
    after.append(reading.remember)
    if (
        adapters.is_transformers_model(base)
        and base.can_generate()
        and (folder / "generation_config.json").is_file()
    ):
        settings = type(base.generation_config).from_pretrained(folder)
        after.append(lambda: setattr(base, "generation_config", settings))
    return filling


def _judge(filling: Filling, folder: Path, *, strict: bool) -> list[Callable[[], object]]:
    """Refuse keys that are on one side only, or return the warning about them."""
    faults = {"Left unfilled": filling.unfilled, "Left unused": filling.unused}
    listed = " ".join(f"{title}: {some(keys)}." for title, keys in faults.items() if keys)
    if not filling.conversions:
        raise CheckpointError(
            f"None of its keys is the model's. {listed} Pass the model that it was saved from."
        )
    if listed and strict:
        raise CheckpointError(
            f"It does not match the model. {listed} If that is meant, as for a new head, pass strict=False."
        )
    message = f"Loaded {folder} in part. {listed}"
    return (
        [lambda: warnings.warn(message, stacklevel=7)]
        if listed and filling.parallelism.world.rank == 0
        else []
    )
