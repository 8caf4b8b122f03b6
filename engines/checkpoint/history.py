"""Which checkpoint was saved last, and which belong to this run. Neither a clock nor a name decides."""

import contextlib
import dataclasses
import os
import re
import secrets
import time
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from shardwise.engines.checkpoint.agreement import reason
from shardwise.engines.checkpoint.manifest import MANIFEST, Stamp, by_token, lineage_of, parsed
from shardwise.engines.checkpoint.storage import DiskPath, Location, locate
from shardwise.engines.errors import CheckpointError

_RUN_DIGITS = 8
#: How often a reader starts again because a running job has replaced what it was reading.
ATTEMPTS = 20


@dataclasses.dataclass(frozen=True)
class Saved:
    """A folder to which something was saved."""

    folder: Location
    has_manifest: bool
    #: The manifest's, or else that of the last save that began. Failing both, a file's time and no writer.
    stamp: Stamp
    #: The highest order here, with unfinished saves.
    highest: int
    #: Whether the order is only a time, as in format 1.
    timed: bool


class Found(NamedTuple):
    """What a path stands for. It travels between ranks, each of which has its own connection to a store."""

    #: Of the checkpoint in that folder. Empty for the path itself, and None if there is none.
    name: str | None
    #: Warnings about what was passed over.
    doubts: list[str]
    highest: int
    #: None for a plain file, and until it has been read.
    manifest: bytes | None = None

    def within(self, path: Location) -> Location:
        return path / self.name if self.name else path

    def was_replaced(self, path: Location) -> bool:
        """Whether a running job has saved over it or removed it, which would explain a failure to read it."""
        try:
            return self.manifest is not None and (self.within(path) / MANIFEST).read() != self.manifest
        except OSError as error:
            return isinstance(error, FileNotFoundError)


def latest(folder: str | os.PathLike[str]) -> Path | str | None:
    """The checkpoint that was saved last. Passing over a newer, unfinished one is a warning. Needs no other rank.

    Args:
        folder: A checkpoint or a folder of them, as a path or a URL.

    Returns:
        A `Path` on a disk, a URL in a store, or None if there is no checkpoint.

    Raises:
        CheckpointError: The folder cannot be listed.
    """
    location = locate(folder)
    try:
        found = _choose(location)
    except OSError as error:
        raise CheckpointError(f"Cannot look for checkpoints in {location}. {reason(error)}") from None
    for doubt in found.doubts:
        warnings.warn(doubt, stacklevel=2)
    return None if found.name is None else found.within(location).given


def in_order(folder: str | os.PathLike[str] | Location) -> list[Path | str]:
    """The checkpoints in `folder`, the last saved at the end."""
    location = locate(folder)
    saves = [saved for saved in _survey(location, location.folders())[0] if saved.has_manifest]
    return [saved.folder.given for saved in sorted(saves, key=order_of)]


def find(path: Location) -> Found:
    """The latest checkpoint, with its manifest."""
    for _ in range(ATTEMPTS):
        if (found := _choose(path)).name is None:
            return found
        with contextlib.suppress(FileNotFoundError):
            return found._replace(manifest=(found.within(path) / MANIFEST).read())
    raise CheckpointError(f"{found.within(path) / MANIFEST} is listed, but cannot be read.")


def order_of(saved: Saved) -> tuple[int, str]:
    """Copies of one checkpoint go by their names."""
    return saved.stamp.order, saved.folder.name


def _choose(folder: Location) -> Found:
    if (itself := inspect(folder)) is not None and itself.has_manifest:
        return Found("", [], itself.highest)
    seen = None
    for _ in range(ATTEMPTS):
        # A running job may finish one checkpoint after it was seen, and remove another before that is.
        names = sorted(folder.folders())
        saves, closed = _survey(folder, names)
        if any(saved.has_manifest for saved in saves) or seen == (names, saves):
            break
        seen = names, saves
    saves += [itself] if itself is not None else []
    whole = [saved for saved in saves if saved.has_manifest]
    chosen = max(whole, key=order_of, default=None)
    instead = "There is no whole one." if chosen is None else f"The latest whole one is {chosen.folder}."
    doubts = [
        f"{saved.folder} {doubt} {instead}" for saved in saves if (doubt := _doubt(saved, chosen)) is not None
    ]
    for one in closed:
        if one.name != "lost+found" and (chosen is None or series(one.name) == series(chosen.folder.name)):
            doubts.append(
                f"{one} may be a newer checkpoint, but there is no permission to read it. {instead}"
            )
    highest = max((saved.highest for saved in saves), default=0)
    return Found(None if chosen is None else chosen.folder.name, doubts, highest)


def inspect(folder: Location) -> Saved | None:
    """One listing tells all, unless files of format 1 or of an unfinished save are there."""
    names = folder.names()
    own, has_manifest = by_token(names), MANIFEST in names
    stamps = sorted(stamp for stamp in map(Stamp.of_token, own) if stamp.order)
    if not own and not has_manifest:
        return None
    stamp = stamps[-1] if stamps else None
    try:
        if has_manifest and not len(own) == len(stamps) == 1:
            # A load reports a damaged one, so that it is not passed over in silence.
            with contextlib.suppress(CheckpointError), parsed((folder / MANIFEST).read(), folder) as body:
                stamp = Stamp.of_body(body)
        if stamp is None:
            dated = [MANIFEST] if has_manifest else [files[0] for files in own.values()]
            stamp = Stamp(max((folder / name).modified_ns() for name in dated), "")
    except FileNotFoundError:  # removed by a running job since it was listed
        return None
    return Saved(folder, has_manifest, stamp, max([stamp, *stamps]).order, timed=stamp not in stamps)


