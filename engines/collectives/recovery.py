"""Tells all ranks that one has failed in the middle of a step, and brings their traffic back in step.

1. The failed rank leaves its cause in the store, and answers every lockstep message with it.
2. A rank that waits for it in a collective finds the cause, and from then on publishes the collectives that it
   starts. The failed rank takes part in each, with zeros or NaN. So the others reach their own error, as they do
   when all run out of memory at different layers, or else their next message, which raises.
3. Once all ranks answer with a failure, each makes up the collectives that it has missed.

No connection is closed, so this works alike on shared memory, gloo and NCCL. It cannot stand in for traffic that
passes the engine by, such as DTensor's. Ranks that part in that lose their connections.
"""

import atexit
import concurrent.futures
import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from shardwise.engines.collectives.base import Collectives
from shardwise.engines.collectives.desync import Deadlocks
from shardwise.engines.collectives.journal import Collective, Journal, decode, encode
from shardwise.engines.collectives.lockstep import Lockstep, cut_short
from shardwise.engines.collectives.watchdog import Watchdog, is_about_a_peer, polling_pause, summary, within
from shardwise.engines.collectives.worker import Worker
from shardwise.engines.compat.distributed import collectives_started
from shardwise.engines.errors import PeerError, ShardwiseError

_ACTIVITY = "recovering from an error"
#: A failed rank holds its error back this long, so that the others hear the cause even if it then ends.
_COURTESY_SECONDS = 2.0
#: How long the others may be silent, if they could be stuck in traffic that is not the engine's.
_FOREIGN_SECONDS = 5.0


