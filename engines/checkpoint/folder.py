"""Checkpoints on the disk: making one current, finding the latest and removing old ones.

A save writes data files under new names and then renames its manifest over the old one. That rename is the
only moment at which the checkpoint changes, so a kill at any other leaves nothing but unlisted files.
"""

import contextlib
import errno
import fcntl
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from shardwise.engines.checkpoint.manifest import MANIFEST, OWN_FILE, parse, serialise
from shardwise.engines.errors import CheckpointError


def latest(folder: str | os.PathLike[str]) -> Path | None:
    """`folder` if it is a checkpoint, else the one in it that was saved last, else None. Needs no other rank."""
    folder = Path(folder).expanduser()
    if (folder / MANIFEST).is_file():
        return folder
    return max(_checkpoints_in(folder), key=_age, default=None) if folder.is_dir() else None


def create(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise CheckpointError(f"{folder} is a file, where a folder is needed. Choose another path.")
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in new:
        sync(path.parent)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps two jobs that save to one path from removing the files that the other has just listed."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # a file system without locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        with contextlib.suppress(OSError):  # a worker forked meanwhile would keep the lock past `close`
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def commit(folder: Path, token: str, body: Mapping[str, Any]) -> None:
    """If this raises, the folder's checkpoint is the one from before."""
    for file in body["files"]:
        try:
            with (folder / file["name"]).open("rb"):  # NFS answers a mere stat from its cache
                pass
        except FileNotFoundError:
            raise CheckpointError(
                "All ranks must share the folder's file system, and no other job may save there. "
                f"Rank 0 cannot see {file['name']}, which was just written."
            ) from None
    draft = folder / f"{token}-manifest.tmp"
    with draft.open("xb") as stream:
        stream.write(serialise(body))
        stream.flush()
        os.fsync(stream.fileno())
    sync(folder)
    draft.replace(folder / MANIFEST)


def discard(folder: Path, token: str) -> None:
    """Remove what a failed save wrote."""
    with contextlib.suppress(OSError):
        for path in folder.glob(f"{token}-*"):
            path.unlink(missing_ok=True)


def tidy(folder: Path, token: str, keep_last: int | None) -> None:
    """Remove what the save `token` has replaced. The save stands even if this fails."""
    try:
        _remove_files(folder, but=token)
        if keep_last is not None:
            _remove_older(folder, keep_last)
    except OSError as error:
        warnings.warn(
            f"Saved {folder}, but could not remove {error.filename}: {error.strerror}.", stacklevel=2
        )


def sync(folder: Path) -> None:
    """Make the folder's list of names durable."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # a file system that has no such call
            raise
    finally:
        os.close(descriptor)


def _remove_older(newest: Path, keep_last: int) -> None:
    """Only among names that differ in their numbers, so that `best` outlives `step-100`."""
    series = [
        path
        for path in newest.parent.iterdir()
        if path != newest and _series(path) == _series(newest) and path.is_dir() and not path.is_symlink()
    ]
    whole = sorted((path for path in series if (path / MANIFEST).is_file()), key=_age, reverse=True)
    for path in set(series) - set(whole[: keep_last - 1]):
        if path in whole:
            (path / MANIFEST).unlink()
            sync(path)
        if _remove_files(path) or path in whole:
            with contextlib.suppress(OSError):  # the user keeps files of their own there
                path.rmdir()


def _remove_files(folder: Path, but: str = "") -> bool:
    own = [p for p in folder.iterdir() if (match := OWN_FILE.fullmatch(p.name)) and match["token"] != but]
    for path in own:
        path.unlink(missing_ok=True)
    return bool(own)


def _series(path: Path) -> str:
    return re.sub(r"\d+", "0", path.name)


def _checkpoints_in(folder: Path) -> list[Path]:
    # os.path does not raise on a folder that cannot be entered, such as lost+found.
    return [path for path in folder.iterdir() if os.path.isfile(path / MANIFEST)]


def _age(checkpoint: Path) -> tuple[int, str]:
    """By the time in the manifest, which copying keeps. A damaged one is not passed over in silence."""
    manifest = checkpoint / MANIFEST
    try:
        return parse(manifest.read_bytes(), manifest)["saved_at_ns"], checkpoint.name
    except CheckpointError:
        return manifest.stat().st_mtime_ns, checkpoint.name
    except FileNotFoundError:  # removed by a running job since it was listed
        return 0, checkpoint.name
