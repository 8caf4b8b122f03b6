"""The store on which ranks meet: a launcher's, or one that rank 0 serves."""

import datetime
import os
import socket
import time
import uuid

import torch.distributed as dist

from shardwise.engines.collectives.watchdog import polling_pause
from shardwise.engines.errors import ConfigError, PeerError, ShardwiseError
from shardwise.engines.ranks.environment import Task, has_torchrun_variables, scheduled_task

#: They last as long as their process, so that a rank that is ahead cannot join one that is about to close.
_stores: dict[tuple[int, str, int], dist.TCPStore] = {}


def meeting_place(seconds: float) -> tuple[dist.Store, int, int] | None:
    """The store, rank and size that a launcher's variables give. None for a process that stands alone."""
    if task := scheduled_task():
        return _store_of(task, seconds), task.rank, task.size
    if not has_torchrun_variables():
        return None
    if os.environ["WORLD_SIZE"] == "1":  # whatever port its neighbours have taken
        return dist.HashStore(), 0, 1
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise ConfigError(
            f"RANK and WORLD_SIZE make this process one of several ranks, and {missing[0]} does not say "
            "where they meet. Set it too, or unset those."
        )
    return next(dist.rendezvous("env://", timeout=datetime.timedelta(seconds=seconds)))


def _store_of(task: Task, seconds: float) -> dist.TCPStore:
    """That of the tasks of srun or mpirun, which rank 0 serves."""
    address, port = task.address(), task.port()
    remedy = "Set MASTER_ADDR to an address of the node with rank 0, and MASTER_PORT to a free port there."
    if (key := (os.getpid(), address, port)) not in _stores:
        if task.rank == 0:
            _stores[key] = serve_store(address, port, alone=task.on_one_node, remedy=remedy, shared=True)
        else:
            _stores[key] = join_store(address, port, seconds=seconds, remedy=remedy)
        _stores[key].set_timeout(datetime.timedelta(seconds=seconds))
    return _stores[key]


def serve_store(address: str, port: int, *, alone: bool, remedy: str, shared: bool = False) -> dist.TCPStore:
    """`alone` says that no other node will join. If `shared`, torch's own rendezvous on that port reuses it."""
    # TCPStore would listen on every interface whatever its address, so it is handed a bound socket.
    try:
        family, *_, resolved = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
        # A node's own name often resolves to loopback there, which would lock the other nodes out.
        if alone or address in ("localhost", resolved[0]):
            listener = socket.create_server(resolved[:2], family=family, backlog=socket.SOMAXCONN)
        else:  # and they may resolve it to either kind of address
            both = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if both else family
            listener = socket.create_server(
                ("", port), family=family, dualstack_ipv6=both, backlog=socket.SOMAXCONN
            )
    except OSError as error:
        raise ShardwiseError(f"Cannot listen on {address}:{port}: {error.strerror}. {remedy}") from None
    port = listener.getsockname()[1]
    return dist.TCPStore(
        address,
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=shared,
        master_listen_fd=listener.detach(),
    )


def join_store(address: str, port: int, *, seconds: float, remedy: str) -> dist.TCPStore:
    # TCPStore's own retries cannot be interrupted by Ctrl-C.
    deadline = time.monotonic() + seconds
    while True:
        try:
            socket.create_connection((address, port), timeout=5).close()
            return dist.TCPStore(address, port, timeout=datetime.timedelta(seconds=60))
        except (OSError, dist.DistError) as error:
            if isinstance(error, socket.gaierror) or time.monotonic() > deadline:
                raise ShardwiseError(
                    f"Cannot reach the first node at {address}:{port}: {error}. {remedy}"
                ) from None
            time.sleep(0.2)


def fresh_store(store: dist.Store, rank: int, world_size: int, seconds: float) -> dist.Store:
    """All ranks must call. A part that no earlier process group has written to, under a prefix that rank 0 draws.

    torchrun keeps its store across restarts, so a restarted rank would read its dead peers' addresses. Its
    restart count cannot name the attempt: a node that restarts because another one failed does not count it.
    """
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
