"""Cuts a batch into microbatches, and says how much each one's loss counts."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from shardwise.engines import compat
from shardwise.engines.data.weights import count_samples
from shardwise.engines.errors import ShardwiseError


@dataclasses.dataclass
class Microbatch:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    targets: Any = None
    #: Its loss times this is its part of the batch's loss.
    weight: float | Tensor = 1.0


def split(inputs: Any, targets: Any, loss_fn: Any, chunks: int) -> list[Microbatch]:
    """Along the first dimension, as evenly as it goes. A tensor with another first dimension is shared."""
    if isinstance(inputs, Mapping):
        whole = Microbatch((), dict(inputs), targets)
    else:
        whole = Microbatch(tuple(inputs) if type(inputs) in (tuple, list) else (inputs,), {}, targets)
    rows = count_samples((whole.args, whole.kwargs))
    chunks = max(1, min(chunks, rows))
    if chunks == 1:
        return [whole]
    if (
        any(isinstance(leaf, Tensor) for leaf in compat.tree_leaves(targets))
        and count_samples(targets) != rows
    ):
        raise ShardwiseError(
            f"The inputs have {rows} rows and the targets {count_samples(targets)}, so they cannot be cut into "
            "microbatches together. Put the batch dimension first in both, and flatten inside the loss function."
        )
    microbatches = []
    for index in range(chunks):
        part = slice(-(-rows * index // chunks), -(-rows * (index + 1) // chunks))

        def cut(value: Any, part: slice = part) -> Any:
            # A copy, or an in-place change to one microbatch would invalidate the others' graphs.
            return value[part].clone() if isinstance(value, Tensor) and value.shape[:1] == (rows,) else value

        microbatch = Microbatch(*compat.tree_map(cut, (whole.args, whole.kwargs, targets)))
        microbatch.weight = _counted(microbatch.targets, loss_fn, part.stop - part.start)
        microbatches.append(microbatch)
    total = sum(microbatch.weight for microbatch in microbatches)
    for microbatch in microbatches:
        microbatch.weight = 1.0 if getattr(loss_fn, "reduction", None) == "sum" else microbatch.weight / total
    return microbatches


def _counted(targets: Any, loss_fn: Any, rows: int) -> float | Tensor:
    """What a mean loss divides by. For class indices that leaves out padding, and follows class weights."""
    if not isinstance(targets, Tensor) or targets.dtype != torch.int64:
        return rows
    valid = targets != getattr(loss_fn, "ignore_index", -100)
    if isinstance(class_weights := getattr(loss_fn, "weight", None), Tensor) and hasattr(
        loss_fn, "ignore_index"
    ):
        return (class_weights.to(targets.device)[targets * valid] * valid).sum()
    return valid.sum()
