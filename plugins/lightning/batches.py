"""Leaves a filler out of what a module counts. A rank runs one when no sample is left for it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn


def metrics_in(module: nn.Module) -> list[Any]:
    """Its torchmetrics, a package that Fabric alone does not install."""
    return [inner for inner in module.modules() if hasattr(type(inner), "metric_state")]


@contextlib.contextmanager
def uncounted(module: nn.Module, logged: dict[str, Any]) -> Iterator[None]:
    """Undo what the block adds to the module's torchmetrics and lists, and to the epoch values of `self.log`."""
    metrics = [*metrics_in(module), *logged.values()]
    states = [{name: _copied(state) for name, state in metric.metric_state.items()} for metric in metrics]
    known, lengths = set(logged), {id(one): (one, len(one)) for one in _lists_of(module)}
    yield
    for outputs, length in lengths.values():
        del outputs[length:]
    for metric, saved in zip(metrics, states, strict=True):
        for name, state in saved.items():
            setattr(metric, name, state)
    for entry in (logged[key] for key in logged.keys() - known):
        # A value that stays on this rank keeps the repeat, or it would be 0 / 0.
        if (
            entry.is_tensor
            and entry.meta.sync.should
            and (entry.meta.is_mean_reduction or entry.meta.is_sum_reduction)
        ):
            for name, state in entry.metric_state.items():
                setattr(entry, name, torch.zeros_like(state))


def _lists_of(module: nn.Module) -> list[list[Any]]:
    """Where a module keeps its steps' outputs: in an attribute, or in a dict that is one."""
    values = list(vars(module).values())
    values += [entry for value in values if isinstance(value, dict) for entry in value.values()]
    return [value for value in values if isinstance(value, list)]


def _copied(state: Tensor | list[Tensor]) -> Tensor | list[Tensor]:
    return list(state) if isinstance(state, list) else state.clone()
