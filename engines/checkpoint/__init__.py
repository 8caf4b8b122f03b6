"""One checkpoint format for every engine and every number of ranks."""

from shardwise.engines.checkpoint.background import BackgroundSave
from shardwise.engines.checkpoint.checkpoints import Checkpoints
from shardwise.engines.checkpoint.exporting import export
from shardwise.engines.checkpoint.history import latest

__all__ = ["BackgroundSave", "Checkpoints", "export", "latest"]
