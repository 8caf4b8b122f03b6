"""Whole weights for a host's checkpoint, whatever the user's code has put into it.

A `state_dict` of the user's may take no arguments, drop or rename keys, and return any mapping. A hook may add
`named_parameters()`. So nothing is asked of them: each tensor is recognised by its memory.
"""

import collections
import contextlib
import copy
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.engines import Engine, compat
from shardwise.engines.errors import CheckpointError
from shardwise.engines.hosting import is_dtensor, local
from shardwise.plugins.common.agreement import on_rank_zero
from shardwise.plugins.common.overrides import Overrides


def own_state_dict(model: nn.Module) -> Mapping[str, Any]:
    """What one process would save, with the model's own tensors in place of detached ones."""
    model = compat.uncompiled(model)
    state = model.state_dict() if _has_own_state_dict(model) else model.state_dict(keep_vars=True)
    return _map_tensors(_Tensors(model).original, state)


@contextlib.contextmanager
def live_states(models: Iterable[nn.Module]) -> Iterator[None]:
    """Inside, the engine can save and load `models` even if a `state_dict` knows no `keep_vars`."""
    with contextlib.ExitStack() as stack:
        for model in models:
            if _has_own_state_dict(model):
                stack.enter_context(_showing(model, own_state_dict(model)))
        yield


def whole_state_dict(engine: Engine, model: nn.Module) -> dict[str, Any]:
    """All ranks must call. Rank 0 gets the state_dict of one process, with the plain model's keys, on the CPU."""
    state = made_whole(engine, model, own_state_dict(model))
    if engine.rank != 0:
        return {}
    return _map_tensors(Tensor.cpu, _renamed(state, compat.plain_key))


def made_whole(engine: Engine, model: nn.Module, content: Any) -> Any:
    """All ranks must call. On rank 0, `content` with a whole copy in place of each of the model's tensors.

    Where another rank lacks the values it gets blank tensors, on which a hook can run without communicating.
    """
    tensors = _Tensors(model)

    def wanted() -> list[int]:
        found: list[Tensor] = []

        def note(tensor: Tensor) -> Tensor:
            found.append(tensor)
            return tensor

        _map_tensors(note, content)
        positions = list(map(tensors.position, found))
        if any(tensor.is_meta and at is None for tensor, at in zip(found, positions, strict=True)):
            raise CheckpointError(
                "The checkpoint holds a tensor that was computed from weights which another rank has. "
                "Put the weights themselves into it."
            )
        return sorted({at for at in positions if at is not None})

    positions = on_rank_zero(engine, wanted, label="gathering a checkpoint", kind=CheckpointError)
    if not positions:
        return content
    with _showing(model, collections.OrderedDict((tensors.names[at], tensors.own[at]) for at in positions)):
        whole = engine.full_state_dict(model)

    def replacement(tensor: Tensor) -> Tensor:
        if (at := tensors.position(tensor)) is None:
            return tensor
        if engine.rank == 0:
            return whole[tensors.names[at]]
        is_lacking = is_dtensor(tensor) or tensor.is_meta
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu") if is_lacking else tensor.detach()

    return _map_tensors(replacement, content)


class _Tensors:
    """A model's parameters and buffers, in an order that all ranks share."""

    def __init__(self, model: nn.Module) -> None:
        named = [*model.named_parameters(), *model.named_buffers()]
        self.names = [compat.plain_key(name) for name, _ in named]
        self.own: list[Tensor] = [tensor for _, tensor in named]
        self._by_identity = {id(tensor): at for at, tensor in enumerate(self.own)}
        self._by_memory = {_memory(tensor): at for at, tensor in enumerate(self.own)}
        self._by_memory.pop(None, None)

    def position(self, tensor: Tensor) -> int | None:
        return self._by_identity.get(id(tensor), self._by_memory.get(_memory(tensor)))

    def original(self, tensor: Tensor) -> Tensor:
        return tensor if (at := self.position(tensor)) is None else self.own[at]


def _has_own_state_dict(model: nn.Module) -> bool:
    return any(
        getattr(one.state_dict, "__func__", None) is not nn.Module.state_dict for one in model.modules()
    )


def _memory(tensor: Tensor) -> Hashable:
    """Equal for a tensor and its detached aliases. Not an address, which empty and meta tensors lack."""
    with compat.without_subclass_overrides():
        values = local(tensor)
        if values.layout != torch.strided or values.is_nested or nn.parameter.is_lazy(values):
            return None
        return values.untyped_storage(), values.storage_offset(), tensor.shape, values.stride(), values.dtype


@contextlib.contextmanager
def _showing(model: nn.Module, state: Mapping[str, Any]) -> Iterator[None]:
    with Overrides() as overrides:
        overrides.set(compat.uncompiled(model), "state_dict", lambda *args, **kwargs: _renamed(state, str))
        yield


def _renamed(state: Mapping[str, Any], name: Callable[[str], str]) -> dict[str, Any]:
    renamed = collections.OrderedDict((name(key), value) for key, value in state.items())
    if isinstance(state, collections.OrderedDict):
        vars(renamed).update(vars(state))  # the modules' versions, which loading reads
    return renamed


def _map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Containers keep their types and attributes, but a mapping that is no dict becomes one."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        entries = [_map_tensors(function, entry) for entry in value]
        is_same = all(new is old for new, old in zip(entries, value, strict=True))
        return value if is_same else getattr(value, "_make", type(value))(entries)
    # A config is a mapping too, and may raise when its values are read.
    if not isinstance(value, Mapping) or type(value).__module__.startswith("omegaconf"):
        return value
    pairs = [(key, old, _map_tensors(function, old)) for key, old in value.items()]
    if all(new is old for _, old, new in pairs):
        return value
    mapped = copy.copy(value) if isinstance(value, dict) else collections.OrderedDict()
    for key, _, new in pairs:
        mapped[key] = new
    return mapped
