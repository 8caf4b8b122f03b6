"""Which checkpoint is the latest and which are removed, whatever the clocks and the names suggest."""

import itertools
import os
import shutil
import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from shardwise.engines.checkpoint import export, in_order, latest, locate
from tests.engines.checkpoint import fixture
from tests.engines.checkpoint.training import (
    engine_named,
    read_filled,
    refusal,
    rewrite_manifest,
    save_filled,
)
from tests.s3 import s3  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

DAY = 86_400 * 10**9


@pytest.fixture(params=["disk", "s3"])
def folder(request, tmp_path):
    return locate(tmp_path if request.param == "disk" else f"{request.getfixturevalue('s3').url}/runs")


@pytest.fixture
def set_clock(monkeypatch):
    """`set_clock(days)` stops the clock that far from now."""
    now = time.time_ns()
    return lambda days: monkeypatch.setattr(time, "time_ns", lambda: now + days * DAY)


def names_in(folder):
    return sorted(locate(folder).folders())


def copy_of_format_1(path, saved_at_ns):
    shutil.copytree(fixture.PATH, path)
    rewrite_manifest(path, lambda _, body: body.update(saved_at_ns=saved_at_ns))


def test_keep_last_removes_only_older_checkpoints_of_the_same_series(tmp_path):
    assert latest(tmp_path) is None
    assert latest(tmp_path / "nothing") is None
    save_filled(tmp_path / "best", 0)
    (tmp_path / "step-0").mkdir()
    save_filled(tmp_path / "step-8", 8, tmp_path)
    (tmp_path / "step-8" / "notes.txt").write_text("mine")
    for step in (9, 10, 11):
        save_filled(tmp_path / f"step-{step}", step, tmp_path, keep_last=2)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "best",
        "step-0",
        "step-10",
        "step-11",
        "step-8",
    ]
    assert [path.name for path in (tmp_path / "step-8").iterdir()] == ["notes.txt"]
    assert latest(tmp_path) == tmp_path / "step-11"


def test_the_latest_is_the_last_saved_even_after_a_rewind_or_a_copy(tmp_path):
    for step in (20, 30, 25):
        save_filled(tmp_path / "run" / f"step-{step}", step)
    for step in (25, 30, 20):
        name = f"step-{step}"
        shutil.copytree(tmp_path / "run" / name, tmp_path / "copy" / name, copy_function=shutil.copyfile)
    assert read_filled(tmp_path / "run") == read_filled(tmp_path / "copy") == 25


def test_a_damaged_latest_checkpoint_is_not_passed_over(tmp_path):
    for step in (1, 2):
        save_filled(tmp_path / f"step-{step}", step)
    manifest = tmp_path / "step-2" / "shardwise.jsonl"
    manifest.write_text("{")
    os.utime(manifest, (1, 1))
    with engine_named("single") as engine:
        assert str(manifest) in refusal(engine.load, tmp_path, missing_ok=True)


def test_the_order_of_saving_decides_whatever_the_clock_and_the_step_say(tmp_path_factory, set_clock):
    names = st.sampled_from(["step-1", "step-2", "step-3", "step-10", "best"])

    @settings(max_examples=12)
    @given(
        st.lists(st.tuples(names, st.integers(-3, 3), st.none() | st.integers(1, 3)), min_size=2, max_size=6)
    )
    def check(saves):
        folder, expected = tmp_path_factory.mktemp("run"), []
        for name, days, keep_last in saves:
            set_clock(days)
            save_filled(folder / name, 0, folder, keep_last=keep_last)
            expected = [*(one for one in expected if one != name), name]
            if keep_last and name != "best":
                removed = [one for one in expected if one != "best"][:-keep_last]
                expected = [one for one in expected if one not in removed]
            assert latest(folder) == folder / name
            assert [path.name for path in in_order(folder)] == expected

    check()


def test_a_job_whose_clock_is_behind_goes_on_after_the_last_checkpoint(folder, set_clock):
    for days, step in [(0, 1), (-1, 2), (-2, 3)]:
        set_clock(days)
        save_filled((folder / f"step-{step}").given, step, folder.given, keep_last=2)
    assert names_in(folder) == ["step-2", "step-3"]
    assert latest(folder.given) == (folder / "step-3").given


