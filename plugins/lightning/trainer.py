"""The engine behind a Trainer's run: preparing the module, and letting go of it at the end."""

import contextlib
import functools
import secrets
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from shardwise.engines.checkpoint import locate
from shardwise.engines.errors import ConfigError, ShardwiseError
from shardwise.engines.hosting import is_dtensor
from shardwise.plugins.common.failures import Failures
from shardwise.plugins.common.memory import shortage
from shardwise.plugins.common.overrides import Overrides
from shardwise.plugins.lightning import internals
from shardwise.plugins.lightning.batches import metrics_in
from shardwise.plugins.lightning.checkpoints import Checkpointing
from shardwise.plugins.lightning.handback import Handback, finders
from shardwise.plugins.lightning.hosts import Host, with_mixin
from shardwise.plugins.lightning.launcher import Launcher
from shardwise.plugins.lightning.pipeline import SplitStep
from shardwise.plugins.lightning.precision import TrainerPrecision, unwrapped
from shardwise.plugins.lightning.steps import EvenSteps


class TrainerAdapter(EvenSteps, Checkpointing):
    def _join(self, host: Host, **launch: Any) -> None:
        super()._join(host, **launch)
        self._split_step: SplitStep | None = None
        self._failures: Failures | None = None
        #: What a spawned rank has to tell its parent.
        self._notice: str | None = None
        #: The error that has ended this run.
        self._error: BaseException | None = None

    @property
    def precision_plugin(self) -> Any:
        return super().precision_plugin

    @precision_plugin.setter
    def precision_plugin(self, plugin: Any) -> None:
        self._precision_plugin = self._adapt_precision(plugin, TrainerPrecision)

    def _configure_launcher(self) -> None:
        """The last call that a new Trainer makes, by when it has set `_layer_sync`."""
        super()._configure_launcher()
        self._launcher = with_mixin(self.launcher, Launcher)
        if type(self._layer_sync) is self._host.module("plugins").TorchSyncBatchNorm:
            if self._given_options.get("sync_bn") is False:
                raise ConfigError(
                    "The Trainer has sync_batchnorm=True and the strategy sync_bn=False. Remove one."
                )
            self._choose(sync_bn=True)
            self._layer_sync = None
        if self.keep_sharded and self.spawns_ranks:
            raise ConfigError(
                f"With start_method='{self._start_method}' the ranks end with the run, and their shards with them. "
                "Remove keep_sharded, or use start_method='popen'."
            )

    def setup_environment(self) -> None:
        super().setup_environment()
        self._end_run()  # of one that Lightning did not tear down
        self._load_later = None
        self._overrides = overrides = Overrides()
        overrides.set(self, "_failures", Failures(self.engine))
        # A callback may refer to either, and be copied.
        overrides.share_among_copies(self)
        overrides.share_among_copies(self._trainer)
        for callback in self._trainer.callbacks:  # through these, a copy would take the whole module along
            for name in {"log", "log_dict"} & vars(callback).keys():
                overrides.set(callback, name, method := functools.partial(getattr(callback, name)))
                overrides.share_among_copies(method)
        self._start_run(overrides)

    def tensor_init_context(self, empty_init: bool | None = None) -> AbstractContextManager[Any]:  # type: ignore[override]
        """Never empty: all ranks start from rank 0's weights, and nothing later would initialise those."""
        return super().tensor_init_context(empty_init=False)

    @property
    def spawns_ranks(self) -> bool:
        """Whether the ranks end with each run."""
        return self._start_method != "popen"

    @property
    def tuner_exit(self) -> type[Exception]:
        return self._host.private(internals.TUNER_EXIT)

    def hand_back(self, parents_outline: list[str], is_search: bool) -> Handback:
        """On a spawned rank, after its run. All ranks must call."""
        trainer, handback = self._trainer, Handback(notice=self._notice)
        if self._prepared is not None:  # Lightning goes on to send the parent whatever this returns
            vars(self._prepared)["state_dict"] = dict
        elif trainer.state.fn == "fit" and not is_search:
            handback = Handback.of_fit(trainer, parents_outline)
            with self._connected() as engine:
                handback.entries = self._with_positions(engine, handback.entries or {})
        handback.rates = [finder.optimal_lr for finder in finders(trainer, self._host)]
        return handback

    def take_back(self, trainer: Any, handback: Handback) -> None:
        """In the parent of that rank."""
        trainer.lightning_module.trainer = trainer
        handback.apply(trainer, self._host)
        if handback.entries is not None:
            self._handed_back = handback.entries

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
        self._prepare(module, self._real_optimizers if fitting else [])
        self._prepared, self._bound = module, self._real_optimizers if fitting else self._bound
        self._shards_weights = self._split_step is not None or any(map(is_dtensor, module.parameters()))
        if fitting:
            for callback in trainer.callbacks:
                self._refuse_unfit_callback(callback)
            for config in self.lr_scheduler_configs:
                if config.interval == "step" and self.engine.scaler is not None:
                    self.engine.prepare_scheduler(config.scheduler)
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
            assert self._overrides is not None
            internals.SKIPS_BACKWARD.set(self._overrides, self._trainer, True)
        self._spread = module if self._split_step is None else self._split_step.layers
        self.engine.prepare(self._spread, *optimizers)

    def optimizer_step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        self._bind(unwrapped(optimizer))
        return super().optimizer_step(optimizer, *args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if self._split_step is None:
            return super().training_step(*args, **kwargs)
        return self._split_step.run(self.lightning_module, self.engine, args[0])

    def _refuse_unfit_callback(self, callback: object) -> None:
        stock, name = self._host.module("callbacks"), type(callback).__name__
        averages = isinstance(
            callback, (getattr(stock, "WeightAveraging", ()), stock.StochasticWeightAveraging)
        )
        if averages and (self._shards_weights or self.checkpoint_format != "full"):
            raise ShardwiseError(
                f"{name} needs whole weights on each rank and in checkpoints, but they are sharded. "
                "Use shardwise.plugins.lightning.ShardedWeightAveraging."
            )
        if isinstance(callback, stock.ModelPruning) and self._shards_weights:
            raise ShardwiseError(
                f"{name} replaces parameters, which '{self.engine.name}' has sharded. Use 'shardwise_sharded_ddp'."
            )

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
        # A lone rank's device may be one that gloo cannot read.
        if self._is_alone or not torch.is_tensor(tensor):
            return tensor
        reduced = super().reduce(self._ready_to_reduce(tensor, group, reduce_op), group, reduce_op)
        copies = self.world_size // self.distributed_sampler_kwargs["num_replicas"]
        # Ranks that split one model see the same samples, which a logged sum must count once.
        is_sum = reduce_op == "sum" and group is None and reduced.is_floating_point()
        return reduced.div_(copies) if copies > 1 and is_sum else reduced

    def on_exception(self, exception: BaseException) -> None:
        """The launcher calls it before the callbacks' own, which may try to save a checkpoint."""
        if self._failures is None or self._overrides is None or self._error is not None:
            return
        self._overrides.set(self, "_error", exception)
        if self._failures.is_shared(exception):
            return
        # The other ranks may be anywhere, and gathering from them could hang.
        self._failures.abandon(exception)
        self._is_abandoned, self._prepared, self._is_open = True, None, False
        stock = self._host.module("callbacks")
        for callback in self._trainer.callbacks:
            if isinstance(callback, stock.OnExceptionCheckpoint) or getattr(
                callback, "save_on_exception", False
            ):
                self._overrides.set(callback, "on_exception", lambda *args: None)
                exception.add_note("No checkpoint was saved for this error, because it takes all ranks.")

    def teardown(self) -> None:
        if not self.keep_sharded and self._fits_in_memory():
            self._release()
        self._end_run()
        if self._prepared is None and self._is_open:
            self._is_open = False
            self.engine.close()
        if self._prepared is None and not self._is_abandoned:
            super().teardown()
            return
        for part in (self.cluster_environment, self.precision_plugin, self.accelerator, self.checkpoint_io):
            assert part is not None
            part.teardown()

    def _fits_in_memory(self) -> bool:
        """If the whole model does not, it stays sharded, and ranks that end with the run save it."""
        trainer = None if self._prepared is None else self._trainer
        if (
            trainer is None
            or (lack := shortage(self.engine, [trainer.lightning_module], self._bound)) is None
        ):
            return True
        if not self.spawns_ranks:
            warnings.warn(
                f"{lack} The model stays sharded, as with keep_sharded=True, and only this Trainer can use it.",
                stacklevel=1,
            )
        elif trainer.state.fn == "fit":
            name = f"step={trainer.global_step}-{secrets.token_hex(4)}.ckpt"
            path = self.broadcast(str(locate(trainer.default_root_dir) / name))
            with Overrides() as overrides:
                overrides.set(self, "checkpoint_format", "sharded")
                overrides.set(self, "_is_rescue", True)
                trainer.save_checkpoint(path)
            self._notice = f"{lack} Your module is left as it was, and the trained one is saved in {path}"
        return False

    def _end_run(self) -> None:
        overrides, self._overrides = self._overrides, None
        if overrides is not None:
            overrides.close()

    def _release(self) -> None:
        if self._prepared is not None:
            module, self._prepared, self._bound = self._prepared, None, ()
            self.engine.release(module, torch.device("cpu"))


def _has_other_ranks() -> bool:
    return dist.is_initialized() and dist.get_world_size() > 1
