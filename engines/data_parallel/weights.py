"""The weights of one flat buffer, and the all-gather that makes them whole. `gatherer.py` decides when."""

import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.collectives import Collectives, Finish
from shardwise.engines.data_parallel.buckets import Slot
from shardwise.engines.data_parallel.layout import ALONE_FROM_BYTES, FlatBuffer, aligned
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.modules.offload import start_upload
from shardwise.engines.sharding.proxy import Effect, ForwardingParameter
from shardwise.engines.sharding.shards import Shard, copy_changes, flat_boxes

if TYPE_CHECKING:
    from shardwise.engines.data_parallel.rows import RowShard

#: A bucket enters its history as the sums of about as many blocks, each for the parameter in which it begins.
_BLOCKS = 1024
#: In words, so that those sums stay small beside the weights.
_SHORTEST_BLOCK = 63
_ARRIVAL = "_shardwise_arrival"


class WholeWeights:
    """Each parameter has a storage of its own over its part of the flat tensor, which shows who else holds it.

    `parameter.data = other` moves a parameter out. It moves back in once nobody can tell, and until then its
    weights are copied for each all-gather, so that `other` and the old `parameter.data` behave as in one process.
    """

    def __init__(self, buffer: FlatBuffer, slots: Sequence[Slot], ranks: Collectives) -> None:
        self._slots, self._sizes, self._ranks = slots, buffer.sizes, ranks
        self._parameters, self._own = list(buffer.layouts), buffer.segment(ranks.rank)
        self._arrival: Finish | None = None
        self._were_outside: list[Slot] = []
        words = max(buffer.layout.dtype.itemsize // 4, 1)
        self._numel, self._block = buffer.numel, max(buffer.numel * words // _BLOCKS | 1, _SHORTEST_BLOCK)
        flat = torch.zeros(
            -(-buffer.numel // self._block) * self._block, dtype=buffer.layout.dtype, device=ranks.device
        )
        # No tensor stays on the whole, or tools that add up the storages of tensors would count it twice.
        self._memory, self._like = flat.untyped_storage(), flat.new_empty(0)
        size, memory = flat.element_size(), self._memory
        self._storages = {
            slot: memory[slot.start * size : (slot.start + slot.shape.numel()) * size] for slot in slots
        }
        #: By the parameter's id, this rank's part of it while it lies inside.
        self.shards = {id(slot.parameter): self._cut(slot, self._view(slot)) for slot in slots}
        for slot in slots:
            self._move_in(slot)
        self._homes = [self._view(slot) for slot in slots]
        starts = [slot.start * words for slot in slots]
        blocks = [-(-start // self._block) for start in (*starts, len(flat) * words)]
        places = [(start, *pair) for start, pair in zip(starts, itertools.pairwise(blocks), strict=True)]
        #: For each slot its first word, its first block, and the block after its last.
        self._places = torch.tensor(places, device=flat.device).T.contiguous().unbind()
        self._history = flat.new_zeros(len(slots), dtype=torch.int16 if size == 2 else torch.int32)
        self._histories = dict(zip(slots, self._history, strict=True))
        #: What `digest` has added up to since it last entered the history, if `_has_digests`.
        self._digests = [self._history.new_zeros(blocks[-1]), torch.zeros_like(self._history)]
        self._has_digests = False

    def shard(self, slot: Slot) -> Shard | None:
        self.wait()
        return (
            self.shards[id(slot.parameter)] if self._is_inside(slot) else self._cut(slot, slot.parameter.data)
        )

    def has_gradients(self) -> bool:
        return any(parameter.grad is not None for parameter in self._parameters)

    def start_gather(self, *, unmoved: bool) -> Finish:
        """Bring every rank's segment to all, in place. The parameters may be `unmoved` since `before_update`."""
        flat = self._current(self._were_outside if unmoved else self._outside())[: self._numel]
        arrive = self._ranks.start_all_gather(flat, self._sizes)
        if flat.data_ptr() == self._memory.data_ptr():
            return arrive

        def finish() -> None:
            arrive()
            for slot in self._slots:
                slot.parameter.data.copy_(slot.within(flat))

        return finish

    def may_arrive_late(self) -> bool:
        """Whether only plain parameters show the weights. A kept `state_dict` would not wait for them."""
        is_plain = all(type(parameter) is nn.Parameter for parameter in self._parameters)
        return is_plain and not self._outside() and all(self._holders(slot) <= 1 for slot in self._slots)

    def has_aliases(self, slot: Slot) -> bool:
        self.wait()
        return not self._is_inside(slot) or self._holders(slot) > 1

    def hide_until(self, arrival: Finish) -> None:
        """Give the parameters a class whose every use first calls `arrival`."""
        self._arrival = arrival
        for slot in self._slots:
            if type(slot.parameter) is nn.Parameter:
                vars(slot.parameter)[_ARRIVAL] = self
                slot.parameter.__class__ = _Arriving

    def wait(self) -> None:
        if self._arrival is not None:
            self._arrival()
            for slot in self._slots:
                if type(slot.parameter) is _Arriving:
                    slot.parameter.__class__ = nn.Parameter  # type: ignore[assignment]
                vars(slot.parameter).pop(_ARRIVAL, None)
            self._arrival = None

    def before_update(self) -> tuple[list[Tensor], list[Tensor]]:
        """Digests of the weights, and the sums to add them to: the all-gather hides that the ranks' had differed."""
        self._were_outside, self._has_digests = self._outside(), True
        words = self._current(self._were_outside).view(self._history.dtype)
        # Indexing costs far more than `take`, and this runs for every bucket in every step.
        return [
            words.view(-1, self._block).sum(1, dtype=words.dtype),
            words.take(self._places[0]),
        ], self._digests

    @property
    def resting_shards(self) -> dict[int, Shard | None]:
        """`shards`, unless `before_update` has found a parameter outside."""
        return {} if self._were_outside else self.shards

    def take_history(self, slot: Slot) -> Tensor:
        if self._has_digests:
            (blocks, firsts), (_, before, last) = self._digests, self._places
            running = torch.cat([blocks.new_zeros(1), blocks]).cumsum(0, dtype=blocks.dtype)
            self._history.add_(running.take(last)).sub_(running.take(before)).add_(firsts)
            blocks.zero_(), firsts.zero_()
            self._has_digests = False
        history = self._histories[slot].clone()
        self._histories[slot].zero_()
        return history

    def _outside(self) -> list[Slot]:
        self.wait()
        if all(map(Tensor.is_set_to, self._parameters, self._homes)):
            return []
        return [slot for slot in self._slots if not self._is_inside(slot)]

    def _current(self, outside: list[Slot]) -> Tensor:
        """The flat tensor, or a copy that has the weights of the parameters that are `outside`."""
        flat = self._like.new_empty(0).set_(self._memory)
        flat = flat.clone() if outside else flat
        for slot in outside:
            slot.within(flat).copy_(slot.parameter.data)
        return flat

    def _is_inside(self, slot: Slot) -> bool:
        parameter, flat = slot.parameter, self._like
        is_at_home = parameter.data_ptr() == self._storages[slot].data_ptr()
        if is_at_home and (parameter.shape, parameter.stride()) == (slot.shape, slot.strides):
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
        """The tensors on the slot's memory, but for its home and this rank's shard."""
        return compat.tensors_on(self._storages[slot]) - 1 - (self.shards[id(slot.parameter)] is not None)

    def _move_in(self, slot: Slot) -> None:
        slot.parameter.data = self._view(slot).copy_(slot.parameter.data)

    def _view(self, slot: Slot) -> Tensor:
        with torch.inference_mode(False):
            return self._like.new_empty(0).set_(self._storages[slot], 0, slot.shape, slot.strides)

    def _cut(self, slot: Slot, weights: Tensor) -> Shard | None:
        """This rank's elements of the slot's `weights`: flat, unless it has all."""
        start, stop = max(self._own.start - slot.start, 0), min(self._own.stop - slot.start, weights.numel())
        if start >= stop:
            return None
        if stop - start == weights.numel():
            return Shard(weights, primary=True)
        boxes = functools.partial(flat_boxes, shape=slot.shape, strides=slot.strides, start=start)
        return Shard(weights.as_strided((weights.numel(),), (1,))[start:stop].data, True, boxes)


class _Arriving(ForwardingParameter):
    def stand_in(self, effect: Effect) -> Tensor:
        if effect is not Effect.DESCRIBES:  # as `zero_grad` and a look at the model do
            vars(self)[_ARRIVAL].wait()
        return self


class UnitWeights:
    """Whole only while their unit needs them. Autograd saves views, so the storage is emptied, and never replaced.

    A lone weight is gathered straight into its own memory. Several are interleaved in a buffer with a row for each
    rank, which costs a copy and saves a collective for each.
    """

    def __init__(self, buffer: FlatBuffer, shards: Sequence["RowShard"]) -> None:
        self.buffer, self.shards, self._ranks = buffer, shards, shards[0].ranks
        self._lengths = [shard.length for shard in shards]
        ranks, dtype = self._ranks, buffer.layout.compute_dtype
        sizes = [length * ranks.size for length in self._lengths]
        # As for bytes, since cuBLAS wants more than a CPU does.
        starts = [0, *itertools.accumulate(aligned(size, torch.uint8) for size in sizes)]
        self._memory = torch.empty(starts[-1], dtype=dtype, device=ranks.device)
        self.storage, self.nbytes = self._memory.untyped_storage(), self._memory.nbytes
        # Between a GPU's own tensors, or small ones, copying back is cheaper than knowing whether to.
        self._is_offloaded = shards[0].padded.device.type != ranks.device.type
        is_large = self.nbytes >= ALONE_FROM_BYTES
        self._watches = self._is_offloaded or (shards[0].padded.is_cpu and is_large)
        flats = [self._memory[start : start + size] for start, size in zip(starts, sizes, strict=False)]
        self._by_rank = [flat.view(ranks.size, -1) for flat in flats]
        self._own = [rows[ranks.rank] for rows in self._by_rank]
        for shard, flat in zip(shards, flats, strict=True):
            shard.make_whole(flat)
        self.free()

    def start_gather(self, *, keep: bool = True) -> Finish:
        """Without `keep`, this rank only adds its shards to a gather that others need."""
        ranks, length = self._ranks, sum(self._lengths)
        if keep and len(self.shards) == 1:
            self._resize(self.nbytes)
            return self._send(self._by_rank[0])
        with torch.inference_mode(False):  # which may have ended when they arrive
            rows = self._memory.new_empty(ranks.size, length)
        arrive = self._send(rows)

        def finish() -> None:
            arrive()
            if keep:
                self._resize(self.nbytes)
                torch.split_with_sizes_copy(rows, self._lengths, 1, out=self._by_rank)

        return finish

    def _send(self, rows: Tensor) -> Finish:
        """Fill this rank's row with its shards, and start to gather the others."""
        ranks, shards = self._ranks, [shard.padded for shard in self.shards]
        gather = functools.partial(ranks.start_all_gather, rows.view(-1), [rows.shape[1]] * ranks.size)
        if self._is_offloaded:
            return start_upload(rows[ranks.rank].split(self._lengths), shards, gather)
        if len(shards) == 1:
            rows[ranks.rank].copy_(shards[0])
        else:
            torch.cat(shards, out=rows[ranks.rank])
        return gather()

    def watch(self) -> None:
        """Before forward, so that `write_back` may find that it has nothing to do."""
        if self._watches:
            compat.watch_for_writes(self._memory)

    def write_back(self) -> None:
        """Forward may have changed the weights, and through `data` that moves no version counter."""
        if compat.stop_watching(self._memory):
            return
        shards = [shard.padded for shard in self.shards]
        if all(shard.dtype == self._memory.dtype for shard in shards):
            compat.foreach_copy_(shards, self._own)
            return
        if len(shards) == 1:
            copy_changes(shards[0], self._own[0])
            return
        copy_changes(joined := torch.cat(shards), torch.cat(self._own))
        compat.foreach_copy_(shards, joined.split(self._lengths))

    def free(self) -> None:
        compat.stop_watching(self._memory)
        self._resize(0)

    def _resize(self, nbytes: int) -> None:
        if self.storage.resizable():  # it stays as it is for good, once forward has shown it to numpy
            self.storage.resize_(nbytes)
