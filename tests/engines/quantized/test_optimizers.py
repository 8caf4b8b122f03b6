"""Optimizers with quantized state end where they do in one process, and resume on other ranks."""

import contextlib

import pytest
import torch
from torch import nn

from shardwise import ShardwiseError
from tests.engines.pretrained.models import engine_of

bnb = pytest.importorskip("bitsandbytes")
pytest.importorskip("torchao")


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(70, 64), nn.Linear(64, 67), nn.Linear(67, 256), nn.Linear(256, 17))


@contextlib.contextmanager
def libraries():
    """torchao would compile its step for each shape. bitsandbytes' settings would outlive the test."""
    with torch.compiler.set_stance("force_eager"):
        try:
            yield bnb.optim.GlobalOptimManager.get_instance()
        finally:
            bnb.optim.GlobalOptimManager.get_instance().initialize()


def optimizer_of(kind, model):
    import torchao.optim

    library, name = kind.split(".")
    return getattr({"bnb": bnb.optim, "torchao": torchao.optim}[library], name)(model.parameters(), lr=0.01)


def set_apart(manager, model):
    """In each of the three ways: by module, by the parameter's position, and by its id."""
    manager.register_module_override(model[0], "weight", {"optim_bits": 32})
    manager.override_config(model[2].weight, "lr", 0.03)
    manager.register_parameters(model.parameters())
    manager.pid2config.clear()
    manager.override_config(model[3].weight, "weight_decay", 0.5)


def train(model, optimizer, engine=None, steps=range(3)):
    """Every rank has the same gradients, which two ranks average exactly: a last bit could change a code."""
    for step in steps:
        with engine.autocast() if engine else contextlib.nullcontext():
            loss = model(torch.arange(70).roll(step)[:50]).square().mean()
        engine.backward(loss) if engine else loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def plain(kind):
    with libraries() as manager:
        set_apart(manager, model := network())
        train(model, optimizer := optimizer_of(kind, model))
    return model.state_dict(), optimizer


def assert_close(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *(
            (name, kind)
            for name in ("ddp", "oss", "sharded_ddp", "fsdp")
            for kind in ("bnb.AdamW8bit", "torchao.AdamW8bit")
        ),
        *(
            ("fsdp", kind)
            for kind in ("bnb.PagedAdamW8bit", "bnb.Lion8bit", "bnb.AdEMAMix8bit", "torchao.AdamW4bit")
        ),
        *(("oss", kind) for kind in ("bnb.PagedAdamW32bit", "bnb.RMSprop8bit", "torchao.AdamWFp8")),
    ],
)
@pytest.mark.filterwarnings("ignore:Paged optimizers")
def test_it_keeps_blocks_and_settings_and_resumes_on_other_ranks(ranks, tmp_path, name, kind):
    def job(steps):
        with libraries() as manager, engine_of(name) as engine:
            set_apart(manager, model := network())
            model, optimizer = engine.prepare(model, optimizer_of(kind, model))
            engine.load(tmp_path, model=model, optimizer=optimizer, missing_ok=True)
            train(model, optimizer, engine, steps)
            engine.save(tmp_path / str(steps), model=model, optimizer=optimizer)
            return engine.full_state_dict(model)

    ranks(2).run(job, [0, 1])
    ranks(3).run(job, [])
    assert_close(ranks(2).run(job, [2])[0], plain(kind)[0])


@pytest.mark.parametrize("name", ["oss", "fsdp"])
@pytest.mark.parametrize("kind", ["bnb.AdamW8bit", "torchao.AdamW8bit"])
def test_whole_state_goes_into_the_shards_and_comes_back(ranks, name, kind):
    def job():
        with libraries() as manager, engine_of(name) as engine:
            set_apart(manager, model := network())
            engine.prepare(model)
            _, optimizer = engine.prepare(model, optimizer_of(kind, model))
            train(model, optimizer, engine, [0])
            with pytest.raises(ShardwiseError, match="only the shard"):
                optimizer.load_state_dict(engine.all_gather_object(optimizer.state_dict())[1 - engine.rank])
            held = len(optimizer.state)
            optimizer.load_state_dict(engine.broadcast(engine.full_optimizer_state_dict(optimizer)))
            assert len(optimizer.state) == held < 7
            assert all(optimizer.state[parameter]["step"] == 1 for parameter in model.parameters())
            train(model, optimizer, engine, [1])
            engine.release(model)
            train(model, optimizer, steps=[2])
            return model.state_dict()

    for state in ranks(2).run(job):
        assert_close(state, plain(kind)[0])


@pytest.mark.parametrize("name", ["ddp", "sharded_ddp", "fsdp"])
def test_settings_reach_master_weights(ranks, name):
    def job():
        with libraries() as manager, engine_of(name, precision="bf16", master_weights=True) as engine:
            set_apart(manager, model := network())
            model, optimizer = engine.prepare(model, optimizer_of("bnb.AdamW8bit", model))
            train(model, optimizer, engine, [0])
            return engine.full_optimizer_state_dict(optimizer)

    dtypes = [entry["state1"].dtype for entry in ranks(2).run(job)[0]["state"].values()]
    assert dtypes == [entry["state1"].dtype for entry in plain("bnb.AdamW8bit")[1].state.values()]
    assert dtypes[:2] == [torch.float32, torch.uint8]
