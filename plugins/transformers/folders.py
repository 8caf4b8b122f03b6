"""Trainer's `checkpoint-N` folders: each appears whole or not at all, and their order is that of saving.

Trainer writes its files under `.saving`. They move to `unfinished-checkpoint-N`, beside the others, where the
engine adds its own and gives the folder its place in their order. The last rename makes it `checkpoint-N`.
Only rank 0 calls these functions.
"""

import os
import re
import shutil
import warnings
from pathlib import Path

from shardwise.engines.checkpoint.folder import is_checkpoint
from shardwise.engines.checkpoint.history import in_order
from shardwise.engines.files import sync_folder

SAVING, _REMOVING, _UNFINISHED = ".saving", ".removing", "unfinished-"
TRAINER_STATE = "trainer_state.json"
#: Where the run stood. Only our checkpoints have this file.
PROGRESS = "shardwise_progress.json"
_WEIGHTS = re.compile(r"(pytorch_|adapter_)?model[.-]|trainer_state")
_NAME = re.compile(r"checkpoint-\d+")


def draft_of(checkpoint: Path) -> Path:
    return checkpoint.with_name(_UNFINISHED + checkpoint.name)


def recover(run: Path) -> None:
    """Finish a save that lacked only its rename, and remove what any other that was cut off has left."""
    for name in (SAVING, _REMOVING):
        shutil.rmtree(run / name, ignore_errors=True)
    for draft in run.glob(f"{_UNFINISHED}checkpoint-*"):
        if is_checkpoint(draft):
            commit(run / draft.name.removeprefix(_UNFINISHED))
        else:
            _remove(draft)


def make_draft(checkpoint: Path) -> None:
    written = checkpoint.parent / SAVING / checkpoint.name
    # A folder without weights holds what a subclass or a callback has put there for this save.
    if checkpoint.is_dir() and not any(_WEIGHTS.match(path.name) for path in checkpoint.iterdir()):
        for path in checkpoint.iterdir():
            if not (written / path.name).exists():
                path.rename(written / path.name)
    for path in filter(Path.is_file, written.rglob("*")):
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    written.rename(draft_of(checkpoint))
    shutil.rmtree(written.parent)


def commit(checkpoint: Path) -> None:
    if checkpoint.exists():
        _remove(checkpoint)
    draft_of(checkpoint).rename(checkpoint)
    sync_folder(checkpoint.parent)


def newest(run: Path) -> Path | None:
    if not run.is_dir():
        return None
    recover(run)
    whole, damaged = _sorted(run)
    if damaged:
        names = ", ".join(path.name for path in damaged)
        warnings.warn(f"Passing over {names} in {run}, as unfinished or damaged.", stacklevel=2)
    return whole[-1] if whole else None


def prune(run: Path, limit: int | None, best: Path | None) -> None:
    """As Trainer does, it spares the newest and the best, even if that makes one more than `limit`."""
    whole, damaged = _sorted(run)
    if limit is not None and limit > 0:
        spared = {whole[-1], best}
        others = [path for path in damaged + whole if path not in spared]
        for path in others[: max(len(damaged + whole) - limit, 0)]:
            _remove(path)


def _sorted(run: Path) -> tuple[list[Path], list[Path]]:
    """The whole checkpoints, oldest first, and the rest. A stock Trainer's come before ours, by number."""
    named = [path for path in run.iterdir() if _NAME.fullmatch(path.name) and path.is_dir()]
    named.sort(key=lambda path: int(path.name.rpartition("-")[2]))
    places = {Path(path).name: place for place, path in enumerate(in_order(run))}
    stated = [path for path in named if (path / TRAINER_STATE).is_file()]
    stock = [path for path in stated if path.name not in places and not (path / PROGRESS).exists()]
    ours = [path for path in stated if path.name in places and (path / PROGRESS).is_file()]
    whole = stock + sorted(ours, key=lambda path: places[path.name])
    return whole, [path for path in named if path not in whole]


def _remove(folder: Path) -> None:
    """Renamed first, so that a kill leaves no half of it under its name."""
    removing = folder.with_name(_REMOVING)
    shutil.rmtree(removing, ignore_errors=True)
    folder.rename(removing)
    if removing.is_symlink():
        removing.unlink()
    shutil.rmtree(removing, ignore_errors=True)
