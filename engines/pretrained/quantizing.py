"""Quantizes a transformers model that has no weights yet, so that `engine.load` can fill its shards."""

import copy
import importlib.util
from typing import Any, TypeVar

from torch import nn

from shardwise.engines.errors import ConfigError, suggest
from shardwise.engines.modules import adapters, quantized

Model = TypeVar("Model", bound=nn.Module)

_KINDS: dict[str, dict[str, Any]] = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": True},
    "int8": {"load_in_8bit": True},
}


def quantize(model: Model, config: Any = "nf4") -> Model:
    """Put bitsandbytes' layers into a model on the meta device, where `from_pretrained` would put them.

    Add the adapters afterwards. `engine.load` then quantizes a folder one tensor at a time, and each rank keeps its
    share.

    Args:
        model: A transformers model that was built on the meta device. It is changed in place.
        config: A `BitsAndBytesConfig`, or the dict of one. `"nf4"` and `"fp4"` stand for 4 bits with double
            quantization that compute in the model's dtype, and `"int8"` for 8 bits.

    Returns:
        The model.

    Raises:
        ConfigError: The model has weights or adapters, is quantized already, or `config` is not for frozen layers
            of bitsandbytes.
    """
    base: Any = model
    if not adapters.is_transformers_model(base) or any(map(adapters.wrapped, model.modules())):
        raise ConfigError(
            f"quantize takes a model of transformers without adapters, not this {type(model).__name__}. "
            "Quantize first, and add the adapters to the result."
        )
    if quantized.layers(model) or not all(parameter.is_meta for parameter in model.parameters()):
        raise ConfigError(
            "The model has weights or is quantized already. Build it under torch.device('meta'), or pass "
            "quantization_config to from_pretrained."
        )
    config, dtype = as_config(config, base.dtype), base.dtype
    from transformers.quantizers import AutoHfQuantizer

    quantizer = AutoHfQuantizer.from_config(config, pre_quantized=False)
    base.config = copy.copy(base.config)  # which the caller may build another model from
    quantizer.preprocess_model(base, device_map=None, keep_in_fp32_modules=base._keep_in_fp32_modules)
    quantizer.postprocess_model(base)
    base.hf_quantizer, base.config.quantization_config = quantizer, config
    for layer in quantized.layers(model):
        for parameter in layer.parameters():
            parameter.data = parameter.data.to(dtype)
        quantized.outline(layer)
    return model


def as_config(config: Any, compute_dtype: Any) -> Any:
    """A `BitsAndBytesConfig`. One that is given by its name computes in `compute_dtype`."""
    if importlib.util.find_spec("bitsandbytes") is None:
        raise ConfigError(
            "Quantizing needs bitsandbytes, which is not installed. Run: pip install bitsandbytes"
        )
    from transformers import BitsAndBytesConfig

    if isinstance(config, str):
        if config not in _KINDS:
            raise ConfigError(f"A model cannot be quantized to {config!r}. {suggest(config, _KINDS)}")
        config = BitsAndBytesConfig(**_KINDS[config], bnb_4bit_compute_dtype=compute_dtype)
    elif isinstance(config, dict) and is_bitsandbytes(config):
        config = BitsAndBytesConfig.from_dict(config)
    is_frozen = isinstance(config, BitsAndBytesConfig) and not config.llm_int8_has_fp16_weight
    if not (is_frozen and config.is_quantizable()):
        raise ConfigError(
            f"quantize takes {', '.join(_KINDS)}, or a BitsAndBytesConfig with load_in_4bit or load_in_8bit and "
            f"without llm_int8_has_fp16_weight, not {' '.join(repr(config).split()):.80}."
        )
    return config


def is_bitsandbytes(config: Any) -> bool:
    """Of a folder's quantization_config. The oldest name no method."""
    is_named = isinstance(config, dict) and config.get("quant_method", "bitsandbytes") == "bitsandbytes"
    return is_named and bool(config.get("load_in_4bit") or config.get("load_in_8bit"))
