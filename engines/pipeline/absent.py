"""What stands for a parameter, buffer or gradient on the ranks whose stages lack it."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from shardwise.engines import compat
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.sharding.proxy import Operation, Proxy

_MOVES = frozenset(["to", "cpu", "cuda", "pin_memory"])
#: On the meta device these would not fail, but make up a value or lose a gradient.
_READS = frozenset(["backward", "grad", "equal", "allclose", "tolist"])

_as_if_on: contextvars.ContextVar[torch.device | None] = contextvars.ContextVar("as_if_on", default=None)


@contextlib.contextmanager
def as_if_on(device: torch.device) -> Iterator[None]:
    """Inside, absent tensors give `device` as theirs, as in `next(self.parameters()).device`."""
    token = _as_if_on.set(device)
    try:
        yield
    finally:
        _as_if_on.reset(token)


@dataclasses.dataclass(frozen=True)
class Whereabouts:
    name: str
    rank: int

    def error(self, use: str) -> ShardwiseError:
        return ShardwiseError(
            f"{use} needs {self.name}, which is on the pipeline stage of rank {self.rank}. Use engine.clip_grad_norm "
            "for a norm, engine.full_state_dict(model) or engine.save for the weights, or leave out the tensors "
            "that are `is_meta` here."
        )


class AbsentTensor(Proxy):
    """On the meta device. An edit does nothing, since the rank that has the tensor makes it too.

    Whatever is computed from it is absent as well. Reading such a value, or writing it to a tensor that is
    here, is refused, where a plain meta tensor is often passed over in silence.
    """

    _whereabouts: Whereabouts

    @classmethod
    def like(cls, tensor: Tensor, whereabouts: Whereabouts) -> "AbsentTensor":
        with compat.without_subclass_overrides():
            return cls._adopt(torch.empty_like(tensor, device="meta"), whereabouts)

    def new_gradient(self) -> "AbsentTensor":
        where = self._whereabouts
        return self.like(self, dataclasses.replace(where, name=f"the gradient of {where.name}"))

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise self._whereabouts.error("Saving")

    def __deepcopy__(self, memo: Any) -> Tensor:
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copy).update(vars(self))
        return copy

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"AbsentTensor(size={tuple(self.shape)}, from {self._whereabouts.name} on rank {self._whereabouts.rank})"

    def shortcut(self, operation: Operation) -> Any:
        if (
            operation.name not in ("data=", "grad=")
            or operation.accessor is delattr
            or operation.args[1] is None
        ):
            return (operation.name == "device" and _as_if_on.get()) or NotImplemented
        value = operation.args[1]
        return operation.function(
            self, value if isinstance(value, AbsentTensor) else self.like(value, self._whereabouts)
        )

    @classmethod
    def compute(cls, operation: Operation) -> Any:
        name = operation.name
        whereabouts = next(tensor for tensor in operation.tensors if isinstance(tensor, cls))._whereabouts
        if name in _READS or name.startswith("_amp_") or operation.is_collective:
            raise whereabouts.error(name)
        if operation.is_over_lists:
            return operation.run_one_by_one()
        if written := operation.written:
            if not isinstance(written[0], cls):
                raise whereabouts.error(name)
            return None if name == "__setitem__" else written if name.startswith("_foreach_") else written[0]
        try:
            with compat.without_subclass_overrides():
                result = _without_values(operation)
        except (RuntimeError, TypeError) as error:  # what the meta device says when it is asked for a value
            raise whereabouts.error(name) from error
        return compat.tree_map(lambda value: cls._adopt(value, whereabouts), result)

    @classmethod
    def _adopt(cls, value: Any, whereabouts: Whereabouts) -> Any:
        if type(value) is Tensor and value.is_meta:
            value.__class__ = cls
            vars(value)["_whereabouts"] = whereabouts
        return value


def _without_values(operation: Operation) -> Any:
    name, args, kwargs = operation.name, operation.args, operation.kwargs
    if name in _MOVES and isinstance(args[0], AbsentTensor):
        dtypes = [
            value.dtype if isinstance(value, Tensor) else value
            for value in (*args[1:], *kwargs.values())
            if isinstance(value, Tensor | torch.dtype)
        ]
        return args[0].to(dtypes[0]) if dtypes else args[0]
    if name.startswith("new_") or name.endswith("_like"):
        return operation.function(*args, **({"device": _as_if_on.get()} if _as_if_on.get() else {}) | kwargs)
    return operation.map(_on_meta).run()


def _on_meta(value: Any) -> Any:
    is_here = isinstance(value, Tensor) and not value.is_meta
    return torch.empty(value.shape, dtype=value.dtype, device="meta") if is_here else value
