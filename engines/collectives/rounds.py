"""Combines a value of each rank in log2(N) rounds, so that all ranks end with the same result.

The ranks are halved again and again. From the smallest runs upwards, each rank swaps what its half has combined
with one rank of the other half, and merges the two in order of rank.
"""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Round:
    #: Two, where the other half has one rank more. That extra rank sends to nobody.
    targets: tuple[int, ...]
    source: int
    in_upper_half: bool


def rounds_of(rank: int, size: int) -> list[Round]:
    rounds = []
    start, stop = 0, size
    while stop - start > 1:
        middle = (start + stop + 1) // 2
        distance, uneven = middle - start, (stop - start) % 2 == 1
        if rank >= middle:
            extra = (middle - 1,) if uneven and rank == stop - 1 else ()
            rounds.append(Round((rank - distance, *extra), rank - distance, in_upper_half=True))
            start = middle
        else:
            partner = rank + distance
            targets = (partner,) if partner < stop else ()
            rounds.append(Round(targets, min(partner, stop - 1), in_upper_half=False))
            stop = middle
    return rounds[::-1]
