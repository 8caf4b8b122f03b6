"""Each step's batch as a function of the seed and the step, whatever the host, engine or number of ranks."""

import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from types import TracebackType
from typing import Any

import numpy
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from shardwise.cli.recipe import Recipe, seed_everything
from shardwise.engines.errors import ConfigError


def batch_loader(
    recipe: Recipe, data: Sequence[Any], rank: int = 0, ranks: int = 1, *, steps_done: int = 0
) -> DataLoader[Any]:
    """One rank's part of the batch of each step that is still to come, as (input, target).

    Parts may differ in size by one, for which `engine.prepare_loader` weighs the losses.
    """
    if recipe.batch_size < ranks:
        raise ConfigError(
            f"batch_size={recipe.batch_size} is the batch of all {ranks} ranks together, and leaves some "
            f"without a sample. Make it at least {ranks}."
        )
    stream = _Stream(data, recipe.seed, recipe.steps * recipe.batch_size)
    share = _Share(stream, rank, ranks, recipe.batch_size, steps_done)
    return DataLoader(
        stream, len(share.part), sampler=share, num_workers=recipe.workers, worker_init_fn=_set_up_worker
    )


def _set_up_worker(worker: int) -> None:
    _keep_quiet_when_the_rank_hangs_up()
    _outlive_sigterm()


def _keep_quiet_when_the_rank_hangs_up() -> None:
    """A rank that is stopped while it takes a batch leaves a thread of its worker with a dead connection.

    That thread reports through `sys.excepthook`. An error of the dataset travels to the rank instead.
    """
    report = sys.excepthook

    def report_others(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if not isinstance(error, ConnectionError | EOFError):
            report(kind, error, trace)

    sys.excepthook = report_others


def _outlive_sigterm() -> None:
    """torchrun and SLURM signal loader workers too, whose death would fail the rank before it has saved."""
    if sys.platform != "linux":
        return
    rank = os.getppid()

    def obey_only_the_rank() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != rank:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=obey_only_the_rank, daemon=True).start()


class _Stream(Dataset[Any]):
    """Shuffled epochs without a gap between them, so that every batch is full and a step says where it is."""

    def __init__(self, data: Sequence[Any], seed: int, length: int) -> None:
        self._data, self._seed, self._length = data, seed, length
        self._epoch, self._order = -1, numpy.empty(0, dtype=int)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, position: int) -> Any:
        epoch, offset = divmod(position, len(self._data))
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = numpy.random.default_rng([self._seed, epoch]).permutation(len(self._data))
        seed_everything(self._seed, 2, position)  # a random augmentation is the same on any rank
        return self._data[int(self._order[offset])]


class _Share(DistributedSampler[int]):
    """By this base class, engines and hosts know not to shard the loader again."""

    def __init__(self, stream: _Stream, rank: int, ranks: int, batch_size: int, steps_done: int) -> None:
        super().__init__(stream, ranks, rank, shuffle=False)
        self.part = range(batch_size * rank // ranks, batch_size * (rank + 1) // ranks)
        self._starts = range(steps_done * batch_size, len(stream), batch_size)

    def __len__(self) -> int:
        return len(self._starts) * len(self.part)

    def __iter__(self) -> Iterator[int]:
        return (start + offset for start in self._starts for offset in self.part)
