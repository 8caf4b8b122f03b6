"""The Trainer's checkpoints: by default the ordinary file of one plain device."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from shardwise.engines import compat
from shardwise.engines.checkpoint import remove
from shardwise.engines.errors import CheckpointError, ConfigError
from shardwise.plugins.common.agreement import any_rank, on_every_rank, on_rank_zero
from shardwise.plugins.common.overrides import Overrides
from shardwise.plugins.common.state import made_whole, own_state_dict
from shardwise.plugins.lightning import internals
from shardwise.plugins.lightning.folders import (
    InFolder,
    can_locate,
    is_folder,
    last_checkpoint,
    mark_as_latest,
    named_optimizers,
    open_folder,
    save_file,
    save_folder,
)
from shardwise.plugins.lightning.loaders import SharedLoaders
from shardwise.plugins.lightning.precision import unwrapped


class Checkpointing(SharedLoaders):
    """Only rank 0's state is written, but the others' `on_save_checkpoint` expects all the keys too."""

    #: Loads weights that had nowhere to go before the module was prepared.
    _load_later: Callable[[], object] | None = None
    #: The module, or the part of it that a pipeline splits.
    _spread: nn.Module
    #: The optimizers whose state the engine holds in shards.
    _bound: Sequence[Optimizer] = ()
    #: Whether this is the only save of the trained weights, which no hook's edits may then prevent.
    _is_rescue = False
    #: In a parent: the entries of a checkpoint that only the spawned ranks had objects for.
    _handed_back: Mapping[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        """The next run's ranks have no use for the last one's optimizer state."""
        return super().__getstate__() | {"_handed_back": {}}

    def lightning_module_state_dict(self) -> dict[str, Any]:
        if self._is_abandoned:
            raise CheckpointError(
                "The last run failed on some ranks only, so the others' shards cannot be gathered. "
                "Resume from a checkpoint that was saved before."
            )
        if self._prepared is None or self.checkpoint_format != "full":
            return super().lightning_module_state_dict()
        return made_whole(self.engine, self._prepared, own_state_dict(self._prepared))

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        optimizer = unwrapped(optimizer)
        if self._prepared is not None and self.checkpoint_format == "full" and optimizer.param_groups:
            self._bind(optimizer)
            return self.engine.full_optimizer_state_dict(optimizer) or optimizer.state_dict()
        return super().optimizer_state(optimizer)

    def _bind(self, optimizer: Optimizer) -> None:
        """A callback may give the Trainer other optimizers in the middle of a run."""
        if self._prepared is not None and optimizer.param_groups and optimizer not in self._bound:
            self.engine.prepare(self._spread, optimizer)
            self._bound = [*self._bound, optimizer]

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if storage_options is not None and self.checkpoint_format != "full":
            raise ConfigError(
                "Sharded checkpoints take no storage_options. Remove them, or use checkpoint_format='full'."
            )
        module = self._trainer.lightning_module
        if self._device is None and "optimizer_states" in checkpoint:
            checkpoint = {**checkpoint, **self._handed_back}
        with self._connected() as engine:
            checkpoint = self._with_positions(engine, checkpoint)
            if self._prepared is not None and self._shards_weights:
                checkpoint = _without_live_modules(checkpoint, module)
            if self.checkpoint_format != "full":
                # As for a file, rank 0's path counts.
                path = engine.broadcast(str(filepath), label="saving a checkpoint")
                save_folder(
                    engine, path, checkpoint, module, self._real_optimizers, strict=not self._is_rescue
                )
                return
            if self._prepared is not None:  # a hook may have added the model's own tensors
                checkpoint = made_whole(engine, module, checkpoint)
            save_file(engine, self._host, self.checkpoint_io, checkpoint, filepath, storage_options)
        if self.is_global_zero and self._writes_plain_files and can_locate(filepath):
            mark_as_latest(filepath, [one for one in self._model_checkpoints if one.save_last])

    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero and self.checkpoint_format != "full" and is_folder(filepath):
            remove(filepath)
        else:
            super().remove_checkpoint(filepath)

    def chosen_checkpoint(self, select: Callable[[], Any], asked: Any) -> Any:
        """All ranks must call. Rank 0's, unless the user gave a path: nodes may see other files, or other times."""
        label, saving = "choosing the checkpoint to load", self._model_checkpoints
        others = len(self._trainer.checkpoint_callbacks) - len(saving)
        is_ours = self._writes_plain_files and all(can_locate(callback.dirpath) for callback in saving)
        if asked == "last" and is_ours and not others:
            found = on_rank_zero(
                self.engine, lambda: last_checkpoint(saving), label=label, kind=CheckpointError
            )
            if found is not None:
                return found
            with Overrides() as overrides:  # for Lightning's warning that there is none
                for callback in saving:
                    internals.LAST_CHECKPOINTS.set(overrides, callback, lambda trainer: set())
                return select()
        own = on_every_rank(self.engine, select, label=label, kind=CheckpointError)
        rank_zeros = self.engine.broadcast(own, label=label)
        return own if own and rank_zeros and asked not in (None, "last", "best", "hpc") else rank_zeros

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        label, load = "loading a checkpoint", super().load_checkpoint
        if self._overrides is None and not is_folder(checkpoint_path):  # any rank may read a file by itself
            return load(checkpoint_path, weights_only)
        with self._connected() as engine:
            together = functools.partial(on_every_rank, engine, label=label, kind=CheckpointError)
            is_sharded = together(lambda: is_folder(checkpoint_path))
            if any_rank(engine, is_sharded, label=label)[0]:
                checkpoint = open_folder(engine, str(checkpoint_path), weights_only)
            else:
                checkpoint = together(lambda: load(checkpoint_path, weights_only))
            steps = engine.all_gather_object(checkpoint.get("global_step"), label=label)
        if len(set(steps)) > 1:
            raise CheckpointError(
                f"The ranks have read checkpoints of different steps ({', '.join(map(str, steps))}). "
                "Give all the same path, on a file system that all nodes share."
            )
        self._take_own_position(checkpoint)
        return checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        module, state = self._trainer.lightning_module, checkpoint["state_dict"]
        is_waiting = self._overrides is not None and self._prepared is not module
        if isinstance(state, InFolder):
            if is_waiting:
                self._load_later = functools.partial(state.load_weights, self.engine, module, strict)
                return
            with self._connected() as engine:
                state.load_weights(engine, module, strict)
            return
        checkpoint = {**checkpoint, "state_dict": _under_own_keys(state, module)}
        load = functools.partial(super().load_model_state_dict, checkpoint, strict)
        is_meta = any(parameter.is_meta for parameter in module.parameters())
        # A 16-bit module would round the masters away.
        if is_waiting and (is_meta or self.engine.options.master_weights):
            self._load_later = load
        if not (is_waiting and is_meta):
            load()

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        optimizers, states = self._real_optimizers, checkpoint["optimizer_states"]
        if isinstance(states, InFolder):
            if optimizers:
                states.load(self.engine, strict=True, **named_optimizers(optimizers))
            return
        # Lightning would go on to move the state to the device, from which cpu_offload keeps it away.
        for optimizer, state in zip(optimizers, states, strict=False):
            optimizer.load_state_dict(state)

    @property
    def _real_optimizers(self) -> list[Optimizer]:
        """Lightning makes up one without groups for a module that has none."""
        return [optimizer for optimizer in map(unwrapped, self.optimizers) if optimizer.param_groups]

    @property
    def _model_checkpoints(self) -> list[Any]:
        kind = self._host.module("callbacks").ModelCheckpoint
        return [callback for callback in self._trainer.checkpoint_callbacks if isinstance(callback, kind)]

    @property
    def _writes_plain_files(self) -> bool:
        return type(self.checkpoint_io) is self._host.module("plugins").TorchCheckpointIO


