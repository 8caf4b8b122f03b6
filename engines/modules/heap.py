"""Tells glibc when to keep the memory of freed CPU tensors, and when to give it back. Elsewhere it does nothing."""

import ctypes
import os
import sys

_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
#: glibc raises its thresholds by itself, up to blocks of this size from the heap and twice as much kept.
_LARGEST_BLOCK = 32 * 2**20
#: Less is not worth a change to the whole process.
_kept = 8 * 2**20


def return_freed_memory() -> None:
    """The holes that whole tensors leave between their shards add up to the whole model."""
    if trim := getattr(_LIBC, "malloc_trim", None):
        trim(0)


def keep_freed_memory(nbytes: int) -> None:
    """For the rest of the process, leave that much of the heap's free end to later allocations.

    Trimming it after each step makes the next one fault its pages in again. The user's own settings stand.
    """
    global _kept
    if nbytes <= _kept:
        return
    _kept = nbytes
    if (mallopt := getattr(_LIBC, "mallopt", None)) and not _is_tuned_by_the_user():
        # Setting either stops glibc from raising both.
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_BLOCK)
        mallopt(_M_TRIM_THRESHOLD, min(max(nbytes, 2 * _LARGEST_BLOCK), 2**31 - 1))


def _is_tuned_by_the_user() -> bool:
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    return any(
        f"MALLOC_{name.upper()}_" in os.environ or f"glibc.malloc.{name}" in tunables
        for name in ("trim_threshold", "mmap_threshold")
    )
