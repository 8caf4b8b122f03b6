"""The engine, and what a third party needs to add a parallelism to it."""

from shardwise.engines.engine import Engine, create_engine
from shardwise.engines.options import Options, option
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.registry import register_parallelism

__all__ = ["Engine", "Options", "Parallelism", "create_engine", "option", "register_parallelism"]
