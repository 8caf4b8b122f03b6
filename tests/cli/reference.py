"""What `shardwise train` must end on, and how to read what it did end on."""

from pathlib import Path

import pytest
import torch

from shardwise.cli.batches import batch_loader
from shardwise.cli.output import Output
from shardwise.cli.recipe import read_recipe
from shardwise.engines.checkpoint import export

TASK = str(Path(__file__).with_name("task.yaml"))
ROOT = Path(__file__).parents[2]


def train_plainly():
    recipe = read_recipe([TASK])
    data, model = recipe.build_data(), recipe.build_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.7)
    losses = {}
    for step, (x, y) in enumerate(batch_loader(recipe, data), 1):
        loss = torch.nn.functional.mse_loss(model(x), y)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        losses[step] = loss.item()
    return losses, model.state_dict()


def outcome(folder):
    """A run's losses by step, and its last weights."""
    rows = Output(folder).rows()
    losses = {row["step"]: row["loss"] for row in rows}
    assert len(losses) == len(rows)
    weights = folder.with_suffix(".pt")
    export(folder / "checkpoints", weights, only="model")
    return losses, torch.load(weights)


def assert_ends_as(folder, expected):
    losses, weights = outcome(folder)
    assert losses == pytest.approx(expected[0], abs=1e-6)
    torch.testing.assert_close(weights, expected[1], atol=1e-6, rtol=0)
