"""Keeps the ranks' loops in step over data that does not divide among them."""

import collections
import contextlib
import math
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor

from shardwise.engines import compat
from shardwise.engines.errors import ShardwiseError
from shardwise.plugins.lightning.adapter import TrainerBase
from shardwise.plugins.lightning.batches import (
    padded_to_longest,
    uncounted,
    unrepeated_batches,
    without_repeats,
)


class EvenSteps(TrainerBase):
    """The data side of the Trainer's strategy."""

    #: Whether this rank lacks weights, so that its forward needs the other ranks to run theirs.
    _shards_weights = False
    #: Whether a loader of this run gives ranks batches of different sizes.
    _ragged = False
    _ends_epoch = False
    _weight = 1.0

    def process_dataloader(self, dataloader: object) -> object:
        trainer = self._trainer
        if trainer.predicting or not trainer._accelerator_connector.use_distributed_sampler:
            return dataloader
        if trainer.training:
            processed = without_repeats(dataloader, regroup=False, enabled=lambda: self._can_weigh(processed))
        else:
            processed = without_repeats(dataloader, regroup=True)
        self._ragged |= processed is not dataloader
        return processed

    def _can_weigh(self, loader: Any) -> bool:
        """One weight fits only a loss over one loader's batch, and BatchNorm cannot train on one sample."""
        normalises = any(isinstance(module, compat.BatchNorm) for module in self._trainer.model.modules())
        return self._trainer.train_dataloader is loader and not (
            normalises and loader.batch_sampler.leaves_one
        )

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if self._ragged and (self._ends_epoch or not self._trainer.training):
            tensor = padded_to_longest(tensor, group)
        return super().all_gather(tensor, group, sync_grads)

    def weighted(self, loss: Tensor) -> Tensor:
        """This rank's loss as its share of the combined batch's."""
        return loss if self._weight == 1 else loss * self._weight

    def on_train_start(self) -> None:
        self._epoch, self._drawn = -1, 0
        counts = self._each_ranks("starting to train", self._trainer.num_training_batches)
        with self._refusing_together():
            if len(set(counts)) > 1:
                raise ShardwiseError(
                    f"The ranks have {', '.join(f'{count:g}' for count in counts)} training batches, and all "
                    "must step together. Set limit_train_batches to the smallest, or return "
                    "self.trainer.strategy.engine.prepare_loader(loader, shard=False) from train_dataloader()."
                )

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        trainer = self._trainer
        # Not batch_idx: after resuming within an epoch, that goes on while the loader starts again.
        self._drawn = self._drawn + 1 if self._epoch == trainer.current_epoch else 1
        self._epoch = trainer.current_epoch
        batches = getattr(trainer.train_dataloader, "batch_sampler", None)
        self._ends_epoch = self._ragged and batches is not None and self._drawn == len(batches)
        unrepeated = unrepeated_batches(trainer.train_dataloader) if self._ends_epoch else None
        self._weight = 1.0 if unrepeated is None else unrepeated.last_weight
        if trainer.fit_loop._data_fetcher.length is None:
            self._end_with_the_shortest_stream()

    def _end_with_the_shortest_stream(self) -> None:
        progress = self._trainer.fit_loop.epoch_loop.batch_progress
        if any(self._each_ranks("drawing a batch", progress.is_last_batch)) and not progress.is_last_batch:
            progress.is_last_batch = True
            warnings.warn(
                "Another rank's data ran out, which ends the epoch. The rest is skipped.", stacklevel=1
            )

    def on_validation_start(self) -> None:
        loop = self._trainer._active_loop
        self._steps: collections.Counter[int] = collections.Counter()
        counts = self._each_ranks("starting to evaluate", sum(loop.max_batches))
        self._may_run_out = self._shards_weights and (len(set(counts)) > 1 or math.inf in counts)

    on_test_start = on_predict_start = on_validation_start

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        # A manual step runs backward and the optimizer, neither of which can happen inside a forward.
        if not self._trainer.lightning_module.automatic_optimization:
            return super().training_step(*args, **kwargs)
        return self._as_forward(super().training_step, *args, **kwargs)

    def _as_forward(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run the step inside the module's forward hooks, which gather the weights outside its blocks."""
        module = self._trainer.lightning_module
        if not self._shards_weights:
            return step(*args, **kwargs)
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
        module, loop = self._trainer.lightning_module, self._trainer._active_loop
        logged = {} if loop._results is None else loop._results
        index = getattr(logged, "dataloader_idx", None) or 0
        self._steps[index] += 1
        loaders = loop._combined_loader
        batches = unrepeated_batches(loaders.flattened[index]) if loaders._mode == "sequential" else None
        is_filler = batches is not None and batches.ends_on_filler and self._steps[index] == len(batches)
        with uncounted(module, logged) if is_filler else contextlib.nullcontext():
            output = self._as_forward(step, *args, **kwargs)
        # A rank that has run out repeats its last step for as long as the others need its shards.
        done = loop._data_fetcher.done
        while self._may_run_out and not all(self._each_ranks("evaluating", done)) and done:
            with uncounted(module, logged):
                self._as_forward(step, *args, **kwargs)
        return output

    def _each_ranks(self, activity: str, value: float) -> list[float]:
        return [row[0] for row in self.engine.parallelism.world.lockstep.numbers(activity, value)]
