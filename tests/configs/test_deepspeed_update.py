"""A DeepSpeed file's clipping, overflow check, optimizer and schedule are followed, or their contradiction refused."""

import copy
import json
import math

import pytest
import torch
from torch import nn

import shardwise
from shardwise.cli import main
from shardwise.cli.output import Output
from shardwise.cli.recipe import read_recipe
from shardwise.engines.training.prescription import scheduled_rate
from tests.cli.reference import TASK

ZERO = {"zero_optimization": {"stage": 2}}
WARMUP = {
    "type": "WarmupLR",
    "params": {"warmup_max_lr": "1e-1", "warmup_num_steps": 2, "warmup_type": "linear"},
}


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def trained(file, *, clip=None, rates=None, scales=(50, 50, 50, 50, 50), checkpoint=None):
    """With `file` under an engine, and otherwise in plain PyTorch."""
    torch.manual_seed(0)
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    optimizer = sgd(model)
    if file is None:
        for step, scale in enumerate(scales):
            optimizer.param_groups[0]["lr"] = rates[step] if rates else 0.1
            (model(x).square().mean() * scale).backward()
            nn.utils.clip_grad_norm_(model.parameters(), clip or math.inf)
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()
    with shardwise.from_config(ZERO | file) as engine:
        engine.prepare(model, optimizer)
        if checkpoint:
            engine.load(checkpoint, model=model, optimizer=optimizer, missing_ok=True)
        for scale in scales:
            with engine.autocast():
                loss = model(x).float().square().mean()
            engine.backward(loss * (scale if math.isfinite(scale) or engine.rank else 1))
            if clip:
                engine.clip_grad_norm(optimizer, clip)
            assert engine.step(optimizer) == math.isfinite(scale)
            optimizer.zero_grad()
        if checkpoint:
            engine.save(checkpoint, model=model, optimizer=optimizer)
        return copy.deepcopy(engine.full_state_dict(model))


@pytest.mark.parametrize(
    ("given", "own", "expected"),
    [
        (None, None, 1.0),
        (None, 3.0, 3.0),
        (0.5, None, 0.5),
        (0.5, 0.5, 0.5),
        (0.5, math.inf, 0.5),
        (0, None, None),
        ("auto", None, None),
    ],
)
def test_clipping(ranks, given, own, expected):
    file = {} if given is None else {"gradient_clipping": given}
    scales = (5, 5, 5)
    torch.testing.assert_close(
        ranks(2).run(trained, file, clip=own, scales=scales)[0], trained(None, clip=expected, scales=scales)
    )


def test_bf16_step_that_overflows_on_one_rank_is_skipped_by_all(ranks):
    file = {"bf16": {"enabled": True}, "scheduler": WARMUP}
    found = ranks(2).run(trained, file, scales=(1, 1, math.inf, 1, 1))[0]
    torch.testing.assert_close(found, ranks(2).run(trained, file, scales=(1, 1, 1, 1))[0], atol=0, rtol=0)


def test_schedule_is_followed_across_a_checkpoint(ranks, tmp_path):
    ranks(2).run(trained, {"scheduler": WARMUP}, scales=(50, 50), checkpoint=tmp_path / "last")
    found = ranks(3).run(trained, {"scheduler": WARMUP}, scales=(50, 50, 50), checkpoint=tmp_path / "last")[0]
    torch.testing.assert_close(found, trained(None, clip=1.0, rates=[0, 0, 0.05, 0.1, 0.1]))


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ({"type": "WarmupLR", "warmup_num_steps": 4}, [0, 0, 1, math.log2(3), 2, 2, 2]),
        (
            {"type": "WarmupDecayLR", "warmup_num_steps": 2, "total_num_steps": 4},
            [0, 0, 1e-3, 1e-3, 5e-4, 0, 0],
        ),
        (
            {"type": "WarmupCosineLR", "warmup_num_steps": 2, "total_num_steps": 4, "warmup_min_ratio": 0.25},
            [0, 0.5, 2, 1.0001, 2e-4, 2e-4, 2e-4],
        ),
    ],
)
def test_rates_are_deepspeeds(schedule, rates):
    assert [scheduled_rate(schedule, 2.0, step) for step in range(7)] == pytest.approx(rates)


