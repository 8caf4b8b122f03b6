"""Shards a model into units, and runs the optimizer on the shards."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard as RowsOf
from torch.optim import Optimizer
from typing_extensions import override

from shardwise.engines import compat
from shardwise.engines.compat import fsdp as internals
from shardwise.engines.compat.hooks import gradient_hooks
from shardwise.engines.data_parallel.options import FullyShardedOptions
from shardwise.engines.data_parallel.wrapping import UnitPlan, plan_units
from shardwise.engines.ddp.parallelism import DataParallel
from shardwise.engines.errors import ConfigError
from shardwise.engines.fsdp.access import Access, before_loading
from shardwise.engines.fsdp.collectives import UnitCollectives
from shardwise.engines.fsdp.forward import Forward
from shardwise.engines.fsdp.hooks import ModuleHook
from shardwise.engines.fsdp.member import Member
from shardwise.engines.fsdp.packs import Traffic
from shardwise.engines.fsdp.parameter import ShardedParameter
from shardwise.engines.fsdp.unit import Unit
from shardwise.engines.modules.blocks import require_classes
from shardwise.engines.modules.checks import refuse_overlapping_parameters
from shardwise.engines.modules.placement import materialise, start_from_rank_zero
from shardwise.engines.modules.replaced import current, replace
from shardwise.engines.ranks.grid import mesh_dim
from shardwise.engines.ranks.world import World
from shardwise.engines.sharding.gradient import gatherer
from shardwise.engines.sharding.on_demand import expire_views, marks_of
from shardwise.engines.sharding.shards import Shard, is_dtensor
from shardwise.engines.training.owners import Owners
from shardwise.engines.training.update import is_elementwise, parameters_of, sparse_gradients_for


class FullySharded(DataParallel):
    """Parameters that are in no unit stay whole, and are reduced as under `ddp`."""

    options_class = FullyShardedOptions
    options: FullyShardedOptions

    def __init__(self, name: str, options: FullyShardedOptions, world: World) -> None:
        super().__init__(name, options, world)
        if options.cpu_offload:
            world.require_group()
        self._shard_size = self._choose_shard_size()
        self._shards_anything = dist.is_initialized() and options.sharding != "none"
        self._shards_anything &= self._shard_size > 1 or self.data_size == 1
        self.whole_gradients = not self._shards_anything and self.tensor_parallel is None
        # A bucket must not travel at a moment that differs between ranks, among the units' collectives.
        self.overlaps = not self._shards_anything
        if options.gradient_divide_factor is not None:
            self.loss_factor = self.data_size / options.gradient_divide_factor
        self._dims = mesh_dim("shard"), mesh_dim("tensor")
        self._accesses: dict[Tensor, Access] = {}
        #: The units of each root, which comes first.
        self._trees: list[list[Unit]] = []

    @classmethod
    @override
    def keeps_whole_gradients(cls, options: Any, world_size: int) -> bool:
        has_group = world_size > 1 or dist.is_initialized() or options.cpu_offload
        shards = has_group and options.sharding != "none" and not options.shard_size == 1 < world_size
        return not shards and super().keeps_whole_gradients(options, world_size)

    @override
    def check(self, model: nn.Module, earlier: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> None:
        super().check(model, earlier, optimizers)
        if isinstance(self.options.wrap, list):
            require_classes([model, *earlier], self.options.wrap, "wrap")
        if self._shards_anything:
            refuse_overlapping_parameters(model, self.name)

    @override
    def spread(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        if not self._shards_anything:
            super().spread(model, optimizers)
            return
        plans = plan_units(model, self.options)
        layers = self.tensor_parallel_layers(model)
        names = {parameter: compat.plain_key(name) for name, parameter in model.named_parameters()}
        units: dict[nn.Module, Unit] = {}
        for module in materialise(model, self.world):
            if module in layers:
                start_from_rank_zero(module.parameters(), self.world)
                self.split_layer(module, layers[module])
            if module in plans:
                units[module] = self._shard_unit(plans[module], names)
        whole = [parameter for parameter in model.parameters() if parameter not in self._accesses]
        start_from_rank_zero([*whole, *model.buffers()], self.world)
        self.masters.narrow(model, whole)
        self.reducer.add(whole)
        for access in self._accesses.values():
            access.is_initialising = False
        for root in (module for module, plan in plans.items() if plan.is_root):
            # A module that two roots share is a unit of the first.
            self._trees.append([units.pop(module) for module in root.modules() if module in units])
            self._forward.add(self._trees[-1])
        for module in model.modules():
            if any(parameter in self._accesses for parameter in module.parameters(recurse=False)):
                module.register_load_state_dict_pre_hook(ModuleHook(before_loading, self._accesses))
            if not self.options.find_unused_parameters:
                internals.mark_as_sharded(module)
        for optimizer in sorted(optimizers, key=is_elementwise):  # a parameter of both kinds gets an owner
            self._owners.bind(optimizer)

    @override
    def unwrap(self, model: nn.Module, device: torch.device) -> None:
        modules = set(model.modules())
        for tree in [tree for tree in self._trees if tree[0].module in modules]:
            self._forward.free(tree)
            for member in (member for unit in tree for member in unit.members):
                access = self._accesses[member.parameter]
                whole = access.read(member.padded, member.original_dtype).to(device)
                successor = nn.Parameter(whole, member.trainable)
                internals.give_hooks(successor, gradient_hooks(member.parameter), member.accumulation_hooks)
                replace(member.parameter, successor)
                access.is_released = True
                del self._accesses[member.parameter]
                self._owners.remove(member.parameter)
            self._forward.remove(tree)
            self._trees.remove(tree)
        for module in model.modules():
            internals.unmark(module)
            table = compat.own_parameters(module)
            table.update({name: current(parameter) for name, parameter in table.items()})
        super().unwrap(model, device)

    @override
    def bind(self, optimizer: Optimizer) -> None:
        # Under tensor parallelism no rank of a tensor group has the whole of a split layer.
        accesses = filter(None, map(self._accesses.get, parameters_of(optimizer)))
        if not self._trees or any(access.member.split is not None for access in accesses):
            super().bind(optimizer)
        if self._trees:
            self._owners.bind(optimizer)

    @override
    @contextlib.contextmanager
    def backward_pass(self) -> Iterator[None]:
        if not self._trees:
            with super().backward_pass():
                yield
            return
        with super().backward_pass(), self._forward.backward.of_the_engine():
            yield
        self._forward.backward.run_accumulation_hooks()

    @property
    @override
    def backward_is_collective(self) -> bool:
        return bool(self._trees) or super().backward_is_collective

    @override
    def backward_failed(self) -> None:
        super().backward_failed()
        if self._trees:
            self._forward.backward.abandon()

    @override
    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        with super().no_sync(), self._forward.backward.no_sync() if self._trees else contextlib.nullcontext():
            yield

    @override
    def before_own_collective(self) -> None:
        if self._trees:
            self._collectives.turns.meet()

    @override
    def finish_reduction(self, activity: str) -> None:
        if self._trees:
            self._forward.backward.flush(activity)
        super().finish_reduction(activity)  # whose message shows that all ranks have reduced the same

    @override
    def shard(self, tensor: Tensor) -> Shard | None:
        if (access := self._accesses.get(tensor)) is None:
            return super().shard(tensor)
        access.member.follow_thaw()
        return access.member.shard

    @override
    def stored_dtype(self, tensor: Tensor) -> torch.dtype:
        if (access := self._accesses.get(tensor)) is None:
            return super().stored_dtype(tensor)
        access.member.follow_thaw()
        return access.member.padded.dtype

    @override
    def state_shard(self, parameter: Tensor) -> Shard | None:
        is_owned = parameter in self._accesses and parameter in self._owners
        return self._owners.state_shard(parameter) if is_owned else self.shard(parameter)

    @override
    def gradient(self, parameter: Tensor) -> Tensor | None:
        if (access := self._accesses.get(parameter)) is None:
            return super().gradient(parameter)
        return None if access.member.gradient is None else access.member.pieces().reduced

    @override
    def graph_leaves(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        leaves = map(current, tensors)
        return [self._accesses[leaf].member.whole if leaf in self._accesses else leaf for leaf in leaves]

    @override
    def update(self, optimizer: Optimizer, step: Callable[[], object]) -> None:
        if not self._shards_anything:
            super().update(optimizer, step)
            return
        for access in filter(None, map(self._accesses.get, parameters_of(optimizer))):
            access.refuse_shared_update()
        if self._trees:
            self._forward.drift.before_update()
            # The reducer does this after each backward that it sees, and it may have no parameter to see one by.
            if self._forward.backward.was_plain or self.options.find_unused_parameters:
                self._forward.backward.was_plain = False
                self._follow_first_replica()
        if self.tensor_parallel is not None:
            self.tensor_parallel.equalise_gradients(parameters_of(optimizer), self)

        def step_on_what_is_shown() -> None:
            with sparse_gradients_for(optimizer):
                step()

        self._owners.step(optimizer, step_on_what_is_shown)
        self.publish(parameters_of(optimizer))

    @override
    def publish(self, parameters: Sequence[Tensor]) -> None:
        super().publish(parameters)
        accesses = list(filter(None, map(self._accesses.get, parameters)))
        for access in accesses:
            access.unedited = None
        if units := dict.fromkeys(access.unit for access in accesses):
            expire_views()
            self._forward.free(units)

    @functools.cached_property
    def _owners(self) -> Owners:
        ranks = self._collectives.traffic.shards

        def lengths(parameter: Tensor) -> list[int] | None:
            if (access := self._accesses.get(parameter)) is None or access.member.split is not None:
                return None
            each, total = access.member.length, parameter.numel()
            return [max(min(each, total - rank * each), 0) for rank in range(ranks.size)]

        home = torch.device("cpu") if self.options.cpu_offload else self.device
        primary = self.data_rank < self._shard_size and self.grid.index("tensor") == 0
        return Owners(self, ranks, lengths, home=home, primary=primary)

    @functools.cached_property
    def _forward(self) -> Forward:
        return Forward(self._collectives, self.options, self.world, self.reducer.slots)

    @functools.cached_property
    def _collectives(self) -> UnitCollectives:
        options = self.options
        shards, copies = self.replicas, None
        if self._shard_size != self.data_size:
            size, groups = self._shard_size, self.replica_groups()
            within = [ranks[start : start + size] for ranks in groups for start in range(0, len(ranks), size)]
            across = [ranks[offset::size] for ranks in groups for offset in range(size)]
            shards, copies = self.world.collectives(within), self.world.collectives(across)
        traffic = Traffic(shards, copies, options.wire_dtype)
        any_order = options.find_unused_parameters and self.data_size > 1
        return UnitCollectives(traffic, self.world.lockstep, any_order=any_order)

    @functools.cached_property
    def _mesh(self) -> DeviceMesh:
        shards = self._collectives.traffic.shards.group
        assert shards is not None
        if self.tensor_parallel is None:
            # The mesh carries none of our traffic, and DTensor's caches would keep our group alive for good.
            if self._shard_size == self.world.size:
                shards = dist.group.WORLD or shards
            return DeviceMesh.from_group(shards, self.device.type, mesh_dim_names=self._dims[:1])
        tensor_groups = self.grid.groups("tensor")
        rows = [row for row in tensor_groups if set(row) & set(dist.get_process_group_ranks(shards))]
        groups = [shards, self.world.new_group(tensor_groups)]
        ranks = torch.tensor(rows, device="cpu")
        return DeviceMesh.from_group(groups, self.device.type, ranks, mesh_dim_names=self._dims)

    @override
    def make_tensor_mesh(self) -> Any:
        return self._mesh[self._dims[1]] if self._shards_anything else super().make_tensor_mesh()

    @torch.no_grad()
    def _shard_unit(self, plan: UnitPlan, names: dict[Any, str]) -> Unit:
        originals = list(map(current, plan.parameters))
        for original in originals:
            if not original.is_contiguous():
                original.data = original.data.contiguous()
        start_from_rank_zero(originals, self.world)
        members = list(map(self._make_member, (names[p] for p in plan.parameters), originals))
        unit = Unit(plan.name, plan.module, members, self._collectives.traffic, is_root=plan.is_root)
        for member, original in zip(members, originals, strict=True):
            access = Access(member, unit, self._collectives, self)
            placements = internals.rows_of(original) if is_dtensor(original) else [RowsOf(0)]
            mesh = self._mesh if is_dtensor(original) else self._row_mesh
            layout = internals.layout(mesh, placements, original, self.options.shown_dtype(original.dtype))
            member.parameter = parameter = ShardedParameter.make(access, layout)
            member.gather_gradient = gatherer(self.gather_gradient, parameter)
            self._accesses[parameter] = access
            with compat.without_subclass_overrides():
                internals.give_hooks(parameter, gradient_hooks(original), {})
            access.follow_hooks()
        unit.take_places(originals)
        for member, original in zip(members, originals, strict=True):
            replace(original, member.parameter)
            vars(member.whole).update(marks_of(member.parameter))
        return unit

    def _make_member(self, name: str, original: Tensor) -> Member:
        primary = self.data_rank < self._shard_size and self.leads_tensor_group(original)
        return Member(name, original, self._collectives.traffic.shards, self.options, primary=primary)

    @functools.cached_property
    def _row_mesh(self) -> DeviceMesh:
        return self._mesh[self._dims[0]]

    def _choose_shard_size(self) -> int:
        if self.options.sharding != "hybrid":
            return self.data_size
        if (size := self.options.shard_size) is None:
            # Counting takes a message, which would make the first use of the engine wait for all ranks.
            on_node = int(os.environ.get("LOCAL_WORLD_SIZE") or self.world.local_size)
            size = max(on_node // self.grid.size("tensor"), 1)
        if self.data_size % size:
            raise ConfigError(
                f"shard_size={size} does not divide the {self.data_size} data-parallel ranks. Choose one that does."
            )
        return size
