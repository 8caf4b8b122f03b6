"""Weighs the microbatches of one step, so that their gradients add up to that of the loss over all.

A mean over targets divides by their number in all microbatches, which is known only after the last forward. So
each microbatch is weighed against the first, and the gradients are scaled once at the end.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from shardwise.engines.errors import ShardwiseError

#: Stands among counts for a term that is a plain sum, and so needs every microbatch at its own weight.
SUM = "sum"
Number = float | Tensor
#: Calls the function on the rank that sees the losses, and gives its result or its error to those that do not.
Tell = Callable[[Callable[[], Number]], Number]


@dataclasses.dataclass(eq=False)
class Microbatch:
    """`fraction` is its share of the step's samples, on all ranks together."""

    accumulation: "Accumulation"
    fraction: Any
    #: How much more it counts than that.
    excess: Number = 1.0

    def weigh(self, counts: Mapping[Any, Number]) -> Number:
        """`counts` has, for each term of a loss, what the step would count if all microbatches were like this."""
        return self.accumulation.weigh(self, counts)


class Accumulation:
    def __init__(self, size: int) -> None:
        self.size = size
        #: The number of updates before its first backward, once that has come.
        self.step: float = math.inf
        self.tell: Tell = lambda function: function()
        #: The gradients from before its first backward.
        self.earlier: dict[Tensor, Tensor] = {}
        #: The leaves that are not prepared and that it has reached since.
        self.others: Any = None
        #: The term whose count weighs the microbatches, and its first count that is not zero.
        self._term: Any = None
        self._reference: Number = 0.0
        self._parts: list[Microbatch] = []
        self._counts: dict[Any, list[tuple[Microbatch, Number]]] = collections.defaultdict(list)

    def weigh(self, part: Microbatch, counts: Mapping[Any, Number]) -> Number:
        if part not in self._parts:
            if not self._parts:
                scalars = [term for term, n in counts.items() if not isinstance(n, Tensor) or n.numel() == 1]
                self._term, self._reference = next(iter(scalars), None), 0.0
            part.excess = 1.0
            if self.size > 1 and self._term in counts:
                count = counts[self._term]
                count = count.reshape(()) if isinstance(count, Tensor) else count
                self._reference = where(self._reference > 0, self._reference, count)
                part.excess = count / where(self._reference > 0, self._reference, 1.0)
            self._parts.append(part)
        for term, count in counts.items():
            self._counts[term].append((part, count))
        return part.excess

    def totals(self) -> dict[Any, Number]:
        """Each term's count over all microbatches."""
        return {
            term: sum(part.fraction * count for part, count in seen) for term, seen in self._counts.items()
        }

    def finish(self) -> Number:
        """The factor on the gradients of the microbatches so far, which are then forgotten.

        It waits for the device only if the loss has terms with different counts.
        """
        parts, counts = self._parts, self._counts
        self._parts, self._counts = [], collections.defaultdict(list)
        for term, seen in counts.items():
            if term != self._term and self.size > 1 and not in_proportion([(p.excess, n) for p, n in seen]):
                raise ShardwiseError(
                    f"The terms of the loss divide by different counts (one in {_line(term, counts)}), and the "
                    "microbatches do not hold these in proportion, so no weights give one process's gradient. Use one "
                    "microbatch, or say what to weigh by, with accumulate(weight=...) or batch_statistics='per_rank'."
                )
        if all(isinstance(part.excess, float) and abs(part.excess - 1) < 1e-9 for part in parts):
            return 1.0
        given = sum(part.fraction * part.excess for part in parts)
        return sum(part.fraction for part in parts) / where(given > 0, given, 1.0)


def in_proportion(pairs: list[tuple[Any, Any]]) -> bool:
    firsts, seconds = (sum(column) for column in zip(*pairs, strict=True))
    gaps = [abs(first * seconds - second * firsts) > 1e-4 * abs(firsts * seconds) for first, second in pairs]
    return not any(gap.any() if isinstance(gap, Tensor) else gap for gap in gaps)


def _line(term: Any, counts: Mapping[Any, Any]) -> str:
    _, (file, line), _ = term if term != SUM else next(one for one in counts if one != SUM)
    return f"{file}, line {line}"


def where(condition: Any, then: Any, otherwise: Any) -> Any:
    if isinstance(condition, Tensor):
        return torch.where(condition, then, otherwise)
    return then if condition else otherwise


def scaled(loss: Tensor, factor: Number) -> Tensor:
    if not isinstance(factor, Tensor) and factor == 1:
        return loss
    return loss.to(torch.promote_types(loss.dtype, torch.float32)) * factor


def is_one(factor: Number) -> bool:
    """As far as is known without waiting for a device."""
    return not isinstance(factor, Tensor) and abs(factor - 1) < 3e-7
