"""Gives the ranks of one Linux node a socket to each other, whose latency is a fraction of gloo's.

They are abstract Unix sockets, so nothing is left after SIGKILL, and a rank that dies closes them at once.
Ranks on different nodes, or in different network namespaces, cannot connect, and all of them fall back.
"""

import contextlib
import os
import secrets
import socket
import struct
import sys
from typing import Any

import torch.distributed as dist

#: A connection to every other rank of a group, in order of rank.
Sockets = dict[int, socket.socket]

_HANDSHAKE_SECONDS = 60
_RANK = struct.Struct("i")


def connect_locally(group: dist.ProcessGroup, timeout: float, *, wanted: bool = True) -> Sockets | None:
    """All ranks of `group` must call. Either all get sockets, or all get None."""
    rank, ranks = group.rank(), group.size()
    with contextlib.ExitStack() as temporary, contextlib.ExitStack() as on_failure:
        address = None
        if wanted and sys.platform == "linux":
            with contextlib.suppress(OSError):
                listener = temporary.enter_context(_socket())
                listener.bind(f"\0shardwise-{secrets.token_hex(16)}")
                listener.listen(ranks)
                address = listener.getsockname()
        addresses = from_all(group, address)
        if None in addresses:
            return None

        sockets: Sockets = {}
        with contextlib.suppress(OSError):
            for peer in range(rank):
                connection = on_failure.enter_context(_socket())
                connection.connect(addresses[peer])
                _require_same_user(connection)
                connection.sendall(_RANK.pack(rank))
                sockets[peer] = connection
        if not all(from_all(group, len(sockets) == rank)):
            return None

        with contextlib.suppress(OSError, struct.error):
            for _ in range(rank + 1, ranks):
                connection = on_failure.enter_context(listener.accept()[0])
                _require_same_user(connection)
                connection.settimeout(_HANDSHAKE_SECONDS)
                sockets[_RANK.unpack(connection.recv(_RANK.size))[0]] = connection
        if not all(from_all(group, len(sockets) == ranks - 1)):
            return None
        on_failure.pop_all()
    for connection in sockets.values():
        connection.settimeout(timeout)
    return dict(sorted(sockets.items()))


def close_all(sockets: Sockets) -> None:
    for connection in sockets.values():
        connection.close()


def shut_down(sockets: Sockets) -> None:
    """Wake whoever waits on either end."""
    for connection in sockets.values():
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


def from_all(group: dist.ProcessGroup, value: Any) -> list[Any]:
    values = [None] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values


def _socket() -> socket.socket:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    connection.settimeout(_HANDSHAKE_SECONDS)
    return connection


def _require_same_user(connection: socket.socket) -> None:
    """Abstract sockets have no permissions of their own, and weights will be reachable through these."""
    credentials = struct.Struct("iII")
    _, user, _ = credentials.unpack(
        connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
    )
    if user != os.geteuid():
        raise PermissionError
