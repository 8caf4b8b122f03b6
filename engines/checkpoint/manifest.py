"""The file that says what a checkpoint holds and where. docs/checkpoints.md describes the format."""

import collections
import contextlib
import dataclasses
import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from shardwise.engines.checkpoint.datafile import MOST_OPEN_FILES, DataFile
from shardwise.engines.checkpoint.downloads import RemoteFile, Spool
from shardwise.engines.checkpoint.storage import DiskPath, Location
from shardwise.engines.checkpoint.tensors import StoredBox, StoredTensor, tiles
from shardwise.engines.checkpoint.tree import Tree, decode, dtype_named, tensor_id
from shardwise.engines.errors import CheckpointError

FORMAT = 2
MANIFEST = "shardwise.jsonl"
#: Every other file that a save makes. Nothing else in a folder is ever removed.
OWN_FILE = re.compile(
    r"(?P<token>[0-9a-f]{16}|[0-9a-f]{16,}-[0-9a-f]{16})-(rank\d+(-\d+)?\.bin|manifest\.tmp)"
)

#: One saved object: its `kind`, and what that kind needs.
Entry = dict[str, Any]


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
    def of_token(cls, token: str) -> "Stamp | None":
        """A token of format 1 is a random number."""
        order, _, writer = token.partition("-")
        return cls(int(order, 16), writer) if writer else None

    @classmethod
    def of_body(cls, body: Mapping[str, Any]) -> "Stamp":
        token = next(iter(by_token([body["files"][0]["name"]])), "")
        return cls.of_token(token) or cls(int(body["saved_at_ns"]), token)


def by_token(names: Iterable[str]) -> dict[str, list[str]]:
    """Those of the names that saves have made."""
    own = collections.defaultdict(list)
    for match in filter(None, map(OWN_FILE.fullmatch, names)):
        own[match["token"]].append(match[0])
    return own


def data_file_name(token: str, rank: int) -> str:
    return f"{token}-rank{rank}.bin"


def describe_file(file: DataFile) -> dict[str, Any]:
    pieces = {"piece_bytes": file.piece_bytes, "part_bytes": file.part_bytes}
    return {"name": file.name, "bytes": file.size, "sha256": file.sha256, **pieces}


def serialise(body: Mapping[str, Any]) -> bytes:
    line = json.dumps(body, separators=(",", ":"), allow_nan=False).encode() + b"\n"
    return json.dumps({"format": FORMAT, "sha256": hashlib.sha256(line).hexdigest()}).encode() + b"\n" + line


@contextlib.contextmanager
def parsed(content: bytes, folder: Location) -> Iterator[dict[str, Any]]:
    """The manifest's body, for a block that relies on its having the documented form."""
    body = _parse(content, folder / MANIFEST)
    try:
        yield body
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise _foreign(folder, repr(error)) from None


def files_of(folder: Location, body: Mapping[str, Any]) -> list[DataFile]:
    files: list[DataFile] = []
    spool = Spool()
    for file in body["files"]:
        if not OWN_FILE.fullmatch(file["name"]):
            raise ValueError(f"{file['name']} is no name of a data file")
        cuts = [file.get("piece_bytes"), file.get("part_bytes")]
        if not _are_counts([file["bytes"], *(cut - 1 for cut in cuts if cut is not None)]):
            raise ValueError(f"{file['name']} has impossible sizes")
        described = folder, file["name"], file["bytes"], file["sha256"], cuts[0], cuts[1]
        files.append(
            DataFile(*described) if isinstance(folder, DiskPath) else RemoteFile(*described, spool=spool)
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
    objects: dict[str, Entry]
    tensors: dict[str, StoredTensor]
    files: list[DataFile] = dataclasses.field(default_factory=list)
    #: The loss scaler and the random generators, which a file of weights does not have.
    run: dict[str, Entry] = dataclasses.field(default_factory=dict)
    world_size: int = 1
    #: By writer, the order of its last save that led to this one, and this one's own.
    lineage: dict[str, int] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, folder: Location, manifest: bytes) -> "Contents":
        with parsed(manifest, folder) as body:
            files, tensors = files_of(folder, body), {}
            for name, tensor in body["tensors"].items():
                boxes = [StoredBox(files[index], *rest) for index, *rest in tensor["boxes"]]
                tensors[name] = StoredTensor(torch.Size(tensor["shape"]), dtype_named(tensor["dtype"]), boxes)
            stamp = Stamp.of_body(body)
            lineage = body.get("resumed", {}) | {stamp.writer: stamp.order}
            return cls(folder, body["objects"], tensors, files, body["run"], body["world_size"], lineage)

    def verify(self, rank: int = 0, size: int = 1) -> None:
        """This rank's share of the checks. A file on a disk is read by one rank, the same that wrote it."""
        if rank == 0:
            self._check_boxes()
            check_sizes(self.path, self.files)
        for file in self.files[:MOST_OPEN_FILES]:
            with contextlib.suppress(FileNotFoundError):  # which whoever reads it reports
                file.hold()
        for file in self.files[rank::size]:
            file.verify()

    def stored(self, tree: Tree) -> StoredTensor | None:
        """The tensor that the tree is, unread, if it is one."""
        return None if (name := tensor_id(tree)) is None else self._tensor(name)

    def read(self, tree: Tree, device: torch.device | str = "cpu") -> Any:
        return decode(tree, lambda name: self._tensor(name).whole(), device)

    def close(self) -> None:
        for file in self.files:
            file.close()

    def _tensor(self, name: str) -> StoredTensor:
        if name not in self.tensors:
            raise _foreign(self.path, f"it has no tensor {name}")
        return self.tensors[name]

    def _check_boxes(self) -> None:
        """Each element comes from one box, and each byte of a file goes to at most one."""
        used = collections.defaultdict(list)
        for name, tensor in self.tensors.items():
            numbers = (number for box in tensor.boxes for number in (box.position, *box.offsets, *box.sizes))
            if not _are_counts(numbers) or not tiles(tensor.shape, (box[2:] for box in tensor.boxes)):
                raise _foreign(self.path, f"the boxes of {name} overlap, or do not cover it exactly")
            for box in tensor.boxes:
                end = box.position + math.prod(box.sizes) * tensor.dtype.itemsize
                used[box.file.name].append((box.position, end, name))
        for file in self.files:
            spans = [*sorted(used[file.name]), (file.size, file.size, "its end")]
            for (_, end, name), (start, _, other) in itertools.pairwise(spans):
                if end > start:
                    raise _foreign(self.path, f"in {file.name}, a box of {name} overlaps {other}")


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
