"""From a collated batch to the model's inputs, the loss's targets, and how much that loss counts."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from shardwise.cli.recipe import Loss, Recipe
from shardwise.cli.samples import is_pair
from shardwise.engines import compat
from shardwise.engines.batch.microbatches import scaled
from shardwise.engines.data.counting import loss_denominator
from shardwise.engines.errors import ConfigError

PADDING = -100
_TARGET_KEYS = ("labels", "label", "targets", "target")


@dataclasses.dataclass
class Microbatch:
    inputs: Any
    targets: Any
    #: What its mean loss divides by. 0 for a filler.
    count: float
    #: All that the model reads, without padding. 0 where the batch holds no sequences of tokens.
    tokens: int


class Objective:
    def __init__(self, recipe: Recipe, model: nn.Module, device: torch.device | None = None) -> None:
        loss = recipe.build_loss(device)
        self.loss: Loss = _own_loss if loss is None else loss
        self._model_has_loss, self._by_tokens = loss is None, recipe.loss_weight == "tokens"
        self._takes_target = _takes_two_arguments(model)
        self._skips_first = False

    def microbatch(self, batch: Any, samples: int) -> Microbatch:
        """A filler has no `samples`."""
        inputs, targets = self._pair(batch)
        read = _count_tokens(inputs, targets) if samples else 0
        if not self._by_tokens:
            return Microbatch(inputs, targets, samples, read)
        if self._skips_first:
            targets = targets.clone()
            targets[:, 0] = self._padding
        tokens = int((targets != self._padding).sum())
        if not tokens:  # its mean would be 0 / 0, which no weight of 0 removes
            return Microbatch(*self._pair(batch, torch.full_like(targets, self._some_tokens[0])), 0, read)
        count = float(loss_denominator(self.loss, targets, tokens))
        return Microbatch(inputs, targets, count * bool(samples), read)

    def count(self, pair: tuple[Any, Any]) -> float:
        """For `engine.accumulate`, of a share of what `microbatch` gave, under `loss_weight: tokens`."""
        return float(loss_denominator(self.loss, pair[1], int((pair[1] != self._padding).sum())))

    def find_shift(self, batch: Any, evaluate: Callable[[Any, Any, Loss], Tensor]) -> None:
        """Language models shift their labels, so that each sequence has one token fewer than it seems.

        Nothing says so, except that the loss over first tokens alone is then a mean over nothing.
        """
        _, targets = self._pair(batch)

        @torch.no_grad()
        def counts(token: int) -> bool:
            first = torch.full_like(targets, self._padding)
            first[:, 0] = token
            return bool(evaluate(*self._pair(batch, first), self.loss).abs() > 0)

        if self._by_tokens and _is_sequences(targets) and not isinstance(self.loss, nn.CrossEntropyLoss):
            # Two, because a model may be so sure of one that its loss is 0 as well.
            self._skips_first = not any(map(counts, self._some_tokens))

    @torch.no_grad()
    def require_documents_apart(self, evaluate: Callable[[Any, Any, Loss], Tensor], tolerance: float) -> None:
        """Not every model reads where a row's documents begin. One that does gives the second a loss of its own."""
        positions, losses = torch.tensor([[*range(12), 0, 1]]), []
        for first in (3, 7):
            ids = torch.tensor([[*[first] * 12, 4, 5]])
            labels = ids.masked_fill(torch.arange(14) < 13, PADDING)
            batch = {"input_ids": ids, "labels": labels, "position_ids": positions, "use_cache": False}
            losses.append(float(evaluate(*self._pair(batch), self.loss)))
        if not math.isclose(*losses, rel_tol=tolerance):
            raise ConfigError(
                "packing: this model lets one document of a row see another, since it does not take their "
                "beginnings from position_ids. Set packing=false."
            )

    def is_miscounted(self, batch: Any) -> bool:
        """Whether the batch has padding, which a mean over tokens leaves out and a count of samples does not."""
        _, targets = self._pair(batch)
        return not self._by_tokens and _is_sequences(targets) and bool((targets == PADDING).any())

    @property
    def _padding(self) -> int:
        return getattr(self.loss, "ignore_index", PADDING)

    @property
    def _some_tokens(self) -> list[int]:
        return [token for token in range(3) if token != self._padding][:2]

    def _pair(self, batch: Any, other_targets: Tensor | None = None) -> tuple[Any, Any]:
        inputs, targets = self._split(batch)
        if self._by_tokens and not isinstance(targets, Tensor):
            raise ConfigError(
                f"loss_weight: tokens counts the targets that are not {PADDING}, so a batch needs them as one "
                "tensor: the second of a pair, or 'labels' in a dict."
            )
        key = _target_key(inputs)
        if other_targets is not None:
            if key is not None and isinstance(inputs[key], Tensor) and inputs[key].equal(targets):
                inputs[key] = other_targets
            targets = other_targets
        if not self._model_has_loss or key is not None or isinstance(batch, Mapping):
            return inputs, targets
        if isinstance(inputs, dict):
            return inputs | {"labels": targets}, targets
        if type(inputs) in (tuple, list):
            return (*inputs, targets), targets
        if not self._takes_target:
            raise _needs_loss("The model takes no target, so it cannot compute its own.")
        return (inputs, targets), targets

    def _split(self, batch: Any) -> tuple[Any, Any]:
        if isinstance(batch, Mapping):
            inputs, key = dict(batch), _target_key(batch)
            if self._model_has_loss:
                return inputs, inputs.get(key)
            return inputs, inputs.pop(key, dict(batch))
        if not is_pair(batch):
            raise ConfigError(
                f"collate: a batch must be a pair (input, target) or a dict, not a {type(batch).__name__}."
            )
        return dict(batch[0]) if isinstance(batch[0], Mapping) else batch[0], batch[1]


