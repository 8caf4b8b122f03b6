"""The loader that `prepare_loader` returns."""

import dataclasses
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any, cast

from shardwise.engines.batch import Batches, Epoch, Share
from shardwise.engines.data import ownership, samplers
from shardwise.engines.data.indexed import IndexedReader
from shardwise.engines.data.samplers import Position, Round
from shardwise.engines.data.streamed import StreamReader
from shardwise.engines.data.worker_memory import naming_full_shm
from shardwise.engines.errors import CheckpointError, ShardwiseError
from shardwise.engines.parallelism import Parallelism


@dataclasses.dataclass(eq=False)
class _Iteration:
    position: Position = dataclasses.field(default_factory=Position)
    epoch: Epoch = dataclasses.field(default_factory=Epoch)
    #: Handed out by this iteration, and whether that was from the epoch's start.
    batches: int = 0
    is_whole: bool = True

    @property
    def is_a_look(self) -> bool:
        """As in `next(iter(loader))`."""
        return self.batches <= 1 and not self.epoch.has_trained


class PreparedLoader:
    """Gives every rank the same number of batches, on its device. All ranks must iterate it together.

    A rank whose data has run out gets a filler, which `backward` and `gather_samples` leave out.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        shard: bool | None,
        parallelism: Parallelism,
        batches: Batches,
        to_device: bool,
    ) -> None:
        if not isinstance(loader, Iterable):
            raise ShardwiseError(
                f"prepare_loader takes a DataLoader or an iterable of batches, not {type(loader).__name__}."
            )
        if isinstance(loader, PreparedLoader):  # whose batches must not be dealt out again
            loader, shard = loader._loader, loader._reader.shard if shard is None else shard
        self._loader: Any = loader
        self._to_device = to_device
        self._parallelism, self._batches = parallelism, batches
        lengths = parallelism.world.lockstep.numbers("prepare_loader", ownership.length_of(loader))
        self._longest = int(max(lengths)[0])
        shard = ownership.needs_sharding(loader, parallelism) if shard is None else shard
        self._reader: IndexedReader | StreamReader
        if shard and samplers.is_indexed(loader):
            self._reader = IndexedReader(cast(Any, loader), parallelism, batches.noise)
        else:
            self._reader = StreamReader(loader, shard, parallelism, batches.noise)
        # Its length may be asked for before its first batch has told.
        self._looks_shared = shard is None and (
            self._longest < 0 or ownership.begin_alike(loader, parallelism)
        )
        #: The iteration whose position a checkpoint holds.
        self._current = _Iteration()
        #: A loaded position, and the iteration that has begun there.
        self._restored: dict[str, Any] | None = None
        self._resumed: _Iteration | None = None

    def __getattr__(self, name: str) -> Any:
        """The wrapped loader's `dataset`, `sampler`, `batch_size` and so on."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        if isinstance(self._reader, IndexedReader):
            return len(self._reader)
        if self._longest < 0:
            raise TypeError("This loader has no length.")
        is_shared = self._looks_shared if self._reader.shard is None else self._reader.shard
        return -(-self._longest // self._parallelism.data_size) if is_shared else self._longest

    def __iter__(self) -> Iterator[Any]:
        iteration, outer, exhausted = _Iteration(), self._current, False
        epoch, rank, batches = iteration.epoch, self._parallelism.data_rank, self._batches
        rounds, clock = self._rounds(iteration), self._parallelism.world.clock
        try:
            while True:
                with batches.watcher.switched(False), naming_full_shm(), clock.span("data"):
                    if (drawn := next(rounds, None)) is None:
                        break
                    batch, samples, rows = drawn
                    batch = self._parallelism.place_batch(batch) if self._to_device else batch
                iteration.batches += 1
                iteration.position.samples += sum(samples)
                self._current = iteration
                weight = samples[rank] * len(samples) / sum(samples) if any(samples) else 1.0
                share = Share(
                    weight, samples[rank] < rows[rank], rows[rank], epoch=epoch, index=iteration.batches
                )
                batches.drawn(share, batch)
                yield batch
                if self._resumed is iteration:
                    self._restored = self._resumed = None
                # Not in an evaluation, where a stateful loader's state would be copied for nothing.
                if not share.is_used and (epoch.has_trained or not share.is_for_evaluation):
                    share.position = self._state(iteration)
            exhausted = True
        finally:
            rounds.close()
            batches.ended(epoch)
            if exhausted:
                iteration.position = Position()
            is_nested = outer.batches and not outer.epoch.has_ended and not epoch.has_trained
            if self._current is iteration and (is_nested or (iteration.is_a_look and not exhausted)):
                self._current = outer

    def state_dict(self) -> dict[str, Any]:
        """The position in the epoch, counted in samples of all ranks. Needs no other rank.

        Rank 0's serves all ranks. Where each reads its own data, its own state also has its order and cursor.

        Returns:
            What `load_state_dict` takes.
        """
        if self._is_restored and self._current is not self._resumed:
            return dict(self._restored or {})
        return dict(self._current.epoch.position or self._state(self._current))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next iteration goes on with the rest of that epoch, or is the next epoch if none of it is left.

        A look at one batch, as by `next(iter(loader))`, does not move the position. If a wrapper had fetched ahead, it
        resumes after the last batch that was trained on, provided that was known by its tensors.

        Args:
            state: From `state_dict`, also on another number of ranks.

        Raises:
            CheckpointError: The position does not fit this loader. A stream tells that only when it is iterated.
        """
        state, reader = dict(state), self._reader
        if state["ranks"] not in (None, self._parallelism.data_size):
            if state["samples"] and not state.get("is_finished"):
                raise CheckpointError(
                    f"The loader was saved within an epoch of data that each of {state['ranks']} ranks read for "
                    f"itself, which {self._parallelism.data_size} ranks cannot continue. Load without the loader."
                )
            state |= {"samples": 0, "randomness": None, "loader": None, "ranks": None}
        elif state.get("rank") not in (None, self._parallelism.data_rank):  # another rank's cursor
            state |= {"loader": None}
        if reader.shard is None and state["samples"]:
            reader.shard = state["ranks"] is None
        if not (isinstance(reader, StreamReader) and reader.is_stateful):
            state |= {"loader": None}
        elif state.get("loader") is not None and not state["samples"]:
            reader.restore(state["loader"])
        generators = {"loader": state["generator"], "sampler": state.get("sampler_generator")}
        samplers.set_generator_states(self._loader, generators)
        self._restored, self._resumed = state if state["samples"] else None, None
        self._current = _Iteration()

    @property
    def _is_restored(self) -> bool:
        return self._restored is not None and (self._resumed is None or self._resumed.is_a_look)

    def _rounds(self, iteration: _Iteration) -> Generator[Round, None, None]:
        sampler = samplers.epoch_sampler(self._loader)
        epoch = 0 if sampler is None else sampler.epoch
        if self._restored is not None and self._is_restored:
            iteration.position, iteration.is_whole = Position.read(self._restored), False
            self._resumed = iteration
            if sampler is not None:
                sampler.set_epoch(iteration.position.sampler_epoch)
            yield from self._reader.read(iteration.position)
            if iteration.batches:
                return
            if sampler is not None:
                sampler.set_epoch(epoch)
        else:
            self._restored = None
        iteration.position, iteration.is_whole = Position(sampler_epoch=epoch), True
        yield from self._reader.read(iteration.position)
        self._restored = None

    def _state(self, iteration: _Iteration) -> dict[str, Any]:
        reader, parallelism = self._reader, self._parallelism
        is_own = reader.shard is False
        generators = samplers.generator_states(self._loader)
        return vars(iteration.position) | {
            "version": 2,
            "loader": reader.loader_state()
            if isinstance(reader, StreamReader) and iteration.batches
            else None,
            "is_finished": is_own and iteration.is_whole and iteration.batches == self._longest,
            "generator": generators.get("loader"),
            "sampler_generator": generators.get("sampler"),
            "ranks": parallelism.data_size if is_own else None,
            "rank": parallelism.data_rank if is_own else None,
        }
