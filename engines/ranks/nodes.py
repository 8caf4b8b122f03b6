"""Which ranks share a node."""

import contextlib
import itertools
import os
import pathlib
import socket

import torch.distributed as dist

from shardwise.engines.collectives.lockstep import Lockstep
from shardwise.engines.compat.distributed import default_store
from shardwise.engines.errors import ConfigError
from shardwise.engines.ranks import environment
from shardwise.engines.ranks.store import meeting_place

#: By process, its local rank.
_counted: dict[int, int] = {}
#: By process, the store that rank 0 must go on serving to the others.
_stores: dict[int, dist.Store] = {}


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


def local_rank() -> int:
    """The launcher's word, or else the number of lower ranks on this node that see the same GPUs.

    Those must ask too, or `announce` themselves.
    """
    if (given := environment.local_rank()) is not None:
        return given
    if os.getpid() not in _counted:
        if (place := announce()) is None:
            return 0
        store, rank = place
        *lower, own = store.multi_get(list(map(str, range(rank + 1))))
        _counted[os.getpid()] = lower.count(own)
    return _counted[os.getpid()]


def announce(seconds: float = 1800) -> tuple[dist.Store, int] | None:
    """Say where this rank runs, unless a launcher has. Returns the store that holds it, and the rank.

    It goes through the store, since no group can be made before the device is known.
    """
    if environment.local_rank() is not None:
        return None
    place = (default_store(), dist.get_rank(), 0) if dist.is_initialized() else meeting_place(seconds)
    if place is None:
        return None
    store = _stores[os.getpid()] = dist.PrefixStore("shardwise/node", place[0])
    store.set(str(place[1]), repr((_node(), os.environ.get("CUDA_VISIBLE_DEVICES"))))
    return store, place[1]


def _node() -> tuple[str | None, ...]:
    """Containers on different machines may have one name, which the kernel's boot tells apart."""
    boot = None
    with contextlib.suppress(OSError):
        boot = pathlib.Path("/proc/sys/kernel/random/boot_id").read_text()
    return socket.gethostname(), boot, *map(os.environ.get, ("GROUP_RANK", "NODE_RANK", "SLURM_NODEID"))
