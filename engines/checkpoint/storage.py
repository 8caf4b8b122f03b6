"""A file or folder on a disk or in an object store, with the few operations that both have.

Every failure is an `OSError`, and only what is really absent counts as missing. Nothing is cached.
"""

import contextlib
import dataclasses
import errno
import glob
import os
import posixpath
import re
import secrets
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

from shardwise.engines.checkpoint.requests import REQUESTS, Connection, status_of
from shardwise.engines.errors import CheckpointError, ConfigError

T = TypeVar("T")
R = TypeVar("R")


class UnconfirmedError(OSError):
    """The file may have been replaced, or not."""


@dataclasses.dataclass(frozen=True)
class DiskPath:
    path: Path

    @property
    def given(self) -> Path:
        """As a user would pass it."""
        return self.path

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def parent(self) -> "DiskPath":
        """A root's is itself."""
        return DiskPath(self.path.parent)

    def __truediv__(self, name: str) -> "DiskPath":
        return DiskPath(self.path / name)

    def __str__(self) -> str:
        return str(self.path)

    def absolute(self) -> "DiskPath":
        return DiskPath(self.path.resolve() if self.path.name == ".." else self.path.absolute())

    def is_file(self) -> bool:
        return self.path.is_file()

    def is_folder(self) -> bool:
        return self.path.is_dir()

    def names(self) -> list[str]:
        """All that this folder holds. Nothing, if it is no folder."""
        return [entry.name for entry in self._entries()]

    def folders(self) -> list[str]:
        # os.path does not raise on a link that leads nowhere, or on a mount that has died.
        entries = (entry for entry in self._entries() if not entry.is_file(follow_symlinks=False))
        return [entry.name for entry in entries if os.path.isdir(entry)]

    def files(self, names: Iterable[str] | None = None) -> dict[str, int]:
        """The sizes of this folder's files, or of those among `names`."""
        sizes = {}
        for name in [entry.name for entry in self._entries() if entry.is_file()] if names is None else names:
            # NFS answers a mere stat from its cache.
            with contextlib.suppress(FileNotFoundError), (self.path / name).open("rb") as file:
                sizes[name] = os.fstat(file.fileno()).st_size
        return sizes

    def modified_ns(self) -> int:
        return self.path.stat().st_mtime_ns

    def read(self) -> bytes:
        return self.path.read_bytes()

    def read_range(self, start: int, stop: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(start)
            return file.read(stop - start)

    def write(self, content: bytes) -> None:
        """Readers see the old file or the new one."""
        with self.writing() as draft:
            draft.write_bytes(content)

    def take(self, file: Path) -> None:
        """A durable local file, which is of no further use, takes this one's place."""
        file.replace(self.path)
        sync_folder(self.path.parent)

    def swap(self, content: bytes, check: Callable[[bytes | None], object], draft_name: str) -> bool:
        """Write, unless `check` of the old content raises. Returns whether no other writer could come between."""
        with _locked(self.path.parent):
            check(self.read() if self.is_file() else None)
            (draft := self.path.with_name(draft_name)).write_bytes(content)
            sync_file(draft)  # here, so that a full disk is a plain failure
            sync_folder(self.path.parent)
            try:
                self.take(draft)
            except OSError as error:
                raise UnconfirmedError(error.errno, error.strerror, error.filename) from None
        return True

    def reading(self) -> AbstractContextManager[Path]:
        """A local path with this file's content."""
        return contextlib.nullcontext(self.path)

    @contextlib.contextmanager
    def writing(self) -> Iterator[Path]:
        """A local path to write to, which takes this file's place if the block ends without an error.

        A kill or a power cut leaves the old file or the new one, whole.
        """
        draft = self.path.with_name(f".{self.name[:64]}.{secrets.token_hex(4)}.tmp")
        try:
            yield draft
            sync_file(draft)
            self.take(draft)
        finally:
            draft.unlink(missing_ok=True)

    def create_folder(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise _in_the_way(self)
        new = [path for path in (self.path, *self.path.parents) if not path.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        for path in new:
            sync_folder(path.parent)

    def remove(self, names: Iterable[str]) -> None:
        """Remove those of this folder's files that exist, durably."""
        if names := list(names):
            for name in names:
                (self.path / name).unlink(missing_ok=True)
            with contextlib.suppress(FileNotFoundError):
                sync_folder(self.path)

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            self.path.rmdir()

    def overlapped(self, request: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """As `map`. In a store, a few run at a time."""
        return map(request, items)

    def _entries(self) -> list[os.DirEntry[str]]:
        try:
            with os.scandir(self.path) as entries:
                return list(entries)
        except (FileNotFoundError, NotADirectoryError):
            return []


@dataclasses.dataclass(frozen=True)
class StorePath:
    """As `DiskPath`. fsspec's own `exists`, `isfile` and `isdir` are of no use: they say False if the store is down."""

    given: str
    _store: Connection = dataclasses.field(compare=False, repr=False)
    _path: str = dataclasses.field(compare=False, repr=False)

    @property
    def name(self) -> str:
        return posixpath.basename(self._path)

    @property
    def parent(self) -> "StorePath":
        if (above := posixpath.dirname(self._path)) in ("", self._path):
            return self
        return StorePath(self.given.rpartition("/")[0], self._store, above)

    def __truediv__(self, name: str) -> "StorePath":
        return StorePath(f"{self.given}/{name}", self._store, posixpath.join(self._path, name))

    def __str__(self) -> str:
        return self.given

    def absolute(self) -> "StorePath":
        return self

    def is_file(self) -> bool:
        return self._info().get("type") == "file"

    def is_folder(self) -> bool:
        return self._info().get("type") == "directory"

    def names(self) -> list[str]:
        return list(self._entries())

    def folders(self) -> list[str]:
        return [name for name, entry in self._entries().items() if entry["type"] == "directory"]

    def files(self, names: Iterable[str] | None = None) -> dict[str, int]:
        sizes = {name: entry["size"] for name, entry in self._entries().items() if entry["type"] == "file"}
        return sizes if names is None else {name: sizes[name] for name in names if name in sizes}

    def modified_ns(self) -> int:
        return int(self._ask("modified").timestamp() * 1e9)

    def read(self) -> bytes:
        return bytes(self._ask("cat_file"))

    def read_range(self, start: int, stop: int) -> bytes:
        return self._ask("cat_file", start=start, end=stop, size=stop - start)

    def write(self, content: bytes) -> None:
        self._ask("pipe_file", content, size=len(content))

    def take(self, file: Path) -> None:
        self._store.call(self.given, "put_file", str(file), self._path, size=file.stat().st_size)

    def swap(self, content: bytes, check: Callable[[bytes | None], object], draft_name: str) -> bool:
        """Only s3fs can write on the condition that the object is still the one that was checked."""
        is_conditional, refused = "s3" in self._store.driver.protocol, None
        while True:
            try:
                tag = self._info().get("ETag")
                old = self.read() if self.is_file() else None
                if old == content:  # it arrived, and the answer was lost
                    return is_conditional
                check(old)
            except OSError as error:
                raise error if refused is None else UnconfirmedError(*error.args, self.given) from None
            condition = {"IfMatch": tag} if tag else {"IfNoneMatch": "*"}
            # Some servers that imitate S3 refuse a condition that holds.
            is_conditional = is_conditional and condition != refused
            try:
                self._ask("pipe_file", content, size=len(content), **condition if is_conditional else {})
                return is_conditional
            except OSError as error:
                if not is_conditional or status_of(error) not in (400, 404, 412, 501):
                    raise UnconfirmedError(*error.args, self.given) from None
                refused = condition

    @contextlib.contextmanager
    def reading(self) -> Iterator[Path]:
        with _temporary(self.name) as copy:
            self._ask("get_file", str(copy), size=self._info().get("size") or 0)
            yield copy

    @contextlib.contextmanager
    def writing(self) -> Iterator[Path]:
        with _temporary(self.name) as draft:
            yield draft
            self.take(draft)

    def create_folder(self) -> None:
        if self.is_file():
            raise _in_the_way(self)
        # Other paths start with a bucket. They need no folders, and `makedirs` would create a mistyped one.
        if self._path.startswith("/"):
            self._ask("makedirs", exist_ok=True)

    def remove(self, names: Iterable[str]) -> None:
        def remove_one(name: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                (self / name)._ask("rm_file")

        paths = {name: posixpath.join(self._path, name) for name in names}
        left = list(paths)
        # `rm` takes a thousand in one request, but reads them as patterns, and may pass over a refusal.
        if len(paths) > REQUESTS and not any(map(glob.has_magic, paths.values())):
            with contextlib.suppress(FileNotFoundError):
                self._store.call(self.given, "rm", list(paths.values()))
            left = [name for name in self.names() if name in paths]
        list(self.overlapped(remove_one, left))

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            # In S3 itself it has gone with its last object, but SeaweedFS and its kin have real folders.
            if not self.names() and self.name in self.parent.folders():
                self._ask("rmdir") if self._path.startswith("/") else (self / "")._ask("rm_file")

    def overlapped(self, request: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        return self._store.overlapped(request, items)

    def _info(self) -> dict[str, Any]:
        try:
            return self._ask("info")
        except (FileNotFoundError, NotADirectoryError):
            return {}

    def _entries(self) -> dict[str, dict[str, Any]]:
        try:
            entries = self._ask("ls", detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        # A file lists itself, and so does a folder for which a web console has made an empty object.
        inside = [entry for entry in entries if entry["name"].strip("/") != self._path.strip("/")]
        return {posixpath.basename(entry["name"].rstrip("/")): entry for entry in inside}

    def _ask(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return self._store.call(self.given, method, self._path, *args, **kwargs)


Location = DiskPath | StorePath


def is_url(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and "://" in str(os.fspath(path))


def locate(path: str | os.PathLike[str] | Location, timeout: float | None = None) -> Location:
    """`timeout` is how long a store may be unavailable. The default is the latest engine's, or else a minute."""
    if isinstance(path, Location):
        return path
    text = os.fspath(path)
    if is_url(text):
        return _locate_url(text, timeout)
    if scheme := re.match(r"([a-z0-9]{2,}):/", text):
        import fsspec

        if scheme[1] in fsspec.available_protocols():
            raise ConfigError(
                f"{text} looks like a URL that has lost a slash, as in a pathlib.Path. Pass it as a string, "
                f"or write ./{text} for a local folder of that name."
            )
    return DiskPath(Path(text).expanduser())


def _locate_url(url: str, timeout: float | None) -> Location:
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
        driver, path = fsspec.core.url_to_fs(url)
    except ImportError as error:
        raise ConfigError(f"{url} needs a driver that is missing. {error} ({error.__cause__}).") from None
    except ValueError as error:
        raise ConfigError(
            f"fsspec cannot open {url}: {error}. Pass a path, or a URL such as s3://bucket/run."
        ) from None
    if scheme.lower() in ("file", "local"):
        return DiskPath(Path(path))
    return StorePath(url, Connection(driver, timeout), path)


def _in_the_way(location: Location) -> CheckpointError:
    return CheckpointError(f"{location} is a file, where a folder is needed. Choose another path.")


@contextlib.contextmanager
def _temporary(name: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="shardwise-", ignore_cleanup_errors=True) as folder:
        yield Path(folder, name)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """One process at a time runs the block, where the system and the file system have these locks."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(ImportError, OSError):
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            held.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked worker would keep it past close
        yield


def sync_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Make the folder's list of names durable."""
    if os.name == "nt":  # which cannot open a folder
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # a file system that has no such call
            raise
    finally:
        os.close(descriptor)
