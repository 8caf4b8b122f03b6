"""Autograd functions of the program's own, whose `apply` torch shows to no tensor subclass.

One whose forward stays on the slices gets slices in its backward too. One whose forward mixes positions runs on whole
tensors from there on, and so does its backward, whose gradients are then cut.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from shardwise.engines.batch.labels import Site
from shardwise.engines.compat.frames import running_function
from shardwise.engines.context_parallel.cuts import Cut
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.sharding.proxy import tensors_among

#: In the context of a call that runs on whole tensors: by `id`, each sliced tensor and its gathered copy.
_COPIES = "_shardwise_copies"


class MixingError(ShardwiseError):
    """An autograd function cannot run on slices."""


@dataclasses.dataclass
class FunctionCall:
    """As `running_function` describes it."""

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
            call = FunctionCall("", (), reference())
            call.context.to_save = tuple(call.gathered(one, gather) for one in tensors)

        context.save_for_backward = save
        save(*context.to_save or ())
        return True

    def gathered(self, value: Any, gather: Callable[[Any], Any]) -> Any:
        copies = getattr(self.context, _COPIES)
        if id(value) not in copies and (copy := gather(value)) is not value:
            copies[id(value)] = value, copy
        return copies.get(id(value), (value, value))[1]


def refusal(name: str, what: str) -> MixingError:
    return MixingError(
        f"The autograd function {name} {what} ({Site.here()}), and context_parallel cannot see into its "
        "backward. Use an implementation in plain torch, or remove context_parallel."
    )


def running() -> FunctionCall | None:
    return None if (found := running_function()) is None else FunctionCall(*found)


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
                raise refusal(name, "both mixes the positions of a sequence and returns a slice")
            gradients[at] = cut.sum_and_take(gradient)
    return tuple(gradients)
