"""The Trainer's checkpoints: by default the ordinary file of one plain device."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch.optim import Optimizer

from shardwise.engines.errors import ConfigError
from shardwise.plugins.lightning.adapter import TrainerBase
from shardwise.plugins.lightning.folders import (
    InFolder,
    is_folder,
    named_optimizers,
    open_folder,
    save_folder,
)
from shardwise.plugins.lightning.precision import unwrapped


class Checkpointing(TrainerBase):
    """Only rank 0's state is written, but the others' `on_save_checkpoint` expects all the keys too."""

    #: Loads weights that had nowhere to go before the module was prepared.
    _load_later: Callable[[], object] | None = None

    def lightning_module_state_dict(self) -> dict[str, Any]:
        if self._prepared is not None and self.checkpoint_format == "full":
            return self.engine.full_state_dict(self._prepared) or super().lightning_module_state_dict()
        return super().lightning_module_state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        is_bound = self._prepared is not None and (self.keep_sharded or self._trainer.state.fn == "fit")
        if is_bound and self.checkpoint_format == "full":
            return self.engine.full_optimizer_state_dict(unwrapped(optimizer)) or optimizer.state_dict()
        return super().optimizer_state(optimizer)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if self.checkpoint_format == "full":
            super().save_checkpoint(checkpoint, filepath, storage_options)
            return
        if storage_options is not None:
            raise ConfigError(
                "Sharded checkpoints take no storage_options. Remove them, or use checkpoint_format='full'."
            )
        optimizers = list(map(unwrapped, self.optimizers))
        # As for a full checkpoint, rank 0's path counts: a name made of a metric may differ between ranks.
        save_folder(
            self.engine, self.broadcast(str(filepath)), checkpoint, self._trainer.lightning_module, optimizers
        )
        if self._prepared is None:  # after the run, which had closed the engine
            self.engine.close()

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        # Likewise, only rank 0's ModelCheckpoint is sure to know the name that "best" was saved under.
        best = [getattr(callback, "best_model_path", None) for callback in self._trainer.checkpoint_callbacks]
        rank_zeros = self.broadcast(checkpoint_path)
        path = rank_zeros if checkpoint_path in best else checkpoint_path
        if is_folder(path):
            return open_folder(self.engine, str(path), weights_only)
        return super().load_checkpoint(path, weights_only)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        module, state = self._trainer.lightning_module, checkpoint["state_dict"]
        if isinstance(state, InFolder):
            load = functools.partial(state.load_weights, self.engine, module, strict)
        else:
            load = functools.partial(super().load_model_state_dict, checkpoint, strict)
        needs_engine = isinstance(state, InFolder) or any(one.is_meta for one in module.parameters())
        if needs_engine and self._prepared is not module:
            self._load_later = load
        else:
            load()

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        optimizers, states = list(map(unwrapped, self.optimizers)), checkpoint["optimizer_states"]
        if isinstance(states, InFolder):
            states.load(self.engine, strict=True, **named_optimizers(optimizers))
            return
        # Lightning would go on to move the state to the device, from which cpu_offload keeps it away.
        for optimizer, state in zip(optimizers, states, strict=False):
            optimizer.load_state_dict(state)
