"""Keeps a model's own `save_pretrained` from writing one rank's shards as if they were the weights."""

from typing import Any

from torch import nn

from shardwise.engines.errors import ShardwiseError
from shardwise.engines.sharding.shards import is_dtensor


class _GuardedSave:
    """Stands in the instance's `save_pretrained`. An object, not a closure, so that it follows a deep copy."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        state = kwargs.get("state_dict")
        if state == {} and kwargs.get("is_main_process") is False:  # only rank 0 got the whole state
            return None
        if _is_spread(self.model) and (not state or any(map(is_dtensor, state.values()))):
            raise ShardwiseError(
                "This rank holds only a part of the model, so its own save_pretrained would lose the rest. On all "
                "ranks, call shardwise.plugins.transformers.save_pretrained(engine, model, folder)."
            )
        return type(self.model).save_pretrained(self.model, *args, **kwargs)  # type: ignore[attr-defined]


def guard_own_save(model: nn.Module) -> None:
    """Call it after `prepare`. A model that every rank holds whole is left as it is."""
    for module in model.modules():
        if hasattr(type(module), "save_pretrained") and _is_spread(module):
            vars(module).setdefault("save_pretrained", _GuardedSave(module))


def remove_guard(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(vars(module).get("save_pretrained"), _GuardedSave):
            del vars(module)["save_pretrained"]


def _is_spread(model: nn.Module) -> bool:
    return any(is_dtensor(parameter) or parameter.is_meta for parameter in model.parameters())
