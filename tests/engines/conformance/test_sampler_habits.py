"""What the reference scripts of timm and torchvision do with samplers and loaders."""

import collections
import contextlib

import pytest
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, Sampler

from tests.engines.conformance.harness import sgd

SAMPLES = 24

pytestmark = pytest.mark.parametrize("name", ["sharded_ddp"])  # loaders are the same under every engine


class Repeated(Sampler):
    """Each sample comes twice, on different ranks. It is a rank's own share, and no `DistributedSampler`."""

    def __init__(self, run):
        self.num_replicas, self.rank = (1, 0) if run.is_reference else (run.size, run.ranks[0])
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return SAMPLES // self.num_replicas

    def __iter__(self):
        order = torch.randperm(SAMPLES, generator=torch.Generator().manual_seed(self.epoch))
        return iter(order.repeat_interleave(2)[:SAMPLES][self.rank :: self.num_replicas].tolist())


class Grouped(BatchSampler):
    """Batches of alike samples from another sampler. It skips its base class's constructor."""

    def __init__(self, sampler, batch_size):
        self.sampler, self.batch_size = sampler, batch_size

    def __iter__(self):
        waiting = collections.defaultdict(list)
        for index in self.sampler:
            waiting[index < 12].append(index)
            if len(waiting[index < 12]) == self.batch_size:
                yield waiting.pop(index < 12)

    def __len__(self):
        return len(self.sampler) // self.batch_size


class Endless:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        while True:
            yield from self.batches


class KeptWorkers(DataLoader):
    """One iterator serves all epochs."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        object.__setattr__(self, "batch_sampler", Endless(self.batch_sampler))
        self.iterator = super().__iter__()

    def __len__(self):
        return len(self.batch_sampler.batches)

    def __iter__(self):
        return (next(self.iterator) for _ in range(len(self)))


class OneAhead:
    """Fetches the next batch before it hands over this one, as loaders that copy on a stream do."""

    def __init__(self, loader):
        self.loader, self.sampler, self.dataset = loader, loader.sampler, loader.dataset

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        batches = iter(self.loader)
        current = next(batches)
        for following in batches:
            yield current
            current = following
        yield current


def distributed(run, **options):
    size, rank = (1, 0) if run.is_reference else (run.size, run.ranks[0])
    return DistributedSampler(range(SAMPLES), size, rank, **options)


def as_lists(samples):
    return tuple(
        zip(*((torch.tensor(one), {"boxes": torch.zeros(one % 3, 4)}) for one in samples), strict=True)
    )


def ready(run, loader):
    return loader if run.is_reference else run.engine.prepare_loader(loader)


LOADERS = {
    "repeated": lambda run, size: ready(run, DataLoader(range(SAMPLES), size, sampler=Repeated(run))),
    "grouped": lambda run, size: ready(
        run, DataLoader(range(SAMPLES), batch_sampler=Grouped(distributed(run, shuffle=False), size))
    ),
    "lists": lambda run, size: ready(
        run, DataLoader(range(SAMPLES), size, sampler=distributed(run), collate_fn=as_lists)
    ),
    "kept-workers": lambda run, size: ready(run, KeptWorkers(range(SAMPLES), size, sampler=distributed(run))),
    "ahead-inside": lambda run, size: ready(
        run, OneAhead(DataLoader(range(SAMPLES), size, sampler=distributed(run)))
    ),
    "ahead-outside": lambda run, size: OneAhead(
        ready(run, DataLoader(range(SAMPLES), size, sampler=distributed(run)))
    ),
}


@pytest.mark.filterwarnings("ignore:.*shard=")
@pytest.mark.parametrize("kind", LOADERS)
def test_each_step_trains_on_the_samples_of_the_plain_loaders_batch(cluster, kind):
    def script(run):
        loader = LOADERS[kind](run, 2 * len(run.ranks))
        model, optimizer = run.prepared(nn.Embedding(SAMPLES, 1), sgd)
        for epoch in range(2):
            with contextlib.suppress(AttributeError):
                loader.sampler.set_epoch(epoch)
            for batch in loader:
                indices = torch.stack(batch[0]) if kind == "lists" else batch
                run.engine.backward(model(indices.to(run.engine.device)).square().mean())
                run.step(optimizer)
        return run.weights(model), len(loader), len(loader.dataset)

    cluster.assert_parity(script)
