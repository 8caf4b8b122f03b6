"""Modules and weight averages: tensors by name, which load in place, box by box."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.engines import compat
from shardwise.engines.checkpoint.manifest import Contents, Entry
from shardwise.engines.checkpoint.tensors import Contribution, Copy, StoredTensor, plan_fill
from shardwise.engines.checkpoint.tree import Tree, tensor_id
from shardwise.engines.errors import CheckpointError
from shardwise.engines.modules import quantized
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.training.averaging import WeightAverage
from shardwise.engines.training.prepared import Prepared
from shardwise.engines.training.state import Part
from shardwise.engines.training.update import parameters_of

_KEYS_IN_A_MESSAGE = 6
#: Stands for a quantized layer's notes, which need not be as long as those that were saved.
_NOTES = object()


def describe_module(
    name: str, module: nn.Module, parallelism: Parallelism, contribution: Contribution
) -> Entry:
    state = _live_state(module, parallelism)
    elsewhere = _modules_elsewhere(module)
    # A rank that does not run a layer has stale extra state for it.
    state = {k: v for k, v in state.items() if isinstance(v, Part) or k.rpartition(".")[0] not in elsewhere}
    named = compat.uncompiled(module).named_buffers(remove_duplicate=False)
    buffers = [key for key in (compat.plain_key(key) for key, _ in named) if key in state]
    layers = quantized.layers(compat.uncompiled(module))  # which no export may cast, as it casts no buffer
    exact = (
        f"{path}.{key}".lstrip(".")
        for one, path in layers.items()
        for key in ("weight", *quantized.tensors(one))
    )
    buffers += filter(state.__contains__, exact)
    return {"kind": "module", "state": _describe(name, state, contribution), "buffers": buffers}


def describe_average(
    name: str, average: WeightAverage, objects: Mapping[str, Any], contribution: Contribution
) -> Entry:
    state = _describe(name, average.parts(tied=True), contribution)
    models = [
        key
        for key, value in objects.items()
        if isinstance(value, nn.Module) and compat.uncompiled(value) is average.model
    ]
    return {"kind": "average", "state": state, "count": average.count, "model": next(iter(models), None)}


def plan_module(
    name: str,
    module: nn.Module,
    entry: Entry,
    contents: Contents,
    parallelism: Parallelism,
    omissions: list[str] | None,
) -> Callable[[], None]:
    """Refuse a mismatch, and return the function that loads. Keys on one side only go to `omissions`, if given."""
    live, saved = _live_state(module, parallelism), entry["state"]
    notes = _read_notes(name, module, live, saved, contents)
    fill = plan_fill(copies_into(_match(name, live, entry, contents, omissions)))
    rest = collections.OrderedDict(
        (key, contents.read(saved[key], parallelism.device))
        for key, value in live.items()
        if key in saved and not isinstance(value, Part) and value is not _NOTES
    )
    vars(rest).update(vars(live))

    def load() -> None:
        fill()
        for tensor, values in notes:
            tensor.copy_(values)
        if rest:
            compat.uncompiled(module).load_state_dict(rest, strict=False)

    return load


def plan_average(
    name: str, average: WeightAverage, entry: Entry, contents: Contents, omissions: list[str] | None
) -> Callable[[], None]:
    fill = plan_fill(copies_into(_match(name, average.parts(tied=True), entry, contents, omissions)))

    def load() -> None:
        fill()
        average.resume_at(entry["count"])

    return load


def widen_unprepared(
    objects: Mapping[str, Any], contents: Contents, prepared: Prepared, undo: contextlib.ExitStack
) -> list[str]:
    """Make 16-bit weights that are loaded before `prepare` fp32, for it to keep as their masters.

    Only a weight whose optimizer is loaded with it is sure to be prepared. Returns warnings about the others.
    """
    optimizers = [value for value in objects.values() if isinstance(value, Optimizer)]
    resumed = {parameter for optimizer in optimizers for parameter in parameters_of(optimizer)}
    rounded = []
    for name, model in objects.items():
        saved = contents.objects.get(name, {}).get("state", {})
        for key, parameter in (
            compat.uncompiled(model).named_parameters() if isinstance(model, nn.Module) else ()
        ):
            if parameter in prepared.parameters or parameter.dtype not in (torch.bfloat16, torch.float16):
                continue
            stored = contents.stored(saved.get(compat.plain_key(key)))
            if stored is None or stored.dtype != torch.float32 or not parameter.requires_grad:
                continue
            if parameter in resumed and parameter.grad is None:
                undo.callback(_cast, parameter, parameter.dtype)
                _cast(parameter, torch.float32)
            else:
                rounded.append(name)
    return [
        f"'{name}' is not prepared, so it has no masters, and its weights are rounded to 16 bits. "
        "To keep them exact, load after prepare."
        for name in dict.fromkeys(rounded)
    ]


def _cast(parameter: Tensor, dtype: torch.dtype) -> None:
    parameter.data = parameter.data.to(dtype)


def part_of(tensor: Tensor, parallelism: Parallelism) -> Part:
    """This rank's part of a parameter or buffer, or of its master."""
    return dataclasses.replace(
        Part.of(tensor, parallelism.shard(tensor)), dtype=parallelism.masters.dtype(tensor)
    )


