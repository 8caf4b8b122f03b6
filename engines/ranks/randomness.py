"""The state of this process's global random generators, in types that a checkpoint holds without pickling."""

import contextlib
import importlib
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy
import torch

#: By generator: "torch", "python", "numpy", and the type of a device that has its own.
RandomState = dict[str, Any]

_CPU = torch.device("cpu")


def capture(device: torch.device = _CPU, *, only_torch: bool = False) -> RandomState:
    """The CPU's generators, and `device`'s."""
    names = ["torch"] if only_torch else ["torch", "python", "numpy"]
    names += [device.type] * (device.type not in ("cpu", "meta"))
    return {name: _generator(name, device)[0]() for name in names}


def restore(state: Mapping[str, Any], device: torch.device = _CPU) -> None:
    """Set the generators that `state` has. That of another kind of device is left out."""
    for name in _usable(state, device):
        _generator(name, device)[1](state[name])


@contextlib.contextmanager
def replaying(state: Mapping[str, Any], device: torch.device = _CPU) -> Iterator[None]:
    """Draw from `state` inside the block. Afterwards its generators are where they were before."""
    before = {name: _generator(name, device)[0]() for name in _usable(state, device)}
    restore(state, device)
    try:
        yield
    finally:
        restore(before, device)


def _usable(names: Iterable[str], device: torch.device) -> list[str]:
    return [name for name in names if name in ("torch", "python", "numpy", device.type)]


def _generator(name: str, device: torch.device) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    if name == "torch":
        return torch.get_rng_state, torch.set_rng_state
    if name == "python":
        return _python_state, lambda state: random.setstate((state[0], tuple(state[1].tolist()), state[2]))
    if name == "numpy":
        return lambda: numpy.random.get_state(legacy=False), numpy.random.set_state
    module = importlib.import_module("torch_xla.core.xla_model" if name == "xla" else f"torch.{name}")
    return lambda: module.get_rng_state(device), lambda state: module.set_rng_state(state, device)


def _python_state() -> tuple[Any, ...]:
    version, words, gauss = random.getstate()
    return version, numpy.array(words), gauss