def _count_tokens(inputs: Any, targets: Any) -> int:
    named = inputs if isinstance(inputs, Mapping) else {}
    if isinstance(mask := named.get("attention_mask"), Tensor) and mask.ndim == 2:
        return int(mask.sum())
    if _is_sequences(positions := named.get("position_ids")):  # packed: only padding is a run of zeros
        return int((positions > 0).sum() + (positions == 1).sum())
    if _is_sequences(named.get("input_ids")):
        return named["input_ids"].numel()
    return int((targets != PADDING).sum()) if _is_sequences(targets) else 0


def _target_key(batch: Any) -> str | None:
    return next((key for key in _TARGET_KEYS if isinstance(batch, Mapping) and key in batch), None)


class WeightedLoss:
    """`loss` times `factor`. The engine cannot weigh the microbatches that a host accumulates by itself."""

    def __init__(self, loss: Loss) -> None:
        self._loss, self.factor = loss, 1.0

    def __call__(self, output: Any, targets: Any) -> Tensor:
        loss = self._loss(output, targets)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise ConfigError("loss: it must return one number as a tensor, the mean over the batch.")
        return scaled(loss, self.factor)


def _own_loss(output: Any, targets: Any) -> Tensor:
    named = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    candidates = compat.tree_leaves(output) if isinstance(output, Tensor | tuple | list) else []
    loss = next((one for one in (named, *candidates) if isinstance(one, Tensor) and not one.ndim), None)
    if loss is None:
        raise _needs_loss("The model's output holds no loss. One of Hugging Face's needs 'labels' for that.")
    return loss


def _needs_loss(cause: str) -> ConfigError:
    return ConfigError(f"'loss' needs a '_target_', the dotted path of a class or function. {cause}")


def _is_sequences(targets: Any) -> TypeGuard[Tensor]:
    return isinstance(targets, Tensor) and targets.dtype == torch.int64 and targets.ndim == 2


def _takes_two_arguments(model: nn.Module) -> bool:
    try:
        inspect.signature(model.forward).bind_partial(None, None)
    except TypeError:
        return False
    except ValueError:  # a scripted model has no signature
        pass
    return True
