"""When `prepare` moves a parameter, a tensor that showed its memory follows it, or its use is refused."""

import collections
import contextlib
import functools
import gc
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.multiprocessing.reductions import StorageWeakRef

from shardwise.engines import compat
from shardwise.engines.compat.subclasses import has_memory
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.modules.replaced import current
from shardwise.engines.sharding.mirrors import Mirror
from shardwise.engines.sharding.on_demand import Gathered, GatheredOnDemand, make_view, whole_copy


class _Origin:
    """Where a parameter lay. It does not keep that memory alive."""

    def __init__(self, name: str, parameter: Tensor) -> None:
        self.name, self.parameter, self.bytes = name, parameter, _bytes_of(parameter)
        self.memory = StorageWeakRef(parameter.untyped_storage())
        self.kind, self.strides = (parameter.device, parameter.dtype), parameter.stride()
        self.mirrored: Tensor | None = None

    def keep_alive(self, storage: UntypedStorage) -> None:
        """For NumPy, DLPack or another model's parameter, which cannot be led elsewhere."""
        new, (device, dtype) = current(self.parameter), self.kind
        old = torch.empty(0, dtype=dtype, device=device)
        old.set_(storage, self.bytes.start // dtype.itemsize, new.shape, self.strides)
        if isinstance(new, GatheredOnDemand):
            self.mirrored = old
        elif not new.is_meta:
            new.data = old.copy_(new.data)
        else:
            warnings.warn(
                f"'{self.name}' is on another stage now, so a NumPy array or another model's parameter that shared "
                "its memory keeps the old values.",
                stacklevel=1,
            )

    def carry(self, alias: Tensor) -> None:
        new, span = current(self.parameter), _bytes_of(alias)
        is_inside = self.bytes.start <= span.start and span.stop <= self.bytes.stop
        is_view = is_inside and alias.dtype == new.dtype and not alias.requires_grad
        if is_view and isinstance(new, GatheredOnDemand):
            whole = alias.as_strided(new.shape, self.strides, self.bytes.start // alias.itemsize)
            make_view(alias, new.data.gathered, whole)  # type: ignore[attr-defined]
        elif is_view and not new.is_meta and new.stride() == self.strides:
            offset = new.storage_offset() + (span.start - self.bytes.start) // alias.itemsize
            if not alias.untyped_storage().resizable():  # a NumPy array may point there
                vars(alias)["_left_behind"] = alias.untyped_storage()
            alias.data = new.data.as_strided(alias.shape, alias.stride(), offset)
        else:
            make_view(alias, self._refuse, alias.detach())

    def _refuse(self) -> Gathered:
        raise ShardwiseError(
            f"This tensor shared its memory with '{self.name}', which prepare has moved, and cannot follow it. "
            "Take it again after prepare, or take a `clone()` before."
        )


@contextlib.contextmanager
def carrying_aliases(model: nn.Module) -> Iterator[None]:
    """After a cast, or a move to another device, an alias keeps the old values, as it does after `model.to`."""
    origins = [_Origin(name, one) for name, one in model.named_parameters() if _is_plain(one, nn.Parameter)]
    aliases = _aliases_of([origin.parameter for origin in origins])
    yield
    held: dict[StorageWeakRef, list[_Origin]] = collections.defaultdict(list)
    for origin in (origin for origin in origins if not origin.memory.expired()):
        new = current(origin.parameter)
        has_stayed = _is_plain(new, nn.Parameter) and StorageWeakRef(new.untyped_storage()) == origin.memory
        if not has_stayed and (new.is_meta or (new.device, new.dtype) == origin.kind):
            held[origin.memory].append(origin)
    alive: list[Any] = [one for known in aliases if _is_plain(one := known(), Tensor, nn.Parameter)]
    views = collections.Counter(id(compat.view_base(alias)) for alias in alive)
    movable = []
    for alias in alive:
        span, storage = _bytes_of(alias), alias.untyped_storage()
        shown = held.get(StorageWeakRef(storage), [])
        shown = [one for one in shown if span.start < one.bytes.stop and one.bytes.start < span.stop]
        is_numpys = not storage.resizable() and any(storage.nbytes() == len(one.bytes) for one in shown)
        if is_numpys or type(alias) is nn.Parameter or compat.use_count(alias) > 1 + views[id(alias)]:
            for origin in shown:
                origin.keep_alive(storage)
        elif shown:
            movable.append((shown[0], alias))
    for origin, alias in movable:
        origin.carry(alias)
    for origin in origins:
        if (old := origin.mirrored) is not None:
            new, text = current(origin.parameter), f"The memory of '{origin.name}' was shared before prepare"
            Mirror(old, functools.partial(whole_copy, new), text, functools.partial(_is_current, new))


def _is_current(parameter: Tensor) -> bool:
    return current(parameter) is parameter


def _aliases_of(parameters: list[Tensor]) -> list[weakref.ref[Tensor]]:
    """torch counts the tensors on a storage, but keeps no list of them."""
    counts = collections.Counter(parameter.untyped_storage() for parameter in parameters)
    shared = {storage for storage, count in counts.items() if compat.tensors_on(storage) > count}
    tensors = (one for one in (gc.get_objects() if shared else ()) if _is_plain(one, Tensor, nn.Parameter))
    own = set(map(id, parameters))
    return [weakref.ref(one) for one in tensors if one.untyped_storage() in shared and id(one) not in own]


def _is_plain(value: object, *kinds: type) -> bool:
    if type(value) not in kinds or not isinstance(value, Tensor):
        return False
    return has_memory(value) and value.numel() > 0


def _bytes_of(tensor: Tensor) -> range:
    """From its first to its last, in its storage."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = int(tensor.storage_offset())
    return range(start * tensor.itemsize, (start + last + 1) * tensor.itemsize)
