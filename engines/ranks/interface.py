"""The network interface on which gloo listens.

gloo takes the address of this node's name, which on many clusters is a loopback address. The interface through
which a rank reaches the store is one that the other nodes reach too.
"""

import contextlib
import datetime
import ipaddress
import os
import socket
from collections.abc import Iterator

import torch.distributed as dist

from shardwise.engines.errors import PeerError, ShardwiseError

VARIABLE = "GLOO_SOCKET_IFNAME"


class GlooInterface:
    def __init__(self) -> None:
        self._known = False
        self._name: str | None = None

    @contextlib.contextmanager
    def chosen(self, store: dist.Store, size: int, timeout: datetime.timedelta) -> Iterator[None]:
        """All ranks must call, around making gloo groups. The user's own choice stands."""
        if not self._known:
            self._name = loopback() if size == 1 else _agree(store, size, timeout)
            self._known = True
        name = None if VARIABLE in os.environ else self._name
        if name is not None:
            os.environ[VARIABLE] = name
        try:
            yield
        except RuntimeError as error:
            used = (
                f"interface '{os.environ[VARIABLE]}'" if VARIABLE in os.environ else "its default interface"
            )
            raise PeerError(
                f"gloo could not connect the ranks on {used}: {str(error).splitlines()[0]} If all ranks are "
                f"running, set {VARIABLE} on each node to an interface through which the nodes reach each other."
            ) from error
        finally:
            if name is not None:
                del os.environ[VARIABLE]


def loopback() -> str | None:
    return next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)


def _agree(store: dist.Store, size: int, timeout: datetime.timedelta) -> str | None:
    """On the store's own node, its name may mean loopback. That node learns its address from the others."""
    if (server := _server_of(store)) is None:
        return None
    meeting = dist.PrefixStore("shardwise/interface", store)
    own, target = _route_to(server)
    beside_the_store = own == target or ipaddress.ip_address(own).is_loopback
    if not beside_the_store:
        meeting.set("address", target)
    meetings, place = divmod(meeting.add("arrived", 1) - 1, size)
    if place == size - 1:
        meeting.set(f"complete/{meetings}", "")
    if VARIABLE in os.environ:
        return None
    if beside_the_store:
        try:
            meeting.wait([f"complete/{meetings}"], timeout)
        except dist.DistError as error:
            raise PeerError(
                f"Not all ranks used their engine within {timeout.total_seconds():g} s. "
                "All ranks must call the engine's methods together, in the same order."
            ) from error
        if not meeting.check(["address"]):
            return loopback()
        own, _ = _route_to(meeting.get("address").decode())
    return _interface_with(own)


def _server_of(store: dist.Store) -> str | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else None


def _route_to(server: str) -> tuple[str, str]:
    """This node's address towards `server`, and the address of that. Connecting a UDP socket sends nothing."""
    with contextlib.suppress(socket.gaierror):
        # IPv4 first, as gloo takes an interface's first address.
        for family, kind, _, _, target in sorted(socket.getaddrinfo(server, 1, type=socket.SOCK_DGRAM)):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                return probe.getsockname()[0], str(target[0])
    if VARIABLE in os.environ:
        return "127.0.0.1", server
    raise ShardwiseError(
        f"This node has no route to {server}, so it cannot tell which interface gloo should use. "
        f"Set {VARIABLE} on each node to an interface through which the nodes reach each other."
    )


def _interface_with(address: str) -> str:
    import psutil  # type: ignore[import-untyped,unused-ignore]  # which a single node does without

    for name, addresses in psutil.net_if_addrs().items():
        if any(one.address.partition("%")[0] == address.partition("%")[0] for one in addresses):
            return name
    raise ShardwiseError(
        f"No interface of this node has {address}, through which it reaches the others. Set {VARIABLE}."
    )
