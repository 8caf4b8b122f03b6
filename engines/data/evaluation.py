"""Collects per-sample results from all ranks, each sample once."""

import warnings
from typing import Any

import torch
from torch import Tensor

from shardwise.engines.data.weights import BatchWeights
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.modules.batches import map_leaves
from shardwise.engines.parallelism import Parallelism


def gather_samples(values: Any, weights: BatchWeights, parallelism: Parallelism) -> Any:
    tensors: list[Any] = []
    map_leaves(tensors.append, values)
    for tensor in tensors:
        if not isinstance(tensor, Tensor) or not tensor.ndim:
            raise ShardwiseError(
                "gather_samples takes tensors with one row for each sample. A mean over a batch cannot be "
                "joined with those of other batches: compute the loss with reduction='none'."
            )
    if any(tensor.requires_grad for tensor in tensors) and not weights.has_warned_of_detaching:
        weights.has_warned_of_detaching = True
        warnings.warn(
            "gather_samples detaches its result, so no gradient flows back through it. For a loss over all "
            "ranks' samples use engine.all_gather. For a metric, detach the tensor first.",
            stacklevel=3,
        )
    is_filler = weights.for_results(values).is_filler
    rows = [tensor.detach()[: 0 if is_filler else None].to("cpu", copy=True) for tensor in tensors]
    # By data rank, which ranks that split one model have in common.
    shares = dict(parallelism.world.lockstep.gather("gather_samples", (parallelism.data_rank, rows)))
    columns = zip(*(shares[rank] for rank in sorted(shares)), strict=True)

    def join(tensor: Tensor) -> Tensor:
        parts = next(columns)
        return torch.cat([part for part in parts if len(part)] or parts[:1]).to(tensor.device)

    return map_leaves(join, values)
