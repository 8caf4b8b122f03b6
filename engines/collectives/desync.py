"""What a rank has done since the ranks last found that they agree, and where two ranks' records part."""

import hashlib
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from shardwise.engines.collectives.journal import Collective, Journal, decode, encode

Past = dict[str, Any]

_PATIENT_BEATS = 2
_SEARCHED_RANKS = 32
#: Words the error for two notes of one activity: (a rank, its detail, another rank, its detail).
Explain = Callable[[int, bytes, int, bytes], str]


class Entry(NamedTuple):
    activity: str
    #: In hexadecimal for a note. For a message, its kind.
    detail: str
    is_note: bool


class Desync(NamedTuple):
    text: str
    #: At a bulk collective, after which the transports are out of step.
    is_final: bool


def digest(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=16).digest()


class CallLog:
    """Each message ends a list of entries, which stays here until that message has been compared."""

    def __init__(self) -> None:
        #: Said after a mismatch in which an activity starts with the key.
        self.remedies: dict[str, str] = {}
        #: The number of the next message.
        self.position = 0
        #: A checksum of the last note, by which a transport can tell collectives of one size apart.
        self.mark = 0
        #: The number of the message for which this rank waits.
        self.awaited: int | None = None
        #: By the number of the message that ends each.
        self.lists: dict[int, list[Entry]] = {0: []}
        #: They go with their list, because they may keep a model alive.
        self._explanations: dict[int, dict[str, Explain]] = {}

    def note(self, activity: str, detail: bytes, explain: Explain | None) -> None:
        self.lists[self.position].append(Entry(activity, detail.hex(), is_note=True))
        self.mark = zlib.crc32(activity.encode() + detail)
        if explain is not None:
            self._explanations.setdefault(self.position, {})[activity] = explain

    def end(self, activity: str, kind: str) -> tuple[int, list[Entry]]:
        """Add a message. Returns its number, and the entries that it ends."""
        position, entries = self.position, self.lists[self.position]
        entries.append(Entry(activity, kind, is_note=False))
        self.lists[position + 1] = []
        self.position += 1
        return position, entries

    def skip(self) -> None:
        """Pass over a message and the notes before it, which this rank does not claim to share."""
        self.lists, self._explanations, self.mark = {self.position + 1: []}, {}, 0
        self.position += 1

    def forget(self, position: int) -> None:
        self.lists.pop(position, None)
        self._explanations.pop(position, None)

    def difference(self, position: int, records: Mapping[int, Sequence[Entry]]) -> Desync | None:
        """The first entries in which two ranks differ."""
        (rank, ours), (other, theirs) = sorted(records.items())
        pair = next(((a, b) for a, b in zip(ours, theirs, strict=False) if a != b), None)
        if pair is None:
            return None
        first, second = pair
        names = [first.activity, second.activity]
        if first.activity == second.activity:
            explain = self._explanations.get(position, {}).get(first.activity)
            if first.is_note and second.is_note and explain is not None:
                text = explain(rank, bytes.fromhex(first.detail), other, bytes.fromhex(second.detail))
                return Desync(text, is_final=True)
            names = [f"{entry.activity} ({entry.detail[:64]})" for entry in pair]
        return Desync(self.describe({rank: names[0], other: names[1]}), first.is_note or second.is_note)

    def describe(self, activities: Mapping[int, str]) -> str:
        """The error for two ranks in different activities."""
        places = " and ".join(f"rank {rank} is in '{name}'" for rank, name in sorted(activities.items()))
        names = activities.values()
        remedies = {text for start, text in self.remedies.items() if any(n.startswith(start) for n in names)}
        return " ".join(
            [
                f"The ranks have parted ways: {places}.",
                "All ranks must call the engine's methods together, in the same order, so call none of them "
                "under `if rank == 0`. If their loaders differ in length, pass them through prepare_loader.",
                *sorted(remedies),
            ]
        )


