"""`launch`: one function on every rank, and one verdict when they end."""

import contextlib
import os
import pickle
import signal
import sys
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from shardwise.engines.errors import ConfigError
from shardwise.engines.launch.failures import Failure, causes_first
from shardwise.engines.launch.job import pack
from shardwise.engines.launch.processes import RankProcesses
from shardwise.engines.launch.rendezvous import Rendezvous
from shardwise.engines.ranks import interface
from shardwise.engines.ranks.environment import has_torchrun_variables, scheduled_task
from shardwise.engines.ranks.preemption import Preempted, end_with_torchrun, handling

Result = TypeVar("Result")

#: How long a secondary failure is held back in case the cause is about to report too.
_CAUSE_SECONDS = 3.0
#: How long ranks get to clean up before they are killed.
_GRACE_SECONDS = 3.0


def running_as_rank() -> bool:
    """Whether torchrun, srun, mpirun, `launch` or a host has already started this process as a rank."""
    return dist.is_initialized() or has_torchrun_variables() or scheduled_task() is not None


@contextlib.contextmanager
def as_under_torchrun() -> Iterator[None]:
    """Inside, a task of srun or mpirun has torchrun's variables. Elsewhere this does nothing."""
    task = None if dist.is_initialized() else scheduled_task()
    variables = {} if task is None else task.variables()
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def launch(
    fn: Callable[..., Result],
    world_size: int | None = None,
    *args: Any,
    address: str = "127.0.0.1",
    port: int = 0,
    first_rank: int = 0,
    local_world_size: int | None = None,
) -> Result:
    """Call `fn(*args)` on `world_size` new processes, which get torchrun's variables.

    In a process that is a rank already, `fn` is just called. A task of srun or mpirun is one unless it gives
    `local_world_size`. For several nodes, call this on each.

    Ranks do not run the script again. They inherit the environment, the working directory, `sys.path`, `sys.argv`,
    imported plugins and registered parallelisms. Of torch they inherit the default dtype and device, the matmul
    precision, deterministic mode, the random state if the script has seeded it, and the switches of `torch.backends`,
    such as `benchmark`, `deterministic`, `allow_tf32`, `fp32_precision` and the enabled attention kernels. Unless
    `OMP_NUM_THREADS` is set, they split the CPU's threads evenly. Whatever a rank has started ends with it.

    The launcher serves the store on which ranks meet, so that it outlives any rank. On one machine the store and gloo
    listen on loopback only. Nodes wait 15 minutes for the first one, which at the end waits as long as they answer.

    Args:
        fn: It travels by cloudpickle, as `args` do, so closures work and each rank gets a copy of its own.
        world_size: The ranks of all nodes together. By default one for each GPU, or 1.
        *args: For `fn`.
        address: Where the node with rank 0 listens.
        port: Its port. One node takes a free one.
        first_rank: The global rank of this node's first process.
        local_world_size: The ranks on this node, by default all.

    Returns:
        Rank 0's result, and None on the other nodes. A process that was a rank already gets its own.

    Raises:
        RankError: A rank raised, was killed or stalled, and all were ended. If a node is cut off, every launcher
            raises within 30 seconds of the engine's `timeout`. If only ranks got a signal and stopped for it, its
            `error` is `Preempted`.
        KeyboardInterrupt: Ctrl-C was passed on, and the ranks have ended. Once one has left by it, the others get
            3 seconds. A second Ctrl-C kills them, as does SIGKILL to the launcher.
        Preempted: SIGTERM, SIGUSR1 or SIGHUP was passed on, and the ranks did not handle it and return. A launcher
            that is cut off ends even those that handle it, once the other nodes have been silent for 15 seconds.
        ConfigError: The sizes do not fit together, nodes disagree on them, or the system is not POSIX.
    """
    if not callable(fn):
        raise ConfigError(f"launch takes a function, not {fn!r}. Write launch(train, 2), without calling it.")
    if dist.is_initialized() or has_torchrun_variables() or (local_world_size is None and running_as_rank()):
        with as_under_torchrun():
            _warn_of_other_size(world_size)
            end_with_torchrun()
            return fn(*args)
    if os.name != "posix":
        raise ConfigError("launch needs Linux or another POSIX system. Start the ranks with torchrun.")
    if world_size is None:
        world_size = max(torch.cuda.device_count(), 1)
    ranks = _ranks_here(world_size, first_rank, local_world_size, port)
    job = pack(fn, args)
    with (
        contextlib.closing(Rendezvous(address, port, ranks, world_size)) as rendezvous,
        contextlib.closing(RankProcesses()) as processes,
    ):
        shared = _environment(address, rendezvous.port, ranks, world_size)
        own = {rank: {"RANK": str(rank), "LOCAL_RANK": str(rank - first_rank)} for rank in ranks}
        try:
            with _passing_on_signals(processes) as received:
                processes.start(job, {rank: shared | own[rank] for rank in ranks})
                del job
                failure = _watch(processes, rendezvous, received)
        except KeyboardInterrupt:
            processes.send_signal(signal.SIGKILL)
            rendezvous.finish(Failure(first_rank, f"The launcher of rank {first_rank} was interrupted."))
            raise
        failure = rendezvous.finish(failure)
        if failure and not (received and failure.follows_from(received)):
            raise failure.as_error()
        if signal.SIGINT in received:
            signal.raise_signal(signal.SIGINT)  # which now takes its usual course
        if failure:
            raise Preempted(received[0])
        return pickle.loads(processes.results.get(0, pickle.dumps(None)))


