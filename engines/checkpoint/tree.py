"""Python values as JSON and back. The list of types is closed, so reading a tree runs no code."""

import base64
import collections
import math
import pathlib
from collections.abc import Callable, Mapping, MutableSequence
from typing import Any

import numpy
import torch
from torch import Tensor

from shardwise.engines.errors import CheckpointError
from shardwise.engines.sharding.shards import is_dtensor

#: A JSON value in which every object has one key, the name of a type.
Tree = Any

_MAPPINGS: dict[str, Any] = {
    "counter": collections.Counter,
    "ordered_dict": collections.OrderedDict,
    "dict": dict,
}
_COLLECTIONS: dict[str, Any] = {"size": torch.Size, "tuple": tuple, "set": set, "frozenset": frozenset}


def encode(value: Any, where: str, store: Callable[[Tensor], str]) -> Tree:
    """`store` takes a dense tensor and returns its id. `where` names the value in errors."""

    def inner(item: Any, key: object = None) -> Tree:
        return encode(item, where if key is None else f"{where}[{key!r}]", store)

    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float:
        return value if math.isfinite(value) else {"float": repr(value)}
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
    if type(value) in (bytes, bytearray):
        return {"bytes": base64.b64encode(value).decode()}
    if type(value) is collections.deque:
        return {"deque": [inner(list(value)), value.maxlen]}
    if isinstance(value, MutableSequence):
        return [inner(item, index) for index, item in enumerate(value)]
    for tag, kind in _COLLECTIONS.items():
        if type(value) is kind:
            items = [inner(item, index) for index, item in enumerate(value)]
            # Sorted, so that equal sets on two ranks are equal trees.
            return {tag: sorted(items, key=repr) if isinstance(value, set | frozenset) else items}
    if type(value) is complex:
        return {"complex": inner([value.real, value.imag])}
    if type(value) is range:
        return {"range": [value.start, value.stop, value.step]}
    if isinstance(value, pathlib.PurePath):
        return {"path": str(value)}
    if isinstance(value, torch.dtype):
        return {"dtype": dtype_name(value)}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    remedy = (
        "Pass it under a keyword of its own."
        if hasattr(value, "state_dict")
        else "Turn it into tensors, arrays, numbers, strings, lists and dicts, or give it a state_dict()."
    )
    raise CheckpointError(
        f"{where} is a {type(value).__name__}, which could be saved only as a pickle, and loading a pickle "
        f"runs code. {remedy}"
    )


def decode(tree: Tree, fetch: Callable[[str], Tensor], device: torch.device | str = "cpu") -> Any:
    """`fetch` returns a new CPU tensor for an id. Those saved from an accelerator go to `device`."""

    def inner(item: Tree) -> Any:
        return decode(item, fetch, device)

    if isinstance(tree, list):
        return [inner(item) for item in tree]
    if not isinstance(tree, dict):
        return tree
    ((tag, content),) = tree.items()
    if tag in _MAPPINGS:
        return _MAPPINGS[tag]({inner(key): inner(item) for key, item in content})
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](inner(content))
    match tag:
        case "tensor":
            return fetch(content)
        case "device_tensor":
            return fetch(content).to(device)
        case "sparse":
            indices, values, shape = inner(content)
            return torch.sparse_coo_tensor(
                indices, values, shape, device=values.device, check_invariants=True
            ).coalesce()
        case "numpy":
            array = numpy.frombuffer(fetch(content[2]).numpy().tobytes(), content[0]).copy()
            return array[0] if content[1] is None else array.reshape(content[1])
        case "float":
            return float(content)
        case "bytes":
            return base64.b64decode(content)
        case "deque":
            return collections.deque(*inner(content))
        case "complex":
            return complex(*inner(content))
        case "range":
            return range(*content)
        case "path":
            return pathlib.Path(content)
        case "dtype":
            return dtype_named(content)
        case "device":
            return torch.device(content)
    raise CheckpointError(f"The checkpoint holds a value of the unknown type {tag!r}.")


def tensor_id(tree: Tree) -> str | None:
    """The id, if the tree is one dense tensor."""
    return tree.get("tensor", tree.get("device_tensor")) if isinstance(tree, dict) else None


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise CheckpointError(f"The checkpoint holds the dtype {name!r}, which this torch does not have.")
    return dtype
