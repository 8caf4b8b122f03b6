"""Finds ranks whose bulk collectives do not match, and which therefore never reach the next message.

A rank that stands still leaves its recent past in the store, and compares it with that of the next rank. If any
two ranks differ, so do two neighbours. All that is compared stays true, however old the other's report is.
"""

from typing import Any

import torch.distributed as dist

from shardwise.engines.collectives.journal import Journal, Operation, decode, encode
from shardwise.engines.collectives.sequence import MessageSequence
from shardwise.engines.collectives.trail import Entry

Past = dict[str, Any]

_PATIENT_BEATS = 2
_SEARCHED_RANKS = 32


class Deadlocks:
    def __init__(self, sequence: MessageSequence, journal: Journal) -> None:
        self._sequence, self._journal = sequence, journal
        self._seen: object = None
        self._published: object = None
        self._beats_since_found = 0

    def find(self, store: dist.Store, blocked: bool) -> str | None:
        """For the watchdog's thread, at each beat. Returns the error for all ranks."""
        sequence, trail = self._sequence, self._sequence.trail
        lists = {str(position): list(entries) for position, entries in trail.lists.copy().items()}
        moment = (trail.position, sum(map(len, lists.values())), self._journal.total, sequence.awaited)
        before, self._seen = self._seen, moment
        # On NCCL, a rank is stuck in any read of a value, of which the watchdog does not know.
        if before != moment or not (blocked or any(e.is_note for one in lists.values() for e in one)):
            return None
        own = {
            "rank": sequence.rank,
            "lists": lists,
            "operations": self._journal.recent(),
            "counts": dict(self._journal.counts),
            "position": trail.position,
            "awaited": sequence.awaited,
        }
        if (trail.position, self._journal.total, sequence.awaited) != (moment[0], *moment[2:]):
            return None
        if self._published != moment:
            store.set(f"past/{sequence.rank}", encode(own))
            self._published = moment
        found = self._compare(own, _read(store, (sequence.rank + 1) % sequence.size))
        self._beats_since_found = self._beats_since_found + 1 if found else 0
        if not found:
            return None
        # The error should not depend on who looks first: it names rank 0 and the lowest that differs from it.
        first = _read(store, 0)
        is_patient = self._beats_since_found <= _PATIENT_BEATS
        for rank in range(1, 2 if is_patient else min(sequence.size, _SEARCHED_RANKS)):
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
            if parting := self._sequence.trail.difference(int(position), records):
                return parting.text if parting.is_final else None
        return None

    def _in_operations(self, own: Past, other: Past) -> str | None:
        theirs = {operation[:2]: operation for operation in other["operations"]}
        for operation in own["operations"]:
            # Where only the marks differ, the notes will say more.
            if (match := theirs.get(operation[:2], operation))[:-1] != operation[:-1]:
                return self._sequence.trail.describe({own["rank"]: str(operation), other["rank"]: str(match)})
        return None

    def _in_message(self, waiter: Past, other: Past) -> str | None:
        """One waits for a message, before which the other has started a collective that the first has not."""
        entries = waiter["lists"].get(str(waiter["awaited"]))
        if not entries or other["position"] > waiter["awaited"]:
            return None
        for operation in other["operations"]:
            if operation.number >= waiter["counts"].get(operation.lane, operation.number + 1):
                places = {waiter["rank"]: entries[-1].activity, other["rank"]: str(operation)}
                return self._sequence.trail.describe(places)
        return None


def _read(store: dist.Store, rank: int) -> Past | None:
    if not store.check([f"past/{rank}"]):
        return None
    past = decode(store.get(f"past/{rank}"))
    past["lists"] = {position: [Entry(*entry) for entry in one] for position, one in past["lists"].items()}
    past["operations"] = [Operation.parse(fields) for fields in past["operations"]]
    return past
