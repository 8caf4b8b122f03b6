"""The engine behind a Trainer's run: preparing the module, and letting go of it at the end."""

import contextlib
import uuid
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from shardwise.engines.errors import ConfigError, ShardwiseError
from shardwise.engines.sharding.shards import is_dtensor
from shardwise.plugins.lightning.adapter import exact_in_a_mean
from shardwise.plugins.lightning.batches import metrics_in
from shardwise.plugins.lightning.checkpoints import Checkpointing
from shardwise.plugins.lightning.failures import note_first_failure
from shardwise.plugins.lightning.hosts import Host
from shardwise.plugins.lightning.pipeline import SplitStep
from shardwise.plugins.lightning.precision import TrainerPrecision, unwrapped
from shardwise.plugins.lightning.steps import EvenSteps


class TrainerAdapter(EvenSteps, Checkpointing):
    def _join(self, host: Host, **launch: Any) -> None:
        super()._join(host, **launch)
        self._split_step: SplitStep | None = None
        self._run, self._failed = "", False

    @property
    def precision_plugin(self) -> Any:
        return super().precision_plugin

    @precision_plugin.setter
    def precision_plugin(self, plugin: Any) -> None:
        self._precision_plugin = self._adapt_precision(plugin, TrainerPrecision)

    def _configure_launcher(self) -> None:
        """The last call that a new Trainer makes, by when it has set `_layer_sync`."""
        super()._configure_launcher()
        if type(self._layer_sync) is self._host.module("plugins").TorchSyncBatchNorm:
            if self._given_options.get("sync_bn") is False:
                raise ConfigError(
                    "The Trainer has sync_batchnorm=True and the strategy sync_bn=False. Remove one."
                )
            self._choose(sync_bn=True)
            self._layer_sync = None
        if self.keep_sharded and self._start_method != "popen":
            raise ConfigError(
                f"With start_method='{self._start_method}' the ranks end with the run, and their shards with them. "
                "Remove keep_sharded, or use start_method='popen'."
            )

    def setup_environment(self) -> None:
        super().setup_environment()
        self._run, self._failed, self._load_later = self.broadcast(uuid.uuid4().hex), False, None
        if self.world_size == 1:  # Lightning would shuffle a lone rank's ordered loader
            self._trainer._accelerator_connector.use_distributed_sampler = False

    def setup(self, trainer: Any) -> None:
        module, fitting = trainer.lightning_module, trainer.state.fn == "fit"
        trainer.accelerator.setup(trainer)
        if self._prepared is not module:
            self._release()
            if fitting and self._layer_sync is not None:
                self.model = self._layer_sync.apply(module)
            self.precision_plugin.convert_module(module)
            # Their state is neither parameter nor buffer, so the engine does not move it.
            for metric in metrics_in(module):
                metric.to(self.root_device)
                if not self._on_lightnings_device:  # a lone rank's metric would still sync, over gloo
                    metric.distributed_available_fn = _has_other_ranks
        if fitting:
            earlier = self.optimizers
            self.setup_optimizers(trainer)
            if self._prepared is module:  # the engine would keep the last run's state alive
                for optimizer in set(earlier) - set(self.optimizers):
                    optimizer.state.clear()
        # Lightning makes up an optimizer without groups for a module that has none.
        self._prepare(module, [unwrapped(one) for one in self.optimizers if fitting and one.param_groups])
        self._prepared = module
        self._shards_weights = self._split_step is not None or any(map(is_dtensor, module.parameters()))
        with self._refusing_together():
            if fitting:
                for callback in trainer.callbacks:
                    self._refuse_unfit_callback(callback)
                self._prepare_schedulers(trainer)
            load, self._load_later = self._load_later, None
            if load is not None:
                load()
        self.setup_precision_plugin()

    def _prepare(self, module: nn.Module, optimizers: list[Optimizer]) -> None:
        if self.engine.parallelism.splits_forward:
            self._split_step = SplitStep.of(module, self.engine)
            for part in module.children():  # such as a loss with class weights
                if self._split_step.layers not in list(part.modules()):
                    part.to(self.root_device)
            self._trainer.fit_loop.epoch_loop.automatic_optimization._skip_backward = True
        self.engine.prepare(module if self._split_step is None else self._split_step.layers, *optimizers)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if self._split_step is None:
            return super().training_step(*args, **kwargs)
        return self._split_step.run(self.lightning_module, self.engine, args[0], self._weight)

    def _refuse_unfit_callback(self, callback: object) -> None:
        stock, name = self._host.module("callbacks"), type(callback).__name__
        averages = isinstance(callback, stock.WeightAveraging | stock.StochasticWeightAveraging)
        if averages and (self._shards_weights or self.checkpoint_format != "full"):
            raise ShardwiseError(
                f"{name} needs whole weights on each rank and in checkpoints, but they are sharded. "
                "Use shardwise.plugins.lightning.ShardedWeightAveraging."
            )
        if isinstance(callback, stock.ModelPruning) and self._shards_weights:
            raise ShardwiseError(
                f"{name} replaces parameters, which '{self.engine.name}' has sharded. Use 'shardwise_sharded_ddp'."
            )

    def _prepare_schedulers(self, trainer: Any) -> None:
        for config in self.lr_scheduler_configs:
            if config.interval == "step" and self.engine.scaler is not None:
                self.engine.prepare_scheduler(config.scheduler)
        # A plateau that each rank judged by its own metric would give each its own learning rate.
        trainer.fit_loop.epoch_loop._get_monitor_value = self._shared_metric

    def _shared_metric(self, name: str) -> Any:
        value = self._trainer.callback_metrics.get(name)
        return None if value is None else self.reduce(value.to(self.root_device, copy=True))

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        # Accumulating whole gradients would undo the sharding that the user chose the engine for.
        with self.engine.no_sync() if self.engine.parallelism.no_sync_is_free else contextlib.nullcontext():
            yield

    def model_to_device(self) -> None:
        if self._prepared is None:
            super().model_to_device()

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        moved = super().batch_to_device(batch, device, dataloader_idx)
        # Lightning's hook has the last word on its own devices. Others may also need the batch laid out.
        return moved if self._on_lightnings_device else self.engine.parallelism.place_batch(moved)

    @property
    def _on_lightnings_device(self) -> bool:
        return self.root_device.type in ("cpu", "cuda")

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if self.world_size == 1:  # the engine's device may be one that gloo cannot read
            return tensor
        reduced = super().reduce(exact_in_a_mean(tensor, reduce_op), group, reduce_op)
        copies = self.world_size // self.distributed_sampler_kwargs["num_replicas"]
        # Ranks that split one model see the same samples, which a logged sum must count once.
        is_sum = (
            reduce_op == "sum" and group is None and torch.is_tensor(reduced) and reduced.is_floating_point()
        )
        return reduced.div_(copies) if copies > 1 and is_sum else reduced

    def on_exception(self, exception: BaseException) -> None:
        self._failed, self._shared_error = exception is not self._shared_error, None
        if self._run:
            note_first_failure(exception, self._run)

    def teardown(self) -> None:
        self._weight, self._ends_epoch = 1.0, False
        # After a failure the other ranks may be anywhere, and gathering from them could hang.
        if not self.keep_sharded and not (self._failed and self.world_size > 1):
            self._release()
        if self._prepared is None:
            super().teardown()
            return
        for part in (self.cluster_environment, self.precision_plugin, self.accelerator, self.checkpoint_io):
            assert part is not None
            part.teardown()

    def _release(self) -> None:
        if self._prepared is not None:
            module, self._prepared = self._prepared, None
            self.engine.release(module, torch.device("cpu"))
            self.engine.close()


def _has_other_ranks() -> bool:
    return dist.is_initialized() and dist.get_world_size() > 1