def copies_into(pairs: list[tuple[Part, StoredTensor]]) -> list[Copy]:
    return [(stored, box) for part, stored in pairs for box in part.boxes]


def require_values(where: str, part: Part) -> None:
    if any(box.values.is_meta for box in part.boxes):
        raise CheckpointError(
            f"{where} is on the meta device and can take no values. Prepare the model first."
        )


def _live_state(module: nn.Module, parallelism: Parallelism) -> dict[str, Any]:
    """The state_dict, with a `Part` for each parameter and buffer.

    A tensor that a state_dict hook has made stays as it is, because writing to it would load nothing.
    """
    state = compat.uncompiled(module).state_dict(keep_vars=True)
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
    for layer, path in quantized.layers(compat.uncompiled(module)).items():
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
        for path, inner in compat.uncompiled(module).named_modules()
        if (parameters := list(inner.parameters())) and all(parameter.is_meta for parameter in parameters)
    }


def _describe(name: str, state: Mapping[str, Any], contribution: Contribution) -> dict[str, Tree]:
    """Tied keys get one tensor, named after the first."""
    trees: dict[int, Tree] = {}
    for key, value in state.items():
        if id(value) not in trees:
            where = f"{name}/{key}"
            trees[id(value)] = (
                contribution.part(where, value)
                if isinstance(value, Part)
                else contribution.value(value, where)
            )
    return {key: trees[id(value)] for key, value in state.items()}


def _match(
    name: str, live: Mapping[str, Any], entry: Entry, contents: Contents, omissions: list[str] | None
) -> list[tuple[Part, StoredTensor]]:
    saved, strict = entry["state"], omissions is None
    found: dict[int, str] = {}
    copies, misshapen, untied = [], [], []
    for key, value in live.items():
        if key not in saved or not isinstance(value, Part | Tensor):
            continue
        stored = contents.stored(saved[key])
        if stored is not None and stored.shape != value.shape:
            misshapen.append(f"{key} is {tuple(stored.shape)} there and {tuple(value.shape)} here")
        elif isinstance(value, Part) and stored is None:
            misshapen.append(f"{key} is no dense tensor there")
        elif isinstance(value, Part) and stored is not None:
            require_values(f"{name}/{key}", value)
            first = found.setdefault(id(value), key)
            if first == key:
                copies.append((value, stored))
            elif tensor_id(saved[first]) != tensor_id(saved[key]) and not _equal(copies, value, stored):
                untied.append(f"{first} and {key}")
    # safetensors files list a tied weight under one of its keys.
    missing = [key for key, value in live.items() if key not in saved and id(value) not in found]
    unexpected = [key for key in saved if key not in live]
    faults = {"Shapes differ": misshapen, "Tied here and different there": untied}
    if strict or len(unexpected) == len(saved) > 0:
        faults |= {"Missing there": missing, "Only there": unexpected}
    if listed := [f"{title}: {some(keys)}." for title, keys in faults.items() if keys]:
        partial = strict and not (misshapen or untied) and len(unexpected) < len(saved)
        remedy = "Build the model that was saved" + (", or pass strict=False." if partial else ".")
        raise CheckpointError(" ".join([f"It holds '{name}' for another model.", *listed, remedy]))
    if omissions is not None and (missing or unexpected):
        left = {f"Left unfilled in '{name}'": missing, "Left unused": unexpected}
        omissions.append(" ".join(f"{title}: {some(keys)}." for title, keys in left.items() if keys))
    return copies


def _equal(copies: list[tuple[Part, StoredTensor]], part: Part, stored: StoredTensor) -> bool:
    return next(first for one, first in copies if one is part).whole().equal(stored.whole())


def some(keys: list[str]) -> str:
    more = len(keys) - _KEYS_IN_A_MESSAGE
    return ", ".join(keys[:_KEYS_IN_A_MESSAGE]) + (f" and {more} more" if more > 0 else "")
