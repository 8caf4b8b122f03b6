"""Pipeline, data and tensor parallelism on one grid of four ranks."""

import pytest
import torch
from torch import nn

from shardwise import ConfigError, ShardwiseError
from shardwise.engines.sharding.shards import local
from tests.engines.conformance.harness import Cluster, assert_close, mse, on_rank, reference, sgd
from tests.engines.pipeline.test_parity import Apply, Same

TENSOR = {"size": 2, "plan": {"qkv": "colwise", "out": "rowwise", "*.up": "colwise", "*.down": "rowwise"}}
LAYOUTS = {
    "pipeline-data": ("pipeline", {"stages": 2}, 2),
    "interleaved-data": ("pipeline", {"stages": 2, "schedule": "interleaved"}, 2),
    "pipeline-tensor": ("pipeline", {"tensor_parallel": TENSOR}, 1),
    "zero_bubble-tensor": ("pipeline", {"tensor_parallel": TENSOR, "schedule": "zero_bubble"}, 1),
    "fsdp-tensor": ("fsdp", {"tensor_parallel": TENSOR}, 2),
    "ddp-tensor": ("ddp", {"tensor_parallel": TENSOR}, 2),
    "hybrid": ("fsdp", {"sharding": "hybrid", "shard_size": 2}, 4),
}


