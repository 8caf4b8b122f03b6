"""The engine classes of Catalyst 21 and their arguments, as an engine block.

`_target_`, short or dotted, selects the engine. `AMP` or `APEX` in its name means fp16.

- `single`: `DeviceEngine`, `AMPEngine`, `APEXEngine`.
- `ddp`: `DataParallelEngine`, `DataParallelAMPEngine`, `DataParallelAPEXEngine`, `DistributedDataParallelEngine`,
  `DistributedDataParallelAMPEngine`, `DistributedDataParallelAPEXEngine`.
- `sharded_ddp`: `SharedDataParallelFairScaleEngine`, `SharedDataParallelFairScaleAMPEngine`.
- `fsdp`: `FullySharedDataParallelFairScaleEngine`.
- `pipeline`: `PipelineParallelFairScaleEngine`.
- `ShardwiseEngine` has a `name`.

`sync_bn` and `device` stay, `scaler_kwargs` is `scaler`, `apex_kwargs` are read as VISSL's, and `ddp_kwargs` are
fairscale's arguments. `pipe_kwargs.balance`, `chunks` and `checkpoint` are the pipeline's options, `devices` has no
effect, and `deferred_batch_norm: true` is refused. Our own options may stand among these. Arguments that say where
ranks run, such as `world_size`, are no part of the block.
"""

from collections.abc import Mapping
from typing import Any

from shardwise.configs import fairscale
from shardwise.configs.rules import Block, Rule, apex, choice, flag, mapping, renamed
from shardwise.configs.schema import annotation_of
from shardwise.engines.errors import ConfigError, suggest


def _no_effect(value: Any, key: str) -> Block:
    return {}


def _only(state: bool | None, reason: str) -> Rule:
    def rule(value: Any, key: str) -> Block:
        if (value if state is None else flag(value, key)) is not state:
            raise ConfigError(f"'{key}' cannot be {value!r}: {reason}. Remove it.")
        return {}

    return rule


def _scaler_kwargs(value: Any, key: str) -> Block:
    scaler = mapping(value, key)
    if not flag(scaler.pop("enabled", True), f"{key}.enabled"):
        raise ConfigError(f"'{key}.enabled' cannot be false: fp16 always scales the loss. Use fp32 or bf16.")
    return {"scaler": scaler} if scaler else {}


def _nested(table: Mapping[str, Rule]) -> Rule:
    return lambda value, key: _translated(mapping(value, key), table, f"{key}.")


def _translated(values: Block, table: Mapping[str, Rule], prefix: str) -> Block:
    """Apply the table in its order. Our own options may stand among the old ones, and win."""
    block: Block = {}
    for key, rule in table.items():
        if key in values:
            block |= rule(values[key], prefix + key)
    for key in values:
        if key in table:
            continue
        if annotation_of(key) is None:
            raise ConfigError(f"Unknown argument '{prefix}{key}'. {suggest(key, table)}")
        block[key] = values[key]
    return block


DDP_KWARGS: dict[str, Rule] = {
    **fairscale.RULES,
    **dict.fromkeys(fairscale.WITHOUT_EFFECT, _no_effect),
    **{key: _only(value, fairscale.WITHOUT_EFFECT[key]) for key, value in fairscale.CHANGED_WEIGHTS.items()},
}

#: Arguments of fairscale's Pipe.
PIPE_KWARGS: dict[str, Rule] = {
    "balance": renamed("balance"),
    "chunks": renamed("chunks"),
    "checkpoint": renamed("checkpoint"),
    "devices": _no_effect,
    "deferred_batch_norm": _only(False, "BatchNorm is updated once per microbatch"),
}

#: Catalyst's arguments that say where ranks run. They belong to the host, not to the engine block.
LAUNCH_ARGUMENTS = (
    "address",
    "port",
    "world_size",
    "workers_dist_rank",
    "num_node_workers",
    "process_group_kwargs",
)

_CATALYST_ARGUMENTS: dict[str, Rule] = {
    **dict.fromkeys(LAUNCH_ARGUMENTS, _no_effect),
    "device": renamed("device"),
    "sync_bn": renamed("sync_bn"),
    "apex_kwargs": apex,
    "ddp_kwargs": _nested(DDP_KWARGS),
    "pipe_kwargs": _nested(PIPE_KWARGS),
    "scaler_kwargs": _scaler_kwargs,
}

#: Each `_target_`, as the arguments that its name implies.
CATALYST_ENGINES: dict[str, Block] = {
    "ShardwiseEngine": {"name": "sharded_ddp"},
    "DeviceEngine": {"name": "single"},
    "AMPEngine": {"name": "single", "precision": "fp16"},
    "APEXEngine": {"name": "single", "apex_kwargs": None},
    "DataParallelEngine": {"name": "ddp"},
    "DataParallelAMPEngine": {"name": "ddp", "precision": "fp16"},
    "DataParallelAPEXEngine": {"name": "ddp", "apex_kwargs": None},
    "DistributedDataParallelEngine": {"name": "ddp"},
    "DistributedDataParallelAMPEngine": {"name": "ddp", "precision": "fp16"},
    "DistributedDataParallelAPEXEngine": {"name": "ddp", "apex_kwargs": None},
    "SharedDataParallelFairScaleEngine": {"name": "sharded_ddp"},
    "SharedDataParallelFairScaleAMPEngine": {"name": "sharded_ddp", "precision": "fp16"},
    "FullySharedDataParallelFairScaleEngine": {"name": "fsdp"},
    "PipelineParallelFairScaleEngine": {"name": "pipeline"},
}


def from_catalyst(target: str, arguments: Mapping[str, Any]) -> Block:
    """The block for a Catalyst engine class, given by its short or dotted name. Nothing is imported."""
    implied = CATALYST_ENGINES[choice(str(target).rpartition(".")[2], "_target_", list(CATALYST_ENGINES))]
    table = {key: renamed(key) for key in ("name", "precision")} | _CATALYST_ARGUMENTS
    return _translated(implied | mapping(arguments, "engine"), table, "")
