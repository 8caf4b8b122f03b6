"""A file or folder, with the few operations that disks and object stores both have."""

import abc
import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TypeVar

from typing_extensions import override

from shardwise.engines.errors import CheckpointError
from shardwise.engines.files import replacing, sync_folder

T = TypeVar("T")
R = TypeVar("R")


class Location(abc.ABC):
    """Every failure is an `OSError`, and only what is really absent counts as missing. Nothing is cached."""

    @property
    @abc.abstractmethod
    def given(self) -> Path | str:
        """As a user would pass it."""

    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @property
    @abc.abstractmethod
    def parent(self) -> "Location":
        """A root's is itself."""

    @abc.abstractmethod
    def __truediv__(self, name: str) -> "Location": ...

    def __str__(self) -> str:
        return str(self.given)

    def absolute(self) -> "Location":
        return self

    @abc.abstractmethod
    def is_file(self) -> bool: ...

    @abc.abstractmethod
    def is_folder(self) -> bool: ...

    @abc.abstractmethod
    def names(self) -> list[str]:
        """All that this folder holds. Nothing, if it is no folder."""

    @abc.abstractmethod
    def folders(self) -> list[str]: ...

    @abc.abstractmethod
    def files(self, names: Iterable[str] | None = None) -> dict[str, int]:
        """The sizes of this folder's files, or of those among `names`."""

    @abc.abstractmethod
    def modified_ns(self) -> int: ...

    @abc.abstractmethod
    def read(self) -> bytes: ...

    @abc.abstractmethod
    def read_range(self, start: int, stop: int) -> bytes: ...

    @abc.abstractmethod
    def write(self, content: bytes) -> None:
        """Readers see the old file or the new one."""

    @abc.abstractmethod
    def reading(self) -> AbstractContextManager[Path]:
        """A local path with this file's content."""

    @abc.abstractmethod
    def writing(self) -> AbstractContextManager[Path]:
        """A local path to write to, which takes this file's place if the block ends without an error."""

    @abc.abstractmethod
    def create_folder(self) -> None: ...

    @abc.abstractmethod
    def remove(self, names: Iterable[str]) -> None:
        """Remove those of this folder's files that exist, durably."""

    @abc.abstractmethod
    def remove_if_empty(self) -> None: ...

    def overlapped(self, request: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """As `map`, but a few at a time where each would wait for a server."""
        return map(request, items)


@dataclasses.dataclass(frozen=True)
class DiskPath(Location):
    path: Path

    @property
    @override
    def given(self) -> Path:
        return self.path

    @property
    @override
    def name(self) -> str:
        return self.path.name

    @property
    @override
    def parent(self) -> "DiskPath":
        return DiskPath(self.path.parent)

    @override
    def __truediv__(self, name: str) -> "DiskPath":
        return DiskPath(self.path / name)

    @override
    def absolute(self) -> "DiskPath":
        return DiskPath(self.path.resolve() if self.path.name == ".." else self.path.absolute())

    @override
    def is_file(self) -> bool:
        return self.path.is_file()

    @override
    def is_folder(self) -> bool:
        return self.path.is_dir()

    @override
    def names(self) -> list[str]:
        return [entry.name for entry in self._entries()]

    @override
    def folders(self) -> list[str]:
        # os.path does not raise on a link that leads nowhere, or on a mount that has died.
        return [
            entry.name
            for entry in self._entries()
            if not entry.is_file(follow_symlinks=False) and os.path.isdir(entry)
        ]

    @override
    def files(self, names: Iterable[str] | None = None) -> dict[str, int]:
        sizes = {}
        for name in [entry.name for entry in self._entries() if entry.is_file()] if names is None else names:
            # NFS answers a mere stat from its cache.
            with contextlib.suppress(FileNotFoundError), (self.path / name).open("rb") as file:
                sizes[name] = os.fstat(file.fileno()).st_size
        return sizes

    @override
    def modified_ns(self) -> int:
        return self.path.stat().st_mtime_ns

    @override
    def read(self) -> bytes:
        return self.path.read_bytes()

    @override
    def read_range(self, start: int, stop: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(start)
            return file.read(stop - start)

    @override
    def write(self, content: bytes) -> None:
        with self.writing() as draft:
            draft.write_bytes(content)

    @override
    def reading(self) -> AbstractContextManager[Path]:
        return contextlib.nullcontext(self.path)

    @override
    def writing(self) -> AbstractContextManager[Path]:
        return replacing(self.path)

    @override
    def create_folder(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise in_the_way(self)
        new = [path for path in (self.path, *self.path.parents) if not path.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        for path in new:
            sync_folder(path.parent)

    @override
    def remove(self, names: Iterable[str]) -> None:
        if names := list(names):
            for name in names:
                (self.path / name).unlink(missing_ok=True)
            with contextlib.suppress(FileNotFoundError):
                sync_folder(self.path)

    @override
    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            self.path.rmdir()

    def _entries(self) -> list[os.DirEntry[str]]:
        try:
            with os.scandir(self.path) as entries:
                return list(entries)
        except (FileNotFoundError, NotADirectoryError):
            return []


def in_the_way(location: Location) -> CheckpointError:
    return CheckpointError(f"{location} is a file, where a folder is needed. Choose another path.")
