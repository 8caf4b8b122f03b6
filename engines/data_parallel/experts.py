"""An expert's weights, as a unit that is whole within one rank's experts.

A rank's experts are one run of each flat parameter. That run takes the place of the whole weight, as a slice does
under tensor parallelism: the ranks with the same experts shard it, gather it and average its gradients.
"""

import contextlib
import functools
import weakref
from collections.abc import Container, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, nn
from typing_extensions import override

from shardwise.engines import compat
from shardwise.engines.collectives import Collectives, Finish
from shardwise.engines.collectives.base import finished
from shardwise.engines.compat import fsdp as internals
from shardwise.engines.compat.hooks import gradient_hooks
from shardwise.engines.data_parallel.buckets import Route
from shardwise.engines.data_parallel.gatherer import Unit
from shardwise.engines.data_parallel.layout import FlatBuffer, Layout, lay_out_experts
from shardwise.engines.data_parallel.parameter import ShardedParameter
from shardwise.engines.data_parallel.rows import RowShard
from shardwise.engines.data_parallel.sharded_buckets import RowBucket
from shardwise.engines.data_parallel.weights import UnitWeights
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.expert_parallel.exchange import ACTIVITY, Exchange
from shardwise.engines.expert_parallel.fused import FusedForward
from shardwise.engines.expert_parallel.listed import BlockForward
from shardwise.engines.expert_parallel.plan import ExpertLayer
from shardwise.engines.sharding.on_demand import mark_as_gathered_copy
from shardwise.engines.sharding.shards import Shard, flat_boxes

if TYPE_CHECKING:
    from shardwise.engines.data_parallel.parallelism import DataParallel


class Experts:
    """The ranks among which tokens travel, and those that hold the same experts. All ranks must make it together."""

    def __init__(self, parallelism: "DataParallel", route: Route) -> None:
        grid, self._scheme, self.route = parallelism.grid, parallelism.scheme, route
        self.exchange = Exchange(parallelism, grid.groups("expert"))
        self.primary = grid.index("expert_copy") < route.ranks.size

    def spread(
        self, layer: ExpertLayer, names: dict[Tensor, str]
    ) -> tuple["ExpertUnit", dict[Tensor, RowShard]]:
        """Returns the layer's unit, and each parameter's shard."""
        buffers = lay_out_experts(layer, self._scheme, self.exchange.ranks.rank)
        layouts = {parameter: one for buffer in buffers for parameter, one in buffer.layouts.items()}
        shards: dict[Tensor, RowShard] = {
            one: ExpertShard(names[one], one, layouts[one], layer, self) for one in layer.parameters
        }
        weights = []
        for buffer in buffers:
            layout = buffer.layout
            rests_as_used = layout.weight.dtype == layout.compute_dtype and layout.weight.device == "compute"
            is_resident = not buffer.numel or (len(buffer.sizes) == 1 and rests_as_used)
            kind = _Resident if is_resident else UnitWeights
            weights.append(kind(buffer, [shards[one] for one in buffer.layouts]))
        return ExpertUnit(layer, weights, list(shards.values()), self), shards


class ExpertUnit(Unit):
    """Its modules show this rank's experts only while those compute. Other code must see all, or be refused."""

    activity = ACTIVITY

    def __init__(
        self, layer: ExpertLayer, weights: list[UnitWeights], shards: list[RowShard], experts: Experts
    ) -> None:
        super().__init__(layer.name, layer.module, weights, is_root=False)
        self.shards = shards  # in one order on all ranks, which have different buffers
        self.inner = []  # whose autograd nodes differ between the ranks, and must start no collective
        self.layer, self.exchange, self._route = layer, experts.exchange, experts.route
        self._shows: bool | None = None
        self._own_places: list[tuple[dict[str, Any], str, RowShard]] = []
        (BlockForward if layer.fused is None else FusedForward)(self)

    @property
    def is_entered(self) -> bool:
        return bool(self.users)

    @property
    def leaves(self) -> list[Tensor]:
        return [shard.whole for shard in self.shards]

    @contextlib.contextmanager
    def showing(self, own: bool) -> Iterator[None]:
        outer, self._shows = self._shows, own
        try:
            self._refresh()
            yield
        finally:
            self._shows = outer
            self._refresh()

    @override
    def take_places(self, successors: dict[Tensor, RowShard]) -> None:
        super().take_places(successors)
        self._own_places, self._places = [place for place in self._places if place[2].length], []

    @override
    def show(self, call: object) -> None:
        super().show(call)
        self._refresh()

    @override
    def hide(self, call: object) -> None:
        super().hide(call)
        self._refresh()

    @override
    def start_forward(self, call: object) -> None:
        super().start_forward(call)
        self._refresh()

    @override
    def buckets(self, chosen: Container[RowShard], route: Route, *, contributes: bool) -> list[RowBucket]:
        buckets = []
        for one in self.weights:
            route = self._route if one.buffer.numel else Route(one.shards[0].ranks)
            if shards := [shard for shard in one.shards if shard in chosen]:
                kind = RowBucket if route.ranks.size > 1 else _UnscatteredBucket
                buckets.append(kind(one.buffer, shards, route, contributes=contributes))
        return buckets

    def _refresh(self) -> None:
        """Backward shows them too, for what an expert recomputes."""
        is_shown = bool(self.users - self.running) if self._shows is None else self._shows
        for table, name, shard in self._own_places:
            old, new = (shard.parameter, shard.whole) if is_shown else (shard.whole, shard.parameter)
            if table.get(name) is old:
                table[name] = new
            elif table.get(name) is not new:
                raise ShardwiseError(
                    f"'{shard.name}' was replaced after prepare, but each expert's weights lie on one rank only. "
                    "Replace it before prepare, or copy the new values into it."
                )


