"""Collects per-sample results from all ranks, each sample once."""

from typing import Any

import torch
from torch import Tensor

from shardwise.engines import compat
from shardwise.engines.data.weights import BatchInHand
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.parallelism import Parallelism


def gather_samples(values: Any, in_hand: BatchInHand, parallelism: Parallelism) -> Any:
    leaves, structure = compat.tree_flatten(values)
    for leaf in leaves:
        if not isinstance(leaf, Tensor) or not leaf.ndim:
            raise ShardwiseError(
                "gather_samples takes tensors with one row for each sample. A mean over a batch cannot be "
                "joined with those of other batches: compute the loss with reduction='none'."
            )
    is_filler = in_hand.share is not None and not in_hand.share.samples
    rows = [leaf.detach()[: 0 if is_filler else None].to("cpu", copy=True) for leaf in leaves]
    # By data rank, which ranks that split one model have in common.
    shares = dict(parallelism.world.lockstep.gather("gather_samples", (parallelism.data_rank, rows)))
    joined = []
    for position, leaf in enumerate(leaves):
        parts = [shares[rank][position] for rank in sorted(shares)]
        joined.append(torch.cat([part for part in parts if len(part)] or parts[:1]).to(leaf.device))
    return compat.tree_unflatten(joined, structure)
