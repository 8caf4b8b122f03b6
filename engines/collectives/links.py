"""Carries byte strings of any length between two ranks' CPUs, in order."""

import contextlib
import datetime
import socket
import struct
from collections.abc import Mapping
from typing import Protocol

import torch
import torch.distributed as dist

from shardwise.engines.collectives.local_sockets import Sockets, close_all, shut_down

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
            # A rank may end without reading an announcement. One that left too early is missed in `_receive`.
            with contextlib.suppress(ConnectionError):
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
