"""DeepSpeed's JSON file, as an engine block.

- `zero_optimization.stage` 0, 1, 2 and 3 are `ddp`, `oss`, `sharded_ddp` and `fsdp`.
- `bf16.enabled` and `fp16.enabled` are `precision` with `master_weights`. With `*_master_weights_and_grads`, and as
  `torch_autocast` or `amp`, they are `precision` alone.
- `fp16.initial_scale_power` and `loss_scale_window` are `scaler.init_scale` and `scaler.growth_interval`. An
  `fp16.loss_scale` above 0 never grows, but still backs off after an overflow.
- `offload_optimizer` is `cpu_offload` at stages 1 to 3, and `offload_param` at stage 3, where either moves both.
  NVMe gets a warning.
- `reduce_bucket_size` is `bucket_mb`. It counts elements, of 2 bytes with master weights and otherwise of 4.
- `communication_data_type` is `reduce_dtype`, `ignore_unused_parameters` is `find_unused_parameters`, and
  `mics_shard_size` is `sharding: hybrid` with `shard_size`.
- `gradient_clipping` is `clip_norm`. 0 and `"auto"` leave clipping to the program.
- `bf16.check_grad_overflow`, true if absent, is `skip_nonfinite` at every stage.
- `optimizer` is what the program's must be, and what `shardwise train` builds if its config has none. `Adam` is torch's
  `AdamW` unless `adam_w_mode` is false, and its weight decay is 0 unless given. `"auto"` matches any value.
- `scheduler` may be `WarmupLR`, `WarmupDecayLR` or `WarmupCosineLR`. The step follows it, and the optimizer's
  checkpoint holds its place. It replaces Trainer's schedule, and `"auto"` is then what Trainer's arguments say.
- Any other `"auto"` is our default. For `enabled` that is fp32, with a warning, until `engine.precision` is given.
  An `"auto"` stage needs `engine.name`.

Keys for logging and profiling are ignored. Batch sizes, and any other key that is switched on, get a warning.
"""

from collections.abc import Mapping
from typing import Any

from shardwise.configs.rules import (
    ABSENT,
    BATCHES,
    NO_EFFECT,
    Block,
    Section,
    apex,
    choice,
    fixed_scale,
    flag,
    lookup,
    mapping,
    number,
)
from shardwise.configs.spelling import canonical_value, fold
from shardwise.engines.errors import ConfigError
from shardwise.engines.options import DtypeName

_STAGES = ("ddp", "oss", "sharded_ddp", "fsdp")
_QUANTIZED = "Nothing is quantized. reduce_dtype=bf16 or master_weights halves the traffic."
_WHOLE_SAVES = "engine.save, engine.full_state_dict and save_pretrained work under every engine."

