"""Whole programs: how they end after a background save, and how they resume after kills."""

import functools
import os
import random
import resource
import signal
import subprocess
import sys
import textwrap
import time
import warnings

import pytest
import torch
from torch import nn

import shardwise
from tests.engines.checkpoint.faults import limited
from tests.engines.checkpoint.training import assert_equal, engine_named, read_filled
from tests.ranks import CONTEXT, RankPool
from tests.s3 import s3  # noqa: F401

# ruff: noqa: F811

ENDS_WITHOUT_WAITING = """
    import atexit, resource, sys, torch, shardwise

    atexit.register(print, "cleaned up")
    notes = open("notes.txt", "w")
    notes.write("never flushed")
    engine = shardwise.create_engine("single")
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    engine.save(sys.argv[1], background=True, step=1, weights={"a": torch.full([5], 1), "b": torch.ones(2**22)})
    del engine
"""


def run_program(code, *arguments, folder):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_a_program_whose_last_background_save_fails_exits_with_an_error_and_cleans_up(tmp_path):
    result = run_program(ENDS_WITHOUT_WAITING, tmp_path / "step-1", folder=tmp_path)
    assert result.returncode == 120
    assert f"Cannot save {tmp_path / 'step-1'}" in result.stderr.splitlines()[-1]
    assert result.stdout == "cleaned up\n"
    assert (tmp_path / "notes.txt").read_text() == "never flushed"


@pytest.mark.scripts
def test_a_program_that_ends_without_waiting_still_gets_its_checkpoint_to_a_store(s3, tmp_path):
    result = run_program(ENDS_WITHOUT_WAITING, f"{s3.url}/step-1", folder=tmp_path)
    assert result.returncode == 0, result.stderr
    assert read_filled(s3.url) == 1


def fail_in_the_background(path, waits):
    warnings.simplefilter("ignore")
    with limited(resource.RLIMIT_FSIZE, 1000):
        saving = engine_named("ddp").save(path, background=True, step=1)
        while not saving.done():
            time.sleep(0.01)
    if waits:
        with pytest.raises(shardwise.CheckpointError):
            saving.wait()


@pytest.mark.parametrize("waits", [False, True])
def test_a_child_of_multiprocessing_fails_likewise_unless_it_has_heard_of_the_failure(tmp_path, waits):
    process = CONTEXT.Process(target=fail_in_the_background, args=(tmp_path, waits))
    process.start()
    process.join()
    assert process.exitcode == (0 if waits else 1)


@pytest.mark.scripts
def test_the_launcher_reports_a_failed_background_save_that_no_rank_waited_for(tmp_path):
    with pytest.raises(shardwise.ShardwiseError, match=f"Cannot save {tmp_path}"):
        shardwise.launch(fail_in_the_background, 2, tmp_path, False)


def train_to(stop, url):
    """Resumes, and saves at every step: in turn at once and in the background, beside and over the last."""
    with engine_named("fsdp", timeout=30) as engine:
        torch.manual_seed(engine.rank)
        model = nn.Sequential(nn.Linear(64, 512), nn.Dropout(0.2), nn.Linear(512, 64))
        model, optimizer = engine.prepare(model, torch.optim.AdamW(model.parameters()))
        objects = {"model": model, "optimizer": optimizer}
        step = ((url and engine.load(url, missing_ok=True, **objects)) or {"step": 0})["step"]
        while step < stop:
            step += 1
            x = torch.randn(4, 64)
            engine.forward_backward(model, x, x.flip(1), nn.functional.mse_loss)
            engine.step(optimizer)
            engine.zero_grad(optimizer)
            if url:
                path = f"{url}/lr1-step{step - step % 2}"
                engine.save(path, keep_last=2, background=step % 3 == 0, step=step, **objects)
        return engine.full_state_dict(model), engine.full_optimizer_state_dict(optimizer).get("state")


@pytest.mark.scripts
@pytest.mark.timeout(600)
def test_twenty_kills_at_random_moments_of_saving_to_a_store_leave_a_run_that_resumes_bit_for_bit(s3):
    draw, pool, steps = random.Random(0), RankPool(2), [0]
    # Any request of a save: a listing, an upload, the commit or a removal. Or any byte of an upload.
    is_request = lambda content: content.startswith((b"GET ", b"HEAD ", b"PUT ", b"DELETE ", b"POST "))  # noqa: E731

    def kill_later(victims):
        def kill():
            for victim in victims:
                os.kill(victim, signal.SIGKILL)

        requests = iter(range(draw.randrange(30), -1, -1))
        if draw.random() < 0.5:
            s3.after(draw.randrange(2_500_000), kill)
        else:
            s3.when(lambda content: is_request(content) and not next(requests), kill)

    try:
        for _ in range(20):
            pool.run(s3.connect)
            victims = draw.sample(pool.run(os.getpid), draw.randint(1, 2))
            s3.when(lambda content: content.startswith(b"PUT "), functools.partial(kill_later, victims))
            with pytest.raises(AssertionError, match=r"died|PeerError"):
                pool.run(train_to, 1000, s3.url)
            with engine_named("single") as engine, warnings.catch_warnings(action="ignore"):
                steps.append((engine.load(s3.url, missing_ok=True) or {"step": 0})["step"])
        assert steps == sorted(steps)
        assert len(set(steps)) > 8
        pool.run(s3.connect)
        assert_equal(pool.run(train_to, steps[-1] + 4, s3.url)[0], pool.run(train_to, steps[-1] + 4, None)[0])
    finally:
        pool.stop()
    assert len(s3.fs.find(s3.url)) == 6
