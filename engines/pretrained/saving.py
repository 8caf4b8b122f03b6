"""Writes what `from_pretrained` reads. Rank 0 gathers and writes one file's tensors at a time."""

import copy
import dataclasses
import json
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch
from torch import Tensor, nn

from shardwise.engines import compat
from shardwise.engines.checkpoint.agreement import on_every_rank
from shardwise.engines.checkpoint.storage import Location, locate
from shardwise.engines.errors import CheckpointError, ConfigError
from shardwise.engines.modules.adapters import is_transformers_model
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.pretrained import conversion, draft
from shardwise.engines.pretrained.adapter_folders import adapter_configs, keys_of_adapters
from shardwise.engines.training.state import Part, gather, model_parts

ACTIVITY = "save_pretrained"
T = TypeVar("T")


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
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ConfigError(f"dtype takes a floating-point dtype, such as torch.bfloat16, not {dtype!r}.")
    _Save(compat.uncompiled(model), locate(folder), parallelism, dtype).run(_bytes(max_shard_size), also)


class _Save:
    def __init__(
        self, model: Any, folder: Location, parallelism: Parallelism, dtype: torch.dtype | None
    ) -> None:
        self._model, self._folder, self._parallelism, self._dtype = model, folder, parallelism, dtype
        self._lockstep, self._writes = parallelism.world.lockstep, parallelism.world.rank == 0

    def run(self, most_bytes: int, also: Callable[[Path], object] | None) -> None:
        self._parts = self._together(self._own_parts)
        self._draft = self._on_rank_zero(lambda: draft.begin(self._folder))
        try:
            if adapter_configs(self._model):
                self._write_adapters()
            else:
                self._write_model(most_bytes)
            self._together(lambda: also(self._draft) if also is not None and self._writes else None)
            self._on_rank_zero(lambda: draft.commit(self._draft, self._folder))
        finally:
            if self._writes:
                shutil.rmtree(self._draft, ignore_errors=True)

    def _own_parts(self) -> dict[str, Part]:
        parts = model_parts(self._model, self._parallelism)
        for key, part in parts.items():
            if not isinstance(part, Part):
                raise CheckpointError(
                    f"'{key}' is no dense tensor, which safetensors needs. Use engine.save."
                )
            if any(box.values.is_meta for box in part.boxes):
                raise CheckpointError(
                    f"'{key}' is on the meta device and has no values. Prepare the model first."
                )
        return parts

    def _write_model(self, most_bytes: int) -> None:
        conversions = self._together(
            lambda: conversion.out_of_model(self._model, conversion.keys_to_save(self._model, self._parts))
        )
        files = self._on_rank_zero(lambda: self._divide(conversions, most_bytes))
        names = self._on_rank_zero(lambda: draft.file_names(self._folder, len(files)))
        places: dict[str, str] = {}
        sizes: dict[torch.dtype, int] = {}

        def write(name: str, chosen: list[conversion.Conversion], whole: dict[str, Tensor]) -> None:
            tensors = {key: made.contiguous() for one in chosen for key, made in one.apply(whole.pop).items()}
            safetensors.torch.save_file(tensors, self._draft / name, metadata={"format": "pt"})
            for key, tensor in tensors.items():
                places[key], sizes[tensor.dtype] = name, sizes.get(tensor.dtype, 0) + tensor.nbytes

        for name, positions in zip(names, files, strict=True):
            chosen = [conversions[position] for position in positions]
            whole = self._gather([key for one in chosen for key in one.sources])
            self._on_rank_zero(lambda: write(name, chosen, whole))  # noqa: B023  # called at once
        self._on_rank_zero(lambda: self._describe(places if len(files) > 1 else None, sizes))

    def _divide(self, conversions: list[conversion.Conversion], most_bytes: int) -> list[list[int]]:
        files: list[list[int]] = [[]]
        used = 0
        for position, one in enumerate(conversions):
            parts = [self._parts[key] for key in one.sources]
            size = sum(part.shape.numel() * self._saved_dtype(part.dtype).itemsize for part in parts)
            if files[-1] and used + size > most_bytes:
                files, used = [*files, []], 0
            files[-1].append(position)
            used += size
        return files

    def _describe(self, places: dict[str, str] | None, sizes: dict[torch.dtype, int]) -> None:
        if places is not None:
            index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
            (self._draft / draft.INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
        if not is_transformers_model(model := self._model):
            return
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__]
        dtype = max((one for one in sizes if one.is_floating_point), key=sizes.__getitem__)
        for one in (config, *filter(None, (getattr(config, name, None) for name in config.sub_configs))):
            one.dtype = dtype
        if model.is_remote_code():
            from transformers.dynamic_module_utils import custom_object_save

            custom_object_save(model, self._draft, config=config)
        config.save_pretrained(self._draft)
        if model.can_generate():
            model.generation_config.save_pretrained(self._draft)

    def _write_adapters(self) -> None:
        model = self._model
        outlines = {
            k: torch.empty(part.shape, dtype=part.dtype, device="meta") for k, part in self._parts.items()
        }
        whole = self._gather(self._on_rank_zero(lambda: keys_of_adapters(model, outlines)))
        # For a prompt, PEFT runs its encoder, which takes all ranks.
        joins = self._writes or any(config.is_prompt_learning for config in adapter_configs(model).values())
        arguments = {"state_dict": outlines | whole, "is_main_process": self._writes}
        self._together(lambda: model.save_pretrained(os.fspath(self._draft), **arguments) if joins else None)

    def _gather(self, keys: list[str]) -> dict[str, Tensor]:
        """Narrowed before they travel, so that rank 0 holds no more than the file."""
        parts = {}
        for key in keys:
            part = self._parts[key]
            dtype = self._saved_dtype(part.dtype)
            boxes = [box._replace(values=box.values.to(dtype)) for box in part.boxes if part.primary]
            parts[key] = dataclasses.replace(part, dtype=dtype, boxes=boxes)
        return gather(parts, self._parallelism, ACTIVITY)

    def _saved_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return self._dtype or dtype if dtype.is_floating_point else dtype

    def _together(self, work: Callable[[], T]) -> T:
        return on_every_rank(self._lockstep, ACTIVITY, f"Cannot save the model to {self._folder}.", work)

    def _on_rank_zero(self, work: Callable[[], T]) -> T:
        result: Any = self._together(work if self._writes else lambda: None)
        return self._lockstep.broadcast(ACTIVITY, result)


def _bytes(size: int | str) -> int:
    """As transformers writes sizes: 500MB, 2GB, 1GiB."""
    match = re.fullmatch(r"(\d+\.?\d*) ?(?:([KMGT])(I?)B)?", str(size).strip().upper())
    if match is None or not float(match[1]):
        raise ConfigError(f"max_shard_size takes a number of bytes or a size such as '2GB', not {size!r}.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))
