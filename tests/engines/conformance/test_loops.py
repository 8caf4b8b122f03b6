"""Whatever a training loop does with gradients, the weights end where one plain process's do."""

import contextlib

import pytest
import torch
from torch import nn

from tests.engines.conformance.harness import Net, mse, reference, sgd
from tests.engines.conformance.operations import EDITS


def test_rank_zeros_weights_train_as_in_one_process(cluster):
    trained = cluster.assert_parity(lambda run: run.train(*run.prepared(), range(5)))
    untrained = reference(lambda run: run.weights(Net()), 1)
    assert all((trained[key] - untrained[key]).abs().max() > 1e-4 for key in trained)


def test_forward_backward_trains_and_returns_this_ranks_loss(cluster):
    def script(run):
        model, optimizer = run.prepared()
        for seed in range(3):
            x, y = run.batch(seed)
            with torch.no_grad():
                expected = mse(model(x), y)
                assert torch.allclose(run.engine.forward_backward(model, x, y, mse), expected)
            assert torch.allclose(run.engine.forward_backward(model, x, y, mse), expected)
            run.step(optimizer)
        return run.weights(model)

    cluster.assert_parity(script)


def test_a_loop_that_never_calls_the_engine_is_right_too(cluster):
    def script(run):
        model, optimizer = run.prepared()
        for seed in range(3):
            optimizer.zero_grad()
            run.loss(model, seed).backward()
            nn.utils.clip_grad_value_(model.parameters(), 0.05)
            optimizer.step()
        return run.weights(model)

    cluster.assert_parity(script)


def accumulating(deferred, clip=None):
    def script(run):
        model, optimizer = run.prepared()
        for step in range(2):
            for index, defer in enumerate(deferred):
                with run.engine.no_sync() if defer else contextlib.nullcontext():
                    run.backward(model, 10 * step + index, 1 / len(deferred))
            if clip:
                run.engine.clip_grad_norm(optimizer, clip)
            run.step(optimizer)
        return run.weights(model)

    return script


PATTERNS = {
    "under-outside-under": [1] * 3 + [0] * 3 + [1] * 3,
    "outside-under-outside": [0] * 3 + [1] * 3 + [0] * 3,
    "all-under": [1] * 3,
}


# Clipping finishes the reduction in place of `step`, which matters where the last microbatch left it open.
@pytest.mark.parametrize(
    ("pattern", "clip"), [("under-outside-under", 0.1), ("outside-under-outside", None), ("all-under", None)]
)
def test_microbatches_add_up_in_and_out_of_no_sync(cluster, pattern, clip):
    cluster.assert_parity(accumulating(PATTERNS[pattern], clip))


ZEROINGS = {
    "engine": lambda run, model, optimizer, none: run.engine.zero_grad(optimizer, none),
    "optimizer": lambda run, model, optimizer, none: optimizer.zero_grad(none),
    "model": lambda run, model, optimizer, none: model.zero_grad(none),
    "submodules": lambda run, model, optimizer, none: [child.zero_grad(none) for child in model.children()],
}


@pytest.mark.parametrize("set_to_none", [True, False])
def test_every_zero_grad_discards_reduced_and_unreduced_gradients(cluster, set_to_none):
    def script(run):
        model, optimizer = run.prepared()
        for seed, zero in enumerate(ZEROINGS.values()):
            run.backward(model, 20 + seed)
            with run.engine.no_sync():
                run.backward(model, 30 + seed)
            loss = run.loss(model, seed)
            zero(run, model, optimizer, set_to_none)  # between forward and backward, as many loops do
            run.engine.backward(loss)
            run.engine.step(optimizer)
        return run.weights(model)

    cluster.assert_parity(script)


def test_a_zeroed_gradient_still_decays_and_a_dropped_one_does_not(cluster):
    def script(run):
        model, optimizer = run.prepared(
            optimizer=lambda ps: torch.optim.SGD(ps, 0.1, weight_decay=0.5, foreach=True)
        )
        for deferred in (False, True):
            with run.engine.no_sync() if deferred else contextlib.nullcontext():
                run.backward(model, 0)
            optimizer.zero_grad(set_to_none=False)
            model.head.weight.grad = None
            run.engine.step(optimizer)
        return run.weights(model)

    cluster.assert_parity(script)


