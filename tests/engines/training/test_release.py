"""`release` undoes everything that `prepare` changes, as engines/training/prepared.py lists it."""

import pickle

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.engines.conformance.harness import Block, mse, sgd

EVERYTHING = {
    "precision": "fp16",
    "scaler": {"init_scale": 8.0},
    "master_weights": True,
    "activation_checkpointing": True,
    "sync_bn": True,
}


def outline(value):
    """An object's class and attributes, with the lengths of its tables of hooks."""
    return type(value), {
        name: len(one) if "hooks" in name and isinstance(one, dict) else None
        for name, one in vars(value).items()
        if not name.startswith("_dynamo")
    }


def outlines(model, optimizer, scheduler):
    tensors = [
        (
            outline(p),
            p.dtype,
            p.device,
            len(p._backward_hooks or {}),
            len(p._post_accumulate_grad_hooks or {}),
        )
        for p in model.parameters()
    ]
    return (
        list(map(outline, [*model.modules(), optimizer, scheduler])),
        tensors,
        [set(g) for g in optimizer.param_groups],
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ddp", EVERYTHING | {"compile": "eager"}),
        ("sharded_ddp", EVERYTHING | {"overlap_all_gather": True}),
        ("fsdp", EVERYTHING),
        ("pipeline", EVERYTHING | {"sync_bn": False}),
    ],
)
def test_release_leaves_nothing_of_ours(on, name, options):
    def script(run):
        engine = run.engine
        model = nn.Sequential(nn.Linear(7, 13), Block(), Block(), nn.BatchNorm1d(13), nn.Linear(13, 5))
        optimizer = sgd(model.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        optimizer.step()
        before = outlines(model, optimizer, scheduler)
        engine.prepare(model, optimizer)
        engine.prepare_scheduler(scheduler)
        for x in engine.prepare_loader(DataLoader(torch.arange(112.0).view(16, 7).sin(), batch_size=8)):
            engine.forward_backward(model, x, x[:, :5], mse)
            run.step(optimizer)
        engine.release(model)
        assert outlines(model, optimizer, scheduler) == before
        assert b"shardwise.engines" not in pickle.dumps(model)
        assert all(
            ours is its
            for ours, its in zip(model.parameters(), optimizer.param_groups[0]["params"], strict=True)
        )
        return all(p.untyped_storage().nbytes() == p.nbytes for p in model.parameters())

    assert all(on(name).run(script, **options))


def test_a_model_whose_head_was_replaced_can_be_released(on):
    def script(run):
        model, optimizer = run.prepared()
        run.train(model, optimizer, [0])
        torch.manual_seed(1)
        model.head = nn.Linear(13, 5)
        if not run.is_reference:
            run.engine.release(model)
        return run.train(*run.prepared(model), [1])

    on("oss").assert_parity(script)


@pytest.mark.parametrize("replaced", ["module", "parameter"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ddp", {}),
        ("sharded_ddp", {}),
        ("sharded_ddp", {"cpu_offload": True}),
        ("fsdp", {"wrap": ["Linear"]}),
        ("fsdp", {}),
        ("pipeline", {}),
    ],
    ids=str,
)
def test_what_a_model_has_lost_is_released_with_it(on, name, options, replaced):
    def script(run):
        engine = run.engine
        model = nn.Sequential(nn.Linear(7, 13), Block(), Block(), nn.Linear(13, 5))
        head, weight = model[3], model[3].weight
        before, values = outline(head), weight.detach().clone()
        engine.prepare(model, sgd(model.parameters()))
        if replaced == "module":
            model[3] = nn.Linear(13, 5)
        else:
            head.weight = nn.Parameter(torch.zeros(5, 13))
        engine.release(model)
        assert list(map(type, model)) == [nn.Linear, Block, Block, nn.Linear]
        assert outline(head) == before
        if engine.rank == 0:  # it needs no other rank any longer
            torch.testing.assert_close(weight + 0, values, rtol=0, atol=0)
        model, optimizer = engine.prepare(model, sgd(model.parameters()))
        engine.forward_backward(model, torch.ones(4, 7), torch.ones(4, 5), mse)
        run.step(optimizer)
        return list(engine.full_state_dict(model) or ()), list(model.state_dict())

    (saved, keys), _ = on(name).run(script, precision="bf16", master_weights=True, **options)
    assert saved == keys
