"""What every transport offers. The base class is itself the transport of a rank that is alone."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.engines import compat
from shardwise.engines.sharding.shards import as_bytes

#: Completes a started collective. On CUDA it makes the current stream wait, not the host.
Finish = Callable[[], None]
Waiting = Callable[[str], AbstractContextManager[None]]

_BROADCAST_BYTES = 4 * 2**20


def finished() -> None:
    """The `Finish` of a collective that was complete when it returned."""


class Collectives:
    """All ranks of the group call each method in one order, with flat contiguous tensors on `device`.

    `sizes[r]` is the length of rank r's segment of `flat`. Segments follow each other and may be empty.
    """

    #: How many buffers keep the transport busy: one, if it moves no bytes in the background.
    buffers_in_flight = 1

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device, waiting: Waiting) -> None:
        self.group, self.device, self._waiting = group, device, waiting
        self.rank = group.rank() if group is not None else 0
        self.size = group.size() if group is not None else 1

    @property
    def blocks_the_host(self) -> bool:
        """Whether a collective that the ranks disagree on would stop this thread before it can say so."""
        return self.group is None or dist.get_backend(self.group) != "nccl"

    def start_reduce_scatter(self, output: Tensor, flat: Tensor, sizes: Sequence[int]) -> Finish:
        """Put the ranks' mean of this rank's segment in `output`, which may be that segment itself.

        On a GPU, the rest of `flat` is undefined afterwards.
        """
        output.copy_(flat)
        return finished

    def start_all_gather(self, flat: Tensor, sizes: Sequence[int]) -> Finish:
        """Fill each segment from the rank that it belongs to."""
        return finished

    def start_all_reduce(self, flat: Tensor, source: Tensor | None = None) -> Finish:
        """Put the ranks' mean of `source` in `flat`, or else of `flat` itself. `source` is read at once."""
        if source is not None:
            flat.copy_(source)
        return finished

    def sum_(self, tensor: Tensor) -> None:
        if self.size > 1:
            with self._waiting("a sum over the ranks"):
                dist.all_reduce(tensor, group=self.group)

    def broadcast_(self, tensors: Iterable[Tensor], source: int = 0) -> None:
        """Give tensors of any layout and device the values they have on the group's rank `source`."""
        if self.size == 1:
            return
        batch: list[Tensor] = []
        held = 0
        for tensor in tensors:
            # `.data`, because autograd may have saved the tensor and would refuse a new version of it.
            tensor = tensor.data
            if batch and (tensor.dtype != batch[0].dtype or held + tensor.nbytes > _BROADCAST_BYTES):
                self._broadcast_batch(batch, source)
                batch, held = [], 0
            batch.append(tensor)
            held += tensor.nbytes
        if batch:
            self._broadcast_batch(batch, source)

    def close(self) -> None:
        self.group = None  # whose threads keep polling for as long as anything refers to it

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # a copy of a model with synchronised BatchNorm talks to the same ranks

    def _broadcast_batch(self, batch: list[Tensor], source: int) -> None:
        in_place = len(batch) == 1 and batch[0].is_contiguous() and batch[0].device == self.device
        if in_place:
            flat = batch[0].view(-1)
        elif self.rank == source:
            flat = torch.cat([tensor.reshape(-1).to(self.device) for tensor in batch])
        else:
            flat = torch.empty(sum(t.numel() for t in batch), dtype=batch[0].dtype, device=self.device)
        if not flat.numel():
            return
        self._broadcast_bytes(as_bytes(flat), source)
        if not in_place and self.rank != source:
            pieces = flat.split([tensor.numel() for tensor in batch])
            compat.foreach_copy_(batch, [p.view(t.shape) for p, t in zip(pieces, batch, strict=True)])

    def _broadcast_bytes(self, flat: Tensor, source: int) -> None:
        with self._waiting("a broadcast"):
            dist.broadcast(flat, group=self.group, group_src=source)

    def _finish(self, activity: str, works: Iterable[Any], then: Callable[[], object] = finished) -> Finish:
        """A `Finish` that waits for `works` and calls `then`, however often it is called itself."""
        pending = [list(works)]

        def finish() -> None:
            if pending:
                with self._waiting(activity):
                    for work in pending.pop():
                        work.wait()
                then()

        return finish


def segments(flat: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """Views that an in-place collective may write to, which those of `split` are not under autograd."""
    stops = itertools.accumulate(sizes)
    return [flat[stop - size : stop] for size, stop in zip(sizes, stops, strict=True)]


def mean_into(output: Tensor, terms: Sequence[Tensor]) -> None:
    """The mean of two or more tensors. `output` may be the first of them."""
    if output.dtype in (torch.float16, torch.bfloat16):  # the sum would round at each term, or overflow
        total = terms[0].float()
        for term in terms[1:]:
            total += term
        output.copy_(total.div_(len(terms)))
        return
    if len(terms) == 2:  # in one pass over memory
        torch.lerp(terms[0], terms[1], 0.5, out=output)
        return
    torch.add(terms[0], terms[1], out=output)
    for term in terms[2:]:
        output += term
    output.mul_(1 / len(terms))
