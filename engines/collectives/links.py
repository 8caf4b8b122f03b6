"""Carries byte strings of any length between two ranks' CPUs, in order.

The ranks of one Linux node get a socket to each other, whose latency is a fraction of gloo's. They are abstract Unix
sockets, so nothing is left after SIGKILL, and a rank that dies closes them at once. Ranks on different nodes, or in
different network namespaces, cannot connect, and all of them fall back to gloo.
"""

import contextlib
import datetime
import os
import secrets
import socket
import struct
import sys
from collections.abc import Mapping
from typing import Any, Protocol

import torch
import torch.distributed as dist

#: A connection to every other rank of a group, in order of rank.
Sockets = dict[int, socket.socket]

_HANDSHAKE_SECONDS = 60
_RANK = struct.Struct("i")
_LENGTH = struct.Struct("Q")
#: A socket's buffer takes this much whether or not the other side reads.
_BUFFERED_BYTES = 16 * 2**10
#: gloo must know a length before it receives, so what does not fit in this follows in a second part.
_FRAME_BYTES = 384
_UNUSED_TAG = 2**31 - 1


class Links(Protocol):
    def transfer(self, outgoing: Mapping[int, bytes], source: int | None, *, yields: bool = False) -> bytes:
        """Send to some ranks, and receive from one. Of two ranks that send to each other, one `yields`."""

    def interrupt(self) -> None:
        """From any thread, and for good: fail every transfer, on this rank and on those that wait for it."""

    def close(self) -> None: ...


class SocketLinks:
    def __init__(self, sockets: Sockets) -> None:
        self._sockets = sockets
        self._readers = {peer: connection.makefile("rb") for peer, connection in sockets.items()}

    def transfer(self, outgoing: Mapping[int, bytes], source: int | None, *, yields: bool = False) -> bytes:
        received = None
        if yields and source is not None and any(len(one) > _BUFFERED_BYTES for one in outgoing.values()):
            received = self._receive(source)
        for peer, content in outgoing.items():
            with contextlib.suppress(ConnectionError):  # a rank that has left is missed in `_receive`
                self._sockets[peer].sendall(_LENGTH.pack(len(content)) + content, socket.MSG_NOSIGNAL)
        if received is None:
            received = b"" if source is None else self._receive(source)
        return received

    def interrupt(self) -> None:
        shut_down(self._sockets)

    def close(self) -> None:
        for reader in self._readers.values():
            reader.close()
        close_all(self._sockets)

    def _receive(self, peer: int) -> bytes:
        return self._read(peer, _LENGTH.unpack(self._read(peer, _LENGTH.size))[0])

    def _read(self, peer: int, length: int) -> bytes:
        if len(content := self._readers[peer].read(length)) < length:
            raise ConnectionResetError
        return content


class GlooLinks:
    def __init__(self, group: dist.ProcessGroup, timeout: float) -> None:
        self._group: dist.ProcessGroup | None = group
        # gloo's send and receive keep the timeout that their group was made with, unless given one.
        self._timeout = datetime.timedelta(seconds=timeout)

    def transfer(self, outgoing: Mapping[int, bytes], source: int | None, *, yields: bool = False) -> bytes:
        if (group := self._group) is None:
            raise ConnectionResetError
        frame = bytearray(_FRAME_BYTES)
        arrival = None if source is None else group.recv([_tensor(frame)], source, 0)
        sends = []
        for peer, content in outgoing.items():
            whole = _tensor(bytearray(_LENGTH.pack(len(content)) + content).ljust(_FRAME_BYTES))
            parts = [whole] if len(whole) == _FRAME_BYTES else [whole[:_FRAME_BYTES], whole[_FRAME_BYTES:]]
            sends += [group.send([part], peer, 0) for part in parts]
        end = _LENGTH.size
        if arrival is not None and source is not None:
            arrival.wait(self._timeout)
            end += _LENGTH.unpack_from(frame)[0]
            if end > _FRAME_BYTES:
                frame = frame.ljust(end)
                group.recv([_tensor(frame)[_FRAME_BYTES:]], source, 0).wait(self._timeout)
        for send in sends:
            send.wait(self._timeout)
        return bytes(memoryview(frame)[_LENGTH.size : end])

    def interrupt(self) -> None:
        disconnect(self._group)

    def close(self) -> None:
        self._group = None  # whose threads keep polling for as long as anything refers to it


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


def disconnect(group: dist.ProcessGroup | None) -> None:
    """Fail all that waits on a gloo group, here and on its other ranks.

    Its `abort` does nothing, but it closes all connections when any receive times out.
    """
    if group is None:
        return
    for peer in range(group.size()):
        if peer != group.rank():
            with contextlib.suppress(RuntimeError):  # also where that connection is closed already
                group.recv([_tensor(bytearray(1))], peer, _UNUSED_TAG).wait(datetime.timedelta(seconds=0.001))


def _tensor(buffer: bytearray) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)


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
