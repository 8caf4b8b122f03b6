"""A rank that decides by its own value is stopped at that step, and a prepared scheduler needs no decision."""

import math

import pytest
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from shardwise import ShardwiseError
from tests.engines.conformance.harness import mse
from tests.engines.data.loaders import Stream, fit, linear, loader_of, samples


def skipping(run, has_loader, is_finite):
    model, optimizer = linear(run)
    data = samples(32)
    data.tensors[1][22] = math.nan
    own = zip(
        *(one.view(8, run.size, 2, -1)[:, run.ranks].flatten(1, 2) for one in data.tensors), strict=True
    )
    steps = 0
    try:
        for x, y in loader_of(run, data) if has_loader else own:
            if not is_finite(loss := mse(model(x), y)):
                continue
            run.engine.backward(loss)
            steps += run.step(optimizer)
    except ShardwiseError as error:
        return steps, "engine.mean(loss)" in str(error)
    return run.weights(model)


@pytest.mark.parametrize("has_loader", [False, True])
@pytest.mark.parametrize(
    "is_finite", [torch.isfinite, lambda loss: math.isfinite(loss.item())], ids=["bool", "item"]
)
def test_a_batch_that_one_rank_skips_is_an_error_at_that_step(two, has_loader, is_finite):
    assert two.run(lambda run: skipping(run, has_loader, is_finite)) == [(5, True)] * 2


@pytest.mark.parametrize("has_loader", [False, True])
def test_a_batch_that_all_skip_by_their_mean_gives_the_plain_result(two, has_loader):
    def script(run):
        return skipping(
            run, has_loader, lambda loss: (loss if run.is_reference else run.engine.mean(loss)).isfinite()
        )

    two.assert_parity(script)


def test_a_rank_that_stops_alone_is_told_to_use_the_mean(two):
    def script(run):
        model, optimizer = linear(run)
        run.train(model, optimizer, range(2 + run.engine.rank))

    assert all("engine.mean(loss)" in text for text in two.errors(script, ShardwiseError))


@pytest.mark.parametrize("read", [lambda loss: loss, torch.Tensor.item], ids=["tensor", "number"])
def test_a_prepared_plateau_scheduler_judges_the_combined_batch(two, read):
    def script(run):
        model, optimizer = linear(run)
        scheduler, best = ReduceLROnPlateau(optimizer, factor=0.5, patience=0), []
        run.is_reference or run.engine.prepare_scheduler(scheduler)
        for seed in range(6):
            run.engine.backward(loss := run.loss(model, seed))
            run.step(optimizer)
            scheduler.step(read(loss))
            best.append(scheduler.best)
        assert optimizer.param_groups[0]["lr"] < 0.05
        return best, run.weights(model)

    two.assert_parity(script)


def test_data_that_may_be_a_copy_of_a_spent_filler_must_say_what_it_is(two):
    def script(run, says=True):
        model, optimizer = linear(run)
        batches = iter(loader_of(run, Stream(6)))
        for _ in range(2):
            fit(run, model, optimizer, *next(batches))
        own = [
            torch.cat([one[2 * rank : 2 * rank + 2] for rank in run.ranks]) for one in samples(4, 9).tensors
        ]
        with run.engine.use_batch(None) if says and not run.is_reference else torch.enable_grad():
            fit(run, model, optimizer, *own)
        return run.weights(model)

    two.assert_parity(script)
    assert all("use_batch(None)" in text for text in two.errors(lambda run: script(run, False)))
