"""Applies the options that change how modules run: `sync_bn`, `activation_checkpointing` and `compile`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from shardwise.engines import compat
from shardwise.engines.errors import ConfigError, suggest
from shardwise.engines.modules.activation_checkpoint import Recomputed
from shardwise.engines.modules.blocks import (
    count_parameters,
    has_forward,
    modules_of_classes,
    repeated_blocks,
    require_classes,
)
from shardwise.engines.modules.overrides import ForwardOverride
from shardwise.engines.modules.sync_batchnorm import Synchronised, refuse_custom_batchnorm
from shardwise.engines.options import Options
from shardwise.engines.parallelism import Parallelism


class Compiled(ForwardOverride):
    """Compiles inside the module's hooks, so that no collective lands in a graph."""

    def __init__(self, module: nn.Module, backend: str) -> None:
        super().__init__(module)
        self._backend = backend
        self._compiled: Callable[..., Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._compiled is None:
            self._compiled = torch.compile(self.__wrapped__, backend=self._backend)
        return self._compiled(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_compiled": None}  # a copy must not run the original's weights


def check_transforms(model: nn.Module, earlier: Sequence[nn.Module], options: Options) -> None:
    if isinstance(options.activation_checkpointing, list):
        require_classes([model, *earlier], options.activation_checkpointing, "activation_checkpointing")
    if isinstance(options.compile, str):
        backends = torch.compiler.list_backends(exclude_tags=())
        if options.compile not in backends:
            raise ConfigError(
                f"Unknown compile backend {options.compile!r}. {suggest(options.compile, backends)}"
            )
    for name, module in _synchronised(model, options):
        refuse_custom_batchnorm(name, module)


def apply_transforms(model: nn.Module, parallelism: Parallelism, counted: Callable[[], bool]) -> None:
    options = parallelism.options
    if norms := _synchronised(model, options):
        # A lane of its own, because its collectives fall between those of the buckets.
        replicas = parallelism.world.collectives(parallelism.replica_groups(), lane="sync_bn")
        for _, module in norms:
            # A function, which a copy of the model shares, where a bound method would copy the engine.
            Synchronised(module, replicas, counted, lambda: parallelism.before_own_collective())
    if options.compile:
        for module in _blocks(model, parallelism.splits_forward):
            Compiled(module, "inductor" if options.compile is True else options.compile)
    if parallelism.device.type != "xla":  # which must recompute inside its graph
        for module in recomputed_modules(model, options, splits_forward=parallelism.splits_forward):
            Recomputed(module)


def recomputed_modules(model: nn.Module, options: Options, *, splits_forward: bool) -> list[nn.Module]:
    if not (chosen := options.activation_checkpointing):
        return []
    return _blocks(model, splits_forward) if chosen is True else list(modules_of_classes(model, chosen))


def _synchronised(model: nn.Module, options: Options) -> list[tuple[str, nn.Module]]:
    wanted = compat.BatchNorm if options.sync_bn else nn.SyncBatchNorm
    return [(name, module) for name, module in model.named_modules() if isinstance(module, wanted)]


def _blocks(model: nn.Module, splits_forward: bool) -> list[nn.Module]:
    """The repeated blocks, or else the model, or else its children if nothing calls it as a whole."""
    if blocks := repeated_blocks(model):
        return blocks
    if splits_forward:
        return [child for child in model.children() if has_forward(child) and count_parameters(child)]
    if has_forward(model):
        return [model]
    return [block for child in model.children() for block in _blocks(child, splits_forward)]
