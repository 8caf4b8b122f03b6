"""The loop of Catalyst's `Runner`, through `ShardwiseEngine`."""

from typing import Any

from catalyst.core.callback import Callback, CallbackOrder
from catalyst.runners import Runner

from shardwise.cli.run import Run
from shardwise.engines.engine import Engine
from shardwise.plugins.catalyst import ShardwiseEngine, ShardwiseOptimizerCallback


class Task(Runner):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self._loss = run.loss

    def get_loggers(self) -> dict[str, Any]:
        return {}

    def handle_batch(self, batch: Any) -> None:
        inputs, targets = batch
        self.batch_metrics["loss"] = self.engine.forward_backward(self.model, inputs, targets, self._loss)


class Steps(Callback):
    def __init__(self, run: Run) -> None:
        super().__init__(CallbackOrder.External)
        self._run = run

    def on_experiment_start(self, runner: Runner) -> None:
        self._run.begin(runner.engine.core)

    def on_batch_start(self, runner: Runner) -> None:
        self._run.before_step()

    def on_batch_end(self, runner: Runner) -> None:
        runner.need_early_stop = self._run.after_step(runner.batch_metrics["loss"])


def train(run: Run, engine: Engine) -> None:
    host = ShardwiseEngine(**run.recipe.engine, world_size=engine.world_size)
    with host.core:
        Task(run).train(
            engine=host,
            model=run.model,
            optimizer=run.optimizer,
            loaders={"train": run.loader()},
            callbacks=[ShardwiseOptimizerCallback(max_norm=run.recipe.clip_norm), Steps(run)],
            num_epochs=1,
        )
