"""Writes what `from_pretrained` reads. Rank 0 gathers and writes one file's tensors at a time."""

import contextlib
import copy
import dataclasses
import functools
import json
import os
import re
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.checkpoint.agreement import AllOrNone
from shardwise.engines.checkpoint.folder import Draft
from shardwise.engines.checkpoint.plain_files import require_floating_point, write_safetensors
from shardwise.engines.checkpoint.storage import Location, locate
from shardwise.engines.errors import CheckpointError, ConfigError, ShardwiseError
from shardwise.engines.modules import quantized
from shardwise.engines.modules.adapters import is_transformers_model, wrapped
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.pretrained import conversion
from shardwise.engines.pretrained.adapter_folders import adapter_configs, borrowed_keys, own_keys
from shardwise.engines.pretrained.weight_files import INDEX, SINGLE
from shardwise.engines.sharding.shards import is_dtensor
from shardwise.engines.training.state import Part, gather_named, model_parts

ACTIVITY = "save_pretrained"


def save(
    model: nn.Module,
    folder: str | os.PathLike[str],
    parallelism: Parallelism,
    *,
    max_shard_size: int | str = "2GB",
    dtype: torch.dtype | None = None,
    also: Callable[[Path], object] | None = None,
) -> None:
    """All ranks must call. On rank 0, `also` adds files of its own, such as a tokenizer's, to the draft."""
    if not isinstance(model, nn.Module):
        raise ConfigError(f"{ACTIVITY} takes an nn.Module, not a {type(model).__name__}.")
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise ConfigError(f"{ACTIVITY} takes the path or the URL of a folder, not {folder!r:.80}.")
    require_floating_point(dtype)
    model, most_bytes = compat.uncompiled(model), _bytes(max_shard_size)
    own: Any = getattr(type(model), "save_pretrained", None)
    with (saving := _FolderSave(model, locate(folder), parallelism, dtype)).drafting(also):
        if adapter_configs(model):
            saving.write_adapters()
        elif own is None or own.__qualname__ == "PreTrainedModel.save_pretrained":
            saving.write_model(most_bytes)
        else:  # as diffusers' models have
            saving.write_with(lambda draft: own(model, draft), everywhere=False)


def save_with(
    write: Callable[[str], object],
    model: nn.Module,
    folder: str,
    parallelism: Parallelism,
    *,
    everywhere: bool,
) -> None:
    """All ranks must call. Rank 0, or each rank, calls a library's `write(draft)` while its weights are whole."""
    with (saving := _FolderSave(compat.uncompiled(model), locate(folder), parallelism, None)).drafting(None):
        saving.write_with(write, everywhere=everywhere)


class _Guard(functools.partial[Any]):
    """In place of a method of one module. Unlike a closure, it follows a copy."""


def guard_own_save(model: nn.Module, engine: Any) -> None:
    """Call it after `prepare`. It stands before the library's methods that cannot work on a prepared model."""
    for module in model.modules():
        if is_transformers_model(module):
            vars(module).setdefault("resize_token_embeddings", _Resize(module, model, weakref.ref(engine)))
        if hasattr(type(module), "save_pretrained") and _is_spread(module):
            vars(module).setdefault("save_pretrained", _Guard(_guarded_save, module))
        if (inner := wrapped(module)) is not None and quantized.is_layer(inner) and _is_spread(inner):
            vars(module).setdefault("merge", _Guard(_guarded_merge, module))


def remove_guard(model: nn.Module) -> None:
    for module in model.modules():
        for name in ("save_pretrained", "resize_token_embeddings", "merge"):
            if isinstance(vars(module).get(name), _Guard | _Resize):
                del vars(module)[name]


