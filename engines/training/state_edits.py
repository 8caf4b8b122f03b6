"""Notices which of an optimizer's state the program edits between two steps, by the tensors' version counters.

Reading all of them twice in each step would cost half as much as a fused update. So where only the optimizer's dict
leads to the state, they are not read until something reaches for that.
"""

import collections
import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise.engines import compat
from shardwise.engines.training.update import is_torchs_own, parameters_of, stored_state


class StateEdits:
    """Of one optimizer."""

    def __init__(self) -> None:
        self.steps = 0
        self._before: _Versions | None = None
        self._untouched: weakref.ref[Any] | None = None
        self._was_untouched = False

    def since_step(self, optimizer: Optimizer) -> set[int]:
        """The ids of the parameters whose state has been edited."""
        state = stored_state(optimizer)
        if self._before is not None:
            return self._before.edited(_Versions(state))
        was_replaced = self._untouched is not None and self._untouched() is not state
        return set(map(id, parameters_of(optimizer))) if was_replaced else set()

    def before_step(self, optimizer: Optimizer) -> None:
        self._was_untouched = type(state := stored_state(optimizer)) is _Untouched
        if self._was_untouched:
            state.__class__ = _State

    def after_step(self, optimizer: Optimizer, *, reconsider: bool) -> None:
        """With `reconsider`, find out whether all that had reached for the state has let go of it."""
        state: Any = stored_state(optimizer)
        self.steps += 1
        if type(state) is _State and (self._was_untouched or (reconsider and _is_private(state))):
            self._before, self._untouched = None, weakref.ref(state)
            state.__class__, state.on_touch = _Untouched, self._read
        else:
            self._read(state)

    def after_load(self, optimizer: Optimizer) -> None:
        """What was loaded is no edit."""
        self._read(stored_state(optimizer))

    def _read(self, state: dict[Any, Any]) -> None:
        self._before = _Versions(state)


def make_watchable(optimizer: Optimizer) -> None:
    """Another optimizer than torch's may keep its tensors elsewhere too."""
    if is_torchs_own(optimizer):
        _recast(optimizer, collections.defaultdict, _State)


def make_plain(optimizer: Optimizer) -> None:
    StateEdits().before_step(optimizer)
    _recast(optimizer, _State, collections.defaultdict)


def _recast(optimizer: Optimizer, old: type, new: type) -> None:
    """Unless something else holds the dict, as a wrapper of the optimizer may."""
    attributes, control = vars(optimizer), {"state": object()}
    is_old = type(attributes.get("state")) is old
    if is_old and sys.getrefcount(attributes["state"]) == sys.getrefcount(control["state"]):
        attributes["state"] = new(attributes["state"].default_factory, attributes["state"])


class _State(collections.defaultdict[Any, Any]):
    on_touch: Callable[[Any], None]

    def __reduce__(self) -> tuple[Any, ...]:
        return collections.defaultdict, *super().__reduce__()[1:]


class _Untouched(_State):
    """Becomes a `_State` at its first use."""


def _touching(name: str) -> Callable[..., Any]:
    def method(state: _State, *args: Any, **kwargs: Any) -> Any:
        state.__class__ = _State
        state.on_touch(state)
        return getattr(state, name)(*args, **kwargs)

    return method


for _name in """__getitem__ __setitem__ __delitem__ __iter__ __or__ __ror__ __ior__ __copy__ __reduce__
    clear copy get items pop popitem setdefault update values""".split():  # noqa: SIM905
    setattr(_Untouched, _name, _touching(_name))


def _is_private(state: dict[Any, Any]) -> bool:
    """Whether nothing else refers to its entries, their tensors or their memory, as to those of a new one."""
    control = {None: {"": torch.empty(0, device="cpu")}}
    entries = [*control.values(), *state.values()]
    if set(map(type, entries)) != {dict} or len(set(map(sys.getrefcount, entries))) > 1:
        return False
    tensors = [one for entry in entries for one in entry.values() if isinstance(one, Tensor)]
    if len(set(map(sys.getrefcount, tensors))) > 1:
        return False
    return all(
        type(one) is Tensor and not one.is_sparse and compat.tensors_on(one.untyped_storage()) == 1
        for one in tensors
    )


class _Versions:
    """The counters of an optimizer's state. A tensor that takes another's place shows too, as its own starts anew."""

    def __init__(self, state: dict[Any, Any]) -> None:
        self._keys = list(map(id, state))
        try:
            entries: list[Any] = list(map(dict.values, state.values()))
            self._versions = compat.versions(list(itertools.chain.from_iterable(entries)))
        except (AttributeError, TypeError):  # it keeps more than tensors
            entries = [
                [one for one in entry.values() if type(one) is Tensor] if isinstance(entry, dict) else []
                for entry in state.values()
            ]
            self._versions = compat.versions(list(itertools.chain.from_iterable(entries)))
        self._lengths = list(map(len, entries))

    def edited(self, later: "_Versions") -> set[int]:
        """The ids of the parameters whose state differs."""
        if self._versions == later._versions:
            return set()
        before, after = self._by_parameter(), later._by_parameter()
        return {key for key in before.keys() | after.keys() if before.get(key, []) != after.get(key, [])}

    def _by_parameter(self) -> dict[int, list[int]]:
        versions = iter(self._versions)
        return {
            key: list(itertools.islice(versions, n)) for key, n in zip(self._keys, self._lengths, strict=True)
        }
