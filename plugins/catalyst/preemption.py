"""Stopping for a signal in the middle of an epoch, and going on from there, which Catalyst cannot do itself."""

import signal
import sys
from typing import Any

from catalyst.callbacks.optimizer import OptimizerCallback
from catalyst.core.callback import Callback
from catalyst.core.misc import get_original_callback

from shardwise.engines.ranks.preemption import Preemption
from shardwise.plugins.catalyst.checkpoint import ShardwiseCheckpointCallback
from shardwise.plugins.catalyst.components import members
from shardwise.plugins.catalyst.optimizer import ShardwiseOptimizerCallback
from shardwise.plugins.common.state import live_states

_COUNTERS = ("loader_batch_step", "loader_sample_step")


class PreemptionCallback(Callback):
    """Follows `checkpoint`, whose `last` it replaces with one that also has the place within the epoch."""

    def __init__(self, checkpoint: ShardwiseCheckpointCallback, preemption: Preemption) -> None:
        super().__init__(checkpoint.order + 1)
        self._checkpoint, self._preemption = checkpoint, preemption
        #: Where the resumed run was stopped, until this one is there.
        self._place: dict[str, Any] | None = None

    def on_experiment_start(self, runner: Any) -> None:
        if self._checkpoint.resumed_from is not None:
            self._place = runner.engine.core.load(self._checkpoint.resumed_from, restore_rng=False).get(
                "place"
            )
        if self._place is not None:
            self._metrics = runner.experiment_metrics.pop(runner.epoch_step)
            runner.epoch_step -= 1

    def on_epoch_start(self, runner: Any) -> None:
        if self._place is not None:
            runner.epoch_metrics.update(self._metrics)
            self._loaders, keys = runner.loaders, list(runner.loaders)
            runner.loaders = {key: runner.loaders[key] for key in keys[keys.index(self._place["loader"]) :]}

    def on_loader_start(self, runner: Any) -> None:
        """An evaluation starts over, so that its metrics are those of all its samples."""
        place, self._place = self._place, None
        if place is not None:
            runner.loaders = self._loaders
            if runner.is_train_loader:
                runner.engine.core.load(self._checkpoint.resumed_from, loader=runner.loader)
                vars(runner).update(place["counters"])
            else:
                runner.batch_step -= place["counters"]["loader_batch_step"]
                runner.sample_step -= place["counters"]["loader_sample_step"]

    def on_batch_end(self, runner: Any) -> None:
        is_last = runner.loader_batch_step == runner.loader_batch_len
        if not is_last and not _is_accumulating(runner) and self._preemption.agree(runner.engine.core):
            place = {
                "loader": runner.loader_key,
                "counters": {name: getattr(runner, name) for name in _COUNTERS},
            }
            objects = self._checkpoint.objects(runner) | {"place": place, "loader": runner.loader}
            with live_states(members(runner.model)):
                runner.engine.core.save(self._checkpoint.last, **objects)
            self._stop(runner)

    def on_epoch_end(self, runner: Any) -> None:
        if runner.epoch_step < runner.num_epochs and self._preemption.agree(runner.engine.core):
            self._stop(runner)

    def _stop(self, runner: Any) -> None:
        if runner.engine.is_main_process:
            name = signal.Signals(self._preemption.agreed).name
            print(f"Stopped by {name}. Resume from {self._checkpoint.last}", file=sys.stderr)
        runner.flush_log()
        self._preemption.exit_if_agreed()


def _is_accumulating(runner: Any) -> bool:
    """Gradients that are still adding up are in no checkpoint. Catalyst's own count runs on across epochs."""
    for callback in map(get_original_callback, runner.callbacks.values()):
        if isinstance(callback, ShardwiseOptimizerCallback):
            if runner.is_train_loader and runner.loader_batch_step % callback.accumulation_steps:
                return True
        elif (
            isinstance(callback, OptimizerCallback)
            and callback._accumulation_counter % callback.accumulation_steps
        ):
            return True
    return False
