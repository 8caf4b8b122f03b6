"""The file that `accelerate config` writes, and Trainer's `fsdp_config`, as an engine block.

- `distributed_type` selects the engine: `NO` is `single`, `MULTI_GPU` and `MULTI_CPU` are `ddp`, and `FSDP` is `fsdp`.
  `DEEPSPEED` reads `deepspeed_config` and its `deepspeed_config_file`.
- `mixed_precision` is `precision`, under FSDP and DeepSpeed with `master_weights`. fp8 is refused.
- `fsdp_sharding_strategy`, by name or number, and FSDP2's `fsdp_reshard_after_forward` are `sharding`.
- `fsdp_transformer_layer_cls_to_wrap` is `wrap`, and `fsdp_offload_params` is `cpu_offload`. `fsdp_min_num_params`,
  `fsdp_activation_checkpointing`, `fsdp_forward_prefetch` and `fsdp_backward_prefetch` lose their prefix.
- `parallelism_config` gives the sizes of the further parallelisms, and `sharding: hybrid`.
- `dynamo_backend` is `compile`, and `use_cpu` is `device: cpu`.
- `fsdp_use_orig_params`, `fsdp_sync_module_states` and `fsdp_state_dict_type` are not needed: parameters keep their
  identity, rank 0's weights win, and a checkpoint opens whole or in shards.

Keys that say where ranks run, such as `num_processes`, are a launcher's business. Trainer's `fsdp_config` loads with or
without the prefix `fsdp_`, and so does a mapping with Trainer's `fsdp` and `fsdp_config`.
"""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from shardwise.configs import deepspeed
from shardwise.configs.reader import read_file
from shardwise.configs.rules import (
    ABSENT,
    BATCHES,
    NO_EFFECT,
    Block,
    Section,
    choice,
    flag,
    lookup,
    mapping,
    number,
)
from shardwise.configs.spelling import fold
from shardwise.engines.errors import ConfigError

#: These say where ranks run, which is a launcher's business.
_LAUNCH = (
    *("compute_environment", "num_processes", "num_machines", "machine_rank", "gpu_ids", "same_network"),
    *("main_process_ip", "main_process_port", "rdzv_backend", "main_training_function", "debug"),
    *("enable_cpu_affinity", "mpirun_config", "command_file", "commands", "ipex_config"),
    *("tpu_name", "tpu_zone", "tpu_env", "tpu_vm", "tpu_use_cluster", "tpu_use_sudo"),
)
_SECTIONS = ("fsdp_config", "deepspeed_config", "megatron_lm_config", "fp8_config")
#: Every top-level key, so that an override finds its way here.
KEYS = (
    *(*_LAUNCH, *_SECTIONS, "distributed_type", "mixed_precision", "use_cpu", "downcast_bf16"),
    *("dynamo_config", "dynamo_backend", "parallelism_config"),
)

_ENGINES = {"no": "single", "multi_gpu": "ddp", "multi_cpu": "ddp", "fsdp": "fsdp", "deepspeed": "ddp"}
_UNSUPPORTED = {
    "megatron_lm": "Write an engine block with name: pipeline, or with tensor_parallel",
    **dict.fromkeys(("xla", "tpu"), "Write an engine block with name: xla_fsdp"),
}
#: In the order of torch's `ShardingStrategy`, whose numbers older files give.
_STRATEGIES = {
    "FULL_SHARD": "full",
    "SHARD_GRAD_OP": "grad_op",
    "NO_SHARD": "none",
    "HYBRID_SHARD": "hybrid",
    "HYBRID_SHARD_ZERO2": "hybrid",
}
#: The keys by which a file is one that Trainer's `fsdp_config` names, with or without the prefix.
_TRAINERS = (
    *("transformer_layer_cls_to_wrap", "min_num_params", "auto_wrap_policy", "reshard_after_forward"),
    *("backward_prefetch", "forward_prefetch", "limit_all_gathers", "use_orig_params", "sync_module_states"),
    *("cpu_ram_efficient_loading", "state_dict_type", "sharding_strategy", "offload_params", "xla"),
    *("xla_fsdp_v2", "xla_fsdp_grad_ckpt", "xla_fsdp_settings"),
)
_COMMON = ("version", "cpu_offload", "activation_checkpointing")


def recognises(values: Mapping[Any, Any], *, alone: bool) -> bool:
    if _is_trainers(values):
        return True
    marks = ["compute_environment", "distributed_type", *_SECTIONS[:2]]
    found = [key for key in marks if lookup(values, key) is not ABSENT]
    return len(found) > (not alone) or (bool(found) and lookup(values, "mixed_precision") is not ABSENT)


def _is_trainers(keys: Iterable[Any]) -> bool:
    bare = [fold(key).removeprefix("fsdp_") for key in keys]
    return sum(key in _TRAINERS for key in bare) > sum(key not in (*_TRAINERS, *_COMMON) for key in bare) or (
        bool(bare) and set(bare) <= set(_COMMON)
    )


