"""Ranks that raise, die or stall, and a launcher that is killed: a clear end, and no process left."""

import os
import signal
import subprocess
import time

import psutil
import pytest
import torch
from torch import nn

import shardwise
from shardwise.engines.errors import PeerError, ShardwiseError
from shardwise.engines.launch import RankError, launch
from tests.cli.processes import Job, alive, wait_until

pytestmark = pytest.mark.scripts


@pytest.fixture(autouse=True)
def _no_child_is_left():
    before = set(psutil.Process().children())
    yield
    assert not [child for child in set(psutil.Process().children()) - before if alive(child)]


def training(fault, **options):
    """Two rounds of forward and backward, and `fault` on the last rank between them.

    It is a closure, so that the ranks do not spend seconds importing this module.
    """

    def train():
        engine = shardwise.create_engine("ddp", **options)
        model = nn.Linear(2, 2)
        engine.prepare(model)
        engine.backward(model(torch.ones(2)).sum())
        if engine.rank == engine.world_size - 1:
            fault(engine)
        engine.backward(model(torch.ones(2)).sum())

    return train


def test_first_cause_is_printed_last_though_another_rank_spoke_first(tmp_path):
    (tmp_path / "script.py").write_text(
        """
import time, torch, shardwise

def train():
    engine = shardwise.create_engine("sharded_ddp")
    model = torch.nn.Linear(2, 2)
    engine.prepare(model)
    rank = engine.rank
    try:
        if rank == 1:
            raise ValueError("bad batch")
        engine.backward(model(torch.ones(2)).sum())
    finally:
        engine.close()
        time.sleep(rank / 2)

shardwise.launch(train, 2)
"""
    )
    with Job("script.py", cwd=tmp_path) as job:
        assert job.finish() == 1
        assert job.text.rstrip().endswith("Rank 1 failed: ValueError: bad batch")
        assert 'script.py", line 11, in train\n    raise ValueError("bad batch")' in job.text


def test_killed_rank_is_named_and_its_children_end(tmp_path):
    def die(engine):
        (tmp_path / "child").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(RankError, match="Rank 1 was killed by SIGKILL") as caught:
        launch(training(die), 2)
    assert (caught.value.rank, caught.value.error) == (1, None)
    child = int((tmp_path / "child").read_text())
    wait_until(lambda: not psutil.pid_exists(child) or not alive(psutil.Process(child)), "the child to end")


def test_stalled_rank_is_named_with_its_stack(capfd):
    def stall(engine):
        time.sleep(600)

    with pytest.raises(RankError, match="Rank 1 stalled") as caught:
        launch(training(stall, timeout=4), 2)
    assert isinstance(caught.value.error, PeerError)
    printed = capfd.readouterr().err
    assert "Rank 1 is still running" in printed
    assert " in stall\n" in printed


def test_failure_after_rank_0_has_finished_is_raised():
    def finish():
        store, rank, _ = next(torch.distributed.rendezvous("env://"))
        if rank == 0:
            store.set("pid", str(os.getpid()))
            return "done"
        while psutil.pid_exists(int(store.get("pid"))):
            time.sleep(0.02)
        raise OSError("too late")

    with pytest.raises(RankError, match="Rank 1 failed: OSError: too late") as caught:
        launch(finish, 2)
    assert isinstance(caught.value.error, OSError)


def test_sigterm_reaches_a_rank_that_has_no_handler_and_ends_the_launcher_as_it_would():
    def wait():
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(600)

    with pytest.raises(SystemExit, match="143"):
        launch(wait, 1)


def test_ranks_with_different_models_or_engines_are_told_the_difference():
    def disagree():
        rank = int(os.environ["RANK"])
        try:
            shardwise.create_engine(["ddp", "oss"][rank]).prepare(nn.Linear(2, 2))
        except ShardwiseError as error:
            engines = str(error)
        assert "ddp" in engines, engines
        assert "oss" in engines, engines
        shardwise.create_engine("ddp").prepare(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3 + rank)))

    with pytest.raises(RankError, match=r"1\.weight.*3, 2.*4, 2"):
        launch(disagree, 2)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=lambda number: number.name)
def test_no_process_outlives_the_launcher(tmp_path, number):
    (tmp_path / "script.py").write_text(
        """
import os, signal, subprocess, time, shardwise

class Slow:
    def __del__(self):
        print("working")
        time.sleep(600)

def work():
    subprocess.Popen(["sleep", "600"])
    try:
        if os.environ["RANK"] == "0":
            print("working")
        else:
            Slow()  # Python drops an exception that is raised in a finalizer
        time.sleep(600)
    finally:
        print("cleaned up")

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start without it
shardwise.launch(work, 2)
"""
    )
    with Job("script.py", cwd=tmp_path) as job:
        job.wait_for("working", 2)
        assert len(job.descendants()) >= 4
        if number == signal.SIGKILL:
            job.rank(1).suspend()  # such a rank cannot end itself
        job.process.send_signal(number)
        assert job.finish() == -number
        if number == signal.SIGINT:
            assert job.text.count("cleaned up") == 2
            assert job.text.count("KeyboardInterrupt") == 1
