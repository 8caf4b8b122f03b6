"""From sources and overrides to the merged config, its engine block and the engine."""

import contextlib
import difflib
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from shardwise import engines
from shardwise.configs import catalyst21, foreign, legacy, secrets
from shardwise.configs.layers import KeyPath, Layer, merged
from shardwise.configs.limits import check_interpolations
from shardwise.configs.reader import Document
from shardwise.configs.rules import ABSENT, Untranslated, lookup
from shardwise.configs.schema import plain
from shardwise.configs.sources import Overrides, Source, read_overrides, read_sources
from shardwise.configs.spelling import canonical_options, fold
from shardwise.engines.errors import ConfigError, suggest
from shardwise.engines.options import Options, option_types
from shardwise.engines.registry import build_options, canonical_name, engine_spellings, options_class

if TYPE_CHECKING:
    from shardwise.engines.engine import Engine


def from_config(source: Source, overrides: Overrides = None) -> "Engine":
    """The engine that a config selects.

    Args:
        source: A path, a bundled name such as `fsdp_bf16`, a mapping such as Hydra's `DictConfig`, or a list of these
            in which later ones win, key by key. It may be the `engine` block itself, or another tool's file.
        overrides: Dotted `key=value` strings, applied last. `engine=fsdp` changes the name and keeps the options.

    Returns:
        The engine, as from `create_engine`.

    Raises:
        ConfigError: A source cannot be read, or has a typo, a wrong type, a duplicate key or tab indentation. A file
            may have 1 MiB, 20,000 keys and values and 32 levels, with aliases and interpolations counted as expanded.
    """
    return engines.create_engine(**engine_block(source, overrides))


def load_config(source: Source, overrides: Overrides = None) -> DictConfig:
    """The whole merged config, with `engine` in its long form and every other key as it was written.

    Interpolations stay unresolved, and the engine block is not validated: `engine_block` does both.

    Args:
        source: As for `from_config`.
        overrides: As for `from_config`.

    Returns:
        The merged sources and overrides.

    Raises:
        ConfigError: A source or an override cannot be read.
    """
    with _hidden():
        return _load(source, overrides)[0]


def engine_block(source: Source, overrides: Overrides = None) -> dict[str, Any]:
    """The name and every option of the selected engine: resolved, validated and in canonical spelling.

    Args:
        source: As for `from_config`.
        overrides: As for `from_config`.

    Returns:
        Keywords for `create_engine`, or for a host's adapter.

    Raises:
        ConfigError: As for `from_config`.
    """
    with _hidden():
        return _validated(*_load(source, overrides, foreign_keys=False))


def printable_block(source: Source, overrides: Overrides = None) -> dict[str, Any]:
    """As `engine_block`, with the expression in place of each value from the environment."""
    config, layers, label = _load(source, overrides, foreign_keys=False)
    block = _validated(config, layers, label)
    resolved = {"engine": OmegaConf.to_container(config.engine, resolve=True)}
    return secrets.overlaid(block, secrets.as_written(config, resolved)["engine"])


def _validated(config: DictConfig, layers: list[Layer], label: str) -> dict[str, Any]:
    if "engine" not in config:
        near = _near_engine(config)
        hint = f"Is '{near}' meant to be 'engine'?" if near else "Add one, such as 'engine: sharded_ddp'."
        raise ConfigError(f"{label}: no 'engine' key. {hint}")
    with _reported(label):
        values: Any = OmegaConf.to_container(config.engine, resolve=True, throw_on_missing=True)
    if values.get("name") is None:
        hint = suggest("name", engine_spellings())
        if near := next(iter(difflib.get_close_matches("name", values, n=1)), None):
            hint = hint if near == "name" else f"Is '{near}' meant to be 'name'?"
        raise ConfigError(f"{label}: engine.name is missing. {hint}")
    try:
        name = canonical_name(fold(values.pop("name")))
    except ConfigError as error:
        raise ConfigError(f"{_place(('name',), layers)}: {error}") from None
    try:
        options = build_options(name, canonical_options(values, options_class(name)))
    except ConfigError as error:
        path = _mentioned(str(error), layers)
        raise ConfigError(f"{_place(path, layers) if path else label}: {error}") from None
    return {"name": name, **plain(options)}


