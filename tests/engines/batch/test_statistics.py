"""A statistic that feeds back into rows or a buffer is the whole batch's, and what cannot be is refused."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.engines.batch.programs import (
    LAYERS,
    Centred,
    loaded_batches,
    network,
    own_batches,
    samples,
    state_of,
    train,
)
from tests.engines.conformance.harness import Block, Cluster
from tests.engines.pipeline.test_parity import Apply


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_over_a_loader_that_ends_on_a_filler(three, name):
    three.assert_parity(
        lambda run: train(run, network(LAYERS[name]()), loaded_batches(run), F.mse_loss), 2e-5
    )


class Around(Block):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return super().forward(self.layer(x))


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_inside_sharded_and_recomputed_blocks(sharded, name):
    def script(run):
        return train(run, network(Around(LAYERS[name]())), own_batches(run), F.mse_loss, plain=True)

    sharded.assert_parity(script, 2e-5, activation_checkpointing=[Around])


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_statistic_inside_the_programs_own_checkpoint(two, reentrant):
    class Checkpointed(Around):
        def forward(self, x):
            return checkpoint(self.layer, x, use_reentrant=reentrant)

    def script(run):
        return train(run, network(Checkpointed(Around(Centred()))), own_batches(run), F.mse_loss)

    two.assert_parity(script, 2e-5)


def test_inputs_that_are_normalised_before_the_model(three):
    def script(run):
        model = network()
        batches = (((x - x.mean(0)) / (x.std() + 1), y) for x, y in loaded_batches(run))
        return train(run, model, batches, F.mse_loss)

    three.assert_parity(script, 1e-5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["FakeQuantize", "FusedMovingAvgObsFakeQuantize"])
def test_a_quantization_observer_sees_all_samples(two, kind):
    def script(run):
        from torch.ao import quantization

        model = nn.Sequential(getattr(quantization, kind)(), nn.Linear(7, 5))
        return train(run, model, own_batches(run), F.mse_loss)

    two.assert_parity(script, 1e-5)


@pytest.mark.parametrize("engine", ["ddp", "sharded_ddp", "fsdp"])
def test_max_norm_rescales_the_rows_that_any_rank_looks_up(ranks, engine):
    def script(run):
        batches = ((x.argmax(1), y) for x, y in own_batches(run))
        return train(run, nn.Sequential(nn.Embedding(7, 7, max_norm=1.0), network()), batches, F.mse_loss)

    Cluster(ranks(2), engine, {}).assert_parity(script, 1e-5)


class Late(Block):
    """Begins to take a statistic after the first steps."""

    flag = False

    def __init__(self):
        super().__init__()
        self.is_on = False

    def forward(self, x):
        return super().forward(x - x.mean(0) if self.is_on or Late.flag else x)


def switched_later(run, switch):
    model, optimizer = run.prepared(network(late := Late()))
    Late.flag = False
    for step, (x, y) in enumerate(own_batches(run, 6)):
        step == 3 and switch(late)
        run.engine.backward(F.mse_loss(model(x), y))
        run.step(optimizer)
    return state_of(run, model)


def test_a_statistic_that_an_attribute_switches_on_later(two):
    two.assert_parity(lambda run: switched_later(run, lambda late: setattr(late, "is_on", True)), 1e-5)


def test_a_statistic_that_began_unseen_is_an_error(two):
    texts = two.errors(lambda run: switched_later(run, lambda _: setattr(Late, "flag", True)))
    assert all("has begun to reduce over the batch" in text for text in texts)


def test_activations_that_leave_by_a_hook_stay_rows(two):
    def script(run):
        model, kept = network(), []
        model[1].up.register_forward_hook(lambda module, args, output: kept.append(output.tanh()))
        return train(
            run, model, own_batches(run), lambda out, y: F.mse_loss(out, y) + 0.01 * kept.pop().square().sum()
        )

    two.assert_parity(script, 1e-5)


def test_what_one_rank_logs_sends_nothing(two):
    def script(run):
        def log(values):
            if run.engine.rank == 0:
                assert ((values - values.mean(0)) / values.std()).abs().median().item() >= 0
            run.is_reference or dist.barrier()

        model = network()
        model[1].up.register_forward_hook(lambda module, args, output: log(output))
        return train(run, model, own_batches(run), lambda out, y: log(out) or F.mse_loss(out, y))

    two.assert_parity(script, 1e-5)


class TimeFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.LSTM(1, 6), nn.Linear(6, 5)

    def forward(self, steps, mask):
        states = self.rnn(steps)[0] * states_weights(mask)
        return self.head(states.sum(0) / mask.sum(0) + states.softmax(0)[0])


def states_weights(mask):
    return mask.expand(-1, -1, 6)


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.each, self.head = nn.Linear(1, 6), nn.Linear(6, 5)

    def forward(self, steps, mask):
        return self.head(self.each(steps).tanh().mean(0))


@pytest.mark.parametrize("kind", [TimeFirst, Pooled])
def test_a_mean_over_time_in_the_first_dimension_is_no_statistic(two, kind):
    def script(run):
        model, optimizer = run.prepared(kind())
        for x, y in own_batches(run, sizes=(3, 3)):
            steps = x.T[..., None].contiguous()
            run.engine.backward(F.mse_loss(model(steps, (steps > -1).float()), y))
            run.step(optimizer)
        return state_of(run, model)

    two.assert_parity(script, 1e-5)


class Experts(nn.Module):
    """Its counts and offsets are each rank's own."""

    def __init__(self):
        super().__init__()
        self.gate, self.weights = nn.Linear(13, 3), nn.Parameter(torch.randn(3, 13, 13) / 4)

    def forward(self, x):
        scores, chosen = self.gate(x).softmax(-1).max(-1)
        order, out = chosen.argsort(), torch.zeros(x.shape)
        stops = F.one_hot(chosen, 3).sum(0).cumsum(0)
        for expert, rows in enumerate(order.tensor_split(stops[:-1])):
            out.index_add_(0, rows, x[rows] @ self.weights[expert] * scores[rows, None])
        return out


