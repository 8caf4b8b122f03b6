"""The parallelism behind `single`, `ddp`, `oss`, `sharded_ddp` and `fsdp`, which differ only in their preset.

Gradients are reduced during backward, each rank steps the optimizer on what its layouts give it, and the gatherer
brings the new weights to the ranks that need them.
"""

import functools
import os
from collections.abc import Callable, Container, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from shardwise.engines import compat
from shardwise.engines.context_parallel import ContextParallel
from shardwise.engines.data.same_batch import SameBatch
from shardwise.engines.data_parallel.buckets import Bucket, WholeBucket
from shardwise.engines.data_parallel.gatherer import Gatherer
from shardwise.engines.data_parallel.layout import Scheme, lay_out_buckets, splittable
from shardwise.engines.data_parallel.options import (
    FullyShardedOptions,
    ReplicatedOptions,
    ZeroOptions,
    context_size,
    expert_size,
    grid_of,
    split_layers,
    tensor_size,
)
from shardwise.engines.data_parallel.reducer import Reducer
from shardwise.engines.data_parallel.sharded_buckets import SegmentBucket
from shardwise.engines.data_parallel.weights import WholeWeights
from shardwise.engines.errors import ConfigError, ShardwiseError
from shardwise.engines.expert_parallel.plan import choose_experts, require_experts
from shardwise.engines.modules.blocks import require_classes
from shardwise.engines.modules.checks import refuse_overlapping_parameters
from shardwise.engines.modules.replaced import Places
from shardwise.engines.options import Options
from shardwise.engines.parallelism import Parallelism, assemble, stored_gradient
from shardwise.engines.ranks.grid import mesh_dim
from shardwise.engines.ranks.world import World
from shardwise.engines.sharding.gradient import ShardedGradient, gatherer
from shardwise.engines.sharding.on_demand import Gathered
from shardwise.engines.sharding.shards import Shard, dtensor_shard, is_dtensor, local
from shardwise.engines.tensor_parallel.layers import ComposableOptions, Style, TensorParallel
from shardwise.engines.training.update import (
    ShardView,
    is_elementwise,
    is_torchs_own,
    parameters_of,
    require_elementwise,
    sparse_gradients_for,
)

if TYPE_CHECKING:
    from shardwise.engines.data_parallel.units import Units


def refuse_model(
    model: nn.Module,
    earlier: Sequence[nn.Module],
    optimizers: Sequence[Optimizer],
    engine: str,
    scheme: Scheme,
    *,
    splits_forward: bool,
) -> None:
    """It needs no ranks, so that a plan refuses what `prepare` refuses."""
    options = scheme.options
    if context_size(options) > 1:
        ContextParallel.check(model)
    for optimizer in optimizers if split_layers(model, options) else ():
        require_elementwise(optimizer, "tensor_parallel")
    if expert_size(options) > 1:
        require_experts([model, *earlier])
    experts = {one for layer in choose_experts(model, expert_size(options)) for one in layer.parameters}
    for optimizer in optimizers:
        if not experts.isdisjoint(parameters_of(optimizer)):
            require_elementwise(optimizer, "expert_parallel")
    if isinstance(options, FullyShardedOptions) and isinstance(options.wrap, list):
        require_classes([model, *earlier], options.wrap, "wrap")
    if scheme.preset.state or splits_forward or experts:
        refuse_overlapping_parameters(model, engine)
    overlaps_gather = isinstance(options, ZeroOptions) and options.overlap_all_gather
    if overlaps_gather and any(map(compat.is_compiled, model.modules())):
        raise ConfigError(
            "overlap_all_gather waits wherever Python uses a weight, and this model has compiled or scripted "
            "modules, which use them outside Python. Remove the option."
        )


