"""The local folder that stands in for an `output_dir` in an object store, since Trainer knows only paths."""

import functools
import operator
import os
import shutil
import tempfile
from pathlib import Path

from shardwise.engines.checkpoint.storage import Location, locate
from shardwise.engines.pretrained.draft import upload_file
from shardwise.plugins.transformers import folders


class Staging:
    """Each rank has its own, which lasts as long as the trainer, because loggers keep files open there."""

    def __init__(self, url: str) -> None:
        self.url, self.run = url, locate(url)
        self._temporary = tempfile.TemporaryDirectory(prefix="shardwise-", ignore_cleanup_errors=True)
        self.folder = Path(self._temporary.name, "output", self.run.name)  # a model card takes the name
        self.folder.mkdir(parents=True)
        #: Where Trainer writes a checkpoint's files.
        self.saving = Path(self._temporary.name, folders.SAVING)
        self._uploaded: dict[Path, tuple[int, int]] = {}

    def url_of(self, path: str) -> str:
        """What a path in the folder stands for. Any other stays as it is."""
        return str(self._in_store(Path(path))) if Path(path).is_relative_to(self.folder) else path

    def check_writable(self, rank: int) -> None:
        self.run.create_folder()
        probe = self.run / f".writable-{rank}"
        probe.write(b"")
        self.run.remove([probe.name])

    def upload(self) -> None:
        """The files that have changed since the last call."""
        for file in sorted(filter(Path.is_file, self.folder.rglob("*"))):
            status = file.stat()
            if self._uploaded.get(file) != (version := (status.st_size, status.st_mtime_ns)):
                target = self._in_store(file)
                target.parent.create_folder()
                upload_file(file, target)
                self._uploaded[file] = version
        # Trainer would take these for checkpoints.
        for path in filter(os.path.isdir, self.folder.glob("checkpoint-*")):
            shutil.rmtree(path)

    def _in_store(self, path: Path) -> Location:
        return functools.reduce(operator.truediv, path.relative_to(self.folder).parts, self.run)