#: Top-level keys that are not translated, and what to do. None for those that only concern reports.
TOP_LEVEL: dict[str, str | None] = {
    **dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu"), BATCHES),
    **dict.fromkeys(("gradient_accumulation_steps", "dataloader_drop_last"), BATCHES),
    "activation_checkpointing": "To recompute the repeated blocks, set engine.activation_checkpointing=true.",
    "tensor_parallel": "Set engine.tensor_parallel.size, under ddp or fsdp.",
    "pipeline": "Use engine 'pipeline', with its own options.",
    "compile": "Set engine.compile=true.",
    "checkpoint": _WHOLE_SAVES,
    "data_types": "To sum gradients in fp32, set engine.reduce_dtype=fp32.",
    **dict.fromkeys(("prescale_gradients", "gradient_predivide_factor", "sparse_gradients"), NO_EFFECT),
    **dict.fromkeys(("disable_allgather", "graph_harvesting", "aio"), NO_EFFECT),
    **dict.fromkeys(("zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer")),
    **dict.fromkeys(("steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state", "timers")),
    **dict.fromkeys(("flops_profiler", "comms_logger", "tensorboard", "wandb", "comet", "csv_monitor")),
}
_PRECISIONS = ("fp16", "bf16", "bfloat16", "torch_autocast")
#: Every top-level key, so that an override finds its way here.
KEYS = (
    *(*TOP_LEVEL, *_PRECISIONS, "amp", "zero_optimization", "communication_data_type"),
    *("gradient_clipping", "optimizer", "scheduler"),
)
#: What DeepSpeed's Adam takes where the file says nothing.
_ADAM = {"lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.0}
#: These choose an implementation, and not what it computes.
_KERNEL = ("torch_adam", "fused", "foreach", "set_grad_none", "fp32_optimizer_states")

_STAGE_3 = (
    *("prefetch_bucket_size", "param_persistence_threshold", "model_persistence_threshold"),
    *("max_live_parameters", "max_reuse_distance", "module_granularity_threshold"),
)
#: The engines always do these.
_ALWAYS = (
    *("overlap_comm", "contiguous_gradients", "reduce_scatter", "allgather_partitions"),
    *("load_from_fp32_weights", "compute_grad_norm"),
)
_ZERO: dict[str, str | None] = {
    **dict.fromkeys((*_ALWAYS, "sub_group_size", "round_robin_gradients", "legacy_stage1"), NO_EFFECT),
    **dict.fromkeys(("memory_efficient_linear", "use_multi_rank_bucket_allreduce"), NO_EFFECT),
    **dict.fromkeys(
        (prefix + key for key in _STAGE_3 for prefix in ("stage3_", "")),
        "fsdp gathers one unit at a time. Choose the units with engine.wrap or engine.min_num_params.",
    ),
    "allgather_bucket_size": "Weights travel in the same buckets as gradients, which engine.bucket_mb sizes.",
    "leaf_module": "Name these classes in engine.wrap, or set engine.find_unused_parameters=true.",
    "zero_hpz_partition_size": "The nearest is engine.sharding=hybrid with engine.shard_size.",
    **dict.fromkeys(("zero_quantized_weights", "zero_quantized_gradients"), _QUANTIZED),
    "zero_quantized_nontrainable_weights": _QUANTIZED,
    **dict.fromkeys(("elastic_checkpoint", "cpu_offload_use_pin_memory", "log_trace_cache_warnings")),
    **dict.fromkeys(
        f"{prefix}gather_{bits}_weights_on_model_save"
        for prefix in ("stage3_", "")
        for bits in ("16bit", "fp16")
    ),
}
_FP16: dict[str, str | None] = {
    **dict.fromkeys(
        ("hysteresis", "consecutive_hysteresis", "min_loss_scale"),
        "The scale is halved at every overflow. See engine.scaler.",
    ),
    "auto_cast": None,  # autocast does that
}
_BF16: dict[str, str | None] = {
    "immediate_grad_update": NO_EFFECT,
    "bf16_optimizer_states": "Optimizer state has the dtype of the weights that are updated.",
}


def recognises(values: Mapping[Any, Any], *, alone: bool) -> bool:
    """Keys that others use too mark a file only if no source of ours stands beside it."""
    marks = [
        "zero_optimization",
        "train_micro_batch_size_per_gpu",
        *(f"{key}.enabled" for key in _PRECISIONS),
    ]
    marks += ["train_batch_size", "amp.enabled"] * alone
    return any(lookup(values, path) is not ABSENT for path in marks)


def translate(file: Section, given: Block) -> Block:
    """`given` has the options that other sources set, which is where an "auto" gets its value."""
    block = _precision(file, given)
    if dtype := file.take("communication_data_type"):
        block["reduce_dtype"] = "bf16" if fold(dtype) == "bfp16" else dtype  # DeepSpeed's own spelling
    zero = file.take("zero_optimization")
    if isinstance(zero, bool):  # from before there were stages
        zero = {"stage": int(zero)}
    block |= _zero(
        Section(zero, file.name("zero_optimization"), file.untranslated),
        given,
        narrow=block.get("master_weights", False),
    )
    block |= _update(file)
    file.finish(TOP_LEVEL, {"gradient_accumulation_steps": 1, "gradient_predivide_factor": 1.0})
    return block


def _update(file: Section) -> Block:
    """DeepSpeed clips unless it is told not to. With "auto", the program's own clipping stands."""
    absent = None if file.is_auto("gradient_clipping") else "default"
    block: Block = {
        "clip_norm": file.take("gradient_clipping", lambda value, key: max(number(value, key), 0), absent)
        or None
    }
    for key in ("optimizer", "scheduler"):
        section = file.section(key)
        if kind := section.take("type"):
            arguments = mapping(section.take("params"), section.name("params"))
            block[key] = {"type": kind} | {name: _argument(value) for name, value in arguments.items()}
        section.finish({"legacy_fusion": None})
    if optimizer := block.get("optimizer"):
        is_decoupled = flag(optimizer.pop("adam_w_mode", True), file.name("optimizer.params.adam_w_mode"))
        if fold(optimizer["type"]) in ("adam", "adamw"):
            kind = "AdamW" if is_decoupled or fold(optimizer["type"]) == "adamw" else "Adam"
            optimizer = _ADAM | optimizer | {"type": kind}
            if optimizer.get("bias_correction") is True:  # torch's has no other way
                del optimizer["bias_correction"]
        block["optimizer"] = {name: value for name, value in optimizer.items() if name not in _KERNEL}
    return block


def _argument(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_argument, value))
    return "auto" if fold(value) == "auto" else canonical_value(value, float | bool)


