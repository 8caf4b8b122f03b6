"""Ranks that the engine starts, on one node or two, and those of torchrun and catalyst-run."""

import concurrent.futures
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from catalyst import dl

from shardwise.demo import gpt
from shardwise.engines import create_engine
from shardwise.engines.launch import RankError
from shardwise.plugins.catalyst import ShardwiseEngine
from shardwise.plugins.catalyst.handback import callers_objects
from shardwise.plugins.common import memory
from tests.plugins.catalyst import task
from tests.plugins.catalyst.task import assert_same, assert_same_metrics, plain_loop, train
from tests.plugins.catalyst.test_training import Custom
from tests.plugins.slurm import under_srun
from tests.ranks import free_port

EXAMPLES = Path(__file__).parents[3] / "examples"

pytestmark = pytest.mark.scripts


def test_after_spawning_the_callers_objects_hold_the_trained_state(tmp_path):
    model = task.network()
    # A first epoch in this process leaves closed log files on the runner, and momentum in the optimizer.
    runner = train("single", model=model, schedule=task.halving, num_epochs=1, logdir=str(tmp_path))
    optimizer, scheduler = runner.optimizer, runner.scheduler
    engine = ShardwiseEngine("fsdp", world_size=2)
    runner.train(
        model=model.to(engine.device),
        engine=engine,
        criterion=runner.criterion,
        optimizer=optimizer,
        scheduler=scheduler,
        loaders=task.loaders(2),
        seed=task.SEED + 1,
    )
    assert (runner.model, runner.optimizer, runner.scheduler) == (model, optimizer, scheduler)
    assert_same(model.state_dict(), plain_loop(schedule=task.halving)[-1])
    unbroken = train(task.OneProcess(), schedule=task.halving, callbacks=[dl.SchedulerCallback()])
    assert_same(optimizer.state_dict()["state"], unbroken.optimizer.state_dict()["state"])
    assert scheduler.state_dict() == unbroken.scheduler.state_dict()
    assert_same_metrics(runner.epoch_metrics, unbroken.epoch_metrics)
    assert not dist.is_initialized()


class OnNode(Custom):
    def on_experiment_end(self, runner):
        self.loader_metrics["timeout"] = dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout
        super().on_experiment_end(runner)


def test_two_nodes_meet_and_the_first_gets_the_model_that_its_ranks_built():
    meeting = {"address": "127.0.0.1", "port": str(free_port()), "world_size": 2, "num_node_workers": 1}
    meeting["process_group_kwargs"] = {"backend": "gloo", "timeout": 321}
    nodes = [OnNode("sharded_ddp", workers_dist_rank=rank, **meeting) for rank in range(2)]
    with concurrent.futures.ThreadPoolExecutor() as threads:
        first, _ = threads.map(OnNode.run, nodes)
    assert_same(first.model.state_dict(), plain_loop()[-1])
    assert first.loader_metrics["timeout"].total_seconds() == 321


def as_if_spawned(ranks, runner, engine):
    """What `spawn` does around `launch`, on ranks that are running already."""
    known = callers_objects(runner)
    runner.engine = engine
    ranks(2).run(engine._run_spawned, runner._run_local, known)[0].apply(runner, known)


def test_a_dict_of_meta_models_that_get_model_refers_to_arrives_materialised(ranks):
    with torch.device("meta"):
        models = {"student": task.network()}

    class FromOutside(Custom):
        def get_model(self):
            return models

        def get_optimizer(self, model):
            return task.sgd(model["student"])

        def handle_batch(self, batch):
            self.loader_metrics["sum"] = self.model["student"](torch.ones(5)).sum().item()

    runner = FromOutside("fsdp")
    as_if_spawned(ranks, runner, runner.get_engine())
    assert runner.model == models
    assert models["student"](torch.ones(5)).sum().item() == pytest.approx(runner.loader_metrics["sum"])


def test_training_is_not_lost_when_the_model_outgrows_the_callers(ranks):
    class Growing(Custom):
        def get_model(self):
            self.model.register_buffer("added", torch.ones(1))
            return self.model

    runner = Growing("oss")
    runner.model = task.network()
    with pytest.warns(UserWarning, match=r"The trained one is runner\.model"):
        as_if_spawned(ranks, runner, runner.get_engine())
    assert_same(runner.model.state_dict(), plain_loop()[-1] | {"added": torch.ones(1)})


