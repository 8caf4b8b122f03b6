"""One small task, and Trainers that run it on the pool's ranks or on a single device."""

import importlib
import logging
import warnings

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import shardwise.plugins.lightning  # noqa: F401

ENGINES = ["ddp", "oss", "sharded_ddp", "fsdp"]
#: The adapter only asks whether weights and gradients are whole, so these two reach all of its code.
both_kinds = pytest.mark.parametrize("engine", ["oss", "fsdp"])
RANK_BATCH = 2
#: Lightning's two packages, one with whole weights and one with sharded ones.
both_packages = pytest.mark.parametrize(
    ("package", "engine"), [("lightning.pytorch", "fsdp"), ("pytorch_lightning", "sharded_ddp")]
)

for package in (
    "lightning",
    "lightning.pytorch",
    "lightning.fabric",
    "pytorch_lightning",
    "lightning_fabric",
):
    logging.getLogger(package).setLevel(logging.ERROR)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(7, 7)

    def forward(self, x):
        return x + self.linear(x).tanh()


class Regression:
    """Has no `forward`, as many LightningModules have none. Ranks other than 0 start from other weights."""

    def __init__(self, optimizer="sgd"):
        super().__init__()
        self.optimizer_name = optimizer
        self.build()

    def build(self):
        torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)
        self.backbone = nn.Sequential(nn.Linear(5, 7), Block(), Block())
        self.head = nn.Linear(7, 3)

    def loss(self, batch):
        return nn.functional.mse_loss(self.head(self.backbone(batch[0])).float(), batch[1].float())

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch), sync_dist=True)

    def test_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch), sync_dist=True)

    def predict_step(self, batch, batch_idx):
        return self.head(self.backbone(batch[0]))

    def configure_optimizers(self):
        parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
        if self.optimizer_name == "adam":
            return torch.optim.AdamW(parameters, lr=0.01)
        return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)


class Task(Regression, pl.LightningModule):
    pass


def samples(count):
    generator = torch.Generator().manual_seed(count)
    return TensorDataset(
        torch.randn(count, 5, generator=generator), torch.randn(count, 3, generator=generator)
    )


def pool_environment(package="lightning.pytorch"):
    """Tells Lightning that the ranks exist already, as torchrun's environment would."""

    class Pool(importlib.import_module(f"{package}.plugins.environments").LightningEnvironment):
        creates_processes_externally = True

        def local_rank(self):
            return dist.get_rank()

    return Pool()


class Scene:
    """Makes Trainers and loaders for `strategy` on the ranks, or with None for the one plain device."""

    def __init__(self, strategy, ranks, package="lightning.pytorch"):
        self.strategy, self.ranks, self.package = strategy, ranks, package
        self.hosts = []

    @property
    def pl(self):
        return importlib.import_module(self.package)

    @property
    def rank(self):
        return 0 if self.strategy is None else dist.get_rank()

    def module(self, *mixins, **methods):
        """The task as a LightningModule of this scene's package."""
        return type("Task", (*mixins, Regression, self.pl.LightningModule), methods)()

    def callback(self, **methods):
        return type("Hooks", (self.pl.Callback,), methods)()

    def trainer(self, plugins=(), strategy=None, **arguments):
        quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
        arguments = {**dict.fromkeys(quiet, False), "max_epochs": 2, "accelerator": "cpu"} | arguments
        if self.strategy is not None:
            plugins = [*plugins, pool_environment(self.package)]
            arguments |= {"strategy": strategy or self.strategy, "devices": self.ranks}
        self.hosts.append(importlib.import_module(self.package).Trainer(plugins=list(plugins), **arguments))
        return self.hosts[-1]

    def train_loader(self, count=12):
        """The plain device gets the ranks' batches joined."""
        return DataLoader(samples(count), RANK_BATCH * (self.ranks if self.strategy is None else 1))

    def loader(self, count=7, batch_size=RANK_BATCH):
        return DataLoader(samples(count), batch_size)

    def fit(self, module=None, count=12, **arguments):
        module = self.module() if module is None else module
        self.trainer(**arguments).fit(module, self.train_loader(count))
        return module.state_dict()


def play(script, *args, **kwargs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        result = script(scene := Scene(*args, **kwargs))
    # A Fabric, or a Trainer that failed, keeps its engine's groups, whose threads would pile up in the pool.
    for host in scene.hosts:
        if hasattr(host.strategy, "engine"):
            host.strategy.engine.close()
    return result


def assert_as_one_device(pool, engine, script, tolerance=1e-6, **kwargs):
    """`script(scene)` returns the same on every rank as on a single device. Returns that."""
    expected = play(script, None, pool.size, **kwargs)
    for result in pool.run(play, script, f"shardwise_{engine}", pool.size, **kwargs):
        torch.testing.assert_close(result, expected, atol=tolerance, rtol=tolerance)
    return expected


def on_ranks(pool, engine, script, **kwargs):
    return pool.run(play, script, f"shardwise_{engine}", pool.size, **kwargs)