def test_the_order_carries_over_to_another_folder_and_survives_a_rename(tmp_path, set_clock):
    save_filled(tmp_path / "first" / "b", 1)
    set_clock(-1)
    with engine_named("single") as engine:
        engine.load(tmp_path / "first")
        engine.save(tmp_path / "second" / "c", step=2)
    (tmp_path / "second" / "c").rename(tmp_path / "first" / "a")
    assert latest(tmp_path / "first") == tmp_path / "first" / "a"


def test_checkpoints_of_format_1_go_by_their_time_and_come_before_a_later_save(tmp_path):
    future = time.time_ns() + DAY
    for name, saved_at_ns in [("step-7", future + 1), ("step-8", future - 1), ("step-9", future)]:
        copy_of_format_1(tmp_path / name, saved_at_ns)
    assert latest(tmp_path) == tmp_path / "step-7"
    save_filled(tmp_path / "step-1", 1, keep_last=2)
    assert [path.name for path in in_order(tmp_path)] == ["step-8", "step-9", "step-7", "step-1"]
    save_filled(tmp_path / "step-7", 7)
    assert len(list((tmp_path / "step-7").iterdir())) == 2
    assert read_filled(tmp_path) == 7


def train(folder, names, resume=None, keep_last=1, **options):
    """One start of a job."""
    with engine_named("single") as engine:
        model = nn.Linear(1, 1)
        objects = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
        if resume is not None:
            engine.load((folder / resume).given, **options or objects)
        for name in names:
            engine.save((folder / name).given, keep_last=keep_last, **objects)
    return names_in(folder)


def test_among_names_with_several_numbers_a_run_removes_its_own_across_its_resumes(folder):
    train(folder, ["lr0.1-step90", "lr0.1-step100"], keep_last=2)
    others = ["lr0.1-step100", "lr0.1-step90"]
    assert train(folder, ["lr0.3-step10", "lr0.3-step20"], keep_last=2) == [
        *others,
        "lr0.3-step10",
        "lr0.3-step20",
    ]
    train(folder, ["lr0.3-step30"], resume="lr0.3-step20", keep_last=None)
    assert train(folder, ["lr0.3-step40"], resume="lr0.3-step30") == [*others, "lr0.3-step40"]
    assert train(folder, ["lr0.1-step110"], resume="lr0.1-step100") == ["lr0.1-step110", "lr0.3-step40"]


def test_a_fork_leaves_its_parent_and_its_siblings_alone_across_its_own_resumes(folder):
    parent = train(folder, ["step-100", "step-200", "step-300"], keep_last=None)
    assert train(folder, ["step-210", "step-220"], resume="step-200") == sorted([*parent, "step-220"])
    assert train(folder, ["step-230"], resume="step-220") == sorted([*parent, "step-230"])
    assert train(folder, ["step-205", "step-215"], resume="step-200") == sorted(
        [*parent, "step-215", "step-230"]
    )
    assert train(folder, ["step-1", "step-2"]) == sorted([*parent, "step-215", "step-230", "step-2"])


def test_no_start_removes_what_is_not_on_its_line(tmp_path_factory):
    starts = st.lists(
        st.tuples(st.integers(-1, 3), st.integers(1, 2), st.integers(1, 3)), min_size=2, max_size=5
    )

    @settings(max_examples=15)
    @given(starts)
    def check(starts):
        folder, numbers, lines = locate(tmp_path_factory.mktemp("run")), itertools.count(), {}
        for back, saves, keep_last in starts:
            resume = list(lines)[-1 - back] if 0 <= back < len(lines) else None
            line = list(lines[resume]) if resume and back == 0 else []
            names = [f"step-{next(numbers)}" for _ in range(saves)]
            for name in names:
                line = lines[name] = [*(one for one in line if one in lines), name]
                lines = {one: lines[one] for one in lines if one not in line[:-keep_last]}
            assert train(folder, names, resume, keep_last) == sorted(lines)

    check()


def test_a_later_best_does_not_make_a_resume_a_fork(tmp_path):
    train(locate(tmp_path), ["step-1", "best"])
    assert train(locate(tmp_path), ["step-2"], resume="step-1") == ["best", "step-2"]
    assert train(locate(tmp_path), ["step-3"], resume="best") == ["best", "step-2", "step-3"]


