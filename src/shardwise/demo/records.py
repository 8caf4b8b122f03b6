"""A data file's records, one at a time and each with its place, whatever its format.

`datasets` opens, unpacks and decodes the file. Its own JSON and CSV loaders are not used, because they infer a type
for each column: the text "2024-01-01" becomes a date, and one tool call gets another's arguments as nulls.
"""

import contextlib
import csv
import dataclasses
import glob
import itertools
import json
import lzma
import os
import re
import tempfile
import types
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import ijson  # type: ignore[import-untyped, unused-ignore]
import pyarrow

from shardwise.configs.spelling import fold
from shardwise.demo.layouts import LAYOUTS, has_layout
from shardwise.engines.errors import ConfigError

#: The most characters in one record, or in one line of plain text.
MAX_RECORD = 16 << 20

#: A place for messages, and what is there. Plain text is one record, whose text is an iterator of its lines.
Record = tuple[str, Any]

_HEAD = 1 << 16
_MARKS = {"utf-32": ("utf-32-le", "utf-32-be"), "utf-16": ("utf-16-le", "utf-16-be"), "utf-8-sig": ("utf-8",)}
_TITLE_ROWS = 10
_JSON_START = re.compile(r'(\[\s*)?\{\s*"[^"\n]*"\s*:')
_DAMAGE = (
    OSError,
    EOFError,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    pyarrow.ArrowException,
    ValueError,
)


@dataclasses.dataclass
class _File:
    #: As the user gave it, for messages.
    name: Path
    unpacked: Path
    encoding: str

    def __str__(self) -> str:
        return str(self.name)


def read_records(path: Path, encoding: str | None) -> Iterator[Record]:
    """A byte order mark decides the encoding. Without one it is `encoding`, or else UTF-8."""
    with _reading(path), _unpacked(path) as unpacked:
        with unpacked.open("rb") as stream:
            start = stream.read(_HEAD)
        marked = (
            name for name, kinds in _MARKS.items() if start.startswith(tuple(map("\ufeff".encode, kinds)))
        )
        file = _File(path, unpacked, next(marked, encoding or "utf-8"))
        if start.startswith(b"PAR1"):
            yield from _parquet(file)
            return
        head = re.sub(r"[\r\n]+", "\n", start.decode(file.encoding, "replace")).strip()
        _require_text(head, path)
        kinds = {suffix.lower() for suffix in path.suffixes + unpacked.suffixes}
        if kinds & {".json", ".jsonl", ".ndjson", ".jl"} or _JSON_START.match(head):
            is_array, first = head.startswith("["), head.partition("\n")[0].rstrip(", \t\x1a")
            has_lines = not is_array and (first.endswith("}") or not re.match(r'.*\n\s*"', head))
            yield from _json_lines(file) if has_lines else _json_document(file, is_array=is_array)
        elif table := _header(head, is_csv=bool(kinds & {".csv", ".tsv"}), path=path):
            yield from _table(file, *table)
        else:
            yield str(path), {"text": _lines(file)}


@contextlib.contextmanager
def _unpacked(path: Path) -> Iterator[Path]:
    """To a disk, because a compressed file that `datasets` streams is decoded in the locale's encoding."""
    path.open("rb").close()
    with tempfile.TemporaryDirectory() as scratch:
        manager = datasets.DownloadManager(download_config=datasets.DownloadConfig(cache_dir=scratch))
        files = (
            list(manager.iter_files(found))
            if os.path.isdir(found := manager.extract(str(path.absolute())))
            else [found]
        )
        if len(files) != 1:
            raise ConfigError(f"{path} holds {len(files)} files. Unpack it, and name one.")
        yield Path(files[0])


def _streamed(kind: str, file: _File, **settings: Any) -> Iterator[dict[str, list[Any]]]:
    """Batches of rows. Not by `load_dataset`, which reports each use to Hugging Face."""
    rows = getattr(datasets.IterableDataset, f"from_{kind}")(glob.escape(str(file.unpacked)), **settings)
    return (table.to_pydict() for table in rows.with_format("arrow").iter(256))


def _lines(file: _File) -> Iterator[str]:
    with _reading(file.name):  # again, since those of plain text are read after `read_records` has yielded
        try:
            batches = _streamed("text", file, encoding=file.encoding, keep_linebreaks=True, chunksize=_HEAD)
            for number, line in enumerate((one for batch in batches for one in batch["text"]), 1):
                _require_size(len(line), f"{file}, line {number}")
                # Files joined with cat keep their byte order marks, and DOS editors end with Ctrl-Z.
                yield line.lstrip("\ufeff").rstrip("\x1a")
        except UnicodeDecodeError:
            raise _undecodable(file) from None


def _json_lines(file: _File) -> Iterator[Record]:
    for number, line in enumerate(_lines(file), 1):
        if line := line.strip().removesuffix(","):
            try:
                yield f"{file}, line {number}", json.loads(line, strict=False)
            except (ValueError, RecursionError) as error:
                cause = (
                    f"{error.msg}, at column {error.colno}"
                    if isinstance(error, json.JSONDecodeError)
                    else error
                )
                raise ConfigError(f"{file}, line {number}: not valid JSON: {cause}.") from None


