"""Start one process per rank, watch them, and end them all together."""

from shardwise.engines.launch.failures import RankError
from shardwise.engines.launch.launcher import launch, running_as_rank

__all__ = ["RankError", "launch", "running_as_rank"]
