"""The file that says what a checkpoint holds and where. docs/checkpoints.md describes the format.

It grows with the tensors plus the ranks. Where each box lies, which grows with their product, is in the index of
the box's own file, and a rank reads only the indexes that it needs.
"""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import math
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from shardwise.engines.checkpoint.datafile import MOST_OPEN_FILES, DataFile, RemoteFile, Span, Spool
from shardwise.engines.checkpoint.storage import DiskPath, Location
from shardwise.engines.checkpoint.tensors import StoredBox, StoredTensor
from shardwise.engines.checkpoint.tree import Tree, decode, dtype_named, tensor_id
from shardwise.engines.errors import CheckpointError

FORMAT = 3
MANIFEST = "shardwise.jsonl"
#: Every other file that a save makes. Nothing else in a folder is ever removed.
OWN_FILE = re.compile(
    r"(?P<token>[0-9a-f]{16}|[0-9a-f]{16,}-[0-9a-f]{16})-(rank\d+(-\d+)?\.bin|manifest\.tmp)"
)

#: One saved object: its `kind`, and what that kind needs.
SavedObject = dict[str, Any]


class Stamp(NamedTuple):
    """Which save this was. It is in the names of the save's files, and so outlives their manifest."""

    #: Nanoseconds of the clock, or more if that is what it takes to come after the saves before.
    order: int
    #: Eight digits for the run, and eight for this start of it.
    writer: str

    @property
    def token(self) -> str:
        return f"{self.order:016x}-{self.writer}"

    @classmethod
    def of_token(cls, token: str) -> "Stamp":
        """A token of format 1 is a random number, and comes before all others."""
        order, _, writer = token.partition("-")
        return cls(int(order, 16), writer) if writer else cls(0, token)

    @classmethod
    def of_body(cls, body: Mapping[str, Any]) -> "Stamp":
        stamp = cls.of_token(next(iter(by_token([body["files"][0]["name"]])), ""))
        return stamp if stamp.order else stamp._replace(order=int(body["saved_at_ns"]))


def lineage_of(body: Mapping[str, Any]) -> dict[str, int]:
    """By writer, the order of its last save that led to this one, and this one's own."""
    order, writer = Stamp.of_body(body)
    return body.get("resumed", {}) | {writer: order}


def by_token(names: Iterable[str]) -> dict[str, list[str]]:
    """Those of the names that saves have made."""
    own = collections.defaultdict(list)
    for match in filter(None, map(OWN_FILE.fullmatch, names)):
        own[match["token"]].append(match[0])
    return own


def describe_file(file: DataFile) -> dict[str, Any]:
    pieces = {"piece_bytes": file.piece_bytes, "part_bytes": file.part_bytes, "index_at": file.index_at}
    return {"name": file.name, "bytes": file.size, "sha256": file.sha256, **pieces}


