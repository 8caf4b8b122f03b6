"""Finds DeepSpeed's and accelerate's files among a config's sources, and translates them."""

import os
from pathlib import Path
from types import ModuleType
from typing import Any

from omegaconf import OmegaConf

from shardwise.configs import accelerate, deepspeed
from shardwise.configs.layers import Layer, merged
from shardwise.configs.limits import check_interpolations
from shardwise.configs.reader import Document
from shardwise.configs.rules import ABSENT, Block, Section, Untranslated, lookup
from shardwise.configs.spelling import canonical_value, fold
from shardwise.engines.options import DtypeName
from shardwise.engines.registry import engine_spellings


def tool_of(document: Document, *, alone: bool) -> ModuleType | None:
    """`alone` says that no other source has an engine block."""
    return next(
        (tool for tool in (accelerate, deepspeed) if tool.recognises(document.values, alone=alone)), None
    )


def overrides_for(tool: ModuleType, changes: list[Document], own_files: list[Document]) -> list[Document]:
    """Those that set one of the tool's keys. `optimizer.lr` is a training config's, if there is one."""
    heads = [(change, fold(key.partition(".")[0])) for change in changes for key in change.values]
    return [
        change
        for change, head in heads
        if head in tool.KEYS and all(lookup(file.values, head) is ABSENT for file in own_files)
    ]


def translated(tool: ModuleType, values: Any, document: Document, others: list[Layer]) -> Layer:
    """`others` are the engine blocks of the other sources."""
    label = document.label
    check_interpolations(OmegaConf.to_container(values), label)  # type: ignore[arg-type]
    untranslated = Untranslated(Path(label).expanduser().parent if os.path.isfile(label) else Path())
    file = Section(OmegaConf.to_container(values, resolve=True), "", untranslated)
    block = tool.translate(file, _decided(merged(others)))
    untranslated.warn(label)
    return Layer.of(document, block)


def drop_idle_master_weights(layer: Layer, layers: list[Layer]) -> None:
    """They and the check for overflow were implied by the file's 16 bits, and go where a later source asks for fp32."""
    if _decided(merged(layers)).get("precision", "fp32") == "fp32":
        layer.values.pop(("master_weights",), None)
        layer.values.pop(("skip_nonfinite",), None)


def _decided(block: Block) -> Block:
    spelled = {
        "name": engine_spellings().get(fold(block.get("name")), block.get("name")),
        "precision": canonical_value(block.get("precision"), DtypeName),
    }
    return {key: value for key, value in spelled.items() if value is not None}
