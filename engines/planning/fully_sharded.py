"""The estimate of `fsdp`, which follows the buffers of torch's `fully_shard` through a step."""

import dataclasses

from torch import Tensor, nn

from shardwise.engines.errors import ConfigError
from shardwise.engines.fsdp.options import FullyShardedOptions
from shardwise.engines.fsdp.packs import alone_from_bytes
from shardwise.engines.fsdp.wrapping import UnitPlan, plan_units
from shardwise.engines.planning.bucketed import Buckets, estimate_bucketed, pool_bytes
from shardwise.engines.planning.estimate import Estimate, Ledger
from shardwise.engines.planning.setting import Setting, dense_bytes
from shardwise.engines.planning.timeline import Event
from shardwise.engines.precision import DTYPES


@dataclasses.dataclass(eq=False)
class _Unit:
    plan: UnitPlan
    #: Of its parameters, gathered and padded.
    nbytes: int
    #: The part of `nbytes` that is gathered straight into the parameters.
    in_place: int
    gathered: bool = False
    #: The buffer in which its all-gather has landed, and from which the parameters are still to be copied.
    fetched: int | None = None
    #: The whole gradients that it holds, with their bytes.
    gradients: dict[Tensor, int] = dataclasses.field(default_factory=dict)


class _Transit:
    """The buffers of collectives, by size. On the CPU the engine's `Scratch` keeps them, starting with `idle`."""

    def __init__(self, ledger: Ledger, idle: list[int] | None) -> None:
        self._ledger, self._idle = ledger, idle
        ledger.add("buffers", sum(idle or ()))

    def take(self, nbytes: int) -> int:
        if self._idle and nbytes:
            if fitting := [block for block in self._idle if block >= nbytes]:
                self._idle.remove(min(fitting))
                return min(fitting)
            self._ledger.add("buffers", -sum(self._idle))
            self._idle.clear()
        self._ledger.add("buffers", nbytes)
        return nbytes

    def give_back(self, block: int) -> None:
        if self._idle is None:
            self._ledger.add("buffers", -block)
        elif block:
            self._idle.append(block)


def estimate_fully_sharded(setting: Setting, options: FullyShardedOptions) -> Estimate:
    ranks = setting.world_size
    if options.sharding == "hybrid":
        if options.shard_size is None or ranks % options.shard_size:
            raise ConfigError(
                f"A plan for hybrid sharding needs a shard_size that divides the {ranks} ranks. "
                "Set it to the ranks of one node."
            )
        ranks = options.shard_size
    if options.sharding == "none" or ranks == 1 < setting.world_size:
        return estimate_bucketed(setting, stage=0)
    sharded = (
        parameter for plan in plan_units(setting.model, options).values() for parameter in plan.parameters
    )
    dtype = options.param_dtype
    timeline = setting.timeline_with(dict.fromkeys(sharded, DTYPES[dtype])) if dtype else setting.timeline
    idle: list[int] | None = None if setting.on_gpu else []
    _Step(setting, options, ranks, idle).run(timeline)  # leaves the buffers that every later step finds
    return _Step(setting, options, ranks, idle).run(timeline)


