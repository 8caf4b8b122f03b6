"""Makes a checkpoint current, and removes what it replaces.

A save writes data files under new names and then replaces the manifest. That is the only moment at which the
checkpoint changes, so a kill at any other leaves nothing but unlisted files.
"""

import contextlib
import os
import warnings
from collections.abc import Iterator

from shardwise.engines.checkpoint.agreement import reason
from shardwise.engines.checkpoint.datafile import DataFile
from shardwise.engines.checkpoint.history import Run, beside, has_several_numbers, order_of
from shardwise.engines.checkpoint.manifest import MANIFEST, Stamp, by_token, check_sizes, files_of, parsed
from shardwise.engines.checkpoint.storage import DiskPath, Location, locate
from shardwise.engines.errors import CheckpointError
from shardwise.engines.files import replacing, sync_folder


class UnconfirmedError(CheckpointError):
    """The new manifest may be in place, so the files of both checkpoints must stay."""


def is_checkpoint(path: str | os.PathLike[str] | Location) -> bool:
    return (locate(path) / MANIFEST).is_file()


def remove(path: str | os.PathLike[str] | Location) -> None:
    """Remove a checkpoint or an unfinished save. The folder stays if the user keeps files there."""
    folder = locate(path)
    names = folder.names()
    folder.remove(
        {MANIFEST}.intersection(names)
    )  # first, so that a kill leaves no checkpoint that lacks files
    folder.remove(name for own in by_token(names).values() for name in own)
    folder.remove_if_empty()


@contextlib.contextmanager
def locked(folder: Location) -> Iterator[None]:
    """Keeps two jobs that save to one path from removing the files that the other has just listed."""
    with contextlib.ExitStack() as held:
        if isinstance(folder, DiskPath):
            with contextlib.suppress(ImportError, OSError):  # a system or a file system without these locks
                import fcntl

                descriptor = os.open(folder.path, os.O_RDONLY)
                held.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                held.callback(
                    fcntl.flock, descriptor, fcntl.LOCK_UN
                )  # a forked worker would keep it past close
        yield


def commit(folder: Location, stamp: Stamp, files: list[DataFile], manifest: bytes) -> None:
    """If this raises anything but `UnconfirmedError`, the folder's checkpoint is the one from before."""
    written = {name: size for file in files for name, size in file.parts().items()}
    seen = folder.files(written)
    if unseen := [name for name, size in written.items() if seen.get(name) != size]:
        raise CheckpointError(
            "All ranks must share the folder's file system or store, and no other job may save there. "
            f"Rank 0 cannot see {'all of ' * (unseen[0] in seen)}{unseen[0]}, which was just written."
        )
    begun = False
    try:
        if isinstance(folder, DiskPath):
            with replacing(folder.path / MANIFEST, folder.path / f"{stamp.token}-manifest.tmp") as draft:
                with draft.open("xb") as file:
                    file.write(manifest)
                    file.flush()
                    os.fsync(file.fileno())  # here, so that a full disk is a plain failure
                sync_folder(folder.path)
                begun = True
        else:
            begun = True  # a request may take effect even though its answer is lost
            (folder / MANIFEST).write(manifest)
    except OSError as error:
        if begun:
            raise UnconfirmedError(reason(error)) from None
        raise


def tidy(folder: Location, stamp: Stamp, run: Run, keep_last: int | None) -> None:
    """Remove what the save has replaced. The save stands even if this fails."""
    try:
        own = by_token(folder.names())
        # Where there is no lock, a later save of another job may be under way, or current already.
        earlier = [token for token in own if (other := Stamp.of_token(token)) is None or other < stamp]
        folder.remove(name for token in earlier for name in own[token])
        if keep_last is not None:
            _remove_older(folder, stamp, run, keep_last)
    except OSError as error:
        warnings.warn(f"Saved {folder}, but could not remove what it replaces. {reason(error)}", stacklevel=2)


def _remove_older(newest: Location, stamp: Stamp, run: Run, keep_last: int) -> None:
    """Only among names that differ in their numbers, so that `best` outlives `step-100`."""
    anyones = not has_several_numbers(newest.name)
    older = [
        saved
        for saved in beside(newest, only_series=True)
        if saved.highest < stamp.order and (anyones or run.owns(saved)) and not _is_link(saved.folder)
    ]
    kept = 1
    for saved in sorted(older, key=order_of, reverse=True):
        if kept < keep_last and saved.has_manifest:
            kept += _looks_whole(saved.folder)  # one that is damaged must not take the place of a sound one
        else:
            remove(saved.folder)


def _looks_whole(folder: Location) -> bool:
    try:
        with parsed((folder / MANIFEST).read(), folder) as body:
            check_sizes(folder, files_of(folder, body))
    except (CheckpointError, FileNotFoundError):
        return False
    return True


def _is_link(folder: Location) -> bool:
    return isinstance(folder, DiskPath) and folder.path.is_symlink()
