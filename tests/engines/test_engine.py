"""Making an engine, its options, and engines in a process of their own."""

import gc
import os
import pathlib
import pickle
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise
from tests.engines.conformance.harness import (
    ENGINES,
    Cluster,
    Net,
    assert_close,
    mse,
    on_rank,
    reference,
    sgd,
)
from tests.engines.conformance.test_loops import accumulating


@pytest.mark.parametrize(
    ("alias", "name"),
    {
        "zero1": "oss",
        "zero": "oss",
        "zero2": "sharded_ddp",
        "DDP-Sharded": "sharded_ddp",
        "zero3": "fsdp",
        "pipe": "pipeline",
    }.items(),
)
def test_an_alias_gives_the_canonical_engine(alias, name):
    assert shardwise.create_engine(alias).name == name


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("fdsp", {}, "Did you mean 'fsdp'?"),
        ("ddp", {"precison": "bf16"}, "Did you mean 'precision'?"),
        ("ddp", {"precision": "bf61"}, "Did you mean 'bf16'?"),
        ("ddp", {"shard_size": 2}, "belongs to engine 'fsdp'"),
        ("oss", {"chunks": 4}, "belongs to engine 'pipeline'"),
        ("ddp", {"scaler": {"initscale": 2}}, "Did you mean 'init_scale'?"),
        ("ddp", {"scaler": {"backoff_factor": 2}}, "below 1"),
        ("ddp", {"timeout": 0}, "above 0"),
        ("ddp", {"timeout": float("nan")}, "above 0"),
        ("ddp", {"sync_bn": "yes"}, "true or false"),
        ("ddp", {"device": "gpu"}, "Unknown device"),
        ("fsdp", {"min_num_params": 1.5}, "a whole number"),
        ("fsdp", {"wrap": ["Block"], "min_num_params": 1e7}, "Give only one"),
        ("fsdp", {"param_dtype": "bf16"}, "needs precision='bf16'"),
    ],
)
def test_a_wrong_option_is_named_with_its_remedy(name, options, words):
    with pytest.raises(shardwise.ConfigError) as caught:
        shardwise.create_engine(name, **options)
    assert words in str(caught.value)


def test_the_interface_of_a_parallelism_stays_small():
    members = [name for name in dir(shardwise.engines.Parallelism) if not name.startswith("_")]
    assert len(members) <= 25, members


@pytest.mark.parametrize("name", ["single", *ENGINES])
def test_every_engine_runs_in_one_process_without_a_group(name):
    script = accumulating([True, False], clip=0.1)
    assert_close(on_rank(script, name, {}), reference(script, 1))
    assert not dist.is_initialized()


@pytest.mark.parametrize(("name", "options"), [("pipeline", {}), ("fsdp", {"cpu_offload": True})])
def test_a_group_that_an_engine_made_ends_with_it(name, options):
    def script(run):
        model, optimizer = run.prepared()
        run.engine.forward_backward(model, *run.batch(0), mse)
        run.step(optimizer)
        return run.weights(model)

    assert_close(on_rank(script, name, options), reference(script, 1))
    assert not dist.is_initialized()


def test_an_adopted_group_outlives_the_engine_which_can_be_pickled_before(ranks):
    engine = shardwise.create_engine("sharded_ddp", precision="fp16", scaler={"init_scale": 8})
    assert engine.world_size == 1

    def script(pickled):
        with pickle.loads(pickled) as copy:
            copy.prepare(Net())
            with pytest.raises(shardwise.ShardwiseError, match="cannot be pickled"):
                pickle.dumps(copy)
            facts = copy.rank, copy.world_size, copy.loss_scale
        dist.barrier()
        return facts

    assert ranks(2).run(script, pickle.dumps(engine)) == [(0, 2, 8), (1, 2, 8)]


def test_single_refuses_several_ranks(ranks):
    assert all(
        "Use engine 'ddp'" in text for text in Cluster(ranks(2), "single", {}).errors(lambda run: None)
    )


