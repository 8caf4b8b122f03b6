"""Code that treats a sharded parameter as a whole one gets the plain result, or an error that says why not."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrize, prune

from shardwise import ShardwiseError
from tests.engines.conformance.harness import Block, Cluster, Net, mse, sgd


def test_an_average_is_swapped_in_and_out_through_data(cluster):
    def script(run):
        model, optimizer = run.prepared()
        shadow = [p.data.clone() for p in model.parameters()]
        run.train(model, optimizer, [0])
        loss, state, backup = run.loss(model, 1), model.state_dict(), [p.data for p in model.parameters()]
        for parameter, values in zip(model.parameters(), shadow, strict=True):
            parameter.data = values
        with torch.no_grad():
            seen = model(run.batch(9, rank=0)[0]), state["head.weight"].clone()
        for parameter, values in zip(model.parameters(), backup, strict=True):
            parameter.data = values
        run.engine.backward(run.loss(model, 2))
        del loss
        return seen, run.train(model, optimizer, [3]), state["head.weight"].clone()

    cluster.assert_parity(script)


def test_data_is_swapped_with_a_plain_models_and_another_sharded_ones(cluster):
    def swap(first, second):
        for a, b in zip(first.parameters(), second.parameters(), strict=True):
            a.data, b.data = b.data, a.data

    def script(run):
        model, optimizer = run.prepared()
        plain, other = copy.deepcopy(model), run.engine.prepare(Net())
        run.train(model, optimizer, [0])
        swap(model, plain)
        seen = plain(run.batch(0, rank=0)[0]).detach(), run.train(model, optimizer, [1])
        swap(plain, model)
        swap(model, other)
        return seen, run.train(model, optimizer, [2]), plain.state_dict(), run.weights(other)

    cluster.assert_parity(script)


def test_kernels_that_move_no_version_counter_write_to_it(cluster):
    def script(run):
        model, optimizer = run.prepared()
        run.backward(model, 0)
        torch.optim.Adam(model.head.parameters(), 0.01, eps=1e-3, fused=True).step()
        with torch.no_grad():
            torch._foreach_lerp_(list(model.blocks[0].parameters()), list(model.blocks[1].parameters()), 0.3)
            if run.is_reference:
                model.stem.bias *= run.size
            else:
                dist.all_reduce(model.stem.bias.data)
                dist.broadcast(model.stem.weight.data, 0)
            norm = model.blocks[2].norm
            nn.functional.batch_norm(run.rows(0, 13, rank=0), norm.bias, norm.weight, training=True)
        return run.train(model, optimizer)

    cluster.assert_parity(script)


def test_views_kept_across_steps_read_and_write_the_current_weights(cluster):
    def script(run):
        model, optimizer = run.prepared()
        row, flat, seen = model.head.weight.data[1], model.head.weight.detach().view(-1), []
        for seed in range(3):
            run.train(model, optimizer, [seed])
            row.mul_(0.5)
            seen.append(flat.clone())
        return seen, run.weights(model)

    cluster.assert_parity(script)


class Writing(nn.Module):
    """Changes its weights in forward, each in another way."""

    def __init__(self, width):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(13, width) for _ in range(3))
        self.down, self.held = nn.Linear(width, 13), []

    def forward(self, x):
        first, second, third = (layer.weight for layer in self.layers)
        first.data.mul_(0.9)
        second.data = second.data * 0.7 + first.data * 0.3
        with torch.no_grad():
            third.clamp_(-0.2, 0.2)
            self.held[0].add_(0.01)
        self.down.bias.requires_grad_(False)
        return x + self.down(torch.tanh(sum(layer(x) for layer in self.layers))) / 4


@pytest.mark.parametrize("width", [17, 10_091], ids=["packed", "alone"])
def test_what_forward_writes_is_kept(cluster, width):
    def script(run):
        model = Net()
        model.blocks = nn.ModuleList(Writing(width) for _ in range(2))
        for block in model.blocks:  # for the second block, it is another unit's
            block.held.append(model.blocks[0].layers[0].bias)
        model, optimizer = run.prepared(model, lambda parameters: sgd(parameters, 0.001))
        with torch.no_grad():
            run.loss(model, 9)
        for seed in range(2):
            run.loss(model, seed).backward()
            run.step(optimizer)
        return run.weights(model), model.blocks[1].down.bias.requires_grad

    cluster.assert_parity(script, 1e-5, wrap=[Writing])


def test_a_forward_that_writes_each_ranks_own_values_is_named_once(several):
    def script(run):
        model, optimizer = run.prepared(nn.Sequential(nn.Embedding(7, 5, max_norm=0.5), nn.Linear(5, 5)))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(3):
                run.engine.backward(model(torch.tensor([run.engine.rank], device=run.engine.device)).sum())
                run.step(optimizer)
        return ["'0.weight' differ" in str(one.message) for one in caught]

    assert several.run(script, on_drift="warn", batch_statistics="per_rank") == [[True]] * several.size
    texts = several.errors(script, ShardwiseError, batch_statistics="per_rank")
    assert all("'0.weight' differ" in text for text in texts)


def test_hooks_run_whenever_they_were_registered_and_outlast_release(cluster):
    def script(run):
        model, norms = Net(), []
        mask = (torch.arange(13, device=run.engine.device) % 2).float()
        early = model.blocks[0].up.weight.register_hook(lambda gradient: gradient * mask)
        model.stem.bias.register_post_accumulate_grad_hook(lambda p: norms.append(p.grad.norm()))
        model, optimizer = run.prepared(model)
        model.head.weight.register_hook(lambda gradient: gradient * mask)
        model.blocks[1].up.bias.register_post_accumulate_grad_hook(
            lambda p: nn.utils.clip_grad_value_(p, 0.01)
        )
        run.engine.backward(run.loss(model, 0) + model.head.weight.pow(2).sum())
        run.step(optimizer)
        early.remove()
        run.loss(model, 1).backward()
        run.step(optimizer)
        if not run.is_reference:
            run.engine.release(model)
        x, y = run.batch(2, rank=0)
        mse(model(x), y).backward()
        return norms, model.state_dict(), model.head.weight.grad

    assert len(cluster.assert_parity(script)[0]) == 3


class Projection(torch.autograd.Function):
    """As the fused kernels that take a language model's head and never call it."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight, gradient.T @ x


