"""How a rank failed, and which of several failures caused the others."""

import contextlib
import dataclasses
import pickle
import re
import signal
import time
import traceback
from collections.abc import Iterable

import cloudpickle

from shardwise.engines.errors import PeerError, ShardwiseError
from shardwise.engines.ranks.preemption import Preempted

# gloo raises a bare RuntimeError when a peer goes away, so only its words tell a consequence from a cause.
_LOST_PEER = re.compile(
    r"gloo.*(closed by peer|reset by peer|Broken pipe|Timed out waiting|Connection refused)"
    r"|monitoredBarrier|ncclRemoteError|remote process exited",
    re.IGNORECASE | re.DOTALL,
)


class RankError(ShardwiseError):
    """A launched rank failed.

    Attributes:
        rank: The rank that failed first.
        error: What it raised, or None if it was killed or that could not be carried.
    """

    def __init__(self, message: str, rank: int | None = None, error: BaseException | None = None) -> None:
        super().__init__(message)
        self.rank, self.error = rank, error


class RankTraceback(Exception):
    """A traceback from another process, chained so that Python prints it above the `RankError`."""


@dataclasses.dataclass
class Failure:
    rank: int
    summary: str
    traceback: str = ""
    pickled_error: bytes = b""
    #: It failed only because another rank did.
    secondary: bool = False
    returncode: int | None = None
    #: All ranks have stopped for a signal, and end by themselves.
    is_agreed: bool = False
    #: The processes of one machine share the monotonic clock. For another node's failure, when it was heard of.
    moment: float = dataclasses.field(default_factory=time.monotonic)

    @classmethod
    def from_exception(cls, rank: int, error: BaseException) -> "Failure":
        failure = cls(
            rank,
            f"Rank {rank} failed: {type(error).__name__}: {error}".removesuffix(": "),
            "".join(traceback.format_exception(error)),
            secondary=isinstance(error, PeerError) or bool(_LOST_PEER.search(str(error))),
        )
        if isinstance(error, KeyboardInterrupt):
            failure.returncode = -signal.SIGINT
        if isinstance(error, Preempted):
            failure.summary = f"The ranks have stopped for {error.signal.name}."
            failure.traceback, failure.returncode, failure.is_agreed = "", 128 + error.signal, True
        if isinstance(error, PeerError):
            failure.summary = f"Rank {rank} gave up: {error}"
        with contextlib.suppress(Exception):
            failure.pickled_error = cloudpickle.dumps(error)
        return failure

    @classmethod
    def from_exit(cls, rank: int, returncode: int) -> "Failure":
        if returncode >= 0:
            return cls(rank, f"Rank {rank} exited with status {returncode}.", returncode=returncode)
        names = {member.value: member.name for member in signal.Signals}
        summary = f"Rank {rank} was killed by {names.get(-returncode, f'signal {-returncode}')}."
        if -returncode == signal.SIGKILL:
            summary += " If nobody sent that, the machine ran out of memory."
        # gloo's and NCCL's threads abort their process when a peer goes away.
        return cls(rank, summary, secondary=-returncode == signal.SIGABRT, returncode=returncode)

    def follows_from(self, signals: Iterable[int]) -> bool:
        return self.is_agreed or any(self.returncode in (-number, 128 + number) for number in signals)

    def as_error(self) -> RankError:
        original = None
        with contextlib.suppress(Exception):  # many exception classes pickle but do not unpickle
            original = pickle.loads(self.pickled_error)
        error = RankError(self.summary, self.rank, original)
        if self.traceback:
            error.__cause__ = RankTraceback(f"on rank {self.rank}\n{self.traceback.rstrip()}")
        return error


def causes_first(failures: Iterable[Failure]) -> list[Failure]:
    """The failures, starting with the one that best explains the others."""

    def order(failure: Failure) -> tuple[bool, bool, float]:
        if failure.secondary or failure.is_agreed:
            # An abort may be a rank's own; a rank that could speak says that it is not the cause.
            return True, failure.returncode is None, failure.moment
        # A death is seen late, and no rank's exception brings SIGKILL on another.
        return False, failure.returncode != -signal.SIGKILL, failure.moment

    return sorted(failures, key=order)
