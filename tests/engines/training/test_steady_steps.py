"""What a step in which nothing unusual happens leaves out, and that it still ends on the right weights."""

import contextlib
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.engines.conformance.harness import ENGINES, mse


@pytest.mark.parametrize("name", ENGINES)
def test_the_engine_is_not_called_for_each_gradient(on, name):
    def script(run):
        layers = [nn.Linear(7, 5), *(nn.Linear(5, 5) for _ in range(40))]
        model, optimizer = run.prepared(nn.Sequential(nn.Sequential(*layers)))
        run.train(model, optimizer, range(5))
        loss, calls = run.loss(model, 5), []
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
        try:
            run.engine.backward(loss)
        finally:
            sys.setprofile(None)
        return calls.count("_on_gradient")

    one_unit = {"min_num_params": 10**6} if name == "fsdp" else {}
    assert max(on(name, **one_unit).run(script, bucket_mb=1)) <= 2


class Twice(nn.Module):
    """A reentrant checkpoint makes the gradients of `shared` arrive twice, before any of `stem`."""

    def __init__(self):
        super().__init__()
        self.stem, self.shared = nn.Linear(7, 5), nn.Linear(5, 5)

    def forward(self, x, twice):
        x = self.stem(x)
        for _ in range(2):
            x = torch.tanh(checkpoint(self.shared, x, use_reentrant=True) if twice else self.shared(x))
        return x


@pytest.mark.parametrize("name", ENGINES)
def test_gradients_that_arrive_twice_do_not_stand_for_those_that_are_still_to_come(on, name):
    def script(run):
        model, optimizer = run.prepared(Twice())
        for seed, twice in enumerate([False, False, False, True, True, False, True]):
            x, y = run.batch(seed)
            run.engine.backward(mse(model(x, twice), y))
            run.step(optimizer)
        return run.weights(model)

    on(name).assert_parity(script)


@pytest.mark.parametrize("more_backwards", [0, 2])
@pytest.mark.parametrize("name", ENGINES)
def test_a_gradient_that_is_kept_is_not_used_again_for_a_later_step(on, name, more_backwards):
    def script(run):
        model, optimizer = run.prepared()
        run.train(model, optimizer, range(4))
        run.backward(model, 4)
        kept = [
            model.head.weight.grad,
            model.blocks[0].up.weight.grad.detach(),
            model.stem.bias.grad.view(-1),
        ]
        for seed in range(more_backwards):
            run.backward(model, seed)
        run.step(optimizer)
        run.train(model, optimizer, range(5, 7))
        return [one.clone() for one in kept]

    on(name).assert_parity(script)


@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize("name", ENGINES)
def test_nor_is_one_that_was_dropped_while_its_neighbours_go_on_adding_up(on, name, deferred):
    def script(run):
        model, optimizer = run.prepared()
        run.backward(model, 0)
        kept = [model.head.weight.grad.detach(), model.head.bias.grad.view(-1), model.stem.bias.grad]
        model.head.zero_grad()
        with run.engine.no_sync() if deferred else contextlib.nullcontext():
            run.backward(model, 1)
        run.backward(model, 2)
        seen = [one.clone() for one in kept]
        run.step(optimizer)
        return seen, run.weights(model)

    on(name).assert_parity(script)


@pytest.mark.parametrize("deferred", [False, True])
def test_gradients_that_nobody_keeps_stay_in_their_memory(on, deferred):
    def script(run):
        (model, optimizer), storages = run.prepared(), []
        for seed in range(5):
            with run.engine.no_sync() if deferred else contextlib.nullcontext():
                run.backward(model, seed)
            run.backward(model, seed)
            storages.append(weakref.ref(model.head.weight.grad.untyped_storage()))
            run.step(optimizer)
        return storages[2]() is storages[4]() is not None

    assert all(on("ddp").run(script))
