"""The loop of Catalyst's `Runner`, through `ShardwiseEngine`. One of its batches is a whole step."""

import warnings
from typing import Any

from catalyst.core.callback import Callback, CallbackOrder
from catalyst.runners import Runner

from shardwise.cli.run import Run
from shardwise.engines.engine import Engine
from shardwise.plugins.catalyst import ShardwiseEngine


class Task(Runner):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self._training = run

    def get_loggers(self) -> dict[str, Any]:
        return {}

    def get_scheduler(self, optimizer: Any) -> None:
        """The last of the runner's components, after which the engine prepares them."""
        self._training.before_prepare()

    def handle_batch(self, batch: Any) -> None:
        self._training.steps.forward_backward()


class Update(Callback):
    def __init__(self, run: Run) -> None:
        super().__init__(CallbackOrder.Optimizer)
        self._run = run

    def on_experiment_start(self, runner: Runner) -> None:
        self._run.begin(runner.engine.core, runner.model)

    def on_batch_end(self, runner: Runner) -> None:
        self._run.clip()
        runner.optimizer.step()
        runner.optimizer.zero_grad()
        runner.need_early_stop = self._run.after_step()


def train(run: Run, engine: Engine) -> None:
    warnings.filterwarnings(
        "ignore", message="No ``I(Backward|Optimizer)Callback"
    )  # `Task` and `Update` do both
    host = ShardwiseEngine(**run.recipe.engine, world_size=engine.world_size)
    with host.core:
        Task(run).train(
            engine=host,
            model=run.model,
            optimizer=run.optimizer,
            loaders={"train": run.steps.counter(run.steps_left)},
            callbacks=[Update(run)],
            num_epochs=1,
        )
