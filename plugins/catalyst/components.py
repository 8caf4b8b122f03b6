"""A runner's model, criterion, optimizer and scheduler, each of which may be one object, a dict or None."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from shardwise.engines import Engine
from shardwise.engines.hosting import parameters_of
from shardwise.plugins.common.state import whole_state_dict

KINDS = ("model", "criterion", "optimizer", "scheduler")


def members(component: Any) -> list[Any]:
    values = component.values() if isinstance(component, Mapping) else [component]
    return [value for value in values if value is not None]


def stateful(runner: Any) -> Iterator[tuple[str, Any]]:
    """Each component that has state, by the name that Catalyst's `pack_checkpoint` gives it."""
    for kind in KINDS:
        component = getattr(runner, kind)
        for key, value in component.items() if isinstance(component, Mapping) else [(None, component)]:
            if hasattr(value, "state_dict"):
                yield kind if key is None else f"{kind}_{key}", value


def whole_state(core: Engine, component: Any) -> dict[str, Any]:
    """All ranks must call. Rank 0 gets the state_dict that the component would have in one plain process."""
    if isinstance(component, nn.Module):
        return whole_state_dict(core, component)
    if isinstance(component, Optimizer):
        return core.full_optimizer_state_dict(component)
    return component.state_dict()


def prepare_components(core: Engine, runner: Any) -> list[nn.Module]:
    """Prepare each model together with its optimizers, which decide how it is sharded. Returns the models."""
    for criterion in members(runner.criterion):
        if isinstance(criterion, nn.Module):
            criterion.to(core.device)
    models = list(dict.fromkeys(members(runner.model)))
    held = [parameter for model in models for parameter in model.parameters()]
    if len(set(held)) < len(held):  # a shared trunk can be spread only once
        models = [nn.ModuleList(models)]
    waiting = list(dict.fromkeys(members(runner.optimizer)))
    for model in models:
        own = set(model.parameters())
        # One that holds no model's parameters, but perhaps the criterion's, goes with the last model.
        taken = [one for one in waiting if model is models[-1] or own & set(parameters_of(one))]
        waiting = [one for one in waiting if one not in taken]
        core.prepare(model, *taken)
    return models
