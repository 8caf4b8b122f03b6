"""Turns a failure on one rank into the same error on all."""

from collections.abc import Callable
from typing import TypeVar

from shardwise.engines.collectives.lockstep import Lockstep
from shardwise.engines.errors import CheckpointError, PeerError, ShardwiseError

T = TypeVar("T")
#: The first of some ranks that failed and its reason, and whether all of them fared alike.
_Outcome = tuple[tuple[int, str] | None, bool]


def on_every_rank(lockstep: Lockstep, activity: str, refusal: str, work: Callable[[], T]) -> T:
    """Return this rank's result of `work` if it raised on no rank. The error's text starts with `refusal`."""
    failure: Exception | None = None
    try:
        result = work()
    except PeerError:
        raise
    except Exception as error:
        failure = error
    own: _Outcome = (None, True) if failure is None else ((lockstep.rank, reason(failure)), True)
    first, everywhere = lockstep.reduce(activity, own, _first_failure)
    if first is None:
        return result
    where = "" if everywhere else f" (Found by rank {first[0]}.)"
    # The traceback of a fault in the user's own state_dict is worth keeping.
    cause = None if isinstance(failure, ShardwiseError | OSError) else failure
    raise CheckpointError(f"{refusal} {first[1]}{where}") from cause


def reason(error: Exception) -> str:
    if isinstance(error, ShardwiseError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}." if error.filename else f"{error.strerror}."
    return f"{type(error).__name__}: {error}"


def _first_failure(lower: _Outcome, upper: _Outcome) -> _Outcome:
    reasons = {failure and failure[1] for failure, _ in (lower, upper)}
    return lower[0] or upper[0], lower[1] and upper[1] and len(reasons) == 1
