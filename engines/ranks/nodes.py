"""Which ranks share a node."""

import contextlib
import itertools
import os
import pathlib
import socket

from shardwise.engines.collectives.lockstep import Lockstep
from shardwise.engines.errors import ConfigError


def ranks_per_node(lockstep: Lockstep) -> int:
    """All ranks must call. A launcher's word stands, which may split one machine into several nodes."""
    told = lockstep.gather("counting each node's ranks", (os.environ.get("LOCAL_WORLD_SIZE"), _node()))
    stated, nodes = zip(*told, strict=True)
    if all(stated):
        sizes = [int(size) for size in stated]
    else:
        sizes = [len(list(run)) for _, run in itertools.groupby(nodes)]
        if len(sizes) > len(set(nodes)):
            raise ConfigError(
                "The ranks of a node are not neighbours, so no run of ranks stays on one node. "
                "Number them node by node, as `srun --distribution=block` does, or set 'shard_size'."
            )
    if len(set(sizes)) > 1:
        raise ConfigError(
            f"The nodes run different numbers of ranks, from {min(sizes)} to {max(sizes)}. "
            "Start as many on each, or set 'shard_size'."
        )
    return sizes[0]


def _node() -> tuple[str | None, ...]:
    """Containers on different machines may have one name, which the kernel's boot tells apart."""
    boot = None
    with contextlib.suppress(OSError):
        boot = pathlib.Path("/proc/sys/kernel/random/boot_id").read_text()
    return socket.gethostname(), boot, *map(os.environ.get, ("GROUP_RANK", "NODE_RANK", "SLURM_NODEID"))
