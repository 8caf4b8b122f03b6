"""Changes to one runner and its callbacks that last for one run. Catalyst's classes are never touched."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any


class Overrides(contextlib.ExitStack):
    """Instance attributes that are taken back on exit."""

    def set(self, instance: object, name: str, value: Any) -> None:
        own = vars(instance)
        if name in own:
            self.callback(own.__setitem__, name, own[name])
        else:
            self.callback(own.pop, name, None)
        own[name] = value

    def around(self, instance: object, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the method as it was, and then the call's arguments."""
        self.set(instance, name, functools.partial(wrapper, getattr(instance, name)))
