"""What master weights and narrow gradients may cost: no bits, no memory beyond the plan, no work for each tensor."""

import contextlib
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import profiler
from torch.utils._python_dispatch import TorchDispatchMode

import shardwise
from tests.engines.conformance.harness import assert_close, mse
from tests.engines.training.test_master_weights import MASTERS, prepared_dot, weight

BF16 = {"precision": "bf16", "master_weights": True}
QUARTERINGS = [
    lambda parameter: setattr(parameter, "grad", parameter.grad.__itruediv__(4)),
    lambda parameter: parameter.grad.data.div_(4),
    lambda parameter: parameter.grad.detach().mul_(torch.tensor(0.25)),
    lambda parameter: torch._foreach_div_([parameter.grad], 4),
]


@pytest.mark.parametrize("deferred", [False, True])
def test_a_factor_reaches_fp16_gradients_that_are_too_small_to_show(cluster, deferred):
    def script(run):
        model, optimizer = prepared_dot(run, 2.0**16)
        gradient, changes = torch.tensor([2**-28, 3 * 2**-24]).repeat(35).view(10, 7), []
        for quarter in QUARTERINGS:
            before = weight(run, model)
            with run.engine.no_sync() if deferred else contextlib.nullcontext():
                run.engine.backward(model(gradient))
            quarter(model.weight)
            run.engine.backward(model(gradient))
            run.engine.clip_grad_norm(optimizer, 1.0)
            quarter(model.weight)
            assert run.step(optimizer)
            changes.append((before - weight(run, model)) / 2**16 / gradient)
        return torch.stack(changes)

    for changes in cluster.run(script, precision="fp16", **MASTERS):
        assert_close(changes, torch.full_like(changes, 1.25 / 4))


class Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not function.is_view and "shallow_copy" not in function.__name__
        return function(*args, **kwargs or {})


def layers(count, width=8):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(count)))


def test_whole_gradients_are_widened_together(on):
    def operations(run, count):
        model, optimizer = run.prepared(layers(count), torch.optim.AdamW)
        for seed in range(5):
            run.engine.forward_backward(model, run.rows(seed, 8), run.rows(9, 8), mse)
            with Counting() as counting:
                run.engine.clip_grad_norm(optimizer, 0.1)
                run.step(optimizer)
        return counting.count

    few, many = (on("ddp").run(lambda run, n=n: operations(run, n), **BF16)[0] for n in (2, 20))
    assert many == few


@pytest.mark.parametrize("name", ["oss", "sharded_ddp"])
def test_zero_grad_frees_a_gradient_that_travelled_in_another_dtype(on, name):
    def script(run):
        model, optimizer = run.prepared(layers(1, 32))
        for seed in range(2):
            run.engine.forward_backward(model, run.rows(seed, 32), run.rows(9, 32), mse)
            memory = weakref.ref(model[0].weight.grad.to_local().untyped_storage())
            assert memory() is not None
            run.step(optimizer)
            assert memory() is None

    on(name).run(script, reduce_dtype="bf16", bucket_mb=1)


def prepare_peak(run, device):
    """In bytes, and what the plan gives a step of the same model."""
    gc.collect()
    with profiler.profile(profile_memory=True, use_kineto=True) as profile:
        with torch.device(device):
            model = layers(24, 256)
        planned = shardwise.plan(
            model, torch.optim.SGD(model.parameters()), world_size=3, device="cpu", **BF16
        )
        with profiler.record_function("prepare"):
            run.prepared(model, torch.optim.SGD)
    events, held, peak = sorted(profile.kineto_results.events(), key=lambda one: one.start_ns()), 0, 0
    (start,) = (event.start_ns() for event in events if event.name() == "prepare")
    for event in events:
        held += event.nbytes() * (event.name() == "[memory]")
        peak = max(peak, held * (event.start_ns() >= start))
    return peak / (24 * 256 * 257), planned[run.engine.name].peak_bytes / (24 * 256 * 257)


@pytest.mark.parametrize(("device", "most"), [("meta", 3.9), ("cpu", 4.5)])
def test_preparing_an_fp32_model_stays_below_the_plan(on, device, most):
    """Its weights and its masters are 2 + 4 / 3 bytes for each parameter."""
    for peak, planned in on("sharded_ddp", 3).run(lambda run: prepare_peak(run, device), **BF16):
        assert peak < most < planned


class Rescaled(nn.Module):
    """As GPT-2 does, it comes back to the weights of its children."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.tied = nn.Conv2d(3, 5, 2), nn.Linear(5, 1), nn.Linear(5, 1)
        self.first.to(memory_format=torch.channels_last)
        self.tied.weight = self.second.weight

    def reset_parameters(self):
        self.first.weight.data /= self.second.weight.norm()
        self.second.bias.copy_(torch.rand(1, dtype=self.second.bias.dtype))


def test_narrowing_early_changes_no_initial_weight(on):
    def script(run):
        with torch.device("meta"):
            model = Rescaled()
        return run.weights(run.engine.prepare(model))

    assert_close(on("oss", 3).run(script, **BF16), on("oss", 3).run(script), 0)
