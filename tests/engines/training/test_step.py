"""The optimizer's contract is torch's."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import shardwise
from tests.engines.conformance.harness import Net, refused, sgd
from tests.engines.training.optimizers import Lamb, OptionalExtragradient, Polyak


def test_step_hooks_see_the_models_parameters_and_whole_tensors(cluster):
    def script(run):
        model, optimizer = run.prepared()
        seen = []

        def before(optimizer, args, kwargs):
            parameters = optimizer.param_groups[0]["params"]
            assert args[0] is optimizer
            assert all(ours is its for ours, its in zip(model.parameters(), parameters, strict=True))
            seen.append(nn.utils.clip_grad_norm_(parameters, 0.1))

        optimizer.register_step_pre_hook(before)
        optimizer.register_step_post_hook(lambda *_: seen.append(model.head.weight.detach().clone()))
        return run.train(model, optimizer, range(2)), seen

    cluster.assert_parity(script)


def test_positional_arguments_pass_and_a_hook_can_change_them(cluster):
    class Boosted(torch.optim.SGD):
        def step(self, closure=None, boost=1.0):
            self.param_groups[0]["lr"] *= boost
            super().step(closure)
            return "done"

    def script(run):
        model, optimizer = run.prepared(optimizer=lambda parameters: Boosted(parameters, 0.05))
        optimizer.register_step_pre_hook(
            lambda _, args, kwargs: ((*args[:2], *(2 * one for one in args[2:])), kwargs)
        )
        run.backward(model, 0)
        assert optimizer.step(None, 1.5) == "done"
        return run.weights(model), optimizer.param_groups[0]["lr"]

    cluster.assert_parity(script)


@pytest.mark.parametrize("name", ["ddp", "oss", "sharded_ddp"])
def test_the_optimizer_calls_its_closure_where_it_likes(on, name):
    def script(run):
        model, optimizer = run.prepared(optimizer=OptionalExtragradient)
        for seed in range(2):
            optimizer.zero_grad()
            run.backward(model, seed)
            optimizer.step(lambda seed=seed: run.backward(model, seed))
        return run.weights(model)

    on(name).assert_parity(script)


def test_the_optimizer_sees_the_loss_of_the_whole_batch(cluster):
    def script(run):
        model, optimizer = run.prepared(optimizer=Polyak)
        loss = run.loss(model, 0)
        assert optimizer.step(lambda: (run.engine.backward(loss), loss)[1]) is loss
        return run.weights(model)

    cluster.assert_parity(script)


def test_an_overflow_in_the_closure_skips_the_step(on):
    def script(run):
        model, optimizer = run.prepared(optimizer=Lamb)
        before = run.weights(model)
        assert not run.engine.step(optimizer, lambda: run.backward(model, 0, 1e30 if run.ranks[0] else 1))
        torch.testing.assert_close(run.weights(model), before, atol=0, rtol=0)
        return run.engine.loss_scale

    assert on("sharded_ddp").run(script, precision="fp16") == [32768.0] * 2


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_hook_after_accumulation_sees_the_reduced_gradient(cluster, when):
    def script(run):
        model = Net()
        if when == "after":
            model, optimizer = run.prepared(model)
        model.head.bias.register_post_accumulate_grad_hook(lambda p: (p.grad.clamp_(-0.05, 0.05), None)[1])
        removed = model.stem.bias.register_post_accumulate_grad_hook(lambda p: (p.grad.zero_(), None)[1])
        if when == "before":
            model, optimizer = run.prepared(model)
        run.train(model, optimizer, [0])
        removed.remove()
        run.loss(model, 1).backward()
        run.step(optimizer)
        return run.weights(model)

    cluster.assert_parity(script)


def own_state(run):
    model, optimizer = run.prepared()
    weights = run.train(model, optimizer, range(2))
    torch.save(copy.deepcopy(optimizer.state_dict()), file := io.BytesIO())
    return weights, file.getvalue()


def resumed(weights, saved):
    model = Net()
    model.load_state_dict(weights)
    optimizer = sgd(model.parameters())
    optimizer.load_state_dict(torch.load(io.BytesIO(saved)))
    return model, optimizer


@pytest.mark.parametrize("name", ["oss", "fsdp"])
def test_one_ranks_state_does_not_load_as_the_whole(on, name):
    def script(run):
        weights, saved = own_state(run)
        model, optimizer = resumed(weights, run.engine.broadcast(saved))
        with refused(shardwise.ShardwiseError, "only the shard of"):
            optimizer.step()
        with refused(shardwise.ShardwiseError, "only the shard of"):
            run.engine.prepare(model, optimizer)
        return weights, saved

    shardwise.create_engine("single")  # from which on `torch.load` reads the state
    with refused(shardwise.ShardwiseError, "engine.full_optimizer_state_dict"):
        resumed(*on(name).run(script)[0])


def test_the_guard_of_plain_optimizers_adds_no_message_to_a_prepared_ones_step(on):
    def script(run):
        resumed(*own_state(run))
        model, optimizer = run.prepared()
        lockstep, before = run.engine.parallelism.world.lockstep, []
        for seed in range(2):
            run.backward(model, seed)
            before.append(lockstep.calls)
            run.step(optimizer)
        return lockstep.calls - before[-1]

    assert set(on("oss").run(script)) == {1}


@pytest.mark.parametrize("name", ["sharded_ddp", "fsdp"])
def test_each_rank_can_load_its_own_state_before_prepare(on, name):
    def script(run):
        return run.train(*run.engine.prepare(*resumed(*own_state(run))), [2])

    on(name).assert_parity(script)


def test_a_prepared_scheduler_keeps_its_class_and_can_be_saved():
    with shardwise.create_engine("single", precision="fp16") as engine:
        model = nn.Linear(2, 2)
        model, optimizer = engine.prepare(model, sgd(model.parameters()))
        warmup = torch.optim.lr_scheduler.LinearLR(optimizer)
        plain_keys = set(warmup.state_dict())
        scheduler = engine.prepare_scheduler(engine.prepare_scheduler(warmup))
        for factor in (1e-3, 1e38):
            engine.backward(model(torch.ones(2)).sum() * factor)
            engine.step(optimizer)
            optimizer.zero_grad()
            scheduler.step()
        assert type(scheduler) is torch.optim.lr_scheduler.LinearLR
        assert set(scheduler.state_dict()) == plain_keys
        for twin in (pickle.loads(pickle.dumps(scheduler)), copy.deepcopy(scheduler)):
            twin.optimizer._opt_called = True
            twin.step()
            assert (scheduler.last_epoch, twin.last_epoch) == (1, 2)
            assert set(twin.state_dict()) == plain_keys
