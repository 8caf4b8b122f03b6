"""Two ways to see that tensors have changed: a checksum of their bits, and their version counters."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from shardwise.engines import compat
from shardwise.engines.sharding.shards import as_bytes

# A prime, so that rows which change places rarely stay in their columns.
_COLUMNS = 1021


@torch.no_grad()
def checksum(tensor: Tensor) -> Tensor:
    """A 0-dim int64, in one pass and without a copy. Integer sums wrap, so no device or order changes it."""
    tensor = tensor.coalesce().values() if tensor.is_sparse else tensor.detach()
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True))
    words = as_bytes(tensor).view(torch.int16 if tensor.element_size() > 1 else torch.int8)
    weights, whole = _weights(words.device), len(words) - len(words) % _COLUMNS
    total = (words[whole:] * weights[: len(words) - whole]).sum()
    if whole:
        total += (words[:whole].view(-1, _COLUMNS).sum(0, dtype=words.dtype) * weights.flip(0)).sum()
    return total


@functools.cache
def _weights(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    with torch.inference_mode(False):
        return torch.randint(2**62, (_COLUMNS,), generator=generator, device="cpu").to(device)


class StateVersions:
    """The counters of an optimizer's state. A tensor that takes another's place shows too, as its own starts anew."""

    def __init__(self, state: dict[Any, Any]) -> None:
        self._keys = list(map(id, state))
        try:
            entries: list[Any] = list(map(dict.values, state.values()))
            self._versions = compat.versions(list(itertools.chain.from_iterable(entries)))
        except (AttributeError, TypeError):  # it keeps more than tensors
            entries = [
                [one for one in entry.values() if type(one) is Tensor] if isinstance(entry, dict) else []
                for entry in state.values()
            ]
            self._versions = compat.versions(list(itertools.chain.from_iterable(entries)))
        self._lengths = list(map(len, entries))

    def edited(self, later: "StateVersions") -> set[int]:
        """The ids of the parameters whose state differs."""
        if self._versions == later._versions:
            return set()
        before, after = self._by_parameter(), later._by_parameter()
        return {key for key in before.keys() | after.keys() if before.get(key, []) != after.get(key, [])}

    def _by_parameter(self) -> dict[int, list[int]]:
        versions = iter(self._versions)
        return {
            key: list(itertools.islice(versions, n)) for key, n in zip(self._keys, self._lengths, strict=True)
        }
