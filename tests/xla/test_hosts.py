"""`xla_fsdp` is one more string in YAML, Lightning and Catalyst."""

import json

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import shardwise
from tests.engines.conformance.harness import Net, assert_close, mse, sgd
from tests.xla.conftest import DEVICES, assert_sharded, compilations, held_by_each_device

pytestmark = pytest.mark.xla

EPOCHS = 2


@pytest.fixture(autouse=True)
def _no_group_left():
    """A Trainer keeps its process group until exit, and the next test would take itself for a rank."""
    yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def loader():
    rows = torch.randn(24, 12, generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(*rows.split([7, 5], 1)), 8)


def new_net():
    torch.manual_seed(0)
    return Net()


def plain_weights(epochs=EPOCHS, clip=None):
    model = new_net()
    optimizer = sgd(model.parameters())
    for _ in range(epochs):
        for x, y in loader():
            optimizer.zero_grad()
            mse(model(x), y).backward()
            if clip is not None:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
    return model.state_dict()


def test_yaml_selects_it(tmp_path):
    (tmp_path / "train.yaml").write_text("engine:\n  name: xla_fsdp\n  wrap: [Block]\n")
    with shardwise.from_config(tmp_path / "train.yaml") as engine:
        model = new_net()
        model, optimizer = engine.prepare(model, sgd(model.parameters()))
        for x, y in engine.prepare_loader(loader()):
            engine.forward_backward(model, x, y, mse)
            engine.step(optimizer)
            engine.zero_grad(optimizer)
        assert_sharded(model.stem.weight)
        assert_close(engine.full_state_dict(model), plain_weights(1))


@pytest.mark.parametrize("checkpoint_format", ["full", "sharded"])
def test_lightning_trains_validates_and_resumes(tmp_path, checkpoint_format):
    import lightning

    from shardwise.plugins.lightning import ShardwiseStrategy

    seen = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = new_net()

        def training_step(self, batch, index):
            loss = mse(self.net(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def validation_step(self, batch, index):
            self.log("valid", mse(self.net(batch[0]), batch[1]))

        def on_train_batch_end(self, outputs, batch, index):
            assert_sharded(self.net.stem.weight)
            assert held_by_each_device(batch[0]) == [8 // DEVICES * 7] * DEVICES
            seen.append(compilations())

        def configure_optimizers(self):
            return sgd(self.parameters())

    def fit(epochs, **kwargs):
        sharded = checkpoint_format == "sharded"
        trainer = lightning.Trainer(
            strategy=ShardwiseStrategy("xla_fsdp", checkpoint_format="sharded")
            if sharded
            else "shardwise_xla_fsdp",
            accelerator="cpu",
            devices=1,
            max_epochs=epochs,
            gradient_clip_val=0.5,
            default_root_dir=tmp_path,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(module := Module(), loader(), loader(), **kwargs)
        return module, trainer

    _, first = fit(3)
    assert seen[-1] == seen[-3]  # within an epoch: the checkpoint at its end gathers with graphs of its own
    module, trainer = fit(4, ckpt_path=first.checkpoint_callback.best_model_path)
    assert_close(module.net.state_dict(), plain_weights(4, clip=0.5), 1e-5)
    x, y = loader().dataset.tensors
    assert trainer.callback_metrics["valid"].item() == pytest.approx(mse(module.net(x), y).item(), rel=1e-5)


def test_catalyst_trains_and_validates(tmp_path):
    from shardwise.plugins.catalyst import ShardwiseEngine

    from catalyst import dl  # isort: skip

    class Inspect(dl.Callback):
        def on_loader_end(self, runner):
            assert_sharded(runner.model.stem.weight)

    model, runner = new_net(), dl.SupervisedRunner()
    runner.train(
        engine=ShardwiseEngine("xla_fsdp"),
        model=model,
        criterion=nn.MSELoss(),
        optimizer=sgd(model.parameters()),
        loaders={"train": loader(), "valid": loader()},
        callbacks=[Inspect(order=0)],
        num_epochs=EPOCHS,
        logdir=str(tmp_path),
        valid_loader="valid",
        valid_metric="loss",
    )
    assert_close(model.state_dict(), plain_weights())
    assert_close(torch.load(tmp_path / "checkpoints" / "model.last.pth"), plain_weights())


@pytest.mark.parametrize("host", ["plain", "lightning", "catalyst"])
def test_the_train_command_gives_the_losses_of_single(tmp_path, host):
    from shardwise.cli import main

    def losses(engine):
        small = ["model.blocks=1", "steps=3", "log_every=1", "devices=1", f"host={host}"]
        assert not main(["train", "gpt", *small, f"engine.name={engine}", f"output={tmp_path / engine}"])
        return [json.loads(line)["loss"] for line in (tmp_path / engine / "metrics.jsonl").open()]

    assert losses("xla_fsdp") == pytest.approx(losses("single"), rel=1e-4)
