"""The one base of every tensor that stands for another, and the one judge of what a torch function does to it.

A call on a `Proxy` takes the first of four ways that applies:

1. If a proxy among its arguments has a `stand_in`, the call is made again with that.
2. Its first argument may know a `shortcut`.
3. A call that uses no values runs on the proxy itself.
4. The class must `compute` it.

So a function that nobody has listed counts as a read, and takes the slow, right way or is refused.
"""

import enum
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise.engines import compat
from shardwise.engines.compat.subclasses import never_compiled


class Effect(enum.IntEnum):
    """What a function does with its first argument. Each goes further than the one before."""

    DESCRIBES = enum.auto()
    #: Asks where its memory is.
    LOCATES = enum.auto()
    #: Makes another tensor on all of that memory, outside the graph.
    ALIASES = enum.auto()
    READS = enum.auto()
    WRITES = enum.auto()
    #: Puts it on other memory.
    ASSIGNS = enum.auto()


#: By name. Other attributes describe, other names with a final underscore write, and the rest read.
_EFFECTS = {
    name: effect
    for effect, names in {
        Effect.DESCRIBES: """__hash__ __len__ __dir__ size dim ndimension numel nelement element_size stride
            storage_offset get_device is_floating_point is_complex is_contiguous is_inference is_pinned is_shared
            is_conj is_neg is_signed requires_grad_ retain_grad detach_ register_hook _is_view
            register_post_accumulate_grad_hook _has_compatible_shallow_copy_type""",
        Effect.LOCATES: "storage untyped_storage data_ptr _base _cdata _version",
        Effect.ALIASES: "data detach",
        Effect.READS: "T mT H mH real imag",
        Effect.WRITES: """__setitem__ __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ifloordiv__ __imod__
            __ipow__ __imatmul__ __iand__ __ior__ __ixor__ __ilshift__ __irshift__ real= imag=""",
        Effect.ASSIGNS: "data=",
    }.items()
    for name in names.split()
}
_ACCESSORS: dict[str, Callable[..., Any]] = {"__get__": getattr, "__set__": setattr, "__delete__": delattr}
_CONVERSIONS = frozenset(["to", "cpu", "cuda", "float", "double", "half", "bfloat16", "contiguous"])
_NUMBERS = frozenset([int, float])
_SCALINGS = frozenset(["mul_", "div_", "__imul__", "__itruediv__"])


class Operation:
    """A call of a torch function or operator. Its `name` is the attribute's for a getter, as `data=` for a setter."""

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs or {}
        name = getattr(function, "__name__", "")
        self.accessor = _ACCESSORS.get(name)
        if self.accessor is not None:
            self.name = function.__self__.__name__ + "=" * (self.accessor is not getattr)
            usual = Effect.DESCRIBES
        else:
            self.name = name.partition(".")[0]
            in_place = self.name.endswith("_") and not self.name.endswith("__")
            usual = Effect.WRITES if in_place or self.kwargs.get("inplace") else Effect.READS
        self.effect = _EFFECTS.get(self.name, usual)
        #: The name without underscores, so that `add`, `add_` and `__add__` are one.
        self.stem = self.name.strip("_")

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def map(self, change: Callable[[Any], Any]) -> "Operation":
        """The same call, with `change` applied to each argument, also inside lists."""
        return Operation(self.function, *compat.tree_map(change, (self.args, self.kwargs)))

    def argument(self, position: int, *names: str, default: Any = None) -> Any:
        for name in names:
            if name in self.kwargs:
                return self.kwargs[name]
        return self.args[position] if position < len(self.args) else default

    @property
    def writes(self) -> bool:
        return self.effect is Effect.WRITES

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_among(*self.args, *self.kwargs.values())

    @property
    def uses_values(self) -> bool:
        return self.effect >= Effect.READS and bool(self.tensors)

    @property
    def written(self) -> list[Tensor]:
        """The tensors that it is known to change. A kernel may write to others without a trace."""
        if self.kwargs.get("out") is not None:
            return tensors_among(self.kwargs["out"])
        if self.writes or self.is_collective:
            return tensors_among(self.args[0]) if self.args else self.tensors[:1]
        return []

    @property
    def is_collective(self) -> bool:
        module = getattr(self.function, "__module__", None) or ""
        return module.startswith("torch.distributed") or getattr(self.function, "namespace", None) == "c10d"

    @property
    def rescales(self) -> bool:
        """Whether it zeroes or scales its first argument, which can be done to each part of a sum alone."""
        if self.kwargs or self.name not in _SCALINGS:
            return self.name == "zero_"
        factor = self.args[1]
        return isinstance(factor, int | float) or (type(factor) is Tensor and factor.ndim == 0)

    @property
    def writes_each_element(self) -> bool:
        """Whether it changes each element of its first argument by those at the same place in the others."""
        name = self.name.removeprefix("_foreach_")
        return self.writes and (name in ("fill_", "copy_", "zero_") or is_pointwise(name))

    @property
    def converts_nothing(self) -> bool:
        """Whether it is a call such as `to` that would return its first argument. Ask without overrides."""
        if self.name not in _CONVERSIONS:
            return False
        first, *others = self.args
        probe = torch.empty((0,) * first.ndim, dtype=first.dtype, device=first.device)
        kwargs = {key: value for key, value in self.kwargs.items() if key != "memory_format"}
        return self.function(probe, *others, **kwargs) is probe

    @property
    def is_over_lists(self) -> bool:
        """Whether it is a foreach call on several tensors."""
        if not self.name.startswith(("_foreach_", "_amp_foreach_")) or not self.args:
            return False
        lengths = {len(value) for value in (*self.args, *self.kwargs.values()) if _is_list(value)}
        return len(lengths) == 1 and lengths.pop() > 1

    def run_one_by_one(self) -> list[Tensor] | None:
        """A foreach call, as one for each tensor."""
        results = []
        for at in range(len(self.args[0])):
            kwargs = {key: _item(value, at) for key, value in self.kwargs.items()}
            results.append(self.function(*(_item(value, at) for value in self.args), **kwargs))
        return None if any(one is None for one in results) else list(itertools.chain.from_iterable(results))


