"""The layouts under `tensor_parallel`, where a split weight's shape is a rank's slice, and what stays whole."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.engines.data_parallel.layout import FlatBuffer, Scheme, lay_out
from shardwise.engines.planning import twins
from shardwise.engines.tensor_parallel.layers import ComposableOptions
from shardwise.engines.tensor_parallel.plan import choose_layers, what_stays_whole


def tensor_size(options: object) -> int:
    wanted = options.tensor_parallel if isinstance(options, ComposableOptions) else None
    return wanted.size if wanted else 1


def slices(model: nn.Module, options: object) -> dict[Tensor, Tensor]:
    """For each split parameter, a rank's slice on the meta device."""
    if not isinstance(options, ComposableOptions) or not options.tensor_parallel or tensor_size(options) == 1:
        return {}
    found, size = dict[Tensor, Tensor](), tensor_size(options)
    for layer, style in choose_layers(model, options.tensor_parallel.plan, size).items():
        dims = {"weight": int((style == "rowwise") == isinstance(layer, nn.Linear)), "bias": 0}
        for name, whole in layer.named_parameters(recurse=False):
            if name == "weight" or style != "rowwise":
                shape = [n // size if dim == dims.get(name) else n for dim, n in enumerate(whole.shape)]
                found[whole] = twins.on_meta(whole, shape)
    return found


def lay_out_slices(model: nn.Module, optimizers: Sequence[Optimizer], scheme: Scheme) -> list[FlatBuffer]:
    """As `lay_out`, whose buffers hold the model's own parameters and modules."""
    if not (split := slices(model, scheme.options)):
        return lay_out(model, optimizers, scheme)
    twin = twins.model_with(model, split)
    paths = dict(model.named_modules(remove_duplicate=False))
    modules = {module: paths[path] for path, module in twin.named_modules()}
    wholes = {part: whole for whole, part in split.items()}
    return [
        dataclasses.replace(
            buffer,
            layouts={wholes.get(one, one): layout for one, layout in buffer.layouts.items()},
            starts={wholes.get(one, one): start for one, start in buffer.starts.items()},
            unit=modules.get(buffer.unit),
        )
        for buffer in lay_out(twin, [twins.optimizer_with(one, split) for one in optimizers], scheme)
    ]


def left_whole(model: nn.Module, options: Any) -> str:
    """A note for the plan."""
    wanted = options.tensor_parallel
    text, _ = what_stays_whole(
        model, choose_layers(model, wanted.plan, wanted.size), is_own_plan=not wanted.plan
    )
    return f"{text} Activations are counted whole, and not as traffic."
