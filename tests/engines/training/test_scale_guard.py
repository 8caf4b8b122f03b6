import pytest
import torch
from torch import nn

import shardwise
from tests.engines.conformance.harness import assert_close, reference

FP16 = {"precision": "fp16", "scaler": {"init_scale": 256.0}}

EDITS = {
    "clip": lambda run, model: nn.utils.clip_grad_norm_(model.parameters(), 1.0),
    "clamp": lambda run, model: model.head.weight.grad.data.clamp_(-0.1, 0.1),
    "decay": lambda run, model: model.head.weight.grad.add_(model.head.weight.detach(), alpha=0.1),
    "plain backward": lambda run, model: run.loss(model, 1).backward(),
}


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("ddp", "clip"),
        ("oss", "clamp"),
        ("sharded_ddp", "plain backward"),
        ("fsdp", "decay"),
        ("fsdp", "plain backward"),
    ],
)
def test_an_edit_of_scaled_gradients_is_refused_and_right_once_they_are_unscaled(on, name, edit):
    def script(run, unscale=True):
        model, optimizer = run.prepared()
        with run.engine.no_sync():
            run.backward(model, 0)
        if unscale:
            run.engine.unscale(optimizer)
        EDITS[edit](run, model)
        run.step(optimizer)
        return run.weights(model)

    for text in on(name).errors(lambda run: script(run, False), shardwise.ShardwiseError, **FP16):
        assert "engine.backward" in text if edit == "plain backward" else "engine.unscale" in text
    on(name).assert_parity(script, 2e-3, **FP16)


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