def translate(file: Section, given: Block) -> Block:
    if _is_trainers(file.keys_left):
        settings = {key: file.take(key) for key in file.keys_left}
        file = Section({"fsdp_config": settings}, "", file.untranslated)
    kind = _distributed_type(file)
    block: Block = {"name": _ENGINES[kind]}
    precision = file.take("mixed_precision", default="fp16" if file.take("fp16", flag) else None)
    if fold(precision) == "fp8":
        raise ConfigError("'mixed_precision' cannot be fp8, which no engine has. Use bf16.")
    if precision is not None:
        precision = choice(precision or "no", "mixed_precision", ["no", "fp16", "bf16"])  # YAML's no is false
        block["precision"] = "fp32" if precision == "no" else precision
    if file.take("use_cpu", flag) or kind == "multi_cpu":
        block["device"] = "cpu"
    if kind == "fsdp":
        block |= _fsdp(file)
        block["master_weights"] = block.get("precision", "fp32") != "fp32" and block["sharding"] != "none"
    if kind == "deepspeed":
        block |= _deepspeed(file, given | {key: block[key] for key in block.keys() & {"precision"}})
    block |= _dynamo(file) | _parallelism(file.section("parallelism_config"), block)
    unused = "distributed_type and mixed_precision do not select it."
    advice = {"downcast_bf16": "Set mixed_precision: bf16.", **dict.fromkeys(_SECTIONS, unused)}
    file.finish(dict.fromkeys(_LAUNCH) | advice)
    return block


def _distributed_type(file: Section) -> str:
    kind = file.take("distributed_type", default="FSDP" if "fsdp_config" in file.keys_left else None)
    if kind is None:
        raise ConfigError("'distributed_type' is missing. Add one of NO, MULTI_GPU, FSDP or DEEPSPEED.")
    if fold(kind) in _UNSUPPORTED:
        raise ConfigError(f"'distributed_type' {kind} is not translated. {_UNSUPPORTED[fold(kind)]}.")
    return choice(kind or "no", "distributed_type", map(str.upper, _ENGINES)).lower()


def _fsdp(file: Section) -> Block:
    """Older files leave out the prefix, and FSDP2's have a flag in place of the strategy."""
    written = mapping(file.take("fsdp_config"), "fsdp_config")
    values = {f"fsdp_{key.removeprefix('fsdp_')}": value for key, value in written.items()}
    # Trainer's own argument, as in "shard_grad_op auto_wrap offload".
    for word in re.findall(r"\w+", str(file.take("fsdp")).upper()):
        values = {"fsdp_sharding_strategy": word} | values if word in _STRATEGIES else values
        values = values | {"fsdp_offload_params": True} if word == "OFFLOAD" else values
    fsdp = Section(values, "fsdp_config", file.untranslated)
    keys = ["fsdp_sharding_strategy", "fsdp_reshard_after_forward"]
    if fsdp.take("fsdp_version", number) == 2:
        keys.reverse()
    strategies = {key: found for key in keys if (found := fsdp.take(key, _strategy))}
    key, strategy = next(iter(strategies.items()), (keys[0], "FULL_SHARD"))
    if len(set(strategies.values())) > 1:
        fsdp.note(keys[1], f"It contradicts {keys[0]}, which is taken. Keep one.")
    if strategy == "HYBRID_SHARD_ZERO2":
        fsdp.note(key, "Hybrid sharding frees each unit after forward, as HYBRID_SHARD does.")
    block: Block = {"sharding": _STRATEGIES[strategy]} | _wrapping(fsdp)
    if fsdp.take("fsdp_xla", flag):
        raise ConfigError(f"'{fsdp.name('xla')}' is not translated. {_UNSUPPORTED['xla']}.")
    for key in ("offload_params", "cpu_offload", "forward_prefetch", "activation_checkpointing"):
        if fsdp.take(f"fsdp_{key}", flag):
            block["cpu_offload" if key == "offload_params" else key] = True
    for key in ("fsdp_backward_prefetch_policy", "fsdp_backward_prefetch"):
        if (policy := fsdp.take(key)) is not None:
            policies = ["BACKWARD_PRE", "BACKWARD_POST", "NO_PREFETCH"]  # older files number them from 1
            policy = dict(zip("123", policies, strict=True)).get(fold(policy), policy)
            block["backward_prefetch"] = choice(policy, fsdp.name(key), policies) != "NO_PREFETCH"
    fsdp.finish(
        {
            "fsdp_ignored_modules": "Every parameter is sharded.",
            "fsdp_activation_checkpointing_offload": "Activations stay on the device.",
            "fsdp_cpu_ram_efficient_loading": "Build the model on the meta device and call engine.load, or "
            "use `pretrained` in `shardwise train`.",
            # Parameters keep their identity, rank 0's weights win, and a checkpoint opens whole or in shards.
            **dict.fromkeys(("fsdp_use_orig_params", "fsdp_sync_module_states", "fsdp_state_dict_type")),
            **dict.fromkeys(("fsdp_limit_all_gathers", "fsdp_xla_fsdp_settings")),
        }
    )
    return block


def _strategy(value: Any, key: str) -> str:
    numbered = {str(position): name for position, name in enumerate(_STRATEGIES, 1)}
    flags = {"true": "FULL_SHARD", "false": "SHARD_GRAD_OP"}
    return choice((numbered | flags).get(fold(value), value), key, _STRATEGIES)