def _json_document(file: _File, *, is_array: bool) -> Iterator[Record]:
    """An array, or objects that each take several lines."""
    number = 0
    try:
        with file.unpacked.open(encoding=file.encoding) as text:
            source = types.SimpleNamespace(read=lambda size: text.read(size).replace("\x1a", "").encode())
            prefix = "item" if is_array else ""
            values = ijson.items(source, prefix, multiple_values=not is_array, use_float=True)
            for number, value in enumerate(values, 1):
                _require_size(_size(value), f"{file}, record {number}")
                yield f"{file}, record {number}", value
    except UnicodeDecodeError:
        raise _undecodable(file) from None
    except ijson.JSONError as error:
        cause = " ".join(str(error).replace("(right here) ------^", "").split())
        raise ConfigError(
            f"{file}, after record {number}: not valid JSON: {cause}. Write one array, or one object on each line."
        ) from None


def _header(head: str, *, is_csv: bool, path: Path) -> tuple[str, list[str]] | None:
    """The delimiter under which a row names a layout, and that row. A spreadsheet may put a title above it."""
    for line in head.split("\n")[: _TITLE_ROWS if is_csv else 1]:
        splits = [
            (one, next(csv.reader([line], delimiter=one, skipinitialspace=True), [])) for one in ",;\t|"
        ]
        for delimiter, names in sorted(splits, key=lambda split: -len(split[1])):
            if has_layout(names) and (is_csv or len(names) > 1):
                return delimiter, names
    if is_csv:
        raise ConfigError(
            f"{path}, row 1: the header must name {LAYOUTS}, not {head.splitlines()[0][:60]!r}."
        )
    return None


def _table(file: _File, delimiter: str, header: list[str]) -> Iterator[Record]:
    lines = _lines(file)
    names, has_begun, number = list(map(fold, header)), False, 0
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise ConfigError(f"{file}: two columns are called '{twice[0]}'. Keep one.")
    # A space after a delimiter is part of the text, as a completion's first, unless the header has them too.
    first = list(itertools.islice(lines, 2 * _TITLE_ROWS))
    is_spaced = any(line.startswith(f"{header[0]}{delimiter} ") for line in first)
    rows = csv.reader(
        itertools.chain(first, lines), delimiter=delimiter, skipinitialspace=is_spaced, strict=True
    )
    usual = csv.field_size_limit(MAX_RECORD)
    try:
        for number, row in enumerate(rows, 1):
            if list(map(fold, row)) == names:  # again, where files were joined
                has_begun = True
            elif has_begun and any(map(str.strip, row)):
                if any(row[len(names) :]) or any(names[len(row) :]):
                    raise csv.Error(f"it has {len(row)} cells, and the header {len(names)}")
                yield f"{file}, row {number}", dict(zip(names, row, strict=False))
    except csv.Error as error:
        place = number if str(error).startswith("it has") else number + 1
        raise ConfigError(
            f"{file}, row {place}: {error}. Put text that holds {delimiter!r} in quotes."
        ) from None
    finally:
        csv.field_size_limit(usual)


def _parquet(file: _File) -> Iterator[Record]:
    batches = _streamed("parquet", file, batch_size=256)
    rows = (
        dict(zip(batch, row, strict=True)) for batch in batches for row in zip(*batch.values(), strict=True)
    )
    for number, row in enumerate(rows, 1):
        _require_size(_size(row), f"{file}, row {number}")
        yield f"{file}, row {number}", _without_nulls(row)


def _without_nulls(value: Any) -> Any:
    """Parquet gives each mapping the keys of all others in its column."""
    if isinstance(value, dict):
        return {key: _without_nulls(entry) for key, entry in value.items() if entry is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _size(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 1


def _require_size(size: int, place: str) -> None:
    if size > MAX_RECORD:
        raise ConfigError(f"{place}: longer than {MAX_RECORD:,} characters. Split it.")


def _require_text(head: str, path: Path) -> None:
    """A stray zero byte occurs in scraped text. Archives and documents have many."""
    if not head.strip("\x1a"):
        raise ConfigError(f"{path} is empty. Give the path of a file with text in it.")
    if head.count("\0") > max(1, len(head) / 100) or head.startswith("%PDF-"):
        raise ConfigError(
            f"{path} is not text, or is in an encoding that could only be guessed. Save it as UTF-8 text, JSON or "
            "CSV."
        )


def _undecodable(file: _File) -> ConfigError:
    with file.unpacked.open(encoding=file.encoding, errors="replace") as text:
        number = next((number for number, line in enumerate(text, 1) if "\ufffd" in line), 1)
    return ConfigError(
        f"{file}, line {number}: not {file.encoding.upper()}, and its encoding could only be guessed. "
        "Save it as UTF-8, or name the encoding, as in data.encoding=cp1252."
    )


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except _DAMAGE as error:
        raise ConfigError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
