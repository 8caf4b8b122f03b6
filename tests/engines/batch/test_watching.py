"""After the first steps, only modules that reduce over the batch are watched."""

import copy
import pickle

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import shardwise
from shardwise.engines import compat
from shardwise.engines.batch import axes, is_watching
from shardwise.engines.batch.labels import Label, Share
from shardwise.engines.sharding.proxy import tensors_among
from tests.engines.batch.programs import LINEAR, network, own_batches, state_of, train
from tests.engines.conformance.harness import Block


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = network(Block())

    def forward(self, x, y):
        return LINEAR["ignore_index"](self.body(x), y)


def test_a_token_mean_leaves_the_layers_unwatched_and_sends_nothing_in_forward(two):
    def script(run):
        model, watched, sent = WithLoss(), [], []
        model.body[1].up.register_forward_hook(lambda *_: watched.append(is_watching()))
        model, optimizer = run.prepared(model)
        lockstep = run.engine.parallelism.world.lockstep
        for x, y in own_batches(run, 4):
            before = lockstep.calls, run.engine.parallelism.replicas.journal.total
            loss = model(x, y)
            sent.append((lockstep.calls, run.engine.parallelism.replicas.journal.total) != before)
            run.engine.backward(loss)
            run.step(optimizer)
        assert not compat.function_modes()
        return watched, sent

    assert two.run(script) == [([True, False, False, False], [False] * 4)] * 2


def test_an_engine_that_is_still_watching_leaves_another_engines_loss_alone(two):
    def script(run):
        x = torch.ones(3, 2)
        with shardwise.create_engine("ddp") as earlier:
            waiting = earlier.prepare(nn.Linear(2, 1))(x).sum()
            model = run.engine.prepare(nn.Linear(2, 1))
            lockstep = earlier.parallelism.world.lockstep
            before = lockstep.calls
            run.engine.backward(model(x).sum())
            assert is_watching()
            assert lockstep.calls == before
            earlier.backward(waiting)
        return model.bias.grad.item()

    assert two.run(script) == [6.0] * 2


@pytest.mark.parametrize("whole", [False, True], ids=["the option", "around the model"])
def test_compiled_code_has_no_graph_break(two, whole):
    def script(run):
        torch.compiler.reset()
        counters = torch._dynamo.utils.counters
        counters.clear()
        model, optimizer = run.prepared(
            torch.compile(WithLoss(), backend="eager") if whole and not run.is_reference else WithLoss()
        )
        for x, y in own_batches(run, 5):
            run.engine.backward(model(x, y))
            run.step(optimizer)
        assert run.is_reference or (counters["stats"]["unique_graphs"] and not counters["graph_break"])
        return state_of(run, model)

    two.assert_parity(script, 1e-5, compile=not whole and "eager")


def test_a_copy_of_a_prepared_model_is_plain_and_release_removes_all_hooks(two):
    def script(run):
        model = network(nn.BatchNorm1d(13))
        train(run, model, own_batches(run, 1), F.mse_loss)
        if run.engine.rank == 0:
            pickle.loads(pickle.dumps(model))(torch.ones(2, 7))
            copy.deepcopy(model).eval()(torch.ones(2, 7))
        run.engine.release(model)
        return [name for name, one in model.named_modules() if one._forward_hooks or "forward" in vars(one)]

    assert two.run(script) == [[]] * 2


STEPS = [
    lambda x: x.transpose(0, -1),
    lambda x: x.permute(*range(1, x.ndim), 0),
    lambda x: x.unsqueeze(0),
    lambda x: x[..., None],
    lambda x: x[None, ...],
    lambda x: torch.stack([x, x], 1),
    lambda x: x.expand(2, *x.shape),
    lambda x: x + torch.ones(2, *x.shape),
    lambda x: x.movedim(-1, 0),
    lambda x: x.unflatten(-1, (1, -1)),
    lambda x: x.repeat(2, *[1] * x.ndim),
    lambda x: x if x.shape[0] == 7 else x.sum(0),
    lambda x: x if x.shape[-1] == 7 else x.sum(numpy.int64(-1)),
    lambda x: x if x.shape[-1] == 7 else x[..., 0],
    lambda x: x if x.shape[0] == 7 else x[torch.tensor([0, 0])],
    lambda x: x if x.shape[-1] == 7 else x @ torch.ones(x.shape[-1], 2),
    lambda x: x if x.shape[-1] == 7 else torch.einsum("...i,ij->j...", x, torch.ones(x.shape[-1], 3)),
    lambda x: x if x.ndim < 2 or 7 in x.shape[-2:] else x.flatten(-2),
    lambda x: x if x.shape[0] == 7 else x.unbind()[0],
]


@settings(max_examples=150)
@given(st.lists(st.sampled_from(STEPS), max_size=5))
def test_the_samples_are_followed_through_any_rearrangement(steps):
    class Following(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            operation = axes.Watched(func, args, kwargs or {}, 7)
            operation.labels = {id(one): labels[id(one)][0] for one in operation.tensors if id(one) in labels}
            result = operation.run()
            for one in tensors_among(result) if operation.labels else ():
                labels[id(one)] = Label(Share(), axes.follow(operation, one)), one
            return result

    x = torch.ones(7, 2, 3)
    labels = {id(x): (Label(Share(), 0), x)}
    with Following():
        for step in steps:
            x = step(x)
    assert labels[id(x)][0].axis == x.shape.index(7)
