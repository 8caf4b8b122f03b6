"""A small classification task, and its two references: a plain PyTorch loop and Catalyst in one process."""

import contextlib

import pytest
import torch
from catalyst import dl
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from shardwise.plugins.catalyst import ShardwiseEngine

ENGINES = ["ddp", "oss", "sharded_ddp", "fsdp"]
#: The adapter only asks whether weights and gradients are whole, so these two reach all of its code.
both_kinds = pytest.mark.parametrize("engine", ["oss", "fsdp"])
#: All ranks' samples in one step. The last step of an epoch has 1, so some ranks get none.
BATCH, SAMPLES, SEED = 6, 19, 42


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 3))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


def dataset(samples=SAMPLES):
    generator = torch.Generator().manual_seed(samples)
    return TensorDataset(torch.randn(samples, 5, generator=generator), torch.arange(samples) % 3)


def loaders(ranks=1):
    return {
        "train": DataLoader(dataset(), batch_size=BATCH // ranks, shuffle=True),
        "valid": DataLoader(dataset(11), batch_size=BATCH // ranks),
    }


def plain_loop(epochs=2, *, criterion=None, accumulate=1, clip=None, schedule=None):
    """The weights after each epoch."""
    model, criterion = network(), criterion or nn.CrossEntropyLoss()
    optimizer = sgd(model)
    scheduler = schedule and schedule(optimizer)
    history = []
    for epoch in range(1, epochs + 1):
        torch.manual_seed(SEED + epoch)
        batches = list(loaders()["train"])
        for start in range(0, len(batches), accumulate):
            losses = [criterion(model(x), y) for x, y in batches[start : start + accumulate]]
            torch.stack(losses).mean().backward()
            if clip:
                clip(model.parameters())
            optimizer.step()
            optimizer.zero_grad()
        if scheduler:
            scheduler.step()
        history.append({key: value.clone() for key, value in model.state_dict().items()})
    return history


class OneProcess:
    """The least that Catalyst needs of an engine. Its own CPUEngine fails on current accelerate."""

    device, process_index, num_processes, is_main_process, use_fp16 = "cpu", 0, 1, True, False
    local_main_process_first = contextlib.nullcontext
    backward = staticmethod(torch.Tensor.backward)
    prepare = mean_reduce_ddp_metrics = staticmethod(lambda value: value)
    setup = cleanup = staticmethod(lambda **_: None)
    spawn = staticmethod(lambda fn: fn())


def train(engine, *, runner=None, schedule=None, ranks=None, **arguments):
    """Train the task with `runner.train`. On live ranks, each starts from other weights."""
    engine = ShardwiseEngine(engine) if isinstance(engine, str) else engine
    live = torch.distributed.is_initialized()
    model = arguments.pop("model", None) or network(torch.distributed.get_rank() if live else 0)
    optimizer = sgd(model)
    defaults = {
        "loaders": loaders(ranks or (torch.distributed.get_world_size() if live else 1)),
        "criterion": nn.CrossEntropyLoss(),
        "scheduler": schedule and schedule(optimizer),
        "num_epochs": 2,
    }
    runner = runner or dl.SupervisedRunner()
    runner.train(engine=engine, model=model, optimizer=optimizer, **(defaults | arguments))
    return runner


def halving(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)


def assert_same(found, expected, tolerance=1e-6):
    torch.testing.assert_close(dict(found), dict(expected), atol=tolerance, rtol=0, check_dtype=False)


def assert_same_metrics(found, expected):
    assert list(found) == list(expected)
    torch.testing.assert_close(dict(found), dict(expected), atol=1e-5, rtol=1e-5, check_dtype=False)