def _without_live_modules(checkpoint: dict[str, Any], module: Any) -> dict[str, Any]:
    """`save_hyperparameters` keeps a submodule that was an argument, which is now in shards.

    The copy that it made then serves as well, because `state_dict` has the weights.
    """
    key, own = module.CHECKPOINT_HYPER_PARAMS_KEY, set(module.modules())
    if not isinstance(given := checkpoint.get(key), dict):
        return checkpoint
    live = [name for name, value in given.items() if isinstance(value, nn.Module) and value in own]
    initial = module.hparams_initial if live else {}
    return checkpoint | {key: given | {name: initial[name] for name in live if name in initial}}


def _under_own_keys(state: Any, module: nn.Module) -> Any:
    """A compiled part of a model adds to its keys, so a checkpoint loads whichever side was compiled."""
    names = [name for name, _ in (*module.named_parameters(remove_duplicate=False), *module.named_buffers())]
    own = {compat.plain_key(name): name for name in names}
    renamed = {key: own.get(compat.plain_key(key), key) for key in state if isinstance(key, str)}
    if not isinstance(state, dict) or all(key == name for key, name in renamed.items()):
        return state
    changed = copy.copy(state)
    changed.clear()
    changed.update((renamed.get(key, key), value) for key, value in state.items())
    return changed
