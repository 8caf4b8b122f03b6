"""Applies the options that change how modules run: `chunked_loss`, `compile` and `activation_checkpointing`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from shardwise.engines.batch import is_watching
from shardwise.engines.errors import ConfigError, suggest
from shardwise.engines.modules.activation_checkpoint import Recomputed
from shardwise.engines.modules.blocks import (
    count_parameters,
    has_forward,
    modules_of_classes,
    repeated_blocks,
    require_classes,
)
from shardwise.engines.modules.logits import defer_logits, output_layers
from shardwise.engines.modules.overrides import ForwardOverride
from shardwise.engines.options import Options
from shardwise.engines.parallelism import Parallelism


class Compiled(ForwardOverride):
    """Compiles inside the module's hooks, so that no collective lands in a graph."""

    compiles = True

    def __init__(self, module: nn.Module, backend: str) -> None:
        super().__init__(module)
        self._backend = backend
        self._compiled: Callable[..., Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and is_watching():
            return self.__wrapped__(*args, **kwargs)
        if self._compiled is None:
            self._compiled = torch.compile(self.__wrapped__, backend=self._backend)
        return self._compiled(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_compiled": None}  # a copy must not run the original's weights


def check_transforms(model: nn.Module, earlier: Sequence[nn.Module], options: Options) -> None:
    if isinstance(options.activation_checkpointing, list):
        require_classes([model, *earlier], options.activation_checkpointing, "activation_checkpointing")
    if options.chunked_loss and not (earlier or output_layers(model)):
        raise ConfigError(
            "chunked_loss needs a model whose output layer is a plain nn.Linear, and this one's is missing, "
            "quantized or has a forward of its own. Keep that layer plain, or remove the option."
        )
    if isinstance(options.compile, str):
        backends = torch.compiler.list_backends(exclude_tags=())
        if options.compile not in backends:
            raise ConfigError(
                f"Unknown compile backend {options.compile!r}. {suggest(options.compile, backends)}"
            )


def apply_transforms(model: nn.Module, parallelism: Parallelism) -> None:
    options = parallelism.options
    defer_logits(model, options)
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


def _blocks(model: nn.Module, splits_forward: bool) -> list[nn.Module]:
    """The repeated blocks, or else the model, or else its children if nothing calls it as a whole."""
    if blocks := repeated_blocks(model):
        return blocks
    if splits_forward:
        return [child for child in model.children() if has_forward(child) and count_parameters(child)]
    if has_forward(model):
        return [model]
    return [block for child in model.children() for block in _blocks(child, splits_forward)]
