"""Code that reads or edits split layers, or their outputs, gives the plain result or an error."""

import copy
import gc
import inspect
import io
import warnings

import pytest
import torch
from torch import nn

from shardwise import PeerError, ShardwiseError
from tests.engines.conformance.harness import Cluster, mse, on_rank
from tests.engines.pipeline.test_parity import Apply

TENSOR = {"tensor_parallel": {"size": 2, "plan": {"0": "colwise", "2": "rowwise"}}}


@pytest.fixture
def two(ranks):
    return Cluster(ranks(2), "ddp", TENSOR)


def mlp(between=torch.tanh):
    return nn.Sequential(
        nn.Linear(7, 8), Apply(between), nn.Linear(8, 6), nn.ELU(inplace=True), nn.Linear(6, 5)
    )


def torch_clipping(model):
    return nn.utils.clip_grad_norm_(model.parameters(), 0.1)


@torch.no_grad()
def edits(model):
    model[0].weight[5] = 0
    model[2].weight.data[:, 3:6].mul_(torch.arange(3))
    model[0].bias.grad[::3] = 1
    model[2].weight.grad = torch.ones(6, 8)
    torch._foreach_mul_(list(model.parameters()), 0.9)
    return model[0].weight.clone()


def swap(model):
    kept = [parameter.data for parameter in model.parameters()]
    for parameter in model.parameters():
        parameter.data = torch.ones(parameter.shape)
    output = model(torch.ones(1, 7)).detach()
    for parameter, values in zip(model.parameters(), kept, strict=True):
        parameter.data = values
    return output


def penalty(model):
    sum(parameter.square().sum() for parameter in model.parameters()).backward()
    return torch.autograd.grad(model(torch.ones(1, 7)).sum(), list(model.parameters()))


def teacher(model):
    return copy.deepcopy(model.cpu().float())(torch.ones(1, 7)).detach()


def reload(model):
    model.load_state_dict({key: value * 2 for key, value in copy.deepcopy(model.state_dict()).items()})


@pytest.mark.parametrize("habit", [torch_clipping, edits, swap, penalty, teacher, reload])
def test_split_weights_and_gradients_act_as_whole_ones(two, habit):
    def script(run):
        model, optimizer = run.prepared(mlp())
        results = []
        for seed in range(2):
            run.backward(model, seed)
            results.append(habit(model))
            run.step(optimizer)
        return results, run.weights(model)

    two.assert_parity(script, 1e-5, replicas=1)


@pytest.mark.parametrize("name", ["ddp", "fsdp", "pipeline"])
def test_hooks_from_before_and_after_prepare_see_whole_gradients(ranks, name):
    def script(run):
        model = mlp()
        handle = model[0].weight.register_hook(lambda gradient: gradient * torch.arange(8)[:, None])
        model[0].register_forward_hook(lambda _, __, output: output + torch.arange(8) / 8)
        model, optimizer = run.prepared(model)
        model[2].weight.register_hook(lambda gradient: gradient.flip(1))
        model[2].bias.register_hook(lambda gradient: gradient * torch.arange(6))
        for seed in range(2):
            run.engine.forward_backward(model, *run.batch(seed), mse)
            run.step(optimizer)
            handle.remove()
        return run.weights(model)

    Cluster(ranks(4), name, TENSOR).assert_parity(script, 1e-5, replicas=1 if name == "pipeline" else 2)


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_backward_reaches_split_and_whole_parameters_that_are_named_as_inputs(ranks, name):
    def script(run):
        model, optimizer = run.prepared(mlp())
        run.engine.backward(run.loss(model, 0), inputs=list(model.parameters())[::2])
        run.step(optimizer)
        return run.weights(model)

    Cluster(ranks(2), name, TENSOR).assert_parity(script, 1e-5, replicas=1)


def test_autograd_differentiates_from_and_by_a_split_activation(two):
    def script(run):
        seen = []
        model, _ = run.prepared(mlp(lambda x: seen.append(x) or x.tanh()))
        x = run.batch(0)[0].requires_grad_()
        by_both = torch.autograd.grad(model(x).sum(), [seen[0], x], retain_graph=True)
        return by_both, torch.autograd.grad(seen[0], x, torch.arange(8.0).expand(len(x), 8))

    two.assert_parity(script, 1e-5, replicas=1)


STATISTICS = {
    "centring": lambda: Apply(lambda x: x - 0.5 * x.mean(0)),
    "in place": lambda: Apply(lambda x: (2 * x).sub_(x.mean(0)).div_(1 + x.detach().std())),
    "covariance": lambda: Apply(lambda x: x + 0.1 * (x.T @ x / len(x)).sum(0)),
    "BatchNorm": lambda: nn.BatchNorm1d(8),
    "batch_norm": lambda: Apply(lambda x: nn.functional.batch_norm(x, None, None, training=True)),
}


