"""Recomputes a module's activations in backward instead of keeping them."""

import contextlib
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardwise.engines import compat
from shardwise.engines.modules.overrides import ForwardOverride


class Recomputed(ForwardOverride):
    """Non-reentrant, and in training only."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not (self.module.training and torch.is_grad_enabled()):
            return self.__wrapped__(*args, **kwargs)
        return recompute(self.module, self.__wrapped__, *args, **kwargs)


def recompute(module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `forward`, which runs `module`, keeping its inputs only."""
    keywords = {key: _without_cache(value) for key, value in kwargs.items()}

    def run(*inputs: Any) -> Any:
        return forward(*inputs[: len(args)], **dict(zip(keywords, inputs[len(args) :], strict=True)))

    inputs = [*map(_without_cache, args), *keywords.values()]
    owners = [inner for inner in module.modules() if compat.own_buffers(inner)]
    if not owners or torch.compiler.is_compiling():
        return checkpoint(run, *inputs, use_reentrant=False)
    replay = _BufferReplay(owners)

    def contexts() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
        return contextlib.nullcontext(), replay

    return checkpoint(run, *inputs, use_reentrant=False, context_fn=contexts)


class _BufferReplay:
    """Runs the second forward on copies of the buffers as the first found them.

    Otherwise BatchNorm would count the batch twice, and spectral norm would compute other weights.
    """

    def __init__(self, owners: list[nn.Module]) -> None:
        self._before = [
            (table, name, buffer.clone() if buffer.numel() <= _LARGEST_STATISTIC else buffer)
            for table in map(compat.own_buffers, owners)
            for name, buffer in table.items()
            if buffer is not None
        ]

    def __enter__(self) -> None:
        self._live = [table[name] for table, name, _ in self._before]
        for table, name, buffer in self._before:
            table[name] = buffer.clone()

    def __exit__(self, *exception: object) -> None:
        for (table, name, _), buffer in zip(self._before, self._live, strict=True):
            table[name] = buffer


# Larger buffers are masks and tables, whose copies would cost the memory that recomputation saves.
_LARGEST_STATISTIC = 2**17


def _without_cache(value: Any) -> Any:
    """Transformers hands each block a key-value cache even in training, and a second forward would extend it."""
    is_cache = any(
        base.__name__ == "Cache" and "transformers" in base.__module__ for base in type(value).__mro__
    )
    return None if is_cache else value
