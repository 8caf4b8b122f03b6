"""Which parameters share a bucket, where each lies in it, and which rank owns which segment. No tensors."""

import dataclasses
import itertools
from collections.abc import Hashable, Sequence

# Kernels take their vectorised paths only on aligned addresses.
_ALIGNMENT_BYTES = 64
#: From this size on, packing a gradient costs a CPU more than a collective of its own.
_UNPACKED_BYTES = 2 * 2**20


@dataclasses.dataclass(frozen=True)
class Item:
    numel: int
    element_size: int
    #: Whether an optimizer may see only a part of it.
    splittable: bool
    #: Items share a bucket only if these are equal.
    kind: Hashable = None

    @property
    def padded(self) -> int:
        return _round_up(self.numel, self.alignment)

    @property
    def alignment(self) -> int:
        return max(1, _ALIGNMENT_BYTES // self.element_size)


@dataclasses.dataclass(frozen=True)
class BucketLayout:
    #: The first element of each item, by the item's index.
    starts: dict[int, int]
    #: The length of each rank's segment. Their sum is the length of the bucket.
    sizes: list[int]


def default_bucket_bytes(model_bytes: int) -> int:
    """Small enough that the buffers in flight stay a few percent of the model, large enough to fill a link."""
    return min(max(model_bytes // 20, 2**20), 25 * 2**20)


def lay_out(
    items: Sequence[Item], bucket_bytes: float, loads: list[int], *, avoid_packing: bool = False
) -> list[BucketLayout]:
    """Bucket `items` in their order, for `len(loads)` ranks.

    `loads` has the bytes of whole tensors that each rank owns so far, and is updated. `avoid_packing` suits
    buckets that send a lone gradient from where it lies.
    """
    layouts = []
    owners = _balance(items, loads)
    for indices in _group(items, bucket_bytes, avoid_packing):
        first = items[indices[0]]
        if first.splittable:
            share = -(-sum(items[index].padded for index in indices) // len(loads))
            sizes = [_round_up(share, first.alignment)] * len(loads)
        else:
            indices.sort(key=owners.__getitem__)
            sizes = [0] * len(loads)
            for index in indices:
                sizes[owners[index]] += items[index].padded
        starts = itertools.accumulate((items[index].padded for index in indices), initial=0)
        layouts.append(BucketLayout(dict(zip(indices, starts, strict=False)), sizes))
    return layouts


def _group(items: Sequence[Item], bucket_bytes: float, avoid_packing: bool) -> list[list[int]]:
    groups: list[list[int]] = []
    filling: dict[Hashable, tuple[list[int], int]] = {}
    for index, item in enumerate(items):
        key, size = (item.kind, item.element_size, item.splittable), item.padded * item.element_size
        if size >= bucket_bytes / 2 or (avoid_packing and item.splittable and size >= _UNPACKED_BYTES):
            groups.append([index])
            continue
        group, held = filling.get(key, ([], 0))
        if held + size > bucket_bytes:
            group, held = [], 0
        if not group:
            groups.append(group)
        group.append(index)
        filling[key] = group, held + size
    return sorted(groups, key=lambda group: group[-1])


def _balance(items: Sequence[Item], loads: list[int]) -> dict[int, int]:
    """Largest first, each to the rank that owns least."""
    owners = {}
    whole = [index for index, item in enumerate(items) if not item.splittable]
    for index in sorted(whole, key=lambda index: -items[index].numel * items[index].element_size):
        owners[index] = loads.index(min(loads))
        loads[owners[index]] += items[index].numel * items[index].element_size
    return owners


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
