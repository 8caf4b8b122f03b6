"""This process's place among the ranks: its device, its process groups and their lifetime."""

import atexit
import contextlib
import datetime
import functools
import os
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist

from shardwise.engines.collectives import Collectives, connect
from shardwise.engines.collectives.local_sockets import connect_locally
from shardwise.engines.collectives.lockstep import Lockstep
from shardwise.engines.collectives.watchdog import Watchdog
from shardwise.engines.compat.distributed import default_store, set_group_timeout
from shardwise.engines.errors import ShardwiseError
from shardwise.engines.options import Options
from shardwise.engines.ranks.attempt import fresh_store

#: The groups of engines that were dropped without `close`, whose threads would poll for good.
_abandoned: list[contextlib.ExitStack] = []
os.register_at_fork(after_in_child=_abandoned.clear)


class World:
    """Adopts the default process group, or makes it from torchrun's variables, or stands alone.

    The engine's traffic uses groups of its own, which carry its `timeout` and cannot interleave with the
    user's collectives. They are made on first use, so reading `rank` or `device` involves no other rank.
    """

    def __init__(self, options: Options) -> None:
        self._options = options
        self._timeout = datetime.timedelta(seconds=options.timeout)
        while _abandoned:
            _abandoned.pop().close()
        self._cleanup = contextlib.ExitStack()
        self._default_cleanup = contextlib.ExitStack()
        self._collectives: dict[object, Collectives] = {}
        self._locksteps: dict[object, Lockstep] = {}
        self._watchdog: Watchdog | None = None
        self._pid = os.getpid()
        self.device = _choose_device(options.device)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        else:  # NCCL's groups must end on all ranks together, which garbage collection does not do
            weakref.finalize(self, _abandoned.append, self._cleanup).atexit = False
        if not dist.is_initialized() and "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            self._make_default_group()
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.size = dist.get_world_size() if dist.is_initialized() else 1

    @functools.cached_property
    def lockstep(self) -> Lockstep:
        if self.size == 1:
            return Lockstep(None, None)
        group = self.new_group(backend="gloo")
        self._watchdog = self._watch(group)
        return self._connect_lockstep(group)

    def separate_lockstep(self) -> Lockstep:
        """For another thread, whose messages fall anywhere among those of training. All ranks must call."""
        if self.size == 1:
            return Lockstep(None, None)
        group = self.new_group(backend="gloo")
        return Lockstep(group, self._watch(group))

    def lockstep_of(self, partition: Sequence[Sequence[int]]) -> Lockstep:
        """Messages within this rank's part of `partition`. All ranks must make the first call together."""
        parts = tuple(map(tuple, partition))
        if len(parts) == 1:
            return self.lockstep
        if parts not in self._locksteps:
            self.lockstep.exchange("connecting the ranks")
            alone = len(parts) == self.size
            self._locksteps[parts] = (
                Lockstep(None, None) if alone else self._connect_lockstep(self.new_group(parts, "gloo"))
            )
        return self._locksteps[parts]

    def waiting(self, activity: str) -> AbstractContextManager[None]:
        """Wrap a blocking call to torch.distributed, so that its failure names the rank at fault."""
        return self._watchdog.waiting(activity) if self._watchdog is not None else contextlib.nullcontext()

    def collectives(self, partition: Sequence[Sequence[int]] | None = None, *, lane: str = "") -> Collectives:
        """Bulk traffic within this rank's part of `partition`, or among all ranks.

        All ranks must make the first call for a partition together. Traffic in different lanes need not keep
        one order.
        """
        parts = tuple(map(tuple, partition or [range(self.size)]))
        if (parts, lane) not in self._collectives:
            self.lockstep.exchange("connecting the ranks")
            group = self.new_group(parts) if dist.is_initialized() else None
            shared = self._options.transport == "auto"
            waiting: Any = self._watchdog.waiting if self._watchdog is not None else contextlib.nullcontext
            made = connect(group, self.device, waiting, shared_memory=shared, timeout=self._options.timeout)
            self._cleanup.callback(made.close)
            self._collectives[parts, lane] = made
        return self._collectives[parts, lane]

    def new_group(
        self, partition: Sequence[Sequence[int]] | None = None, backend: str = ""
    ) -> dist.ProcessGroup:
        """The group of this rank's part of `partition`. All ranks must call."""
        nccl = self.device.type == "cuda" and "nccl" in dist.get_backend_config()
        backend = backend or ("nccl" if nccl else "gloo")
        # Connecting waits for the slowest rank's imports, which a short timeout is not meant to bound.
        patient = max(self._timeout, datetime.timedelta(seconds=60))
        for ranks in partition or [range(self.size)]:
            group = dist.new_group(list(ranks), timeout=patient, backend=backend)
            if self.rank in ranks:
                ours = group
        set_group_timeout(ours, self._timeout)
        self._cleanup.callback(_destroy, ours)
        return ours

    def is_outdated(self) -> bool:
        """Whether the process has forked, or has joined or left a group, since this was made."""
        return os.getpid() != self._pid or self.size != (
            dist.get_world_size() if dist.is_initialized() else 1
        )

    def require_group(self) -> None:
        """Give a process that stands alone a group of one, for the parts of torch that need one."""
        if not dist.is_initialized():
            self._init_default_group(dist.HashStore(), 0, 1, self._timeout)

    def close(self) -> None:
        if os.getpid() == self._pid:
            atexit.unregister(self.close)
            self._cleanup.close()
            self._default_cleanup.close()

    def _watch(self, group: dist.ProcessGroup) -> Watchdog:
        store = dist.PrefixStore(f"shardwise/{group.group_name}", default_store())
        watchdog = Watchdog(store, self.rank, self.size, self._options.timeout)
        self._cleanup.callback(watchdog.close)
        return watchdog

    def _connect_lockstep(self, group: dist.ProcessGroup) -> Lockstep:
        options = self._options
        with self.waiting("connecting the ranks"):
            sockets = connect_locally(group, options.timeout, wanted=options.transport == "auto")
        return self._cleanup.enter_context(contextlib.closing(Lockstep(group, self._watchdog, sockets)))

    def _make_default_group(self) -> None:
        timeout = max(self._timeout, datetime.timedelta(seconds=300))
        store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
        store = fresh_store(store, rank, size, timeout.total_seconds())
        self._init_default_group(store, rank, size, timeout)

    def _init_default_group(
        self, store: dist.Store, rank: int, size: int, timeout: datetime.timedelta
    ) -> None:
        backend = "nccl" if self.device.type == "cuda" and dist.is_nccl_available() else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        self._default_cleanup.callback(_destroy, dist.group.WORLD)
        atexit.register(self.close)


def _destroy(group: dist.ProcessGroup | None) -> None:
    # A host that destroys the default group takes all others with it.
    if dist.is_initialized():
        with contextlib.suppress(ValueError):
            dist.destroy_process_group(group)


def _choose_device(wanted: str) -> torch.device:
    adopted_cpu_group = dist.is_initialized() and "nccl" not in dist.get_backend_config()
    if wanted == "cpu" or (wanted == "auto" and (adopted_cpu_group or not torch.cuda.is_available())):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ShardwiseError(f"device='{wanted}' needs CUDA, which torch does not find. Use device='auto'.")
    if ":" in wanted:
        return torch.device(wanted)
    count = torch.cuda.device_count()
    if torch.cuda.current_device() or count == 1:  # chosen by the host, or by a scheduler that shows one GPU
        return torch.device("cuda", torch.cuda.current_device())
    local_rank = int(os.environ.get("LOCAL_RANK", dist.get_rank() % count if dist.is_initialized() else 0))
    if local_rank >= count:
        raise ShardwiseError(
            f"This node runs more ranks than its {count} GPUs, and NCCL needs one for each. "
            "Start fewer ranks, or use device='cpu'."
        )
    return torch.device("cuda", local_rank)
