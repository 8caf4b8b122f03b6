"""Starts a script as srun would: two tasks on this machine, with SLURM's variables and none of torchrun's."""

import os
import subprocess
import sys

from tests.ranks import free_port


def under_srun(arguments, folder, variables=None):
    """What each task printed."""
    job = {"JOB_ID": 4711, "STEP_ID": 0, "NODEID": 0, "NODELIST": "127.0.0.1", "STEP_NODELIST": "127.0.0.1"}
    job |= dict.fromkeys(("NTASKS", "STEP_NUM_TASKS", "NTASKS_PER_NODE", "STEP_TASKS_PER_NODE"), 2)
    shared = os.environ | {"MASTER_PORT": str(free_port())} | (variables or {})
    tasks = []
    for rank in range(2):
        own = {
            f"SLURM_{name}": str(value) for name, value in (job | {"PROCID": rank, "LOCALID": rank}).items()
        }
        with (folder / f"task{rank}.log").open("w") as log:
            command = [sys.executable, *map(str, arguments)]
            tasks.append(subprocess.Popen(command, cwd=folder, env=shared | own, stdout=log, stderr=log))
    try:
        codes = [task.wait(170) for task in tasks]
    finally:
        for task in tasks:
            task.kill()
    outputs = [(folder / f"task{rank}.log").read_text() for rank in range(2)]
    assert codes == [0, 0], outputs
    return outputs
