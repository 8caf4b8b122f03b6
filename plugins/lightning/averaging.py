"""Weight averaging in which each rank keeps only the average of its own shards."""

import contextlib
from typing import TYPE_CHECKING, Any

import torch

from shardwise.engines import compat
from shardwise.engines.errors import ConfigError, ShardwiseError
from shardwise.engines.hosting import WeightAverage
from shardwise.plugins.common.state import live_states
from shardwise.plugins.lightning.adapter import Adapter
from shardwise.plugins.lightning.folders import InFolder
from shardwise.plugins.lightning.hosts import trainer_classes

if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
else:
    _Callback = type("Callback", trainer_classes("callbacks", "Callback"), {})


class ShardedWeightAveraging(_Callback):
    """Averages the weights after each optimizer step, validates with the average, and ends training on it.

    Checkpoints are laid out as those of Lightning's ``WeightAveraging``: ``state_dict`` is the average.

    Args:
        decay: The share of the old average in the new one. ``None`` weighs all steps equally.
        update_every_n_steps: Optimizer steps between updates.
        update_starting_at_step: The first step to take in, counted from 0.

    Raises:
        ConfigError: `update_every_n_steps` is below 1.
    """

    def __init__(
        self, decay: float | None = 0.999, update_every_n_steps: int = 1, update_starting_at_step: int = 0
    ) -> None:
        if update_every_n_steps < 1:
            raise ConfigError(f"update_every_n_steps must be at least 1, not {update_every_n_steps!r}.")
        self.decay = decay
        self.update_every_n_steps, self.update_starting_at_step = (
            update_every_n_steps,
            update_starting_at_step,
        )
        self._average: WeightAverage | None = None
        self._saved: tuple[dict[str, Any], int] | None = None
        self._validating = contextlib.ExitStack()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the settings. The average is this rank's shard, which is of no use without the run."""
        return vars(self) | {"_average": None, "_saved": None, "_validating": contextlib.ExitStack()}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if not isinstance(trainer.strategy, Adapter):
            raise ShardwiseError(
                f"ShardedWeightAveraging needs a shardwise strategy, not {type(trainer.strategy).__name__}. "
                "Use strategy='shardwise_ddp', or Lightning's EMAWeightAveraging."
            )
        self._average = self._saved = None

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._average = trainer.strategy.engine.average_weights(pl_module, self.decay)
        self._latest_step: int | None = None
        if self._saved is not None:
            (state, count), self._saved = self._saved, None
            if isinstance(state, InFolder):
                state.load(trainer.strategy.engine, average=self._average)
            else:
                # A weight that the checkpoint leaves out is frozen, and so is its own average.
                saved = {compat.plain_key(key): value for key, value in state.items()}
                for name, part in self._average.parts().items():
                    for box in part.boxes if name in saved else ():
                        box.values.copy_(box.within(saved[name]))
                self._average.resume_at(count)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._latest_step = trainer.global_step

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        step = trainer.global_step - 1
        is_due = step >= self.update_starting_at_step and step % self.update_every_n_steps == 0
        if is_due and trainer.global_step != self._latest_step and self._average is not None:
            self._average.update()

    def on_validation_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._average is not None and self._average.count:
            self._validating.enter_context(self._average.applied())

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        """Lightning runs its checkpoint callbacks last, so they see the trained weights again."""
        self._validating.close()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._average is not None and self._average.count:
            self._average.copy_to_model()
        self._average = None

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._average is not None and self._average.count:
            checkpoint["current_model_state"] = checkpoint["state_dict"]
            if trainer.strategy.checkpoint_format == "sharded":
                checkpoint["state_dict"] = self._average
            else:
                with live_states([pl_module]):
                    whole = self._average.full_state_dict()
                checkpoint["state_dict"] = {
                    key: whole.get(compat.plain_key(key), value)
                    for key, value in checkpoint["state_dict"].items()
                }
            checkpoint["averaging_state"] = {"n_averaged": torch.tensor(self._average.count)}

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit" and "averaging_state" in checkpoint:
            self._saved = checkpoint["state_dict"], int(checkpoint["averaging_state"]["n_averaged"])
            trainer.strategy.load_model_state_dict(
                {"state_dict": checkpoint["current_model_state"]}, pl_module.strict_loading
            )
