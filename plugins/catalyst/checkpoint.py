"""Checkpoints under Catalyst: whole weights in its own formats, and a callback that resumes exactly."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from catalyst.callbacks.misc import IEpochMetricHandlerCallback
from catalyst.core.callback import CallbackOrder, ICheckpointCallback
from catalyst.core.misc import get_original_callback
from catalyst.utils.torch import unpack_checkpoint
from torch import nn

from shardwise.engines import Engine, compat
from shardwise.engines.checkpoint import is_url, latest, locate
from shardwise.engines.errors import CheckpointError, ConfigError, suggest
from shardwise.plugins.catalyst.components import members, stateful, whole_state
from shardwise.plugins.catalyst.optimizer import core_of
from shardwise.plugins.common.agreement import on_rank_zero
from shardwise.plugins.common.files import read_whole, write_file, write_whole
from shardwise.plugins.common.state import live_states

_COUNTERS = ("epoch_step", "batch_step", "sample_step")
_BEST = "model.best.pth"
_PATIENCE = ("best_score", "num_no_improvement_epochs")


class ShardwiseCheckpointCallback(ICheckpointCallback):
    """After each epoch and on a signal, saves all that a run needs to go on, under any engine and size.

    That includes the scheduler, the loss scale, metrics and early stopping. On a signal it saves within the epoch, once
    the optimizer callbacks have completed a step, and exits. The resumed epoch's training metrics then cover only its
    remaining batches, and gradients that your own `handle_batch` was still adding up are not saved.

    Args:
        logdir: A folder that all nodes see, or a URL. `logdir/last` is the checkpoint.
        loader_key: The loader that has the metric.
        metric_key: With it, `logdir/model.best.pth` holds the whole weights of the best epoch, for `torch.load`.
        minimize: Whether a lower value is better.
        resume: A checkpoint's path, or True for `logdir/last` if it exists. Without it, a run refuses to overwrite one.
        load_best_on_end: End on the best epoch's weights.

    Raises:
        ConfigError: `load_best_on_end` has no `metric_key`.
    """

    def __init__(
        self,
        logdir: str | os.PathLike[str],
        loader_key: str = "valid",
        metric_key: str | None = None,
        minimize: bool = True,
        *,
        resume: str | os.PathLike[str] | bool = False,
        load_best_on_end: bool = False,
    ) -> None:
        super().__init__()
        if load_best_on_end and metric_key is None:
            raise ConfigError("load_best_on_end needs a metric_key that says which epoch is best.")
        self.order = int(CallbackOrder.External) + 1  # the scheduler and early stopping come first
        self.logdir, self.resume, self.load_best_on_end = (
            logdir if is_url(logdir) else Path(logdir),
            resume,
            load_best_on_end,
        )
        self.loader_key, self.metric_key, self.minimize = loader_key, metric_key, minimize
        self.best_score: float | None = None
        #: Whether `logdir` had the best weights of an earlier run when this one started.
        self.has_best = False
        self.resumed_from: Any = None
        #: Catalyst seeds each epoch anew, which covers every loader without a generator of its own.
        self.generators: dict[str, torch.Generator] = {}

    def on_experiment_start(self, runner: Any) -> None:
        core, last = core_of(runner, self), self.last
        self.best_score = self.resumed_from = None
        self.generators = {
            f"{key}/{type(owner).__name__}": owner.generator
            for key, loader in runner.loaders.items()
            for owner in (loader, loader.sampler)
            if isinstance(getattr(owner, "generator", None), torch.Generator)
        }

        def look() -> tuple[bool, bool]:
            # A first save that was killed has left a folder, and nothing to resume or to lose.
            return latest(last) is not None, locate(self._path(_BEST)).is_file()

        exists, self.has_best = on_rank_zero(
            core, look, label="looking for a checkpoint", kind=CheckpointError
        )
        resume = getattr(runner, "_resume", None) or self.resume
        if not resume and exists:
            raise ConfigError(
                f"{last} holds an earlier run, which this one would overwrite. "
                "Pass resume=True to continue it, or choose another logdir."
            )
        if resume and (exists or resume is not True):
            self.resumed_from = last if resume is True else resume
            with live_states(members(runner.model)):
                core.load(self.resumed_from, **self.objects(runner))

    def on_epoch_end(self, runner: Any) -> None:
        core = core_of(runner, self)
        if self.metric_key is not None and self._is_best(score := self._score(runner)):
            self.best_score = score
            write_whole(core, _weights(core, runner), self._path(_BEST))
        with live_states(members(runner.model)):
            core.save(self.last, **self.objects(runner))

    def on_experiment_end(self, runner: Any) -> None:
        if self.load_best_on_end and self.best_score is not None:
            weights = read_whole(core_of(runner, self), self._path(_BEST))
            if isinstance(runner.model, nn.Module):
                compat.uncompiled(runner.model).load_state_dict(weights)
            else:
                unpack_checkpoint(weights, model=runner.model)

    @property
    def last(self) -> Path | str:
        return self._path("last")

    def _path(self, name: str) -> Path | str:
        return (locate(self.logdir) / name).given

    def objects(self, runner: Any) -> dict[str, Any]:
        return {**dict(stateful(runner)), "progress": _Progress(runner, self)}

    def _score(self, runner: Any) -> float:
        values = runner.epoch_metrics
        for key in (self.loader_key, self.metric_key):
            if key not in values:
                raise ConfigError(f"The epoch's metrics have no {key!r}. {suggest(key, values)}")
            values = values[key]
        return float(values)

    def _is_best(self, score: float) -> bool:
        """NaN never is."""
        if self.best_score is None:
            return score == score
        return score < self.best_score if self.minimize else score > self.best_score


class _Progress:
    """The state that Catalyst keeps in plain attributes of the runner and of early stopping."""

    def __init__(self, runner: Any, checkpoint: ShardwiseCheckpointCallback) -> None:
        self._runner, self._checkpoint = runner, checkpoint
        callbacks = map(get_original_callback, runner.callbacks.values())
        self._watchers = {
            f"{type(one).__name__}/{one.loader_key}/{one.metric_key}": one
            for one in callbacks
            if isinstance(one, IEpochMetricHandlerCallback)
        }

    def state_dict(self) -> dict[str, Any]:
        runner = self._runner
        epochs = {**runner.experiment_metrics, runner.epoch_step: runner.epoch_metrics}
        return {
            "runner": {name: getattr(runner, name) for name in (*_COUNTERS, "need_early_stop")},
            "metrics": {epoch: _numbers(metrics) for epoch, metrics in epochs.items()},
            "best_score": self._checkpoint.best_score,
            "generators": {key: one.get_state() for key, one in self._checkpoint.generators.items()},
            "watchers": {
                key: {name: getattr(watcher, name) for name in _PATIENCE if hasattr(watcher, name)}
                for key, watcher in self._watchers.items()
            },
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self._runner).update(state["runner"])
        self._runner.experiment_metrics.update(state["metrics"])
        self._runner.epoch_metrics = state["metrics"][self._runner.epoch_step]
        # Another run's best is not in this logdir, so it must not keep this run's from being written.
        if self._checkpoint.has_best:
            self._checkpoint.best_score = state["best_score"]
        for key in self._checkpoint.generators.keys() & state["generators"].keys():
            self._checkpoint.generators[key].set_state(state["generators"][key])
        for key, watcher in self._watchers.items():
            vars(watcher).update(state["watchers"].get(key, {}))


def _numbers(metrics: Any) -> Any:
    if isinstance(metrics, Mapping):
        return {key: _numbers(value) for key, value in metrics.items()}
    return metrics.tolist() if hasattr(metrics, "tolist") else metrics


def save_for_stock(callback: Any, core: Engine, runner: Any, obj: Any, logprefix: str) -> str:
    """In place of `CheckpointCallback._save`, which writes each rank's shard, and the last epoch as the best."""
    path = f"{logprefix}.pth"
    if logprefix.endswith(".best"):
        write_file(core, path, lambda draft: shutil.copyfile(callback._storage[0].logpath, draft))
    elif callback.mode == "model":
        write_whole(core, _weights(core, runner), path)
    else:
        states = {f"{name}_state_dict": whole_state(core, one) for name, one in stateful(runner)}
        write_whole(core, {name: getattr(runner, name) for name in _COUNTERS} | states, path)
    return path


def _weights(core: Engine, runner: Any) -> dict[str, Any]:
    """A state_dict, or for a dict of models what Catalyst's `unpack_checkpoint` reads."""
    if isinstance(runner.model, nn.Module):
        return whole_state(core, runner.model)
    return {f"model_{key}_state_dict": whole_state(core, model) for key, model in runner.model.items()}
