"""Lets the all-gather that follows a step run on into the next forward, bucket by bucket.

Until its bucket has arrived, a parameter has a class whose every use first waits for it. A bucket that is also
reachable another way, such as through a kept `state_dict`, is waited for at once.
"""

import atexit
import sys
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.collectives import Finish
from shardwise.engines.sharding.on_demand import function_name

#: What `zero_grad` and a look at the model ask for, none of which reads a weight.
_HARMLESS = frozenset(
    [
        "grad",
        "requires_grad",
        "shape",
        "ndim",
        "dtype",
        "device",
        "is_meta",
        "size",
        "dim",
        "numel",
        "__hash__",
    ]
)
_ARRIVAL = "_shardwise_arrival"


class Arrivals:
    def __init__(self) -> None:
        self._pending: list[_Arrival] = []
        # A rank that ends after its last step must still deliver its part.
        atexit.register(_wait_at_exit, weakref.ref(self))

    def expect(self, parameters: Sequence[Tensor], finish: Finish) -> None:
        if all(type(parameter) is nn.Parameter for parameter in parameters):
            self._pending.append(_Arrival(parameters, finish))
        else:
            finish()

    def wait(self) -> None:
        while self._pending:
            self._pending.pop(0).wait()


class _Arrival:
    def __init__(self, parameters: Sequence[Tensor], finish: Finish) -> None:
        self._parameters, self._finish = parameters, finish
        for parameter in parameters:
            vars(parameter)[_ARRIVAL] = self
            parameter.__class__ = _Arriving

    def wait(self) -> None:
        self._finish()
        parameters, self._parameters = self._parameters, ()
        for parameter in parameters:
            parameter.__class__ = nn.Parameter
            del vars(parameter)[_ARRIVAL]


class _Arriving(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        is_setter = getattr(func, "__name__", "") == "__set__"
        if (func.__self__.__name__ if is_setter else function_name(func)) in _HARMLESS:
            with compat.without_subclass_overrides():
                return func(*args, **(kwargs or {}))
        _wait_for((args, kwargs))
        return func(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: Any) -> Any:
        _wait_for(self)
        return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        _wait_for(self)
        return self.__reduce_ex__(protocol)


def _wait_for(values: Any) -> None:
    for value in compat.tree_leaves(values):
        if type(value) is _Arriving:
            vars(value)[_ARRIVAL].wait()


def _wait_at_exit(reference: weakref.ref[Arrivals]) -> None:
    if (arrivals := reference()) is not None and not hasattr(sys, "last_value"):  # which a crash sets
        arrivals.wait()
