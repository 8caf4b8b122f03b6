"""Data that does not divide between the ranks still gives one process's gradients and metrics."""

import itertools
import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

from tests.engines.conformance.harness import mse
from tests.engines.conformance.test_models import normalised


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


def loader_of(run, dataset, **settings):
    """Two samples on each rank, which is what one process does with a larger batch."""
    if run.is_reference:
        return DataLoader(dataset, batch_size=2 * run.size, **settings)
    return run.engine.prepare_loader(DataLoader(dataset, batch_size=2, **settings))


def train_on(run, model, optimizer, batches):
    steps = 0
    for x, y in batches:
        run.engine.backward(mse(model(x.to(run.engine.device)), y.to(run.engine.device)))
        steps += run.step(optimizer)
    return steps, run.weights(model)


@pytest.mark.parametrize("count", [13, 11])
@pytest.mark.parametrize("settings", [{"shuffle": True}, {"drop_last": True}], ids=str)
def test_epochs_with_a_ragged_end_follow_rank_zeros_order(cluster, count, settings):
    def script(run):
        model, optimizer = run.prepared()
        loader = loader_of(run, samples(count), **settings)
        return len(loader), [train_on(run, model, optimizer, loader) for _ in range(2)]

    cluster.assert_parity(script)


def test_a_distributed_sampler_is_not_sharded_twice_and_does_not_pad(cluster):
    def script(run):
        model, optimizer = run.prepared()
        sampler = DistributedSampler(samples(13), run.engine.world_size, run.engine.rank, seed=3)
        loader = loader_of(run, sampler.dataset, sampler=sampler)
        sampler.set_epoch(4)
        return train_on(run, model, optimizer, loader)

    cluster.assert_parity(script)


@pytest.mark.parametrize("count", [13, 1])
def test_a_stream_is_shared_batch_by_batch(cluster, count):
    cluster.assert_parity(lambda run: train_on(run, *run.prepared(), loader_of(run, Stream(count))))


def test_a_batch_sampler_of_the_users_weighs_batches_by_their_size(cluster):
    batches = [[0], [1, 2, 3], [4, 5], [6, 7, 8, 9], [10]]

    def script(run):
        if run.is_reference:
            rounds = [batches[start : start + run.size] for start in range(0, len(batches), run.size)]
            loader = DataLoader(samples(11), batch_sampler=[list(itertools.chain(*one)) for one in rounds])
        else:
            loader = run.engine.prepare_loader(DataLoader(samples(11), batch_sampler=batches))
        return len(loader), train_on(run, *run.prepared(), loader)

    cluster.assert_parity(script)


@pytest.mark.parametrize("kind", [samples, Stream])
@pytest.mark.parametrize("shard", [False, None])
def test_ranks_with_loaders_of_uneven_length_finish_and_use_every_batch(cluster, kind, shard):
    def script(run):
        model, optimizer = run.prepared()
        own = [DataLoader(kind([6, 10, 0][rank % 3], seed=rank), batch_size=2) for rank in run.ranks]
        if run.is_reference:
            rounds = (filter(None, batches) for batches in itertools.zip_longest(*own))
            loader = [list(map(torch.cat, zip(*batches, strict=True))) for batches in rounds]
            return train_on(run, model, optimizer, loader)
        with warnings.catch_warnings(record=True, action="always") as caught:
            result = train_on(run, model, optimizer, run.engine.prepare_loader(own[0], shard=shard))
        assert any("shard=False" in str(warning.message) for warning in caught) == (
            shard is None and run.size > 1
        )
        return result

    cluster.assert_parity(script)


@pytest.mark.parametrize("kind", [samples, Stream])
@pytest.mark.parametrize("count", [5, 7])
def test_evaluation_counts_each_sample_once(cluster, kind, count):
    def script(run):
        model, _ = run.prepared()
        gather = (lambda values: values) if run.is_reference else run.engine.gather_samples
        with torch.no_grad():
            rows = [
                gather({"output": model(x.to(run.engine.device)), "y": y})
                for x, y in loader_of(run, kind(count))
            ]
        return [torch.cat([row[key] for row in rows]) for key in ("output", "y")]

    assert len(cluster.assert_parity(script)[0]) == count


def test_sync_bn_leaves_a_filler_batch_out(cluster):
    def script(run):
        return train_on(run, *run.prepared(normalised()[:4]), loader_of(run, Stream(2 * run.size + 2)))

    cluster.assert_parity(script, 1e-5, sync_bn=True)


def test_accumulate_gives_the_gradient_of_the_global_token_mean(cluster):
    def microbatches(run, rank):
        counts = [[1, 9], [3, 20, 0], []][rank % 3]
        batches = [
            [run.rows(10 + i, 5, 7, rank=rank), run.rows(20 + i, 5, 5, rank=rank).argmax(-1)]
            for i in range(len(counts))
        ]
        for (_, targets), count in zip(batches, counts, strict=True):
            targets.view(-1)[count:] = -100
        return batches

    def script(run):
        model, optimizer = run.prepared()
        batches = [batch for rank in run.ranks for batch in microbatches(run, rank)]
        if run.is_reference:
            batches = [list(map(torch.cat, zip(*batches, strict=True)))]
        else:
            batches = run.engine.accumulate(batches, weight=lambda batch: (batch[1] != -100).sum())
        for x, y in batches:
            run.engine.backward(nn.functional.cross_entropy(model(x).mT, y))
        run.step(optimizer)
        return run.weights(model)

    cluster.assert_parity(script)


def test_accumulate_draws_from_a_loader_and_defers_only_where_that_is_free(cluster):
    def script(run):
        model, optimizer = run.prepared()
        dataset = samples(6 * run.size + 1)
        if run.is_reference:
            return train_on(run, model, optimizer, DataLoader(dataset, batch_size=4 * run.size))[1]
        batches, deferred = iter(loader_of(run, dataset)), []
        for _ in range(2):
            for x, y in run.engine.accumulate(itertools.islice(batches, 2)):
                deferred.append(not run.engine.parallelism.sync)
                run.engine.backward(mse(model(x), y))
            run.step(optimizer)
        assert deferred == [run.engine.name in ("ddp", "oss"), False] * 2
        return run.weights(model)

    cluster.assert_parity(script)


def test_batches_that_were_drawn_ahead_keep_their_own_weights(cluster):
    def script(run):
        model, optimizer = run.prepared()
        batches = iter(loader_of(run, samples(2 * run.size + 1)))
        return train_on(run, model, optimizer, [next(batches), next(batches)])

    cluster.assert_parity(script)
