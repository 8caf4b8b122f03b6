"""Opens a dataset or a stream, and joins samples where the config names no `collate`."""

import itertools
import numbers
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, default_collate

from shardwise.engines import compat
from shardwise.engines.data.worker_memory import naming_full_shm
from shardwise.engines.errors import ConfigError, ShardwiseError

_END = object()


class Stream:
    """Samples that come in an order of their own. One that can be read only once is made anew for each pass."""

    def __init__(self, key: str, make: Callable[[], Any], first: Any) -> None:
        self._key, self._make, self.first = key, make, first
        self._source = make()  # anew, as the look at `first` may have used that sample up
        #: Equal on ranks whose streams begin alike.
        self.checksum = checksum(first)

    def read(self, epoch: int) -> Iterator[Any]:
        for attempt in range(2):
            if attempt:
                self._source = self._make()
            if callable(set_epoch := getattr(self._source, "set_epoch", None)):
                set_epoch(epoch)
            samples = iter(self._source)
            if (first := next(samples, _END)) is not _END:
                yield from itertools.chain([first], samples)
                return
        raise ConfigError(f"{self._key}: the stream can be read only once, and the run needs it again.")


Data = Sequence[Any] | Stream


def open_data(key: str, make: Callable[[], Any], *, any_samples: bool) -> Data:
    data = make()
    indexed = (
        hasattr(data, "__len__") and hasattr(data, "__getitem__") and not isinstance(data, IterableDataset)
    )
    if isinstance(data, Mapping) and data and 0 not in data:
        raise ConfigError(
            f"{key}: its _target_ made a mapping of {', '.join(map(str, data)):.60}. Choose one split."
        )
    if not indexed and not isinstance(data, Iterable):
        raise ConfigError(f"{key}: {type(data).__name__} is neither a map-style dataset nor an iterable.")
    first = (data[0] if len(data) else _END) if indexed else next(iter(data), _END)
    if first is _END:
        raise ConfigError(f"{key}: the dataset is empty.")
    if not (any_samples or isinstance(first, Mapping) or is_pair(first)):
        raise ConfigError(
            f"{key}: each sample must be a pair (input, target) or a dict, not {first!r:.60}. "
            "For other samples, add a `collate` that makes one of these."
        )
    return data if indexed else Stream(key, make, first)


def is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2


def collate_plainly(samples: list[Any]) -> Any:
    """torch's own, except that a dict's lists of numbers, as tokenizers give them, become rows."""
    if isinstance(samples[0], Mapping):
        samples = [{key: _as_row(value) for key, value in sample.items()} for sample in samples]
    try:
        with naming_full_shm():
            return default_collate(samples)
    except ShardwiseError:
        raise
    except (RuntimeError, TypeError) as error:
        raise ConfigError(
            f"The samples cannot be stacked ({str(error).partition(chr(10))[0]}). Add a `collate` that pads them, "
            "such as {_target_: shardwise.demo.pad} for dicts of token ids."
        ) from None


def _as_row(value: Any) -> Any:
    is_row = isinstance(value, list) and all(isinstance(entry, numbers.Number) for entry in value)
    return torch.tensor(value) if is_row else value


def checksum(sample: Any, *, text: bool = True) -> int:
    leaves = compat.tree_leaves(dict(sample) if isinstance(sample, Mapping) else sample)
    values = [leaf.tolist() if isinstance(leaf, Tensor | numpy.ndarray) else leaf for leaf in leaves]
    kept = [
        one for one in values if isinstance(one, list | numbers.Number) or (text and isinstance(one, str))
    ]
    return zlib.crc32(repr(kept).encode())
