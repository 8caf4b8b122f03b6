"""Recognises a reduction over rows, and says how the ranks' results make the whole batch's."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise.engines.batch.axes import Watched
from shardwise.engines.batch.labels import BINS, UNKNOWN, Site
from shardwise.engines.batch.tape import Call, Node, Reduction, in_graph
from shardwise.engines.sharding.dimensions import DIM_POSITIONS, dims_of

_SUMS = ("sum", "nansum", "count_nonzero")
_SPREADS = ("var", "std", "var_mean", "std_mean")
_LARGEST, _SMALLEST = (lambda all: all.amax(0), -math.inf), (lambda all: all.amin(0), math.inf)
#: For each result, the function of the ranks' stacked results, and the value that leaves a rank out of it.
_FOLDS: dict[str, list[Any]] = {
    **{name: [_LARGEST] for name in ("max", "amax")},
    **{name: [_SMALLEST] for name in ("min", "amin")},
    "aminmax": [_SMALLEST, _LARGEST],
    "logsumexp": [(lambda all: all.logsumexp(0), -math.inf)],
    "prod": [(lambda all: all.prod(0), 1.0)],
}
_NORMS = ("norm", "linalg_norm", "linalg_vector_norm")
#: Where these take their `dim`, and its default. Along the samples they need all of them in one place.
_NEED_ALL_ROWS = {"softmax": (1, 1), "log_softmax": (1, 1), "softmin": (1, 1), "topk": (2, -1)}
_NEED_ALL_ROWS |= {"normalize": (2, 1), "cov": (9, -1), "corrcoef": (9, -1)}
_BY_CLASS = ("cross_entropy", "nll_loss", "linear_cross_entropy")
_NAMED_LOSSES = (*_BY_CLASS, "kl_div", "binary_cross_entropy", "binary_cross_entropy_with_logits")
#: Losses that have one term for each vector along the last dimension.
_BY_VECTOR = ("cosine_embedding", "triplet_margin", "multi_margin", "multilabel")


@dataclasses.dataclass
class Reducing:
    """Makes the nodes of one operation. `counts` is False for a filler."""

    site: Site
    step: int
    counts: bool
    missed_in: str | None

    def total(self, own: Node | float, shape: Any = (), **options: Any) -> Reduction:
        options.setdefault("counts", self.counts)
        node = Reduction(own, self.site, self.step, shape=shape, **options)
        node.missed_in = self.missed_in
        return node

    def count(self, own: Node | float, *, is_dense: bool = True, **options: Any) -> Reduction:
        node = self.total(own, **options)
        node.is_dense = is_dense
        return node

    def mean(self, own: Node, shape: Any, count: Reduction) -> Node:
        total = self.total(Call(_undivided, (own, count.own), terms=None if own.depth else ()), shape)
        return Call(torch.div, (total, count), site=self.site, terms=(count,))


def _undivided(mean: Tensor, count: Any) -> Tensor:
    """The mean over nothing is NaN."""
    if isinstance(count, Tensor):
        return torch.where(count > 0, mean.double() * count, 0.0)
    return mean.double() * count if count else in_graph(0.0, mean)


def reduces_rows(operation: Watched) -> bool:
    """Whether the samples of its first tensor are gone from the result, or were compared on the way."""
    name, (tensor, axis) = operation.stem, operation.source
    if axis < 0 and axis not in (UNKNOWN, BINS):
        return False
    if is_loss(operation):
        return _loss_reduction(operation) != "none"
    if name in _NEED_ALL_ROWS:
        position, default = _NEED_ALL_ROWS[name]
        dim = default if (given := operation.argument(position, "dim")) is None else given
        return axis >= 0 and dim % tensor.ndim == axis and tensor.shape[axis] > 1
    if name not in DIM_POSITIONS or (len(operation.tensors) > 1 and name in ("max", "min")):
        return False
    if tensor is not operation.tensors[0]:
        return False
    dims = dims_of(operation, tensor.ndim, DIM_POSITIONS[name], -1 if name in ("mode", "kthvalue") else None)
    return axis in dims or len(dims) == tensor.ndim


def is_loss(operation: Watched) -> bool:
    return "reduction" in operation.kwargs and ("loss" in operation.stem or operation.stem in _NAMED_LOSSES)


def _loss_reduction(operation: Watched) -> str:
    averages, reduces = (operation.kwargs.get(name) for name in ("size_average", "reduce"))
    if averages is None and reduces is None:
        return operation.kwargs["reduction"]
    return "none" if reduces is False else "sum" if averages is False else "mean"


def is_the_same_for_copies(operation: Watched) -> bool:
    """Whether, of a tensor that is the same on all ranks, the completed result would be each rank's."""
    return operation.stem in ("mean", *_SPREADS, "max", "min", "amax", "amin", "aminmax")


def is_control(operation: Watched) -> bool:
    """Its result decides on a branch or a size, which is each rank's own affair."""
    is_whole_number = not (operation.source[0].is_floating_point() or operation.source[0].is_complex())
    return operation.stem in ("any", "all") or (operation.stem in _FOLDS and is_whole_number)


def needs_its_input(operation: Watched) -> bool:
    return operation.stem in _SPREADS


