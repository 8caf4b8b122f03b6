"""How large a config may be once its aliases and interpolations are expanded, checked before they are."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import yaml

from shardwise.engines.errors import ConfigError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 20_000

_Path = tuple[str, ...]
#: The key in ${a.b}, ${..b}, ${a[0]} or ${oc.select:a.b}. Of ${a.${b}} it finds a, which holds the target.
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.(?:select|deprecated|dict\.\w+)\s*:\s*['\"]?)?(\.*)([\w.\[\]-]*)")


def check_events(events: Iterable[yaml.Event], label: str) -> None:
    """Count a YAML stream as if its aliases were expanded. Parsing is iterative, unlike composing."""
    total = 0
    anchored: dict[str | None, tuple[int, int]] = {}  # values and depth under each finished anchor
    opened: list[tuple[str | None, int]] = []  # the anchor of each open collection, and the total before it
    deepest = [0]  # the depth found so far under each open collection
    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            deepest.append(0)
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, before), depth = opened.pop(), deepest.pop() + 1
            anchored[anchor] = total - before, depth
            deepest[-1] = max(deepest[-1], depth)
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in opened):
                raise ConfigError(f"{label}: the alias *{event.anchor} contains itself.")
            values, depth = anchored.get(event.anchor, (1, 0))
            total += values
            deepest[-1] = max(deepest[-1], depth)
        elif isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = _text_weight(event.value), 0
            total += _text_weight(event.value)
        _check(total, len(opened) + deepest[-1], label, "aliases")


def check_interpolations(root: Mapping[Any, Any], label: str) -> None:
    """Count a config as if its interpolations were expanded, which OmegaConf does without a bound."""
    weights: dict[_Path, int] = {}

    def weigh(path: _Path, value: Any, depth: int) -> int:
        if path in weights:
            return weights[path]
        weights[path] = 0  # a cycle adds nothing here, and OmegaConf names it
        total = _text_weight(value) if isinstance(value, str) else 1
        _check(total, depth, label, "interpolations")
        parts = [((*path, key), child) for key, child in _children(value).items()]
        if isinstance(value, str):
            parts = [_target(root, path, *reference) for reference in _REFERENCE.findall(value)]
        for part in parts:
            total += weigh(*part, depth + 1) if part[0] else 0
            _check(total, depth, label, "interpolations")
        weights[path] = total
        return total

    weigh((), root, 0)


def _target(root: Any, origin: _Path, dots: str, key: str) -> tuple[_Path, Any]:
    """The deepest existing value on the way to a reference's key."""
    path: _Path = ()
    value = root
    for part in (*(origin[: -len(dots)] if dots else ()), *re.findall(r"[\w-]+", key)):
        children = _children(value)
        if part not in children:
            return (path, value) if isinstance(value, str) else ((), None)
        path, value = (*path, part), children[part]
    return path, value


def _children(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return {str(key): child for key, child in value.items()}
    return {str(index): child for index, child in enumerate(value)} if isinstance(value, list) else {}


def _text_weight(text: str) -> int:
    return 1 + len(text) // 1000


def _check(values: int, depth: int, label: str, expanded: str) -> None:
    if values > MAX_VALUES:
        raise ConfigError(
            f"{label}: too large: more than {MAX_VALUES} keys and values once its {expanded} are expanded. "
            "Keep data in a file of its own."
        )
    if depth > MAX_DEPTH:
        raise ConfigError(f"{label}: nested more than {MAX_DEPTH} levels deep, {expanded} included.")
