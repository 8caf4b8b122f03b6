"""Sends the Trainer's loaders through the engine's, and keeps each rank's position in them for a resume."""

from collections.abc import Callable, Iterator, Sized
from typing import Any, cast

import numpy
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from shardwise.engines import Engine
from shardwise.engines.errors import CheckpointError, ShardwiseError
from shardwise.engines.hosting import PreparedLoader, is_stock, randomness
from shardwise.plugins.common.agreement import by_data_rank
from shardwise.plugins.common.overrides import Overrides
from shardwise.plugins.lightning import internals
from shardwise.plugins.lightning.adapter import TrainerBase

#: The checkpoint's entry for what differs between ranks. Lightning's own entries hold rank 0's.
_POSITIONS = "shardwise_positions"
_ARRAY = "shardwise_array"


class SharedLoader:
    """Lightning's loop gets this rank's batches. Other code, which may run on one rank, gets the given loader's."""

    def __init__(self, given: Any, prepared: PreparedLoader) -> None:
        vars(self).update(given=given, prepared=prepared)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "given":
            raise AttributeError(name)
        return getattr(self.given, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning's seeds each rank's workers apart, and ranks that deal out one stream must shuffle it alike.
        if name != "worker_init_fn" or has_indices(self.given):
            setattr(self.given, name, value)

    def __len__(self) -> int:
        return len(self.prepared)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.prepared if internals.is_called_by_the_loop() else self.given)

    def state_dict(self) -> dict[str, Any]:
        return self.prepared.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.prepared.load_state_dict(state)


def has_indices(loader: object) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def sampler_of(loader: Any) -> Any:
    return getattr(getattr(loader, "batch_sampler", None), "sampler", getattr(loader, "sampler", None))


def prepared_loader(engine: Engine, loader: Any, shard: bool | None = None) -> PreparedLoader:
    """Where the engine asks whose data a loader with indices holds, `use_distributed_sampler` has answered."""
    try:
        return engine.prepare_loader(loader, shard=shard, to_device=False)
    except ShardwiseError as error:
        if not (has_indices(loader) and "shard=True" in str(error)):
            raise
        return engine.prepare_loader(loader, shard=True, to_device=False)


def _packed(value: Any) -> Any:
    """Lightning loads with `weights_only`, which refuses the arrays in NumPy's random state."""
    if isinstance(value, numpy.ndarray):
        return {_ARRAY: str(value.dtype), "values": value.tolist()}
    return _mapped(_packed, value)


def _unpacked(value: Any) -> Any:
    if isinstance(value, dict) and _ARRAY in value:
        return numpy.array(value["values"], value[_ARRAY])
    return _mapped(_unpacked, value)


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is dict:
        return {key: function(entry) for key, entry in value.items()}
    return type(value)(map(function, value)) if type(value) in (list, tuple) else value


