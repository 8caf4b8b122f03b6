"""Autograd functions of the program's own, whose `apply` torch shows to no tensor subclass.

One whose forward stays on the slices gets slices in its backward too. One whose forward mixes positions runs on whole
tensors from there on, and so does its backward, whose gradients are then cut.
"""

import dataclasses
import functools
import itertools
import sys
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from shardwise.engines import compat
from shardwise.engines.batch.axes import tensors_among
from shardwise.engines.batch.labels import Site
from shardwise.engines.context_parallel.cuts import Cut
from shardwise.engines.errors import ShardwiseError

#: In the context of a call that runs on whole tensors: by `id`, each sliced tensor and its gathered copy.
_COPIES = "_shardwise_copies"


class MixingError(ShardwiseError):
    """An autograd function cannot run on slices."""


@dataclasses.dataclass
class Call:
    """In backward it has no `args`. A forward that leaves its context to `setup_context` has none."""

    name: str
    args: Sequence[Any]
    context: Any

    @property
    def is_differentiated(self) -> bool:
        if self.context is not None:
            return bool(self.context.next_functions)
        return any(one.requires_grad for one in tensors_among(self.args))

    @property
    def is_whole(self) -> bool:
        return hasattr(self.context, _COPIES)

    def make_whole(self, gather: Callable[[Any], Any]) -> bool:
        """Returns whether that can be done. `gather` passes over what is not sliced."""
        if (context := self.context) is None:
            return False
        reference, cuts = weakref.ref(context), [getattr(one, "cut", None) for one in self.args]
        setattr(context, _COPIES, {})
        context.apply = functools.partial(_backward, reference, self.name, cuts)

        def save(*tensors: Any) -> None:
            """Whole, since a hook on saved tensors would return a slice as a plain tensor."""
            call = Call("", (), reference())
            call.context.to_save = tuple(call.gathered(one, gather) for one in tensors)

        context.save_for_backward = save
        save(*context.to_save or ())
        return True

    def gathered(self, value: Any, gather: Callable[[Any], Any]) -> Any:
        copies = getattr(self.context, _COPIES)
        if id(value) not in copies and (copy := gather(value)) is not value:
            copies[id(value)] = value, copy
        return copies.get(id(value), (value, value))[1]

    def refusal(self, what: str) -> MixingError:
        return MixingError(
            f"The autograd function {self.name} {what} ({Site.here()}), and context_parallel cannot see into its "
            "backward. Use an implementation in plain torch, or remove context_parallel."
        )


def running() -> Call | None:
    """The innermost call. A checkpoint does not count, since it runs the same code again."""
    if torch.is_grad_enabled():
        return None
    inner: list[Any] = []
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if (module := frame.f_globals.get("__name__")) == "torch.utils.checkpoint":
            break
        if module == "torch.autograd.function" and frame.f_code.co_name.startswith("apply"):
            if "self" in (given := frame.f_locals):
                return Call(given["self"].name().removesuffix("Backward"), (), given["self"])
            values = (one for outer in reversed(inner[-2:]) for one in outer.f_locals.values())
            context = next((one for one in values if isinstance(one, BackwardCFunction)), None)
            return Call(given["cls"].__name__, given["args"], context)
        inner.append(frame)
    return None


def is_autograd_asking() -> bool:
    """Torch 2.9's `autograd.backward`, in a reentrant checkpoint, compares shapes itself and asks no subclass."""
    if torch.is_grad_enabled() or not compat.in_backward():
        return False
    callers = itertools.islice(traceback.walk_stack(sys._getframe(1)), 6)
    return any(frame.f_code.co_name == "_make_grads" for frame, _ in callers)


def _backward(reference: Callable[[], Any], name: str, cuts: Sequence[Cut | None], *given: Any) -> Any:
    context = reference()
    try:
        gradients = type(context).apply(context, *given)
    finally:
        getattr(context, _COPIES).clear()
    gradients = list(gradients) if isinstance(gradients, tuple) else [gradients]
    for at, (gradient, cut) in enumerate(zip(gradients, cuts, strict=False)):
        if gradient is not None and cut is not None:
            if type(gradient) is not Tensor or gradient.shape[cut.dim] != cut.whole_size:
                raise Call(name, (), None).refusal(
                    "both mixes the positions of a sequence and returns a slice"
                )
            gradients[at] = cut.sum_and_take(gradient)
    return tuple(gradients)
