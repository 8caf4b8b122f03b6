"""Processes that have a scheduler's variables, and no process group yet."""

import os
import sys
import traceback

import cloudpickle

from tests.ranks import CONTEXT


def _task(connection, job, variables, path):
    sys.path[:] = path
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    os.environ.update({name: str(value) for name, value in variables.items()})
    try:
        connection.send((True, cloudpickle.loads(job)()))
    except Exception:
        connection.send((False, traceback.format_exc()))
    connection.recv()  # rank 0 serves the store


def run_tasks(function, environments):
    """Call `function` in one new process for each environment, and return the results."""
    pipes = [CONTEXT.Pipe() for _ in environments]
    processes = [
        CONTEXT.Process(target=_task, args=(theirs, cloudpickle.dumps(function), variables, sys.path))
        for (_, theirs), variables in zip(pipes, environments, strict=True)
    ]
    try:
        for process in processes:
            process.start()
        results = []
        for ours, _ in pipes:
            assert ours.poll(120), "a task hangs"
            succeeded, result = ours.recv()
            assert succeeded, result
            results.append(result)
        return results
    finally:
        for process in processes:
            process.kill()
            process.join()
