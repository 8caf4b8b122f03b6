"""What every transport offers. The base class is itself the transport of a rank that is alone."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.engines import compat
from shardwise.engines.collectives.journal import Collective, Journal
from shardwise.engines.collectives.watchdog import CLOSED
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.sharding.shards import as_bytes

#: Completes a started collective. On CUDA it makes the current stream wait, not the CPU.
Finish = Callable[[], None]
Waiting = Callable[[str], AbstractContextManager[None]]

REDUCE_SCATTER, ALL_GATHER, ALL_REDUCE = "a reduce-scatter", "an all-gather", "an all-reduce"
SUM, BROADCAST, ALL_TO_ALL = "a sum over the ranks", "a broadcast", "an all-to-all"

_BROADCAST_BYTES = 4 * 2**20
#: Few enough elements for their fp32 copies to stay in cache.
_WIDENED_AT_ONCE = 2**16


def finished() -> None:
    """The `Finish` of a collective that was complete when it returned."""


class Collectives:
    """All ranks of the group call each method in one order, with flat contiguous tensors on `device`.

    `sizes[r]` is the length of rank r's segment of `flat`. Segments follow each other and may be empty.
    16-bit values travel as they are. All transports but NCCL sum them in fp32, so that their mean is rounded once.
    """

    #: How many buffers keep the transport busy: one, if it moves no bytes in the background.
    buffers_in_flight = 1

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device, waiting: Waiting) -> None:
        self.group, self.device, self._waiting = group, device, waiting
        self.rank = group.rank() if group is not None else 0
        self.size = group.size() if group is not None else 1
        self.journal = Journal()
        #: This group's name in the journal.
        self.lane = group.group_name if group is not None else ""
        #: Of the collective that is being started.
        self._signature = 0
        self._unfinished: dict[int, Finish] = {}

    @staticmethod
    def alone(device: torch.device) -> "Collectives":
        """For this rank by itself, which takes no process group."""
        return Collectives(None, device, lambda _: contextlib.nullcontext())

    def start_reduce_scatter(self, output: Tensor, flat: Tensor, sizes: Sequence[int]) -> Finish:
        """Put the ranks' mean of this rank's segment in `output`, which may be that segment itself.

        `output` may be fp32 where `flat` has 16 bits. On a GPU, the rest of `flat` is undefined afterwards.
        On a CPU, it may hold a buffer as large as `flat` until it is finished.
        """
        return self._start(REDUCE_SCATTER, flat, sizes, lambda: self._reduce_scatter(output, flat, sizes))

    def start_all_gather(self, flat: Tensor, sizes: Sequence[int]) -> Finish:
        """Fill each segment from the rank that it belongs to."""
        return self._start(ALL_GATHER, flat, sizes, lambda: self._all_gather(flat, sizes))

    def start_all_reduce(self, flat: Tensor, source: Tensor | None = None) -> Finish:
        """Put the ranks' mean of `source` in `flat`, or else of `flat` itself. `source` is read at once."""
        if flat.ndim != 1:
            flat, source = flat.view(-1), None if source is None else source.reshape(-1)
        return self._start(ALL_REDUCE, flat, [flat.numel()], lambda: self._all_reduce(flat, source))

    def all_to_all(self, output: Tensor, flat: Tensor, sizes: Sequence[Sequence[int]]) -> None:
        """`sizes[i][j]` bytes go from rank i's `flat` to rank j's `output`. Both hold theirs in the ranks' order."""
        listed = list(itertools.chain.from_iterable(sizes))
        self._start(ALL_TO_ALL, flat, listed, lambda: self._all_to_all(output, flat, sizes))()

    def sum_(self, tensor: Tensor) -> None:
        if self.size > 1:
            self._start(SUM, tensor, [tensor.numel()], lambda: self._sum(tensor))()

    def broadcast_(self, tensors: Iterable[Tensor], source: int = 0) -> None:
        """Give tensors of any layout and device the values they have on the group's rank `source`."""
        if self.size == 1:
            return
        batch: list[Tensor] = []
        held = 0
        for tensor in tensors:
            # `.data`, because autograd may have saved the tensor and would refuse a new version of it.
            tensor = tensor.data
            if batch and (tensor.dtype != batch[0].dtype or held + tensor.nbytes > _BROADCAST_BYTES):
                self._broadcast_batch(batch, source)
                batch, held = [], 0
            batch.append(tensor)
            held += tensor.nbytes
        if batch:
            self._broadcast_batch(batch, source)

    def finish_all(self) -> None:
        """Complete all that was started. Their own functions then do nothing."""
        while self._unfinished:
            number = next(iter(self._unfinished))
            self._unfinished[number]()
            del self._unfinished[number]

    def drain(self) -> None:
        """As `finish_all`, after an error, once the ranks are back in step."""
        self.journal.before_traffic("finishing collectives")
        self.finish_all()

    def stand_in(self, operation: Collective) -> None:
        """Take part in a collective that another rank has started: with zeros, which must not pass for weights."""
        kind, sizes = operation.kind, operation.sizes
        by_pair = [sizes[at : at + self.size] for at in range(0, len(sizes), self.size)]
        length = sum(by_pair[self.rank] if kind == ALL_TO_ALL else sizes)
        flat = torch.zeros(length, dtype=getattr(torch, operation.dtype), device=self.device)
        if kind == ALL_TO_ALL:
            flat.fill_(0xFF)  # NaN in every dtype
        if kind == ALL_GATHER and flat.is_floating_point():
            flat.fill_(torch.nan)
        self.journal.add(operation)
        self._signature = operation.signature
        starts: dict[str, Callable[[], Finish]] = {
            REDUCE_SCATTER: lambda: self._reduce_scatter(flat.new_empty(sizes[self.rank]), flat, sizes),
            ALL_GATHER: lambda: self._all_gather(flat, sizes),
            ALL_REDUCE: lambda: self._all_reduce(flat, None),
            SUM: lambda: self._sum(flat),
            BROADCAST: lambda: self._broadcast(flat, operation.source),
            ALL_TO_ALL: lambda: self._all_to_all(
                flat.new_empty(sum(sizes[self.rank :: self.size])), flat, by_pair
            ),
        }
        starts[kind]()()

    def interrupt(self) -> None:
        """From any thread, and for good: fail all that waits for anything but the process group."""

    def close(self) -> None:
        self._unfinished = dict.fromkeys(self._unfinished, finished)  # which frees their buffers
        self.group = None  # whose threads keep polling for as long as anything refers to it

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # a copy of a model with synchronised BatchNorm talks to the same ranks

    def _broadcast_batch(self, batch: list[Tensor], source: int) -> None:
        in_place = len(batch) == 1 and batch[0].is_contiguous() and batch[0].device == self.device
        if in_place:
            flat = batch[0].view(-1)
        elif self.rank == source:
            flat = torch.cat([tensor.reshape(-1).to(self.device) for tensor in batch])
        else:
            flat = torch.empty(sum(t.numel() for t in batch), dtype=batch[0].dtype, device=self.device)
        if not flat.numel():
            return
        content = as_bytes(flat)
        self._start(BROADCAST, content, [len(content)], lambda: self._broadcast(content, source), source)()
        if not in_place and self.rank != source:
            pieces = flat.split([tensor.numel() for tensor in batch])
            compat.foreach_copy_(batch, [p.view(t.shape) for p, t in zip(pieces, batch, strict=True)])

    def _start(
        self, kind: str, flat: Tensor, sizes: Sequence[int], start: Callable[[], Finish], source: int = 0
    ) -> Finish:
        if self.size == 1:
            return start()
        journal, dtype = self.journal, str(flat.dtype).removeprefix("torch.")
        mark = journal.before_traffic(kind)
        if self.group is None:
            raise ShardwiseError(CLOSED)
        number = journal.counts[self.lane]
        operation = Collective(self.lane, number, kind, dtype, tuple(map(int, sizes)), source, mark)
        try:
            journal.add(operation)
            self._signature = operation.signature
            self._unfinished[number] = start()
        except (KeyboardInterrupt, SystemExit) as error:
            journal.on_interrupt(error, kind)
            raise

        def finish() -> None:
            """One that was cut short stays unfinished, and raises from then on."""
            if number in self._unfinished:
                journal.before_traffic(kind)
                if self.group is None:
                    raise ShardwiseError(CLOSED)
                try:
                    self._unfinished.get(number, finished)()
                    self._unfinished.pop(number, None)
                except (KeyboardInterrupt, SystemExit) as error:
                    journal.on_interrupt(error, kind)
                    raise

        return finish

    def _reduce_scatter(self, output: Tensor, flat: Tensor, sizes: Sequence[int]) -> Finish:
        output.copy_(flat)
        return finished

    def _all_gather(self, flat: Tensor, sizes: Sequence[int]) -> Finish:
        return finished

    def _all_reduce(self, flat: Tensor, source: Tensor | None) -> Finish:
        if source is not None:
            flat.copy_(source)
        return finished

    def _all_to_all(self, output: Tensor, flat: Tensor, sizes: Sequence[Sequence[int]]) -> Finish:
        if self.size == 1:
            output.copy_(flat)
            return finished
        arriving, leaving = [one[self.rank] for one in sizes], list(sizes[self.rank])
        with self._waiting(ALL_TO_ALL):
            work = dist.all_to_all_single(output, flat, arriving, leaving, group=self.group, async_op=True)
        return self._finish(ALL_TO_ALL, [work])

    def _sum(self, tensor: Tensor) -> Finish:
        with self._waiting(SUM):
            dist.all_reduce(tensor, group=self.group)
        return finished

    def _broadcast(self, flat: Tensor, source: int) -> Finish:
        with self._waiting(BROADCAST):
            dist.broadcast(flat, group=self.group, group_src=source)
        return finished

    def _finish(self, activity: str, works: Iterable[Any], then: Callable[[], object] = finished) -> Finish:
        """A `Finish` that waits for `works` and calls `then`, however often it is called itself."""
        pending = [list(works)]

        def finish() -> None:
            if pending:
                with self._waiting(activity):
                    for work in pending.pop():
                        work.wait()
                then()

        return finish


