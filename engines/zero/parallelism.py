"""`oss` and `sharded_ddp`: ZeRO stages 1 and 2.

Gradients are reduce-scattered during backward, each rank steps the optimizer on the segments that it owns,
and one all-gather for each bucket brings the new weights to all, in place.
"""

import functools
from collections.abc import Callable, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from shardwise.engines.buckets.sharded_bucket import ShardedBucket
from shardwise.engines.ddp.parallelism import DataParallel
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.modules.checks import refuse_overlapping_parameters
from shardwise.engines.modules.placement import place
from shardwise.engines.options import Options
from shardwise.engines.ranks.world import World
from shardwise.engines.sharding.gradient import ShardedGradient
from shardwise.engines.sharding.shards import Shard
from shardwise.engines.training.update import is_elementwise, is_torchs_own, parameters_of, stepping_on_shards


def avoids_packing(options: Options, *, on_gpu: bool) -> bool:
    """Whether large gradients get buckets of their own. Only the CPU transports send them unpacked."""
    return not (on_gpu or options.bucket_mb or options.reduce_dtype)


class ShardedOptimizer(DataParallel):
    """Stage 1. A rank keeps a buffer for all gradients, so `no_sync` is free."""

    options_class = Options
    keeps_gradient_buffers: ClassVar[bool] = True

    def __init__(self, name: str, options: Options, world: World) -> None:
        super().__init__(name, options, world)
        self._whole: set[Tensor] = set()

    @classmethod
    @override
    def keeps_whole_gradients(cls, options: Options, world_size: int) -> bool:
        return False

    @property
    @override
    def no_sync_is_free(self) -> bool:
        return self.keeps_gradient_buffers

    @override
    def check(self, model: nn.Module, earlier: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> None:
        super().check(model, earlier, optimizers)
        refuse_overlapping_parameters(model, self.name)

    @override
    def spread(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        place(model, self.world)
        self.masters.narrow(model)
        # Whole tensors suit every optimizer, so they are the choice for a parameter that has none yet.
        split = {p for optimizer in optimizers if is_elementwise(optimizer) for p in parameters_of(optimizer)}
        split -= {
            p for optimizer in optimizers if not is_elementwise(optimizer) for p in parameters_of(optimizer)
        }
        self._whole |= set(model.parameters()) - split
        make_bucket = functools.partial(
            ShardedBucket, resident=self.keeps_gradient_buffers, gather_gradient=self.gather_gradient
        )
        alone = avoids_packing(self.options, on_gpu=self.device.type != "cpu")
        self.reducer.add(list(model.parameters()), make_bucket, self._whole, avoid_packing=alone)

    @override
    def unwrap(self, model: nn.Module, device: torch.device) -> None:
        self._whole -= set(model.parameters())
        for parameter in model.parameters():
            parameter.data = parameter.data.to(device, copy=True)
        super().unwrap(model, device)

    @override
    def bind(self, optimizer: Optimizer) -> None:
        if is_elementwise(optimizer):
            return
        for parameter in parameters_of(optimizer):
            if parameter not in self._whole and self._bucket(parameter) is not None:
                raise ShardwiseError(
                    f"{type(optimizer).__name__} needs whole tensors, but '{self.name}' has already split these "
                    "for an elementwise optimizer. Pass all optimizers at once: prepare(model, first, second)."
                )

    @override
    def weight_shard(self, tensor: Tensor) -> Shard | None:
        bucket = self._bucket(tensor)
        return (
            super().weight_shard(tensor)
            if bucket is None
            else bucket.weights.shard(self.reducer.slots[tensor])
        )

    @override
    def replica(self, parameter: Tensor) -> Shard | None:
        return super().weight_shard(parameter)

    @override
    def take_history(self, parameter: Tensor) -> Tensor | None:
        bucket = self._bucket(parameter)
        return None if bucket is None else bucket.weights.take_history(self.reducer.slots[parameter])

    @override
    def gradient(self, parameter: Tensor) -> Tensor | None:
        gradient = parameter.grad
        return gradient.pieces.reduced if isinstance(gradient, ShardedGradient) else gradient

    @override
    def update(self, optimizer: Optimizer, step: Callable[[], object]) -> None:
        parameters = parameters_of(optimizer)
        for bucket in self._buckets(parameters):
            bucket.weights.extend_history()
        with stepping_on_shards(optimizer, self.shard, self.stored_gradient):
            super().update(optimizer, step)
        idle = is_torchs_own(optimizer)  # which leave a parameter without a gradient alone
        self.publish([parameter for parameter in parameters if not idle or parameter.grad is not None])

    @override
    def publish(self, parameters: Sequence[Tensor]) -> None:
        super().publish(parameters)
        for finish in [bucket.weights.start_gather() for bucket in self._buckets(parameters)]:
            finish()

    def _buckets(self, parameters: Sequence[Tensor]) -> list[ShardedBucket]:
        return list(filter(None, dict.fromkeys(map(self._bucket, parameters))))

    def _bucket(self, tensor: Tensor) -> ShardedBucket | None:
        slot = self.reducer.slots.get(tensor)
        return slot.bucket if slot is not None and isinstance(slot.bucket, ShardedBucket) else None


class ShardedGradients(ShardedOptimizer):
    """Stage 2. A gradient is freed as soon as it is on its way to its owner."""

    keeps_gradient_buffers = False
