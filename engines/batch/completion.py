"""Runs a tape again, with each reduction completed over the ranks."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.engines import compat
from shardwise.engines.batch.labels import Share
from shardwise.engines.batch.tape import Call, Input, Node, Reduction, Values, in_graph
from shardwise.engines.collectives import Collectives
from shardwise.engines.collectives.adjoint import with_adjoint
from shardwise.engines.errors import ShardwiseError

PER_RANK = "To train on each rank's own value, as DDP does, set batch_statistics='per_rank'."

#: A reduction's depth, its line, and how many of that line came before it. The same on all ranks.
Key = tuple[int, tuple[str, int], int]


@dataclasses.dataclass
class Replicas:
    """The ranks that hold this rank's layers and get other batches."""

    size: int
    rank: int
    device: torch.device
    #: On a lane of their own, because they fall between those of the gradients.
    connect: Callable[[], Collectives]
    #: Called before each collective.
    meet: Callable[[], None]
    #: Raises unless all are doing what it is told.
    agree: Callable[[str], None]

    def sum_(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            self.meet()
            self.connect().sum_(tensor)
        return tensor

    def sum(self, tensor: Tensor, *, feeds_rows: bool = True) -> Tensor:
        """With its gradient. Unless it `feeds_rows`, all ranks compute the same from it, and backward sends nothing."""
        return with_adjoint(
            tensor,
            lambda own: self.sum_(own.clone(memory_format=torch.contiguous_format)),
            self.sum if feeds_rows else lambda gradient: gradient * self.size,
        )

    def in_own_row(self, tensor: Tensor) -> Tensor:
        """Whose sum over the ranks is their tensors, stacked."""
        zeros = torch.zeros_like(tensor)
        return torch.stack([tensor if rank == self.rank else zeros for rank in range(self.size)])


def keys_of(history: Sequence[Node]) -> dict[Reduction, Key]:
    seen: collections.Counter[Any] = collections.Counter()
    keys = {}
    for node in history:
        if isinstance(node, Reduction) and node.site is not None:
            keys[node] = node.depth, node.site.key, seen[node.site.key]
            seen[node.site.key] += 1
    return keys


def size_of(node: Reduction, replicas: Replicas) -> int:
    return math.prod(node.shape) * (replicas.size if node.fold else 1)


def replay(
    history: Sequence[Node],
    leaves: Mapping[Input, Tensor],
    replicas: Replicas,
    sizes: Mapping[Key, int],
    *,
    feeds_rows: bool,
    adjust: Callable[[Reduction, Tensor, Tensor], Tensor] = lambda node, own, total: total,
) -> Values:
    """Every node's value, where `leaves` stand for some inputs. All replicas must call, with the same `sizes`.

    There is one collective for each depth. A reduction that this rank's tape lacks gets zeros from it.
    """
    values: Values = {one: leaves.get(one, one.value) for one in history if isinstance(one, Input)}
    nodes = {key: node for node, key in keys_of(history).items()}
    waves = {depth: list(keys) for depth, keys in itertools.groupby(sorted(sizes), lambda key: key[0])}
    for depth in sorted({0, *waves, *(node.depth for node in history)}):
        if keys := waves.get(depth):
            own = [_contribution(nodes.get(key), sizes[key], values, replicas) for key in keys]
            totals = replicas.sum(torch.cat(own), feeds_rows=feeds_rows).split([sizes[key] for key in keys])
            for key, mine, total in zip(keys, own, totals, strict=True):
                if (node := nodes.get(key)) is not None:
                    values[node] = _result(node, adjust(node, mine, total), values)
        for step in history:
            if step.depth == depth and isinstance(step, Call):
                values[step] = step.run(values)
    for step in history:
        if step.requires_grad is False and step.depth and not step.has_rows:
            step.whole = Input(values[step].detach())
            step.whole.is_completed, step.whole.dtype = True, step.dtype
    return values


def _contribution(node: Reduction | None, size: int, values: Values, replicas: Replicas) -> Tensor:
    if node is None or not isinstance(node.own, Node):
        number = node.own if node is not None and node.counts else 0.0
        return torch.full((size,), number, dtype=torch.float64, device=replicas.device)  # type: ignore[arg-type]
    own = values[node.own].to(replicas.device, torch.float64).reshape(-1)
    own = own if node.counts else in_graph(node.fold[1] if node.fold else 0.0, own)
    return replicas.in_own_row(own).view(-1) if node.fold else own


def _result(node: Reduction, total: Tensor, values: Values) -> Tensor:
    total = node.fold[0](total.view(-1, *node.shape)) if node.fold else total.view(node.shape)
    if not isinstance(node.own, Node):
        return total.float()
    own = values[node.own]
    total = total if own.requires_grad else total.detach()
    return total.to(own.device, torch.promote_types(own.dtype, torch.float32))


def require_completable(history: Sequence[Node]) -> str | None:
    """Why this tape cannot give one process's value, if so."""
    for node in history:
        if isinstance(node, Reduction) and node.missed_in:
            return (
                f"'{node.missed_in}' has begun to reduce over the batch ({node.site}), though neither its "
                "attributes nor its arguments changed, so that one step has used each rank's own value. Switch "
                "such code by an attribute of the module or by an argument."
            )
        if isinstance(node, Input) and compat.versions([node.value])[0] != node.version:
            user = next(one for one in history if node in one.sources)
            return (
                f"A tensor that met a statistic of the batch ({user.site}) was changed in place afterwards, so "
                f"that the statistic cannot be completed over the ranks. Clone it first. {PER_RANK}"
            )
    return None


def across_microbatches(what: str) -> str:
    return (
        f"{what} needs the whole batch at once, and this step runs it in microbatches. Use one microbatch, or set "
        "batch_statistics='per_rank' to train on each microbatch's own value."
    )


def complete(node: Node, share: Share, replicas: Replicas) -> Tensor:
    """The value that one process would have, with its graph. All replicas must call."""
    history = node.history()
    keys = keys_of(history)
    if keys and share.is_a_microbatch:
        raise ShardwiseError(across_microbatches(f"The statistic in {next(iter(keys)).site}"))
    if fault := require_completable(history):
        raise ShardwiseError(fault)
    with torch.enable_grad():
        sizes = {key: size_of(one, replicas) for one, key in keys.items()}
        if keys and replicas.size > 1 and not compat.in_backward():
            places = (f"{file}, line {line}: {size} values" for (_, (file, line), _), size in sizes.items())
            replicas.agree(f"completing a statistic ({', '.join(places)})")
        return replay(history, {}, replicas, sizes, feeds_rows=True)[node].to(node.dtype)