@pytest.mark.parametrize(
    ("block", "build", "arguments", "complaint"),
    [
        ({"type": "Adam", "params": {"weight_decay": 0.1}}, torch.optim.AdamW, {"weight_decay": 0.1}, None),
        (
            {"type": "AdamW", "params": {"lr": "1e-4", "betas": "auto"}},
            torch.optim.Adam,
            {"lr": 1e-4, "betas": (0.5, 0.5)},
            None,
        ),
        (
            {"type": "Adam", "params": {"weight_decay": 0.1}},
            torch.optim.Adam,
            {"weight_decay": 0.1},
            "asks for AdamW",
        ),
        (
            {"type": "Adam", "params": {"weight_decay": 0.1, "adam_w_mode": False}},
            torch.optim.AdamW,
            {"weight_decay": 0.1},
            "asks for Adam,",
        ),
        ({"type": "AdamW"}, torch.optim.AdamW, {}, "weight_decay=0.0, and the program has weight_decay=0.01"),
        ({"type": "SGD", "params": {"lr": 0.5}}, torch.optim.SGD, {"lr": 0.1}, "lr=0.5"),
        ({"type": "Lamb"}, torch.optim.SGD, {}, "asks for Lamb"),
    ],
)
def test_optimizer_must_be_the_files(block, build, arguments, complaint):
    model = nn.Linear(2, 2)
    with shardwise.from_config(ZERO | {"optimizer": block}) as engine:
        if complaint is None:
            assert engine.prepare(model, build(model.parameters(), **arguments))[0] is model
            return
        with pytest.raises(shardwise.ConfigError, match=complaint):
            engine.prepare(model, build(model.parameters(), **arguments))
    with shardwise.from_config(ZERO | {"optimizer": block}, "engine.optimizer=null") as engine:
        engine.prepare(model, build(model.parameters(), **arguments))


def test_another_norm_or_a_second_schedule_is_refused():
    with pytest.raises(shardwise.ConfigError, match=r"gradient_clipping.*0\.5.*2\.0"):
        trained({"gradient_clipping": 0.5}, clip=2.0)
    with shardwise.from_config(ZERO | {"scheduler": WARMUP}) as engine:
        model, optimizer = engine.prepare(model := nn.Linear(2, 2), sgd(model))
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
        engine.backward(model(torch.ones(2)).sum())
        with pytest.raises(shardwise.ConfigError, match="a schedule of its own"):
            engine.step(optimizer)


@pytest.mark.filterwarnings("ignore")
def test_train_takes_from_the_file_what_its_config_lacks(tmp_path):
    schedule = {"warmup_max_lr": "auto", "warmup_num_steps": 2, "total_num_steps": "auto"}
    file = {
        "optimizer": {"type": "Adam", "params": {"lr": "6e-2"}},
        "scheduler": {"type": "WarmupDecayLR", "params": schedule},
    }
    (path := tmp_path / "ds.json").write_text(json.dumps(ZERO | file))
    lacking = ["optimizer=null", "clip_norm=null", "sample.name=${rate}"]
    with pytest.raises(shardwise.ConfigError, match="scheduler=null or"):
        read_recipe([TASK, path], lacking)
    recipe = read_recipe([TASK, path], [*lacking, "scheduler=null"])
    assert (recipe.clip_norm, recipe.optimizer["_target_"], recipe.optimizer["weight_decay"]) == (
        1,
        "torch.optim.AdamW",
        0,
    )
    assert (
        main(
            ["train", TASK, str(path), *lacking, "scheduler=null", "devices=1", f"output={tmp_path / 'run'}"]
        )
        == 0
    )
    assert [row["lr"] for row in Output(tmp_path / "run").rows()] == pytest.approx(
        [0, 0, 0.06, 0.06, 0.05, 0.04, 0.03, 0.02]
    )


def test_quoted_numbers_reach_an_optimizer_as_numbers():
    quoted = {"_target_": "torch.optim.AdamW", "lr": "1e-4", "betas": ["0.9", "0.95"], "eps": "1e-8"}
    recipe = read_recipe(["gpt", {"optimizer": quoted, "sample": {"prompt": "007"}}])
    assert [recipe.optimizer[key] for key in ("lr", "betas", "eps")] == [1e-4, [0.9, 0.95], 1e-8]
    assert recipe.sample["prompt"] == "007"
