"""One rank's file: the bytes of its boxes, one after another, each in row-major order."""

import dataclasses
import hashlib
import io
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise.engines.errors import CheckpointError
from shardwise.engines.sharding.shards import Box

# What is copied at a time, and so about all the memory that writing or reading takes.
_SLAB_BYTES = 4 * 2**20
# Well below the usual limit of 1,024 open files.
MOST_OPEN_FILES = 128


def host_copy(values: Tensor) -> Tensor:
    # torch_xla compiles a gather for every copy of a sharded tensor, and caches it only as part of a graph.
    return values.detach().to("cpu", copy=True) if _has_views(values) else values.detach().mul(True).cpu()


def bytes_of(values: Tensor) -> Iterator[memoryview]:
    values = values.detach() if _has_views(values) else host_copy(values)
    if not values.numel():
        return
    for slab in values.split(_rows_in_a_slab(values.shape, values.dtype)) if values.ndim else [values]:
        flat = slab.cpu().resolve_conj().resolve_neg().contiguous()
        yield flat.as_strided([flat.numel()], [1]).view(torch.uint8).numpy().data


def write(path: Path, tensors: Iterable[Tensor]) -> bytes:
    """Returns the file's SHA-256 once it is on the disk."""
    checksum = hashlib.sha256()
    with path.open("xb") as file:
        for tensor in tensors:
            for raw in bytes_of(tensor):
                checksum.update(raw)
                file.write(raw)
        file.flush()
        os.fsync(file.fileno())
    return checksum.digest()


@dataclasses.dataclass
class DataFile:
    path: Path
    size: int
    sha256: str
    #: Held open where possible, so that a job that saves over the checkpoint cannot take it away mid-load.
    _held: io.BufferedReader | None = None

    def hold(self) -> None:
        self._held = self._open()

    def close(self) -> None:
        if self._held is not None:
            self._held.close()
            self._held = None

    def verify(self) -> None:
        with self._open() as file:
            if (size := os.fstat(file.fileno()).st_size) != self.size:
                raise self._damaged(f"has {size:,} bytes and was written with {self.size:,}")
            if hashlib.file_digest(file, "sha256").hexdigest() != self.sha256:
                raise self._damaged("does not match its checksum")

    def read(self, position: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        raw = torch.empty(math.prod(shape) * dtype.itemsize, dtype=torch.uint8, device="cpu")
        file = self._held or self._open()
        try:
            file.seek(position)
            if file.readinto(raw.numpy().data) != raw.numel():
                raise self._damaged("ends early")
        finally:
            if file is not self._held:
                file.close()
        return raw.view(dtype).view(list(shape))

    def _open(self) -> io.BufferedReader:
        try:
            return self.path.open("rb")
        except FileNotFoundError:
            raise self._damaged("is missing") from None

    def _damaged(self, finding: str) -> CheckpointError:
        return CheckpointError(
            f"{self.path} {finding}, so the checkpoint is damaged. Restore the file, or load an earlier one."
        )


class StoredBox(NamedTuple):
    file: DataFile
    position: int
    offsets: list[int]
    sizes: list[int]


@dataclasses.dataclass
class StoredTensor:
    """A whole tensor, of which nothing is in memory until it is asked for."""

    shape: torch.Size
    dtype: torch.dtype
    boxes: list[StoredBox]

    def whole(self) -> Tensor:
        whole = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.read_into(Box((0,) * whole.ndim, whole))
        return whole

    def read_into(self, target: Box) -> None:
        if _has_views(target.values):
            self._fill(target)
        else:
            staged = torch.empty(target.values.shape, dtype=target.values.dtype, device="cpu")
            self._fill(Box(target.offsets, staged))
            target.values.copy_(staged)

    def _fill(self, target: Box) -> None:
        for file, position, offsets, sizes in self.boxes:
            if not sizes:
                target.values.copy_(file.read(position, [], self.dtype))
                continue
            spans = [
                range(max(at, to), min(at + size, to + length))
                for at, size, to, length in zip(
                    offsets, sizes, target.offsets, target.values.shape, strict=True
                )
            ]
            step, row_bytes = _rows_in_a_slab(sizes, self.dtype), math.prod(sizes[1:]) * self.dtype.itemsize
            for first in spans[0][::step] if all(spans) else ():
                rows = range(first, min(first + step, spans[0].stop))
                slab = file.read(
                    position + (first - offsets[0]) * row_bytes, [len(rows), *sizes[1:]], self.dtype
                )
                shared = [rows, *spans[1:]]
                target.values[_slices(shared, target.offsets)] = slab[_slices(shared, [first, *offsets[1:]])]


def _slices(spans: Sequence[range], origin: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(span.start - at, span.stop - at) for span, at in zip(spans, origin, strict=True))


def _rows_in_a_slab(shape: Sequence[int], dtype: torch.dtype) -> int:
    return max(1, _SLAB_BYTES // max(1, math.prod(shape[1:]) * dtype.itemsize))


def _has_views(tensor: Tensor) -> bool:
    """On XLA every slice is a program to compile."""
    return tensor.device.type != "xla"
