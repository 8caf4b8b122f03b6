"""Gets saved fp32 masters into a 16-bit model that is loaded before `prepare` has given it any."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.engines import compat
from shardwise.engines.checkpoint.manifest import Contents
from shardwise.engines.training.prepared import Prepared
from shardwise.engines.training.update import parameters_of


def widen_unprepared(
    objects: Mapping[str, Any], contents: Contents, prepared: Prepared, undo: contextlib.ExitStack
) -> list[str]:
    """Make those weights fp32, for `prepare` to keep as their masters. Returns warnings about the others.

    Only a weight whose optimizer is loaded with it is sure to be prepared. Any other model must stay as it is.
    """
    optimizers = [value for value in objects.values() if isinstance(value, Optimizer)]
    resumed = {parameter for optimizer in optimizers for parameter in parameters_of(optimizer)}
    rounded = []
    for name, model in objects.items():
        saved = contents.objects.get(name, {}).get("state", {})
        for key, parameter in (
            compat.uncompiled(model).named_parameters() if isinstance(model, nn.Module) else ()
        ):
            if parameter in prepared.parameters or parameter.dtype not in (torch.bfloat16, torch.float16):
                continue
            stored = contents.stored(saved.get(compat.plain_key(key)))
            if stored is None or stored.dtype != torch.float32 or not parameter.requires_grad:
                continue
            if parameter in resumed and parameter.grad is None:
                undo.callback(_cast, parameter, parameter.dtype)
                _cast(parameter, torch.float32)
            else:
                rounded.append(name)
    return [
        f"'{name}' is not prepared, so it has no masters, and its weights are rounded to 16 bits. "
        "To keep them exact, load after prepare."
        for name in dict.fromkeys(rounded)
    ]


def _cast(parameter: Tensor, dtype: torch.dtype) -> None:
    parameter.data = parameter.data.to(dtype)
