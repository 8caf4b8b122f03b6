"""The parameters that travel in one collective: a large one alone, or all small ones of a unit together.

A large one is gathered straight into its own memory, and its gradient leaves from where autograd put it. Small
ones are interleaved in a buffer with a row for each rank, which costs a copy and saves a collective for each.
"""

import dataclasses
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.collectives import Collectives, Finish
from shardwise.engines.compat import fsdp as internals
from shardwise.engines.fsdp.member import Member
from shardwise.engines.sharding.shards import copy_changes

_ALIGNMENT = 64  # elements, since kernels are fastest on aligned weights


def alone_from_bytes(*, on_gpu: bool) -> int:
    """The size from which a copy costs more than another collective."""
    return 32 * 2**20 if on_gpu else 512 * 2**10


@dataclasses.dataclass
class Traffic:
    #: The ranks that hold one copy of the model between them.
    shards: Collectives
    #: Under hybrid sharding, the ranks that hold the same shards as this one.
    copies: Collectives | None
    #: What gradients travel in, if not in the dtype of forward.
    reduce_dtype: torch.dtype | None


def make_packs(members: Sequence[Member], traffic: Traffic) -> list["Pack"]:
    ranks = traffic.shards
    large = alone_from_bytes(on_gpu=ranks.device.type != "cpu")
    groups: dict[object, list[Member]] = {}
    for member in members:
        is_large = member.length * ranks.size * member.dtype.itemsize >= large
        groups.setdefault(member if is_large else member.dtype, []).append(member)
    return [Pack(group, traffic) for group in groups.values()]


class Pack:
    """Autograd saves views of the whole tensors, so their storage is emptied and filled, and never replaced."""

    def __init__(self, members: list[Member], traffic: Traffic) -> None:
        self.members, self.traffic, ranks = members, traffic, traffic.shards
        self._lengths = [member.length for member in members]
        sizes = [length * ranks.size for length in self._lengths]
        starts = [0, *itertools.accumulate(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)]
        self._memory = torch.empty(starts[-1], dtype=members[0].dtype, device=ranks.device)
        self.storage, self.nbytes = self._memory.untyped_storage(), self._memory.nbytes
        # Between a GPU's own tensors, or small ones, copying back is cheaper than knowing whether to.
        self._watches = members[0].padded.is_cpu and self.nbytes >= alone_from_bytes(on_gpu=False)
        flats = [self._memory[start : start + size] for start, size in zip(starts, sizes, strict=False)]
        self._by_rank = [flat.view(ranks.size, -1) for flat in flats]
        self._own = [rows[ranks.rank] for rows in self._by_rank]
        for member, flat in zip(members, flats, strict=True):
            member.make_whole(flat)
        self.free()

    def start_gather(self, *, keep: bool = True) -> Finish:
        """Without `keep`, this rank only adds its shards to a gather that others need."""
        ranks, length = self.traffic.shards, sum(self._lengths)
        if keep and len(self.members) == 1:
            self._resize(self.nbytes)
            self._own[0].copy_(self.members[0].padded, non_blocking=True)
            return ranks.start_all_gather(self._by_rank[0].view(-1), [length] * ranks.size)
        with torch.inference_mode(False):  # which may have ended when they arrive
            rows = self._memory.new_empty(ranks.size, length)
        shards = [member.padded for member in self.members]
        if shards[0].device != rows.device:
            shards = [shard.to(rows.device, non_blocking=True) for shard in shards]
        torch.cat(shards, out=rows[ranks.rank])
        arrive = ranks.start_all_gather(rows.view(-1), [length] * ranks.size)

        def finish() -> None:
            arrive()
            if keep:
                self._resize(self.nbytes)
                torch.split_with_sizes_copy(rows, self._lengths, 1, out=self._by_rank)

        return finish

    def watch(self) -> None:
        """Before forward, so that `write_back` may find that it has nothing to do."""
        if self._watches:
            internals.watch_for_writes(self._memory)

    def write_back(self) -> None:
        """Forward may have changed the weights, and through `data` that moves no version counter."""
        if internals.stop_watching(self._memory):
            return
        shards = [member.padded for member in self.members]
        if all(shard.dtype == self._memory.dtype for shard in shards):
            compat.foreach_copy_(shards, self._own)
            return
        for shard, own in zip(shards, self._own, strict=True):
            copy_changes(shard, own)

    def free(self) -> None:
        internals.stop_watching(self._memory)
        self._resize(0)

    def _resize(self, nbytes: int) -> None:
        if self.storage.resizable():  # it stays as it is for good, once forward has shown it to numpy
            self.storage.resize_(nbytes)


class Reduction:
    """The gradients of some members of one pack, on their way to the ranks that own their rows."""

    def __init__(self, pack: Pack, members: list[Member], *, contributes: bool) -> None:
        traffic = pack.traffic
        self._members, self._copies, ranks = members, traffic.copies, traffic.shards
        for member in members:
            member.follow_thaw()
        wire_dtype, stored = traffic.reduce_dtype or members[0].dtype, members[0].padded.dtype
        rows = []
        for member in members:
            gradient = member.take_unreduced() if contributes else None
            if gradient is None:
                gradient = torch.zeros(member.shape, dtype=wire_dtype, device=ranks.device)
            if member.padding:
                gradient = nn.functional.pad(gradient.reshape(-1), (0, member.padding))
            rows.append(gradient.reshape(ranks.size, member.length))
        joined = rows[0] if len(rows) == 1 else torch.cat(rows, 1)
        self._wire: Tensor | None = joined.to(wire_dtype).contiguous().view(-1)
        # A sum of 16-bit gradients that is kept in fp32 need not be rounded on the way.
        widens = stored == torch.float32 and wire_dtype.itemsize == 2 and self._copies is None
        self._mean = joined.new_empty(joined.shape[1], dtype=stored if widens else wire_dtype)
        self.wait = ranks.start_reduce_scatter(self._mean, self._wire, [len(self._mean)] * ranks.size)

    def advance(self) -> bool:
        """Wait for the running collective, and start the next if there is one. Returns whether it did."""
        self.wait()
        self._wire = None
        if self._copies is not None:
            self.wait, self._copies = self._copies.start_all_reduce(self._mean), None
            return True
        mean, start = self._mean.to(self._members[0].padded), 0
        for member in self._members:
            member.add_reduced(member.unpadded(mean, start))
            start += member.length
        return False
