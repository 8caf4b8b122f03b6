"""`ddp`: every rank holds everything, and gradients are averaged in buckets during backward."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

import torch
from torch import nn
from torch.optim import Optimizer
from typing_extensions import override

from shardwise.engines import compat
from shardwise.engines.buckets.bucket import Route
from shardwise.engines.buckets.pool import BufferPool
from shardwise.engines.buckets.reducer import Reducer
from shardwise.engines.options import Options
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.precision import DTYPES
from shardwise.engines.update import sparse_gradients_for
from shardwise.engines.world import World


class DataParallel(Parallelism):
    """Also the base of the sharding engines, for their buffers and the parameters that they leave whole."""

    #: Whether buckets travel during backward, not after it.
    overlaps = True

    def __init__(self, name: str, options: Options, world: World) -> None:
        super().__init__(name, options, world)
        self._modules_with_buffers: list[nn.Module] = []

    @functools.cached_property
    def reducer(self) -> Reducer:
        dtype = DTYPES[self.options.reduce_dtype] if self.options.reduce_dtype else None
        route = Route(self.replicas, BufferPool(self.device, self.replicas.buffers_in_flight), dtype)
        reducer = Reducer(route, self.world.lockstep, bucket_mb=self.options.bucket_mb, overlap=self.overlaps)
        reducer.after_pass = self._follow_first_replica
        return reducer

    @override
    def wrap(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self.reducer.remove(list(model.parameters()))  # adopted, if an optimizer came before its model
        self.spread(model, optimizers)
        self._modules_with_buffers += [module for module in model.modules() if compat.own_buffers(module)]

    def spread(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        """Place the model's tensors and hand those to the reducer that it should reduce."""
        super().wrap(model, optimizers)
        self.reducer.add(list(model.parameters()))

    @override
    def unwrap(self, model: nn.Module, device: torch.device) -> None:
        self.reducer.remove(list(model.parameters()))
        gone = set(model.modules())
        self._modules_with_buffers = [module for module in self._modules_with_buffers if module not in gone]
        super().unwrap(model, device)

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

    @override
    def finish_reduction(self, activity: str) -> None:
        self.reducer.flush(activity)

    @override
    def update(self, optimizer: Optimizer, step: Callable[[], object]) -> None:
        with sparse_gradients_for(optimizer):
            step()

    def _follow_first_replica(self) -> None:
        """Forward changes buffers, such as BatchNorm's, differently on each rank."""
        # A buffer that is no part of the state_dict is a constant or a cache, whose size may differ by rank.
        held = [buffer for module in self._modules_with_buffers for buffer in compat.saved_buffers(module)]
        self.replicas.broadcast_(sorted(held, key=lambda buffer: str(buffer.dtype)))
