"""State that each rank holds whole: schedulers, loaders, random generators and the user's own."""

import copy
import dataclasses
import functools
import random
import warnings
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from shardwise.engines.checkpoint.manifest import Contents, Entry
from shardwise.engines.checkpoint.tensors import Contribution
from shardwise.engines.data.loader import PreparedLoader
from shardwise.engines.errors import CheckpointError
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.ranks import randomness


@dataclasses.dataclass
class Access:
    """How to read an object's state and how to replace it."""

    kind: str
    get: Callable[[], Any]
    #: None for a value that cannot change in place.
    set: Callable[[Any], object] | None


def access(value: Any) -> Access:
    if callable(getattr(value, "state_dict", None)):
        return Access("state", value.state_dict, getattr(value, "load_state_dict", None))
    if isinstance(value, torch.Generator):
        return Access("state", value.get_state, value.set_state)
    if isinstance(value, random.Random):
        return Access("state", value.getstate, value.setstate)
    if isinstance(value, numpy.random.Generator):
        bits = value.bit_generator
        return Access("state", lambda: bits.state, lambda state: setattr(bits, "state", state))
    if isinstance(value, MutableMapping):
        return Access("value", lambda: value, lambda state: _replace_items(value, state))
    if isinstance(value, list):
        return Access("value", lambda: value, lambda state: _replace_entries(value, state))
    if isinstance(value, Tensor):
        return Access("value", value.detach, lambda state: _replace_elements(value, state))
    return Access("value", lambda: value, None)


def describe_value(name: str, value: Any, contribution: Contribution) -> Entry:
    way = access(value)
    entry = {"kind": way.kind, "ranks": [contribution.value(way.get(), name)]}
    return entry | ({"class": type(value).__name__} if isinstance(value, LRScheduler) else {})


def read_value(
    name: str, entry: Entry, contents: Contents, parallelism: Parallelism, quiet: bool = False
) -> Any:
    """This rank's own, if the ranks had different ones and are as many as they were. Otherwise rank 0's."""
    trees, world = entry["ranks"], parallelism.world
    if len(trees) not in (1, world.size) and not quiet:
        warnings.warn(
            f"'{name}' differed between the {len(trees)} ranks that saved it, and there are {world.size} now, "
            "so all get rank 0's.",
            stacklevel=2,
        )
    return contents.read(trees[world.rank if len(trees) == world.size else 0], parallelism.device)


class Replacement:
    """New state for an object whose `load_state_dict` may still refuse it."""

    def __init__(
        self, name: str, value: Any, entry: Entry, contents: Contents, parallelism: Parallelism
    ) -> None:
        self._name, self._access = name, access(value)
        if self._access.set is None:
            raise CheckpointError(
                f"'{name}' is a {type(value).__name__}, which cannot be loaded in place. Leave it out, and "
                f"read it from the result: engine.load(...)['{name}']."
            )
        if (
            isinstance(value, LRScheduler)
            and entry.get("class", type(value).__name__) != type(value).__name__
        ):
            raise CheckpointError(
                f"It holds '{name}' for {entry['class']}, not {type(value).__name__}. "
                "Use that scheduler, or load without this one."
            )
        self._set = self._access.set
        self.state = read_value(name, entry, contents, parallelism, quiet=isinstance(value, PreparedLoader))
        self._before: list[Any] = []

    def apply(self) -> None:
        before = self._access.get()
        try:
            self._before = [copy.deepcopy(before)]
        except (TypeError, RuntimeError):  # it holds a handle, or a tensor with a graph
            self._before = [copy.copy(before)]
        try:
            self._set(self.state)
        except CheckpointError:
            raise
        except Exception as error:
            raise ValueError(f"'{self._name}' does not take its saved state: {error!r}.") from error

    def undo(self) -> None:
        if self._before:
            self._set(self._before.pop())


def describe_randomness(device: torch.device, contribution: Contribution) -> dict[str, Entry]:
    return {
        f"rng/{name}": {"kind": "state", "ranks": [contribution.value(state, name)]}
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
