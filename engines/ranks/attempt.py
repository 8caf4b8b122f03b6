"""A part of the store that no earlier process group has written to.

torchrun keeps its store across restarts, so a restarted rank would read its dead peers' addresses. Its
restart count cannot name the attempt: a node that restarts because another one failed does not count it.
"""

import time
import uuid

import torch.distributed as dist

from shardwise.engines.collectives.watchdog import polling_pause
from shardwise.engines.errors import PeerError


def fresh_store(store: dist.Store, rank: int, world_size: int, seconds: float) -> dist.Store:
    """Every rank must call this. Rank 0 draws a prefix and gives it to each rank that greets it anew."""
    meeting = dist.PrefixStore("shardwise/attempt", store)
    name = uuid.uuid4().hex
    deadline = time.monotonic() + seconds
    if rank > 0:
        meeting.set(f"greeting/{rank}", name)
        while not meeting.check([f"answer/{name}"]):
            _pause(deadline, "0", seconds, world_size)
        name = meeting.get(f"answer/{name}").decode()
        meeting.set(f"{name}/{rank}", "")
    else:
        missing = list(range(1, world_size))
        while missing := [peer for peer in missing if not meeting.check([f"{name}/{peer}"])]:
            for peer in missing:
                if meeting.check([f"greeting/{peer}"]):  # it may be a dead rank's: then nobody confirms
                    meeting.set(f"answer/{meeting.get(f'greeting/{peer}').decode()}", name)
            _pause(deadline, ", ".join(map(str, missing)), seconds, 1)
    return dist.PrefixStore(name, store)


def _pause(deadline: float, missing: str, seconds: float, pollers: int) -> None:
    if time.monotonic() > deadline:
        raise PeerError(
            f"Rank {missing} did not set up its engine within {seconds:g} s. "
            "Create the engine on every rank, or raise 'timeout'."
        )
    time.sleep(polling_pause(pollers))
