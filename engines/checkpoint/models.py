"""Modules and weight averages: tensors by name, which load in place, box by box."""

import collections
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.engines import compat
from shardwise.engines.checkpoint.manifest import Contents, SavedObject
from shardwise.engines.checkpoint.tensors import Contribution, Copy, StoredTensor, plan_fill
from shardwise.engines.checkpoint.tree import Tree
from shardwise.engines.checkpoint.values import LiveState, LoadPlan
from shardwise.engines.errors import CheckpointError
from shardwise.engines.modules import quantized
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.training.averaging import WeightAverage
from shardwise.engines.training.state import Part
from shardwise.engines.training.update import parameters_of

_KEYS_IN_A_MESSAGE = 6
#: Stands for a quantized layer's notes, which need not be as long as those that were saved.
_NOTES = object()


def describe_module(name: str, module: nn.Module, live: LiveState, contribution: Contribution) -> SavedObject:
    module = compat.uncompiled(module)
    state = _state_in_parts(module, live.parallelism)
    elsewhere = _modules_elsewhere(module)
    # A rank that does not run a layer has stale extra state for it.
    state = {k: v for k, v in state.items() if isinstance(v, Part) or k.rpartition(".")[0] not in elsewhere}
    buffers = [compat.plain_key(key) for key, _ in module.named_buffers(remove_duplicate=False)]
    for layer, path in quantized.layers(module).items():  # which no export may cast, as it casts no buffer
        buffers += [f"{path}.{key}".lstrip(".") for key in ("weight", *quantized.tensors(layer))]
    buffers = [key for key in buffers if key in state]
    return {"kind": "module", "state": _describe(name, state, contribution), "buffers": buffers}


def describe_average(
    name: str, average: WeightAverage, live: LiveState, contribution: Contribution
) -> SavedObject:
    state = _describe(name, average.parts(tied=True), contribution)
    keyword = next((keyword for keyword, model in live.models.items() if model is average.model), None)
    return {"kind": "average", "state": state, "count": average.count, "model": keyword}


def plan_module(name: str, module: nn.Module, entry: SavedObject, plan: LoadPlan) -> None:
    module, parallelism = compat.uncompiled(module), plan.live.parallelism
    live, saved = _state_in_parts(module, parallelism), entry["state"]
    notes = _read_notes(name, module, live, saved, plan.contents)
    plan.writes.append(plan_fill(_match(name, live, saved, plan)))
    plan.writes += [functools.partial(tensor.copy_, values) for tensor, values in notes]
    rest = collections.OrderedDict(
        (key, plan.contents.read(saved[key], parallelism.device))
        for key, value in live.items()
        if key in saved and not isinstance(value, Part) and value is not _NOTES
    )
    vars(rest).update(vars(live))
    if rest:
        plan.writes.append(lambda: module.load_state_dict(rest, strict=False))


def plan_average(name: str, average: WeightAverage, entry: SavedObject, plan: LoadPlan) -> None:
    plan.writes.append(plan_fill(_match(name, average.parts(tied=True), entry["state"], plan)))
    plan.writes.append(lambda: average.resume_at(entry["count"]))


def widen_unprepared(plan: LoadPlan) -> None:
    """Make 16-bit weights that are loaded before `prepare` fp32, for it to keep as their masters.

    Only a weight whose optimizer is loaded with it is sure to be prepared. The others get a warning.
    """
    live, contents = plan.live, plan.contents
    optimizers = [value for value in live.objects.values() if isinstance(value, Optimizer)]
    resumed = {parameter for optimizer in optimizers for parameter in parameters_of(optimizer)}
    rounded = []
    for name, model in live.models.items():
        saved = contents.objects.get(name, {}).get("state", {})
        for key, parameter in model.named_parameters():
            if parameter in live.prepared.parameters or parameter.dtype not in (
                torch.bfloat16,
                torch.float16,
            ):
                continue
            stored = contents.stored(saved.get(compat.plain_key(key)))
            if stored is None or stored.dtype != torch.float32 or not parameter.requires_grad:
                continue
            if parameter in resumed and parameter.grad is None:
                plan.undo.callback(_cast, parameter, parameter.dtype)
                _cast(parameter, torch.float32)
            else:
                rounded.append(name)
    plan.omissions += [
        f"'{name}' is not prepared, so it has no masters, and its weights are rounded to 16 bits. "
        "To keep them exact, load after prepare."
        for name in dict.fromkeys(rounded)
    ]


def _cast(parameter: Tensor, dtype: torch.dtype) -> None:
    parameter.data = parameter.data.to(dtype)


def part_of(tensor: Tensor, parallelism: Parallelism) -> Part:
    """This rank's part of a parameter or buffer, or of its master."""
    part = Part.of(tensor, parallelism.shard(tensor))
    return dataclasses.replace(part, dtype=parallelism.masters.dtype(tensor))


def copies_into(part: Part, stored: StoredTensor, where: str) -> list[Copy]:
    if any(box.values.is_meta for box in part.boxes):
        raise CheckpointError(
            f"{where} is on the meta device and can take no values. Prepare the model first."
        )
    return [(stored, box) for box in part.boxes]


