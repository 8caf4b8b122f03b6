"""An optimizer's groups and state, by parameter, and the parameters that it alone holds."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise.engines.checkpoint.manifest import Contents, SavedObject
from shardwise.engines.checkpoint.models import copies_into, part_of
from shardwise.engines.checkpoint.tensors import Contribution, Copy, fill, plan_fill
from shardwise.engines.checkpoint.tree import Tree, dtype_name
from shardwise.engines.checkpoint.values import LiveState, LoadPlan
from shardwise.engines.errors import CheckpointError
from shardwise.engines.sharding.shards import Shard
from shardwise.engines.training.shard_state import SHARD_KEY, unmarked
from shardwise.engines.training.state import optimizer_parts
from shardwise.engines.training.update import parameters_of, stored_state


def describe_optimizer(
    name: str, optimizer: Optimizer, live: LiveState, contribution: Contribution
) -> SavedObject:
    names, parallelism = live.names, live.parallelism
    parameters = parameters_of(optimizer)
    labels = [names.get(parameter, f"#{index}") for index, parameter in enumerate(parameters)]
    state: dict[str, dict[str, Any]] = {label: {} for label in labels}
    for (index, key), value in optimizer_parts(optimizer, parallelism).items():
        where = f"{name}/{labels[index]}/{key}"
        if not isinstance(key, str):
            raise CheckpointError(
                f"{where} has a key of type {type(key).__name__}. Use strings as keys of state."
            )
        state[labels[index]][key] = contribution.tree(value, where, _packages(optimizer))
    described = []
    for label, parameter in zip(labels, parameters, strict=True):
        dtype = dtype_name(parallelism.masters.dtype(parameter))
        described.append({"name": label, "shape": list(parameter.shape), "dtype": dtype})
        if parameter not in names and not live.prepared.parameters.get(parameter):
            described[-1]["value"] = contribution.tree(part_of(parameter, parallelism), f"{name}/{label}")
    plain = unmarked(optimizer.state_dict())
    plain["state"] = {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}
    return {
        "kind": "optimizer",
        "classes": _classes(optimizer),
        "parameters": described,
        "state": state,
        "rest": contribution.tree(plain, name, _packages(optimizer)),
    }


def plan_optimizer(name: str, optimizer: Optimizer, entry: SavedObject, plan: LoadPlan) -> None:
    """It reads this rank's share of the state at once."""
    contents, parallelism = plan.contents, plan.live.parallelism
    if entry["classes"] and set(entry["classes"]).isdisjoint(_classes(optimizer)):
        raise CheckpointError(
            f"It holds '{name}' for {entry['classes'][0]}, not {type(optimizer).__name__}. "
            "Use that optimizer, or load without this one."
        )
    read = functools.partial(contents.read, device=parallelism.device, packages=_packages(optimizer))
    plain = read(entry["rest"])
    parameters = parameters_of(optimizer)
    matched = _match(name, optimizer, plan.live.names, entry, plain["param_groups"])
    weights, exact = [], []
    moments: list[Copy] = []

    def share(tree: Tree, parameter: Tensor, shard: Shard) -> Any:
        """This rank's share of one value. That of a per-element tensor is left for `moments` to fill."""
        if (stored := contents.stored(tree)) is None:
            return read(tree)
        if not stored.shape or stored.shape != parameter.shape:
            return contents.read(tree)
        values = torch.empty_like(shard.values, dtype=stored.dtype)
        moments.extend((stored, box) for box in shard.boxes(values))
        return values

    for index, (parameter, saved) in enumerate(zip(parameters, matched, strict=True)):
        if (stored := contents.stored(saved.get("value"))) is not None:
            weights += copies_into(part_of(parameter, parallelism), stored, f"{name}/{saved['name']}")
        shard = parallelism.state_shard(parameter)
        if shard is not None and (trees := entry["state"].get(saved["name"])):
            state = {key: share(tree, parameter, shard) for key, tree in trees.items()}
            plain["state"][index] = state
            if saved["dtype"] == dtype_name(parallelism.masters.dtype(parameter)):
                exact.append((parameter, state))
    fill(moments)
    fill_weights = plan_fill(weights)
    own = optimizer.state_dict()
    for group, live in zip(plain["param_groups"], own["param_groups"], strict=True):
        group |= {key: live[key] for key in ("params", "param_names") if key in live}
    plain |= {SHARD_KEY: own[SHARD_KEY]} if SHARD_KEY in own else {}  # says that the state is cut already

    def load() -> None:
        optimizer.load_state_dict(plain)
        for parameter, state in exact:
            _undo_casts(stored_state(optimizer)[parameter], state)
        fill_weights()

    plan.writes.insert(0, load)  # before any weight changes, as a subclass may refuse its state


