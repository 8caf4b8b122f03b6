"""Keeps the copies of a parameter equal, bit for bit, where several ranks compute its gradient."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise.engines.collectives import Collectives
from shardwise.engines.parallelism import Parallelism, stored_gradient


@torch.no_grad()
def follow_first_gradients(
    parameters: Sequence[Tensor], holders: Collectives, parallelism: Parallelism
) -> None:
    """Give all `holders` the first one's reduced gradients. Their masters and optimizer state then agree too."""
    pairs = [(parallelism.gradient(one), stored_gradient(parallelism, one)) for one in parameters]
    found = [(shown, stored) for shown, stored in pairs if shown is not None and stored is not None]
    holders.broadcast_(sorted((stored for _, stored in found), key=lambda gradient: str(gradient.dtype)))
    for shown, stored in found:
        if shown.dtype != stored.dtype:
            shown.copy_(stored)
