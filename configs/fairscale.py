"""The arguments of torch's DDP and of fairscale's wrappers, as every host and older file passed them on.

- `bucket_cap_mb`, and `reduce_buffer_size` in 4-byte elements, are `bucket_mb`. `find_unused_parameters` stays.
- `reduce_fp16` and `fp32_reduce_scatter` are `reduce_dtype`. `mixed_precision` and `compute_dtype` are `precision`.
- `reshard_after_forward: false` is `sharding: grad_op`. `move_params_to_cpu` and `cpu_offload` are `cpu_offload`.
- These never changed the weights, and have no effect: `auto_refresh_trainable`, `warn_on_trainable_params_changed`,
  `verbose`, `flatten_parameters`, `move_grads_to_cpu`, `clear_autocast_cache`, `gradient_as_bucket_view`,
  `static_graph`, `device_ids`, `output_device`, `delay_allreduce`, `state_dict_to_cpu`.
- These did, and a config is refused with the reason: `broadcast_buffers: false`, `sync_models_at_startup: false`,
  `ddp_comm_hook`, `ddp_comm_state`, `ddp_comm_wrapper`, `model_averaging_period`.
"""

from typing import Any

from shardwise.configs.rules import Block, Rule, number, renamed, when
from shardwise.configs.spelling import canonical_value
from shardwise.engines.options import DtypeName


def _bucket(mib_each: float) -> Rule:
    return lambda value, key: (
        {"bucket_mb": number(value, key) * mib_each} if value and number(value, key) > 0 else {}
    )


def _compute_dtype(value: Any, key: str) -> Block:
    return {} if value is None else {"precision": canonical_value(str(value), DtypeName)}


#: A later row wins.
RULES: dict[str, Rule] = {
    "find_unused_parameters": renamed("find_unused_parameters"),
    "bucket_cap_mb": _bucket(1),
    "reduce_buffer_size": _bucket(4 / 2**20),
    "reduce_fp16": when(True, reduce_dtype="fp16"),
    "fp32_reduce_scatter": when(True, reduce_dtype="fp32"),
    "reshard_after_forward": when(False, sharding="grad_op"),
    "mixed_precision": when(True, precision="fp16"),
    "compute_dtype": _compute_dtype,
    "move_params_to_cpu": when(True, cpu_offload=True),
    "cpu_offload": when(True, cpu_offload=True),
}

#: Each argument that changes nothing now, and why.
WITHOUT_EFFECT: dict[str, str] = {
    "flatten_parameters": "parameters keep their shapes",
    "move_grads_to_cpu": "gradients go where cpu_offload puts their shards",
    "state_dict_to_cpu": "checkpoints are always gathered on the CPU",
    "clear_autocast_cache": "autocast's cache ends with each forward",
    "auto_refresh_trainable": "changes of requires_grad are always followed",
    "warn_on_trainable_params_changed": "changes of requires_grad are always followed",
    "verbose": "the engine prints nothing",
    "gradient_as_bucket_view": "the engine lays out its own buckets",
    "delay_allreduce": "the engine lays out its own buckets",
    "static_graph": "the engine does not record the graph",
    "device_ids": "each rank has one device",
    "output_device": "each rank has one device",
    "broadcast_buffers": "buffers always follow rank 0",
    "sync_models_at_startup": "every rank always starts from rank 0's weights",
    **dict.fromkeys(
        ("ddp_comm_state", "ddp_comm_hook", "ddp_comm_wrapper"),
        "the engine reduces gradients itself; see its option reduce_dtype",
    ),
    "model_averaging_period": "gradients are averaged at every step",
}

#: Those of `WITHOUT_EFFECT` that did change the weights, with the one value at which they did not.
CHANGED_WEIGHTS: dict[str, bool | None] = {
    "broadcast_buffers": True,
    "sync_models_at_startup": True,
    **dict.fromkeys(("ddp_comm_state", "ddp_comm_hook", "ddp_comm_wrapper", "model_averaging_period")),
}
