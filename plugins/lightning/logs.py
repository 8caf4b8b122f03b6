"""Combines what `self.log(sync_dist=True)` was given by name, where Lightning goes by the order of the calls.

Logging itself sends nothing. The ranks meet at fixed points, and there each tells what it has logged since.
A rank at the end of its epoch stays until all are there, and meanwhile answers the others' steps and reads.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.engines import Engine
from shardwise.plugins.common.agreement import merged
from shardwise.plugins.common.logged import Logged, Reduction, combine
from shardwise.plugins.common.overrides import Overrides
from shardwise.plugins.lightning import internals
from shardwise.plugins.lightning.hosts import Host


class Moment(enum.IntEnum):
    STEP = 0
    #: User code asks for the epoch's values.
    READ = 1
    END = 2


class _News(NamedTuple):
    earliest: Moment
    flags: int
    #: How each value was logged that is not combined yet, by its key.
    of_step: dict[str, Any]
    of_epoch: dict[str, Any]

    def merge(self, other: "_News") -> "_News":
        earliest, flags = min(self.earliest, other.earliest), self.flags | other.flags
        return _News(earliest, flags, other.of_step | self.of_step, other.of_epoch | self.of_epoch)


class SharedLogs:
    """Each meeting also carries what `flags` returns, and gives `follow` the OR of all ranks'."""

    def __init__(
        self,
        engine: Engine,
        trainer: Any,
        host: Host,
        flags: Callable[[], int],
        follow: Callable[[int], None],
    ) -> None:
        self._engine, self._trainer, self._host = engine, trainer, host
        self._flags, self._follow = flags, follow
        #: The last combined value of each step's entry. An entry that holds another was logged anew.
        self._combined: dict[tuple[int, str], Tensor] = {}

    def attach(self, overrides: Overrides) -> None:
        for seam in internals.ALL_RESULTS:
            overrides.around(seam.of(self._trainer), "log", self._log_without_sending)
            overrides.around(seam.of(self._trainer), "metrics", self._read)

    @torch.compiler.disable
    def _log_without_sending(
        self, log: Callable[..., None], hook: str, name: str, *args: Any, **kwargs: Any
    ) -> None:
        if kwargs.get("sync_dist_group") is None:
            kwargs["sync_dist_fn"] = _as_it_is
            kwargs["sync_dist"] = kwargs.get("sync_dist") or (
                not kwargs.get("rank_zero_only") and self._is_monitored(name)
            )
        log(hook, name, *args, **kwargs)

    def _is_monitored(self, name: str) -> bool:
        """What a checkpoint, an early stop or a plateau is judged by must be the whole batch's."""
        judges = [*self._trainer.callbacks, *self._trainer.lr_scheduler_configs]
        monitored = (
            str(getattr(judge, "monitor", None)).partition("/dataloader_idx_")[0] for judge in judges
        )
        return not {name, f"{name}_step", f"{name}_epoch"}.isdisjoint(monitored)

    def meet(self, moment: Moment, weight: float = 1.0) -> None:
        """`weight` is that of this rank's batch in the step's means."""
        label = "sharing what was logged in " + ("training" if self._trainer.training else "an evaluation")
        while True:
            of_epoch = {} if moment is Moment.STEP else self._news_of_epoch()
            own = _News(moment, self._flags(), self._news_of_step(), of_epoch)
            news = merged(self._engine, own, _News.merge, label=label)
            self._follow(news.flags)
            if news.of_step:
                self._combine_step(own.of_step, news.of_step, weight, label)
            if news.of_epoch and news.earliest is not Moment.STEP:
                self._combine_epoch(news.of_epoch, label)
            if news.earliest == moment:
                return

    def _read(self, metrics: Callable[[bool], Any], on_step: bool) -> Any:
        """A step's values are read on rank 0 alone, by progress bars, so only an epoch's may be waited for."""
        if not on_step and not self._trainer.interrupted and self._news_of_epoch(tensors_only=True):
            self.meet(Moment.READ)
        return metrics(on_step)

    def _news_of_step(self) -> dict[str, Any]:
        return {
            key: entry.meta
            for key, entry in internals.logged_entries(self._trainer)
            if _is_shared(entry)
            and (value := internals.STEP_VALUE.of(entry)) is not None
            and value is not self._combined.get((id(entry), key))
        }

    def _news_of_epoch(self, *, tensors_only: bool = False) -> dict[str, Any]:
        return {
            key: entry.meta
            for key, entry in internals.logged_entries(self._trainer)
            if entry.meta.on_epoch
            and internals.EPOCH_VALUE.of(entry) is None
            and (_is_shared(entry) or (not tensors_only and _syncs_itself(entry)))
        }

    def _combine_step(
        self, own: dict[str, Any], all_ranks: dict[str, Any], weight: float, label: str
    ) -> None:
        results = internals.ACTIVE_RESULTS.of(self._trainer)
        logged = {
            key: Logged(internals.STEP_VALUE.of(results[key]), weight, _reduction(meta))
            for key, meta in own.items()
        }
        for key, value in combine(self._engine, logged, label=label).items():
            entry = self._entry(key, all_ranks[key])
            self._combined[id(entry), key] = value = torch.as_tensor(value).to(entry.value)
            internals.STEP_VALUE.put(entry, value)

    def _combine_epoch(self, all_ranks: dict[str, Any], label: str) -> None:
        """From each rank's own sums, which stay as they are, so that a value can be combined again."""
        entries = {key: self._entry(key, meta) for key, meta in sorted(all_ranks.items())}
        logged = {}
        for key, entry in entries.items():
            if entry is not None and entry.is_tensor:
                value, is_mean = entry.value.item(), entry.meta.is_mean_reduction
                count = entry.cumulated_batch_size.item() if is_mean else 1
                logged[key] = Logged(value / count if count else value, count, _reduction(entry.meta))
        for key, value in combine(self._engine, logged, label=label).items():
            internals.EPOCH_VALUE.put(entries[key], entries[key].value.new_tensor(value))
        for entry in entries.values():  # torchmetrics gather by themselves, and now do so in one order
            if entry is not None and not entry.is_tensor:
                internals.EPOCH_VALUE.put(entry, None)
                entry.compute()

    def _entry(self, key: str, meta: Any) -> Any:
        """This rank's entry for a value that some rank has logged: an empty one, if this rank has not."""
        results = internals.ACTIVE_RESULTS.of(self._trainer)
        if key not in results:
            entry = self._host.private(internals.NEW_ENTRY)(meta, meta.metric_attribute is None)
            if not entry.is_tensor:
                entry.value = dict(self._trainer.lightning_module.named_modules()).get(meta.metric_attribute)
                if entry.value is None:
                    return None
            results[key] = entry.to(self._engine.device)
        results[key].has_reset = False
        return results[key]


def _as_it_is(value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return value


def _is_shared(entry: Any) -> bool:
    sync = entry.meta.sync
    return entry.is_tensor and sync.fn is _as_it_is and sync.should and not sync.rank_zero_only


def _syncs_itself(entry: Any) -> bool:
    is_ours = not entry.is_tensor and entry.meta.sync.fn is _as_it_is
    return is_ours and entry.value.sync_on_compute and entry.value.process_group is None


def _reduction(meta: Any) -> Reduction:
    return meta.reduce_fx.__name__
