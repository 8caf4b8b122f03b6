"""Small messages between the ranks' CPUs, each of which proves that all are doing the same thing.

Every message takes the same log2(N) rounds and carries the name of what its rank is doing. Ranks that have
parted ways therefore get an error that names both activities, where bare collectives would hang or mix
unrelated bytes. Messages travel over local sockets or gloo even when tensors use NCCL, so that they never wait
for a GPU. Ranks unpickle what the others send.
"""

import collections
import functools
import operator
import pickle
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from shardwise.engines.collectives.messages import Merge
from shardwise.engines.collectives.sequence import MessageSequence
from shardwise.engines.collectives.trail import Explain, digest

__all__ = ["PAYLOAD_BYTES", "Lockstep", "digest"]

T = TypeVar("T")

#: `exchange` and `announce` pad their payloads to this length.
PAYLOAD_BYTES = 64
_UNCHECKED_ANNOUNCEMENTS = 4
_UNCHECKED_NOTES = 4096


class _Carried(NamedTuple):
    value: Any
    merge: Merge
    #: Gets the merged value.
    result: list[Any]


class Lockstep:
    """All ranks must call each method together. With no `sequence`, this rank is alone.

    Each call is one message. That of a reduction has one size however many ranks there are.
    """

    def __init__(
        self, group: dist.ProcessGroup | None = None, sequence: MessageSequence | None = None
    ) -> None:
        self.group, self._sequence = group, sequence
        self.rank, self.size = (0, 1) if sequence is None else (sequence.rank, sequence.size)
        #: Said after a mismatch in which an activity starts with the key.
        self.remedies: dict[str, str] = {} if sequence is None else sequence.trail.remedies
        #: Called before every message but those of `poll`.
        self.before_message: Callable[[], None] | None = None
        self._unchecked: collections.deque[Callable[[], object]] = collections.deque()
        self._carried: dict[str, _Carried] = {}

    @property
    def calls(self) -> int:
        return 0 if self._sequence is None else self._sequence.trail.position

    @property
    def messages_sent(self) -> int:
        return 0 if self._sequence is None else self._sequence.channel.messages_sent

    @property
    def bytes_sent(self) -> int:
        return 0 if self._sequence is None else self._sequence.channel.bytes_sent

    def barrier(self, activity: str) -> None:
        self._call(activity, "barrier", None, _first)

    def reduce(self, activity: str, value: T, merge: Callable[[T, T], T]) -> T:
        """All ranks' picklable values, folded by an associative `merge(of_lower_ranks, of_higher_ranks)`."""
        return self._call(activity, "reduce", value, merge)

    def poll(self, activity: str, value: T, merge: Callable[[T, T], T]) -> T:
        """As `reduce`, for ranks at different places in their loops. It carries nothing."""
        return self._send(activity, "poll", value, merge)

    def same(self, activity: str, value: object) -> bool:
        """Whether all ranks' picklable values are equal."""
        return len(self._call(activity, "same", [value], _two_that_differ)) == 1

    def any(self, activity: str, flags: Sequence[bool]) -> Sequence[bool]:
        """For each flag, whether any rank set it."""
        own = int.from_bytes(bytes(map(bool, flags)))
        anywhere = self._call(activity, f"{len(flags)} flags", own, operator.or_)
        return flags if anywhere == own else list(map(bool, anywhere.to_bytes(len(flags))))

    def sum(self, activity: str, *values: float) -> tuple[float, ...]:
        """Each value's sum over the ranks, with the same bits on all."""
        return self._call(activity, f"{len(values)} sums", tuple(map(float, values)), _sums)

    def max(self, activity: str, *values: float) -> tuple[float, ...]:
        """Each value's maximum over the ranks, or NaN if any rank has that."""
        return self._call(activity, f"{len(values)} maxima", tuple(map(float, values)), _maxima)

    def exchange(self, activity: str, payload: bytes = b"") -> list[bytes]:
        """Every rank's payload, padded with zeros. Neighbours' equal payloads travel once."""
        return _expand(self._call(activity, "exchange", [(payload, 1)], _join_runs))

    def numbers(self, activity: str, *values: float) -> list[tuple[float, ...]]:
        """Every rank's `values`."""
        layout = struct.Struct(f"{len(values)}d")
        return [layout.unpack_from(payload) for payload in self.exchange(activity, layout.pack(*values))]

    def gather(self, activity: str, value: T) -> list[T]:
        """Every rank's picklable `value`."""
        if self._sequence is None:
            return self._call(activity, "gather", [value], _first)
        runs = self._call(activity, "gather", [(pickle.dumps(value), 1)], _join_runs)
        return [pickle.loads(content) for content, count in runs for _ in range(count)]

    def broadcast(self, activity: str, value: T, source: int = 0) -> T:
        """Rank `source`'s picklable `value`."""
        own = pickle.dumps(value) if self.rank == source and self._sequence is not None else b""
        content = self._call(activity, f"from rank {source}", own, operator.add)
        return value if self.rank == source else pickle.loads(content)

    def gather_to(self, activity: str, value: T, root: int = 0) -> list[T] | None:
        """Every rank's picklable `value` on rank `root`, and None on the others. Each travels once."""
        own = b"" if self.rank == root else pickle.dumps(value)
        self._call(activity, f"to rank {root}", None, _first)
        if (sequence := self._sequence) is None:
            return [value]
        if self.rank != root:
            sequence.transfer(activity, {root: own}, None)
            return None
        contents = [
            None if rank == root else sequence.transfer(activity, {}, rank) for rank in range(self.size)
        ]
        return [value if content is None else pickle.loads(content) for content in contents]

    def scatter(self, activity: str, values: Sequence[T] | None, root: int = 0) -> T:
        """This rank's item of rank `root`'s picklable `values`. What the others pass is ignored."""
        items = dict(zip(range(self.size), values or (), strict=True)) if self.rank == root else {}
        outgoing = {rank: pickle.dumps(item) for rank, item in items.items() if rank != root}
        self._call(activity, f"an item each from rank {root}", None, _first)
        if self._sequence is None:
            return items[root]
        content = self._sequence.transfer(activity, outgoing, None if items else root)
        return items[root] if items else pickle.loads(content)

    def carry(self, key: str, value: T, merge: Callable[[T, T], T]) -> Callable[[], T]:
        """As `reduce`, on the next message that is sent anyway. Returns the function that gives the result.

        That function sends a message itself if none has delivered the value.
        """
        carried = self._carried[key] = _Carried(value, merge, [])

        def result() -> T:
            if not carried.result:
                self._carried[key] = carried
                self.barrier(key)
            return carried.result[0]

        return result

    def note(self, activity: str, detail: bytes = b"", explain: Explain | None = None) -> None:
        """Record a bulk collective that is about to start. It costs no message.

        The next message compares the ranks' notes, or the watchdog does if they get stuck before it. If they
        differ, the transports are out of step, and the engine is of no further use.
        """
        if self._sequence is not None and self._sequence.note(activity, detail, explain) >= _UNCHECKED_NOTES:
            self.barrier(activity)

    def announce(self, activity: str, payload: bytes, check: Callable[[list[bytes]], None]) -> None:
        """As `exchange`, but without waiting: a later call passes the payloads to `check`."""
        if self.before_message is not None:
            self.before_message()
        receive = self._post(activity, "exchange", [(payload, 1)], _join_runs, background=True)
        self._unchecked.append(lambda: check(_expand(receive())))
        self._check_all_but(_UNCHECKED_ANNOUNCEMENTS)

    def settle(self) -> None:
        """Check everything that was announced."""
        self._check_all_but(0)

    def forget(self) -> None:
        """Drop what was announced or is to be carried, which after a failure differs between the ranks."""
        self._drop_announcements()
        self._carried = {}

    def close(self) -> None:
        """A gloo group keeps its threads polling for as long as anything refers to it."""
        self.group = self.before_message = None
        self.forget()
        if self._sequence is not None:
            self._sequence.close()

    def _drop_announcements(self) -> None:
        self._unchecked.clear()
        if self._sequence is not None:
            self._sequence.drop_unread()

    def _check_all_but(self, count: int) -> None:
        try:
            while len(self._unchecked) > count:
                self._unchecked.popleft()()
        except BaseException:
            self._drop_announcements()
            raise

    def _call(self, activity: str, kind: str, value: T, merge: Merge) -> T:
        if self.before_message is not None:
            self.before_message()
        carried, self._carried = dict(sorted(self._carried.items())), {}
        if carried:
            kind = f"{kind} with {', '.join(carried)}"
        values = [value, *(one.value for one in carried.values())]
        merge_each = functools.partial(_each, [merge, *(one.merge for one in carried.values())])
        merged, *others = self._send(activity, kind, values, merge_each)
        for one, other in zip(carried.values(), others, strict=True):
            one.result.append(other)
        return merged

    def _send(self, activity: str, kind: str, value: T, merge: Merge) -> T:
        # If an announcement raises, the message still goes out, as it does on ranks that have not checked yet.
        receive = self._post(activity, kind, value, merge, background=bool(self._unchecked))
        self.settle()
        merged = receive()
        if self._sequence is not None:
            self._sequence.on_agreement()
        return merged

    def _post(self, activity: str, kind: str, value: T, merge: Merge, *, background: bool) -> Callable[[], T]:
        if self._sequence is None:
            return lambda: value
        return self._sequence.post(activity, kind, value, merge, background=background)


