"""Which boxes of which tensors a rank holds, and moving them to and from data files, one piece at a time."""

import collections
import dataclasses
import hashlib
import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.engines.checkpoint.datafile import PIECE_BYTES, DataFile, Span, scratch
from shardwise.engines.checkpoint.tree import Tree, encode
from shardwise.engines.errors import CheckpointError
from shardwise.engines.sharding.shards import Box, as_bytes, one_box
from shardwise.engines.training.state import Part, tiles

_SLAB_BYTES = PIECE_BYTES


class Contribution:
    """The tensors behind this rank's trees, by id."""

    def __init__(self) -> None:
        self.parts: dict[str, Part] = {}

    def tree(self, value: Any, where: str, packages: Container[str] = ()) -> Tree:
        """Of a `Part`, whose other boxes other ranks add as `where` too, or of anything that this rank holds whole."""
        if not isinstance(value, Part):
            return encode(value, where, self._by_content, packages)
        if any(box.values.is_meta for box in value.boxes):
            raise CheckpointError(
                f"{where} is on the meta device and has no values. Prepare the model first."
            )
        boxes = [box for box in value.boxes if value.primary and box.values.numel()]
        self.parts[where] = dataclasses.replace(value, boxes=boxes)
        return {"tensor": where}

    def _by_content(self, tensor: Tensor) -> str:
        """So that ranks with equal values have equal trees, and one of them writes."""
        content = hashlib.sha256(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        for raw in bytes_of(tensor):
            content.update(raw)
        name = f"#{content.hexdigest()[:32]}"
        self.tree(Part(tensor.shape, tensor.dtype, one_box(tensor), primary=True), name)
        return name


def cpu_copy(values: Tensor) -> Tensor:
    # torch_xla compiles a gather for every copy of a sharded tensor, and caches it only as part of a graph.
    return values.detach().to("cpu", copy=True) if _has_views(values) else values.detach().mul(True).cpu()


def bytes_of(values: Tensor) -> Iterator[memoryview]:
    """In row-major order."""
    values = values.detach() if _has_views(values) else cpu_copy(values)
    whole = [range(size) for size in values.shape]
    for _, slab in _slabs(whole, whole, values.dtype.itemsize):
        part = values[_slices(slab, whole)]
        if not part.is_cpu or not part.is_contiguous() or part.is_neg():
            part = scratch(part.nbytes).view(part.dtype).view(part.shape).copy_(part)
        yield as_bytes(part).numpy().data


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
    #: Each file's boxes of it, those that this rank most likely needs first. A file is asked when its turn comes.
    boxes: Callable[[], Iterable[Sequence[StoredBox]]] = list
    #: The error for boxes that do not hold each element once.
    misfit: Callable[[], CheckpointError] = CheckpointError
    #: In place of boxes: a tensor backed by a plain file, of which only the pages that are used are read.
    mapped: Tensor | None = None

    def whole(self) -> Tensor:
        whole = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        fill([(self, Box((0,) * whole.ndim, whole))])
        return whole

    def boxes_for(self, wanted: Sequence[range]) -> list[StoredBox]:
        """Those that hold these elements. No more files are asked than it takes to find them."""
        found, shared, missing = [], [], math.prod(map(len, wanted))
        for boxes in self.boxes():
            for box in boxes:
                if all(overlap := _overlap(_extent(box.offsets, box.sizes), wanted)):
                    found.append(box)
                    offsets = [a.start - b.start for a, b in zip(overlap, wanted, strict=True)]
                    shared.append((offsets, [*map(len, overlap)]))
                    missing -= math.prod(map(len, overlap))
            if missing <= 0:
                break
        if missing or (len(found) > 1 and not tiles([*map(len, wanted)], shared)):
            raise self.misfit()
        return found


#: A stored tensor, and a box of live values to fill from it.
Copy = tuple[StoredTensor, Box]


class _Read(NamedTuple):
    span: Span
    dtype: torch.dtype
    slab: list[range]
    target: Box


def fill(copies: Sequence[Copy]) -> None:
    """Each file is read once, from front to back."""
    for stored, target in copies:
        if stored.mapped is not None:
            target.values.copy_(target.within(stored.mapped))
        elif not _has_views(target.values):
            staged = torch.empty(target.values.shape, dtype=target.values.dtype, device="cpu")
            fill([(stored, Box(target.offsets, staged))])
            target.values.copy_(staged)
    for file, reads in _reads(copy for copy in copies if _has_views(copy[1].values)).items():
        for read, raw in zip(reads, file.read([read.span for read in reads]), strict=True):
            wanted = _extent(read.target.offsets, read.target.values.shape)
            shared = _overlap(read.slab, wanted)
            slab = raw.view(read.dtype).view(list(map(len, read.slab)))
            read.target.values[_slices(shared, wanted)] = slab[_slices(shared, read.slab)]


def plan_fill(copies: Sequence[Copy]) -> Callable[[], None]:
    """Check and fetch all that the copies need, and return the function that makes them."""
    for file, reads in _reads(copies).items():
        file.secure([read.span for read in reads])
    return lambda: fill(copies)


def _reads(copies: Iterable[Copy]) -> dict[DataFile, list[_Read]]:
    reads = collections.defaultdict(list)
    for stored, target in copies:
        wanted, itemsize = _extent(target.offsets, target.values.shape), stored.dtype.itemsize
        for file, position, offsets, sizes in stored.boxes_for(wanted) if stored.mapped is None else ():
            box = _extent(offsets, sizes)
            for start, slab in _slabs(box, _overlap(box, wanted), itemsize):
                span = Span(position + start, math.prod(map(len, slab)) * itemsize)
                reads[file].append(_Read(span, stored.dtype, slab, target))
    return {file: sorted(listed, key=lambda read: read.span) for file, listed in reads.items()}


def _slabs(box: Sequence[range], wanted: Sequence[range], itemsize: int) -> Iterator[tuple[int, list[range]]]:
    """Runs of the box's bytes that hold all that is wanted of it: where each starts, and its extent."""
    if not all(wanted):
        return
    if not box:
        yield 0, []
        return
    row_bytes = math.prod(map(len, box[1:])) * itemsize
    step = max(1, _SLAB_BYTES // row_bytes)
    for first in wanted[0][::step]:
        rows, start = range(first, min(first + step, wanted[0].stop)), (first - box[0].start) * row_bytes
        if len(rows) > 1:
            yield start, [rows, *box[1:]]
        else:  # one row may be an expert's whole matrix
            for inner, slab in _slabs(box[1:], wanted[1:], itemsize):
                yield start + inner, [rows, *slab]


def _extent(offsets: Sequence[int], sizes: Sequence[int]) -> list[range]:
    return [range(at, at + size) for at, size in zip(offsets, sizes, strict=True)]


def _overlap(one: Sequence[range], other: Sequence[range]) -> list[range]:
    return [range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(one, other, strict=True)]


def _slices(extent: Sequence[range], within: Sequence[range]) -> tuple[slice, ...]:
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(extent, within, strict=True))


def _has_views(tensor: Tensor) -> bool:
    """On XLA every slice is a program to compile."""
    return tensor.device.type != "xla"
