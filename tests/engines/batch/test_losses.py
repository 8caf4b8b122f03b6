"""A loss gets the gradient of the combined batch, across ranks, microbatches and a pipeline's chunks."""

import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from shardwise import ShardwiseError
from tests.engines.batch.programs import (
    LINEAR,
    OTHERS,
    loaded_batches,
    network,
    own_batches,
    padded,
    samples,
    state_of,
    train,
)
from tests.engines.conformance.harness import Cluster

LOSSES = LINEAR | OTHERS


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_over_unequal_batches_of_the_programs_own(three, name):
    three.assert_parity(lambda run: train(run, network(), own_batches(run), LOSSES[name], plain=True), 1e-5)


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_over_a_loader_that_ends_on_a_filler(three, name):
    three.assert_parity(lambda run: train(run, network(), loaded_batches(run), LOSSES[name]), 1e-5)


@pytest.mark.parametrize("name", ["sum", "ignore_index", "advantages", "dice"])
@pytest.mark.parametrize(
    "options", [{}, {"activation_checkpointing": True, "find_unused_parameters": True}], ids=str
)
def test_a_loss_that_a_sharded_model_returns(sharded, name, options):
    class WithLoss(nn.Sequential):
        def forward(self, x, y):
            return LOSSES[name](super().forward(x), y)

    def script(run):
        model, optimizer = run.prepared(WithLoss(*network()))
        for x, y in own_batches(run):
            model(x, y).backward()
            run.step(optimizer)
        return state_of(run, model)

    sharded.assert_parity(script, 1e-5, **options)


def accumulated(run, loss, *, calls=1):
    model, optimizer = run.prepared(network())
    for step in range(2):
        for call in range(calls):
            parts = [
                samples(n + rank, 9 * step + 3 * call + n + 20 * rank)
                for rank in run.ranks
                for n in (2, 3, 5)
            ]
            if run.is_reference:
                parts = [tuple(map(torch.cat, zip(*parts, strict=True)))]
            for x, y in parts if run.is_reference else run.engine.accumulate(parts):
                run.engine.forward_backward(model, x, y, loss)
        run.step(optimizer)
    return state_of(run, model)


@pytest.mark.parametrize("name", LINEAR)
def test_a_loss_over_microbatches(two, name):
    two.assert_parity(lambda run: accumulated(run, LINEAR[name]), 1e-5)


@pytest.mark.parametrize("engine", ["single", "sharded_ddp", "fsdp"])
def test_microbatches_add_to_earlier_gradients(ranks, engine):
    cluster = Cluster(ranks(1 if engine == "single" else 2), engine, {})
    cluster.assert_parity(lambda run: accumulated(run, LINEAR["ignore_index"], calls=2), 1e-5)


