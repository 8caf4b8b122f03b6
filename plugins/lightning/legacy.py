"""The names under which Lightning 1.9 offered fairscale, with their old arguments.

- `ddp_sharded` and `DDPShardedStrategy` run `sharded_ddp`, and `ddp_sharded_spawn` and `DDPSpawnShardedStrategy` spawn
  it. Either string may end in `_find_unused_parameters_false`.
- `ddp_fully_sharded`, `fsdp_native` and `DDPFullyShardedStrategy` run `fsdp`, and `fsdp_native_full_shard_offload` adds
  `cpu_offload`.
- `ShardedNativeMixedPrecisionPlugin(16, device, scaler)` is `precision="fp16"` with the scaler's settings, and `"bf16"`
  works likewise.

The classes translate fairscale's arguments. One that has no effect now warns once, and says why.
"""

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from shardwise.configs.fairscale import RULES, WITHOUT_EFFECT
from shardwise.engines.errors import ConfigError
from shardwise.plugins.lightning.hosts import trainer_classes
from shardwise.plugins.lightning.precision import MixedPrecisionRequest
from shardwise.plugins.lightning.strategy import ShardwiseStrategy

if TYPE_CHECKING:
    from lightning.pytorch.plugins import Precision as _Precision
else:
    _Precision = type("Precision", trainer_classes("plugins", "Precision"), {})

OLD_NAMES: dict[str, dict[str, Any]] = {
    "ddp_sharded": {"name": "sharded_ddp"},
    "ddp_sharded_find_unused_parameters_false": {"name": "sharded_ddp"},
    "ddp_sharded_spawn": {"name": "sharded_ddp", "start_method": "spawn"},
    "ddp_sharded_spawn_find_unused_parameters_false": {"name": "sharded_ddp", "start_method": "spawn"},
    "ddp_fully_sharded": {"name": "fsdp"},
    "fsdp_native": {"name": "fsdp"},
    "fsdp_native_full_shard_offload": {"name": "fsdp", "cpu_offload": True},
}

_PLUGINS = ("parallel_devices", "cluster_environment", "checkpoint_io", "precision_plugin")
_COMMUNICATION = ("ddp_comm_state", "ddp_comm_hook", "ddp_comm_wrapper")
_FULLY_SHARDED = (
    *(
        "cpu_offload",
        "flatten_parameters",
        "reshard_after_forward",
        "move_grads_to_cpu",
        "fp32_reduce_scatter",
    ),
    *("compute_dtype", "bucket_cap_mb", "min_num_params", "state_dict_to_cpu"),
)
_warned: set[str] = set()


class _OldStrategy(ShardwiseStrategy):
    _engine_name: str
    #: The old constructor's positional parameters.
    _positions: tuple[str, ...]
    _defaults: Mapping[str, Any] = {}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        positional = dict(zip(self._positions, args, strict=False))
        if len(args) > len(positional) or positional.keys() & kwargs.keys():
            raise ConfigError(f"{type(self).__name__} takes, once each: {', '.join(self._positions)}.")
        old = {key: value for key, value in (positional | kwargs).items() if value is not None}
        plugins = {key: old.pop(key, None) for key in ("accelerator", *_PLUGINS)}
        options = dict(self._defaults)
        for key, value in old.items():
            if key not in WITHOUT_EFFECT:
                options |= RULES[key](value, key) if key in RULES else {key: value}
            elif key not in _warned:
                _warned.add(key)
                warnings.warn(f"'{key}' has no effect: {WITHOUT_EFFECT[key]}. Remove it.", stacklevel=2)
        super().__init__(self._engine_name, **options)
        # Where the Trainer looks for them. It hands them back through the setters.
        vars(self).update(
            {f"_{key}": plugins.pop(key) for key in ("accelerator", "checkpoint_io", "precision_plugin")}
        )
        vars(self).update(plugins, _parallel_devices=plugins["parallel_devices"])


class DDPShardedStrategy(_OldStrategy):
    """Lightning 1.9's strategy of this name, on the engine ``sharded_ddp``."""

    _engine_name = "sharded_ddp"
    _positions = (
        "accelerator",
        *_PLUGINS,
        *_COMMUNICATION,
        "model_averaging_period",
        "process_group_backend",
        "timeout",
    )


class DDPSpawnShardedStrategy(_OldStrategy):
    """Lightning 1.9's strategy of this name, on the engine ``sharded_ddp``."""

    _engine_name = "sharded_ddp"
    _positions = (
        "accelerator",
        *_PLUGINS,
        *_COMMUNICATION,
        "process_group_backend",
        "timeout",
        "start_method",
    )
    _defaults = {"start_method": "spawn"}  # noqa: RUF012


class DDPFullyShardedStrategy(_OldStrategy):
    """Lightning 1.9's strategy of this name, on the engine ``fsdp``."""

    _engine_name = "fsdp"
    _positions = ("accelerator", *_FULLY_SHARDED, *_PLUGINS, "process_group_backend")


class ShardedNativeMixedPrecisionPlugin(MixedPrecisionRequest, _Precision):
    """Lightning 1.9's plugin of this name. It selects the engine's precision, and the scaler's settings."""

    def __init__(self, precision: int | str, device: str, scaler: torch.amp.GradScaler | None = None) -> None:
        mixed = f"{str(precision).removesuffix('-mixed')}-mixed"
        if mixed not in ("16-mixed", "bf16-mixed"):
            raise ConfigError(f"precision cannot be {precision!r}. Choose from: 16, bf16.")
        self.precision, self.device, self.scaler = mixed, device, scaler  # type: ignore[assignment]

    def connect(self, *args: Any, **kwargs: Any) -> Any:
        """A shardwise strategy has replaced this plugin by now. Any other would train in fp32 unnoticed."""
        raise ConfigError(
            "ShardedNativeMixedPrecisionPlugin needs a shardwise strategy, such as 'ddp_sharded'. "
            f"With any other, use Trainer(precision='{self.precision}')."
        )
