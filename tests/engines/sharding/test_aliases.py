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


def assigned(parameter):
    parameter.data = values = parameter.data.clone()
    return values


def of_another_model(parameter):
    return nn.Parameter(parameter.data)


on_cpus = pytest.mark.only_on("2-network", "3-shared")
SHOWINGS = {
    "numpy": lambda parameter: parameter.detach().numpy(),
    "dlpack": lambda parameter: torch.from_dlpack(parameter.data),
    "assigned": assigned,
}


@pytest.mark.parametrize("name", ENGINES)
@pytest.mark.parametrize("show", [*SHOWINGS.values(), of_another_model], ids=[*SHOWINGS, "parameter"])
@on_cpus
def test_memory_that_was_shared_before_prepare_follows_the_steps(cluster, show):
    def script(run):
        model = Net()
        shown = show(model.head.weight)
        model, optimizer = run.prepared(model)
        return run.train(model, optimizer), torch.as_tensor(shown).detach().clone()

    cluster.assert_parity(script)


@pytest.mark.parametrize("name", ["sharded_ddp", "fsdp"])
@pytest.mark.parametrize("show", SHOWINGS.values(), ids=SHOWINGS)
@on_cpus
def test_memory_that_is_shared_later_follows_the_steps_on_a_rank_that_keeps_it(cluster, show):
    def script(run):
        model, optimizer = run.prepared()
        shown = show(model.head.weight)
        shown = shown if 0 in run.ranks else None
        weights = run.train(model, optimizer)
        assert shown is None or torch.equal(torch.tensor(shown.tolist()), weights["head.weight"])
        return weights

    cluster.assert_parity(script)


@pytest.mark.parametrize("name", ["sharded_ddp", "fsdp"])
@on_cpus
def test_a_write_through_dlpack_is_refused_before_the_step(cluster):
    def script(run):
        model, optimizer = run.prepared()
        run.backward(model, 0)
        torch.from_dlpack(model.head.weight.grad)[0] = 0
        run.step(optimizer)

    assert all("through DLPack and edited" in text for text in cluster.errors(script))


@pytest.mark.parametrize("name", ENGINES)
def test_a_buffer_that_was_assigned_to_grad_follows_backward_and_may_not_be_edited(cluster):
    def script(run, edit=lambda flat, optimizer: optimizer.zero_grad(set_to_none=False)):
        model, optimizer = run.prepared()
        sizes, seen = [one.numel() for one in model.parameters()], []
        flat = torch.zeros(sum(sizes), device=run.engine.device)
        for parameter, piece in zip(model.parameters(), flat.split(sizes), strict=True):
            parameter.grad = piece.view(parameter.shape)
        for seed in range(3):
            run.backward(model, seed)
            seen.append(flat.clone())
            optimizer.step()
            edit(flat, optimizer)
        return seen, run.weights(model)

    cluster.assert_parity(script)
    errors = cluster.errors(lambda run: script(run, lambda flat, _: flat.zero_()))
    assert all("`grad` and edited later" in text for text in errors)


@pytest.mark.parametrize("name", ENGINES)
@pytest.mark.parametrize("reduces_first", [False, True])
def test_an_assigned_gradient_that_only_one_rank_keeps_follows_backward(cluster, reduces_first):
    def script(run):
        model, optimizer = run.prepared()
        model.head.weight.grad = kept = torch.ones(5, 13, device=run.engine.device)
        kept = kept if 0 in run.ranks else None
        if reduces_first:
            run.engine.unscale(optimizer)
        run.backward(model, 0)
        whole = model.head.weight.grad.clone()
        assert kept is None or torch.equal(kept, whole)
        run.step(optimizer)
        return whole, run.train(model, optimizer, [1])

    cluster.assert_parity(script)


@pytest.mark.parametrize("name", ENGINES)
def test_a_buffer_may_be_filled_and_assigned_anew_for_each_step(cluster):
    def script(run):
        model, optimizer = run.prepared()
        buffer = torch.zeros(5, 13, device=run.engine.device)
        for step in range(3):
            model.head.weight.grad = buffer.fill_(step + 1)
            optimizer.step()
        return run.weights(model)

    cluster.assert_parity(script)


@pytest.mark.parametrize("name", ENGINES)
def test_a_state_dict_and_a_view_follow_the_weights_across_release(cluster):
    def script(run):
        model, optimizer = run.prepared()
        kept, row = model.state_dict(), model.head.weight.data[1]
        run.train(model, optimizer, [0])
        if not run.is_reference:
            run.engine.release(model, run.engine.device)
        for _ in range(2):
            row.add_(1)
            kept["stem.bias"].mul_(2)
            for parameter in model.parameters():
                parameter.data.mul_(0.5)
        return {name: value.clone() for name, value in kept.items()}, row.clone(), dict(model.state_dict())

    cluster.assert_parity(script)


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
