"""Sends a lockstep's messages in order, and turns a mismatch or a failure in one into the error for all ranks."""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

from shardwise.engines.collectives.links import Links
from shardwise.engines.collectives.messages import Channel, Merge, Message
from shardwise.engines.collectives.trail import Entry, Explain, Parting, Trail, digest
from shardwise.engines.collectives.watchdog import CLOSED, Watchdog
from shardwise.engines.collectives.worker import Job, Worker
from shardwise.engines.errors import PeerError, ShardwiseError

T = TypeVar("T")


class MessageSequence:
    def __init__(self, links: Links, rank: int, size: int, watchdog: Watchdog) -> None:
        self.rank, self.size = rank, size
        self.channel, self.trail = Channel(links, rank, size), Trail()
        #: The number of the message for which this rank waits.
        self.awaited: int | None = None
        #: Whether this rank has sent nothing since an error that all ranks know of.
        self.after_shared_error = False
        #: Called before anything is sent or noted.
        self.before_traffic: Callable[[], object] = _nothing
        #: Called when a message shows that a rank has failed.
        self.on_failure: Callable[[], object] = _nothing
        #: Called when all ranks have come as far as this one.
        self.on_agreement: Callable[[], object] = _nothing
        #: How many bulk collectives this rank has started.
        self.count_collectives: Callable[[], int] = int
        #: By its message's number, each error that nobody has asked for yet, and that count when it was sent.
        self._unread: dict[int, tuple[str, int]] = {}
        self._first_wanted = 0
        self._watchdog = watchdog
        self._worker = Worker("shardwise-lockstep", links.interrupt)
        self._closed = False
        watchdog.interrupts.append(links.interrupt)

    def require_usable(self, activity: str) -> None:
        if self._closed:
            raise ShardwiseError(CLOSED)
        self._watchdog.raise_if_aborted(activity)
        self.before_traffic()
        self.after_shared_error = False

    def note(self, activity: str, detail: bytes, explain: Explain | None) -> int:
        """Returns how many notes wait for a message."""
        self.require_usable(activity)
        self.trail.note(activity, detail, explain)
        return len(self.trail.lists[self.trail.position])

    def post(self, activity: str, kind: str, value: T, merge: Merge, *, background: bool) -> Callable[[], T]:
        """Returns the function that waits for the merged value."""
        self.require_usable(activity)
        position, entries = self.trail.end(activity, kind)
        notes = digest(repr(entries).encode()) if len(entries) > 1 else b""
        message = Message([(self.rank, (activity, kind, notes))], value)
        count = self.count_collectives()
        send = functools.partial(self._guarded, self._send, message, merge, position, entries, count)
        return functools.partial(self._receive, activity, position, self._worker.submit(send, background))

    def transfer(self, activity: str, outgoing: dict[int, bytes], source: int | None) -> bytes:
        """Straight between ranks, after a message has shown that they agree."""
        with self._watchdog.waiting(activity):
            return self._guarded(self.channel.transfer, outgoing, source)

    def abstain(self, cause: str) -> Job[None]:
        """In the background, answer the others' messages with a failure, until they all abstain too."""

        def until_all_do() -> None:
            while True:
                self.trail.skip()
                if not self.channel.combine(Message([], None, cause), _nothing).labels:
                    return

        return self._worker.submit(functools.partial(self._guarded, until_all_do))

    def abort_if_overtaken(self, about_to_start: int = 0) -> None:
        """A collective that follows an announcement at which the ranks have parted will never be matched."""
        for position, (text, count) in self._unread.copy().items():
            if position >= self._first_wanted and count != self.count_collectives() + about_to_start:
                self._watchdog.abort(ShardwiseError(text))

    def drop_unread(self) -> None:
        """Nobody will ask for the outcome of the messages so far."""
        self._unread, self._first_wanted = {}, self.trail.position

    def close(self) -> None:
        self._closed = True
        self.before_traffic = self.on_failure = self.on_agreement = _nothing
        self._worker.close()
        self.channel.links.close()

    def _send(
        self, message: Message, merge: Merge, position: int, entries: list[Entry], count: int
    ) -> Message | Parting:
        outcome = self.channel.combine(message, merge)
        parting = None
        if len(outcome.labels) > 1 and outcome.failure is None:
            # The two ranks whose labels differ tell all what they did.
            own = {self.rank: entries} if self.rank in dict(outcome.labels) else {}
            records = self.channel.combine(Message([], own), operator.or_).value
            parting = self.trail.difference(position, records)
        self.trail.forget(position)
        if parting is not None:
            self._unread[position] = parting.text, count
            self.abort_if_overtaken()
        return parting or outcome

    def _receive(self, activity: str, position: int, job: Job[Message | Parting]) -> Any:
        self.awaited = position
        try:
            with self._watchdog.waiting(activity):
                outcome = job.result()
        finally:
            self.awaited = None
        if isinstance(outcome, Parting):
            self.abort_if_overtaken()
            self.drop_unread()
            if outcome.is_final:
                self._watchdog.abort(ShardwiseError(outcome.text))
            self.after_shared_error = True
            raise ShardwiseError(outcome.text)
        if outcome.failure is not None:
            self.on_failure()
            raise PeerError(outcome.failure)
        return outcome.value

    def _guarded(self, function: Callable[..., T], *args: Any) -> T:
        """What followed half a message would be taken for the rest of it."""
        try:
            return function(*args)
        except (RuntimeError, OSError):  # of the links, which the watchdog explains
            raise
        except BaseException as error:
            self._watchdog.abort(PeerError(f"Rank {self.rank} got {error!r} in the middle of a message."))
            raise


def _nothing(*_: object) -> None:
    pass
