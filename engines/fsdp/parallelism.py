"""Shards a model into units, and runs the optimizer on the shards."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.optim import Optimizer
from typing_extensions import override

from shardwise.engines import compat
from shardwise.engines.compat.fsdp import FsdpInternals
from shardwise.engines.ddp.parallelism import DataParallel
from shardwise.engines.errors import ConfigError
from shardwise.engines.fsdp.options import FullyShardedOptions
from shardwise.engines.fsdp.parameter import ShardedParameter
from shardwise.engines.fsdp.traffic import Traffic
from shardwise.engines.fsdp.unit import ACTIVITY, REMEDY, Unit
from shardwise.engines.fsdp.wrapping import UnitPlan, plan_units
from shardwise.engines.modules.blocks import require_classes
from shardwise.engines.modules.checks import refuse_overlapping_parameters
from shardwise.engines.modules.placement import materialise, start_from_rank_zero
from shardwise.engines.modules.replaced import current, replace
from shardwise.engines.precision import DTYPES
from shardwise.engines.ranks.grid import mesh_dim
from shardwise.engines.ranks.world import World
from shardwise.engines.sharding.shards import Shard, dtensor_shard, local
from shardwise.engines.training.update import parameters_of, require_elementwise, stepping_on_shards


class FullySharded(DataParallel):
    """Parameters that FSDP2 cannot take stay whole, and are reduced as under `ddp`."""

    options_class = FullyShardedOptions
    options: FullyShardedOptions

    def __init__(self, name: str, options: FullyShardedOptions, world: World) -> None:
        super().__init__(name, options, world)
        if options.cpu_offload:
            world.require_group()
        self._shard_size = self._choose_shard_size()
        self._shards_anything = dist.is_initialized() and options.sharding != "none"
        self._shards_anything &= self._shard_size > 1 or self.data_size == 1
        self.whole_gradients &= not self._shards_anything
        # A bucket must not travel at a moment that differs between ranks, among the units' collectives.
        self.overlaps = not self._shards_anything
        if options.gradient_divide_factor is not None:
            self.loss_factor = self.data_size / options.gradient_divide_factor
        self._dims = mesh_dim("shard"), mesh_dim("tensor")
        self.names: dict[Tensor, str] = {}
        self._units: dict[Tensor, Unit] = {}
        self._shards: dict[Tensor, Shard | None] = {}
        #: Each root unit, with all units in it.
        self._trees: dict[Unit, list[Unit]] = {}

    @override
    def check(self, model: nn.Module, earlier: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> None:
        super().check(model, earlier, optimizers)
        if isinstance(self.options.wrap, list):
            require_classes([model, *earlier], self.options.wrap, "wrap")
        if self._shards_anything:
            refuse_overlapping_parameters(model, self.name)
            for optimizer in optimizers:
                require_elementwise(optimizer, f"'{self.name}'")

    @override
    def spread(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        if not self._shards_anything:
            super().spread(model, optimizers)
            return
        self.world.lockstep.remedies[ACTIVITY] = REMEDY
        plans = plan_units(model, self.options)
        layers = self.tensor_parallel_layers(model)
        units: dict[nn.Module, Unit] = {}
        for module in materialise(model, self.world):
            if module in layers:
                start_from_rank_zero(module.parameters(), self.world)
                self.split_layer(module, layers[module])
            if module in plans:
                units[module] = self._shard_unit(plans[module])
        whole = [parameter for parameter in model.parameters() if parameter not in self._units]
        start_from_rank_zero([*whole, *model.buffers()], self.world)
        self.reducer.add(whole)
        self.names |= {parameter: name for name, parameter in model.named_parameters()}
        for root in (units[module] for module, plan in plans.items() if plan.is_root):
            tree = self._trees[root] = [units[module] for module in root.module.modules() if module in units]
            root.internals.initialise_as_root([parameter for unit in tree for parameter in unit.parameters])
            if self.options.forward_prefetch:
                for unit, following in itertools.pairwise(tree):
                    unit.module.set_modules_to_forward_prefetch([following.module])

    @override
    def unwrap(self, model: nn.Module, device: torch.device) -> None:
        modules = set(model.modules())
        for root in [root for root in self._trees if root.module in modules]:
            for unit in self._trees.pop(root):
                unit.free()
                for parameter in unit.parameters:
                    whole = self.assemble(parameter, local(parameter).detach(), "release").to(device)
                    replace(parameter, nn.Parameter(whole, parameter.requires_grad))
                    del self._units[parameter], self._shards[parameter]
        for module in model.modules():
            FsdpInternals.undo(module)
            table = compat.own_parameters(module)
            for name, parameter in table.items():
                self.names.pop(parameter, None)
                table[name] = current(parameter)
        super().unwrap(model, device)

    @override
    def bind(self, optimizer: Optimizer) -> None:
        super().bind(optimizer)
        if any(parameter in self._units for parameter in parameters_of(optimizer)):
            require_elementwise(optimizer, f"'{self.name}'")

    @override
    @contextlib.contextmanager
    def backward_pass(self) -> Iterator[None]:
        with super().backward_pass():
            yield
            # FSDP2 does not see a backward that starts from outputs which it could not find.
            self._finish([any(unit.has_unreduced for unit in tree) for tree in self._trees.values()])

    @override
    def finish_reduction(self, activity: str) -> None:
        super().finish_reduction(activity)
        waiting = [any(u.has_unreduced or u.has_deferred for u in tree) for tree in self._trees.values()]
        if self.data_size > 1 and self.options.find_unused_parameters:
            waiting = list(self.world.lockstep.any(activity, waiting))
        deferring, self.sync = self.sync, True
        try:
            self._finish(waiting)
        finally:
            self.sync = deferring
        self.world.lockstep.settle()

    @override
    def shard(self, tensor: Tensor) -> Shard | None:
        if tensor not in self._shards:
            return super().shard(tensor)
        shard, values = self._shards[tensor], compat.local_tensor(tensor)
        # FSDP2 moves a shard when it pads or pins it, which torch 2.9 does after every load_state_dict.
        if shard is not None and shard.values.data_ptr() != values.data_ptr():
            shard.values = values.detach()
        return shard

    @override
    def gradient(self, parameter: Tensor) -> Tensor | None:
        pieces = parameter.gradient_pieces() if isinstance(parameter, ShardedParameter) else None
        gradient = parameter.grad if pieces is None else pieces.reduced
        return None if gradient is None else local(gradient)

    @override
    def graph_leaves(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        leaves = list(map(current, tensors))
        wanted = set(leaves)
        for unit in {self._units[leaf] for leaf in leaves if leaf in self._units}:
            pairs = zip(unit.parameters, unit.internals.gathered, strict=True)
            leaves += [whole for shard, whole in pairs if shard in wanted and whole is not None]
        return leaves

    @override
    def update(self, optimizer: Optimizer, step: Callable[[], object]) -> None:
        if not self._shards_anything:
            super().update(optimizer, step)
            return
        with stepping_on_shards(optimizer, self.shard, self.gradient):
            step()
        self.publish(parameters_of(optimizer))

    @override
    def publish(self, parameters: Sequence[Tensor]) -> None:
        for unit in {self._units[parameter] for parameter in parameters if parameter in self._units}:
            unit.free()

    @functools.cached_property
    def _traffic(self) -> Traffic:
        if self._shard_size == self.data_size:
            return Traffic(self.replicas, None)
        size, groups = self._shard_size, self.replica_groups()
        shards = [ranks[start : start + size] for ranks in groups for start in range(0, len(ranks), size)]
        copies = [ranks[offset::size] for ranks in groups for offset in range(size)]
        return Traffic(self.world.collectives(shards), self.world.collectives(copies))

    @functools.cached_property
    def _mesh(self) -> DeviceMesh:
        shards = self._traffic.shards.group
        assert shards is not None
        if self.tensor_parallel is None:
            # The mesh carries none of our traffic, and DTensor's caches would keep our group alive for good.
            if self._shard_size == self.world.size:
                shards = dist.group.WORLD or shards
            return DeviceMesh.from_group(shards, self.device.type, mesh_dim_names=self._dims[:1])
        tensor_groups = self.grid.groups("tensor")
        rows = [row for row in tensor_groups if set(row) & set(dist.get_process_group_ranks(shards))]
        groups = [shards, self.world.new_group(tensor_groups)]
        return DeviceMesh.from_group(groups, self.device.type, torch.tensor(rows), mesh_dim_names=self._dims)

    @override
    def make_tensor_mesh(self) -> Any:
        return self._mesh[self._dims[1]] if self._shards_anything else super().make_tensor_mesh()

    def _shard_unit(self, plan: UnitPlan) -> Unit:
        options = self.options
        plan.parameters = list(map(current, plan.parameters))
        for parameter in plan.parameters:
            if not parameter.is_contiguous():
                parameter.data = parameter.data.contiguous()
        start_from_rank_zero(plan.parameters, self.world)
        members = set(plan.parameters)
        before = dict(plan.module.named_parameters())
        dtypes: dict[str, Any] = {
            "param_dtype": DTYPES[options.param_dtype] if options.param_dtype else None,
            "reduce_dtype": DTYPES[options.reduce_dtype] if options.reduce_dtype else None,
        }
        if options.param_dtype and not options.reduce_dtype:
            dtypes["reduce_dtype"] = torch.float32
        offload = (
            CPUOffloadPolicy(pin_memory=self.device.type == "cuda")
            if options.cpu_offload
            else OffloadPolicy()
        )
        fully_shard(
            plan.module,
            mesh=self._mesh[self._dims[0]],
            # A root's backward starts where its forward ends.
            reshard_after_forward=options.sharding != "grad_op" and not plan.is_root,
            mp_policy=MixedPrecisionPolicy(**dtypes, cast_forward_inputs=False),
            offload_policy=offload,
            ignored_params={p for p in before.values() if p not in members and p not in self._units},
        )
        unit = Unit(plan.name, plan.module, self, self._traffic)
        for name, parameter in plan.module.named_parameters():
            # FSDP2 passes over a tied parameter that only inner units hold, which therefore stays whole.
            if parameter is not before[name]:
                self._units[parameter] = unit
                primary = self.data_rank < self._shard_size and self.leads_tensor_group(parameter)
                self._shards[parameter] = dtensor_shard(parameter, primary=primary)
                replace(before[name], parameter)
        return unit

    @torch.no_grad()
    def _finish(self, which: Sequence[bool]) -> None:
        for root in itertools.compress(self._trees, which):
            for unit in self._trees[root]:
                if unit.has_deferred:
                    unit.make_whole_parameters()
            root.internals.finish_backward()

    def _choose_shard_size(self) -> int:
        if self.options.sharding != "hybrid":
            return self.data_size
        size = self.options.shard_size or int(os.environ.get("LOCAL_WORLD_SIZE", self.data_size))
        if self.data_size % size:
            raise ConfigError(
                f"shard_size={size} does not divide the {self.data_size} data-parallel ranks. Choose one that does."
            )
        return size
