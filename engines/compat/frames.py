"""What torch tells a tensor subclass nothing of, and only its frames on the stack show."""

import itertools
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from shardwise.engines.compat import in_backward


def running_function() -> tuple[str, tuple[Any, ...], Any] | None:
    """The innermost autograd function's name, arguments and context.

    In backward it has no arguments. A forward that leaves its context to `setup_context` has none. A checkpoint does
    not count, since it runs the same code again.
    """
    if torch.is_grad_enabled():
        return None
    inner: list[Any] = []
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if (module := frame.f_globals.get("__name__")) == "torch.utils.checkpoint":
            break
        if module == "torch.autograd.function" and frame.f_code.co_name.startswith("apply"):
            if "self" in (given := frame.f_locals):
                return given["self"].name().removesuffix("Backward"), (), given["self"]
            values = (one for outer in reversed(inner[-2:]) for one in outer.f_locals.values())
            context = next((one for one in values if isinstance(one, BackwardCFunction)), None)
            return given["cls"].__name__, given["args"], context
        inner.append(frame)
    return None


def is_autograd_asking() -> bool:
    """Torch 2.9's `autograd.backward`, in a reentrant checkpoint, compares shapes itself and asks no subclass."""
    if torch.is_grad_enabled() or not in_backward():
        return False
    callers = itertools.islice(traceback.walk_stack(sys._getframe(1)), 6)
    return any(frame.f_code.co_name == "_make_grads" for frame, _ in callers)


def is_called_by_clipping(depth: int) -> bool:
    """Whether the frame that lies so far above the caller's is one of torch's `clip_grad` functions."""
    return sys._getframe(depth + 1).f_globals.get("__name__") == "torch.nn.utils.clip_grad"


def running_checkpoints() -> Iterator[tuple[Any, str, tuple[Any, ...]]]:
    """For each of torch's checkpoints in forward: an object, its attribute that recomputes, and the arguments.

    That function is given them last.
    """
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            given = frame.f_locals
            if frame.f_code.co_name == "forward" and "run_function" in given:
                yield given["ctx"], "run_function", given["args"]
            elif getattr(given.get("gen"), "gi_frame", None) is not None:
                yield given["gen"].gi_frame.f_locals["new_frame"], "recompute_fn", given["args"]
