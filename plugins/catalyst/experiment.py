"""One run of a runner on one rank: what Catalyst never asks its engine for, added for that run."""

import operator
import warnings
from collections.abc import Callable
from typing import Any

from catalyst.callbacks.misc import IEpochMetricHandlerCallback
from catalyst.core.callback import ICheckpointCallback, ISchedulerCallback
from catalyst.core.misc import get_loader_num_samples, get_original_callback, sort_callbacks_by_order
from catalyst.utils.misc import set_global_seed
from torch import nn

from shardwise.engines import Engine
from shardwise.engines.ranks.preemption import Preemption
from shardwise.plugins.catalyst import stock
from shardwise.plugins.catalyst.checkpoint import ShardwiseCheckpointCallback
from shardwise.plugins.catalyst.components import members, prepare_components
from shardwise.plugins.catalyst.loaders import prepare_loader
from shardwise.plugins.catalyst.metrics import CombinedMetrics, in_fp32
from shardwise.plugins.catalyst.pipeline import ForwardBackward
from shardwise.plugins.catalyst.preemption import PreemptionCallback
from shardwise.plugins.common.agreement import any_rank, merged
from shardwise.plugins.common.failures import Failures
from shardwise.plugins.common.memory import shortage
from shardwise.plugins.common.overrides import Overrides

#: The callbacks that decide something by an epoch's metrics.
_JUDGES = (ICheckpointCallback, ISchedulerCallback, IEpochMetricHandlerCallback)


