"""Makes all ranks follow what one rank alone decides or knows: a stop, a signal, a monitored value, a clock."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise.engines import Engine
from shardwise.plugins.common.agreement import any_rank, first_known
from shardwise.plugins.common.logged import Logged, combine
from shardwise.plugins.common.overrides import Overrides
from shardwise.plugins.lightning import internals
from shardwise.plugins.lightning.hosts import Host
from shardwise.plugins.lightning.logs import Moment, SharedLogs


class Decisions:
    """One run's. All ranks must make it together. `weight` gives that of this rank's batch."""

    def __init__(
        self, engine: Engine, trainer: Any, host: Host, overrides: Overrides, weight: Callable[[], float]
    ) -> None:
        self._engine, self._trainer, self._host, self._weight = engine, trainer, host, weight
        self._logs = SharedLogs(engine, trainer, host, self._events, self._follow)
        self._logs.attach(overrides)
        self._stops, self._signals = False, trainer.strategy.signals
        for seam, wrapper in {
            internals.FIT: self._fit,
            internals.EPOCH_START: self._epoch_start,
            internals.AUTOMATIC_STEP: self._train_step,
            internals.MANUAL_STEP: self._train_step,
            internals.BATCH_END: self._before,
            internals.BATCHES_DONE: self._batches_done,
            internals.EPOCH_END: self._epoch_end,
            internals.VALIDATION_IS_DUE: self._validation_is_due,
            internals.PLATEAU_METRIC: self._plateau_metric,
        }.items():
            seam.around(overrides, trainer, wrapper)  # type: ignore[arg-type]
        callbacks = host.module("callbacks")
        for callback in trainer.callbacks:
            if isinstance(callback, callbacks.ModelCheckpoint):
                internals.CHECKPOINT_METRICS.around(overrides, callback, self._checkpoint_metrics)
            elif isinstance(callback, callbacks.EarlyStopping):
                check = functools.partial(self._stopping_check, callback.monitor)
                internals.STOPPING_CHECK.around(overrides, callback, check)
        self._follow_rank_zeros_version()
        #: Whether the loop has run its last batch, and so reads the values of the epoch.
        self._ends_epoch = self._starts_over = False

    def meet(self) -> None:
        """All ranks must call, within an epoch or between two."""
        self._ends_epoch = False
        self._logs.meet(Moment.STEP, self._weight())

    def _events(self) -> int:
        """The lowest bit says that `should_stop` was changed, either way."""
        return self._signals.events() << 1 | (bool(self._trainer.should_stop) != self._stops)

    def _follow(self, events: int) -> None:
        if events & 1:
            self._trainer.should_stop = self._stops = not self._stops
        self._signals.hear(events >> 1)

    def _fit(self, proceed: Callable[[], None]) -> None:
        self._starts_over = internals.complete_restored_batch(self._trainer)
        self._before(proceed)

    def _epoch_start(self, proceed: Callable[..., None], *args: Any) -> None:
        if self._starts_over:
            self._starts_over = False
            internals.BATCH_PROGRESS.of(self._trainer).reset_on_run()
        self._before(proceed, *args)

    def _before(self, proceed: Callable[..., Any], *args: Any) -> Any:
        self.meet()
        return proceed(*args)

    def _train_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outputs = step(*args, **kwargs)
        self.meet()
        recorder = self._host.private(internals.RATE_RECORDER)
        if outputs and any(isinstance(callback, recorder) for callback in self._trainer.callbacks):
            # The learning rate finder would judge by rank 0's part of the batch.
            own = {"loss": Logged(outputs["loss"], self._weight())}
            outputs |= combine(self._engine, own, label="finding a learning rate")
        return outputs

    def _batches_done(self, proceed: Callable[[], None]) -> None:
        proceed()
        self._logs.meet(Moment.END)
        self._ends_epoch = True

    def _epoch_end(self, proceed: Callable[[], None]) -> None:
        self._logs.meet(Moment.END)
        proceed()

    def _validation_is_due(self, is_due: Callable[..., bool], *args: Any) -> bool:
        if internals.VALIDATION_PERIOD.of(self._trainer) is None:
            return is_due(*args)
        return any_rank(self._engine, is_due(*args), label="looking at the clock for validation")[0]

    def _plateau_metric(self, own: Callable[[str], Tensor | None], name: str) -> Tensor | None:
        """A plateau that each rank judged by its own metric would give each its own learning rate."""
        logged = {} if (value := own(name)) is None else {name: Logged(float(value))}
        mean = combine(self._engine, logged, label="judging a plateau").get(name)
        return None if mean is None else torch.tensor(mean)

    def _catch_up(self) -> None:
        """Lightning runs the callbacks that monitor right after the module's hook, which may have logged."""
        self._logs.meet(Moment.END if self._ends_epoch else Moment.STEP, self._weight())

    def _checkpoint_metrics(self, own: Callable[[Any], dict[str, Any]], trainer: Any) -> dict[str, Any]:
        """The lowest rank's value of each name, so that all ranks agree on what is best and on its file."""
        if not trainer.interrupted:
            self._catch_up()
        metrics: dict[str, Any] = {}
        for theirs in reversed(self._engine.all_gather_object(own(trainer), label="choosing a checkpoint")):
            metrics |= theirs
        return metrics

    def _stopping_check(self, name: str, check: Callable[[Any], None], trainer: Any) -> None:
        self._catch_up()
        metrics = trainer.callback_metrics
        own = None if name not in metrics else float(metrics[name])
        known = first_known(self._engine, own, label="checking for an early stop")
        if own is not None or known is None:
            check(trainer)
            return
        metrics[name] = torch.tensor(known)
        try:
            check(trainer)
        finally:
            del metrics[name]

    def _follow_rank_zeros_version(self) -> None:
        """These take the first number that has no folder, and rank 0 is about to create its own."""
        loggers = self._host.module("loggers")
        counting = [
            one
            for one in self._trainer.loggers
            if isinstance(one, loggers.CSVLogger | loggers.TensorBoardLogger)
        ]
        versions = self._engine.broadcast(
            [one.version for one in counting], label="choosing the logger's version"
        )
        for logger, version in zip(counting, versions, strict=False):
            internals.LOGGER_VERSION.put(logger, version)
