"""Copies of a model and its optimizers that hold other tensors, and share all else with them."""

import copy
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.engines import compat
from shardwise.engines.modules.quantized import is_quantized


def on_meta(tensor: Tensor, shape: Iterable[int] | None = None, dtype: torch.dtype | None = None) -> Tensor:
    shape = tuple(tensor.shape if shape is None else shape)
    twin = torch.empty(shape, dtype=dtype or tensor.dtype, device="meta")
    twin = nn.Parameter(twin, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else twin
    vars(twin).update(vars(tensor) if is_quantized(tensor) else {})
    return twin


def model_with(module: nn.Module, tensors: Mapping[Tensor, Tensor]) -> nn.Module:
    if isinstance(module, torch.jit.ScriptModule):  # whose tables lie in C++
        return module
    twin = object.__new__(type(module))
    vars(twin).update(
        {key: copy.copy(one) if isinstance(one, dict) else one for key, one in vars(module).items()}
    )
    for table in (compat.own_parameters(twin), compat.own_buffers(twin)):
        table.update({name: tensors.get(one, one) for name, one in table.items()})
    for name, child in module.named_children():
        twin.add_module(name, model_with(child, tensors))
    return twin


def optimizer_with(optimizer: Optimizer, tensors: Mapping[Tensor, Tensor]) -> Optimizer:
    """It has no state, and is bound to no engine."""
    twin = object.__new__(type(optimizer))
    groups = [
        group | {"params": [tensors.get(one, one) for one in group["params"]]}
        for group in optimizer.param_groups
    ]
    vars(twin).update(vars(optimizer), param_groups=groups, state={})
    vars(twin).pop("step", None)
    return twin
