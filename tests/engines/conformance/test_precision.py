"""Mixed precision stays near fp32, and under fp16 all ranks skip together and keep one scale."""

import pytest
import torch

from tests.engines.conformance.harness import assert_close, reference
from tests.engines.conformance.test_loops import accumulating, gan

FP16 = {"precision": "fp16", "scaler": {"init_scale": 1024.0}}


@pytest.mark.parametrize(("precision", "tolerance", "clip"), [("bf16", 5e-3, None), ("fp16", 5e-4, 0.1)])
def test_accumulated_and_clipped_steps_stay_near_the_unscaled_reference(cluster, precision, tolerance, clip):
    script = accumulating([True, False], clip)
    expected = reference(script, cluster.size)
    for weights in cluster.run(script, **FP16 | {"precision": precision}):
        assert_close(weights, expected, tolerance)
        assert not torch.equal(weights["head.weight"], expected["head.weight"])


def test_the_norm_is_unscaled_once(cluster):
    def script(run):
        model, optimizer = run.prepared()
        run.backward(model, 0)
        run.engine.unscale(optimizer)
        seen = [model.head.bias.grad.clone(), run.engine.clip_grad_norm(optimizer, 100.0)]
        run.backward(model, 1)  # onto gradients that are unscaled already
        return seen, run.engine.clip_grad_norm(optimizer, 100.0)

    cluster.assert_parity(script, 2e-3, **FP16)


def inf_in_one_loss(run, model):
    run.backward(model, 0, torch.inf if run.engine.rank == run.size - 1 else 1.0)


def inf_in_one_shard(run, model):
    run.backward(model, 0)
    if run.engine.rank == run.size - 1:
        owned = map(run.engine.parallelism.gradient, model.parameters())
        next(gradient for gradient in owned if gradient is not None and gradient.numel())[..., -1] = torch.inf


@pytest.mark.parametrize("overflow", [inf_in_one_loss, inf_in_one_shard])
def test_an_overflow_on_one_rank_makes_all_skip_and_halve(cluster, overflow):
    def script(run):
        model, optimizer = run.prepared()
        before, outcomes = run.weights(model), []
        for clip in (lambda *_: None, run.engine.clip_grad_norm, run.engine.clip_grad_value):
            overflow(run, model)
            clip(optimizer, 0.1)
            outcomes.append((run.step(optimizer), run.engine.loss_scale))
        assert_close(run.weights(model), before, 0)
        assert not optimizer.state
        return outcomes, run.train(model, optimizer)

    expected = reference(lambda run: run.train(*run.prepared()), cluster.size)
    for outcomes, weights in cluster.run(script, **FP16):
        assert outcomes == [(False, 512.0), (False, 256.0), (False, 128.0)]
        assert_close(weights, expected, 1e-3)


def test_the_scale_grows_and_a_skipped_step_does_not_tick_the_scheduler(cluster):
    def script(run):
        model, optimizer = run.prepared()
        scheduler = run.engine.prepare_scheduler(torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5))
        scales = []
        for seed in range(5):
            run.backward(model, seed, torch.inf if seed == 2 and run.engine.rank == 0 else 1.0)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            scales.append(run.engine.loss_scale)
        assert (
            scheduler.state_dict().keys() == torch.optim.lr_scheduler.StepLR(optimizer, 1).state_dict().keys()
        )
        return scheduler.last_epoch, scales

    results = cluster.run(script, precision="fp16", scaler={"init_scale": 256, "growth_interval": 2})
    assert results == [(4, [256, 512, 256, 256, 512])] * cluster.size


def test_a_gan_is_right_while_the_scale_moves_between_its_steps(cluster):
    cluster.assert_parity(gan, 1e-3, precision="fp16", scaler={"init_scale": 16, "growth_interval": 1})


def test_two_optimizers_step_from_one_backward_at_a_moving_scale(cluster):
    def script(run):
        pairs = [run.prepared(), run.prepared()]
        for seed in range(3):
            run.engine.backward(sum(run.loss(model, seed) for model, _ in pairs))
            run.step(pairs[0][1])
            if seed != 1:  # the second accumulates over a change of scale
                run.step(pairs[1][1])
        return [run.weights(model) for model, _ in pairs]

    cluster.assert_parity(script, 1e-3, precision="fp16", scaler={"init_scale": 16, "growth_interval": 1})
