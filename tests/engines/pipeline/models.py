import torch
from torch import nn

from tests.engines.conformance.harness import Block, mse


def stack(blocks=4):
    return nn.Sequential(nn.Linear(7, 13), *(Block() for _ in range(blocks)), nn.Linear(13, 5))


def train(run, model, steps=2, rows=(8, 8), loss_fn=mse, clip=None):
    """The losses, norms and final weights. All stages draw the same batch."""
    model, optimizer = run.prepared(model)
    seen = []
    for step in range(steps):
        for count in rows:
            x, y = (torch.cat(parts)[:count] for parts in zip(run.batch(step), run.batch(count), strict=True))
            seen.append(run.engine.forward_backward(model, x, y, loss_fn))
        if clip:
            seen.append(run.engine.clip_grad_norm(optimizer, clip))
        run.step(optimizer)
    return seen, run.weights(model)
