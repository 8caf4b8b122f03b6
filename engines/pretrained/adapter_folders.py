"""PEFT's own folders. PEFT names the tensors, and the engine moves their values."""

import contextlib
import re
import warnings
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.errors import CheckpointError
from shardwise.engines.modules import quantized
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.pretrained.conversion import renaming
from shardwise.engines.pretrained.filling import Filling, base_state
from shardwise.engines.pretrained.weight_files import ADAPTER_FILES, WeightFiles, find, read_json

CONFIG = "adapter_config.json"

# Settings that do not change what equal tensors compute, or that show in the keys and shapes. All others must agree.
_FREE = re.compile(
    r"init|dropout|target_|modules|layers_|name_or_path|tokenizer|revision|inference_mode|task_type|auto_mapping"
    r"|version|(loftq|eva|corda|lora_ga|runtime)_config|megatron|^bias$|fan_in|ensure_|^r$|rank_pattern"
)


def adapter_configs(model: nn.Module) -> dict[str, Any]:
    """By the adapters' names. Empty for a model that has none."""
    return dict(getattr(model, "peft_config", None) or {})


def holds_adapters(folder: Path) -> bool:
    """PEFT puts the adapter called 'default' at the top, and each other in a folder of its name."""
    return (folder / CONFIG).is_file() or (
        (folder / "README.md").is_file()
        and not (folder / "config.json").exists()
        and any(folder.glob(f"*/{CONFIG}"))
    )


def plan_adapters(folder: Path, model: Any, parallelism: Parallelism) -> list[Filling]:
    names = list(adapter_configs(model))
    if not names:
        raise CheckpointError(
            "It holds a PEFT adapter, and the model has none. Before prepare, add one: "
            "get_peft_model(model, PeftConfig.from_pretrained(folder))."
        )
    places = {name: folder / name for name in names if (folder / name / CONFIG).is_file()}
    if (folder / CONFIG).is_file():
        left = ["default"] if "default" in names else [name for name in names if name not in places]
        if len(left) != 1:
            raise CheckpointError(f"Its adapter could be for any of {names}. Name the model's 'default'.")
        places[left[0]] = folder
    if not places:
        raise CheckpointError(f"It has a folder for none of the model's adapters, {names}.")
    return [_plan_adapter(place, model, name, parallelism) for name, place in places.items()]


def own_keys(model: Any, keys: Container[str]) -> list[str]:
    """Those that the adapters have added to the model's state_dict."""
    inside = tuple(f"{path}." for path in quantized.layers(model).values())
    return [key for key in _added_state(model) if key in keys and not key.startswith(inside)]


def borrowed_keys(model: Any, state: dict[str, Tensor], own: Container[str]) -> list[str]:
    """The other keys that PEFT would save, such as biases or embeddings. Their values in `state` are not read."""
    from peft import get_peft_model_state_dict

    chosen: set[int] = set()
    for name, config in adapter_configs(model).items():
        if not config.is_prompt_learning:  # which runs its encoder to get what it saves
            with warnings.catch_warnings(action="ignore"):  # the save itself repeats them
                chosen |= set(map(id, get_peft_model_state_dict(model, dict(state), name).values()))
    return [key for key, value in state.items() if key not in own and id(value) in chosen]


def _live_state(model: nn.Module) -> dict[str, Tensor]:
    return {compat.plain_key(key): tensor for key, tensor in model.state_dict(keep_vars=True).items()}


def _added_state(model: nn.Module) -> dict[str, Tensor]:
    base = set(map(id, base_state(model).values()))
    return {key: tensor for key, tensor in _live_state(model).items() if id(tensor) not in base}


def _plan_adapter(folder: Path, model: Any, name: str, parallelism: Parallelism) -> Filling:
    from peft import PeftConfig, set_peft_model_state_dict

    config = model.peft_config[name]
    _require_same_settings(
        PeftConfig.from_peft_type(**read_json(folder / CONFIG)).to_dict(), config.to_dict()
    )
    if (path := find(folder, ADAPTER_FILES)) is None:
        raise CheckpointError(f"It has {CONFIG}, and no {ADAPTER_FILES[0]} beside it.")
    files = WeightFiles(path)
    with _intercepting_load(model) as renamed:
        set_peft_model_state_dict(model, {key: files.read(key) for key in files.outlines}, name)
    if config.is_prompt_learning and "prompt_embeddings" in renamed:
        renamed[f"prompt_encoder.{name}.embedding.weight"] = renamed.pop("prompt_embeddings")
    added = _added_state(model)
    own = {key for key, one in added.items() if name in key.split(".") and isinstance(one, nn.Parameter)}
    state = {key: one for key, one in _live_state(model).items() if key in own or key in renamed}
    filling = Filling(state, renamed.__getitem__, parallelism)
    filling.plan([renaming(key, key) for key in renamed], renamed)
    return filling


def _require_same_settings(there: dict[str, Any], here: dict[str, Any]) -> None:
    keys = ["peft_type", *(key for key in there if not _FREE.search(key))]
    if isinstance(start := there.get("init_lora_weights"), str) and start != "gaussian":
        keys.append("init_lora_weights")  # PiSSA and its kin change the base weights
    for key in keys:
        if key in there and (there[key] or None) != (here.get(key) or None):
            raise CheckpointError(
                f"Its adapter has {key}={there[key]!r}, and the model's has {here.get(key)!r}. Build it from "
                "the folder: get_peft_model(model, PeftConfig.from_pretrained(folder))."
            )


@contextlib.contextmanager
def _intercepting_load(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Collects what PEFT would load, whole: it sees no DTensor that it would cut the values for."""
    renamed: dict[str, Tensor] = {}
    outlines = [(key, torch.empty(p.shape, device="meta")) for key, p in model.named_parameters()]
    inner = [module for module in model.modules() if hasattr(type(module), "_load_adapter_state_dict")]
    vars(model).update(
        load_state_dict=lambda state, **_: renamed.update(state), named_parameters=lambda: outlines
    )
    for encoder in inner:
        vars(encoder)["_load_adapter_state_dict"] = lambda _: None
    try:
        yield renamed
    finally:
        del vars(model)["load_state_dict"], vars(model)["named_parameters"]
        for encoder in inner:
            del vars(encoder)["_load_adapter_state_dict"]
