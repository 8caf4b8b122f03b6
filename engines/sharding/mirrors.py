"""Plain memory that in one process would be a sharded tensor's own, and whose uses nothing can intercept.

That is a NumPy array, what DLPack has exported, or a tensor that was assigned to `data` or `grad`. For as long as any
rank has such a mirror, each step gathers the new values into it. An edit of it is an error before the next update.
"""

import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise.engines.errors import ShardwiseError
from shardwise.engines.sharding.checksums import checksum

_mirrors: list["Mirror"] = []


class Mirror:
    """Of what `read` gathers, while that `is_held`. `origin` says how it came about. All ranks make it together."""

    follows_steps = True

    def __init__(
        self,
        values: Tensor,
        read: Callable[[], Tensor],
        origin: str,
        is_held: Callable[[], bool] = lambda: True,
    ) -> None:
        self._read, self._origin, self.is_held = read, origin, is_held
        self._memory, self._like = weakref.ref(values.untyped_storage()), values.new_empty(0)
        self._place: Any = values.storage_offset(), values.shape, values.stride()
        self._sum, self._was_edited = checksum(values), False
        #: Keeps the memory until the next step, for an edit through an alias that is dropped at once.
        self.kept: Tensor | None = None
        _mirrors.append(self)

    @property
    def values(self) -> Tensor | None:
        if (memory := self._memory()) is None or not self.is_held():
            return None
        return self._like.new_empty(0).set_(memory, *self._place)

    def was_edited(self) -> bool:
        if (values := self.values) is not None and checksum(values) != self._sum:
            self._was_edited = True
        return self._was_edited

    @torch.no_grad()
    def refresh(self) -> None:
        """All ranks must call."""
        self.was_edited()
        whole = self._read()
        if (values := self.values) is not None:
            self._sum = checksum(values.copy_(whole))

    def error(self) -> ShardwiseError:
        return ShardwiseError(
            f"{self._origin} and edited later, but the shards are a copy and did not follow. Edit the parameter or "
            "its `grad` itself, or work on a `clone()`."
        )


def announce(carry: Callable[..., Callable[[], Any]]) -> Callable[[], list[Mirror]]:
    """On all ranks. The result raises if a mirror was edited, and else returns those to refresh after the step."""
    edited = sum(one.was_edited() << at for at, one in enumerate(_mirrors))
    for one in _mirrors:
        one.kept = None
    alive = sum((one.values is not None) << at for at, one in enumerate(_mirrors))
    merged = carry("mirrors", (1 << len(_mirrors), edited, alive), _merge)
    return functools.partial(_judge, len(_mirrors), merged)


def forget() -> None:
    _mirrors.clear()


def _judge(count: int, merged: Callable[[], tuple[int, int, int]]) -> list[Mirror]:
    counts, edited, alive = merged()
    listed, _mirrors[:count] = _mirrors[:count], []
    if counts != 1 << count:  # of tensors that only some ranks read, as `find_unused_parameters` lets them
        return []
    if edited:
        raise listed[edited.bit_length() - 1].error()
    _mirrors[:0] = listed = [one for at, one in enumerate(listed) if alive >> at & 1]
    return [one for one in listed if one.follows_steps]


def _merge(one: tuple[int, ...], other: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(operator.or_, one, other))
