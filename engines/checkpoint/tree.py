"""Python values as JSON and back. A tree cannot name a function, so reading one runs no code of its writer's choice."""

import base64
import collections
import math
import pathlib
import sys
from collections.abc import Callable, Container, Mapping, MutableSequence
from typing import Any

import numpy
import torch
from torch import Tensor

from shardwise.engines.errors import CheckpointError
from shardwise.engines.sharding.shards import is_dtensor

#: A JSON value in which every object has one key, the name of a type.
Tree = Any


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise CheckpointError(f"The checkpoint holds the dtype {name!r}, which this torch does not have.")
    return dtype


_MAPPINGS: dict[str, Any] = {
    "counter": collections.Counter,
    "ordered_dict": collections.OrderedDict,
    "dict": dict,
}
_COLLECTIONS: dict[str, Any] = {"size": torch.Size, "tuple": tuple, "set": set, "frozenset": frozenset}
#: By tag: the types, what stands for a value of theirs, and the way back.
_SIMPLE: dict[str, tuple[tuple[type, ...], Callable[[Any], Any], Callable[[Any], Any]]] = {
    "float": ((float,), repr, float),
    "bytes": ((bytes, bytearray), lambda raw: base64.b64encode(raw).decode(), base64.b64decode),
    "deque": (
        (collections.deque,),
        lambda one: [list(one), one.maxlen],
        lambda args: collections.deque(*args),
    ),
    "complex": ((complex,), lambda one: [one.real, one.imag], lambda args: complex(*args)),
    "range": ((range,), lambda one: [one.start, one.stop, one.step], lambda args: range(*args)),
    "path": ((pathlib.PurePath,), str, pathlib.Path),
    "dtype": ((torch.dtype,), dtype_name, dtype_named),
    "device": ((torch.device,), str, torch.device),
}


def encode(value: Any, where: str, store: Callable[[Tensor], str], packages: Container[str] = ()) -> Tree:
    """`store` takes a dense tensor and returns its id. `where` names the value in errors.

    Objects whose classes are from `packages` are described by their attributes.
    """

    def inner(item: Any, key: object = None) -> Tree:
        return encode(item, where if key is None else f"{where}[{key!r}]", store, packages)

    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    for tag, (kinds, simplified, _) in _SIMPLE.items():
        if (pathlib.PurePath if isinstance(value, pathlib.PurePath) else type(value)) in kinds:
            return {tag: inner(simplified(value))}
    named = type(value).__module__, type(value).__qualname__
    is_known = _class_named(*named, packages) is type(value)
    if is_known and hasattr(value, "__tensor_flatten__"):
        names, context = value.__tensor_flatten__()
        parts = [{name: getattr(value, name) for name in names}, context, value.shape, value.stride()]
        return {"tensor_subclass": [*named, inner(parts)]}
    if isinstance(value, Tensor):
        if is_dtensor(value) or value.is_meta:
            raise CheckpointError(
                f"{where} is a tensor that this rank does not hold whole. Pass the model or the optimizer "
                "itself, not its state_dict or its parameters."
            )
        if value.layout == torch.sparse_coo:
            value = value.coalesce()
            return {"sparse": [inner(value.indices()), inner(value.values()), list(value.shape)]}
        if value.layout == torch.strided and not value.is_quantized:
            return {"tensor" if value.device.type == "cpu" else "device_tensor": store(value.detach())}
    if isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biufcSUMm":
        raw = torch.from_numpy(numpy.frombuffer(value.tobytes(), numpy.uint8).copy())
        shape = list(value.shape) if isinstance(value, numpy.ndarray) else None
        return {"numpy": [value.dtype.str, shape, store(raw)]}
    if isinstance(value, Mapping):
        tag = next((tag for tag, kind in _MAPPINGS.items() if isinstance(value, kind)), "dict")
        return {tag: [[inner(key), inner(item, key)] for key, item in value.items()]}
    if isinstance(value, MutableSequence):
        return [inner(item, index) for index, item in enumerate(value)]
    for tag, kind in _COLLECTIONS.items():
        if type(value) is kind:
            items = [inner(item, index) for index, item in enumerate(value)]
            # Sorted, so that equal sets on two ranks are equal trees.
            return {tag: sorted(items, key=repr) if isinstance(value, set | frozenset) else items}
    if is_known and type(value).__new__ is object.__new__ and hasattr(value, "__dict__"):
        return {"object": [*named, inner(vars(value))]}
    remedy = (
        "Pass it under a keyword of its own."
        if hasattr(value, "state_dict")
        else "Turn it into tensors, arrays, numbers, strings, lists and dicts, or give it a state_dict()."
    )
    raise CheckpointError(
        f"{where} is a {type(value).__name__}, which could be saved only as a pickle, and loading a pickle "
        f"runs code. {remedy}"
    )


def decode(
    tree: Tree,
    fetch: Callable[[str], Tensor],
    device: torch.device | str = "cpu",
    packages: Container[str] | None = None,
) -> Any:
    """`fetch` returns a new CPU tensor for an id. Those saved from an accelerator go to `device`.

    An object's class must be from `packages`, and imported already. With None, its attributes stand for it.
    """

    def inner(item: Tree) -> Any:
        return decode(item, fetch, device, packages)

    if isinstance(tree, list):
        return [inner(item) for item in tree]
    if not isinstance(tree, dict):
        return tree
    ((tag, content),) = tree.items()
    if tag in _MAPPINGS:
        return _MAPPINGS[tag]({inner(key): inner(item) for key, item in content})
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](inner(content))
    if tag in _SIMPLE:
        return _SIMPLE[tag][2](inner(content))
    match tag:
        case "tensor":
            return fetch(content)
        case "device_tensor":
            return fetch(content).to(device)
        case "object" | "tensor_subclass" if packages is None:
            return inner(content[2])
        case "object" | "tensor_subclass" if kind := _class_named(content[0], content[1], packages or ()):
            if tag == "tensor_subclass":
                return kind.__tensor_unflatten__(*inner(content[2]))
            vars(made := object.__new__(kind)).update(inner(content[2]))
            return made
        case "object" | "tensor_subclass":
            raise CheckpointError(
                f"It holds a {content[0]}.{content[1]}, which is no class of the optimizer's package."
            )
        case "sparse":
            indices, values, shape = inner(content)
            return torch.sparse_coo_tensor(
                indices, values, shape, device=values.device, check_invariants=True
            ).coalesce()
        case "numpy":
            array = numpy.frombuffer(fetch(content[2]).numpy().tobytes(), content[0]).copy()
            return array[0] if content[1] is None else array.reshape(content[1])
    raise CheckpointError(f"The checkpoint holds a value of the unknown type {tag!r}.")


def tensor_id(tree: Tree) -> str | None:
    """The id, if the tree is one dense tensor."""
    return tree.get("tensor", tree.get("device_tensor")) if isinstance(tree, dict) else None


def _class_named(module: str, name: str, packages: Container[str]) -> Any:
    """One that the module defines itself, and has not merely imported."""
    found: Any = sys.modules.get(module) if module.partition(".")[0] in packages else None
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) and found.__module__ == module else None
