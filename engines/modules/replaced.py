"""Keeps references to a parameter alive after torch has put another object in its place."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.compat.hooks import share_hooks
from shardwise.engines.sharding.on_demand import marks_of
from shardwise.engines.sharding.proxy import ForwardingParameter


def replace(old: Any, new: Tensor) -> None:
    """Free `old` and have it pass every use on to `new`, so `saved_reference.requires_grad_(True)` still thaws."""
    for name, value in marks_of(old).items():
        if name not in ("origin", "parallelism"):
            vars(new).setdefault(name, value)
    if type(old) is nn.Parameter:
        old.grad, old.data = None, old.data.new_empty(0)
        old.__class__ = ForwardingParameter
    old.successor = new
    if library := sys.modules.get("bitsandbytes.optim"):  # which keeps a parameter's settings by `id`
        settings = library.GlobalOptimManager.get_instance().pid2config
        settings.update({id(new): settings.pop(id(old))} if id(old) in settings else {})


def swap_in(tensor: Tensor, values: Tensor) -> None:
    """Put `values` behind this very object, even from another backend, so that ties and optimizers stay right."""
    values.requires_grad_(tensor.requires_grad).__class__ = type(tensor)
    vars(values).update(vars(tensor))
    torch.utils.swap_tensors(tensor, values)


class Places:
    """Where each parameter and buffer stands in a model, so that replacing all of them takes one walk through it."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._places: dict[int, list[tuple[dict[str, Any], str]]] = {}

    def substitute(self, old: Tensor, values: Tensor) -> None:
        """Put `values` wherever `old` stands."""
        new = nn.Parameter(values, old.requires_grad) if isinstance(old, nn.Parameter) else values
        if not any(table.get(name) is old for table, name in self._places.get(id(old), ())):
            self._walk()  # the first time, and if an initialiser has made another tensor
        for table, name in self._places.pop(id(old)):
            if table.get(name) is old:
                table[name] = new
        if isinstance(old, nn.Parameter):
            share_hooks(old, new)
            replace(old, new)

    def _walk(self) -> None:
        self._places = {}
        for module in self._model.modules():
            for table in (compat.own_parameters(module), compat.own_buffers(module)):
                for name, tensor in table.items():
                    self._places.setdefault(id(tensor), []).append((table, name))


def current(value: Any) -> Any:
    """The parameter that stands in the model today in place of `value`."""
    while isinstance(value, Tensor) and "successor" in vars(value):
        value = vars(value)["successor"]
    return value
