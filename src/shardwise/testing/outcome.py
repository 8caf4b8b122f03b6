"""How each engine fared, and the words for it."""

import dataclasses
from collections.abc import Sequence
from typing import Literal


@dataclasses.dataclass
class Mismatch:
    #: From 1. Step 0 is `prepare`.
    step: int
    kind: Literal["gradient", "clipped gradient", "weight", "buffer"]
    name: str
    detail: str
    #: What the engine's gradients are the plain ones times, if that is all the difference.
    factor: float | None = None
    causes: list[str] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        moment = f"at step {self.step}" if self.step else "after prepare"
        what = self.kind + " of" * self.kind.endswith("gradient")
        return f"{moment}, the {what} '{self.name}' {self.detail}."


@dataclasses.dataclass
class Outcome:
    engine: str
    #: The largest of any element of the state_dict, after any step.
    weight_difference: float = 0.0
    #: The largest of any gradient, relative to its norm.
    gradient_difference: float = 0.0
    mismatch: Mismatch | None = None
    #: Why the engine would not prepare this model.
    refusal: str | None = None


def describe(outcomes: Sequence[Outcome]) -> str:
    """A row for each engine, then each failure. Engines that fail alike are named together."""
    width = max(len(name) for name in ["engine", *(outcome.engine for outcome in outcomes)])
    lines = [f"{'engine':{width}}  {'result':8}  {'weights':>8}  {'gradients':>9}"]
    stories: dict[str, list[str]] = {}
    for outcome in outcomes:
        if outcome.refusal is not None:
            lines.append(f"{outcome.engine:{width}}  refused")
            stories.setdefault(outcome.refusal, []).append(outcome.engine)
            continue
        lines.append(
            f"{outcome.engine:{width}}  {'MISMATCH' if outcome.mismatch else 'ok':8}  "
            f"{outcome.weight_difference:8.1e}  {outcome.gradient_difference:9.1e}"
        )
        if outcome.mismatch is not None:
            story = [str(outcome.mismatch), *(f"Likely cause: {cause}" for cause in outcome.mismatch.causes)]
            stories.setdefault("\n".join(story), []).append(outcome.engine)
    return "\n\n".join(
        ["\n".join(lines), *(f"{', '.join(names)}: {story}" for story, names in stories.items())]
    )
