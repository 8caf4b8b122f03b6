"""For the planner, until it reads layouts."""

from shardwise.engines.data_parallel.options import FullyShardedOptions, WrapOptions

__all__ = ["FullyShardedOptions", "WrapOptions"]
