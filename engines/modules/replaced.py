"""Keeps references to a parameter alive after torch has put another object in its place."""

from typing import Any

from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.compat.hooks import share_hooks


class ReplacedParameter(nn.Parameter):
    """Holds no memory, and passes every use on, so `saved_reference.requires_grad_(True)` still thaws."""

    successor: Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        args, kwargs = compat.tree_map(current, (args, kwargs or {}))
        if getattr(func, "__name__", "") == "__get__":
            return getattr(args[0], func.__self__.__name__)
        return func(*args, **kwargs)


def replace(old: Any, new: Tensor) -> None:
    """Free `old` and make it stand for `new`."""
    for name, value in vars(old).items():  # marks such as a user's `no_weight_decay`
        if not name.startswith("_") and name not in ("origin", "parallelism"):
            vars(new).setdefault(name, value)
    if type(old) is nn.Parameter:
        old.grad, old.data = None, old.data.new_empty(0)
        old.__class__ = ReplacedParameter
    old.successor = new


def substitute(model: nn.Module, old: Tensor, values: Tensor) -> None:
    """Put `values` in every place of the model where the parameter or buffer `old` stands."""
    new = nn.Parameter(values, old.requires_grad) if isinstance(old, nn.Parameter) else values
    for module in model.modules():
        for table in (compat.own_parameters(module), compat.own_buffers(module)):
            table.update({name: new for name, tensor in table.items() if tensor is old})
    if isinstance(old, nn.Parameter):
        share_hooks(old, new)
        replace(old, new)


def current(value: Any) -> Any:
    """The parameter that stands in the model today in place of `value`."""
    while isinstance(value, Tensor) and "successor" in vars(value):
        value = vars(value)["successor"]
    return value
