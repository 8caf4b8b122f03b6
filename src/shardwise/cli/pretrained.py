"""A Hugging Face model as a run's start, LoRA on top of it, and the folder that the run ends with."""

import contextlib
import copy
import functools
import importlib
import inspect
import itertools
import json
import os
import re
import shutil
import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from shardwise.cli.targets import Block, as_annotated, locate
from shardwise.configs.reader import read_json
from shardwise.configs.spelling import canonical_value
from shardwise.engines import Engine
from shardwise.engines.errors import ConfigError, suggest
from shardwise.engines.modules import quantized
from shardwise.engines.modules.adapters import is_peft_model, is_transformers_model
from shardwise.engines.options import DtypeName
from shardwise.engines.precision import DTYPES
from shardwise.engines.pretrained import quantizing

#: What a tokenizer or a processor is read from.
_COMPANIONS = (
    *("tokenizer*", "*.model", "vocab*", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.*", "*processor_config.json", "normalizer.json", "additional_chat_templates/*"),
    *("*.tiktoken", "tekken.json", "*.spm", "*.codes", "*_vocab.json", "dict.txt"),
)
#: PEFT's names for what a class does, by the end of the class's name.
_TASKS = {
    "ForCausalLM": "CAUSAL_LM",
    "LMHeadModel": "CAUSAL_LM",
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "ForQuestionAnswering": "QUESTION_ANS",
}


def library(name: str, needed_by: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        package = "peft" if name == "peft" else "'shardwise[transformers]'"
        raise ConfigError(
            f"{needed_by} needs {name}, which is not installed. Run: pip install {package}"
        ) from None


@functools.cache
def _download(name: str, patterns: tuple[str, ...]) -> Path:
    hub = library("huggingface_hub", "A hub name")
    if "RANK" in os.environ:  # every rank would draw its own
        hub.utils.disable_progress_bars()
    try:
        # A star matches slashes too, and other folders hold the model again in other formats.
        others = [] if all("/" in pattern for pattern in patterns) else ["*/*"]
        return Path(hub.snapshot_download(name, allow_patterns=list(patterns), ignore_patterns=others))
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"pretrained: {name} is no folder here, and no model on the hub: {cause}"
        ) from error


def folder_of(name: str, *, weights: bool = True) -> Path:
    """The folder itself, or the hub's model in the cache."""
    if os.path.isdir(path := Path(name).expanduser()):
        return path
    if os.path.exists(path) or path.is_absolute() or name.startswith(".") or os.path.isdir(path.parts[0]):
        raise ConfigError(
            f"pretrained: {name} is no folder. Name one that save_pretrained wrote, or a hub model."
        )
    if not weights:
        return _download(name, ("config.json",))
    folder = _download(name, ("*.json", "*.safetensors", *_COMPANIONS))
    own = (
        read_json(folder / "config.json").get("transformers_weights")
        if (folder / "config.json").is_file()
        else None
    )
    _download(
        name,
        tuple(pattern for pattern in (*_COMPANIONS, f"{os.path.dirname(own or '')}/*") if "/" in pattern),
    )
    return folder if own or any(folder.glob("*.safetensors")) else _download(name, ("pytorch_model*.bin",))


def build(
    name: str, changes: Block, *, outline: bool, quantize: str | None = None, precision: str = "fp32"
) -> nn.Module:
    """`changes` are to the model's config, except `_target_`, which is another class, and `dtype`.

    Layers that `quantize` makes compute in `precision`. A folder that is quantized already stays as it is.
    """
    transformers, changes = library("transformers", "`pretrained`"), dict(changes)
    dtype = canonical_value(changes.pop("dtype", "fp32"), DtypeName)
    if dtype not in DTYPES:
        raise ConfigError(f"model.dtype cannot be {dtype!r}. {suggest(dtype, DTYPES)}")
    maker = locate("model", changes) if "_target_" in changes else None
    changes.pop("_target_", None)
    path = Path(name).expanduser()
    folder = path.parent if outline and os.path.isfile(path) else folder_of(name, weights=not outline)
    config = read_config(path if os.path.isfile(path) else folder / "config.json", changes)
    stored = getattr(config, "quantization_config", None)
    if stored and quantize:
        raise ConfigError(f"quantize: {name} is quantized already. Set quantize=null, or name the original.")
    settings = (stored or quantize) and quantizing.as_config(stored or quantize, DTYPES[precision])
    with torch.device("meta"):
        model = from_config(config, maker, DTYPES[dtype])
    if not outline:
        transformers.utils.logging.disable_progress_bar()
        more = {"quantization_config": settings} if quantize else {}
        more |= {"device_map": "cpu"} if settings else {}
        model = type(model).from_pretrained(folder, config=model.config, dtype=DTYPES[dtype], **more)
    elif settings:
        quantizing.quantize(model, settings)
    model.name_or_path = model.config.name_or_path = os.path.abspath(folder) if os.path.isdir(name) else name
    return model


def read_config(path: Path, changes: Block) -> Any:
    transformers = library("transformers", "A Hugging Face folder")
    values = read_json(path)
    if values.get("model_type") not in transformers.CONFIG_MAPPING:
        raise ConfigError(
            f"{path}: this version of transformers has no model_type {values.get('model_type')!r}, and code "
            "that comes with a model is not run."
        )
    if (method := values.get("quantization_config")) and not quantizing.is_bitsandbytes(method):
        raise ConfigError(f"{path}: the model is quantized, and not by bitsandbytes. Use the original.")
    try:
        with tempfile.TemporaryDirectory() as folder:  # transformers reads no byte order mark
            Path(folder, "config.json").write_text(json.dumps(values))
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the library checks fields with errors of several packages
        raise ConfigError(f"{path}: {' '.join(str(error).split())}") from error
    for key, value in changes.items():
        if key != "attn_implementation" and not hasattr(config, key):
            raise ConfigError(
                f"Unknown key 'model.{key}' for {type(config).__name__}. {suggest(key, config.to_dict())}"
            )
        setattr(config, f"_{key}" if key == "attn_implementation" else key, value)
    if hasattr(config, "use_cache"):  # recomputation would add to the cache a second time
        config.use_cache = False
    return config


def from_config(config: Any, maker: Any, dtype: torch.dtype) -> Any:
    """Of the class `maker`, or else the one that the config was saved from."""
    transformers = library("transformers", "A Hugging Face folder")
    if maker is None:
        # AutoConfig may take a model for another than it was saved as, such as a Mistral for a Ministral.
        family, names = type(config).__name__.removesuffix("Config"), config.architectures or ()
        names = [*names, *(re.sub(r"^.*?(?=For[A-Z]|Model$)", family, name) for name in names)]
        classes = [one for name in names if (one := getattr(transformers, name, None))]
        saved = sorted(classes, key=lambda one: getattr(one, "config_class", None) is not type(config))
        kinds = "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM"
        usual = (getattr(transformers, f"MODEL_FOR_{kind}_MAPPING").get(type(config), None) for kind in kinds)
        maker = next(filter(None, itertools.chain(saved, usual)), transformers.AutoModel)
    if not hasattr(maker, "from_pretrained"):
        raise ConfigError(
            "With `pretrained`, model._target_ must be a class of transformers, such as "
            "transformers.AutoModelForSequenceClassification. Or leave it out."
        )
    config.dtype = dtype
    return (
        maker.from_config(config, dtype=dtype) if hasattr(maker, "from_config") else maker(config).to(dtype)
    )


def with_lora(model: nn.Module, arguments: Block) -> nn.Module:
    peft = library("peft", "`lora`")
    known = inspect.signature(peft.LoraConfig).parameters
    for key in arguments:
        if key not in known:
            raise ConfigError(f"Unknown key 'lora.{key}'. {suggest(key, known)}")
    arguments = {key: as_annotated(f"lora.{key}", value, known[key]) for key, value in arguments.items()}
    tasks = (task for end, task in _TASKS.items() if type(model).__name__.endswith(end))
    defaults = {"task_type": next(tasks, None)} if is_transformers_model(model) else {}
    # DoRA copies a quantized layer, which bitsandbytes does on the default device.
    is_outline = any(layer.weight.is_meta for layer in quantized.layers(model))
    try:
        with torch.device("meta") if is_outline else contextlib.nullcontext():
            return peft.get_peft_model(model, peft.LoraConfig(**(defaults | arguments)))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"lora: {error}") from error


