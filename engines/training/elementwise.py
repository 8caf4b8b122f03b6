"""Tells an optimizer that treats each element alike, wherever it lies and whatever the shape of its tensor.

Such an optimizer may be shown any run of a tensor. Its trial must use only pointwise operations, and its code must name
no others, which it might use later. Neither is a proof, so every real step is watched too.
"""

import dis
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise.engines.errors import ShardwiseError
from shardwise.engines.sharding.observer import Observer
from shardwise.engines.sharding.proxy import Operation, is_pointwise
from shardwise.engines.training.update import ShardView

#: Beside the operators that torch tags as pointwise. None of them tells a shape.
_ALIKE = frozenset(
    """grad data detach copy zero fill zeros_like ones_like full_like empty_like to type type_as float double half
    bfloat16 contiguous dtype device layout requires_grad is_leaf is_sparse is_cuda is_cpu is_complex is_floating_point
    retains_grad grad_fn hash rsub rdiv rpow truediv rtruediv invert""".split()  # noqa: SIM905
)
#: In code, these make or read single numbers.
_OF_NUMBERS = frozenset(["item", "tensor", "as_tensor", "zeros", "ones", "values"])


@functools.cache
def treats_alike(name: str) -> bool:
    name = name.removeprefix("_foreach_").rstrip("=")
    is_augmented = name.startswith("__") and name[2] in "ir" and is_pointwise(name[3:-2])
    return is_augmented or name.strip("_") in _ALIKE or is_pointwise(name.strip("_"))


def needs_whole_tensors(operation: Operation) -> bool:
    """Whether a run of a tensor would not stand it."""
    return not treats_alike(operation.name) and any(one.ndim for one in operation.tensors)


def watching_step(optimizer: Optimizer) -> Observer:
    def refuse(operation: Operation) -> None:
        # There is no view while the program's closure runs.
        if not needs_whole_tensors(operation) or ShardView.of(optimizer) is None:
            return
        raise ShardwiseError(
            f"{type(optimizer).__name__} updated each element by itself at prepare, so it was given parts of tensors, "
            f"and now it calls `{operation.name}`. Set `elementwise = False` on its class."
        )

    return Observer(refuse)


def names_only_pointwise(optimizer: Optimizer) -> bool:
    """Of its own methods, of the optimizers in it, and of the functions that those name. torch's are left out."""
    seen: set[types.CodeType] = set()
    return all(
        _is_pointwise_code(function.__code__, function.__globals__, seen)
        for function in _functions(optimizer)
    )


def _functions(optimizer: Optimizer) -> Iterator[Any]:
    members = [
        getattr(member, "__func__", member)
        for kind in type(optimizer).__mro__
        for name, member in vars(kind).items()
        if not name.startswith("__")
    ]
    yield from filter(_is_foreign, map(_unwrapped, [*members, *vars(optimizer).values()]))
    for inner in vars(optimizer).values():
        if isinstance(inner, Optimizer) and inner is not optimizer:
            yield from _functions(inner)


def _unwrapped(value: Any) -> Any:
    return inspect.unwrap(value) if inspect.isfunction(value) else value


def _is_foreign(value: object) -> bool:
    return inspect.isfunction(value) and not (value.__module__ or "").startswith(
        ("torch.", "shardwise.engines.")
    )


def _is_pointwise_code(code: types.CodeType, scope: dict[str, Any], seen: set[types.CodeType]) -> bool:
    if code in seen:
        return True
    seen.add(code)
    for step in dis.get_instructions(code):
        name = step.argval
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            is_operation = (
                hasattr(Tensor, name) or name == "linalg" or inspect.isbuiltin(vars(torch).get(name))
            )
            if is_operation and name not in _OF_NUMBERS and not treats_alike(name):
                return False
        elif step.opname == "LOAD_GLOBAL" and _is_foreign(function := _unwrapped(scope.get(name))):
            if not _is_pointwise_code(function.__code__, function.__globals__, seen):
                return False
        elif step.argrepr in ("@", "@=") or (
            inspect.iscode(name) and not _is_pointwise_code(name, scope, seen)
        ):
            return False
    return True
