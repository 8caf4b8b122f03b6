"""Turns a failure on one rank into the same error on all."""

from collections.abc import Callable
from typing import TypeVar

from shardwise.engines.collectives.lockstep import Lockstep
from shardwise.engines.errors import CheckpointError, PeerError, ShardwiseError

T = TypeVar("T")


def on_every_rank(lockstep: Lockstep, activity: str, refusal: str, work: Callable[[], T]) -> T:
    """Return this rank's result of `work` if it raised on no rank. The error's text starts with `refusal`."""
    failure: Exception | None = None
    try:
        result = work()
    except PeerError:
        raise
    except Exception as error:
        failure = error
    if not any(flag for (flag,) in lockstep.numbers(activity, failure is not None)):
        return result
    reasons = lockstep.gather(activity, failure and reason(failure))
    rank, first = next((rank, text) for rank, text in enumerate(reasons) if text)
    where = "" if len(set(reasons)) == 1 else f" (Found by rank {rank}.)"
    # The traceback of a fault in the user's own state_dict is worth keeping.
    cause = None if isinstance(failure, ShardwiseError | OSError) else failure
    raise CheckpointError(f"{refusal} {first}{where}") from cause


def reason(error: Exception) -> str:
    if isinstance(error, ShardwiseError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}." if error.filename else f"{error.strerror}."
    return f"{type(error).__name__}: {error}"
