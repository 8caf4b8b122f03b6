"""Each host takes the option, and ends where it does on one process."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import shardwise
from tests.engines.expert_parallel.models import Mixture
from tests.test_examples import ROOT

SPREAD = {"expert_parallel": {"size": 2}}


class Layer(Mixture):
    def forward(self, x):
        return super().forward(x)[0]


def network(outputs):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 6), Layer("fused"), Layer("skipping"), nn.Linear(6, outputs))


@pytest.fixture(autouse=True, scope="module")
def _fresh_ranks_afterwards(ranks):
    """Hosts leave signal handlers and variables in a process."""
    yield
    ranks(2).stop()


def test_trainer_with_an_engine_from_yaml_saves_and_resumes_under_another(ranks, tmp_path):
    from tests.plugins.transformers.tuning import assert_same, tune

    (file := tmp_path / "engine.yaml").write_text("engine:\n  name: fsdp\n  expert_parallel:\n    size: 2\n")
    args = {"gradient_checkpointing": True, "num_train_epochs": 1, "save_strategy": "steps", "save_steps": 1}
    expected = tune(None, tmp_path / "stock", "mixtral", args=args)

    def script():
        first = tune(shardwise.from_config(file), tmp_path / "ours", "mixtral", args=args)
        resume = str(tmp_path / "ours/checkpoint-1")
        return first, tune(
            shardwise.create_engine("oss", **SPREAD), tmp_path / "on", "mixtral", args=args, resume=resume
        )

    for result in ranks(2).run(script)[0]:
        assert_same(result, expected)


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_lightning(ranks, engine):
    from shardwise.plugins.lightning import ShardwiseStrategy
    from tests.plugins.lightning.scene import assert_as_one_device

    def script(scene):
        module = scene.module()
        module.backbone = network(7)
        trainer = scene.trainer(
            strategy=ShardwiseStrategy(engine, **SPREAD), gradient_clip_val=0.3, accumulate_grad_batches=2
        )
        trainer.fit(module, scene.train_loader(), scene.loader())
        return module.state_dict(), trainer.validate(module, scene.loader(), verbose=False)

    assert_as_one_device(ranks(2), engine, script)


def test_catalyst(ranks):
    from shardwise.plugins.catalyst import ShardwiseEngine
    from tests.plugins.catalyst.task import OneProcess, assert_same, train

    expected = train(OneProcess(), model=network(3)).model.state_dict()
    for found in ranks(2).run(
        lambda: train(ShardwiseEngine("sharded_ddp", **SPREAD), model=network(3)).model.state_dict()
    ):
        assert_same(found, expected)


@pytest.mark.scripts
def test_the_example_learns_its_text_and_exports_a_folder(tmp_path):
    command = [sys.executable, ROOT / "examples/mixture_of_experts.py", "fsdp", tmp_path / "model"]
    assert (
        "Each rank keeps its own"
        in subprocess.run(command, capture_output=True, text=True, check=True).stdout
    )
    assert (tmp_path / "model/model.safetensors").exists()
