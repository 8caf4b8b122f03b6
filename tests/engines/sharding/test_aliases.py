"""A tensor that shared a parameter's memory before `prepare` follows it, or raises."""

import contextlib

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


@pytest.mark.parametrize("name", ENGINES)
@pytest.mark.parametrize("keep", [lambda g: g, lambda g: g.detach().view(-1)], ids=["itself", "view"])
def test_a_gradient_outlasts_the_next_backward(cluster, keep):
    def script(run):
        model, optimizer = run.prepared()
        for seed in range(3):
            run.backward(model, seed)
            kept = {p: keep(p.grad) for p in model.parameters() if p.grad is not None}
            optimizer.zero_grad()
            with contextlib.nullcontext() if run.is_reference or seed != 1 else run.engine.no_sync():
                run.backward(model, 5 + seed)
            run.backward(model, 9 + seed)
            for parameter, gradient in kept.items():
                parameter.grad.add_(gradient.view(parameter.shape), alpha=0.5)
            run.step(optimizer)
        return run.weights(model)

    cluster.assert_parity(script)


@pytest.mark.parametrize("name", ["fsdp"])
def test_a_vector_that_was_assigned_to_the_shards_may_be_kept_but_not_edited(cluster):
    def script(run, limit=10.0):
        model, optimizer = run.prepared()
        flat = nn.utils.parameters_to_vector(model.parameters()).detach()
        nn.utils.vector_to_parameters(flat, model.parameters())
        run.train(model, optimizer, [0])
        flat.clamp_(-limit, limit)
        return run.train(model, optimizer, [1])

    cluster.assert_parity(script)
    assert all(
        "edited later" in text
        for text in cluster.errors(lambda run: script(run, 0.1), shardwise.ShardwiseError)
    )


class Keeping(nn.Linear):
    def forward(self, x):
        self.transposed, self.last = self.weight.t(), self.bias.detach()[1:]
        return super().forward(x)


@pytest.mark.parametrize("name", ["fsdp"])
def test_a_view_that_forward_keeps_is_read_and_trained_after_it(cluster):
    def script(run):
        model, optimizer = run.prepared(nn.Sequential(Keeping(7, 6), Keeping(6, 5)))
        for seed in range(3):
            loss = run.loss(model, seed)
            run.engine.backward(loss + 0.1 * model[0].transposed[2].square().sum())
            run.step(optimizer)
        return run.weights(model), model[1].last.clone()

    cluster.assert_parity(script)
