"""One rank's part in a run: all that happens around a host's training loop, so that every host shares it."""

import contextlib
import json
import math
import signal
from collections.abc import Iterator, Sized
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from shardwise.cli import pretrained, settings
from shardwise.cli.display import Display
from shardwise.cli.meter import Meter
from shardwise.cli.output import Output
from shardwise.cli.recipe import Recipe, seed_everything
from shardwise.cli.steps import Steps
from shardwise.cli.trace import Trace
from shardwise.configs import secrets
from shardwise.engines import Engine
from shardwise.engines.errors import ConfigError, ShardwiseError
from shardwise.engines.planning.report import Report
from shardwise.engines.ranks import randomness
from shardwise.engines.ranks.preemption import Preemption
from shardwise.engines.training.usage import peak_bytes


class Run:
    """A host calls `before_prepare`, prepares `model` and `optimizer`, and calls `begin`. In each step it makes
    gradients through `steps`, calls `clip`, updates, and calls `after_step`. All ranks call each together.
    """

    def __init__(self, recipe: Recipe, engine: Engine) -> None:
        self.recipe, self._device, self.preemption = recipe, engine.device, Preemption()
        self.model = recipe.build_model(outline=True)
        self._randomness = randomness.capture(engine.device)
        if recipe.exports:
            pretrained.require_exportable(self.model)
        self.steps = Steps(recipe, self.model, engine)
        self.optimizer = recipe.build_optimizer(self.model)
        self.scheduler = recipe.build_scheduler(self.optimizer)
        self._sampler = recipe.build_sampler()
        #: Steps taken, those of earlier attempts included.
        self.step = 0
        self._display: Display | None = None
        self._weights: dict[str, Any] = {}
        self._norm: Tensor | None = None
        self._best: dict[str, Any] = {}
        self._report: Report | None = None
        seed_everything(recipe.seed, 5)  # for a sample's augmentation
        self._witnesses = settings.witnesses(recipe, self.steps.data)

    @contextlib.contextmanager
    def inside(self, engine: Engine, name: str) -> Iterator[None]:
        """Hold the output folder, and find the step to go on from."""
        with contextlib.ExitStack() as stack:
            found = "", 0, False
            if engine.rank == 0:
                output = self._output = (
                    Output(self.recipe.output) if self.recipe.output else Output.numbered(name)
                )
                stack.enter_context(output.claim(self.recipe))
                found = str(output.path), output.step_to_resume(), output.is_finished()
                self._display = Display(self.recipe.steps)
                stack.callback(self._display.stop)
            path, self.step, finished = engine.broadcast(found, label="opening the output")
            self._is_repeat = finished and self.step == self.recipe.steps
            if engine.rank:
                self._output = Output(path)
            if self.step > self.recipe.steps:
                raise ConfigError(f"{path} has reached step {self.step}, beyond steps={self.recipe.steps}.")
            if self.step and self._witnesses:
                saved = engine.load(self._output.checkpoint(self.step), restore_rng=False) or {}
                if objection := settings.objection_of_witnesses(
                    saved.get("settings", {}), self._witnesses, self.recipe
                ):
                    raise ConfigError(f"{path} exists already and holds a run with {objection}")
            self._trace = stack.enter_context(contextlib.closing(Trace(self.recipe.profile, self.steps_left)))
            with self.preemption:
                yield
                if not self.steps_left:
                    self.preemption.dismiss()

    @property
    def steps_left(self) -> int:
        return self.recipe.steps - self.step

    def before_prepare(self) -> None:
        """Weights on the meta device are drawn in `prepare`, by when a host may have seeded in its own way."""
        randomness.restore(self._randomness, self._device)

    def begin(self, engine: Engine, prepared: nn.Module) -> None:
        """Takes up the latest checkpoint or the pretrained weights. `prepared` is or holds the model."""
        self._engine, recipe = engine, self.recipe
        if self.scheduler is not None and not isinstance(self.scheduler, ReduceLROnPlateau):
            engine.prepare_scheduler(self.scheduler)
        if self.step:
            self._recall_the_best()
            with settings.without_secrets(self.optimizer, self.scheduler):
                engine.load(self._output.checkpoint(self.step), **self._state())
        elif recipe.pretrained is not None:
            is_same_class = "_target_" not in (recipe.model or {})
            engine.load(pretrained.folder_of(recipe.pretrained), model=self.model, strict=is_same_class)
        if self.steps_left:
            self.steps.begin(engine, prepared, self.step)
        if self._display is not None:
            self._output.begin(recipe, self.step)
            self._introduce(self._display)
        self._meter = Meter(self.step)
        if self.steps_left:
            self._trace.advance(engine, self._output)
        else:
            self._note_the_result()

    def clip(self) -> None:
        """Without `clip_norm`, it measures the norm of those steps that are logged."""
        self._norm = None
        if self.recipe.clip_norm is not None or self._is_logged(self.step + 1):
            self._norm = self._engine.clip_grad_norm(self.optimizer, self.recipe.clip_norm or math.inf)

    def after_step(self) -> bool:
        """Tick the scheduler, validate, log and save. Returns whether the host must stop."""
        self.step += 1
        rate = float(self.optimizer.param_groups[0].get("lr", math.nan))
        if self.scheduler is not None and not isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step()
        stop = bool(self.preemption.agree(self._engine))
        row = self._row(rate) if stop or self._is_logged(self.step) else None
        with self._meter.paused():
            self._trace.advance(self._engine, self._output)
            if row is not None and not self.steps_left:
                self._report = self._engine.report()
                row |= self._report.as_dict()
            if row is not None and self._is_validated(self.step):
                row["validation_loss"] = self._validate()
            if self._display is not None:
                if row is not None:
                    self._output.log(row)
                self._display.advance(self.step, row, self._meter.seconds_per_step * self.steps_left)
            if stop or self._is_due(self.step, self.recipe.checkpoint.every):
                path = self._output.checkpoint(self.step)
                self._output.flush()
                self._save(path, keep_last=self.recipe.checkpoint.keep)
        if not self.steps_left:
            self._note_the_result()
        return stop or not self.steps_left

    def end(self) -> None:
        """After the host has returned."""
        if self._display is None:
            return
        self._display.stop()
        if self.steps_left:
            again = "the same command" if self.recipe.output else f"it with output={self._output.path}"
            name = signal.Signals(self.preemption.agreed).name
            self._display.say(f"Stopped by {name}, with step {self.step} saved. Run {again} to go on.")
            return
        rows = self._output.rows() or [{"loss": None}]
        steps_per_second, tokens_per_second = self._meter.overall()
        summary = {
            "steps": self.step,
            "first_loss": rows[0]["loss"],
            "loss": rows[-1]["loss"],
            "samples_per_second": steps_per_second * self.recipe.batch_size or None,
            "tokens_per_second": tokens_per_second or None,
            "peak_memory_mib": self._peaks_mib,
            "sample": self._sample(),
        }
        if self.recipe.validation is not None:
            summary["validation_loss"] = rows[-1].get("validation_loss")
            summary |= {f"best_{key}": self._best.get(key) for key in ("step", "validation_loss")}
        if self.recipe.exports:
            summary["model"] = str(self._output.model)
        self._output.finish(summary)
        if self._report is not None:
            self._display.say(f"\n{self._report}\n")
        self._display.summarize(summary, str(self._output.path))

    def _save(self, path: Any, **more: Any) -> None:
        more |= {"settings": self._witnesses} if self._witnesses else {}
        with settings.without_secrets(self.optimizer, self.scheduler):
            self._engine.save(path, **self._state(), **more)

    def _state(self) -> dict[str, Any]:
        objects = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        return {name: one for name, one in objects.items() if one is not None}

    def _is_due(self, step: int, every: int | None) -> bool:
        return step == self.recipe.steps or (every is not None and step % every == 0)

    def _is_validated(self, step: int) -> bool:
        return self.recipe.validation is not None and self._is_due(step, self.recipe.validation.every)

    def _is_logged(self, step: int) -> bool:
        periods = self.recipe.log_every, self.recipe.checkpoint.every
        return step == 1 or self._is_validated(step) or any(self._is_due(step, every) for every in periods)

    def _introduce(self, display: Display) -> None:
        engine, data, parameters = self._engine, self.steps.data, list(self.model.parameters())
        trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
        size = f"{pretrained.count_parameters(self.model):,} parameters"
        size += f" ({trained:,} trained)" * (not all(parameter.requires_grad for parameter in parameters))
        samples = f"{len(data):,} samples" if isinstance(data, Sized) else "a stream of samples"
        display.say(
            f"{size}, {samples}. Engine {engine.parallelism.name} in {engine.options.precision}, "
            f"{engine.world_size} x {engine.device.type}, host {self.recipe.host}."
        )
        if self.step:
            display.say(f"Resuming after step {self.step} in {self._output.path}.")
        display.start(self.step)

    def _row(self, rate: float) -> dict[str, Any]:
        loss = self.steps.mean_loss()
        # Stopping here also keeps the last sound checkpoints. fp16 skips such a step and recovers.
        skips = self._engine.scaler is not None or self._engine.options.skip_nonfinite
        if loss is not None and not math.isfinite(loss) and not skips:
            raise ShardwiseError(
                f"The loss is {loss} at step {self.step}. Lower the learning rate, or check the data."
            )
        steps_per_second, tokens_per_second = self._meter.lap(self.step, self.steps.take_tokens())
        return {
            "step": self.step,
            "loss": _finite(loss),
            "lr": _finite(rate),
            "grad_norm": _finite(self._norm),
            "samples_per_second": round(steps_per_second * self.recipe.batch_size, 2),
            "tokens_per_second": round(tokens_per_second, 2) or None,
        }

    def _validate(self) -> float | None:
        loss = _finite(self.steps.validate())
        if loss is not None and isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(loss)
        if loss is not None and loss < self._best.get("validation_loss", math.inf):
            self._best = {"step": self.step, "validation_loss": loss, "measure": self._measure()}
            self._save(self._output.best, **self._best)
        return loss

    def _recall_the_best(self) -> None:
        if self.recipe.validation is not None:
            best = self._engine.load(self._output.best, missing_ok=True, restore_rng=False) or {}
            best.pop("settings", None)
            self._best = (
                best if secrets.hide(best.get("measure", "")) == secrets.hide(self._measure()) else {}
            )

    def _measure(self) -> str:
        """Losses compare only while these settings stay."""
        stored = settings.stored(self.recipe)
        validation = stored["validation"]
        data = validation["data"] if isinstance(validation, dict) else validation
        return json.dumps([data, stored["collate"], stored["loss"], stored["loss_weight"]], sort_keys=True)

    def _note_the_result(self) -> None:
        engine = self._engine
        peak_mib = round(peak_bytes(engine.device) / 2**20, 1) or None
        self._peaks_mib = engine.all_gather_object(peak_mib, label="ending the run")
        if self.recipe.exports and not self._is_repeat:
            with self._output.exporting(is_writer=engine.rank == 0) as folder:
                pretrained.export(engine, self.model, engine.broadcast(folder), self.recipe.pretrained)
        if self._sampler is not None:
            self._weights = engine.full_state_dict(self.model)

    def _sample(self) -> str | None:
        """From a plain copy on rank 0, which works the same whatever the engine did to the model."""
        if self._sampler is None:
            return None
        model = self.recipe.build_model()
        pretrained.fill(model, self._weights)
        with torch.no_grad():
            return str(self._sampler(model.eval()))


def _finite(value: Tensor | float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None
