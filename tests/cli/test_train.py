"""`shardwise train` under every host and engine, on ranks that exist already as under torchrun."""

import dataclasses
import itertools
import json
import os
import signal
import socket
from multiprocessing import resource_sharer
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from shardwise.cli import main
from shardwise.cli.batches import batch_loader
from shardwise.cli.output import Output
from shardwise.cli.recipe import read_recipe
from tests.cli.reference import TASK, assert_ends_as, outcome
from tests.s3 import s3  # noqa: F401

HOSTS = ["plain", "lightning", "catalyst"]
RECIPE = read_recipe(["gpt"])


def train(*arguments, fault=""):
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    variables = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": size,
        "FAULT": fault,
    }
    with mock.patch.dict(os.environ, variables | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}):
        status = 128 + getattr(signal, fault.partition(":")[0]) if fault else 0
        assert main(["train", *arguments, "--traceback"]) == status


@pytest.mark.parametrize(
    ("host", "engine"),
    [
        *zip(HOSTS, ["sharded_ddp", "oss", "ddp"], strict=True),
        *itertools.product(HOSTS, ["fsdp", "pipeline"]),
    ],
)
def test_users_own_task_ends_as_one_plain_process(ranks, reference, tmp_path, host, engine):
    ranks(2).run(train, TASK, f"host={host}", f"engine.name={engine}", f"output={tmp_path / 'run'}")
    assert_ends_as(tmp_path / "run", reference)
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert summary["sample"] == f"total {sum(tensor.sum() for tensor in reference[1].values()):.3f}"
    assert len(summary["peak_memory_mib"]) == 2


def test_run_stopped_by_a_signal_on_one_rank_goes_on_under_other_hosts_engines_and_sizes(
    ranks, reference, tmp_path
):
    output = Output(tmp_path / "run")
    legs = [
        (2, "lightning", "fsdp", "SIGTERM"),
        (3, "plain", "oss", "SIGUSR1"),
        (2, "catalyst", "ddp", "SIGUSR1"),
    ]
    for leg, (size, host, engine, name) in enumerate(legs, 1):
        arguments = f"host={host}", f"engine.name={engine}", f"output={output.path}"
        ranks(size).run(train, TASK, *arguments, fault=f"{name}:2")
        assert output.last_saved_step() == 2 * leg
        assert not (output.path / "summary.json").exists()
    assert main(["train", TASK, "engine=single", f"output={output.path}"]) == 0
    assert_ends_as(output.path, reference)
    assert sorted(path.name for path in output.path.glob("checkpoints/*")) == ["step-000006", "step-000008"]


def test_dropout_and_loss_scale_are_the_same_after_resuming_under_another_host(ranks, tmp_path):
    common = [TASK, "model.dropout=0.5", "engine.precision=fp16", "engine.scaler.init_scale=4e5"]
    ranks(2).run(train, *common, f"output={tmp_path / 'calm'}")
    for host, fault in zip(HOSTS, ["SIGTERM:1", "SIGTERM:4", ""], strict=True):
        ranks(2).run(train, *common, f"host={host}", f"output={tmp_path / 'stopped'}", fault=fault)
    assert_ends_as(tmp_path / "stopped", outcome(tmp_path / "calm"))
    rates = [row["lr"] for row in Output(tmp_path / "calm").rows()]
    assert rates.count(0.1) > 2, "no step overflowed, or the scheduler ticked after one"


def test_demo_learns_and_samples_alike_under_sharding(ranks, tmp_path, monkeypatch, capsys):
    small = ["gpt", "steps=12", "model.width=16", "model.context=16", "sample.length=20"]
    ranks(2).run(train, *small, "engine.name=fsdp", f"output={tmp_path / 'sharded'}")
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        assert main(["train", *small, "devices=1"]) == 0
    sharded, alone = (
        json.loads((tmp_path / run / "summary.json").read_text()) for run in ("sharded", "runs/gpt-2")
    )
    assert alone["loss"] < alone["first_loss"] - 0.5
    assert (sharded["loss"], sharded["sample"]) == (pytest.approx(alone["loss"], abs=1e-4), alone["sample"])
    assert [row["step"] for row in Output("runs/gpt-1").rows()] == [1, 10, 12]
    printed = capsys.readouterr().out
    assert all(
        word in printed
        for word in (
            "step 12/12",
            "grad norm",
            "tokens/s",
            "0:00:00 left",
            "throughput",
            "peak memory",
            "The ",
        )
    )


