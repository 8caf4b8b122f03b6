"""Names a full /dev/shm, through which a DataLoader's workers hand over their batches.

A worker's queue moves a batch there in a thread, which only prints its failure: the batch is lost, and the rank
waits for good. Where the space is not reserved first, the worker dies of SIGBUS instead.
"""

import contextlib
import dataclasses
import pickle
import re
import shutil
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from shardwise.engines.errors import ShardwiseError

_SHORTAGE = re.compile(r"</torch_\w+>: No space left|killed by signal: Bus error")


@dataclasses.dataclass
class SharingCollate:
    """A `collate_fn` that moves its batch to shared memory itself, so that a failure reaches the rank."""

    collate: Callable[[Any], Any]

    def __call__(self, samples: Any) -> Any:
        if get_worker_info() is None:
            return self.collate(samples)
        with naming_full_shm():
            batch = self.collate(samples)
            # The queue knows more types.
            with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
                _Sharer(_Nowhere(), pickle.HIGHEST_PROTOCOL, buffer_callback=lambda buffer: None).dump(batch)
        return batch


@contextlib.contextmanager
def naming_full_shm() -> Iterator[None]:
    """Around the iteration over a loader."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, ShardwiseError) or not _SHORTAGE.search(f"{error} {error.__cause__}"):
            raise
        raise ShardwiseError(
            f"A loader's worker cannot put its batch into /dev/shm, which holds {_size()} and seems to be full. "
            "Give the container more, as with `docker run --shm-size=8g`, or use fewer workers, or none."
        ) from error


class _Sharer(pickle.Pickler):
    """Finds the tensors that the queue would, in any kind of batch."""

    def persistent_id(self, obj: Any) -> Any:
        if type(obj) is not Tensor:
            return None
        if obj.device.type == "cpu" and obj.layout == torch.strided:
            obj.share_memory_()
        return 0


class _Nowhere:
    def write(self, data: Any) -> None:
        pass


def _size() -> str:
    try:
        return f"{shutil.disk_usage('/dev/shm').total / 2**20:,.0f} MiB"
    except OSError:
        return "too little"
