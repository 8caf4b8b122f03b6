"""Shards a model's weights into units, steps the optimizer on the shards, and makes the model whole again."""

import collections
import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard as RowsOf
from torch.optim import Optimizer

from shardwise.engines import compat
from shardwise.engines.collectives import Collectives
from shardwise.engines.compat import fsdp as internals
from shardwise.engines.compat.hooks import gradient_hooks
from shardwise.engines.data_parallel.buckets import Route
from shardwise.engines.data_parallel.experts import ExpertParameter, Experts
from shardwise.engines.data_parallel.gatherer import Unit
from shardwise.engines.data_parallel.layout import lay_out_unit
from shardwise.engines.data_parallel.options import FullyShardedOptions
from shardwise.engines.data_parallel.owners import Owners
from shardwise.engines.data_parallel.parameter import Access, ShardedParameter, before_loading
from shardwise.engines.data_parallel.rows import RowShard
from shardwise.engines.data_parallel.schedule import ModuleHook, Schedule
from shardwise.engines.data_parallel.weights import UnitWeights
from shardwise.engines.data_parallel.wrapping import UnitPlan, plan_units
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.expert_parallel.plan import ExpertLayer, choose_experts
from shardwise.engines.modules import quantized
from shardwise.engines.modules.placement import materialise, start_from_rank_zero
from shardwise.engines.modules.replaced import current, replace
from shardwise.engines.ranks.grid import mesh_dim
from shardwise.engines.ranks.world import World
from shardwise.engines.sharding.checksums import checksum
from shardwise.engines.sharding.gradient import gatherer
from shardwise.engines.sharding.on_demand import expire_views, marks_of
from shardwise.engines.sharding.shards import is_dtensor
from shardwise.engines.training.agreement import FIRST_STEPS, INTERVAL
from shardwise.engines.training.update import parameters_of

if TYPE_CHECKING:
    from shardwise.engines.data_parallel.parallelism import DataParallel

#: By a unit's index and a parameter's name, its checksum, or None if that differs between ranks.
_Sums = dict[tuple[int, str], int | None]


