"""The schema and the reference page follow the option classes.

After changing an option, run `python -m tests.configs.test_schema` to rewrite the table in docs/yaml.md.
"""

import dataclasses
import json
import re
from pathlib import Path
from typing import Literal, get_args, get_origin

import jsonschema
import pytest
import yaml

from shardwise.configs import catalyst21, engine_block, json_schema, legacy
from shardwise.configs.schema import option_classes
from shardwise.configs.sources import bundled
from shardwise.configs.spelling import option_class_in
from shardwise.engines import registry
from shardwise.engines.options import Checked, Options, alternatives, option, option_types

PAGE = Path(__file__).parents[2] / "docs" / "yaml.md"
TABLE = re.compile(r"(?<=<!-- options -->\n).*(?=<!-- /options -->)", re.DOTALL)
#: The engines that have an option of all engines, and refuse it or do nothing with it.
NOT_ACTED_ON = {
    **dict.fromkeys(("find_unused_parameters", "transport", "on_drift"), ("single", "xla_fsdp")),
    **dict.fromkeys(("scaler", "compile", "device", "master_weights"), ("xla_fsdp",)),
    **dict.fromkeys(("bucket_mb", "reduce_dtype"), ("single", "xla_fsdp")),
    **dict.fromkeys(("sync_bn", "timeout"), ("single",)),
}


def _takes(annotation):
    words = {bool: "bool", int: "integer", float: "number", str: "string", type(None): "null"}
    found = []
    for member in alternatives(annotation):
        origin, arguments = get_origin(member), get_args(member)
        if origin is Literal:
            found += [f"`{choice}`" for choice in arguments]
        elif origin in (list, dict):
            found.append(f"{'list' if origin is list else 'mapping'} of ({_takes(arguments[-1])})")
        elif member in words or option_class_in(member):
            found.append(words.get(member, "mapping"))
    return re.sub(r"\((\w+)\)", r"\1s", ", ".join(found)).replace(" of ()", "")


def _rows(options, prefix=""):
    for field in dataclasses.fields(options):
        annotation = option_types(options)[field.name]
        takes = _takes(annotation)
        default = "" if field.default is dataclasses.MISSING else f"`{json.dumps(field.default)}`"
        yield f"`{prefix}{field.name}`", takes, default.replace('"', ""), field.metadata["description"]
        if nested := option_class_in(annotation):
            yield from _rows(nested, f"{prefix}{field.name}.")


def option_table():
    classes = dict(option_classes())
    owners = {}
    for name, options in classes.items():
        for row in _rows(options):
            owners.setdefault(row, []).append(f"`{name}`")
    aliases = {name: [] for name in classes}
    for spelling, name in registry.engine_spellings().items():
        aliases.get(name, []).append(f"`{spelling}`")
    names = ", ".join(first + (f" ({', '.join(rest)})" if rest else "") for first, *rest in aliases.values())
    lines = ["| option | engines | takes | default | meaning |", "|---|---|---|---|---|"]
    lines.append(f"| `name` | all | {names} | | The engine. Aliases are in brackets. |")
    for (key, *rest), engines in owners.items():
        idle = ", ".join(f"`{name}`" for name in NOT_ACTED_ON.get(key.strip("`").partition(".")[0], ()))
        acting = ", ".join(engines) if len(engines) < len(classes) else f"not {idle}" if idle else "all"
        lines.append(f"| {key} | {acting} | {' | '.join(rest)} |")
    return "\n".join(lines) + "\n"


@pytest.fixture
def validator():
    schema = json.loads(json.dumps(json_schema()))
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)


def test_the_reference_lists_every_option():
    assert TABLE.search(PAGE.read_text())[0] == option_table(), "run: python -m tests.configs.test_schema"


def test_the_reference_lists_every_older_setting():
    page = PAGE.with_name("migrating.md").read_text()
    catalyst = (*catalyst21.CATALYST_ENGINES, *catalyst21.DDP_KWARGS, *catalyst21.PIPE_KWARGS)
    for key in (*legacy.KEYS, *legacy.FURTHER_KEYS, *legacy.LOOP_KEYS, *catalyst):
        assert re.search(rf"[`.]{re.escape(key)}[`:]", page), key


def test_the_schema_accepts_every_bundled_file_and_its_resolved_block(validator):
    for name, path in bundled().items():
        assert validator.is_valid(yaml.safe_load(path.read_text())), name
        assert validator.is_valid({"engine": engine_block(name)}), name


@pytest.mark.parametrize(
    ("engine", "valid"),
    [
        ("zero3", True),
        ({"name": "${strategy}", "precision": 16, "timeout": "${seconds}"}, True),
        ("fsdb", False),
        ({"name": "ddp", "cpu_offload": True}, False),
        ({"name": "ddp", "timeout": 0}, False),
        ({"name": "fsdp", "scaler": {"init": 1}}, False),
        ({"name": "fsdp", "precision": "fp8"}, False),
    ],
)
def test_the_schema_judges_as_the_loader_does(validator, engine, valid):
    assert validator.is_valid({"engine": engine}) is valid


@dataclasses.dataclass(kw_only=True)
class Layout(Checked):
    group_size: int = option(1, "Ranks in a group.", above=0)
    plan: dict[str, Literal["by_row", "by_column"]] | None = option(None, "A style per module pattern.")


@dataclasses.dataclass(kw_only=True)
class GossipOptions(Options):
    layout: Layout | None = option(None, "How ranks are grouped.")


@pytest.fixture
def gossip():
    parallelism = type("Gossip", (registry.parallelism_class("ddp"),), {"options_class": GossipOptions})
    registry.register_parallelism("gossip", parallelism)
    yield
    del registry._entries()["gossip"]


@pytest.mark.usefixtures("gossip")
def test_a_third_party_engine_and_its_nested_options_need_no_further_code(saved):
    path = saved("engine:\n  name: Gossip\n  Layout:\n    Group-Size: '2'\n    plan: {Blocks.*.Up-1: BY-ROW}")
    block = engine_block(path, ["engine.layout.plan.Blocks.*.down=by_column"])
    plan = {"Blocks.*.Up-1": "by_row", "Blocks.*.down": "by_column"}
    assert block["layout"] == {"group_size": 2, "plan": plan}
    jsonschema.validate({"engine": block}, json_schema())


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(lambda _: option_table(), PAGE.read_text()))
