"""Every engine as a Lightning strategy. Importing this registers `shardwise_<name>` with Trainer and Fabric."""

from shardwise.plugins.lightning.averaging import ShardedWeightAveraging
from shardwise.plugins.lightning.legacy import (
    DDPFullyShardedStrategy,
    DDPShardedStrategy,
    DDPSpawnShardedStrategy,
    ShardedNativeMixedPrecisionPlugin,
)
from shardwise.plugins.lightning.registration import register_strategies
from shardwise.plugins.lightning.strategy import ShardwiseStrategy

__all__ = [
    "DDPFullyShardedStrategy",
    "DDPShardedStrategy",
    "DDPSpawnShardedStrategy",
    "ShardedNativeMixedPrecisionPlugin",
    "ShardedWeightAveraging",
    "ShardwiseStrategy",
]

register_strategies()
