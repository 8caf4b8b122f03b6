"""The settings of Catalyst 21, VISSL, ClassyVision and MMF, as an engine block.

`KEYS` and `CATALYST_ENGINES` say what an older setting means, for files and for the Catalyst 21 classes.
"""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from shardwise.configs.schema import annotation_of
from shardwise.configs.spelling import canonical_value, fold
from shardwise.engines.errors import ConfigError, suggest

Block = dict[str, Any]
Rule = Callable[[Any, str], Block]
ABSENT: Any = object()


def lookup(values: Any, path: str) -> Any:
    """The value at a dotted path in any letter case, or ABSENT."""
    for part in path.split("."):
        keys = [key for key in values if fold(key) == fold(part)] if isinstance(values, Mapping) else []
        if not keys:
            return ABSENT
        values = values[keys[-1]]  # an override in another case than the file's comes last
    return values


def _flag(value: Any, key: str) -> bool:
    flag = canonical_value(value, bool | None)
    if not isinstance(flag, bool | None):
        raise ConfigError(f"'{key}' takes true or false, not {value!r}.")
    return bool(flag)


def _mapping(value: Any, key: str) -> Block:
    if value is not None and not isinstance(value, Mapping):
        raise ConfigError(f"'{key}' takes a mapping, not {value!r}.")
    return {fold(name): entry for name, entry in (value or {}).items()}


def _choice(value: Any, key: str, choices: list[str]) -> str:
    for choice in choices:
        if fold(choice) == fold(value):
            return choice
    raise ConfigError(f"'{key}' cannot be {value!r}. {suggest(value, choices)}")


def _when(state: bool, **block: Any) -> Rule:
    return lambda value, key: dict(block) if _flag(value, key) is state else {}


def _named(word: str, **block: Any) -> Rule:
    return lambda value, key: dict(block) if fold(value) == word else {}


def _renamed(option: str) -> Rule:
    return lambda value, key: {} if value is None else {option: value}


def _no_effect(value: Any, key: str) -> Block:
    return {}


def _only(state: bool, reason: str) -> Rule:
    def rule(value: Any, key: str) -> Block:
        if _flag(value, key) is not state:
            raise ConfigError(f"'{key}' cannot be {value!r}: {reason}. Remove it.")
        return {}

    return rule


def _apex(value: Any, key: str) -> Block:
    arguments = _mapping(value, key)
    level = _choice(arguments.get("opt_level", "O1"), f"{key}.opt_level", ["O0", "O1", "O2", "O3"])
    if level == "O0" or not _flag(arguments.get("enabled", True), f"{key}.enabled"):
        return {"precision": "fp32"}
    # Attributed to this line, so that Python shows it once however often the file is read.
    warnings.warn(f"Apex {level} is replaced by native fp16 autocast with loss scaling.", stacklevel=1)
    scale = arguments.get("loss_scale")
    if fold(scale) in ("none", "dynamic"):
        return {"precision": "fp16"}
    return {"precision": "fp16", "scaler": {"init_scale": scale, "growth_interval": 2**31 - 1}}


def _amp(kind: Any, kind_key: str, arguments: Any, key: str) -> Block:
    native = _choice(kind, kind_key, ["apex", "pytorch"]) == "pytorch"
    return {"precision": "fp16"} if native else _apex(arguments, key)


def _vissl_amp(value: Any, key: str) -> Block:
    amp = _mapping(value, key)
    for name in amp:
        _choice(name, key, ["use_amp", "amp_type", "amp_args"])
    if not _flag(amp.get("use_amp"), f"{key}.USE_AMP"):
        return {}
    return _amp(amp.get("amp_type", "apex"), f"{key}.AMP_TYPE", amp.get("amp_args"), f"{key}.AMP_ARGS")


def _classy_amp(value: Any, key: str) -> Block:
    if value is None:
        return {}
    return _amp(_mapping(value, key).get("amp_type", "apex"), f"{key}.amp_type", value, key)


def _classy_sync_bn(value: Any, key: str) -> Block:
    return {"sync_bn": _choice(value, key, ["disabled", "pytorch", "apex"]) != "disabled"}


def _scaler_kwargs(value: Any, key: str) -> Block:
    scaler = _mapping(value, key)
    if not _flag(scaler.pop("enabled", True), f"{key}.enabled"):
        raise ConfigError(f"'{key}.enabled' cannot be false: fp16 always scales the loss. Use fp32 or bf16.")
    return {"scaler": scaler} if scaler else {}


