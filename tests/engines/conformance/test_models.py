"""Any model that trains in one process trains the same under every engine."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardwise import ShardwiseError
from tests.engines.conformance.harness import Block, Net, assert_close, mse, reference, sgd


def test_requires_grad_flips_back_and_forth(cluster):
    def script(run):
        model = Net()
        model.blocks[0].requires_grad_(False)
        made_earlier = list(model.blocks[0].parameters())
        model, optimizer = run.prepared(model)
        for seed in range(5):
            for parameter in made_earlier:
                parameter.requires_grad = seed in (1, 2, 4)
            model.head.weight.requires_grad_(seed % 2 == 0)
            model.blocks[2].requires_grad_(seed != 2)
            run.train(model, optimizer, [seed])
        return run.weights(model)

    cluster.assert_parity(script)
    cluster.assert_parity(script, 0.02, precision="bf16")


@pytest.mark.parametrize("find_unused_parameters", [False, True])
def test_ranks_that_freeze_different_layers_are_refused(several, find_unused_parameters):
    def script(run):
        model, optimizer = run.prepared()
        model.blocks[1].requires_grad_(run.engine.rank == 0)
        run.train(model, optimizer)

    texts = several.errors(script, ShardwiseError, find_unused_parameters=find_unused_parameters)
    assert all("requires_grad" in text or "'blocks.1." in text for text in texts)


class Heads(Net):
    def __init__(self):
        super().__init__()
        self.head = nn.ModuleList(
            nn.Sequential(nn.Linear(13, 9), nn.Tanh(), nn.Linear(9, 5)) for _ in range(4)
        )

    def forward(self, x, task):
        return self.head[task](self.features(x))


def own_head_on_each_rank(run):
    model, optimizer = run.prepared(Heads())
    for seed in range(4):
        batches = {rank: run.batch(seed, rank) for rank in run.ranks}
        losses = [mse(model(x, rank % 3 if seed != 2 else 0), y) for rank, (x, y) in batches.items()]
        run.engine.backward(sum(losses) / len(losses))
        run.step(optimizer)
    return run.weights(model)


def test_each_rank_may_use_another_head_and_an_idle_one_does_not_decay(cluster):
    trained = cluster.assert_parity(own_head_on_each_rank, find_unused_parameters=True)
    assert torch.equal(trained["head.3.0.weight"], reference(lambda run: Heads(), 1).head[3][0].weight)


def test_unused_parameters_without_the_option_give_parity_or_a_named_error(several):
    if several.name != "fsdp":
        several.assert_parity(own_head_on_each_rank)
        return
    for text in several.errors(own_head_on_each_rank, ShardwiseError):
        assert "fsdp unit 'head." in text  # on a GPU, the one that is fetched ahead
        assert "'wrap'" in text
    for text in several.errors(own_head_on_each_rank, ShardwiseError, wrap=[Block]):
        assert "'head.0.0.weight' got a gradient on rank 0 and none on rank 1" in text
        assert "find_unused_parameters=True" in text


def test_a_layer_that_all_ranks_skip_needs_no_option(cluster):
    class Skipping(Net):
        def forward(self, x, skipped):
            x = self.stem(x)
            for block in self.blocks:
                x = x if block is self.blocks[skipped] else block(x)
            return self.head(x)

    def script(run):
        model, optimizer = run.prepared(Skipping())
        for seed in range(5):
            x, y = run.batch(seed)
            run.engine.backward(mse(model(x, seed % 3), y))
            run.step(optimizer)
        return run.weights(model)

    cluster.assert_parity(script, **({"forward_prefetch": True} if cluster.name == "fsdp" else {}))


def test_a_weight_tied_across_blocks_stays_tied(cluster):
    def script(run):
        model = Net()
        model.blocks[2].up.weight = model.blocks[0].up.weight
        model.blocks.append(model.blocks[1])
        weights = run.train(*run.prepared(model))
        assert model.blocks[2].up.weight is model.blocks[0].up.weight
        return weights

    cluster.assert_parity(script)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.scalar, self.single = nn.Parameter(torch.rand(())), nn.Parameter(torch.rand(1))
        self.transposed = nn.Parameter(torch.randn(7, 13).t() / 4)
        self.wide = nn.Parameter(torch.rand(13, dtype=torch.float64))
        self.phase = nn.Parameter(torch.randn(13, dtype=torch.complex64))
        self.count = nn.Parameter(torch.tensor([3]), requires_grad=False)
        self.empty = nn.Parameter(torch.zeros(0, 3))
        self.conv = nn.Conv2d(13, 5, 3, padding=1).to(memory_format=torch.channels_last)

    def forward(self, x):
        x = (
            (x @ self.transposed.t() * self.wide).float() * self.scalar
            + self.single * self.count
            + self.empty.sum()
        )
        return self.conv((x * self.phase).real[:, :, None, None].expand(-1, -1, 2, 2) / 4).mean((2, 3))


@pytest.mark.parametrize("optimizer", [sgd, lambda parameters: torch.optim.AdamW(parameters, 0.01, eps=1e-3)])
def test_parameters_of_any_shape_layout_and_dtype(cluster, optimizer):
    def script(run):
        model, made = run.prepared(Odd(), lambda all: optimizer([p for p in all if p.requires_grad]))
        run.backward(model, 9)
        norm = run.engine.clip_grad_norm(made, 0.5).float()
        weights = run.train(model, made)
        state = run.engine.full_optimizer_state_dict(made)
        moments = state and [
            entry.get("exp_avg", entry.get("momentum_buffer")) for entry in state["state"].values()
        ]
        moments = run.engine.broadcast(moments)
        return norm, weights, [moment for moment in moments if moment.numel()]

    cluster.assert_parity(script)


def test_a_model_in_bf16_trains_in_bf16(cluster):
    def script(run):
        model, optimizer = run.prepared(Net().bfloat16())
        for seed in range(2):
            x, y = run.batch(seed)
            run.engine.backward(mse(model(x.bfloat16()), y))
            run.engine.clip_grad_norm(optimizer, 1.0)
            run.step(optimizer)
        return run.weights(model)

    cluster.assert_parity(script, 0.02)


class Stock(nn.Module):
    """Layers that reach for their weights in unusual ways."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(7, 8, padding_idx=0)
        self.recurrent = nn.LSTM(8, 8, batch_first=True)
        layer = nn.TransformerEncoderLayer(8, 2, 12, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
        self.biases = nn.ParameterList(torch.rand(8) for _ in range(2))

    def forward(self, x):
        hidden = self.encoder(self.recurrent(self.table(x.argsort(1)))[0])
        hidden = self.normed(hidden.mean(1)) + self.biases[0] * self.biases[1]
        return nn.functional.linear(hidden, self.table.weight)[:, :5] / 4


def test_torchs_own_layers(cluster):
    def script(run):
        model, optimizer = run.prepared(Stock())
        weights = run.train(model, optimizer)
        with torch.no_grad():
            return weights, model.eval()(run.batch(0, rank=0)[0])

    cluster.assert_parity(script, 2e-6, **({"min_num_params": 50} if cluster.name == "fsdp" else {}))


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.SparseAdam])
def test_sparse_gradients(cluster, optimizer):
    def script(run):
        model, made = run.prepared(nn.Embedding(40, 5, sparse=True), lambda all: optimizer(list(all), 0.1))
        for seed in range(3):
            x, y = run.batch(seed)
            run.engine.backward(mse(model(x.argmax(1) + seed), y))
            run.step(made)
        return run.weights(model)

    cluster.assert_parity(script)


