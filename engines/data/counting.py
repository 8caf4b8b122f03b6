"""How many samples a batch holds, and what a mean loss over it divides by."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from shardwise.engines.modules.batches import leaves


def count_samples(batch: Any) -> int:
    """For a batch that no sampler has counted: the length of its first tensor that is not empty."""
    found = leaves(batch)
    lengths = [
        int(leaf.batch_sizes[0]) if isinstance(leaf, PackedSequence) else leaf.shape[0]
        for leaf in found
        if isinstance(leaf, PackedSequence) or (isinstance(leaf, Tensor) and leaf.ndim)
    ] or [leaf.shape[0] for leaf in found if getattr(leaf, "ndim", 0)]
    return next(filter(None, lengths), 0) if lengths else 1


def loss_denominator(loss_fn: Any, targets: Any, samples: int) -> float | Tensor:
    """What `loss_fn`'s mean divides by, up to a factor that all parts of a batch share.

    For class indices that leaves out padding and follows class weights. It stays on the targets' device.
    """
    if not isinstance(targets, Tensor) or targets.dtype != torch.int64:
        return samples
    counted = targets != getattr(loss_fn, "ignore_index", -100)
    class_weights = getattr(loss_fn, "weight", None)
    if isinstance(class_weights, Tensor) and hasattr(loss_fn, "ignore_index"):
        return (class_weights.to(targets.device)[targets * counted] * counted).sum()
    return counted.sum()