def test_routing_tokens_to_experts_is_no_statistic(three):
    three.assert_parity(lambda run: train(run, network(Experts()), own_batches(run), F.mse_loss), 1e-5)


REFUSED = {
    "pairs": (lambda out, y: F.cross_entropy(out @ y.T, torch.arange(len(y))), "all_gather"),
    "differences of pairs": (lambda out, y: (out[:, None] - out[None]).square().mean(), "all_gather"),
    "distances": (lambda out, y: torch.cdist(out, y).mean(), "all_gather"),
    "the hardest": (lambda out, y: (out - y).square().sum(1).topk(2).values.mean(), "topk"),
    "median": (lambda out, y: (out - y).abs().median(), "median"),
    "softmax": (lambda out, y: (out[:, 0].softmax(0) * y[:, 0]).sum(), "softmax"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_needs_all_samples_in_one_place_is_refused_with_its_line(two, name):
    loss, word = REFUSED[name]
    for text in two.errors(lambda run: train(run, network(), own_batches(run, 1), loss)):
        assert f", line {loss.__code__.co_firstlineno})" in text
        assert word in text


def test_the_diagonal_of_pairs_is_rows(two):
    two.assert_parity(
        lambda run: train(run, network(), own_batches(run), lambda out, y: (out @ y.T).diag().mean())
    )


def test_samples_in_a_buffer_are_refused(two):
    class Queue(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("last", torch.zeros(2, 13))

        def forward(self, x):
            self.last[:] = x[:2].detach()
            return x

    texts = two.errors(lambda run: train(run, network(Queue()), own_batches(run), F.mse_loss))
    assert all("persistent=False" in text for text in texts)


@pytest.mark.parametrize(("engine", "size"), [("single", 1), ("ddp", 2), ("pipeline", 2)])
def test_batchnorm_in_microbatches_is_refused_unless_it_may_be_each_ones_own(ranks, engine, size):
    def script(run):
        model, _ = run.prepared(network(nn.BatchNorm1d(13)))
        for x, y in run.engine.accumulate([samples(8), samples(8, 1)]):
            run.engine.forward_backward(model, x, y, F.mse_loss)
        return True

    def error(run):
        with pytest.raises(Exception, match=r"BatchNorm.*per_rank") as caught:
            script(run)
        return caught.type.__module__

    cluster = Cluster(ranks(size), engine, {})
    assert set(cluster.run(error)) == {"shardwise.engines.errors"}
    assert all(cluster.run(script, batch_statistics="per_rank"))


def test_per_rank_leaves_one_statistic_to_each_rank(two):
    def script(run):
        model, optimizer = run.prepared(network())
        for rank in run.ranks:
            x, y = samples(4, rank)
            out = model(x)
            with torch.enable_grad() if run.is_reference else run.engine.per_rank():
                loss = (out - y).abs().median()
            run.engine.backward(loss / len(run.ranks))
        run.step(optimizer)
        return state_of(run, model)

    two.assert_parity(script)


class Kernel(torch.autograd.Function):
    """Fills a new tensor out of torch's sight, as one in Triton or CUDA does."""

    @staticmethod
    def forward(_, x):
        result = torch.empty(tuple(x.shape), device=x.device)
        return result.copy_(torch.tensor(x.tolist())).mul_(2)

    @staticmethod
    def backward(_, gradient):
        return 2 * gradient


HIDING = {
    "kernel": lambda: Apply(Kernel.apply),
    "kernel in a module": lambda: Apply(lambda x: Kernel.apply(x).tanh().view(-1, 13)),
    "scripted": lambda: torch.jit.script(nn.Sequential(nn.Linear(13, 13), nn.Tanh())),
    "vmap": lambda: Apply(torch.vmap(torch.sin)),
    "reentrant": lambda: Apply(lambda x: checkpoint(torch.sin, x, use_reentrant=True)),
    "compiled": lambda: Apply(torch.compile(lambda x: x.sin(), backend="aot_eager")),
}


@pytest.mark.parametrize("name", HIDING)
def test_samples_are_found_again_after_code_that_cannot_be_seen_into(two, name):
    def loss(out, _):
        return 0.1 * out.square().sum() + (1 - out.var(0)).square().mean()

    def script(run):
        model = nn.Sequential(nn.Linear(7, 13), HIDING[name](), Centred(), nn.Linear(13, 5))
        return train(run, model, own_batches(run, 4), loss)

    two.assert_parity(script, 1e-5)
