"""Shares a DataLoader by index, so that each rank loads only its own samples."""

import collections
import functools
import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from shardwise.engines.batch.noise import Noise, seed_worker
from shardwise.engines.data import samplers
from shardwise.engines.data.fingerprints import fingerprint
from shardwise.engines.data.samplers import Position, Round
from shardwise.engines.data.worker_memory import SharingCollate
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.ranks import randomness

_ROUNDS_IN_A_MESSAGE = 256
_SETTINGS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "generator"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers"),
)


class IndexedReader:
    """Rank 0 alone runs the user's sampler, so ranks with different seeds still agree.

    A round is what one process would draw with a batch as large as all ranks' together.
    """

    #: Whether the ranks divide one loader's batches, which a `StreamReader` may have to find out.
    shard = True

    def __init__(self, loader: DataLoader[Any], parallelism: Parallelism, noise: Noise) -> None:
        self._loader, self._parallelism, self._noise = loader, parallelism, noise
        self._is_plain = samplers.is_stock(loader.batch_sampler, BatchSampler)
        #: Loaders that no iteration is using. Each keeps its persistent workers.
        self._idle: list[tuple[DataLoader[Any], _Indices]] = []

    def __len__(self) -> int:
        ranks, batches = self._parallelism.data_size, self._batch_sampler()
        if not self._is_plain:
            return -(-len(batches) // ranks)
        rounds, left = divmod(len(batches.sampler), batches.batch_size * ranks)
        return rounds + bool(left and not batches.drop_last)

    def read(self, position: Position) -> Iterator[Round]:
        """The rounds from `position` on."""
        rank = self._parallelism.data_rank
        loader, indices = self._idle.pop() if self._idle else self._new_loader()
        # For each batch that was asked for and is not yet delivered, every rank's samples and rows.
        sizes: collections.deque[tuple[list[int], list[int]]] = collections.deque()

        def own_batches() -> Iterator[list[Any]]:
            for batches in self._shared_rounds(position):
                filled = [batch or batches[0][:1] * 2 for batch in batches]  # BatchNorm needs two samples
                sizes.append((list(map(len, batches)), list(map(len, filled))))
                yield filled[rank]

        own = own_batches()
        # Without workers, the dataset draws its augmentations here, and the sampler must not share their stream.
        queue: collections.deque[list[Any]] = collections.deque()
        indices.batches = own if loader.num_workers else iter(queue.popleft, None)
        try:
            # A DataLoader draws a seed when it starts, which the run that is being continued drew long ago.
            resumed = randomness.capture(only_torch=True) if position.samples else {}
            with randomness.replaying(resumed):
                batches = iter(loader)
            if loader.num_workers:
                for batch in batches:
                    yield Round(batch, *sizes.popleft())
            for drawn in own:
                queue.append(drawn)
                with self._noise.apart(all_generators=True):
                    batch = next(batches)
                yield Round(batch, *sizes.popleft())
        finally:
            self._idle.append((loader, indices))

    def _new_loader(self) -> "tuple[DataLoader[Any], _Indices]":
        indices, settings = _Indices(), {name: getattr(self._loader, name) for name in _SETTINGS}
        if self._loader.num_workers:
            settings["collate_fn"] = SharingCollate(self._loader.collate_fn)
            if self._noise.is_shared:
                rank = self._parallelism.data_rank
                settings["worker_init_fn"] = functools.partial(seed_worker, rank, self._loader.worker_init_fn)
        return DataLoader(self._loader.dataset, batch_sampler=indices, **settings), indices

    def _shared_rounds(self, position: Position) -> Iterator[list[list[Any]]]:
        world, replay = self._parallelism.world, position.randomness
        position.randomness = replay or samplers.capture_randomness(self._loader)
        rounds = self._rounds(position.samples)
        while True:
            before = {name: fingerprint(state) for name, state in randomness.capture().items()}
            with samplers.replaying(self._loader, replay):
                message = list(itertools.islice(rounds, _ROUNDS_IN_A_MESSAGE)) if world.rank == 0 else []
            replay = None
            # Ranks that were seeded alike stay so, though the sampler has drawn on one of them only.
            moved = {
                name: (before[name], state)
                for name, state in randomness.capture().items()
                if fingerprint(state) != before[name]
            }
            message, moved = world.lockstep.broadcast("drawing a prepared loader's order", (message, moved))
            randomness.restore({name: state for name, (old, state) in moved.items() if old == before[name]})
            yield from message
            if len(message) < _ROUNDS_IN_A_MESSAGE:
                return

    def _rounds(self, skip: int) -> Iterator[list[list[Any]]]:
        ranks, source = self._parallelism.data_size, self._batch_sampler()
        if self._is_plain:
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
        if not samplers.deals_out_one_order(self._loader):
            return batches
        # Its order before it is dealt out, and without the repeats that it pads with.
        dealt = batches.sampler
        whole: Any = DistributedSampler(dealt.dataset, 1, 0, dealt.shuffle, dealt.seed, dealt.drop_last)
        whole.set_epoch(dealt.epoch)
        if dealt.drop_last:
            whole.num_samples = whole.total_size = dealt.total_size
        return BatchSampler(whole, batches.batch_size, batches.drop_last)


class _Indices:
    """A batch sampler that is told its batches before each epoch."""

    batches: Iterator[list[Any]]

    def __iter__(self) -> Iterator[list[Any]]:
        return self.batches
