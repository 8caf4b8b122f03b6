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
from typing import TypeVar

from shardwise.engines.checkpoint.folder import is_checkpoint
from shardwise.engines.checkpoint.history import in_order
from shardwise.engines.checkpoint.storage import Location
from shardwise.engines.files import sync_folder

Folder = TypeVar("Folder", Path, Location)

SAVING, _REMOVING, _UNFINISHED = ".saving", ".removing", "unfinished-"
TRAINER_STATE = "trainer_state.json"
#: Where the run stood. Only our checkpoints have this file.
PROGRESS = "shardwise_progress.json"
#: In a store, the states of a checkpoint that is being saved over. They hold for as long as its manifest does.
REPLACED = "shardwise_replaced.json"
_WEIGHTS = re.compile(r"(pytorch_|adapter_)?model[.-]|trainer_state")
NAME = re.compile(r"checkpoint-\d+")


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
    return last_whole(*_sorted(run))


def last_whole(whole: list[Folder], damaged: list[Folder]) -> Folder | None:
    if damaged:
        names = ", ".join(path.name for path in damaged)
        warnings.warn(f"Passing over {names} in {damaged[0].parent}, as unfinished or damaged.", stacklevel=3)
    return whole[-1] if whole else None


def prune(run: Path, limit: int | None, best: Path | None) -> None:
    for path in surplus(*_sorted(run), limit, best):
        _remove(path)


def surplus(
    whole: list[Folder], damaged: list[Folder], limit: int | None, best: Folder | None
) -> list[Folder]:
    """As Trainer does, it spares the newest and the best, even if that makes one more than `limit`."""
    if limit is None or limit <= 0:
        return []
    others = [path for path in damaged + whole if path not in (whole[-1], best)]
    return others[: max(len(damaged + whole) - limit, 0)]


def _sorted(run: Path) -> tuple[list[Path], list[Path]]:
    """The whole checkpoints, oldest first, and the rest. A stock Trainer's come before ours, by number."""
    named = [path for path in run.iterdir() if NAME.fullmatch(path.name) and path.is_dir()]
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
