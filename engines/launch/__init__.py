"""Start one process per rank, watch them, and end them all together."""

from shardwise.engines.launch.failures import RankError
from shardwise.engines.launch.launcher import as_under_torchrun, launch, running_as_rank

__all__ = ["RankError", "as_under_torchrun", "launch", "running_as_rank"]
