"""One rank's file: the bytes of its boxes, their index, and then the SHA-256 of each piece of those.

An object store gets the file in parts, each of one request. Nothing is then left of a killed upload that a
listing would not show, and no driver buffers more than a part. A load downloads only the pieces that
it needs, and checks each as it arrives.
"""

import contextlib
import dataclasses
import functools
import hashlib
import io
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy
import torch
from torch import Tensor
from typing_extensions import override

from shardwise.engines.checkpoint.storage import DiskPath, Location
from shardwise.engines.errors import CheckpointError

#: The most that is copied or checked at a time.
PIECE_BYTES = 4 * 2**20
_SMALLEST_PIECE_BYTES = 16 * 2**10
_SMALLEST_PART_BYTES, _LARGEST_PART_BYTES = PIECE_BYTES, 8 * PIECE_BYTES
CHECKSUM_BYTES = 32
# Well below the usual limit of 1,024 open files.
MOST_OPEN_FILES = 128
_SPARE_BYTES = 2**30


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
    #: Of the boxes and their index, without the checksums.
    size: int
    #: Of the checksums, or of the whole file if it has none.
    sha256: str = ""
    #: None in format 1, which has no checksums of pieces.
    piece_bytes: int | None = None
    #: None if the file is in one part.
    part_bytes: int | None = None
    #: Where the index starts. None before format 3, whose manifests list the boxes themselves.
    index_at: int | None = None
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
        checksums = self._checksums()
        if (step := self.piece_bytes) is not None:
            for index, at in enumerate(range(0, self.size, step)):
                self._check(self._read(at, min(step, self.size - at)), index, checksums)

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


class Spool:
    """Checked pieces, in a nameless local file. It takes them only while that leaves its disk some room."""

    def __init__(self) -> None:
        self._file: io.FileIO | None = None
        self._spans: dict[object, Span] = {}

    def __contains__(self, key: object) -> bool:
        return key in self._spans

    def __getitem__(self, key: object) -> bytes:
        assert self._file is not None
        self._file.seek(self._spans[key].position)
        return self._file.read(self._spans[key].size)

    def add(self, key: object, piece: memoryview) -> None:
        with contextlib.suppress(OSError):  # the piece is then downloaded again
            disk = shutil.disk_usage(tempfile.gettempdir())
            if disk.free > min(disk.total // 10, _SPARE_BYTES):
                self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                position = self._file.seek(0, io.SEEK_END)
                if self._file.write(piece) == len(piece):
                    self._spans[key] = Span(position, len(piece))

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file, self._spans = None, {}


@dataclasses.dataclass(eq=False)
class RemoteFile(DataFile):
    #: One for all files of a checkpoint.
    spool: Spool = dataclasses.field(default_factory=Spool)

    @override
    def verify(self) -> None:
        """Left to `secure` and `read`, so that nothing is downloaded that no rank needs."""

    @override
    def secure(self, spans: Sequence[Span]) -> None:
        for index, piece in self._download(self._needed(spans)):
            self.spool.add((self.name, index), piece)

    @override
    def read(self, spans: Sequence[Span]) -> Iterator[Tensor]:
        needed = self._needed(spans)
        if len(needed) <= 2:  # small values lie side by side, and are asked for one by one
            self.secure(spans)
        downloads = self._download(needed)
        at_hand: dict[int, bytes | memoryview] = {}
        for span in spans:
            indices = self._indices(span)
            at_hand = {index: piece for index, piece in at_hand.items() if index >= indices.start}
            raw = scratch(span.size)
            for index in indices:
                if index not in at_hand:
                    kept = (self.name, index) in self.spool
                    at_hand[index] = self.spool[self.name, index] if kept else next(downloads)[1]
                offset = index * self._step - span.position
                content = memoryview(at_hand[index])[max(0, -offset) : span.size - offset]
                raw.numpy().data[max(0, offset) : max(0, offset) + len(content)] = content
            yield raw

    @override
    def close(self) -> None:
        self.spool.close()

    @property
    def _step(self) -> int:
        return self.piece_bytes or PIECE_BYTES

    @functools.cached_property
    def _known_checksums(self) -> bytes:
        return self._checksums()

    def _indices(self, span: Span) -> range:
        return range(span.position // self._step, -(-(span.position + span.size) // self._step))

    def _needed(self, spans: Iterable[Span]) -> list[int]:
        return sorted({index for span in spans for index in self._indices(span)})

    def _download(self, indices: Iterable[int]) -> Iterator[tuple[int, memoryview]]:
        """Those of the pieces that the spool lacks, in order. Neighbours share a request."""
        step = self._step
        requests: list[range] = []
        for index in (index for index in indices if (self.name, index) not in self.spool):
            joins = requests and requests[-1].stop == index and index * step % PIECE_BYTES
            requests.append(range(requests.pop().start if joins else index, index + 1))
        if not requests:
            return
        checksums = self._known_checksums

        def fetch(request: range) -> list[tuple[int, memoryview]]:
            start = request.start * step
            content = memoryview(self._read(start, min(request.stop * step, self.size) - start))
            pieces = [(index, content[index * step - start :][:step]) for index in request]
            for index, piece in pieces:
                self._check(piece, index, checksums)
            return pieces

        for pieces in self.folder.overlapped(fetch, requests):
            yield from pieces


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
