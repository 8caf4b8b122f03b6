"""The backend's own collectives, for tensors on a GPU."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from shardwise.engines.collectives.base import (
    ALL_GATHER,
    ALL_REDUCE,
    REDUCE_SCATTER,
    Collectives,
    Finish,
    finished,
    has_16_bits,
    segments,
)
from shardwise.engines.compat.distributed import all_gather_flat, reduce_scatter_flat


class NativeCollectives(Collectives):
    """NCCL runs these on its own stream, after the work queued so far, and keeps their tensors alive.

    Its reductions round 16-bit values at every hop. So those go to their segment's rank by an all-to-all, which
    sends as many bytes, and are summed there.
    """

    buffers_in_flight = 2
    #: Starts the all-gather that ends a 16-bit all-reduce. It precedes the next collective on every rank,
    #: whenever each finishes the all-reduce, because NCCL matches collectives by their order.
    _second_half: Finish = staticmethod(finished)

    @override
    def _reduce_scatter(self, output: Tensor, flat: Tensor, sizes: Sequence[int]) -> Finish:
        self._start_second_half()
        how: dict[str, Any] = {"group": self.group, "async_op": True}
        with self._waiting(REDUCE_SCATTER):
            if has_16_bits(flat):
                terms = flat.new_empty(self.size, len(output))
                arriving = [len(output)] * self.size
                work = dist.all_to_all_single(terms.view(-1), flat, arriving, list(sizes), **how)
                return self._finish(REDUCE_SCATTER, [work], lambda: _mean_of_rows(output, terms))
            if len(set(sizes)) == 1:
                work = reduce_scatter_flat(_real(output), _real(flat), dist.ReduceOp.AVG, **how)
            else:
                parts = [_real(part) for part in segments(flat, sizes)]
                work = dist.reduce_scatter(_real(output), parts, dist.ReduceOp.AVG, **how)
        return self._finish(REDUCE_SCATTER, [work])

    @override
    def _all_gather(self, flat: Tensor, sizes: Sequence[int]) -> Finish:
        self._start_second_half()
        parts = segments(flat, sizes)
        with self._waiting(ALL_GATHER):
            if len(set(sizes)) == 1:
                works = [all_gather_flat(flat, parts[self.rank], group=self.group, async_op=True)]
            else:
                works = _broadcast_each(parts, self.group)
        return self._finish(ALL_GATHER, works)

    @override
    def _all_reduce(self, flat: Tensor, source: Tensor | None) -> Finish:
        self._start_second_half()
        if source is not None:
            flat.copy_(source)
        if has_16_bits(flat):
            return self._all_reduce_in_halves(flat)
        with self._waiting(ALL_REDUCE):
            work = dist.all_reduce(flat, dist.ReduceOp.AVG, group=self.group, async_op=True)
        return self._finish(ALL_REDUCE, [work])

    @override
    def _sum(self, tensor: Tensor) -> Finish:
        self._start_second_half()
        return super()._sum(tensor)

    @override
    def _broadcast(self, flat: Tensor, source: int) -> Finish:
        self._start_second_half()
        return super()._broadcast(flat, source)

    def _all_reduce_in_halves(self, flat: Tensor) -> Finish:
        # Equal segments, so that the all-gather is one call. Up to N - 1 elements are left over.
        length = len(flat) // self.size
        body, rest = flat[: length * self.size], flat[length * self.size :]
        sizes, rests = [length] * self.size, rest.new_empty(self.size, len(rest))
        finishes = [self._reduce_scatter(segments(body, sizes)[self.rank], body, sizes)] if length else []
        if len(rest):
            with self._waiting(ALL_REDUCE):
                work = all_gather_flat(rests.view(-1), rest, group=self.group, async_op=True)
            finishes.append(self._finish(ALL_REDUCE, [work], lambda: _mean_of_rows(rest, rests)))
        if not length:
            return finishes[0] if finishes else finished
        gathering: list[Finish] = []

        def second_half() -> None:
            for first_half in finishes:
                first_half()
            gathering.append(self._all_gather(body, sizes))

        def finish() -> None:
            if not gathering:
                self._start_second_half()
            gathering[0]()

        self._second_half = second_half
        return finish

    def _start_second_half(self) -> None:
        start, self._second_half = self._second_half, finished
        start()


class GlooOnGpuCollectives(Collectives):
    """gloo moves GPU tensors by all-reduce and broadcast only. 16-bit values travel in fp32."""

    buffers_in_flight = 2

    @override
    def _reduce_scatter(self, output: Tensor, flat: Tensor, sizes: Sequence[int]) -> Finish:
        return self._mean(flat, lambda mean: output.copy_(segments(mean, sizes)[self.rank]))

    @override
    def _all_gather(self, flat: Tensor, sizes: Sequence[int]) -> Finish:
        with self._waiting(ALL_GATHER):
            return self._finish(ALL_GATHER, _broadcast_each(segments(flat, sizes), self.group))

    @override
    def _all_reduce(self, flat: Tensor, source: Tensor | None) -> Finish:
        return self._mean(flat if source is None else source, flat.copy_)

    def _mean(self, flat: Tensor, deliver: Callable[[Tensor], object]) -> Finish:
        total = flat.to(torch.promote_types(flat.dtype, torch.float32), copy=True)
        with self._waiting(ALL_REDUCE):
            work = dist.all_reduce(total, group=self.group, async_op=True)
        return self._finish(ALL_REDUCE, [work], lambda: deliver(total.div_(self.size)))


def _broadcast_each(parts: Sequence[Tensor], group: dist.ProcessGroup | None) -> list[Any]:
    return [
        dist.broadcast(part, group=group, group_src=rank, async_op=True)
        for rank, part in enumerate(parts)
        if part.numel()
    ]


def _mean_of_rows(output: Tensor, rows: Tensor) -> None:
    output.copy_(rows.mean(0, dtype=torch.float32))
    if rows.is_cuda:  # this may be another stream than the one that allocated them
        rows.record_stream(torch.cuda.current_stream(rows.device))


def _real(flat: Tensor) -> Tensor:
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat
