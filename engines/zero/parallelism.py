"""`oss` and `sharded_ddp`: ZeRO stages 1 and 2.

Gradients are reduce-scattered during backward, each rank steps the optimizer on the segments that it owns,
and one all-gather for each bucket brings the new weights to all, in place.
"""

import functools
from collections.abc import Callable, Sequence
from typing import ClassVar, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from shardwise.engines import compat
from shardwise.engines.buckets.sharded_bucket import ShardedBucket
from shardwise.engines.data_parallel.options import ZeroOptions
from shardwise.engines.ddp.parallelism import DataParallel
from shardwise.engines.errors import ConfigError, ShardwiseError
from shardwise.engines.modules.checks import refuse_overlapping_parameters
from shardwise.engines.modules.placement import place
from shardwise.engines.options import Options
from shardwise.engines.ranks.world import World
from shardwise.engines.sharding.gradient import ShardedGradient
from shardwise.engines.sharding.shards import Shard
from shardwise.engines.training.update import is_elementwise, is_torchs_own, parameters_of, stepping_on_shards
from shardwise.engines.zero.arrivals import Arrivals


def avoids_packing(options: Options, *, on_gpu: bool) -> bool:
    """Whether large gradients get buckets of their own. Only the CPU transports send them unpacked."""
    return not (on_gpu or options.bucket_mb or options.reduce_dtype)


class ShardedOptimizer(DataParallel):
    """Stage 1. A rank keeps a buffer for all gradients, so `no_sync` is free."""

    options_class = ZeroOptions
    keeps_gradient_buffers: ClassVar[bool] = True

    def __init__(self, name: str, options: Options, world: World) -> None:
        super().__init__(name, options, world)
        self._whole: set[Tensor] = set()
        #: In the order of the models' parameters.
        self._bucket_of: dict[Tensor, ShardedBucket] = {}
        overlaps = isinstance(options, ZeroOptions) and options.overlap_all_gather
        self._arrivals = Arrivals() if overlaps else None
        self._may_overlap = False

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
        if self._arrivals and any(map(compat.is_compiled, model.modules())):
            raise ConfigError(
                "overlap_all_gather waits wherever Python uses a weight, and this model has compiled or scripted "
                "modules, which use them outside Python. Remove the option."
            )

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
        for parameter in filter(self.reducer.slots.__contains__, model.parameters()):
            self._bucket_of[parameter] = cast(ShardedBucket, self.reducer.slots[parameter].bucket)

    @override
    def unwrap(self, model: nn.Module, device: torch.device) -> None:
        self.settle()
        self._whole -= set(model.parameters())
        for parameter in model.parameters():
            parameter.data = parameter.data.to(device, copy=True)
        super().unwrap(model, device)
        kept = self.reducer.slots
        self._bucket_of = {
            p: one for p, one in self._bucket_of.items() if p in kept and kept[p].bucket is one
        }

    @override
    def bind(self, optimizer: Optimizer) -> None:
        if is_elementwise(optimizer):
            return
        for parameter in parameters_of(optimizer):
            if parameter not in self._whole and self._bucket_of.get(parameter) is not None:
                raise ShardwiseError(
                    f"{type(optimizer).__name__} needs whole tensors, but '{self.name}' has already split these "
                    "for an elementwise optimizer. Pass all optimizers at once: prepare(model, first, second)."
                )

    @override
    def finish_reduction(self, activity: str) -> None:
        self.settle()
        super().finish_reduction(activity)

    @override
    def settle(self) -> None:
        if self._arrivals is not None:
            self._arrivals.wait()

    @override
    def weight_shard(self, tensor: Tensor) -> Shard | None:
        self.settle()
        bucket = self._bucket_of.get(tensor)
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
        bucket = self._bucket_of.get(parameter)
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
        self._may_overlap = True
        try:
            self.publish([parameter for parameter in parameters if not idle or parameter.grad is not None])
        finally:
            self._may_overlap = False

    @override
    def publish(self, parameters: Sequence[Tensor]) -> None:
        arrivals = self._arrivals if self._may_overlap else None
        self.settle()
        super().publish(parameters)
        for bucket, finish in [(one, one.weights.start_gather()) for one in self._buckets(parameters)]:
            if arrivals is None or bucket.weights.has_aliases():
                finish()
            else:
                arrivals.expect([slot.parameter for slot in bucket.slots], finish)

    def _buckets(self, parameters: Sequence[Tensor]) -> list[ShardedBucket]:
        """In the order in which forward needs them, whatever the optimizer's groups are."""
        wanted = set(map(self._bucket_of.get, parameters))
        return [bucket for bucket in dict.fromkeys(self._bucket_of.values()) if bucket in wanted]


class ShardedGradients(ShardedOptimizer):
    """Stage 2. A gradient is freed as soon as it is on its way to its owner."""

    keeps_gradient_buffers = False
