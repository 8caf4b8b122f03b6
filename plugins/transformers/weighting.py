"""Tells the engine what Trainer knows of a step's losses.

A loss is either a sum that is divided by Trainer's `num_items_in_batch`, or a mean. The engine sees which, unless a
kernel hides it. For that case each rank's loss gets its share `w` of the batch's targets as a weight, which is right
for a mean, and is given `w` times the ranks' mean count, which cancels for a sum. All of this stays on the device.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Trainer

from shardwise.engines import Engine
from shardwise.plugins.common.overrides import Overrides
from shardwise.plugins.transformers.loader import Share

if TYPE_CHECKING:
    _Trainer = Trainer
else:
    _Trainer = object


class _Microbatch(NamedTuple):
    batch: Any
    share: Share
    weight: Tensor


class Weighting(_Trainer):
    """The part of the mixin that weighs the losses of training and evaluation."""

    engine: Engine
    #: Those of this step that are still to be trained on.
    _microbatches: list[_Microbatch]
    _trained_share = Share()

    def loss_weight(self, inputs: Any) -> Tensor | float | None:
        """Override it for a loss that is a mean over something else, if the engine cannot see that itself.

        Args:
            inputs: This rank's batch.

        Returns:
            What its loss is a mean over: by default its labels that are not -100. None stands for its samples.
        """
        if (items := self._get_num_items_in_batch([inputs], self.args.device)) is not None:
            return items
        if not isinstance(inputs, Mapping) or not isinstance(labels := inputs.get("labels"), Tensor):
            return None
        return (labels[..., 1:] if getattr(self, "_loss_shifts_labels", False) else labels).ne(-100).sum()

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        shares: list[Share] = []

        def noting_shares() -> Iterator[Any]:
            for batch in epoch_iterator:
                shares.append(self.accelerator.take_share())
                yield batch

        with self._counting_alone(), self.engine.per_rank():
            batches, items = super().get_batch_samples(noting_shares(), num_batches, device)
            if not batches:
                return batches, items
            counts = [self._count(batch, share) for batch, share in zip(batches, shares, strict=True)]
            real = [batch for batch, share in zip(batches, shares, strict=True) if share.weight]
            if items is not None and len(real) < len(batches):
                items = self._get_num_items_in_batch(real, device) if real else 0
        own = torch.stack([*counts, self._on_device(0 if items is None else items)])
        mean = self.engine.mean(own, label="counting a step's targets")
        weights = torch.where(mean > 0, own / mean, 1.0)
        self._microbatches = list(map(_Microbatch, batches, shares, weights))
        return batches, None if items is None else mean[-1]

    def _weigh_steps(self) -> None:
        """On the instance, so that the weights surround a subclass's own steps too."""
        self._microbatches = []
        for name, around in (("training_step", self._train_on), ("prediction_step", self._predict_on)):
            step = getattr(self, name)
            vars(self)[name] = functools.update_wrapper(functools.partial(around, step), step)

    def _train_on(
        self, step: Callable[..., Tensor], model: nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> Tensor:
        if not self._microbatches:  # not drawn by get_batch_samples
            return step(model, inputs, num_items_in_batch)
        batch, share, weight = self._microbatches.pop(0)
        self._trained_share = share
        count = None
        if (mean := num_items_in_batch) is not None:
            num_items_in_batch = mean * torch.where(weight > 0, weight, 1.0)
            count = num_items_in_batch, mean * self.engine.data_world_size
        is_exact = type(self).loss_weight is not Weighting.loss_weight
        with (
            self._counting_alone(),
            self.engine.use_batch(batch, weight=weight, is_exact=is_exact, count=count),
            self.accelerator.working_on(share),
        ):
            loss = step(model, inputs, num_items_in_batch)
        with self.engine.per_rank():
            if (combined := self.accelerator.combined(loss)) is not None:
                return combined
            return torch.where(weight > 0, loss * weight, 0.0)  # a mean over nothing is NaN

    def _predict_on(
        self, step: Callable[..., Any], model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        with self._counting_alone():
            count = self._count(inputs, self.accelerator.share)
            loss, *rest = step(model, inputs, *args, **kwargs)
        if loss is not None and self.engine.data_world_size > 1:
            own = torch.stack([torch.where(count > 0, loss.float() * count, 0.0), count])
            total, count = self.engine.mean(own, label="an evaluation's loss")
            loss = total / count
        return loss, *rest

    def _track_num_input_tokens(self, inputs: Any) -> None:
        with self.accelerator.working_on(self._trained_share):  # so that a filler's do not count
            super()._track_num_input_tokens(inputs)

    def _count(self, batch: Any, share: Share) -> Tensor:
        count = self.loss_weight(batch) if share.weight else 0
        return self._on_device(share.weight if count is None else count)

    def _on_device(self, count: Tensor | float) -> Tensor:
        if isinstance(count, Tensor):
            return count.to(self.engine.device, torch.float32).reshape(())
        return torch.full((), count, dtype=torch.float32, device=self.engine.device)

    def _counting_alone(self) -> Overrides:
        """Otherwise Trainer sums the count over the ranks, and multiplies any loss by their number."""
        overrides = Overrides()
        overrides.set(self.args, "average_tokens_across_devices", False)
        return overrides
