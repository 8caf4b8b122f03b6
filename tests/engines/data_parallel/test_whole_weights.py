"""Weights that live in a bucket behave as a plain model's do, also while they are on their way."""

import copy
import io

import pytest
import torch
from torch import nn

import shardwise
from tests.engines.conformance.harness import Cluster, Net, refused, sgd


@pytest.fixture
def overlapping(ranks):
    return Cluster(ranks(3), "sharded_ddp", {"transport": "network", "overlap_all_gather": True})


def test_data_that_is_swapped_out_keeps_its_values_and_data_swapped_in_is_trained(ranks):
    def script(run):
        model, optimizer = run.prepared()
        backup = model.stem.weight.data
        model.stem.weight.data = shadow = torch.full_like(backup, 0.1)
        model.head.weight.data = model.head.weight.data.t().contiguous().t() * 0.5
        run.train(model, optimizer, range(2))
        kept = backup.clone(), shadow.clone()
        model.stem.weight.data = backup
        return kept, run.train(model, optimizer, [2])

    Cluster(ranks(3), "oss", {}).assert_parity(script)


def test_weights_are_still_on_their_way_after_the_step_and_arrive_bucket_by_bucket(overlapping):
    def script(run):
        model, optimizer = run.prepared()
        run.backward(model, 0)
        run.step(optimizer)
        arrived = [[type(p) is nn.Parameter for p in model.parameters()]]
        model.stem(torch.ones(7))
        arrived.append([type(p) is nn.Parameter for p in model.parameters()])
        run.engine.close()
        return [*arrived, [type(p) is nn.Parameter for p in model.parameters()]]

    for after_step, after_stem, after_close in overlapping.run(script):
        assert not any(after_step)
        assert (after_stem[0], after_stem[-1]) == (True, False)
        assert all(after_close)


def saved_and_loaded(model):
    torch.save(model.head.weight, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("options", [{}, {"precision": "bf16", "master_weights": True}])
def test_every_kind_of_read_sees_the_new_weights(overlapping, options):
    reads = [
        lambda model: model.head.weight.data,
        lambda model: model.state_dict()["head.weight"],
        lambda model: copy.deepcopy(model).head.weight,
        lambda model: torch.cat([model.head.weight]),
        saved_and_loaded,
    ]

    def script(run):
        model = Net()
        model, optimizer = run.engine.prepare(model, sgd(model.parameters()))
        seen = []
        for seed, read in enumerate(reads):
            run.backward(model, seed)
            run.step(optimizer)
            seen.append(read(model).detach().clone())
        kept = model.state_dict()
        run.backward(model, 9)
        run.step(optimizer)
        return seen, {key: value.clone() for key, value in kept.items()}

    waiting = overlapping.run(script, **options, overlap_all_gather=False)
    torch.testing.assert_close(overlapping.run(script, **options), waiting, atol=0, rtol=0)


def test_compiled_code_cannot_wait_and_is_refused():
    with refused(shardwise.ConfigError, "outside"):
        shardwise.create_engine("oss", overlap_all_gather=True, compile=True)
    model = Net()
    model.head.compile()
    with (
        shardwise.create_engine("oss", overlap_all_gather=True) as engine,
        refused(shardwise.ConfigError, "outside"),
    ):
        engine.prepare(model)
