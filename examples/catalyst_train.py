"""A Catalyst run on two ranks, with clipping, metrics and a checkpoint that a second start resumes.

python examples/catalyst_train.py [ENGINE]
torchrun --nproc-per-node 2 examples/catalyst_train.py fsdp
"""

import sys

import torch
from catalyst import dl
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from shardwise.plugins.catalyst import (
    ShardwiseCheckpointCallback,
    ShardwiseEngine,
    ShardwiseOptimizerCallback,
)


def points(count: int) -> TensorDataset:
    """The class is the largest of the first four coordinates."""
    x = torch.randn(count, 16)
    return TensorDataset(x, x[:, :4].argmax(1))


if __name__ == "__main__":
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))
    runner = dl.SupervisedRunner()
    runner.train(
        engine=ShardwiseEngine(sys.argv[1] if len(sys.argv) > 1 else "sharded_ddp", world_size=2),
        model=model,
        criterion=nn.CrossEntropyLoss(),
        optimizer=torch.optim.AdamW(model.parameters(), lr=0.02),
        loaders={
            "train": DataLoader(points(1000), batch_size=32, shuffle=True),
            "valid": DataLoader(points(201), batch_size=32),
        },
        callbacks=[
            dl.AccuracyCallback("logits", "targets"),
            ShardwiseOptimizerCallback("loss", max_norm=1.0),
            ShardwiseCheckpointCallback("logs", "valid", "accuracy01", minimize=False, resume=True),
        ],
        num_epochs=3,
    )
    best = max(epoch["valid"]["accuracy01"] for epoch in runner.experiment_metrics.values())
    print(f"Best accuracy: {best:.3f}")
