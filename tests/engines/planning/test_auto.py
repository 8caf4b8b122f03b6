"""`auto` becomes the engine with the least traffic that fits, on all ranks alike, and says why."""

import logging.handlers

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import shardwise
from shardwise.engines.planning.auto import _device_share, _host_memory
from tests.cli.reference import TASK, assert_ends_as, train_plainly
from tests.cli.test_train import train
from tests.engines.conformance.harness import Cluster, Net, mse, sgd


def deep():
    return nn.Sequential(nn.Linear(7, 32), *(nn.Linear(32, 32) for _ in range(30)), nn.Linear(32, 5))


def budget_for(name, optimizer=sgd, **options):
    """Options under which `name` just fits."""
    model = deep()
    planned = shardwise.plan(
        model, optimizer(model.parameters()), world_size=2, device="cpu", bucket_mb=0.002, **options
    )
    return {"memory": planned[name].peak_bytes + 5000, "activation_memory": 5000}


@pytest.fixture
def cluster(ranks):
    return Cluster(ranks(2), "auto", {})


def logged(function, *arguments):
    handler = logging.handlers.BufferingHandler(10)
    logging.getLogger("shardwise").addHandler(handler)
    try:
        function(*arguments)
    finally:
        logging.getLogger("shardwise").removeHandler(handler)
    return [record.getMessage() for record in handler.buffer]


def choice_and_log(run, optimizer=sgd):
    messages = logged(run.prepared, deep(), optimizer)
    return run.engine.parallelism.name, messages


@pytest.mark.parametrize("name", ["ddp", "oss", "sharded_ddp", "fsdp"])
def test_it_takes_the_first_engine_that_fits_and_trains_as_one_process(cluster, name):
    (chosen, (message,)), other = cluster.run(choice_and_log, **budget_for(name))
    assert (chosen, other) == (name, (name, []))
    assert f"chose '{name}', which sends least" in message
    assert all(f" {one} needs " in message for one in ("ddp", "oss", "sharded_ddp", "fsdp"))
    cluster.assert_parity(lambda run: run.train(*run.prepared(deep())), **budget_for(name))


def test_by_default_ranks_divide_the_memory_of_the_device_that_they_share(cluster):
    assert cluster.run(lambda run: _device_share(run.engine.parallelism.world)) == [_host_memory() // 2] * 2
    assert [name for name, _ in cluster.run(choice_and_log)] == ["ddp"] * 2


def test_alone_it_is_single():
    with shardwise.create_engine("auto") as engine:
        engine.prepare(Net())
        assert (engine.name, engine.parallelism.name) == ("auto", "single")


def test_without_room_for_activations_it_takes_the_smallest_and_says_so(cluster):
    (name, (message,)), _ = cluster.run(choice_and_log, memory=budget_for("fsdp")["memory"])
    assert name == "fsdp"
    assert "Activations may not fit" in message


def test_it_never_takes_an_engine_that_would_refuse_the_optimizer(cluster):
    options = {"memory": "1GB", "activation_memory": "1GB"}
    (name, (message,)), _ = cluster.run(lambda run: choice_and_log(run, torch.optim.LBFGS), **options)
    assert name == "ddp"
    assert "not fsdp, as LBFGS needs whole gradients" in message


def test_a_check_or_a_refused_prepare_chooses_nothing():
    model = Net()
    with shardwise.create_engine("auto", precision="fp16") as engine:
        engine.parallelism.check(model, [], [sgd(model.parameters())])
        with pytest.raises(shardwise.ShardwiseError, match="LBFGS"):
            engine.prepare(model, torch.optim.LBFGS(model.parameters()))
        assert engine.parallelism.name == "auto"


def test_it_counts_and_keeps_master_weights(cluster):
    def script(run):
        model, _ = run.prepared(deep())
        return run.engine.parallelism.name, model[1].weight.dtype

    narrow = {"precision": "bf16", "master_weights": True}
    chosen = cluster.run(script, **narrow, **budget_for("oss", **narrow))
    assert chosen == [("oss", torch.bfloat16)] * 2


def test_if_nothing_fits_all_ranks_refuse_with_the_figures(cluster):
    first, second = cluster.errors(lambda run: run.prepared(deep()), shardwise.ShardwiseError, memory="10kB")
    assert first == second
    assert "No engine fits into 10 kB a rank" in first


@pytest.mark.parametrize("name", ["sharded_ddp", "fsdp"])
def test_a_loader_and_a_scheduler_prepared_before_the_choice_follow_it(cluster, name):
    def script(run):
        model, gain = deep(), nn.Parameter(torch.ones(5))
        optimizer = sgd([*model.parameters(), gain])
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        data = TensorDataset(torch.linspace(-1, 1, 112).view(16, 7), torch.linspace(2, 0, 80).view(16, 5))
        loader = DataLoader(data, 4 * len(run.ranks))
        if not run.is_reference:
            loader = run.engine.prepare_loader(loader)
            run.engine.prepare_scheduler(scheduler)
        run.engine.prepare(model, optimizer)
        assert run.is_reference or run.engine.parallelism.name == name
        for x, y in loader:
            run.engine.backward(mse(model(x) * gain, y))
            run.step(optimizer)
            scheduler.step()
        return run.weights(model), gain.detach()

    cluster.assert_parity(script, **budget_for(name))


@pytest.mark.parametrize("host", ["plain", "lightning", "catalyst"])
def test_every_host_takes_it_from_yaml(ranks, tmp_path, host):
    (tmp_path / "auto.yaml").write_text("engine: {name: auto, memory: 1MB, activation_memory: 1MB}")
    (message,), _ = ranks(2).run(
        logged, train, TASK, str(tmp_path / "auto.yaml"), f"host={host}", f"output={tmp_path / 'run'}"
    )
    assert "chose 'fsdp'" in message
    assert_ends_as(tmp_path / "run", train_plainly())


@pytest.mark.parametrize("memory", ["plenty", 24, 0, "-1GB"])
def test_a_budget_that_is_no_amount_is_refused_at_once(memory):
    with pytest.raises(shardwise.ConfigError, match="'memory'"):
        shardwise.create_engine("auto", memory=memory)


def language_steps(architecture):
    def script(run):
        from tests.engines.pretrained.models import VOCABULARY, build

        model, optimizer = run.prepared(build(architecture))
        for seed in range(2):
            ids = (run.rows(seed, 12) * 9).long() % VOCABULARY
            run.engine.backward(model(input_ids=ids, labels=ids, use_cache=False).loss)
            run.step(optimizer)
        return run.weights(model)

    return script


def test_it_spreads_the_experts_of_a_mixture_whose_weights_do_not_fit(cluster):
    from tests.engines.pretrained.models import build

    model = build("mixtral")
    planned = shardwise.plan(model, sgd(model.parameters()), world_size=2, device="cpu", bucket_mb=0.002)
    budget = {"memory": planned["sharded_ddp"].peak_bytes - 1, "activation_memory": 0}
    (message,), _ = cluster.run(lambda run: logged(run.prepared, build("mixtral")), **budget)
    assert "with expert_parallel.size=2" in message
    cluster.assert_parity(language_steps("mixtral"), **budget)


def test_it_chooses_around_the_slices_that_it_is_told_to_cut(cluster):
    cluster.assert_parity(language_steps("llama"), replicas=1, context_parallel={"size": 2})
