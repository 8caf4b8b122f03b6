"""Whatever happens during a save, the folder holds the old checkpoint or the new one, whole."""

import itertools
import os
import resource
import shutil
import signal
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise
from shardwise.engines.checkpoint import latest
from tests.engines.checkpoint.faults import held_back, limited, peak_growth
from tests.engines.checkpoint.training import (
    Training,
    assert_equal,
    engine_named,
    plain,
    read_filled,
    refusal,
    resume,
    save_filled,
    train_and_save,
)
from tests.engines.conformance.harness import assert_close
from tests.ranks import CONTEXT


def die_at(moment, path, options):
    """SIGKILL before the save's n-th call that touches the disk."""
    calls = itertools.count()

    def on_call(frame, event, function):
        names = ("open", "mkdir", "write", "flush", "fsync", "replace", "unlink", "rmdir")
        on_disk = event == "c_call" and function.__name__ in names and not isinstance(function.__self__, str)
        if on_disk and next(calls) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(on_call)
    save_filled(path, 2, **options)


def kill_at_every_moment(folder, name, options):
    """In forks of one process, which has imported everything."""
    outcomes, options = [], options | {"resume": folder}
    for moment in itertools.count():
        shutil.rmtree(folder, ignore_errors=True)
        save_filled(folder / "step-1", 1)
        if (child := os.fork()) == 0:
            try:
                die_at(moment, folder / name, options)
            finally:
                os._exit(0)
        killed = os.WIFSIGNALED(os.waitpid(child, 0)[1])
        outcomes.append(read_filled(folder))
        save_filled(folder / name, 3, **options)
        assert len([path for path in folder.rglob("*") if path.is_file()]) == 2, "leftovers stay"
        if not killed:
            break
    assert outcomes == sorted(outcomes)
    assert outcomes.count(1) > 8
    assert outcomes.count(2) > 3


@pytest.mark.parametrize(
    ("name", "options"), [("step-1", {}), ("step-2", {"keep_last": 1})], ids=["over", "beside"]
)
def test_sigkill_at_every_moment_leaves_the_old_checkpoint_or_the_new(tmp_path, name, options):
    process = CONTEXT.Process(target=kill_at_every_moment, args=(tmp_path / "run", name, options))
    process.start()
    process.join()
    assert process.exitcode == 0


def test_a_rank_killed_while_writing_leaves_the_old_checkpoint(ranks, tmp_path):
    def script():
        def on_call(frame, event, function):
            if event == "c_call" and function.__name__ == "fsync":
                os.kill(os.getpid(), signal.SIGKILL)

        with engine_named("sharded_ddp") as engine:
            training = Training(engine).train(3)
            sys.setprofile(on_call if engine.rank == 1 else None)
            engine.save(tmp_path, **training.objects)

    train_and_save("single", tmp_path)
    with pytest.raises(AssertionError, match=r"rank 1 died|Rank 1 left early"):
        ranks(2).run(script)
    assert list(tmp_path.glob("*-rank1.bin"))
    assert_close(resume("single", tmp_path, 0), plain(2).state())


@pytest.mark.parametrize("background", [False, True])
def test_a_disk_that_fills_up_on_one_rank_raises_on_all_and_loses_nothing(ranks, tmp_path, background):
    def script():
        with engine_named("sharded_ddp") as engine, warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            training = Training(engine).train(3)

            def save():
                engine.save(tmp_path, background=background, **training.objects)
                engine.load(tmp_path)  # the next call reports a failure that nobody waited for

            with limited(resource.RLIMIT_FSIZE, 1000 if engine.rank == 1 else None):
                message = refusal(save)
            return message, [str(one.message) for one in warned], training.train(1).state()

    train_and_save("single", tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    results = ranks(2).run(script)
    for message, warned, _ in results:
        assert "Rank 1 could not write its file: File too large." in message
        assert any(message in warning for warning in warned) == background
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert_close(results[0][2], plain(4).state())


def test_no_room_for_the_manifest_or_the_folder_raises_on_all_ranks(ranks, tmp_path):
    def script():
        with engine_named("ddp") as engine, limited(resource.RLIMIT_FSIZE, 50_000):
            full = refusal(engine.save, tmp_path, notes="x" * 100_000)
            return full, refusal(engine.save, tmp_path / "shardwise.jsonl" / "below", step=1)

    save_filled(tmp_path, 1)
    before = sorted(tmp_path.iterdir())
    for full, unwritable in ranks(2).run(script):
        assert "File too large" in full
        assert "Not a directory" in unwritable
    assert sorted(tmp_path.iterdir()) == before
    assert read_filled(tmp_path) == 1


@pytest.mark.parametrize("name", ["ddp", "sharded_ddp", "fsdp"])
def test_a_background_save_holds_the_state_at_the_call(ranks, tmp_path, name):
    def script():
        with engine_named(name) as engine:
            training = Training(engine).train(2)
            with held_back():
                saving = engine.save(tmp_path / "step-2", background=True, **training.objects)
                training.train(1)
                assert not saving.done()
                assert latest(tmp_path) is None
            for step in (4, 5):  # these run beside training, and `close` waits for the last
                engine.save(tmp_path / f"step-{step}", background=True, **training.train(1).objects)
            assert saving.done()
            return training.state()

    final = ranks(2).run(script)[0]
    assert_close(resume("single", tmp_path / "step-2", 0), plain(2).state())
    assert_equal(resume("single", tmp_path, 0), final)


@pytest.mark.scripts
def test_a_program_that_ends_without_waiting_still_gets_its_checkpoint(tmp_path):
    def script():
        engine = engine_named("sharded_ddp")
        training = Training(engine).train(2)
        with held_back():
            engine.save(tmp_path, background=True, **training.objects)
            dist.destroy_process_group()

    shardwise.launch(script, 2)
    assert_close(resume("single", tmp_path, 0), plain(2).state())


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_extra_memory_stays_near_one_shard(ranks, tmp_path):
    def script(name):
        with shardwise.create_engine(name, device="cpu") as engine:
            model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(16)))
            model, optimizer = engine.prepare(model, torch.optim.SGD(model.parameters(), 0.1, 0.9))
            engine.forward_backward(model, torch.ones(1, 1024), None, lambda out, _: out.sum())
            engine.step(optimizer)
            objects = {"model": model, "optimizer": optimizer}
            call = engine.save if name == "fsdp" else engine.load
            return peak_growth(lambda: call(tmp_path, **objects))

    whole = 16 * 1024 * 1024 * 4  # of the weights, and again of the momentum
    assert max(ranks(2).run(script, "fsdp")) < 0.2 * whole
    assert max(ranks(3).run(script, "sharded_ddp")) < whole / 3 + 0.2 * whole
    shutil.rmtree(tmp_path)
