"""Gives the ranks of one Linux host a memory segment each, which all can read, and a socket to each other.

Neither has a name in a file system: the segments are memfds, passed over abstract Unix sockets. So nothing
is left after SIGKILL, the size of /dev/shm does not matter, and a rank that dies closes its sockets at once.
Ranks on different hosts, or in different network namespaces, cannot connect, and all of them fall back.
"""

import contextlib
import dataclasses
import mmap
import os
import secrets
import socket
import struct
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_HANDSHAKE_SECONDS = 60


@dataclasses.dataclass
class SharedSegments:
    #: Every rank's segment, as bytes.
    memory: list[Tensor]
    #: A connection to every other rank.
    sockets: list[socket.socket]


def share_segments(group: dist.ProcessGroup, size: int, timeout: float) -> SharedSegments | None:
    """All ranks of `group` must call. Either all get segments of `size` bytes, or all get None."""
    rank, ranks = group.rank(), group.size()
    with contextlib.ExitStack() as temporary, contextlib.ExitStack() as on_failure:
        address = None
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                descriptor = _nameless_memory()
                temporary.callback(os.close, descriptor)
                os.posix_fallocate(descriptor, 0, size)  # fails now, where a first write would be SIGBUS
                listener = temporary.enter_context(_socket())
                listener.bind(f"\0shardwise-{secrets.token_hex(16)}")
                listener.listen(ranks)
                address = listener.getsockname()
        addresses = _from_all(group, address)
        if None in addresses:
            return None

        sockets: dict[int, socket.socket] = {}
        with contextlib.suppress(OSError):
            for peer in range(rank):
                connection = on_failure.enter_context(_socket())
                connection.connect(addresses[peer])
                sockets[peer] = connection
        if not all(_from_all(group, len(sockets) == rank)):
            return None

        memory = {}
        with contextlib.suppress(OSError):
            connections = list(sockets.values())
            while len(connections) < ranks - 1:
                connections.append(on_failure.enter_context(listener.accept()[0]))
            for connection in connections:
                _require_same_user(connection)
                connection.settimeout(_HANDSHAKE_SECONDS)
                socket.send_fds(connection, [struct.pack("i", rank)], [descriptor])
            memory[rank] = _map(descriptor, size)
            for connection in connections:
                message, received, _, _ = socket.recv_fds(connection, 4, 1)
                if not received:
                    raise ConnectionError
                temporary.callback(os.close, received[0])
                (peer,) = struct.unpack("i", message)
                memory[peer], sockets[peer] = _map(received[0], size), connection
                connection.settimeout(timeout)
        if not all(_from_all(group, len(memory) == ranks)):
            return None
        on_failure.pop_all()
        return SharedSegments(
            [memory[one] for one in range(ranks)], [sockets[one] for one in sorted(sockets)]
        )


def _nameless_memory() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("shardwise")
    # A Python built against an old glibc, as conda's is. If /dev/shm is too small, the ranks fall back.
    return os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR, 0o600)


def _socket() -> socket.socket:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    connection.settimeout(_HANDSHAKE_SECONDS)
    return connection


def _require_same_user(connection: socket.socket) -> None:
    """Abstract sockets have no permissions of their own, and the segments will hold weights."""
    credentials = struct.Struct("iII")
    _, user, _ = credentials.unpack(
        connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
    )
    if user != os.geteuid():
        raise PermissionError


def _map(descriptor: int, size: int) -> Tensor:
    return torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)


def _from_all(group: dist.ProcessGroup, value: Any) -> list[Any]:
    values = [None] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values
