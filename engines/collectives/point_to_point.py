"""Collectives from gloo's send and receive.

Its own reduce-scatter sends as much as an all-reduce, and its reductions round 16-bit values at every hop. Here
each segment goes straight to its rank. gloo's thread moves the bytes, while the caller computes.
"""

import collections
import datetime
import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from shardwise.engines.collectives.base import (
    ALL_GATHER,
    ALL_REDUCE,
    REDUCE_SCATTER,
    Collectives,
    Finish,
    Waiting,
    even_sizes,
    mean_into,
    segments,
)
from shardwise.engines.collectives.links import disconnect
from shardwise.engines.collectives.worker import Worker


class PointToPointCollectives(Collectives):
    """A transfer's tag is its collective's signature, so ranks that disagree never mix their bytes."""

    buffers_in_flight = 2

    def __init__(
        self, group: dist.ProcessGroup, device: torch.device, waiting: Waiting, timeout: float
    ) -> None:
        super().__init__(group, device, waiting)
        self._timeout = datetime.timedelta(seconds=timeout)
        # Each rank starts with its next neighbour, so that no link serves everybody at once.
        self._peers = [(self.rank + step) % self.size for step in range(1, self.size)]
        #: Receive buffers that no reduction uses.
        self._free: collections.deque[Tensor] = collections.deque(maxlen=self.buffers_in_flight)
        self._scatters: collections.deque[Finish] = collections.deque()
        self._worker = Worker("shardwise-all-reduce", functools.partial(disconnect, group))

    @override
    def close(self) -> None:
        self._worker.close()
        self._free.clear()
        self._scatters.clear()
        super().close()

    @override
    def _reduce_scatter(self, output: Tensor, flat: Tensor, sizes: Sequence[int]) -> Finish:
        if len(self._scatters) == self.buffers_in_flight:
            self._scatters.popleft()()
        self._scatters.append(self._send_terms(output, segments(flat, sizes), REDUCE_SCATTER))
        return self._scatters[-1]

    @override
    def _all_gather(self, flat: Tensor, sizes: Sequence[int]) -> Finish:
        parts, tag = segments(flat, sizes), self._signature
        works = self._post("recv", [parts[peer] for peer in self._peers], tag)
        works += self._post("send", [parts[self.rank]] * len(self._peers), tag)
        return self._finish(ALL_GATHER, works)

    @override
    def _all_reduce(self, flat: Tensor, source: Tensor | None) -> Finish:
        if source is not None:
            flat.copy_(source)
        parts, tag = segments(flat, even_sizes(len(flat), self.size)), self._signature ^ 1
        # A rank's mean arrives only after that rank has received what it overwrites.
        works = self._post("recv", [parts[peer] for peer in self._peers], tag)
        reduce = self._send_terms(parts[self.rank], parts, ALL_REDUCE)

        @torch.inference_mode()
        def second_half() -> Finish:
            reduce()
            sends = self._post("send", [parts[self.rank]] * len(self._peers), tag)
            return self._finish(ALL_REDUCE, works + sends)

        job = self._worker.submit(second_half)
        return lambda: job.result()()

    def _send_terms(self, output: Tensor, parts: Sequence[Tensor], activity: str) -> Finish:
        own, count = parts[self.rank], len(self._peers)
        buffer = self._buffer(own.nbytes * count)
        arrivals = segments(buffer[: own.nbytes * count].view(own.dtype), [len(own)] * count)
        works = self._post("recv", arrivals, self._signature)
        works += self._post("send", [parts[peer] for peer in self._peers], self._signature)
        held = [buffer, output, own, *arrivals]

        def reduce() -> None:
            mean_into(held[1], held[2:])
            self._free.append(held[0])
            held.clear()  # this function is remembered, and must not keep the gradients alive

        return self._finish(activity, works, reduce)

    def _buffer(self, length: int) -> Tensor:
        buffer = self._free.pop() if self._free else None
        if buffer is not None and len(buffer) >= length:
            return buffer
        del buffer
        with torch.inference_mode(False):
            return torch.empty(length, dtype=torch.uint8, device="cpu")

    def _post(self, verb: str, tensors: Sequence[Tensor], tag: int) -> list["_Transfer"]:
        """Receives go first: gloo's word that it is ready for one would queue behind the data of a send."""
        with self._waiting("sending to the other ranks"):
            if self.group is None:
                raise ConnectionAbortedError
            move = getattr(self.group, verb)
            return [
                _Transfer(move([tensor.view(torch.uint8)], peer, tag), self._timeout)
                for peer, tensor in zip(self._peers, tensors, strict=True)
                if tensor.numel()
            ]


class _Transfer:
    """gloo's send and receive keep the timeout that their group was made with, unless given one."""

    def __init__(self, work: Any, timeout: datetime.timedelta) -> None:
        self._work, self._timeout = work, timeout

    def wait(self) -> None:
        self._work.wait(self._timeout)
