"""`single`: one process, plain PyTorch."""

from shardwise.engines.errors import ShardwiseError
from shardwise.engines.options import Options
from shardwise.engines.parallelism import Parallelism
from shardwise.engines.ranks.world import World


class Single(Parallelism):
    def __init__(self, name: str, options: Options, world: World) -> None:
        if world.size > 1:
            raise ShardwiseError(
                f"Engine '{name}' shares no gradients, so these {world.size} ranks would each train another "
                "model. Use engine 'ddp', or start one process."
            )
        super().__init__(name, options, world)
