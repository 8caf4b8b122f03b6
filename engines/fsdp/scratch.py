"""Reuses the CPU buffers that FSDP2 asks for around every collective.

CUDA has a caching allocator. malloc hands blocks this large back to the kernel, and touching their pages anew
costs more than the collective.
"""

import weakref

import numpy
import torch
from torch import Tensor


class Scratch:
    def __init__(self) -> None:
        self._idle: list[Tensor] = []

    def take(self, numel: int, dtype: torch.dtype) -> Tensor:
        """A flat tensor whose memory comes back here when the last view of it is gone."""
        needed = numel * dtype.itemsize
        if not needed:
            return torch.empty(0, dtype=dtype)
        self._idle.sort(key=len)
        fitting = next((at for at, block in enumerate(self._idle) if len(block) >= needed), None)
        if fitting is None:
            self._idle.clear()  # all are too small, and the new one serves whatever they did
        block = (
            torch.empty(needed, dtype=torch.uint8, device="cpu")
            if fitting is None
            else self._idle.pop(fitting)
        )
        lease: numpy.ndarray = block.numpy()[:needed]
        weakref.finalize(lease, self._idle.append, block).atexit = False
        return torch.from_numpy(lease).view(dtype)
