"""Finds ranks whose bulk collectives do not match, and which therefore never reach the next message.

A rank that stands still leaves its recent past in the store, and compares it with that of the next rank. If any
two ranks differ, so do two neighbours. All that is compared stays true, however old the other's report is.
"""

import json
from typing import Any

import torch.distributed as dist

from shardwise.engines.collectives.journal import Journal, Operation
from shardwise.engines.collectives.sequence import MessageSequence
from shardwise.engines.collectives.trail import Entry

_COMPARED_OPERATIONS = 64


class Deadlocks:
    def __init__(self, sequence: MessageSequence, journal: Journal) -> None:
        self._sequence, self._journal = sequence, journal
        self._seen: object = None
        self._published: object = None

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
            "operations": self._journal.latest(_COMPARED_OPERATIONS),
            "counts": dict(self._journal.counts),
            "position": trail.position,
            "awaited": sequence.awaited,
        }
        if (trail.position, self._journal.total, sequence.awaited) != (moment[0], *moment[2:]):
            return None
        if self._published != moment:
            store.set(f"past/{sequence.rank}", json.dumps(own))
            self._published = moment
        key = f"past/{(sequence.rank + 1) % sequence.size}"
        if not store.check([key]):
            return None
        other = json.loads(store.get(key))
        other["lists"] = {at: [Entry(*entry) for entry in one] for at, one in other["lists"].items()}
        other["operations"] = [Operation.parse(fields) for fields in other["operations"]]
        return (
            self._in_notes(own, other)
            or self._in_operations(own, other)
            or self._in_message(own, other)
            or self._in_message(other, own)
        )

    def _in_notes(self, own: dict[str, Any], other: dict[str, Any]) -> str | None:
        for position, entries in own["lists"].items():
            records = {own["rank"]: entries, other["rank"]: other["lists"].get(position, [])}
            if parting := self._sequence.trail.difference(int(position), records):
                return parting.text if parting.is_final else None
        return None

    def _in_operations(self, own: dict[str, Any], other: dict[str, Any]) -> str | None:
        theirs = {operation[:2]: operation for operation in other["operations"]}
        for operation in own["operations"]:
            # Where only the marks differ, the notes will say more.
            if (match := theirs.get(operation[:2], operation))[:-1] != operation[:-1]:
                return self._sequence.trail.describe({own["rank"]: str(operation), other["rank"]: str(match)})
        return None

    def _in_message(self, waiter: dict[str, Any], other: dict[str, Any]) -> str | None:
        """One waits for a message, before which the other has started a collective that the first has not."""
        entries = waiter["lists"].get(str(waiter["awaited"]))
        if not entries or other["position"] > waiter["awaited"]:
            return None
        for operation in other["operations"]:
            if operation.number >= waiter["counts"].get(operation.lane, operation.number + 1):
                places = {waiter["rank"]: entries[-1].activity, other["rank"]: str(operation)}
                return self._sequence.trail.describe(places)
        return None
