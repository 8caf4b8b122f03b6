"""A Fabric loop under each engine ends where it does on a single device."""

import importlib

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from shardwise.plugins.lightning import ShardwiseStrategy
from tests.plugins.lightning.scene import (
    Block,
    assert_as_one_device,
    both_kinds,
    play,
    pool_environment,
    samples,
)


def start(scene, *, jointly=True, strategy=None, **arguments):
    if scene.strategy is not None:
        plugins = [pool_environment(scene.package)]
        arguments |= {"strategy": strategy or scene.strategy, "devices": scene.ranks, "plugins": plugins}
    fabric = importlib.import_module(scene.package).Fabric(accelerator="cpu", **arguments)
    fabric.launch()
    scene.hosts.append(fabric)
    torch.manual_seed(fabric.global_rank)
    model = nn.Sequential(nn.Linear(5, 7), Block(), Block(), nn.Linear(7, 3))
    if jointly:
        return fabric, *fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.01))
    model = fabric.setup_module(model)
    return (
        fabric,
        model,
        fabric.setup_optimizers(torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.01)),
    )


def train(fabric, model, optimizer):
    loader = fabric.setup_dataloaders(DataLoader(samples(23), 4 // fabric.world_size))
    norms = []
    for index, (x, y) in enumerate(loader):
        with fabric.no_backward_sync(model, enabled=index % 2 == 0):
            fabric.backward(nn.functional.mse_loss(model(x), y))
        if index % 2:
            norms.append(fabric.clip_gradients(model, optimizer, max_norm=1.5))
            fabric.clip_gradients(model, optimizer, clip_val=0.2)
            optimizer.step()
            optimizer.zero_grad()
    with torch.no_grad():
        return norms, model(samples(24).tensors[0])


@both_kinds
@pytest.mark.parametrize(("package", "jointly"), [("lightning.fabric", True), ("lightning_fabric", False)])
def test_loop_accumulates_clips_saves_and_resumes(ranks, engine, package, jointly, tmp_path):
    def script(scene):
        path = tmp_path / f"{scene.strategy}.ckpt"
        fabric, model, optimizer = start(scene, jointly=jointly)
        first = train(fabric, model, optimizer)
        fabric.save(path, {"model": model, "optimizer": optimizer, "step": 3})
        fabric, model, optimizer = start(scene, jointly=jointly)
        state = {"model": model, "optimizer": optimizer, "step": 0}
        fabric.load(path, state)
        saved = torch.load(path)
        return (
            first,
            train(fabric, model, optimizer),
            state["step"],
            saved["model"],
            saved["optimizer"]["state"],
        )

    assert_as_one_device(ranks(2), engine, script, 2e-6, package=package)


@both_kinds
def test_fp16_scales_the_loss_and_clips_unscaled_gradients(ranks, engine):
    def script(scene):
        strategy = ShardwiseStrategy(
            engine, precision="fp16", scaler={"init_scale": 128, "growth_interval": 2}
        )
        return train(*start(scene, strategy=strategy)), strategy.engine.loss_scale

    expected = play(lambda scene: train(*start(scene)), None, 2, package="lightning.fabric")
    for result in ranks(2).run(play, script, engine, 2, package="lightning.fabric"):
        torch.testing.assert_close(result, (expected, 256.0), atol=0.01, rtol=0)


def test_sharded_folder_resumes_under_another_engine(ranks, tmp_path):
    def script(scene):
        path = tmp_path / str(scene.strategy)
        fabric, model, optimizer = start(
            scene, strategy=ShardwiseStrategy("fsdp", checkpoint_format="sharded")
        )
        train(fabric, model, optimizer)
        fabric.save(path, {"model": model, "optimizer": optimizer, "step": 3, "note": 7})
        assert path.is_dir() == (scene.strategy is not None)
        fabric, model, optimizer = start(scene)
        state = {"model": model, "optimizer": optimizer, "step": 0}
        return fabric.load(path, state), state["step"], train(fabric, model, optimizer)

    assert_as_one_device(ranks(2), "oss", script, 2e-6, package="lightning.fabric")
