"""Loaders that Lightning gives no sampler: streams, lists and any other iterable of batches.

`prepare_loader` does not fit here. Lightning's hooks must get batches before they move to the device, its
checkpoints hold the loader's own state, and a rank may read a stream alone, so iterating sends no message.
"""

import collections
import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from shardwise.engines import Engine
from shardwise.engines.data.fingerprints import fingerprint
from shardwise.engines.data.ownership import length_of
from shardwise.engines.modules.batches import count_samples
from shardwise.engines.ranks import randomness
from shardwise.plugins.common.agreement import by_data_rank
from shardwise.plugins.lightning import internals

_PROBED_BATCHES = 2
# A digest reads the whole batch, and streams that differ nearly always do so from the start.
_COMPARED_ROUNDS = 8


class Drawn(NamedTuple):
    """What is known of a batch that was handed out."""

    #: 0 for a filler. None if the batch's shape does not tell.
    samples: int | None = None
    #: Equal on all ranks, if they still read one stream.
    mark: bytes | None = None
    #: The loader's state after it.
    state: Any = None


def is_stateful(loader: object) -> bool:
    return all(callable(getattr(loader, name, None)) for name in ("state_dict", "load_state_dict"))


class Stream:
    """Deals a loader's batches out if all ranks have the same, and passes them on if each has its own.

    All ranks must make it together. Where the batches do not go round, a rank gets a filler if `fills`.
    `ahead` gives the number of batches that Lightning has drawn and not yet run.
    """

    def __init__(self, loader: Any, engine: Engine, *, fills: bool, ahead: Callable[[], int]) -> None:
        self._loader, self._fills, self._ahead = loader, fills, ahead
        self._rank, self._ranks = engine.data_rank, engine.data_world_size
        #: A stream that shuffles must do so alike on all ranks, however they are seeded.
        self._randomness: Any = engine.broadcast(randomness.capture(), label="comparing the ranks' streams")
        #: The index of this iteration's filler.
        self.filler_at: int | None = None
        with self._shared_randomness():
            self._recent = collections.deque([Drawn(state=self._state())], maxlen=2)
        source = self._start()
        first = list(itertools.islice(source, _PROBED_BATCHES))
        own = length_of(loader), fingerprint([batch for batch, _ in first])
        marks = set(by_data_rank(engine, own, label="comparing the ranks' streams"))
        self.is_shared = self._ranks == 1 or (len(marks) == 1 and own[1] is not None)
        #: Whether a batch's first dimension is known to be its samples, which it is not if time comes first.
        self._counts = self.is_shared
        if first and (batch_size := getattr(loader, "batch_size", None)) is not None:
            self._counts = count_samples(first[0][0]) == batch_size
        #: The first iteration goes on from the probe, because a stream may give each batch only once.
        self._probed: Iterator[tuple[Any, Any]] | None = itertools.chain(first, source)
        if not self.is_shared:
            self._randomness = None
            if getattr(loader, "num_workers", 0):  # they read copies, and are yet to get this rank's seeds
                self._probed = None
                internals.forget_workers(loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "worker_init_fn":
            super().__setattr__(name, value)
        elif not self.is_shared:  # Lightning's, which seeds each rank's workers apart
            self._loader.worker_init_fn = value

    def __len__(self) -> int:
        length = len(self._loader)
        return len(range(0 if self._fills else self._rank, length, self._ranks)) if self.is_shared else length

    def __iter__(self) -> Iterator[Any]:
        source, self._probed, self.filler_at = self._probed, None, None
        if source is None:
            source = self._start()
            self._recent.append(Drawn(state=self._state()))
        return self._rounds(source)

    @property
    def current(self) -> Drawn:
        """The batch that Lightning is running, or ran last."""
        return self._recent[max(len(self._recent) - 1 - self._ahead(), 0)]

    def _rounds(self, source: Iterator[tuple[Any, Any]]) -> Iterator[Any]:
        stride, offset = (self._ranks, self._rank) if self.is_shared else (1, 0)
        for index in itertools.count():
            drawn = list(itertools.islice(source, stride))
            is_filler = offset >= len(drawn)
            if not drawn or (is_filler and not self._fills):
                return
            batch = drawn[0 if is_filler else offset][0]
            samples = 0 if is_filler else count_samples(batch) if self._counts else None
            mark = fingerprint(drawn[0][0]) if stride > 1 and index < _COMPARED_ROUNDS else None
            self._recent.append(Drawn(samples, mark, drawn[-1][1]))
            self.filler_at = index if is_filler else None
            yield batch

    def _start(self) -> Iterator[tuple[Any, Any]]:
        """Each batch, with the loader's state after it. A state that was loaded takes effect at once."""
        with self._shared_randomness():
            batches, end = iter(self._loader), object()

        def draw() -> Any:
            with self._shared_randomness():
                return next(batches, end)

        going = itertools.takewhile(lambda batch: batch is not end, (draw() for _ in itertools.count()))
        return ((batch, self._state()) for batch in going)

    @contextlib.contextmanager
    def _shared_randomness(self) -> Iterator[None]:
        if self._randomness is None:
            yield
            return
        with randomness.replaying(self._randomness):
            yield
            self._randomness = randomness.capture()

    def _state(self) -> Any:
        return None


class StatefulStream(Stream):
    """Its state is that after the last batch that was trained on, where Lightning's is a batch ahead."""

    def state_dict(self) -> Any:
        return self.current.state

    def load_state_dict(self, state: Any) -> None:
        self._probed = None
        self._loader.load_state_dict(state)

    def _state(self) -> Any:
        """A copy, because a dataset may go on changing what it returned."""
        return copy.deepcopy(self._loader.state_dict())
