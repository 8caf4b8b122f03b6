"""Each way of starting ranks, in fresh processes. They are slow to start, so each launch bears several claims."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.plugins.lightning.scene import ENGINES, Task, on_ranks, play
from tests.plugins.slurm import under_srun
from tests.ranks import free_port

SCRIPT = Path(__file__).with_name("launched.py")
EXAMPLES = Path(__file__).parents[3] / "examples"
NAMES = [f"shardwise_{engine}" for engine in ENGINES]

pytestmark = [pytest.mark.scripts, pytest.mark.timeout(400)]


def run(folder, *arguments):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=380)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def started_by_the_parent(tmp_path_factory):
    """The folder of a script that forked and spawned ranks, and then trained alone."""
    folder = tmp_path_factory.mktemp("parent")
    names = [*(f"{name}_fork" for name in NAMES), "inference", "shardwise_fsdp_spawn", "auto"]
    run(folder, SCRIPT, "pytorch_lightning", folder, *names)
    return folder


def assert_as_alone(folder, names, alone):
    weights, metrics = torch.load(alone / "auto.pt")
    for name in names:
        got, logged = torch.load(folder / f"{name}.pt")
        torch.testing.assert_close((got, logged["loss"]), (weights, metrics["loss"]), atol=1e-6, rtol=0)


def test_parent_gets_the_weights_from_forked_and_spawned_ranks(started_by_the_parent):
    names = [*(f"{name}_fork" for name in NAMES), "shardwise_fsdp_spawn"]
    assert_as_alone(started_by_the_parent, names, started_by_the_parent)


def test_parent_saves_what_a_lone_trainer_would(started_by_the_parent):
    alone = torch.load(next((started_by_the_parent / "auto").rglob("*.ckpt")))
    for name in ("shardwise_oss_fork", "shardwise_fsdp_spawn"):
        saved = torch.load(started_by_the_parent / f"{name}.ckpt")
        assert saved["global_step"] == alone["global_step"] == 3
        torch.testing.assert_close(
            *((one["state_dict"], one["optimizer_states"][0]["state"]) for one in (saved, alone))
        )


def test_parent_of_forked_ranks_resumes_finds_a_rate_and_is_told_of_a_model_too_large(tmp_path):
    run(tmp_path, SCRIPT.with_name("parent.py"))


def test_tasks_of_srun_are_adopted_and_save_at_one_step_when_slurm_warns_one(tmp_path, started_by_the_parent):
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/requeued\n')
    (tmp_path / "scontrol").chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "WARNED_RANK": "1"}
    under_srun([SCRIPT, "lightning.pytorch", tmp_path, "shardwise_fsdp"], tmp_path, variables)
    assert_as_alone(tmp_path, ["shardwise_fsdp"], started_by_the_parent)
    assert (tmp_path / "requeued").read_text() == "requeue 4711\n"
    assert torch.load(tmp_path / "shardwise_fsdp/hpc_ckpt_1.ckpt")["global_step"] == 2


def test_fsdp_validates_where_lightning_chooses_inference_mode(started_by_the_parent):
    assert torch.load(started_by_the_parent / "inference.pt")[1]["inference"] == 1
    assert_as_alone(started_by_the_parent, ["inference"], started_by_the_parent)


def test_torchrun_ranks_are_adopted(tmp_path, started_by_the_parent):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    run(tmp_path, *torchrun, f"--master-port={free_port()}", SCRIPT, "lightning.pytorch", tmp_path, *NAMES)
    assert_as_alone(tmp_path, NAMES, started_by_the_parent)


def test_subprocesses_train_and_one_that_fails_after_rank_0_fails_the_job(tmp_path, started_by_the_parent):
    command = [sys.executable, SCRIPT, "lightning.pytorch", tmp_path, *NAMES, "ddp_sharded"]
    done = subprocess.run(
        command, env=os.environ | {"FAILS_LATE": "1"}, capture_output=True, text=True, timeout=380
    )
    assert_as_alone(tmp_path, [*NAMES, "ddp_sharded"], started_by_the_parent)
    assert done.returncode != 0
    assert "the report could not be written" in done.stderr


def test_rank_that_fails_because_another_did_quotes_the_cause(ranks):
    class Failing(Task):
        def training_step(self, batch, batch_idx):
            if self.global_rank == 1:
                raise KeyError("a missing label")
            torch.distributed.barrier()  # the pool's ranks outlive an error, so no connection really closes
            raise ConnectionError("closed by peer")

    def script(scene):
        with pytest.raises((KeyError, ConnectionError)) as caught:
            scene.fit(Failing())
        if caught.type is KeyError:
            torch.distributed.barrier()
        return "".join(getattr(caught.value, "__notes__", []))

    secondary, cause = on_ranks(ranks(2), "ddp", script)
    assert re.fullmatch(r"\nRank 1 failed first:.*KeyError: 'a missing label'", secondary, re.DOTALL)
    assert not cause


def test_example_ends_alike_by_string_and_by_instance(tmp_path):
    losses = dict(re.findall(r"(\w+): loss (\S+)", run(tmp_path, EXAMPLES / "lightning_strategy.py").stdout))
    assert float(losses["fsdp"]) == pytest.approx(float(losses["sharded_ddp"]), abs=2e-4)
    assert float(losses["fsdp"]) < 0.45


def test_cli_example_trains_from_yaml_by_class_path(tmp_path):
    run(tmp_path, EXAMPLES / "lightning_cli.py", "fit", "--config", EXAMPLES / "lightning_cli.yaml")
    assert "sharding: grad_op" in next(tmp_path.rglob("config.yaml")).read_text()
    torch.manual_seed(0)
    module = runpy.run_path(EXAMPLES / "lightning_cli.py")["Regression"]()
    play(lambda scene: scene.trainer(max_epochs=5).fit(module), None, 1)
    torch.testing.assert_close(torch.load(next(tmp_path.rglob("*.ckpt")))["state_dict"], module.state_dict())
