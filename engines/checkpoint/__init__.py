"""One checkpoint format for every engine and every number of ranks, on a disk or in an object store."""

from shardwise.engines.checkpoint.background import BackgroundSave
from shardwise.engines.checkpoint.checkpoints import Checkpoints
from shardwise.engines.checkpoint.folder import Draft, is_checkpoint, merge, remove
from shardwise.engines.checkpoint.history import ancestors, in_order, inspect, latest
from shardwise.engines.checkpoint.manifest import MANIFEST
from shardwise.engines.checkpoint.plain_files import export, peek
from shardwise.engines.checkpoint.storage import Location, is_url, locate

__all__ = [
    "MANIFEST",
    "BackgroundSave",
    "Checkpoints",
    "Draft",
    "Location",
    "ancestors",
    "export",
    "in_order",
    "inspect",
    "is_checkpoint",
    "is_url",
    "latest",
    "locate",
    "merge",
    "peek",
    "remove",
]
