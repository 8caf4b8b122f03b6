"""Digests of batches and samples, by which ranks compare theirs, whatever they are made of."""

import io
import pickle
from typing import Any

import numpy
from torch import Tensor

from shardwise.engines.collectives.lockstep import digest
from shardwise.engines.modules.batches import leaves
from shardwise.engines.sharding.shards import as_bytes


def fingerprints(value: Any) -> list[bytes | None]:
    """One for each leaf, and None for a leaf whose content cannot be read."""
    return [_of_leaf(leaf) for leaf in leaves(value)]


def fingerprint(value: Any) -> bytes | None:
    """None if nothing in `value` can be read."""
    parts = fingerprints(value)
    return digest(b"".join(filter(None, parts))) if any(parts) or not parts else None


def _of_leaf(leaf: Any) -> bytes | None:
    stream = io.BytesIO()
    pickler = _ContentPickler(stream)
    pickler.fast = True  # or equal values would differ by which of them are one object
    try:
        pickler.dump(leaf)
    except Exception:  # an object's own __reduce__ may raise anything
        return None
    return digest(stream.getvalue())


class _ContentPickler(pickle.Pickler):
    """Leaves out what differs between processes for equal content: addresses, devices and hash order."""

    def persistent_id(self, obj: Any) -> str | None:
        if isinstance(obj, Tensor):
            parts = obj.detach().unbind() if obj.is_nested else [obj.detach().to_dense()]
            return repr([(part.shape, digest(as_bytes(part.cpu()).numpy().tobytes())) for part in parts])
        if isinstance(obj, numpy.ndarray) and not obj.dtype.hasobject:
            return repr((obj.shape, digest(obj.tobytes())))
        if isinstance(obj, set | frozenset):
            return repr(sorted(_of_leaf(member) or b"" for member in obj))
        # By name, since a class or function that was defined inside another cannot be pickled.
        return obj.__qualname__ if callable(obj) and hasattr(obj, "__qualname__") else None
