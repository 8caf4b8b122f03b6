"""Lets the all-gather that follows a step run on into the next forward, bucket by bucket.

Until its bucket has arrived, a parameter has a class whose every use first waits for it. A bucket that is also
reachable another way, such as through a kept `state_dict`, is waited for at once.
"""

import atexit
import sys
import weakref
from collections.abc import Sequence

from torch import Tensor, nn

from shardwise.engines.collectives import Finish
from shardwise.engines.sharding.proxy import Effect, ForwardingParameter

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


class _Arriving(ForwardingParameter):
    def stand_in(self, effect: Effect) -> Tensor:
        if effect is not Effect.DESCRIBES:  # as `zero_grad` and a look at the model do
            vars(self)[_ARRIVAL].wait()
        return self


def _wait_at_exit(reference: weakref.ref[Arrivals]) -> None:
    if (arrivals := reference()) is not None and not hasattr(sys, "last_value"):  # which a crash sets
        arrivals.wait()
