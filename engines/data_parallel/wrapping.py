"""Chooses the units of a model, and the unit that each parameter belongs to."""

import collections
import dataclasses
from collections.abc import Iterator

import torch
from torch import nn

from shardwise.engines import compat
from shardwise.engines.data_parallel.options import FullyShardedOptions, WrapOptions, expert_size
from shardwise.engines.expert_parallel.plan import choose_experts
from shardwise.engines.modules import quantized
from shardwise.engines.modules.blocks import (
    count_parameters,
    has_forward,
    modules_of_classes,
    repeated_blocks,
)
from shardwise.engines.modules.masters import stay_wide

# Where ranks may differ, each unit costs messages, and a small one costs little memory in the enclosing unit.
_SMALLEST_OPTIONAL_UNIT = 1_000_000


@dataclasses.dataclass
class UnitPlan:
    name: str
    module: nn.Module
    #: No other unit encloses it.
    is_root: bool
    parameters: list[nn.Parameter] = dataclasses.field(default_factory=list)


def choose_units(model: nn.Module, options: WrapOptions) -> list[nn.Module]:
    if options.min_num_params is not None:
        chosen: list[nn.Module] = []
        _choose_by_size(model, options.min_num_params, chosen)
    elif callable(options.wrap):
        chosen = list(filter(options.wrap, model.modules()))
    elif options.wrap is not None:
        chosen = modules_of_classes(model, options.wrap)
    else:
        smallest = _SMALLEST_OPTIONAL_UNIT if options.find_unused_parameters else 0
        chosen = [block for block in repeated_blocks(model) if count_parameters(block) >= smallest]
    return list(filter(has_forward, chosen))


def plan_units(model: nn.Module, options: FullyShardedOptions) -> dict[nn.Module, UnitPlan]:
    """A parameter goes to the innermost unit that encloses all its uses, so ties hold.

    One that has no rows to shard, or that scripted code reads, is in no unit, and stays whole on every rank. Experts
    that are spread have units of their own.
    """
    layers = choose_experts(model, expert_size(options))
    scripted = {module for module in model.modules() if isinstance(module, torch.jit.ScriptModule)}
    left_out = scripted.union(*(layer.inner for layer in layers))
    roots = _separate(list(dict.fromkeys(_roots(model))))
    roots = [root for root in roots if root not in left_out]
    names = {module: name or type(module).__name__ for name, module in model.named_modules()}
    plans = {root: UnitPlan(names[root], root, is_root=True) for root in roots}
    below_roots = {module for root in roots for module in root.modules()}
    for module in choose_units(model, options):
        if module in below_roots and module not in left_out:
            plans.setdefault(module, UnitPlan(names[module], module, is_root=False))

    enclosing: dict[nn.Parameter, list[nn.Module]] = {}
    wide = stay_wide(model) if options.master_weights else set()

    def visit(module: nn.Module, units: list[nn.Module]) -> None:
        units = [*units, module] if module in plans else units
        # BatchNorm refuses 16-bit weights beside its fp32 statistics.
        is_wide = options.param_dtype and isinstance(module, compat.BatchNorm)
        for parameter in (*module.parameters(recurse=False), *quantized.scales_in(module)):
            usable = [] if is_wide or parameter in wide or module in scripted else units
            enclosing[parameter] = [unit for unit in enclosing.get(parameter, usable) if unit in usable]
        for child in module.children():
            visit(child, units)

    visit(model, [])
    enclosing |= {parameter: [] for layer in layers for parameter in layer.parameters}  # type: ignore[misc]
    for parameter, units in enclosing.items():
        is_float = parameter.is_floating_point() and not quantized.is_quantized(parameter)
        if units and parameter.ndim and parameter.numel() and is_float:
            plans[units[-1]].parameters.append(parameter)
    for plan in plans.values():
        sizes: collections.Counter[object] = collections.Counter()
        for parameter in plan.parameters:
            sizes[options.shown_dtype(parameter.dtype)] += parameter.nbytes
        commonest = max(sizes, key=sizes.__getitem__, default=None)
        plan.parameters = [p for p in plan.parameters if options.shown_dtype(p.dtype) == commonest]
    for parameter, units in enclosing.items():
        if units and quantized.is_quantized(parameter):
            plans[units[-1]].parameters.append(parameter)
    return {module: plan for module, plan in plans.items() if plan.parameters or plan.is_root}


def _roots(module: nn.Module) -> Iterator[nn.Module]:
    """The modules whose forward is likely to be called from outside.

    A container has none, and a wrapper around one child, as a LightningModule often is, may never run its own.
    """
    holders = [child for child in module.children() if next(child.parameters(), None) is not None]
    has_own = next(module.parameters(recurse=False), None) is not None
    if not has_forward(module) or (len(holders) == 1 and not has_own):
        for child in holders:
            yield from _roots(child)
    elif holders or has_own:
        yield module


def _separate(roots: list[nn.Module]) -> list[nn.Module]:
    """Without those that another one contains."""
    inner = {module for root in roots for module in root.modules() if module is not root}
    return [root for root in roots if root not in inner]


def _choose_by_size(module: nn.Module, smallest: int, chosen: list[nn.Module]) -> int:
    """Returns the parameters in `module` that are in no unit."""
    if isinstance(module, nn.MultiheadAttention):  # uses its child's weights without calling it
        loose = count_parameters(module)
    else:
        loose = sum(parameter.numel() for parameter in module.parameters(recurse=False))
        loose += sum(_choose_by_size(child, smallest, chosen) for child in module.children())
    if loose >= smallest and has_forward(module):
        chosen.append(module)
        return 0
    return loose
