"""One rank's share of a combined batch, and the shares of an epoch that a loop may still be working on."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import Tensor

_MOST_PENDING = 64


@dataclasses.dataclass(eq=False)
class Share:
    """One rank's batch, out of one combined batch."""

    #: For each data rank, the factor on its mean loss that makes the ranks' mean that of the combined batch.
    #: A count that was made on the device stays there, as a tensor.
    weights: tuple[Any, ...]
    rank: int
    #: A filler is a repeated batch that only keeps its rank in step.
    is_filler: bool = False
    #: For each data rank, the samples in its batch, a filler's too.
    rows: tuple[int, ...] = ()
    epoch: "Pending | None" = None
    #: `count_samples` and `id` of the batch as it was handed out.
    first_dimension: int = 0
    batch_id: int = 0
    drawn_without_grad: bool = False
    used: bool = False
    #: Whether it has been trained on, or its results gathered.
    is_settled: bool = False
    #: Whether a backward went through a forward of it.
    has_gradient: bool = False
    #: The ids of the models that ran it without gradients, for as long as none has trained on it.
    evaluated_by: set[int] = dataclasses.field(default_factory=set)
    #: The loader's state after this batch, if the next was drawn before this one was used.
    position: dict[str, Any] | None = None

    @property
    def weight(self) -> float | Tensor:
        return self.weights[self.rank]

    @property
    def is_uneven(self) -> bool:
        return any(weight != 1 for weight in self.weights)


def weights_of(sizes: Sequence[float]) -> tuple[float, ...]:
    total = sum(sizes)
    return tuple(size * len(sizes) / total if total else 1.0 for size in sizes)


class Pending:
    """The batches of one iteration over a loader that a later call may mean, oldest first.

    A loop that uses each batch before it draws the next has one. One that fetches ahead, or skips, has more.
    """

    def __init__(self) -> None:
        self.shares: list[Share] = []
        self.has_ended = self.has_trained = self.was_used = False
        #: The last share that is known to have been trained on, and not only guessed.
        self.trained: Share | None = None
        self.drew_since_backward = self.drew_since_use = False

    def add(self, share: Share) -> None:
        self.shares = [*(one for one in self.shares[-_MOST_PENDING:] if not one.used), share]
        self.drew_since_backward = self.drew_since_use = True

    def use(self, share: Share) -> None:
        """Batches are used in order, so those before it were skipped."""
        if share in self.shares:
            del self.shares[: self.shares.index(share)]
        share.used, self.was_used, self.drew_since_use = True, True, False

    def use_oldest(self) -> None:
        """For a use that does not say which batch it is of. Each draw accounts for one."""
        if self.drew_since_use and self.shares:
            self.use(self.shares[0])

    def end(self, *, exhausted: bool) -> list[Share]:
        """Returns the shares that it drops. A wrapper that fetches ahead has yet to hand out the others."""
        shares, self.has_ended = self.shares, True
        self.shares = [share for share in shares if exhausted and self.was_used and not share.used]
        return [share for share in shares if share not in self.shares]


def fitting(candidates: Sequence[Share], shapes: Sequence[Sequence[int]]) -> list[Share]:
    """Those from which every data rank's input of that shape may have come.

    A share without `rows` stands for data that no prepared loader gave, of which all ranks have equally much.
    """

    def has_its_rows(share: Share) -> bool:
        return share.rows in zip(*shapes, strict=False)

    def is_proportional(share: Share) -> bool:
        """Such as several views of each sample, joined."""
        rows = share.rows or [1] * len(shapes)
        return all(shapes) and all(
            shape[0] * rows[0] == shapes[0][0] * count for shape, count in zip(shapes, rows, strict=True)
        )

    exact = [one for one in candidates if has_its_rows(one)]
    return exact + [one for one in candidates if not (exact and one.rows) and is_proportional(one)]