def _bucket_elements(value: Any, key: str) -> Block:
    elements = canonical_value(value, float)
    if not isinstance(elements, int | float):
        raise ConfigError(f"'{key}' takes a number, not {value!r}.")
    return {"bucket_mb": elements * 4 / 2**20} if elements else {}


def _compute_dtype(value: Any, key: str) -> Block:
    return {} if value is None else {"precision": str(value)}


def _nested(table: Mapping[str, Rule]) -> Rule:
    return lambda value, key: _translated(_mapping(value, key), table, f"{key}.")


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


#: Keys of a whole file. A later row wins: VISSL's FSDP task may come with the zero optimizer.
KEYS: dict[str, Rule] = {
    # VISSL
    "MODEL.AMP_PARAMS": _vissl_amp,
    "MODEL.SYNC_BN_CONFIG.CONVERT_BN_TO_SYNC_BN": _when(True, sync_bn=True),
    "OPTIMIZER.name": _named("zero", name="oss"),  # ClassyVision too
    "TRAINER.TASK_NAME": _named("self_supervision_fsdp_task", name="fsdp"),
    # ClassyVision
    "amp_args": _classy_amp,
    "use_sharded_ddp": _when(True, name="sharded_ddp"),
    "batch_norm_sync_mode": _classy_sync_bn,
    "distributed.find_unused_parameters": _when(True, find_unused_parameters=True),
    # MMF
    "training.fp16": _when(True, precision="fp16"),
    "training.find_unused_parameters": _when(True, find_unused_parameters=True),
    "optimizer.enable_state_sharding": _when(True, name="oss"),
}

#: Arguments of torch's DDP and of fairscale's ShardedDataParallel and FullyShardedDataParallel.
_DDP_KWARGS: dict[str, Rule] = {
    "find_unused_parameters": _renamed("find_unused_parameters"),
    "bucket_cap_mb": lambda value, key: {"bucket_mb": value} if value else {},
    "reduce_buffer_size": _bucket_elements,
    "reduce_fp16": _when(True, reduce_dtype="fp16"),
    "fp32_reduce_scatter": _when(True, reduce_dtype="fp32"),
    "reshard_after_forward": _when(False, sharding="grad_op"),
    "mixed_precision": _when(True, precision="fp16"),
    "compute_dtype": _compute_dtype,
    "move_params_to_cpu": _when(True, cpu_offload=True),
    "cpu_offload": _when(True, cpu_offload=True),
    "broadcast_buffers": _only(True, "buffers always follow rank 0"),
    "sync_models_at_startup": _only(True, "every rank always starts from rank 0's weights"),
    # These tuned an implementation, and never changed the weights.
    **dict.fromkeys(("auto_refresh_trainable", "warn_on_trainable_params_changed", "verbose"), _no_effect),
    **dict.fromkeys(("flatten_parameters", "move_grads_to_cpu", "clear_autocast_cache"), _no_effect),
    **dict.fromkeys(("gradient_as_bucket_view", "static_graph", "device_ids", "output_device"), _no_effect),
    "delay_allreduce": _no_effect,
}

#: Arguments of fairscale's Pipe.
_PIPE_KWARGS: dict[str, Rule] = {
    "balance": _renamed("balance"),
    "chunks": _renamed("chunks"),
    "checkpoint": _renamed("checkpoint"),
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
    "device": _renamed("device"),
    "sync_bn": _renamed("sync_bn"),
    "apex_kwargs": _apex,
    "ddp_kwargs": _nested(_DDP_KWARGS),
    "pipe_kwargs": _nested(_PIPE_KWARGS),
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
    implied = CATALYST_ENGINES[_choice(str(target).rpartition(".")[2], "_target_", list(CATALYST_ENGINES))]
    table = {key: _renamed(key) for key in ("name", "precision")} | _CATALYST_ARGUMENTS
    return _translated(implied | _mapping(arguments, "engine"), table, "")


def _roots(values: Any) -> list[Any]:
    return [values, lookup(values, "config")]


def has_old_keys(values: Mapping[Any, Any]) -> bool:
    return any(lookup(root, path) is not ABSENT for root in _roots(values) for path in KEYS)


def from_old_keys(values: Mapping[Any, Any]) -> Block:
    """The block for a VISSL, ClassyVision or MMF file. All three ran DDP unless told otherwise."""
    block: Block = {"name": "ddp"}
    for root in _roots(values):
        for path, rule in KEYS.items():
            if (value := lookup(root, path)) is not ABSENT:
                block |= rule(value, path)
    return block