def segments(flat: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """Views that an in-place collective may write to, which those of `split` are not under autograd."""
    stops = itertools.accumulate(sizes)
    return [flat[stop - size : stop] for size, stop in zip(sizes, stops, strict=True)]


def even_sizes(total: int, parts: int) -> list[int]:
    share, extra = divmod(total, parts)
    return [share + (part < extra) for part in range(parts)]


def backend_for(device: torch.device, group: dist.ProcessGroup | None = None) -> str:
    """The name of the backend that the group uses for tensors on that device, if it has one."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(",")).get(device.type, "")


def is_nccl(device: torch.device, group: dist.ProcessGroup | None = None) -> bool:
    return "nccl" in backend_for(device, group)


def bulk_backend(device: torch.device) -> str:
    """For an engine's groups: NCCL if the default group uses that."""
    return backend_for(device) if is_nccl(device) else "gloo"


def has_16_bits(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.float16, torch.bfloat16)


def mean_into(output: Tensor, terms: Sequence[Tensor]) -> None:
    """The mean of two or more tensors on the CPU. `output` may be the first or the second of them."""
    if len(terms) == 2 and output.dtype == terms[0].dtype:  # in one pass over memory, and in fp32 at least
        torch.lerp(terms[0], terms[1], 0.5, out=output)
    elif has_16_bits(terms[0]):  # whose sum would round at each term, or overflow
        for start in range(0, len(output), _WIDENED_AT_ONCE):
            piece = slice(start, start + _WIDENED_AT_ONCE)
            total = terms[0][piece].float()
            for term in terms[1:]:
                total += term[piece]
            output[piece] = total.div_(len(terms))
    else:
        torch.add(terms[0], terms[1], out=output)
        for term in terms[2:]:
            output += term
        output.mul_(1 / len(terms))
