"""A checkpoint holds the fp32 masters and their optimizer state, and gives them back exactly."""

import pytest
import safetensors.torch
import torch
from torch import nn

from shardwise.engines.checkpoint import export
from tests.engines.checkpoint.training import adam, assert_equal, engine_named, refusal
from tests.engines.conformance.harness import ENGINES, Block, mse

MASTERS = {"precision": "bf16", "master_weights": True}


def build(seed, dtype=torch.bfloat16):
    torch.manual_seed(seed)
    model = nn.Sequential(*(Block() for _ in range(3)))
    model[2].up.weight = model[0].up.weight
    model[1].down.requires_grad_(False)
    model.to(dtype)
    return {"model": model, "optimizer": adam(list(model.parameters()))}


def train(engine, objects, steps):
    for step in steps:
        x = torch.randn(6, 13, generator=torch.Generator().manual_seed(step))
        x = x.chunk(engine.data_world_size)[engine.data_rank].bfloat16()
        engine.forward_backward(objects["model"], x, -x.float(), mse)
        engine.step(objects["optimizer"])
        engine.zero_grad(objects["optimizer"])


def state_of(engine, objects):
    """Whole on rank 0. A frozen weight has no master, and is widened to compare."""
    weights = engine.full_state_dict(objects["model"], dtype=torch.float32)
    return weights, engine.full_optimizer_state_dict(objects["optimizer"]).get("state")


def run(name, options, *, load=None, steps=(), save=None, dtype=torch.bfloat16):
    with engine_named(name, **options) as engine:
        objects = build(seed=load is not None, dtype=dtype)
        engine.prepare(*objects.values())
        if load is not None:
            engine.load(load, **objects)
        train(engine, objects, steps)
        if save is not None:
            engine.save(save, background=True, **objects)
        return state_of(engine, objects)


@pytest.mark.parametrize("name", [*ENGINES, "pipeline"])
def test_masters_resume_bit_for_bit_and_pass_through_any_other_engine(ranks, tmp_path, name):
    first, second, third = (tmp_path / name for name in "abc")
    saved = ranks(2).run(run, name, MASTERS, steps=range(2), save=first)[0]
    assert not torch.equal(saved[0]["0.up.weight"], saved[0]["0.up.weight"].bfloat16().float())
    assert_equal(run("single", {}, load=first, save=second, dtype=torch.float32), saved)
    assert_equal(ranks(3).run(run, name, MASTERS, load=second, save=third)[0], saved)
    resumed = ranks(2).run(run, name, MASTERS, load=third, steps=range(2, 4))[0]
    assert_equal(resumed, ranks(2).run(run, name, MASTERS, steps=range(4))[0])


@pytest.mark.filterwarnings("ignore:.*is trained in bf16")
def test_a_16_bit_run_without_masters_takes_over_and_hands_back(tmp_path):
    plain = {"precision": "bf16"}
    weights, moments = run("single", MASTERS, steps=range(2), save=tmp_path)
    narrow = run("single", plain, load=tmp_path)
    assert_equal(narrow[0], {key: value.bfloat16().float() for key, value in weights.items()})
    assert_equal(narrow[1][0]["exp_avg"], moments[0]["exp_avg"].bfloat16())
    weights, moments = run("single", plain, load=tmp_path, steps=[2], save=tmp_path)
    wide = run("single", MASTERS, load=tmp_path)
    assert_equal(wide[0], weights)
    assert_equal(wide[1][0]["exp_avg"], moments[0]["exp_avg"].float())


def test_a_save_sees_an_edit_of_the_16_bit_weights_and_exports_either_precision(tmp_path):
    with engine_named("single", **MASTERS) as engine:
        objects = build(0)
        engine.prepare(*objects.values())
        train(engine, objects, range(2))
        objects["model"][0].up.weight.data[0] = 3
        engine.save(tmp_path, **objects)
        for dtype in (None, torch.bfloat16):
            export(tmp_path, tmp_path / "out.safetensors", dtype=dtype)
            exported = safetensors.torch.load_file(tmp_path / "out.safetensors")
            assert_equal(exported, dict(engine.full_state_dict(objects["model"], dtype=dtype)))
            assert exported["0.up.weight"].dtype == (dtype or torch.float32)
            assert (exported["0.up.weight"][0] == 3).all()
        assert_equal(exported, dict(objects["model"].state_dict()))


@pytest.mark.parametrize("name", ["sharded_ddp", "fsdp"])
def test_a_16_bit_model_that_is_loaded_before_prepare_keeps_the_masters_or_warns(ranks, tmp_path, name):
    def script():
        with engine_named(name, **MASTERS) as engine:
            objects = build(1)
            assert "nothing named" in refusal(engine.load, tmp_path, other={}, **objects)
            with pytest.warns(UserWarning, match="rounded to 16 bits"):
                engine.load(tmp_path, model=objects["model"])
            assert {parameter.dtype for parameter in objects["model"].parameters()} == {torch.bfloat16}
            engine.load(tmp_path, **objects)
            engine.prepare(*objects.values())
            return state_of(engine, objects)

    saved = run("single", MASTERS, steps=range(2), save=tmp_path)
    assert_equal(ranks(2).run(script)[0], saved)
