"""Seeing each pass of autograd start, also one that a reentrant checkpoint starts inside another.

torch has no hook for that. All passes go through one attribute, which is replaced for as long as someone looks.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.autograd import Variable

from shardwise.engines.compat import in_backward

#: Takes a pass's roots, and its `inputs`, which are empty if it goes to all leaves. Both may hold `GradientEdge`s.
Observer = Callable[[Sequence[Any], Sequence[Any]], None]


class _Observed:
    def __init__(self) -> None:
        self.engine = Variable._execution_engine
        self.by_thread: dict[int, Observer] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self.engine, name)

    def run_backward(self, roots: Any, *arguments: Any, **keywords: Any) -> Any:
        observer = self.by_thread.get(threading.get_ident())
        if observer is None and in_backward():  # in autograd's thread for a GPU
            observer = next(reversed(self.by_thread.values()), None)
        if observer is not None and keywords["accumulate_grad"]:
            observer(roots, arguments[3])
        return self.engine.run_backward(roots, *arguments, **keywords)


_observed, _lock = _Observed(), threading.Lock()


@contextlib.contextmanager
def observing_passes(observer: Observer) -> Iterator[None]:
    """Call it before each pass that adds to gradients, and that this thread starts inside, however indirectly.

    Of nested blocks only the outermost counts.
    """
    if threading.get_ident() in _observed.by_thread:
        yield
        return
    with _lock:
        _observed.by_thread[threading.get_ident()] = observer
        Variable._execution_engine = _observed  # type: ignore[assignment]
    try:
        yield
    finally:
        with _lock:
            del _observed.by_thread[threading.get_ident()]
            if not _observed.by_thread:
                Variable._execution_engine = _observed.engine
