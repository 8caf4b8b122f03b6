"""Gradients of what the engine has not prepared, such as an input, or a temperature that it first meets at a step.

The engine multiplies a loss by the fp16 scale or by a microbatch's provisional weight, and corrects the gradients
afterwards. Such a factor reaches every leaf, so the correction must too.
"""

from collections.abc import Container, Iterable

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from shardwise.engines.sharding.on_demand import is_gathered_copy


class OtherLeaves:
    """Those that passes reach while it lives. Weakly: most are a checkpoint's or a stage's inputs, and soon end."""

    def __init__(self, prepared: Container[Tensor]) -> None:
        self._prepared = prepared
        self._earlier = WeakIdKeyDictionary()

    def note(self, leaves: Iterable[Tensor]) -> None:
        """Before a pass adds to them."""
        for leaf in leaves:
            if leaf in self._prepared or is_gathered_copy(leaf):
                continue
            if leaf.grad is None or leaf not in self._earlier:
                self._earlier[leaf] = None if leaf.grad is None else leaf.grad.clone()

    def rescale(self, factor: float | Tensor) -> None:
        """Multiply what the passes have added."""
        for leaf, earlier in self._earlier.items():
            if leaf in self._prepared or (gradient := leaf.grad) is None:
                continue
            here = factor.to(gradient.device) if isinstance(factor, Tensor) else factor
            with torch.enable_grad():
                rescaled = gradient * here if earlier is None else gradient * here + earlier * (1 - here)
            # A new gradient is replaced, because a checkpoint may have passed that very tensor on.
            if earlier is None or rescaled.requires_grad or rescaled.is_sparse:
                leaf.grad = rescaled.to(gradient.dtype)
            else:
                gradient.copy_(rescaled)
