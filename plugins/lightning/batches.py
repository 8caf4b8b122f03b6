"""Counts every sample once, while every rank runs the same number of steps.

Lightning's sampler repeats samples until the ranks hold equally many, which skews gradients and metrics.
Leaving the repeats out is not enough: a step is a collective, so a rank with a batch fewer hangs the others.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sized
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from shardwise.engines import Engine
from shardwise.engines.data.samplers import is_stock
from shardwise.plugins.common.agreement import merged
from shardwise.plugins.lightning import internals


class UnrepeatedBatches:
    """The batches of a padding sampler without this rank's repeated sample, and as many as before.

    Where the repeat is the whole last batch, an evaluation moves a sample there from the batch before. Failing
    that it stays, as a filler that the strategy does not count.
    """

    def __init__(self, batches: BatchSampler, *, regroup: bool, enabled: Callable[[], bool]) -> None:
        self.sampler = sampler = cast(DistributedSampler, batches.sampler)
        self.batch_size, self.drop_last = batches.batch_size, False
        self._batches, self.enabled = batches, enabled
        ranks = sampler.num_replicas
        # The samples that all ranks' last batches hold together. Rank r reads every ranks-th from r on.
        left = len(cast(Sized, sampler.dataset)) - (len(batches) - 1) * self.batch_size * ranks
        own = len(range(sampler.rank, left, ranks))
        self._has_repeat = own * ranks < left
        self._borrows = regroup and not own and len(batches) > 1 and self.batch_size > 1
        self.ends_on_filler = not own and not self._borrows
        #: The factor on this rank's last mean loss that makes the ranks' mean that of the combined batch.
        self.last_weight = own * ranks / left
        #: Whether some rank's last batch loses a repeat and is left with one sample.
        self.leaves_one = left // ranks == 1

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[list[int]]:
        held = None
        for position, batch in enumerate(self._batches, 1 - len(self)):
            if position == -1 and self._borrows:
                held = batch.pop()
            elif position == 0 and held is not None:
                batch = [held]
            elif position == 0 and self._has_repeat and not self.ends_on_filler and self.enabled():
                batch.pop()
            yield batch


def without_repeats(loader: object, *, regroup: bool, enabled: Callable[[], bool] = lambda: True) -> object:
    """`loader` with `UnrepeatedBatches`, if its sampler pads."""
    if not isinstance(loader, DataLoader) or not _pads(loader):
        return loader
    if not is_stock(loader.batch_sampler, BatchSampler):
        warnings.warn(
            "Some samples count twice in each epoch: the sampler repeats them to give all ranks equally many, "
            "and they cannot be taken out of custom batches. Use batch_size=, or a length that the ranks divide.",
            stacklevel=1,
        )
        return loader
    batches = UnrepeatedBatches(cast(BatchSampler, loader.batch_sampler), regroup=regroup, enabled=enabled)
    return internals.with_batch_sampler(loader, batches)


def unrepeated_batches(loader: object) -> UnrepeatedBatches | None:
    batches = getattr(loader, "batch_sampler", None)
    return batches if isinstance(batches, UnrepeatedBatches) and batches.enabled() else None


def _pads(loader: DataLoader) -> bool:
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if not isinstance(sampler, DistributedSampler) or getattr(loader.batch_sampler, "drop_last", False):
        return False
    # A subclass that chooses its own indices may not put its repeats at the end.
    is_known = is_stock(sampler, DistributedSampler) or type(sampler).__name__ == "DistributedSamplerWrapper"
    return is_known and sampler.total_size > len(cast(Sized, sampler.dataset))


def metrics_in(module: nn.Module) -> list[Any]:
    """Its torchmetrics, a package that Fabric alone does not install."""
    return [inner for inner in module.modules() if hasattr(type(inner), "metric_state")]


@contextlib.contextmanager
def uncounted(module: nn.Module, logged: dict[str, Any]) -> Iterator[None]:
    """Undo what the block adds to the module's torchmetrics and to the epoch values of `self.log`."""
    metrics = [*metrics_in(module), *logged.values()]
    states = [{name: _copied(state) for name, state in metric.metric_state.items()} for metric in metrics]
    known = set(logged)
    yield
    for metric, saved in zip(metrics, states, strict=True):
        for name, state in saved.items():
            setattr(metric, name, state)
    for entry in (logged[key] for key in logged.keys() - known):
        # A value that stays on this rank keeps the repeat, or it would be 0 / 0.
        if (
            entry.is_tensor
            and entry.meta.sync.should
            and (entry.meta.is_mean_reduction or entry.meta.is_sum_reduction)
        ):
            for name, state in entry.metric_state.items():
                setattr(entry, name, torch.zeros_like(state))


def _copied(state: Tensor | list[Tensor]) -> Tensor | list[Tensor]:
    return list(state) if isinstance(state, list) else state.clone()


def padded_to_longest(tensor: Tensor, engine: Engine) -> Tensor:
    """Repeat rows until every rank has equally many, as `all_gather` needs. All ranks must call."""
    if tensor.ndim == 0:
        return tensor
    longest = merged(engine, len(tensor), max, label="strategy.all_gather")
    if len(tensor) in (0, longest):
        return tensor
    warnings.warn(
        "all_gather needs equally many rows on every rank, so its result repeats some samples. "
        "A torchmetrics metric or self.log(sync_dist=True) counts each sample once.",
        stacklevel=1,
    )
    return tensor[torch.arange(longest, device=tensor.device) % len(tensor)]