def test_an_autograd_function_may_take_it_outside_forward(cluster):
    def script(run):
        model, optimizer = run.prepared()
        model.head.weight.register_hook(lambda gradient: gradient * 2)
        for seed in range(3):
            x, y = run.batch(seed)
            loss = mse(Projection.apply(model.features(x), model.head.weight), y) + run.loss(model, 9)
            loss.backward()
            run.step(optimizer)
        return run.weights(model), torch.tensor(model.head.bias.data)

    with pytest.warns(UserWarning, match="copy construct"):
        cluster.assert_parity(script)


def test_a_plain_backward_may_name_it_as_an_input(cluster):
    def script(run):
        model, optimizer = run.prepared()
        run.loss(model, 0).backward(inputs=[model.stem.weight, *model.blocks[1].parameters()])
        run.step(optimizer)
        return run.weights(model)

    cluster.assert_parity(script)


def test_moving_a_model_to_where_it_is_changes_nothing(cluster):
    def script(run):
        model, optimizer = run.prepared()
        run.backward(model, 0)
        before = list(model.parameters())
        if run.engine.rank == 0:
            model.to(run.engine.device).float().to(memory_format=torch.channels_last)
        assert all(a is b for a, b in zip(before, model.parameters(), strict=True))
        return run.train(model, optimizer)

    cluster.assert_parity(script)


def test_a_deep_copy_is_a_plain_model_that_can_be_prepared(cluster):
    def script(run):
        model = Net()
        model.blocks[2].up.weight = model.blocks[0].up.weight
        model, optimizer = run.prepared(model)
        run.loss(model, 0)
        teacher = copy.deepcopy(model)
        assert all(type(parameter) is nn.Parameter for parameter in teacher.parameters())
        assert teacher.blocks[2].up.weight is teacher.blocks[0].up.weight
        run.train(model, optimizer)
        output = teacher(run.batch(0, rank=0)[0]).detach()
        return output, run.train(*run.prepared(teacher), [5])

    cluster.assert_parity(script, activation_checkpointing=True)


def test_reparametrizing_and_functional_calls_after_prepare(cluster):
    def script(run):
        model, optimizer = run.prepared()
        prune.l1_unstructured(model.blocks[0].up, "weight", 0.5)
        parametrize.register_parametrization(model.head, "weight", nn.Tanh())
        run.train(model, optimizer, [0])
        x, y = run.batch(1)
        halved = {name: parameter / 2 for name, parameter in model.named_parameters()}
        run.engine.backward(mse(torch.func.functional_call(model, halved, x), y))
        return run.train(model, optimizer, [2])

    cluster.assert_parity(script)


def test_a_replaced_parameter_trains_once_its_optimizer_is_prepared(cluster):
    def script(run):
        model, optimizer = run.prepared()
        run.train(model, optimizer, [0])
        model.head.weight = nn.Parameter(torch.full((5, 13), 0.1, device=run.engine.device))
        return run.train(*run.prepared(model))

    cluster.assert_parity(script)


def load_on_rank_zero(run, model):
    if run.engine.rank == 0:
        model.head.load_state_dict(nn.Linear(13, 5).state_dict())


