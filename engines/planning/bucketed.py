"""The estimates of `single`, `ddp`, `oss` and `sharded_ddp`."""

import collections
import dataclasses
import heapq
import weakref
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from shardwise.engines.buckets.layout import BucketLayout, Item, default_bucket_bytes, lay_out
from shardwise.engines.buckets.pool import BufferPool
from shardwise.engines.planning.estimate import Estimate, Ledger
from shardwise.engines.planning.setting import Setting, dense_bytes
from shardwise.engines.precision import DTYPES
from shardwise.engines.training.update import is_elementwise, parameters_of
from shardwise.engines.zero.parallelism import avoids_packing

#: ZeRO's: 0 shards nothing, 1 the optimizer's state, and 2 the gradients too.
Stage = Literal[0, 1, 2]


@dataclasses.dataclass(eq=False)
class _Bucket:
    layout: BucketLayout
    #: Each parameter's first element.
    starts: dict[Tensor, int]
    dtype: torch.dtype
    wire_dtype: torch.dtype
    trainable: bool
    #: Whether it is one gradient, which is sent from where it lies.
    unpacked: bool
    arrived: int = 0
    waiting_bytes: int = 0

    @property
    def numel(self) -> int:
        return sum(self.layout.sizes)


class Buckets:
    """Enters into `ledger` what a reducer holds for `parameters`, on the fullest of `ranks` ranks."""

    def __init__(
        self,
        parameters: Sequence[Tensor],
        setting: Setting,
        ledger: Ledger,
        *,
        ranks: int,
        stage: Stage = 0,
        overlap: bool = True,
    ) -> None:
        self._ledger, self._ranks, self._stage, self._overlap = ledger, ranks, stage, overlap
        self._setting = setting
        self._in_transit = collections.deque([0] * setting.buffers_in_flight)
        buckets = _lay_out(parameters, setting, ranks, stage)
        self._trainable = [bucket for bucket in buckets if bucket.trainable]
        self._homes = {parameter: bucket for bucket in buckets for parameter in bucket.starts}
        loads = zip(*([n * b.dtype.itemsize for n in b.layout.sizes] for b in self._trainable), strict=True)
        totals = list(map(sum, loads)) or [0]
        self._rank = totals.index(max(totals))

        ledger.add(
            "parameters", setting.weight_bytes(p for p in parameters if not stage or p not in self._homes)
        )
        ledger.add("optimizer", setting.master_bytes({p: self.owned(p) for p in self._homes}))
        for bucket in buckets if stage else ():
            ledger.add("parameters", bucket.numel * bucket.dtype.itemsize)
        pooled = []
        for bucket in self._trainable:
            in_place = stage < 2 and bucket.wire_dtype == bucket.dtype
            kept = bucket.numel if in_place or not stage else bucket.layout.sizes[self._rank]
            ledger.add("gradients", kept * bucket.dtype.itemsize)
            pooled += (
                [] if in_place else [0 if bucket.unpacked else bucket.numel * bucket.wire_dtype.itemsize]
            )
        ledger.add("buffers", pool_bytes(pooled, setting.buffers_in_flight))
        if setting.over_sockets:
            arrivals = [
                b.layout.sizes[self._rank] * b.wire_dtype.itemsize * self._buffered_terms(b)
                for b in self._trainable
            ]
            ledger.add("buffers", sum(heapq.nlargest(setting.buffers_in_flight if stage else 1, arrivals)))

    def owned(self, parameter: Tensor) -> int:
        """The elements that this rank's optimizer updates."""
        if not self._stage:
            return parameter.numel()
        bucket = self._homes[parameter]
        start = bucket.starts[parameter] - sum(bucket.layout.sizes[: self._rank])
        return max(min(start + parameter.numel(), bucket.layout.sizes[self._rank]) - max(start, 0), 0)

    def on_gradient(self, parameter: Tensor, nbytes: int) -> None:
        """A gradient is a tensor of its own until its bucket is full."""
        bucket = self._homes[parameter]
        self._ledger.add("buffers", nbytes)
        bucket.arrived += 1
        bucket.waiting_bytes += nbytes
        if self._overlap and bucket.arrived == len(bucket.starts):
            self._pack(bucket)

    def finish(self) -> None:
        for bucket in self._trainable:
            self._pack(bucket)
            if bucket.arrived:
                reductions = self._setting.microbatches if self._stage == 2 else 1
                self._ledger.send(reductions * bucket.numel * bucket.wire_dtype.itemsize, self._ranks)
                back = bucket.dtype if self._stage else bucket.wire_dtype
                self._ledger.send(bucket.numel * back.itemsize, self._ranks)
        self._ledger.add("buffers", -sum(self._in_transit))

    def _buffered_terms(self, bucket: _Bucket) -> int:
        """Of the other ranks' terms, the first arrives in the mean, unless the bucket is reduced in place."""
        is_apart = bucket.unpacked or (self._stage == 2 and bucket.wire_dtype == bucket.dtype)
        return max(self._ranks - 1 - (is_apart and self._setting.microbatches == 1), 0)

    def _pack(self, bucket: _Bucket) -> None:
        self._in_transit.append(bucket.waiting_bytes if bucket.unpacked else 0)
        packed = 0 if bucket.unpacked else bucket.waiting_bytes
        self._ledger.add("buffers", -packed - self._in_transit.popleft())
        bucket.waiting_bytes = 0


