"""A hook on a parameter does to the weights what it would in one process."""

import pytest
import torch
from torch import nn

from shardwise import ShardwiseError
from tests.engines.conformance.harness import ENGINES, Cluster, Net

HOOKS = {
    "clamp": lambda gradient: gradient.clamp(-0.02, 0.02),
    "in place": lambda gradient: gradient.clamp_(-0.02, 0.02) is None or None,
    "normalise": lambda gradient: gradient / (1 + gradient.norm()),
    "offset": lambda gradient: 2 * gradient + 0.01,
}


def hooked(hook, *, before=True, make=Net):
    def script(run):
        model = make()
        handles = [one.register_hook(hook) for one in model.parameters() if before]
        model, optimizer = run.prepared(model)
        handles += [one.register_hook(hook) for one in model.parameters() if not before]
        run.train(model, optimizer, range(2))
        for handle in handles:
            handle.remove()
        return run.train(model, optimizer, [2])

    return script


@pytest.mark.parametrize("name", ["ddp", "sharded_ddp", "fsdp"])
@pytest.mark.parametrize(("kind", "before"), list(zip(HOOKS, [True, False] * 2, strict=True)))
def test_it_changes_the_whole_batchs_gradient(cluster, kind, before):
    cluster.assert_parity(hooked(HOOKS[kind], before=before))


@pytest.mark.parametrize("kind", ["clamp", "offset"])
def test_it_does_not_see_the_loss_scale(ranks, kind):
    cluster = Cluster(ranks(2), "sharded_ddp", {})
    plain = cluster.run(hooked(HOOKS[kind]))
    scaled = cluster.run(hooked(HOOKS[kind]), precision="fp16", scaler={"init_scale": 256.0})
    torch.testing.assert_close(scaled, plain, atol=5e-3, rtol=0)


@pytest.mark.parametrize("name", ["ddp", "sharded_ddp", "fsdp"])
def test_one_that_only_looks_sees_the_whole_batchs_gradient_once(cluster):
    def script(run):
        (model, optimizer), seen = run.prepared(), []
        model.stem.weight.register_hook(seen.append)
        model.head.bias.register_hook(lambda gradient: seen.append(gradient.norm()))
        torch.autograd.graph.register_multi_grad_hook(list(model.blocks[1].up.parameters()), seen.extend)
        for seed in range(2):
            run.loss(model, seed).backward()
            run.step(optimizer)
        return sorted(seen, key=lambda one: (one.shape, one.sum())), run.weights(model)

    cluster.assert_parity(script)


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_a_mask_needs_no_rank_that_does_not_use_its_parameter(cluster):
    def script(run):
        model, optimizer = run.prepared(nn.ModuleList(nn.Linear(7, 5) for _ in range(2)))
        mask = torch.arange(7, device=run.engine.device) % 2
        for head in model:
            head.weight.register_hook(lambda gradient: gradient * mask)
        for seed in range(2):
            losses = [model[rank % 2](run.batch(seed, rank)[0]).square().mean() for rank in run.ranks]
            run.engine.backward(sum(losses) / len(losses))
            run.step(optimizer)
        return run.weights(model)

    cluster.assert_parity(script, find_unused_parameters=True)


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
@pytest.mark.parametrize("kind", ["clamp", "normalise"])
def test_it_sees_all_of_a_layer_that_tensor_parallelism_splits(ranks, engine, kind):
    split = {"size": 2, "plan": {"0": "colwise", "2": "rowwise"}}
    cluster = Cluster(ranks(4), engine, {"tensor_parallel": split})
    cluster.assert_parity(
        hooked(
            HOOKS[kind],
            before=kind == "clamp",
            make=lambda: nn.Sequential(nn.Linear(7, 8), nn.Tanh(), nn.Linear(8, 5)),
        ),
        replicas=2,
    )


