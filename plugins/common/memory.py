"""Whether the nodes have the memory to hold a run's whole model and optimizer state when it ends."""

import collections
import contextlib
import math
import os
import socket
from collections.abc import Iterable, Iterator
from pathlib import Path

from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.engines import Engine
from shardwise.engines.hosting import format_bytes, is_dtensor, local, parameters_of

_CGROUPS = Path("/sys/fs/cgroup")


def shortage(
    engine: Engine, models: Iterable[nn.Module], optimizers: Iterable[Optimizer], *, copies: int | None = None
) -> str | None:
    """All ranks must call. Says what is lacking, if a node could not hold what `release` would gather.

    With `copies`, it asks about that many whole copies on rank 0's node instead of one on each rank.
    """
    if engine.world_size == 1:
        return None
    parameters = {parameter for model in models for parameter in model.parameters()}
    # Weights that are whole on the CPU already take no more.
    moved = [p for p in parameters if copies or is_dtensor(p) or p.device.type != "cpu"]
    weights = sum(parameter.numel() * parameter.element_size() for parameter in moved)
    state = sum(_whole_state_bytes(engine, optimizer) for optimizer in optimizers)
    own = socket.gethostname(), free_bytes(), _own_allowance(), weights, state
    told = engine.all_gather_object(own, label="checking the memory for whole weights")
    # Optimizer state arrives as a message and is then unpacked, so for a moment a rank has it twice.
    each = max(row[3] for row in told) + (1 if copies else 2) * max(row[4] for row in told)
    counts = {told[0][0]: copies} if copies else collections.Counter(row[0] for row in told)
    for node, free, allowance, _, _ in told:
        count = counts.get(node, 0)
        if count and count * each > (free := min(free, count * allowance)):
            return (
                f"Gathering the whole model and optimizer state would take {format_bytes(count * each)} of "
                f"memory on {node}, which has {format_bytes(max(free, 0))} free."
            )
    return None


def free_bytes() -> float:
    """The least of what the machine has available and what its limits leave to this process."""
    return min(_allowances())


def _own_allowance() -> float:
    """What `ulimit -v`, which some schedulers set, leaves to this process."""
    import psutil  # type: ignore[import-untyped,unused-ignore]  # which a lone rank does without

    if not hasattr(psutil, "RLIMIT_AS"):
        return math.inf
    process = psutil.Process()
    limit, _ = process.rlimit(psutil.RLIMIT_AS)
    return math.inf if limit == psutil.RLIM_INFINITY else limit - process.memory_info().vms


def _allowances() -> Iterator[float]:
    import psutil

    with contextlib.suppress(AttributeError, ValueError):  # Windows has no sysconf
        yield os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    yield psutil.virtual_memory().available
    # A container or a SLURM job sees the machine's memory, and is killed at the limit of a control group.
    for folder in _control_groups():
        for limit, used in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
            with contextlib.suppress(OSError, KeyError, ValueError):  # "max" is no limit
                yield int((folder / limit).read_text()) - _figures(folder / "memory.stat")[used]


def _control_groups() -> Iterator[Path]:
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", "memory"):
                own = Path(path.lstrip("/"))
                yield from (_CGROUPS / controllers / group for group in (own, *own.parents))


def _figures(path: Path) -> dict[str, int]:
    return {name: int(number) for name, number, *_ in map(str.split, path.read_text().splitlines())}


def _whole_state_bytes(engine: Engine, optimizer: Optimizer) -> float:
    """From the bytes that this rank holds for each of its elements."""
    held = elements = total = 0
    stored = dict(optimizer.state.items())
    for parameter in parameters_of(optimizer):
        total += parameter.numel() * parameter.requires_grad
        shard, entry = engine.parallelism.state_shard(parameter), stored.get(parameter)
        if shard is not None and entry:
            held += sum(local(one).nbytes for one in entry.values() if isinstance(one, Tensor) and one.ndim)
            elements += shard.values.numel()
    return total * held / elements if elements else 0
