"""How much the batch in hand counts in the mean over all ranks."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from shardwise.engines import compat
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.modules.batches import to_device
from shardwise.engines.parallelism import Parallelism

Batch = TypeVar("Batch")


@dataclasses.dataclass(eq=False)
class Share:
    """One rank's batch, out of one combined batch."""

    #: Its samples. Zero for a filler: a repeated batch that only keeps the rank in step.
    samples: float
    #: The factor on its mean loss that makes the ranks' mean that of the combined batch.
    weight: float
    #: Whether any rank's weight is other than 1.
    uneven: bool = False
    #: Another batch was drawn before it and never trained on, so a backward may belong to either.
    ambiguous: bool = False


class BatchInHand:
    """Set by a prepared loader or by `accumulate` while it is suspended at a batch, and read by backward."""

    def __init__(self) -> None:
        self.share: Share | None = None
        self.backward_passes = 0

    @property
    def weight(self) -> float:
        return 1.0 if self.share is None else self.share.weight

    def weight_for_backward(self) -> float:
        if self.share is not None and self.share.ambiguous and self.share.uneven:
            raise ShardwiseError(
                "The ranks' batches differ in size here, and several were drawn before this backward, so it "
                "cannot be weighted. Draw microbatches through engine.accumulate(itertools.islice(batches, n))."
            )
        self.backward_passes += 1
        return self.weight

    @contextlib.contextmanager
    def holding(self, share: Share) -> Iterator[None]:
        outer, self.share = self.share, share
        try:
            yield
        finally:
            if self.share is share:  # not so if an abandoned iterator is collected late
                self.share = outer


def count_samples(batch: Any) -> int:
    """The first dimension of the batch's first tensor."""
    leaves = compat.tree_leaves(dict(batch) if hasattr(batch, "keys") else batch)
    return next((leaf.shape[0] for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim), 1)


def accumulate(
    microbatches: Iterable[Batch],
    weight: Callable[[Batch], float | Tensor] | None,
    in_hand: BatchInHand,
    parallelism: Parallelism,
) -> Iterator[Batch]:
    batches, sizes = [], []
    for batch in microbatches:  # drawn here, so that a prepared loader can say which are fillers
        is_filler = in_hand.share is not None and not in_hand.share.samples
        batches.append(batch)
        sizes.append(0.0 if is_filler else float((weight or count_samples)(batch)))
    lockstep = parallelism.world.lockstep
    counts, totals = zip(*lockstep.numbers("accumulate", len(batches), sum(sizes)), strict=True)
    rounds, mean = int(max(counts)), sum(totals) / len(totals)
    if rounds and not min(counts):
        borrowed = lockstep.broadcast(
            "accumulate", to_device(batches[:1], torch.device("cpu")), source=counts.index(rounds)
        )
        batches = batches or to_device(borrowed, parallelism.device)
    for index in range(rounds):
        size = sizes[index] if index < len(sizes) else 0.0
        defer = index < rounds - 1 and parallelism.no_sync_is_free
        with (
            in_hand.holding(Share(size, size / mean if mean else 0.0)),
            parallelism.no_sync() if defer else contextlib.nullcontext(),
        ):
            yield batches[min(index, len(batches) - 1)]
