"""Where a rank's time goes. `Clock.span` names work for `torch.profiler`, and times it if it is a phase.

A rank is in one phase at a time, and each change of phase leaves a stamp. On a GPU that is an event in the stream, so
a phase lasts as long as it keeps the device busy or idle, however far the host is ahead. Stamps are read only once
the device has passed them.
"""

import collections
import contextlib
import dataclasses
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch

from shardwise.engines import compat
from shardwise.engines.compat.profiler import is_profiling

PHASES = ("data", "forward", "backward", "update", "waiting")
#: What the loop does out of the engine's sight. It counts for the phase that `_LEADS_TO` gives the next one.
BETWEEN = "between"
RECENT_STEPS = 20
#: What makes a step unlike the others, in rising order. Some loops evaluate a model in every step.
USUAL, EVALUATES, PAUSES = range(3)

_LEADS_TO = {"data": "data", "forward": "data", "backward": "forward", "update": "update"}
_UNREAD_STAMPS = 1024
_NOTHING = contextlib.nullcontext()


@dataclasses.dataclass
class StepTimes:
    """From the end of one update to the end of the next."""

    number: int
    kind: int = USUAL
    seconds: dict[str, float] = dataclasses.field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))


class Clock:
    """One rank's. It stands still until `start`."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._uses_events = device, device.type == "cuda"
        self.phase = BETWEEN
        self._step = StepTimes(0, PAUSES)  # which allocates and compiles
        self._ended: collections.deque[StepTimes] = collections.deque(maxlen=RECENT_STEPS)
        #: Each with the phase that begins there, and its step.
        self._stamps: collections.deque[tuple[Any, str, StepTimes]] = collections.deque()
        self._between = 0.0
        self._reading = threading.Lock()
        #: The one that runs the loop.
        self._thread: int | None = None

    def start(self) -> None:
        if self._thread is None:
            self._thread = threading.get_ident()
            self.switch("data")
            self.switch(BETWEEN)

    def span(self, name: str, subject: str = "") -> contextlib.AbstractContextManager[None]:
        """Inside, the profiler shows `shardwise::name (subject)`, and if `name` is a phase, the rank is in it."""
        if is_profiling():
            return self._named(name, subject)
        return _PhaseSpan(self, name) if name in PHASES else _NOTHING

    def switch(self, phase: str) -> bool:
        """Returns whether the phase has changed. Threads that work beside the loop change nothing."""
        if phase == self.phase or self._thread is None:
            return False
        if phase == "waiting" and threading.get_ident() != self._thread and not compat.in_backward():
            return False
        if self._uses_events and torch.cuda.is_current_stream_capturing():  # an event in a graph has no time
            return False
        self.phase = phase
        self._stamps.append((self._event() if self._uses_events else time.perf_counter(), phase, self._step))
        if not len(self._stamps) % _UNREAD_STAMPS:
            self._read()
        return True

    def begin_forward(self) -> None:
        self.switch("forward")
        if not torch.is_grad_enabled():
            self.note(EVALUATES)

    def note(self, kind: int) -> None:
        self._step.kind = max(self._step.kind, kind)

    def end_step(self) -> None:
        self._thread = threading.get_ident()
        self.switch("update")
        self._step = StepTimes(self._step.number + 1)
        self.switch(BETWEEN)

    def recent_steps(self) -> list[StepTimes]:
        """Those that the device is through with. It is waited for only if there is none."""
        if self._stamps:
            self._read()
        if not self._ended and self._step.number and self._uses_events:
            self._stamps[-1][0].synchronize()
            self._read()
        return list(self._ended)

    @contextlib.contextmanager
    def _named(self, name: str, subject: str) -> Iterator[None]:
        with (
            _PhaseSpan(self, name) if name in PHASES else _NOTHING,
            torch.profiler.record_function(f"shardwise::{name}" + f" ({subject})" * bool(subject)),
        ):
            yield

    def _event(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def _read(self) -> None:
        stamps, uses_events = self._stamps, self._uses_events
        with self._reading:
            start, phase, step = stamps[0]
            for _ in range(len(stamps) - 1):
                end, next_phase, next_step = stamps[1]
                if uses_events and not (end.query() and start.query()):
                    break
                seconds = max(start.elapsed_time(end), 0) / 1000 if uses_events else end - start
                if phase == BETWEEN:
                    self._between += seconds
                else:
                    step.seconds[phase] += seconds
                if self._between and next_phase in _LEADS_TO:
                    step.seconds[_LEADS_TO[next_phase]] += self._between
                    self._between = 0.0
                if next_step is not step:
                    self._ended.append(step)
                stamps.popleft()
                start, phase, step = end, next_phase, next_step


class _PhaseSpan:
    """A class, since a generator would cost several times as much, at every wait."""

    __slots__ = ("_clock", "_name", "_outer")

    def __init__(self, clock: Clock, name: str) -> None:
        self._clock, self._name = clock, name

    def __enter__(self) -> None:
        # Only these end a forward, which includes the loss that comes after the model.
        outer = BETWEEN if self._name in ("backward", "update") else self._clock.phase
        self._outer = outer if self._clock.switch(self._name) else None

    def __exit__(self, *_: object) -> None:
        if self._outer is not None:
            self._clock.switch(self._outer)
