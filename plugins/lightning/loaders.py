"""Gives each rank its share of the Trainer's loaders, and its own position in them when a run resumes."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from shardwise.engines import Engine, compat
from shardwise.engines.data.fingerprints import fingerprint
from shardwise.engines.data.loader import PreparedLoader
from shardwise.engines.errors import CheckpointError
from shardwise.plugins.common.agreement import by_data_rank
from shardwise.plugins.common.overrides import Overrides
from shardwise.plugins.lightning import internals
from shardwise.plugins.lightning.adapter import TrainerBase
from shardwise.plugins.lightning.batches import without_repeats
from shardwise.plugins.lightning.samplers import RankZerosOrder, sampler_of
from shardwise.plugins.lightning.streams import StatefulStream, Stream, is_stateful

#: The checkpoint's entry for what differs between ranks. Lightning's own entries hold rank 0's.
_POSITIONS = "shardwise_positions"


class SharedLoaders(TrainerBase):
    """The data side of the Trainer's strategy."""

    #: Whether a loader of this run gives ranks batches of different sizes.
    _ragged = False

    def _start_run(self, overrides: Overrides) -> None:
        super()._start_run(overrides)
        trainer = self._trainer
        #: For each training loader, what the checkpoint that is being resumed knows of its order.
        self._saved_orders: list[Any] = []
        self._started_for_epoch = trainer.current_epoch
        if self.world_size == 1:  # Lightning would shuffle a lone rank's ordered loader
            internals.ADDS_SAMPLER.set(overrides, trainer, False)
            return
        load = internals.LOAD_POSITIONS.of(trainer)
        internals.LOAD_POSITIONS.around(overrides, trainer, lambda load: None)
        internals.EPOCH_START.around(overrides, trainer, lambda *call: self._start_epoch(load, *call))

    def process_dataloader(self, dataloader: object) -> object:
        trainer = self._trainer
        if self._overrides is None or isinstance(dataloader, PreparedLoader | Stream):
            return dataloader
        if trainer.training and self.world_size > 1:  # Lightning starts to iterate before it tells the epoch
            self._started_for_epoch = trainer.current_epoch
            if callable(set_epoch := getattr(sampler_of(dataloader), "set_epoch", None)):
                set_epoch(trainer.current_epoch)
        if not internals.ADDS_SAMPLER.of(trainer):
            return dataloader
        if not isinstance(dataloader, DataLoader) or isinstance(dataloader.dataset, IterableDataset):
            kind = StatefulStream if trainer.training and is_stateful(dataloader) else Stream
            stream = kind(dataloader, self.engine, fills=not trainer.predicting, ahead=self._fetched_ahead)
            self._ragged |= stream.is_shared
            return stream
        is_resumable = trainer.training and is_stateful(dataloader) and not trainer.overfit_batches
        order = RankZerosOrder.install(
            dataloader, self.engine, is_training=trainer.training, is_resumable=is_resumable
        )
        if order is not None:
            order.set_epoch(trainer.current_epoch)
            order.draw(trainer.current_epoch)
        if trainer.predicting:
            return dataloader
        if trainer.training:
            processed = without_repeats(dataloader, regroup=False, enabled=lambda: self._can_weigh(processed))
        else:
            processed = without_repeats(dataloader, regroup=True)
        self._ragged |= processed is not dataloader
        return processed

    def on_train_start(self) -> None:
        #: The batches that the first epoch had run when its checkpoint was saved. None once it has begun.
        self._resumes_after: int | None = internals.BATCH_PROGRESS.of(self._trainer).current.ready

    def _start_epoch(self, load: Callable[[], None], proceed: Callable[[Any], None], fetcher: Any) -> None:
        """Only now is it known which epoch a resumed run goes on with, so its loaders start over here."""
        trainer, (resumes_after, self._resumes_after) = self._trainer, (self._resumes_after, None)
        orders = list(map(RankZerosOrder.of, self._training_loaders()))
        for order, saved in zip(orders, self._saved_orders, strict=False):
            if order is not None and saved is not None:
                order.restore(saved)
        self._saved_orders = []
        for order in orders:
            if order is not None:
                order.draw(trainer.current_epoch)
        if resumes_after is not None:
            starts_over = self._started_for_epoch != trainer.current_epoch
            if trainer.fit_loop.restarting and internals.SAVED_POSITIONS.of(trainer):
                load()
                iter(fetcher)
                # A position at the end of one epoch would leave nothing of the next.
                starts_over = resumes_after > internals.BATCH_PROGRESS.of(trainer).current.ready == 0
            if starts_over:
                iter(fetcher)
        proceed(fetcher)

    def _with_positions(self, engine: Engine, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """All ranks must call. Adds every rank's state of its loaders and its datamodule."""
        fit_loop = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
        own = {"loaders": fit_loop.get("combined_loader"), "datamodule": checkpoint.get(self._datamodule_key)}
        ranks = by_data_rank(engine, own, label="saving the loaders' positions")
        orders = [
            None if order is None else order.state()
            for order in map(RankZerosOrder.of, self._training_loaders())
        ]
        if len(set(map(fingerprint, ranks))) == 1 and not any(orders):
            return checkpoint
        own_streams = any(
            isinstance(one, StatefulStream) and not one.is_shared for one in self._training_streams()
        )
        return checkpoint | {_POSITIONS: {"ranks": ranks, "orders": orders, "own_streams": own_streams}}

    def _take_own_position(self, checkpoint: dict[str, Any]) -> None:
        if self._overrides is None or self._trainer.state.fn != "fit" or _POSITIONS not in checkpoint:
            return
        positions, fit_loop = checkpoint[_POSITIONS], checkpoint["loops"]["fit_loop"]
        ranks, self._saved_orders = positions["ranks"], positions["orders"]
        if len(ranks) == self.engine.data_world_size:
            own = ranks[self.engine.data_rank]
            fit_loop["state_dict"]["combined_loader"] = own["loaders"] or []
            if own["datamodule"] is not None and self._datamodule_key in checkpoint:
                checkpoint[self._datamodule_key] = own["datamodule"]
        elif positions["own_streams"]:
            progress = fit_loop["epoch_loop.batch_progress"]
            if progress["current"]["ready"] and not progress["is_last_batch"]:
                raise CheckpointError(
                    f"It was saved within an epoch of streams that each of {len(ranks)} ranks read for itself, "
                    f"which {self.engine.data_world_size} cannot continue. Resume on {len(ranks)} ranks, or from "
                    "the end of an epoch."
                )
            fit_loop["state_dict"]["combined_loader"] = []

    @property
    def _datamodule_key(self) -> str:
        return type(self._trainer.datamodule).__qualname__

    def _training_loaders(self) -> list[Any]:
        loaders = internals.TRAINING_LOADERS.of(self._trainer)
        return [] if loaders is None else loaders.flattened

    def _training_streams(self) -> list[Stream]:
        return [loader for loader in self._training_loaders() if isinstance(loader, Stream)]

    def _fetched_ahead(self) -> int:
        return len(internals.fetched_ahead(internals.TRAINING_FETCHER.of(self._trainer)))

    def _can_weigh(self, loader: Any) -> bool:
        """One weight fits only a loss over one loader's batch, and BatchNorm cannot train on one sample."""
        normalises = any(isinstance(module, compat.BatchNorm) for module in self._trainer.model.modules())
        return self._trainer.train_dataloader is loader and not (
            normalises and loader.batch_sampler.leaves_one
        )