def estimate_bucketed(setting: Setting, *, stage: Stage) -> Estimate:
    ledger, model = setting.ledger(), setting.model
    ledger.add("parameters", dense_bytes(model.buffers()))
    buckets = Buckets(list(model.parameters()), setting, ledger, ranks=setting.world_size, stage=stage)
    used = [event.subject for event in setting.timeline if event.kind == "gradient" and event.nbytes]
    owned = {parameter: buckets.owned(parameter) for parameter in used}
    ledger.add("optimizer", setting.costs.state(owned, on_shards=stage > 0))
    summed = {parameter: parameter.numel() for parameter in used} if stage < 2 else owned
    sums = hold_wide_sums(setting, ledger, summed)
    for kind, nbytes, subject in setting.timeline:
        if kind == "activations" or kind == "buffers":
            ledger.add(kind, nbytes)
        elif kind == "gradient" and nbytes:
            buckets.on_gradient(subject, nbytes)
    buckets.finish()
    ledger.add("buffers", setting.master_bytes(owned) - sums)
    ledger.briefly(setting.costs.temporaries(owned, on_shards=stage > 0))
    return ledger.estimate()


def estimate_single(setting: Setting) -> Estimate:
    ledger, model = setting.ledger(), setting.model
    ledger.add("parameters", setting.weight_bytes([*model.parameters(), *model.buffers()]))
    ledger.add("optimizer", setting.master_bytes({p: p.numel() for p in model.parameters()}))
    owned = {event.subject: event.subject.numel() for event in setting.timeline if event.kind == "gradient"}
    ledger.add("optimizer", setting.costs.state(owned, on_shards=False))
    sums = hold_wide_sums(setting, ledger, owned)
    for kind, nbytes, _ in setting.timeline:
        if kind == "activations" or kind == "buffers":
            ledger.add(kind, nbytes)
        elif kind == "gradient":
            ledger.add("gradients", nbytes)
    ledger.add("buffers", setting.master_bytes(owned) - sums)
    ledger.briefly(setting.costs.temporaries(owned, on_shards=False))
    return ledger.estimate()


def hold_wide_sums(setting: Setting, ledger: Ledger, summed: dict[Tensor, int]) -> int:
    """Beside master weights, microbatches add up in fp32. A single one is widened only for the update."""
    nbytes = setting.master_bytes(summed) if setting.microbatches > 1 else 0
    ledger.add("buffers", nbytes)
    return nbytes


def pool_bytes(requests: Sequence[int], capacity: int) -> int:
    """What the engines' own pool holds once it has served these requests for a few steps."""
    pool = BufferPool(torch.device("meta"), capacity)
    storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
    for nbytes in [*requests] * (capacity + 1):
        storages.add(pool.borrow(nbytes, torch.uint8, lambda: None).untyped_storage())
    return sum(storage.nbytes() for storage in storages)


def _lay_out(parameters: Sequence[Tensor], setting: Setting, ranks: int, stage: Stage) -> list[_Bucket]:
    options = setting.options
    parameters = [p for p in reversed(parameters) if (p.is_floating_point() or p.is_complex()) and p.numel()]
    split = {p for one in setting.optimizers if is_elementwise(one) for p in parameters_of(one)}
    items = [
        Item(
            p.numel(), setting.dtype(p).itemsize, not stage or p in split, (setting.dtype(p), p.requires_grad)
        )
        for p in parameters
    ]
    size = (
        options.bucket_mb * 2**20
        if options.bucket_mb
        else default_bucket_bytes(setting.weight_bytes(parameters))
    )
    buckets = []
    alone = stage > 0 and avoids_packing(options, on_gpu=setting.on_gpu)
    for layout in lay_out(items, size, [0] * ranks, avoid_packing=alone):
        starts = {parameters[index]: start for index, start in layout.starts.items()}
        first = next(iter(starts))
        dtype = setting.dtype(first)
        wire = DTYPES[options.reduce_dtype] if options.reduce_dtype and dtype.is_floating_point else dtype
        fills = stage > 0 and len(starts) == 1 and first.numel() == sum(layout.sizes)
        unpacked = fills and wire == dtype and not setting.on_gpu
        buckets.append(_Bucket(layout, starts, dtype, wire, first.requires_grad, unpacked))
    return buckets
