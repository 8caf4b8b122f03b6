"""Keeps a learning-rate schedule from advancing over steps that were never taken."""

import weakref
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from shardwise.engines.errors import ShardwiseError
from shardwise.engines.training.binding import Binding

_PATCHED = ("step", "state_dict")


def follow_steps(scheduler: Any, bind: Callable[[Optimizer], Binding]) -> None:
    """The scheduler keeps its class. Neither its state_dict nor a copy of it holds anything of ours."""
    if not isinstance(getattr(scheduler, "optimizer", None), Optimizer):
        raise ShardwiseError(
            f"prepare_scheduler takes a scheduler with an `optimizer`, not {type(scheduler).__name__}."
        )
    binding, attributes = bind(scheduler.optimizer), vars(scheduler)
    if isinstance(attributes.get("step"), _Step):
        return
    replaced = {name: attributes[name] for name in _PATCHED if name in attributes}

    def undo() -> None:
        for name in _PATCHED:
            attributes.pop(name, None)
        attributes.update(replaced)

    attributes["step"] = _Step(scheduler.step, binding)
    if hasattr(scheduler, "state_dict"):
        attributes["state_dict"] = _StateDict(scheduler.state_dict)
    binding.on_undo.callback(undo)


class _Method:
    """Stands in an instance's `__dict__`. In a copy or a pickle it turns back into the class's method."""

    def __init__(self, method: Any) -> None:
        self.__wrapped__ = method

    def __reduce__(self) -> tuple[Any, ...]:
        return self.__wrapped__.__reduce__()


class _Step(_Method):
    def __init__(self, method: Any, binding: Binding) -> None:
        super().__init__(method)
        self._binding = weakref.ref(binding)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        binding = self._binding()
        return None if binding is not None and binding.skipped else self.__wrapped__(*args, **kwargs)


class _StateDict(_Method):
    """A scheduler's state_dict is everything in its `__dict__`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        state = self.__wrapped__(*args, **kwargs)
        for name in _PATCHED:
            if isinstance(state.get(name), _Method):
                del state[name]
        return state
