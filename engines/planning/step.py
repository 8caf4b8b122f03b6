"""One rank's memory and traffic in a step: a timeline, replayed over the buffers that `lay_out` gives the engine."""

import collections
import heapq
from collections.abc import Iterable, Sequence
from typing import Literal, get_args

from torch import Tensor, nn

from shardwise.engines.collectives.native import NativeCollectives
from shardwise.engines.collectives.shared_memory import SharedMemoryCollectives
from shardwise.engines.data_parallel.layout import FlatBuffer, Placement, Scheme, lay_out, round_capacity
from shardwise.engines.data_parallel.options import FullyShardedOptions
from shardwise.engines.data_parallel.wrapping import plan_units
from shardwise.engines.modules import quantized
from shardwise.engines.planning.estimates import Estimate
from shardwise.engines.planning.timeline import Event, Workload

Kind = Literal["parameter", "gradient", "optimizer", "activation", "buffer"]


def estimate_preset(workload: Workload, scheme: Scheme, *, reduces: bool) -> Estimate:
    model, buffers = workload.model, lay_out(workload.model, workload.costs.optimizers, scheme)
    tensors = [*model.parameters(), *model.buffers(), *map(quantized.scales, quantized.layers(model))]
    step = StepReplay(workload, scheme, buffers, [one for one in tensors if one is not None], reduces=reduces)
    dtypes = {parameter: one.compute_dtype for buffer in buffers for parameter, one in buffer.layouts.items()}
    has_units = any(buffer.unit is not None for buffer in buffers)
    step.replay(workload.timeline(dtypes), _UnitsReplay(step, model) if has_units else None)
    return step.estimate()


