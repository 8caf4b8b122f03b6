"""The process groups that an engine has made, and how they end."""

import contextlib
import datetime
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist

from shardwise.engines.collectives.base import bulk_backend, is_nccl
from shardwise.engines.collectives.links import disconnect
from shardwise.engines.collectives.watchdog import polling_pause, within
from shardwise.engines.compat.distributed import default_store, forget_aborted, set_group_timeout
from shardwise.engines.ranks.interface import GlooInterface

#: How long a rank that closes waits for the others to close too, and then how long an abort may take.
_CLOSING_SECONDS = 10.0


class Groups:
    def __init__(self, device: torch.device, timeout: float) -> None:
        self._device, self._timeout = device, datetime.timedelta(seconds=timeout)
        self._interface = GlooInterface()
        self._default: dist.ProcessGroup | None = None
        self._gloo: list[dist.ProcessGroup] = []
        self._nccl: list[dist.ProcessGroup] = []
        #: The gloo groups that `interrupt` hangs up on.
        self._interruptible: list[dist.ProcessGroup] = []
        self._aborted = False
        #: A key of the store that all ranks derive alike.
        self._name = ""

    def make_default(self, store: dist.Store, rank: int, size: int, timeout: datetime.timedelta) -> None:
        nccl = self._device.type == "cuda" and dist.is_nccl_available()
        with contextlib.nullcontext() if nccl else self._interface.chosen(store, size, timeout):
            backend = "nccl" if nccl else "gloo"
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        self._default = dist.group.WORLD

    def make(
        self, partition: Sequence[Sequence[int]] | None, backend: str = "", *, interruptible: bool = True
    ) -> dist.ProcessGroup:
        """The group of this rank's part of `partition`. All ranks must call."""
        group = self.make_if_member(partition, backend, interruptible=interruptible)
        assert group is not None
        return group

    def make_if_member(
        self, partition: Sequence[Sequence[int]] | None, backend: str = "", *, interruptible: bool = True
    ) -> dist.ProcessGroup | None:
        backend = backend or bulk_backend(self._device)
        size = dist.get_world_size()
        # Connecting waits for the slowest rank's imports, which a short timeout is not meant to bound.
        patient = max(self._timeout, datetime.timedelta(seconds=60))
        gloo = backend == "gloo"
        with contextlib.ExitStack() as settings:
            if gloo:
                settings.enter_context(self._interface.chosen(default_store(), size, patient))
                settings.enter_context(_starting_patient_threads())
            made = [dist.new_group(list(ranks), patient, backend) for ranks in partition or [range(size)]]
        if (ours := next((group for group in made if isinstance(group, dist.ProcessGroup)), None)) is None:
            return None
        set_group_timeout(ours, self._timeout)
        (self._gloo if gloo else self._nccl).append(ours)
        if gloo and interruptible:
            self._interruptible.append(ours)
        if not self._name and ours.size() == size:
            self._name = ours.group_name
        return ours

    def interrupt(self) -> None:
        """From any thread, and for good: fail all that waits on these groups."""
        for group in self._interruptible:
            disconnect(group)
        self._abort()

    def close(self, *, failed: bool, ends_job: bool = False) -> None:
        """Destroying an NCCL group is a collective, so unless all ranks get here in good order, they abort.

        With `ends_job`, so does an adopted default group, which its owner would hang in destroying.
        """
        default, self._default = self._default, None
        # A framework that destroys the default group takes all others with it.
        if dist.is_initialized():
            on_nccl = is_nccl(self._device, dist.group.WORLD)
            if default is None and on_nccl and ends_job and self._name and not self._all_close():
                default = dist.group.WORLD
            if default is not None:
                (self._nccl if on_nccl else self._gloo).insert(0, default)
            self._end(failed)
        self._gloo, self._nccl, self._interruptible, self._name = [], [], [], ""

    def _end(self, failed: bool) -> None:
        if failed and self._device.type == "cuda":  # gloo would wait for collectives on GPU tensors
            for group in self._interruptible:
                disconnect(group)
        if self._nccl and (failed or self._aborted or not self._all_close()):
            if not failed and self._device.type == "cuda":  # the others may need what this rank has queued
                within(_CLOSING_SECONDS, lambda: torch.cuda.synchronize(self._device))
            store = self._store()
            within(1, lambda: store.compare_set("ending", "", "abort"))
            self._abort()
        for group in sorted([*self._gloo[::-1], *self._nccl[::-1]], key=lambda one: one is dist.group.WORLD):
            if self._aborted and group in self._nccl:
                within(1, functools.partial(_unless_gone, forget_aborted, group))
            else:
                _unless_gone(dist.destroy_process_group, group)

    def _abort(self) -> None:
        """All at once, because an abort may wait for the kernels of another group (PyTorch issue 119797).

        In threads, since NCCL's own way to group calls holds for one thread, and torch aborts in another.
        """
        self._aborted |= bool(self._nccl)
        within(_CLOSING_SECONDS, *(group.abort for group in self._nccl))

    def _all_close(self) -> bool:
        """The first rank that knows decides for all."""
        if dist.get_world_size() == 1:
            return True
        store, size = self._store(), dist.get_world_size()

        def agree() -> bool:
            deadline = time.monotonic() + _CLOSING_SECONDS
            is_last = store.add("closing", 1) == size
            while not is_last and not store.check(["ending"]) and time.monotonic() < deadline:
                time.sleep(polling_pause(size))
            return store.compare_set("ending", "", "destroy" if is_last else "abort") == b"destroy"

        return bool(within(_CLOSING_SECONDS + 5, agree))

    def _store(self) -> dist.Store:
        return dist.PrefixStore(f"shardwise/{self._name}", default_store())


@contextlib.contextmanager
def _starting_patient_threads() -> Iterator[None]:
    """Threads that this one starts inside preempt no other when they wake.

    With no core to spare, gloo's would interrupt the sender that woke it, and spin on the lock which that holds.
    """
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(OSError):  # a sandbox may forbid it
            if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _unless_gone(end: Callable[[dist.ProcessGroup], None], group: dist.ProcessGroup) -> None:
    with contextlib.suppress(ValueError):
        end(group)