def _watch(processes: RankProcesses, rendezvous: Rendezvous, received: list[int]) -> Failure | None:
    """Wait until every rank has ended or one has failed. Returns the first cause."""
    failures = processes.failures
    while processes.running and all(failure.is_agreed for failure in failures.values()):
        processes.poll()
        # Ranks that handle a signal would wait for a node that is cut off until their timeout.
        if remote := rendezvous.remote_failure or (rendezvous.silence() if received else None):
            failures.setdefault(remote.rank, remote)
    if not failures:
        return None
    deadline = time.monotonic() + _CAUSE_SECONDS
    while all(failure.secondary for failure in failures.values()):
        silent = sorted(processes.running.keys() - failures.keys())
        if not silent:
            break
        if time.monotonic() > deadline:
            _show_stacks(processes, silent)
            break
        processes.poll()
    # What ranks raise on being stopped explains nothing, but a death that is only seen now may.
    before = set(failures)
    processes.stop(None if signal.SIGINT in received else signal.SIGTERM, _GRACE_SECONDS)
    first, *others = causes_first(f for f in failures.values() if f.rank in before or not f.traceback)
    for other in others:
        if not other.secondary and other.summary.split(" ", 2)[2:] != first.summary.split(" ", 2)[2:]:
            print(other.summary, file=sys.stderr)
    if first.secondary and processes.results:
        early = ", ".join(map(str, sorted(processes.results)))
        first.summary += (
            f" Rank {early} had returned already: every rank must make the same collective calls."
        )
    return first


def _show_stacks(processes: RankProcesses, ranks: list[int]) -> None:
    for rank in ranks:
        print(f"Rank {rank} is still running:", file=sys.stderr, flush=True)
        processes.running[rank].send_signal(signal.SIGQUIT)  # `serve` has made it print the stack
        time.sleep(0.1)


@contextlib.contextmanager
def _passing_on_signals(processes: RankProcesses) -> Iterator[list[int]]:
    received: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        processes.send_signal(number)

    with handling(pass_on):
        yield received


def _ranks_here(world_size: int, first_rank: int, local_world_size: int | None, port: int) -> range:
    count = world_size if local_world_size is None else local_world_size
    numbers = {"world_size": (world_size, 1), "local_world_size": (count, 1), "first_rank": (first_rank, 0)}
    for name, (value, least) in numbers.items():
        if isinstance(value, bool) or not isinstance(value, int) or value < least:
            raise ConfigError(f"'{name}' takes a whole number of at least {least}, not {value!r}.")
    if first_rank + count > world_size:
        raise ConfigError(
            f"{count} ranks from first_rank={first_rank} do not fit into world_size={world_size}. "
            "Set local_world_size to the number of ranks on this node."
        )
    if not isinstance(port, int) or not 0 <= port < 2**16:
        raise ConfigError(f"'port' takes a number from 0 to 65535, not {port!r}.")
    if count < world_size and port == 0:
        raise ConfigError("Several nodes must agree on where to meet. Give each the same address and port.")
    return range(first_rank, first_rank + count)


def _environment(address: str, port: int, ranks: range, world_size: int) -> dict[str, str]:
    defaults = {
        "OMP_NUM_THREADS": str(max(torch.get_num_threads() // len(ranks), 1)),
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
    }
    # gloo otherwise listens wherever the node's name points, and fails where that does not resolve.
    if len(ranks) == world_size or address in ("127.0.0.1", "localhost"):
        defaults |= {interface.VARIABLE: name} if (name := interface.loopback()) else {}
    variables = {
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
        "WORLD_SIZE": world_size,
        "LOCAL_WORLD_SIZE": len(ranks),
        "GROUP_RANK": ranks.start // len(ranks),
        "GROUP_WORLD_SIZE": -(-world_size // len(ranks)),
        # By this one, Lightning and accelerate see that the processes exist already.
        "TORCHELASTIC_RUN_ID": uuid.uuid4().hex if len(ranks) == world_size else f"{address}:{port}",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_USE_AGENT_STORE": True,
    }
    return defaults | dict(os.environ) | {name: str(value) for name, value in variables.items()}


def _warn_of_other_size(world_size: int | None) -> None:
    if dist.is_initialized():
        rank, actual = dist.get_rank(), dist.get_world_size()
    else:
        rank, actual = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if rank == 0 and world_size not in (None, actual):
        warnings.warn(f"world_size={world_size} is ignored: {actual} ranks run already.", stacklevel=3)
