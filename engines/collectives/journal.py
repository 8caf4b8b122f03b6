"""The record of a rank's bulk collectives, from which a rank that fell behind learns what the others wait for."""

import collections
import json
import threading
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

_KEPT_OPERATIONS = 8192
#: So many stay after all ranks have started them, in case they turn out not to match.
_RECENT_OPERATIONS = 64


class Collective(NamedTuple):
    """All that another rank must know to take part in a collective."""

    #: The name of the process group, and how many collectives it has had before.
    lane: str
    number: int
    kind: str
    dtype: str
    sizes: tuple[int, ...]
    source: int
    #: Of the lockstep's last note.
    mark: int

    @classmethod
    def parse(cls, fields: list[Any]) -> "Collective":
        """From JSON, which has no tuples."""
        return cls._make(tuple(field) if isinstance(field, list) else field for field in fields)

    @property
    def signature(self) -> int:
        """31 bits, in which the ranks of one collective agree."""
        return zlib.crc32(repr(tuple(self[1:])).encode()) >> 1

    def __str__(self) -> str:
        return f"{self.kind} of {sum(self.sizes)} {self.dtype} values"


class Journal:
    """One for all groups of a rank."""

    def __init__(self) -> None:
        #: How many collectives each lane has started.
        self.counts: collections.Counter[str] = collections.Counter()
        #: How many all lanes have.
        self.total = 0
        #: Called before a collective starts or finishes. Returns the mark for a new one.
        self.before_traffic: Callable[[str], int] = lambda activity: 0
        #: Called when Ctrl-C has cut a collective short.
        self.on_interrupt: Callable[[BaseException, str], None] = lambda error, activity: None
        self._operations: collections.deque[Collective] = collections.deque(maxlen=_KEPT_OPERATIONS)
        self._reader: Callable[[int, list[Collective]], object] | None = None
        self._lock = threading.RLock()

    def add(self, operation: Collective) -> None:
        with self._lock:
            self._operations.append(operation)
            self.counts[operation.lane] += 1
            self.total += 1
            if self._reader is not None:
                self._reader(self.total - 1, [operation])

    def trim(self) -> None:
        """No rank is behind."""
        while len(self._operations) > _RECENT_OPERATIONS:
            self._operations.popleft()

    def recent(self) -> list[Collective]:
        return list(self._operations)[-_RECENT_OPERATIONS:]

    def follow(self, reader: Callable[[int, list[Collective]], object] | None) -> None:
        """Give `reader` the operations so far and each later one, with the first one's place among all."""
        with self._lock:
            self._reader = reader
            if reader is not None and (operations := list(self._operations)):
                reader(self.total - len(operations), operations)


def encode(value: object) -> Any:
    """Bytes for the store. An operation has a size for every rank, and most are equal."""
    return zlib.compress(json.dumps(value).encode(), 1)


def decode(content: bytes) -> Any:
    return json.loads(zlib.decompress(content))
