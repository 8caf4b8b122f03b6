"""What one rank can contribute to a checkpoint, and how all ranks' offers become one layout."""

import dataclasses
import hashlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from shardwise.engines.checkpoint.datafile import bytes_of
from shardwise.engines.checkpoint.tree import Tree, dtype_name, dtype_named, encode
from shardwise.engines.errors import CheckpointError
from shardwise.engines.sharding.shards import one_box
from shardwise.engines.training.state import Part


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
        """A tensor of which other ranks offer the other boxes, under the same name."""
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
    #: For each rank, the length of its file.
    sizes: list[int]


def lay_out(outlines: Sequence[dict[str, Outline]]) -> Layout:
    """Every rank comes to the same result. A box that several offer is written by the first."""
    layout = Layout({}, [[] for _ in outlines], [0] * len(outlines))
    taken = set()
    for rank, offered in enumerate(outlines):
        for name, (dtype, shape, boxes) in offered.items():
            tensor = layout.tensors.setdefault(name, {"dtype": dtype, "shape": shape, "boxes": []})
            if (tensor["dtype"], tensor["shape"]) != (dtype, shape):
                raise CheckpointError(
                    f"{name} is {shape} {dtype} on rank {rank}, and {tensor['shape']} {tensor['dtype']} on "
                    "another. Register a buffer that differs between ranks with persistent=False."
                )
            for number, box in enumerate(boxes):
                if (name, box) not in taken:
                    taken.add((name, box))
                    tensor["boxes"].append([rank, layout.sizes[rank], *box])
                    layout.duties[rank].append((name, number))
                    layout.sizes[rank] += math.prod(box[1]) * dtype_named(dtype).itemsize
    for name, tensor in layout.tensors.items():
        held, needed = sum(math.prod(box[3]) for box in tensor["boxes"]), math.prod(tensor["shape"])
        if held != needed:
            raise CheckpointError(
                f"The ranks together hold {held:,} elements of {name}, which has {needed:,}. "
                "All ranks must pass the same objects, prepared by this engine."
            )
    return layout
