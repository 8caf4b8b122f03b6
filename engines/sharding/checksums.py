"""A checksum of a tensor's bits."""

import functools

import torch
from torch import Tensor

from shardwise.engines.sharding.shards import as_bytes

# A prime, so that rows which change places rarely stay in their columns.
_COLUMNS = 1021


@torch.no_grad()
def checksum(tensor: Tensor) -> Tensor:
    """A 0-dim int64, in one pass and without a copy. Integer sums wrap, so no device or order changes it."""
    tensor = tensor.coalesce().values() if tensor.is_sparse else tensor.detach()
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True))
    words = as_bytes(tensor).view(torch.int16 if tensor.element_size() > 1 else torch.int8)
    weights, whole = _weights(words.device), len(words) - len(words) % _COLUMNS
    total = (words[whole:] * weights[: len(words) - whole]).sum()
    if whole:
        total += (words[:whole].view(-1, _COLUMNS).sum(0, dtype=words.dtype) * weights.flip(0)).sum()
    return total


@functools.cache
def _weights(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    with torch.inference_mode(False):
        return torch.randint(2**62, (_COLUMNS,), generator=generator, device="cpu").to(device)
