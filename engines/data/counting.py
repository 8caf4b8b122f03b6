"""What a mean loss over a batch divides by, for the losses that hosts log."""

from typing import Any

import torch
from torch import Tensor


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