class _FolderSave:
    def __init__(
        self, model: Any, folder: Location, parallelism: Parallelism, dtype: torch.dtype | None
    ) -> None:
        self._model, self._folder, self._parallelism, self._dtype = model, folder, parallelism, dtype
        self._ranks = AllOrNone(parallelism.world.lockstep, ACTIVITY, f"Cannot save the model to {folder}.")
        self._writes = parallelism.world.rank == 0

    @contextlib.contextmanager
    def drafting(self, also: Callable[[Path], object] | None) -> Iterator[None]:
        self._parts = self._ranks.on_every_rank(self._own_parts)
        draft: Any = self._ranks.on_every_rank(lambda: Draft(self._folder) if self._writes else None)
        with draft or contextlib.nullcontext():
            self._draft = self._ranks.on_rank_zero(lambda: draft.path)
            yield
            self._ranks.on_every_rank(lambda: self._writes and also is not None and also(self._draft))
            self._ranks.on_rank_zero(lambda: draft.commit())

    def write_with(self, write: Callable[[str], object], *, everywhere: bool) -> None:
        whole = self._gather(list(self._parts))
        if everywhere:
            whole = self._ranks.lockstep.broadcast(ACTIVITY, whole)
        with _holding(self._model, whole):
            self._ranks.on_every_rank(
                lambda: write(os.fspath(self._draft)) if everywhere or self._writes else None
            )

    def _own_parts(self) -> dict[str, Part]:
        parts = model_parts(self._model, self._parallelism)
        if self._dtype is not None and quantized.layers(self._model) and not adapter_configs(self._model):
            raise CheckpointError("A quantized model cannot be cast. Leave dtype out.")
        for key, part in parts.items():
            if not isinstance(part, Part):
                raise CheckpointError(
                    f"'{key}' is no dense tensor, which safetensors needs. Use engine.save."
                )
            if any(box.values.is_meta for box in part.boxes):
                raise CheckpointError(
                    f"'{key}' is on the meta device and has no values. Prepare the model first."
                )
            if self._dtype is not None and part.dtype.is_floating_point:
                part.dtype = self._dtype  # before it travels, so that rank 0 holds no more than the file
        return parts

    def write_model(self, most_bytes: int) -> None:
        conversions = self._ranks.on_every_rank(
            lambda: conversion.out_of_model(self._model, conversion.keys_to_save(self._model, self._parts))
        )
        files = self._ranks.on_rank_zero(self._divide, conversions, most_bytes)
        names = self._ranks.on_rank_zero(_file_names, self._folder, len(files))
        places: dict[str, str] = {}
        sizes: dict[torch.dtype, int] = {}

        def write(name: str, chosen: list[conversion.Conversion], whole: dict[str, Tensor]) -> None:
            tensors = {key: made.contiguous() for one in chosen for key, made in one.apply(whole.pop).items()}
            write_safetensors(tensors, self._draft / name)
            for key, tensor in tensors.items():
                places[key], sizes[tensor.dtype] = name, sizes.get(tensor.dtype, 0) + tensor.nbytes

        for name, positions in zip(names, files, strict=True):
            chosen = [conversions[position] for position in positions]
            whole = self._gather([key for one in chosen for key in one.sources])
            self._ranks.on_rank_zero(write, name, chosen, whole)
        self._ranks.on_rank_zero(self._describe, places if len(files) > 1 else None, sizes)

    def _divide(self, conversions: list[conversion.Conversion], most_bytes: int) -> list[list[int]]:
        files: list[list[int]] = [[]]
        used = 0
        for position, one in enumerate(conversions):
            parts = [self._parts[key] for key in one.sources]
            size = sum(part.shape.numel() * part.dtype.itemsize for part in parts)
            if files[-1] and used + size > most_bytes:
                files, used = [*files, []], 0
            files[-1].append(position)
            used += size
        return files

    def _describe(self, places: dict[str, str] | None, sizes: dict[torch.dtype, int]) -> None:
        if places is not None:
            index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
            (self._draft / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
        if not is_transformers_model(model := self._model):
            return
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__]
        dtype = max((one for one in sizes if one.is_floating_point), key=sizes.__getitem__)
        dtype = config.dtype if quantized.layers(model) else dtype  # its scales are no weights
        for one in (config, *filter(None, (getattr(config, name, None) for name in config.sub_configs))):
            one.dtype = dtype
        if model._auto_class is not None:  # remote code
            from transformers.dynamic_module_utils import custom_object_save

            custom_object_save(model, self._draft, config=config)
        config.save_pretrained(self._draft)
        if model.can_generate():
            model.generation_config.save_pretrained(self._draft)

    def write_adapters(self) -> None:
        model = self._model
        outlines = {
            k: torch.empty(part.shape, dtype=part.dtype, device="meta") for k, part in self._parts.items()
        }
        whole = self._gather(self._ranks.on_rank_zero(own_keys, model, outlines))
        with _holding(model, whole):
            more = self._ranks.on_rank_zero(borrowed_keys, model, outlines | whole, whole)
        whole |= self._gather(more)
        # For a prompt, PEFT runs its encoder, which takes all ranks.
        is_prompt = any(config.is_prompt_learning for config in adapter_configs(model).values())
        arguments = {"state_dict": outlines | whole, "is_main_process": self._writes}
        with _holding(model, {} if is_prompt else whole):
            joins = self._writes or is_prompt
            self._ranks.on_every_rank(
                lambda: model.save_pretrained(os.fspath(self._draft), **arguments) if joins else None
            )

    def _gather(self, keys: list[str]) -> dict[str, Tensor]:
        return gather_named({key: self._parts[key] for key in keys}, self._parallelism, ACTIVITY)


