"""Collectives from gloo's send and receive, because its reduce-scatter sends as much as an all-reduce."""

import collections
import datetime
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from shardwise.engines.collectives.base import Finish, Waiting, mean_into, segments
from shardwise.engines.collectives.native import NativeCollectives


class PointToPointCollectives(NativeCollectives):
    def __init__(
        self, group: dist.ProcessGroup, device: torch.device, waiting: Waiting, timeout: float
    ) -> None:
        super().__init__(group, device, waiting)
        self._timeout = datetime.timedelta(seconds=timeout)
        # Each rank starts with its next neighbour, so that no link serves everybody at once.
        self._peers = [(self.rank + step) % self.size for step in range(1, self.size)]
        self._tags = itertools.cycle(range(2**16))
        #: Receive buffers, oldest use first, each with the reduction that uses it and its unsummed terms.
        self._inboxes: collections.deque[tuple[Tensor, Finish, list[Tensor]]] = collections.deque()

    @override
    def start_reduce_scatter(self, output: Tensor, flat: Tensor, sizes: Sequence[int]) -> Finish:
        parts = segments(flat, sizes)
        needed = output.nbytes * len(self._peers)
        inbox = self._inbox(needed)
        arrivals = segments(inbox[:needed].view(flat.dtype), [output.numel()] * len(self._peers))
        works = self._swap([parts[peer] for peer in self._peers], arrivals)
        terms = [output, parts[self.rank], *arrivals]

        def reduce() -> None:
            mean_into(terms[0], terms[1:])
            terms.clear()  # the inbox remembers this function, which must not keep the gradients alive

        finish = self._finish("a reduce-scatter", works, reduce)
        self._inboxes.append((inbox, finish, terms))
        return finish

    @override
    def start_all_gather(self, flat: Tensor, sizes: Sequence[int]) -> Finish:
        parts = segments(flat, sizes)
        works = self._swap([parts[self.rank]] * len(self._peers), [parts[peer] for peer in self._peers])
        return self._finish("an all-gather", works)

    def _inbox(self, needed: int) -> Tensor:
        oldest_is_free = self._inboxes and not self._inboxes[0][2]
        if oldest_is_free or len(self._inboxes) >= self.buffers_in_flight:
            inbox, finish, _ = self._inboxes.popleft()
            finish()
            if inbox.numel() >= needed:
                return inbox
        return torch.empty(needed, dtype=torch.uint8)

    def _swap(self, outgoing: list[Tensor], incoming: list[Tensor]) -> list["_Transfer"]:
        assert self.group is not None
        tag = next(self._tags)
        # Sends come first, which gloo serves with less system time than the other order.
        with self._waiting("sending to the other ranks"):
            works = [
                move([tensor.view(torch.uint8)], peer, tag)
                for move, tensors in ((self.group.send, outgoing), (self.group.recv, incoming))
                for peer, tensor in zip(self._peers, tensors, strict=True)
                if tensor.numel()
            ]
        return [_Transfer(work, self._timeout) for work in works]


class _Transfer:
    """gloo's send and receive keep the timeout that their group was made with, unless given one."""

    def __init__(self, work: Any, timeout: datetime.timedelta) -> None:
        self._work, self._timeout = work, timeout

    def wait(self) -> None:
        self._work.wait(self._timeout)