class FailsOnRankOne(dl.Callback):
    def on_batch_end(self, runner):
        if runner.engine.process_index == 1:
            raise KeyError("planted")


def test_a_ranks_error_reaches_the_caller_whose_model_is_untouched():
    model = task.network()
    with pytest.raises(RankError, match=r"Rank 1.*planted"):
        train(ShardwiseEngine("oss", world_size=2), model=model, ranks=2, callbacks=[FailsOnRankOne(100)])
    assert_same(model.state_dict(), task.network().state_dict(), 0)


def test_result_that_the_node_cannot_hold_is_saved_and_named(ranks, tmp_path):
    runner = Custom("fsdp")
    runner.engine, runner._logdir = runner.get_engine(), str(tmp_path)

    def run():
        with mock.patch.object(memory, "free_bytes", return_value=100):
            return runner.engine._run_spawned(runner._run_local, [])

    with pytest.warns(UserWarning, match="the trained one is saved in") as caught:
        ranks(2).run(run)[0].apply(runner, [])
    with create_engine("single") as engine:
        engine.load(
            str(caught[-1].message).rpartition(" ")[2], model=(model := engine.prepare(task.network(5)))
        )
    assert_same(model.state_dict(), plain_loop()[-1])


def test_optuna_trial_stays_in_the_parent_and_a_pruned_one_ends_all_ranks(capfd):
    optuna = pytest.importorskip("optuna")

    def objective(trial):
        class Tuned(dl.SupervisedRunner):
            def get_optimizer(self, model):
                return torch.optim.SGD(model.parameters(), trial.suggest_float("lr", 0.01, 0.1))

        pruning = dl.OptunaPruningCallback(trial, "valid", "loss", minimize=True)
        train(
            ShardwiseEngine("fsdp", world_size=2), runner=Tuned(), ranks=2, callbacks=[pruning], num_epochs=3
        )
        return trial.best_score

    class SecondAtItsSecondEpoch(optuna.pruners.BasePruner):
        def prune(self, study, trial):
            return (trial.number, trial.last_step) == (1, 2)

    study = optuna.create_study(pruner=SecondAtItsSecondEpoch())
    study.optimize(objective, n_trials=2)
    whole, pruned = study.trials
    assert (whole.state.name, list(whole.intermediate_values), list(whole.params)) == (
        "COMPLETE",
        [1, 2, 3],
        ["lr"],
    )
    assert whole.value == min(whole.intermediate_values.values())
    assert (pruned.state.name, list(pruned.intermediate_values)) == ("PRUNED", [1, 2])
    assert "Traceback" not in capfd.readouterr().err


def test_tasks_of_srun_train_one_model(tmp_path):
    outputs = under_srun([EXAMPLES / "catalyst_train.py", "fsdp"], tmp_path)
    accuracies = [float(*re.findall(r"Best accuracy: ([\d.]+)", output)) for output in outputs]
    assert accuracies[0] == accuracies[1] > 0.8
    assert ["epoch" in output.lower() for output in outputs] == [True, False]


def output_of(tmp_path, *command):
    done = subprocess.run([sys.executable, *command], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_example_trains_under_torchrun(tmp_path):
    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1")
    output = output_of(
        tmp_path, *torchrun, f"--master-port={free_port()}", EXAMPLES / "catalyst_train.py", "fsdp"
    )
    accuracies = re.findall(r"Best accuracy: ([\d.]+)", output)
    assert len(accuracies) == 2
    assert float(accuracies[0]) == float(accuracies[1]) > 0.8


def test_catalyst_run_trains_the_example_file(tmp_path):
    output = output_of(tmp_path, "-m", "catalyst.contrib.scripts.run", "-C", EXAMPLES / "catalyst_run.yaml")
    first, second = map(float, re.findall(r"^train .* loss: ([\d.]+)", output, re.MULTILINE))
    assert second < first
    assert torch.load(tmp_path / "logs/checkpoints/model.last.pth").keys() == gpt(2, 32).state_dict().keys()
