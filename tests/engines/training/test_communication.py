import threading

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import shardwise
from tests.engines.conformance.harness import sgd


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_a_loss_over_gathered_features_of_any_lengths_has_one_processs_gradient(on, name):
    def script(run):
        model, optimizer = run.prepared()
        x = torch.cat([run.rows(0, 7, rank=rank)[: rank + 1] for rank in run.ranks])
        features = model(x) if run.is_reference else run.engine.all_gather(model(x))
        run.engine.backward(nn.functional.cross_entropy(features @ features.T / 9, torch.arange(6).flip(0)))
        run.step(optimizer)
        return run.weights(model)

    on(name, 3).assert_parity(script)


def test_all_gather_leaves_fillers_out(on):
    def script(run):
        loader = run.engine.prepare_loader(DataLoader(torch.arange(5.0), batch_size=2))
        return [run.engine.all_gather(batch).tolist() for batch in loader]

    assert on("ddp").run(script) == [[[0, 1, 2, 3], [4]]] * 2


def test_broadcast_mean_and_barrier(on):
    def script(run):
        engine = run.engine
        engine.barrier()
        return (
            engine.broadcast({"from": engine.rank}, source=2),
            engine.broadcast(torch.ones(engine.rank + 1)).tolist(),
            engine.mean(engine.rank),
            engine.mean(torch.tensor([engine.rank, 3]).bfloat16()).tolist(),
            engine.all_gather_object(engine.rank),
        )

    assert on("oss", 3).run(script) == [({"from": 2}, [1.0], 1.0, [1.0, 3.0], [0, 1, 2])] * 3


def test_ranks_that_meet_at_different_barriers_are_told_both(on):
    for text in on("ddp").errors(
        lambda run: run.engine.barrier(label=f"epoch {run.engine.rank}"), shardwise.ShardwiseError
    ):
        assert "'epoch 0'" in text
        assert "'epoch 1'" in text


def test_a_value_that_cannot_be_sent_raises_on_all_ranks(on):
    for text in on("ddp").errors(
        lambda run: run.engine.broadcast(threading.Lock()), shardwise.ShardwiseError
    ):
        assert "cannot be pickled" in text


def test_several_optimizers_are_clipped_by_one_norm(cluster):
    def script(run):
        model = nn.Sequential(nn.Linear(7, 6), nn.Linear(6, 5))
        model, *optimizers = run.engine.prepare(model, *(sgd(layer.parameters()) for layer in model))
        run.backward(model, 0)
        if run.is_reference:
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        else:
            norm = run.engine.clip_grad_norm(optimizers, 0.1)
        for optimizer in optimizers:
            run.step(optimizer)
        return norm, run.weights(model)

    cluster.assert_parity(script)
