"""A script whose Trainers fork their ranks, as in a notebook. test_launchers.py runs it in an empty folder."""

import warnings
from unittest import mock

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from shardwise.plugins.common import memory
from shardwise.plugins.lightning import ShardwiseStrategy


class Task(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.lr, self.layers = 0.1, None

    def configure_model(self):
        torch.manual_seed(0)
        self.data = TensorDataset(torch.randn(8, 5), torch.randn(8, 3))
        self.layers = self.layers or nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))

    def training_step(self, batch):
        return nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    def test_step(self, batch):
        self.log("loss", self.training_step(batch), sync_dist=True)

    def train_dataloader(self):
        ranks = self.trainer.world_size
        return DataLoader(
            self.data, 4 // ranks, sampler=DistributedSampler(self.data, ranks, self.global_rank)
        )

    test_dataloader = train_dataloader

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr, 0.9)


def trainer(epochs, engine=None, **options):
    strategy = ShardwiseStrategy(engine, start_method="fork", **options) if engine else "auto"
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    return pl.Trainer(
        strategy=strategy, accelerator="cpu", devices=2 if engine else 1, max_epochs=epochs, **quiet
    )


def fitted(trainer, **arguments):
    trainer.fit(module := Task(), **arguments)
    return module.state_dict()


def rate_and_weights(trainer):
    pl.tuner.Tuner(trainer).lr_find(module := Task(), min_lr=1e-4, max_lr=0.3, num_training=14)
    trainer.fit(module)
    return module.lr, module.state_dict()


found = {}
for checkpoint_format in ("full", "sharded"):
    first = trainer(1, "fsdp", checkpoint_format=checkpoint_format)
    first.fit(Task())
    first.save_checkpoint(path := f"{checkpoint_format}.ckpt")
    assert first.strategy.load_checkpoint(path)["global_step"] == first.global_step == 2
    assert first.test(ckpt_path=path, verbose=False) == first.test(first.lightning_module, verbose=False)
    found[path] = fitted(trainer(2, "oss"), ckpt_path=path)
with (
    mock.patch.object(memory, "free_bytes", return_value=100),
    warnings.catch_warnings(record=True) as caught,
):
    warnings.simplefilter("always")
    trainer(1, "fsdp").fit(Task())
(notice,) = (str(one.message) for one in caught if "the trained one is saved in" in str(one.message))
found["too large"] = fitted(trainer(2, "ddp"), ckpt_path=notice.rpartition(" ")[2])
tuned = rate_and_weights(trainer(7, "fsdp"))

# Last, because a process that has run backward can no longer fork.
torch.testing.assert_close(found, dict.fromkeys(found, fitted(trainer(2))))
torch.testing.assert_close(tuned, rate_and_weights(trainer(7)))
assert tuned[0] != 0.1
