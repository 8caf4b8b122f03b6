"""What the two kinds of experts share: moving rows within an expert group, and their gradients back."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn

from shardwise.engines.errors import ShardwiseError
from shardwise.engines.expert_parallel.plan import ExpertLayer
from shardwise.engines.modules.overrides import SharedForward, overrides_of
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.sharding.shards import as_bytes

T = TypeVar("T")
#: `counts[i][j]` rows go from rank i of the group to rank j.
Counts = Sequence[Sequence[int]]

ACTIVITY = "expert layer"
_REMEDY = (
    "Under expert_parallel all ranks must run each layer of experts together, also to evaluate or generate, and "
    "each rank's loss must depend on it."
)


class Exchange:
    """All ranks must make it together. `groups` are the ranks that hold different experts.

    Messages go to all ranks and not only to the group, so one that is elsewhere gets an error and not a hang.
    """

    def __init__(self, parallelism: Parallelism, groups: Sequence[Sequence[int]]) -> None:
        self.parallelism, self._world = parallelism, parallelism.world
        self.ranks = self._world.collectives(groups, lane="experts")
        self._members = next(group for group in groups if self._world.rank in group)
        self._world.lockstep.log.remedies[ACTIVITY] = _REMEDY

    def tell(self, layer: str, what: str, value: T) -> list[T]:
        """Every rank's `value`, in the whole world."""
        return self._world.lockstep.gather(f"{ACTIVITY} '{layer}': {what}", value)

    def of_group(self, values: Sequence[T]) -> list[T]:
        return [values[rank] for rank in self._members]

    def send(self, layer: str, counts: Counts, tensors: Sequence[Tensor], link: Tensor | None = None) -> Any:
        """The rows that arrive for each of `tensors`, in the order of their ranks, and then the next link.

        Backward passes through a chain of links in reverse, whether or not it needs the rows of each.
        """
        return _Send.apply(self, layer, counts, link, *tensors)

    def sum(self, name: str, gradient: Tensor) -> Tensor:
        """Over the group, in backward."""
        self.meet(name)
        self.ranks.sum_(total := gradient.clone(memory_format=torch.contiguous_format))
        return total

    def meet(self, layer: str) -> None:
        """Before traffic in backward, which no message announces."""
        self.parallelism.before_own_collective()
        self._world.lockstep.note(f"{ACTIVITY} '{layer}': backward")

    @contextlib.contextmanager
    def awaited(self) -> Iterator[None]:
        """Around work for which the other ranks wait, so that they hear of its failure."""
        try:
            yield
        except Exception as error:
            self._world.report_failure(error, "its experts")
            raise

    def move(self, layer: str, counts: Counts, tensors: Sequence[Tensor]) -> list[Tensor]:
        """In one all-to-all, in which a row has the bytes of all tensors side by side."""
        sent, rows = sum(counts[self.ranks.rank]), sum(one[self.ranks.rank] for one in counts)
        widths = [math.prod(one.shape[1:]) * one.itemsize for one in tensors]
        results = [one.new_empty(rows, *one.shape[1:]) for one in tensors]
        sizes = [[count * sum(widths) for count in one] for one in counts]
        if not any(map(any, sizes)):
            return results
        sources = [as_bytes(one).view(sent, width) for one, width in zip(tensors, widths, strict=True)]
        targets = [as_bytes(one).view(rows, width) for one, width in zip(results, widths, strict=True)]
        is_packed = len(tensors) > 1
        outgoing = torch.cat(sources, 1) if is_packed else sources[0]
        incoming = outgoing.new_empty(rows, sum(widths)) if is_packed else targets[0]
        with self._world.clock.span("all_to_all", layer):
            self.ranks.all_to_all(incoming.view(-1), outgoing.view(-1), sizes)
        for target, piece in zip(targets, incoming.split(widths, 1), strict=True) if is_packed else ():
            target.copy_(piece)
        return results


class Spread(Protocol):
    """A layer whose weights have been divided."""

    layer: ExpertLayer
    exchange: Exchange

    @property
    def is_entered(self) -> bool:
        """Whether this rank's experts can compute."""

    @property
    def leaves(self) -> Sequence[Tensor]:
        """For each of the layer's parameters, the part that this rank computes with. It may be empty."""

    def showing(self, own: bool) -> contextlib.AbstractContextManager[None]:
        """Inside, the modules hold those parts, or else parameters that gather on demand."""


class ExpertForward(SharedForward[Spread]):
    """An `innermost` one lies inside recomputation, and so runs again with it."""

    def __init__(self, module: nn.Module, spread: Spread, *, innermost: bool) -> None:
        outer = list(overrides_of(module)) if innermost else []
        super().__init__(module, spread)
        if outer:
            vars(module)["forward"], self.replaced, outer[-1].replaced = outer[0], outer[-1].replaced, self

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_entered = self.context is not None and self.context.is_entered
        return (super().__call__ if is_entered else self.__wrapped__)(*args, **kwargs)


def transposed(counts: Counts) -> Counts:
    """Those of the way back."""
    return list(zip(*counts, strict=True))


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, exchange: Exchange, layer: str, counts: Counts, link: Tensor | None, *tensors: Tensor
    ) -> tuple[Tensor | None, ...]:
        ctx.trip = exchange, layer, transposed(counts)
        results, ctx.needs = exchange.move(layer, counts, tensors), [one.requires_grad for one in tensors]
        ctx.mark_non_differentiable(*(results[at] for at, needs in enumerate(ctx.needs) if not needs))
        return *results, None if link is None else link.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        (exchange, layer, counts), (*rows, link) = ctx.trip, gradients
        if link is not None and torch.is_grad_enabled():
            raise ShardwiseError(
                f"Under expert_parallel the listed experts of '{layer}' have no second derivative, which "
                "create_graph=True asks for. Fuse the experts, or remove the option."
            )
        exchange.meet(layer)
        needed = [one for one, needs in zip(rows, ctx.needs, strict=True) if needs]
        with exchange.parallelism.unwatched():
            arrived = iter(exchange.send(layer, counts, needed) if needed else ())
        return None, None, None, link, *(next(arrived) if needs else None for needs in ctx.needs)
