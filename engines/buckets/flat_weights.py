"""The weights of one bucket in one flat tensor, so that a single all-gather updates them in place."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise.engines import compat
from shardwise.engines.buckets.bucket import Slot, then
from shardwise.engines.collectives import Collectives, Finish
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.sharding.shards import Shard, flat_boxes

#: About as many elements of a bucket enter its history in each step, and the first of each parameter.
_SAMPLES = 4096


class FlatWeights:
    """Each parameter has a storage of its own over its part of the flat tensor, which shows who else holds it.

    `parameter.data = other` moves a parameter out. It moves back in once nobody can tell, and until then its
    weights are copied for each all-gather, so that `other` and the old `parameter.data` behave as in one process.
    """

    def __init__(self, slots: Sequence[Slot], sizes: Sequence[int], collectives: Collectives) -> None:
        self._slots, self._sizes, self._collectives = slots, sizes, collectives
        self.own = slice(sum(sizes[: collectives.rank]), sum(sizes[: collectives.rank + 1]))
        flat = torch.zeros(sum(sizes), dtype=slots[0].parameter.dtype, device=collectives.device)
        # No tensor stays on the whole, or tools that add up the storages of tensors would count it twice.
        self._memory, self._like = flat.untyped_storage(), flat.new_empty(0)
        size, memory = flat.element_size(), self._memory
        self._storages = {
            slot: memory[slot.start * size : (slot.start + slot.shape.numel()) * size] for slot in slots
        }
        self._addresses = {slot: storage.data_ptr() for slot, storage in self._storages.items()}
        self._shards = {slot: self._cut(slot, self._view(slot)) for slot in slots}
        for slot in slots:
            self._move_in(slot)
        words = max(size // 4, 1)
        self._stride = len(flat) * words // _SAMPLES | 1
        spans = [(slot.start * words, (slot.start + slot.shape.numel()) * words) for slot in slots]
        places = [
            (start, max(start - 1, 0) // self._stride, (stop - 1) // self._stride) for start, stop in spans
        ]
        #: For each slot its first word, the last sample before it, and the last sample in it.
        self._places = torch.tensor(places, device=flat.device).T.contiguous().unbind()
        self._history = flat.new_zeros(len(slots), dtype=torch.int16 if size == 2 else torch.int32)
        self._histories = dict(zip(slots, self._history, strict=True))

    def shard(self, slot: Slot) -> Shard | None:
        return self._shards[slot] if self._is_inside(slot) else self._cut(slot, slot.parameter.data)

    def start_gather(self) -> Finish:
        """Bring every rank's segment to all."""
        flat = self._current()
        finish = self._collectives.start_all_gather(flat, self._sizes)
        if flat.data_ptr() == self._memory.data_ptr():
            return finish
        weights = [slot.parameter.data for slot in self._slots]
        return then(
            finish, lambda: compat.foreach_copy_(weights, [slot.within(flat) for slot in self._slots])
        )

    def has_aliases(self) -> bool:
        """Whether a tensor other than the parameters shows any of the weights, as a kept `state_dict` does."""
        return any(
            slot.parameter.data_ptr() != self._addresses[slot] or self._holders(slot) > 1
            for slot in self._slots
        )

    def extend_history(self) -> None:
        """Before an update, whose all-gather would hide that the ranks' weights had differed."""
        words, (first, before, last) = self._current().view(self._history.dtype), self._places
        running = words[:: self._stride].cumsum(0, dtype=words.dtype)
        # Indexing costs far more than `take`, and this runs for every bucket in every step.
        self._history.add_(running.take(last)).sub_(running.take(before)).add_(words.take(first))

    def take_history(self, slot: Slot) -> Tensor:
        history = self._histories[slot].clone()
        self._histories[slot].zero_()
        return history

    def _current(self) -> Tensor:
        """The flat tensor, or a copy that has the weights of the parameters that are outside."""
        outside = [slot for slot in self._slots if not self._is_inside(slot)]
        flat = self._like.new_empty(0).set_(self._memory)
        flat = flat.clone() if outside else flat
        for slot in outside:
            slot.within(flat).copy_(slot.parameter.data)
        return flat

    def _is_inside(self, slot: Slot) -> bool:
        parameter, flat = slot.parameter, self._like
        if (parameter.data_ptr(), parameter.shape, parameter.stride()) == (
            self._addresses[slot],
            slot.shape,
            slot.strides,
        ):
            return True
        if (parameter.shape, parameter.dtype, parameter.device) != (slot.shape, flat.dtype, flat.device):
            raise ShardwiseError(
                f"A parameter was {tuple(slot.shape)} {flat.dtype} on {flat.device} at prepare and is now "
                f"{tuple(parameter.shape)} {parameter.dtype} on {parameter.device}, so it no longer fits its "
                "shard. Resize, cast and move the model before prepare."
            )
        if parameter.stride() != slot.strides:
            parameter.data = flat.new_empty_strided(slot.shape, slot.strides).copy_(parameter.data)
        if self._holders(slot) or compat.tensors_on(parameter.untyped_storage()) > 1:
            return False
        self._move_in(slot)
        return True

    def _holders(self, slot: Slot) -> int:
        """The tensors on the slot's memory, but for this rank's shard."""
        return compat.tensors_on(self._storages[slot]) - (self._shards[slot] is not None)

    def _move_in(self, slot: Slot) -> None:
        slot.parameter.data = self._view(slot).copy_(slot.parameter.data)

    def _view(self, slot: Slot) -> Tensor:
        with torch.inference_mode(False):
            return self._like.new_empty(0).set_(self._storages[slot], 0, slot.shape, slot.strides)

    def _cut(self, slot: Slot, weights: Tensor) -> Shard | None:
        """This rank's elements of the slot's `weights`: flat, unless it has all."""
        start, stop = max(self.own.start - slot.start, 0), min(self.own.stop - slot.start, weights.numel())
        if start >= stop:
            return None
        if stop - start == weights.numel():
            return Shard(weights, primary=True)
        boxes = functools.partial(flat_boxes, shape=slot.shape, strides=slot.strides, start=start)
        return Shard(weights.as_strided((weights.numel(),), (1,))[start:stop].data, True, boxes)
