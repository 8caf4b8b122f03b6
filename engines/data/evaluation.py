"""Collects per-sample results from all ranks, each sample once."""

from typing import Any

import torch
from torch import Tensor

from shardwise.engines.batch import Batches
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.modules.batches import map_leaves
from shardwise.engines.parallelism import Parallelism

_DETACHED = (
    "The loss is computed from gather_samples, which detaches its result, so no gradient would flow back through "
    "it. Use engine.all_gather or, if none should flow, detach the tensor first."
)


def gather_samples(values: Any, batches: Batches, parallelism: Parallelism) -> Any:
    tensors: list[Any] = []
    map_leaves(tensors.append, values)
    for tensor in tensors:
        if not isinstance(tensor, Tensor) or not tensor.ndim:
            raise ShardwiseError(
                "gather_samples takes tensors with one row for each sample. A mean over a batch cannot be "
                "joined with those of other batches: compute the loss with reduction='none'."
            )
    is_filler = batches.for_results(values).is_filler
    rows = [tensor.detach()[: 0 if is_filler else None].to("cpu", copy=True) for tensor in tensors]
    # By data rank, which ranks that split one model have in common.
    shares = dict(parallelism.world.lockstep.gather("gather_samples", (parallelism.data_rank, rows)))
    columns = zip(*(shares[rank] for rank in sorted(shares)), strict=True)

    def join(tensor: Tensor) -> Tensor:
        parts = next(columns)
        joined = torch.cat([part for part in parts if len(part)] or parts[:1]).to(tensor.device)
        if tensor.requires_grad:
            batches.spoil(joined, _DETACHED)
        return joined

    return map_leaves(join, values)