def compact(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()


def serialise(body: Mapping[str, Any]) -> bytes:
    line = compact(body) + b"\n"
    return json.dumps({"format": FORMAT, "sha256": hashlib.sha256(line).hexdigest()}).encode() + b"\n" + line


@contextlib.contextmanager
def parsed(content: bytes, folder: Location) -> Iterator[dict[str, Any]]:
    """The manifest's body, for a block that relies on its having the documented form."""
    with _well_formed(folder):
        yield _parse(content, folder / MANIFEST)


def files_of(folder: Location, body: Mapping[str, Any]) -> list[DataFile]:
    files: list[DataFile] = []
    kind: Any = DataFile if isinstance(folder, DiskPath) else functools.partial(RemoteFile, spool=Spool())
    for file in body["files"]:
        if not OWN_FILE.fullmatch(file["name"]):
            raise ValueError(f"{file['name']} is no name of a data file")
        cuts = {key: file[key] for key in ("piece_bytes", "part_bytes") if file.get(key) is not None}
        if not _are_counts([file["bytes"], file.get("index_at", 0), *(cut - 1 for cut in cuts.values())]):
            raise ValueError(f"{file['name']} has impossible sizes")
        files.append(
            kind(folder, file["name"], file["bytes"], file["sha256"], index_at=file.get("index_at"), **cuts)
        )
    return files


def check_sizes(folder: Location, files: list[DataFile]) -> None:
    sizes = folder.files(name for file in files for name in file.parts())
    for file in files:
        file.check_sizes(sizes)


@dataclasses.dataclass
class Contents:
    """What there is to load."""

    path: Location
    objects: dict[str, SavedObject]
    tensors: dict[str, StoredTensor]
    files: list[DataFile] = dataclasses.field(default_factory=list)
    #: The loss scaler and the random generators, which a file of weights does not have.
    run: dict[str, SavedObject] = dataclasses.field(default_factory=dict)
    world_size: int = 1
    lineage: dict[str, int] = dataclasses.field(default_factory=dict)
    #: By file and tensor id: the position, offsets and sizes of each box. From the manifest, before format 3.
    _listed: dict[int, dict[str, list[Any]]] = dataclasses.field(default_factory=dict)
    _indexes: dict[int, dict[str, list[StoredBox]]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, folder: Location, manifest: bytes, rank: int = 0, size: int = 1) -> "Contents":
        with parsed(manifest, folder) as body:
            files = files_of(folder, body)
            contents = cls(
                folder, body["objects"], {}, files, body["run"], body["world_size"], lineage_of(body)
            )
            for name, tensor in body["tensors"].items():
                for number, *box in tensor.get("boxes", ()):
                    contents._listed.setdefault(number, {}).setdefault(name, []).append(box)
                holders = range(*tensor.get("files", [len(files)]))
                contents.tensors[name] = StoredTensor(
                    torch.Size(tensor["shape"]),
                    dtype_named(tensor["dtype"]),
                    functools.partial(contents._boxes, name, holders, rank * len(files) // size),
                    functools.partial(contents._misfit, name),
                )
            return contents

    def verify(self, rank: int = 0, size: int = 1) -> None:
        """This rank's share of the checks. A file on a disk is read by one rank, the same that wrote it."""
        if rank == 0 and self.files:
            check_sizes(self.path, self.files)
        for file in self.files[:MOST_OPEN_FILES]:
            with contextlib.suppress(FileNotFoundError):  # which whoever reads it reports
                file.hold()
        for file in self.files[rank::size]:
            file.verify()

    def stored(self, tree: Tree) -> StoredTensor | None:
        """The tensor that the tree is, unread, if it is one."""
        return None if (name := tensor_id(tree)) is None else self._tensor(name)

    def read(
        self, tree: Tree, device: torch.device | str = "cpu", packages: Container[str] | None = None
    ) -> Any:
        return decode(tree, lambda name: self._tensor(name).whole(), device, packages)

    def close(self) -> None:
        for file in self.files:
            file.close()

    def _tensor(self, name: str) -> StoredTensor:
        if name not in self.tensors:
            raise _foreign(self.path, f"it has no tensor {name}")
        return self.tensors[name]

    def _boxes(self, name: str, holders: range, own: int) -> Iterator[list[StoredBox]]:
        """Outwards from the file that was written at this rank's place among the ranks."""
        start = max(min(own, holders.stop - 1), holders.start)
        for pair in itertools.zip_longest(range(start, holders.stop), reversed(range(holders.start, start))):
            for number in (number for number in pair if number is not None):
                if number not in self._indexes:
                    with _well_formed(self.path):
                        self._indexes[number] = self._index(number)
                yield self._indexes[number].get(name, [])

    def _index(self, number: int) -> dict[str, list[StoredBox]]:
        """A file's boxes by tensor id. Each of its bytes goes to at most one."""
        file, listed = self.files[number], self._listed.get(number, {})
        end = file.size if file.index_at is None else file.index_at
        if file.index_at is not None:
            listed = json.loads(next(file.read([Span(end, file.size - end)])).numpy().tobytes())
        index = {name: [StoredBox(file, *box) for box in boxes] for name, boxes in listed.items()}
        spans = []
        for name, boxes in index.items():
            tensor = self.tensors[name]
            for _, position, offsets, sizes in boxes:
                has_its_dimensions = len(offsets) == len(sizes) == len(tensor.shape)
                if not has_its_dimensions or not _are_counts([position, *offsets, *sizes]):
                    raise self._misfit(name)
                spans.append((position, position + math.prod(sizes) * tensor.dtype.itemsize, name))
        for (_, stop, name), (start, _, other) in itertools.pairwise([*sorted(spans), (end, end, "its end")]):
            if stop > start:
                raise _foreign(self.path, f"in {file.name}, a box of {name} overlaps {other}")
        return index

    def _misfit(self, name: str) -> CheckpointError:
        return _foreign(self.path, f"the boxes of {name} overlap, or do not cover it exactly")


@contextlib.contextmanager
def _well_formed(folder: Location) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise _foreign(folder, repr(error)) from None


def _parse(content: bytes, path: Location) -> dict[str, Any]:
    first, _, rest = content.partition(b"\n")
    try:
        header = json.loads(first)
        if header["format"] > FORMAT:
            raise CheckpointError(
                f"{path} is of format {header['format']}, and this release reads up to format {FORMAT}. "
                "Upgrade shardwise."
            )
        if header["format"] in range(1, FORMAT + 1) and header["sha256"] == hashlib.sha256(rest).hexdigest():
            return json.loads(rest)
    except (ValueError, KeyError, TypeError):
        pass
    raise CheckpointError(
        f"{path} does not match its checksum, so the checkpoint is damaged. Restore the file, or load an "
        "earlier one."
    )


def _are_counts(numbers: Iterable[object]) -> bool:
    return all(type(number) is int and number >= 0 for number in numbers)


def _foreign(folder: Location, finding: str) -> CheckpointError:
    return CheckpointError(f"{folder / MANIFEST} was not written by shardwise: {finding}.")
