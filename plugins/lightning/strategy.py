"""`ShardwiseStrategy`: the user's choices, until a Trainer or a Fabric takes them up."""

import dataclasses
import datetime
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

from shardwise import configs
from shardwise.configs.sources import Overrides, Source
from shardwise.engines import Engine, create_engine
from shardwise.engines.errors import ConfigError, suggest
from shardwise.plugins.lightning.fabric import FabricAdapter
from shardwise.plugins.lightning.hosts import host_of, recompose
from shardwise.plugins.lightning.trainer import TrainerAdapter

if TYPE_CHECKING:
    _Strategy = TrainerAdapter
else:
    _Strategy = object

StartMethod = Literal["auto", "popen", "spawn", "fork", "forkserver"]
CheckpointFormat = Literal["full", "sharded"]

#: `master_weights` needs a 16-bit precision, which the Trainer may be the one to name.
_UNTIL_CHOSEN = {"precision": "bf16"}


class ShardwiseStrategy(_Strategy):
    """Train with the engine called `name`.

    Args:
        name: The engine, such as ``sharded_ddp`` or ``fsdp``.
        start_method: How Lightning starts the ranks. ``auto`` forks in a notebook, and else is ``popen``.
        checkpoint_format: ``full`` writes an ordinary file. ``sharded`` writes a folder, from all ranks.
        keep_sharded: Leave the model sharded when a run ends, instead of whole on each rank's CPU.
        process_group_backend: As for Lightning's ``DDPStrategy``.
        options: The engine's options.
    """

    def __init__(
        self,
        name: str = "sharded_ddp",
        *,
        start_method: StartMethod = "auto",
        checkpoint_format: CheckpointFormat = "full",
        keep_sharded: bool = False,
        process_group_backend: str | None = None,
        **options: Any,
    ) -> None:
        _require_choice("start_method", start_method, StartMethod)
        _require_choice("checkpoint_format", checkpoint_format, CheckpointFormat)
        if isinstance(options.get("timeout"), datetime.timedelta):  # as Lightning's strategies take it
            options["timeout"] = options["timeout"].total_seconds()
        #: The Trainer's constructor replaces it with one that also has what its own arguments ask for.
        self.engine: Engine = create_engine(
            name, **(_UNTIL_CHOSEN if options.get("master_weights") else {}) | options
        )
        self.checkpoint_format, self.keep_sharded = checkpoint_format, keep_sharded
        self._given_options = options
        self._launch = {"start_method": start_method, "process_group_backend": process_group_backend}
        # Lightning reads these before it hands over the accelerator.
        self._accelerator = self._checkpoint_io = self._precision_plugin = self._precision = None

    @classmethod
    def from_config(cls, source: Source, overrides: Overrides = None, **arguments: Any) -> Self:
        """The strategy for a config's `engine` block. `arguments` go to the constructor."""
        block = configs.engine_block(source, overrides)
        written = configs.load_config(source, overrides).engine
        defaults = dataclasses.asdict(create_engine(block["name"]).options)
        # A default that the config does not spell out must not contradict the Trainer's arguments.
        chosen = {key: value for key, value in block.items() if key in written or value != defaults.get(key)}
        return cls(**(chosen | arguments))

    @property
    def accelerator(self) -> Any:
        return self._accelerator

    @accelerator.setter
    def accelerator(self, accelerator: Any) -> None:
        """The first thing that a strategy is given, and so the moment when it learns whose it is.

        Until now it is only registered as a `DDPStrategy` of every Lightning package. From here on it
        inherits from that of the caller's package, whose code rejects the other packages' objects.
        """
        host = host_of(accelerator)
        if "_host" not in vars(self):
            adapter = FabricAdapter if host.is_fabric else TrainerAdapter
            recompose(self, type(self), adapter, host.module("strategies").DDPStrategy)
            self._join(host, **self._launch)
        elif host != self._host:
            raise ConfigError(
                f"This strategy serves {self._host.package} already. Make another for {host.package}."
            )
        self._accelerator = accelerator


def _require_choice(name: str, value: object, choices: Any) -> None:
    if value not in get_args(choices):
        raise ConfigError(f"'{name}' cannot be {value!r}. {suggest(value, get_args(choices))}")
