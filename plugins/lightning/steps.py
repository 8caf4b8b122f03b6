"""Keeps the ranks' loops in step over data that does not divide among them."""

import collections
import contextlib
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from shardwise.engines.data.loader import PreparedLoader
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.modules.batches import tensors_in
from shardwise.plugins.common.agreement import any_rank, by_data_rank
from shardwise.plugins.common.overrides import Overrides
from shardwise.plugins.lightning import internals
from shardwise.plugins.lightning.batches import (
    padded_to_longest,
    uncounted,
    unrepeated_batches,
)
from shardwise.plugins.lightning.decisions import Decisions
from shardwise.plugins.lightning.loaders import SharedLoaders
from shardwise.plugins.lightning.streams import Stream, is_stateful


class EvenSteps(SharedLoaders):
    """The steps of the Trainer's strategy."""

    _ends_epoch = False
    _weight = 1.0
    #: None outside a run, and for a lone rank.
    _decisions: Decisions | None = None

    def _start_run(self, overrides: Overrides) -> None:
        super()._start_run(overrides)
        overrides.callback(vars(self).update, _weight=1.0, _ends_epoch=False)
        overrides.set(self, "_raw_batch", None)
        if self.world_size > 1:
            for seam in (internals.AUTOMATIC_STEP, internals.MANUAL_STEP):
                seam.around(overrides, self._trainer, self._on_own_batch)
            decisions = Decisions(self.engine, self._trainer, self._host, overrides, self._batch_weight)
            overrides.set(self, "_decisions", decisions)

    def note_batch(self, batch: Any) -> None:
        if self._overrides is not None:
            self._raw_batch = batch

    def _using_batch(self, loader: object) -> contextlib.AbstractContextManager[None]:
        """Lightning may fetch ahead of a prepared loader's batch, and copy it, so the engine is told which it is."""
        is_known = isinstance(loader, PreparedLoader) and tensors_in(self._raw_batch)
        return self.engine.use_batch(self._raw_batch) if is_known else contextlib.nullcontext()

    def _on_own_batch(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.engine.use_batch(self._raw_batch, weight=None if self._weight == 1 else self._weight):
            return step(*args, **kwargs)

    def _batch_weight(self) -> float:
        return self.engine.batch_weight if self._weight == 1 else self._weight

    def _meet_decisions(self) -> None:
        if self._decisions is not None:
            self._decisions.meet()

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        is_of_all = not self._is_alone and group in (None, dist.group.WORLD)
        if not (is_of_all and self._ragged and (self._ends_epoch or not self._trainer.training)):
            return super().all_gather(tensor, group, sync_grads)
        with self._connected() as engine:
            return super().all_gather(padded_to_longest(tensor, engine), group, sync_grads)

    def on_train_start(self) -> None:
        super().on_train_start()
        self._epoch, self._drawn = -1, 0
        counts = self.engine.all_gather_object(self._trainer.num_training_batches, label="starting to train")
        if len(set(counts)) > 1:
            raise ShardwiseError(
                f"The ranks have {', '.join(f'{count:g}' for count in counts)} training batches, and all "
                "must step together. Set limit_train_batches to the smallest, or return "
                "self.trainer.strategy.engine.prepare_loader(loader, shard=False) from train_dataloader()."
            )
        self._meet_decisions()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        trainer, loader = self._trainer, self._trainer.train_dataloader
        # After resuming within an epoch, batch_idx goes on, while a loader without state starts again.
        restarted = self._drawn + 1 if self._epoch == trainer.current_epoch else 1
        self._drawn, self._epoch = batch_idx + 1 if is_stateful(loader) else restarted, trainer.current_epoch
        batches = None if isinstance(loader, Stream) else getattr(loader, "batch_sampler", None)
        self._ends_epoch = self._ragged and batches is not None and self._drawn == len(batches)
        unrepeated = unrepeated_batches(loader) if self._ends_epoch else None
        self._weight = 1.0 if unrepeated is None else unrepeated.last_weight
        streams = self._training_streams()
        if self.world_size > 1 and (streams or internals.TRAINING_FETCHER.of(trainer).length is None):
            self._compare_streams(streams)

    def _compare_streams(self, streams: list[Stream]) -> None:
        trainer = self._trainer
        progress, loader = internals.BATCH_PROGRESS.of(trainer), trainer.train_dataloader
        has_batch = internals.draws_for_the_step(internals.TRAINING_FETCHER.of(trainer))
        samples = loader.current.samples if has_batch and isinstance(loader, Stream) else None
        own = progress.is_last_batch, samples, tuple(one.current.mark for one in streams if has_batch)
        ends, sizes, marks = zip(*by_data_rank(self.engine, own, label="drawing a batch"), strict=True)
        if len(set(marks)) > 1:
            raise ShardwiseError(
                "The ranks' streams began with the same batches, which were therefore dealt out, and now differ. "
                "If each rank reads its own data, pass use_distributed_sampler=False to the Trainer."
            )
        if any(ends) and not progress.is_last_batch:
            progress.is_last_batch = True
            warnings.warn(
                "Another rank's data ran out, which ends the epoch. The rest is skipped.", stacklevel=1
            )
        sizes = tuple(size != 0 for size in sizes) if None in sizes else sizes
        self._weight = sizes[self.engine.data_rank] * len(sizes) / sum(sizes) if any(sizes) else 1.0
        self._ends_epoch = len(set(sizes)) > 1

    def on_validation_start(self) -> None:
        self._steps: collections.Counter[int] = collections.Counter()
        own = tuple(internals.ACTIVE_LOOP.of(self._trainer).max_batches)
        counts = self.engine.all_gather_object(own, label="starting to evaluate")
        is_uneven = len(set(counts)) > 1 or math.inf in own
        self._may_run_out = self._shards_weights and self.world_size > 1 and is_uneven

    on_test_start = on_predict_start = on_validation_start

    def on_validation_end(self) -> None:
        self._meet_decisions()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        # A manual step runs backward and the optimizer, neither of which can happen inside a forward.
        is_automatic = self._trainer.lightning_module.automatic_optimization
        with self._uncounted() if not self._batch_weight() else contextlib.nullcontext():
            if not is_automatic:
                return super().training_step(*args, **kwargs)
            return self._as_forward(super().training_step, *args, **kwargs)

    def _as_forward(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run the step inside the module's forward hooks, which gather the weights outside its blocks."""
        if not self._shards_weights:
            return step(*args, **kwargs)
        module = self._trainer.lightning_module
        own = {"forward": vars(module)["forward"]} if "forward" in vars(module) else {}

        def forward(*args: Any, **kwargs: Any) -> Any:
            restore()
            return step(*args, **kwargs)

        def restore() -> None:
            vars(module).pop("forward", None)
            vars(module).update(own)

        vars(module)["forward"] = forward
        try:
            return module(*args, **kwargs)
        finally:
            restore()

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(super().validation_step, *args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(super().test_step, *args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(super().predict_step, *args, **kwargs)

    def _evaluate(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loop, is_logging = internals.ACTIVE_LOOP.of(self._trainer), not self._trainer.predicting
        index = (internals.ACTIVE_RESULTS.of(self._trainer).dataloader_idx or 0) if is_logging else 0
        self._steps[index] += 1
        is_sequential = is_logging and internals.LOADER_MODE.of(loop) == "sequential"
        loader = internals.LOADERS.of(loop).flattened[index] if is_sequential else None

        def run(*, counts: bool) -> Any:
            with Overrides() as overrides:
                overrides.set(self, "_weight", float(counts))
                with contextlib.nullcontext() if counts else self._uncounted():
                    output = self._as_forward(step, *args, **kwargs)
                if is_logging:
                    self._meet_decisions()
            return output

        with self._using_batch(loader):
            is_prepared_filler = isinstance(loader, PreparedLoader) and not self.engine.batch_weight
            output = run(counts=not is_prepared_filler and not _is_filler(loader, self._steps[index] - 1))
        fetcher = internals.FETCHER.of(loop)
        # The ranks combine what they have logged for one loader before they start on the next.
        is_done = fetcher.done or (is_sequential and self._steps[index] == loop.max_batches[index])
        is_done |= is_sequential and any(later != index for _, _, later in internals.fetched_ahead(fetcher))
        # A rank that has run out repeats its last step for as long as the others need its shards.
        while self._may_run_out and any_rank(self.engine, not is_done, label="evaluating")[0] and is_done:
            if is_logging:
                self._meet_decisions()  # as the others do at the end of their batch
            run(counts=False)
        return output

    def _uncounted(self) -> contextlib.AbstractContextManager[None]:
        results = None if self._trainer.predicting else internals.ACTIVE_RESULTS.of(self._trainer)
        return uncounted(self._trainer.lightning_module, {} if results is None else results)


def _is_filler(loader: Any, position: int) -> bool:
    if isinstance(loader, Stream):
        return loader.filler_at == position
    batches = unrepeated_batches(loader)
    return batches is not None and batches.ends_on_filler and position == len(batches) - 1
