"""The sharded engines that Catalyst 22 dropped, by their old names, arguments and methods.

`SharedDataParallelFairScaleEngine` is `sharded_ddp`, and `SharedDataParallelFairScaleAMPEngine` the same in fp16.
`FullySharedDataParallelFairScaleEngine` is `fsdp`. `PipelineParallelFairScaleEngine` is `pipeline`, by default with one
rank for each entry of `balance`. Arguments after `address` and `port` are keywords.

They keep `zero_grad`, `backward_loss` and `optimizer_step`, each with `(loss, model, optimizer)`, and `autocast`,
`sync_device`, `rank`, `world_size` and `is_master_process`. A `DistributedSampler` may stay, but is not needed.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.configs.catalyst21 import LAUNCH_ARGUMENTS, from_catalyst
from shardwise.engines.hosting import to_device
from shardwise.engines.launch import running_as_rank
from shardwise.plugins.catalyst.engine import ShardwiseEngine


class _Catalyst21Engine(ShardwiseEngine):
    """Takes `sync_bn`, `ddp_kwargs`, `scaler_kwargs` and the arguments of `ShardwiseEngine`."""

    #: The row of the table that translates the arguments. A subclass of the user's inherits it.
    _target: ClassVar[str]

    def __init__(self, address: str | None = None, port: int | str | None = None, **arguments: Any) -> None:
        ranks = {key: arguments[key] for key in LAUNCH_ARGUMENTS if key in arguments}
        super().__init__(address=address, port=port, **ranks, **from_catalyst(self._target, arguments))

    @property
    def rank(self) -> int:
        return self.process_index

    @property
    def world_size(self) -> int:
        return self.num_processes

    @property
    def is_master_process(self) -> bool:
        return self.is_main_process

    def sync_device(self, tensor_or_module: Any) -> Any:
        return to_device(tensor_or_module, self.device)

    def zero_grad(self, loss: Tensor | None, model: nn.Module | None, optimizer: Optimizer) -> None:
        self.core.zero_grad(optimizer)

    def backward_loss(self, loss: Tensor, model: nn.Module | None, optimizer: Optimizer | None) -> None:
        self.backward(loss)

    def optimizer_step(self, loss: Tensor | None, model: nn.Module | None, optimizer: Optimizer) -> None:
        self.core.step(optimizer)


class SharedDataParallelFairScaleEngine(_Catalyst21Engine):
    """`sharded_ddp`."""

    _target = "SharedDataParallelFairScaleEngine"


class SharedDataParallelFairScaleAMPEngine(_Catalyst21Engine):
    """`sharded_ddp` in fp16."""

    _target = "SharedDataParallelFairScaleAMPEngine"


class FullySharedDataParallelFairScaleEngine(_Catalyst21Engine):
    """`fsdp`."""

    _target = "FullySharedDataParallelFairScaleEngine"


class PipelineParallelFairScaleEngine(_Catalyst21Engine):
    """`pipeline`, set up by `pipe_kwargs`. By default it starts one rank for each entry of `balance`."""

    _target = "PipelineParallelFairScaleEngine"

    def __init__(self, pipe_kwargs: Mapping[str, Any] | None = None, **arguments: Any) -> None:
        super().__init__(pipe_kwargs=pipe_kwargs, **arguments)
        if self._world_size is None and self._num_node_workers is None and not running_as_rank():
            self._world_size = getattr(self.core.options, "given_parts", None)
