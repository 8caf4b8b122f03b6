"""Copies between a GPU and the host's memory, for whatever a layout puts on the host.

They go through pinned memory, so that starting one does not make the host wait. The host must then leave that
memory alone until the copy has ended, and the device's memory must outlive it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from shardwise.engines.collectives import Finish

#: A tensor visits the device in pieces of so many elements, which bounds what it needs there.
PIECE = 2**22


@contextlib.contextmanager
def _beside_compute(device: torch.device) -> Iterator[torch.cuda.Event]:
    """What is started inside follows the work queued so far, and overlaps with later work. The event is its end."""
    stream, ended = _stream(device), torch.cuda.Event()
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        yield ended
        ended.record(stream)


def start_download(values: Tensor) -> tuple[Tensor, Finish]:
    """A copy on the host, and the function that waits for it."""
    copy = torch.empty_like(values, device="cpu", pin_memory=True)
    with _beside_compute(values.device) as ended:
        copy.copy_(values, non_blocking=True)
    return copy, functools.partial(_finish, ended, values)


def start_upload(targets: Sequence[Tensor], sources: Sequence[Tensor], then: Callable[[], Finish]) -> Finish:
    """`then` starts a collective on the `targets`, which queues behind the copies and not behind the compute."""
    with _beside_compute(targets[0].device) as ended:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source, non_blocking=True)
        arrive = then()

    def finish() -> None:
        ended.synchronize()  # the host, which may write to the sources next
        arrive()

    return finish


def wait_for(device: torch.device) -> None:
    """Until the copies on its current stream have ended."""
    ended = torch.cuda.Event()
    ended.record(torch.cuda.current_stream(device))
    ended.synchronize()


def pieces(*alike: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Flat views of the same elements of dense tensors that have equal strides."""
    return zip(*(one.as_strided((one.numel(),), (1,)).split(PIECE) for one in alike), strict=True)


def _finish(ended: torch.cuda.Event, _source: Tensor) -> None:
    ended.synchronize()


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
