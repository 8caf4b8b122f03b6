"""Follows what a program does to its sums: whether they stay sums, become means, or become something else."""

import collections
import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from shardwise.engines.batch.axes import ADDITIONS, DIVISIONS, GUARDS, MULTIPLICATIONS, SCALINGS
from shardwise.engines.batch.labels import Site
from shardwise.engines.batch.tape import Call, Node, Reduction, Terms
from shardwise.engines.sharding.dimensions import names

_CONVERSIONS = names("to float double half bfloat16 type type_as cpu cuda clone contiguous detach data")
_REARRANGEMENTS = names("view reshape flatten squeeze unsqueeze expand expand_as t T transpose permute")
#: They change no value.
CASTS = _CONVERSIONS | _REARRANGEMENTS
_SELECTIONS = names("stack cat getitem setitem unbind copy nan_to_num masked_fill where")
_LINEAR = CASTS | ADDITIONS | _SELECTIONS | names("neg negative pos sum mean requires_grad")
#: A host divides each loss by the number of its microbatches.
_HOSTS = ("shardwise.plugins.", "shardwise.cli.", "lightning.", "pytorch_lightning.", "transformers.trainer.")
_REMEMBERED_READS = 256


def is_a_sum(node: Any) -> bool:
    return isinstance(node, Node) and None in (node.terms or ()) and not node.has_rows


def is_a_count(node: Any) -> bool:
    return is_a_sum(node) and not node.requires_grad and not any(node.terms)


def terms_of(name: str, args: Sequence[Any], sources: Sequence[Node], *, has_rows: bool) -> Terms | None:
    """Those of an operation's result. `args` are its own, with nodes in place of tensors."""
    varying = [source for source in sources if source.terms != ()]
    if name == "where" and isinstance(args[0], Node):  # as in `where(count > 0, mean, 0)`
        varying = [source for source in varying if source.dtype != torch.bool]
    if any(source.terms is None for source in varying):
        return None
    if not varying:
        return ()
    first, terms = varying[0], tuple(dict.fromkeys(term for one in varying for term in one.terms or ()))
    if name in DIVISIONS and len(args) > 1 and args[1] in varying:
        others = [one for one in varying if one is not args[1]]
        divides_sums = not others if has_rows else bool(others) and not any(first.terms or ())
        return (args[1],) if divides_sums and is_a_count(args[1]) else None
    if has_rows and not all(source.has_rows for source in varying):
        return None
    if name in MULTIPLICATIONS and len(varying) == 2 and any(map(is_a_count, varying)):
        mean = next((one for one in varying if not is_a_count(one)), None)
        return (None,) if mean is not None and all(mean.terms or ()) else None
    if name in SCALINGS or name in ("matmul", "dot"):
        return terms if len(varying) == 1 and sources.count(first) == 1 else None
    if name in GUARDS:
        return terms if len(varying) == 1 and is_a_count(first) else None
    return terms if name in _LINEAR else None


def base_of(count: Node) -> Node:
    """A count without what guards or scales it."""
    while isinstance(count, Call) and len(inner := [one for one in count.sources if one.depth]) == 1:
        count = inner[0]
    return count


class Numbers:
    """Decides what a Python number stands for when a sum is scaled by it, since `len(x)` is a plain int."""

    def __init__(self, declared: Literal["mean", "sum"] | None, replicas: int) -> None:
        self._declared, self._replicas = declared, replicas
        #: The values that the program has read from tensors since the last backward, with their nodes.
        self.read: dict[float, Node | None] = {}
        #: Where it last asked for the size of rows.
        self.size_read_at: Site | None = None
        #: By line, the sum of the numbers of rows that it has asked for.
        self.sizes: collections.Counter[Site] = collections.Counter()
        #: Whether a line has been seen to divide by a count. Its number may look otherwise for a short batch.
        self._lines: dict[Site, bool] = {}

    def note(self, value: float, node: Node | None) -> None:
        if len(self.read) > _REMEMBERED_READS:
            self.read.clear()
        self.read[value] = node

    def keep_only_counts(self) -> None:
        """Before a forward. A loss that was read would keep its graph alive, if no backward has followed."""
        self.read = {value: node for value, node in self.read.items() if node is None or is_a_count(node)}

    def forget(self) -> None:
        self.read.clear()
        self.sizes.clear()
        self.size_read_at = None

    def count(
        self, name: str, number: float, own: frozenset[int], site: Site, rows: int
    ) -> tuple[float, bool] | str | None:
        """The count that `number` divides by, and whether it is one of this rank's samples. Or the doubt, if any."""
        if self._declared == "sum" or f"{site.module}.".startswith(_HOSTS) or number <= 0:
            return None
        divides, is_literal = name in DIVISIONS, self._is_literal(number, site)
        divisor, is_from_a_size = number if divides else 1 / number, self._was_read_in(site)
        is_own = any(math.isclose(divisor, count) for count in own)
        if divides and is_literal:  # which may well be the combined batch's size
            is_own = number == rows
        elif divides:
            is_a_multiple = is_from_a_size and any(count and not number % count for count in own)
            is_own |= is_a_multiple or number in self.sizes.values()
        elif (number in site.code.co_consts and number != 1) or not (is_own or self._lines.get(site)):
            self._lines.setdefault(site, False)
        if not self._lines.get(site, True):
            return None
        read = self._read_as(divisor) if divides and not (is_literal and number != 1) else None
        if read is not None or (is_own and (divides or is_from_a_size)) or self._lines.get(site):
            self._lines[site] = True
            return read or (divisor, is_own and self.size_read_at is not None)
        if number == 1:
            return None
        if self._declared == "mean":
            return divisor, self.size_read_at is not None
        return (
            f"A sum over the batch is {'divided' if divides else 'multiplied'} by {number:g} ({site}), and the ranks "
            "cannot tell whether that number stands for this rank's samples. If the loss is a mean over them, set "
            "loss_reduction='mean'. If it is a sum, set loss_reduction='sum'."
        )

    def count_before_a_sum(self, number: float, own: frozenset[int], site: Site) -> float | None:
        """For rows that are divided by `number`, of which most are no count at all."""
        is_count = number in own or self._read_as(number) is not None
        return number if is_count and not self._is_literal(number, site) and self._declared != "sum" else None

    def _is_literal(self, number: float, site: Site) -> bool:
        return number in site.code.co_consts and not self._was_read_in(site)

    def _was_read_in(self, site: Site) -> bool:
        return self.size_read_at is not None and self.size_read_at.key == site.key

    def _read_as(self, divisor: float) -> tuple[float, bool] | None:
        """As in `max(count, 1)`, `count + 1e-6`, or the ranks' total count over their number."""
        for value, node in reversed(self.read.items()):
            if node is None:
                if any(math.isclose(divisor, value * self._replicas**power) for power in (0, 1, -1)):
                    return divisor, False
            elif is_a_count(node) and (abs(divisor - value) <= 1e-3 or (not value and divisor <= 1)):
                return value, True
        return None


def candidates_of(node: Node) -> frozenset[int]:
    return frozenset().union(*(one.own_counts for one in node.history() if isinstance(one, Reduction)))


def over(total: Tensor, count: Tensor) -> Tensor:
    return total / torch.where(count == 0, 1.0, count)
