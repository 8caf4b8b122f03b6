"""The estimate of `fsdp`, which follows each unit's gathers and reductions through a step."""

import dataclasses
import itertools
from collections.abc import Sequence

from torch import Tensor, nn

from shardwise.engines.errors import ConfigError
from shardwise.engines.fsdp.options import FullyShardedOptions
from shardwise.engines.fsdp.packs import alone_from_bytes
from shardwise.engines.fsdp.wrapping import UnitPlan, plan_units
from shardwise.engines.planning.bucketed import Buckets, estimate_bucketed
from shardwise.engines.planning.estimate import Estimate
from shardwise.engines.planning.setting import Setting, dense_bytes
from shardwise.engines.planning.timeline import Event
from shardwise.engines.precision import DTYPES
from shardwise.engines.training.owners import assign_owners, round_capacity
from shardwise.engines.training.update import is_elementwise, parameters_of


@dataclasses.dataclass(eq=False)
class _Unit:
    plan: UnitPlan
    #: The parameters that travel together.
    packs: list[list[Tensor]]
    #: Of its parameters, gathered and padded.
    nbytes: int
    #: The part of `nbytes` that arrives in a buffer of its own, and is copied from there.
    staged: int
    is_fetched: bool = False
    is_arriving: bool = False
    #: The whole gradients that it holds, with their bytes.
    gradients: dict[Tensor, int] = dataclasses.field(default_factory=dict)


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
    return _Step(setting, options, ranks).run(timeline)


