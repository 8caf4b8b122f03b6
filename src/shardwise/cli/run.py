"""One rank's part in a run: all that happens around a host's training loop, so that every host shares it."""

import contextlib
import math
import re
import resource
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from shardwise.cli.batches import batch_loader
from shardwise.cli.display import Display
from shardwise.cli.output import Output
from shardwise.cli.recipe import Recipe, seed_everything
from shardwise.engines.engine import Engine
from shardwise.engines.errors import ConfigError, ShardwiseError


class Run:
    """A host prepares `model` and `optimizer`, calls `begin`, and takes one step for each batch of `loader`,
    between `before_step` and `after_step`. All ranks call each of these together.
    """

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        self.recipe = recipe
        self.data = recipe.build_data()
        self.model = recipe.build_model()
        self.loss = recipe.build_loss(device)
        self.optimizer = recipe.build_optimizer(self.model)
        self.scheduler = recipe.build_scheduler(self.optimizer)
        self._sampler = recipe.build_sampler()
        #: Steps taken, those of earlier attempts included.
        self.step = 0
        self._terminated = False
        self._display: Display | None = None
        self._weights: dict[str, Any] = {}
        self._timed_steps, self._timed_seconds = 0, 0.0

    @contextlib.contextmanager
    def inside(self, engine: Engine, name: str) -> Iterator[None]:
        """Hold the output folder, and find the step to go on from."""
        with contextlib.ExitStack() as stack:
            self._share = engine.data_rank, engine.data_world_size
            self.loader()  # it may refuse the batch size, which must leave no folder behind
            found = Path(), 0
            if engine.rank == 0:
                output = Output(self.recipe.output) if self.recipe.output else Output.numbered(name)
                stack.enter_context(output.claim(self.recipe))
                found = output.path, output.last_saved_step()
                self._display = Display(self.recipe.steps)
                stack.callback(self._display.stop)
            lockstep = engine.parallelism.world.lockstep
            path, self.step = lockstep.broadcast("opening the output", found)
            self._output = Output(path)
            if self.step > self.recipe.steps:
                raise ConfigError(f"{path} has reached step {self.step}, beyond steps={self.recipe.steps}.")
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, self._on_sigterm))
            yield

    def loader(self) -> DataLoader[Any]:
        """This rank's part of each batch that is still to come, for the host's engine to prepare."""
        return batch_loader(self.recipe, self.data, *self._share, steps_done=self.step)

    def begin(self, engine: Engine) -> None:
        """`engine` has prepared the model and the optimizer. Takes up the latest checkpoint, if there is one."""
        self._engine, self._lockstep = engine, engine.parallelism.world.lockstep
        if self.scheduler is not None:
            engine.prepare_scheduler(self.scheduler)
        if self.step:
            engine.load(self._output.checkpoint(self.step), **self._state())
        # Again, because Lightning's handler starts a collective in the middle of whatever is going on.
        signal.signal(signal.SIGTERM, self._on_sigterm)
        if self._display is not None:
            self._output.begin(self.recipe, self.step)
            parameters = sum(parameter.numel() for parameter in self.model.parameters())
            self._display.say(
                f"{parameters:,} parameters, {len(self.data):,} samples. Engine {engine.parallelism.name} in "
                f"{engine.options.precision}, {engine.world_size} x {engine.device.type}, host {self.recipe.host}."
            )
            if self.step:
                self._display.say(f"Resuming after step {self.step} in {self._output.path}.")
            self._display.start(self.step)
        self._first_step = self.step + 1
        self._logged_step, self._logged_at = self.step, time.perf_counter()
        if self.step == self.recipe.steps:
            self._note_the_result()

    def before_step(self) -> None:
        # Dropout then depends neither on what a host draws in between, nor on where the run was resumed.
        seed_everything(self.recipe.seed, 3, self.step, self._engine.data_rank)

    def after_step(self, loss: Tensor) -> bool:
        """Tick the scheduler, log and save. Returns whether the host must stop."""
        recipe = self.recipe
        self.step += 1
        rate = float(self.optimizer.param_groups[0].get("lr", math.nan))
        if self.scheduler is not None:
            self.scheduler.step()
        # SIGTERM reaches ranks at different moments, or only one of them.
        stop = self._lockstep.any("asking for SIGTERM", [self._terminated])[0]
        last = self.step == recipe.steps
        save = stop or last or self.step % (recipe.checkpoint.every or recipe.steps) == 0
        row = None
        if save or self.step == 1 or self.step % recipe.log_every == 0:
            row = self._log(loss, rate)
        if self._display is not None:
            self._display.advance(self.step, row)
        if save:
            started = time.perf_counter()
            path = self._output.checkpoint(self.step)
            self._engine.save(path, keep_last=recipe.checkpoint.keep, **self._state())
            self._logged_at += time.perf_counter() - started
        if last:
            self._note_the_result()
        return stop or last

    def end(self) -> None:
        """After the host has returned."""
        if self._display is None:
            return
        self._display.stop()
        if self.step < self.recipe.steps:
            again = "the same command" if self.recipe.output else f"it with output={self._output.path}"
            self._display.say(f"Stopped by SIGTERM, with step {self.step} saved. Run {again} to go on.")
            return
        rows = self._output.rows() or [{"loss": None}]
        samples = self._timed_steps * self.recipe.batch_size
        summary = {
            "steps": self.step,
            "first_loss": rows[0]["loss"],
            "loss": rows[-1]["loss"],
            "samples_per_second": samples / self._timed_seconds if samples else None,
            "peak_memory_mib": self._peaks_mib,
            "sample": self._sample(),
        }
        self._output.finish(summary)
        self._display.summarize(summary, self._output.path)

    def _on_sigterm(self, number: int, frame: object) -> None:
        self._terminated = True

    def _state(self) -> dict[str, Any]:
        objects = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        return {name: one for name, one in objects.items() if one is not None}

    def _log(self, loss: Tensor, rate: float) -> dict[str, Any]:
        losses = self._lockstep.numbers("averaging the loss", loss.item() * self._engine.batch_weight)
        mean = sum(one for (one,) in losses) / len(losses)
        # Stopping here also keeps the last sound checkpoints. fp16 skips such a step and recovers.
        if not math.isfinite(mean) and self._engine.scaler is None:
            raise ShardwiseError(
                f"The loss is {mean} at step {self.step}. Lower the learning rate, or check the data."
            )
        now = time.perf_counter()
        steps, seconds = self.step - self._logged_step, now - self._logged_at
        self._logged_step, self._logged_at = self.step, now
        if self.step > self._first_step:  # that one allocates and compiles
            self._timed_steps += steps
            self._timed_seconds += seconds
        row = {
            "step": self.step,
            "loss": mean if math.isfinite(mean) else None,
            "lr": rate if math.isfinite(rate) else None,
            "samples_per_second": round(steps * self.recipe.batch_size / seconds, 2),
        }
        if self._display is not None:
            self._output.log(row)
        return row

    def _note_the_result(self) -> None:
        peaks = self._lockstep.numbers("ending the run", _peak_memory(self._engine.device))
        self._peaks_mib = [round(peak / 2**20, 1) for (peak,) in peaks]
        if self._sampler is not None:
            self._weights = self._engine.full_state_dict(self.model)

    def _sample(self) -> str | None:
        """From a plain copy on rank 0, which works the same whatever the engine did to the model."""
        if self._sampler is None:
            return None
        model = self.recipe.build_model()
        model.load_state_dict(self._weights, assign=True)
        with torch.no_grad():
            return str(self._sampler(model.eval()))


def _peak_memory(device: torch.device) -> int:
    """Bytes of tensors on a GPU, or of the whole process on the CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    with contextlib.suppress(OSError):  # Linux counts the parent's peak into ru_maxrss
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
