"""How the elements that one rank holds map to a whole tensor. Everything that reshards is written on this."""

import dataclasses
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise.engines import compat


class Box(NamedTuple):
    """A rectangular piece of a whole tensor: where it starts, and a view of this rank's values for it."""

    offsets: tuple[int, ...]
    values: Tensor

    def within(self, whole: Tensor) -> Tensor:
        return whole[
            tuple(slice(at, at + size) for at, size in zip(self.offsets, self.values.shape, strict=True))
        ]


def one_box(values: Tensor) -> list[Box]:
    return [Box((0,) * values.ndim, values)]


@dataclasses.dataclass
class Shard:
    """The elements of a parameter or buffer that this rank updates and saves. Never empty."""

    #: A plain tensor that shares memory with the parameter.
    values: Tensor
    #: Whether this rank counts them in norms and checkpoints. Of the ranks with equal shards, one does.
    primary: bool
    #: Cuts `values`, or a tensor of its shape such as a gradient or a moment, into boxes.
    boxes: Callable[[Tensor], list[Box]] = one_box

    @property
    def whole(self) -> bool:
        return self.boxes is one_box

    @property
    def leads(self) -> bool:
        """Whether this rank speaks for what belongs to the parameter as a whole, such as a step count."""
        return self.primary and not any(self.boxes(self.values)[0].offsets)

    def fill(self, local: Tensor, whole: Tensor) -> Tensor:
        """Copy this rank's elements of `whole` into `local`."""
        for box in self.boxes(local):
            box.values.copy_(box.within(whole))
        return local

    def merge(self, local: Tensor, whole: Tensor) -> None:
        """As `fill`, for a `whole` that was made from `local` and may have been edited since."""
        for box in self.boxes(local):
            copy_changes(box.values, box.within(whole))

    def take(self, whole: Tensor) -> Tensor:
        """A copy of this rank's elements of `whole`, laid out like `values`."""
        return self.fill(torch.empty_like(self.values, dtype=whole.dtype), whole)


def copy_changes(target: Tensor, edited: Tensor) -> None:
    """Copy, except that elements which differ only by the rounding to `edited`'s dtype keep their finer value."""
    if edited.element_size() >= target.element_size():
        target.copy_(edited)
        return
    edited = edited.to(target.device)
    torch.where(edited == target.to(edited.dtype), target, edited, out=target)


def is_dtensor(tensor: object) -> bool:
    # Importing DTensor takes a second, and nobody holds one before it is imported.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    return compat.local_tensor(tensor) if is_dtensor(tensor) else tensor


def is_composite(value: object) -> bool:
    """A tensor subclass that consists of other tensors, such as codes and their scales. It cannot be cut."""
    return hasattr(value, "__tensor_flatten__") and not is_dtensor(value)


def as_bytes(tensor: Tensor) -> Tensor:
    """Flat bytes, which share memory with a contiguous tensor. One element is contiguous at any stride."""
    dense = tensor.detach().resolve_conj().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def dtensor_shard(dtensor: Tensor, *, primary: bool) -> Shard | None:
    values = compat.local_tensor(dtensor).detach()
    if not values.numel():
        return None
    offsets = compat.local_offsets(dtensor)
    return Shard(values, primary, lambda tensor: [Box(offsets, tensor)])


def flat_boxes(values: Tensor, shape: Sequence[int], strides: Sequence[int], start: int) -> list[Box]:
    """The boxes of flat `values`, which lie from element `start` on in the memory of a dense tensor."""
    order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
    inverse = [order.index(dim) for dim in range(len(shape))]
    boxes, used = [], 0
    for offsets, sizes in _ranges([shape[dim] for dim in order], start, start + values.numel()):
        count = math.prod(sizes)
        view = values[used : used + count].view(sizes).permute(inverse)
        boxes.append(Box(tuple(offsets[dim] for dim in inverse), view))
        used += count
    return boxes


def _ranges(shape: list[int], start: int, stop: int) -> Iterator[tuple[list[int], list[int]]]:
    """Offsets and sizes that tile a run of a contiguous tensor: part of a row, whole rows, part of a row."""
    row = math.prod(shape[1:])
    while start < stop:
        index, into = divmod(start, row)
        if into == 0 and stop - start >= row:
            rows = (stop - start) // row
            yield [index] + [0] * (len(shape) - 1), [rows, *shape[1:]]
            start += rows * row
        else:
            end = min(row, into + stop - start)
            for offsets, sizes in _ranges(shape[1:], into, end):
                yield [index, *offsets], [1, *sizes]
            start += end - into
