"""This process's place among the ranks: its device, its connections to the others and their lifetime."""

import atexit
import contextlib
import datetime
import functools
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist

from shardwise.engines.collectives import Collectives, connect
from shardwise.engines.collectives.clock import Clock
from shardwise.engines.collectives.links import GlooLinks, SocketLinks, connect_locally
from shardwise.engines.collectives.lockstep import Lockstep, cut_short
from shardwise.engines.collectives.recovery import Recovery
from shardwise.engines.collectives.watchdog import Watchdog, summary
from shardwise.engines.collectives.worker import close_workers_at_exit
from shardwise.engines.compat.distributed import default_store
from shardwise.engines.errors import PeerError, ShardwiseError
from shardwise.engines.options import Options
from shardwise.engines.ranks.devices import choose_device
from shardwise.engines.ranks.groups import Groups
from shardwise.engines.ranks.nodes import ranks_per_node
from shardwise.engines.ranks.preemption import end_with_torchrun
from shardwise.engines.ranks.store import fresh_store, meeting_place

#: With its process, what closes each engine that was dropped without `close`. Its threads would poll for good.
_abandoned: list[tuple[int, Callable[[], object]]] = []


class World:
    """Adopts the default process group, or makes it from a launcher's variables, or stands alone.

    The engine's traffic uses groups of its own, which carry its `timeout` and cannot interleave with the
    user's collectives. They are made on first use, so reading `rank` or `device` involves no other rank.
    """

    def __init__(self, options: Options) -> None:
        self._options, self._pid = options, os.getpid()
        close_workers_at_exit()
        end_with_torchrun()
        while _abandoned:
            pid, close = _abandoned.pop()
            if pid == self._pid:
                close()
        #: Called by a `close` that no error has caused, once all collectives have ended.
        self.on_close: list[Callable[[], object]] = []
        self._collectives: dict[object, Collectives] = {}
        self._locksteps: dict[object, Lockstep] = {}
        self._watchdog: Watchdog | None = None
        self._recovery: Recovery | None = None
        self.device = choose_device(options.device)
        self.clock = Clock(self.device)
        self._cleanup = contextlib.ExitStack()
        self._groups = Groups(self.device, options.timeout)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        else:  # NCCL's groups must end on all ranks together, which garbage collection does not do
            close = functools.partial(_close, self._cleanup, self._groups, failed=True)
            weakref.finalize(self, _abandoned.append, (self._pid, close)).atexit = False
        seconds = max(options.timeout, 300)
        if not dist.is_initialized() and (place := meeting_place(seconds)):
            self._make_default_group(fresh_store(*place, seconds), *place[1:], seconds)
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.size = dist.get_world_size() if dist.is_initialized() else 1

    @functools.cached_property
    def lockstep(self) -> Lockstep:
        if self.size == 1:
            return Lockstep()
        group = self._groups.make(None, "gloo", interruptible=False)
        self._watchdog = watchdog = self._watch(group)
        watchdog.interrupts.append(self._groups.interrupt)
        watchdog.clock = self.clock
        lockstep = self._connect_lockstep(group)
        self._recovery = Recovery(lockstep, watchdog, self.device)
        self._cleanup.callback(self._recovery.close)
        return lockstep

    @functools.cached_property
    def local_size(self) -> int:
        """How many neighbouring ranks share a node. All ranks must first read it together."""
        return ranks_per_node(self.lockstep)

    def separate_lockstep(self) -> Lockstep:
        """For another thread, whose messages fall anywhere among those of training. All ranks must call."""
        if self.size == 1:
            return Lockstep()
        group = self._groups.make(None, "gloo", interruptible=False)
        links = GlooLinks(group, self._options.timeout)
        return self._cleanup.enter_context(contextlib.closing(Lockstep(group, links, self._watch(group))))

    def lockstep_of(self, partition: Sequence[Sequence[int]]) -> Lockstep:
        """Messages within this rank's part of `partition`. All ranks must make the first call together."""
        parts = tuple(map(tuple, partition))
        if len(parts) == 1:
            return self.lockstep
        if parts not in self._locksteps:
            self.lockstep.barrier("connecting the ranks")
            if len(parts) == self.size:
                self._locksteps[parts] = Lockstep()
            else:
                group = self._groups.make(parts, "gloo", interruptible=False)
                assert self._recovery is not None
                self._locksteps[parts] = self._connect_lockstep(group)
                self._recovery.subgroups[group.group_name] = self._locksteps[parts]
        return self._locksteps[parts]

    def waiting(self, activity: str) -> AbstractContextManager[None]:
        """Wrap a blocking call to torch.distributed, so that its failure names the rank at fault."""
        return self._watchdog.waiting(activity) if self._watchdog is not None else contextlib.nullcontext()

    def failing_together(self, activity: str = "backward") -> AbstractContextManager[None]:
        """All ranks must call. If the block raises on any rank, the others raise `PeerError` by its end.

        Messages and collectives are then in step again. It costs one message.
        """
        if self.lockstep.size == 1 or self._recovery is None:
            return contextlib.nullcontext()
        return self._recovery.failing_together(activity)

    def report_failure(self, error: BaseException, activity: str = "backward") -> None:
        """As an error inside `failing_together`, for one that is noticed outside."""
        if self._recovery is not None:
            self._recovery.report(error, activity)

    def abort(self, error: BaseException, activity: str) -> None:
        """`error` has left the ranks' state torn. Every later message raises, on all of them."""
        verdict = cut_short(self.rank, error, activity)
        self.lockstep.refusal = self.lockstep.refusal or str(verdict)
        if self._watchdog is not None:
            self._watchdog.abort(verdict)

    def collectives(self, partition: Sequence[Sequence[int]] | None = None, *, lane: str = "") -> Collectives:
        """Bulk traffic within this rank's part of `partition`, or among all ranks.

        All ranks must make the first call for a partition together. Traffic in different lanes need not keep
        one order.
        """
        parts = tuple(map(tuple, partition or [range(self.size)]))
        if (parts, lane) not in self._collectives:
            self.lockstep.barrier("connecting the ranks")
            group = self._groups.make(parts) if dist.is_initialized() else None
            shared = self._options.transport == "auto"
            waiting: Any = self._watchdog.waiting if self._watchdog is not None else contextlib.nullcontext
            made = connect(group, self.device, waiting, shared_memory=shared, timeout=self._options.timeout)
            self._cleanup.callback(made.close)
            if self._recovery is not None:
                self._recovery.add(made)
            self._collectives[parts, lane] = made
        return self._collectives[parts, lane]

    def new_group(
        self, partition: Sequence[Sequence[int]] | None = None, backend: str = ""
    ) -> dist.ProcessGroup:
        """The group of this rank's part of `partition`, for the caller's own traffic. All ranks must call."""
        has_peers = self.lockstep.size > 1
        group = self._groups.make(partition, backend)
        if has_peers and self._recovery is not None and group.size() > 1:
            self._recovery.foreign_groups.append(group)
        return group

    def point_to_point_group(
        self, partition: Sequence[Sequence[int]], backend: str = ""
    ) -> dist.ProcessGroup | None:
        """For sends and receives that the caller brings back in step itself. None on a rank in no part.

        All ranks must call.
        """
        self.lockstep.barrier("connecting the ranks")
        return self._groups.make_if_member(partition, backend)

    def is_outdated(self) -> bool:
        """Whether the process has forked, or has joined or left a group, since this was made."""
        size = dist.get_world_size() if dist.is_initialized() else 1
        return os.getpid() != self._pid or self.size != size

    def require_group(self) -> None:
        """Give a process that stands alone a group of one, for the parts of torch that need one."""
        if not dist.is_initialized():
            self._make_default_group(dist.HashStore(), 0, 1, self._options.timeout)

    def close(self, *, failed: bool = False) -> None:
        """After an error, which may be one that is being handled, no group waits for the other ranks.

        If a rank says that it has `failed` and the others do not close too, it also aborts an adopted NCCL group.
        """
        if os.getpid() != self._pid:
            return
        atexit.unregister(self._close_at_exit)
        self._end(sys.exception(), failed)

    def _close_at_exit(self) -> None:
        if os.getpid() == self._pid:
            self._end(getattr(sys, "last_value", None), False)

    def _end(self, error: BaseException | None, failed: bool) -> None:
        if isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code):
            error = None
        if self._recovery is not None and error is None and not failed:
            self._recovery.finish_all()
        watchdog = self._watchdog
        broken = watchdog is not None and watchdog.verdict is not None
        for callback in self.on_close if error is None and not (failed or broken) else ():
            with contextlib.suppress(ShardwiseError):
                callback()
        if watchdog is not None and not broken and error is not None and not isinstance(error, PeerError):
            watchdog.leave(f"Rank {self.rank} raised {summary(error)}")
        _close(self._cleanup, self._groups, failed=failed or broken or error is not None, ends_job=failed)

    def _watch(self, group: dist.ProcessGroup) -> Watchdog:
        store = dist.PrefixStore(f"shardwise/{group.group_name}", default_store())
        watchdog = Watchdog(store, self.rank, self.size, self._options.timeout)
        self._cleanup.callback(watchdog.close)
        return watchdog

    def _connect_lockstep(self, group: dist.ProcessGroup) -> Lockstep:
        options = self._options
        with self.waiting("connecting the ranks"):
            sockets = connect_locally(group, options.timeout, wanted=options.transport == "auto")
        links = SocketLinks(sockets) if sockets else GlooLinks(group, options.timeout)
        return self._cleanup.enter_context(contextlib.closing(Lockstep(group, links, self._watchdog)))

    def _make_default_group(self, store: dist.Store, rank: int, size: int, seconds: float) -> None:
        self._groups.make_default(store, rank, size, datetime.timedelta(seconds=seconds))
        atexit.register(self._close_at_exit)


def _close(cleanup: contextlib.ExitStack, groups: Groups, **how: bool) -> None:
    try:
        cleanup.close()
    finally:
        groups.close(**how)