def share_with_a_plain_tensor(run, model):
    model.kept = torch.ones(5, device=run.engine.device)
    model.kept.data = model.head.bias.data


REFUSED = {
    "'head.bias' share its memory": share_with_a_plain_tensor,
    "'blocks.0.up.bias' share its memory": lambda run, model: setattr(
        model.blocks[0].up.bias, "data", model.blocks[1].up.bias.data
    ),
    "'head.weight' was replaced": lambda run, model: setattr(
        model.head, "weight", nn.Parameter(torch.ones(5, 13, device=run.engine.device))
    ),
    "'stem.weight' was (13, 7) torch.float32": lambda run, model: model.double(),
    "'head.weight' cannot require": lambda run, model: nn.Parameter(model.head.weight.data),
    "assign=True": lambda run, model: model.load_state_dict(Net().state_dict(), assign=True),
    "different values to 'head.weight'": lambda run, model: model.head.reset_parameters(),
    "different values to 'stem.weight'": lambda run, model: model.load_state_dict(Net().state_dict()),
    "writing to 'head.weight'": load_on_rank_zero,
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_shards_cannot_follow_is_refused_by_name(several, words):
    def script(run):
        model, optimizer = run.prepared()
        REFUSED[words](run, model)
        with torch.no_grad():
            model.head.bias.sum()
        run.train(model, optimizer)

    assert all(words in text for text in several.errors(script, ShardwiseError))


def test_numpy_cannot_write_unnoticed_and_forward_may_use_it(cluster):
    def script(run):
        model, optimizer = run.prepared()
        if not run.is_reference and run.engine.device.type == "cpu":
            with pytest.raises(ShardwiseError, match="read-only"):
                model.head.weight.detach().numpy()[0] = 0
        arrays = []
        model.blocks[1].up.register_forward_hook(
            lambda up, *_: arrays.append(up.weight.detach().cpu().numpy())
        )
        return run.train(model, optimizer)

    cluster.assert_parity(script)


EDITS = [
    lambda p, kept: p.data.mul_(0.9),
    lambda p, kept: setattr(p, "data", p.data.flip(0) + 0.01),
    lambda p, kept: p.data[-1:].add_(0.1),
    lambda p, kept: kept.append(p.data),
    lambda p, kept: kept.append(p.detach().view(-1)[1:]),
    lambda p, kept: kept and kept[-1].sub_(0.02),
    lambda p, kept: p.requires_grad_(not p.requires_grad),
    lambda p, kept: setattr(p, "grad", torch.ones_like(p)),
    lambda p, kept: setattr(p, "grad", None),
    lambda p, kept: p.register_hook(lambda gradient: gradient * 2) if p.requires_grad else None,
]


@settings(max_examples=10)
@given(st.lists(st.tuples(st.integers(0, len(EDITS) + 3), st.integers(0, 2)), min_size=6, max_size=14))
def test_any_sequence_of_edits_and_steps(ranks, actions):
    def script(run):
        model, optimizer = run.prepared(nn.Sequential(nn.Linear(7, 13), Block(), Block(), nn.Linear(13, 5)))
        chosen, kept = [model[0].weight, model[1].up.weight, model[2].down.bias], []
        for seed, (action, which) in enumerate(actions):
            if action < len(EDITS):
                EDITS[action](chosen[which], kept)
            elif action % 2:
                with run.engine.no_sync():
                    run.backward(model, seed)
            else:
                run.train(model, optimizer, [seed])
        return run.train(model, optimizer, [0]), [one.clone() for one in kept]

    Cluster(ranks(3), "fsdp", {}).assert_parity(script, 1e-5)


def test_an_average_in_another_sharded_model_gathers_nothing(cluster):
    def script(run):
        teacher = run.engine.prepare(torch.manual_seed(1) and Net().requires_grad_(False))
        model, optimizer = run.prepared(torch.manual_seed(2) and Net())
        for seed in range(2):
            run.train(model, optimizer, [seed])
            lockstep = None if run.is_reference else run.engine.parallelism.world.lockstep
            before = lockstep and lockstep.calls
            for average, parameter in zip(teacher.parameters(), model.parameters(), strict=True):
                average.data.mul_(0.9).add_(parameter.data, alpha=0.1)
            with torch.no_grad():
                torch._foreach_lerp_(list(teacher.parameters()), list(model.parameters()), 0.2)
            assert before == (lockstep and lockstep.calls)
        return run.weights(teacher)

    cluster.assert_parity(script)


def test_an_edit_of_each_element_by_another_number_on_each_rank_is_refused(several):
    def script(run):
        model, optimizer = run.prepared()
        model.head.weight.data.add_(run.engine.rank)
        run.train(model, optimizer)

    assert all("wrote different values to 'head.weight'" in text for text in several.errors(script))
