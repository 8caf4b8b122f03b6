"""The loader that `prepare_loader` returns."""

import contextlib
import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from shardwise.engines.data.indexed import SharedOrder, with_order
from shardwise.engines.data.same_batch import fingerprint
from shardwise.engines.data.weights import BatchInHand, Share, count_samples
from shardwise.engines.errors import CheckpointError, ShardwiseError
from shardwise.engines.modules.batches import to_device
from shardwise.engines.parallelism import Parallelism

_ACTIVITY = "drawing a batch from a prepared loader"
_END = object()


class PreparedLoader:
    """Gives every rank the same number of batches, on its device. All ranks must iterate it together.

    A rank whose data has run out gets a filler, which `backward` and `gather_samples` leave out.
    """

    def __init__(
        self, loader: Iterable[Any], shard: bool | None, parallelism: Parallelism, in_hand: BatchInHand
    ) -> None:
        if not isinstance(loader, Iterable):
            raise ShardwiseError(
                f"prepare_loader takes a DataLoader or an iterable of batches, not {type(loader).__name__}."
            )
        self._loader, self._parallelism, self._in_hand = loader, parallelism, in_hand
        self._lockstep = parallelism.world.lockstep
        self._shard = shard
        samples = _length(loader.dataset) if isinstance(loader, DataLoader) else -1
        lengths = self._lockstep.numbers("prepare_loader", _length(loader), samples)
        self._longest = int(max(lengths)[0])
        if shard is None and _shards_itself(loader):
            self._shard = False
        elif shard is None and len(set(lengths)) > 1:
            self._found_per_rank("lengths")
        self._order: SharedOrder | None = None
        if self._shard is not False and isinstance(loader, DataLoader) and _is_indexed(loader):
            self._order = SharedOrder(loader, parallelism)
            self._indexed = with_order(loader, self._order)
        self._samples = self._sampler_epoch = 0
        self._resuming = False

    def __getattr__(self, name: str) -> Any:
        """The wrapped loader's `dataset`, `sampler`, `batch_size` and so on."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        if self._order is not None:
            return len(self._order)
        if self._longest < 0:
            raise TypeError("This loader has no length.")
        return self._longest if self._shard is False else -(-self._longest // self._parallelism.data_size)

    def __iter__(self) -> Iterator[Any]:
        skip = self._samples if self._resuming else None
        self._samples, self._resuming = skip or 0, False
        if (
            isinstance(sampler := getattr(self._loader, "sampler", None), DistributedSampler)
            and skip is not None
        ):
            sampler.set_epoch(self._sampler_epoch)
        self._sampler_epoch = getattr(sampler, "epoch", 0)
        rank, passes = self._parallelism.data_rank, None
        for batch, sizes in self._by_index(skip) if self._order is not None else self._by_batch(skip or 0):
            total = sum(sizes)
            self._samples += total
            unused, passes = passes == self._in_hand.backward_passes, self._in_hand.backward_passes
            share = Share(sizes[rank], sizes[rank] * len(sizes) / total, len(set(sizes)) > 1, unused)
            with self._in_hand.holding(share):
                yield self._parallelism.place_batch(batch)
        self._samples = 0

    def state_dict(self) -> dict[str, Any]:
        """The position in the epoch, counted in samples of all ranks. Rank 0's is the one to keep."""
        randomness = self._order.epoch_randomness if self._order is not None and self._samples else None
        generator = getattr(self._loader, "generator", None)
        return {
            "samples": self._samples,
            "sampler_epoch": self._sampler_epoch,
            "randomness": randomness,
            "generator": None if generator is None else generator.get_state(),
            "ranks": self._parallelism.data_size if self._shard is False else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next iteration goes on with the rest of that epoch."""
        if state["samples"] and state["ranks"] not in (None, self._parallelism.data_size):
            raise CheckpointError(
                f"The loader was saved within an epoch of data that each of {state['ranks']} ranks read for "
                f"itself, which {self._parallelism.data_size} ranks cannot continue. Load without the loader."
            )
        self._samples, self._sampler_epoch = state["samples"], state["sampler_epoch"]
        self._resuming = self._samples > 0
        if self._order is not None:
            self._order.epoch_randomness = state["randomness"]
        if (generator := getattr(self._loader, "generator", None)) is not None and state[
            "generator"
        ] is not None:
            generator.set_state(state["generator"])

    def _by_index(self, skip: int | None) -> Iterator[tuple[Any, list[int]]]:
        assert self._order is not None
        self._order.resume_at = skip
        self._order.sizes.clear()
        for batch in _start(self._indexed, resumed=skip is not None):
            yield batch, self._order.sizes.popleft()

    def _by_batch(self, skip: int) -> Iterator[tuple[Any, list[int]]]:
        """Without indices, a rank that shares the stream must read the other ranks' batches too."""
        parallelism = self._parallelism
        batches = _start(self._loader, resumed=skip > 0)
        if self._shard is None:
            first = list(itertools.islice(batches, 1))
            batches, self._shard = itertools.chain(first, batches), True
            if len(set(self._lockstep.exchange(_ACTIVITY, fingerprint(first[0] if first else None)))) > 1:
                self._found_per_rank("first batches")
        while self._shard and skip > 0 and (batch := next(batches, _END)) is not _END:
            skip -= count_samples(batch)
        if skip < 0:
            raise CheckpointError(
                "The saved position lies inside a batch of this loader, which has no indices to start from. "
                "Resume with the batch size that it was saved with, or load without the loader."
            )
        stride, offset = (parallelism.data_size, parallelism.data_rank) if self._shard else (1, 0)
        filler: list[Any] = []
        while True:
            drawn = list(itertools.islice(batches, stride))
            own = drawn[offset : offset + 1]
            filler = own or drawn[:1] or filler
            rows = self._lockstep.numbers(
                _ACTIVITY, parallelism.data_rank, sum(map(count_samples, own)), len(filler)
            )
            sizes = [int(size) for _, size in sorted({row[0]: row[1] for row in rows}.items())]
            if not any(sizes):
                return
            if not all(row[2] for row in rows):  # a rank with no data at all
                source = next(rank for rank, row in enumerate(rows) if row[2])
                lent = self._lockstep.broadcast(_ACTIVITY, to_device(filler, torch.device("cpu")), source)
                filler = filler or lent
            if skip > 0:
                skip -= sum(sizes)
            else:
                yield filler[0], sizes

    def _found_per_rank(self, evidence: str) -> None:
        self._shard = False
        warnings.warn(
            f"The ranks' loaders have different {evidence}, so each rank keeps all of its own batches. If each "
            "reads its own data, pass shard=False. If all read the same, seed it alike, or it is seen once per rank.",
            stacklevel=4,
        )


def _start(loader: Iterable[Any], *, resumed: bool) -> Iterator[Any]:
    """A DataLoader draws a seed when it starts, which the run that is being continued drew long ago."""
    with torch.random.fork_rng([]) if resumed else contextlib.nullcontext():
        return iter(loader)


def _length(loader: object) -> int:
    try:
        return len(loader) if isinstance(loader, Sized) else -1
    except TypeError:  # a DataLoader over a stream
        return -1


def _is_indexed(loader: Iterable[Any]) -> bool:
    # A subclass that iterates in its own way cannot be rebuilt from its settings.
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    stock = type(loader).__iter__ is DataLoader.__iter__ or type(loader).__name__ == "StatefulDataLoader"
    return stock and loader.batch_sampler is not None


def _shards_itself(loader: Iterable[Any]) -> bool:
    """Through a DistributedSampler that `SharedOrder` cannot see through."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    sampler = getattr(batch_sampler, "sampler", getattr(loader, "sampler", None))
    transparent = (
        type(sampler) is DistributedSampler and type(batch_sampler) is BatchSampler and _is_indexed(loader)
    )
    return isinstance(sampler, DistributedSampler) and not transparent