def plain_optimizer_state(entry: SavedObject, contents: Contents) -> dict[str, Any]:
    """What the optimizer's own `state_dict` would be in one process."""
    plain = contents.read(entry["rest"])
    for index, saved in enumerate(entry["parameters"]):
        if trees := entry["state"].get(saved["name"]):
            plain["state"][index] = {key: contents.read(tree) for key, tree in trees.items()}
    return plain


def _undo_casts(loaded: dict[str, Any], saved: Mapping[str, Any]) -> None:
    """torch casts all state to the parameter's dtype, even fp32 moments and counters, and garbles strings."""

    def original(now: Any, before: Any) -> Any:
        if isinstance(before, Tensor) and isinstance(now, Tensor):
            return now if now.dtype == before.dtype and type(now) is type(before) else before.to(now.device)
        if isinstance(before, dict) and isinstance(now, dict):
            return {key: original(now[key], before[key]) if key in before else now[key] for key in now}
        if type(before) in (list, tuple) and type(now) is type(before) and len(now) == len(before):
            return type(now)(map(original, now, before))
        return before if isinstance(before, str) else now

    loaded.update(original(loaded, dict(saved)))


def _match(
    name: str, optimizer: Optimizer, names: Mapping[Tensor, str], entry: SavedObject, groups: Sequence[Any]
) -> list[dict[str, Any]]:
    """The saved description of each parameter: by name where both sides have one, and else by position."""
    there, here = ([len(group["params"]) for group in side] for side in (groups, optimizer.param_groups))
    refusal = f"It holds '{name}' for other parameters:"
    remedy = "Build the optimizer as it was when it was saved, or load without it."
    if there != here:
        raise CheckpointError(f"{refusal} its groups have {there} of them there and {here} here. {remedy}")
    matched: list[dict[str, Any]] = []
    for group in optimizer.param_groups:
        saved = entry["parameters"][len(matched) : len(matched) + len(group["params"])]
        live = {names.get(parameter) for parameter in group["params"]}
        by_name = {one["name"]: one for one in saved}
        others = (one for one in saved if one["name"] not in live)
        for parameter in group["params"]:
            label = names.get(parameter, f"#{len(matched)}")
            one = by_name[label] if parameter in names and label in by_name else next(others)
            if one["name"] != label and "#" not in (label[0], one["name"][0]):
                raise CheckpointError(f"{refusal} {one['name']} there is {label} here. {remedy}")
            if one["shape"] not in (None, list(parameter.shape)):
                shapes = f"{tuple(one['shape'])} there and {tuple(parameter.shape)} here"
                raise CheckpointError(f"{refusal} {label} is {shapes}. {remedy}")
            matched.append(one)
    return matched


def _classes(optimizer: Optimizer) -> list[str]:
    """With its bases, because hosts wrap an optimizer in a subclass."""
    bases = [base for base in type(optimizer).__mro__ if issubclass(base, Optimizer)]
    return [base.__name__ for base in bases if base is not Optimizer]


def _packages(optimizer: Optimizer) -> set[str]:
    """Those whose objects its state may hold. torch's own optimizers keep none, and its classes can do anything."""
    packages = {base.__module__.partition(".")[0] for base in type(optimizer).__mro__}
    return packages - {"torch", "builtins", "abc", "typing"}