class StepReplay:
    """That of the rank with most optimizer state. It holds `tensors`, of which the trainable are in `buffers`."""

    def __init__(
        self,
        workload: Workload,
        scheme: Scheme,
        buffers: Sequence[FlatBuffer],
        tensors: Iterable[Tensor],
        *,
        reduces: bool,
        is_stage: bool = False,
    ) -> None:
        self.workload, self.scheme, self.buffers, self._is_stage = workload, scheme, buffers, is_stage
        self.sent, self._offloaded = 0.0, 0
        self._held: collections.Counter[Kind] = collections.Counter()
        self._most: collections.Counter[Kind] = collections.Counter()
        self._peak = self._peak_beside_gradients = 0
        self._ranks, self._reduces = scheme.shard * scheme.replicate, reduces
        self._homes = {parameter: buffer for buffer in buffers for parameter in buffer.layouts}
        self._layouts = {parameter: buffer.layouts[parameter] for parameter, buffer in self._homes.items()}
        trained = [buffer for buffer in buffers if any(one.requires_grad for one in buffer.layouts)]
        loads = [0] * scheme.shard
        for parameter, layout in self._layouts.items():
            if layout.owner is not None and parameter.requires_grad:
                loads[layout.owner] += parameter.numel()
        self._rank = loads.index(max(loads))
        #: The parameters that have got a gradient, and the bytes of those that wait for their buffer's reduction.
        self._used: set[Tensor] = set()
        self._waiting: dict[FlatBuffer, dict[Tensor, int]] = collections.defaultdict(dict)
        over_sockets = not scheme.on_gpu and scheme.options.transport == "network"
        transport = NativeCollectives if scheme.on_gpu or over_sockets else SharedMemoryCollectives
        self.in_flight: int = transport.buffers_in_flight
        #: What the running reductions hold: the buckets', and the units' with the gradients that they will leave.
        self._buckets_in_transit = collections.deque([0] * self.in_flight)
        self._units_in_transit = self._arriving = 0

        self.add("parameter", sum(tensor.nbytes for tensor in tensors if tensor not in self._homes))
        self.add("parameter", sum(self._bytes(one, layout.weight) for one, layout in self._layouts.items()))
        self.add("optimizer", self._master_bytes(self._layouts))
        if reduces:
            self._hold_buckets([buffer for buffer in trained if buffer.unit is None])
        if over_sockets:
            self._hold_others_terms(trained)

    def add(self, kind: Kind, nbytes: int) -> None:
        """Frees, if `nbytes` is negative."""
        self._held[kind] += nbytes
        self._most[kind] = max(self._most[kind], self._held[kind])
        total = self._held.total()
        self._peak = max(self._peak, total)
        self._peak_beside_gradients = max(self._peak_beside_gradients, total - self._held["gradient"])

    def briefly(self, nbytes: int) -> None:
        self.add("buffer", nbytes)
        self.add("buffer", -nbytes)

    def send(self, nbytes: float, ranks: int) -> None:
        """A reduce-scatter or an all-gather of `nbytes` in all. An all-reduce is one of each."""
        self.sent += nbytes * (ranks - 1) / ranks

    def replay(self, timeline: Sequence[Event], units: "_UnitsReplay | None" = None) -> None:
        used = dict.fromkeys(event.subject for event in timeline if event.kind == "gradient" and event.nbytes)
        used = {one: None for one in used if one in self._layouts and self._layouts[one].shape.numel()}
        updated = {one: self._updated(one) for one in used if self._itemsize(self._layouts[one].state)}
        state, temporaries = self.workload.costs.of(updated, self._layouts, self.scheme)
        self._offload({one: self._updated(one) for one in used if one not in updated})
        self.add("optimizer", state)
        # Beside master weights, microbatches add up in fp32. A single one is widened only for the update.
        sums = 0
        if self._is_stage or self.workload.microbatches > 1:
            layouts = {one: self._layouts[one] for one in used if self._layouts[one].has_master}
            sums = sum(
                self._bytes(p, one.gradient._replace(dtype=one.state.dtype)) for p, one in layouts.items()
            )
        self.add("buffer", sums)
        for kind, nbytes, subject in timeline:
            if kind == "activation" or kind == "buffer":
                self.add(kind, nbytes)
            elif kind == "sent":
                self.sent += nbytes * self.workload.microbatches
            elif kind != "gradient":
                if units is not None and subject in units:
                    getattr(units, kind)(subject)
            elif subject in used and subject not in self._used:  # a later one is added to it in place
                own = nbytes // subject.numel() * self._layouts[subject].shape.numel()
                self._on_gradient(subject, own, overlaps=units is None and not self._is_stage)
        if units is not None:
            units.finish()
        self.reduce(list(self._waiting))
        mastered = {self._homes[one] for one in used if self._layouts[one].has_master}
        self.add("gradient", -sum(map(self._passing_bytes, mastered)))  # which the masters' gradients replace
        self.add("buffer", self._master_bytes(used) - sums - sum(self._buckets_in_transit))
        self._update(temporaries)

    def reduce(self, buffers: Sequence[FlatBuffer]) -> None:
        """Start the reductions of those that have gradients."""
        buffers = [buffer for buffer in buffers if buffer in self._waiting]
        if any(buffer.unit is not None for buffer in buffers):
            self.finish_units_reductions()
        for buffer in buffers:
            gradients, layout, shard = self._waiting.pop(buffer), buffer.layout, len(buffer.sizes)
            held, numel = sum(gradients.values()), buffer.numel
            if buffer.unit is None:
                self._buckets_in_transit.append(held * self._is_unpacked(buffer))
                self.add("buffer", self._buckets_in_transit[-1] - held - self._buckets_in_transit.popleft())
                self.add("gradient", self._passing_bytes(buffer))
                self.send(numel * layout.dtype.itemsize, shard)  # the new weights
            else:
                numel = shard * sum(buffer.held(one, 0) for one in gradients)
                wire = numel * layout.wire_dtype.itemsize
                reduced = sum(
                    buffer.held(one, 0) * buffer.layouts[one].gradient.dtype.itemsize for one in gradients
                )
                if "expert" in layout.state.axes and shard == 1:  # each gradient is its own shard
                    wire = 0
                elif len(gradients) > 1 or held != wire:  # otherwise it leaves from where autograd put it
                    self.briefly(wire)
                self.add("buffer", wire + reduced - held)
                self._units_in_transit += wire + reduced
                self._arriving += reduced * bool(self._itemsize(layout.gradient))
            reductions = self.workload.microbatches if layout.gradient.axes else 1
            sent = reductions * numel * layout.wire_dtype.itemsize
            self.send(sent, shard)
            scheme = self.scheme.of_experts() if "expert" in layout.state.axes else self.scheme
            self.send(2 * sent / shard, scheme.shard * scheme.replicate // shard)  # among the shard's copies

    def finish_units_reductions(self) -> None:
        self.add("buffer", -self._units_in_transit)
        self.add("gradient", self._arriving)
        self._units_in_transit = self._arriving = 0

    def estimate(self) -> Estimate:
        # Gradients stay from one microbatch through all of the next.
        accumulated = self._peak_beside_gradients + self._most["gradient"]
        return Estimate(
            **{f"{kind}_bytes": self._most[kind] for kind in get_args(Kind)},
            peak_bytes=accumulated if self.workload.microbatches > 1 else self._peak,
            sent_bytes=round(self.sent),
            offloaded_bytes=self._offloaded,
        )

    def _offload(self, updated: dict[Tensor, int]) -> None:
        """Add up what lies in the host's memory, which updates so many elements of each parameter."""
        self._offloaded = self.workload.costs.of(updated, self._layouts, self.scheme)[0]
        for parameter, layout in self._layouts.items():
            if not self._itemsize(layout.weight):
                self._offloaded += self._elements(parameter, layout.weight) * layout.weight.dtype.itemsize
            self._offloaded += updated.get(parameter, 0) * layout.sum_dtype.itemsize * (1 + layout.has_master)

    def _on_gradient(self, parameter: Tensor, nbytes: int, *, overlaps: bool) -> None:
        """It is a tensor of its own until its buffer is reduced, and for good if that never is."""
        self._used.add(parameter)
        buffer = self._homes[parameter]
        if not self._reduces:
            self.add("gradient", nbytes)
            return
        self.add("buffer", nbytes)
        self._waiting[buffer][parameter] = nbytes
        if overlaps and len(self._waiting[buffer]) == len(buffer.layouts):
            self.reduce([buffer])

    def _update(self, temporaries: int) -> None:
        """The owner of a sharded weight receives it, then its gradient, each through two staging buffers."""
        layouts = {p: one for p, one in self._layouts.items() if one.weight.axes and one.owner is not None}
        moved = [parameter for parameter in layouts if parameter in self._used]
        if moved:
            state, shard = layouts[moved[0]].state, self.scheme.shard
            capacity = round_capacity([parameter.numel() for parameter in moved], shard)
            self.send(3 * sum(self._homes[one].held(one, 0) for one in moved) * state.dtype.itemsize, shard)
            self.briefly(2 * capacity * (state.dtype.itemsize + self._itemsize(state)))
            temporaries += 2 * capacity * self._itemsize(state)
        self.briefly(temporaries)

    def _hold_buckets(self, buckets: Sequence[FlatBuffer]) -> None:
        """A bucket is reduced in place if it can be, and else in one of a few buffers that all use in turn."""
        pooled = []
        for bucket in buckets:
            layout = bucket.layout
            if layout.is_reduced_in_place or bucket.cut == "whole":
                self.add("gradient", bucket.numel * layout.dtype.itemsize)
            elif self._itemsize(layout.state) and not self._passing_bytes(bucket):
                self.add("gradient", bucket.sizes[self._rank] * layout.dtype.itemsize)
            if not (layout.is_reduced_in_place or self._is_unpacked(bucket)):
                pooled.append(bucket.numel * layout.wire_dtype.itemsize)
        self.add("buffer", sum(heapq.nlargest(self.in_flight, pooled)))
        leaving = [one for one in buckets if not self._itemsize(one.layout.state)]
        segments = [one.sizes[self._rank] * one.layout.sum_dtype.itemsize for one in leaving]
        self.add("buffer", sum(heapq.nlargest(self.in_flight + 1, segments)))

    def _hold_others_terms(self, buffers: Sequence[FlatBuffer]) -> None:
        """Over sockets they arrive in buffers of their own, but for a first one that can arrive in the mean."""
        terms: collections.Counter[object] = collections.Counter()
        for buffer in buffers:
            layout, ranks = buffer.layout, len(buffer.sizes) if buffer.cut != "whole" else self._ranks
            has_own_mean = layout.gradient.axes and layout.wire_dtype == layout.gradient.dtype
            is_first_sum = buffer.unit is not None or self.workload.microbatches == 1
            count = ranks - 1 - bool(is_first_sum and (has_own_mean or self._is_unpacked(buffer)))
            key = buffer if buffer.unit is None else buffer.unit
            terms[key] += max(count, 0) * buffer.numel // ranks * layout.wire_dtype.itemsize
        at_once = self.in_flight if any(buffer.cut == "segments" for buffer in buffers) else 1
        self.add("buffer", sum(heapq.nlargest(at_once, terms.values())))

    def _passing_bytes(self, bucket: FlatBuffer) -> int:
        """Of a reduced segment that changes its dtype, and so lives only from its reduction until the update."""
        layout, is_sent_wider = bucket.layout, bucket.layout.wire_dtype != bucket.layout.dtype
        if bucket.cut != "segments" or not (is_sent_wider or (layout.gradient.axes and layout.has_master)):
            return 0
        dtype = layout.sum_dtype if is_sent_wider else layout.dtype
        return bucket.sizes[self._rank] * self._itemsize(layout.state._replace(dtype=dtype))

    def _is_unpacked(self, bucket: FlatBuffer) -> bool:
        """Whether it is one gradient, which a CPU sends from where it lies."""
        layout = bucket.layout
        is_alone = bucket.cut == "segments" and layout.shape.numel() == bucket.numel
        return is_alone and layout.wire_dtype == layout.dtype and not self.scheme.on_gpu

    def _updated(self, parameter: Tensor) -> int:
        return self._homes[parameter].updated(parameter, self._rank)

    def _master_bytes(self, parameters: Iterable[Tensor]) -> int:
        """Of their master weights, or of those weights' gradients."""
        mastered = (one for one in parameters if self._layouts[one].has_master)
        return sum(self._updated(one) * self._itemsize(self._layouts[one].state) for one in mastered)

    def _bytes(self, parameter: Tensor, placement: Placement) -> int:
        return self._elements(parameter, placement) * self._itemsize(placement)

    def _elements(self, parameter: Tensor, placement: Placement) -> int:
        home = self._homes[parameter]
        return home.held(parameter, self._rank) if placement.axes else home.layouts[parameter].shape.numel()

    def _itemsize(self, placement: Placement) -> int:
        """On the device."""
        return 0 if placement.device == "host" and self.scheme.on_gpu else placement.dtype.itemsize


class _UnitsReplay:
    """Gathers and frees the units' weights. Three of its methods are named for the events that they follow."""

    def __init__(self, step: StepReplay, model: nn.Module) -> None:
        options, has_plans = step.scheme.options, step.scheme.preset.weight
        if not isinstance(options, FullyShardedOptions):  # where the only units are experts
            options = FullyShardedOptions(sharding="grad_op")
        self._step, self._options = step, options
        self._roots = {
            unit for unit, plan in plan_units(model, options).items() if plan.is_root and has_plans
        }
        self._buffers: dict[nn.Module | None, list[FlatBuffer]] = collections.defaultdict(list)
        for buffer in step.buffers:
            self._buffers[buffer.unit].append(buffer)
        self._order = [
            module for module in model.modules() if module in self._buffers or module in self._roots
        ]
        self._inside = {unit: set(unit.modules()) for unit in self._order}
        #: The units that are gathered, each with what has yet to be copied from a buffer that several share.
        self._fetched: dict[nn.Module, int] = {}
        #: For each, the unit whose forward ended before its own, which backward prefetches.
        self._earlier: dict[nn.Module, nn.Module | None] = {}
        self._last: nn.Module | None = None
        self._in_backward: list[nn.Module] = []

    def __contains__(self, module: object) -> bool:
        return module in self._inside

    def forward(self, unit: nn.Module) -> None:
        self._enter(unit)
        later = self._order[self._order.index(unit) + 1 :]
        for following in later[: self._options.forward_prefetch + (self._step.in_flight > 1)]:
            self._fetch(following)

    def forward_end(self, unit: nn.Module) -> None:
        self._earlier[unit], self._last = self._last, unit
        if unit not in self._roots and self._options.sharding != "grad_op":
            self._free(unit)

    def backward(self, unit: nn.Module) -> None:
        for other in self._in_backward[::-1]:
            if unit not in self._inside[other] and other not in self._inside[unit]:
                self._in_backward.remove(other)
                self._backward_end(other)
        self._in_backward.append(unit)
        self._enter(unit)
        if self._step.in_flight == 1:
            self._step.finish_units_reductions()
        elif self._options.backward_prefetch and (earlier := self._earlier[unit]) is not None:
            self._fetch(earlier)

    def finish(self) -> None:
        for unit in reversed(self._order):
            self._backward_end(unit)
        self._step.finish_units_reductions()

    def _backward_end(self, unit: nn.Module) -> None:
        self._free(unit)
        self._step.reduce(self._buffers[unit])

    def _fetch(self, unit: nn.Module) -> None:
        if unit not in self._fetched:
            step, buffers = self._step, self._buffers[unit]
            self._fetched[unit] = _gathered_bytes(buffer for buffer in buffers if len(buffer.layouts) > 1)
            step.add("buffer", _gathered_bytes(buffers))
            for buffer in buffers:
                step.send(_gathered_bytes([buffer]) * step.workload.microbatches, len(buffer.sizes))

    def _enter(self, unit: nn.Module) -> None:
        self._fetch(unit)
        self._step.briefly(self._fetched[unit])
        self._fetched[unit] = 0

    def _free(self, unit: nn.Module) -> None:
        if self._fetched.pop(unit, None) is not None:
            self._step.add("buffer", -_gathered_bytes(self._buffers[unit]))


def _gathered_bytes(buffers: Iterable[FlatBuffer]) -> int:
    """Experts that one rank holds whole, and as it computes with them, are used where they lie."""
    return sum(
        buffer.numel * buffer.layout.compute_dtype.itemsize
        for buffer in buffers
        if buffer.layout.weight != Placement(("expert",), buffer.layout.compute_dtype)
    )