@pytest.mark.parametrize("name", ["mean", "sum", "sum over rows", "ignore_index", "mask", "selection"])
@pytest.mark.parametrize("stages", [1, 2])
def test_a_loss_over_the_chunks_of_a_pipeline_and_its_replicas(ranks, name, stages):
    def script(run):
        model, optimizer = run.prepared(network())
        losses = []
        for step, (x, y) in enumerate(own_batches(run, 4, (7, 5))):
            losses.append(run.engine.forward_backward(model, x, y, LINEAR[name]))
            step % 2 and run.step(optimizer)
        return state_of(run, model), losses if stages == 2 else None

    Cluster(ranks(2), "pipeline", {"stages": stages, "chunks": 3}).assert_parity(script, 1e-5, 2 // stages)


@pytest.mark.parametrize("name", ["sum", "ignore_index"])
@pytest.mark.parametrize("stages", [1, 2])
def test_a_pipeline_inside_accumulate(ranks, name, stages):
    cluster = Cluster(ranks(2), "pipeline", {"stages": stages, "chunks": 2})
    cluster.assert_parity(lambda run: accumulated(run, LINEAR[name]), 1e-5, 2 // stages)


@pytest.mark.parametrize("engine", ["ddp", "sharded_ddp", "fsdp"])
def test_microbatches_leave_alone_what_no_sync_has_not_reduced(ranks, engine):
    def script(run):
        model, optimizer = run.prepared(network())
        with run.engine.no_sync():
            run.backward(model, 0)
        for x, y in run.engine.accumulate([run.batch(1), run.batch(2)]):
            run.engine.forward_backward(model, x, y, LINEAR["mask"])
        run.step(optimizer)
        return state_of(run, model)

    Cluster(ranks(2), engine, {}).assert_parity(script, 1e-5)


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("name", ["sum", "mask", "root"])
@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_a_loss_after_a_reentrant_checkpoint_of_the_whole_model(ranks, engine, name, plain):
    def script(run):
        model, optimizer = run.prepared(network())
        for x, y in own_batches(run, 5):
            loss = LOSSES[name](checkpoint(model, x.requires_grad_(), use_reentrant=True), y)
            loss.backward() if plain else run.engine.backward(loss)
            run.step(optimizer)
        return state_of(run, model)

    Cluster(ranks(2), engine, {}).assert_parity(script, 1e-5)


@pytest.mark.parametrize("sizes", [(6, 1), (1, 6), (1, 1)], ids=str)
def test_a_microbatch_that_is_too_small_to_cut_is_weighed_as_the_others(ranks, sizes):
    def script(run):
        model, optimizer = run.prepared(network())
        for x, y in run.engine.accumulate([samples(size, seed) for seed, size in enumerate(sizes)]):
            run.engine.forward_backward(model, x, y, LINEAR["mask"])
        run.step(optimizer)
        return state_of(run, model)

    Cluster(ranks(2), "pipeline", {"chunks": 2}).assert_parity(script, 1e-5, 1)


@pytest.mark.parametrize(("engine", "options"), [("fsdp", {}), ("pipeline", {"stages": 1, "chunks": 2})])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_microbatches_in_16_bits_with_master_weights(ranks, engine, options, precision):
    options |= {"precision": precision, "master_weights": True, "scaler": {"init_scale": 64}}
    cluster = Cluster(ranks(2), engine, options)
    cluster.assert_parity(lambda run: accumulated(run, LINEAR["ignore_index"], calls=2), 3e-3)


@pytest.mark.parametrize(
    ("engine", "size", "how", "options"),
    [
        ("single", 1, "plain", {}),
        ("single", 1, "checkpoint", {}),
        ("ddp", 2, "plain", {}),
        ("sharded_ddp", 2, "engine", {}),
        ("fsdp", 2, "checkpoint", {"precision": "fp16", "scaler": {"init_scale": 64}}),
        ("pipeline", 2, "engine", {"stages": 1, "chunks": 2}),
        ("pipeline", 2, "engine", {"stages": 2, "chunks": 2}),
        (
            "pipeline",
            2,
            "engine",
            {"stages": 2, "chunks": 2, "precision": "fp16", "scaler": {"init_scale": 64}},
        ),
    ],
    ids=str,
)
def test_microbatches_are_weighed_in_a_parameter_that_is_not_prepared(ranks, engine, size, how, options):
    def script(run):
        (model, _), temperature = run.prepared(network()), nn.Parameter(torch.ones(()))

        def loss(out, y):
            heated = (
                checkpoint(temperature.mul, out, use_reentrant=True)
                if how == "checkpoint"
                else out * temperature
            )
            return LINEAR["selection"](heated.float(), y)

        for call in range(2):
            parts = [samples(n + rank, 3 * call + n + 20 * rank) for rank in run.ranks for n in (2, 3, 5)]
            for x, y in run.engine.accumulate(parts):
                if how == "plain":
                    loss(model(x), y).backward()
                else:
                    run.engine.forward_backward(model, x, y, loss)
        run.engine.step(torch.optim.SGD([temperature], 1.0))
        return temperature.detach()

    cluster = Cluster(ranks(size), engine, options)
    cluster.assert_parity(script, 2e-3 if "precision" in options else 1e-5, size // options.get("stages", 1))


@pytest.mark.parametrize("name", ["root", "balancing", "advantages", "two counts"])
def test_what_microbatches_cannot_add_up_is_refused_with_its_line(two, name):
    for text in two.errors(lambda run: accumulated(run, OTHERS[name])):
        assert re.search(r", line \d+", text)
        assert "per_rank" in text


def test_a_pipeline_with_one_chunk_completes_statistics_over_its_replicas(ranks):
    def script(run):
        model, optimizer = run.prepared(network(nn.BatchNorm1d(13)))
        for x, y in own_batches(run):
            run.engine.forward_backward(model, x, y, OTHERS["dice"])
            run.step(optimizer)
        return state_of(run, model)

    Cluster(ranks(2), "pipeline", {"stages": 1, "chunks": 1}).assert_parity(script, 1e-5)


def test_masked_means_under_no_sync_are_each_the_combined_batchs(two):
    def script(run):
        model, optimizer = run.prepared(network())
        with run.engine.no_sync():
            for x, y in own_batches(run):
                (LINEAR["mask"](model(x), y) / 3).backward()
        run.step(optimizer)
        return state_of(run, model)

    two.assert_parity(script, 1e-5)


def test_gradients_that_are_computed_apart_and_assigned(two):
    def script(run):
        model, optimizer = run.prepared(network())
        for x, y in own_batches(run):
            gradients = torch.autograd.grad(LINEAR["class weights"](model(x), y), list(model.parameters()))
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter.grad = gradient
            run.step(optimizer)
        return state_of(run, model)

    two.assert_parity(script, 1e-5)


def test_two_losses_of_one_forward_and_a_learnt_weight(two):
    def script(run):
        model = network()
        model.log_variance = nn.Parameter(torch.tensor(0.3))
        model, optimizer = run.prepared(model)
        for x, y in own_batches(run):
            out = model(x)
            (LINEAR["mask"](out, y) * (-model.log_variance).exp() + model.log_variance).backward(
                retain_graph=True
            )
            (0.01 * out.square().sum() + 0.1 * model[0].weight.square().sum()).backward()
            run.step(optimizer)
        return state_of(run, model)

    two.assert_parity(script, 1e-5)


def test_a_baseline_that_is_kept_between_steps_follows_the_whole_batch(two):
    def script(run):
        model, optimizer = run.prepared(network())
        baseline = 0.0
        for x, y in own_batches(run, 12):
            out = model(x)
            reward = -(out.detach() - y).square().mean(1)
            run.engine.backward(0.1 * ((reward - baseline) * out.log_softmax(1)[:, 0]).mean())
            baseline = 0.5 * baseline + 0.5 * reward.mean()
            run.step(optimizer)
        return state_of(run, model)

    two.assert_parity(script, 1e-5)


def by_reduced_count(run, out, y):
    count = (y > 0).sum().float()
    dist.all_reduce(count)
    return ((out - y).square() * (y > 0)).sum() / count * run.size


def by_a_weight(run, out, y):
    count = (y > 0).sum().float()
    return (out - y)[y > 0].square().mean() * count / run.engine.mean(count)


def by_a_number(run, out, y):
    count = int((y > 0).sum())
    return (out - y)[y > 0].square().mean() * (count / run.engine.mean(count))


def by_a_mean_count(run, out, y):
    return ((out - y).square() * (y > 0)).sum() / run.engine.mean(int((y > 0).sum()))


def by_a_weight_from_elsewhere(run, out, y):
    count = int((y > 0).sum())
    return (out - y)[y > 0].square().mean() * torch.tensor(count / run.engine.mean(count))


@pytest.mark.parametrize(
    "loss", [by_reduced_count, by_a_weight, by_a_number, by_a_mean_count, by_a_weight_from_elsewhere]
)
def test_a_program_that_was_written_for_averaged_gradients_stays_right(three, loss):
    def script(run):
        whole = (lambda out, y: (out - y)[y > 0].square().mean()) if run.is_reference else None
        return train(run, network(), own_batches(run), whole or (lambda out, y: loss(run, out, y)))

    three.assert_parity(script, 1e-5)


def test_a_plain_backward_that_applies_batch_weight_is_not_weighed_twice(three):
    def script(run):
        weight = (lambda: 1) if run.is_reference else (lambda: run.engine.batch_weight)
        return train(
            run, network(), loaded_batches(run), lambda out, y: F.mse_loss(out, y) * weight(), plain=True
        )

    three.assert_parity(script, 1e-5)


def test_ranks_that_train_different_heads_each_count_for_their_share(two):
    def script(run):
        model, optimizer = run.prepared(network())
        for rank in run.ranks:
            x, y = samples(4, rank)
            heads = [
                lambda out, y: F.cross_entropy(out, y.argmax(1)),
                lambda out, y: F.mse_loss(out, y),
            ]
            loss = heads[rank](model(x), y)
            run.engine.backward(loss / len(run.ranks))
        run.step(optimizer)
        return state_of(run, model)

    two.assert_parity(script)


def test_a_kernel_that_cannot_be_seen_into_is_a_mean(three):
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, out, y):
            ctx.gradient = 2 * (out - y) / y.numel()
            return (out - y).square().sum() / y.numel()

        @staticmethod
        def backward(ctx, given):
            return given * ctx.gradient, None

    def loss(out, y):
        return Fused.apply(out, y) + F.cross_entropy(out, padded(y)).nan_to_num()

    three.assert_parity(lambda run: train(run, network(), loaded_batches(run), loss), 1e-5)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_sum_over_another_number_must_say_what_it_is(three, reduction):
    def script(run):
        def loss(out, y):
            number = 11 * len(y) if reduction == "mean" else 25  # which are one rank's elements
            return (out - y).square().sum() / number

        return train(run, network(), own_batches(run), loss)

    three.assert_parity(script, 1e-5, loss_reduction=reduction)
    for text in three.errors(script, ShardwiseError):
        assert f", line {script.__code__.co_firstlineno + 3})" in text
        assert "loss_reduction='mean'" in text


def test_per_rank_averages_the_ranks_own_losses(two):
    def script(run):
        model, optimizer = run.prepared(network())
        for rank in run.ranks:
            x, y = samples(3 + rank, rank)
            run.engine.backward((OTHERS["advantages"](model(x), y) + model(x).sum()) / len(run.ranks))
        run.step(optimizer)
        return state_of(run, model)

    two.assert_parity(script, batch_statistics="per_rank")


def test_a_line_search_sees_the_combined_batchs_loss(two):
    def script(run):
        model, optimizer = run.prepared(nn.Linear(7, 5), lambda all: torch.optim.LBFGS(all, 0.5, max_iter=3))
        x, y = next(own_batches(run))

        def closure():
            optimizer.zero_grad()
            (loss := LINEAR["mask"](model(x), y)).backward()
            return loss

        return optimizer.step(closure).detach(), state_of(run, model)

    two.assert_parity(script, 1e-5)


def test_a_sum_in_fp16_keeps_the_loss_scale(two):
    def script(run):
        model, optimizer = run.prepared(network())
        for x, y in own_batches(run):
            with run.engine.autocast():
                loss = LINEAR["sum"](model(x).float(), y) + LINEAR["mask"](model(x), y)
            run.engine.backward(loss)
            assert run.step(optimizer)
        return state_of(run, model)

    two.assert_parity(script, 3e-3, precision="fp16", scaler={"init_scale": 256})
