"""Finds and calls the class or function that a block's `_target_` names."""

import difflib
import inspect
import pydoc
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import hydra_slayer

from shardwise.configs.spelling import canonical_value
from shardwise.engines.errors import ConfigError, ShardwiseError, suggest

if TYPE_CHECKING:
    Block = dict[str, Any]
else:
    Block = dict[str, object]  # `Checked` tests values with isinstance, which refuses Any
#: `_target_`, a dotted path, and the keyword arguments to call it with.
Target = Block
_EMPTY = inspect.Parameter.empty
_TAKE_TEXT = ("str", "Literal", "Any", "Path", "PathLike")


def checked_target(key: str, block: Any) -> Target:
    """Find the factory and check the argument names now, which costs less than starting the ranks."""
    if not isinstance(block, dict) or not isinstance(block.get("_target_"), str):
        raise ConfigError(
            f"'{key}' needs a '_target_', the dotted path of the class or function that makes it."
        )
    try:
        parameters = inspect.signature(locate(key, block)).parameters
    except (TypeError, ValueError) as error:
        if isinstance(error, ConfigError):
            raise
        return block  # a built-in without a signature
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    for name, value in block.items():
        if name not in (*parameters, "_target_", "_mode_", "_var_") and not takes_any:
            raise ConfigError(
                f"Unknown key '{key}.{name}' for {block['_target_']}. {suggest(name, parameters)}"
            )
        if not name.startswith("_"):
            block[name] = as_annotated(f"{key}.{name}", value, parameters.get(name))
    return block


def as_annotated(key: str, value: Any, parameter: inspect.Parameter | None) -> Any:
    """Takes a number out of its quotes, where the parameter's annotation or default asks for one."""
    if isinstance(value, dict) and isinstance(value.get("_target_"), str) and pydoc.locate(value["_target_"]):
        return checked_target(key, value)
    if isinstance(value, list):
        return [as_annotated(key, entry, parameter) for entry in value]
    if not isinstance(value, str):
        return value
    annotation, default = (parameter.annotation, parameter.default) if parameter else (_EMPTY, _EMPTY)
    if annotation is not _EMPTY:
        kinds = set(re.findall(r"\w+", str(annotation)))
        is_number = bool(kinds & {"int", "float"}) and kinds.isdisjoint(_TAKE_TEXT)
    elif default is not _EMPTY and default is not None:
        first = default[0] if isinstance(default, tuple | list) and default else default
        is_number = type(first) in (int, float)
    else:
        is_number = key.startswith(("optimizer.", "scheduler."))
    number = canonical_value(value, float) if is_number else value
    if isinstance(number, str) and annotation in (int, float, "int", "float"):
        raise ConfigError(f"'{key}' takes a number, not {value!r}.")
    return number


def locate(key: str, block: Target) -> Callable[..., Any]:
    path = block["_target_"]
    try:
        factory = pydoc.locate(path)
    except pydoc.ErrorDuringImport as error:
        raise ConfigError(f"{key}: importing {path} failed: {error.value!r}") from error
    if not callable(factory):
        module, _, name = path.rpartition(".")
        near = difflib.get_close_matches(name, dir(pydoc.locate(module)), n=1)
        hint = (
            f"Did you mean '{module}.{near[0]}'?"
            if near
            else "Is its module beside the config, or installed?"
        )
        raise ConfigError(f"{key}: there is no class or function '{path}'. {hint}")
    return factory


def build_callable(key: str, block: Target) -> Any:
    """A class makes the callable; a function is the callable."""
    built = build(key, block, "call" if inspect.isclass(locate(key, block)) else "partial")
    if not callable(built):
        raise ConfigError(
            f"{key}: {type(built).__name__} cannot be called. Name a function, or give it __call__."
        )
    return built


def build(key: str, block: Target, mode: str, *first: Any) -> Any:
    try:
        built = hydra_slayer.get_from_params(**{"_mode_": mode, **block})
        return built(*first) if first else built
    except Exception as error:
        # hydra-slayer wraps what a factory raises in a message that lists every argument.
        cause = error.__cause__ if error.__cause__ and str(error).startswith("Factory '") else error
        kind = "" if isinstance(cause, ShardwiseError) else f"{type(cause).__name__}: "
        raise ConfigError(f"{key}: {kind}{cause}") from cause


def expect(key: str, built: Any, kind: type) -> Any:
    if not isinstance(built, kind):
        raise ConfigError(f"{key}: its _target_ made a {type(built).__name__}, not a torch {kind.__name__}.")
    return built
