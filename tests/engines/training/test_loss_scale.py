"""Under fp16 the user never sees the loss scale, so any edit of a gradient gives the plain result."""

import contextlib

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.engines.conformance.harness import assert_close, mse, on_rank, reference

FP16 = {"precision": "fp16", "scaler": {"init_scale": 256.0}}

EDITS = {
    "clip": lambda run, model: nn.utils.clip_grad_norm_(model.parameters(), 1.0),
    "clamp": lambda run, model: model.head.weight.grad.data.clamp_(-0.1, 0.1),
    "decay": lambda run, model: model.head.weight.grad.add_(model.head.weight.detach(), alpha=0.1),
    "plain backward": lambda run, model: run.loss(model, 1).backward(),
    "assign": lambda run, model: setattr(
        model.head.bias, "grad", torch.full_like(model.head.bias, 0.3).detach()
    ),
}


@pytest.mark.parametrize("masters", [False, True], ids=["", "masters"])
@pytest.mark.parametrize("deferred", [False, True], ids=["reduced", "deferred"])
def test_edits_of_gradients_give_the_plain_result(cluster, deferred, masters):
    def script(run):
        weights = {}
        for name, edit in EDITS.items():
            torch.manual_seed(0)
            model, optimizer = run.prepared()
            with run.engine.no_sync() if deferred else contextlib.nullcontext():
                run.backward(model, 0)
            if name in ("clip", "clamp"):  # which one rank's own gradient would not pass through unchanged
                run.engine.unscale(optimizer) if deferred else None
            edit(run, model)
            run.backward(model, 2)
            run.step(optimizer)
            weights[name] = run.weights(model)
        return weights

    cluster.assert_parity(script, 2e-3, master_weights=masters, **FP16)


@pytest.mark.parametrize(
    "backwards",
    [
        *(["plain"], ["plain", "engine"], ["engine", "plain"], ["engine", "engine"]),
        *(["hidden"], ["hidden", "hidden"], ["plain", "hidden"], ["hidden", "plain"], ["unused", "plain"]),
    ],
    ids=str,
)
@pytest.mark.parametrize(("name", "size"), [("single", 1), ("ddp", 2), ("fsdp", 2)])
def test_an_unprepared_parameter_has_its_true_gradient_after_any_backward(on, name, size, backwards):
    def script(run):
        model, optimizer = run.prepared()
        run.train(model, optimizer, [0])
        factor = nn.Parameter(torch.ones(()))
        for seed, how in enumerate(backwards):
            x, y = run.batch(seed)
            with run.engine.autocast():
                output = model(x).float()
            if how in ("hidden", "unused"):
                output = checkpoint(factor.mul if how == "hidden" else torch.sin, output, use_reentrant=True)
            else:
                output = output * factor
            loss = mse(output, y)
            loss.backward() if how == "plain" else run.engine.backward(loss)
        run.engine.step(torch.optim.SGD([factor], 0.1))
        return factor.detach()

    on(name, size).assert_parity(script, 2e-3, **FP16)


@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble"])
@pytest.mark.parametrize("backwards", [["plain"], ["engine", "engine"]], ids=str)
def test_so_has_that_of_a_pipelines_loss_function(on, schedule, backwards):
    def script(run):
        model, optimizer = run.prepared()
        run.engine.forward_backward(model, *run.batch(0), mse)
        run.step(optimizer)
        factor = nn.Parameter(torch.ones(()))
        for seed, how in enumerate(backwards):
            if how == "plain":
                factor.square().backward()
            else:
                run.engine.forward_backward(
                    model, *run.batch(seed), lambda output, y: mse(output * factor, y)
                )
        run.engine.step(torch.optim.SGD([factor], 0.1))
        return factor.detach()

    on("pipeline").assert_parity(script, 2e-3, replicas=1, schedule=schedule, **FP16)


def test_an_input_that_a_checkpoint_keeps_does_not_unscale_a_weight_twice(on):
    def script(run):
        model, _ = run.prepared()
        kept = []
        squares = checkpoint(
            lambda x: kept.append(x) or x.square(), model.head.bias.view(1, -1), use_reentrant=True
        )
        run.engine.backward(squares.mean())
        return model.head.bias.grad, kept[-1].grad

    on("single", 1).assert_parity(script, 2e-3, **FP16)


@pytest.mark.parametrize("name", ["single", "fsdp"])
def test_inputs_and_a_graph_that_is_cut_in_two_get_true_gradients(on, name):
    def script(run):
        model, optimizer = run.prepared()
        x, y = run.batch(0)
        with run.engine.autocast():
            output = model(x.requires_grad_())
        cut = output.detach().float().requires_grad_()
        run.engine.backward((cut - y).square().mean())
        run.engine.backward((output * cut.grad).sum())
        run.step(optimizer)
        return cut.grad, x.grad, run.weights(model)

    on(name, 1).assert_parity(script, 2e-3, **FP16)


def test_a_parameter_that_the_engine_first_meets_at_its_step_loses_the_scale_too(cluster):
    def script(run):
        model, _ = run.prepared()
        factor = nn.Parameter(torch.ones(()))
        optimizer = torch.optim.SGD([factor], 0.1)
        for seed in range(2):
            run.backward(model, seed, factor)
            run.step(optimizer)
        return factor.detach()

    cluster.assert_parity(script, 2e-3, **FP16)


def mask_by_size(parameter):
    parameter.grad.clamp_(-0.05, 0.05)


@pytest.mark.parametrize("name", ["ddp", "sharded_ddp", "fsdp"])
def test_a_hook_after_accumulation_sees_the_true_gradient(on, name):
    def script(run):
        model, optimizer = run.prepared()
        model.head.weight.register_post_accumulate_grad_hook(mask_by_size)
        return run.train(model, optimizer)

    on(name).assert_parity(script, 2e-3, **FP16)
    assert_close(on_rank(script, "single", FP16), reference(script, 1), 2e-3)


def test_zeroing_and_dividing_by_a_count_need_no_unscaling(cluster):
    def script(run):
        model, optimizer = run.prepared()
        run.backward(model, 0)
        optimizer.zero_grad(set_to_none=False)
        for seed in range(3):
            run.backward(model, seed)
        model.stem.bias.grad = None
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.grad /= 3
        run.step(optimizer)
        return run.weights(model)

    cluster.assert_parity(script, 2e-3, **FP16)


def test_torchs_scaler_alone_is_left_to_itself(on):
    def script(run):
        model, optimizer = run.prepared()
        scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
        for seed in range(2):
            scaler.scale(run.loss(model, seed)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return run.weights(model)

    assert_close(on("ddp").run(script, **FP16)[0], reference(script, 2), 2e-3)
