"""Reads a loader batch by batch: one without indices, or one that is a rank's own share."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from shardwise.engines.batch.noise import Noise
from shardwise.engines.data import samplers
from shardwise.engines.data.fingerprints import fingerprint
from shardwise.engines.data.ownership import by_data_rank, note_own_shares
from shardwise.engines.data.samplers import Position, Round
from shardwise.engines.errors import CheckpointError, ShardwiseError
from shardwise.engines.modules.batches import aliased, count_samples, to_device
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.ranks import randomness

_ACTIVITY = "drawing a batch from a prepared loader"
_END = object()
_IS_RANK_ZEROS = "is_rank_zeros"
# A digest reads the whole batch, and streams that differ nearly always do so from the start.
_COMPARED_ROUNDS = 8


class _Counted(NamedTuple):
    batch: Any
    samples: int


class _CountingCollate:
    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate

    def __call__(self, samples: Any) -> Any:
        batch = self._collate(samples)
        return _Counted(batch, len(samples)) if isinstance(samples, list) else batch


class StreamReader:
    """Without indices, a rank that shares the stream must read the other ranks' batches too."""

    def __init__(self, loader: Any, shard: bool | None, parallelism: Parallelism, noise: Noise) -> None:
        self._loader: Any = loader
        self._noise = noise
        self._parallelism, self._lockstep = parallelism, parallelism.world.lockstep
        #: The first rank of each data rank.
        self._speakers = by_data_rank(parallelism, "prepare_loader", parallelism.world.rank)
        #: None until the ranks have compared their first batches.
        self.shard = shard
        self._rounds_to_compare = _COMPARED_ROUNDS if shard is None and parallelism.data_size > 1 else 0
        self.is_stateful = all(hasattr(loader, name) for name in ("state_dict", "load_state_dict"))
        self._counts = samplers.iterates_as_stock(loader) and self._loader.batch_sampler is not None
        if self._counts and self._loader.persistent_workers:  # they would go on counting for the user
            self._counts = not self.is_stateful
            if self._counts:
                self._loader = copy.copy(loader)
                vars(self._loader)["_iterator"] = None

    def loader_state(self) -> Any:
        """A copy, because a dataset may go on changing what it returned."""
        if not self.is_stateful:
            return None
        cursor = copy.deepcopy(self._loader.state_dict())
        return {"cursor": cursor, "generators": samplers.generator_states(self._loader)}

    def restore(self, state: Any) -> None:
        self._loader.load_state_dict(copy.deepcopy(state["cursor"]))
        # torchdata applies a state when it is next asked for one, and leaves its generators a draw behind.
        with self._counting(), randomness.replaying(randomness.capture(only_torch=True)):
            self._loader.state_dict()
        samplers.set_generator_states(self._loader, state["generators"])

    def read(self, position: Position) -> Iterator[Round]:
        """The rounds from `position` on."""
        skip, replay = position.samples, position.randomness
        if position.loader is not None:
            self.restore(position.loader)
            skip, replay = 0, None
        position.randomness = position.randomness or self._starting_randomness()
        # A DataLoader draws a seed when it starts, which the run that is being continued drew long ago.
        resumed = randomness.capture(only_torch=True) if position.samples else {}
        with samplers.replaying(self._loader, replay or resumed):
            position.has_ended &= position.loader is not None
            batches = iter(()) if position.has_ended else self._start(position)
            if position.randomness.get(_IS_RANK_ZEROS):
                batches = self._on_private_randomness(batches, position.randomness)
            first = list(itertools.islice(batches, 1))
            batches = itertools.chain(first, batches)
            if self.shard is None:
                self.shard = self._decide(first)
            rounds = self._rounds(batches)
            while skip > 0 and (skipped := self._skip(batches if self.shard else rounds)) is not None:
                skip -= skipped
        if skip < 0:
            raise CheckpointError(
                "The saved position lies inside a batch of this loader, which has no indices to start from. "
                "Resume with the batch size that it was saved with, or load without the loader."
            )
        yield from rounds

    def _starting_randomness(self) -> dict[str, Any]:
        """Ranks that deal out one stream must shuffle it alike, however they were seeded."""
        state = samplers.capture_randomness(self._loader)
        is_dealt_out = self.shard and self._parallelism.data_size > 1
        if not is_dealt_out or self._lockstep.same(_ACTIVITY, fingerprint(state)):
            return state
        state = self._lockstep.broadcast(_ACTIVITY, state)
        samplers.set_generator_states(self._loader, state)
        return state | {_IS_RANK_ZEROS: True}

    def _on_private_randomness(
        self, batches: Iterator[_Counted], state: dict[str, Any]
    ) -> Iterator[_Counted]:
        for count in itertools.count():
            with randomness.replaying(state):
                batch, state = next(batches, None), randomness.capture()
            if not count and self._parallelism.world.rank == 0:  # so that the next epoch starts from another
                randomness.restore(state)
            if batch is None:
                return
            yield batch

    @contextlib.contextmanager
    def _counting(self) -> Iterator[None]:
        """An iterator that is made inside says how many samples each batch was collated from."""
        if not self._counts:
            yield
            return
        collate = self._loader.collate_fn
        self._loader.collate_fn = _CountingCollate(collate)
        try:
            yield
        finally:
            self._loader.collate_fn = collate

    def _own_noise(self) -> contextlib.AbstractContextManager[None]:
        """Ranks that deal out one stream have each sample's draws from one sequence anyway."""
        return self._noise.apart(all_generators=True) if self.shard is False else contextlib.nullcontext()

    def _start(self, position: Position) -> Iterator[_Counted]:
        with self._counting(), self._own_noise():
            batches = iter(self._loader)

        def fetch() -> Any:
            with self._own_noise():
                return next(batches, _END)

        # Not `for`, which would ask the iterator for a new one, and some then start over.
        one: Any
        while (one := fetch()) is not _END:
            is_counted = isinstance(one, _Counted)
            batch = one.batch if is_counted else one
            yield one if is_counted and position.counts_samples else _Counted(batch, count_samples(batch))
        position.has_ended = True

    def _skip(self, source: Iterator[_Counted] | Iterator[Round]) -> int | None:
        one = next(source, None)
        return None if one is None else one.samples if isinstance(one, _Counted) else sum(one.samples)

    def _decide(self, first: list[_Counted]) -> bool:
        if self._parallelism.data_size == 1:
            return True
        marks = self._compare(first)
        if set(marks) == {None}:
            raise ShardwiseError(
                f"This loader's batches ({type(first[0].batch).__name__}) cannot be compared between ranks. Pass "
                "shard=True to prepare_loader if all ranks read the same, or shard=False if each reads its own."
            )
        if len(set(marks)) > 1:
            note_own_shares("first batches")
        return len(set(marks)) == 1

    def _compare(self, drawn: list[_Counted]) -> list[bytes | None]:
        return by_data_rank(self._parallelism, _ACTIVITY, fingerprint([one.batch for one in drawn]))

    def _rounds(self, batches: Iterator[_Counted]) -> Iterator[Round]:
        rank = self._parallelism.data_rank
        stride, offset = (self._parallelism.data_size, rank) if self.shard else (1, 0)
        filler: list[_Counted] = []
        while True:
            drawn = list(itertools.islice(batches, stride))
            if self.shard and self._rounds_to_compare:
                self._rounds_to_compare -= 1
                self._require_the_same(drawn)
            own = drawn[offset : offset + 1]
            filler = own or drawn[:1] or filler
            told = self._lockstep.numbers(_ACTIVITY, len(own), filler[0].samples if filler else -1)
            if not any(has_own for has_own, _ in told):
                return
            ranks = [told[speaker] for speaker in self._speakers]
            samples = [int(has_own and count) for has_own, count in ranks]
            rows = [int(count) for _, count in ranks]
            if min(rows) < 0:  # a rank with no data at all
                source = next(at for at, row in enumerate(told) if row[1] >= 0)
                lent = self._lockstep.broadcast(_ACTIVITY, to_device(filler, torch.device("cpu")), source)
                filler, rows = filler or lent, [lent[0].samples if count < 0 else count for count in rows]
            # A weight goes with the tensor, and a stream may give one twice.
            yield Round(aliased(filler[0].batch), samples, rows)

    def _require_the_same(self, drawn: list[_Counted]) -> None:
        if len(set(self._compare(drawn))) > 1:
            raise ShardwiseError(
                "The ranks' loaders began with the same batch and now differ. Pass shard=False to prepare_loader "
                "if each reads its own data, or shard=True if all read the same and only augment it differently."
            )
