"""Trainer's `checkpoint-N` folders in an object store, which cannot rename them.

Trainer's files are uploaded first, and the engine's manifest last, as the commit. Only rank 0 calls these functions.
"""

import hashlib
import json
from pathlib import Path

from shardwise.engines.checkpoint.history import in_order
from shardwise.engines.checkpoint.manifest import MANIFEST
from shardwise.engines.checkpoint.storage import Location, locate
from shardwise.engines.errors import CheckpointError
from shardwise.engines.pretrained import draft
from shardwise.plugins.transformers import folders

_STATES = (folders.TRAINER_STATE, folders.PROGRESS)


def is_whole(checkpoint: Location) -> bool:
    return {MANIFEST, *_STATES} <= checkpoint.files().keys()


def states_of(checkpoint: Location) -> dict[str, str]:
    """The text of Trainer's state and of the progress that belong to the manifest, by file name."""
    names = checkpoint.files().keys()
    if not {MANIFEST, *_STATES} <= names:
        raise CheckpointError(
            "It is no checkpoint, an unfinished one, or a stock Trainer's. Pass resume_from_checkpoint=True for "
            "the newest whole one in output_dir. Download a stock Trainer's, and pass its path."
        )
    if folders.REPLACED in names:
        replaced = json.loads((checkpoint / folders.REPLACED).read())
        if replaced["manifest"] == _digest(checkpoint):
            return replaced["states"]
    return {name: (checkpoint / name).read().decode() for name in _STATES}


def upload(written: Path, checkpoint: Location) -> None:
    """Until the manifest changes, a run resumes from what was there before."""
    if is_whole(checkpoint):
        replaced = {"manifest": _digest(checkpoint), "states": states_of(checkpoint)}
        (checkpoint / folders.REPLACED).write(json.dumps(replaced).encode())
    else:  # the manifest of a damaged one would vouch for the new files
        checkpoint.remove([MANIFEST])
    draft.upload(written, checkpoint)


def tidy(checkpoint: Location, limit: int | None, best: str | None) -> None:
    checkpoint.remove([folders.REPLACED])
    if limit:
        run = checkpoint.parent
        for folder in folders.surplus(
            *_sorted(run), limit, None if best is None else run / locate(best).name
        ):
            _remove(folder)


def keep_only(best: Location, run: Location) -> None:
    whole, damaged = _sorted(run)
    for folder in whole + damaged:
        if folder.name != best.name:
            _remove(folder)


def newest(run: Location) -> Location | None:
    return folders.last_whole(*_sorted(run))


def _sorted(run: Location) -> tuple[list[Location], list[Location]]:
    """The whole checkpoints, oldest first, and the rest."""
    named = [run / name for name in sorted(run.folders()) if folders.NAME.fullmatch(name)]
    whole = [one for one in map(locate, in_order(str(run))) if one in named and is_whole(one)]
    return whole, [one for one in named if one not in whole]


def _digest(checkpoint: Location) -> str:
    return hashlib.sha256((checkpoint / MANIFEST).read()).hexdigest()


def _remove(folder: Location) -> None:
    folder.remove([MANIFEST])  # first, so that a kill leaves no checkpoint that lacks files
    for name in folder.folders():
        _remove(folder / name)
    folder.remove(folder.files())
    folder.remove_if_empty()
