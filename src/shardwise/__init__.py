"""Change one string, get the same weights as one plain process, in less memory."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardwise.configs import from_config
    from shardwise.engines import Engine, create_engine
    from shardwise.engines.errors import CheckpointError, ConfigError, PeerError, ShardwiseError
    from shardwise.engines.launch import RankError, launch
    from shardwise.engines.planning import plan
    from shardwise.engines.ranks.preemption import Preempted, Preemption

__all__ = [
    "CheckpointError",
    "ConfigError",
    "Engine",
    "PeerError",
    "Preempted",
    "Preemption",
    "RankError",
    "ShardwiseError",
    "create_engine",
    "from_config",
    "launch",
    "plan",
]

# Resolved on first use, so that `shardwise --help` does not wait for torch.
_HOMES = {
    "configs": ["from_config"],
    "engines": ["Engine", "create_engine"],
    "engines.errors": ["CheckpointError", "ConfigError", "PeerError", "ShardwiseError"],
    "engines.launch": ["RankError", "launch"],
    "engines.planning": ["plan"],
    "engines.ranks.preemption": ["Preempted", "Preemption"],
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"shardwise.{module}"), name)
    raise AttributeError(f"module 'shardwise' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
