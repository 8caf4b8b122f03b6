"""Which rank this process is, by the variables of the launcher that started it: torchrun, mpirun or srun."""

import dataclasses
import os
import re
import zlib

from shardwise.engines.errors import ConfigError

_LOOPBACK = "127.0.0.1"
#: Of Open MPI, MVAPICH, and MPICH and Intel MPI: rank, size, local rank and local size.
_MPI = [
    [f"{prefix}_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
    for prefix in ("OMPI", "MV2")
] + [["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"]]
_MPI_JOB = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")
_NODE_LISTS = ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
#: SLURM numbers its batch, extern and interactive steps from the top of 32 bits.
_SPECIAL_STEPS = 2**32 - 16


@dataclasses.dataclass(frozen=True)
class Task:
    """One of the processes that srun or mpirun has started."""

    launcher: str
    rank: int
    size: int
    local_rank: int | None
    local_size: int | None

    @property
    def on_one_node(self) -> bool:
        return self.local_size == self.size

    def address(self) -> str:
        """Where rank 0 listens."""
        if address := os.environ.get("MASTER_ADDR", "").strip():
            return address
        if self.on_one_node:
            return _LOOPBACK
        if self.launcher == "srun" and (nodes := next(filter(None, map(os.environ.get, _NODE_LISTS)), None)):
            return first_host(nodes)
        raise ConfigError(
            f"{self.launcher} started {self.size} ranks, and does not say on which node rank 0 runs. "
            "Pass that node's address to all ranks as MASTER_ADDR."
        )

    def port(self) -> int:
        """One that differs between the jobs and steps of a node, and is below those that the kernel hands out."""
        if (port := _number("MASTER_PORT")) is not None:
            if not 0 < port < 2**16:
                raise ConfigError(f"MASTER_PORT takes a number from 1 to 65535, not {port}.")
            return port
        names = ("SLURM_JOB_ID", "SLURM_STEP_ID") if self.launcher == "srun" else _MPI_JOB
        return 20000 + zlib.crc32(repr([os.environ.get(name) for name in names]).encode()) % 9000

    def variables(self) -> dict[str, str]:
        """What torchrun would have set."""
        values = {
            "RANK": self.rank,
            "WORLD_SIZE": self.size,
            "LOCAL_RANK": self.local_rank,
            "LOCAL_WORLD_SIZE": self.local_size,
            "GROUP_RANK": _number("SLURM_NODEID") if self.launcher == "srun" else None,
            "MASTER_ADDR": self.address(),
            "MASTER_PORT": self.port(),
        }
        return {name: str(value) for name, value in values.items() if value is not None}


def has_torchrun_variables() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def scheduled_task() -> Task | None:
    """This process as one of several tasks, unless torchrun's variables say what it is.

    mpirun comes first, because inside a SLURM job it starts its helpers by srun, whose variables then count those.
    """
    if has_torchrun_variables():
        return None
    slurm = _slurm_task()
    for names in _MPI:
        rank, size, local_rank, local_size = map(_number, names)
        if rank is None or size is None:
            continue
        if slurm is not None and (slurm.rank, slurm.size) == (rank, size):  # srun sets PMI's variables too
            break
        return _checked(Task("mpirun", rank, size, local_rank, local_size)) if size > 1 else None
    return None if slurm is not None and slurm.rank == 0 and _is_typed_at_a_prompt() else slurm


def local_rank() -> int | None:
    """As far as the launcher says."""
    if (given := _number("LOCAL_RANK")) is not None:
        return given
    return None if (task := scheduled_task()) is None else task.local_rank


def first_host(nodes: str) -> str:
    """Of a SLURM host list, such as `rack[1-2]-gpu[07,09-12],login`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes.strip()).split(",")[0]


def _slurm_task() -> Task | None:
    """A batch script has SLURM_NTASKS and SLURM_PROCID too, and is one process."""
    step, size = _number("SLURM_STEP_ID"), _number("SLURM_STEP_NUM_TASKS")
    if size is None and step is not None and 0 <= step < _SPECIAL_STEPS:
        size = _number("SLURM_NTASKS")
    if size is None or size < 2:
        return None
    if (rank := _number("SLURM_PROCID")) is None:
        raise ConfigError(
            f"srun started {size} tasks, and SLURM_PROCID does not say which this is. Keep it set."
        )
    return _checked(Task("srun", rank, size, _number("SLURM_LOCALID"), _tasks_on_this_node(size)))


def _is_typed_at_a_prompt() -> bool:
    """`srun --pty bash` gives the terminal to task 0, and the other tasks' shells end at once.

    An interactive shell starts each command in a process group of its own. `srun --pty python` does not.
    """
    if not any(name.startswith("SLURM_PTY_") for name in os.environ):
        return False
    try:
        return (task := _number("SLURM_TASK_PID")) is None or os.getpgid(task) != os.getpgrp()
    except OSError:  # a container hides the shell
        return True


def _tasks_on_this_node(size: int) -> int | None:
    """The counts are written as `4(x2),3`."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(count) for count, times in runs for _ in range(int(times or 1))]
    if (node := _number("SLURM_NODEID")) is not None and node < len(counts):
        return counts[node]
    return size if (_number("SLURM_STEP_NUM_NODES") or _number("SLURM_NNODES")) == 1 else None


def _checked(task: Task) -> Task:
    if not 0 <= task.rank < task.size:
        raise ConfigError(f"The variables of {task.launcher} make this rank {task.rank} of {task.size}.")
    return task


def _number(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    try:
        return int(text) if text else None
    except ValueError:
        raise ConfigError(f"{name} takes a whole number, not {text!r}.") from None