class _Step:
    def __init__(
        self, setting: Setting, options: FullyShardedOptions, ranks: int, idle: list[int] | None
    ) -> None:
        self._setting, self._options, self._ranks = setting, options, ranks
        self._ledger = Ledger()
        self._transit = _Transit(self._ledger, idle)
        self._in_place = not setting.on_gpu and ranks > 1
        self._offloaded = options.cpu_offload and setting.on_gpu
        self._units = {
            module: self._unit(plan) for module, plan in plan_units(setting.model, options).items()
        }
        self._homes: dict[Tensor, _Unit] = {
            parameter: unit for unit in self._units.values() for parameter in unit.plan.parameters
        }
        #: In the order in which their forward ended, which backward prefetches against.
        self._ended: list[_Unit] = []
        self._in_backward: list[_Unit] = []
        # Each is kept until the next one replaces it, so that a collective overlaps the work after it.
        self._last_gather = self._last_reduction = 0

    def run(self, timeline: list[Event]) -> Estimate:
        setting, ledger = self._setting, self._ledger
        whole = [parameter for parameter in setting.model.parameters() if parameter not in self._homes]
        buckets = Buckets(whole, setting, ledger, ranks=setting.world_size, overlap=False)
        used = [event.subject for event in timeline if event.kind == "gradient" and event.nbytes]
        owned = {p: p.numel() for p in used if p not in self._homes}
        ledger.add("parameters", dense_bytes(setting.model.buffers()))
        if not self._offloaded:
            owned |= {p: self._share(p) for p in used if p in self._homes}
            ledger.add("parameters", sum(self._share(p) * p.element_size() for p in self._homes))
        ledger.add("optimizer", setting.costs.state(owned, on_shards=True))
        if setting.over_sockets:
            trained = [[p for p in unit.plan.parameters if p.requires_grad] for unit in self._units.values()]
            arrivals = [self._wire_bytes(parameters) * (self._ranks - 1) for parameters in reversed(trained)]
            ledger.add("buffers", pool_bytes(list(filter(None, arrivals)), setting.buffers_in_flight))

        for kind, nbytes, subject in timeline:
            if kind == "activations" or kind == "buffers":
                ledger.add(kind, nbytes)
            elif kind == "gradient" and subject in self._homes:
                self._on_gradient(subject)
            elif kind == "gradient" and nbytes:
                buckets.on_gradient(subject, nbytes)
            elif kind == "forward":
                self._before_forward(self._units[subject])
            elif kind == "forward_end":
                self._after_forward(self._units[subject])
            elif kind == "backward":
                self._before_backward(self._units[subject])
        for unit in reversed(self._units.values()):
            self._after_backward(unit)
        self._transit.give_back(self._last_reduction)
        buckets.finish()
        ledger.briefly(setting.costs.temporaries(owned, on_shards=True))
        return ledger.estimate()

    def _unit(self, plan: UnitPlan) -> _Unit:
        sizes = [self._share(p) * self._gathered_size(p) * self._ranks for p in plan.parameters]
        return _Unit(
            plan, sum(sizes), sum(n for n in sizes if self._in_place and n >= alone_from_bytes(on_gpu=False))
        )

    def _before_forward(self, unit: _Unit) -> None:
        if not unit.gathered:
            self._fetch(unit)
            self._transit.give_back(self._last_gather)
            self._last_gather = self._copy_out(unit)
            if self._in_place:
                self._transit.give_back(self._last_gather)
                self._last_gather = 0
        if self._options.forward_prefetch:
            order = [self._units[module] for module in self._setting.model.modules() if module in self._units]
            for following in order[order.index(unit) + 1 :][:1]:
                self._fetch(following)

    def _after_forward(self, unit: _Unit) -> None:
        self._ended.append(unit)
        if unit.plan.is_root:
            self._transit.give_back(self._last_gather)
            self._last_gather = 0
        elif self._options.sharding != "grad_op":
            self._free(unit)

    def _before_backward(self, unit: _Unit) -> None:
        for earlier in list(self._in_backward):
            if not (_encloses(earlier.plan.module, unit) or _encloses(unit.plan.module, earlier)):
                self._after_backward(earlier)
        self._in_backward.append(unit)
        if not unit.gathered:
            self._fetch(unit)
            self._transit.give_back(self._copy_out(unit))
        place = max(index for index, ended in enumerate(self._ended) if ended is unit)
        if self._options.backward_prefetch and self._setting.buffers_in_flight > 1 and place:
            self._fetch(self._ended[place - 1])

    def _on_gradient(self, parameter: Tensor) -> None:
        unit = self._homes[parameter]
        unit.gradients[parameter] = parameter.numel() * self._gathered_size(parameter)
        self._ledger.add("buffers", unit.gradients[parameter])
        if not unit.plan.is_root and len(unit.gradients) == len(unit.plan.parameters):
            self._after_backward(unit)

    def _after_backward(self, unit: _Unit) -> None:
        ledger, ranks = self._ledger, self._ranks
        self._in_backward = [other for other in self._in_backward if other is not unit]
        if unit.fetched is not None:
            ledger.add("buffers", -unit.in_place)
        self._free(unit)
        self._transit.give_back(unit.fetched or 0)
        unit.fetched = None
        if not unit.gradients:
            return
        share = self._wire_bytes(list(unit.gradients))
        self._transit.give_back(self._last_reduction)
        self._last_reduction = self._transit.take(share * ranks)
        ledger.add("buffers", -sum(unit.gradients.values()))
        if not self._offloaded:
            ledger.add("gradients", sum(self._share(p) * p.element_size() for p in unit.gradients))
        ledger.send(share * ranks, ranks)
        ledger.send(2 * share, self._setting.world_size // ranks)  # among the copies, under hybrid sharding
        unit.gradients = {}

    def _fetch(self, unit: _Unit) -> None:
        if not unit.gathered and unit.fetched is None:
            self._ledger.add("buffers", unit.in_place)
            unit.fetched = self._transit.take(unit.nbytes - unit.in_place if self._ranks > 1 else 0)
            self._ledger.send(unit.nbytes, self._ranks)

    def _copy_out(self, unit: _Unit) -> int:
        """Returns the buffer that it was fetched into."""
        block, unit.fetched, unit.gathered = unit.fetched or 0, None, True
        self._ledger.add("buffers", unit.nbytes - unit.in_place)
        return block

    def _free(self, unit: _Unit) -> None:
        if unit.gathered:
            unit.gathered = False
            self._ledger.add("buffers", -unit.nbytes)

    def _share(self, parameter: Tensor) -> int:
        """The elements on a rank. Rows are padded until they divide."""
        rows = parameter.shape[0]
        return -(-rows // self._ranks) * (parameter.numel() // rows)

    def _gathered_size(self, parameter: Tensor) -> int:
        name = self._options.param_dtype
        return DTYPES[name].itemsize if name else parameter.element_size()

    def _wire_bytes(self, parameters: list[nn.Parameter] | list[Tensor]) -> int:
        """One rank's share of their gradients in transit."""
        name = self._options.reduce_dtype or (self._options.param_dtype and "fp32")
        return sum(self._share(p) * (DTYPES[name].itemsize if name else p.element_size()) for p in parameters)


def _encloses(module: nn.Module, unit: _Unit) -> bool:
    return any(inner is unit.plan.module for inner in module.modules())
