"""Hooks, for code that runs a module's forward in pieces, or puts one tensor in the place of another."""

import operator
from collections.abc import Callable
from typing import Any

from torch import nn

from shardwise.engines.compat import trainable

#: The live table of `register_hook`, which the hooks' handles refer to.
gradient_hooks: Callable[[Any], dict[int, Any] | None] = operator.attrgetter("_backward_hooks")


def share_hooks(source: Any, target: Any) -> None:
    """Give `target` the tables of `source`, so that the handles go on working."""
    for table in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if getattr(source, table) is not None:
            with trainable(target):
                setattr(target, table, getattr(source, table))


def hook_ids(module: nn.Module) -> tuple[int, ...]:
    """Of its forward hooks and pre-hooks."""
    return (*module._forward_pre_hooks, *module._forward_hooks)


def settle_order(module: nn.Module) -> None:
    """After a hook was prepended. The compiler of torch 2.9 guards hooks by the order in which they were added."""
    for table in (module._forward_pre_hooks, module._forward_hooks):
        if len(table) > 1:
            table.update([(key, table.pop(key)) for key in list(table)])


def has_pre_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks)


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks)


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def run_pre_hooks(module: nn.Module, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments that forward gets."""
    args, kwargs = tuple(args), dict(kwargs)
    for key, hook in list(module._forward_pre_hooks.items()):
        if key in module._forward_pre_hooks_with_kwargs:
            args, kwargs = hook(module, args, kwargs) or (args, kwargs)
        elif (result := hook(module, args)) is not None:
            args = result if isinstance(result, tuple) else (result,)
    return args, kwargs


def run_forward_hooks(module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
    """The output that the caller gets."""
    for key, hook in list(module._forward_hooks.items()):
        keywords = [dict(kwargs)] * (key in module._forward_hooks_with_kwargs)
        if (result := hook(module, tuple(args), *keywords, output)) is not None:
            output = result
    return output