def beside(folder: Location, *, only_series: bool) -> list[Saved]:
    """The other checkpoints of the folder above, and unfinished saves with names like `folder`'s."""
    parent = folder.parent
    try:
        names = [name for name in parent.folders() if name != folder.name] if parent != folder else []
    except PermissionError:  # then nobody can ask for the latest there either
        return []

    def matters(name: str) -> bool:
        """Without listing a folder that may hold a whole data set."""
        if (alike := series(name) == series(folder.name)) or only_series:
            return alike
        manifest = parent / name / MANIFEST
        try:
            return os.path.isfile(manifest.path) if isinstance(manifest, DiskPath) else manifest.is_file()
        except PermissionError:
            return False

    wanted = [name for name, wanted in zip(names, parent.overlapped(matters, names), strict=True) if wanted]
    return _survey(parent, wanted)[0]


def series(name: str) -> tuple[str, ...]:
    """What names that differ only in their numbers have in common."""
    return tuple(re.split(r"\d+", name))


def ancestors(checkpoint: Location, stamp: Stamp | None = None) -> list[Location]:
    """What its run saved beside it under names that differ only in their numbers, oldest first, finished or not.

    There are none if another job's save has taken the place of the one with `stamp`.
    """
    with parsed((checkpoint / MANIFEST).read(), checkpoint) as body:
        lineage, interrupted, own = lineage_of(body), body.get("interrupted", ()), Stamp.of_body(body)

    def is_ancestor(saved: Saved) -> bool:
        if stamp not in (None, own) or saved.highest >= own.order:  # or another job is saving over this one
            return False
        was_interrupted = not saved.has_manifest and saved.stamp.token in interrupted
        return saved.stamp.order <= lineage.get(saved.stamp.writer, -1) or was_interrupted

    ordered = sorted(beside(checkpoint, only_series=True), key=order_of)
    return [saved.folder for saved in ordered if is_ancestor(saved)]


class Run:
    """The saves of one engine, and those of the engines that it was resumed from. Only rank 0's is used."""

    def __init__(self) -> None:
        self._writer = secrets.token_hex(_RUN_DIGITS)
        #: The manifest's `resumed` and `interrupted`.
        self.descent: dict[str, object] = {}
        self._highest = 0
        self._has_saved = False

    def stamp(self, folder: Location) -> Stamp:
        """For a new save, which comes after all that are in `folder` or beside it."""
        saves = [inspect(folder), *beside(folder, only_series=False)]
        self.saw(max((saved.highest for saved in saves if saved is not None), default=0))
        self._highest, self._has_saved = max(time.time_ns(), self._highest + 1), True
        return Stamp(self._highest, self._writer)

    def saw(self, order: int) -> None:
        self._highest = max(self._highest, order)

    def resume(self, checkpoint: Location, lineage: Mapping[str, int]) -> None:
        """Continue the checkpoint's line if it is the newest there, and else fork, as a new run.

        A run that has begun to save stays itself, whoever's state it takes on.
        """
        if self._has_saved:
            return
        self._writer, self.descent = secrets.token_hex(_RUN_DIGITS), {}
        writer = max(lineage, key=lineage.__getitem__)
        run, numbers = writer[:_RUN_DIGITS], len(series(checkpoint.name)) - 1
        others = beside(checkpoint, only_series=numbers > 0)
        # With several numbers, one may be a setting that tells runs apart, as in lr0.1-step100.
        rivals = [one for one in others if numbers == 1 or one.stamp.writer.startswith(run)]
        if not any(one.has_manifest and one.stamp.order > lineage[writer] for one in rivals):
            unfinished = [one.stamp for one in others if not one.has_manifest]
            interrupted = [stamp.token for stamp in unfinished if stamp.writer.startswith(run)]
            self.descent = {"resumed": dict(lineage), "interrupted": interrupted}
            self._writer = run + self._writer[_RUN_DIGITS:]


def _survey(parent: Location, names: Iterable[str]) -> tuple[list[Saved], list[Location]]:
    """What these folders hold, and those that may not be read."""
    closed = []

    def look(name: str) -> Saved | None:
        try:
            return inspect(parent / name)
        except PermissionError:
            closed.append(parent / name)
            return None

    return list(filter(None, parent.overlapped(look, names))), closed


def _doubt(saved: Saved, chosen: Saved | None) -> str | None:
    if saved is chosen or (saved.has_manifest and saved.stamp.writer):
        return None
    fault = f"has no {MANIFEST}, so it is unfinished or damaged." if not saved.has_manifest else "is damaged."
    if chosen is None:
        return fault
    if saved.stamp.writer:
        return f"is newer, but {fault}" if saved.stamp.order > chosen.stamp.order else None
    # A file's time cannot be compared with that in a manifest, but a later save has come after both.
    return f"may be newer, but {fault}" if chosen.timed or saved.stamp.order > chosen.stamp.order else None