class Deadlocks:
    """Finds ranks whose bulk collectives do not match, and which therefore never reach the next message.

    A rank that stands still leaves its recent past in the store, and compares it with that of the next rank. If any
    two ranks differ, so do two neighbours. All that is compared stays true, however old the other's report is.
    """

    def __init__(self, log: CallLog, journal: Journal, rank: int, size: int) -> None:
        self._log, self._journal, self._rank, self._size = log, journal, rank, size
        self._seen: object = None
        self._published: object = None
        self._beats_since_found = 0

    def find(self, store: dist.Store, blocked: bool) -> str | None:
        """For the watchdog's thread, at each beat. Returns the error for all ranks."""
        log = self._log
        lists = {str(position): list(entries) for position, entries in log.lists.copy().items()}
        moment = (log.position, sum(map(len, lists.values())), self._journal.total, log.awaited)
        before, self._seen = self._seen, moment
        # On NCCL, a rank is stuck in any read of a value, of which the watchdog does not know.
        if before != moment or not (blocked or any(e.is_note for one in lists.values() for e in one)):
            return None
        own = {
            "rank": self._rank,
            "lists": lists,
            "operations": self._journal.recent(),
            "counts": dict(self._journal.counts),
            "position": log.position,
            "awaited": log.awaited,
        }
        if (log.position, self._journal.total, log.awaited) != (moment[0], *moment[2:]):
            return None
        if self._published != moment:
            store.set(f"past/{self._rank}", encode(own))
            self._published = moment
        found = self._compare(own, _read(store, (self._rank + 1) % self._size))
        self._beats_since_found = self._beats_since_found + 1 if found else 0
        if not found:
            return None
        # The error should not depend on who looks first: it names rank 0 and the lowest that differs from it.
        first = _read(store, 0)
        is_patient = self._beats_since_found <= _PATIENT_BEATS
        for rank in range(1, 2 if is_patient else min(self._size, _SEARCHED_RANKS)):
            if text := self._compare(first, _read(store, rank)):
                return text
        return None if is_patient else found

    def _compare(self, own: Past | None, other: Past | None) -> str | None:
        if own is None or other is None:
            return None
        return (
            self._in_notes(own, other)
            or self._in_operations(own, other)
            or self._in_message(own, other)
            or self._in_message(other, own)
        )

    def _in_notes(self, own: Past, other: Past) -> str | None:
        for position, entries in own["lists"].items():
            records = {own["rank"]: entries, other["rank"]: other["lists"].get(position, [])}
            if desync := self._log.difference(int(position), records):
                return desync.text if desync.is_final else None
        return None

    def _in_operations(self, own: Past, other: Past) -> str | None:
        theirs = {operation[:2]: operation for operation in other["operations"]}
        for operation in own["operations"]:
            # Where only the marks differ, the notes will say more.
            if (match := theirs.get(operation[:2], operation))[:-1] != operation[:-1]:
                return self._log.describe({own["rank"]: str(operation), other["rank"]: str(match)})
        return None

    def _in_message(self, waiter: Past, other: Past) -> str | None:
        """One waits for a message, before which the other has started a collective that the first has not."""
        entries = waiter["lists"].get(str(waiter["awaited"]))
        if not entries or other["position"] > waiter["awaited"]:
            return None
        for operation in other["operations"]:
            if operation.number >= waiter["counts"].get(operation.lane, operation.number + 1):
                places = {waiter["rank"]: entries[-1].activity, other["rank"]: str(operation)}
                return self._log.describe(places)
        return None


def _read(store: dist.Store, rank: int) -> Past | None:
    if not store.check([f"past/{rank}"]):
        return None
    past = decode(store.get(f"past/{rank}"))
    past["lists"] = {position: [Entry(*entry) for entry in one] for position, one in past["lists"].items()}
    past["operations"] = [Collective.parse(fields) for fields in past["operations"]]
    return past
