"""Print the engine block of a config: resolved, validated and in canonical spelling."""

import argparse
import json
import os

from omegaconf import OmegaConf

from shardwise.configs import json_schema
from shardwise.configs.loader import printable_block
from shardwise.engines.errors import ConfigError

EXAMPLE = """
    shardwise config train.yaml engine.precision=bf16
    shardwise config --schema > engine.schema.json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--schema", action="store_true", help="print a JSON Schema for editors instead")


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    """`CONFIG [CONFIG ...] [key=value ...]`, for every command that reads a config."""
    parser.add_argument(
        "config",
        nargs="*",
        metavar="CONFIG | key=value",
        help="YAML files or bundled configs such as gpt, of which later ones win, then overrides",
    )


def sources_and_overrides(arguments: argparse.Namespace) -> tuple[list[str], list[str]]:
    words: list[str] = arguments.config
    # Sweeps name their folders lr=0.1, so a path can hold an equals sign too.
    count = next((i for i, word in enumerate(words) if "=" in word and not os.path.isfile(word)), len(words))
    if count == 0:
        raise ConfigError("No config given. Name a YAML file, or a bundled config such as gpt.")
    return words[:count], words[count:]


def run(arguments: argparse.Namespace) -> None:
    if arguments.schema:
        print(json.dumps(json_schema(), indent=2))
    else:
        block = printable_block(*sources_and_overrides(arguments))
        print(OmegaConf.to_yaml(json.loads(json.dumps(block))), end="")
