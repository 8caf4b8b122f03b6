"""The engine block's schema. It is read off the engines' option classes, so it cannot fall behind them."""

import dataclasses
import types
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from shardwise.configs.spelling import DTYPE_SPELLINGS
from shardwise.engines.errors import ConfigError
from shardwise.engines.options import Options, alternatives, option_types
from shardwise.engines.registry import engine_names, engine_spellings, options_class

_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", types.NoneType: "null"}
_INTERPOLATION = {"$ref": "#/definitions/interpolation"}


def option_classes() -> Iterator[tuple[str, type[Options]]]:
    """The options of each engine that imports. One that does not is reported when it is chosen."""
    for name in engine_names():
        try:
            yield name, options_class(name)
        except ConfigError:
            continue


def annotation_of(key: str) -> Any:
    """The annotation of an option in the first engine that has it, or None."""
    if key in option_types(Options):
        return option_types(Options)[key]
    return next((option_types(one)[key] for _, one in option_classes() if key in option_types(one)), None)


def plain(value: Any) -> Any:
    """Options as dicts and lists. Unlike `dataclasses.asdict`, it copies no class or function."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: plain(entry) for key, entry in value.items()}
    return [plain(entry) for entry in value] if isinstance(value, list | tuple) else value


def json_schema() -> dict[str, Any]:
    """A JSON Schema (draft 7) of a file with an `engine` block, for completion and checks in editors.

    Returns:
        The schema, with the options of every registered engine.
    """
    spellings = engine_spellings()
    name = {"description": "The engine.", "anyOf": [{"enum": list(spellings)}, _INTERPOLATION]}
    per_engine = []
    for engine, options in option_classes():
        names = [spelling for spelling, canonical in spellings.items() if canonical == engine]
        block = _object_schema(options)
        block["properties"] = {"name": {}, **block["properties"]}
        per_engine.append(
            {"if": {"properties": {"name": {"enum": names}}, "required": ["name"]}, "then": block}
        )
    long_form = {
        "type": "object",
        "properties": {"name": name, **_object_schema(Options)["properties"]},
        "allOf": per_engine,
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "shardwise config",
        "type": "object",
        "properties": {"engine": {"if": {"type": "string"}, "then": name, "else": long_form}},
        "definitions": {"interpolation": {"type": "string", "pattern": r"\$\{.+\}"}},
    }


def _object_schema(options: type) -> dict[str, Any]:
    properties = {}
    for field in dataclasses.fields(options):
        schema = _value_schema(option_types(options)[field.name], field.metadata.get("above"))
        if "description" in field.metadata:
            schema["description"] = field.metadata["description"]
        if type(field.default) in _JSON_TYPES:
            schema["default"] = field.default
        properties[field.name] = schema
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _value_schema(annotation: Any, above: float | None = None) -> dict[str, Any]:
    choices: list[dict[str, Any]] = []
    for member in alternatives(annotation):
        origin, arguments = get_origin(member), get_args(member)
        if origin is Literal:
            others = [other for choice in arguments for other in DTYPE_SPELLINGS.get(choice, ())]
            choices.append({"enum": [*arguments, *(int(one) if one.isdigit() else one for one in others)]})
        elif origin is list:
            choices.append({"type": "array", "items": _value_schema(arguments[0])})
        elif origin is dict:
            choices.append({"type": "object", "additionalProperties": _value_schema(arguments[1])})
        elif isinstance(member, type) and dataclasses.is_dataclass(member):
            choices.append(_object_schema(member))
        elif member in _JSON_TYPES:  # classes and functions can be given in Python only
            bound = {"exclusiveMinimum": above} if above is not None and member in (int, float) else {}
            choices.append({"type": _JSON_TYPES[member], **bound})
        elif member in (Any, object):
            choices.append({})
    return {"anyOf": [*choices, _INTERPOLATION]}
