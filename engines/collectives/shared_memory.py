"""Collectives between CPU ranks of one node, through small staging buffers in shared memory.

A tensor crosses in rounds. In each, a rank writes to one half of its own segment, signals the others, and on
their signals reads from theirs. The halves alternate, so one signal a round is enough: a rank writes to a
half again only after the next signals, which the others give only after reading it. Weights and gradients
stay private.

The segments are memfds, passed over sockets. So nothing is left after SIGKILL, and the size of /dev/shm does
not matter.
"""

import contextlib
import functools
import mmap
import os
import select
import socket
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from shardwise.engines import compat
from shardwise.engines.collectives.base import (
    ALL_GATHER,
    ALL_TO_ALL,
    REDUCE_SCATTER,
    Collectives,
    Finish,
    Waiting,
    even_sizes,
    mean_into,
    segments,
)
from shardwise.engines.collectives.links import Sockets, close_all, connect_locally, from_all, shut_down


class SharedSegments(NamedTuple):
    #: Every rank's segment, as bytes.
    memory: list[Tensor]
    sockets: Sockets


class SharedMemoryCollectives(Collectives):
    """The copying needs this core, so a collective is done before it returns, but for the last round's read.

    That may wait until `Finish` or the next collective, so a rank that is ahead goes on computing.
    """

    def __init__(
        self, group: dist.ProcessGroup, device: torch.device, waiting: Waiting, shared: SharedSegments
    ) -> None:
        super().__init__(group, device, waiting)
        self._shared = shared
        self._peers = [rank for rank in range(self.size) if rank != self.rank]
        self._rounds = 0
        self._unread: tuple[str, bytes, Callable[[], None]] | None = None
        self._arrivals = select.poll()
        for connection in shared.sockets.values():
            self._arrivals.register(connection, select.POLLIN)
        self._halves: dict[torch.dtype, list[list[Tensor]]] = {}

    @staticmethod
    def segment_bytes(ranks: int) -> int:
        """Every rank maps all segments, so together they stay near 8 MiB, which also fits in cache."""
        return 2 * max(4 * 2**20 // ranks // 4096, ranks) * 4096

    @override
    def _reduce_scatter(self, output: Tensor, flat: Tensor, sizes: Sequence[int]) -> Finish:
        parts = segments(flat, sizes)
        step = self._capacity(flat) // len(self._peers)
        for start in range(0, max(sizes), step):
            staging = self._next_round(flat.dtype)
            for place, peer in enumerate(self._peers):
                chunk = parts[peer][start : start + step]
                staging[self.rank][place * step : place * step + chunk.numel()].copy_(chunk)
            terms = [parts[self.rank][start : start + step]]
            for peer in self._peers:
                place = self.rank - (self.rank > peer)
                terms.append(staging[peer][place * step : place * step + terms[0].numel()])
            self._post(REDUCE_SCATTER, functools.partial(mean_into, output[start : start + step], terms))
        return self._catch_up

    @override
    def _all_gather(self, flat: Tensor, sizes: Sequence[int]) -> Finish:
        parts = segments(flat, sizes)
        step = self._capacity(flat)
        for start in range(0, max(sizes), step):
            staging = self._next_round(flat.dtype)
            chunk = parts[self.rank][start : start + step]
            staging[self.rank][: chunk.numel()].copy_(chunk)
            chunks = [parts[peer][start : start + step] for peer in self._peers]
            staged = [staging[peer][: one.numel()] for peer, one in zip(self._peers, chunks, strict=True)]
            self._post(ALL_GATHER, functools.partial(compat.foreach_copy_, chunks, staged))
        return self._catch_up

    @override
    def _all_reduce(self, flat: Tensor, source: Tensor | None) -> Finish:
        # Each element is summed by one rank, so all end with the same bits.
        sizes = even_sizes(flat.numel(), self.size)
        self._reduce_scatter(segments(flat, sizes)[self.rank], flat if source is None else source, sizes)
        return self._all_gather(flat, sizes)

    @override
    def _all_to_all(self, output: Tensor, flat: Tensor, sizes: Sequence[Sequence[int]]) -> Finish:
        leaving, arriving = (
            segments(flat, sizes[self.rank]),
            segments(output, [one[self.rank] for one in sizes]),
        )
        step = self._capacity(flat) // len(self._peers)
        longest = max(size for at, row in enumerate(sizes) for to, size in enumerate(row) if at != to)
        for start in range(0, longest, step):
            staging = self._next_round(flat.dtype)
            for place, peer in enumerate(self._peers):
                chunk = leaving[peer][start : start + step]
                staging[self.rank][place * step : place * step + chunk.numel()].copy_(chunk)
            chunks = [arriving[peer][start : start + step] for peer in self._peers]
            staged = [
                staging[peer][(self.rank - (self.rank > peer)) * step :][: chunk.numel()]
                for peer, chunk in zip(self._peers, chunks, strict=True)
            ]
            self._post(ALL_TO_ALL, functools.partial(compat.foreach_copy_, chunks, staged))
        arriving[self.rank].copy_(leaving[self.rank])
        return self._catch_up

    @override
    def interrupt(self) -> None:
        shut_down(self._shared.sockets)

    @override
    def close(self) -> None:
        super().close()
        self._unread = None
        close_all(self._shared.sockets)
        self._shared.memory.clear()
        self._halves.clear()

    @override
    def _broadcast(self, flat: Tensor, source: int) -> Finish:
        return self._all_gather(flat, [flat.numel() * (rank == source) for rank in range(self.size)])

    def _capacity(self, flat: Tensor) -> int:
        return self.segment_bytes(self.size) // 2 // flat.element_size()

    def _next_round(self, dtype: torch.dtype) -> list[Tensor]:
        """Every rank's half for this round."""
        self._catch_up()
        if dtype not in self._halves:
            with torch.inference_mode(False):  # they are written to outside it too
                pairs = [segment.view(dtype).view(2, -1) for segment in self._shared.memory]
                self._halves[dtype] = [[pair[half] for pair in pairs] for half in (0, 1)]
        self._rounds += 1
        return self._halves[dtype][self._rounds % 2]

    def _post(self, activity: str, read: Callable[[], None]) -> None:
        """Tell the others that this round is written. `read` runs once all have said so.

        The system calls also order the memory accesses on either side, on any processor.
        """
        signal = self._signature.to_bytes(4)
        try:  # it never blocks, so only a failure needs the watchdog, which costs time
            for connection in self._shared.sockets.values():
                connection.sendall(signal, socket.MSG_NOSIGNAL)
        except OSError:
            with self._waiting(activity):
                raise
        self._unread = activity, signal, read
        if len(self._arrivals.poll(0)) == len(self._peers):  # at once, the data is still in cache
            self._catch_up()

    def _catch_up(self) -> None:
        if self._unread is None:
            return
        (activity, signal, read), self._unread = self._unread, None
        with self._waiting(activity):
            for connection in self._shared.sockets.values():
                if connection.recv(len(signal)) != signal:
                    # That rank has left, or is in another collective, which the watchdog will name.
                    while connection.recv(len(signal)):
                        pass
                    raise ConnectionResetError
        read()


def share_segments(group: dist.ProcessGroup, size: int, timeout: float) -> SharedSegments | None:
    """All ranks of `group` must call. Either all get segments of `size` bytes, or all get None."""
    if (sockets := connect_locally(group, timeout)) is None:
        return None
    memory: dict[int, Tensor] = {}
    with contextlib.ExitStack() as descriptors:
        own = []
        with contextlib.suppress(OSError):
            descriptor = _nameless_memory()
            descriptors.callback(os.close, descriptor)
            os.posix_fallocate(descriptor, 0, size)  # fails now, where a first write would be SIGBUS
            memory[group.rank()] = _map(descriptor, size)
            own = [descriptor]
        for connection in sockets.values():
            socket.send_fds(connection, [b"\0"], own)
        for peer, connection in sockets.items():
            for received in socket.recv_fds(connection, 1, 1)[1]:
                descriptors.callback(os.close, received)
                with contextlib.suppress(OSError):
                    memory[peer] = _map(received, size)
    if not all(from_all(group, len(memory) == group.size())):
        close_all(sockets)
        return None
    return SharedSegments([memory[rank] for rank in sorted(memory)], sockets)


def _nameless_memory() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("shardwise")
    # A Python built against an old glibc, as conda's is. If /dev/shm is too small, the ranks fall back.
    return os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR, 0o600)


@torch.inference_mode(False)
def _map(descriptor: int, size: int) -> Tensor:
    return torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)
