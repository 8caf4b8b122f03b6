"""What spread experts cannot do ends in an error that names it, on every rank, and never in a hang."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise import ConfigError, ShardwiseError
from tests.engines.conformance import harness
from tests.engines.conformance.harness import Cluster, refused
from tests.engines.expert_parallel.models import Expert, FusedExperts, Net


def two(ranks, engine="ddp", **options):
    return Cluster(ranks(2), engine, {"expert_parallel": {"size": 2}} | options)


def with_experts(loop, make):
    model = Net(loop)
    for layer in model.layers:
        layer.experts = make()
    return model


def with_batchnorm():
    return with_experts("skipping", lambda: nn.ModuleList(nn.BatchNorm1d(6) for _ in range(5)))


def with_scales():
    model = Net("fused")
    model.layers[1].experts.register_buffer("scales", torch.ones(5), persistent=False)
    return model


@pytest.mark.parametrize(
    ("make", "size", "words"),
    [
        (harness.Net, 2, "finds no experts in Net"),
        (lambda: Net("fused", count=2), 4, "size=4 is more than the 2 experts of 'layers.0.experts'"),
        (with_batchnorm, 2, "experts of 'layers.0': their BatchNorm1d keeps buffers"),
        (with_scales, 2, "their 'scales' has an entry for each expert"),
        (lambda: Net("fused"), 3, r"takes 3 ranks \(expert_parallel.size=3\)"),
    ],
)
def test_a_model_that_cannot_be_spread_is_refused_at_prepare(ranks, make, size, words):
    def script():
        with (
            refused(ConfigError, words),
            shardwise.create_engine("oss", expert_parallel={"size": size}) as engine,
        ):
            engine.prepare(make())

    ranks(4).run(script)


def test_other_splits_and_optimizers_that_need_whole_tensors_are_refused(ranks):
    with refused(ConfigError, "does not compose with tensor_parallel"):
        shardwise.create_engine("fsdp", expert_parallel={"size": 2}, tensor_parallel={"size": 2})
    with refused(ConfigError, "expert_parallel"):
        shardwise.create_engine("pipeline", expert_parallel={"size": 2})

    def script(run):
        model = Net("fused")
        with refused(ShardwiseError, "Adafactor may need whole tensors, which expert_parallel"):
            run.prepared(model, torch.optim.Adafactor)
        assert all(type(one) is nn.Parameter for one in model.parameters())
        run.engine.prepare(model, torch.optim.Adafactor(model.head.parameters()))
        with refused(ShardwiseError, "Adafactor may need whole tensors, which expert_parallel"):
            run.engine.step(torch.optim.Adafactor(model.layers.parameters()))

    two(ranks).run(script)


@pytest.mark.parametrize("kind", ["fused", "skipping"])
def test_a_forward_on_one_rank_is_named(ranks, kind):
    def script(run):
        model, _ = run.prepared(Net(kind))
        if run.engine.rank == 0:
            model(run.batch(0)[0])
        run.engine.barrier()

    assert all("must run each layer of experts together" in one for one in two(ranks).errors(script))


class Normalising(FusedExperts):
    def forward(self, hidden_states, top_k_index, top_k_weights):
        return super().forward(
            hidden_states, top_k_index, top_k_weights / top_k_weights.sum(-1, keepdim=True)
        )


class KnowingItsK(FusedExperts):
    def forward(self, hidden_states, top_k_index, top_k_weights):
        return super().forward(hidden_states, top_k_index[:, [0, 1]], top_k_weights[:, [0, 1]])


class Pooling(Expert):
    def forward(self, x):
        return super().forward(x).sum(0, keepdim=True)


class Centring(Expert):
    def forward(self, x):
        return super().forward(x - x.mean(0))


class Checkpointing(Net):
    def __init__(self):
        super().__init__("dense")
        for layer in self.layers:
            layer.dense = lambda x, *_, own=layer.experts: checkpoint(own[0], x, use_reentrant=False)


def listed(kind):
    return with_experts("dense", lambda: nn.ModuleList(kind() for _ in range(5)))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: with_experts("fused", lambda: Normalising(5)), "does not return the sum of its experts'"),
        (lambda: with_experts("fused", lambda: KnowingItsK(5)), "take k from the shape"),
        (lambda: listed(Pooling), "returns something else than tensors with a row for each token"),
        (lambda: listed(Centring), "mixes its tokens"),
        (Checkpointing, "Checkpoint the whole block"),
    ],
)
def test_experts_that_are_not_a_function_of_each_token_are_refused(ranks, make, words):
    messages = two(ranks).errors(lambda run: run.train(*run.prepared(make())))
    assert all(words in one for one in messages), messages


@pytest.mark.parametrize(("kind", "engine"), [("fused", "fsdp"), ("skipping", "ddp")])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_all_ranks_skip_a_batch_on_which_one_failed(ranks, kind, engine, phase):
    def script(run):
        model, optimizer = run.prepared(Net(kind))
        run.train(model, optimizer, [0])

        def fail(*_):
            if run.engine.rank == 1:
                raise MemoryError("out of memory")

        def fail_in_backward(module, args, output):
            output.register_hook(fail)

        if not run.is_reference:
            hook = model.layers[1].router.register_forward_hook(
                fail if phase == "forward" else fail_in_backward
            )
            with (
                pytest.raises((MemoryError, ShardwiseError)),
                run.engine.parallelism.world.failing_together("a step"),
            ):
                run.backward(model, 1)
            hook.remove()
            optimizer.zero_grad()
        return run.train(model, optimizer, [2])

    two(ranks, engine, transport="network" if kind == "fused" else "auto").assert_parity(script)
