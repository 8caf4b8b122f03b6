"""Shares a DataLoader by index, so that each rank loads only its own samples."""

import collections
import contextlib
import copy
import itertools
import random
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from shardwise.engines.parallelism import Parallelism

_ROUNDS_IN_A_MESSAGE = 256


class SharedOrder:
    """A batch sampler. Rank 0 alone runs the user's sampler, so ranks with different seeds still agree.

    A round is what one process would draw with a batch as large as all ranks' together.
    """

    def __init__(self, loader: DataLoader[Any], parallelism: Parallelism) -> None:
        self._loader, self._parallelism = loader, parallelism
        self._plain = type(loader.batch_sampler) is BatchSampler
        #: For each batch handed out and not yet delivered, the samples of every rank in its round.
        self.sizes: collections.deque[list[int]] = collections.deque()
        #: The random state from which this epoch's order came.
        self.epoch_randomness: dict[str, Any] | None = None
        #: Replay the epoch of `epoch_randomness` and drop this many samples.
        self.resume_at: int | None = None

    def __len__(self) -> int:
        ranks, batches = self._parallelism.data_size, self._batch_sampler()
        if not self._plain:
            return -(-len(batches) // ranks)
        rounds, left = divmod(len(batches.sampler), batches.batch_size * ranks)
        return rounds + bool(left and not batches.drop_last)

    def __iter__(self) -> Iterator[list[Any]]:
        world = self._parallelism.world
        skip, self.resume_at = self.resume_at, None
        replay = self.epoch_randomness if skip is not None else None
        self.epoch_randomness = replay or self._randomness()
        rounds = self._rounds(skip or 0)
        while True:
            with self._replaying(replay):
                message = list(itertools.islice(rounds, _ROUNDS_IN_A_MESSAGE)) if world.rank == 0 else []
            replay = None
            message = world.lockstep.broadcast("drawing a prepared loader's order", message)
            for batches in message:
                self.sizes.append([len(batch) for batch in batches])
                yield batches[self._parallelism.data_rank] or batches[0][:1] * 2
            if len(message) < _ROUNDS_IN_A_MESSAGE:
                return

    def _rounds(self, skip: int) -> Iterator[list[list[Any]]]:
        ranks, source = self._parallelism.data_size, self._batch_sampler()
        if self._plain:
            indices = itertools.islice(source.sampler, skip, None)
            while drawn := list(itertools.islice(indices, source.batch_size * ranks)):
                if source.drop_last and len(drawn) < source.batch_size * ranks:
                    return
                stops = [-(-len(drawn) * rank // ranks) for rank in range(ranks + 1)]
                yield [drawn[start:stop] for start, stop in itertools.pairwise(stops)]
            return
        batches = map(list, source)
        while skip > 0 and (skipped := next(batches, None)) is not None:
            skip -= len(skipped)
        while taken := list(itertools.islice(batches, ranks)):
            yield taken + [[]] * (ranks - len(taken))

    def _batch_sampler(self) -> Any:
        batches: Any = self._loader.batch_sampler
        if self._plain and type(batches.sampler) is DistributedSampler:
            # Its order before it is dealt out, and without the repeats that it pads with.
            whole: Any = copy.copy(batches.sampler)
            whole.rank, whole.num_replicas = 0, 1
            whole.num_samples = whole.total_size = whole.total_size if whole.drop_last else len(whole.dataset)
            return BatchSampler(whole, batches.batch_size, batches.drop_last)
        return batches

    def _generator(self) -> torch.Generator | None:
        return getattr(getattr(self._loader.batch_sampler, "sampler", None), "generator", None)

    def _randomness(self) -> dict[str, Any]:
        """In types that a checkpoint can hold without pickling."""
        generator = self._generator()
        legacy: Any = numpy.random.get_state(legacy=True)
        return {
            "torch": torch.get_rng_state(),
            "generator": None if generator is None else generator.get_state(),
            "python": list(random.getstate()[1]),
            "numpy": [legacy[1].tolist(), *legacy[2:]],
        }

    def _set_randomness(self, state: dict[str, Any]) -> None:
        torch.set_rng_state(state["torch"])
        random.setstate((random.getstate()[0], tuple(state["python"]), None))
        legacy: Any = ("MT19937", *state["numpy"])
        numpy.random.set_state(legacy)

    @contextlib.contextmanager
    def _replaying(self, state: dict[str, Any] | None) -> Iterator[None]:
        """The global generators return to where they were. The sampler's own goes on from the replay."""
        if state is None:
            yield
            return
        live = self._randomness()
        self._set_randomness(state)
        if (generator := self._generator()) is not None and state["generator"] is not None:
            generator.set_state(state["generator"])
        try:
            yield
        finally:
            self._set_randomness(live)


def with_order(loader: DataLoader[Any], order: SharedOrder) -> DataLoader[Any]:
    settings = ["num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "generator"]
    settings += ["multiprocessing_context", "prefetch_factor", "persistent_workers"]
    return DataLoader(
        loader.dataset, batch_sampler=order, **{name: getattr(loader, name) for name in settings}
    )
