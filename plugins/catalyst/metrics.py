"""Gives metrics the values that they have in one process.

Catalyst's metrics either ignore the other ranks, average their results as if each had seen as many samples,
or gather through CUDA by name. Here a stock metric callback is shown the combined batch of all ranks, and so
needs no reduction of its own. Only the criterion, whose inputs can be large, is combined as a number.
"""

import contextlib
import functools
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
from shardwise.engines.hosting import loss_denominator
from shardwise.plugins.common.agreement import by_data_rank, sum_over_data_ranks
from shardwise.plugins.common.logged import Logged, combine
from shardwise.plugins.common.overrides import Overrides

#: Stock callbacks that read the batch without being a `_MetricCallback`. They import only with extras.
_OTHER_READERS = {"ConfusionMatrixCallback", "SklearnModelCallback"}


class CombinedMetrics:
    """Counts the samples of each rank, and combines values by those counts. All ranks call together."""

    def __init__(self, core: Engine) -> None:
        self._core = core
        #: The samples of the current batch on all ranks, on this one, and of the loader so far on this one.
        self.batch_size = self.own_batch_size = self.own_loader_size = 0
        self._gathered: dict[str, tuple[Any, Any]] = {}

    def start_batch(self, size: int) -> None:
        self._gathered.clear()
        self.own_batch_size = size if self._core.batch_weight else 0
        self.own_loader_size += self.own_batch_size
        self.batch_size = round(
            sum_over_data_ranks(self._core, self.own_batch_size, label="starting a batch")
        )

    def mean(self, metrics: Mapping[str, Any], weight: int) -> dict[str, Any]:
        """`metrics`, with a weighted mean in place of each number on which the ranks differ."""
        numbers = {
            key: Logged(value.detach() if isinstance(value, Tensor) else float(value), weight)
            for key, value in metrics.items()
            if _is_number(value)
        }
        means = combine(self._core, numbers, label="combining metrics")
        # A number on which all agree keeps its type.
        changed = {
            key: mean
            for key, mean in means.items()
            if key not in numbers or isinstance(numbers[key].value, Tensor) or numbers[key].value != mean
        }
        return {**metrics, **changed}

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
        with self._core.per_rank():
            count = self._count(criterion, targets)
            part = torch.where(count > 0, loss.detach() * count, 0)
            value, total = self._total(torch.stack([part.reshape(()), count]), "combining the loss")
            shift = (value if _is_sum(criterion) else value / total).to(
                loss.dtype
            ) - loss.detach().nan_to_num()
        return loss.nan_to_num() + shift

    def _count(self, criterion: Any, targets: Any) -> Tensor:
        """What this rank's loss was divided by. On the device, where nothing waits for it."""
        count: Tensor | float = self.own_batch_size
        if not count or _is_sum(criterion):
            count = min(count, 1)
        elif isinstance(criterion, torch.nn.CrossEntropyLoss | torch.nn.NLLLoss):
            count = loss_denominator(criterion, targets, self.own_batch_size)
        device = self._core.device
        dtype = torch.float64 if device.type in ("cpu", "cuda") else torch.float32
        return (
            count.to(device, dtype)
            if isinstance(count, Tensor)
            else torch.full((), count, dtype=dtype, device=device)
        )

    def _total(self, own: Tensor, label: str) -> Tensor:
        ranks = self._core.data_world_size
        return own if ranks == 1 else self._core.mean(own * ranks, label=label)

    def _run_on_combined_batch(self, on_batch_end: Callable[[Any], None], runner: Any) -> None:
        with Overrides() as overrides:
            overrides.set(runner, "batch_size", self.batch_size)
            overrides.set(runner, "batch", _CombinedBatch(runner.batch, self))
            on_batch_end(runner)

    def _joined(self, key: str, value: Any) -> Any:
        core, label, rows = self._core, f"gathering '{key}'", slice(None if self.own_batch_size else 0)
        if isinstance(value, list):
            return [entry for part in by_data_rank(core, value[rows], label=label) for entry in part]
        if not isinstance(value, Tensor) or not value.ndim or core.data_world_size == 1:
            return value
        own = value[rows]
        told = by_data_rank(core, tuple(own.shape), label=label)
        shapes = {shape[1:] for shape in told if shape[0]}
        if len(shapes) > 1:
            raise ShardwiseError(
                f"The samples of batch['{key}'] have shapes {sorted(shapes)} on different ranks, so a metric "
                "cannot see them as one batch. Pad them to one length, or flatten them in handle_batch."
            )
        own = own if len(own) else own.reshape(0, *next(iter(shapes), ()))
        if own.device == core.device and core.device.type in ("cpu", "cuda"):
            parts = list(core.all_gather(own.detach()).split([shape[0] for shape in told]))
        else:
            parts = by_data_rank(core, own.detach().to("cpu", copy=True), label=label)
        if own.requires_grad and self.own_batch_size:
            # The value may be a loss. The engine will weigh it as one rank's share, which it no longer is.
            factor = self.batch_size / self.own_batch_size
            own.register_hook(lambda gradient: gradient * factor)
        parts[core.data_rank] = own
        return torch.cat([part.to(value.device) for part in parts])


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


def _is_number(value: Any) -> bool:
    with contextlib.suppress(AttributeError):
        return value.ndim == 0
    return isinstance(value, Real)