def _guarded_save(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Keeps a model's own `save_pretrained` from writing one rank's shards."""
    state = kwargs.get("state_dict")
    if state == {} and kwargs.get("is_main_process") is False:  # only rank 0 got the whole state
        return None
    if _is_spread(model) and (not state or any(map(is_dtensor, state.values()))):
        raise ShardwiseError(
            "This rank holds only a part of the model, so its own save_pretrained would lose the rest. On all "
            "ranks, call shardwise.plugins.transformers.save_pretrained(engine, model, folder)."
        )
    return type(model).save_pretrained(model, *args, **kwargs)


def _guarded_merge(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """PEFT merges an adapter into quantized codes by putting new ones in their place."""
    if _is_spread(layer):
        raise ShardwiseError(
            "An adapter cannot be merged into a quantized weight of which this rank holds only a part. "
            "Call engine.release(model) first, on all ranks."
        )
    return type(layer).merge(layer, *args, **kwargs)


@dataclasses.dataclass(eq=False)
class _Resize:
    """The engine has laid out the old shapes, so the model is released for as long as they change."""

    module: Any
    prepared: nn.Module
    engine: Callable[[], Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as afterwards:
            if (engine := self.engine()) is not None:
                engine.release(self.prepared, "cpu")
                afterwards.callback(engine.prepare, self.prepared)
            return type(self.module).resize_token_embeddings(self.module, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model belongs to no engine."""
        return functools.partial, (type(self.module).resize_token_embeddings, self.module)


def _is_spread(model: nn.Module) -> bool:
    return any(is_dtensor(parameter) or parameter.is_meta for parameter in model.parameters())


@contextlib.contextmanager
def _holding(model: nn.Module, whole: Mapping[str, Tensor]) -> Iterator[None]:
    """Inside it the model has these parameters, by key, as plain tensors that no other rank is needed to read."""
    live = {compat.plain_key(key): one for key, one in model.named_parameters(remove_duplicate=False)}
    plain = {
        id(one): nn.Parameter(whole[key], one.requires_grad) for key, one in live.items() if key in whole
    }
    with contextlib.ExitStack() as undo:
        for parameters in map(compat.own_parameters, model.modules()):
            undo.callback(parameters.update, dict(parameters))
            parameters.update({name: plain.get(id(one), one) for name, one in parameters.items()})
        yield


def _file_names(folder: Location, count: int) -> list[str]:
    """Numbered files come under names that the folder's index does not use."""
    if count == 1:
        return [SINGLE]
    names = [f"model-{number:05d}-of-{count:05d}.safetensors" for number in range(1, count + 1)]
    in_use = (folder / INDEX).is_file() and names[0].encode() in (folder / INDEX).read()
    return [name.replace("model", "model-b") for name in names] if in_use else names


def _bytes(size: int | str) -> int:
    """As transformers writes sizes: 500MB, 2GB, 1GiB."""
    match = re.fullmatch(r"(\d+\.?\d*) ?(?:([KMGT])(I?)B)?", str(size).strip().upper())
    if match is None or not float(match[1]):
        raise ConfigError(f"max_shard_size takes a number of bytes or a size such as '2GB', not {size!r}.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))
