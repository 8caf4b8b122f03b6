"""Reads a data file in an object store: only the pieces that are asked for, each checked as it arrives."""

import contextlib
import dataclasses
import functools
import io
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor
from typing_extensions import override

from shardwise.engines.checkpoint.datafile import PIECE_BYTES, DataFile, Span, scratch

_SPARE_BYTES = 2**30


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