def _precision(file: Section, given: Block) -> Block:
    sections = {"fp16": file.section("fp16"), "bf16": file.section("bf16")}
    if (older := file.take("bfloat16")) is not None:
        sections["bf16"] = Section(older, file.name("bfloat16"), file.untranslated)
    undecided = [name for name, section in sections.items() if section.is_auto("enabled")]
    states = {name: section.take("enabled", flag) for name, section in sections.items()}
    enabled = [name for name, state in states.items() if state]
    if len(enabled) > 1:
        raise ConfigError("fp16 and bf16 are both enabled. Keep one.")
    autocast = _autocast(file)
    chosen = enabled or [name for name in undecided if name == given.get("precision")]
    if undecided and not (enabled or autocast or "precision" in given):
        for name in undecided:
            sections[name].note(
                "enabled",
                f'"auto" is left to a trainer, so this is fp32. For 16 bits add engine.precision={undecided[-1]}.',
            )
    block: Block = {"precision": "fp32"} if False in states.values() and not undecided else {}
    for name, section in sections.items():
        if name not in chosen:
            if states[name] is None and name not in undecided:  # a misspelt `enabled` must not pass for false
                section.finish(dict.fromkeys(("loss_scale", "initial_scale_power"), "It is not enabled."))
            continue
        narrow_masters = section.take(key := f"{name}_master_weights_and_grads", flag)
        if narrow_masters:
            section.note(key, f"The weights keep the model's own dtype. For {name} weights, cast the model.")
        block = {"precision": name, "master_weights": not (narrow_masters or autocast)}
        if name == "fp16":
            block["scaler"] = _scaler(section)
        else:
            block["skip_nonfinite"] = section.take("check_grad_overflow", flag, True)
        section.finish(_FP16 if name == "fp16" else _BF16, {"hysteresis": 1})
    return block | autocast


def _autocast(file: Section) -> Block:
    """Both of these keep the weights in fp32."""
    native, amp = file.section("torch_autocast"), file.take("amp")
    if native.take("enabled", flag):
        dtype = canonical_value(native.take("dtype", default="fp16"), DtypeName)
        precision = choice(dtype, native.name("dtype"), ["bf16", "fp16"])
        native.finish({"lower_precision_safe_modules": "engine.reduce_dtype narrows all gradients or none."})
        return {"precision": precision}
    if Section(amp, file.name("amp"), file.untranslated).take("enabled", flag):
        return apex({key: value for key, value in amp.items() if fold(value) != "auto"}, file.name("amp"))
    return {}


def _scaler(fp16: Section) -> Block:
    power, window = fp16.take("initial_scale_power", number, 16), fp16.take("loss_scale_window", number, 1000)
    if not 0 <= power <= 127:
        raise ConfigError(
            f"'{fp16.name('initial_scale_power')}' is a power of 2 from 0 to 127, not {power:g}."
        )
    if scale := fp16.take("loss_scale", number):
        return fixed_scale(scale)
    return {"init_scale": 2.0**power, "growth_interval": window}


def _zero(zero: Section, given: Block, *, narrow: bool) -> Block:
    undecided = zero.is_auto("stage")
    if undecided and "name" not in given:
        raise ConfigError(
            f"'{zero.name('stage')}' is \"auto\". Write 0, 1, 2 or 3, or add an override such as engine.name=zero3."
        )
    stage = choice(f"{zero.take('stage', number, 0):g}", zero.name("stage"), "0123")
    block: Block = {"name": given["name"] if undecided else _STAGES[int(stage)]}
    if elements := zero.take("reduce_bucket_size", number):
        block["bucket_mb"] = elements * (2 if narrow else 4) / 2**20
    if zero.take("ignore_unused_parameters", flag):
        block["find_unused_parameters"] = True
    sharded = block["name"] == "fsdp"
    if sharded and (size := zero.take("mics_shard_size", number, 0)) > 0:
        block |= {"sharding": "hybrid", "shard_size": size}
    for key in _offloaded(zero):
        if sharded or (block["name"] in ("oss", "sharded_ddp") and "param" not in key):
            block["cpu_offload"] = True
        elif "param" in key:
            zero.note(key, "Only fsdp keeps weights on the CPU. Use stage 3.")
        else:
            zero.note(key, "Only sharded optimizer state goes to the CPU. Use stage 1, 2 or 3.")
    neutral = {"allgather_bucket_size": float(elements or 0), "zero_hpz_partition_size": 1}
    zero.finish(_ZERO, neutral | dict.fromkeys(_ALWAYS, True) | {"mics_shard_size": -1})
    return block


def _offloaded(zero: Section) -> list[str]:
    """The keys that move something off the device."""
    keys = [key for key in ("cpu_offload", "cpu_offload_param", "cpu_offload_params") if zero.take(key, flag)]
    for key in ("offload_optimizer", "offload_param"):
        section = zero.section(key)
        device = choice(section.take("device"), section.name("device"), ["none", "cpu", "nvme"])
        if device == "nvme":
            section.note(
                "device", "Nothing goes to NVMe. cpu_offload needs room in the CPU's memory instead."
            )
        keys += [key] * (device != "none")
        buffers = ("pin_memory", "nvme_path", "buffer_count", "buffer_size", "max_in_cpu", "fast_init")
        section.finish(
            dict.fromkeys((*buffers, "pipeline_read", "pipeline_write"))
            | {"ratio": "cpu_offload moves everything or nothing."},
            {"ratio": 1.0},
        )
    return keys
