"""Turns a path or a URL into a `Location`."""

import os
import posixpath
import re
from pathlib import Path

from shardwise.engines.checkpoint.location import DiskPath, Location
from shardwise.engines.checkpoint.object_store import StorePath
from shardwise.engines.errors import ConfigError

__all__ = ["DiskPath", "Location", "is_url", "locate"]


def is_url(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and "://" in str(os.fspath(path))


def locate(path: str | os.PathLike[str] | Location) -> Location:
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
