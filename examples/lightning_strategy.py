"""Choose an engine for a Lightning Trainer by string, and then by instance. Run: python lightning_strategy.py"""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from shardwise.plugins.lightning import ShardwiseStrategy  # importing it registers the strings


class Regression(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))

    def training_step(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.02)


def train(strategy):
    torch.manual_seed(0)
    x = torch.randn(128, 8)
    y = x.sum(1, keepdim=True).sin()
    model = Regression()
    trainer = L.Trainer(strategy=strategy, devices=2, max_epochs=5, gradient_clip_val=1.0, barebones=True)
    trainer.fit(model, DataLoader(TensorDataset(x, y), batch_size=16))
    # After `fit` the model is whole again, and on the CPU.
    trainer.print(f"{trainer.strategy.engine.name}: loss {nn.functional.mse_loss(model.net(x), y):.4f}")


if __name__ == "__main__":
    train("shardwise_sharded_ddp")
    train(ShardwiseStrategy("fsdp", sharding="grad_op"))
