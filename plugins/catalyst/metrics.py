"""Gives metrics the values that they have in one process.

Catalyst's metrics either ignore the other ranks, average their results as if each had seen as many samples,
or gather through CUDA by name. Here a stock metric callback is shown the combined batch of all ranks, and so
needs no reduction of its own. Only the criterion, whose inputs can be large, is combined as a number.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from numbers import Real
from typing import Any

import torch
from catalyst.callbacks.criterion import CriterionCallback
from catalyst.callbacks.metric import _MetricCallback
from catalyst.metrics import AccumulativeMetric, CMCMetric, IMetric, ReidCMCMetric
from torch import Tensor

from shardwise.engines import Engine, compat
from shardwise.engines.errors import ShardwiseError
from shardwise.plugins.common.overrides import Overrides

#: Stock callbacks that read the batch without being a `_MetricCallback`. They import only with extras.
_OTHER_READERS = {"ConfusionMatrixCallback", "SklearnModelCallback"}


class CombinedMetrics:
    """Counts the samples of each rank, and combines values by those counts. All ranks call together."""

    def __init__(self, core: Engine) -> None:
        self._core = core
        #: The samples of the batch in hand on all ranks, on this one, and of the loader so far on this one.
        self.batch_size = self.own_batch_size = self.own_loader_size = 0
        self._gathered: dict[str, tuple[Any, Any]] = {}

    def start_batch(self, size: int) -> None:
        self._gathered.clear()
        self.own_batch_size = size if self._core.batch_weight else 0
        self.own_loader_size += self.own_batch_size
        self.batch_size = round(self._sum("starting a batch", self.own_batch_size)[0])

    def mean(self, metrics: Mapping[str, Any], weight: int) -> dict[str, Any]:
        """`metrics`, with a weighted mean in place of each number on which the ranks differ."""
        own = {
            key: float(value.detach() if isinstance(value, Tensor) else value)
            for key, value in metrics.items()
            if _is_number(value)
        }
        shares = self._by_data_rank("combining metrics", (own, weight))
        combined = dict(metrics)
        for key in dict.fromkeys(key for values, _ in shares for key in values):
            terms = [(values[key], count) for values, count in shares if key in values]
            terms = [term for term in terms if term[1]] or [(value, 1) for value, _ in terms]
            if len({value for value, _ in terms}) > 1:
                combined[key] = sum(value * count for value, count in terms) / sum(n for _, n in terms)
            elif own.get(key) != terms[0][0]:
                combined[key] = terms[0][0]
        return combined

    def gradient_factor(self, criterion: Any, targets: Any) -> float:
        """What to multiply this rank's loss by, so that the gradients are those of the combined batch."""
        count = self._count(criterion, targets)
        return self._factor(criterion, count, self._sum("weighing the loss", count)[0])

    def adapt(self, callback: Any, overrides: Overrides) -> None:
        """Make a stock metric callback see what it would see in one process."""
        classes = {base.__name__ for base in type(callback).__mro__}
        if not isinstance(callback, _MetricCallback) and not classes & _OTHER_READERS:
            return
        metrics = [value for value in vars(callback).values() if isinstance(value, IMetric)]
        for metric in metrics:
            overrides.around(metric, "reset", functools.partial(_reset_alone, metric))
        if isinstance(callback, CriterionCallback):
            overrides.around(callback, "on_batch_end", functools.partial(self._run_criterion, callback))
        else:
            overrides.around(callback, "on_batch_end", self._run_on_combined_batch)

    def gather(self, key: str, value: Any) -> Any:
        """All ranks' rows of one entry of the batch."""
        if key not in self._gathered or self._gathered[key][0] is not value:
            self._gathered[key] = value, self._joined(key, value)
        return self._gathered[key][1]

    def remember(self, key: str, own: Any, combined: Any) -> None:
        self._gathered[key] = own, combined

    def _run_criterion(self, callback: Any, on_batch_end: Callable[[Any], None], runner: Any) -> None:
        if needs_combined_batch(callback.criterion):
            self._run_on_combined_batch(on_batch_end, runner)
            return
        with Overrides() as overrides:
            overrides.set(runner, "batch_size", self.batch_size)
            overrides.around(callback.metric, "metric_fn", functools.partial(self._loss, callback.criterion))
            on_batch_end(runner)

    def _loss(self, criterion: Any, compute: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """The combined batch's loss, with the gradient of this rank's part in it."""
        loss = compute(*args, **kwargs)
        targets = args[1] if len(args) > 1 else kwargs.get("target")
        count = self._count(criterion, targets)
        value, total = self._sum("combining the loss", loss.item() * count if count else 0.0, count)
        own = (loss if count else loss.nan_to_num()) * self._factor(criterion, count, total)
        combined = value if _is_sum(criterion) else value / total if total else math.nan
        return own - own.detach() + combined

    def _count(self, criterion: Any, targets: Any) -> float:
        if not self.own_batch_size:
            return 0.0
        return 1.0 if _is_sum(criterion) else _denominator(criterion, targets, self.own_batch_size)

    def _factor(self, criterion: Any, count: float, total: float) -> float:
        """`backward` weighs this rank by its samples, where the loss weighs it by what it counts."""
        if not count:
            return 0.0
        return (1.0 if _is_sum(criterion) else count / total) * self.batch_size / self.own_batch_size

    def _run_on_combined_batch(self, on_batch_end: Callable[[Any], None], runner: Any) -> None:
        with Overrides() as overrides:
            overrides.set(runner, "batch_size", self.batch_size)
            overrides.set(runner, "batch", _CombinedBatch(runner.batch, self))
            on_batch_end(runner)

    def _joined(self, key: str, value: Any) -> Any:
        rows = slice(None if self.own_batch_size else 0)
        if isinstance(value, list):
            return [entry for part in self._by_data_rank(f"gathering '{key}'", value[rows]) for entry in part]
        if not isinstance(value, Tensor) or not value.ndim:
            return value
        own = value[rows]
        parts = self._by_data_rank(f"gathering '{key}'", own.detach().to("cpu", copy=True))
        shapes = {tuple(part.shape[1:]) for part in parts if len(part)}
        if len(shapes) > 1:
            raise ShardwiseError(
                f"The samples of batch['{key}'] have shapes {sorted(shapes)} on different ranks, so a metric "
                "cannot see them as one batch. Pad them to one length, or flatten them in handle_batch."
            )
        if own.requires_grad and self.own_batch_size:
            # The value may be a loss. The engine will weigh it as one rank's share, which it no longer is.
            factor = self.batch_size / self.own_batch_size
            own.register_hook(lambda gradient: gradient * factor)
        parts[self._core.data_rank] = own if len(own) else own.reshape(0, *next(iter(shapes), ()))
        return torch.cat(
            [part.to(value.device) for part in parts if len(part) or part is parts[self._core.data_rank]]
        )

    def _sum(self, activity: str, *values: float) -> list[float]:
        rows = self._core.parallelism.world.lockstep.numbers(activity, self._core.data_rank, *values)
        return [sum(column) for column in zip(*{row[0]: row[1:] for row in rows}.values(), strict=True)]

    def _by_data_rank(self, activity: str, value: Any) -> list[Any]:
        """One value for each share of the data, which ranks that split one model have in common."""
        shares = dict(self._core.parallelism.world.lockstep.gather(activity, (self._core.data_rank, value)))
        return [shares[rank] for rank in sorted(shares)]


class _CombinedBatch(MutableMapping[str, Any]):
    """Gathers an entry when it is read, so that only what a metric uses travels."""

    def __init__(self, own: MutableMapping[str, Any], metrics: CombinedMetrics) -> None:
        self._own, self._metrics = own, metrics

    def __getitem__(self, key: str) -> Any:
        return self._metrics.gather(key, self._own[key])

    def __setitem__(self, key: str, value: Any) -> None:
        self._own[key] = value
        self._metrics.remember(key, value, value)

    def __delitem__(self, key: str) -> None:
        del self._own[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._own)

    def __len__(self) -> int:
        return len(self._own)


def in_fp32(values: Any) -> Any:
    """Losses and metrics are computed outside autocast, and numpy has no bf16."""

    def widen(value: Any) -> Any:
        is_narrow = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
        return value.float() if is_narrow else value

    return compat.tree_map(widen, values)


def _reset_alone(metric: Any, reset: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Reset a metric, and keep it from reducing what is combined already."""
    if isinstance(metric, CMCMetric | ReidCMCMetric):  # theirs adds only an assertion that no group exists
        AccumulativeMetric.reset(metric, *args, **kwargs)
    else:
        reset(*args, **kwargs)
    if hasattr(metric, "_ddp_backend"):
        metric._ddp_backend = None


def needs_combined_batch(criterion: Any) -> bool:
    """Catalyst's own losses, such as Dice and the triplet loss, are no means over samples."""
    is_catalysts = type(criterion).__module__.startswith("catalyst.contrib.losses")
    return is_catalysts and not list(criterion.parameters())


def _is_sum(criterion: Any) -> bool:
    return getattr(criterion, "reduction", None) == "sum"


def _denominator(criterion: Any, targets: Any, samples: int) -> float:
    """What the criterion's mean divides by, up to a factor that is the same on all ranks."""
    if not isinstance(criterion, torch.nn.CrossEntropyLoss | torch.nn.NLLLoss) or targets.is_floating_point():
        return samples
    counted = targets[targets != criterion.ignore_index]
    return len(counted) if criterion.weight is None else criterion.weight[counted].sum().item()


def _is_number(value: Any) -> bool:
    with contextlib.suppress(AttributeError):
        return value.ndim == 0
    return isinstance(value, Real)