def own_config(source: Source, overrides: Overrides = None) -> DictConfig:
    """As `load_config`, but DeepSpeed's and accelerate's files give only the engine block."""
    return _load(source, overrides, foreign_keys=False)[0]


def _load(
    source: Source, overrides: Overrides, *, foreign_keys: bool = True
) -> tuple[DictConfig, list[Layer], str]:
    with _reported("config"):
        files, changes = read_sources(source), read_overrides(overrides)
    secrets.remember([document.values for document in files + changes])
    label = ", ".join(document.label for document in files)
    blocks = {document: _take_engine(document, may_be_bare=document in files) for document in files + changes}
    # A file with an engine key is ours, whatever its other keys are called.
    others = [file for file in files if not blocks[file] and not _near_engine(file.values)]
    tools = {file: tool for file in others if (tool := foreign.tool_of(file, alone=others == files))}
    own = [file for file in files if file not in tools]
    theirs = {tool: foreign.overrides_for(tool, changes, own) for tool in tools.values()}
    own_changes = [change for change in changes if not any(change in those for those in theirs.values())]
    config = _merge(files, changes) if foreign_keys else _merge(own, own_changes)
    with _reported(label):
        check_interpolations(_unresolved(config), label)
    by_document = {
        document: Layer.of(document, _long_form(block, config, document))
        for document, block in blocks.items()
        if block
    }
    for tool, its_changes in theirs.items():
        its_files = [file for file in tools if tools[file] is tool]
        with _reported(its_files[-1].label, named=True):
            values = _merge(its_files, its_changes)
            by_document[its_files[-1]] = foreign.translated(
                tool, values, its_files[-1], [*by_document.values()]
            )
    layers = [by_document[document] for document in blocks if document in by_document]
    if old := [file for file in others if file not in tools and legacy.has_old_keys(file.values)]:
        with _reported(old[-1].label, named=True):
            layers.insert(0, Layer.of(old[-1], legacy.from_old_keys(config, untranslated := Untranslated())))
        untranslated.warn(old[-1].label)
    for file in tools.keys() & by_document.keys():
        foreign.drop_idle_master_weights(by_document[file], layers)
    if layers:
        with _reported(label):
            config.engine = merged(layers)
            check_interpolations(_unresolved(config), label)
    return config, layers, label


def _take_engine(document: Document, *, may_be_bare: bool) -> dict[str, Any]:
    """Take the keys `engine` and `engine.<option>` out of a document, by what follows the dot."""
    values, blocks = document.values, {}
    for spelling in list(values):
        key, _, option = str(spelling).partition(".")
        if fold(key) == "engine":
            if option in blocks:
                raise ConfigError(f"{document.place((key,))}: duplicate key '{spelling}'. Keep one.")
            blocks[option] = values.pop(spelling)
    if not blocks and may_be_bare and _is_bare_block(values):
        document.values = {}
        document.lines = {("engine", *path): line for path, line in document.lines.items()}
        return {"": values}
    if isinstance(blocks.get(""), str) and "${" not in blocks[""]:
        document.values = _following_short_form(values)
    return blocks


def _is_bare_block(values: Mapping[Any, Any]) -> bool:
    """Whether this is the block itself, as `cfg.engine` or a file in a Hydra config group is."""
    folded = {fold(key): value for key, value in values.items()}
    if "name" not in folded:
        return "_target_" in folded and str(folded["_target_"]).endswith("Engine")
    return fold(folded["name"]) in engine_spellings() or set(folded) <= {"name", *option_types(Options)}


