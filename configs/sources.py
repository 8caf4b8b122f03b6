"""Paths, bundled names, mappings and dotted overrides, each as a `Document`."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf

from shardwise.configs import secrets
from shardwise.configs.limits import MAX_DEPTH
from shardwise.configs.reader import Document, parse, read_file
from shardwise.configs.spelling import fold
from shardwise.engines.errors import ConfigError, suggest

OneSource = str | os.PathLike[str] | Mapping[Any, Any]
Source = OneSource | Sequence[OneSource]
Overrides = str | Sequence[str] | None


def bundled() -> dict[str, Path]:
    """The configs that ship with the package, by name."""
    folder = Path(__file__).parent
    return {
        path.stem: path for pattern in ("*.yaml", "presets/*.yaml") for path in sorted(folder.glob(pattern))
    }


def read_sources(source: Source) -> list[Document]:
    if isinstance(source, str | os.PathLike):
        return [_read_named(os.fspath(source))]
    if isinstance(source, Mapping):
        # A branch of a larger config, such as Hydra's cfg.engine, may refer to keys that stay behind.
        is_branch = isinstance(source, DictConfig) and source._get_parent() is not None
        return [Document("config", _copied(source, is_branch, 0))]
    if isinstance(source, Sequence) and not isinstance(source, bytes) and source:
        return [document for one in source for document in read_sources(one)]
    raise ConfigError(f"A config is a path, a bundled name, a mapping or a list of them, not {source!r}.")


def read_overrides(overrides: Overrides) -> list[Document]:
    """Each `key=value` as a document with that one dotted key."""
    if isinstance(overrides, Mapping):
        raise ConfigError(
            "Overrides are 'key=value' strings. To merge a mapping, add it to the list of sources."
        )
    documents = []
    for override in [overrides] if isinstance(overrides, str) else overrides or ():
        label = f"override '{override}'"
        key, equals, text = str(override).partition("=")
        key = key.strip().lstrip("+")  # Hydra's sign for a new key
        if not equals or not all(key.split(".")):
            raise ConfigError(f"{label}: expected key=value, such as engine.name=fsdp.")
        documents.append(Document(label, {key: _override_value(text.strip(), label)}))
    return documents


def _override_value(text: str, label: str) -> Any:
    # A path or a prompt such as "Act 1: scene #2" is text, though YAML would see a mapping and a comment.
    is_yaml = re.fullmatch(r"[\[{'\"].*|[\w.+~-]*|-?\w[\w.+-]*", text, re.DOTALL) and text.strip(".-")
    return parse(text, label) if is_yaml or not text else text


def _read_named(name: str) -> Document:
    path = Path(name).expanduser()
    known = bundled()
    stem = fold(name).removesuffix(".yaml")
    if os.path.exists(path) and not (path.is_dir() and stem in known):
        return read_file(path, name)
    if stem in known:
        return read_file(known[stem], name)
    if path.suffix or len(path.parts) > 1:
        raise ConfigError(f"{name}: no such file.")
    raise ConfigError(f"{name}: no such file or bundled config. {suggest(name, known)}")


def _copied(value: Any, resolve: bool, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ConfigError(f"config: nested more than {MAX_DEPTH} levels deep.")
    if isinstance(value, DictConfig | ListConfig):
        secrets.remember(value._get_root())
        return OmegaConf.to_container(value, resolve=resolve, enum_to_str=True)
    if isinstance(value, Mapping):
        return {key: _copied(entry, True, depth + 1) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_copied(entry, True, depth + 1) for entry in value]
    return value
