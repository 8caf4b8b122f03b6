"""Recomputes a module's activations in backward instead of keeping them."""

import contextlib
import itertools
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardwise.engines import compat
from shardwise.engines.modules.batches import tensors_in
from shardwise.engines.modules.overrides import ForwardOverride
from shardwise.engines.ranks import randomness
from shardwise.engines.sharding.shards import is_dtensor

#: XLA replays its own, inside its graph.
_NO_GENERATOR = ("cpu", "meta", "xla")
# Larger buffers are masks and tables, whose copies would cost the memory that recomputation saves.
_LARGEST_STATISTIC = 2**17


class Recomputed(ForwardOverride):
    """Non-reentrant, and in training only."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not (self.module.training and torch.is_grad_enabled()):
            return self.__wrapped__(*args, **kwargs)
        return recompute_on(None, self.module, self.__wrapped__, *args, **kwargs)


def recompute_on(
    device: torch.device | None, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Call `forward`, which runs `module`, keeping its inputs only. Without a `device`, those two must tell it."""
    keywords = {key: _without_cache(value) for key, value in kwargs.items()}

    def run(*inputs: Any) -> Any:
        return forward(*inputs[: len(args)], **dict(zip(keywords, inputs[len(args) :], strict=True)))

    inputs = [*map(_without_cache, args), *keywords.values()]
    if torch.compiler.is_compiling():
        return checkpoint(run, *inputs, use_reentrant=False)
    replay = _Replay(module, device or _device_of(module, inputs))

    def contexts() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
        return contextlib.nullcontext(), replay

    return checkpoint_plainly(
        checkpoint, run, *inputs, use_reentrant=False, preserve_rng_state=False, context_fn=contexts
    )


def checkpoint_plainly(checkpoint: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Hooks on saved tensors return plain ones. So an argument that has `as_saved` says how to restore its class."""
    saved = [one.as_saved() if hasattr(type(one), "as_saved") else (one, None) for one in args]
    restores = [restore for _, restore in saved]

    def run(*inputs: Any, **keywords: Any) -> Any:
        pairs = zip(inputs, restores, strict=True)
        return function(*(one if restore is None else restore(one) for one, restore in pairs), **keywords)

    return checkpoint(run, *(one for one, _ in saved), **kwargs)


def _device_of(module: nn.Module, inputs: Any) -> torch.device:
    tensors = itertools.chain(tensors_in(inputs), itertools.islice(module.parameters(), 1))
    return next((one.device for one in tensors if one.device.type not in _NO_GENERATOR), torch.device("cpu"))


class _Replay:
    """Runs the second forward on what the first found: random numbers, modes, parameters and buffers.

    torch would replay only its own generators, and a device's only if it finds a tensor among the arguments.
    `functional_call` has put the parameters back by then, and BatchNorm would count the batch twice.
    """

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self._device, self._randomness = device, randomness.capture(device)
        self._modes, modules = compat.function_modes(), list(module.modules())
        self._settings = [(vars(inner), "training", inner.training) for inner in modules]
        self._settings += [
            (table, *entry) for table in map(compat.own_parameters, modules) for entry in table.items()
        ]
        self._buffers = [
            (table, name, buffer.clone() if buffer.numel() <= _LARGEST_STATISTIC else buffer)
            for table in map(compat.own_buffers, modules)
            for name, buffer in table.items()
            if buffer is not None
        ]

    def __enter__(self) -> None:
        self._undo = contextlib.ExitStack()
        self._undo.enter_context(randomness.replaying(self._randomness, self._device))
        self._undo.callback(compat.set_function_modes, compat.function_modes())
        changed = [(table, name, old) for table, name, old in self._settings if _differs(old, table[name])]
        changed += [(table, name, old.clone()) for table, name, old in self._buffers]
        for table, name, value in changed:
            self._undo.callback(table.__setitem__, name, table[name])
            table[name] = value
        compat.set_function_modes(self._modes)

    def __exit__(self, *exception: object) -> None:
        self._undo.close()


def _differs(old: Any, live: Any) -> bool:
    """Not by what `fsdp` does, which puts a whole parameter and its shard in each other's place."""
    return (
        old is not live and not is_dtensor(old) and not (is_dtensor(live) and isinstance(old, nn.Parameter))
    )


def _without_cache(value: Any) -> Any:
    """Transformers hands each block a key-value cache even in training, and a second forward would extend it."""
    is_cache = any(
        base.__name__ == "Cache" and "transformers" in base.__module__ for base in type(value).__mro__
    )
    return None if is_cache else value
