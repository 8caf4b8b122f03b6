"""Stages, tied weights and split layers keep fp32 masters, and their copies stay equal."""

import pytest
import torch
from torch import nn

from tests.engines.conformance.harness import Cluster, assert_close, mse, on_rank, sgd

BF16 = {"precision": "bf16", "master_weights": True}
TENSOR = {"size": 2, "plan": {"1": "colwise", "3": "rowwise"}}
LAYOUTS = {
    "pipeline": (2, "pipeline", {"balance": [2, 4]}),
    "zero_bubble-data": (4, "pipeline", {"balance": [2, 4], "schedule": "zero_bubble"}),
    "pipeline-tensor": (4, "pipeline", {"balance": [4, 2], "tensor_parallel": TENSOR}),
    "ddp-tensor": (2, "ddp", {"tensor_parallel": TENSOR}),
    "fsdp-tensor": (4, "fsdp", {"tensor_parallel": TENSOR}),
}


def tied():
    torch.manual_seed(0)
    layers = [
        nn.Linear(8, 8),
        nn.Linear(8, 12),
        nn.Tanh(),
        nn.Linear(12, 8),
        nn.LayerNorm(8),
        nn.Linear(8, 8),
    ]
    layers[-1].weight = layers[0].weight
    return nn.Sequential(*layers)


def steps(run, model, optimizer, count):
    generator = torch.Generator().manual_seed(1)
    x, y = torch.randn(2, 8, 8, generator=generator)
    for _ in range(count):
        for part in zip(x.chunk(2), y.chunk(2), strict=True):
            run.engine.forward_backward(model, *(one.chunk(run.size)[run.ranks[0]] for one in part), mse)
        run.engine.clip_grad_norm(optimizer, 1.0)
        assert run.step(optimizer)
    return run.engine.broadcast(run.engine.full_state_dict(model))


def slow(parameters):
    return sgd(parameters, lr=1e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_updates_far_below_the_resolution_add_up_across_a_checkpoint_and_release(ranks, layout, tmp_path):
    size, name, options = LAYOUTS[layout]
    start = tied().state_dict()

    def script(run):
        model, optimizer = run.prepared(tied(), slow)
        assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
        assert_close(dict(steps(run, model, optimizer, 0)), dict(start), 0)
        steps(run, model, optimizer, 2)
        run.engine.save(tmp_path / "saved", model=model, optimizer=optimizer)
        weights = steps(run, model, optimizer, 2)
        with torch.device("meta"):
            model = nn.Sequential(*tied())
        model, optimizer = run.prepared(model, slow)
        run.engine.load(tmp_path / "saved", model=model, optimizer=optimizer)
        assert_close(steps(run, model, optimizer, 2), weights, 0)
        run.engine.release(model)
        assert_close(dict(model.state_dict()), dict(weights), 0)
        return weights

    exact = on_rank(lambda run: steps(run, *run.prepared(tied(), slow), 4), "single", {})
    for weights in Cluster(ranks(size), name, {}).run(script, **BF16, **options):
        for key, before in start.items():
            error, change = (weights[key] - exact[key]).norm(), (exact[key] - before).norm()
            assert error < 0.05 * change, key


class Dot(nn.Module):
    """Its gradient is the first column of its input, so a test chooses every gradient exactly."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return torch.cat([x[:, :1], x[:, 1:] + x[:, :1] * self.weight.float()], 1)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_small_microbatches_are_not_lost_beside_a_large_one_also_where_a_weight_is_tied(ranks, precision):
    def script(run):
        model = nn.Sequential(Dot(), Dot(), Dot(), Dot())
        model[3].weight = model[0].weight
        model, optimizer = run.prepared(model, lambda parameters: torch.optim.SGD(parameters, 1.0))
        for first in (1.0, 2**-13, 2**-13):
            x = torch.tensor([[first, 0]] + [[2**-13, 0]] * 3)
            run.engine.forward_backward(model, x, None, lambda output, _: output[:, 1].mean())
        run.step(optimizer)
        return [1 - weight.item() for weight in run.engine.full_state_dict(model).values()]

    options = {"precision": precision, "master_weights": True, "scaler": {"init_scale": 64.0}}
    changes = Cluster(ranks(2), "pipeline", {}).run(script, balance=[2, 2], chunks=4, **options)[0]
    once = (1 + 11 * 2**-13) / 4
    assert changes == [2 * once, once, once, 2 * once]


@pytest.mark.parametrize("layout", ["zero_bubble-data", "ddp-tensor"])
def test_copies_stay_equal_where_the_ranks_round_differently(ranks, layout):
    size, name, options = LAYOUTS[layout]

    def script(run):
        model, optimizer = run.prepared(tied())
        model[0].weight.register_hook(lambda gradient: gradient * (1 + 1e-6 * run.engine.rank))
        steps(run, model, optimizer, 2)
        return model[0].weight.detach()

    first, *others = Cluster(ranks(size), name, {}).run(script, **options)
    assert all(torch.equal(first, other) for other in others)
