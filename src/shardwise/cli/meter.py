"""Measures the steps between two rows of the metrics."""

import contextlib
import math
import time
from collections.abc import Iterator


class Meter:
    def __init__(self, step: int) -> None:
        """Training goes on after `step`."""
        self._first_step, self._step, self._since = step + 1, step, time.perf_counter()
        #: Over all laps but that of the first step, which allocates and compiles.
        self._steps, self._tokens, self._seconds = 0, 0.0, 0.0
        self.seconds_per_step = math.nan

    def lap(self, step: int, tokens: float) -> tuple[float, float]:
        """Steps and tokens per second since the last call."""
        now = time.perf_counter()
        steps, seconds = step - self._step, max(now - self._since, 1e-9)
        self._step, self._since = step, now
        if step > self._first_step:
            self._steps, self._tokens = self._steps + steps, self._tokens + tokens
            self._seconds += seconds
        self.seconds_per_step = self._seconds / self._steps if self._steps else seconds / steps
        return steps / seconds, tokens / seconds

    def overall(self) -> tuple[float, float]:
        """Steps and tokens per second, or zeros."""
        return (self._steps / self._seconds, self._tokens / self._seconds) if self._steps else (0.0, 0.0)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._since += time.perf_counter() - started
