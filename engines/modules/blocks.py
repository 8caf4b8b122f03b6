"""Finds the modules that sharding, recomputation and compilation treat as one piece."""

import collections
from collections.abc import Iterable

from torch import nn

from shardwise.engines import compat
from shardwise.engines.errors import ConfigError, suggest


def has_forward(module: nn.Module) -> bool:
    """Not so for a container, even one with a forward, since callers usually reach past it to its members."""
    return not compat.runs_as(module, nn.Module) and not isinstance(module, nn.ModuleList | nn.ModuleDict)


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost modules that stand beside others of their class: a transformer's layers, say.

    Bare layers, such as the Linears of an MLP, count only where there are no blocks of layers, and only in an
    `nn.Sequential` or `nn.ModuleList`.
    """
    return list(dict.fromkeys(list(_repeated(model, leaves=False)) or _repeated(model, leaves=True)))


def _repeated(parent: nn.Module, *, leaves: bool) -> Iterable[nn.Module]:
    children = [child for child in parent.children() if next(child.parameters(), None) is not None]
    counts = collections.Counter(map(type, children))
    for child in children:
        is_leaf = next(child.children(), None) is None
        if leaves:
            fits = is_leaf and isinstance(parent, nn.Sequential | nn.ModuleList)
        else:
            # A ResNet's stages are Sequentials of blocks, and the blocks are the better unit.
            is_stack = isinstance(child, nn.Sequential) and any(True for _ in _repeated(child, leaves=False))
            fits = not is_leaf and not is_stack
        if fits and counts[type(child)] > 1 and has_forward(child):
            yield child
        else:
            yield from _repeated(child, leaves=leaves)


def modules_of_classes(model: nn.Module, classes: Iterable[str | type]) -> list[nn.Module]:
    """Instances of these classes or their subclasses. A name is looked up in the model, never imported."""
    wanted = list(classes)
    names = {one.rpartition(".")[2] for one in wanted if isinstance(one, str)}
    types = tuple(one for one in wanted if isinstance(one, type))
    return [
        module
        for module in model.modules()
        if isinstance(module, types) or any(base.__name__ in names for base in type(module).__mro__)
    ]


def require_classes(models: Iterable[nn.Module], classes: Iterable[str | type], option: str) -> None:
    """Refuse classes of which the models have no instance at all: a typo would silently save no memory."""
    everything, wanted = nn.ModuleList(models), list(classes)
    if wanted and not modules_of_classes(everything, wanted):
        name = getattr(wanted[0], "__name__", wanted[0])
        present = sorted({type(module).__name__ for model in everything for module in model.modules()})
        raise ConfigError(f"Option '{option}' names {name}, but the model has none. {suggest(name, present)}")
