"""A pool of real ranks that outlive a test, because starting them is the slow part."""

import atexit
import contextlib
import datetime
import gc
import multiprocessing
import multiprocessing.connection
import os
import socket
import sys
import time
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist

from benchmarks.one_card import sharing_a_card

with contextlib.suppress(ModuleNotFoundError):  # without it a pool skips its test
    import cloudpickle

IS_EMULATED = "tests.emulated_cuda" in sys.modules

# Ranks fork from a server that has imported torch, so a new one costs milliseconds.
CONTEXT = multiprocessing.get_context("forkserver")
_ALWAYS = [
    *(("tests.emulated_cuda", "tests.strict_nccl") if IS_EMULATED else ()),
    *("torch._dynamo", "pytest", "hypothesis"),
    *(f"shardwise.engines.{name}" for name in ("engine", "data_parallel.parallelism", "pipeline")),
]
#: What else it imports, by the package that the collected tests must have imported.
_IF_USED = {
    "lightning": ["lightning", "pytorch_lightning"],
    "transformers": ["transformers.trainer", "transformers.models.llama.modeling_llama"],
    "catalyst": ["catalyst.dl"],
    "shardwise.cli": ["shardwise.cli.train"],
}
CONTEXT.set_forkserver_preload(_ALWAYS)

#: Of a pool on NCCL. Two share a lone card.
NCCL_RANKS = max(torch.cuda.device_count(), 2)


def preload_what_is_used():
    used = [name for package, names in _IF_USED.items() if package in sys.modules for name in names]
    CONTEXT.set_forkserver_preload(_ALWAYS + used)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _serve(connection, rank, size, port, backend, path):
    sys.path[:] = path
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    # As in a user's rank. Otherwise a loader's workers would come from a new server, which imports all again.
    multiprocessing.set_start_method("fork", force=True)
    # Or gloo's thread preempts the sender that woke it, and then spins on the lock that the sender holds.
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if backend == "nccl":
        os.environ.update(sharing_a_card(rank) if size > torch.cuda.device_count() else {})
        torch.cuda.set_device(rank % torch.cuda.device_count())
    store = dist.TCPStore("127.0.0.1", port, timeout=datetime.timedelta(seconds=60))
    dist.init_process_group(
        "strict_nccl" if IS_EMULATED else backend, store=store, rank=rank, world_size=size
    )
    gc.freeze()
    modules = len(sys.modules)
    while True:
        gc.collect()  # the last job's process groups poll until they are collected
        if len(sys.modules) > modules + 20:  # or each later collection would walk through what was imported
            gc.freeze()
            modules = len(sys.modules)
        try:
            job = connection.recv_bytes()
        except EOFError:
            os._exit(0)
        connection.send_bytes(_reply_to(job))


def _reply_to(job):
    try:
        function, args, kwargs = cloudpickle.loads(job)
        with warnings.catch_warnings():
            return cloudpickle.dumps((True, function(*args, **kwargs)))
    except BaseException:
        return cloudpickle.dumps((False, traceback.format_exc()))


class RankPool:
    """`size` processes in one process group. A failure replaces them, so the next test starts clean."""

    def __init__(self, size, backend="gloo"):
        pytest.importorskip("cloudpickle", reason="needs cloudpickle")
        self.size, self.backend = size, backend
        self._ranks = {}

    def run(self, function, *args, seconds=120, **kwargs):
        """Call `function` on every rank and return the results in rank order."""
        if not self._ranks:
            self._start()
        job = cloudpickle.dumps((function, args, kwargs))
        try:
            for connection in self._ranks:
                connection.send_bytes(job)
            results = self._collect(time.monotonic() + seconds)
        except BaseException:
            self.stop()
            raise
        # Each process group that a test left behind polls in its own threads, and slows all later tests.
        if any(len(os.listdir(f"/proc/{process.pid}/task")) > 40 for process in self._ranks.values()):
            self.stop()
        return results

    def run_to_the_end(self, function, seconds=120):
        """Let every rank return, raise or die, and then end them all. For tests of faults."""
        self._start()
        try:
            for connection in self._ranks:
                connection.send_bytes(cloudpickle.dumps((function, (), {})))
            assert all(connection.poll(seconds) for connection in self._ranks), "a rank hangs"
        finally:
            self.stop()

    def stop(self):
        atexit.unregister(self.stop)
        for connection, process in self._ranks.items():
            process.kill()
            process.join()
            connection.close()
        self._ranks = {}

    def _start(self):
        self._store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        for rank in range(self.size):
            ours, theirs = CONTEXT.Pipe()
            arguments = (theirs, rank, self.size, self._store.port, self.backend, sys.path)
            self._ranks[ours] = CONTEXT.Process(target=_serve, args=arguments)
            self._ranks[ours].start()
            theirs.close()
        atexit.register(self.stop)  # or multiprocessing would wait at exit for ranks that wait for a job

    def _collect(self, deadline):
        waiting = {connection: rank for rank, connection in enumerate(self._ranks)}
        results = {}
        while waiting:
            ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
            if not ready:
                raise AssertionError(f"ranks {sorted(waiting.values())} hang")
            for connection in ready:
                rank = waiting.pop(connection)
                try:
                    succeeded, results[rank] = cloudpickle.loads(connection.recv_bytes())
                except EOFError:
                    raise AssertionError(f"rank {rank} died") from None
                if not succeeded:
                    raise AssertionError(f"rank {rank} failed:\n{results[rank]}")
        return [results[rank] for rank in range(self.size)]
