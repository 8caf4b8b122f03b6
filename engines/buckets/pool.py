"""The few buffers through which gradients pass on their way to the ranks that own them."""

import collections

import torch
from torch import Tensor

from shardwise.engines.collectives import Finish


class BufferPool:
    """One buffer is filled while the one before it travels."""

    def __init__(self, device: torch.device, capacity: int) -> None:
        self._device, self._capacity = device, capacity
        self._lent: collections.deque[tuple[Tensor | None, Finish]] = collections.deque()

    def borrow(self, numel: int, dtype: torch.dtype, finish: Finish) -> Tensor:
        """A flat tensor that is the caller's until the pool calls `finish`, which must bear a second call."""
        needed, buffer = numel * dtype.itemsize, self._take_back()
        if buffer is None or buffer.numel() < needed:
            del buffer  # before its successor is allocated
            buffer = torch.empty(needed, dtype=torch.uint8, device=self._device)
        self._lent.append((buffer, finish))
        return buffer[:needed].view(dtype)

    def await_turn(self, finish: Finish) -> None:
        """As `borrow`, for a bucket that needs no buffer. The number in transit bounds their memory."""
        self._lent.append((self._take_back(), finish))

    def _take_back(self) -> Tensor | None:
        if len(self._lent) < self._capacity:
            return None
        buffer, finish = self._lent.popleft()
        finish()
        return buffer
