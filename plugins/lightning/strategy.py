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
    """Train with the engine called `name`, which is then `self.engine`.

    What one rank alone decides or knows, all follow:

    - After `trainer.should_stop`, they stop where one device would. If `val_check_interval` is a time, they validate
      when any rank's clock says so.
    - A value that `ModelCheckpoint`, `EarlyStopping` or `ReduceLROnPlateau` monitors is combined as with
      `sync_dist=True`, and one with `rank_zero_only` is rank 0's. `Tuner.lr_find` sees the combined batch's loss.
    - The logger's version, and which checkpoint is `last` or `best`, are rank 0's.
    - After a signal to stop, or SLURM's to requeue, they finish the optimizer step and save. Then they raise
      `SIGTERMException` with 128 plus the signal, or requeue.
    - `trainer.log_dir`, `save_checkpoint` or `all_gather` on one rank alone is an error that says where each rank is.

    A rank with no sample left runs a filler. What that step logs, adds to a torchmetric or appends to a list of the
    module's is undone, but hooks and callbacks see it, with `engine.batch_weight == 0`. `predict` keeps Lightning's own
    sampler, so that a `BasePredictionWriter` gets indices. `trainer.train_dataloader` gives the loader's own batches,
    and needs no other rank.

    A checkpoint within an epoch holds every rank's position, random state and `DataModule` state, and resumes with the
    next batch. Streams that split themselves resume there only on as many ranks, and on one device the loader starts
    over. `on_save_checkpoint` runs on all ranks, and rank 0's result is saved. Where weights are sharded, the others
    see blank tensors in `state_dict`.

    Args:
        name: The engine, such as `sharded_ddp` or `fsdp`.
        start_method: How Lightning starts the ranks. `auto` forks in a notebook, and else is `popen`. The strings
            `shardwise_<name>_spawn` and `shardwise_<name>_fork` choose it too.
        checkpoint_format: `full` writes an ordinary file. `sharded` writes a folder, from all ranks. Both are always
            read. Lightning's own state in a folder is read with `weights_only=True`, unless you say otherwise.
        keep_sharded: Leave the model sharded when a run ends, instead of whole on each rank's CPU. Only this Trainer
            can then use it. Needs `popen`.
        process_group_backend: As for Lightning's `DDPStrategy`.
        **options: The engine's options.

    Raises:
        ConfigError: A name, an option or a value is unknown.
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
        """Read the name and the options from a config's `engine` block.

        Args:
            source: As for `shardwise.from_config`.
            overrides: Likewise.
            **arguments: For the constructor.

        Returns:
            The strategy.

        Raises:
            ConfigError: The config is not valid.
        """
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
