"""Which positions each rank holds, and the collectives that join them, with their gradients."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from shardwise.engines import compat
from shardwise.engines.collectives import Collectives
from shardwise.engines.collectives.adjoint import with_adjoint
from shardwise.engines.ranks import randomness


class Group:
    """The ranks that share each sequence. `meet` is called before each collective."""

    def __init__(self, ranks: Collectives, meet: Callable[[], None]) -> None:
        self.ranks, self.meet = ranks, meet
        self.rank, self.size, self.device = ranks.rank, ranks.size, ranks.device
        #: For a whole tensor without a gradient, how it was last cut and the result.
        self.constants = WeakIdKeyDictionary()

    def sum(self, tensor: Tensor) -> Tensor:
        return with_adjoint(tensor, self._sum, self.sum)

    def with_mean_gradient(self, tensor: Tensor) -> Tensor:
        """For a whole tensor whose gradient the program may read: each rank has only a term of that."""
        if not tensor.requires_grad:
            return tensor
        return with_adjoint(tensor, lambda one: one.view_as(one), lambda term: self.sum(term / self.size))

    @contextlib.contextmanager
    def own_noise(self) -> Iterator[None]:
        """Inside, each rank draws other numbers. Afterwards their generators are alike again."""
        seed = int(torch.randint(2**31, (), device="cpu")) + self.rank
        with randomness.replaying(randomness.capture(self.device, only_torch=True), self.device):
            on_gpu, index = self.device.type == "cuda", self.device.index
            generator = torch.cuda.default_generators[index] if on_gpu else torch.default_generator
            generator.manual_seed(seed)
            yield

    def _sum(self, tensor: Tensor) -> Tensor:
        with torch.inference_mode(False):
            total = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        self.meet()
        self.ranks.sum_(total.copy_(tensor))
        return total


@dataclasses.dataclass(frozen=True)
class Cut:
    """A sequence in twice as many chunks as ranks. Rank r has the r-th from the front and the r-th from the back.

    So causal attention, which costs more the later a position lies, costs all ranks the same.
    """

    group: Group
    #: Where each chunk starts, and the last one ends.
    bounds: tuple[int, ...]
    dim: int
    #: A reshape may have merged the positions with other dimensions: `dim` is (outer, positions, inner).
    outer: int = 1
    inner: int = 1

    @classmethod
    def even(cls, group: Group, length: int, dim: int) -> "Cut":
        chunks = 2 * group.size
        return cls(group, tuple(length * at // chunks for at in range(chunks + 1)), dim)

    @property
    def length(self) -> int:
        return self.bounds[-1]

    @property
    def whole_size(self) -> int:
        return self.outer * self.length * self.inner

    @property
    def own_size(self) -> int:
        return self.outer * self.counts[self.group.rank] * self.inner

    @property
    def counts(self) -> list[int]:
        return [sum(map(len, self.chunks(rank))) for rank in range(self.group.size)]

    @property
    def is_merged(self) -> bool:
        return self.outer * self.inner > 1

    def chunks(self, rank: int | None = None) -> tuple[range, range]:
        bounds, rank = self.bounds, self.group.rank if rank is None else rank
        return range(bounds[rank], bounds[rank + 1]), range(bounds[-rank - 2], bounds[-rank - 1])

    def at(self, dim: int) -> "Cut":
        return self if dim == self.dim else Cut(self.group, self.bounds, dim, self.outer, self.inner)

    def narrowed(self, start: int, stop: int) -> tuple["Cut", slice]:
        """That of the positions from `start` to `stop`, and where this rank holds its own of them."""
        first, last = (
            sum(len(range(c.start, min(c.stop, end))) for c in self.chunks()) for end in (start, stop)
        )
        bounds = tuple(min(max(bound, start), stop) - start for bound in self.bounds)
        return dataclasses.replace(self, bounds=bounds), slice(first, last)

    def resized(self, shape: Sequence[int], size: int) -> torch.Size:
        return torch.Size([*shape[: self.dim], size, *shape[self.dim + 1 :]])

    def take(self, whole: Tensor) -> Tensor:
        """This rank's positions. The layers share those of a constant, such as a rotary table, as they share it."""
        if whole.requires_grad or not torch.is_grad_enabled() or whole.is_inference():
            return self.copy_own(whole)
        base = whole if (base := compat.view_base(whole)) is None else base
        key = self, compat.version(whole), whole.storage_offset(), whole.shape, whole.stride(), whole.dtype
        if self.group.constants.get(base, [None])[0] != key:
            self.group.constants[base] = key, self.copy_own(whole)
        return self.group.constants[base][1].detach()

    def gather(self, own: Tensor) -> Tensor:
        """All ranks of the group must call."""
        return with_adjoint(own, self._gather, self.sum_and_take)

    def sum_and_take(self, whole: Tensor) -> Tensor:
        """The backward of `gather`."""
        return with_adjoint(whole, self._sum_and_take, self.gather)

    def copy_own(self, whole: Tensor) -> Tensor:
        dim, apart = self.dim + 1, whole.unflatten(self.dim, (self.outer, self.length, self.inner))
        parts = [apart.narrow(dim, chunk.start, len(chunk)) for chunk in self.chunks()]
        return torch.cat(parts, dim).flatten(dim - 1, dim + 1)

    def _gather(self, own: Tensor) -> Tensor:
        group, counts = self.group, self.counts
        rows, shape = self._by_position(own, counts[group.rank]), self.resized(own.shape, self.whole_size)
        with torch.inference_mode(False):  # so that writes to them are allowed in any thread, and counted
            whole = torch.empty(shape, dtype=own.dtype, device=own.device)
            flat = torch.empty(self.length, *rows.shape[1:], dtype=own.dtype, device=own.device)
        if flat.numel():
            flat.split(counts)[group.rank].copy_(rows)
            wire = flat.view(-1) if flat.is_floating_point() else flat.view(-1).view(torch.uint8)
            group.meet()
            group.ranks.start_all_gather(wire, [count * len(wire) // self.length for count in counts])()
            chunks = self._in_rank_order(whole)
            for chunk, values in zip(chunks, flat.split(list(map(len, chunks))), strict=True):
                chunk.copy_(values)
        return whole

    def _sum_and_take(self, whole: Tensor) -> Tensor:
        group, counts = self.group, self.counts
        own = whole.new_empty(self.resized(whole.shape, self.own_size))
        if whole.numel():
            flat = torch.cat(self._in_rank_order(whole)).contiguous()
            mean, sizes = flat.split(counts)[group.rank], [count * flat[0].numel() for count in counts]
            group.meet()
            group.ranks.start_reduce_scatter(mean.view(-1), flat.view(-1), sizes)()
            self._by_position(own, len(mean)).copy_(mean.mul_(group.size))
        return own

    def _by_position(self, tensor: Tensor, positions: int) -> Tensor:
        """With the shape (positions, before, after). It is a view of a contiguous tensor."""
        before, after = math.prod(tensor.shape[: self.dim]), math.prod(tensor.shape[self.dim + 1 :])
        return tensor.reshape(before * self.outer, positions, self.inner * after).transpose(0, 1)

    def _in_rank_order(self, whole: Tensor) -> list[Tensor]:
        rows = self._by_position(whole, self.length)
        return [rows[one.start : one.stop] for rank in range(self.group.size) for one in self.chunks(rank)]
