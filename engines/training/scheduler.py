"""Keeps a learning-rate schedule from advancing over steps that were never taken."""

import weakref
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from shardwise.engines.errors import ShardwiseError
from shardwise.engines.training.binding import Binding

_PATCHED = ("step", "state_dict", "__getstate__")


def follow_steps(scheduler: Any, bind: Callable[[Optimizer], Binding], whole: Callable[[Any], float]) -> None:
    """The scheduler keeps its class. Neither its state_dict nor a copy of it holds anything of ours.

    `whole` gives the combined batch's value of a metric.
    """
    if not isinstance(getattr(scheduler, "optimizer", None), Optimizer):
        raise ShardwiseError(
            f"prepare_scheduler takes a scheduler with an `optimizer`, not {type(scheduler).__name__}."
        )
    binding, attributes = bind(scheduler.optimizer), vars(scheduler)
    if isinstance(attributes.get("step"), _SchedulerStep):
        return
    replaced = {name: attributes[name] for name in _PATCHED if name in attributes}

    def undo() -> None:
        for name in _PATCHED:
            attributes.pop(name, None)
        attributes.update(replaced)

    attributes["step"] = _SchedulerStep(
        scheduler.step, binding, whole if isinstance(scheduler, ReduceLROnPlateau) else None
    )
    for name in ("state_dict", "__getstate__"):
        if hasattr(scheduler, name):
            attributes[name] = _SchedulerState(getattr(scheduler, name))
    binding.on_undo.callback(undo)


class _SchedulerStep:
    def __init__(self, method: Any, binding: Binding, whole: Callable[[Any], float] | None) -> None:
        self.__wrapped__, self._binding, self._whole = method, weakref.ref(binding), whole

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        binding = self._binding()
        if self._whole is not None and binding is not None:
            args = (self._whole(args[0] if args else kwargs.pop("metrics")), *args[1:])
        return None if binding is not None and binding.skipped else self.__wrapped__(*args, **kwargs)


class _SchedulerState:
    """A scheduler's state is everything in its `__dict__`, where these methods stand too."""

    def __init__(self, method: Any) -> None:
        self.__wrapped__ = method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        state = self.__wrapped__(*args, **kwargs)
        if not isinstance(state, dict):
            return state
        return {
            key: value
            for key, value in state.items()
            if not isinstance(value, _SchedulerStep | _SchedulerState)
        }
