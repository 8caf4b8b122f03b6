"""bf16 as under a stock Trainer, and fp16 and master weights as in a plain loop."""

import copy

import pytest
import torch

from tests.engines.pretrained.models import assert_same_state, auto_class, build
from tests.plugins.transformers.tuning import assert_same, collate, make, outcome, rows, tune

PLAIN = {
    "train_sampling_strategy": "sequential",
    "gradient_accumulation_steps": 1,
    "warmup_steps": 0,
    "weight_decay": 0.0,
    "max_steps": 4,
}


def distance(first, second):
    return max((first[key].float() - second[key].float()).abs().max() for key in first)


def test_bf16_is_the_stock_trainers_autocast(ranks, tmp_path):
    expected, in_fp32 = tune(None, tmp_path, args={"bf16": True}), tune(None, tmp_path)
    assert distance(expected[0], in_fp32[0]) > 1e-4
    assert_same(tune("single", tmp_path, args={"bf16": True}), expected)
    assert_same(ranks(2).run(tune, "fsdp", tmp_path, args={"bf16": True})[0], expected, 3e-3)


def plain_loop(model, step, learning_rate=0.1):
    """`step` takes a batch and the optimizer, and says whether it stepped."""
    optimizer = torch.optim.SGD(model.parameters(), learning_rate, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda taken: 1 - taken / 4)
    for batch in torch.utils.data.DataLoader(rows(19), 6, collate_fn=collate):
        if step(batch, optimizer):
            scheduler.step()
        optimizer.zero_grad()
    return model.state_dict(), scheduler.last_epoch


@pytest.mark.parametrize("name", ["sharded_ddp", "fsdp"])
def test_fp16_skips_and_scales_as_a_plain_loop_does(ranks, tmp_path, name):
    scale = {"init_scale": 2.0**42, "backoff_factor": 2.0**-16}
    model, scaler = build("llama"), torch.amp.GradScaler("cpu", **scale)

    def step(batch, optimizer):
        before = scaler.get_scale()
        with torch.autocast("cpu", torch.float16):
            loss = model(**batch).loss
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.5)
        scaler.step(optimizer)
        scaler.update()
        return scaler.get_scale() == before

    def job(resume=None):
        args = PLAIN | {"fp16": True, "save_strategy": "steps", "save_steps": 1}
        trainer = make({"name": name, "scaler": scale}, tmp_path, args=args)
        trainer.train(resume_from_checkpoint=resume)
        return trainer.lr_scheduler.last_epoch, trainer.engine.loss_scale, outcome(trainer)[0]

    expected, steps = plain_loop(model, step)
    *counters, weights = ranks(2).run(job)[0]
    assert counters == [steps, scaler.get_scale()] == [2, 1024]
    assert_same_state(weights, expected, 2e-4)
    assert_same_state(ranks(2).run(job, tmp_path / "checkpoint-1")[0][2], weights)


@pytest.mark.parametrize(("first", "second"), [("sharded_ddp", "fsdp"), ("fsdp", "ddp")])
def test_master_weights_keep_updates_far_below_bf16_also_across_a_checkpoint(ranks, tmp_path, first, second):
    narrow = build("llama").bfloat16()
    masters, start = copy.deepcopy(narrow).float(), copy.deepcopy(narrow.state_dict())

    def step(batch, optimizer):
        narrow.load_state_dict(masters.state_dict())
        narrow.zero_grad()
        narrow(**batch).loss.backward()
        for master, weight in zip(masters.parameters(), narrow.parameters(), strict=True):
            master.grad = weight.grad.float()
        torch.nn.utils.clip_grad_norm_(masters.parameters(), 1.5)
        optimizer.step()
        return True

    def job(name, resume=None):
        return tune(
            {"name": name, "master_weights": True},
            tmp_path,
            lambda: build("llama").bfloat16(),
            args=PLAIN | {"bf16": True, "save_strategy": "steps", "save_steps": 2},
            optimizer_cls_and_kwargs=(torch.optim.SGD, {"lr": 1e-4, "momentum": 0.9}),
            resume=resume,
        )[0]

    expected = plain_loop(masters, step, 1e-4)[0]
    tolerance = float(distance(expected, start)) / 30
    assert_same_state(ranks(2).run(job, first)[0], expected, tolerance)
    weights = ranks(3).run(job, second, tmp_path / "checkpoint-2")[0]
    assert_same_state(weights, expected, tolerance)
    assert_same_state(auto_class("llama").from_pretrained(tmp_path / "checkpoint-4").state_dict(), weights)
