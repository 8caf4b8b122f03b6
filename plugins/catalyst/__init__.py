"""Every shardwise engine under Catalyst 22.4. Importing this gives `catalyst-run` the short names."""

try:
    from catalyst.registry import REGISTRY
except ModuleNotFoundError as error:
    if error.name != "catalyst":
        raise
    raise ModuleNotFoundError(
        "Catalyst is not installed. Run: pip install 'pip<24.1' && pip install 'shardwise[catalyst]'",
        name="catalyst",
    ) from None

from shardwise.plugins.catalyst.catalyst21 import (
    FullySharedDataParallelFairScaleEngine,
    PipelineParallelFairScaleEngine,
    SharedDataParallelFairScaleAMPEngine,
    SharedDataParallelFairScaleEngine,
)
from shardwise.plugins.catalyst.checkpoint import ShardwiseCheckpointCallback
from shardwise.plugins.catalyst.engine import ShardwiseEngine
from shardwise.plugins.catalyst.optimizer import ShardwiseOptimizerCallback

__all__ = [
    "FullySharedDataParallelFairScaleEngine",
    "PipelineParallelFairScaleEngine",
    "ShardwiseCheckpointCallback",
    "ShardwiseEngine",
    "ShardwiseOptimizerCallback",
    "SharedDataParallelFairScaleAMPEngine",
    "SharedDataParallelFairScaleEngine",
]

REGISTRY.add(**{name: globals()[name] for name in __all__})
