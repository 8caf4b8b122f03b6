"""Makes each installed Lightning package accept our strategy, as an instance and by name."""

from typing import Any

from shardwise.engines import registry
from shardwise.plugins.lightning.hosts import installed_hosts
from shardwise.plugins.lightning.legacy import OLD_NAMES
from shardwise.plugins.lightning.strategy import ShardwiseStrategy


def register_strategies() -> None:
    for host in installed_hosts():
        host.module("strategies").DDPStrategy.register(ShardwiseStrategy)
    _register_names()
    registry.watch(_register_names)


def _register_names() -> None:
    names: dict[str, dict[str, Any]] = dict(OLD_NAMES)
    for spelling, engine in registry.engine_spellings().items():
        names[f"shardwise_{spelling}"] = {"name": engine}
    for engine in registry.engine_names():
        for method in ("spawn", "fork"):
            names.setdefault(f"shardwise_{engine}_{method}", {"name": engine, "start_method": method})
    for host in installed_hosts():
        strategies = host.module("strategies")
        known = strategies.STRATEGY_REGISTRY if host.is_fabric else strategies.StrategyRegistry
        for name, arguments in names.items():
            if name not in known:
                description = f"shardwise's '{arguments['name']}' engine"
                known.register(name, _build, description, arguments=arguments)


def _build(arguments: dict[str, Any]) -> ShardwiseStrategy:
    """The registry keeps the keyword `name` for itself."""
    return ShardwiseStrategy(**arguments)
