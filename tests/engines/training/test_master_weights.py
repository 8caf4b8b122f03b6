import copy
import pickle
import warnings

import pytest
import torch
from torch import nn

import shardwise
from tests.engines.conformance.harness import Net, assert_close, mse, refused, sgd

# A `Dot` is given its gradient, and no samples.
MASTERS = {"master_weights": True, "batch_statistics": "per_rank"}
BF16 = {"precision": "bf16", **MASTERS}


class Dot(nn.Module):
    """Its gradient is its input, so a test chooses every gradient exactly."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.weight = nn.Parameter((1 + torch.arange(70.0) / 1024).view(10, 7).to(dtype))

    def forward(self, gradient):
        return (self.weight.float() * gradient).sum()


def prepared_dot(run, lr, dtype=torch.float32):
    model = Dot(dtype)
    return run.engine.prepare(model, torch.optim.SGD(model.parameters(), lr))


def weight(run, model, **kwargs):
    return run.engine.broadcast(run.engine.full_state_dict(model, **kwargs))["weight"]


def plain_loop(precision, steps, clip):
    """A 16-bit model, and an optimizer on an fp32 copy of it."""
    torch.manual_seed(0)
    masters = Net()
    model, optimizer = copy.deepcopy(masters).to(precision), torch.optim.AdamW(masters.parameters(), 1e-4)
    scale = 256.0 if precision == torch.float16 else 1.0
    for x, y in steps:
        for half in (slice(0, 2), slice(2, 4)):
            with torch.autocast("cpu", precision):
                (mse(model(x[half]), y[half]) * scale).backward()
            for master, parameter in zip(masters.parameters(), model.parameters(), strict=True):
                new, parameter.grad = parameter.grad.float() / scale, None
                master.grad = new if master.grad is None else master.grad + new
        nn.utils.clip_grad_norm_(masters.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()
        model.load_state_dict(masters.state_dict())
    return masters.state_dict()


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_one_process_equals_a_plain_loop_with_an_fp32_copy(precision, dtype):
    torch.manual_seed(1)
    steps = [(torch.randn(4, 7), torch.randn(4, 5)) for _ in range(3)]
    torch.manual_seed(0)
    model = Net()
    options = {"precision": precision, "master_weights": True, "scaler": {"init_scale": 256.0}}
    with shardwise.create_engine("single", **options) as engine:
        model, optimizer = engine.prepare(model, torch.optim.AdamW(model.parameters(), 1e-4))
        for x, y in steps:
            for half in (slice(0, 2), slice(2, 4)):
                engine.forward_backward(model, x[half], y[half], mse)
            assert {(p.dtype, p.grad.dtype) for p in model.parameters()} == {(dtype, dtype)}
            engine.clip_grad_norm(optimizer, 0.5)
            assert engine.step(optimizer)
            optimizer.zero_grad()
        assert_close(dict(engine.full_state_dict(model)), dict(plain_loop(dtype, steps, 0.5)), 2e-7)


@pytest.mark.parametrize("arrives_as", [torch.float32, torch.bfloat16])
def test_updates_far_below_the_resolution_add_up(cluster, arrives_as):
    def script(run):
        model, optimizer = prepared_dot(run, 2**-14, arrives_as)
        for _ in range(20):
            run.engine.backward(model(torch.ones(10, 7)))
            run.step(optimizer)
        return weight(run, model), weight(run, model, dtype=torch.bfloat16), model.weight.detach().clone()

    expected = Dot(arrives_as).weight.detach().float() - 20 * 2**-14
    for master, narrow, live in cluster.run(script, **BF16):
        assert torch.equal(master, expected)
        assert narrow.dtype == live.dtype == torch.bfloat16
        assert torch.equal(narrow, expected.bfloat16())
        assert torch.equal(live, narrow)


@pytest.mark.parametrize("deferred", [False, True])
def test_small_microbatches_are_not_lost_beside_a_large_one(cluster, deferred):
    def script(run):
        model, optimizer = prepared_dot(run, 1.0)
        before = weight(run, model)
        for size in [1.0] + [2**-11 * (1 + run.ranks[0])] * 32:
            with run.engine.no_sync() if deferred else torch.enable_grad():
                run.engine.backward(model(torch.full((10, 7), size)))
        run.step(optimizer)
        return before - weight(run, model)

    exact = 1 + 32 * 2**-11 * (cluster.size + 1) / 2
    for change in cluster.run(script, **BF16):
        assert_close(change, torch.full((10, 7), exact), 1e-6)


def test_a_discarded_sum_leaves_nothing_behind(cluster):
    def script(run):
        model, optimizer = prepared_dot(run, 1.0)
        before = weight(run, model)
        for set_to_none in (True, False):
            for size in (4096.0, 3.0, 3.0):
                run.engine.backward(model(torch.full((10, 7), size)))
            optimizer.zero_grad(set_to_none)
        run.engine.backward(model(torch.full((10, 7), 2**-10)))
        run.step(optimizer)
        return before - weight(run, model)

    for change in cluster.run(script, **BF16):
        assert torch.equal(change, torch.full((10, 7), 2**-10))


def test_fp16_gradients_do_not_underflow_when_they_are_unscaled(cluster):
    def script(run):
        model, optimizer = prepared_dot(run, 2.0**20)
        before = weight(run, model)
        run.engine.backward(model(torch.full((10, 7), 2**-28)))
        run.engine.unscale(optimizer)
        norm = run.engine.clip_grad_norm(optimizer, 1.0)
        assert run.step(optimizer)
        return before - weight(run, model), norm

    for change, norm in cluster.run(script, precision="fp16", **MASTERS):
        assert torch.equal(change, torch.full((10, 7), 2**-8))
        assert norm.item() == pytest.approx(70**0.5 * 2**-28)


@pytest.mark.parametrize("deferred", [False, True])
def test_fp16_gradients_below_its_range_add_up_and_can_be_discarded(cluster, deferred):
    def script(run):
        model, optimizer = prepared_dot(run, 2.0**20)
        before = weight(run, model)
        for is_discarded in (True, False, False):
            with run.engine.no_sync() if deferred else torch.enable_grad():
                run.engine.backward(model(torch.full((10, 7), 2**-28)))
            if is_discarded:
                optimizer.zero_grad(set_to_none=False)
        assert run.step(optimizer)
        return before - weight(run, model)

    for change in cluster.run(script, precision="fp16", **MASTERS):
        assert torch.equal(change, torch.full((10, 7), 2**-7))


def test_loads_and_edits_reach_the_masters_and_leave_other_elements_exact(cluster):
    loaded = 3 + torch.arange(70.0).view(10, 7) / 4096

    def script(run):
        model, optimizer = prepared_dot(run, 2**-14)
        model.load_state_dict({"weight": loaded})
        model.weight.data[0] = 0.5
        run.engine.backward(model(torch.ones(10, 7)))
        run.step(optimizer)
        with torch.no_grad():
            model.weight[9].zero_()
        return weight(run, model)

    expected = loaded - 2**-14
    expected[0], expected[9] = 0.5 - 2**-14, 0
    for master in cluster.run(script, **BF16):
        assert torch.equal(master, expected)


def test_optimizer_state_stays_fp32_through_a_state_dict(cluster):
    def script(run):
        first, optimizer = run.prepared(optimizer=torch.optim.Adam)
        for seed in range(2):
            run.backward(first, seed)
            run.step(optimizer)
        engine = run.engine
        saved = engine.broadcast([engine.full_state_dict(first), engine.full_optimizer_state_dict(optimizer)])
        second, resumed = run.prepared(optimizer=torch.optim.Adam)
        second.load_state_dict(saved[0])
        resumed.load_state_dict(saved[1])
        for model, one in ((first, optimizer), (second, resumed)):
            run.backward(model, 2)
            run.step(one)
        return [dict(engine.full_state_dict(model)) for model in (first, second)]

    assert_close(*cluster.run(script, **BF16)[0], 0)


def test_release_gives_back_the_dtype_that_the_model_arrived_in(cluster):
    def script(run):
        model, optimizer = prepared_dot(run, 2**-14)
        run.engine.backward(model(torch.ones(10, 7)))
        run.step(optimizer)
        run.engine.release(model)
        assert optimizer.param_groups[0]["params"][0] is model.weight
        assert b"shardwise" not in pickle.dumps(model)
        return model.weight.detach()

    for released in cluster.run(script, **BF16):
        assert released.dtype == torch.float32
        assert torch.equal(released, Dot().weight.detach() - 2**-14)


def test_a_frozen_weight_gets_its_master_when_it_thaws(cluster):
    def script(run):
        model = Dot(torch.bfloat16).requires_grad_(False)
        model, optimizer = run.engine.prepare(model, torch.optim.SGD(model.parameters(), 2**-14))
        assert weight(run, model).dtype == torch.bfloat16
        model.requires_grad_(True)
        run.engine.backward(model(torch.ones(10, 7)))
        run.step(optimizer)
        return weight(run, model)

    for master in cluster.run(script, **BF16):
        assert torch.equal(master, Dot(torch.bfloat16).weight.detach().float() - 2**-14)


def test_a_parameter_that_joins_the_optimizer_later_gets_a_master(cluster):
    def script(run):
        model, optimizer = prepared_dot(run, 2**-10)
        late = nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
        optimizer.add_param_group({"params": [late]})
        for _ in range(8):
            run.engine.backward(model(torch.ones(10, 7)) + late.sum())
            run.step(optimizer)
        return late.tolist()

    assert cluster.run(script, **BF16) == [[1 - 2**-7] * 3] * cluster.size


def test_norms_take_fp32_inputs_and_keep_fp32_statistics(cluster):
    def script(run):
        model, optimizer = run.prepared(nn.Sequential(nn.LayerNorm(7), nn.Linear(7, 5), nn.BatchNorm1d(5)))
        run.backward(model, 0)
        run.step(optimizer)
        return {value.dtype for value in run.engine.full_state_dict(model).values()}

    assert cluster.run(script, **BF16)[0] == {torch.float32, torch.int64}


def test_an_optimizer_that_knows_its_parameters_by_identity_steps_the_masters():
    model = nn.Linear(7, 5)
    with shardwise.create_engine("single", **BF16) as engine:
        model, optimizer = engine.prepare(model, torch.optim.LBFGS(model.parameters(), max_iter=4))
        x, y = torch.randn(4, 7), torch.randn(4, 5)

        def closure():
            optimizer.zero_grad()
            return engine.forward_backward(model, x, y, mse)

        first = optimizer.step(closure)
        assert closure() < first / 2
        assert model.weight.dtype == torch.bfloat16


def test_sixteen_bit_weights_without_masters_warn_once():
    with shardwise.create_engine("single") as engine, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        engine.prepare(Net().bfloat16().requires_grad_(False))
        assert not caught
        for _ in range(2):
            model = Net().bfloat16()
            engine.prepare(model, sgd(model.parameters()))
    assert ["master_weights=True" in str(one.message) for one in caught] == [True]


def test_masters_need_a_sixteen_bit_precision():
    with refused(shardwise.ConfigError, "precision='bf16'"):
        shardwise.create_engine("ddp", master_weights=True)
