"""A resumed loader goes on with the samples that the uninterrupted one gives."""

import itertools
import random
import warnings

import numpy
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from shardwise import CheckpointError
from tests.engines.conformance.harness import Cluster
from tests.engines.data.loaders import fit, linear, loader_of, samples, seen
from tests.engines.data.test_ownership import Numbers
from tests.engines.data.test_weights import ahead


class Cursor(IterableDataset):
    def __init__(self, numbers):
        self.numbers, self.at = numbers, 0

    def __iter__(self):
        while self.at < len(self.numbers):
            self.at += 1
            yield self.numbers[self.at - 1]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def stateful(*args, **kwargs):
    from torchdata.stateful_dataloader import StatefulDataLoader

    with warnings.catch_warnings(action="ignore"):  # of a function that torch has deprecated
        return StatefulDataLoader(*args, **kwargs)


def seeded():
    return torch.Generator().manual_seed(5)


LOADERS = {
    "shuffled": lambda every, own: DataLoader(every, 2, shuffle=True),
    "generator": lambda every, own: DataLoader(every, 2, shuffle=True, generator=seeded()),
    "DistributedSampler": lambda every, own: DataLoader(every, 2, sampler=DistributedSampler(every)),
    "stream": lambda every, own: DataLoader(Numbers(every), 2),
    "own shuffled": lambda every, own: DataLoader(own, 2, shuffle=True),
    "own stream": lambda every, own: DataLoader(Numbers(own), 2),
}
STATEFUL = {
    "shuffled": lambda every, own: stateful(every, 2, shuffle=True),
    "stream": lambda every, own: stateful(Cursor(every), 2),
    "own shuffled": lambda every, own: stateful(own, 2, shuffle=True, generator=seeded()),
    "own stream": lambda every, own: stateful(Cursor(own), 2),
}


def assert_resumes(cluster, folder, make, is_own, count, stop, looks):
    """Saves after `stop` batches, which may be an epoch's last."""

    def script(run):
        engine = run.engine

        def new_loader():
            own = range(engine.rank, count, run.size)
            return engine.prepare_loader(make(range(count), own), shard=False if is_own else None)

        def endless(loader):
            return itertools.chain.from_iterable(itertools.repeat(loader))

        batches = endless(loader := new_loader())
        seen(engine, itertools.islice(batches, stop))
        engine.save(folder, loader=loader)
        expected = seen(engine, itertools.islice(batches, 7))
        torch.manual_seed(99)
        engine.load(folder, loader=(loader := new_loader()))
        if looks:
            with torch.random.fork_rng([]):
                next(iter(loader))
        rest = seen(engine, loader)
        assert rest, "an epoch is empty"
        resumed = rest + seen(engine, itertools.islice(endless(loader), 7))
        assert resumed[: len(expected)] == expected

    cluster.run(script)


@pytest.mark.parametrize("loaders", [LOADERS, STATEFUL], ids=["torch", "torchdata"])
def test_a_loader_resumes_after_any_batch(ranks, tmp_path, loaders):
    if loaders is STATEFUL:
        pytest.importorskip("torchdata")

    @settings(max_examples=20, deadline=None, derandomize=True, database=None, phases=[Phase.generate])
    @given(
        st.sampled_from([2, 3]),
        st.sampled_from(list(loaders)),
        st.integers(3, 14),
        st.integers(1, 5),
        st.booleans(),
    )
    def check(size, kind, count, stop, looks):
        cluster = Cluster(ranks(size), "ddp", {})
        assert_resumes(cluster, tmp_path / "saved", loaders[kind], kind.startswith("own"), count, stop, looks)

    check()


def test_a_rank_whose_stateful_loader_has_run_out_does_not_start_over(two):
    pytest.importorskip("torchdata")

    def script(run):
        def new_loader():
            own = [range(8), range(8, 10)][run.engine.rank]
            return run.engine.prepare_loader(stateful(Cursor(own), 2), shard=False)

        batches = iter(loader := new_loader())
        before = seen(run.engine, itertools.islice(batches, 2))
        (resumed := new_loader()).load_state_dict(loader.state_dict())
        return sorted(before + seen(run.engine, resumed)), sorted(seen(run.engine, resumed))

    assert two.run(script) == [(list(range(10)),) * 2] * 2


def test_the_position_is_that_of_the_last_batch_trained_on_not_fetched(two):
    def script(run):
        model, optimizer = linear(run)
        loader = loader_of(run, samples(21))
        for step, (x, y) in enumerate(ahead(loader, 2)):
            fit(run, model, optimizer, x, y)
            if step == 1 and not run.is_reference:
                state = loader.state_dict()
                break
        if not run.is_reference:
            (loader := loader_of(run, samples(21))).load_state_dict(state)
            for x, y in loader:
                fit(run, model, optimizer, x, y)
        return run.weights(model)

    two.assert_parity(script)


def test_a_look_in_the_middle_of_an_epoch_leaves_the_position(two):
    def script(run):
        batches = iter(loader := run.engine.prepare_loader(DataLoader(range(16), 2)))
        seen(run.engine, itertools.islice(batches, 2))
        next(iter(loader))
        return loader.state_dict()["samples"], seen(run.engine, batches)

    assert two.run(script) == [(8, list(range(8, 16)))] * 2


@pytest.mark.parametrize("kind", ["shuffled", "stream", "own stream"])
def test_a_position_in_the_first_format_still_loads(two, kind):
    def script(run):
        def new_loader():
            own = range(run.engine.rank, 12, 2)
            return run.engine.prepare_loader(LOADERS[kind](range(12), own), shard="own" not in kind)

        torch.manual_seed(3)
        expected = seen(run.engine, new_loader())
        torch.manual_seed(3)
        torch.empty((), dtype=torch.int64).random_()  # the seed that a DataLoader draws when it starts
        legacy = numpy.random.get_state(legacy=True)
        randomness = {
            "torch": torch.get_rng_state(),
            "generator": None,
            "python": list(random.getstate()[1]),
            "numpy": [legacy[1].tolist(), *legacy[2:]],
        }
        torch.manual_seed(4)
        state = {"samples": 4, "sampler_epoch": 0, "generator": None, "ranks": 2 if "own" in kind else None}
        loader = new_loader()
        loader.load_state_dict(state | {"randomness": randomness if kind == "shuffled" else None})
        assert seen(run.engine, loader) == expected[4:]

    two.run(script)


def test_own_shares_resume_on_other_ranks_only_between_epochs(two, three):
    def state_after(run, batches):
        loader = run.engine.prepare_loader(DataLoader(range(run.engine.rank, 8, 2), 2), shard=False)
        drawn = iter(loader)
        seen(run.engine, itertools.islice(drawn, batches))
        return loader.state_dict()

    def resume(run, state):
        loader = run.engine.prepare_loader(DataLoader(range(run.engine.rank, 8, 3), 2), shard=False)
        loader.load_state_dict(state)
        return sorted(seen(run.engine, loader))

    within, after = two.run(lambda run: [state_after(run, 1), state_after(run, 2)])[0]
    assert three.run(lambda run: resume(run, after)) == [list(range(8))] * 3
    assert all(
        "each of 2 ranks" in text for text in three.errors(lambda run: resume(run, within), CheckpointError)
    )