class Recovery:
    def __init__(self, lockstep: Lockstep, watchdog: Watchdog, device: torch.device) -> None:
        self._lockstep, self._watchdog, self._device = lockstep, watchdog, device
        #: Groups of this rank whose traffic is in no journal.
        self.foreign_groups: list[dist.ProcessGroup] = []
        #: The messages of this rank's smaller groups, by the group's name.
        self.subgroups: dict[str, Lockstep] = {}
        self._journal = Journal()
        self._lanes: list[Collectives] = []
        self._deadlocks = Deadlocks(lockstep.log, self._journal, lockstep.rank, lockstep.size)
        self._worker = Worker("shardwise-recovery", self._leave)
        self._abstainer = Worker("shardwise-lockstep", lockstep.channel.links.interrupt)
        self._job: concurrent.futures.Future[None] | None = None
        self._cause = "A rank failed."
        #: How many have been overcome. Each has its own part of the store.
        self._failures = 0
        self._publishing = False
        self._entered: float | None = None
        self._lock = threading.Lock()
        self._journal.before_traffic, self._journal.on_interrupt = self._before_collective, self._cut_short
        lockstep.before_traffic, lockstep.on_failure = self._wait, self._join
        lockstep.on_agreement = self._journal.trim
        watchdog.inspections.append(self._inspect)
        self._pid = os.getpid()
        atexit.register(self._at_exit)

    def add(self, collectives: Collectives) -> None:
        collectives.journal = self._journal
        self._journal.counts[collectives.lane] = 0
        self._lanes.append(collectives)
        self._watchdog.interrupts.append(collectives.interrupt)

    @contextlib.contextmanager
    def failing_together(self, activity: str) -> Iterator[None]:
        """If the block raises on any rank, it raises on all."""
        if self._entered is not None:
            yield
            return
        self._lockstep.require_usable(activity)
        self._entered = time.monotonic()
        try:
            yield
            self._lockstep.barrier(f"leaving {activity}")
        except (Exception, KeyboardInterrupt) as error:
            if (
                isinstance(error, Exception)
                and not isinstance(error, ShardwiseError)
                and is_about_a_peer(error)
            ):
                self._raise_any_verdict(activity, error)
            self.report(error, activity)
            raise
        finally:
            self._entered = None

    def report(self, error: BaseException, activity: str) -> None:
        """This rank has abandoned what the others are doing. It costs nothing if they know already."""
        recovering = self._job is not None and not self._job.done()
        if self._watchdog.verdict is None and not recovering and not self._lockstep.after_shared_error:
            self._cause = f"Rank {self._lockstep.rank} failed in {activity}: {summary(error)}"
            concurrent.futures.wait([self._start(self._cause)], _COURTESY_SECONDS)

    def finish_all(self) -> None:
        """Before this rank ends, since the others may need what it is still sending."""
        if self._watchdog.verdict is None and (self._job is None or self._job.done()):
            with contextlib.suppress(ShardwiseError):  # a collective's own function will raise it again
                for lane in self._lanes:
                    lane.finish_all()

    def close(self) -> None:
        atexit.unregister(self._at_exit)
        self._worker.close()
        self._abstainer.close()
        self._lanes, self.foreign_groups, self.subgroups = [], [], {}
        self._journal.follow(None)

    def _at_exit(self) -> None:
        if os.getpid() == self._pid and not hasattr(sys, "last_value"):
            self.finish_all()

    def _raise_any_verdict(self, activity: str, error: Exception) -> None:
        """A rank that gives up hangs up on foreign groups too, whose errors say nothing of the cause."""
        if self.foreign_groups:
            within(_COURTESY_SECONDS, self._watchdog.adopt_verdict)
        if self._watchdog.verdict is not None:
            with self._watchdog.waiting(activity):
                raise error

    def _start(self, cause: str) -> concurrent.futures.Future[None]:
        self._job = self._worker.submit(functools.partial(self._recover, cause))
        return self._job

    def _join(self) -> None:
        self._start("")
        self._wait()

    def _wait(self) -> None:
        if self._job is not None:
            self._job.result()
            self._job = None

    def _before_collective(self, activity: str) -> int:
        self._wait()
        self._watchdog.raise_if_aborted(activity)
        return self._lockstep.log.mark

    def _recover(self, cause: str) -> None:
        store = self._store(self._failures)
        try:
            with self._watchdog.waiting(_ACTIVITY), torch.inference_mode(), _on(self._device):
                self._publish(self._failures)
                store.compare_set("failed", "", cause)
                counts = {str(group.group_name): collectives_started(group) for group in self.foreign_groups}
                counts |= {name: one.calls for name, one in self.subgroups.items()}
                for name, count in counts.items():
                    if int(store.compare_set(f"count/{name}", "", str(count))) != count:
                        self._give_up(cause)
                self._catch_up(store, cause)
        except ShardwiseError:
            raise
        except Exception as error:  # such as no memory for the zeros
            self._give_up(cause or f"Rank {self._lockstep.rank} failed: {summary(error)}")
        with self._lock:
            self._journal.follow(None)
            self._failures, self._publishing = self._failures + 1, False
        self._lockstep.after_shared_error = True

    def _catch_up(self, store: dist.Store, cause: str) -> None:
        abstention = self._abstainer.submit(functools.partial(self._lockstep.abstain, cause))
        for lane in self._lanes:
            lane.finish_all()
        last_news = time.monotonic()
        while True:
            all_published = abstention.done()
            if missed := self._missed(store):
                _, operation, lane = min(missed, key=lambda one: one[:2])
                lane.stand_in(operation)
                last_news = time.monotonic()
            elif all_published:
                return abstention.result()
            elif self.foreign_groups and time.monotonic() - last_news > _FOREIGN_SECONDS:
                self._give_up(cause)
            else:
                self._watchdog.raise_if_aborted(_ACTIVITY)
                concurrent.futures.wait([abstention], polling_pause(self._lockstep.size))

    def _missed(self, store: dist.Store) -> list[tuple[int, Collective, Collectives]]:
        """The next collective of each lane in which another rank is ahead, after its place among all."""
        keys = {lane: f"{lane.lane}/{self._journal.counts[lane.lane]}" for lane in self._lanes}
        found = {lane: decode(store.get(key)) for lane, key in keys.items() if store.check([key])}
        return [(place, Collective.parse(fields), lane) for lane, (place, fields) in found.items()]

    def _give_up(self, cause: str) -> None:
        first = within(
            _COURTESY_SECONDS, lambda: self._store(self._failures).compare_set("failed", "", cause)
        )
        self._watchdog.abort(_out_of_step(first.decode() if first else cause))
        self._watchdog.raise_if_aborted(_ACTIVITY)

    def _cut_short(self, error: BaseException, activity: str) -> None:
        self._watchdog.abort(cut_short(self._lockstep.rank, error, activity))

    def _leave(self) -> None:
        self._watchdog.abort(PeerError(f"{self._cause} Rank {self._lockstep.rank} then left early."))

    def _inspect(self, store: dist.Store, blocked: bool) -> None:
        entered, failures, job = self._entered, self._failures, self._job
        if job is not None and not job.done():
            return
        # On NCCL, a rank may be stuck in any read of a value.
        if blocked or (entered is not None and time.monotonic() - entered > 1):
            if not blocked:
                self._watchdog.adopt_verdict()
            if (failure := self._store(failures)).check(["failed"]):
                self._publish(failures)
                for name, one in self.subgroups.copy().items():
                    awaited, key = one.log.awaited, f"count/{name}"
                    in_vain = (
                        awaited is not None and failure.check([key]) and awaited >= int(failure.get(key))
                    )
                    if in_vain and failures == self._failures:
                        self._watchdog.abort(_out_of_step(failure.get("failed").decode()))
                return
        if text := self._deadlocks.find(store, blocked):
            self._watchdog.abort(ShardwiseError(text))

    def _publish(self, failures: int) -> None:
        store: Any = self._store(failures)

        def write(first: int, operations: list[Collective]) -> None:
            keys = [f"{operation.lane}/{operation.number}" for operation in operations]
            store.multi_set(keys, [encode(pair) for pair in enumerate(operations, first)])

        with self._lock:
            if failures == self._failures and not self._publishing:
                self._publishing = True
                self._journal.follow(write)

    def _store(self, failures: int) -> dist.Store:
        return dist.PrefixStore(f"failure/{failures}", self._watchdog.store)


def _out_of_step(cause: str) -> PeerError:
    return PeerError(f"{cause} The ranks cannot get back in step, so resume from a checkpoint.")


def _on(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Each thread has a current GPU of its own."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