class SharedLoaders(TrainerBase):
    """The data side of the Trainer's strategy."""

    def _start_run(self, overrides: Overrides) -> None:
        super()._start_run(overrides)
        trainer = self._trainer
        self._deals_out = internals.ADDS_SAMPLER.of(trainer)
        #: This rank's entry of the checkpoint that is being resumed, until the first epoch starts.
        self._resumed: dict[str, Any] = {}
        # Lightning's sampler for `predict` repeats nothing, and a BasePredictionWriter needs its indices.
        if self.world_size == 1 or trainer.state.fn != "predict":
            internals.ADDS_SAMPLER.set(overrides, trainer, False)
        if self.world_size > 1:
            internals.LOAD_POSITIONS.around(overrides, trainer, lambda load: None)
            internals.EPOCH_START.around(overrides, trainer, self._start_epoch)

    def process_dataloader(self, dataloader: Any) -> object:
        given, trainer = (
            dataloader.given if isinstance(dataloader, SharedLoader) else dataloader,
            self._trainer,
        )
        is_left_alone = trainer.predicting and (has_indices(given) or not self._deals_out)
        if self._overrides is None or self.world_size == 1:
            return given
        if is_left_alone:
            if type(wrapper := sampler_of(given)).__name__ == "UnrepeatedDistributedSamplerWrapper":
                # Each rank takes its turns of the order that it draws, which must therefore be the same.
                order = self.engine.broadcast(list(internals.WRAPPED_SAMPLER.of(wrapper)))
                internals.WRAPPED_SAMPLER.set(self._overrides, wrapper, order)
            return given
        if isinstance(given, PreparedLoader):
            return SharedLoader(given, given)
        sampler: Any = sampler_of(given)
        if trainer.training and callable(set_epoch := getattr(sampler, "set_epoch", None)):
            set_epoch(trainer.current_epoch)  # Lightning starts to iterate before it tells the epoch
        if type(sampler) is DistributedSampler and not is_stock(
            getattr(given, "batch_sampler", None), BatchSampler
        ):
            # The engine cannot take repeats out of custom batches, but needs none to keep the ranks in step.
            total = min(sampler.total_size, len(cast(Sized, sampler.dataset)))
            self._overrides.set(sampler, "total_size", total)
            self._overrides.set(sampler, "num_samples", len(range(sampler.rank, total, sampler.num_replicas)))
        shard = None if self._deals_out or isinstance(sampler, DistributedSampler) else False
        return SharedLoader(given, prepared_loader(self.engine, given, shard))

    def _start_epoch(self, proceed: Callable[[Any], None], fetcher: Any) -> None:
        """Only now is it known whether a resumed run goes on within an epoch."""
        trainer, resumed, self._resumed = self._trainer, self._resumed, {}
        states, loaders = (
            internals.SAVED_POSITIONS.of(trainer),
            internals.TRAINING_LOADERS.of(trainer).flattened,
        )
        internals.SAVED_POSITIONS.put(trainer, [])
        if states and trainer.state.fn == "fit":
            done = internals.BATCH_PROGRESS.of(trainer).current.ready
            if (
                "randomness" not in resumed
            ):  # Lightning's own entry, with a state for each loader that has one
                loaders = [one for one in loaders if hasattr(one.given, "load_state_dict")]
            if len(loaders) != len(states):
                raise CheckpointError(
                    f"It has the positions of {len(states)} training loaders, not {len(loaders)}."
                )
            for loader, state in zip(loaders, states, strict=True):
                if "randomness" in resumed or isinstance(loader.given, PreparedLoader):
                    # An epoch may have ended early, by limit_train_batches. A stream's own cursor still counts.
                    loader.load_state_dict(state if done or state.get("loader") else state | {"samples": 0})
                elif done:
                    self._go_on_from_own_state(loader, state, done)
            randomness.restore(resumed.get("randomness") or {})
            iter(fetcher)  # which has drawn ahead from a loader without a length
        proceed(fetcher)

    def _go_on_from_own_state(self, loader: SharedLoader, state: Any, batches: int) -> None:
        """That of a loader with indices counts them in the order of Lightning's sampler, so only its count is used."""
        if has_indices(loader.given) and loader.batch_size:
            samples = batches * loader.batch_size * self.engine.data_world_size
            loader.load_state_dict(
                loader.state_dict() | {"samples": samples, "sampler_epoch": self._trainer.current_epoch}
            )
        else:
            loader.given.load_state_dict(state)

    def _with_positions(self, engine: Engine, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """All ranks must call. The positions leave Lightning's own entry, where one device would refuse them."""
        if engine.world_size == 1:
            return checkpoint
        fit_loop = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
        own = {
            "loaders": fit_loop.pop("combined_loader", None),
            "datamodule": checkpoint.get(self._datamodule_key),
        }
        if own["loaders"] is None and own["datamodule"] is None:
            return checkpoint
        ranks = by_data_rank(
            engine, own | {"randomness": randomness.capture()}, label="saving the loaders' positions"
        )
        return checkpoint | {_POSITIONS: {"ranks": _packed(ranks)}}

    def _take_own_position(self, checkpoint: dict[str, Any]) -> None:
        if self._overrides is None or self._trainer.state.fn != "fit" or _POSITIONS not in checkpoint:
            return
        positions, fit_loop = checkpoint[_POSITIONS], checkpoint["loops"]["fit_loop"]
        ranks, progress = _unpacked(positions["ranks"]), fit_loop["epoch_loop.batch_progress"]
        if len(ranks) == self.engine.data_world_size:
            own = ranks[self.engine.data_rank]
            if own["datamodule"] is not None and self._datamodule_key in checkpoint:
                checkpoint[self._datamodule_key] = own["datamodule"]
        elif positions.get(
            "own_streams", any(one.get("ranks") for one in ranks[0]["loaders"] or () if isinstance(one, dict))
        ):
            if progress["current"]["ready"] and not progress["is_last_batch"]:
                raise CheckpointError(
                    f"It was saved within an epoch of streams that each of {len(ranks)} ranks read for itself, "
                    f"which {self.engine.data_world_size} cannot continue. Resume on {len(ranks)} ranks, or from "
                    "the end of an epoch."
                )
            own = {"loaders": None}
        else:
            own = ranks[0] | ({"randomness": None} if "randomness" in ranks[0] else {})
        if self.world_size > 1 or "randomness" not in own:
            fit_loop["state_dict"]["combined_loader"], self._resumed = own["loaders"] or [], own

    @property
    def _datamodule_key(self) -> str:
        return type(self._trainer.datamodule).__qualname__
