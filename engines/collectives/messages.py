"""One lockstep message: every rank's label and value go in, and all ranks get the same outcome."""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

from shardwise.engines.collectives.links import Links
from shardwise.engines.collectives.rounds import rounds_of

Merge = Callable[[Any, Any], Any]


class Message(NamedTuple):
    """What a run of neighbouring ranks has to say. A rank that has failed abstains, and gives no label."""

    #: The first label with its lowest rank, and then the first other one, if any differs.
    labels: list[tuple[int, Any]]
    #: Void, unless all ranks gave one label.
    value: Any
    #: None if no rank abstains. Otherwise the first cause that any of them gives, which may be empty.
    failure: str | None = None


class Channel:
    def __init__(self, links: Links, rank: int, size: int) -> None:
        self.links, self._rounds = links, rounds_of(rank, size)
        self.messages_sent = self.bytes_sent = 0

    def combine(self, message: Message, merge: Merge) -> Message:
        """All ranks must call."""
        for turn in self._rounds:
            outgoing = dict.fromkeys(turn.targets, pickle.dumps(tuple(message)) if turn.targets else b"")
            other = Message(*pickle.loads(self.transfer(outgoing, turn.source, yields=turn.in_upper_half)))
            message = _join(other, message, merge) if turn.in_upper_half else _join(message, other, merge)
        return message

    def transfer(self, outgoing: dict[int, bytes], source: int | None, yields: bool = False) -> bytes:
        self.messages_sent += len(outgoing)
        self.bytes_sent += sum(map(len, outgoing.values()))
        return self.links.transfer(outgoing, source, yields=yields)


def _join(lower: Message, upper: Message, merge: Merge) -> Message:
    labels = lower.labels + upper.labels
    labels = labels[:1] + [pair for pair in labels[1:] if pair[1] != labels[0][1]][:1]
    failure = lower.failure if upper.failure is None else lower.failure or upper.failure
    agreed = len(labels) <= 1 and failure is None
    return Message(labels, merge(lower.value, upper.value) if agreed else None, failure)
