"""Puts a finished draft of a model folder in its place, beside whatever else the user keeps there.

`from_pretrained` takes model.safetensors if there is one, and else the files that the index lists. So new
files of weights come under names that are not in use, and one rename, upload or removal switches to them.
"""

import os
import re
import shutil
import tempfile
from pathlib import Path

from shardwise.engines.checkpoint.storage import DiskPath, Location
from shardwise.engines.errors import CheckpointError
from shardwise.engines.files import sync_folder
from shardwise.engines.pretrained.weight_files import ADAPTER_FILES, MODEL_FILES

SINGLE, INDEX = MODEL_FILES[:2]
_NUMBERED = re.compile(r"model(-b)?-\d{5}-of-\d{5}\.safetensors")
_CONFIGS = ("config.json", "adapter_config.json")


def begin(target: Location) -> Path:
    """An empty folder. For a disk it is on the same one, and replaces the one that a killed save has left."""
    if not isinstance(target, DiskPath):
        target.create_folder()
        return Path(tempfile.mkdtemp(prefix="shardwise-"))
    folder = target.path
    if folder.exists() and not folder.is_dir():
        raise CheckpointError("It is a file, where a folder is needed. Choose another path.")
    beside = folder.absolute().parent / f".{folder.name}.draft"
    draft = folder / ".draft" if folder.exists() else beside
    for left in (beside, draft):
        shutil.rmtree(left, ignore_errors=True)
    draft.mkdir(parents=True)
    return draft


def file_names(folder: Location, count: int) -> list[str]:
    if count == 1:
        return [SINGLE]
    names = [f"model-{number:05d}-of-{count:05d}.safetensors" for number in range(1, count + 1)]
    in_use = (folder / INDEX).is_file() and names[0].encode() in (folder / INDEX).read()
    return [name.replace("model", "model-b") for name in names] if in_use else names


def commit(draft: Path, target: Location) -> None:
    if not isinstance(target, DiskPath):
        upload(draft, target)
        return
    folder = target.path
    mode = draft.stat().st_mode & 0o666
    for file in filter(Path.is_file, draft.rglob("*")):
        file.chmod(mode)  # safetensors leaves a file that only its owner can read
        with file.open("rb+") as written:
            os.fsync(written.fileno())
    if draft.parent == folder:
        _merge(draft, folder)
    else:
        sync_folder(draft)
        draft.rename(folder)
        sync_folder(draft.parent)


def upload(draft: Path, folder: Location) -> None:
    """As `_merge` does, for a store, where each object appears whole."""
    folder.create_folder()
    new, old = {path.name for path in draft.iterdir()}, set(folder.files())
    switches = [name for name in (INDEX, SINGLE, ADAPTER_FILES[0]) if name in new]
    configs = [name for name in _CONFIGS if name in new]

    def send(names: list[str]) -> None:
        for name in names:
            if (draft / name).is_dir():
                upload(draft / name, folder / name)
            else:
                upload_file(draft / name, folder / name)

    send(sorted(new - {*switches, *configs}))
    folder.remove(
        name for name in configs if name in old and (folder / name).read() != (draft / name).read_bytes()
    )
    send(switches)
    if INDEX in new:
        folder.remove(old & {SINGLE})
    send(configs)
    if new & {SINGLE, INDEX}:
        folder.remove(name for name in old - new if name == INDEX or _NUMBERED.fullmatch(name))


def upload_file(file: Path, target: Location) -> None:
    with target.writing() as copy:
        try:
            copy.hardlink_to(file)  # a second copy of the weights may not fit on the disk
        except OSError:
            shutil.copyfile(file, copy)


def _merge(draft: Path, folder: Path) -> None:
    new = {path.name for path in draft.iterdir()}
    switches = [name for name in (INDEX, SINGLE, ADAPTER_FILES[0]) if name in new]
    configs = [name for name in _CONFIGS if name in new]
    for name in sorted(new - {*switches, *configs}):
        if (draft / name).is_dir() and (folder / name).is_dir():
            _merge(draft / name, folder / name)
        else:
            (draft / name).replace(folder / name)
    sync_folder(folder)
    for name in configs:  # a folder that does not load is better than weights under another model's config
        if (folder / name).is_file() and (folder / name).read_bytes() != (draft / name).read_bytes():
            (folder / name).unlink()
    for name in switches:
        (draft / name).replace(folder / name)
    if INDEX in new:
        (folder / SINGLE).unlink(missing_ok=True)
    for name in configs:
        (draft / name).replace(folder / name)
    sync_folder(folder)
    if new & {SINGLE, INDEX}:
        for path in folder.iterdir():
            if path.name not in new and (path.name == INDEX or _NUMBERED.fullmatch(path.name)):
                path.unlink()
    draft.rmdir()
