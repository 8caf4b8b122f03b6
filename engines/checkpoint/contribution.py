"""What one rank can contribute to a checkpoint, and how all ranks' contributions become one layout."""

import dataclasses
import hashlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from shardwise.engines.checkpoint.tensors import bytes_of, tiles
from shardwise.engines.checkpoint.tree import Tree, dtype_name, dtype_named, encode
from shardwise.engines.errors import CheckpointError
from shardwise.engines.sharding.shards import one_box
from shardwise.engines.training.state import Part

# Step counts and the like, which all ranks read, lie together at the start of a file.
_SMALL_BYTES = 256


class Outline(NamedTuple):
    """A `Part` without its values. Each box is its offsets and its sizes."""

    dtype: str
    shape: tuple[int, ...]
    boxes: list[tuple[tuple[int, ...], tuple[int, ...]]]


class Contribution:
    """The tensors behind this rank's trees, by id."""

    def __init__(self) -> None:
        self.parts: dict[str, Part] = {}

    def part(self, name: str, part: Part) -> Tree:
        """A tensor of which other ranks hold the other boxes, under the same name."""
        if any(box.values.is_meta for box in part.boxes):
            raise CheckpointError(f"{name} is on the meta device and has no values. Prepare the model first.")
        boxes = [box for box in part.boxes if part.primary and box.values.numel()]
        self.parts[name] = dataclasses.replace(part, boxes=boxes)
        return {"tensor": name}

    def value(self, value: Any, where: str) -> Tree:
        """Anything that this rank holds whole."""
        return encode(value, where, self._by_content)

    def outlines(self) -> dict[str, Outline]:
        return {
            name: Outline(
                dtype_name(part.dtype),
                tuple(part.shape),
                [(tuple(box.offsets), tuple(box.values.shape)) for box in part.boxes],
            )
            for name, part in self.parts.items()
        }

    def _by_content(self, tensor: Tensor) -> str:
        """So that ranks with equal values have equal trees, and one of them writes."""
        content = hashlib.sha256(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        for raw in bytes_of(tensor):
            content.update(raw)
        name = f"#{content.hexdigest()[:32]}"
        self.part(name, Part(tensor.shape, tensor.dtype, one_box(tensor), primary=True))
        return name


@dataclasses.dataclass
class Layout:
    #: The manifest's table of tensors.
    tensors: dict[str, dict[str, Any]]
    #: For each rank, the tensor id and the box number of all that it writes, in order.
    duties: list[list[tuple[str, int]]]
    #: For each rank, the bytes of those boxes.
    sizes: list[int]


def lay_out(outlines: Sequence[dict[str, Outline]]) -> Layout:
    """A box that several ranks hold is written by the first."""
    layout = Layout({}, [], [])
    taken = set()
    for rank, held in enumerate(outlines):
        duties = []
        for name, (dtype, shape, boxes) in held.items():
            tensor = layout.tensors.setdefault(name, {"dtype": dtype, "shape": shape, "boxes": []})
            if (tensor["dtype"], tensor["shape"]) != (dtype, shape):
                raise CheckpointError(
                    f"{name} is {shape} {dtype} on rank {rank}, and {tensor['shape']} {tensor['dtype']} on "
                    "another. Register a buffer that differs between ranks with persistent=False."
                )
            for number, box in enumerate(boxes):
                if (name, box) not in taken:
                    taken.add((name, box))
                    duties.append((name, number, math.prod(box[1]) * dtype_named(dtype).itemsize))
        duties.sort(key=lambda duty: duty[2] > _SMALL_BYTES)
        position = 0
        for name, number, size in duties:
            layout.tensors[name]["boxes"].append([rank, position, *held[name].boxes[number]])
            position += size
        layout.duties.append([(name, number) for name, number, _ in duties])
        layout.sizes.append(position)
    for name, tensor in layout.tensors.items():
        if not tiles(tensor["shape"], (box[2:] for box in tensor["boxes"])):
            count, needed = sum(math.prod(box[3]) for box in tensor["boxes"]), math.prod(tensor["shape"])
            raise CheckpointError(
                f"The ranks together hold {count:,} elements of {name}, and not each of its {needed:,} once. "
                "All ranks must pass the same objects, prepared by this engine."
            )
    return layout
