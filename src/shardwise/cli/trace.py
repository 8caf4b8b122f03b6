"""The key `profile`: each rank's trace of a few steps."""

import gzip
import tempfile
from pathlib import Path

import torch

from shardwise.cli.output import Output
from shardwise.engines import Engine
from shardwise.engines.hosting import leave_step_out_of_report

_DEFAULT_STEPS = 3
#: The engine watches its first steps closely, and learns the order of its buckets in them.
_WARM_UP_STEPS = 5


class Trace:
    """`profile` is the key's value, in an attempt that has `steps` to take."""

    def __init__(self, profile: bool | int, steps: int) -> None:
        length = min(_DEFAULT_STEPS if profile is True else profile, steps)
        first = min(_WARM_UP_STEPS, steps - length)
        self._traced, self._step = range(first, first + length), 0
        self._profiler: torch.profiler.profile | None = None

    def advance(self, engine: Engine, output: Output) -> None:
        """Before the first step, and after each."""
        if self._profiler is None and self._step in self._traced:
            self._profiler = torch.profiler.profile(record_shapes=True)
            self._profiler.start()
        elif (profiler := self._profiler) is not None and self._step not in self._traced:
            self.close()
            with tempfile.TemporaryDirectory() as folder:
                profiler.export_chrome_trace(file := str(Path(folder, "trace.json")))
                output.write_trace(engine.rank, gzip.compress(Path(file).read_bytes(), 6))
        if self._traced and self._traced.start <= self._step <= self._traced.stop:
            leave_step_out_of_report(engine.parallelism)
        self._step += 1

    def close(self) -> None:
        if self._profiler is not None:
            self._profiler.stop()
            self._profiler = None
