"""Runs an optimizer that needs whole tensors, such as Muon, on weights that are sharded.

Each tensor has one owner, which holds its state. A step takes several rounds. In each, the owners receive the
weights and gradients of a few tensors, the optimizer steps on those, and the new weights go back to their shards.
"""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from shardwise.engines.collectives import Collectives
from shardwise.engines.data_parallel.layout import assign_owners, round_capacity
from shardwise.engines.modules.replaced import current
from shardwise.engines.parallelism import Parallelism, stored_gradient
from shardwise.engines.sharding.shards import Shard, as_bytes
from shardwise.engines.training.update import ShardView, is_torchs_own, parameters_of

if TYPE_CHECKING:
    from shardwise.engines.data_parallel.parameter import Access


class Owners:
    """`primary` says whether this group of `ranks` counts in checkpoints."""

    def __init__(
        self,
        parallelism: Parallelism,
        ranks: Collectives,
        accesses: Mapping[Tensor, "Access"],
        *,
        primary: bool,
    ) -> None:
        self._parallelism, self._ranks, self._accesses, self._primary = parallelism, ranks, accesses, primary
        self._owners: dict[Tensor, int] = {}
        self._loads = [0] * ranks.size

    def __contains__(self, parameter: Tensor) -> bool:
        return parameter in self._owners

    def unowned(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """Those that could be given an owner. No rank has the whole of one that tensor parallelism has split."""
        sharded = (one for one in dict.fromkeys(map(current, parameters)) if one in self._accesses)
        return [one for one in sharded if one not in self and self._accesses[one].shard.split is None]

    def assign(self, parameters: Sequence[Tensor]) -> None:
        self._owners |= assign_owners(parameters, self._loads)

    def remove(self, parameter: Tensor) -> None:
        if parameter in self._owners:
            self._loads[self._owners.pop(parameter)] -= parameter.numel()

    def state_shard(self, parameter: Tensor) -> Shard | None:
        """The whole layout on the owner. Its values take no memory."""
        if self._owners[parameter] != self._ranks.rank:
            return None
        one = self._accesses[parameter].shard.padded.new_empty(
            (), dtype=self._parallelism.masters.dtype(parameter)
        )
        return Shard(one.expand(parameter.shape), self._primary)

    def step(self, optimizer: Optimizer, step: Callable[[], object]) -> None:
        """All ranks must call. Parameters that have no owner are shown as shards, in the first round."""
        listed = filter(self._owners.__contains__, parameters_of(optimizer))
        if not (owned := [one for one in listed if one.requires_grad or one.grad is not None]):
            shard_of = self._unowned_shard if self._owners else self._parallelism.shard
            with ShardView(optimizer, shard_of, functools.partial(stored_gradient, self._parallelism)):
                step()
            return
        counters = _Counters(optimizer)
        for number, tensors in enumerate(self._rounds(owned)):
            if number:
                counters.rewind()
            view = _WholeTensorView(self, optimizer, tensors, None if number else counters)
            with view:
                step()
            view.send_back()
        view.zero_grad()

    def _unowned_shard(self, parameter: Tensor) -> Shard | None:
        return None if parameter in self else self._parallelism.shard(parameter)

    def _rounds(self, parameters: Sequence[Tensor]) -> list[list[Tensor]]:
        """Like sizes share a round, so that the owners wait little for each other."""
        capacity = round_capacity([parameter.numel() for parameter in parameters], self._ranks.size)
        rounds: list[list[Tensor]] = []
        reached = [(0, 0)] * self._ranks.size
        for parameter in sorted(parameters, key=lambda parameter: -parameter.numel()):
            owner = self._owners[parameter]
            number, held = reached[owner]
            if held + parameter.numel() > capacity:
                number, held = number + 1, 0
            reached[owner] = number, held + parameter.numel()
            rounds += [[] for _ in range(number + 1 - len(rounds))]
            rounds[number].append(parameter)
        return rounds

    def _move(
        self, shards: dict[Tensor, Tensor | None], wholes: dict[Tensor, Tensor], *, inwards: bool
    ) -> None:
        """Between this rank's `shards` of a round's tensors and the `wholes` that it owns, in one all-to-all."""
        ranks = self._ranks
        at_shards: list[list[Tensor]] = [[] for _ in range(ranks.size)]
        at_owner: list[list[Tensor]] = [[] for _ in range(ranks.size)]
        for parameter, values in shards.items():
            if values is not None:
                at_shards[self._owners[parameter]].append(values)
            if parameter in wholes:
                pieces = wholes[parameter].view(-1).split(self._accesses[parameter].shard.length)
                for rank, piece in enumerate(pieces):
                    at_owner[rank].append(piece)
        sources, targets = (at_shards, at_owner) if inwards else (at_owner, at_shards)
        sent, received = ([sum(one.nbytes for one in row) for row in side] for side in (sources, targets))
        outgoing = torch.empty(sum(sent), dtype=torch.uint8, device=ranks.device)
        for piece, values in _beside(outgoing, sources):
            piece.copy_(values)
        incoming = outgoing
        if ranks.size > 1:
            incoming = torch.empty(sum(received), dtype=torch.uint8, device=ranks.device)
            with self._parallelism.world.waiting("moving tensors to and from their owners"):
                dist.all_to_all_single(incoming, outgoing, received, sent, group=ranks.group)
        for piece, values in _beside(incoming, targets):
            values.copy_(piece)


def _beside(flat: Tensor, rows: list[list[Tensor]]) -> list[tuple[Tensor, Tensor]]:
    """The bytes of each contiguous tensor, with its piece of `flat`."""
    tensors = [as_bytes(tensor) for row in rows for tensor in row if tensor.numel()]
    return list(zip(flat.split([len(one) for one in tensors]) if tensors else (), tensors, strict=True))


class _WholeTensorView(ShardView):
    """Receives on each entry, since a closure may have made new gradients in between."""

    is_partial = True

    def __init__(
        self, owners: Owners, optimizer: Optimizer, tensors: list[Tensor], counters: "_Counters | None"
    ) -> None:
        super().__init__(optimizer, self._shard, self._gradient)
        self._owners, self._tensors, self._counters = owners, tensors, counters
        #: The optimizer's own call, if it made one, which must wait for the last round.
        self.zero_grad: Callable[[], None] = lambda: None
        self._shards: dict[Tensor, Tensor | None] = {}
        self._weights: dict[Tensor, Tensor] = {}
        self._gradients: dict[Tensor, Tensor] = {}

    @torch.no_grad()
    def __enter__(self) -> None:
        parallelism = self._owners._parallelism
        self._weights, self._gradients = {}, {}
        gradients = {p: one for p in self._tensors if (one := stored_gradient(parallelism, p)) is not None}
        shown = gradients if is_torchs_own(self._optimizer) else self._tensors
        self._shards = {p: shard.values if (shard := parallelism.shard(p)) else None for p in shown}
        self._weights = self._receive(self._shards)
        self._gradients = self._receive(dict(gradients))
        if self._counters is not None:
            self._counters.note_groups()
        super().__enter__()

    @torch.no_grad()
    def send_back(self) -> None:
        # An optimizer may have assigned `parameter.data`, in any layout.
        weights = {parameter: whole.contiguous() for parameter, whole in self._weights.items()}
        self._weights, self._gradients = {}, {}
        self._owners._move(self._shards, weights, inwards=False)

    def _zero(self, zero_grad: Callable[[], None]) -> None:
        self.zero_grad = zero_grad

    def _receive(self, shards: dict[Tensor, Tensor | None]) -> dict[Tensor, Tensor]:
        layouts = {parameter: self._owners.state_shard(parameter) for parameter in shards}
        wholes = {p: torch.empty_like(layout.values).contiguous() for p, layout in layouts.items() if layout}
        self._owners._move(shards, wholes, inwards=True)
        return wholes

    def _shard(self, parameter: Tensor) -> Shard | None:
        if parameter in self._weights:
            return Shard(self._weights[parameter], primary=True)
        return None if self._counters is None else self._owners._unowned_shard(parameter)

    def _gradient(self, parameter: Tensor) -> Tensor | None:
        if parameter in self._owners or self._counters is None:
            return self._gradients.get(parameter)
        return stored_gradient(self._owners._parallelism, parameter)


class _Counters:
    """What a step changes outside the parameters' state, such as a group's step count. Each round starts from it."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._attributes = _scalars(vars(optimizer))
        self._state = copy.deepcopy(
            {key: value for key, value in optimizer.state.items() if isinstance(key, str)}
        )
        self._groups: list[tuple[set[str], dict[str, Any]]] = []

    def note_groups(self) -> None:
        self._groups = [(set(group), _scalars(group)) for group in self._optimizer.param_groups]

    def rewind(self) -> None:
        optimizer = self._optimizer
        vars(optimizer).update(_scalars(self._attributes))
        for entry in [entry for entry in optimizer.state if isinstance(entry, str)]:
            del optimizer.state[entry]
        optimizer.state.update(copy.deepcopy(self._state))
        for group, (keys, scalars) in zip(optimizer.param_groups, self._groups, strict=True):
            for key in group.keys() - keys:
                del group[key]
            group.update(_scalars(scalars))


def _scalars(table: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value.clone() if isinstance(value, Tensor) else value
        for key, value in table.items()
        if isinstance(value, int | float) or (type(value) is Tensor and not value.ndim)
    }
