"""Deals out the microbatches of one step, each with its share of the step's samples."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from shardwise.engines.batch import Batches, Microbatch, Share
from shardwise.engines.modules.batches import aliased, count_samples, to_device
from shardwise.engines.parallelism import Parallelism

Batch = TypeVar("Batch")


class _Tally(NamedTuple):
    #: For each microbatch, the count of all ranks.
    totals: tuple[float, ...]
    #: A rank with the most microbatches.
    source: int
    #: Whether any rank has none, and whether any has counted on its device.
    lacks: bool
    on_device: bool

    def merge(self, other: "_Tally") -> "_Tally":
        totals = tuple(map(sum, itertools.zip_longest(self.totals, other.totals, fillvalue=0.0)))
        source = max(self, other, key=lambda one: len(one.totals)).source
        return _Tally(totals, source, self.lacks or other.lacks, self.on_device or other.on_device)


def accumulate(
    microbatches: Iterable[Batch],
    weight: Callable[[Batch], float | Tensor] | None,
    batches: Batches,
    parallelism: Parallelism,
) -> Iterator[Batch]:
    drawn, shares, counts = [], [], []
    for batch in microbatches:
        drawn.append(batch)
        shares.append(share := batches.take(batch))
        with batches.watcher.switched(False):
            counts.append(0 if share.is_filler else weight(batch) if weight else _samples(batch, share))
    lockstep, on_device = parallelism.world.lockstep, any(isinstance(count, Tensor) for count in counts)
    own = _Tally(tuple(0.0 if on_device else count for count in counts), lockstep.rank, not drawn, on_device)  # type: ignore[misc]
    totals, source, lacks, on_device = lockstep.reduce("accumulate", own, _Tally.merge)
    rounds = len(totals)
    counts += [0] * (rounds - len(counts))
    shares += [Share(is_filler=True)] * (rounds - len(shares))
    if on_device:
        weights, fractions = _on_device(counts, parallelism)
    else:
        weights = [
            count * lockstep.size / total if total else 0.0
            for count, total in zip(counts, totals, strict=True)
        ]
        fractions = [total / (sum(totals) or 1) for total in totals]
    if rounds and lacks:
        borrowed = lockstep.broadcast("accumulate", to_device(drawn[:1], torch.device("cpu")), source)
        drawn = drawn or to_device(borrowed, parallelism.device)
    accumulation = batches.accumulation(rounds)
    for index, origin in enumerate(shares):
        batch = drawn[index] if index < len(drawn) else aliased(drawn[-1])
        part = Microbatch(accumulation, fractions[index])
        share = Share(
            weights[index], origin.is_filler, origin.rows, part=part, is_declared=weight is not None
        )
        defer = index < rounds - 1 and parallelism.no_sync_is_free
        with batches.holding(share, batch), parallelism.no_sync() if defer else contextlib.nullcontext():
            yield batch
        if not share.is_used and torch.is_grad_enabled():  # the caller fetches ahead, or makes a list
            batches.attach(share, batch)
    batches.finish()


def _on_device(counts: Sequence[Any], parallelism: Parallelism) -> tuple[Sequence[Any], Sequence[Any]]:
    """Reading a count would make the CPU wait for the device in every step."""
    sizes = torch.stack(
        [
            count.detach().to(parallelism.device, torch.float32).reshape(())
            if isinstance(count, Tensor)
            else torch.full((), count, dtype=torch.float32, device=parallelism.device)
            for count in counts
        ]
    )
    totals = sizes.clone()
    if parallelism.data_size > 1:
        parallelism.world.collectives(parallelism.replica_groups(with_other_batches=True)).sum_(totals)
    weights = torch.where(totals > 0, sizes * parallelism.data_size / totals, 0.0)
    return weights.unbind(), torch.where(totals > 0, totals / totals.sum(), 0.0).unbind()


def _samples(batch: object, share: Share) -> int:
    """The sampler's count, unless the batch has been cut or reshaped since."""
    count = count_samples(batch)
    return share.rows if share.rows and count == share.first_dimension else count
