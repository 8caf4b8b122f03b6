"""Where ranks find each other. The launcher hosts the store, so that it outlives any rank."""

import contextlib
import dataclasses
import datetime
import json
import socket
import time

import torch.distributed as dist

from shardwise.engines.errors import ShardwiseError
from shardwise.engines.launch.failures import Failure

_JOIN_SECONDS = 900
#: How long the first node keeps the store for the others after its own ranks have finished.
_LINGER_SECONDS = 300
_FAILURE, _FINISHED = "shardwise/launch/failure", "shardwise/launch/finished"


class Rendezvous:
    """The store, and through it what the launchers of several nodes tell each other."""

    def __init__(self, address: str, port: int, ranks: range, world_size: int) -> None:
        self._ranks, self._world_size = ranks, world_size
        self._alone = len(ranks) == world_size
        if ranks.start == 0:
            self._store: dist.TCPStore | None = _host(address, port, self._alone)
        else:
            self._store = _join(address, port)
        self.port = self._store.port

    def remote_failure(self) -> Failure | None:
        """The first failure that any node's launcher has announced."""
        if self._alone or self._store is None:
            return None
        try:
            if self._store.check([_FAILURE]):
                return Failure(**json.loads(self._store.get(_FAILURE)))
        except dist.DistError:
            self._store = None
            return Failure(0, "The launcher of rank 0 has gone, and the store with it.", witness=True)
        return None

    def finish(self, failure: Failure | None) -> Failure | None:
        """Announce how this node's ranks ended. Returns the job's first failure, if there was one."""
        if self._alone or self._store is None:
            return failure
        with contextlib.suppress(dist.DistError):
            if failure is not None:
                # As JSON: nothing that comes from the network is unpickled.
                fields = dataclasses.asdict(failure)
                del fields["pickled_error"]
                self._store.compare_set(_FAILURE, "", json.dumps(fields))
            first = self.remote_failure()
            self._store.add(_FINISHED, len(self._ranks))
            since = time.monotonic()
            while self._ranks.start == 0 and self._store.add(_FINISHED, 0) < self._world_size:
                first = first or self.remote_failure()
                if time.monotonic() - since > (5 if first else _LINGER_SECONDS):
                    break
                time.sleep(0.1)
            if failure is None or failure.witness:
                return first or self.remote_failure()
        return failure

    def close(self) -> None:
        self._store = None


def _host(address: str, port: int, alone: bool) -> dist.TCPStore:
    # TCPStore would listen on every interface whatever its address, so it is handed a bound socket.
    try:
        family, *_, resolved = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
        # A node's own name often resolves to loopback there, which would lock the other nodes out.
        exact = alone or address in ("localhost", resolved[0])
        listener = socket.create_server(resolved[:2] if exact else ("", port), family=family)
    except OSError as error:
        raise ShardwiseError(
            f"Cannot listen on {address}:{port}: {error.strerror}. "
            "Give an address of this machine and a free port."
        ) from None
    port = listener.getsockname()[1]
    return dist.TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def _join(address: str, port: int) -> dist.TCPStore:
    # TCPStore's own retries cannot be interrupted by Ctrl-C.
    deadline = time.monotonic() + _JOIN_SECONDS
    while True:
        try:
            socket.create_connection((address, port), timeout=5).close()
            return dist.TCPStore(address, port, timeout=datetime.timedelta(seconds=60))
        except OSError as error:
            if isinstance(error, socket.gaierror) or time.monotonic() > deadline:
                raise ShardwiseError(
                    f"Cannot reach the first node at {address}:{port}: {error}. "
                    "Start it with the same address and port, and first_rank=0."
                ) from None
            time.sleep(0.2)
