"""The file that says what a checkpoint holds and where. docs/checkpoints.md describes the format."""

import dataclasses
import hashlib
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from shardwise.engines.checkpoint.datafile import DataFile, StoredBox, StoredTensor
from shardwise.engines.checkpoint.tree import Tree, decode, dtype_named, tensor_id
from shardwise.engines.errors import CheckpointError

FORMAT = 1
MANIFEST = "shardwise.jsonl"
#: Every other file that a save makes. Nothing else in a folder is ever removed.
OWN_FILE = re.compile(r"(?P<token>[0-9a-f]{16})-(rank\d+\.bin|manifest\.tmp)")

#: One saved object: its `kind`, and what that kind needs.
Entry = dict[str, Any]


def data_file_name(token: str, rank: int) -> str:
    return f"{token}-rank{rank}.bin"


def serialise(body: Mapping[str, Any]) -> bytes:
    line = json.dumps(body, separators=(",", ":"), allow_nan=False).encode() + b"\n"
    return json.dumps({"format": FORMAT, "sha256": hashlib.sha256(line).hexdigest()}).encode() + b"\n" + line


def parse(content: bytes, path: Path) -> dict[str, Any]:
    first, _, rest = content.partition(b"\n")
    try:
        header = json.loads(first)
        if header["format"] > FORMAT:
            raise CheckpointError(
                f"{path} is of format {header['format']}, and this release reads up to format {FORMAT}. "
                "Upgrade shardwise."
            )
        if header["format"] == FORMAT and header["sha256"] == hashlib.sha256(rest).hexdigest():
            return json.loads(rest)
    except (ValueError, KeyError, TypeError):
        pass
    raise CheckpointError(
        f"{path} does not match its checksum, so the checkpoint is damaged. Restore the file, or load an "
        "earlier one."
    )


@dataclasses.dataclass
class Contents:
    """What there is to load."""

    path: Path
    objects: dict[str, Entry]
    tensors: dict[str, StoredTensor]
    files: list[DataFile] = dataclasses.field(default_factory=list)
    #: The loss scaler and the random generators, which a file of weights does not have.
    run: dict[str, Entry] = dataclasses.field(default_factory=dict)
    world_size: int = 1

    @classmethod
    def of(cls, folder: Path, manifest: bytes) -> "Contents":
        body = parse(manifest, folder / MANIFEST)
        try:
            return cls._of(folder, body)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise CheckpointError(f"{folder / MANIFEST} was not written by shardwise: {error!r}.") from None

    @classmethod
    def _of(cls, folder: Path, body: dict[str, Any]) -> "Contents":
        if strange := [file["name"] for file in body["files"] if not OWN_FILE.fullmatch(file["name"])]:
            raise ValueError(f"{strange[0]} is no name of a data file")
        files = [DataFile(folder / file["name"], file["bytes"], file["sha256"]) for file in body["files"]]
        tensors = {}
        for name, tensor in body["tensors"].items():
            boxes = [StoredBox(files[index], *rest) for index, *rest in tensor["boxes"]]
            if sum(math.prod(box.sizes) for box in boxes) != math.prod(tensor["shape"]):
                raise ValueError(f"the boxes of {name} do not cover it")
            tensors[name] = StoredTensor(torch.Size(tensor["shape"]), dtype_named(tensor["dtype"]), boxes)
        return cls(folder, body["objects"], tensors, files, body["run"], body["world_size"])

    def stored(self, tree: Tree) -> StoredTensor | None:
        """The tensor that the tree is, unread, if it is one."""
        return None if (name := tensor_id(tree)) is None else self.tensors[name]

    def read(self, tree: Tree, device: torch.device | str = "cpu") -> Any:
        return decode(tree, lambda name: self.tensors[name].whole(), device)

    def close(self) -> None:
        for file in self.files:
            file.close()
