"""The engine block of one source, in a shape that merges with the blocks of other sources."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, get_args, get_origin

from shardwise.configs.reader import Document
from shardwise.configs.schema import annotation_of
from shardwise.configs.spelling import fold, option_class_in
from shardwise.engines.errors import ConfigError
from shardwise.engines.options import alternatives, option_types

KeyPath = tuple[str, ...]


@dataclasses.dataclass
class Layer:
    """The values that one source gives, by key path below `engine`, in folded spelling."""

    document: Document
    values: dict[KeyPath, Any]

    @classmethod
    def of(cls, document: Document, block: Mapping[Any, Any]) -> "Layer":
        values: dict[KeyPath, Any] = {}
        for path, value in _leaves(block, (), None):
            if path in values:
                raise ConfigError(
                    f"{document.place(('engine', *path))}: duplicate key 'engine.{'.'.join(path)}', "
                    "in two spellings. Keep one."
                )
            values[path] = value
        return cls(document, values)


def merged(layers: list[Layer]) -> dict[str, Any]:
    """One block, in which later layers win. Mappings merge, and anything else is replaced."""
    block: dict[str, Any] = {}
    for layer in layers:
        for (*parents, key), value in layer.values.items():
            branch = block
            for parent in parents:
                if not isinstance(branch.get(parent), dict):
                    branch[parent] = {}
                branch = branch[parent]
            if not (isinstance(value, str) and value == "???" and key in branch):
                branch[key] = value
    return block


def _leaves(block: Mapping[Any, Any], path: KeyPath, options: type | None) -> Iterator[tuple[KeyPath, Any]]:
    for spelling, value in block.items():
        key, dot, rest = str(spelling).partition(".")
        key, value = fold(key), {rest: value} if dot else value
        if not isinstance(value, Mapping) or not value:
            yield (*path, key), value
            continue
        annotation = option_types(options).get(key) if options else annotation_of(key)
        if nested := option_class_in(annotation):
            yield from _leaves(value, (*path, key), nested)
        elif _is_flat_mapping(annotation):
            yield from (((*path, key, pattern), entry) for pattern, entry in _patterns(value, ""))
        else:
            yield (*path, key), value


def _is_flat_mapping(annotation: Any) -> bool:
    entries = [get_args(one)[1] for one in alternatives(annotation) if get_origin(one) is dict]
    return any(one is not Any and get_origin(one) is not dict and not option_class_in(one) for one in entries)


def _patterns(mapping: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """Keys here are the user's own, such as module paths, and keep their case. Hydra nests them at dots."""
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            yield from _patterns(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
