"""The options of the sharding presets."""

import dataclasses
from collections.abc import Callable
from typing import Literal

import torch
from torch import nn

from shardwise.engines.errors import ConfigError
from shardwise.engines.expert_parallel.plan import ExpertParallelOptions
from shardwise.engines.options import Checked, ModuleClasses, Options, option
from shardwise.engines.precision import DTYPES
from shardwise.engines.ranks.grid import Grid
from shardwise.engines.tensor_parallel.layers import ComposableOptions
from shardwise.engines.tensor_parallel.plan import Style, choose_layers


@dataclasses.dataclass(kw_only=True)
class ContextParallelOptions(Checked):
    size: int = option(1, "The ranks that get one batch, and each compute a slice of its sequences.", above=0)


@dataclasses.dataclass(kw_only=True)
class SplitOptions(Options):
    """The further ways in which ddp, oss, sharded_ddp and fsdp can divide their ranks."""

    context_parallel: ContextParallelOptions | None = option(None, "Split each sequence over ranks.")
    expert_parallel: ExpertParallelOptions | None = option(None, "Spread a mixture's experts over ranks.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if expert_size(self) > 1 and tensor_size(self) > 1:
            raise ConfigError("expert_parallel does not compose with tensor_parallel. Remove one of them.")
        if context_size(self) > 1 and (self.compile or tensor_size(self) > 1):
            other = "compile" if self.compile else "tensor_parallel"
            raise ConfigError(f"context_parallel does not compose with {other}. Remove one of them.")


def tensor_size(options: Options) -> int:
    wanted = options.tensor_parallel if isinstance(options, ComposableOptions) else None
    return wanted.size if wanted else 1


def context_size(options: Options) -> int:
    wanted = options.context_parallel if isinstance(options, SplitOptions) else None
    return wanted.size if wanted else 1


def expert_size(options: Options) -> int:
    wanted = options.expert_parallel if isinstance(options, SplitOptions) else None
    return wanted.size if wanted else 1


def grid_of(options: Options, world_size: int, rank: int = 0, stages: int = 1) -> Grid:
    """Refuses sizes that do not divide the ranks."""
    return Grid(world_size, rank, stages, tensor_size(options), context_size(options), expert_size(options))


def split_layers(model: nn.Module, options: Options) -> dict[nn.Module, Style]:
    """Those that `tensor_parallel` splits."""
    wanted = options.tensor_parallel if isinstance(options, ComposableOptions) else None
    return choose_layers(model, wanted.plan, wanted.size) if wanted and wanted.size > 1 else {}


@dataclasses.dataclass(kw_only=True)
class ReplicatedOptions(SplitOptions, ComposableOptions):
    """Those of ddp."""


@dataclasses.dataclass(kw_only=True)
class OffloadOptions(Options):
    cpu_offload: bool = option(
        False,
        "Keep optimizer state, master weights and reduced gradients in the host's memory, and update there. "
        "Under fsdp the shards of the weights too.",
    )


@dataclasses.dataclass(kw_only=True)
class ZeroOptions(OffloadOptions, SplitOptions):
    overlap_all_gather: bool = option(
        False,
        "Let the new weights travel during the next forward. Each use of a weight waits for its bucket.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.overlap_all_gather and self.compile:
            raise ConfigError(
                "overlap_all_gather waits wherever Python uses a weight, and compiled code uses them outside "
                "Python. Remove it or compile."
            )


@dataclasses.dataclass(kw_only=True)
class WrapOptions(Options):
    """Which modules become units, whose parameters are gathered and freed together."""

    wrap: ModuleClasses | Callable[[nn.Module], bool] | None = option(
        None, "Modules of these classes become units. The repeated blocks if null."
    )
    min_num_params: int | None = option(
        None, "A module becomes a unit once it holds this many parameters outside other units.", above=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.wrap is not None and self.min_num_params is not None:
            raise ConfigError("Options 'wrap' and 'min_num_params' both choose the units. Give only one.")


@dataclasses.dataclass(kw_only=True)
class FullyShardedOptions(WrapOptions, OffloadOptions, ReplicatedOptions):
    sharding: Literal["full", "grad_op", "none", "hybrid"] = option(
        "full",
        "full frees a unit after forward, grad_op keeps it until backward, none replicates everything, "
        "and hybrid is full within groups of shard_size ranks.",
    )
    shard_size: int | None = option(
        None, "Ranks in a group under hybrid sharding. The ranks of one node if null.", above=0
    )
    forward_prefetch: bool = option(False, "Gather one more unit ahead in forward.")
    backward_prefetch: bool = option(True, "Gather the next unit before this one runs backward.")
    gradient_divide_factor: float | None = option(
        None, "Divide the sum of the ranks' gradients by this. Their number if null.", above=0
    )
    param_dtype: Literal["bf16", "fp16"] | None = option(
        None, "Gather parameters in this dtype, which must equal precision. Their own if null."
    )

    @property
    def wire_dtype(self) -> torch.dtype | None:
        """What a unit's gradients travel in, if not in the dtype of forward."""
        if self.reduce_dtype:
            return DTYPES[self.reduce_dtype]
        return torch.float32 if self.param_dtype and not self.master_weights else None

    def shown_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype that a sharded parameter has for the user, if it arrives in `dtype`."""
        return DTYPES[self.precision] if self.master_weights and dtype in DTYPES.values() else dtype

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shard_size is not None and self.sharding != "hybrid":
            raise ConfigError("Option 'shard_size' needs sharding='hybrid'. Set that or remove it.")
        if self.param_dtype not in (None, self.precision):
            raise ConfigError(
                f"param_dtype='{self.param_dtype}' needs precision='{self.param_dtype}', "
                f"not '{self.precision}'. Make them equal or remove param_dtype."
            )
        if self.cpu_offload and self.sharding == "none":
            raise ConfigError("cpu_offload moves shards, and sharding='none' has none. Remove one of them.")