def _wrapping(fsdp: Section) -> Block:
    policies = ["TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP", "NO_WRAP"]
    policy = fsdp.take("fsdp_auto_wrap_policy", lambda value, key: choice(value, key, policies))
    if policy == "NO_WRAP":
        fsdp.note("fsdp_auto_wrap_policy", "The repeated blocks are units all the same. See engine.wrap.")
    classes, size = fsdp.take("fsdp_transformer_layer_cls_to_wrap"), fsdp.take("fsdp_min_num_params", number)
    by_size = policy == "SIZE_BASED_WRAP" or (policy is None and size and not classes)
    if classes if by_size else size:
        unused = "fsdp_transformer_layer_cls_to_wrap" if by_size else "fsdp_min_num_params"
        fsdp.note(unused, "fsdp_auto_wrap_policy does not select it.")
    return {"min_num_params": size or 10**8} if by_size else {"wrap": classes} if classes else {}


def _deepspeed(file: Section, given: Block) -> Block:
    """accelerate makes a DeepSpeed file of these keys, or fills in the "auto" of the one that it is given."""
    plugin = file.section("deepspeed_config")
    zero: Block = {"stage": plugin.take("zero_stage", number, 2)}
    for part in ("offload_optimizer", "offload_param"):
        device = choice(plugin.take(f"{part}_device"), plugin.name(f"{part}_device"), ["none", "cpu", "nvme"])
        zero[part] = {"device": device}
    values = {"zero_optimization": zero, "fp16": {"enabled": "auto"}, "bf16": {"enabled": "auto"}}
    clipping = {
        "gradient_clipping": plugin.take("gradient_clipping")
    }  # accelerate makes "auto" 1, as DeepSpeed does none
    if name := plugin.take("deepspeed_config_file"):
        path = Path(str(name)).expanduser()
        beside = (file.untranslated.folder / one for one in (path, path.name))
        path = next((one for one in (path, *beside) if one.is_file()), path)
        written = mapping(read_file(path, f"deepspeed_config_file {name}").values, str(name))
        values = _filled(written, values | clipping) | {
            key: values[key] for key in {"fp16", "bf16"} - written.keys()
        }
    else:
        values, given = values | clipping, {"precision": "fp32"} | given
    block = deepspeed.translate(Section(values, str(name or ""), file.untranslated), given)
    launch = ("hostfile", "exclusion_filter", "inclusion_filter", "multinode_launcher")
    plugin.finish(
        {
            "gradient_accumulation_steps": BATCHES,
            "zero3_init_flag": "Build the model on the meta device and call engine.load, or use `pretrained` "
            "in `shardwise train`.",
            "deepspeed_moe_layer_cls_names": "Name them in engine.wrap, or set engine.find_unused_parameters.",
            **dict.fromkeys(("offload_optimizer_nvme_path", "offload_param_nvme_path"), NO_EFFECT),
            **dict.fromkeys(("zero3_save_16bit_model", *(f"deepspeed_{key}" for key in launch))),
        },
        {"gradient_accumulation_steps": 1},
    )
    return block


def _filled(written: Any, own: Any) -> Any:
    if isinstance(written, Mapping) and isinstance(own, Mapping):
        return {key: _filled(value, own.get(fold(key), "auto")) for key, value in written.items()}
    return own if fold(written) == "auto" else written


def _dynamo(file: Section) -> Block:
    dynamo = file.section("dynamo_config")
    backend = dynamo.take("dynamo_backend", default=file.take("dynamo_backend"))
    if not backend or fold(backend) == "no":
        return {}
    modes = ("dynamo_mode", "dynamo_use_dynamic", "dynamo_use_fullgraph")
    advice = dict.fromkeys(modes, "Each block is compiled with torch.compile's defaults.")
    dynamo.finish({**advice, "dynamo_use_regional_compilation": None}, {"dynamo_mode": "default"})
    return {"compile": fold(backend)}


def _parallelism(sizes: Section, block: Block) -> Block:
    replicas, shards, split, context, sequence = (
        sizes.take(f"parallelism_config_{name}_size", number, 1)
        for name in ("dp_replicate", "dp_shard", "tp", "cp", "sp")
    )
    details = ("cp_backend", "cp_comm_strategy", "sp_backend", "sp_attn_implementation", "sp_seq_length")
    sizes.finish(
        dict.fromkeys(f"parallelism_config_{key}" for key in (*details, "sp_seq_length_is_variable"))
    )
    found: Block = {"tensor_parallel": {"size": split}} if split > 1 else {}
    if context * sequence > 1:
        found["context_parallel"] = {"size": context * sequence}
    if block["name"] == "fsdp" and replicas > 1:
        shards *= context * sequence
        found |= {"sharding": "hybrid", "shard_size": shards} if shards > 1 else {"sharding": "none"}
    elif block["name"] != "fsdp" and shards > 1:
        sizes.note("parallelism_config_dp_shard_size", "It needs distributed_type: FSDP.")
    return found
