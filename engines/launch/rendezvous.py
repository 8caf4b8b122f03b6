"""Where ranks find each other. The first node's launcher serves the store, so that it outlives any rank.

Through it, the launchers of several nodes tell each other how their ranks are doing. Each does so in a thread,
because a call to a store that is cut off neither returns nor lets a signal through.
"""

import dataclasses
import json
import threading
import time
import uuid

import torch.distributed as dist

from shardwise.engines.errors import ConfigError
from shardwise.engines.launch.failures import Failure
from shardwise.engines.ranks.store import join_store, serve_store

_JOIN_SECONDS = 900
#: A launcher that is silent for this long is cut off, or dead.
_SILENT_SECONDS = 15.0
#: How long a launcher tries to tell the others of a failure.
_FAREWELL_SECONDS = 5.0
_BEAT_SECONDS = 0.2
_PREFIX = "shardwise/launch"


class Rendezvous:
    def __init__(self, address: str, port: int, ranks: range, world_size: int) -> None:
        self._ranks, self._world_size = ranks, world_size
        #: The first failure that any node's launcher has announced.
        self.remote_failure: Failure | None = None
        self._own_failure: Failure | None = None
        self._ended, self._closed = threading.Event(), threading.Event()
        #: By its first rank, each unfinished launcher that this one listens to: its last word, and when that came.
        self._heard: dict[int, tuple[bytes, float]] = {}
        self._thread: threading.Thread | None = None
        alone = len(ranks) == world_size
        if ranks.start == 0:
            remedy = "Give an address of this machine and a free port."
            store = serve_store(address, port, alone=alone, remedy=remedy)
            self._claim(dist.PrefixStore(_PREFIX, store))
        else:
            store = self._join(address, port)
        self.port = store.port
        self._store: dist.Store | None = dist.PrefixStore(_PREFIX, store)
        if not alone:
            self._heard[0] = b"", time.monotonic()
            self._thread = threading.Thread(
                target=self._keep_in_touch, name="shardwise-launcher", daemon=True
            )
            self._thread.start()

    def silence(self) -> Failure | None:
        """That of a launcher which this one has not heard from for long."""
        for rank, (word, moment) in self._heard.copy().items():
            patience = _JOIN_SECONDS if rank and not word else _SILENT_SECONDS
            if time.monotonic() - moment > patience:
                summary = f"The launcher of rank {rank} has not answered for {patience:g} seconds."
                return Failure(rank, f"{summary} Its node or this one is cut off, or down.", secondary=True)
        return None

    def finish(self, failure: Failure | None) -> Failure | None:
        """Announce how this node's ranks ended. Returns the job's first failure, if there was one.

        The first node keeps the store for as long as the others run.
        """
        if self._thread is None:
            return failure
        self._own_failure = failure
        self._ended.set()
        deadline = None
        while self._thread.is_alive() and (deadline is None or time.monotonic() < deadline):
            if deadline is None and (failure or self.remote_failure):
                deadline = time.monotonic() + _FAREWELL_SECONDS
            if silence := self.silence():
                failure = failure or silence
                break
            self._thread.join(_BEAT_SECONDS)
        return failure if failure and not failure.secondary else self.remote_failure or failure

    def close(self) -> None:
        self._closed.set()
        self._ended.set()
        if self._thread is not None:
            self._thread.join(5 * _BEAT_SECONDS)
        self._store = None

    def _join(self, address: str, port: int) -> dist.TCPStore:
        """The store may still be that of the job before, in which these ranks are taken."""
        remedy = "Start it with the same address and port, and first_rank=0."
        started = time.monotonic()
        while True:
            store = join_store(address, port, seconds=_JOIN_SECONDS, remedy=remedy)
            shared = dist.PrefixStore(_PREFIX, store)
            try:
                is_over = shared.check([f"finished/{self._ranks.start}"])
                if not is_over and self._claim(shared):
                    return store
            except dist.DistError:
                is_over = True
            if time.monotonic() - started > (_JOIN_SECONDS if is_over else _SILENT_SECONDS):
                raise ConfigError(
                    f"Another launcher has started some of the ranks {self._ranks.start} to {self._ranks[-1]} at "
                    f"{address}:{port}. Give each node its own first_rank, and each job its own port."
                )
            time.sleep(5 * _BEAT_SECONDS)

    def _claim(self, store: dist.Store) -> bool:
        if self._ranks.start == 0:
            store.set("world_size", str(self._world_size))
        elif (size := int(store.get("world_size"))) != self._world_size:
            raise ConfigError(f"The first node has world_size={size}, and this one {self._world_size}.")
        name = uuid.uuid4().hex
        return all(store.compare_set(f"rank/{rank}", "", name).decode() == name for rank in self._ranks)

    def _keep_in_touch(self) -> None:
        store, first = self._store, self._ranks.start
        assert store is not None
        try:
            store.set(f"stop/{first}", str(self._ranks.stop))
            while not self._closed.is_set():
                has_ended = self._ended.is_set()
                self._exchange_failures(store)
                self._heard[0] = b"%d" % store.add(f"beat/{first}", 1), time.monotonic()
                if has_ended and first:
                    first = -1  # the store may close as soon as it has this
                    store.add(f"finished/{self._ranks.start}", 1)
                    return
                if not first and self._others_have_finished(store) and has_ended:
                    self._exchange_failures(store)
                    return
                (self._closed if has_ended else self._ended).wait(_BEAT_SECONDS)
        except dist.DistError:
            if first >= 0 and self.remote_failure is None:
                summary = "The launcher of rank 0 has gone, and the store with it."
                self.remote_failure = Failure(0, summary, secondary=True)

    def _exchange_failures(self, store: dist.Store) -> None:
        """As JSON, so that a launcher unpickles nothing from the network. Another node's clock means nothing."""
        if self._own_failure is not None:
            fields = dataclasses.asdict(self._own_failure)
            del fields["pickled_error"], fields["moment"]
            store.compare_set("failure", "", json.dumps(fields))
        if self.remote_failure is None and store.check(["failure"]):
            self.remote_failure = Failure(**json.loads(store.get("failure")))

    def _others_have_finished(self, store: dist.Store) -> bool:
        heard, rank = {0: self._heard[0]}, self._ranks.stop
        while rank < self._world_size:
            has_joined = store.check([f"stop/{rank}"])
            if not store.check([f"finished/{rank}"]):
                word = b"%d" % store.add(f"beat/{rank}", 0) if has_joined else b""
                before = self._heard.get(rank)
                heard[rank] = before if before and before[0] == word else (word, time.monotonic())
            if not has_joined:
                break
            rank = int(store.get(f"stop/{rank}"))
        self._heard = heard
        return len(heard) == 1 and rank >= self._world_size
