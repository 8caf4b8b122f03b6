"""Makes a failed job say why, and exit non-zero, whichever rank failed and however late."""

import atexit
import contextlib
import os
import subprocess
import sys
import threading
import time
import traceback
from typing import Any

import torch.distributed as dist

from shardwise.engines.compat.distributed import default_store

_GRACE_SECONDS = 3.0
_awaited: set[int] = set()


def note_first_failure(exception: BaseException, run: str) -> None:
    """Add another rank's earlier error to this rank's, which would only say that a connection closed."""
    if not dist.is_initialized() or dist.get_world_size() == 1 or not isinstance(exception, Exception):
        return
    own = f"Rank {dist.get_rank()} failed first:\n{''.join(traceback.format_exception(exception)).rstrip()}"

    def compare() -> None:
        with contextlib.suppress(RuntimeError):
            first = default_store().compare_set(f"shardwise/failure/{run}", "", own).decode()
            if first.splitlines()[-1] != own.splitlines()[-1]:
                exception.add_note(f"\n{first}")

    # In a thread, because the store never answers if its host is a stalled rank.
    thread = threading.Thread(target=compare, daemon=True)
    thread.start()
    thread.join(_GRACE_SECONDS)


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
    if not crashed and any(codes):
        rank, code = next((rank, code) for rank, code in enumerate(codes, 1) if code)
        sys.stdout.flush()
        print(f"Local rank {rank} ended with exit code {code}.", file=sys.stderr, flush=True)
        os._exit(1)  # an exit handler has no other way to set the code
