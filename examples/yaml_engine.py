"""Choose the engine in a file, and change it on the command line.

python examples/yaml_engine.py
python examples/yaml_engine.py engine.name=fsdp engine.precision=fp16
"""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import shardwise

CONFIG = Path(__file__).with_suffix(".yaml")


def train(overrides: list[str]) -> None:
    engine = shardwise.from_config(CONFIG, overrides)
    torch.manual_seed(0)
    x = torch.randn(512, 16)
    loader = engine.prepare_loader(DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), batch_size=8))
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))
    model, optimizer = engine.prepare(model, torch.optim.Adam(model.parameters(), lr=0.02))

    losses = []
    for features, targets in loader:
        losses.append(engine.forward_backward(model, features, targets, nn.functional.mse_loss).item())
        engine.step(optimizer)
        engine.zero_grad(optimizer)
    if engine.rank == 0:
        print(f"{engine.name} in {engine.options.precision}: loss {losses[0]:.2f} -> {losses[-1]:.2f}")


if __name__ == "__main__":
    shardwise.launch(train, 2, sys.argv[1:])
