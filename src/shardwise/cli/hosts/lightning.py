"""The loop of Lightning's `Trainer`, through `ShardwiseStrategy`."""

import logging
import warnings
from typing import Any

from lightning.fabric.plugins.environments import TorchElasticEnvironment
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.warnings import PossibleUserWarning
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from shardwise.cli.recipe import Loss
from shardwise.cli.run import Run
from shardwise.engines.engine import Engine
from shardwise.engines.parallelism import call
from shardwise.plugins.lightning import ShardwiseStrategy


class Task(LightningModule):
    def __init__(self, run: Run, strategy: ShardwiseStrategy) -> None:
        super().__init__()
        self.layers = run.model
        self._run, self._strategy = run, strategy

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.layers(*args, **kwargs)

    def configure_pipeline(self) -> tuple[nn.Module, Loss]:
        """Under `pipeline` the strategy takes these in place of `training_step`."""
        return self.layers, self._run.steps.loss

    @override
    def training_step(self, batch: Any) -> Tensor:
        return self._run.steps.loss(call(self, batch[0]), batch[1])

    @override
    def configure_optimizers(self) -> Optimizer:
        self._run.before_prepare()
        return self._run.optimizer

    @override
    def train_dataloader(self) -> Any:
        return self._run.steps.counter(self._run.steps_left * self._run.steps.microbatches)

    @override
    def on_train_start(self) -> None:
        engine = self._strategy.engine
        self._run.begin(engine, self.layers if engine.parallelism.splits_forward else self)

    @override
    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        return self._run.steps.draw(times=self.trainer.accumulate_grad_batches)

    @override
    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        self._run.clip()

    @override
    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._run.steps.record(outputs["loss"])
        if self._run.steps.is_complete:
            self.trainer.should_stop = self._run.after_step()


class RanksAsNodes(TorchElasticEnvironment):
    """The ranks exist already. Lightning needs nodes with equally many, so each is a node with one device."""

    @override
    def local_rank(self) -> int:
        return 0

    @override
    def node_rank(self) -> int:
        return self.global_rank()


def train(run: Run, engine: Engine) -> None:
    # Its tips are about arguments that the user of this command cannot set.
    for package in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
        logging.getLogger(package).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", message=".*LeafSpec")
    # Gathering the model on every rank at the end would cost what sharding saved.
    strategy = ShardwiseStrategy(**run.recipe.engine, start_method="popen", keep_sharded=True)
    trainer = Trainer(
        strategy=strategy,
        accelerator="cuda" if engine.device.type == "cuda" else "cpu",  # XLA is the engine's business
        devices=[engine.device.index] if engine.device.type == "cuda" else 1,
        num_nodes=engine.world_size,
        plugins=[RanksAsNodes()],
        max_epochs=1,
        accumulate_grad_batches=run.steps.microbatches,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    try:
        trainer.fit(Task(run, strategy))
    finally:
        strategy.engine.close()
