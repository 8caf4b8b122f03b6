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
from shardwise.engines.modules.in_place import writes_in_place
from shardwise.engines.modules.replaced import current
from shardwise.engines.sharding.on_demand import function_name, reads_only_metadata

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


class AbsentTensor(Tensor):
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

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name, kwargs = function_name(func), kwargs or {}
        if args and current(args[0]) is not args[0]:  # a reference from before `release`
            return func(current(args[0]), *args[1:], **kwargs)
        with compat.without_subclass_overrides():
            if getattr(func, "__name__", "") == "__set__" and name.rstrip("=") in ("data", "grad"):
                return _assign(func, *args)
            if reads_only_metadata(func):
                return (name == "device" and _as_if_on.get()) or func(*args, **kwargs)
        if name.startswith("_foreach_") and len(args[0]) > 1:
            parts = [func(*(_item(value, at) for value in args), **kwargs) for at in range(len(args[0]))]
            return args[0] if name.endswith("_") else [result for part in parts for result in part]
        tensors = [leaf for leaf in compat.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        whereabouts = next(tensor for tensor in tensors if isinstance(tensor, cls))._whereabouts
        module = getattr(func, "__module__", None) or ""
        is_getter = getattr(func, "__name__", "") == "__get__"
        if (
            (name in _READS and not is_getter)
            or name.startswith("_amp_")
            or module.startswith("torch.distributed")
        ):
            raise whereabouts.error(name)
        if "out" in kwargs or writes_in_place(name):
            target = compat.tree_leaves(kwargs.get("out", tensors))[0]
            if target is not None and not isinstance(target, cls):
                raise whereabouts.error(name)
            if target is not None:
                return None if name == "__setitem__" else args[0] if name.startswith("_foreach_") else target
        try:
            with compat.without_subclass_overrides():
                result = _without_values(func, name, args, kwargs)
        except (RuntimeError, TypeError) as error:  # what the meta device says when it is asked for a value
            raise whereabouts.error(name) from error
        return compat.tree_map(lambda value: cls._adopt(value, whereabouts), result)

    @classmethod
    def _adopt(cls, value: Any, whereabouts: Whereabouts) -> Any:
        if type(value) is Tensor and value.is_meta:
            value.__class__ = cls
            vars(value)["_whereabouts"] = whereabouts
        return value


def _without_values(func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if name in _MOVES and isinstance(args[0], AbsentTensor):
        dtypes = [
            value.dtype if isinstance(value, Tensor) else value
            for value in (*args[1:], *kwargs.values())
            if isinstance(value, Tensor | torch.dtype)
        ]
        return args[0].to(dtypes[0]) if dtypes else args[0]
    if name.startswith("new_") or name.endswith("_like"):
        return func(*args, **({"device": _as_if_on.get()} if _as_if_on.get() else {}) | kwargs)
    args, kwargs = compat.tree_map(_on_meta, (args, kwargs))
    return func(*args, **kwargs)


def _assign(setter: Any, tensor: Tensor, value: Any) -> None:
    if isinstance(value, AbsentTensor) and not isinstance(tensor, AbsentTensor):
        raise value._whereabouts.error("An assignment")
    if isinstance(value, Tensor) and isinstance(tensor, AbsentTensor):
        value = value if isinstance(value, AbsentTensor) else AbsentTensor.like(value, tensor._whereabouts)
    setter(tensor, value)


def _on_meta(value: Any) -> Any:
    is_here = isinstance(value, Tensor) and not value.is_meta
    return torch.empty(value.shape, dtype=value.dtype, device="meta") if is_here else value


def _item(value: Any, at: int) -> Any:
    return value[at : at + 1] if isinstance(value, list | tuple) else value
