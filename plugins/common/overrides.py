"""Changes to a host's objects that last for one run. No class is ever touched."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Overrides(contextlib.ExitStack):
    """Instance attributes that are taken back on exit."""

    def set(self, instance: object, name: str, value: Any) -> None:
        self.restore_later(instance, name)
        vars(instance)[name] = value

    def restore_later(self, instance: object, name: str) -> None:
        own = vars(instance)
        if name in own:
            self.callback(own.__setitem__, name, own[name])
        else:
            self.callback(own.pop, name, None)

    def around(self, instance: object, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the method as it was, and then the call's arguments."""
        self.set(instance, name, _Wrapped(wrapper, getattr(instance, name)))

    def before(self, instance: object, name: str, first: Callable[[], object]) -> None:
        self.around(instance, name, lambda method, *args, **kwargs: (first(), method(*args, **kwargs))[1])

    def share_among_copies(self, instance: object) -> None:
        """A deep copy of something that refers to `instance` gets `instance` itself, with its live ranks."""
        self.set(instance, "__deepcopy__", lambda memo: instance)


class _Wrapped:
    def __init__(self, wrapper: Callable[..., Any], method: Callable[..., Any]) -> None:
        self._wrapper, self.__wrapped__ = wrapper, method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self.__wrapped__, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the instance takes no part in the run, so it gets its plain method."""
        return _itself, (self.__wrapped__,)


def _itself(value: T) -> T:
    return value
