"""One lockstep message: every rank's label and value go in, and all ranks get the same outcome.

It takes log2(N) rounds. The ranks are halved again and again. From the smallest runs upwards, each rank swaps what
its half has combined with one rank of the other half, and merges the two in order of rank.
"""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

from shardwise.engines.collectives.links import Links

Merge = Callable[[Any, Any], Any]


class Message(NamedTuple):
    """What a run of neighbouring ranks has to say. A rank that has failed abstains, and gives no label."""

    #: The first label with its lowest rank, and then the first other one, if any differs.
    labels: list[tuple[int, Any]]
    #: Void, unless all ranks gave one label.
    value: Any
    #: None if no rank abstains. Otherwise the first cause that any of them gives, which may be empty.
    failure: str | None = None


class Swap(NamedTuple):
    #: Two, where the other half has one rank more. That extra rank sends to nobody.
    targets: tuple[int, ...]
    source: int
    in_upper_half: bool


def rounds_of(rank: int, size: int) -> list[Swap]:
    rounds = []
    start, stop = 0, size
    while stop - start > 1:
        middle = (start + stop + 1) // 2
        distance, uneven = middle - start, (stop - start) % 2 == 1
        if rank >= middle:
            extra = (middle - 1,) if uneven and rank == stop - 1 else ()
            rounds.append(Swap((rank - distance, *extra), rank - distance, in_upper_half=True))
            start = middle
        else:
            partner = rank + distance
            targets = (partner,) if partner < stop else ()
            rounds.append(Swap(targets, min(partner, stop - 1), in_upper_half=False))
            stop = middle
    return rounds[::-1]


class Channel:
    def __init__(self, links: Links, rank: int, size: int) -> None:
        self.links, self._rounds = links, rounds_of(rank, size)
        self.messages_sent = self.bytes_sent = 0

    def combine(self, message: Message, merge: Merge) -> Message:
        """All ranks must call."""
        for swap in self._rounds:
            outgoing = dict.fromkeys(swap.targets, pickle.dumps(tuple(message)) if swap.targets else b"")
            other = Message(*pickle.loads(self.transfer(outgoing, swap.source, yields=swap.in_upper_half)))
            message = _join(other, message, merge) if swap.in_upper_half else _join(message, other, merge)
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