class _Step:
    def __init__(self, setting: Setting, options: FullyShardedOptions, ranks: int) -> None:
        self._setting, self._options, self._ranks = setting, options, ranks
        self._ledger = setting.ledger()
        self._offloaded = options.cpu_offload and setting.on_gpu
        self._overlaps = setting.buffers_in_flight > 1
        plans = plan_units(setting.model, options)
        self._units = {
            module: self._unit(plans[module]) for module in setting.model.modules() if module in plans
        }
        self._homes: dict[Tensor, _Unit] = {
            parameter: unit for unit in self._units.values() for parameter in unit.plan.parameters
        }
        #: In the order in which their forward ended, which backward prefetches against.
        self._ended: list[_Unit] = []
        self._in_backward: list[_Unit] = []
        #: What the running reductions hold: in buffers, and in the gradients that they will leave.
        self._in_transit = self._arriving_gradients = 0

    def run(self, timeline: list[Event]) -> Estimate:
        setting, ledger = self._setting, self._ledger
        whole = [parameter for parameter in setting.model.parameters() if parameter not in self._homes]
        buckets = Buckets(whole, setting, ledger, ranks=setting.world_size, overlap=False)
        used = [event.subject for event in timeline if event.kind == "gradient" and event.nbytes]
        replicated = {p: p.numel() for p in used if p not in self._homes}
        owned, moved = self._owned([p for p in used if p in self._homes])
        ledger.add("parameters", dense_bytes(setting.model.buffers()))
        if self._offloaded:
            owned = {}
        else:
            ledger.add("parameters", sum(self._share(p) * self._stored_size(p) for p in self._homes))
        ledger.add("optimizer", setting.costs.state(replicated | owned, on_shards=True))
        if setting.over_sockets:
            ledger.add("buffers", max(map(self._arrival_bytes, self._units.values()), default=0))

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
        self._finish_reductions()
        ledger.sent *= setting.microbatches
        buckets.finish()
        ledger.add("buffers", setting.master_bytes(replicated))
        self._update(replicated | owned, moved)
        return ledger.estimate()

    def _owned(self, trained: list[Tensor]) -> tuple[dict[Tensor, int], list[Tensor]]:
        """The elements for which the fullest rank has optimizer state, and the tensors that go to an owner whole."""
        whole = {p for one in self._setting.optimizers if not is_elementwise(one) for p in parameters_of(one)}
        moved, loads = [parameter for parameter in trained if parameter in whole], [0] * self._ranks
        owners = assign_owners([parameter.numel() for parameter in moved], loads)
        fullest = loads.index(max(loads))
        owned = {p: p.numel() for p, owner in zip(moved, owners, strict=True) if owner == fullest}
        return owned | {p: self._share(p) for p in trained if p not in whole}, moved

    def _update(self, owned: dict[Tensor, int], moved: list[Tensor]) -> None:
        """An owner receives weights, then gradients, each through two staging buffers, and sends the weights back."""
        ledger, costs, of_round = self._ledger, self._setting.costs, 0
        if moved:
            of_round = round_capacity([p.numel() for p in moved], self._ranks) * self._stored_size(moved[0])
            ledger.send(3 * sum(self._share(p) * self._stored_size(p) for p in moved), self._ranks)
            ledger.briefly((2 if self._offloaded else 4) * of_round)
        temporaries = costs.temporaries(owned, on_shards=True)
        ledger.briefly(temporaries + 2 * of_round * (not self._offloaded))

    def _unit(self, plan: UnitPlan) -> _Unit:
        sizes: dict[Tensor, int] = {
            p: self._share(p) * self._gathered_size(p) * self._ranks for p in plan.parameters
        }
        large = alone_from_bytes(on_gpu=self._setting.on_gpu)
        small = [parameter for parameter, size in sizes.items() if size < large]
        packs = [[parameter] for parameter, size in sizes.items() if size >= large] + [small]
        return _Unit(plan, packs, sum(sizes.values()), sum(map(sizes.__getitem__, small)) * (len(small) > 1))

    def _before_forward(self, unit: _Unit) -> None:
        self._enter(unit)
        later = itertools.dropwhile(lambda other: other is not unit, self._units.values())
        for following in itertools.islice(
            later, 1, 1 + self._options.forward_prefetch + self._setting.on_gpu
        ):
            self._fetch(following)

    def _after_forward(self, unit: _Unit) -> None:
        self._ended.append(unit)
        if not unit.plan.is_root and self._options.sharding != "grad_op":
            self._free(unit)

    def _before_backward(self, unit: _Unit) -> None:
        for earlier in self._in_backward[::-1]:
            if not (_encloses(earlier.plan.module, unit) or _encloses(unit.plan.module, earlier)):
                self._after_backward(earlier)
        self._in_backward.append(unit)
        self._enter(unit)
        place = max(index for index, ended in enumerate(self._ended) if ended is unit)
        if self._options.backward_prefetch and self._overlaps and place:
            self._fetch(self._ended[place - 1])
        if not self._overlaps:
            self._finish_reductions()

    def _on_gradient(self, parameter: Tensor) -> None:
        gradients = self._homes[parameter].gradients
        gradients[parameter] = parameter.numel() * self._gathered_size(parameter)
        self._ledger.add("buffers", gradients[parameter])

    def _after_backward(self, unit: _Unit) -> None:
        ledger, ranks = self._ledger, self._ranks
        self._in_backward = [other for other in self._in_backward if other is not unit]
        self._free(unit)
        if unit.gradients:
            self._finish_reductions()
        for pack in ([p for p in pack if p in unit.gradients] for pack in unit.packs):
            share, held = self._wire_bytes(pack), sum(unit.gradients.pop(p) for p in pack)
            reduced = sum(self._share(p) * self._stored_size(p) for p in pack)
            if len(pack) > 1 or held != share * ranks:  # otherwise it leaves from where autograd put it
                ledger.briefly(share * ranks)
            ledger.add("buffers", share * ranks + reduced - held)
            self._in_transit += share * ranks + reduced
            self._arriving_gradients += 0 if self._offloaded else reduced
            ledger.send(share * ranks, ranks)
            ledger.send(
                2 * share, self._setting.world_size // ranks
            )  # among the copies, under hybrid sharding

    def _finish_reductions(self) -> None:
        self._ledger.add("buffers", -self._in_transit)
        self._ledger.add("gradients", self._arriving_gradients)
        self._in_transit = self._arriving_gradients = 0

    def _fetch(self, unit: _Unit) -> None:
        if not unit.is_fetched:
            unit.is_fetched = unit.is_arriving = True
            self._ledger.add("buffers", unit.nbytes)
            self._ledger.send(unit.nbytes, self._ranks)

    def _enter(self, unit: _Unit) -> None:
        self._fetch(unit)
        self._ledger.briefly(unit.staged * unit.is_arriving)
        unit.is_arriving = False

    def _free(self, unit: _Unit) -> None:
        self._ledger.add("buffers", -unit.nbytes * unit.is_fetched)
        unit.is_fetched = unit.is_arriving = False

    def _share(self, parameter: Tensor) -> int:
        """The elements on a rank. Rows are padded until they divide."""
        rows = parameter.shape[0]
        return -(-rows // self._ranks) * (parameter.numel() // rows)

    def _stored_size(self, parameter: Tensor) -> int:
        """Where there is a master, that is the shard."""
        return 4 if self._setting.has_master(parameter) else parameter.element_size()

    def _gathered_size(self, parameter: Tensor) -> int:
        name = self._options.param_dtype
        return (DTYPES[name] if name else self._setting.dtype(parameter)).itemsize

    def _arrival_bytes(self, unit: _Unit) -> int:
        """The other ranks' terms of its reductions. The first arrives in the mean, if that has its dtype."""
        trained = [parameter for parameter in unit.plan.parameters if parameter.requires_grad]
        wire, stored = self._wire_bytes(trained), sum(self._share(p) * self._stored_size(p) for p in trained)
        return wire * max(self._ranks - 1 - (wire >= stored), 0)

    def _wire_bytes(self, parameters: Sequence[Tensor]) -> int:
        """One rank's share of their gradients in transit."""
        wire = self._options.wire_dtype
        return sum(self._share(p) * (wire.itemsize if wire else self._gathered_size(p)) for p in parameters)


def _encloses(module: nn.Module, unit: _Unit) -> bool:
    return any(inner is unit.plan.module for inner in module.modules())