def whole_of(
    operation: Watched,
    index: int,
    result: Tensor,
    own: Node,
    node_of: Callable[[Tensor], Node],
    reducing: Reducing,
) -> Node | None:
    """The node of the result at `index`, or None if it cannot be completed. `own` is this rank's."""
    name, (tensor, _) = operation.stem, operation.source
    label = operation.labels[id(tensor)]
    kind = _loss_reduction(operation) if is_loss(operation) else name
    if kind in _SUMS:
        if label.divisor is not None:
            return reducing.mean(own, result.shape, reducing.count(label.divisor))
        total = reducing.total(own, result.shape)
        total.terms = own.terms or total.terms
        total.own_counts = own_counts(tensor, label.axis, operation.rows)
        return total
    if kind in ("mean", "batchmean", "nanmean"):
        count = _count(operation, result, node_of)
        is_dense = not (label.is_selection or name == "nanmean")
        shape = result.shape if name == "nanmean" else ()
        return reducing.mean(own, result.shape, reducing.count(count, is_dense=is_dense, shape=shape))
    if name in _SPREADS:
        return _spread(operation, index, result, node_of(tensor), reducing)
    folds = _FOLDS.get(name, [])
    if name in _NORMS and (order := _order(operation)) is not None:
        folds = [(functools.partial(torch.linalg.vector_norm, ord=order, dim=0), 0.0)]
    return reducing.total(own, result.shape, fold=folds[index]) if index < len(folds) else None


def own_counts(tensor: Tensor, axis: int, rows: int) -> frozenset[int]:
    """Its samples, times any of its other sizes."""
    others = [size for dim, size in enumerate(tensor.shape) if dim != axis]
    samples = tensor.shape[axis] if 0 <= axis < tensor.ndim else rows
    subsets = (one for length in range(len(others) + 1) for one in itertools.combinations(others, length))
    return frozenset([rows, tensor.numel(), *(samples * math.prod(one) for one in subsets)])


def _order(operation: Watched) -> float | None:
    """That of a norm which takes all elements alike."""
    order = operation.argument(1, "p", "ord")
    if order in (None, "fro"):
        return 2.0
    is_matrix = operation.stem == "linalg_norm" and len(dims_of(operation, operation.tensors[0].ndim, 2)) > 1
    return None if is_matrix or isinstance(order, str) or order <= 0 else order


def _count(operation: Watched, result: Tensor, node_of: Callable[[Tensor], Node]) -> Node | float:
    """What a mean has divided by."""
    name, tensor, options = operation.stem, operation.tensors[0], operation.kwargs

    def of(function: Callable[..., Any], *tensors: Any) -> Node:
        return Call(function, [node_of(one.detach()) if isinstance(one, Tensor) else one for one in tensors])

    if name == "nanmean":
        dims, shape = dims_of(operation, tensor.ndim), result.shape
        return of(lambda values: (~values.isnan()).sum(dims).view(shape), tensor)
    if name in _BY_CLASS:
        target = operation.argument(2 if name == "linear_cross_entropy" else 1, "target")
        if not target.is_floating_point():
            ignored = options.get("ignore_index")
            return of(targets_weight, target, options.get("weight"), -100 if ignored is None else ignored)
        return target.numel() / target.shape[min(1, target.ndim - 1)]
    if name == "ctc_loss" or options.get("reduction") == "batchmean":
        return tensor.shape[name == "ctc_loss"]
    if name in ("mse_loss", "l1_loss") and options.get("weight") is not None:
        return of(torch.sum, options["weight"])
    if name.startswith(_BY_VECTOR):
        return math.prod(tensor.shape[:-1])
    if is_loss(operation):
        return max(one.numel() for one in operation.tensors[:2])
    if (node := operation.labels[id(tensor)].node) is not None:  # a statistic may have chosen its rows
        each = result.numel()
        return Call(lambda rows: rows.new_full((), rows.numel() / each, dtype=torch.float64), [node])
    return math.prod(tensor.shape[dim] for dim in dims_of(operation, tensor.ndim))


def targets_weight(target: Tensor, weights: Tensor | None, ignored: int) -> Tensor:
    counted = target != ignored
    return counted.sum() if weights is None else (weights[(target * counted).long()] * counted).sum()


def _spread(operation: Watched, index: int, result: Tensor, rows: Node, reducing: Reducing) -> Node:
    """From each rank's own mean and variance, in fp64, since sums of squares lose the variance's digits."""
    dims, shape, name = dims_of(operation, operation.tensors[0].ndim), result.shape, operation.stem
    unbiased = next((one for one in operation.args[1:3] if isinstance(one, bool)), True)
    correction = operation.kwargs.get("correction")
    correction = int(operation.kwargs.get("unbiased", unbiased)) if correction is None else correction

    def moments(values: Tensor) -> Tensor:
        count = math.prod(values.shape[dim] for dim in dims)
        values = values.to(torch.promote_types(values.dtype, torch.float32))
        own = torch.var_mean(values, dims, correction=0) if count else [values.sum(dims)] * 2
        variance, mean = (one.double().view(shape) for one in own)
        return count * torch.stack([torch.ones_like(mean), mean, variance + mean.square()])

    def combined(totals: Tensor) -> Tensor:
        count, first, second = totals
        variance = (second - first.square() / count).clamp(min=0) / (count - correction)
        return first / count if index else variance.sqrt() if name.startswith("std") else variance

    own = Call(moments, [rows])
    own.has_rows = True
    total = reducing.total(own, (3, *shape))
    total.dtype = torch.float64
    return Call(combined, [total], site=reducing.site)
