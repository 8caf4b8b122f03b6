"""A file or folder in an object store, through its fsspec driver."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import errno
import glob
import posixpath
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from typing_extensions import override

from shardwise.engines.checkpoint.location import Location, in_the_way

T = TypeVar("T")
R = TypeVar("R")

#: How many requests of one rank are on their way at a time. Each holds its bytes in memory.
_REQUESTS = 3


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
            raise in_the_way(self)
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


@contextlib.contextmanager
def _temporary(name: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="shardwise-", ignore_cleanup_errors=True) as folder:
        yield Path(folder, name)
