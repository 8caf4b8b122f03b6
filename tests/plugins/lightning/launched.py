"""The script that test_launchers.py starts: python launched.py PACKAGE FOLDER STRATEGY..."""

import importlib
import os
import signal
import sys
import time

package, folder, *strategies = sys.argv[1:]
# As if only this one were installed.
other = "lightning" if package == "pytorch_lightning" else "pytorch_lightning"
sys.modules.update(dict.fromkeys([other, *(name for name in sys.modules if name.startswith(f"{other}."))]))

import torch  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils.data import DataLoader, TensorDataset  # noqa: E402

from shardwise.plugins.lightning import ShardwiseStrategy  # noqa: E402

pl = importlib.import_module(package)


class Task(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))
        self.data = TensorDataset(torch.randn(6, 5), torch.randn(6, 3))

    def training_step(self, batch):
        return nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch), sync_dist=True)
        self.log("inference", float(torch.is_inference_mode_enabled()), sync_dist=True)

    def on_after_backward(self):
        if "ENDLESS" in os.environ and self.global_step == 1:
            print("stepped", flush=True)
        if os.environ.get("WARNED_RANK") == str(self.global_rank) and self.global_step == 1:
            os.kill(os.getpid(), signal.SIGUSR1)

    def train_dataloader(self):
        return DataLoader(self.data, 6)

    val_dataloader = train_dataloader

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, 0.9)


if __name__ == "__main__":
    for name in strategies:
        # Lightning takes any backend but plain "gloo" for NCCL, and evaluates under inference_mode.
        unlike_gloo = ShardwiseStrategy("fsdp", start_method="fork", process_group_backend="cpu:gloo")
        trainer = pl.Trainer(
            strategy=unlike_gloo if name == "inference" else name,
            accelerator="cpu",
            devices=1 if name == "auto" else 2,
            max_epochs=-1 if "ENDLESS" in os.environ else 3,
            logger=False,
            enable_progress_bar=False,
            default_root_dir=f"{folder}/{name}",
        )
        trainer.fit(module := Task())
        if name.endswith(("_fork", "_spawn")):
            trainer.save_checkpoint(f"{folder}/{name}.ckpt")
        if name == "inference":
            trainer.validate(module, verbose=False)
        if trainer.is_global_zero:
            torch.save((module.state_dict(), trainer.callback_metrics), f"{folder}/{name}.pt")
    if os.environ.get("FAILS_LATE") == str(trainer.global_rank):
        time.sleep(1)
        raise OSError("the report could not be written")
