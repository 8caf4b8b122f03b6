"""Turns what one rank knows or decides into something that all ranks follow.

All ranks must call each function, under one `label`. Ranks that meet under different ones get an error.
"""

import operator
from collections.abc import Callable
from typing import TypeVar

from shardwise.engines import Engine
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.hosting import reduce_values

T = TypeVar("T")


def merged(engine: Engine, value: T, merge: Callable[[T, T], T], *, label: str) -> T:
    """All ranks' plain values as one. `merge(of_lower_ranks, of_higher_ranks)` must be associative."""
    return reduce_values(value, merge, label, engine.parallelism)


def any_rank(engine: Engine, *flags: object, label: str) -> list[bool]:
    """For each flag, whether any rank set it."""
    bits = sum(bool(flag) << position for position, flag in enumerate(flags))
    bits = merged(engine, bits, operator.or_, label=label)
    return [bool(bits >> position & 1) for position in range(len(flags))]


def first_known(engine: Engine, value: T | None, *, label: str) -> T | None:
    """The value of the lowest rank that has one."""
    return merged(engine, value, lambda lower, higher: higher if lower is None else lower, label=label)


def by_data_rank(engine: Engine, value: T, *, label: str) -> list[T]:
    """One value for each share of the data. Of the ranks that split one model, the lowest speaks."""
    shares = dict(reversed(engine.all_gather_object((engine.data_rank, value), label=label)))
    return [shares[rank] for rank in sorted(shares)]


def sum_over_data_ranks(engine: Engine, number: float, *, label: str) -> float:
    total = merged(engine, number, operator.add, label=label)
    return total / (engine.world_size // engine.data_world_size)


def on_every_rank(
    engine: Engine, work: Callable[[], T], *, label: str, kind: type[ShardwiseError] = ShardwiseError
) -> T:
    """This rank's result of `work`. If it fails on any rank, all raise: the others a `kind` that quotes it."""
    try:
        result = work()
    except Exception as error:
        first_known(
            engine, f"Rank {engine.rank} failed in {label}: {type(error).__name__}: {error}", label=label
        )
        raise
    if (failure := first_known(engine, None, label=label)) is not None:
        raise kind(failure)
    return result


def on_rank_zero(
    engine: Engine, work: Callable[[], T], *, label: str, kind: type[ShardwiseError] = ShardwiseError
) -> T:
    """Rank 0 alone does `work`. All ranks get its picklable result, or all raise."""
    result = on_every_rank(engine, work if engine.rank == 0 else lambda: None, label=label, kind=kind)
    return engine.broadcast(result, label=label)  # type: ignore[return-value]
