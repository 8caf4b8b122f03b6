"""Gives a rank's loss the gradient whose mean over the ranks is that of the combined batch's loss.

The ranks tell each other the form of their losses in one message. For means over equally many elements nothing
more happens. Otherwise the tape is run again on the completed reductions, and what that gives for each of its inputs
replaces the gradient that arrives there. Backward still runs through the program's own graph, with its hooks.
"""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.engines import compat
from shardwise.engines.batch import algebra, completion
from shardwise.engines.batch.completion import PER_RANK, Key, Replicas
from shardwise.engines.batch.labels import Label, Share
from shardwise.engines.batch.microbatches import SUM
from shardwise.engines.batch.tape import Call, Input, Node, Reduction
from shardwise.engines.errors import ShardwiseError

DECIDE_TOGETHER = (
    "If a rank skips a batch or stops by its own loss, decide on all ranks' instead, as in "
    "`if not engine.mean(loss).isfinite(): continue`."
)
_PARTED = f"The ranks are at different batches, since one has skipped a batch that others train on. {DECIDE_TOGETHER}"


class Form(NamedTuple):
    """Of one rank's loss, or of several ranks' together."""

    #: Each reduction's size, and those that all of the ranks have.
    sizes: dict[Key, int]
    shared: frozenset[Key]
    #: The counts that are known without the device, and the Python numbers that scale partial values.
    counts: dict[Key, float]
    scales: dict[Any, float]
    fault: str | None
    is_linear: bool
    has_sum: bool
    #: Whether it is made of means over equally many elements on each rank.
    is_plain: bool
    #: Whether the program weighs the ranks itself, as one does that was written for averaged gradients.
    is_weighed: bool
    #: The samples, and the ranks that have them.
    rows: int
    ranks: int = 1
    has_unlike_shapes: bool = False
    #: How many losses the rank has passed over since its last backward, and the number of its batch in an epoch.
    place: tuple[int, int | None] = (0, None)

    def merge(self, other: "Form") -> "Form":
        def differ(ours: dict[Any, Any], theirs: dict[Any, Any]) -> bool:
            return any(ours[key] != theirs[key] for key in ours.keys() & theirs.keys())

        indices = {self.place[1], other.place[1]} - {None}
        has_parted = len(indices) > 1 or (not indices and self.place[0] != other.place[0])
        return Form(
            self.sizes | other.sizes,
            self.shared & other.shared,
            self.counts | other.counts,
            self.scales | other.scales,
            self.fault or other.fault or (_PARTED if has_parted else None),
            self.is_linear and other.is_linear,
            self.has_sum or other.has_sum,
            self.is_plain and other.is_plain and self.counts == other.counts,
            self.is_weighed or other.is_weighed or differ(self.scales, other.scales),
            self.rows + other.rows,
            self.ranks + other.ranks,
            self.has_unlike_shapes or other.has_unlike_shapes or differ(self.sizes, other.sizes),
            other.place if self.place[1] is None else self.place,
        )