class ExpertShard(RowShard):
    """Flat, so that it is cut evenly however few experts a rank has."""

    def __init__(
        self, name: str, original: Tensor, layout: Layout, layer: ExpertLayer, experts: Experts
    ) -> None:
        self.exchange, group = experts.exchange, experts.exchange.ranks
        run = layer.elements(original, group.rank, group.size)
        self._run = slice(run.start, run.stop)
        self._boxes = functools.partial(flat_boxes, shape=original.shape, strides=original.stride())
        is_stacked = layer.parameters[original] is None
        self._seen_shape = (-1, *original.shape[1:]) if is_stacked else original.shape if run else (0,)
        own = self.own_slice(original.detach()).requires_grad_(original.requires_grad)
        ranks = experts.route.ranks if run else Collectives.alone(group.device)
        super().__init__(name, own, layout, ranks, primary=experts.primary)
        self.split, self.accumulation_hooks = layer, internals.accumulation_hooks(original)

    @override
    def hold(self, padded: Tensor) -> None:
        super().hold(padded)
        if self.own is not None:
            boxes = functools.partial(self._boxes, start=self._run.start + self.rows.start)
            self.own = Shard(self.values, self.own.primary, boxes)

    @override
    def own_slice(self, full: Tensor) -> Tensor:
        return full.reshape(-1)[self._run]

    @override
    def make_whole(self, memory: Tensor) -> None:
        self.memory = memory[: self.shape.numel()]
        self.whole = nn.Parameter(self.as_seen(self.memory.data), self.trainable)
        mark_as_gathered_copy(self.whole)

    @override
    def as_seen(self, values: Tensor) -> Tensor:
        return values.view(self._seen_shape)

    @override
    def as_own(self, gradient: Tensor) -> Tensor:
        """Each rank of the group has a gradient of its gathered copy, and an expert's rank needs them all."""
        return super().as_own(self.exchange.sum(self.name, gradient.to_dense()))

    @override
    def follow_hooks(self) -> None:
        if not self._runs_hooks and gradient_hooks(self.parameter):
            self._runs_hooks = True
            with compat.trainable(self.whole):
                self.whole.register_hook(functools.partial(_run_hooks, weakref.ref(self)))

    @override
    def _take_fresh(self) -> Tensor | None:
        """Backward has summed over the ranks of the group, and a gradient is their mean."""
        gradient, self.whole.grad = self.whole.grad, None
        if gradient is None:
            return None
        gradient = gradient.detach().to_dense().reshape(-1)
        if self.ranks.size == 1:
            gradient = gradient.to(self.layout.sum_dtype)
        return gradient.div_(self.exchange.ranks.size)


class ExpertParameter(ShardedParameter):
    __slots__ = ()

    def __create_write_items__(self, *_: object) -> NoReturn:
        raise ShardwiseError(
            f"No placement of a DTensor describes the expert's weight {self.label()}, so "
            "torch.distributed.checkpoint cannot take it. Use engine.save and engine.load."
        )

    __create_chunk_list__ = __create_write_items__


class _Resident(UnitWeights):
    """Forward computes with the shards themselves, where no other rank has a part and nothing is cast."""

    def __init__(self, buffer: FlatBuffer, shards: Sequence[RowShard]) -> None:
        self.buffer, self.shards = buffer, shards
        self.storage, self.nbytes = torch.UntypedStorage(), sum(shard.padded.nbytes for shard in shards)
        for shard in shards:
            shard.make_whole(self._as_used(shard))

    @override
    def start_gather(self, *, keep: bool = True) -> Finish:
        for shard in self.shards:
            if shard.length and shard.memory.data_ptr() != shard.padded.data_ptr():  # assigned or thawed
                with compat.outside_inference_mode():
                    shard.memory = self._as_used(shard)
                    shard.whole.data = shard.as_seen(shard.memory.data)
        return finished

    @override
    def watch(self) -> None:
        pass

    write_back = free = watch

    @staticmethod
    def _as_used(shard: RowShard) -> Tensor:
        return shard.padded.data.to(shard.ranks.device, shard.layout.compute_dtype)


class _UnscatteredBucket(RowBucket):
    """Its gradients stay where backward left them."""

    @override
    def _prepare(self) -> tuple[Tensor, Sequence[int], Tensor]:
        wire, sizes, _ = super()._prepare()
        return wire, sizes, wire


def _run_hooks(reference: weakref.ref[ExpertShard], gradient: Tensor | None) -> Tensor | None:
    """Hooks get the group's mean gradient of the full parameter, so all its ranks must have them."""
    shard = reference()
    if shard is None or gradient is None or not (hooks := gradient_hooks(shard.parameter)):
        return None
    seen, exchange = gradient.new_zeros(shard.parameter.shape, dtype=shard.parameter.dtype), shard.exchange
    shard.own_slice(seen).copy_(gradient.to_dense().reshape(-1))
    seen = exchange.sum(shard.name, seen) / exchange.ranks.size
    for hook in list(hooks.values()):
        seen = seen if (result := hook(seen)) is None else result
    return shard.as_seen(shard.own_slice(seen).to(gradient.dtype) * exchange.ranks.size)
