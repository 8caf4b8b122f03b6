"""The one way in which a folder changes, on a disk or in a store.

1. New files arrive under names that no reader looks at.
2. One file is replaced, the one that says which others count: a checkpoint's manifest, or a model's index.
3. What it listed before is removed.

Step 2 is the only moment at which readers see a change, so a kill at any other leaves nothing but unlisted files.
`commit` does this for the files that the ranks have written, and `Draft` for those that a library writes on rank 0.
"""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from shardwise.engines.checkpoint.history import ancestors
from shardwise.engines.checkpoint.manifest import (
    MANIFEST,
    Stamp,
    by_token,
    check_sizes,
    files_of,
    parsed,
    serialise,
)
from shardwise.engines.checkpoint.storage import DiskPath, Location, locate, sync_file, sync_folder
from shardwise.engines.errors import CheckpointError

#: `from_pretrained` takes a model's single file, or its index and the numbered files that this lists.
_WEIGHTS = re.compile(r"(?P<model>.+?)(?P<number>(-b)?-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_CONFIGS = ("config.json", "adapter_config.json")
_DAY_NS = 86_400 * 10**9


def is_checkpoint(path: str | os.PathLike[str] | Location) -> bool:
    return (locate(path) / MANIFEST).is_file()


def commit(folder: Location, body: Mapping[str, Any]) -> Callable[[str], bool]:
    """Make the manifest current, unless that of a save which began later is. Returns what to `discard`.

    If this raises anything but `UnconfirmedError`, the folder's checkpoint is not this one.
    """
    stamp = Stamp.of_body(body)
    written = {name: size for file in files_of(folder, body) for name, size in file.parts().items()}
    replaced: set[str] = set()

    def check(manifest: bytes | None) -> None:
        with contextlib.suppress(CheckpointError), parsed(manifest or b"", folder) as current:
            replaced.update(by_token(file["name"] for file in current["files"]))
        seen = folder.files(written)
        unseen = [name for name, size in written.items() if seen.get(name) != size]
        # The job that wins removes the other's files.
        rivals = by_token(folder.names()) if unseen else replaced
        if any(other > stamp for other in map(Stamp.of_token, rivals)):
            raise CheckpointError("Another job has saved there meanwhile. Give each job a path of its own.")
        if unseen:
            raise CheckpointError(
                "All ranks must share the folder's file system or store. "
                f"Rank 0 cannot see {'all of ' * (unseen[0] in seen)}{unseen[0]}, which was just written."
            )

    is_exclusive = (folder / MANIFEST).swap(serialise(body), check, f"{stamp.token}-manifest.tmp")
    # An earlier save can no longer become current. Where the store cannot promise that, its files get a day.
    limit = stamp if is_exclusive else Stamp(stamp.order - _DAY_NS, "")
    return lambda token: token in replaced or Stamp.of_token(token) < limit


def discard(folder: Location, is_stale: Callable[[str], bool]) -> None:
    """Remove the files of the saves with such tokens."""
    folder.remove(name for token, own in by_token(folder.names()).items() if is_stale(token) for name in own)


def remove(path: str | os.PathLike[str] | Location) -> None:
    """Remove a checkpoint or an unfinished save. The folder stays if the user keeps files there."""
    folder = locate(path)
    names = folder.names()
    # First, so that a kill leaves no checkpoint that lacks files.
    folder.remove({MANIFEST}.intersection(names))
    folder.remove(name for own in by_token(names).values() for name in own)
    folder.remove_if_empty()


def prune(newest: Location, keep_last: int, stamp: Stamp) -> None:
    """Remove all but the last checkpoints of the line that leads to `newest`, if that still has this stamp."""
    kept = 1
    for folder in reversed(ancestors(newest, stamp)):
        if kept < keep_last and is_checkpoint(folder):
            kept += is_whole(folder)  # one that is damaged must not take the place of a sound one
        elif not (isinstance(folder, DiskPath) and folder.path.is_symlink()):
            remove(folder)


def is_whole(folder: Location) -> bool:
    """Whether it has a manifest, and each file that this lists, at its full size."""
    try:
        with parsed((folder / MANIFEST).read(), folder) as body:
            check_sizes(folder, files_of(folder, body))
    except (CheckpointError, FileNotFoundError):
        return False
    return True


class Draft:
    """An empty local folder, `path`, whose files `commit` adds to `target`. It is gone when the block ends.

    On a disk it has a fixed name, so that it replaces the one that a killed save has left.
    """

    def __init__(self, target: Location) -> None:
        self.target = target
        #: Whether `commit` renames it as a whole, as it does for a new folder on a disk.
        self.is_renamed = isinstance(target, DiskPath) and not target.path.exists()
        if not self.is_renamed:
            target.create_folder()
        if not isinstance(target, DiskPath):
            self.path = Path(tempfile.mkdtemp(prefix="shardwise-"))
            return
        beside = target.path.absolute().parent / f".{target.name}.draft"
        self.path = beside if self.is_renamed else target.path.absolute() / ".draft"
        for left in (beside, self.path):
            shutil.rmtree(left, ignore_errors=True)
        self.path.mkdir(parents=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def commit(self) -> None:
        if isinstance(self.target, DiskPath):
            mode = self.path.stat().st_mode & 0o666
            for file in filter(Path.is_file, self.path.rglob("*")):
                file.chmod(mode)  # safetensors leaves a file that only its owner can read
                sync_file(file)
            if self.is_renamed:
                sync_folder(self.path)
                self.target.take(self.path)
                return
        merge(self.path, self.target)


def merge(draft: Path, folder: Location) -> None:
    """Move a local folder's files into `folder`, beside whatever else the user keeps there."""
    folder.create_folder()
    new, old = {path.name for path in draft.iterdir()}, set(folder.names())
    weights = {name: match for name in new | old if (match := _WEIGHTS.fullmatch(name))}
    switches = {name for name, match in weights.items() if name in new and not match["number"]}
    models, configs = {weights[name]["model"] for name in switches}, new.intersection(_CONFIGS)
    stale = {name for name, match in weights.items() if name not in new and match["model"] in models}

    def send(names: Iterable[str]) -> None:
        for name in sorted(names):
            if (draft / name).is_dir():
                merge(draft / name, folder / name)
            else:
                (folder / name).take(draft / name)

    send(new - switches - configs)
    # A folder that does not load is better than weights under another model's config.
    folder.remove(name for name in old & configs if (folder / name).read() != (draft / name).read_bytes())
    send(switches)
    folder.remove(name for name in stale if not weights[name]["number"])
    send(configs)
    folder.remove(name for name in stale if weights[name]["number"])
