"""The part of the mixin that saves and resumes.

A checkpoint is a folder that `from_pretrained` reads, and the engine's checkpoint too. A run resumes from the
latter, which has checksums, and fits any engine and number of ranks. Trainer is told through its arguments to
leave the optimizer, the random state and the old checkpoints alone.
"""

import contextlib
import functools
import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers.trainer
from torch import nn
from transformers import Trainer

from shardwise.engines import pretrained
from shardwise.engines.checkpoint import Draft, Location, is_checkpoint, is_url, locate, merge, peek
from shardwise.engines.errors import CheckpointError
from shardwise.engines.hosting import quantized
from shardwise.plugins.common.agreement import on_rank_zero
from shardwise.plugins.common.overrides import Overrides
from shardwise.plugins.transformers import folders
from shardwise.plugins.transformers.folders import TRAINER_STATE
from shardwise.plugins.transformers.loader import AcceleratedLoader
from shardwise.plugins.transformers.saving import save_pretrained
from shardwise.plugins.transformers.staging import Staging

T = TypeVar("T")


class Checkpointing(Staging):
    model: Any
    optimizer: Any
    #: The last checkpoint of this call of `train`.
    _saved: Location | None = None
    #: The checkpoints of a stock Trainer that led to this run.
    _stock_line: tuple[str, ...] = ()
    #: In place of the training loader, for the epoch in which a run resumes.
    _rest_of_epoch: AcceleratedLoader | None = None

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """All ranks must call. A subclass's own way to save gets whole weights."""
        folder = str(self._location_of(output_dir or self.args.output_dir))

        def add_files(draft: Path) -> None:
            processor = self.processing_class or getattr(self.data_collator, "tokenizer", None)
            if processor is not None:
                processor.save_pretrained(draft)
            torch.save(self.args, draft / "training_args.bin")

        with self._passing(**self._given):  # they are saved too
            if self._saves_in_its_own_way:
                self.engine.check_agreement(label="save_model")
                # A library's `save_model` may expect all ranks, and Trainer's `_save` is for one.
                save = functools.partial(super().save_model, _internal_call=True)
                pretrained.save_with(
                    save, self.model, folder, self.engine.parallelism, everywhere=self._has_own_save_model
                )
            else:
                save_pretrained(self.engine, self.model, folder, also=add_files)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    @property
    def _has_own_save_model(self) -> bool:
        return super().save_model.__func__ is not Trainer.save_model  # type: ignore[attr-defined]

    @property
    def _saves_in_its_own_way(self) -> bool:
        return self._has_own_save_model or type(self)._save is not Trainer._save

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        with self._staged(), contextlib.ExitStack() as drafts:
            name = f"checkpoint-{self.state.global_step}"
            checkpoint = self._location_of(self._get_output_dir(trial)) / name
            refusal = f"Cannot save {checkpoint}, and the earlier checkpoints still resume."
            output, best = locate(self.args.output_dir), self.state.best_model_checkpoint
            scratch = self._on_rank_zero(
                refusal, lambda: drafts.enter_context(_scratch_in(output, checkpoint))
            )
            with self._passing(
                output_dir=scratch, save_only_model=True, save_total_limit=None, push_to_hub=False
            ):
                super()._save_checkpoint(model, trial)
                written = Path(self._get_output_dir(trial), name)
            self.state.best_model_checkpoint = best
            draft: Any = None

            def begin() -> tuple[str, str | None, str]:
                nonlocal draft
                draft = drafts.enter_context(Draft(checkpoint))
                state = self._state_text(written, checkpoint)
                written.replace(draft.path)
                merge(Path(scratch), output)  # what a subclass has written beside the checkpoint
                if not draft.is_renamed:
                    checkpoint.remove([TRAINER_STATE])
                    draft.commit()
                return (
                    str(draft.path if draft.is_renamed else checkpoint),
                    self.state.best_model_checkpoint,
                    state,
                )

            def finish() -> None:
                (locate(place) / TRAINER_STATE).write(state.encode())
                if draft.is_renamed:
                    draft.commit()
                if (limit := self._given_value("save_total_limit") or 0) > 0:
                    folders.prune(checkpoint, limit, self.state.best_model_checkpoint)

            place, self.state.best_model_checkpoint, state = self._on_rank_zero(refusal, begin)
            self._save_state(place, state, in_place=place == str(checkpoint))
            self._on_rank_zero(f"Cannot finish {checkpoint}.", finish)
        self._saved = checkpoint
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(checkpoint))

    def _state_text(self, written: Path, checkpoint: Location) -> str:
        """With the best checkpoint, which Trainer has looked for in the wrong folder."""
        best = checkpoint.parent / f"checkpoint-{self.state.best_global_step}"
        if self.state.best_global_step and (best == checkpoint or best.is_folder()):
            self.state.best_model_checkpoint = str(best)
        self.state.save_to_json(os.fspath(file := written / TRAINER_STATE))
        text = file.read_text()
        file.unlink()
        return text

    def _save_state(self, place: str, state: str, *, in_place: bool) -> None:
        """In place, only what the manifest lists is sure to be of one save."""
        progress = {
            "step_size": self.get_total_train_batch_size(self.args),
            "stock": self._stock_line,
            "state": state,
        }
        keywords = [] if self.args.save_only_model else ["model", "optimizer", "scheduler"]
        if in_place or self._saves_in_its_own_way:
            keywords.append("model")
        if isinstance(loader := self._train_loader, AcceleratedLoader):
            progress |= {key: loader.state_dict()[key] for key in ("iteration", "position")}
        with self._objects([*keywords, "loader"]) as objects:
            self.engine.save(place, step=self.state.global_step, trainer=progress, **objects)

    @contextlib.contextmanager
    def _resuming(self, checkpoint: Any) -> Iterator[str | None]:
        """Yields the folder that Trainer resumes from. The engine loads the rest when training begins."""
        if checkpoint is True:
            run = self._location_of(self.args.output_dir)
            checkpoint = self._on_rank_zero(f"Cannot resume from {run}.", lambda: folders.newest(run))
            if checkpoint is None:
                raise ValueError(f"No valid checkpoint found in output directory ({run})")  # as Trainer's
        if not checkpoint:
            yield None
            return
        source, refusal = locate(checkpoint), f"Cannot resume from {checkpoint}."
        saved = self._on_rank_zero(refusal, lambda: folders.read(source))
        self._stock_line = saved.progress.get("stock", ())
        if not saved.keywords:
            is_here = source.absolute().parent == locate(self.args.output_dir).absolute()
            self._stock_line = tuple(
                self._on_rank_zero(refusal, lambda: folders.stock_line(source) * is_here)
            )
        if not self.args.auto_find_batch_size:  # transformers 4 would take the saved one
            saved.state["train_batch_size"] = self.args.train_batch_size
        with tempfile.TemporaryDirectory(prefix="shardwise-") as folder, Overrides() as overrides:
            left_out = {TRAINER_STATE, "scaler.pt" if self.engine.scaler is None else None}
            for name in set(source.names()) - left_out if isinstance(source.given, Path) else ():
                Path(folder, name).symlink_to(str(source.absolute() / name))
            (file := Path(folder, TRAINER_STATE)).write_text(json.dumps(saved.state))
            overrides.around(self, "set_initial_training_values", functools.partial(self._place, saved, file))
            overrides.before(self.callback_handler, "on_train_begin", lambda: self._restore(source, saved))
            overrides.before(
                self.callback_handler, "on_epoch_begin", lambda: setattr(self, "_rest_of_epoch", None)
            )
            overrides.around(transformers.trainer, "skip_first_batches", functools.partial(self._skip, saved))
            overrides.restore_later(self, "_rest_of_epoch")
            yield folder

    def _place(
        self, saved: folders.Saved, file: Path, count: Callable[..., Any], args: Any, loader: Any, *more: Any
    ) -> Any:
        """Trainer works the position out from the step, so it is shown the step that gives the right one."""
        counts = count(args, loader, *more)
        if "position" in (progress := saved.progress) and isinstance(loader, AcceleratedLoader):
            size, steps_per_epoch = self.get_total_train_batch_size(self.args), counts[1]
            if size != progress["step_size"] and self.engine.rank == 0:
                warnings.warn(
                    f"The run took {progress['step_size']} samples a step and now takes {size}. It goes on at "
                    "the same sample, but its schedule counts steps. To keep the combined batch, change "
                    "per_device_train_batch_size or gradient_accumulation_steps.",
                    stacklevel=1,
                )
            steps = progress["position"] // (loader.total_batch_size * args.gradient_accumulation_steps)
            step = progress["iteration"] * steps_per_epoch + min(steps, steps_per_epoch - 1)
            file.write_text(json.dumps(saved.state | {"global_step": step}))
        return counts

    def _restore(self, source: Location, saved: folders.Saved) -> None:
        step, best = saved.state["global_step"], saved.state["best_model_checkpoint"]
        self.state.global_step = self._globalstep_last_logged = self._initial_global_step = step
        if is_url(best):  # which Trainer has looked for on the disk
            is_there = self._on_rank_zero(f"Cannot look for {best}.", lambda: is_checkpoint(best))
            self.state.best_model_checkpoint = best if is_there else None
        if "model" not in saved.keywords:
            self._load_weights(str(source))
        if saved.keywords:
            with self._objects(
                [one for one in saved.keywords if one != "loader" or self._restores_loader(saved)]
            ) as objects:
                self.engine.load(source.given, **objects)

    def _restores_loader(self, saved: folders.Saved) -> bool:
        return bool(saved.progress.get("position")) and not self.args.ignore_data_skip

    def _skip(self, saved: folders.Saved, skip: Callable[..., Any], loader: Any, count: int) -> Any:
        if not isinstance(loader, AcceleratedLoader):
            return skip(loader, count)
        self._rest_of_epoch = loader if self._restores_loader(saved) else loader.without_first(count)
        return self._rest_of_epoch

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """`train` calls it before the model is prepared, and then the weights come with the optimizer."""
        if not self.is_in_train:
            self._load_weights(resume_from_checkpoint)

    def _load_best_model(self) -> None:
        self._load_weights(self.state.best_model_checkpoint)

    def _load_weights(self, folder: Any) -> None:
        model, source = self.accelerator.prepare(self.model), locate(folder)
        held = self._on_rank_zero(
            f"Cannot load {folder}.", lambda: list(peek(source)) if is_checkpoint(source) else []
        )
        if "model" in held and ("trainer" in held or is_url(folder)):
            with self._objects(["model"]) as objects:
                if "trainer" in held:  # for a model alone, the engine would read the files of save_pretrained
                    objects["trainer"] = {}
                self.engine.load(folder, restore_rng=False, **objects)
        else:
            self.engine.load(folder, strict=False, model=model)

    def _keep_only_the_best(self) -> None:
        """As Trainer does at the end, with a limit of one."""
        saved, best = self._saved, self.state.best_model_checkpoint
        if self._given_value("save_total_limit") == 1 and best is not None and saved is not None:
            refusal = f"Cannot remove the checkpoints other than {best}."
            self._on_rank_zero(refusal, lambda: folders.prune(saved, 0, best, spare_newest=False))

    @property
    def _train_loader(self) -> Any:
        return self.callback_handler.train_dataloader if self._rest_of_epoch is None else self._rest_of_epoch

    @contextlib.contextmanager
    def _objects(self, keywords: list[str]) -> Iterator[dict[str, Any]]:
        """What the engine saves or loads. A PEFT model's frozen weights are left out, as Trainer leaves them."""
        objects = {
            "model": self.model,
            "optimizer": getattr(self.optimizer, "optimizer", None),
            "scheduler": self.lr_scheduler,
        }
        if isinstance(self._train_loader, AcceleratedLoader):
            objects["loader"] = self._train_loader
        with contextlib.ExitStack() as hooks:
            if getattr(self.model, "peft_config", None):
                hooks.enter_context(self.model.register_state_dict_post_hook(_drop_frozen))
            yield {name: value for name, value in objects.items() if name in keywords}

    def _on_rank_zero(self, refusal: str, work: Callable[[], T]) -> T:
        """All ranks get its result, or raise its error."""

        def explained() -> T:
            try:
                return work()
            except (OSError, ValueError, CheckpointError) as error:
                raise CheckpointError(f"{refusal} {error}") from None

        return on_rank_zero(self.engine, explained, label="Trainer's checkpoints", kind=CheckpointError)


@contextlib.contextmanager
def _scratch_in(output: Location, checkpoint: Location) -> Iterator[str]:
    """An empty folder with the name of `output`, on its disk. It removes what a killed save has left."""
    # What is in a folder that stands for a URL would be uploaded.
    saving = Path(str(output if isinstance(checkpoint.given, Path) else output.parent), ".saving")
    for left in (saving, *saving.parent.glob(".checkpoint-*.draft")):
        shutil.rmtree(left, ignore_errors=True)
    (scratch := saving / (output.absolute().name or "output")).mkdir(parents=True)
    try:
        yield os.fspath(scratch)
    finally:
        shutil.rmtree(saving, ignore_errors=True)


def _drop_frozen(model: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if not parameter.requires_grad:
            state.pop(prefix + name, None)
    for layer, path in quantized.layers(model).items():
        for key in (*quantized.tensors(layer), quantized.notes_key(layer)):
            state.pop(f"{prefix}{path}.{key}", None)
