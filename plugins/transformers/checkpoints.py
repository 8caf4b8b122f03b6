"""The part of the mixin that saves and resumes.

A checkpoint is a folder that `from_pretrained` reads, and the engine's checkpoint too. A run resumes from the
latter, which has checksums, and fits any engine and number of ranks.
"""

import contextlib
import json
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn

from shardwise.engines import Engine
from shardwise.engines.errors import CheckpointError
from shardwise.plugins.common.agreement import on_rank_zero
from shardwise.plugins.transformers import folders
from shardwise.plugins.transformers.loader import AcceleratedLoader
from shardwise.plugins.transformers.saving import save_pretrained

if TYPE_CHECKING:
    from transformers import Trainer as _Trainer
else:
    _Trainer = object

T = TypeVar("T")


class Checkpointing(_Trainer):
    engine: Engine
    args: Any
    model: Any
    optimizer: Any
    #: Where Trainer writes while a checkpoint is being saved.
    _saving_in: Path | None = None
    _train_loader: Any = None
    #: The progress in the checkpoint that this run resumes from. None for a stock Trainer's.
    _progress: dict[str, Any] | None = None

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:
            run = Path(self.args.output_dir)
            found = self._on_rank_zero(f"Cannot resume from {run}.", lambda: folders.newest(run))
            resume_from_checkpoint = found or True  # Trainer says that there is none
        if isinstance(resume_from_checkpoint, os.PathLike):
            resume_from_checkpoint = os.fspath(resume_from_checkpoint)
        self._progress = None
        if isinstance(resume_from_checkpoint, str):
            resume_from_checkpoint = self._open_checkpoint(resume_from_checkpoint)
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _open_checkpoint(self, path: str) -> str:
        """Reads its progress, and returns the folder where Trainer finds its own state."""
        self._progress = self._on_rank_zero(f"Cannot resume from {path}.", lambda: _progress_in(Path(path)))
        return path

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if not isinstance(dataloader, AcceleratedLoader):
            return super().get_resumed_dataloader(dataloader, num_batches)
        if not self._restores_loader:
            self._train_loader = dataloader.without_first(num_batches)
        return self._train_loader

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        if state_dict:  # whole already
            super()._save(output_dir, state_dict)
            return

        def add_files(folder: Path) -> None:
            processor = self.processing_class or getattr(self.data_collator, "tokenizer", None)
            if processor is not None:
                processor.save_pretrained(folder)
            torch.save(self._args_to_save(), folder / "training_args.bin")

        save_pretrained(self.engine, self.model, output_dir or self.args.output_dir, also=add_files)

    def _args_to_save(self) -> Any:
        return self.args

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        run = Path(self._get_output_dir(trial))
        checkpoint = run / f"checkpoint-{self.state.global_step}"
        refusal = f"Cannot save {checkpoint}, and the earlier checkpoints are unchanged."
        self._on_rank_zero(refusal, lambda: folders.recover(run))
        self._write_trainers_files(run / folders.SAVING, model, trial)
        self.state.best_model_checkpoint = self._on_rank_zero(refusal, lambda: self._make_draft(checkpoint))
        with self._resumable(with_weights=not self.args.save_only_model, with_loader=True) as objects:
            self.engine.save(folders.draft_of(checkpoint), step=self.state.global_step, **objects)
        self._on_rank_zero(f"Cannot finish {checkpoint}.", lambda: self._commit(checkpoint))
        if self.args.push_to_hub:
            self._push_from_checkpoint(os.fspath(checkpoint))

    def _write_trainers_files(self, run: Path, model: nn.Module, trial: Any) -> None:
        best, self._saving_in = self.state.best_model_checkpoint, run
        try:
            super()._save_checkpoint(model, trial)
        finally:
            self.state.best_model_checkpoint, self._saving_in = best, None

    def _make_draft(self, checkpoint: Path) -> str | None:
        """Returns the best checkpoint, which Trainer has looked for in the wrong folder."""
        state = self.state
        best = checkpoint.with_name(f"checkpoint-{state.best_global_step}")
        if state.best_global_step and (best == checkpoint or best.is_dir()):
            state.best_model_checkpoint = os.fspath(best)
        self._write_progress(checkpoint.parent / folders.SAVING / checkpoint.name)
        folders.make_draft(checkpoint)
        return state.best_model_checkpoint

    def _write_progress(self, written: Path, **more: Any) -> None:
        loader = self._train_loader
        self.state.save_to_json(os.fspath(written / folders.TRAINER_STATE))
        progress = more | {
            "has_state": not self.args.save_only_model,
            "step_size": self.get_total_train_batch_size(self.args),
        }
        if isinstance(loader, AcceleratedLoader):
            progress |= {key: loader.state_dict()[key] for key in ("iteration", "position")}
        (written / folders.PROGRESS).write_text(json.dumps(progress, indent=2) + "\n")

    def _commit(self, checkpoint: Path) -> None:
        folders.commit(checkpoint)
        best = self.state.best_model_checkpoint
        # By name, because a resumed run may spell the folder in another way.
        spared = None if best is None else checkpoint.with_name(Path(best).name)
        folders.prune(checkpoint.parent, self.args.save_total_limit, spared)

    def _get_output_dir(self, trial: Any) -> str:
        return super()._get_output_dir(trial) if self._saving_in is None else os.fspath(self._saving_in)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._saving_in is None:
            super()._push_from_checkpoint(checkpoint_folder)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        """The engine's checkpoint holds them, with the loss scale and the random state."""

    _save_scaler = _save_rng_state = _save_optimizer_and_scheduler

    def _init_training_state(self, max_steps: int, steps_per_epoch: int, *args: Any) -> tuple[int, int]:
        """Trainer works the position out from the step, which holds only while the combined batch stays."""
        epochs, batches = super()._init_training_state(max_steps, steps_per_epoch, *args)
        if self._progress is None or "position" not in self._progress:
            return epochs, batches
        size = self.get_total_train_batch_size(self.args)
        if size != self._progress["step_size"] and self.engine.rank == 0:
            warnings.warn(
                f"The run took {self._progress['step_size']} samples a step and now takes {size}. It goes on at "
                "the same sample, but its schedule counts steps. To keep the combined batch, change "
                "per_device_train_batch_size or gradient_accumulation_steps.",
                stacklevel=2,
            )
        steps = 0 if self.args.ignore_data_skip else self._progress["position"] // size
        return self._progress["iteration"], steps * self.args.gradient_accumulation_steps

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, *args: Any) -> Any:
        self._train_loader = train_dataloader
        return super()._prepare_for_training(max_steps, train_dataloader, *args)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """`train` calls it before the model is prepared, and then the weights come with the optimizer."""
        if not self.is_in_train:
            self._load_weights(resume_from_checkpoint)

    def _load_best_model(self) -> None:
        self._load_weights(self.state.best_model_checkpoint)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        has_state = self._progress is not None and self._progress["has_state"]
        if not has_state:
            self._load_weights(checkpoint)
        if self._progress is None:
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        with self._resumable(with_weights=has_state, with_loader=self._restores_loader) as objects:
            self.engine.load(checkpoint, **objects)

    def _load_scaler(self, checkpoint: str | None) -> None:
        if self.engine.scaler is not None:
            super()._load_scaler(checkpoint)

    def _load_weights(self, folder: Any) -> None:
        self.engine.load(folder, strict=False, model=self.accelerator.prepare(self.model))

    @property
    def _restores_loader(self) -> bool:
        return bool(self._progress and self._progress.get("position") and not self.args.ignore_data_skip)

    @contextlib.contextmanager
    def _resumable(self, *, with_weights: bool, with_loader: bool) -> Iterator[dict[str, Any]]:
        """What the engine saves or loads. A PEFT model's frozen weights are left out, as Trainer leaves them."""
        objects: dict[str, Any] = {}
        if with_loader and isinstance(self._train_loader, AcceleratedLoader):
            objects["loader"] = self._train_loader
        if with_weights:
            objects |= {
                "model": self.model,
                "optimizer": self.optimizer.optimizer,
                "scheduler": self.lr_scheduler,
            }
        has_adapters = bool(getattr(self.model, "peft_config", None))
        with (
            self.model.register_state_dict_post_hook(_drop_frozen)
            if has_adapters
            else contextlib.nullcontext()
        ):
            yield objects

    def _on_rank_zero(self, refusal: str, work: Callable[[], T]) -> T:
        """All ranks get its result, or raise its error."""

        def explained() -> T:
            try:
                return work()
            except (OSError, ValueError, CheckpointError) as error:
                raise CheckpointError(f"{refusal} {error}") from None

        return on_rank_zero(self.engine, explained, label="Trainer's checkpoints", kind=CheckpointError)


def _progress_in(checkpoint: Path) -> dict[str, Any] | None:
    if not (checkpoint / folders.TRAINER_STATE).is_file():
        raise CheckpointError(
            f"It has no {folders.TRAINER_STATE}, so it is no checkpoint or an unfinished one. Pass "
            "resume_from_checkpoint=True for the newest whole one in output_dir."
        )
    if (checkpoint / folders.REPLACED).exists():
        raise CheckpointError(
            "It was copied from a store while it was being saved over. Resume from its URL."
        )
    has_progress = (checkpoint / folders.PROGRESS).is_file()
    if has_progress != folders.is_checkpoint(checkpoint):
        raise CheckpointError("It lacks a file, so it is damaged or an unfinished copy. Use an earlier one.")
    return json.loads((checkpoint / folders.PROGRESS).read_bytes()) if has_progress else None


def _drop_frozen(model: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if not parameter.requires_grad:
            state.pop(prefix + name, None)
