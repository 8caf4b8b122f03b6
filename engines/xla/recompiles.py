"""Notices that the traced graph never settles, which makes training many times slower and raises nothing."""

import collections
import warnings

_WINDOW = 12
# Two optimizers compile in their first two steps each, and an epoch's end in a few more.
_TOO_MANY = 8


class RecompileWatch:
    def __init__(self, compilations: int) -> None:
        self._compilations = compilations
        self._recent: collections.deque[bool] = collections.deque(maxlen=_WINDOW)
        self._warned = False

    def after_step(self, compilations: int) -> None:
        """`compilations` is the number so far."""
        self._recent.append(compilations > self._compilations)
        self._compilations = compilations
        if sum(self._recent) >= _TOO_MANY and not self._warned:
            self._warned = True
            warnings.warn(
                f"XLA compiled a new graph in {sum(self._recent)} of the last {len(self._recent)} steps, which "
                "takes far longer than running them. Likely causes: batches whose size or length changes (pad "
                "them to a few fixed shapes), shapes that depend on values (boolean masks, nonzero, unique), "
                "control flow or an index that depends on the step, and hooks that are added in every step. "
                "PT_XLA_DEBUG_LEVEL=2 prints where each graph was cut.",
                stacklevel=2,
            )