@pytest.mark.parametrize("path", fixture.PATHS, ids=lambda path: path.name)
def test_a_checkpoint_of_each_format_is_the_ancestor_of_a_run_that_resumes_from_it(tmp_path, path):
    shutil.copytree(path, tmp_path / "step-1")
    with engine_named("single") as engine:
        engine.load(tmp_path, **(objects := fixture.build(engine, seed=1)))
        engine.save(tmp_path / "step-2", keep_last=1, **objects)
    assert names_in(tmp_path) == ["step-2"]


def test_runs_that_start_from_one_checkpoint_leave_each_other_alone(tmp_path):
    folder = locate(tmp_path)
    train(folder, ["base", "lr0.1-step10"])
    train(folder, ["lr0.2-step10"], resume="base")
    train(folder, ["lr0.3-step10"], resume="lr0.2-step10", model=nn.Linear(1, 1))
    train(folder, ["lr0.4-step10"], resume="lr0.2-step10", restore_rng=False)
    train(folder, ["lr0.5-step10", "lr0.5-step20"], resume="base")
    assert names_in(folder) == ["base", *(f"lr0.{rate}-step10" for rate in range(1, 5)), "lr0.5-step20"]


def test_a_run_removes_what_its_own_kills_left_and_no_other_runs_unfinished_save(tmp_path):
    folder = locate(tmp_path)
    train(folder, ["lr0.1-step10"])
    train(folder, ["lr0.3-step10"])
    train(folder, ["lr0.3-step20"], resume="lr0.3-step10", keep_last=None)
    for name in ("lr0.1-step10", "lr0.3-step20"):
        (tmp_path / name / "shardwise.jsonl").unlink()
    assert train(folder, ["lr0.3-step25"], resume="lr0.3-step10") == ["lr0.1-step10", "lr0.3-step25"]


def test_a_damaged_checkpoint_does_not_count_among_those_that_are_kept(tmp_path):
    for step in (1, 2, 3):
        save_filled(tmp_path / f"step-{step}", step, tmp_path)
    save_filled(tmp_path / "best", 3, tmp_path)
    next((tmp_path / "step-3").glob("*.bin")).write_bytes(b"cut")
    save_filled(tmp_path / "step-4", 4, tmp_path, keep_last=2)
    assert names_in(tmp_path) == ["best", "step-2", "step-3", "step-4"]
    save_filled(tmp_path / "step-5", 5, tmp_path, keep_last=2)
    assert names_in(tmp_path) == ["best", "step-4", "step-5"]


def test_passing_over_a_newer_checkpoint_without_a_manifest_warns(folder, tmp_path, set_clock):
    for days, step in [(0, 30), (-1, 20), (-2, 10)]:
        set_clock(days)
        save_filled((folder / f"step-{step}").given, step)
    (folder / "step-30").remove(["shardwise.jsonl"])
    assert read_filled(folder.given) == 10
    (folder / "step-10").remove(["shardwise.jsonl"])
    for call in (read_filled, latest, lambda path: export(path, tmp_path / "out.pt")):
        with pytest.warns(UserWarning, match="step-10 is newer, .* unfinished or damaged.*step-20") as warned:
            call(folder.given)
        assert len(warned) == 1
    set_clock(-3)
    save_filled((folder / "step-21").given, 21)
    assert read_filled(folder.given) == 21


def test_starting_afresh_beside_nothing_but_an_unfinished_save_warns(tmp_path):
    save_filled(tmp_path / "step-1", 1)
    (tmp_path / "step-1" / "shardwise.jsonl").unlink()
    for path in (tmp_path, tmp_path / "step-1"):
        with (
            engine_named("single") as engine,
            pytest.warns(UserWarning, match="step-1 has no shardwise.jsonl"),
        ):
            assert engine.load(path, missing_ok=True) is None


@pytest.mark.parametrize("damage", [os.unlink, lambda path: path.write_text("{")], ids=["lost", "garbled"])
def test_a_manifest_of_format_1_that_cannot_tell_its_time_warns_until_the_next_save(tmp_path, damage):
    copy_of_format_1(tmp_path / "step-1", time.time_ns() + DAY)
    copy_of_format_1(tmp_path / "step-2", time.time_ns() + DAY)
    damage(tmp_path / "step-2" / "shardwise.jsonl")
    with pytest.warns(UserWarning, match="step-2 may be newer"):
        assert latest(tmp_path) == tmp_path / "step-1"
    save_filled(tmp_path / "step-3", 3)
    assert read_filled(tmp_path) == 3
