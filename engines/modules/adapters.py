"""Tells PEFT's adapters from the model that they wrap, and starts those that were built on the meta device.

Nobody holds an adapter before PEFT is imported, so nothing here imports it.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise.engines.errors import ShardwiseError
from shardwise.engines.modules.quantized import is_quantized


class Derived(NamedTuple):
    """A tensor of a new adapter that PEFT computes from a weight of the base model."""

    target: Tensor
    source: Tensor
    compute: Callable[[Tensor], Tensor]


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` for a class of a library that may not be imported, or even installed."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_peft_model(module: object) -> bool:
    return is_instance(module, "peft", "PeftModel") or is_instance(module, "peft", "PeftMixedModel")


def is_transformers_model(module: object) -> bool:
    return is_instance(module, "transformers.modeling_utils", "PreTrainedModel")


def wrapped(module: Any) -> nn.Module | None:
    """The module in whose place PEFT has put this one."""
    if is_peft_model(module):
        return module.get_base_model() if hasattr(type(module), "get_base_model") else module.base_model.model
    if is_instance(module, "peft.tuners.tuners_utils", "BaseTuner"):
        return module.model
    if _is_adapter_layer(module):
        return module.base_layer
    if is_instance(module, "peft.utils.other", "AuxiliaryTrainingWrapper"):
        return module.original_module
    return None


def base_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """`named_modules` of the model as it was before PEFT wrapped it, with every path to a shared module."""
    while (inner := wrapped(module)) is not None:
        module = inner
    yield path, module
    for name, child in vars(module)["_modules"].items():
        if child is not None:
            yield from base_modules(child, f"{path}.{name}".lstrip("."))


@contextlib.contextmanager
def hidden(model: nn.Module) -> Iterator[None]:
    """Inside, the modules below `model` are those of the base model."""
    tables = [vars(module)["_modules"] for _, module in base_modules(model)]
    places = [
        (table, name, child)
        for table in tables
        for name, child in table.items()
        if wrapped(child) is not None
    ]
    for table, name, child in places:
        table[name] = next(base_modules(child))[1]
    try:
        yield
    finally:
        for table, name, child in places:
            table[name] = child


def derived_tensors(module: Any) -> Iterator[Derived]:
    """Those of this one module, which make it start as the module that it wraps."""
    if is_instance(module, "peft.utils.other", "ModulesToSaveWrapper"):
        originals = module.original_module.state_dict(keep_vars=True)
        for copy in module.modules_to_save.values():
            for name, tensor in copy.state_dict(keep_vars=True).items():
                if name in originals and originals[name].shape == tensor.shape:
                    yield Derived(tensor, originals[name], Tensor.detach)
    elif is_instance(module, "peft.tuners.lora", "LoraLayer"):
        for dora in module.lora_magnitude_vector.values():
            norm = functools.partial(dora.get_weight_norm, lora_weight=0.0, scaling=0.0)
            yield Derived(dora.weight, module.get_base_layer().weight, norm)
    elif _trains_tokens(module) and not module.tied_adapter:
        for name, tokens in module.token_indices.items():
            for table in (module.trainable_tokens_delta, module.trainable_tokens_original):
                yield Derived(table[name], module.get_base_layer().weight, functools.partial(_rows, tokens))


def initialise_adapter(module: Any, configs: dict[str, Any], is_new: Callable[[Tensor], bool]) -> None:
    """Give the new tensors of one module the values that PEFT would have. Its children have theirs."""
    if _is_adapter_layer(module) and not _trains_tokens(module):
        for name, config in configs.items():
            if any(is_new(p) for key, p in module.named_parameters() if name in key.split(".")[1:2]):
                _initialise_layer(module, name, config)
    elif is_peft_model(module) and hasattr(module, "prompt_encoder"):
        for name, encoder in module.prompt_encoder.items():
            if any(map(is_new, encoder.parameters())):
                _initialise_layer(encoder, name, module.peft_config[name])
    for target, source, compute in derived_tensors(module):
        if is_new(target) and not (source.is_meta or target.is_meta or is_quantized(source)):
            target.copy_(compute(source))


def _initialise_layer(layer: Any, name: str, config: Any) -> None:
    method = config.peft_type.value
    if method == "LORA" and config.init_lora_weights in (True, False, "gaussian"):
        layer.reset_lora_parameters(name, config.init_lora_weights)
    elif method == "IA3" and config.init_ia3_weights:
        layer.reset_ia3_parameters(name)
    else:
        detail = f" with init_lora_weights={config.init_lora_weights!r}" if method == "LORA" else ""
        raise ShardwiseError(
            f"The {method} adapter '{name}'{detail} was built on the meta device, where only LoRA, DoRA and "
            "IA3 with their usual initial values can start. Add it to a model from from_pretrained."
        )


def _is_adapter_layer(module: object) -> bool:
    return is_instance(module, "peft.tuners.tuners_utils", "BaseTunerLayer")


def _trains_tokens(module: object) -> bool:
    return is_instance(module, "peft.tuners.trainable_tokens", "TrainableTokensLayer")


def _rows(tokens: list[int], weight: Tensor) -> Tensor:
    return weight[torch.tensor(tokens, device=weight.device)]