class Proxy(Tensor):
    __slots__ = ()

    def stand_in(self, effect: Effect) -> Tensor:
        """The tensor to use in its place, such as the one that has replaced it in the model."""
        if (find := vars(self).get("_find")) is not None and effect > Effect.LOCATES:
            return find()
        return vars(self).get("successor", self)

    def shortcut(self, operation: Operation) -> Any:
        """The result of a call with this as its first argument, or `NotImplemented`. Runs without overrides."""
        return NotImplemented

    @classmethod
    def compute(cls, operation: Operation) -> Any:
        raise NotImplementedError

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        operation = Operation(func, args, kwargs)
        is_metadata = operation.effect <= Effect.LOCATES
        stand_ins = {}
        for one in args if is_metadata else operation.tensors:
            # A proxy may also become a plain tensor itself.
            if isinstance(one, Proxy) and (
                (other := one.stand_in(operation.effect)) is not one or not isinstance(one, Proxy)
            ):
                stand_ins[id(one)] = other
        if stand_ins:
            again = operation.map(lambda value: stand_ins.get(id(value), value))
            if again.accessor is None:
                return again.run()
            # By name, since the stand-in's class may have a property in the place of torch's.
            return again.accessor(again.args[0], again.name.rstrip("="), *again.args[1:])
        with compat.without_subclass_overrides():
            result = args[0].shortcut(operation) if args and isinstance(args[0], Proxy) else NotImplemented
            if result is not NotImplemented:
                return result
            if is_metadata:
                return operation.run()
        return cls.compute(operation)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()


class ForwardingParameter(Proxy, torch.nn.Parameter):
    """A parameter whose values are always used through its `stand_in`."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.stand_in(Effect.READS).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.stand_in(Effect.READS).__deepcopy__(memo)


@functools.cache
def is_pointwise(name: str) -> bool:
    """Whether every element of that operator's result depends on one element of each argument."""
    operator = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    overloads = [getattr(operator, one) for one in getattr(operator, "overloads", tuple)()]
    # `max` and `min` also reduce, and `equal` gives one answer for all elements.
    return name not in ("max", "min", "equal") and any(torch.Tag.pointwise in one.tags for one in overloads)


def redirect(tensor: Tensor, find: Callable[[], Tensor]) -> None:
    """From now on, each use of a plain tensor's values is one of `find()`."""
    tensor.__class__, vars(tensor)["_find"] = Proxy, find


def tensors_among(*values: Any) -> list[Tensor]:
    """Also inside lists and dicts. torch's own walk takes microseconds for each value."""
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple) and not set(map(type, value)) <= _NUMBERS:
            tensors += tensors_among(*value)
        elif isinstance(value, dict):
            tensors += tensors_among(*value.values())
    return tensors


def _is_list(value: Any) -> bool:
    """In a foreach call, a vector holds a number for each tensor."""
    return isinstance(value, list | tuple) or (isinstance(value, Tensor) and value.numel() > 1)


def _item(value: Any, at: int) -> Any:
    return value[at : at + 1] if _is_list(value) else value
