"""Weighs the microbatches of one step, so that their gradients add up to that of the mean over all."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from shardwise.engines.data.counting import count_samples
from shardwise.engines.data.shares import Pending, Share
from shardwise.engines.data.weights import BatchWeights
from shardwise.engines.modules.batches import aliased, to_device
from shardwise.engines.parallelism import Parallelism

Batch = TypeVar("Batch")


class _Tally(NamedTuple):
    #: The most microbatches on any rank, and a rank that has them.
    rounds: int
    source: int
    #: Whether any rank has none, and whether any has counted on its device.
    lacks: bool
    on_device: bool
    total: float

    def merge(self, other: "_Tally") -> "_Tally":
        rounds, source = max(self[:2], other[:2])
        flags = self.lacks or other.lacks, self.on_device or other.on_device
        return _Tally(rounds, source, *flags, self.total + other.total)


def accumulate(
    microbatches: Iterable[Batch],
    weight: Callable[[Batch], float | Tensor] | None,
    weights: BatchWeights,
    parallelism: Parallelism,
) -> Iterator[Batch]:
    batches, fillers, counts = [], [], []
    for batch in microbatches:
        share = weights.take(batch)
        batches.append(batch)
        fillers.append(share.is_filler)
        counts.append(0 if share.is_filler else weight(batch) if weight else _samples(batch, share))
    lockstep, on_device = parallelism.world.lockstep, any(isinstance(count, Tensor) for count in counts)
    own = _Tally(
        len(batches), lockstep.rank, not batches, on_device, 0.0 if on_device else float(sum(counts))
    )
    rounds, source, lacks, on_device, total = lockstep.reduce("accumulate", own, _Tally.merge)
    mean = total / lockstep.size
    counts += [0] * (rounds - len(counts))
    fillers += [True] * (rounds - len(fillers))
    if on_device:
        factors: Sequence[float | Tensor] = _factors_on_device(counts, parallelism)
    else:
        factors = [float(count) / mean if mean else 0.0 for count in counts]
    if rounds and lacks:
        borrowed = lockstep.broadcast("accumulate", to_device(batches[:1], torch.device("cpu")), source)
        batches = batches or to_device(borrowed, parallelism.device)
    for index in range(rounds):
        defer = index < rounds - 1 and parallelism.no_sync_is_free
        share = Share((factors[index],), 0, fillers[index], epoch=Pending())
        batch = batches[index] if index < len(batches) else aliased(batches[-1])
        with weights.holding(share), parallelism.no_sync() if defer else contextlib.nullcontext():
            yield batch
        if not share.used and torch.is_grad_enabled():  # the caller fetches ahead, or makes a list
            weights.attach(share, batch)


def _factors_on_device(counts: Sequence[float | Tensor], parallelism: Parallelism) -> Sequence[Tensor]:
    """Reading a count would make the CPU wait for the device in every step."""
    sizes = torch.stack(
        [
            count.detach().to(parallelism.device, torch.float32).reshape(())
            if isinstance(count, Tensor)
            else torch.full((), count, dtype=torch.float32, device=parallelism.device)
            for count in counts
        ]
    )
    total = sizes.sum(0, keepdim=True)
    if parallelism.data_size > 1:
        parallelism.replicas.sum_(total)
    return torch.where(total > 0, sizes * parallelism.data_size / total, 0.0).unbind()


def _samples(batch: object, share: Share) -> int:
    """The sampler's count, unless the batch has been cut or reshaped since."""
    count = count_samples(batch)
    return share.rows[share.rank] if share.rows and count == share.first_dimension else count
