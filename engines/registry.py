"""Which parallelism and which options an engine name stands for."""

import dataclasses
import functools
import importlib.metadata
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from shardwise.engines.errors import ConfigError, suggest
from shardwise.engines.options import Options, option_types
from shardwise.engines.parallelism import Parallelism

ENTRY_POINT_GROUP = "shardwise.parallelisms"
_PRESETS = "shardwise.engines.data_parallel.parallelism"

_watchers: list[Callable[[], object]] = []


@dataclasses.dataclass
class _Registration:
    #: The class, or "module:attribute" so that nothing is imported before it is asked for.
    target: type[Parallelism] | str
    aliases: tuple[str, ...] = ()


@functools.cache
def _entries() -> dict[str, _Registration]:
    entries = {
        "single": _Registration(f"{_PRESETS}:Single"),
        "ddp": _Registration(f"{_PRESETS}:DataParallel"),
        "oss": _Registration(f"{_PRESETS}:ShardedOptimizer", ("zero1", "zero")),
        "sharded_ddp": _Registration(f"{_PRESETS}:ShardedGradients", ("zero2", "ddp_sharded")),
        "fsdp": _Registration(f"{_PRESETS}:FullySharded", ("zero3",)),
        "pipeline": _Registration("shardwise.engines.pipeline:Pipeline", ("pipe",)),
        "xla_fsdp": _Registration("shardwise.engines.xla:XlaFullySharded"),
        "auto": _Registration("shardwise.engines.planning.auto:Auto"),
    }
    for entry_point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
        entries.setdefault(entry_point.name, _Registration(entry_point.value))
    return entries


def register_parallelism(name: str, parallelism: type[Parallelism], *, aliases: Iterable[str] = ()) -> None:
    """Make `parallelism` an engine named `name`, in this process.

    Args:
        name: In lower case, with underscores.
        parallelism: A subclass of `Parallelism`.
        aliases: Further names for it.

    Raises:
        ConfigError: A name is taken, or is spelled otherwise.
    """
    entry = _Registration(parallelism, tuple(aliases))
    if _entries().get(name) == entry:
        return
    for spelling in (name, *entry.aliases):
        if spelling in engine_spellings():
            raise ConfigError(f"An engine named '{spelling}' exists already. Choose another name.")
        if spelling != _normalised(spelling):
            raise ConfigError(f"Engine names are lower case with underscores. Use '{_normalised(spelling)}'.")
    _entries()[name] = entry
    for watcher in _watchers:
        watcher()


def watch(callback: Callable[[], object]) -> None:
    """Call `callback` after each later registration, so that a host can list the new engine."""
    _watchers.append(callback)


def registered_classes() -> dict[str, tuple[type[Parallelism], tuple[str, ...]]]:
    """What `register_parallelism` was given in this process, which a new process would not know."""
    return {name: (e.target, e.aliases) for name, e in _entries().items() if not isinstance(e.target, str)}


def engine_names() -> list[str]:
    """The canonical name of every engine, built-in ones first."""
    return list(_entries())


def engine_spellings() -> dict[str, str]:
    """The canonical name for every name and alias."""
    return {spelling: name for name, entry in _entries().items() for spelling in (name, *entry.aliases)}


def canonical_name(name: str) -> str:
    spellings = engine_spellings()
    if _normalised(name) not in spellings:
        raise ConfigError(f"Unknown engine {name!r}. {suggest(name, spellings)}")
    return spellings[_normalised(name)]


def parallelism_class(name: str) -> type[Parallelism]:
    target = _entries()[canonical_name(name)].target
    if not isinstance(target, str):
        return target
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError) as error:
        raise ConfigError(f"Engine '{name}' points at {target}, which does not import: {error}") from error


def options_class(name: str) -> type[Options]:
    return parallelism_class(name).options_class


def build_options(name: str, values: Mapping[str, Any]) -> Options:
    """Check `values` as the options of engine `name`."""
    name = canonical_name(name)
    for key in values:
        check_option_name(name, key)
    return options_class(name)(**values)


def check_option_name(name: str, key: str) -> None:
    """Refuse a key that is no option of engine `name`, naming the engines that have it."""
    known = option_types(options_class(name))
    if key in known:
        return
    owners = [f"'{other}'" for other in engine_names() if key in _option_names(other)]
    if owners:
        raise ConfigError(
            f"Option '{key}' belongs to engine {' or '.join(owners)}, not '{name}'. "
            "Remove it or change the engine."
        )
    raise ConfigError(f"Unknown option '{key}' for engine '{name}'. {suggest(key, known)}")


def _option_names(name: str) -> Iterable[str]:
    try:
        return option_types(options_class(name))
    except ConfigError:  # a broken third-party engine must not hide the error at hand
        return ()


def _normalised(name: object) -> str:
    return str(name).strip().lower().replace("-", "_")