class DataParallel(Parallelism):
    """Whatever a preset cannot shard, such as a parameter that no model holds, stays whole as under `ddp`."""

    options_class: ClassVar[type[Options]] = ReplicatedOptions
    #: Its key in `layout.PRESETS`.
    preset = "ddp"

    def __init__(self, name: str, options: Options, world: World) -> None:
        super().__init__(name, options, world)
        wanted = options.tensor_parallel if isinstance(options, ComposableOptions) else None
        stages = self.count_stages(max(world.size // tensor_size(options), 1))
        self.grid = grid = grid_of(options, world.size, world.rank, stages)
        self.data_rank, self.data_size = grid.index("data"), grid.size("data")
        self.tensor_parallel = TensorParallel(wanted, grid, world) if wanted and wanted.size > 1 else None
        self.context_parallel = ContextParallel(grid, self) if grid.context_size > 1 else None
        if self.context_parallel is not None:
            self.split_sequence = self.context_parallel.split
        self.gatherer = Gatherer(world)
        #: Made with the first model whose weights are sharded.
        self.units: Units | None = None
        #: The parameters whose optimizer state is cut, which only an elementwise optimizer can update.
        self._split: set[Tensor] = set()
        self._hook_ids: dict[nn.Module, range] = {}
        #: The optimizer whose step is being published.
        self._stepped: Optimizer | None = None
        self.use_preset(self.preset, options)

    def use_preset(self, preset: str, options: Options) -> None:
        """Before the first model is spread."""
        node, ranks = 0, self.grid.size("replica")
        if isinstance(options, FullyShardedOptions):
            if options.cpu_offload:
                self.world.require_group()
            if options.gradient_divide_factor is not None:
                self.loss_factor = self.data_size / options.gradient_divide_factor
            if options.sharding == "hybrid" and options.shard_size is None:
                # Counting takes a message, which would make the first use of the engine wait for all ranks.
                node = int(os.environ.get("LOCAL_WORLD_SIZE") or self.world.local_size)
                node = max(node // self.grid.size("tensor"), 1)
        scheme = Scheme.of(preset, options, ranks, on_gpu=self.device.type != "cpu", node=node)
        self.preset, self.options = preset, options
        self.scheme = scheme.replicated() if scheme.preset.weight and not dist.is_initialized() else scheme
        self.whole_gradients = self.scheme.whole_gradients and not self.splits_forward
        is_alone = preset == "single" or (self.splits_forward and self.grid.stages == self.world.size)
        self.reduces_in_backward, self.masters.gradients.alone = not is_alone, is_alone
        self._loads = [0] * self.scheme.shard
        if is_alone and "reducer" in vars(self):  # with what `auto` has adopted before it chose
            self.reducer.remove([slot.parameter for _, slot in self.reducer.places.values()])

    def count_stages(self, ranks: int) -> int:
        """Into how many pipeline stages `ranks` tensor groups are divided."""
        return 1

    @override
    def replica_groups(self, *, with_other_batches: bool = False) -> list[list[int]]:
        return self.grid.groups("data" if with_other_batches else "replica")

    @functools.cached_property
    def _is_first_replica(self) -> bool:
        return self.grid.index("replica") == 0

    @functools.cached_property
    def reducer(self) -> Reducer:
        lockstep = (
            self.world.lockstep_of(self.replica_groups()) if self.splits_forward else self.world.lockstep
        )
        return Reducer(self, lockstep)

    @override
    def check(self, model: nn.Module, earlier: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> None:
        self.tensor_parallel_layers(model)  # which warns if much stays whole
        refuse_model(model, earlier, optimizers, self.name, self.scheme, splits_forward=self.splits_forward)

    @override
    def wrap(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self.reducer.remove(list(model.parameters()))  # adopted, if an optimizer came before its model
        first_hook = compat.next_hook_id()
        if (self.scheme.preset.weight or expert_size(self.options) > 1) and self.units is None:
            from shardwise.engines.data_parallel.units import Units  # which takes a second, for DTensor

            self.units = Units(self)
        if self.tensor_parallel is not None:
            self.tensor_parallel.connect(self.units.tensor_mesh if self.units else self._make_tensor_mesh)
        self.spread(model, optimizers)
        if self.tensor_parallel is not None and not self.splits_forward:
            self.tensor_parallel.guard_entries(model, self.before_forward)
        if self.context_parallel is not None:
            self.context_parallel.attach(model)
        self._hook_ids[model] = range(first_hook, compat.next_hook_id())
        self.reducer.modules_with_buffers += filter(compat.own_buffers, model.modules())

    def spread(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        """Place the model's tensors, and hand its parameters to the reducer and the gatherer."""
        if self.units is not None:
            whole, scheme = self.units.shard(model), None if self.scheme.preset.weight else self.scheme
            self.reduce_in_buckets(whole, scheme, set(whole) - splittable(optimizers))
            for optimizer in sorted(
                optimizers, key=is_elementwise
            ):  # a parameter of both kinds gets an owner
                self.bind(optimizer)
            return
        super().wrap(model, optimizers)
        for layer, style in self.tensor_parallel_layers(model).items():
            self.split_layer(layer, style)
        parameters = list(model.parameters())
        self.reduce_in_buckets(parameters, self.scheme, set(parameters) - splittable(optimizers))

    def reduce_in_buckets(
        self, parameters: Sequence[Tensor], scheme: Scheme | None = None, whole: Container[Tensor] = ()
    ) -> None:
        """For parameters with whole weights, in order of use. Without a `scheme`, nothing of theirs is sharded."""
        if not self.reduces_in_backward:
            return
        buckets: list[Bucket] = []
        route, exact, places = self.reducer.route, self.masters.gradients, {}
        scheme = scheme or self.scheme.replicated()
        for buffer in lay_out_buckets(parameters, scheme, self.masters.narrowed, whole, self._loads):
            if buffer.cut == "whole":
                buckets.append(WholeBucket(buffer, route, exact, hooked=not self.splits_forward))
                continue
            buckets.append(bucket := SegmentBucket(buffer, route))
            if bucket.is_offloaded:
                self.masters.offload(buffer.layouts)
            weights = WholeWeights(buffer, bucket.slots, route.ranks)
            for slot in bucket.slots:
                slot.gather_gradient = gatherer(self.gather_gradient, slot.parameter)
                places[slot.parameter] = weights, slot
            self._split.update(buffer.layouts if buffer.layout.owner is None else ())
        self.gatherer.add({parameter: places[parameter] for parameter in parameters if parameter in places})
        self.masters.with_sharded_gradients.update(places)
        self.reducer.add(buckets)

    @override
    def unwrap(self, model: nn.Module, device: torch.device) -> None:
        parameters = list(model.parameters())
        for parameter in self.gatherer.remove(parameters):
            parameter.data = parameter.data.to(device, copy=True)
        if self.units is not None:
            self.units.unshard(model, device)
        self._split.difference_update(parameters)
        self.reducer.remove(parameters)
        places = Places(model)
        for parameter in filter(is_dtensor, list(model.parameters())):
            places.substitute(parameter, assemble(self, parameter, local(parameter).detach(), "release"))
        gone, hook_ids = set(model.modules()), self._hook_ids.pop(model)
        for module in gone:
            compat.remove_hooks(module, hook_ids)
        self.reducer.modules_with_buffers = [
            one for one in self.reducer.modules_with_buffers if one not in gone
        ]
        super().unwrap(model, device)

    @override
    def bind(self, optimizer: Optimizer) -> None:
        parameters = parameters_of(optimizer)
        # No rank of a tensor group has the whole of a split layer.
        if self.tensor_parallel is not None and any(map(self.tensor_parallel.splits, parameters)):
            require_elementwise(optimizer, "tensor_parallel")
        if self.units and expert_size(self.options) > 1 and self.units.holds_experts(parameters):
            require_elementwise(optimizer, "expert_parallel")
        unowned = self.units.owners.unowned(parameters) if self.units else []
        if is_elementwise(optimizer):
            self._split.update(unowned)
        elif not self._split.isdisjoint([*parameters, *unowned]):
            raise ShardwiseError(
                f"{type(optimizer).__name__} needs whole tensors, but '{self.name}' has already split their state "
                "for an elementwise optimizer. Pass all optimizers at once: prepare(model, first, second)."
            )
        elif self.units is not None:
            self.units.owners.assign(unowned)

    @override
    def adopt(self, parameters: Sequence[nn.Parameter]) -> None:
        super().adopt(parameters)
        self.reduce_in_buckets(parameters)

    @property
    @override
    def no_sync_is_free(self) -> bool:
        return not (self.scheme.preset.gradient or self.tensor_parallel or self.splits_forward)

    @override
    def backward_pass(self) -> AbstractContextManager[None]:
        return self.reducer.backward()

    @property
    @override
    def backward_is_collective(self) -> bool:
        return self.sync or bool(self.tensor_parallel or self.context_parallel or self.gatherer.units)

    @override
    def backward_failed(self) -> None:
        self.reducer.abandon()

    @override
    def before_own_collective(self) -> None:
        if self.units is not None:
            self.gatherer.order.meet()

    @override
    def finish_reduction(self, activity: str) -> None:
        self.reducer.flush(activity)

    @override
    def state_shard(self, parameter: Tensor) -> Shard | None:
        if self.units is not None and parameter in self.units.owners:
            return self.units.owners.state_shard(parameter)
        return self.shard(parameter)

    @override
    def replica(self, parameter: Tensor) -> tuple[Shard | None, Tensor | None]:
        if (place := self.gatherer.whole.get(parameter)) is None:
            return super().replica(parameter)
        return Shard(parameter.detach(), self._is_first_replica), place[0].take_history(place[1])

    @override
    def gradient(self, parameter: Tensor) -> Tensor | None:
        gradient = parameter.grad
        if type(gradient) is ShardedGradient:
            return gradient.pieces.reduced
        return None if gradient is None else local(gradient)

    def gather_gradient(self, parameter: Tensor) -> Gathered:
        """The whole gradient, for user code that reads or edits a sharded one."""
        with self.loss_scaled(is_backward=False):
            self.finish_reduction("reading a sharded gradient")
        values, shard = self.gradient(parameter), self.shard(parameter)

        def write_back(whole: Tensor) -> None:
            if shard is not None and values is not None:
                shard.merge(values, whole)

        return Gathered(assemble(self, parameter, values, "reading a sharded gradient"), write_back)

    @override
    def update(self, optimizer: Optimizer, step: Callable[[], object]) -> None:
        def step_on_what_is_shown() -> None:
            with sparse_gradients_for(optimizer):
                step()

        if not (self.scheme.preset.state or self.tensor_parallel or self.units):
            return step_on_what_is_shown()
        parameters = parameters_of(optimizer)
        buffers = self.gatherer.buffers_of(parameters)
        if self.tensor_parallel is not None:
            self.tensor_parallel.equalise_gradients(parameters, self)
        with self.gatherer.changing(buffers, KeyboardInterrupt):
            shards = self.gatherer.before_update(buffers)
            if self.units is not None:
                self.units.step(optimizer, step_on_what_is_shown)
            else:
                gradient_of = functools.partial(stored_gradient, self) if self.masters else self.gradient
                with ShardView(optimizer, self.shard, gradient_of, None if self.masters else shards):
                    step_on_what_is_shown()
            self._stepped = optimizer
            try:
                return self.publish(parameters)
            finally:
                self._stepped = None

    def leads_tensor_group(self, tensor: Tensor) -> bool:
        return self.tensor_parallel is None or self.tensor_parallel.is_primary(tensor)

    def tensor_parallel_layers(self, model: nn.Module) -> dict[nn.Module, Style]:
        return {} if self.tensor_parallel is None else self.tensor_parallel.choose(model)

    def split_layer(self, layer: nn.Module, style: Style) -> None:
        assert self.tensor_parallel is not None
        self.tensor_parallel.split(layer, style)

    def before_forward(self, batch: Any) -> None:
        """Where several ranks work on one batch."""
        self._same_batch.check(batch)
        if self.tensor_parallel is not None:
            self.tensor_parallel.share_randomness()

    @override
    def _weights(self, tensor: Tensor) -> Shard | None:
        if (place := self.gatherer.whole.get(tensor)) is not None:
            return place[0].shard(place[1])
        if self.units is not None and (access := self.units.accesses.get(tensor)) is not None:
            if access.shard.padded.dtype != access.shard.layout.sum_dtype:
                access.shard.follow_thaw()
            return access.shard.own
        primary = self._is_first_replica and self.leads_tensor_group(tensor)
        return (
            dtensor_shard(tensor, primary=primary) if is_dtensor(tensor) else Shard(tensor.detach(), primary)
        )

    @override
    def _distribute(self, parameters: Sequence[Tensor]) -> None:
        buffers, stepped = self.gatherer.buffers_of(parameters), self._stepped
        # torch's own optimizers move no weight, and pass over one without a gradient.
        if is_known := stepped is not None and is_torchs_own(stepped):
            buffers = [weights for weights in buffers if weights.has_gradients()]
        self.gatherer.gather_whole(
            buffers, overlap=stepped is not None and self._overlaps_gather, unmoved=is_known
        )
        if self.units is not None:
            self.units.forget_gathered(parameters)

    @property
    def _overlaps_gather(self) -> bool:
        return isinstance(self.options, ZeroOptions) and self.options.overlap_all_gather

    @functools.cached_property
    def _same_batch(self) -> SameBatch:
        return SameBatch(self.world.lockstep, self.data_rank)

    def _make_tensor_mesh(self) -> Any:
        from torch.distributed.device_mesh import DeviceMesh

        group = self.world.new_group(self.grid.groups("tensor"))
        return DeviceMesh.from_group(group, self.device.type, mesh_dim_names=(mesh_dim("tensor"),))


class Single(DataParallel):
    """One process, plain PyTorch."""

    options_class, preset = Options, "single"

    def __init__(self, name: str, options: Options, world: World) -> None:
        if world.size > 1:
            raise ShardwiseError(
                f"Engine '{name}' shares no gradients, so these {world.size} ranks would each train another "
                "model. Use engine 'ddp', or start one process."
            )
        super().__init__(name, options, world)


class ShardedOptimizer(DataParallel):
    options_class, preset = ZeroOptions, "oss"


class ShardedGradients(DataParallel):
    options_class, preset = ZeroOptions, "sharded_ddp"


class FullySharded(DataParallel):
    options_class, preset = FullyShardedOptions, "fsdp"
