"""Plans each change that saves memory, and keeps those after which an engine fits."""

import bisect
import dataclasses
import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import nn

from shardwise.cli.recipe import Recipe
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.planning import Plan
from shardwise.engines.planning.planner import expert_sizes

_MOST_RANKS = 4096
_IN_8_BITS = {f"torch.optim.{name}": f"bitsandbytes.optim.{name}8bit" for name in ("Adam", "AdamW")}


@dataclasses.dataclass(frozen=True)
class Change:
    """What a plan is asked again with."""

    #: As typed after the command.
    words: str
    options: tuple[tuple[str, Any], ...] = dataclasses.field(default=(), compare=False)
    ranks: int | None = None
    rows: int | None = None
    #: Those of the words that make another model or optimizer.
    overrides: tuple[str, ...] = ()

    def __add__(self, other: "Change") -> "Change":
        words, options = f"{self.words} {other.words}".strip(), self.options + other.options
        ranks, rows = other.ranks or self.ranks, other.rows or self.rows
        return Change(words, options, ranks, rows, self.overrides + other.overrides)


class Job(NamedTuple):
    #: The engine options that are set.
    options: dict[str, Any]
    ranks: int
    #: The microbatch's size, and None where activations are left out.
    rows: int | None
    #: None where only the number of parameters is known.
    recipe: Recipe | None
    model: nn.Module | None


#: The settings of one thing, each of which saves more than the one before.
Ladder = Sequence[Change]


def find_remedies(ask: Callable[..., Plan], job: Job, *, tight_will_do: bool) -> list[tuple[str, Plan]]:
    """Those that work alone. If none of the mild ones does, also the fewest that work together."""
    ask = functools.cache(ask)

    @functools.cache
    def grade(change: Change) -> int:
        """2 if an engine leaves the headroom, 1 if one fits tightly and that will do, and else 0."""
        try:  # a trace takes long, and is of no use where the weights and the state alone are too large
            planned = ask(change, activations=False)
            planned = ask(change) if planned.best is not None else planned
        except ShardwiseError:  # the change does not suit the model or the other options
            return 0
        return 0 if planned.best is None else int(tight_will_do) if planned.is_tight(planned.best) else 2

    def mildest(ladders: Sequence[Ladder]) -> Change | None:
        """As good as all of their last settings together, with as little of each as will do, from the last."""
        chosen = [ladder[-1] for ladder in ladders]
        if not (best := grade(_joined(chosen))):
            return None
        for at, ladder in reversed(list(enumerate(ladders))):
            rungs = [Change(""), *ladder[:-1]] if len(ladders) > 1 else ladder[:-1]
            tried = [_joined([*chosen[:at], rung, *chosen[at + 1 :]]) for rung in rungs]
            chosen[at] = [*rungs, ladder[-1]][bisect.bisect_left(tried, best, key=grade)]
        return _joined(chosen)

    mild, resorts = (list(filter(None, ladders)) for ladders in (_mild(job), _resorts(job)))
    counts = [job.ranks << doublings for doublings in range(1, 7) if job.ranks << doublings <= _MOST_RANKS]
    more = [[Change(f"--world-size {count}", ranks=count) for count in counts]] * bool(counts)
    found, others = ([mildest([ladder]) for ladder in ladders] for ladders in (mild, [*resorts, *more]))
    if not any(found):
        # One that does not suit the model would spoil all that it is joined with.
        mild, resorts = ([one for one in some if _is_allowed(ask, one[-1])] for some in (mild, resorts))
        found = [mildest(mild)] if mild else []
        found = found if any(found) else [mildest([*mild, one]) for one in resorts]
        found = found if any(found) else [mildest([*mild, *resorts])]
        found = found if any(found + others) else [mildest([*mild, *resorts, *more])]
    return [(change.words, ask(change)) for change in dict.fromkeys(filter(None, [*found, *others]))]


def _is_allowed(ask: Callable[..., Plan], change: Change) -> bool:
    try:
        return bool(ask(change, activations=False).estimates)
    except ShardwiseError:
        return False


def _joined(changes: Sequence[Change]) -> Change:
    return sum(changes, Change(""))


def _mild(job: Job) -> list[Ladder]:
    """Those that train the same model in the same way, from the one that costs least time."""
    narrow = {} if job.options.get("precision", "fp32") != "fp32" else {"precision": "bf16"}
    rows, is_pretrained = job.rows or 0, job.recipe is not None and job.recipe.pretrained is not None
    sizes = {
        "expert_parallel": [] if job.model is None else expert_sizes(job.model, job.ranks),
        "context_parallel": [
            n for n in range(2, job.ranks + 1) if not job.ranks % n and rows and is_pretrained
        ],
    }
    split = {
        key: [Change(f"engine.{key}.size={size}", ((key, {"size": size}),)) for size in ladder]
        for key, ladder in sizes.items()
        if not job.options.get(key)
    }
    smaller = [rows >> halvings for halvings in range(1, rows.bit_length())]
    return [
        _switch(job, "master_weights", narrow),
        _switch(job, "chunked_loss") if rows else [],
        split.get("expert_parallel", []),
        [Change(f"--microbatch-size {size}", rows=size) for size in smaller],
        _switch(job, "activation_checkpointing") if rows else [],
        split.get("context_parallel", []),
    ]


def _resorts(job: Job) -> list[Ladder]:
    """Those that cost much time, or change what is learnt."""
    ladders, recipe = [_switch(job, "cpu_offload")], job.recipe
    if recipe is None or importlib.util.find_spec("bitsandbytes") is None:
        return ladders
    if target := _IN_8_BITS.get(str(recipe.optimizer.get("_target_"))):
        ladders.append([_override(f"optimizer._target_={target}")])
    if recipe.pretrained is not None and recipe.quantize is None:
        words = [*["lora=true"] * (recipe.lora is None), "quantize=nf4"]
        narrower = [] if "dtype" in (recipe.model or {}) else [_override(*words, "model.dtype=bf16")]
        ladders.append([_override(*words), *narrower])
    return ladders


def _switch(job: Job, key: str, needs: dict[str, Any] | None = None) -> Ladder:
    options = (needs or {}) | {key: True}
    words = " ".join(f"engine.{name}={str(value).lower()}" for name, value in options.items())
    return [] if job.options.get(key) else [Change(words, tuple(options.items()))]


def _override(*words: str) -> Change:
    return Change(" ".join(words), overrides=words)
