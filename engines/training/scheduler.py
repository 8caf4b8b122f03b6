"""Keeps a learning-rate schedule from advancing over steps that were never taken."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from shardwise.engines.errors import ShardwiseError
from shardwise.engines.training.binding import Binding


def follow_steps(scheduler: Any, bind: Callable[[Optimizer], Binding]) -> None:
    """Through its class, because a scheduler's state_dict is everything in its `__dict__`."""
    if not isinstance(getattr(scheduler, "optimizer", None), Optimizer):
        raise ShardwiseError(
            f"prepare_scheduler takes a scheduler with an `optimizer`, not {type(scheduler).__name__}."
        )
    binding, plain = bind(scheduler.optimizer), type(scheduler)

    def step(self: Any, *args: Any, **kwargs: Any) -> None:
        if not binding.skipped:
            plain.step(self, *args, **kwargs)

    binding.on_undo.callback(setattr, scheduler, "__class__", plain)
    scheduler.__class__ = type(plain.__name__, (plain,), {"step": step, "__module__": plain.__module__})
