"""`assert_parity` passes what is right, catches what is wrong, and blames only what it has evidence for."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shardwise import ConfigError
from shardwise.engines import registry
from shardwise.engines.data_parallel.parallelism import DataParallel, ShardedGradients
from shardwise.testing import assert_parity


def net(*middle):
    return lambda: nn.Sequential(nn.Linear(5, 7), *(make() for make in middle), nn.Tanh(), nn.Linear(7, 3))


def batches(rows=7):
    generator = torch.Generator().manual_seed(0)
    return [tuple(torch.randn(rows, width, generator=generator) for width in (5, 3)) for _ in range(3)]


def verdict(model, loss_fn=F.mse_loss, *optimizer, data=None, planted=None, **options):
    """On a rank: the failure's message, or None."""
    if planted is not None:
        registry.register_parallelism("planted", planted)
        options["engines"] = ["ddp", "planted"]
    try:
        assert_parity(
            model,
            data or batches(),
            loss_fn,
            *optimizer,
            world_size=torch.distributed.get_world_size(),
            **options,
        )
    except AssertionError as error:
        return str(error)
    finally:
        registry._entries().pop("planted", None)
    return None


@pytest.fixture
def check(ranks):
    def run(*args, size=2, **kwargs):
        first, *others = ranks(size).run(verdict, *args, **kwargs)
        assert others == [first] * (size - 1)
        return first

    return run


def causes(message):
    return [line.removeprefix("Likely cause: ") for line in message.splitlines() if line.startswith("Likely")]


def test_every_engine_passes_with_uneven_shares_and_clipping(check):
    engines = ["ddp", "oss", "sharded_ddp", "fsdp", "pipeline", "auto"]
    assert check(net(lambda: nn.Linear(7, 7)), size=3, engines=engines, clip_norm=0.1) is None


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_passes_and_an_overflowed_batch_is_taken_again(check, precision):
    assert check(net(), engines="sharded_ddp", precision=precision, scaler={"init_scale": 2.0**21}) is None


def test_adam_on_a_gradient_of_pure_rounding_is_no_mismatch(check):
    class Attention(nn.Module):  # its bias on the keys changes no output
        def __init__(self):
            super().__init__()
            self.inner = nn.MultiheadAttention(8, 2, batch_first=True)

        def forward(self, x):
            return self.inner(x, x, x)[0]

    data = [(torch.randn(4, 6, 8), torch.randn(4, 6, 8)) for _ in range(3)]
    adam = lambda model: torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-12)  # noqa: E731
    assert check(Attention(), F.mse_loss, adam, data=data, engines="fsdp") is None


class NeverReduces(DataParallel):
    def spread(self, model, optimizers):
        super().spread(model, optimizers)
        self.reducer.remove([list(model.parameters())[-1]])


class Sums(DataParallel):
    def __init__(self, *args):
        super().__init__(*args)
        self.loss_factor = float(self.world.size)


class ForgetsToGatherLater(ShardedGradients):
    steps = 0

    def publish(self, parameters):
        self.steps += 1
        if self.steps == 1:
            super().publish(parameters)


class SkipsTheSecondStep(DataParallel):
    steps = 0

    def update(self, optimizer, step):
        self.steps += 1
        if self.steps != 2:
            step()


@pytest.mark.parametrize(
    ("planted", "first"),
    [
        (NeverReduces, "at step 1, the gradient of '3.bias' is off by"),
        (Sums, "at step 1, the gradient of '0.weight' is 2 times the plain one"),
        (SkipsTheSecondStep, "at step 2, the weight '0.weight' is off by"),
        (ForgetsToGatherLater, "at step 3, the gradient of '0.weight' is off by"),
    ],
)
def test_a_planted_fault_is_caught_where_it_first_shows_and_idle_dropout_is_not_blamed(check, planted, first):
    adam = lambda model: torch.optim.Adam(model.parameters(), lr=0.05)  # noqa: E731  # which hides a wrong scale
    message = check(net(lambda: nn.Dropout(0.0)), F.mse_loss, adam, planted=planted)
    assert f"planted: {first}" in message
    assert [cause[:11] for cause in causes(message)] == ["the engine."]
    assert [line.split()[:2] for line in message.splitlines()[3:5]] == [
        ["ddp", "ok"],
        ["planted", "MISMATCH"],
    ]


def test_dropout_is_named_and_its_remedy_works(check):
    model = net(lambda: nn.Dropout(0.5))
    (cause,) = causes(check(model, engines="ddp"))
    assert cause.startswith("dropout.")
    assert "'1' (Dropout)" in cause
    assert check(model, engines="ddp", training=False) is None


