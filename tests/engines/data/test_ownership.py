"""Each sample is seen once, whether the ranks' loaders hold the same data or each its own share."""

import dataclasses
import itertools
import random
import warnings

import numpy
import pytest
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Sampler,
    Subset,
    SubsetRandomSampler,
    random_split,
)

from shardwise import ShardwiseError
from tests.engines.data.loaders import seen

COUNT = 18


class Numbers(IterableDataset):
    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        return iter(self.numbers)


class SizedNumbers(Numbers):
    def __len__(self):
        return len(self.numbers)


class Shuffling(Sampler):
    """With a generator that nobody else can seed."""

    def __init__(self, indices, seed):
        self.indices, self._random = list(indices), random.Random(seed)

    def __len__(self):
        return len(self.indices)

    def __iter__(self):
        return iter(self._random.sample(self.indices, len(self.indices)))


class OnlyNoise:
    def __init__(self):
        self._random = random.Random()

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self._random.random()


class Subclassed(DistributedSampler):
    pass


def pairs(numbers):
    return [list(numbers[at : at + 2]) for at in range(0, len(numbers), 2)]


ALL = range(COUNT)
LOADERS = {
    "shuffled": lambda rank, own: DataLoader(ALL, 2, shuffle=True),
    "a sampler seeded apart": lambda rank, own: DataLoader(ALL, 2, sampler=Shuffling(ALL, rank)),
    "a subset sampler": lambda rank, own: DataLoader(ALL, 2, sampler=SubsetRandomSampler(ALL)),
    "unbatched": lambda rank, own: DataLoader(torch.arange(COUNT).view(-1, 2), None, shuffle=True),
    "a stream with workers": lambda rank, own: DataLoader(
        Numbers(ALL), 2, num_workers=1, persistent_workers=True, multiprocessing_context="fork"
    ),
    "a stream": lambda rank, own: DataLoader(Numbers(ALL), 2),
    "a sized stream": lambda rank, own: DataLoader(SizedNumbers(ALL), 2),
    "own indices": lambda rank, own: DataLoader(ALL, 2, sampler=SubsetRandomSampler(own)),
    "own batch sampler": lambda rank, own: DataLoader(ALL, batch_sampler=pairs(own)),
    "own sampler seeded apart": lambda rank, own: DataLoader(ALL, 2, sampler=Shuffling(own, rank)),
    "own DistributedSampler": lambda rank, own: DataLoader(ALL, 2, sampler=Subclassed(ALL)),
    "own subset": lambda rank, own: DataLoader(Subset(ALL, own), 2, shuffle=True),
    "own dataset": lambda rank, own: DataLoader(torch.tensor(own), 2, shuffle=True),
    "own stream": lambda rank, own: DataLoader(Numbers(own), 2),
    "own sized stream": lambda rank, own: DataLoader(SizedNumbers(own), 2),
    "own list": lambda rank, own: list(torch.tensor(own).split(2)),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_each_sample_is_seen_once_in_each_epoch(three, kind):
    def script(run):
        rank = run.engine.rank
        with warnings.catch_warnings(record=True, action="always") as caught:
            loader = run.engine.prepare_loader(LOADERS[kind](rank, ALL[rank::3]))
            if "stream" not in kind or "sized" in kind:
                assert len(loader) == 3
            epochs = [sorted(seen(run.engine, loader)) for _ in range(2)]
        return epochs, any("shard=False" in str(warning.message) for warning in caught)

    is_inferred = kind.startswith("own") and kind != "own DistributedSampler"
    assert three.run(script) == [([list(ALL)] * 2, is_inferred)] * 3


@dataclasses.dataclass
class Record:
    number: object


class Opaque:
    def __init__(self, number):
        self.number = number


@pytest.mark.parametrize("is_own", [False, True])
@pytest.mark.parametrize("wrap", [Record, Opaque, numpy.array, str])
def test_streams_are_compared_whatever_their_batches_are_made_of(two, wrap, is_own):
    def script(run):
        numbers = range(run.engine.rank, 6, 2) if is_own else range(6)
        with warnings.catch_warnings(action="ignore"):
            batches = run.engine.prepare_loader(map(wrap, numbers))
            return [int(getattr(batch, "number", batch)) for batch in batches]

    assert two.run(script) == [[0, 2, 4], [1, 3, 5]]


def test_an_endless_sampler_that_deals_out_is_recognised(two):
    class Endless(Sampler):
        def __init__(self, start):
            self._start = start

        def __iter__(self):
            orders = (random.Random(epoch).sample(ALL, COUNT) for epoch in itertools.count())
            return itertools.islice(itertools.chain.from_iterable(orders), self._start, None, 2)

    def script(run):
        with pytest.warns(UserWarning, match="different indices"):
            loader = run.engine.prepare_loader(DataLoader(ALL, 3, sampler=Endless(run.engine.rank)))
        return sorted(seen(run.engine, itertools.islice(loader, 3)))

    assert two.run(script) == [list(ALL)] * 2


@pytest.mark.parametrize("shard", [True, None])
def test_a_stream_that_shuffles_is_dealt_out_in_one_order_on_ranks_seeded_apart(three, shard):
    class Shuffled(IterableDataset):
        def __iter__(self):
            left = list(ALL)
            while left:
                yield left.pop(random.randrange(len(left)))

    def script(run):
        def new_loader():
            return run.engine.prepare_loader(DataLoader(Shuffled(), 2), shard=shard)

        random.seed(run.engine.rank)
        epochs = [seen(run.engine, new_loader()) for _ in range(2)]
        batches = iter(loader := new_loader())
        first = seen(run.engine, itertools.islice(batches, 1))
        random.random()
        (resumed := new_loader()).load_state_dict(loader.state_dict())
        assert epochs[0] != epochs[1]
        return [sorted(epoch) for epoch in (*epochs, first + seen(run.engine, resumed))]

    assert three.run(script) == [[list(ALL)] * 3] * 3


def test_a_loader_that_is_prepared_twice_is_dealt_out_once(two):
    def script(run):
        return seen(run.engine, run.engine.prepare_loader(run.engine.prepare_loader(DataLoader(range(5), 2))))

    assert two.run(script) == [list(range(5))] * 2


def test_augmentation_is_not_taken_for_other_data_and_comparing_draws_no_random_number(two):
    class Noisy:
        def __init__(self, seed):
            self._random = random.Random(seed)

        def __len__(self):
            return 8

        def __getitem__(self, index):
            return torch.rand(2), self._random.random(), index

    def script(run):
        before = torch.get_rng_state()
        loader = run.engine.prepare_loader(DataLoader(Noisy(run.engine.rank), 2, shuffle=True))
        assert torch.equal(before, torch.get_rng_state())
        return sorted(seen(run.engine, (batch[2] for batch in loader)))

    assert two.run(script) == [list(range(8))] * 2


@pytest.mark.parametrize(
    ("loader", "remedy"),
    [
        (lambda rank: DataLoader(random_split(range(40), [30, 10])[0], 2), "one seed on all ranks"),
        (lambda rank: (torch.tensor([step * rank]) for step in range(6)), "began with the same batch"),
        (lambda rank: (Opaque(one for one in ()) for _ in range(2)), "cannot be compared"),
        (lambda rank: DataLoader(Numbers(random.Random(rank).sample(ALL, COUNT)), 2), "different orders"),
        (lambda rank: DataLoader(random.Random(rank).sample(ALL, COUNT), 2), "different orders"),
        (lambda rank: DataLoader(ALL, 2, sampler=range(4 * rank, 4 * rank + 12)), "some of them in common"),
        (lambda rank: DataLoader(OnlyNoise(), 2), "other values each time"),
    ],
    ids=[
        "split apart",
        "alike at first",
        "unreadable",
        "a stream reordered",
        "reordered",
        "overlapping",
        "noise",
    ],
)
def test_where_it_cannot_be_told_shard_is_asked_for(two, loader, remedy):
    texts = two.errors(lambda run: list(run.engine.prepare_loader(loader(run.engine.rank))), ShardwiseError)
    assert all(remedy in text and "shard=False" in text for text in texts)
