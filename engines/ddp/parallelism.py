"""`ddp`: every rank holds everything, and gradients are averaged in buckets during backward."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from shardwise.engines import compat
from shardwise.engines.buckets.bucket import Route
from shardwise.engines.buckets.pool import BufferPool
from shardwise.engines.buckets.reducer import Reducer
from shardwise.engines.data.same_batch import SameBatch
from shardwise.engines.modules.replaced import Places
from shardwise.engines.options import Options
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.precision import DTYPES
from shardwise.engines.ranks.grid import Grid, mesh_dim
from shardwise.engines.ranks.world import World
from shardwise.engines.sharding.shards import Shard, dtensor_shard, is_dtensor, local
from shardwise.engines.tensor_parallel.layers import ComposableOptions, Style, TensorParallel
from shardwise.engines.training.update import (
    parameters_of,
    require_elementwise,
    sparse_gradients_for,
    stepping_on_shards,
)


class DataParallel(Parallelism):
    """Also the base of the sharding engines, for their buffers and the parameters that they leave whole."""

    options_class: ClassVar[type[Options]] = ComposableOptions
    #: Whether buckets travel during backward, not after it.
    overlaps = True

    def __init__(self, name: str, options: Options, world: World) -> None:
        super().__init__(name, options, world)
        wanted = options.tensor_parallel if isinstance(options, ComposableOptions) else None
        tensor_size = wanted.size if wanted else 1
        self.grid = Grid(
            world.size, world.rank, self.count_stages(max(world.size // tensor_size, 1)), tensor_size
        )
        self.data_rank, self.data_size = self.grid.index("data"), self.grid.size("data")
        self.tensor_parallel = (
            TensorParallel(wanted, self.grid, world) if wanted and tensor_size > 1 else None
        )
        self._modules_with_buffers: list[nn.Module] = []
        self._members: dict[nn.Module, list[nn.Parameter]] = {}
        self._hook_ids: dict[nn.Module, range] = {}

    @classmethod
    @override
    def keeps_whole_gradients(cls, options: Options, world_size: int) -> bool:
        wanted = options.tensor_parallel if isinstance(options, ComposableOptions) else None
        return not cls.splits_forward and (wanted is None or wanted.size == 1)

    @property
    @override
    def keeps_masters(self) -> bool:
        return True

    def count_stages(self, ranks: int) -> int:
        """Into how many pipeline stages `ranks` tensor groups are divided."""
        return 1

    @override
    def replica_groups(self) -> list[list[int]]:
        return self.grid.groups("data")

    @functools.cached_property
    def reducer(self) -> Reducer:
        dtype = DTYPES[self.options.reduce_dtype] if self.options.reduce_dtype else None
        pool = BufferPool(self.device, self.replicas.buffers_in_flight)
        route = Route(self.replicas, pool, dtype, self.masters.gradients, hooked=not self.splits_forward)
        lockstep = (
            self.world.lockstep_of(self.replica_groups()) if self.splits_forward else self.world.lockstep
        )
        reducer = Reducer(route, lockstep, bucket_mb=self.options.bucket_mb, overlap=self.overlaps)
        reducer.after_pass, reducer.report_failure = self._follow_first_replica, self.world.report_failure
        return reducer

    @override
    def check(self, model: nn.Module, earlier: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> None:
        if self.tensor_parallel_layers(model):
            for optimizer in optimizers:
                require_elementwise(optimizer, "tensor_parallel")

    @override
    def wrap(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self.reducer.remove(list(model.parameters()))  # adopted, if an optimizer came before its model
        first_hook = compat.next_hook_id()
        if self.tensor_parallel is not None:
            self.tensor_parallel.connect(self.make_tensor_mesh)
        self.spread(model, optimizers)
        if self.tensor_parallel is not None and not self.splits_forward:
            self.tensor_parallel.guard_entries(model, self.before_forward)
        self._members[model] = list(model.parameters())
        self._hook_ids[model] = range(first_hook, compat.next_hook_id())
        self._modules_with_buffers += [module for module in model.modules() if compat.own_buffers(module)]

    def spread(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        """Place the model's tensors and hand those to the reducer that it should reduce."""
        super().wrap(model, optimizers)
        for layer, style in self.tensor_parallel_layers(model).items():
            self.split_layer(layer, style)
        self.reducer.add(list(model.parameters()))

    @override
    def unwrap(self, model: nn.Module, device: torch.device) -> None:
        self.reducer.remove([*model.parameters(), *self._members.pop(model)])
        places = Places(model)
        for parameter in filter(is_dtensor, list(model.parameters())):
            places.substitute(parameter, self.assemble(parameter, local(parameter).detach(), "release"))
        gone, hook_ids = set(model.modules()), self._hook_ids.pop(model)
        for module in gone:
            compat.remove_hooks(module, hook_ids)
        self._modules_with_buffers = [module for module in self._modules_with_buffers if module not in gone]
        super().unwrap(model, device)

    @override
    def bind(self, optimizer: Optimizer) -> None:
        if self.tensor_parallel is not None and any(map(is_dtensor, parameters_of(optimizer))):
            require_elementwise(optimizer, "tensor_parallel")

    @override
    def adopt(self, parameters: Sequence[nn.Parameter]) -> None:
        super().adopt(parameters)
        self.reducer.add(parameters)

    @override
    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        try:
            with super().no_sync():
                self.reducer.sync = False
                yield
        finally:
            self.reducer.sync = self.sync

    @override
    def backward_pass(self) -> AbstractContextManager[None]:
        return self.reducer.backward()

    @property
    @override
    def backward_is_collective(self) -> bool:
        return self.sync or self.tensor_parallel is not None

    @override
    def backward_failed(self) -> None:
        self.reducer.abandon()

    @override
    def finish_reduction(self, activity: str) -> None:
        self.reducer.flush(activity)

    @override
    def weight_shard(self, tensor: Tensor) -> Shard | None:
        primary = self.data_rank == 0 and self.leads_tensor_group(tensor)
        return (
            dtensor_shard(tensor, primary=primary) if is_dtensor(tensor) else Shard(tensor.detach(), primary)
        )

    @override
    def gradient(self, parameter: Tensor) -> Tensor | None:
        return None if parameter.grad is None else local(parameter.grad)

    @override
    def update(self, optimizer: Optimizer, step: Callable[[], object]) -> None:
        if self.tensor_parallel is None:
            with sparse_gradients_for(optimizer):
                step()
            return
        self.tensor_parallel.equalise_gradients(parameters_of(optimizer), self)
        with stepping_on_shards(optimizer, self.shard, self.stored_gradient):
            step()
        self.publish(parameters_of(optimizer))

    def leads_tensor_group(self, tensor: Tensor) -> bool:
        return self.tensor_parallel is None or self.tensor_parallel.is_primary(tensor)

    def tensor_parallel_layers(self, model: nn.Module) -> dict[nn.Module, Style]:
        return {} if self.tensor_parallel is None else self.tensor_parallel.choose(model)

    def make_tensor_mesh(self) -> Any:
        from torch.distributed.device_mesh import DeviceMesh

        group = self.world.new_group(self.grid.groups("tensor"))
        return DeviceMesh.from_group(group, self.device.type, mesh_dim_names=(mesh_dim("tensor"),))

    def split_layer(self, layer: nn.Module, style: Style) -> None:
        assert self.tensor_parallel is not None
        self.tensor_parallel.split(layer, style)

    def before_forward(self, batch: Any) -> None:
        """Where several ranks work on one batch."""
        self._same_batch.check(batch)
        if self.tensor_parallel is not None:
            self.tensor_parallel.share_randomness()

    @functools.cached_property
    def _same_batch(self) -> SameBatch:
        return SameBatch(self.world.lockstep, self.data_rank)

    def _follow_first_replica(self) -> None:
        """Forward changes buffers, such as BatchNorm's, differently on each rank."""
        # A buffer that is no part of the state_dict is a constant or a cache, whose size may differ by rank.
        held = [buffer for module in self._modules_with_buffers for buffer in compat.saved_buffers(module)]
        self.replicas.broadcast_(sorted(held, key=lambda buffer: str(buffer.dtype)))
