"""Each step's batch as a function of the seed and the step, whatever the host, engine or number of ranks."""

import dataclasses
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import TracebackType
from typing import Any

import numpy
from torch.utils.data import DataLoader, Dataset, IterableDataset

from shardwise.cli.recipe import Recipe, seed_everything
from shardwise.cli.samples import Data, Stream
from shardwise.engines.data.worker_memory import SharingCollate, naming_full_shm
from shardwise.engines.errors import ConfigError
from shardwise.engines.ranks.preemption import leave_signals_to_the_parent

#: One rank's microbatches of a step, each with its number of samples. A filler has 0.
Part = list[tuple[Any, int]]


def microbatch_loader(
    recipe: Recipe, data: Data, rank: int = 0, ranks: int = 1, *, steps_done: int = 0
) -> DataLoader[Any]:
    """One rank's `Part` of each step that is still to come."""
    require_a_sample_for_each(recipe, ranks)
    positions = range(steps_done * recipe.batch_size, recipe.steps * recipe.batch_size)
    return _loader(recipe, data, _Cutter(recipe, rank, ranks, recipe.build_collate()), positions)


def validation_loader(recipe: Recipe, data: Data, rank: int, ranks: int) -> DataLoader[Any]:
    """`Part`s that hold each sample once, and equally many microbatches on every rank."""
    return _loader(recipe, data, _Cutter(recipe, rank, ranks, recipe.build_collate()), None)


def batch_loader(
    recipe: Recipe, data: Data, rank: int = 0, ranks: int = 1, *, steps_done: int = 0
) -> Iterator[Any]:
    """One rank's part of each step, in one piece."""
    whole = dataclasses.replace(recipe, microbatch_size=None)
    return (batch for ((batch, _),) in microbatch_loader(whole, data, rank, ranks, steps_done=steps_done))


def count_microbatches(recipe: Recipe, samples: int, ranks: int) -> int:
    largest = -(-samples // ranks)
    return -(-largest // (recipe.microbatch_size or largest))


def require_a_sample_for_each(recipe: Recipe, ranks: int) -> None:
    if recipe.batch_size < ranks:
        raise ConfigError(
            f"batch_size={recipe.batch_size} is the batch of all {ranks} ranks together, and leaves some "
            f"without a sample. Make it at least {ranks}, as in batch_size={ranks}."
        )


@dataclasses.dataclass
class _Cutter:
    """Cuts evenly, so that only a rank with fewer samples than the others have microbatches needs a filler."""

    recipe: Recipe
    rank: int
    ranks: int
    collate: Callable[[list[Any]], Any]

    @naming_full_shm()
    def __call__(self, batch: Sequence[Any], fetch: Callable[[Any], Any] = lambda sample: sample) -> Part:
        own, count = (
            _piece(batch, self.rank, self.ranks),
            count_microbatches(self.recipe, len(batch), self.ranks),
        )
        pieces = (_piece(own, index, count) for index in range(count))
        return [(self.collate(list(map(fetch, piece or batch[:1]))), len(piece)) for piece in pieces]


def _piece(whole: Sequence[Any], index: int, count: int) -> Sequence[Any]:
    return whole[len(whole) * index // count : len(whole) * (index + 1) // count]


def _loader(recipe: Recipe, data: Data, cut: _Cutter, positions: range | None) -> DataLoader[Any]:
    """`positions` are in a run of epochs without gaps, so every batch is full. None is one pass in order."""
    parts = _Streamed(data, cut, positions) if isinstance(data, Stream) else _Indexed(data, cut, positions)
    # A stream that several workers split among them would come in another order.
    workers = min(recipe.workers, 1) if isinstance(data, Stream) else recipe.workers
    return DataLoader(
        parts, None, num_workers=workers, collate_fn=SharingCollate(list), worker_init_fn=_set_up_worker
    )


def _seed_sample(recipe: Recipe, position: int, *, training: bool) -> None:
    """A random augmentation is then the same on any rank."""
    seed_everything(recipe.seed, 2 if training else 4, position)


class _Indexed(Dataset[Part]):
    def __init__(self, data: Sequence[Any], cut: _Cutter, positions: range | None) -> None:
        self._data, self._cut, self._training = data, cut, positions is not None
        self._positions = range(len(data)) if positions is None else positions
        self._epoch, self._order = -1, numpy.empty(0, dtype=int)

    def __len__(self) -> int:
        return -(-len(self._positions) // self._cut.recipe.batch_size)

    def __getitem__(self, index: int) -> Part:
        size = self._cut.recipe.batch_size
        return self._cut(self._positions[index * size : (index + 1) * size], self._sample)

    def _sample(self, position: int) -> Any:
        recipe, (epoch, offset) = self._cut.recipe, divmod(position, len(self._data))
        if self._training and epoch != self._epoch:
            self._epoch = epoch
            self._order = numpy.random.default_rng([recipe.seed, epoch]).permutation(len(self._data))
        _seed_sample(recipe, position, training=self._training)
        return self._data[int(self._order[offset]) if self._training else offset]


class _Streamed(IterableDataset[Part]):
    """Every rank reads all of the stream and keeps its own samples. A resumed run reads up to where it was."""

    def __init__(self, data: Stream, cut: _Cutter, positions: range | None) -> None:
        self._data, self._cut, self._positions = data, cut, positions

    def __iter__(self) -> Iterator[Part]:
        samples = self._samples()
        if self._positions is not None:
            samples = itertools.islice(samples, self._positions.start, self._positions.stop)
        while batch := list(itertools.islice(samples, self._cut.recipe.batch_size)):
            yield self._cut(batch)

    def _samples(self) -> Iterator[Any]:
        recipe, training = self._cut.recipe, self._positions is not None
        epochs = map(self._data.read, itertools.count() if training else [0])
        _seed_sample(recipe, 0, training=training)
        for following, sample in enumerate(itertools.chain.from_iterable(epochs), 1):
            yield sample
            _seed_sample(recipe, following, training=training)


def _set_up_worker(worker: int) -> None:
    _keep_quiet_when_the_rank_hangs_up()
    leave_signals_to_the_parent()


def _keep_quiet_when_the_rank_hangs_up() -> None:
    """A rank that is stopped while it takes a batch leaves a thread of its worker with a dead connection.

    That thread reports through `sys.excepthook`. An error of the dataset travels to the rank instead.
    """
    report = sys.excepthook

    def report_others(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if not isinstance(error, ConnectionError | EOFError):
            report(kind, error, trace)

    sys.excepthook = report_others
