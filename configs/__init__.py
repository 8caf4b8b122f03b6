"""Select an engine from YAML: one schema for every host, and the formats of older frameworks."""

from shardwise.configs.loader import engine_block, from_config, load_config
from shardwise.configs.schema import json_schema

__all__ = ["engine_block", "from_config", "json_schema", "load_config"]
