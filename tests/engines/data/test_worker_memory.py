"""A /dev/shm that is too small for a worker's batch is named, whatever the collate function."""

import shutil
import subprocess
import sys
import types

import pytest
import torch
from torch.utils.data import DataLoader

from shardwise.engines.data.worker_memory import SharingCollate

PROGRAM = """
import os, signal, torch, shardwise
from torch.utils.data import DataLoader, default_collate
from shardwise.engines.data.worker_memory import SharingCollate, naming_full_shm

def bus_error(samples):
    os.kill(os.getpid(), signal.SIGBUS)

for collate in (default_collate, list, bus_error):
    try:
        with naming_full_shm():
            list(DataLoader([torch.ones(2**20)] * 2, 2, num_workers=1, collate_fn=SharingCollate(collate)))
    except shardwise.ShardwiseError as error:
        print(str(error).strip().splitlines()[-1])
"""


@pytest.mark.scripts
def test_full_shm_is_named():
    if not shutil.which("unshare") or subprocess.run(["unshare", "--mount", "true"], check=False).returncode:
        pytest.skip("needs a mount namespace")
    script = 'mount -t tmpfs -o size=1m none /dev/shm && exec "$0" -c "$1"'
    command = ["unshare", "--mount", "sh", "-c", script, sys.executable, PROGRAM]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout.count("/dev/shm, which holds 1 MiB") == 3, done.stdout + done.stderr


def test_batches_arrive_as_they_were():
    collate = SharingCollate(lambda samples: types.SimpleNamespace(rows=torch.stack(samples), name="a"))
    (batch,) = DataLoader(torch.eye(2), 2, num_workers=1, collate_fn=collate, multiprocessing_context="fork")
    assert (batch.rows.tolist(), batch.name) == ([[1, 0], [0, 1]], "a")
