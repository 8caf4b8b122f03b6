"""Combines the values that ranks log, by name: a rank may log any names, in any order."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from shardwise.engines import Engine
from shardwise.engines.errors import ShardwiseError

Reduction = Literal["mean", "sum", "min", "max"]


class Logged(NamedTuple):
    """One rank's number. With a weight of 0 it counts only if no rank's has more."""

    value: Tensor | float
    weight: float = 1.0
    reduction: Reduction = "mean"


def combine(engine: Engine, logged: Mapping[str, Logged], *, label: str) -> dict[str, Tensor | float]:
    """All ranks must call. Each gets every name that any rank has, combined over the ranks that have it.

    Tensors that all ranks log stay on the device, and nothing waits for their values.
    """
    # None stands for a tensor.
    outline: dict[str, Any] = {
        name: (None if isinstance(one.value, Tensor) else one.value, *one[1:]) for name, one in logged.items()
    }
    told = engine.all_gather_object((engine.data_rank, outline), label=label)
    names = list(dict.fromkeys(name for _, outline in told for name in outline))
    is_tensor = {name: [name in theirs and theirs[name][0] is None for _, theirs in told] for name in names}
    on_device = [name for name in names if all(is_tensor[name])]
    if strays := [name for name in names if any(is_tensor[name]) and name not in on_device]:
        outline |= {name: (float(logged[name].value), *logged[name][1:]) for name in strays if name in logged}
        told = engine.all_gather_object((engine.data_rank, outline), label=label)
    columns = dict(
        zip(on_device, _table(engine, [logged[name].value for name in on_device], label), strict=True)
    )
    combined: dict[str, Tensor | float] = {}
    for name in names:
        terms = dict(
            sorted({rank: theirs[name] for rank, theirs in reversed(told) if name in theirs}.items())
        )
        reduction, *others = {reduction for _, _, reduction in terms.values()}
        if others:
            raise ShardwiseError(
                f"The ranks log '{name}' with different reductions, so it has no one value. Give all the same."
            )
        weights = {rank: weight for rank, (_, weight, _) in terms.items() if weight} or dict.fromkeys(
            terms, 1.0
        )
        if name in columns:
            own: Any = logged[name].value
            dtype = own.dtype if own.is_floating_point() else torch.get_default_dtype()
            combined[name] = _of_tensors(columns[name], weights, reduction).to(own.device, dtype)
        else:
            combined[name] = _of_numbers([(terms[rank][0], weights[rank]) for rank in weights], reduction)
    return combined


def _table(engine: Engine, values: Sequence[Any], label: str) -> Sequence[Tensor]:
    """For each of this rank's values, those of all data ranks."""
    if not values:
        return []
    # Double precision where the device has it, so that taking the mean back out loses nothing.
    dtype = torch.float64 if engine.device.type in ("cpu", "cuda") else torch.float32
    own = torch.stack([value.detach().reshape(()).to(engine.device, dtype) for value in values])
    table = own.new_zeros(len(values), engine.data_world_size)
    table[:, engine.data_rank] = own * engine.data_world_size
    return engine.mean(table, label=label).unbind()


def _of_tensors(values: Tensor, weights: Mapping[int, float], reduction: Reduction) -> Tensor:
    if len(weights) < len(values):
        values = torch.stack([values[rank] for rank in weights])
    if reduction != "mean" or len(set(weights.values())) == 1:
        return getattr(values, reduction)()
    factors = torch.tensor(list(weights.values()), dtype=values.dtype, device="cpu")
    return values.dot((factors / factors.sum()).to(values.device, non_blocking=True))


def _of_numbers(terms: Sequence[tuple[float, float]], reduction: Reduction) -> float:
    values = [value for value, _ in terms]
    if reduction == "sum":
        return sum(values)
    if len(set(values)) == 1:  # exactly, as for a learning rate
        return values[0]
    if reduction == "mean":
        return sum(value * weight for value, weight in terms) / sum(weight for _, weight in terms)
    return math.nan if any(map(math.isnan, values)) else min(values) if reduction == "min" else max(values)
