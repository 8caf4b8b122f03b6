"""Data, and loaders that give one plain process all ranks' batches together."""

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from tests.engines.conformance.harness import mse


def samples(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return TensorDataset(
        torch.randn(count, 7, generator=generator), torch.randn(count, 5, generator=generator)
    )


class Stream(IterableDataset):
    def __init__(self, count, seed=0):
        self.samples = samples(count, seed)

    def __iter__(self):
        return iter(self.samples)


def loader_of(run, dataset, batch_size=2, **settings):
    if run.is_reference:
        return DataLoader(dataset, batch_size * run.size, **settings)
    return run.engine.prepare_loader(DataLoader(dataset, batch_size, **settings))


def linear(run):
    return run.prepared(nn.Linear(7, 5))


def fit(run, model, optimizer, x, y):
    run.engine.backward(mse(model(x), y))
    run.step(optimizer)


def gathered(run, values):
    return values if run.is_reference else run.engine.gather_samples(values)


def seen(engine, batches):
    """The samples, which are numbers, of all ranks."""
    return [number for batch in batches for number in engine.gather_samples(batch).tolist()]