def test_gradients_add_up_across_steps_without_zero_grad(cluster):
    def script(run):
        model, optimizer = run.prepared()
        for seed in range(3):
            run.backward(model, seed)
            run.engine.step(optimizer)
        return run.weights(model)

    cluster.assert_parity(script)


def test_two_forwards_one_backward_and_a_retained_graph(cluster):
    def script(run):
        model, optimizer = run.prepared()
        run.engine.backward(run.loss(model, 0) + run.loss(model, 1))
        run.step(optimizer)
        x, y = run.batch(2)
        output = model(x)
        run.engine.backward(mse(output, y), retain_graph=True)
        run.engine.backward(output.abs().mean())
        run.step(optimizer)
        return run.weights(model)

    cluster.assert_parity(script)


def test_a_forward_without_backward_leaves_no_stale_weights(cluster):
    def script(run):
        model, optimizer = run.prepared()
        for seed in range(3):
            run.backward(model, seed)
            run.loss(model, 9)
            run.step(optimizer)
        return run.weights(model)

    cluster.assert_parity(script)


def test_training_goes_on_after_a_forward_that_raised(cluster):
    def script(run):
        model, optimizer = run.prepared()
        handle = model.blocks[1].up.register_forward_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run.loss(model, 9)
        handle.remove()
        return run.train(model, optimizer)

    cluster.assert_parity(script)


def test_a_step_closure_is_evaluated_once(cluster):
    def script(run):
        model, optimizer = run.prepared()
        calls = []

        def closure():
            optimizer.zero_grad()
            calls.append(run.loss(model, len(calls)))
            run.engine.backward(calls[-1])
            return calls[-1]

        assert run.engine.step(optimizer, closure=closure) is True
        assert optimizer.step(closure) is calls[1]
        return run.weights(model), len(calls)

    cluster.assert_parity(script)


@pytest.mark.parametrize("norm_type", [1, 2, float("inf")])
def test_clipping_by_norm_is_global(cluster, norm_type):
    def script(run):
        results = []
        for model in (Net(), nn.Sequential(nn.Linear(7, 1, bias=False), nn.ConstantPad1d(2, 0.0))):
            model, optimizer = run.prepared(model)  # the second leaves some ranks without a shard
            for seed in range(2):
                run.backward(model, seed)
                results.append(run.engine.clip_grad_norm(optimizer, 0.05, norm_type))
                run.step(optimizer)
            results.append(run.weights(model))
        return results

    assert cluster.assert_parity(script)[0] > 0.05


def test_clipping_by_value_acts_on_the_mean_gradient(cluster):
    def script(run):
        model, optimizer = run.prepared()
        for seed in range(3):
            with run.engine.no_sync():
                run.backward(model, seed)
            run.engine.clip_grad_value(optimizer, 0.01)
            run.step(optimizer)
        return run.weights(model)

    cluster.assert_parity(script)


def test_user_code_reads_and_edits_whole_gradients(cluster):
    def script(run):
        model, optimizer = run.prepared()
        run.backward(model, 0)
        seen = [model.head.weight.grad.clone(), sum(p.grad.pow(2).sum() for p in model.parameters())]
        seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
        model.stem.weight.grad[0] = 0
        model.stem.weight.grad[-1].zero_()
        model.stem.bias.grad.data.mul_(3)
        model.head.weight.grad += 0.01
        model.head.bias.grad = model.head.bias.grad * 2
        run.step(optimizer)
        return seen, run.weights(model)

    cluster.assert_parity(script)