class Layer(nn.Module):
    """Attention with one fused projection, as written for one device."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(12), nn.Linear(12, 36), nn.Linear(12, 12)
        self.up, self.down, self.dropout = nn.Linear(12, 14), nn.Linear(14, 12), nn.Dropout(dropout)
        self.gain = nn.Parameter(torch.rand(14))

    def forward(self, x):
        q, k, v = (
            part.unflatten(-1, (2, 6)).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, dim=-1)
        )
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        hidden = self.up(x)
        return x + self.dropout(self.down(hidden.softmax(-1) * self.gain + torch.tanh(hidden)))


def transformer(dropout=0.0):
    first, last = nn.Linear(12, 12), nn.Linear(12, 12)
    last.weight = first.weight
    return nn.Sequential(first, *(Layer(dropout) for _ in range(3)), last)


def train(run, model, optimizer, seeds):
    norms = []
    for seed in seeds:
        with run.engine.no_sync():
            run.engine.forward_backward(model, run.rows(seed, 3, 12), run.rows(50 + seed, 3, 12), mse)
        run.engine.forward_backward(model, run.rows(20 + seed, 3, 12), run.rows(70 + seed, 3, 12), mse)
        norms.append(run.engine.clip_grad_norm(optimizer, 0.5))
        run.step(optimizer)
    return norms, run.weights(model)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_matches_one_process_across_a_checkpoint(ranks, layout, tmp_path):
    name, options, replicas = LAYOUTS[layout]

    def script(run):
        assert run.size == replicas
        model, optimizer = run.prepared(transformer())
        first = train(run, model, optimizer, [0, 1])
        if not run.is_reference:
            run.engine.save(tmp_path / "saved", model=model, optimizer=optimizer)
            model, optimizer = run.prepared(transformer())
            run.engine.load(tmp_path / "saved", model=model, optimizer=optimizer)
        return first, train(run, model, optimizer, [2, 3])

    Cluster(ranks(4), name, {}).assert_parity(script, replicas=replicas, **options)


def test_a_pipeline_checkpoint_resumes_under_fsdp_and_back(ranks, tmp_path):
    def script(run, seed):
        model, optimizer = run.prepared(transformer())
        if seed:
            run.engine.load(tmp_path / "saved", model=model, optimizer=optimizer)
        weights = train(run, model, optimizer, [seed])[1]
        run.engine.save(tmp_path / "saved", model=model, optimizer=optimizer)
        return weights

    for seed, layout in enumerate(["pipeline-data", "fsdp-tensor", "pipeline-data"]):
        weights = ranks(4).run(on_rank, lambda run, seed=seed: script(run, seed), *LAYOUTS[layout][:2])[0]
    assert_close(weights, reference(lambda run: train(run, *run.prepared(transformer()), range(3))[1], 2))


@pytest.mark.parametrize("layout", ["pipeline-tensor", "fsdp-tensor", "ddp-tensor"])
def test_layers_are_really_split_and_come_back_whole(ranks, layout):
    name, options, replicas = LAYOUTS[layout]

    def script(run):
        model = transformer()
        model, optimizer = run.engine.prepare(model, sgd(model.parameters()))
        torch.manual_seed(5)
        model.load_state_dict(transformer().state_dict())
        train(run, model, optimizer, [0])
        if not run.is_reference:
            held = [local(layer.up.weight) for layer in model[1:4] if not layer.up.weight.is_meta]
            assert held
            assert all(0 < weight.shape[0] <= (4 if name == "fsdp" else 7) for weight in held)
            run.engine.release(model)
        return model(run.rows(0, 3, 12, rank=0)).detach(), optimizer.state_dict()["state"]

    Cluster(ranks(4), name, {}).assert_parity(script, 2e-6, replicas=replicas, **options)


def test_ranks_that_share_layers_drop_the_same_units(ranks):
    def script(run):
        # `weights` checks that every rank has the same copy of each layer that is not split.
        return train(run, *run.prepared(transformer(dropout=0.5)), [0, 1])[0]

    norms = Cluster(ranks(4), "ddp", {}).run(script, tensor_parallel=TENSOR)
    assert all(one == norms[0] for one in norms)


def test_embeddings_and_gathered_columns_are_split_too(ranks):
    def script(run):
        model, optimizer = run.prepared(nn.Sequential(nn.Embedding(10, 6), nn.LayerNorm(6), nn.Linear(6, 4)))
        run.engine.backward(mse(model(run.rows(0, 10).argmax(1)), run.rows(1, 4)))
        run.step(optimizer)
        return run.weights(model)

    for style in ("rowwise", "colwise_gather"):
        plan = {"0": style, "2": "colwise_gather"}
        Cluster(ranks(4), "fsdp", {}).assert_parity(
            script, replicas=2, tensor_parallel={"size": 2, "plan": plan}
        )


@pytest.mark.parametrize("name", ["ddp", "fsdp", "pipeline"])
def test_a_split_activation_passes_units_custom_functions_and_in_place_operations(ranks, name):
    def script(run):
        between = [nn.ReLU(inplace=True), Apply(Same.apply), nn.Tanh()]
        return train(run, *run.prepared(nn.Sequential(nn.Linear(12, 8), *between, nn.Linear(8, 12))), [0, 1])

    options = {"tensor_parallel": {"size": 2, "plan": {"0": "colwise", "4": "rowwise"}}}
    Cluster(ranks(4), name, {}).assert_parity(script, replicas=1 if name == "pipeline" else 2, **options)


def test_attention_stays_split_by_head(ranks):
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k, self.v, self.out = (nn.Linear(12, 12) for _ in range(4))
            self.bias = nn.Parameter(torch.rand(3, 3))

        def forward(self, x):
            heads = (layer(x).view(len(x), 3, 4, 3).transpose(1, 2) for layer in (self.q, self.k, self.v))
            attended = nn.functional.scaled_dot_product_attention(*heads, attn_mask=self.bias)
            self.local_heads = local(attended).shape[1]
            return self.out(attended.transpose(1, 2).reshape(x.shape))

    def script(run):
        model, optimizer = run.prepared(Attention())
        result = train(run, model, optimizer, [0])
        assert model.local_heads == (4 if run.is_reference else 2)
        return result

    plan = {"[qkv]": "colwise", "out": "rowwise"}
    Cluster(ranks(4), "fsdp", {}).assert_parity(script, replicas=2, tensor_parallel={"size": 2, "plan": plan})


@pytest.mark.parametrize(
    ("tensor", "words"),
    [
        ({"size": 3, "plan": {"up": "colwise"}}, "takes 3 ranks (tensor_parallel.size=3), and there are 4"),
        ({"size": 4, "plan": {"up": "colwise"}}, "does not divide the 14 features of '1.up'"),
        ({"size": 2, "plan": {"1.upp": "colwise"}}, "Did you mean '1.up'?"),
        ({"size": 2, "plan": {"norm": "colwise"}}, "'1.norm' is a LayerNorm"),
        ({"size": 2, "plan": {"0": "colwise"}}, "'0' and '4' share a weight"),
    ],
)
def test_a_plan_that_does_not_fit_is_refused(ranks, tensor, words):
    messages = Cluster(ranks(4), "fsdp", {}).errors(
        lambda run: run.prepared(transformer()),
        ShardwiseError if "share a" in words else ConfigError,
        tensor_parallel=tensor,
    )
    assert all(words in message for message in messages)
