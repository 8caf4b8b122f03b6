"""Settles the engine from the user's choice and the host's own arguments, and tells accelerate of its ranks."""

import os
import re
import socket
import warnings
from collections.abc import Mapping
from typing import Any

from accelerate import DistributedType, PartialState
from accelerate.utils import (
    DistributedDataParallelKwargs,
    GradScalerKwargs,
    InitProcessGroupKwargs,
    TorchDynamoPlugin,
    parse_flag_from_env,
)
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from shardwise.engines import Engine, create_engine
from shardwise.engines.errors import ConfigError
from shardwise.engines.hosting import PROGRESS, scheduled_rate

#: An engine's name, the `engine` block of a config, a config's path, or the engine itself.
EngineSource = str | os.PathLike[str] | Mapping[str, Any] | Engine

_NAME = re.compile(r"[\w-]+(?<!_fp32)(?<!_bf16)(?<!_fp16)")  # not a path, and not a bundled config
_RIVALS = ("DEEPSPEED", "FSDP", "MEGATRON_LM", "PARALLELISM_CONFIG")


def choose_engine(source: EngineSource, mixed_precision: str | None, **defaults: Any) -> Engine:
    """`defaults` follow from the host's arguments, and yield to the engine's own options. None is no wish."""
    for rival in _RIVALS:
        if parse_flag_from_env(f"ACCELERATE_USE_{rival}"):
            raise ConfigError(
                f"accelerate's config has set ACCELERATE_USE_{rival}, and only one of the two can spread the "
                "model. Start the ranks with torchrun, and pass that config's path as engine=."
            )
    precision = None if mixed_precision in (None, "no") else str(mixed_precision)
    options = {
        key: value for key, value in (defaults | {"precision": precision}).items() if value is not None
    }
    if isinstance(source, Engine):
        engine = source
    elif isinstance(source, str) and _NAME.fullmatch(source):
        engine = create_engine(source, **options)
    elif isinstance(source, str | os.PathLike | Mapping):
        from shardwise.configs import from_config  # a name alone needs no YAML library

        engine = from_config([{"engine": options}, source] if options else source)
    else:
        raise ConfigError(
            f"engine takes a name, a dict, a YAML file's path or an Engine, not {source!r:.60}."
        )
    if precision not in (None, engine.options.precision):
        raise ConfigError(
            f"The arguments ask for {precision}, and the engine has precision='{engine.options.precision}'. "
            f"Give the engine precision='{precision}', or switch {precision} off in the arguments."
        )
    if engine.name == "xla_fsdp":
        raise ConfigError(
            "Trainer and accelerate have their own ways on XLA. Use 'xla_fsdp' in a plain loop."
        )
    if engine.name == "pipeline" or engine.parallelism.splits_forward:
        raise ConfigError(
            f"Under '{engine.name}' no rank runs the whole forward, and Trainer and accelerate need each rank's "
            "loss to call backward on. Use engine 'fsdp', or a plain loop with engine.forward_backward."
        )
    if defaults.get("device") == "cpu" and engine.device.type != "cpu":
        raise ConfigError(f"The arguments ask for the CPU, and the engine is on {engine.device}. Choose one.")
    return engine


def engine_for_trainer(source: EngineSource, args: Any) -> Engine:
    """`args` are the TrainingArguments."""
    if args.deepspeed:
        raise _rival("deepspeed", args.deepspeed, "sharded_ddp")
    if args.fsdp:
        raise _rival("fsdp", {"fsdp_config": args.fsdp_config or {}}, "fsdp")
    if args.parallelism_config is not None:
        raise _rival("parallelism_config", None, "fsdp")
    if args.save_on_each_node:
        raise ConfigError(
            "Trainer's checkpoints need one output_dir that all ranks share, which save_on_each_node=True does "
            "not give. Without a shared file system, pass an object store's URL, such as s3://bucket/run."
        )
    engine = choose_engine(
        source,
        getattr(
            args, "mixed_precision", "bf16" if args.bf16 else "fp16" if args.fp16 else None
        ),  # 4.57 has none
        device="cpu" if args.use_cpu else None,
        compile=args.torch_compile_backend if args.torch_compile else None,
        find_unused_parameters=args.ddp_find_unused_parameters,
        bucket_mb=args.ddp_bucket_cap_mb,
        timeout=args.ddp_timeout,
    )
    if args.n_gpu > 1 and engine.world_size == 1:
        raise ConfigError(
            f"This one process sees {args.n_gpu} GPUs, so Trainer would use nn.DataParallel. Start a rank for "
            f"each with `torchrun --nproc-per-node {args.n_gpu}`, or choose one with CUDA_VISIBLE_DEVICES."
        )
    vars(args).update(_n_gpu=int(engine.device.type == "cuda"), _setup_devices=engine.device)
    return engine