@pytest.mark.parametrize("name", ["ddp", "sharded_ddp", "fsdp"])
def test_one_after_accumulation_sees_the_whole_batch_under_no_sync(cluster):
    def clamp(parameter):
        parameter.grad.clamp_(-0.02, 0.02)

    def script(run):
        model = Net()
        model.head.weight.register_post_accumulate_grad_hook(clamp)
        model, optimizer = run.prepared(model)
        for seed in range(2):
            with run.engine.no_sync():
                run.backward(model, 5 + seed)
                run.loss(model, 7 + seed).backward()
            run.backward(model, seed)
            run.step(optimizer)
        return run.weights(model)

    cluster.assert_parity(script)


def test_one_rank_alone_may_look_and_a_pipeline_refuses_a_clamp(ranks):
    def script(run):
        (model, optimizer), norms = run.prepared(), []
        if 0 in run.ranks:
            model.head.weight.register_hook(lambda gradient: norms.append(gradient.norm().item()))
        weights = run.train(model, optimizer)
        assert bool(norms) == (0 in run.ranks)
        return weights

    def pipelined(run):
        model = nn.Sequential(nn.Linear(7, 7), nn.Linear(7, 5))
        model[1].weight.register_hook(HOOKS["clamp"])
        model, _ = run.prepared(model)
        run.engine.forward_backward(model, torch.ones(4, 7), torch.ones(4, 5), nn.functional.mse_loss)

    Cluster(ranks(2), "ddp", {}).assert_parity(script)
    assert all(
        "not linear" in text for text in Cluster(ranks(2), "pipeline", {}).errors(pipelined, ShardwiseError)
    )


@pytest.mark.parametrize("name", ["fsdp"])
def test_a_multi_grad_hook_runs_once_in_each_backward(cluster):
    def script(run):
        (model, optimizer), calls = run.prepared(), []
        torch.autograd.graph.register_multi_grad_hook(
            list(model.head.parameters()), lambda _: calls.append(1)
        )
        run.train(model, optimizer, range(3))
        return torch.tensor(len(calls))

    assert cluster.assert_parity(script) == 3


@pytest.mark.parametrize("name", ENGINES)
def test_sparse_adam_steps_a_row_whose_gradient_is_zero(cluster):
    def script(run):
        model = nn.Embedding(6, 3, sparse=True)
        model, optimizer = run.prepared(model, lambda parameters: torch.optim.SparseAdam(parameters, 0.1))
        rows = torch.arange(4, device=run.engine.device)
        for factor in (1.0, 0.0):
            run.engine.backward(factor * model(rows).square().mean())
            run.step(optimizer)
        return run.weights(model)

    cluster.assert_parity(script)


@pytest.mark.parametrize("name", ["ddp", "sharded_ddp"])
@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
def test_torchs_clipping_refuses_assigned_gradients_until_they_are_reduced(cluster, clip):
    def script(run, reduces=False):
        model, optimizer = run.prepared(nn.Sequential(nn.Linear(7, 6), nn.Linear(6, 5)))
        parameters = list(model.parameters())
        for parameter, gradient in zip(
            parameters, torch.autograd.grad(run.loss(model, 0), parameters), strict=True
        ):
            parameter.grad = gradient
        if reduces and not run.is_reference:
            run.engine.unscale(optimizer)
        clip(parameters, 0.01)
        run.step(optimizer)
        return run.weights(model)

    assert all("engine.clip_grad_norm" in text for text in cluster.errors(script, ShardwiseError))
    cluster.assert_parity(lambda run: script(run, reduces=True))


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_clamps_that_the_ranks_run_on_different_parameters_are_refused(ranks, name):
    def script(run):
        model, _ = run.prepared(nn.ModuleList([nn.Linear(7, 5), nn.Linear(7, 5)]))
        for layer in model:
            layer.weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
        run.backward(model[run.engine.rank], 0)

    options = {"find_unused_parameters": True} | ({"wrap": ["Linear"]} if name == "fsdp" else {})
    for text in Cluster(ranks(2), name, options).errors(script):
        assert "running a hook on '0.weight'" in text
        assert "not linear in the gradient" in text