def _following_short_form(value: Any) -> Any:
    """Beside `engine: fsdp`, ${engine} means the name, which the long form moves to ${engine.name}."""
    if isinstance(value, dict):
        return {key: _following_short_form(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [_following_short_form(entry) for entry in value]
    return re.sub(r"(?<!\\)\$\{engine\}", "${engine.name}", value) if isinstance(value, str) else value


def _merge(files: list[Document], changes: list[Document]) -> DictConfig:
    flags = {"allow_objects": True}  # a dict may give classes and functions
    config = OmegaConf.create({}, flags=flags)
    for document in files:
        with _reported(document.label):
            config.merge_with(OmegaConf.create(document.values, flags=flags))
    for document in changes:
        for key, value in document.values.items():
            with _reported(document.label):
                OmegaConf.update(config, key, value)
    return config


def _long_form(blocks: dict[str, Any], config: DictConfig, document: Document) -> dict[Any, Any]:
    """One document's `engine` keys as a mapping of our own options."""
    place = document.place(("engine",))
    block = blocks.get("")
    if isinstance(block, str) and "${" in block:
        resolved = _resolved(block, config, place)
        # A name stays an interpolation, so that one from the environment is known as such.
        block = block if isinstance(resolved, str) and "${." not in block else resolved
    if isinstance(block, str):
        block = {"name": block}
    elif not isinstance(block, dict | None):
        raise ConfigError(f"{place}: engine takes a name or a mapping of options, not {block!r}.")
    elif lookup(block, "_target_") is not ABSENT:
        arguments = {fold(key): value for key, value in _resolved(block, config, place).items()}
        with _reported(f"{place}: engine", named=True):
            block = catalyst21.from_catalyst(arguments.pop("_target_"), arguments)
    # The space keeps a dotted key apart from the block's own, so that Layer reports giving both.
    dotted = {f" {option}": value for option, value in blocks.items() if option}
    return {**(block or {}), **dotted}


def _resolved(block: Any, config: DictConfig, place: str) -> Any:
    """The value that `block` would have as the config's `engine`."""
    with _reported(place):
        values = {**_unresolved(config), "engine": block}
        check_interpolations(values, place)
        value = OmegaConf.create(values, flags={"allow_objects": True}).engine
        if not OmegaConf.is_config(value):
            return value
        return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)


def _unresolved(config: DictConfig) -> Any:
    return OmegaConf.to_container(config, resolve=False)


def _near_engine(values: Mapping[Any, Any]) -> str | None:
    return next((key for key in values if difflib.get_close_matches(fold(key), ["engine"], cutoff=0.8)), None)


def _mentioned(message: str, layers: list[Layer]) -> KeyPath | None:
    """The given key that an option class's message is about: the first that it names."""
    paths = [path for layer in reversed(layers) for path in layer.values]
    for word in re.findall(r"'([^']+)'", message) + re.findall(r"\w+", message):
        for path in paths:
            if path != ("name",) and f".{word}." in f".{'.'.join(path)}.":
                return path
    return None


def _place(path: KeyPath, layers: list[Layer]) -> str:
    document = next(layer.document for layer in reversed(layers) if path in layer.values)
    return f"{document.place(('engine', *path))}: engine.{'.'.join(path)}"


@contextlib.contextmanager
def _hidden() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        error.args, error.__context__ = (secrets.hide(str(error)),), None
        raise


@contextlib.contextmanager
def _reported(label: str, *, named: bool = False) -> Iterator[None]:
    """Turn OmegaConf's errors into ours. With `named`, also put `label` before our own."""
    try:
        yield
    except ConfigError as error:
        if not named:
            raise
        raise ConfigError(f"{label}: {error}") from None
    except MissingMandatoryValue as error:
        raise ConfigError(f"{label}: {error.full_key} is '???'. Give it a value.") from None
    except RecursionError:
        raise ConfigError(f"{label}: an interpolation refers to itself or is nested too deeply.") from None
    except (OmegaConfBaseException, TypeError, ValueError) as error:  # merging raises the last two bare
        key = getattr(error, "full_key", None)
        cause = str(error).partition("\n")[0].rstrip(".")
        raise ConfigError(f"{label}: {f'{key}: ' if key else ''}{cause}.") from None