@pytest.mark.parametrize("zeroed", ["to None", "to zeros", "never"])
def test_an_edit_of_a_gradient_does_not_spoil_the_next_ones(cluster, zeroed):
    """`grad.data = ...` keeps the tensor and moves it to other memory."""
    edits = [edit for how, edit in EDITS.items() if how != "numpy"]

    def script(run):
        model = nn.Sequential(nn.Linear(7, 5), *(nn.Linear(5, 5) for _ in edits))
        for layer in model[1:]:
            nn.init.orthogonal_(layer.weight)
        model, optimizer = run.prepared(model)
        for seed, context in enumerate([contextlib.nullcontext, run.engine.no_sync] * 2):
            for microbatch in (context, contextlib.nullcontext):
                with microbatch():
                    run.backward(model, seed)
                for layer, edit in zip(model[1:], edits, strict=True):
                    edit(layer.weight.grad)
            run.engine.step(optimizer)
            if zeroed != "never":
                optimizer.zero_grad(set_to_none=zeroed == "to None")
        return run.weights(model)

    cluster.assert_parity(script, 1e-5)


def test_user_code_reads_and_edits_whole_weights(cluster):
    def script(run):
        model, optimizer = run.prepared()
        for seed in range(3):
            penalty = sum(parameter.pow(2).sum() for parameter in model.parameters())
            run.engine.backward(run.loss(model, seed) + 1e-3 * penalty)
            run.step(optimizer)
            with torch.no_grad():
                model.head.weight.clamp_(-0.2, 0.2)
                model.stem.weight[3].zero_()
                model.stem.weight.div_(model.stem.weight.norm())
            model.blocks[0].up.weight.data.mul_(0.9)
            model.blocks[1].up.bias.data = model.blocks[1].up.bias.data * 0.5
        return run.weights(model)

    cluster.assert_parity(script)


def test_a_gradient_penalty_backpropagates_twice(cluster):
    def script(run):
        model, optimizer = run.prepared()
        for seed in range(2):
            x, y = run.batch(seed)
            output = model(x.requires_grad_())
            (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
            run.engine.backward(mse(output, y) + 0.1 * slope.pow(2).mean())
            run.step(optimizer)
        return run.weights(model)

    cluster.assert_parity(script)


def test_any_method_gives_the_references_output_between_steps(cluster):
    def script(run):
        model, optimizer = run.prepared()
        x, outputs = run.batch(9, rank=0)[0], []
        for seed, mode in enumerate([torch.inference_mode, torch.no_grad, torch.inference_mode]):
            with mode():
                outputs += [
                    model(x),
                    model.features(x),
                    model.blocks[1](model.stem(x)),
                    x @ model.stem.weight.T,
                ]
            run.train(model, optimizer, [seed])
        return outputs

    cluster.assert_parity(script)


def test_training_through_a_method_other_than_forward(cluster):
    def script(run):
        model, optimizer = run.prepared()
        for seed in range(3):
            x, y = run.batch(seed)
            with run.engine.no_sync():
                run.backward(model, 9)
                run.engine.backward(mse(model.features(x)[:, :5], y))
            run.step(optimizer)
        return run.weights(model)

    cluster.assert_parity(script)


def gan(run, steps=3):
    engine = run.engine
    generator, critic = Net(), nn.Sequential(nn.Linear(5, 11), nn.Tanh(), nn.Linear(11, 1))
    generator, generator_optimizer = engine.prepare(generator, sgd(generator.parameters()))
    critic, critic_optimizer = engine.prepare(critic, sgd(critic.parameters()))
    softplus = nn.functional.softplus
    for seed in range(steps):
        noise, real = run.batch(seed)
        with engine.autocast():
            fake = generator(noise)
            loss = softplus(-critic(real)).mean() + softplus(critic(fake.detach())).mean()
        engine.zero_grad(critic_optimizer)
        engine.backward(loss)
        assert engine.step(critic_optimizer)
        with engine.autocast():
            loss = softplus(-critic(fake)).mean()
        engine.backward(loss)
        assert run.step(generator_optimizer)
    return run.weights(generator), run.weights(critic)


def test_a_gan_trains_two_models_through_each_other(cluster):
    cluster.assert_parity(lambda run: gan(run, steps=4))
