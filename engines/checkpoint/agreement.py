"""Turns a failure on one rank into the same error on all."""

import dataclasses
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from shardwise.engines.collectives.lockstep import Lockstep
from shardwise.engines.errors import CheckpointError, PeerError, ShardwiseError

P = ParamSpec("P")
T = TypeVar("T")
#: The first of some ranks that failed and its reason, and whether all of them fared alike.
_Outcome = tuple[tuple[int, str] | None, bool]


@dataclasses.dataclass
class AllOrNone:
    """All ranks must call each method. If the work raises on any, all raise an error that starts with `refusal`."""

    lockstep: Lockstep
    activity: str
    refusal: str

    def on_every_rank(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Each rank gets its own result."""
        failure: Exception | None = None
        try:
            result = work(*args, **kwargs)
        except PeerError:
            raise
        except Exception as error:
            failure = error
        own: _Outcome = (None, True) if failure is None else ((self.lockstep.rank, reason(failure)), True)
        first, everywhere = self.lockstep.reduce(self.activity, own, _first_failure)
        if first is None:
            return result
        where = "" if everywhere else f" (Found by rank {first[0]}.)"
        # The traceback of a fault in the user's own state_dict is worth keeping.
        cause = None if isinstance(failure, ShardwiseError | OSError) else failure
        raise CheckpointError(f"{self.refusal} {first[1]}{where}") from cause

    def on_rank_zero(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """All ranks get its picklable result."""
        result: Any = self.on_every_rank(lambda: work(*args, **kwargs) if self.lockstep.rank == 0 else None)
        return self.lockstep.broadcast(self.activity, result)


def require_same_call(lockstep: Lockstep, activity: str, arguments: list[str]) -> None:
    calls = lockstep.gather(activity, ", ".join(arguments))
    for rank, other in enumerate(calls):
        if other != calls[0]:
            raise CheckpointError(
                f"Rank 0 called {activity}({calls[0]}) and rank {rank} called {activity}({other}). "
                "All ranks must pass the same path and keywords, because they share one checkpoint."
            )


def reason(error: Exception) -> str:
    if isinstance(error, ShardwiseError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}." if error.filename else f"{error.strerror}."
    return f"{type(error).__name__}: {error}"


def _first_failure(lower: _Outcome, upper: _Outcome) -> _Outcome:
    reasons = {failure and failure[1] for failure, _ in (lower, upper)}
    return lower[0] or upper[0], lower[1] and upper[1] and len(reasons) == 1
