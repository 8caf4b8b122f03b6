"""Plans each change that saves memory, and keeps those after which an engine fits."""

import bisect
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from shardwise.engines.planning import Plan

_MOST_RANKS = 4096


@dataclasses.dataclass(frozen=True)
class Change:
    """What a plan is asked again with."""

    #: As typed after the command.
    words: str
    options: tuple[tuple[str, Any], ...] = ()
    ranks: int | None = None
    rows: int | None = None

    def __add__(self, other: "Change") -> "Change":
        words = f"{self.words} {other.words}".strip()
        return Change(words, self.options + other.options, other.ranks or self.ranks, other.rows or self.rows)


def find_remedies(
    ask: Callable[[Change], Plan],
    options: dict[str, Any],
    ranks: int,
    rows: int | None,
    *,
    tight_will_do: bool,
) -> list[tuple[str, Plan]]:
    """Those that work alone. If none but more ranks does, also the fewest that work together.

    `rows` is the microbatch's size, and None where activations are left out.
    """
    ask = functools.cache(ask)

    def works(change: Change, *, roomy: bool = False) -> bool:
        best = ask(change).best
        return best is not None and ((tight_will_do and not roomy) or not ask(change).is_tight(best))

    def mildest(ladder: Sequence[Change]) -> Change | None:
        """Each rung saves more than the one before."""
        if not ladder or not works(ladder[-1]):
            return None
        return ladder[
            min(bisect.bisect_left(ladder, True, key=lambda one: works(one, roomy=True)), len(ladder) - 1)
        ]

    sizes = [(rows or 1) >> halvings for halvings in range(1, (rows or 1).bit_length())]
    smaller = [Change(f"--microbatch-size {size}", rows=size) for size in sizes]
    counts = [ranks << doublings for doublings in range(1, 7) if ranks << doublings <= _MOST_RANKS]
    more = [Change(f"--world-size {count}", ranks=count) for count in counts]
    switches = _switches(options, has_activations=rows is not None)
    found = [*filter(works, switches), *filter(None, [mildest(smaller)])]
    more_ranks = mildest(more)
    together = [] if found else [*switches, *smaller[-1:]]
    if together and not more_ranks and not works(_joined(together)):
        together += [one for one in more if works(_joined([*together, one]))][:1]
    if len(together) > 1 and works(_joined(together)):
        for change in reversed(list(together)):
            if works(_joined(rest := [one for one in together if one is not change])):
                together = rest
        found.append(_joined(together))
    return [(change.words, ask(change)) for change in (*found, *filter(None, [more_ranks]))]


def _joined(changes: Sequence[Change]) -> Change:
    return sum(changes, Change(""))


def _switches(options: dict[str, Any], *, has_activations: bool) -> list[Change]:
    """Those that are still off, from the one that costs least time."""
    narrow = {} if options.get("precision", "fp32") != "fp32" else {"precision": "bf16"}
    switches: dict[str, dict[str, Any]] = {
        "master_weights": narrow | {"master_weights": True},
        **({"activation_checkpointing": {"activation_checkpointing": True}} if has_activations else {}),
        "cpu_offload": {"cpu_offload": True},
    }
    return [
        Change(
            " ".join(f"engine.{key}={str(value).lower()}" for key, value in one.items()), tuple(one.items())
        )
        for name, one in switches.items()
        if not options.get(name)
    ]