def test_in_place_operations_on_a_blocks_input_and_output(cluster):
    class InPlace(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(13, 13)

        def forward(self, x):
            return self.inner(x.relu_()).view(-1, 13)

    def build():
        return nn.Sequential(
            nn.Linear(7, 13),
            InPlace(),
            nn.ELU(inplace=False),
            nn.Linear(13, 13),
            InPlace(),
            InPlace(),
            nn.Linear(13, 5),
        )

    cluster.assert_parity(lambda run: run.train(*run.prepared(build())))


def test_a_model_may_return_any_object(cluster):
    class Policy(Net):
        def forward(self, x):
            return torch.distributions.Normal(self.head(self.stem(x)), 1.0)

    def script(run):
        model, optimizer = run.prepared(Policy())
        for seed in range(3):
            x, y = run.batch(seed)
            run.engine.backward(-model(x).log_prob(y).mean())
            run.step(optimizer)
        return run.weights(model)

    cluster.assert_parity(script)


@pytest.mark.parametrize("reentrant", [True, False])
def test_the_users_own_checkpointing_of_a_shared_block(cluster, reentrant):
    class Looping(Net):
        def features(self, x):
            x = self.stem(x)
            for block in (self.blocks[0], self.blocks[1], self.blocks[0]):
                x = checkpoint(block, x, use_reentrant=reentrant)
            return x

    cluster.assert_parity(lambda run: run.train(*run.prepared(Looping())))


def test_backward_may_name_its_inputs(cluster):
    def script(run):
        model, optimizer = run.prepared()
        run.engine.backward(run.loss(model, 0), inputs=[model.stem.weight, *model.blocks[1].parameters()])
        run.step(optimizer)
        return run.train(model, optimizer)

    cluster.assert_parity(script)


def normalised():
    return nn.Sequential(
        nn.Linear(7, 13), nn.BatchNorm1d(13), nn.Tanh(), nn.Linear(13, 5), nn.BatchNorm1d(5, momentum=None)
    )


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_buffers_follow_rank_zero_and_statistics_stay_fp32(cluster, precision):
    def script(run):
        model = normalised()
        model.register_buffer("marker", torch.rand(3))
        model, _ = run.prepared(model)
        for seed in range(2):
            x, y = run.batch(seed, rank=0) if run.is_reference else run.batch(seed)
            run.engine.forward_backward(model, x, y, mse)
        return {name: buffer.clone() for name, buffer in model.named_buffers()}

    cluster.assert_parity(
        script, 1e-6 if precision == "fp32" else 0.02, precision=precision, batch_statistics="per_rank"
    )


@pytest.mark.parametrize("recompute", [False, True])
def test_sync_bn_uses_the_combined_batch(cluster, recompute):
    def script(run):
        model, optimizer = run.prepared(normalised())
        weights = run.train(model, optimizer)
        with torch.no_grad():
            return weights, model.eval()(run.batch(0, rank=0)[0])

    cluster.assert_parity(script, sync_bn=True, activation_checkpointing=recompute and [nn.BatchNorm1d])


def test_a_meta_model_gets_the_weights_that_one_process_would_draw(cluster):
    class Rescaled(Net):
        def __init__(self):
            super().__init__()
            self.reset_parameters()

        def reset_parameters(self):
            nn.init.normal_(self.blocks[1].up.weight, std=0.1)

    def script(run):
        with torch.device(run.engine.device if run.is_reference else "meta"):
            model = Rescaled()
        return run.train(*run.prepared(model))

    cluster.assert_parity(script)


def test_a_meta_tensor_that_nothing_initialises_is_named(cluster):
    def script(run):
        with torch.device("meta"):
            model = Net()
            model.gain = nn.Parameter(torch.ones(13))
        run.prepared(model)

    assert all(
        "'gain' was built on the meta device" in text for text in cluster.errors(script, ShardwiseError)
    )


def test_models_that_share_layers_are_prepared_together(cluster):
    def build():
        trunk = nn.Sequential(nn.Linear(7, 13), Block())
        return [nn.Sequential(trunk, nn.Linear(13, 5)) for _ in range(2)]

    def script(run):
        both, optimizer = run.prepared(nn.ModuleList(build()))
        for seed in range(3):
            run.engine.backward(run.loss(both[0], seed) + run.loss(both[1], seed + 5))
            run.step(optimizer)
        return run.weights(both)

    cluster.assert_parity(script)
    assert all(
        "nn.ModuleList" in text or "sharded already" in text
        for text in cluster.errors(lambda run: list(map(run.prepared, build())), ShardwiseError)
    )


def test_a_frozen_teacher_and_a_student(cluster):
    def script(run):
        teacher = run.engine.prepare(Net().requires_grad_(False))
        student, optimizer = run.prepared()
        for seed in range(3):
            x, _ = run.batch(seed)
            run.engine.backward(mse(student(x), teacher(x)))
            run.step(optimizer)
        return run.weights(student), run.weights(teacher)

    cluster.assert_parity(script)


def test_load_state_dict_takes_whole_weights(cluster):
    def script(run):
        model, optimizer = run.prepared()
        run.loss(model, 0)
        torch.manual_seed(7)
        model.load_state_dict(Net().state_dict())
        return run.train(model, optimizer)

    cluster.assert_parity(script)


def test_full_state_dict_is_a_plain_copy_on_rank_zero(cluster):
    def script(run):
        model, optimizer = run.prepared()
        state = run.engine.full_state_dict(model)
        before = copy.deepcopy(state)
        run.train(model, optimizer)
        assert_close(state, before, 0)
        assert all(type(value) is torch.Tensor and value.device.type == "cpu" for value in state.values())
        return list(state)

    assert cluster.run(script) == [list(Net().state_dict())] + [[]] * (cluster.size - 1)


def test_release_gives_back_a_plain_model_that_can_be_prepared_again(cluster):
    def script(run):
        model, optimizer = run.prepared()
        run.train(model, optimizer, [0])
        if not run.is_reference:
            run.engine.release(model)
            assert type(model) is Net
            assert all(type(parameter) is nn.Parameter for parameter in model.parameters())
        twin = copy.deepcopy((model, optimizer.state_dict()["state"]))
        run.train(*run.engine.prepare(model, optimizer), [1])
        return twin[0](run.batch(0, rank=0)[0]).detach(), twin[1], run.weights(model)

    cluster.assert_parity(script, activation_checkpointing=True)


DIFFERENCES = {
    "'head.weight' (5, 13)": lambda model, optimizer: setattr(model, "head", nn.Linear(13, 6)),
    "'stem.bias' (13,) torch.float32 frozen": lambda model, optimizer: model.stem.bias.requires_grad_(False),
    "lr=0.1": lambda model, optimizer: optimizer.param_groups[0].update(lr=0.1),
}


@pytest.mark.parametrize("named", DIFFERENCES)
def test_ranks_that_build_different_models_are_told_the_first_difference(several, named):
    def script(run):
        model = Net()
        optimizer = sgd(model.parameters())
        if run.engine.rank == 1:
            DIFFERENCES[named](model, optimizer)
        run.engine.prepare(model, optimizer)

    assert all(named in text and "rank 1 has" in text for text in several.errors(script, ShardwiseError))


def test_a_call_on_one_rank_alone_is_an_error_on_all(several):
    def script(run):
        model, optimizer = run.prepared()
        if run.engine.rank == 0:
            run.engine.full_state_dict(model)
        run.train(model, optimizer)

    assert all(
        "'full_state_dict'" in text and "All ranks must call" in text
        for text in several.errors(script, ShardwiseError)
    )
