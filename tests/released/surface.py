"""Lists what programs may rely on. `python -m tests.released.surface` prints it, to pin a release."""

import argparse
import dataclasses
import importlib
import inspect
import json
import re
import typing

import shardwise
from shardwise import cli
from shardwise.cli.recipe import Recipe
from shardwise.configs import json_schema

PACKAGES = [
    "shardwise",
    *(f"shardwise.{name}" for name in ("configs", "demo", "testing", "engines")),
    *(
        f"shardwise.engines.{name}"
        for name in ("checkpoint", "collectives", "fsdp", "launch", "pipeline", "planning", "xla")
    ),
    "shardwise.plugins.catalyst",
    "shardwise.plugins.lightning",
]
ENGINES = ["single", "ddp", "oss", "sharded_ddp", "fsdp", "pipeline", "xla_fsdp", "auto"]
ALIASES = ["zero", "zero1", "zero2", "zero3", "ddp_sharded", "pipe"]


def arguments(function):
    """[name, kind, default] for each argument. The default is None where there is none."""
    return [
        [one.name, one.kind.name, None if one.default is one.empty else _text(one.default)]
        for one in inspect.signature(function).parameters.values()
    ]


def members(holder, names=None):
    """The arguments of each public method, and None for each other public member."""
    names = names or [name for name in dir(holder) if not name.startswith("_")]
    kind = holder if isinstance(holder, type) else type(holder)
    return {
        name: arguments(found) if inspect.isfunction(found := getattr(kind, name, None)) else None
        for name in names
        if hasattr(holder, name)
    }


def exports():
    found = {}
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            value = getattr(package, name)
            function = value.__init__ if isinstance(value, type) else value
            ours = inspect.isfunction(function) and function.__module__.startswith("shardwise")
            found[f"{package.__name__}.{name}"] = arguments(function) if ours else None
    return found


def objects():
    """What a loop holds, and what docs/extending.md tells an engine's author to use."""
    from torch import nn

    with shardwise.create_engine("single", precision="fp16", device="cpu") as engine:
        parallelism, model = engine.parallelism, engine.prepare(nn.Linear(1, 1))
        return {
            "Engine": members(engine),
            "Parallelism": members(parallelism),
            "replicas": members(
                parallelism.replicas, ["start_all_reduce", "start_reduce_scatter", "start_all_gather"]
            ),
            "lockstep": members(parallelism.world.lockstep, ["any", "gather", "broadcast"]),
            "shard": members(parallelism.shard(model.weight)),
            "scaler": members(engine.scaler, ["scale", "state_dict", "load_state_dict"]),
            "loader": members(engine.prepare_loader([]), ["state_dict", "load_state_dict"]),
            "average": members(
                engine.average_weights(model),
                ["update", "applied", "copy_to_model", "full_state_dict", "load_full_state_dict", "count"],
            ),
        }


def defaults(options_class, prefix=""):
    found, hints = {}, typing.get_type_hints(options_class)
    for field in dataclasses.fields(options_class):
        hint = hints[field.name]
        for nested in filter(dataclasses.is_dataclass, [hint, *typing.get_args(hint)]):
            found |= defaults(nested, f"{prefix}{field.name}.")
        if field.default is not dataclasses.MISSING:
            found[prefix + field.name] = _text(field.default)
        else:
            found[prefix + field.name] = (
                "required" if field.default_factory is dataclasses.MISSING else "made"
            )
    return found


def choices(schema, path=""):
    """Each `key=value` that an enumeration in the JSON schema allows."""
    if isinstance(schema, list):
        return {found for entry in schema for found in choices(entry, path)}
    if not isinstance(schema, dict):
        return set()
    found = {f"{path}={value}" for value in schema.get("enum", ())}
    for key, value in schema.items():
        for name, entry in value.items() if key == "properties" else [(path, value)]:
            found |= choices(entry, name)
    return found


def flags(command):
    parser = argparse.ArgumentParser()
    importlib.import_module(f"shardwise.cli.{command}").add_arguments(parser)
    return {
        name: _text(action.default)
        for position, action in enumerate(sorted(parser._actions, key=lambda one: bool(one.option_strings)))
        for name in action.option_strings or [f"argument {position}"]
    }


def surface():
    return {
        "exports": {"shardwise": exports()},
        "objects": objects(),
        "options": {name: defaults(type(shardwise.create_engine(name).options)) for name in ENGINES},
        "aliases": {"engine": {alias: shardwise.create_engine(alias).name for alias in ALIASES}},
        "choices": {"schema": dict.fromkeys(sorted(choices(json_schema())), "allowed")},
        "flags": {command: flags(command) for command in cli.COMMANDS},
        "keys": {"train": defaults(Recipe)},
    }


def _text(value):
    return re.sub(r" at 0x\w+", "", repr(value))


if __name__ == "__main__":
    for section, holders in surface().items():
        for holder, entries in holders.items():
            for name, value in entries.items():
                print(json.dumps([section, holder, name, value]))