def _each(merges: Sequence[Merge], lower: list[Any], upper: list[Any]) -> list[Any]:
    return [merge(a, b) for merge, a, b in zip(merges, lower, upper, strict=True)]


def _first(lower: T, upper: object) -> T:
    return lower


def _two_that_differ(lower: list[Any], upper: list[Any]) -> list[Any]:
    return lower[:1] + [value for value in lower[1:] + upper if value != lower[0]][:1]


def _sums(lower: Sequence[float], upper: Sequence[float]) -> tuple[float, ...]:
    return tuple(map(operator.add, lower, upper))


def _maxima(lower: Sequence[float], upper: Sequence[float]) -> tuple[float, ...]:
    return tuple(b if b != b else max(a, b) for a, b in zip(lower, upper, strict=True))


def _join_runs(lower: list[tuple[bytes, int]], upper: list[tuple[bytes, int]]) -> list[tuple[bytes, int]]:
    if lower[-1][0] != upper[0][0]:
        return lower + upper
    return [*lower[:-1], (upper[0][0], lower[-1][1] + upper[0][1]), *upper[1:]]


def _expand(runs: list[tuple[bytes, int]]) -> list[bytes]:
    return [padded for payload, count in runs for padded in [payload.ljust(PAYLOAD_BYTES, b"\0")] * count]
