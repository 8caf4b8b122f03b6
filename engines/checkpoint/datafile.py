"""One rank's file: the bytes of its boxes, one after another, and then the SHA-256 of each piece of them.

An object store gets the file in parts, each of one request. Nothing is then left of a killed upload that a
listing would not show, and no driver buffers more than a part.
"""

import dataclasses
import hashlib
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from shardwise.engines.checkpoint.storage import DiskPath, Location
from shardwise.engines.errors import CheckpointError

#: The most that is copied or checked at a time.
PIECE_BYTES = 4 * 2**20
_SMALLEST_PIECE_BYTES = 16 * 2**10
_SMALLEST_PART_BYTES, _LARGEST_PART_BYTES = PIECE_BYTES, 8 * PIECE_BYTES
CHECKSUM_BYTES = 32
# Well below the usual limit of 1,024 open files.
MOST_OPEN_FILES = 128


class Span(NamedTuple):
    position: int
    size: int


def scratch(size: int) -> Tensor:
    """Bytes on the CPU. torch's own are aligned, and glibc's heap grows when it is asked for such in a row."""
    return torch.from_numpy(numpy.empty(size, numpy.uint8))


@dataclasses.dataclass(eq=False)
class DataFile:
    folder: Location
    name: str
    #: Of the boxes, without the checksums.
    size: int
    #: Of the checksums, or of the whole file if it has none.
    sha256: str = ""
    #: None in format 1, which has no checksums of pieces.
    piece_bytes: int | None = None
    #: None if the file is in one part.
    part_bytes: int | None = None
    #: Held open where possible, so that a job that saves over the checkpoint cannot take it away mid-load.
    _held: io.BufferedReader | None = None

    @classmethod
    def new(cls, folder: Location, name: str, size: int, total: int) -> "DataFile":
        """`total` is the size of all ranks' files together."""
        # Some hundreds of pieces, so that a rank which needs a little of the file reads little more.
        piece_bytes = _power_of_two(size // 512, _SMALLEST_PIECE_BYTES, PIECE_BYTES)
        # A store lists a thousand objects in one request.
        part_bytes = _power_of_two(total // 4096, _SMALLEST_PART_BYTES, _LARGEST_PART_BYTES)
        return cls(folder, name, size, "", piece_bytes, None if isinstance(folder, DiskPath) else part_bytes)

    @property
    def length(self) -> int:
        return self.size + (-(-self.size // self.piece_bytes) * CHECKSUM_BYTES if self.piece_bytes else 0)

    def parts(self) -> dict[str, int]:
        """Their names and sizes."""
        step = self.part_bytes or max(1, self.length)
        starts = range(0, max(1, self.length), step)
        return {self._part_name(index): min(step, self.length - at) for index, at in enumerate(starts)}

    def write(self, contents: Iterable[memoryview]) -> str:
        """Returns `sha256` once the file is durable."""
        checksums = bytearray()
        stream = self._with_checksums(contents, checksums)
        if isinstance(self.folder, DiskPath):
            with (self.folder.path / self.name).open("xb") as file:
                for content in stream:
                    file.write(content)
                file.flush()
                os.fsync(file.fileno())
        else:
            parts = zip(self.parts(), _joined(stream, self.part_bytes or self.length), strict=True)
            list(self.folder.overlapped(lambda part: (self.folder / part[0]).write(part[1]), parts))
        return hashlib.sha256(checksums).hexdigest()

    def check_sizes(self, sizes: dict[str, int]) -> None:
        """`sizes` are those of the files that the folder has."""
        for name, size in self.parts().items():
            if name not in sizes:
                raise self._damaged("is missing", name)
            if sizes[name] != size:
                raise self._damaged(f"has {sizes[name]:,} bytes and was written with {size:,}", name)

    def verify(self) -> None:
        """Check every byte."""
        if self.piece_bytes is None:
            self._checksums()
            return
        checksums = self._checksums()
        for index, at in enumerate(range(0, self.size, self.piece_bytes)):
            self._check(self._read(at, min(self.piece_bytes, self.size - at)), index, checksums)

    def secure(self, spans: Sequence[Span]) -> None:
        """Make sure that a later `read` of these will not fail. On a disk, `verify` and `hold` have."""

    def read(self, spans: Sequence[Span]) -> Iterator[Tensor]:
        """The bytes of each span. The spans are in ascending order."""
        for position, size in spans:
            raw = scratch(size)
            if self._held is None:
                raw.numpy().data[:] = self._read(position, size)
            else:
                self._held.seek(position)
                if self._held.readinto(raw.numpy().data) != size:
                    raise self._damaged("ends early", self.name)
            yield raw

    def hold(self) -> None:
        if isinstance(self.folder, DiskPath) and self.part_bytes is None:
            self._held = (self.folder.path / self.name).open("rb")

    def close(self) -> None:
        if self._held is not None:
            self._held.close()
            self._held = None

    def _with_checksums(self, contents: Iterable[memoryview], checksums: bytearray) -> Iterator[memoryview]:
        assert self.piece_bytes is not None
        piece, seen = hashlib.sha256(), 0
        for content in _cut(contents, self.piece_bytes):
            piece.update(content)
            seen += len(content)
            if seen % self.piece_bytes == 0 or seen == self.size:
                checksums += piece.digest()
                piece = hashlib.sha256()
            yield content
        yield memoryview(bytes(checksums))

    def _checksums(self) -> bytes:
        """Those of the pieces. A file of format 1 is read whole to find them."""
        if self.piece_bytes is not None:
            checksums = self._read(self.size, self.length - self.size)
            whole = hashlib.sha256(checksums)
        else:
            checksums, whole = b"", hashlib.sha256()
            spans = (Span(at, min(PIECE_BYTES, self.size - at)) for at in range(0, self.size, PIECE_BYTES))
            for piece in self.folder.overlapped(lambda span: self._read(*span), spans):
                whole.update(piece)
                if not isinstance(self.folder, DiskPath):  # where nothing is checked twice
                    checksums += hashlib.sha256(piece).digest()
        if whole.hexdigest() != self.sha256:
            raise self._mismatch(Span(self.size, self.length - self.size))
        return checksums

    def _check(self, piece: bytes | memoryview, index: int, checksums: bytes) -> None:
        if hashlib.sha256(piece).digest() != checksums[index * CHECKSUM_BYTES : (index + 1) * CHECKSUM_BYTES]:
            raise self._mismatch(Span(index * (self.piece_bytes or PIECE_BYTES), len(piece)))

    def _read(self, position: int, size: int) -> bytes:
        contents = []
        for name, start, stop in self._ranges(Span(position, size)):
            try:
                if self._held is None:
                    contents.append((self.folder / name).read_range(start, stop))
                else:
                    self._held.seek(start)
                    contents.append(self._held.read(stop - start))
            except FileNotFoundError:
                raise self._damaged("is missing", name) from None
            if len(contents[-1]) != stop - start:
                raise self._damaged("ends early", name)
        return b"".join(contents)

    def _ranges(self, span: Span) -> Iterator[tuple[str, int, int]]:
        """Where the span lies in the parts."""
        step, stop = self.part_bytes or max(1, self.length), span.position + span.size
        for index in range(span.position // step, -(-stop // step)) if span.size else ():
            yield self._part_name(index), max(span.position - index * step, 0), min(stop - index * step, step)

    def _part_name(self, index: int) -> str:
        return f"{self.name.removesuffix('.bin')}-{index}.bin" if index else self.name

    def _mismatch(self, span: Span) -> CheckpointError:
        names = [name for name, _, _ in self._ranges(span)] or [self.name]
        return self._damaged("does not match its checksum", *names)

    def _damaged(self, finding: str, *names: str) -> CheckpointError:
        return CheckpointError(
            f"{' or '.join(str(self.folder / name) for name in names)} {finding}, so the checkpoint is damaged. "
            "Restore the file, or load an earlier one."
        )


def _power_of_two(above: int, least: int, most: int) -> int:
    return min(max(1 << above.bit_length(), least), most)


def _cut(contents: Iterable[memoryview], size: int) -> Iterator[memoryview]:
    """The same bytes, also cut at each multiple of `size`."""
    seen = 0
    for content in contents:
        while len(content):
            room = size - seen % size
            seen += min(room, len(content))
            yield content[:room]
            content = content[room:]


def _joined(contents: Iterable[memoryview], size: int) -> Iterator[bytes]:
    """The same bytes in runs of `size`, and at least one run."""
    run = io.BytesIO()
    for content in _cut(contents, size):
        if run.tell() == size:
            yield run.getvalue()
            run = io.BytesIO()
        run.write(content)
    yield run.getvalue()
