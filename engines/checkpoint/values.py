"""The objects of a save or a load, and the state that each rank holds whole: schedulers, loaders and the like.

Each kind of object has a `describe_` function, which gives its entry in the manifest, and a `plan_` function, which
refuses an entry that does not fit and adds the steps that load it to a `LoadPlan`.
"""

import contextlib
import copy
import dataclasses
import functools
import random
import warnings
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from shardwise.engines import compat
from shardwise.engines.checkpoint.manifest import Contents, SavedObject
from shardwise.engines.checkpoint.tensors import Contribution
from shardwise.engines.data.loader import PreparedLoader
from shardwise.engines.errors import CheckpointError
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.precision import LossScaler
from shardwise.engines.ranks import randomness
from shardwise.engines.training.averaging import WeightAverage
from shardwise.engines.training.prepared import Prepared


@dataclasses.dataclass
class LiveState:
    """What the user passed, by keyword, and the engine's parts that know where its values lie."""

    objects: Mapping[str, Any]
    parallelism: Parallelism
    prepared: Prepared
    scaler: LossScaler | None

    @property
    def models(self) -> dict[str, nn.Module]:
        return {
            name: compat.uncompiled(one) for name, one in self.objects.items() if isinstance(one, nn.Module)
        }

    @functools.cached_property
    def names(self) -> dict[Tensor, str]:
        """A parameter's name is `keyword/key`: the keyword of the module that holds it, and its key there."""
        names: dict[Tensor, str] = {}
        for keyword, model in sorted(self.models.items()):
            for key, parameter in model.named_parameters():
                names.setdefault(parameter, f"{keyword}/{compat.plain_key(key)}")
        return names


@dataclasses.dataclass
class LoadPlan:
    live: LiveState
    contents: Contents
    strict: bool
    #: Takes back what has changed, for as long as the load may still be refused.
    undo: contextlib.ExitStack
    #: Steps that an object's `load_state_dict` may still refuse.
    replacements: list[Callable[[], object]] = dataclasses.field(default_factory=list)
    #: Steps that no longer depend on what the checkpoint holds.
    writes: list[Callable[[], object]] = dataclasses.field(default_factory=list)
    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    #: Warnings about what is left out.
    omissions: list[str] = dataclasses.field(default_factory=list)


class _Accessors(NamedTuple):
    """How to read an object's state and how to replace it."""

    kind: str
    get: Callable[[], Any]
    #: None for a value that cannot change in place.
    put: Callable[[Any], object] | None


def kind_of(value: Any) -> str:
    kinds = {nn.Module: "module", Optimizer: "optimizer", WeightAverage: "average"}
    return (
        next((kind for base, kind in kinds.items() if isinstance(value, base)), None)
        or _accessors(value).kind
    )


def _accessors(value: Any) -> _Accessors:
    if callable(getattr(value, "state_dict", None)):
        return _Accessors("state", value.state_dict, getattr(value, "load_state_dict", None))
    if isinstance(value, torch.Generator):
        return _Accessors("state", value.get_state, value.set_state)
    if isinstance(value, random.Random):
        return _Accessors("state", value.getstate, value.setstate)
    if isinstance(value, numpy.random.Generator):
        bits = value.bit_generator
        return _Accessors("state", lambda: bits.state, lambda state: setattr(bits, "state", state))
    if isinstance(value, MutableMapping):
        return _Accessors("value", lambda: value, lambda state: _replace_items(value, state))
    if isinstance(value, list):
        return _Accessors("value", lambda: value, lambda state: _replace_entries(value, state))
    if isinstance(value, Tensor):
        return _Accessors("value", value.detach, lambda state: _replace_elements(value, state))
    return _Accessors("value", lambda: value, None)


def describe_value(name: str, value: Any, live: LiveState, contribution: Contribution) -> SavedObject:
    kind, get, _ = _accessors(value)
    entry = {"kind": kind, "ranks": [contribution.tree(get(), name)]}
    return entry | ({"class": type(value).__name__} if isinstance(value, LRScheduler) else {})


def read_value(name: str, entry: SavedObject, plan: LoadPlan, quiet: bool = False) -> Any:
    """This rank's own, if the ranks had different ones and are as many as they were. Otherwise rank 0's."""
    trees, world = entry["ranks"], plan.live.parallelism.world
    if len(trees) not in (1, world.size) and not quiet:
        warnings.warn(
            f"'{name}' differed between the {len(trees)} ranks that saved it, and there are {world.size} now, "
            "so all get rank 0's.",
            stacklevel=2,
        )
    return plan.contents.read(
        trees[world.rank if len(trees) == world.size else 0], plan.live.parallelism.device
    )


def plan_value(name: str, value: Any, entry: SavedObject, plan: LoadPlan) -> None:
    _, get, put = _accessors(value)
    if put is None:
        raise CheckpointError(
            f"'{name}' is a {type(value).__name__}, which cannot be loaded in place. Leave it out, and "
            f"read it from the result: engine.load(...)['{name}']."
        )
    if isinstance(value, LRScheduler) and entry.get("class") not in (None, type(value).__name__):
        raise CheckpointError(
            f"It holds '{name}' for {entry['class']}, not {type(value).__name__}. "
            "Use that scheduler, or load without this one."
        )
    state = read_value(name, entry, plan, quiet=isinstance(value, PreparedLoader))
    if entry["kind"] == "value":
        plan.values[name] = state

    def replace() -> None:
        before = get()
        try:
            plan.undo.callback(put, copy.deepcopy(before))
        except (TypeError, RuntimeError):  # it holds a handle, or a tensor with a graph
            plan.undo.callback(put, copy.copy(before))
        try:
            put(state)
        except CheckpointError:
            raise
        except Exception as error:
            raise ValueError(f"'{name}' does not take its saved state: {error!r}.") from error

    plan.replacements.append(replace)


def describe_randomness(device: torch.device, contribution: Contribution) -> dict[str, SavedObject]:
    return {
        f"rng/{name}": {"kind": "state", "ranks": [contribution.tree(state, name)]}
        for name, state in randomness.capture(device).items()
    }


def plan_randomness(contents: Contents, parallelism: Parallelism) -> Callable[[], None]:
    """A rank that did not exist keeps its own numbers, unless all ranks drew the same ones."""
    state = {}
    for key, entry in contents.run.items():
        trees = entry["ranks"]
        index = 0 if len(trees) == 1 and contents.world_size > 1 else parallelism.world.rank
        if key.startswith("rng/") and index < len(trees):
            state[key.removeprefix("rng/")] = contents.read(trees[index])
    return functools.partial(randomness.restore, state, parallelism.device)


def _replace_items(mapping: MutableMapping[Any, Any], state: Any) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"it was a {type(state).__name__}")
    mapping.clear()
    mapping.update(state)


def _replace_entries(entries: list[Any], state: Any) -> None:
    if not isinstance(state, list):
        raise TypeError(f"it was a {type(state).__name__}")
    entries[:] = state


def _replace_elements(tensor: Tensor, state: Any) -> None:
    if not isinstance(state, Tensor) or state.shape != tensor.shape:
        raise TypeError(f"it was no tensor of shape {tuple(tensor.shape)}")
    tensor.detach().copy_(state)