def test_demo_under_pipeline_is_the_same_for_every_host(ranks, tmp_path):
    small = ["gpt", "steps=3", "model.width=16", "model.context=16", "sample.length=20"]
    assert main(["train", *small, "devices=1", f"output={tmp_path / 'alone'}"]) == 0
    for host in HOSTS:
        ranks(2).run(train, *small, "engine.name=pipeline", f"host={host}", f"output={tmp_path / host}")
        assert outcome(tmp_path / host)[0] == pytest.approx(outcome(tmp_path / "alone")[0], abs=1e-5)


def test_output_may_be_in_an_object_store(s3, reference, tmp_path):  # noqa: F811
    run = f"{s3.url}/run"
    assert main(["train", TASK, "devices=1", "steps=5", f"output={run}"]) == 0
    assert main(["train", TASK, "devices=1", f"output={run}"]) == 2
    assert main(["train", TASK, "devices=1", "resume=true", f"output={run}"]) == 0
    assert {row["step"]: row["loss"] for row in Output(run).rows()} == pytest.approx(reference[0], abs=1e-6)
    assert main(["export", run, str(tmp_path / "model.pt"), "--only", "model"]) == 0
    torch.testing.assert_close(torch.load(tmp_path / "model.pt"), reference[1], atol=1e-6, rtol=0)


def test_terminal_gets_a_progress_bar(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert main(["train", TASK, "devices=1", f"output={tmp_path}"]) == 0
    printed = capsys.readouterr().out
    assert "━" in printed
    assert "step 1/8" not in printed


def test_diverged_run_stops_before_it_replaces_a_sound_checkpoint(tmp_path, capsys):
    arguments = ["devices=1", "rate=1e12", "clip_norm=null", "checkpoint={every: 1, keep: 1}", "log_every=99"]
    assert main(["train", TASK, *arguments, f"output={tmp_path / 'run'}"]) == 1
    assert "Lower the learning rate" in capsys.readouterr().err
    assert all(tensor.isfinite().all() for tensor in outcome(tmp_path / "run")[1].values())


@given(size=st.integers(1, 9), batch_size=st.integers(4, 7), count=st.integers(1, 4), done=st.integers(0, 5))
def test_ranks_share_the_batches_of_one_process_which_pass_over_each_sample_in_turn(
    size, batch_size, count, done
):
    recipe = dataclasses.replace(RECIPE, batch_size=batch_size, steps=6)
    whole = list(batch_loader(recipe, range(size)))
    parts = zip(
        *(batch_loader(recipe, range(size), r, count, steps_done=done) for r in range(count)), strict=True
    )
    assert [torch.cat(step).tolist() for step in parts] == [batch.tolist() for batch in whole[done:]]
    assert all(
        sorted(epoch) == list(range(size)) for epoch in torch.cat(whole).unfold(0, size, size).tolist()
    )


def test_loader_worker_prints_nothing_when_its_rank_stops_while_taking_a_batch(capfd):
    class HungUpOn:
        def __len__(self):
            return 1

        def __getitem__(self, index):
            address, _ = resource_sharer.DupFd(1)._id
            with socket.socket(socket.AF_UNIX) as rank:
                rank.connect(address)
                rank.recv(1)
            return torch.ones(1)

    recipe = dataclasses.replace(RECIPE, batch_size=1, steps=2, workers=1)
    assert [batch.item() for batch in batch_loader(recipe, HungUpOn())] == [1, 1]
    assert capfd.readouterr().err == ""