def merged(engine: Engine, model: Any, lora: Block) -> nn.Module:
    """A prepared model, with its adapters added into its weights. Those are dequantized first, as rounding the sum
    to codes again would lose much of what was learnt.
    """
    engine.release(model)
    if quantized.layers(model):
        base, state = model.get_base_model(), quantized.dense_state_dict(model)
        vars(config := copy.copy(base.config)).pop("quantization_config")
        with torch.device("meta"):
            dense = from_config(config, type(base), config.dtype)
        engine.prepare(model := with_lora(dense, lora)).load_state_dict(state)
        engine.release(model)
    return engine.prepare(model.merge_and_unload())


def fill(model: nn.Module, weights: dict[str, Any]) -> None:
    """Give a plain model a run's `full_state_dict`. A quantized one has the same scales already, and takes none."""
    is_dense = not quantized.layers(model)
    model.load_state_dict(weights, assign=is_dense, strict=is_dense)


def count_parameters(model: nn.Module) -> int:
    """A byte of codes may hold two."""
    shapes = {layer.weight: quantized.dense_shape(layer) for layer in quantized.layers(model)}
    return sum(shapes.get(parameter, parameter.shape).numel() for parameter in model.parameters())


def require_exportable(model: nn.Module) -> None:
    if not (is_transformers_model(model) or is_peft_model(model)):
        raise ConfigError(
            f"from_pretrained reads only the models of transformers and PEFT, not a {type(model).__name__}. "
            "Write its weights with `shardwise export RUN model.safetensors`."
        )


def export(engine: Engine, model: Any, folder: Path, start: str | None, dtype: Any = None) -> None:
    """All ranks must call. The tokenizer's files come along from the folder or hub name `start`."""
    from shardwise.plugins.transformers import save_pretrained

    def copy_companions(draft: Path) -> None:
        source = folder_of(start) if start else draft
        for path in (one for pattern in _COMPANIONS if start for one in source.glob(pattern)):
            if path.is_file():
                (target := draft / path.relative_to(source)).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, target)

    if start is not None and hasattr(model.config, "use_cache"):
        model.config.use_cache = True
    save_pretrained(engine, model, folder, dtype=dtype, also=copy_companions)
