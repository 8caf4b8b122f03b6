"""The part of the mixin that saves to an object store and resumes from one. No two ranks share a folder."""

import contextlib
import copy
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import nn

from shardwise.engines.checkpoint.storage import DiskPath, Location, is_url, locate
from shardwise.engines.errors import CheckpointError, ConfigError
from shardwise.engines.pretrained import draft
from shardwise.plugins.common.agreement import on_every_rank
from shardwise.plugins.transformers import folders, store_folders
from shardwise.plugins.transformers.checkpoints import Checkpointing
from shardwise.plugins.transformers.staging import Staging


class StoreCheckpointing(Checkpointing):
    _staging: Staging | None = None
    #: The URL that this run resumes from, and the best checkpoint that it names, if that is in a store.
    _resumed_url: str | None = None
    _resumed_best: str | None = None
    #: Holds Trainer's state from that URL, on each rank.
    _resumed_folder = ""
    _has_saved = False

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._check_output_dir()
        self._resumed_url = self._resumed_best = None
        with (
            tempfile.TemporaryDirectory(prefix="shardwise-") as self._resumed_folder,
            self._staged() as staging,
        ):
            if staging is None:
                return super().train(resume_from_checkpoint, *args, **kwargs)
            self._on_every_rank(staging, lambda: staging.check_writable(self.engine.rank))
            if resume_from_checkpoint is True:
                resume_from_checkpoint = self._newest(staging)
            output = super().train(resume_from_checkpoint, *args, **kwargs)
            self._on_every_rank(staging, staging.upload)
            if self.args.save_total_limit == 1 and (best := self.state.best_model_checkpoint) is not None:
                self._on_rank_zero(  # as Trainer does in a folder
                    f"Cannot remove the checkpoints other than {best}.",
                    lambda: store_folders.keep_only(locate(best), staging.run),
                )
            return output

    def save_metrics(self, *args: Any, **kwargs: Any) -> None:
        self._write_and_upload(super().save_metrics, *args, **kwargs)

    def save_state(self) -> None:
        self._write_and_upload(super().save_state)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        self._write_and_upload(super().create_model_card, *args, **kwargs)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        self._refuse_in_store("push_to_hub")
        return super().push_to_hub(*args, **kwargs)

    def hyperparameter_search(self, *args: Any, **kwargs: Any) -> Any:
        self._refuse_in_store("hyperparameter_search")
        return super().hyperparameter_search(*args, **kwargs)

    def _check_output_dir(self) -> None:
        run = locate(
            self.args.output_dir
        )  # refuses a missing driver, and a URL that has been through pathlib
        if is_url(self.args.output_dir) and isinstance(run, DiskPath):  # file://
            self.args.output_dir = str(run)
        for name in ("push_to_hub", "enable_jit_checkpoint"):
            if getattr(self.args, name):
                self._refuse_in_store(name)

    def _refuse_in_store(self, feature: str) -> None:
        if is_url(self.args.output_dir) or self._active_staging is not None:
            raise ConfigError(
                f"{feature} needs a folder as output_dir, not a URL. Do without it, or pass a folder that all "
                "ranks share and call trainer.save_model(url) at the end."
            )

    @property
    def _active_staging(self) -> Staging | None:
        staging = self._staging
        return staging if staging and self.args.output_dir == os.fspath(staging.folder) else None

    def _begin_staging(self) -> None:
        if is_url(url := self.args.output_dir):
            if self._staging is None or self._staging.url != url:
                self._staging = Staging(url)
            self.args.output_dir = os.fspath(self._staging.folder)

    def _end_staging(self) -> None:
        if (staging := self._active_staging) is not None:
            self.args.output_dir = staging.url

    @contextlib.contextmanager
    def _staged(self) -> Iterator[Staging | None]:
        """Inside it, Trainer and its callbacks see a local folder in place of a URL."""
        is_outermost = self._active_staging is None
        self._begin_staging()
        try:
            yield self._active_staging
        finally:
            if is_outermost:
                self._end_staging()

    def _write_and_upload(self, write: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        """Rank 0 may call it alone. During `train` the upload is left to the next that all ranks make."""
        is_outermost = self._active_staging is None
        with self._staged() as staging:
            write(*args, **kwargs)
            if staging is not None and is_outermost:
                staging.upload()

    def _args_to_save(self) -> Any:
        if (staging := self._active_staging) is None:
            return self.args
        args = copy.copy(self.args)
        args.output_dir = staging.url
        return args

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        target = output_dir or self.args.output_dir
        if (staging := self._active_staging) is not None:
            target = staging.url_of(target)
        if not (state_dict and is_url(target)):
            super()._save(target, state_dict)
        elif self.args.should_save:
            with tempfile.TemporaryDirectory(prefix="shardwise-") as folder:
                super()._save(folder, state_dict)
                draft.upload(Path(folder), locate(target))

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        with self._staged() as staging:
            if staging is None:
                super()._save_checkpoint(model, trial)
                return
            checkpoint = staging.run / f"checkpoint-{self.state.global_step}"
            try:
                self._write_trainers_files(staging.saving, model, trial)
                self._on_every_rank(staging, staging.upload)
                best = self._on_rank_zero(
                    f"Cannot save {checkpoint}, and the earlier checkpoints still resume.",
                    lambda: self._upload_trainers_files(staging.saving / checkpoint.name, checkpoint),
                )
            finally:
                shutil.rmtree(staging.saving, ignore_errors=True)
            with self._resumable(with_weights=not self.args.save_only_model, with_loader=True) as objects:
                # Always with the weights, so that a rank can read just its part of them.
                objects["model"] = self.model
                self.engine.save(str(checkpoint), step=self.state.global_step, **objects)
            self.state.best_model_checkpoint, self._has_saved = best, True
            self._on_rank_zero(
                f"Saved {checkpoint}, but cannot remove what it replaces.",
                lambda: store_folders.tidy(checkpoint, self.args.save_total_limit, best),
            )

    def _upload_trainers_files(self, written: Path, checkpoint: Location) -> str | None:
        """Returns the best checkpoint."""
        state = self.state
        best = checkpoint.parent / f"checkpoint-{state.best_global_step}"
        if state.best_global_step and (best == checkpoint or store_folders.is_whole(best)):
            state.best_model_checkpoint = str(best)
        self._write_progress(written, has_weights=True)
        store_folders.upload(written, checkpoint)
        return state.best_model_checkpoint

    def _upload_after_save(self) -> None:
        """What callbacks have added to the checkpoint."""
        has_saved, self._has_saved = self._has_saved, False
        if has_saved and (staging := self._active_staging) is not None:
            self._on_every_rank(staging, staging.upload)

    def _newest(self, staging: Staging) -> str:
        found = self._on_rank_zero(
            f"Cannot resume from {staging.url}.", lambda: str(store_folders.newest(staging.run) or "")
        )
        if not found:
            raise ValueError(f"No valid checkpoint found in output directory ({staging.url})")  # as Trainer's
        return found

    def _open_checkpoint(self, path: str) -> str:
        if not is_url(path):
            return super()._open_checkpoint(path)
        state, self._progress, self._resumed_best = self._on_rank_zero(
            f"Cannot resume from {path}.", lambda: _read_states(locate(path))
        )
        Path(self._resumed_folder, folders.TRAINER_STATE).write_text(json.dumps(state))
        self._resumed_url = path
        return self._resumed_folder

    def _init_training_state(self, max_steps: int, steps_per_epoch: int, *args: Any) -> tuple[int, int]:
        position = super()._init_training_state(max_steps, steps_per_epoch, *args)
        if self._resumed_best is not None:
            self.state.best_model_checkpoint = self._resumed_best
        return position

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(self._resumed_url or checkpoint)

    def _load_weights(self, folder: Any) -> None:
        if not is_url(folder):
            super()._load_weights(folder)
            return
        model = self.accelerator.prepare(self.model)
        with self._resumable(with_weights=False, with_loader=False):
            self.engine.load(folder, restore_rng=False, model=model)

    def _on_every_rank(self, staging: Staging, work: Callable[[], None]) -> None:
        def explained() -> None:
            try:
                work()
            except OSError as error:
                raise CheckpointError(
                    f"Cannot write to {staging.url}: {error}. Check the bucket, and each rank's access to it."
                ) from None

        on_every_rank(self.engine, explained, label="Trainer's uploads", kind=CheckpointError)


def _read_states(checkpoint: Location) -> tuple[dict[str, Any], dict[str, Any], str | None]:
    """Trainer's state, the progress, and the best checkpoint's URL, which Trainer would look for on the disk."""
    texts = store_folders.states_of(checkpoint)
    state, progress = json.loads(texts[folders.TRAINER_STATE]), json.loads(texts[folders.PROGRESS])
    if not (progress["has_state"] or progress.get("has_weights")):
        raise CheckpointError("It was saved to a disk with save_only_model. Download it, and pass its path.")
    best = state["best_model_checkpoint"]
    if not (is_url(best) and store_folders.is_whole(locate(best))):
        return state, progress, None
    return state | {"best_model_checkpoint": None}, progress, best