def _state_in_parts(module: nn.Module, parallelism: Parallelism) -> dict[str, Any]:
    """The state_dict, with a `Part` for each parameter and buffer.

    A tensor that a state_dict hook has made stays as it is, because writing to it would load nothing.
    """
    state = module.state_dict(keep_vars=True)
    beside = [tensor for layer in quantized.layers(module) for tensor in quantized.tensors(layer).values()]
    own = set(map(id, (*module.parameters(), *module.buffers(), *beside)))
    parts: dict[int, Part] = {}
    live: dict[str, Any] = collections.OrderedDict()
    for key, value in state.items():
        if nn.parameter.is_lazy(value):
            raise CheckpointError(f"'{key}' of a lazy module has no shape yet. Run one forward pass first.")
        if id(value) in own and not (value.is_sparse or value.is_quantized):
            value = parts.setdefault(id(value), part_of(value, parallelism))
        live[compat.plain_key(key)] = value
    vars(live).update(vars(state))  # the modules' versions, which load_state_dict reads
    return live


def _read_notes(
    name: str, module: nn.Module, live: dict[str, Any], saved: Mapping[str, Any], contents: Contents
) -> list[tuple[Tensor, Tensor]]:
    """Takes them out of `live`. Codes never load without the scales that belong to them."""
    pairs = []
    for layer, path in quantized.layers(module).items():
        prefix = f"{path}." if path else ""
        keys = [prefix + key for key in (quantized.notes_key(layer), *quantized.tensors(layer))]
        if f"{prefix}weight" not in saved or f"{prefix}weight" not in live:
            continue
        if len(keys) == 1:
            raise CheckpointError(f"'{name}' is not quantized yet. Prepare the model first.")
        if missing := [key for key in keys if key not in saved]:
            raise CheckpointError(
                f"It holds '{name}' quantized in another way, or not at all: it has no {missing[0]}. "
                "Build the model that was saved."
            )
        live[keys[0]] = _NOTES
        pairs += quantized.from_notes(layer, contents.read(saved[keys[0]]))
    return pairs


def _modules_elsewhere(module: nn.Module) -> set[str]:
    return {
        compat.plain_key(path)
        for path, inner in module.named_modules()
        if (parameters := list(inner.parameters())) and all(parameter.is_meta for parameter in parameters)
    }


def _describe(name: str, state: Mapping[str, Any], contribution: Contribution) -> dict[str, Tree]:
    """Tied keys get one tensor, named after the first."""
    trees: dict[int, Tree] = {}
    for key, value in state.items():
        if id(value) not in trees:
            trees[id(value)] = contribution.tree(value, f"{name}/{key}")
    return {key: trees[id(value)] for key, value in state.items()}


def _match(name: str, live: Mapping[str, Any], saved: Mapping[str, Tree], plan: LoadPlan) -> list[Copy]:
    """Refuse a mismatch. Unless the load is strict, keys on one side only are omissions."""
    #: By part: the first of its keys, and what is stored under that.
    found: dict[int, tuple[str, StoredTensor]] = {}
    copies, misshapen, untied = [], [], []
    for key, value in live.items():
        if key not in saved or not isinstance(value, Part | Tensor):
            continue
        stored = plan.contents.stored(saved[key])
        if stored is not None and stored.shape != value.shape:
            misshapen.append(f"{key} is {tuple(stored.shape)} there and {tuple(value.shape)} here")
        elif isinstance(value, Part) and stored is None:
            misshapen.append(f"{key} is no dense tensor there")
        elif isinstance(value, Part) and stored is not None:
            first_key, first = found.setdefault(id(value), (key, stored))
            if first_key == key:
                copies += copies_into(value, stored, f"{name}/{key}")
            elif first is not stored and not first.whole().equal(stored.whole()):
                untied.append(f"{first_key} and {key}")
    # safetensors files list a tied weight under one of its keys.
    missing = [key for key, value in live.items() if key not in saved and id(value) not in found]
    unexpected = [key for key in saved if key not in live]
    faults = {"Shapes differ": misshapen, "Tied here and different there": untied}
    if plan.strict or len(unexpected) == len(saved) > 0:
        faults |= {"Missing there": missing, "Only there": unexpected}
    if listed := titled(faults):
        partial = plan.strict and not (misshapen or untied) and len(unexpected) < len(saved)
        remedy = "Build the model that was saved" + (", or pass strict=False." if partial else ".")
        raise CheckpointError(f"It holds '{name}' for another model. {listed} {remedy}")
    if left := titled({f"Left unfilled in '{name}'": missing, "Left unused": unexpected}):
        plan.omissions.append(left)
    return copies


def titled(lists: Mapping[str, list[str]]) -> str:
    """A sentence for each list of keys that is not empty."""
    return " ".join(f"{title}: {some(keys)}." for title, keys in lists.items() if keys)


def some(keys: list[str]) -> str:
    more = len(keys) - _KEYS_IN_A_MESSAGE
    return ", ".join(keys[:_KEYS_IN_A_MESSAGE]) + (f" and {more} more" if more > 0 else "")
