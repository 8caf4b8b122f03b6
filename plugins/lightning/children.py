"""Makes a job exit non-zero, however late one of the ranks that Lightning started fails."""

import atexit
import os
import subprocess
import sys
import time
from typing import Any

import torch.distributed as dist

from shardwise.engines.ranks.preemption import SIGNALS

_awaited: set[int] = set()


def await_children_at_exit(launcher: Any, timeout: float) -> None:
    """Lightning's rank 0 exits with 0 while the ranks that it started still run, and may still fail."""
    children = [child for child in getattr(launcher, "procs", ()) if isinstance(child, subprocess.Popen)]
    if children and children[0].pid not in _awaited:
        _awaited.add(children[0].pid)
        atexit.register(_await, children, timeout, os.getpid())


def _await(children: list[subprocess.Popen[bytes]], timeout: float, parent: int) -> None:
    if os.getpid() != parent:
        return
    crashed = hasattr(sys, "last_value")
    if not crashed and dist.is_initialized() and dist.get_backend() == "gloo":
        dist.destroy_process_group()  # a rank that still waits for this one fails now, not after the timeout
    deadline = time.monotonic() + (0 if crashed else timeout)
    for child in children:
        try:
            child.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            child.kill()
    codes = [child.wait() for child in children]
    if not crashed and any(code and code - 128 not in SIGNALS for code in codes):  # those stop all ranks
        rank, code = next((rank, code) for rank, code in enumerate(codes, 1) if code)
        sys.stdout.flush()
        print(f"Local rank {rank} ended with exit code {code}.", file=sys.stderr, flush=True)
        os._exit(1)  # an exit handler has no other way to set the code