def prescribed_scheduler(engine: Engine, args: Any, optimizer: Optimizer, steps: int) -> LambdaLR | None:
    """That of DeepSpeed's file, which takes the place of Trainer's own. An "auto" is what `args` say."""
    if engine.options.scheduler is None:
        return None
    own = {"warmup_min_lr": 0.0, "warmup_max_lr": args.learning_rate}
    own |= {"warmup_num_steps": args.get_warmup_steps(steps), "total_num_steps": steps}
    schedule = {
        key: own.get(key, value) if value == "auto" else value
        for key, value in engine.options.scheduler.items()
    }
    factors: list[Any] = []
    for group in optimizer.param_groups:
        group[PROGRESS], first = None, group.get("initial_lr", group["lr"])
        factors.append(lambda step, first=first: scheduled_rate(schedule, first, step) / first)
    return LambdaLR(optimizer, factors)


def engine_for_accelerator(source: EngineSource, arguments: Mapping[str, Any]) -> Engine:
    """`arguments` are those of `Accelerator`."""
    for argument in (
        "deepspeed_plugin",
        "deepspeed_plugins",
        "fsdp_plugin",
        "megatron_lm_plugin",
        "parallelism_config",
    ):
        if (plugin := arguments.get(argument)) is not None:
            raise _rival(argument, getattr(plugin, "deepspeed_config", None), "fsdp")
    handlers = {type(handler): handler.to_kwargs() for handler in arguments.get("kwargs_handlers") or ()}
    scaler = {key: value for key, value in handlers.get(GradScalerKwargs, {}).items() if key != "enabled"}
    ddp, timeout = (
        handlers.get(DistributedDataParallelKwargs, {}),
        handlers.get(InitProcessGroupKwargs, {}).get("timeout"),
    )
    backend = (arguments.get("dynamo_plugin") or TorchDynamoPlugin(arguments.get("dynamo_backend"))).backend
    return choose_engine(
        source,
        arguments.get("mixed_precision") or os.environ.get("ACCELERATE_MIXED_PRECISION"),
        device="cpu" if arguments.get("cpu") or parse_flag_from_env("ACCELERATE_USE_CPU") else None,
        compile=None if backend.value == "NO" else backend.value.lower(),
        scaler=scaler or None,
        find_unused_parameters=ddp.get("find_unused_parameters"),
        bucket_mb=ddp.get("bucket_cap_mb"),
        timeout=timeout and timeout.total_seconds(),
    )


def announce_ranks(engine: Engine) -> None:
    """All ranks must call. accelerate knows fewer launchers than the engine, and on a CPU it must be asked.

    Left alone, each rank would then take itself for the only one, and log, save and count as such.
    """
    on_cpu = engine.device.type == "cpu"
    machines = engine.all_gather_object(socket.gethostname(), label="starting accelerate")
    state = PartialState(cpu=on_cpu)
    if state.num_processes != engine.world_size:
        state.distributed_type = DistributedType.MULTI_CPU if on_cpu else DistributedType.MULTI_GPU
        state.backend = "gloo" if on_cpu else "nccl"
        state.num_processes, state.process_index = engine.world_size, engine.rank
        state.local_process_index = machines[: engine.rank].count(machines[engine.rank])
    state.device = engine.device


def _rival(argument: str, config: Any, otherwise: str) -> ConfigError:
    """`config` is the rival's, in a form that our configs translate. `otherwise` is the nearest engine."""
    from shardwise.configs import engine_block

    try:
        with warnings.catch_warnings(action="ignore"):  # of keys that have no equivalent
            block = engine_block(config or {"name": otherwise})
    except ConfigError:
        block = {"name": otherwise}
    defaults = engine_block({"name": block["name"]})
    # Trainer clips by itself.
    options = {key: value for key, value in block.items() if value not in (defaults[key], "default")}
    equivalent = {"name": block["name"]} | options if options else block["name"]
    return ConfigError(
        f"{argument}= is set as well, and only one of the two can spread the model. Remove it, "
        f"and pass its equivalent: engine={equivalent!r}."
    )
