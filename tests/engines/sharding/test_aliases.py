"""A tensor that shared a parameter's memory before `prepare` follows it, or raises."""

import pytest
import torch
from torch import nn

import shardwise
from tests.engines.conformance.harness import ENGINES, Net


@pytest.mark.parametrize("name", ENGINES)
def test_a_state_dict_and_a_view_read_and_write_the_weights(cluster):
    def script(run):
        model = Net().to(run.engine.device)
        kept, column = model.state_dict(), next(p for p in model.parameters() if p.ndim == 2).data.t()[1:3]
        model, optimizer = run.prepared(model)
        seen = []
        for seed in range(2):
            run.train(model, optimizer, [seed])
            column.mul_(0.5)[0] = 0
            seen.append({name: value.clone() for name, value in kept.items()})
        return seen, column.clone(), run.weights(model)

    cluster.assert_parity(script)


@pytest.mark.parametrize("name", ENGINES)
def test_a_vector_of_all_weights_raises_if_they_have_left_it(cluster):
    def script(run):
        model = Net().to(run.engine.device)
        flat = nn.utils.parameters_to_vector(model.parameters()).detach()
        nn.utils.vector_to_parameters(flat, model.parameters())
        model, optimizer = run.prepared(model)
        run.train(model, optimizer, [0])
        flat.clamp_(-0.1, 0.1)
        return run.weights(model)

    if cluster.name == "ddp":
        cluster.assert_parity(script)
    else:
        assert all("cannot follow" in text for text in cluster.errors(script, shardwise.ShardwiseError))


def test_a_numpy_array_keeps_its_memory_and_is_warned_of(ranks):
    def script():
        model = nn.Linear(64, 64)
        array, before = model.weight.detach().numpy(), model.weight.detach().clone()
        with shardwise.create_engine("oss", device="cpu") as engine, pytest.warns(match="NumPy array"):
            engine.prepare(model, torch.optim.SGD(model.parameters()))
        return [torch.ones(64, 64) for _ in range(8)] and torch.equal(torch.from_numpy(array), before)

    assert ranks(2).run(script)[0]
