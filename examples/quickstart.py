"""The whole training loop. Change the string and nothing else.

python examples/quickstart.py [ENGINE]
"""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import shardwise


def train(name):
    engine = shardwise.create_engine(name)
    torch.manual_seed(0)
    x = torch.randn(1000, 16)
    loader = engine.prepare_loader(
        DataLoader(TensorDataset(x, x[:, :4].argmax(1)), batch_size=16, shuffle=True)
    )
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))
    model, optimizer = engine.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01))

    for _ in range(3):
        for inputs, targets in loader:
            engine.forward_backward(model, inputs, targets, nn.functional.cross_entropy)
            engine.clip_grad_norm(optimizer, 1.0)
            engine.step(optimizer)
            engine.zero_grad(optimizer)

    with torch.no_grad():
        hits = [engine.gather_samples(model(inputs).argmax(1) == targets) for inputs, targets in loader]
    return torch.cat(hits).float().mean().item()


if __name__ == "__main__":
    print(f"Accuracy: {shardwise.launch(train, 2, *sys.argv[1:] or ['sharded_ddp']):.3f}")
