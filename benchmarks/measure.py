"""Step time, peak memory and bytes sent. The functions without an underscore start their own ranks."""

import dataclasses
import gc
import os
import pathlib
import pickle
import random
import statistics
import subprocess
import sys
import tempfile
import time
from unittest import mock

import torch
import torch.distributed as dist

import shardwise
from benchmarks import contenders
from benchmarks.one_card import sharing_a_card
from benchmarks.traffic import bytes_sent

WARM_UP_STEPS = 3


def start_rank():
    torch.set_num_threads(1)
    if torch.cuda.device_count() == 1:
        os.environ.update(sharing_a_card(os.environ.get("RANK", "0")))
    return shardwise.create_engine("ddp").device  # which makes the default process group


def now(device):
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def step_times(labels, workload, ranks, rounds, rate=None):
    """By label, each round's seconds on the slowest rank.

    A `rate` needs root. Loopback is throttled to it in a network namespace that ends with the run.
    """
    if rate is None:
        return shardwise.launch(_take_turns, ranks, labels, workload, rounds)
    throttle = (
        'ip link set lo up && tc qdisc add dev lo root tbf rate "$0" burst 4mb latency 500ms && exec "$@"'
    )
    with tempfile.TemporaryDirectory() as folder:
        file = pathlib.Path(folder, "job")
        file.write_bytes(pickle.dumps((labels, workload, ranks, rounds)))
        command = ["unshare", "--net", "sh", "-c", throttle, rate, sys.executable, "-m", __name__, file]
        subprocess.run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True)
        return pickle.loads(file.read_bytes())


def ratio(times, label, baseline):
    """The median of per-round ratios, which a disturbance that lasts a round does not move."""
    return statistics.median(
        ours / theirs for ours, theirs in zip(times[label], times[baseline], strict=True)
    )


def footprint(label, workload, ranks):
    """Peak and sent bytes per parameter, and seconds to build and to step, in processes of its own."""
    # Otherwise glibc keeps freed blocks, and the peak would be its own and not the contender's.
    with mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="65536"):
        return shardwise.launch(_footprint, ranks, label, workload)


def _take_turns(labels, workload, rounds):
    device = start_rank()
    steps = {label: contenders.build(label, workload, device) for label in labels}
    seconds = torch.zeros(len(labels), WARM_UP_STEPS + rounds, dtype=torch.float64)
    losses = torch.zeros_like(seconds)
    gc.collect()
    gc.freeze()  # or a collection of all contenders' objects would be charged to one
    # One after the other, since an engine watches all that the process does until its first steps are over.
    turns = [(index, turn) for index in range(len(labels)) for turn in range(WARM_UP_STEPS)]
    for turn in range(WARM_UP_STEPS, WARM_UP_STEPS + rounds):
        # In a new order each round, so that none always inherits the same neighbour's heap and caches.
        turns += [(index, turn) for index in random.Random(turn).sample(range(len(labels)), len(labels))]
    for index, turn in turns:
        dist.barrier()
        started = now(device)
        loss = steps[labels[index]]()
        seconds[index, turn] = now(device) - started
        losses[index, turn] = loss.item() / dist.get_world_size()
    seconds, losses = seconds.to(device), losses.to(device)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    dist.all_reduce(losses)
    compared = {label: row for label, row in zip(labels, losses, strict=True) if label != "limit"}
    for label, row in compared.items():
        first = next(iter(compared))
        if not torch.allclose(row, compared[first], atol=1e-3 if workload.precision == "fp32" else 5e-2):
            raise AssertionError(f"{label} computes other losses than {first}: {row} and {compared[first]}")
    return dict(zip(labels, seconds[:, WARM_UP_STEPS:].tolist(), strict=True))


def _footprint(label, workload):
    device = start_rank()
    # Code and thread stacks are loaded on first use, and are no part of what a model costs. DeepSpeed's first
    # engine imports 50 MB.
    tiny = dataclasses.replace(workload, model_name="tiny", tokens=8)
    contenders.build(label, tiny, device)()
    gc.collect()
    before = _memory(device, "VmRSS")
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        pathlib.Path("/proc/self/clear_refs").write_text("5")  # restarts the peak
    sent_so_far = bytes_sent if device.type == "cpu" else lambda: 0  # GPUs have links of their own
    started = now(device)
    step = contenders.build(label, workload, device)
    built = now(device)
    for _ in range(2):
        step()
    dist.barrier()
    sent, warm = sent_so_far(), now(device)
    for _ in range(2):
        step()
    dist.barrier()
    count = workload.parameter_count()
    mine = {
        "peak": (_memory(device, "VmHWM") - before) / count,
        "sent": (sent_so_far() - sent) / 2 / count,
        "build_seconds": built - started,
        "step_seconds": (now(device) - warm) / 2,
    }
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, mine)
    return {key: (statistics.mean if key == "sent" else max)(rank[key] for rank in everyone) for key in mine}


def _memory(device, field):
    """Resident memory, shared pages included, or on a GPU what torch has allocated."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() if field == "VmHWM" else torch.cuda.memory_allocated()
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(status.split(f"{field}:")[1].split()[0])


if __name__ == "__main__":  # inside the namespace of `step_times`
    job = pathlib.Path(sys.argv[1])
    job.write_bytes(pickle.dumps(step_times(*pickle.loads(job.read_bytes()))))
