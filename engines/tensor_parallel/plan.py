"""Which layers are split, and how: by the user's plan, or by the one that a transformers model brings."""

import collections
import fnmatch
import inspect
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal

from torch import nn

from shardwise.engines import compat
from shardwise.engines.errors import ConfigError, ShardwiseError, suggest
from shardwise.engines.expert_parallel.plan import find_experts
from shardwise.engines.modules import adapters, quantized

Style = Literal["colwise", "rowwise", "colwise_gather"]

#: By transformers' names. A layer that stays whole needs no style here, even if its input is split.
_THEIR_STYLES: dict[str, Style | None] = {
    **dict.fromkeys(["colwise"], "colwise"),
    **dict.fromkeys(["colwise_gather_output", "colwise_rep", "embedding_colwise"], "colwise_gather"),
    **dict.fromkeys(["rowwise", "rowwise_split_input", "rowwise_rep", "embedding_rowwise"], "rowwise"),
    **dict.fromkeys(["replicate", "replicated_with_grad_allreduce"]),
}


def choose_layers(model: nn.Module, plan: Mapping[str, Style], size: int) -> dict[nn.Module, Style]:
    """Refuses a plan that does not fit. An adapter stays whole, and the layer that it wraps is split."""
    names = {module: compat.plain_key(name) for name, module in model.named_modules()}
    owners: dict[nn.Parameter, list[str]] = {}
    for module, name in names.items():
        for parameter in module.parameters(recurse=False):
            owners.setdefault(parameter, []).append(name)
    chosen: dict[nn.Module, Style] = {}
    for module, style in _planned(names, plan) if plan else _planned_by_the_model(model):
        layer, name = _inside_adapters(module), names[module]
        _require_splittable(model, name, layer)
        length = layer.weight.shape[split_dims(layer, style)["weight"]]
        users = owners[layer.weight]
        if plan and len(users) > 1:
            raise ShardwiseError(
                f"'{users[0]}' and '{users[1]}' share a weight, which splitting would untie. "
                "Leave both out of tensor_parallel.plan."
            )
        if length % size:
            finding = f"tensor_parallel.size={size} does not divide the {length} features of '{name}'"
            if plan:
                raise ConfigError(f"{finding}. Choose a size that does, or leave the layer out.")
            if len(users) == 1:
                warnings.warn(f"{finding}, which therefore stays whole.", stacklevel=1)
        elif len(users) == 1:
            chosen[layer] = style
    return chosen


def split_dims(layer: nn.Module, style: Style) -> dict[str, int]:
    """The dimension along which each of its parameters is split. A row-wise layer's bias stays whole."""
    weight = int((style == "rowwise") == isinstance(layer, nn.Linear))
    return {"weight": weight} if style == "rowwise" else {"weight": weight, "bias": 0}


def what_stays_whole(
    model: nn.Module, layers: Collection[nn.Module], *, is_own_plan: bool
) -> tuple[str, bool]:
    """In words, and whether that deserves a warning: experts do, and half of a model under its own plan."""
    split = {parameter for layer in layers for parameter in layer.parameters()}
    whole: collections.Counter[str] = collections.Counter()
    for name, parameter in model.named_parameters():
        if parameter not in split:
            whole[re.sub(r"\b\d+\b", "*", compat.plain_key(name))] += parameter.numel()
    share = whole.total() / (whole.total() + sum(parameter.numel() for parameter in split) or 1)
    has_experts = any(split.isdisjoint(layer.parameters) for layer in find_experts(model))
    largest = ", ".join(f"'{name}'" for name, _ in whole.most_common(3))
    remedy = "Use expert_parallel instead" if has_experts else "Name them in tensor_parallel.plan"
    text = f"tensor_parallel leaves {share:.0%} of the parameters whole{', the experts among them' * has_experts}."
    advice = f" {remedy}, or let engine 'fsdp' shard them over further ranks."
    is_much = has_experts or (is_own_plan and share > 0.5)
    return text + f" The largest are {largest}." * bool(whole) + advice * is_much, is_much


def _planned(names: Mapping[nn.Module, str], plan: Mapping[str, Style]) -> Iterator[tuple[nn.Module, Style]]:
    for pattern, style in plan.items():
        modules = [module for module, name in names.items() if _matches(pattern, name)]
        if not modules:
            layers = [name for module, name in names.items() if isinstance(module, nn.Linear | nn.Embedding)]
            raise ConfigError(
                f"tensor_parallel.plan: no module matches '{pattern}'. {suggest(pattern, layers[:12])}"
            )
        yield from ((module, style) for module in modules)


def _planned_by_the_model(model: nn.Module) -> Iterator[tuple[nn.Module, Style]]:
    owners = list(_owners_of_plans(model))
    if not owners:
        raise ConfigError(
            f"tensor_parallel needs a plan, such as {{'*.up': 'colwise', '*.down': 'rowwise'}}, since "
            f"{type(model).__name__} has none of its own."
        )
    for owner, plan in owners:
        if lacking := {style: pattern for pattern, style in plan.items() if style not in _THEIR_STYLES}:
            listed = ", ".join(f"'{style}' (for '{pattern}')" for style, pattern in lacking.items())
            raise ConfigError(
                f"The plan of {type(owner).__name__} uses styles that tensor_parallel lacks: {listed}. "
                "Give tensor_parallel.plan for the other layers."
            )
        for name, module in owner.named_modules():
            for pattern, theirs in plan.items():
                if (style := _THEIR_STYLES[theirs]) and _matches(pattern, compat.plain_key(name)):
                    yield module, style


def _owners_of_plans(module: nn.Module) -> Iterator[tuple[nn.Module, Mapping[str, str]]]:
    """The outermost ones, whose plans include those of the models in them. PEFT's wrappers pass lookups on."""
    if plan := inspect.getattr_static(module, "_tp_plan", None):
        yield module, plan
    else:
        for child in module.children():
            yield from _owners_of_plans(child)


def _inside_adapters(module: nn.Module) -> Any:
    while (inner := adapters.wrapped(module)) is not None:
        module = inner
    return module


def _require_splittable(model: nn.Module, name: str, layer: nn.Module) -> None:
    if not isinstance(layer, nn.Linear | nn.Embedding):
        raise ConfigError(
            f"tensor_parallel.plan: '{name}' is a {type(layer).__name__}, and only Linear and Embedding layers "
            "can be split. Name the layers inside it."
        )
    if quantized.is_layer(layer):
        raise ConfigError(
            f"tensor_parallel cannot split '{name}', which is quantized. Leave it out of tensor_parallel.plan, or "
            "let engine 'fsdp' shard it."
        )
    if "weight" not in compat.own_parameters(layer):
        raise ConfigError(
            f"tensor_parallel.plan: the weight of '{name}' is computed in forward. Leave it out."
        )
    if isinstance(model.get_submodule(name.rpartition(".")[0]), nn.MultiheadAttention):
        raise ConfigError(f"tensor_parallel.plan: MultiheadAttention never calls '{name}'. Leave it out.")


def _matches(pattern: str, name: str) -> bool:
    """Part by part, from the end, so that `mlp.up` finds that layer in every block."""
    wanted, parts = pattern.split("."), name.split(".")
    return len(wanted) <= len(parts) and all(map(fnmatch.fnmatchcase, parts[-len(wanted) :], wanted))