class Experiment:
    """While `overrides` is open, the runner's own methods go through the ones of the same name here."""

    def __init__(self, runner: Any, core: Engine, overrides: Overrides) -> None:
        self.runner, self._core, self._overrides = runner, core, overrides
        self.metrics = CombinedMetrics(core)
        self.forward_backward = ForwardBackward(runner, core)
        #: What the engine has prepared, and must release.
        self.models: list[nn.Module] = []
        #: Until this is set, the runner's own calls of `prepare` wait, so that all is prepared together.
        self.is_prepared = False
        self._loaders: dict[str, Any] = {}
        self._during_loader = overrides.enter_context(Overrides())
        self._logs_batches = False
        self._failures = Failures(core)
        # A callback may refer to either, and be copied.
        overrides.share_among_copies(runner)
        overrides.share_among_copies(runner.engine)
        events = ("_run_event", "on_loader_start", "on_batch_start", "on_batch_end", "on_loader_end")
        for name in ("_setup_loaders", "_setup_components", "_setup_callbacks", "handle_batch", *events):
            overrides.around(runner, name, getattr(self, name))

    def release(self) -> None:
        """All ranks must call. Each is left with plain models and optimizers, on the CPU."""
        for model in self.models:
            self._core.release(model, "cpu")
        self.models.clear()

    def lack_of_memory(self, *, copies: int | None = None) -> str | None:
        """All ranks must call. As `shortage`."""
        return shortage(self._core, self.models, members(self.runner.optimizer), copies=copies)

    def finish(self) -> None:
        """All ranks must call. Release the models, if the nodes can hold them whole."""
        if (lack := self.lack_of_memory()) is None:
            self.release()
        else:
            warnings.warn(
                f"{lack} The model stays sharded. Save it with runner.engine.core.save(...).", stacklevel=1
            )

    def fail(self, error: BaseException) -> None:
        """Gathering from ranks that have not failed too could hang, so then the engine just ends."""
        if not self._failures.is_shared(error):
            self._failures.abandon(error)
            return
        self.finish()
        if not self.models:  # its threads end with it
            self._core.close()

    def _setup_loaders(self, setup: Callable[[], None]) -> None:
        setup()
        self._loaders = self.runner.loaders
        self._overrides.callback(vars(self.runner).update, loaders=self._loaders, loader=None)

    def _setup_components(self, setup: Callable[[], None]) -> None:
        runner = self.runner
        # Not in _setup_loaders, which one rank runs before the others, and before a scheduler takes lengths.
        runner.loaders = {key: prepare_loader(self._core, loader) for key, loader in self._loaders.items()}
        setup()
        self.models += prepare_components(self._core, runner)
        self.is_prepared = True

    def _setup_callbacks(self, setup: Callable[[], None]) -> None:
        runner = self.runner
        with Overrides() as overrides:
            overrides.around(runner, "get_callbacks", lambda get: stock.completed(runner, get()))
            setup()
        for callback in map(get_original_callback, runner.callbacks.values()):
            stock.repair(callback, self._core, self._overrides)
            self.metrics.adapt(callback, self._overrides)
            if isinstance(callback, _JUDGES) or hasattr(callback, "trial"):
                self._overrides.before(callback, "on_epoch_end", self._combine_epoch_metrics)
        for callback in map(get_original_callback, list(runner.callbacks.values())):
            if isinstance(callback, ShardwiseCheckpointCallback):
                preemption = self._overrides.enter_context(Preemption())
                runner.callbacks["_preemption"] = PreemptionCallback(callback, preemption)
                break
        runner.callbacks = sort_callbacks_by_order(runner.callbacks)
        if self._core.parallelism.splits_forward:
            self.forward_backward.take_over_supervised_runner(self._overrides)
        wanted = any(getattr(logger, "log_batch_metrics", False) for logger in runner.loggers.values())
        self._logs_batches = any_rank(self._core, wanted, label="starting the experiment")[0]

    def on_loader_start(self, handler: Callable[[Any], None], runner: Any) -> None:
        core = self._core
        handler(runner)
        self.metrics.own_loader_size = 0
        if runner.loader_key in self._loaders:
            at_most = runner.loader_batch_len * runner.loader_batch_size * core.data_world_size
            runner.loader_sample_len = min(get_loader_num_samples(self._loaders[runner.loader_key]), at_most)
        if core.data_rank != core.rank:  # ranks that split one model must augment and drop out alike
            set_global_seed(runner.seed + core.data_rank + runner.epoch_step)
        # Only while batches run: an epoch's tick is due even if its last step overflowed.
        for scheduler in members(runner.scheduler) if core.scaler is not None else ():
            for name in ("step", "state_dict"):
                self._during_loader.restore_later(scheduler, name)
            core.prepare_scheduler(scheduler)

    def on_batch_start(self, handler: Callable[[Any], None], runner: Any) -> None:
        """Catalyst counts a batch once for each rank, and takes all ranks' batches to be as large as this."""
        steps = {name: getattr(runner, name) for name in ("batch_step", "loader_batch_step")}
        samples = {name: getattr(runner, name) for name in ("sample_step", "loader_sample_step")}
        handler(runner)
        self.metrics.start_batch(runner.batch_size)
        self.forward_backward.start_batch()
        vars(runner).update({name: count + 1 for name, count in steps.items()})
        vars(runner).update({name: count + self.metrics.batch_size for name, count in samples.items()})

    def handle_batch(self, handler: Callable[[Any], None], batch: Any) -> None:
        with self._core.autocast():
            handler(batch)
        if self._core.options.precision != "fp32":
            self.runner.batch = in_fp32(self.runner.batch)

    def on_batch_end(self, handler: Callable[[Any], None], runner: Any) -> None:
        with Overrides() as overrides:
            if self._logs_batches:
                self._combine_before_logging(overrides, runner.batch_metrics, self.metrics.own_batch_size)
            handler(runner)

    def on_loader_end(self, handler: Callable[[Any], None], runner: Any) -> None:
        self._during_loader.close()
        with Overrides() as overrides:
            self._combine_before_logging(overrides, runner.loader_metrics, self.metrics.own_loader_size)
            handler(runner)

    def _run_event(self, run: Callable[[str], None], event: str) -> None:
        run(event)
        if event not in (
            "on_batch_start",
            "on_experiment_end",
            "on_exception",
        ):  # a check of the flag follows
            self.runner.need_early_stop = any_rank(self._core, self.runner.need_early_stop, label=event)[0]

    def _combine_epoch_metrics(self) -> None:
        """A score that a callback has added on some ranks only, or unlike on each, must lead to one decision."""
        metrics = self.runner.epoch_metrics
        tables = {key for key, value in metrics.items() if isinstance(value, dict)}
        tables = merged(self._core, tables, operator.or_, label="combining the epoch's metrics")
        for table in (metrics, *(metrics.setdefault(key, {}) for key in sorted(tables, key=str))):
            table.update(self.metrics.mean(table, 1))

    def _combine_before_logging(self, overrides: Overrides, values: dict[str, Any], weight: int) -> None:
        """A runner's own handler adds its numbers and then logs. Early stopping reads the same ones."""

        def log_metrics(log: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            if kwargs.get("metrics") is values:
                values.update(self.metrics.mean(values, weight))
            log(*args, **kwargs)

        overrides.around(self.runner, "log_metrics", log_metrics)
