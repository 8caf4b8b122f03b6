"""Trainer's `checkpoint-N` folders, on a disk or in a store. Only rank 0 calls these functions.

The engine's manifest commits one, and holds the run's progress. trainer_state.json is removed before a folder
is saved over and is written last, so it never belongs to another save than the manifest does.
"""

import hashlib
import json
import re
import shutil
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from shardwise.engines.checkpoint import MANIFEST, Location, ancestors, in_order, inspect, locate, peek
from shardwise.engines.errors import CheckpointError

TRAINER_STATE = "trainer_state.json"
_NAME = re.compile(r"checkpoint-\d+")
#: Beside a manifest of format 2: the progress, and both states from before an unfinished save over it.
_PROGRESS, _REPLACED = "shardwise_progress.json", "shardwise_replaced.json"


class Saved(NamedTuple):
    """What a run resumes from."""

    #: trainer_state.json
    state: dict[str, Any]
    #: The step's size and the loader's position. Empty for a stock Trainer's, and so is `keywords`.
    progress: dict[str, Any]
    keywords: list[str]


def read(checkpoint: Location) -> Saved:
    names = checkpoint.names()
    if _is_stock(checkpoint) and not isinstance(checkpoint.given, Path):
        raise CheckpointError("It is a stock Trainer's. Download it, and pass its path.")
    values = peek(checkpoint) if MANIFEST in names else {}
    progress = dict(values.get("trainer", {}))
    texts = {name: (checkpoint / name).read() for name in (TRAINER_STATE, _PROGRESS) if name in names}
    if values and not progress:
        if _REPLACED in names:
            replaced = json.loads((checkpoint / _REPLACED).read())
            if replaced["manifest"] == hashlib.sha256((checkpoint / MANIFEST).read()).hexdigest():
                texts = replaced["states"]
        progress = json.loads(texts.get(_PROGRESS, "{}"))
    state = texts.get(TRAINER_STATE, progress.pop("state", None))
    if state is None or not (progress or _is_stock(checkpoint)):
        raise CheckpointError(
            "It is no checkpoint of Trainer's, or an unfinished or damaged one. Pass resume_from_checkpoint=True "
            "for the newest whole one in output_dir."
        )
    if "model" not in values and not isinstance(checkpoint.given, Path):
        raise CheckpointError("It was saved to a disk with save_only_model. Download it, and pass its path.")
    return Saved(json.loads(state), progress, list(values))


def newest(run: Location) -> str | None:
    named = [run / name for name in run.folders() if _NAME.fullmatch(name)]
    named.sort(key=lambda folder: int(folder.name.rpartition("-")[2]))
    # A stock Trainer's come before ours, by number.
    whole = [*filter(_is_stock, named), *(one for one in map(locate, in_order(run)) if one in named)]
    if damaged := ", ".join(folder.name for folder in named if folder not in whole):
        warnings.warn(f"Passing over {damaged} in {run}, as unfinished or damaged.", stacklevel=1)
    return str(whole[-1]) if whole else None


def stock_line(checkpoint: Location) -> list[str]:
    """The names of a stock Trainer's checkpoints up to this one, if it is the newest there. They record no run."""
    run = checkpoint.parent
    with warnings.catch_warnings(action="ignore"):
        if newest(run) != str(checkpoint):
            return []
    names = [name for name in run.folders() if _NAME.fullmatch(name) and _is_stock(run / name)]
    return sorted(names, key=lambda name: int(name.rpartition("-")[2]))


def prune(checkpoint: Location, limit: int, best: str | None, *, spare_newest: bool = True) -> None:
    """Of the run's own line. As Trainer does, it spares the best, even if that makes one more than `limit`."""
    stock = [checkpoint.parent / name for name in peek(checkpoint)["trainer"]["stock"]]
    stock, ours = list(filter(_is_stock, stock)), ancestors(checkpoint)
    damaged = [folder for folder in ours if not (folder / MANIFEST).is_file()]
    line = damaged + stock + [folder for folder in ours if folder not in damaged] + [checkpoint]
    # By name, because a resumed run may spell the folder in another way.
    spared = {checkpoint.name if spare_newest else None, best and locate(best).name}
    for folder in [folder for folder in line if folder.name not in spared][: max(len(line) - limit, 0)]:
        _remove(folder)


def _is_stock(folder: Location) -> bool:
    return (folder / TRAINER_STATE).is_file() and inspect(folder) is None


def _remove(folder: Location) -> None:
    if isinstance(path := folder.given, Path) and path.is_symlink():
        path.unlink()
        return
    for name in (TRAINER_STATE, MANIFEST):  # first, so that a kill leaves no checkpoint that lacks files
        folder.remove([name])
    if isinstance(path, Path):
        shutil.rmtree(path, ignore_errors=True)
        return
    for name in folder.folders():
        _remove(folder / name)
    folder.remove(folder.files())
    folder.remove_if_empty()
