"""Small messages between the ranks' CPUs, each of which proves that all are doing the same thing.

Every message takes the same log2(N) rounds and carries the name of what its rank is doing. Ranks that have
parted ways therefore get an error that names both activities, where bare collectives would hang or mix
unrelated bytes. Messages travel over local sockets or gloo even when tensors use NCCL, so that they never wait
for a GPU. Ranks unpickle what the others send.
"""

import functools
import operator
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from shardwise.engines.collectives.desync import CallLog, Desync, Explain, digest
from shardwise.engines.collectives.links import Links
from shardwise.engines.collectives.messages import Channel, Merge, Message
from shardwise.engines.collectives.watchdog import CLOSED, Watchdog
from shardwise.engines.errors import PeerError, ShardwiseError

__all__ = ["Lockstep", "cut_short", "digest"]

T = TypeVar("T")

_UNCHECKED_NOTES = 4096


class _Carried(NamedTuple):
    value: Any
    merge: Merge
    #: Gets the merged value.
    result: list[Any]


class Lockstep:
    """All ranks must call each method together. With no `group`, this rank is alone.

    Each call is one message. That of a reduction has one size however many ranks there are.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        links: Links | None = None,
        watchdog: Watchdog | None = None,
    ) -> None:
        self.group, self.log = group, CallLog()
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        if links is not None and watchdog is not None:
            self.channel, self._watchdog = Channel(links, self.rank, self.size), watchdog
            watchdog.interrupts.append(links.interrupt)
        #: Why nothing more can be sent, once that is so.
        self.refusal: str | None = None
        #: Whether this rank has sent nothing since an error that all ranks know of.
        self.after_shared_error = False
        #: Called before every message but those of `poll`.
        self.before_message: Callable[[], object] = _nothing
        #: Called before anything is sent or noted.
        self.before_traffic: Callable[[], object] = _nothing
        #: Called when a message shows that a rank has failed.
        self.on_failure: Callable[[], object] = _nothing
        #: Called when all ranks have come as far as this one.
        self.on_agreement: Callable[[], object] = _nothing
        self._carried: dict[str, _Carried] = {}

    @property
    def calls(self) -> int:
        return self.log.position

    @property
    def bytes_sent(self) -> int:
        return self.channel.bytes_sent

    def barrier(self, activity: str) -> None:
        self._call(activity, "barrier", None, _first)

    def reduce(self, activity: str, value: T, merge: Callable[[T, T], T]) -> T:
        """All ranks' picklable values, folded by an associative `merge(of_lower_ranks, of_higher_ranks)`."""
        return self._call(activity, "reduce", value, merge)

    def poll(self, activity: str, value: T, merge: Callable[[T, T], T]) -> T:
        """As `reduce`, for ranks at different places in their loops. It carries nothing."""
        self.require_usable(activity)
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

    def numbers(self, activity: str, *values: float) -> list[tuple[float, ...]]:
        """Every rank's `values`."""
        return self.gather(activity, tuple(map(float, values)))

    def gather(self, activity: str, value: T) -> list[T]:
        """Every rank's picklable `value`. Neighbours' equal values travel once."""
        runs = self._call(activity, "gather", [(self._pack(value), 1)], _join_runs)
        return [value] if self.size == 1 else [pickle.loads(one) for one, count in runs for _ in range(count)]

    def broadcast(self, activity: str, value: T, source: int = 0) -> T:
        """Rank `source`'s picklable `value`."""
        own = self._pack(value) if self.rank == source else b""
        content = self._call(activity, f"from rank {source}", own, operator.add)
        return value if self.rank == source else pickle.loads(content)

    def gather_to(self, activity: str, value: T, root: int = 0) -> list[T] | None:
        """Every rank's picklable `value` on rank `root`, and None on the others. Each travels once."""
        own = b"" if self.rank == root else pickle.dumps(value)
        self._call(activity, f"to rank {root}", None, _first)
        if self.rank != root:
            self._transfer(activity, {root: own}, None)
            return None
        contents = [None if rank == root else self._transfer(activity, {}, rank) for rank in range(self.size)]
        return [value if content is None else pickle.loads(content) for content in contents]

    def scatter(self, activity: str, values: Sequence[T] | None, root: int = 0) -> T:
        """This rank's item of rank `root`'s picklable `values`. What the others pass is ignored."""
        items = dict(zip(range(self.size), values or (), strict=True)) if self.rank == root else {}
        outgoing = {rank: pickle.dumps(item) for rank, item in items.items() if rank != root}
        self._call(activity, f"an item each from rank {root}", None, _first)
        content = self._transfer(activity, outgoing, None if items else root)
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
        if self.size > 1:
            self.require_usable(activity)
            self.log.note(activity, detail, explain)
            if len(self.log.lists[self.log.position]) >= _UNCHECKED_NOTES:
                self.barrier(activity)

    def require_usable(self, activity: str) -> None:
        if self.refusal is not None:
            raise ShardwiseError(self.refusal)
        if self.size > 1:
            self._watchdog.raise_if_aborted(activity)
            self.before_traffic()
            self.after_shared_error = False

    def abstain(self, cause: str) -> None:
        """Answer the others' messages with a failure, until they all abstain too."""
        self._carried = {}  # which now differs between the ranks
        self.log.skip()
        while self.channel.combine(Message([], None, cause), _nothing).labels:
            self.log.skip()

    def close(self) -> None:
        """A gloo group keeps its threads polling for as long as anything refers to it."""
        self.group, self.refusal, self._carried = None, CLOSED, {}
        self.before_message = self.before_traffic = self.on_failure = self.on_agreement = _nothing
        self.channel.links.close()

    def _pack(self, value: object) -> bytes:
        return pickle.dumps(value) if self.size > 1 else b""

    def _call(self, activity: str, kind: str, value: T, merge: Merge) -> T:
        self.before_message()
        self.require_usable(activity)
        if not self._carried:
            return self._send(activity, kind, value, merge)
        carried, self._carried = dict(sorted(self._carried.items())), {}
        values = [value, *(one.value for one in carried.values())]
        merge_each = functools.partial(_each, [merge, *(one.merge for one in carried.values())])
        merged, *others = self._send(activity, f"{kind} with {', '.join(carried)}", values, merge_each)
        for one, other in zip(carried.values(), others, strict=True):
            one.result.append(other)
        return merged

    def _send(self, activity: str, kind: str, value: T, merge: Merge) -> T:
        if self.size == 1:
            return value
        outcome = self._guarded(activity, self._exchange, activity, kind, value, merge)
        if isinstance(outcome, Desync):
            if outcome.is_final:
                self._watchdog.abort(ShardwiseError(outcome.text))
            self.after_shared_error = True
            raise ShardwiseError(outcome.text)
        if outcome.failure is not None:
            self.on_failure()
            raise PeerError(outcome.failure)
        self.on_agreement()
        return outcome.value

    def _exchange(self, activity: str, kind: str, value: Any, merge: Merge) -> Message | Desync:
        position, entries = self.log.end(activity, kind)
        notes = digest(repr(entries).encode()) if len(entries) > 1 else b""
        self.log.awaited, desync = position, None
        outcome = self.channel.combine(Message([(self.rank, (activity, kind, notes))], value), merge)
        if len(outcome.labels) > 1 and outcome.failure is None:
            # The two ranks whose labels differ tell all what they did.
            own = {self.rank: entries} if self.rank in dict(outcome.labels) else {}
            desync = self.log.difference(position, self.channel.combine(Message([], own), operator.or_).value)
        self.log.forget(position)
        return desync or outcome

    def _transfer(self, activity: str, outgoing: dict[int, bytes], source: int | None) -> bytes:
        """Straight between ranks, after a message has shown that they agree."""
        return b"" if self.size == 1 else self._guarded(activity, self.channel.transfer, outgoing, source)

    def _guarded(self, activity: str, function: Callable[..., T], *args: Any) -> T:
        """What followed half a message would be taken for the rest of it."""
        with self._watchdog.waiting(activity):
            try:
                return function(*args)
            except (RuntimeError, OSError):  # of the links, which the watchdog explains
                raise
            except BaseException as error:
                self._watchdog.abort(cut_short(self.rank, error, "a message"))
                raise
            finally:
                self.log.awaited = None


def cut_short(rank: int, error: BaseException, activity: str) -> PeerError:
    return PeerError(
        f"Rank {rank} got {error!r} in the middle of {activity}. The ranks cannot get back in step, so nothing "
        "more can be computed or saved. Resume from the last checkpoint."
    )


def _nothing(*_: object) -> None:
    pass


def _each(merges: Sequence[Merge], lower: list[Any], upper: list[Any]) -> list[Any]:
    return [merge(a, b) for merge, a, b in zip(merges, lower, upper, strict=True)]


def _first(lower: T, upper: object) -> T:
    return lower


def _two_that_differ(lower: list[Any], upper: list[Any]) -> list[Any]:
    return lower[:1] + [value for value in lower[1:] + upper if value != lower[0]][:1]


def _sums(lower: Sequence[float], upper: Sequence[float]) -> tuple[float, ...]:
    return tuple(map(operator.add, lower, upper))


def _join_runs(lower: list[tuple[bytes, int]], upper: list[tuple[bytes, int]]) -> list[tuple[bytes, int]]:
    if lower[-1][0] != upper[0][0]:
        return lower + upper
    return [*lower[:-1], (upper[0][0], lower[-1][1] + upper[0][1]), *upper[1:]]
