"""The schema follows the option classes."""

import dataclasses
import json
import re
from typing import Literal

import jsonschema
import pytest
import yaml

from shardwise.configs import catalyst21, engine_block, fairscale, json_schema, legacy
from shardwise.configs.sources import bundled
from shardwise.engines import registry
from shardwise.engines.options import Checked, Options, option


@pytest.fixture
def validator():
    schema = json.loads(json.dumps(json_schema()))
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)


def test_the_reference_lists_every_older_setting():
    page = "".join(module.__doc__ for module in (legacy, catalyst21, fairscale))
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