class Units:
    """All ranks must make it together."""

    def __init__(self, parallelism: "DataParallel") -> None:
        world, grid, scheme = parallelism.world, parallelism.grid, parallelism.scheme
        self._parallelism, self._options = parallelism, parallelism.options
        self._route, self._experts = parallelism.reducer.route, None
        if scheme.preset.weight and scheme.replicate > 1:
            self._route = _route_within(world, parallelism.replica_groups(), scheme.shard)
        if grid.size("expert") > 1:
            route = _route_within(world, grid.groups("expert_copy"), scheme.of_experts().shard)
            self._experts = Experts(parallelism, route)
        self.accesses: dict[Tensor, Access] = {}
        self._is_first_copy = grid.index("replica") < scheme.shard
        primary = self._is_first_copy and parallelism.grid.index("tensor") == 0
        self.owners = Owners(parallelism, self._route.ranks, self.accesses, primary=primary)
        self._schedule = Schedule(
            parallelism, parallelism.gatherer, parallelism.reducer, self._route, self._record
        )
        parallelism.reducer.schedule, parallelism.gatherer.order = self._schedule, self._schedule.order
        self._dims = mesh_dim("shard"), mesh_dim("tensor")
        #: The units of each root, in the order in which forward meets them.
        self._trees: list[list[Unit]] = []
        self._steps, self._watches_forward = 0, world.size > 1
        #: For each unit, what its first forward since the last step has left in its whole weights.
        self._sums: dict[int, dict[str, Tensor]] = {}

    def shard(self, model: nn.Module) -> list[nn.Parameter]:
        """Returns the parameters that stay whole."""
        parallelism, world = self._parallelism, self._parallelism.world
        layers, plans = parallelism.tensor_parallel_layers(model), {}
        if isinstance(self._options, FullyShardedOptions) and parallelism.scheme.preset.weight:
            plans = plan_units(model, self._options)
        mixtures = {one.module: one for one in choose_experts(model, parallelism.grid.size("expert"))}
        names = {parameter: compat.plain_key(name) for name, parameter in model.named_parameters()}
        names |= {
            quantized.scales(layer): f"{path}.scales" for layer, path in quantized.layers(model).items()
        }
        units: dict[nn.Module, list[Unit]] = collections.defaultdict(list)
        for module in materialise(model, world):
            if module in layers:
                start_from_rank_zero(module.parameters(), world)
                parallelism.split_layer(module, layers[module])
            if module in mixtures:  # first, so that its hooks lie inside those of another unit of the module
                units[module].append(self._spread_experts(mixtures[module], names))
            if module in plans:
                units[module].append(self._shard_unit(plans[module], names))
        whole = [parameter for parameter in model.parameters() if parameter not in self.accesses]
        start_from_rank_zero([*whole, *model.buffers()], world)
        parallelism.masters.narrow(model, whole)
        for access in self.accesses.values():
            access.is_initialising = False
        for root in (*(module for module, plan in plans.items() if plan.is_root), model):
            # A module that two roots share is a unit of the first. Experts need no root.
            if tree := [unit for module in root.modules() for unit in units.pop(module, ())]:
                self._trees.append(tree)
                self._schedule.add(tree)
        for module in model.modules():
            if any(parameter in self.accesses for parameter in module.parameters(recurse=False)):
                module.register_load_state_dict_pre_hook(ModuleHook(before_loading, self.accesses))
            if mixtures or (plans and not self._options.find_unused_parameters):
                internals.mark_as_sharded(module)
        return whole

    def unshard(self, model: nn.Module, device: torch.device) -> None:
        modules = set(model.modules())
        for tree in [tree for tree in self._trees if tree[0].module in modules]:
            self._schedule.free(tree)
            for shard in (shard for unit in tree for shard in unit.shards):
                access = self.accesses[shard.parameter]
                successor = nn.Parameter(
                    access.read(shard.padded, shard.original_dtype).to(device), shard.trainable
                )
                internals.give_hooks(successor, gradient_hooks(shard.parameter), shard.accumulation_hooks)
                self.owners.remove(shard.parameter)
                replace(shard.parameter, successor)
                access.is_released = True
                del self.accesses[shard.parameter]
            for unit in tree:
                del self._parallelism.gatherer.units[unit.index]
            self._trees.remove(tree)
        expire_views()
        for module in modules:
            internals.unmark(module)
            table = compat.own_parameters(module)
            table.update({name: current(parameter) for name, parameter in table.items()})

    def holds_experts(self, parameters: Sequence[Tensor]) -> bool:
        return any(type(current(parameter)) is ExpertParameter for parameter in parameters)

    def step(self, optimizer: Optimizer, step: Callable[[], object]) -> None:
        for access in filter(None, map(self.accesses.get, parameters_of(optimizer))):
            access.refuse_shared_update()
        self._compare_forwards()
        # The reducer does this after each backward that it sees, and it may have no parameter to see one by.
        if (reducer := self._parallelism.reducer).buffers_lag or self._options.find_unused_parameters:
            reducer.buffers_lag = False
            reducer.follow_first_replica()
        self.owners.step(optimizer, step)
        self._sums = {}  # of a closure's forward, on weights that another rank's next forward will not see

    def forget_gathered(self, parameters: Sequence[Tensor]) -> None:
        """Their shards have changed."""
        accesses = list(filter(None, map(self.accesses.get, parameters)))
        for access in accesses:
            access.unedited = None
        if units := dict.fromkeys(access.unit for access in accesses):
            expire_views()
            self._schedule.free(units)

    def tensor_mesh(self) -> DeviceMesh:
        return self._mesh[self._dims[1]]

    @functools.cached_property
    def _row_mesh(self) -> DeviceMesh:
        return self._mesh[self._dims[0]]

    @functools.cached_property
    def _mesh(self) -> DeviceMesh:
        parallelism, shards, kind = self._parallelism, self._route.ranks.group, self._parallelism.device.type
        assert shards is not None
        if parallelism.tensor_parallel is None:
            # The mesh carries none of our traffic, and DTensor's caches would keep our group alive for good.
            if self._route.ranks.size == parallelism.world.size:
                shards = dist.group.WORLD or shards
            return DeviceMesh.from_group(shards, kind, mesh_dim_names=self._dims[:1])
        tensor_groups = parallelism.grid.groups("tensor")
        rows = [row for row in tensor_groups if set(row) & set(dist.get_process_group_ranks(shards))]
        groups = [shards, parallelism.world.new_group(tensor_groups)]
        return DeviceMesh.from_group(
            groups, kind, torch.tensor(rows, device="cpu"), mesh_dim_names=self._dims
        )

    @torch.no_grad()
    def _spread_experts(self, layer: ExpertLayer, names: dict[Any, str]) -> Unit:
        assert self._experts is not None
        originals = self._take_originals(layer.parameters, names)
        layer.parameters = dict(zip(originals, layer.parameters.values(), strict=True))
        return self._replace(*self._experts.spread(layer, originals), ExpertParameter)

    @torch.no_grad()
    def _shard_unit(self, plan: UnitPlan, names: dict[Any, str]) -> Unit:
        parallelism, shards = self._parallelism, {}
        originals = self._take_originals(plan.parameters, names)
        buffers = lay_out_unit(plan.module, list(originals), parallelism.scheme)
        for original, layout in (entry for buffer in buffers for entry in buffer.layouts.items()):
            primary = self._is_first_copy and parallelism.leads_tensor_group(original)
            shards[original] = RowShard(
                originals[original], original, layout, self._route.ranks, primary=primary
            )
        weights = [UnitWeights(buffer, [shards[one] for one in buffer.layouts]) for buffer in buffers]
        return self._replace(
            Unit(plan.name, plan.module, weights, is_root=plan.is_root), shards, ShardedParameter
        )

    def _take_originals(self, parameters: Iterable[Tensor], names: dict[Any, str]) -> dict[Tensor, str]:
        """With their names, once they are contiguous and hold rank 0's values."""
        originals = {current(parameter): names[parameter] for parameter in parameters}
        for original in originals:
            if not original.is_contiguous():
                original.data = original.data.contiguous()
        start_from_rank_zero(originals, self._parallelism.world)
        return originals

    def _replace(self, unit: Unit, shards: dict[Tensor, RowShard], kind: type[ShardedParameter]) -> Unit:
        """Put a parameter of that kind in the place of each original."""
        parallelism = self._parallelism
        for original, shard in shards.items():
            access = Access(shard, unit, parallelism.gatherer, parallelism)
            placements = internals.rows_of(original) if is_dtensor(original) else [RowsOf(0)]
            mesh = self._mesh if is_dtensor(original) else self._row_mesh
            spec = internals.layout(mesh, placements, original, shard.layout.dtype)
            shard.parameter = parameter = kind.make(access, spec)
            shard.gather_gradient = gatherer(parallelism.gather_gradient, parameter)
            self.accesses[parameter] = access
            with compat.without_subclass_overrides():
                internals.give_hooks(parameter, gradient_hooks(original), {})
            shard.follow_hooks()
        unit.take_places(shards)
        for original, shard in shards.items():
            replace(original, shard.parameter)
            vars(shard.whole).update(marks_of(shard.parameter))
        return unit

    @property
    def _is_watching(self) -> bool:
        return self._watches_forward and (self._steps < FIRST_STEPS or not self._steps % INTERVAL)

    def _record(self, unit: Unit) -> None:
        if self._is_watching and unit.index not in self._sums:
            self._sums[unit.index] = {
                one.name: checksum(one.whole) for one in unit.shards if one.split is None
            }

    def _compare_forwards(self) -> None:
        """A forward may change its weights differently on each rank. Each keeps its own rows, which hides that."""
        if self._is_watching:
            held = {(index, name): one for index, sums in self._sums.items() for name, one in sums.items()}
            own = dict(zip(held, torch.stack([*held.values()]).tolist() if held else [], strict=True))
            merged = self._parallelism.world.lockstep.reduce(
                "comparing what forward did to the weights", own, _merge
            )
            if name := next((name for (_, name), one in merged.items() if one is None), None):
                text = (
                    f"The ranks' copies of '{name}' differ. Its forward changes it from each rank's own batch, and "
                    "each keeps only its own rows. Apply such a change after the step."
                )
                if self._parallelism.options.on_drift == "raise":
                    raise ShardwiseError(f"{text} If the ranks differ on purpose, set on_drift='warn'.")
                self._watches_forward = False
                warnings.warn(text, stacklevel=1)
        self._sums, self._steps = {}, self._steps + 1


def _route_within(world: World, groups: list[list[int]], size: int) -> Route:
    """For shards that lie on `size` neighbours of a group, and have a copy on each further such run."""
    within = [ranks[start : start + size] for ranks in groups for start in range(0, len(ranks), size)]
    across = [ranks[offset::size] for ranks in groups for offset in range(size)]
    shards = world.collectives(within) if size > 1 else Collectives.alone(world.device)
    return Route(shards, world.collectives(across) if len(groups[0]) > size else None)


def _merge(lower: _Sums, upper: _Sums) -> _Sums:
    return lower | {key: one if lower.get(key, one) == one else None for key, one in upper.items()}
