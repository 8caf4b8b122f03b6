"""With `master_weights`, updates below the resolution of 16 bits add up, also across checkpoints."""

import importlib

import pytest
import torch
from torch import nn

from shardwise.engines.errors import ConfigError
from shardwise.plugins.lightning import ShardwiseStrategy
from tests.plugins.lightning.scene import on_ranks, pool_environment
from tests.plugins.lightning.test_strategy import built

#: An eighth of the gap between 1 and the next smaller number in fp16.
RATE = 2.0**-14
START = 1 + 2.0**-20


class Drifting:
    """Every gradient is 1, and no weight is one that 16 bits can hold."""

    def build(self):
        self.layers = nn.Sequential(nn.Linear(5, 3, bias=False), nn.Linear(5, 3, bias=False))
        for parameter in self.parameters():
            nn.init.constant_(parameter, START)

    def training_step(self, batch, batch_idx):
        self.dtypes = {parameter.dtype for parameter in self.parameters()}
        return sum(layer(torch.ones_like(batch[0][:1])).float().sum() for layer in self.layers)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), RATE)


@pytest.mark.parametrize(
    ("package", "engine", "precision", "checkpoint_format"),
    [
        ("lightning.pytorch", "sharded_ddp", "bf16-true", "full"),
        ("pytorch_lightning", "fsdp", "bf16-true", "sharded"),
        ("lightning.pytorch", "fsdp", "16-true", "full"),
        ("pytorch_lightning", "oss", "16-true", "sharded"),
        ("lightning.pytorch", "ddp", "bf16-mixed", "full"),
    ],
)
def test_small_updates_add_up_across_a_checkpoint(
    ranks, package, engine, precision, checkpoint_format, tmp_path
):
    def script(scene):
        path = None
        for epochs in (1, 2):
            strategy = ShardwiseStrategy(
                engine, master_weights=True, checkpoint_format=checkpoint_format, scaler={"init_scale": 4}
            )
            saving = scene.pl.callbacks.ModelCheckpoint(tmp_path)
            trainer = scene.trainer(
                strategy=strategy,
                precision=precision,
                max_epochs=epochs,
                callbacks=[saving],
                enable_checkpointing=True,
            )
            with trainer.init_module():
                module = scene.module(Drifting)
            if path is not None:
                nn.init.zeros_(module.layers[0].weight)
            trainer.fit(module, scene.train_loader(), ckpt_path=path)
            path = saving.best_model_path
        return (
            trainer.precision,
            module.dtypes,
            torch.stack(list(module.state_dict().values())).unique().tolist(),
        )

    for shown, dtypes, values in on_ranks(ranks(2), engine, script, package=package):
        assert (shown, values) == (precision, [START - 6 * RATE])
        assert engine == "fsdp" or dtypes == {torch.float16 if precision == "16-true" else torch.bfloat16}


def test_fabric_keeps_masters_under_a_true_precision(ranks, tmp_path):
    def script(scene):
        strategy, plugins = (
            ShardwiseStrategy("sharded_ddp", master_weights=True, batch_statistics="per_rank"),
            [pool_environment(scene.package)],
        )
        fabric = importlib.import_module(scene.package).Fabric(
            accelerator="cpu", strategy=strategy, devices=2, precision="bf16-true", plugins=plugins
        )
        scene.hosts.append(fabric)
        fabric.launch()
        with fabric.init_module(empty_init=True):
            model = nn.Linear(5, 3, bias=False)
            nn.init.constant_(model.weight, START)
        model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), RATE))
        for _ in range(3):
            fabric.backward(model(torch.ones(1, 5)).sum())
            optimizer.step()
            optimizer.zero_grad()
        fabric.save(tmp_path / "saved.ckpt", {"model": model})
        return model.weight.dtype, torch.load(tmp_path / "saved.ckpt")["model"]["weight"].unique().tolist()

    found = on_ranks(ranks(2), "sharded_ddp", script, package="lightning.fabric")
    assert found == [(torch.bfloat16, [START - 3 * RATE])] * 2


@pytest.mark.parametrize(
    ("own", "host", "message"),
    [({}, None, "master_weights.*'fp32'"), ({"precision": "fp16"}, "bf16-true", "make them agree")],
)
def test_precision_that_has_no_masters_is_refused(own, host, message):
    with pytest.raises(ConfigError, match=message):
        built(ShardwiseStrategy(master_weights=True, **own), precision=host)
