"""A file or folder on a disk or in an object store, with the few operations that both have."""

import abc
import collections
import concurrent.futures
import contextlib
import dataclasses
import errno
import glob
import os
import posixpath
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

from typing_extensions import override

from shardwise.engines.errors import CheckpointError, ConfigError
from shardwise.engines.files import replacing, sync_folder

T = TypeVar("T")
R = TypeVar("R")

#: How many requests of one rank are on their way at a time. Each holds its bytes in memory.
_REQUESTS = 3


def is_url(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and "://" in str(os.fspath(path))


def locate(path: "str | os.PathLike[str] | Location") -> "Location":
    if isinstance(path, Location):
        return path
    text = os.fspath(path)
    if is_url(text):
        return _locate_url(text)
    if scheme := re.match(r"([a-z0-9]{2,}):/", text):
        import fsspec

        if scheme[1] in fsspec.available_protocols():
            raise ConfigError(
                f"{text} looks like a URL that has lost a slash, as in a pathlib.Path. Pass it as a string, "
                f"or write ./{text} for a local folder of that name."
            )
    return DiskPath(Path(text).expanduser())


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
            raise _in_the_way(self)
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


@dataclasses.dataclass(frozen=True)
class StorePath(Location):
    """fsspec's own `exists`, `isfile` and `isdir` are of no use: they say False if the store is down."""

    url: str
    _store: Any = dataclasses.field(compare=False, repr=False)
    _path: str = dataclasses.field(compare=False, repr=False)

    @property
    @override
    def given(self) -> str:
        return self.url

    @property
    @override
    def name(self) -> str:
        return posixpath.basename(self._path)

    @property
    @override
    def parent(self) -> "StorePath":
        above = posixpath.dirname(self._path)
        return (
            self if above in ("", self._path) else StorePath(self.url.rpartition("/")[0], self._store, above)
        )

    @override
    def __truediv__(self, name: str) -> "StorePath":
        return StorePath(f"{self.url}/{name}", self._store, posixpath.join(self._path, name))

    @override
    def is_file(self) -> bool:
        return self._type() == "file"

    @override
    def is_folder(self) -> bool:
        return self._type() == "directory"

    @override
    def names(self) -> list[str]:
        return list(self._entries())

    @override
    def folders(self) -> list[str]:
        return [name for name, entry in self._entries().items() if entry["type"] == "directory"]

    @override
    def files(self, names: Iterable[str] | None = None) -> dict[str, int]:
        sizes = {name: entry["size"] for name, entry in self._entries().items() if entry["type"] == "file"}
        return sizes if names is None else {name: sizes[name] for name in names if name in sizes}

    @override
    def modified_ns(self) -> int:
        return int(self._ask_afresh("modified").timestamp() * 1e9)

    @override
    def read(self) -> bytes:
        return bytes(self._ask_afresh("cat_file"))

    @override
    def read_range(self, start: int, stop: int) -> bytes:
        with self._failures():
            return self._store.cat_file(self._path, start=start, end=stop)

    @override
    def write(self, content: bytes) -> None:
        with self._failures():
            self._store.pipe_file(self._path, content)

    @override
    @contextlib.contextmanager
    def reading(self) -> Iterator[Path]:
        with _temporary(self.name) as copy:
            self._ask_afresh("get_file", str(copy))
            yield copy

    @override
    @contextlib.contextmanager
    def writing(self) -> Iterator[Path]:
        with _temporary(self.name) as draft:
            yield draft
            with self._failures():
                self._store.put_file(str(draft), self._path)

    @override
    def create_folder(self) -> None:
        if self.is_file():
            raise _in_the_way(self)
        # Other paths start with a bucket. They need no folders, and `makedirs` would create a mistyped one.
        if self._path.startswith("/"):
            self._ask_afresh("makedirs", exist_ok=True)

    @override
    def remove(self, names: Iterable[str]) -> None:
        paths = [posixpath.join(self._path, name) for name in names]

        def remove_one(path: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                self._store.rm_file(path)

        with self._failures():
            # `rm` takes a thousand in one request, but reads them as patterns, and may pass over a refusal.
            if len(paths) > _REQUESTS and not any(map(glob.has_magic, paths)):
                with contextlib.suppress(FileNotFoundError):
                    self._store.rm(paths)
                left = {posixpath.join(self._path, name) for name in self.names()}
                paths = [path for path in paths if path in left]
            list(self.overlapped(remove_one, paths))

    @override
    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError), self._failures():
            # In S3 itself it has gone with its last object, but SeaweedFS and its kin have real folders.
            if not self.names() and self.name in self.parent.folders():
                if self._path.startswith("/"):
                    self._store.rmdir(self._path)
                else:
                    self._store.rm_file(f"{self._path}/")

    @override
    def overlapped(self, request: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        if not self._store.async_impl:  # the other drivers are not made for threads
            yield from map(request, items)
            return
        with concurrent.futures.ThreadPoolExecutor(_REQUESTS, "shardwise-store") as pool:
            started: collections.deque[concurrent.futures.Future[R]] = collections.deque()
            for item in items:
                started.append(pool.submit(request, item))
                del item
                if len(started) == _REQUESTS:
                    yield started.popleft().result()
            while started:
                yield started.popleft().result()

    def _type(self) -> str | None:
        try:
            return self._ask_afresh("info")["type"]
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _entries(self) -> dict[str, dict[str, Any]]:
        try:
            entries = self._ask_afresh("ls", detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        # A file lists itself, and so does a folder for which a web console has made an empty object.
        inside = [entry for entry in entries if entry["name"].strip("/") != self._path.strip("/")]
        return {posixpath.basename(entry["name"].rstrip("/")): entry for entry in inside}

    def _ask_afresh(self, method: str, *args: Any, **kwargs: Any) -> Any:
        with self._failures():
            self._store.invalidate_cache()  # other ranks and jobs write too
            return getattr(self._store, method)(self._path, *args, **kwargs)

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        """Each driver has errors of its own, and its `OSError`s seldom have a number or a file name."""
        try:
            yield
        except Exception as error:
            known = {
                FileNotFoundError: errno.ENOENT,
                PermissionError: errno.EACCES,
                NotADirectoryError: errno.ENOTDIR,
            }
            number = next((number for kind, number in known.items() if isinstance(error, kind)), errno.EIO)
            text = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
            raise OSError(number, text.rstrip("."), self.url) from error


def _locate_url(url: str) -> Location:
    import fsspec

    scheme, _, rest = url.partition("://")
    if "::" in scheme:
        raise ConfigError(
            f"{url} chains file systems, and a cache would show an old checkpoint. Pass the store's own URL."
        )
    if not rest.strip("/"):
        raise ConfigError(f"{url} names no bucket or folder. Add one, as in s3://bucket/run.")
    # A store takes a doubled or a final slash for part of the name, and a disk does not.
    url = f"{scheme.lower()}://{posixpath.normpath(rest)}"
    try:
        store, path = fsspec.core.url_to_fs(url)
    except ImportError as error:
        raise ConfigError(f"{url} needs a driver that is missing. {error} ({error.__cause__}).") from None
    except ValueError as error:
        raise ConfigError(
            f"fsspec cannot open {url}: {error}. Pass a path, or a URL such as s3://bucket/run."
        ) from None
    return DiskPath(Path(path)) if scheme.lower() in ("file", "local") else StorePath(url, store, path)


@contextlib.contextmanager
def _temporary(name: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="shardwise-", ignore_cleanup_errors=True) as folder:
        yield Path(folder, name)


def _in_the_way(location: Location) -> CheckpointError:
    return CheckpointError(f"{location} is a file, where a folder is needed. Choose another path.")
