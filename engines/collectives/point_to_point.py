"""Collectives from gloo's send and receive.

Its own reduce-scatter sends as much as an all-reduce, and its reductions round 16-bit values at every hop. Here
each segment goes straight to its rank. gloo's thread moves the bytes, while the caller computes.
"""

import datetime
import functools
import socket
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from shardwise.engines.collectives.base import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    REDUCE_SCATTER,
    Collectives,
    Finish,
    Waiting,
    even_sizes,
    mean_into,
    segments,
)
from shardwise.engines.collectives.links import disconnect, from_all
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
        # gloo's word that it is ready to receive queues behind the data of a send, and the two directions then
        # take turns. That halves a link's speed, but within a node it saves CPU time: gloo's thread would spin
        # on the lock that a sender holds.
        with waiting("connecting the ranks"):
            self._sends_first = len(set(from_all(group, socket.gethostname()))) == 1
        self._worker = Worker("shardwise-all-reduce", functools.partial(disconnect, group))

    @override
    def close(self) -> None:
        self._worker.close()
        super().close()

    @override
    def _reduce_scatter(self, output: Tensor, flat: Tensor, sizes: Sequence[int]) -> Finish:
        return self._send_terms(output, segments(flat, sizes), self._signature, REDUCE_SCATTER)

    @override
    def _all_gather(self, flat: Tensor, sizes: Sequence[int]) -> Finish:
        return self._share(segments(flat, sizes), self._signature, ALL_GATHER)

    @override
    def _all_reduce(self, flat: Tensor, source: Tensor | None) -> Finish:
        if source is not None:
            flat.copy_(source)
        parts, tag = segments(flat, even_sizes(len(flat), self.size)), self._signature

        # One at a time, so that only one holds receive buffers however many are waiting, and the caller never does.
        @torch.inference_mode()
        def reduce_and_share() -> Finish:
            self._send_terms(parts[self.rank], parts, tag, ALL_REDUCE)()
            return self._share(parts, tag ^ 1, ALL_REDUCE)

        job = self._worker.submit(reduce_and_share)

        def finish() -> None:
            with self._waiting(ALL_REDUCE):
                job.result()()

        return finish

    @override
    def _all_to_all(self, output: Tensor, flat: Tensor, sizes: Sequence[Sequence[int]]) -> Finish:
        leaving, arriving = (
            segments(flat, sizes[self.rank]),
            segments(output, [one[self.rank] for one in sizes]),
        )
        works = self._swap(
            [leaving[at] for at in self._peers], [arriving[at] for at in self._peers], self._signature
        )
        arriving[self.rank].copy_(leaving[self.rank])
        return self._finish(ALL_TO_ALL, works)

    def _share(self, parts: Sequence[Tensor], tag: int, activity: str) -> Finish:
        works = self._swap([parts[self.rank]] * len(self._peers), [parts[peer] for peer in self._peers], tag)
        return self._finish(activity, works)

    def _send_terms(self, output: Tensor, parts: Sequence[Tensor], tag: int, activity: str) -> Finish:
        own = parts[self.rank]
        # The first term arrives in `output`, unless that is this rank's own term.
        direct = [output] * (output.dtype == own.dtype and output.data_ptr() != own.data_ptr())
        with torch.inference_mode(False):  # which may have ended when they are summed
            arrivals = direct + [torch.empty_like(own) for _ in self._peers[len(direct) :]]
        works = self._swap([parts[peer] for peer in self._peers], arrivals, tag)
        held = [output, own, *arrivals]

        def reduce() -> None:
            mean_into(held[0], held[1:])
            held.clear()  # this function is remembered, and must not keep the gradients alive

        return self._finish(activity, works, reduce)

    def _swap(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor], tag: int) -> list["_Transfer"]:
        with self._waiting("sending to the other ranks"):
            if (group := self.group) is None:
                raise ConnectionAbortedError
            moves = [(group.send, outgoing), (group.recv, incoming)]
            return [
                _Transfer(move([tensor.view(torch.uint8)], peer, tag), self._timeout)
                for move, tensors in (moves if self._sends_first else moves[::-1])
                for peer, tensor in zip(self._peers, tensors, strict=True)
                if tensor.numel()
            ]


class _Transfer:
    """gloo's send and receive keep the timeout that their group was made with, unless given one."""

    def __init__(self, work: Any, timeout: datetime.timedelta) -> None:
        self._work, self._timeout = work, timeout

    def wait(self) -> None:
        self._work.wait(self._timeout)
