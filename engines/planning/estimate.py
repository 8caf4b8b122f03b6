"""One rank's account of memory and traffic, and the figures that it ends on."""

import collections
import dataclasses
from typing import Literal

Kind = Literal["parameters", "gradients", "optimizer", "activations", "buffers"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Estimate:
    """The tensors on the device of the rank that needs most, in any step after the first.

    Each kind is given at its own largest, so together they may exceed `peak_bytes`.
    """

    #: With the model's registered buffers, such as BatchNorm's statistics.
    parameter_bytes: int
    gradient_bytes: int
    #: With the master weights.
    optimizer_bytes: int
    activation_bytes: int
    #: Gradients and gathered parameters in transit, and the optimizer's temporaries.
    buffer_bytes: int
    peak_bytes: int
    #: The most that a rank sends in a step.
    sent_bytes: int

    @property
    def state_bytes(self) -> int:
        """Parameters, gradients and optimizer state: what the ZeRO paper calls the model states."""
        return self.parameter_bytes + self.gradient_bytes + self.optimizer_bytes


class Ledger:
    """If the step `accumulates`, gradients stay from one microbatch through all of the next."""

    def __init__(self, *, accumulates: bool = False) -> None:
        self.sent, self._accumulates = 0.0, accumulates
        self._held: collections.Counter[Kind] = collections.Counter()
        self._most: collections.Counter[Kind] = collections.Counter()
        self._total = self._peak = self._peak_beside_gradients = 0

    def add(self, kind: Kind, nbytes: int) -> None:
        """Frees, if `nbytes` is negative."""
        self._held[kind] += nbytes
        self._total += nbytes
        self._most[kind] = max(self._most[kind], self._held[kind])
        self._peak = max(self._peak, self._total)
        self._peak_beside_gradients = max(self._peak_beside_gradients, self._total - self._held["gradients"])

    def briefly(self, nbytes: int) -> None:
        self.add("buffers", nbytes)
        self.add("buffers", -nbytes)

    def send(self, nbytes: float, ranks: int) -> None:
        """A reduce-scatter or an all-gather of `nbytes` in all. An all-reduce is one of each."""
        self.sent += nbytes * (ranks - 1) / ranks

    def estimate(self) -> Estimate:
        resident = self._peak_beside_gradients + self._most["gradients"]
        return Estimate(
            parameter_bytes=self._most["parameters"],
            gradient_bytes=self._most["gradients"],
            optimizer_bytes=self._most["optimizer"],
            activation_bytes=self._most["activations"],
            buffer_bytes=self._most["buffers"],
            peak_bytes=resident if self._accumulates else self._peak,
            sent_bytes=round(self.sent),
        )
