"""Finds a model's experts, and says which rank keeps which. Pure: it reads shapes and names."""

import collections
import dataclasses
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.collectives.base import even_sizes
from shardwise.engines.errors import ConfigError
from shardwise.engines.modules import adapters
from shardwise.engines.modules.quantized import is_quantized
from shardwise.engines.options import Checked, option
from shardwise.engines.sharding.shards import is_composite


@dataclasses.dataclass(kw_only=True)
class ExpertParallelOptions(Checked):
    size: int = option(1, "The ranks that divide each layer's experts between them.", above=0)


@dataclasses.dataclass(eq=False)
class ExpertLayer:
    """One layer's experts: fused into the first dimension of a few weights, or listed as modules."""

    name: str
    #: The fused module with its adapters, or the block whose forward calls the listed experts.
    module: nn.Module
    count: int
    fused: nn.Module | None = None
    listed: list[nn.Module] = dataclasses.field(default_factory=list)
    #: With the number of its expert, or None for one that stacks all.
    parameters: dict[Tensor, int | None] = dataclasses.field(default_factory=dict)

    @property
    def inner(self) -> set[nn.Module]:
        """The modules that see the tokens of a rank's experts, and not the rank's own."""
        return {one for expert in self.listed or [self.module] for one in expert.modules()}

    def held(self, rank: int, ranks: int) -> range:
        """The experts of that rank of a group."""
        sizes = even_sizes(self.count, ranks)
        return range(sum(sizes[:rank]), sum(sizes[: rank + 1]))

    def elements(self, parameter: Tensor, rank: int, ranks: int) -> range:
        """The run of the flat parameter that belongs to that rank's experts. It may be empty."""
        held, numel = self.held(rank, ranks), parameter.numel()
        if (expert := self.parameters[parameter]) is None:
            return range(held.start * numel // self.count, held.stop * numel // self.count)
        return range(numel * (expert in held))


def find_experts(model: nn.Module) -> list[ExpertLayer]:
    """In order of definition. A scalar, or a parameter that is also used elsewhere, belongs to no expert."""
    layers: dict[nn.Module, ExpertLayer] = {}
    for layer in _find(model, "", None):
        if (known := layers.setdefault(layer.module, layer)) is not layer:  # a block with several lists
            known.listed = list(dict.fromkeys(known.listed + layer.listed))
    uses = collections.Counter(p for module in model.modules() for p in module.parameters(recurse=False))
    members = collections.Counter(p for one in layers.values() for e in one.listed for p in e.parameters())
    for layer in layers.values():
        if layer.fused is None:
            layer.count = len(layer.listed)
            found: Any = [(p, at) for at, expert in enumerate(layer.listed) for p in expert.parameters()]
        else:
            found = [(p, None) for p in layer.fused.parameters() if p.ndim > 1 and len(p) == layer.count]
        layer.parameters = {
            p: at for p, at in found if at is None or (uses[p] == members[p] == 1 and p.ndim and p.numel())
        }
    return [layer for layer in layers.values() if layer.parameters]


def choose_experts(model: nn.Module, size: int) -> list[ExpertLayer]:
    """As `find_experts`, but refuses those that `size` ranks cannot divide."""
    layers = find_experts(model) if size > 1 else []
    uses = collections.Counter(parameter for layer in layers for parameter in layer.parameters)
    for layer in layers:
        if layer.count < size:
            raise ConfigError(
                f"expert_parallel.size={size} is more than the {layer.count} experts of '{layer.name}'. "
                "Choose a smaller size."
            )
        if (fault := _fault(layer, uses)) is not None:
            raise ConfigError(
                f"expert_parallel cannot spread the experts of '{layer.name}': {fault}. Remove the option."
            )
    return layers


def require_experts(models: list[nn.Module]) -> None:
    if not any(map(find_experts, models)):
        raise ConfigError(
            f"expert_parallel finds no experts in {type(models[0]).__name__}. It takes a ModuleList or ModuleDict "
            "named `experts`, and fused experts as in transformers: weights with an expert in each row, and "
            "forward(hidden_states, top_k_index, top_k_weights). Remove the option."
        )


def adapters_around(module: Any) -> list[Any]:
    """PEFT's layers, from `module` down to the one that they adapt."""
    is_adapter = adapters.is_instance(module, "peft.tuners.tuners_utils", "BaseTunerLayer")
    return [module, *adapters_around(module.base_layer)] if is_adapter else []


def _fault(layer: ExpertLayer, uses: collections.Counter[Tensor]) -> str | None:
    for parameter in layer.parameters:
        if not parameter.is_floating_point() or is_composite(parameter) or is_quantized(parameter):
            return "their weights are quantized, or not of a floating-point type"
        if uses[parameter] > 1:
            return "another layer shares their weights"
    for module in layer.inner:
        if isinstance(module, compat.BatchNorm) or _saves_buffers(module):
            kind = type(module).__name__
            return f"their {kind} keeps buffers or statistics, which only one rank would update"
    for module in layer.fused.modules() if layer.fused is not None else ():
        tables = vars(module), compat.own_buffers(module), compat.own_parameters(module)
        entries: Any = itertools.chain(module.named_children(), *(table.items() for table in tables))
        for name, one in entries:
            is_a_table = isinstance(one, Tensor) and one.ndim and one not in uses
            if (is_a_table or isinstance(one, list | tuple | nn.ModuleList)) and len(one) == layer.count:
                return f"their '{name}' has an entry for each expert, and is no weight that could be split"
    for adapter in adapters_around(layer.module) if layer.fused is not None else ():
        if not adapters.is_instance(adapter, "peft.tuners.lora.layer", "ParamWrapper"):
            return f"of the adapters on fused experts it takes LoRA, and not {type(adapter).__name__}"
    return None


def _saves_buffers(module: nn.Module) -> bool:
    return any(name in module.state_dict() for name in compat.own_buffers(module))


def _find(module: nn.Module, name: str, block: tuple[str, nn.Module] | None) -> Iterator[ExpertLayer]:
    """`block` is the nearest module above that has a forward."""
    word, shown = name.rpartition(".")[2].lower(), compat.plain_key(name) or type(module).__name__
    base = around[-1].base_layer if (around := adapters_around(module)) else module
    if "shared" not in word and (count := _count_fused(base, word)):
        yield ExpertLayer(shown, module, count, fused=base)
        return
    if not compat.runs_as(module, nn.Module):
        block = shown, module
    below = (_find(child, f"{name}.{key}".lstrip("."), block) for key, child in module.named_children())
    found = list(itertools.chain.from_iterable(below))
    if not found and block is not None and "shared" not in word and _is_listed(module, word):
        found = [ExpertLayer(*block, 0, listed=list(module.children()))]
    yield from found


def _count_fused(module: nn.Module, word: str) -> int:
    weights = list(module.parameters(recurse=False))
    counts = {len(weight) if weight.ndim > 1 else 0 for weight in weights}
    if "expert" not in word + type(module).__name__.lower() or not any(one.ndim == 3 for one in weights):
        return 0
    return counts.pop() * (not counts and len(inspect.signature(type(module).forward).parameters) == 4)


def _is_listed(module: nn.Module, word: str) -> bool:
    members = list(module.children())
    is_named = "expert" in word or all(type(one).__name__.endswith("Expert") for one in members)
    is_callable = all(not compat.runs_as(one, nn.Module) for one in members)
    return isinstance(module, nn.ModuleList | nn.ModuleDict) and len(members) > 1 and is_named and is_callable
