"""Gives the ranks of one Linux node a memory segment each, which all can read.

The segments are memfds, passed over sockets. So nothing is left after SIGKILL, and the size of /dev/shm does
not matter.
"""

import contextlib
import dataclasses
import mmap
import os
import socket

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.engines.collectives.local_sockets import Sockets, close_all, connect_locally, from_all


@dataclasses.dataclass
class SharedSegments:
    #: Every rank's segment, as bytes.
    memory: list[Tensor]
    sockets: Sockets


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