class Loss:
    """`is_plain_backward` if the program calls `loss.backward()` itself, and so may have applied a weight."""

    def __init__(
        self,
        loss: Tensor,
        label: Label | None,
        share: Share,
        replicas: Replicas,
        *,
        rows: int = 0,
        is_plain_backward: bool = False,
    ) -> None:
        self._loss, self._share, self._replicas = loss, share, replicas
        self._rows, self._scale = rows, math.nan if label is None else label.scale
        self.node = None if label is None else label.node
        self._history = [] if self.node is None else self.node.history()
        self._keys = completion.keys_of(self._history)
        #: When the first of its reductions was made.
        self.oldest = min((node.number for node in self._keys), default=math.inf)
        self._calls = [node for node in self._history if isinstance(node, Call)]
        self._inputs = [node for node in self._history if isinstance(node, Input) and node.requires_grad]
        self.terms = () if self.node is None else self.node.terms if self.node.is_linear else None
        scales = [call.scale for call in self._calls if call.scale is not None]
        may_be_told = is_plain_backward and share.told_weight != 1
        is_told = may_be_told and (not self._keys or share.told_weight in scales)
        #: On the loss if it is left as it is.
        self._factor = 1.0 if is_told else share.factor
        self.form = self._form(None if label is None else label.fault, is_told or share.is_declared)
        #: The combined batch's loss, if it had to be computed.
        self.whole: Tensor | None = None

    def weigh(self, form: Form) -> float | Tensor:
        """The factor on the loss, given all replicas' `form`. They must all call."""
        part = self._share.part
        for one in self._inputs:
            one.redirect(None)
        if form.fault is not None:
            raise ShardwiseError(form.fault)
        stays_as_it_is = form.is_weighed or (form.has_unlike_shapes and not form.has_sum)
        if not form.sizes or (form.is_linear and stays_as_it_is):
            if not form.sizes and not form.is_weighed:
                self._factor *= self._by_rows(self._share, form)
            return self._factor if part is None else self._factor * part.weigh({})
        if form.has_unlike_shapes or not (form.is_linear or form.shared == form.sizes.keys()):
            site = next(iter(self._keys)).site if self._keys else "on another rank"
            raise ShardwiseError(
                f"The ranks' losses take different statistics of their batches ({site}), so these cannot be joined. "
                f"Compute the same ones, in the same shapes, on all ranks. {PER_RANK}"
            )
        if not form.is_plain:
            return self._replay(form)
        if part is None:
            return 1.0
        totals = {key: count * self._replicas.size / part.fraction for key, count in form.counts.items()}
        return part.fraction * part.weigh(totals)

    def _by_rows(self, share: Share, form: Form) -> float:
        """The weight of a mean that cannot be seen into, over data whose samples no loader or host has counted."""
        is_uncounted = share.epoch is None and share.part is None and share.is_average
        return self._rows * form.ranks / form.rows if is_uncounted and form.rows else 1.0

    def _counts(self) -> list[tuple[Node, Key]]:
        counts = [algebra.base_of(term) for term in self.terms or () if term is not None]
        return [(one, next(self._keys[n] for n in one.history() if n in self._keys)) for one in counts]

    def _form(self, fault: str | None, is_weighed: bool) -> Form:
        node, share, seen = self.node, self._share, collections.Counter[Any]()
        counts = {
            key: one.own * one.counts
            for one, key in self._counts()
            if isinstance(one, Reduction) and not isinstance(one.own, Node)
        }
        scales: dict[Any, float] = {} if node is not None else {None: self._scale}
        for call in self._calls:
            if call.scale is not None and call.site is not None:
                scales[call.site.key, seen[call.site.key]] = call.scale
                seen[call.site.key] += 1
        is_plain = (
            self.terms is not None
            and len(counts) == len(self.terms)
            and not any(call.probe or call.has_rows or call.is_completed for call in self._calls)
            and share.is_average
        )
        if node is not None and not (is_weighed and self.terms is not None):
            fault = fault or node.doubt or self._unreachable()
        sizes = {key: completion.size_of(one, self._replicas) for one, key in self._keys.items()}
        return Form(
            sizes=sizes,
            shared=frozenset(sizes),
            counts=counts,
            scales=scales,
            fault=fault,
            is_linear=self.terms is not None,
            has_sum=None in (self.terms or ()),
            is_plain=is_plain,
            is_weighed=is_weighed,
            rows=self._rows,
        )

    def _unreachable(self) -> str | None:
        assert self.node is not None
        if fault := completion.require_completable(self._history):
            return fault
        site = next((one.site for one in self._history if not one.is_linear and one.depth and one.site), None)
        if self.terms is None and self._share.is_a_microbatch:
            return completion.across_microbatches(f"What the loss computes in {site}")
        is_cut_off = any(one.edge is None for one in self._inputs if self._is_differentiated(one))
        if self.node.has_rows or is_cut_off:
            return (
                f"A statistic of the batch ({site}) is applied in place to a view, or reaches backward in a loss that "
                f"is no single number. Make the operation out of place, and reduce the loss. {PER_RANK}"
            )
        return None

    def _is_differentiated(self, input: Input) -> bool:
        return any(input in call.sources and call.records for call in self._calls)

    def _replay(self, form: Form) -> float | Tensor:
        share, part, size = self._share, self._share.part, self._replicas.size

        def adjust(node: Reduction, own: Tensor, total: Tensor) -> Tensor:
            if node.is_dense and self._keys[node] not in form.shared:  # as when each rank trains another head
                total = own * size / share.weight
            return total if part is None or node.fold else total / part.fraction

        leaves = {one: _leaf(one.value) for one in self._inputs if one.edge is not None}
        feeds_rows = not form.is_linear and any(call.has_rows and call.depth for call in self._calls)
        with torch.enable_grad():
            values = completion.replay(
                self._history, leaves, self._replicas, form.sizes, feeds_rows=feeds_rows, adjust=adjust
            )
        weight: Any = 1.0
        if part is not None:
            counts = {key: values[one].detach() for one, key in self._counts() if key in form.shared}
            weight = part.weigh({SUM: 1.0} | counts if form.has_sum else counts)
        self.whole = None if self.node is None else values[self.node].detach()
        if self.node is None or not (values[self.node].requires_grad and self._loss.requires_grad):
            return self._factor * weight
        weight = weight if part is None else weight * part.fraction
        total = values[self.node].sum()
        with compat.without_subclass_overrides():  # as autograd has them: of a sequence, this rank's slice
            gradients = torch.autograd.grad(total, list(leaves.values()), allow_unused=True)
        probes = [
            values[one.probe] for one in self._calls if one.probe and self._keys[one.probe] in form.shared
        ]
        is_weighed = torch.stack(probes).any() if probes and form.is_linear else None
        seed: list[Tensor] = []
        self._loss.register_hook(functools.partial(_keep, seed))
        meets_rows = {source for call in self._calls if call.has_rows for source in call.sources}
        for one, gradient in zip(leaves, gradients, strict=True):
            # A number from elsewhere is the same on all ranks, or a mean that could not be seen into.
            factor = weight
            if one.share is not None and one not in meets_rows:
                factor = weight * one.share.weight * self._by_rows(one.share, form)
            one.redirect(_replacing(gradient, factor, seed, is_weighed, self._factor))
        return 1.0


def _leaf(tensor: Tensor) -> Tensor:
    """In fp32 if it is one number, since its gradient does not carry the loss scale yet."""
    dtype = tensor.dtype if tensor.ndim else torch.promote_types(tensor.dtype, torch.float32)
    return tensor.detach().to(dtype).requires_grad_()


def _keep(seed: list[Tensor], gradient: Tensor) -> None:
    seed[:] = [gradient]


def _replacing(
    gradient: Tensor | None, factor: Any, seed: Sequence[Tensor], is_weighed: Tensor | None, as_it_is: Any
) -> Callable[[Tensor], Tensor | None]:
    if gradient is not None and (isinstance(factor, Tensor) or factor != 1):
        factor = factor.to(gradient.device) if isinstance(factor, Tensor) else gradient.new_full((), factor)
        gradient = torch.where(factor > 0, gradient * factor, 0.0)  # a microbatch without targets has NaN

    def replace(given: Tensor) -> Tensor | None:
        new = torch.zeros_like(given) if gradient is None else gradient * seed[0].reshape(())
        new = new.to(given.dtype)
        return new if is_weighed is None else torch.where(is_weighed, given * as_it_is, new).to(given.dtype)

    return replace
