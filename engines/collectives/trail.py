"""What a rank has done since the ranks last found that they agree, and where two ranks' records part."""

import hashlib
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

#: Words the error for two notes of one activity: (a rank, its detail, another rank, its detail).
Explain = Callable[[int, bytes, int, bytes], str]


class Entry(NamedTuple):
    activity: str
    #: In hexadecimal for a note. For a message, its kind.
    detail: str
    is_note: bool


class Parting(NamedTuple):
    text: str
    #: At a bulk collective, after which the transports are out of step.
    is_final: bool


def digest(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=16).digest()


class Trail:
    """Each message ends a list of entries, which stays here until that message has been compared."""

    def __init__(self) -> None:
        #: Said after a mismatch in which an activity starts with the key.
        self.remedies: dict[str, str] = {}
        #: The number of the next message.
        self.position = 0
        #: A checksum of the last note, by which a transport can tell collectives of one size apart.
        self.mark = 0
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

    def difference(self, position: int, records: Mapping[int, Sequence[Entry]]) -> Parting | None:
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
                return Parting(text, is_final=True)
            names = [f"{entry.activity} ({entry.detail[:64]})" for entry in pair]
        return Parting(self.describe({rank: names[0], other: names[1]}), first.is_note or second.is_note)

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
