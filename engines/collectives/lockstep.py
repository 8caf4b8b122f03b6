"""Small messages between the ranks' host processes, each of which proves that all are doing the same thing.

Every message has one size and carries the name of what its rank is doing. Ranks that have parted ways
therefore get an error that names both activities, where bare collectives would hang or mix unrelated bytes.
Messages travel over local sockets or gloo even when tensors use NCCL, so that they never wait for a GPU.
"""

import collections
import contextlib
import hashlib
import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from shardwise.engines.collectives.local_sockets import Sockets, close_all
from shardwise.engines.collectives.watchdog import Watchdog
from shardwise.engines.errors import ShardwiseError

T = TypeVar("T")

_ACTIVITY_BYTES = 128
PAYLOAD_BYTES = 64
_MESSAGE_BYTES = _ACTIVITY_BYTES + PAYLOAD_BYTES


def digest(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=16).digest()


class Lockstep:
    """All ranks must call each method together. With no `group`, this rank is alone."""

    def __init__(
        self, group: dist.ProcessGroup | None, watchdog: Watchdog | None, sockets: Sockets | None = None
    ) -> None:
        self.group, self._watchdog, self._sockets = group, watchdog, sockets or {}
        #: For each message sent over the sockets whose answers are not all read, what each rank has sent.
        self._unanswered: collections.deque[list[bytes]] = collections.deque()
        self._size = group.size() if group is not None else 1
        #: Said after a mismatch in which an activity starts with the key.
        self.remedies: dict[str, str] = {}
        self._unchecked: collections.deque[Callable[[], object]] = collections.deque()

    def exchange(self, activity: str, payload: bytes = b"") -> list[bytes]:
        """Wait for all ranks to reach `activity`, and return their payloads, padded with zeros."""
        receive = self._send(activity, payload)
        self.settle()
        return receive()

    def announce(self, activity: str, payload: bytes, check: Callable[[list[bytes]], None]) -> None:
        """As `exchange`, but without waiting: a later call passes the payloads to `check`."""
        receive = self._send(activity, payload)
        self._unchecked.append(lambda: check(receive()))
        while len(self._unchecked) > 4:
            self._unchecked.popleft()()

    def settle(self) -> None:
        """Check everything that was announced."""
        while self._unchecked:
            self._unchecked.popleft()()

    def numbers(self, activity: str, *values: float) -> list[tuple[float, ...]]:
        """Every rank's `values`."""
        layout = struct.Struct(f"{len(values)}d")
        return [layout.unpack_from(payload) for payload in self.exchange(activity, layout.pack(*values))]

    def any(self, activity: str, flags: Sequence[bool]) -> Sequence[bool]:
        """For each flag, whether any rank set it. One message if all ranks set the same ones."""
        if len(set(self.exchange(activity, digest(bytes(flags))))) == 1:
            return flags
        return [any(column) for column in zip(*self.gather(activity, bytes(flags)), strict=True)]

    def gather(self, activity: str, value: T) -> list[T]:
        """Every rank's picklable `value`."""
        self.exchange(activity)
        values: list[Any] = [value] * self._size
        if self._watchdog is not None:
            with self._watchdog.waiting(activity):
                dist.all_gather_object(values, value, group=self.group)
        return values

    def broadcast(self, activity: str, value: T, source: int = 0) -> T:
        """Rank `source`'s picklable `value`."""
        self.exchange(activity)
        holder = [value]
        if self._watchdog is not None:
            with self._watchdog.waiting(activity):
                dist.broadcast_object_list(holder, group=self.group, group_src=source)
        return holder[0]

    def close(self) -> None:
        """A gloo group keeps its threads polling for as long as anything refers to it."""
        self.group = None
        self._unchecked.clear()
        close_all(self._sockets)

    def _send(self, activity: str, payload: bytes) -> Callable[[], list[bytes]]:
        payload = payload.ljust(PAYLOAD_BYTES, b"\0")
        watchdog = self._watchdog
        if watchdog is None:
            return lambda: [payload]
        if self.group is None:
            raise ShardwiseError("This engine is closed. Call release(model) before close() to keep a model.")
        name = activity.encode()
        if len(name) > _ACTIVITY_BYTES:
            name = name[: _ACTIVITY_BYTES // 2 - 3] + b"..." + name[-_ACTIVITY_BYTES // 2 :]
        post = self._over_sockets if self._sockets else self._over_gloo
        with watchdog.waiting(activity):
            wait = post(name.ljust(_ACTIVITY_BYTES) + payload)

        def receive() -> list[bytes]:
            with watchdog.waiting(activity):
                messages = wait()
            activities = [message[:_ACTIVITY_BYTES] for message in messages]
            if len(set(activities)) > 1:
                self._unchecked.clear()
                raise ShardwiseError(
                    self._mismatch([one.decode(errors="replace").strip() for one in activities])
                )
            return [message[_ACTIVITY_BYTES:] for message in messages]

        return receive

    def _over_sockets(self, message: bytes) -> Callable[[], list[bytes]]:
        for connection in self._sockets.values():
            # A rank may finish without reading an announcement. One that left too early is missed in `wait`.
            with contextlib.suppress(ConnectionError):
                connection.sendall(message)
        messages = [b"" if rank in self._sockets else message for rank in range(self._size)]
        self._unanswered.append(messages)

        def wait() -> list[bytes]:
            while any(len(one) < _MESSAGE_BYTES for one in messages):
                self._read_oldest_answers()
            return messages

        return wait

    def _read_oldest_answers(self) -> None:
        """Also those that nobody waits for since an error, which would otherwise pass for later ones."""
        messages = self._unanswered[0]
        for rank, connection in self._sockets.items():
            while missing := _MESSAGE_BYTES - len(messages[rank]):
                if not (received := connection.recv(missing)):
                    raise ConnectionResetError
                messages[rank] += received
        self._unanswered.popleft()

    def _over_gloo(self, message: bytes) -> Callable[[], list[bytes]]:
        # An all-to-all takes one hop, where gloo's all-gather takes one for each rank.
        sent = bytearray(message * self._size)
        received = bytearray(len(sent))
        tensors = [torch.frombuffer(buffer, dtype=torch.uint8) for buffer in (received, sent)]
        work = dist.all_to_all_single(tensors[0], tensors[1], group=self.group, async_op=True)

        def wait() -> list[bytes]:
            work.wait()
            return [bytes(received[at : at + _MESSAGE_BYTES]) for at in range(0, len(sent), _MESSAGE_BYTES)]

        return wait

    def _mismatch(self, activities: list[str]) -> str:
        other = next(rank for rank, activity in enumerate(activities) if activity != activities[0])
        pair = activities[0], activities[other]
        remedies = {text for start, text in self.remedies.items() if any(a.startswith(start) for a in pair)}
        return " ".join(
            [
                f"The ranks have parted ways: rank 0 is in '{pair[0]}' and rank {other} is in '{pair[1]}'.",
                "All ranks must call the engine's methods together, in the same order, so call none of them "
                "under `if rank == 0`. If their loaders differ in length, pass them through prepare_loader.",
                *remedies,
            ]
        )