def test_batchnorm_is_named_and_its_remedy_works(check):
    model = net(lambda: nn.BatchNorm1d(7))
    (cause,) = causes(check(model, engines="ddp", sync_bn=False))
    assert cause.startswith("BatchNorm.")
    assert "'1' (BatchNorm1d)" in cause
    assert check(model, engines="fsdp") is None


def test_synchronised_batchnorm_is_not_blamed_for_a_faulty_engine(check):
    (cause,) = causes(check(net(lambda: nn.BatchNorm1d(7)), planted=Sums, sync_bn=True))
    assert cause.startswith("the engine.")


def test_several_causes_are_all_found(check):
    model = net(lambda: nn.Dropout(0.5), lambda: nn.BatchNorm1d(7))
    found = causes(check(model, nn.MSELoss(reduction="sum"), engines="oss", batch_statistics="per_rank"))
    assert [cause.split(".")[0] for cause in found] == [
        "dropout",
        "BatchNorm",
        "the loss is a sum, not a mean",
    ]


def test_a_mean_over_tokens_is_told_from_a_mean_over_samples(check):
    data = [(torch.randn(6, 5), torch.tensor([0, -100, -100, 1, 2, 0]))]
    assert check(net(), F.cross_entropy, data=data, engines="ddp") is None
    (cause,) = causes(check(net(), F.cross_entropy, data=data, engines="ddp", batch_statistics="per_rank"))
    assert cause.startswith("the loss is not a mean over samples.")


def test_a_model_that_mixes_samples_is_not_taken_for_batchnorm(check):
    (cause,) = causes(check(net(lambda: nn.Softmax(dim=0)), engines="ddp", batch_statistics="per_rank"))
    assert cause.startswith("the model mixes the samples")


def test_a_buffer_that_follows_the_batch_is_named(check):
    class Watching(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(()))

        def forward(self, x):
            self.total += x.detach().sum()
            return x

    (cause,) = causes(check(net(Watching), engines="ddp", batch_statistics="per_rank"))
    assert cause.startswith("the buffer '1.total' is updated from the batch")


class Normalised(torch.optim.Optimizer):
    """Divides by the norm of all gradients, or of each."""

    def __init__(self, parameters, across_tensors):
        super().__init__(parameters, {"across_tensors": across_tensors})
        self.elementwise = not across_tensors  # which is false
        self.shapes = [parameter.shape for parameter in self.param_groups[0]["params"]]

    @torch.no_grad()
    def step(self, closure=None):
        (group,) = self.param_groups
        trained = [parameter for parameter in group["params"] if parameter.grad is not None]
        # So that `prepare` cannot try a tiny copy, and refuse it.
        assert self.elementwise or all(parameter.shape in self.shapes for parameter in trained)
        total = sum(parameter.grad.square().sum() for parameter in trained) ** 0.5
        for parameter in trained:
            parameter -= 0.1 * parameter.grad / (total if group["across_tensors"] else parameter.grad.norm())


@pytest.mark.parametrize(
    ("across", "words"), [(True, "keeps statistics across tensors"), (False, "says `elementwise")]
)
def test_an_optimizer_that_cannot_be_sharded_is_named(check, across, words):
    model = lambda: nn.Sequential(nn.Linear(5, 40), nn.Linear(40, 3))  # noqa: E731
    message = check(model, F.mse_loss, lambda m: Normalised(m.parameters(), across), engines=["ddp", "oss"])
    (cause,) = causes(message)
    assert cause.startswith(f"Normalised {words}")
    assert "\noss: at step 1, the weight" in message


def test_an_engine_that_refuses_the_model_fails_with_its_reason(check):
    message = check(lambda: nn.Sequential(nn.Linear(5, 3)), engines="pipeline")
    assert "pipeline  refused" in message
    assert "too few for 2 stages" in message


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"batches": []}, "no batch"),
        ({"batches": batches()[0]}, "goes in a list"),
        ({"batches": batches(1)}, "without a sample"),
        ({"engines": []}, "no engine"),
        ({"engines": "fspd"}, "Did you mean 'fsdp'"),
        ({"engines": "ddp", "shard_size": 2}, "belongs to engine 'fsdp'"),
        ({"optimizer": torch.optim.SGD(net()().parameters())}, "a function that makes the optimizer"),
        ({"tolerance": 0}, "between 0 and 1"),
    ],
)
def test_bad_input_is_refused_before_any_rank_starts(changes, words):
    with pytest.raises(ConfigError, match=words):
        assert_parity(**{"model": net(), "batches": batches(), "loss_fn": F.mse_loss} | changes)
