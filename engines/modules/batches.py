"""Looks into a batch of any structure, and moves it to a device."""

import collections
import copy
import dataclasses
import types
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from shardwise.engines import compat


def map_leaves(
    function: Callable[[Any], Any], batch: Any, is_leaf: Callable[[Any], bool] = lambda _: False
) -> Any:
    """As torch's `tree_map`, but also through dataclasses, namespaces and a tokenizer's output.

    A `PackedSequence` is one leaf, because its tensors do not live on one device or share a dimension.
    """

    def stops(value: Any) -> bool:
        return isinstance(value, PackedSequence) or is_leaf(value)

    def visit(value: Any) -> Any:
        if stops(value) or (parts := _parts(value)) is None:
            return function(value)
        mapped = {key: map_leaves(function, part, is_leaf) for key, part in parts.items()}
        if all(mapped[key] is part for key, part in parts.items()):
            return value
        value = copy.copy(value)
        # Not by the constructor, which may convert or check its arguments, and a dataclass may be frozen.
        put = type(value).__setitem__ if isinstance(value, _COLLECTIONS) else object.__setattr__
        for key, part in mapped.items():
            put(value, key, part)
        return value

    return compat.tree_map(visit, batch, is_leaf=stops)


def leaves(batch: Any) -> list[Any]:
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.extend(leaves(dict(leaf)) if isinstance(leaf, Mapping) else [leaf])
        return leaf

    map_leaves(note, batch)
    return found


def tensors_in(batch: Any) -> list[Tensor]:
    if isinstance(batch, Tensor | int | float | str | None):
        return [batch] if isinstance(batch, Tensor) else []
    if type(batch) in (tuple, list, dict):  # as most are, and torch's walk takes microseconds for each leaf
        return [
            one for part in (batch.values() if type(batch) is dict else batch) for one in tensors_in(part)
        ]
    found = (leaf.data if isinstance(leaf, PackedSequence) else leaf for leaf in leaves(batch))
    return [leaf for leaf in found if isinstance(leaf, Tensor)]


def count_samples(batch: Any) -> int:
    """For a batch that no sampler has counted: the length of its first tensor that is not empty."""
    found = leaves(batch)
    lengths = [
        int(leaf.batch_sizes[0]) if isinstance(leaf, PackedSequence) else leaf.shape[0]
        for leaf in found
        if isinstance(leaf, PackedSequence) or (isinstance(leaf, Tensor) and leaf.ndim)
    ] or [leaf.shape[0] for leaf in found if getattr(leaf, "ndim", 0)]
    return next(filter(None, lengths), 0) if lengths else 1


def to_device(batch: Any, device: torch.device) -> Any:
    def moves_itself(value: Any) -> bool:
        return device.type != "cpu" and callable(getattr(value, "to", None))

    def move(value: Any) -> Any:
        if isinstance(value, Tensor | PackedSequence):
            return cast(Tensor, value).to(device, non_blocking=device.type == "cuda")
        return value.to(device) if moves_itself(value) else value

    return map_leaves(move, batch, moves_itself)


def aliased(batch: Any) -> Any:
    """The batch with new tensor objects on the same memory."""

    def alias(leaf: Any) -> Any:
        if type(leaf) is not Tensor or leaf.requires_grad:
            return leaf
        other = leaf.detach()
        vars(other).update(vars(leaf))
        return other

    return map_leaves(alias, batch)


_COLLECTIONS = (dict, list, collections.UserDict, collections.UserList)


def _parts(value: Any) -> dict[Any, Any] | None:
    """What a container that torch takes for a leaf holds, by key, index or attribute."""
    if isinstance(value, _COLLECTIONS):
        return dict(value.items() if isinstance(value, Mapping) else enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        return {name: getattr(value, name) for name in names}
    return dict(vars(value)) if isinstance(value, types.SimpleNamespace) else None