@pytest.mark.parametrize("statistic", STATISTICS)
@pytest.mark.parametrize("style", ["colwise", "colwise_gather"])
@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_statistics_after_a_split_layer_are_the_whole_batchs(ranks, name, style, statistic):
    def script(run):
        model = nn.Sequential(nn.Linear(7, 8), STATISTICS[statistic](), nn.Tanh(), nn.Linear(8, 5))
        model, optimizer = run.prepared(model)
        for seed in range(4):
            output = model(run.batch(seed)[0])
            run.engine.backward(0.1 * output.square().sum() + (1 - output.var(0)).square().mean())
            run.step(optimizer)
        return run.weights(model)

    options = {"tensor_parallel": {"size": 2, "plan": {"0": style, "3": "rowwise"}}}
    Cluster(ranks(4), name, options).assert_parity(script, 1e-5, replicas=2)


def test_microbatches_weigh_a_loss_that_only_a_split_layers_output_goes_into(two):
    def script(run):
        model, optimizer = run.prepared(mlp())
        for (x,) in run.engine.accumulate([run.batch(0)[:1], [run.batch(1)[0][:3]]]):
            output = model(x)
            run.engine.backward(output[output > 0].square().mean())
        run.step(optimizer)
        return run.weights(model)

    two.assert_parity(script, 1e-5, replicas=1)


def test_a_compiled_model_runs_its_split_layers_as_they_are(two):
    def script(run):
        model, optimizer = run.prepared(mlp())
        return run.train(model if run.is_reference else torch.compile(model, backend="aot_eager"), optimizer)

    two.assert_parity(script, 1e-5, replicas=1)


def assigned(x):
    x = x * 2
    x[:, 2:6] = x[:, :4].tanh()
    return x


@pytest.mark.parametrize(
    "between",
    [
        assigned,
        nn.Dropout(0.5),
        nn.Dropout(0.5, inplace=True),
        nn.AlphaDropout(0.5),
        lambda x: x + torch.randn_like(x),
    ],
)
def test_assignments_and_random_numbers_on_a_split_activation_are_one_processs(two, between):
    def script(run):
        model, optimizer = run.prepared(mlp(between))
        torch.manual_seed(run.engine.rank)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "DTensor random operators")
            return run.train(model, optimizer)

    two.assert_parity(script, 1e-5, replicas=1)


def test_a_closed_engine_leaves_no_group_in_dtensors_caches(two):
    def script(run):
        model, optimizer = run.prepared(mlp())
        run.train(model, optimizer, [0])
        return model[0].weight.device_mesh

    def groups_held():
        mesh = on_rank(script, "ddp", TENSOR)
        gc.collect()
        return len(getattr(mesh, "_pg_registry", ()))

    assert two.pool.run(groups_held) == [0, 0]


def test_the_random_state_tracker_can_start_without_a_broadcast():
    from torch.distributed.tensor import _random

    assert not _random._rng_tracker
    assert list(inspect.signature(_random.OffsetBasedRNGTracker).parameters) == [
        "device_mesh",
        "run_state_sync",
    ]


def test_a_write_that_would_be_lost_and_a_save_of_one_ranks_part_are_refused(two):
    def written(x):
        x[:, 2:6].zero_()
        return x

    def save(run):
        torch.save(run.prepared(mlp())[0].state_dict(), io.BytesIO())

    texts = two.errors(lambda run: run.backward(run.prepared(mlp(written))[0], 0), ShardwiseError)
    assert all("colwise_gather" in text for text in texts)
    assert all("engine.full_state_dict" in text for text in two.errors(save, ShardwiseError))


class Failing(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())

    @staticmethod
    def backward(*_):
        raise torch.OutOfMemoryError("out of memory")


def skip_a_batch(run, failing):
    model, optimizer = run.prepared(nn.Sequential(nn.Linear(7, 7), mlp(), nn.Linear(5, 5)))
    for seed in range(3):
        fails = seed == 1 and run.engine.rank in failing
        with model[1][1].register_forward_hook(
            lambda _, __, x, fails=fails: Failing.apply(x) if fails else None
        ):
            try:
                run.engine.forward_backward(model, *run.batch(seed), mse)
                optimizer.step()
            except (torch.OutOfMemoryError, PeerError) as error:
                assert "out of memory" in str(error)  # noqa: PT017
                assert "stalled" not in str(error)  # noqa: PT017
                if len(failing) == 1:
                    return type(error)
        optimizer.zero_grad()
    return run.weights(model)


@pytest.mark.parametrize("name", ["ddp", "pipeline"])
def test_an_error_in_backward_is_skipped_by_all_or_heard_of_at_once(ranks, name):
    options = {"tensor_parallel": {"size": 2, "plan": {"1.0": "colwise", "1.2": "rowwise"}}}
    cluster = Cluster(ranks(2), name, options)
    cluster.assert_parity(lambda run: skip_a_batch(run, {0, 1}), replicas=1)
    assert cluster.run(lambda run: skip_a_batch(run, {0})) == [torch.OutOfMemoryError, PeerError]