def test_ranks_that_choose_different_engines_are_told_at_prepare(ranks):
    def script():
        with (
            pytest.raises(shardwise.ShardwiseError) as caught,
            shardwise.create_engine(ENGINES[2 + dist.get_rank()]) as engine,
        ):
            engine.prepare(Net())
        return str(caught.value)

    assert all(
        "rank 0 has engine 'sharded_ddp', and rank 1 has engine 'fsdp'" in text
        for text in ranks(2).run(script)
    )


def aliased():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = nn.Parameter(model[0].weight.data.t())
    return model


def twice(engine):
    model, other = Net(), shardwise.create_engine("ddp")
    engine.prepare(other.prepare(model))


def cast_later(engine):
    model = Net()
    model, optimizer = engine.prepare(model, sgd(model.parameters()))
    engine.backward(model(torch.ones(1, 7)).sum())
    model.head.weight.data = torch.zeros(6, 13)
    engine.step(optimizer)


def split_first(engine):
    model = Net()
    engine.prepare(model, sgd(model.parameters()))
    engine.prepare(model, torch.optim.Adafactor(model.parameters()))


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda engine: engine.prepare(nn.LazyLinear(3)), "is lazy"),
        (lambda engine: engine.prepare(nn.DataParallel(Net())), "Pass the plain model"),
        (lambda engine: engine.prepare(Net(), [1, 2]), "prepare_loader"),
        (lambda engine: engine.prepare(aliased()), "on the same memory"),
        (lambda engine: engine.backward(torch.ones(1, requires_grad=True)), "Call engine.prepare first"),
        (lambda engine: engine.average_weights(Net()), "prepare the model first"),
        (lambda engine: engine.gather_samples(torch.tensor(1.0)), "reduction='none'"),
        (twice, "Another engine"),
        (cast_later, "before prepare"),
        (split_first, "Pass all optimizers at once"),
    ],
)
def test_misuse_is_named(misuse, words):
    with pytest.raises(shardwise.ShardwiseError, match=words):
        misuse(shardwise.create_engine("oss"))


def test_a_loss_that_is_always_nan_ends_in_an_error_not_in_an_untrained_model():
    def script(run):
        model, optimizer = run.prepared()
        for _ in range(60):
            run.backward(model, 0, torch.nan)
            run.step(optimizer)

    with pytest.raises(shardwise.ShardwiseError, match="overflow at every loss scale"):
        on_rank(script, "single", {"precision": "fp16"})


def test_the_scaler_and_torchs_load_each_others_state():
    ours = shardwise.create_engine("single", precision="fp16").scaler
    ours.load_state_dict(torch.amp.GradScaler("cpu", init_scale=4, growth_interval=7).state_dict())
    theirs = torch.amp.GradScaler("cpu")
    theirs.load_state_dict(ours.state_dict())
    assert (theirs.get_scale(), theirs.get_growth_interval()) == (4, 7)


def test_importing_and_using_shardwise_imports_no_host():
    code = "import sys, shardwise; shardwise.from_config({'engine': 'ddp'}); print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "torch" in modules
    assert not {"lightning", "pytorch_lightning", "catalyst", "accelerate"} & set(modules)


def test_a_model_keeps_reducing_after_its_engine_is_forgotten(ranks):
    def script():
        model = shardwise.create_engine("ddp").prepare(nn.Linear(1, 1))
        gc.collect()
        model(torch.tensor([float(dist.get_rank())])).backward()
        return model.weight.grad.item()

    assert ranks(2).run(script) == [0.5, 0.5]


def test_a_closed_engine_refuses_to_train_and_leaves_no_threads(ranks):
    def script():
        before = set(os.listdir("/proc/self/task"))
        with shardwise.create_engine("sharded_ddp") as engine:
            model = engine.prepare(Net())
        with pytest.raises(shardwise.ShardwiseError, match="closed"):
            model(torch.ones(7)).sum().backward()
        new = set(os.listdir("/proc/self/task")) - before
        return [task for task in new if "gloo" in pathlib.Path(f"/proc/self/task/{task}/comm").read_text()]

    assert ranks(2).run(script) == [[], []]
