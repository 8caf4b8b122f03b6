"""Hooks that run once autograd has added to a parameter's gradient: ours at once, and the user's when it is whole.

In one process such a hook sees the gradient of the whole batch. Here that exists only after the reduction.
"""

import collections
import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from shardwise.engines import compat

Hook = Callable[[Tensor], object]


def after_accumulation(parameter: Tensor, method: Any) -> RemovableHandle:
    """Call a bound `method`, for as long as its object lives: Python does not collect a cycle through a hook."""
    # Only a trainable parameter takes a hook, which then outlasts freezing.
    trainable = parameter.requires_grad
    hook = _OwnHook(_call_weakly, weakref.ref(method.__self__), method.__func__)  # quicker than a WeakMethod
    handle = parameter.requires_grad_(True).register_post_accumulate_grad_hook(hook)
    parameter.requires_grad_(trainable)
    return handle


def hold_users_hooks(parameter: Tensor, while_true: Callable[[], bool] | None) -> None:
    """Keep the user's hooks, present and future, from running while a bound method says so."""
    table = compat.accumulation_hooks(parameter)
    if not isinstance(table, _Table):
        trainable, table = parameter.requires_grad, _Table(table)
        compat.set_accumulation_hooks(parameter.requires_grad_(True), table)
        parameter.requires_grad_(trainable)
    table.is_held = None if while_true is None else weakref.WeakMethod(while_true)


def run_users_hooks(parameter: Tensor) -> None:
    table = compat.accumulation_hooks(parameter)
    for hook in list(table.values()) if isinstance(table, _Table) and table.has_had_others else ():
        if not isinstance(hook, _OwnHook):
            hook.args[1](parameter)


class _OwnHook(functools.partial[None]):
    """Is never held."""


class _Table(collections.OrderedDict[int, Any]):
    """Takes the place of torch's dict of hooks, which stays alive for the handles that refer to it."""

    is_held: Callable[[], Any] | None = None
    has_had_others = False

    def __init__(self, earlier: dict[int, Hook] | None) -> None:
        super().__init__()
        if earlier:
            self[-1] = lambda parameter: [hook(parameter) for hook in list(earlier.values())]

    def __setitem__(self, key: int, hook: Hook) -> None:
        if not isinstance(hook, _OwnHook):
            self.has_had_others, hook = True, functools.partial(_unless_held, weakref.ref(self), hook)
        super().__setitem__(key, hook)


def _unless_held(reference: Callable[[], Any], hook: Hook, parameter: Tensor) -> None:
    is_held = reference().is_held
    if is_held is None or (method := is_held()) is None or not method():
        hook(parameter)


def _call_weakly(reference: Callable[[], Any], function: Callable[..., object], parameter: Tensor) -> None:
    if (owner := reference()) is not None:
        function(owner, parameter)
