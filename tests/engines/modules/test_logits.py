"""Deferred logits give the loss and the gradients of computed ones, whatever a program does with them."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise.engines.modules.logits import Deferring

WIDTH, CLASSES = 6, 29
pytestmark = pytest.mark.filterwarnings("error:chunked_loss")


def flat(logits, targets, **options):
    return functional.cross_entropy(logits.reshape(-1, CLASSES), targets.flatten(), **options)


def outcome(program, *, defers, dtype=torch.float32, autocast=None, bias=True, trains=True, rows=5, seed=0):
    torch.manual_seed(seed)
    head, hidden = nn.Linear(WIDTH, CLASSES, bias, dtype=dtype), torch.randn(3, rows, WIDTH, dtype=dtype)
    targets = torch.randint(CLASSES, (3, rows)).masked_fill(torch.rand(3, rows) < 0.3, -100)
    head.requires_grad_(trains)
    if defers:
        Deferring(head)
    with torch.autocast("cpu", autocast, enabled=autocast is not None):
        loss = program(head(hidden.requires_grad_()), targets)
    loss.sum().backward()
    return loss, hidden.grad, [one.grad for one in head.parameters()]


def assert_as_plain(program, tolerance=1e-6, **how):
    actual, expected = (outcome(program, defers=defers, **how) for defers in (True, False))
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, equal_nan=True)


CHUNKED = {
    "mean": flat,
    "sum": lambda z, y: flat(z, y, reduction="sum") / 7,
    "each": lambda z, y: flat(z, y, reduction="none") * torch.arange(y.numel()) / 9,
    "smoothed": lambda z, y: flat(z, y, label_smoothing=0.2),
    "ignoring a class": lambda z, y: flat(z, y.clamp(min=0), ignore_index=0),
    "no target": lambda z, y: flat(z, torch.full_like(y, -100)),
    "module": lambda z, y: nn.CrossEntropyLoss()(z.flatten(0, 1), y.flatten()),
    "shifted": lambda z, y: flat(z[..., :-1, :].contiguous().float(), y[:, 1:]),
    "sliced": lambda z, y: flat(z[:, 2:].view(3, -1, CLASSES), y[:, 2:]),
    "selected": lambda z, y: functional.cross_entropy(z[y >= 0], y[y >= 0]),
    "capped": lambda z, y: flat(torch.tanh(z / 0.5) * 0.5, y),
    "scaled": lambda z, y: flat(3 * z.to(z.device, torch.float64), y),
    "twice": lambda z, y: flat(z, y) + flat(z * 2, y),
}


@pytest.mark.parametrize("program", CHUNKED.values(), ids=CHUNKED)
def test_a_cross_entropy_needs_no_whole_logits(program):
    assert_as_plain(program)


def test_any_batch_with_or_without_a_bias_or_a_frozen_head():
    hypothesis = pytest.importorskip("hypothesis")
    some = hypothesis.strategies

    @hypothesis.settings(max_examples=30)
    @hypothesis.given(some.sampled_from(list(CHUNKED)), some.booleans(), some.booleans(), some.integers(3, 9))
    def check(name, bias, trains, rows):
        assert_as_plain(CHUNKED[name], bias=bias, trains=trains, rows=rows, seed=rows)

    check()


@pytest.mark.parametrize("how", ["dtype", "autocast"])
@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
def test_in_16_bits_the_loss_is_as_exact_as_without(how, narrow):
    def program(z, y):
        return flat(z.float() if how == "dtype" else z, y)

    (loss, *gradients), (expected, *others) = (
        outcome(program, defers=one, **{how: narrow}) for one in (True, False)
    )
    torch.testing.assert_close(loss, expected, atol=1e-6, rtol=1e-6)
    torch.testing.assert_close(gradients, others, atol=torch.finfo(narrow).eps / 16, rtol=0)


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits.exp()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def edited(z, y):
    scaled, view = z * 2, z[:, 1:]
    view[..., 3] = -5.0
    z.mul_(0.5)
    return flat(z, y) + flat(scaled, y)


def hooked(z, y):
    z.register_hook(lambda gradient: gradient * 3)
    return flat(z, y)


WHOLE = {
    "z-loss": lambda z, y: flat(z, y) + z.logsumexp(-1).square().mean(),
    "class weights": lambda z, y: flat(z, y, weight=torch.linspace(1, 2, CLASSES)),
    "classes second": lambda z, y: functional.cross_entropy(z.transpose(1, 2), y),
    "some classes": lambda z, y: z[..., :4].square().mean(),
    "soft targets": lambda z, y: functional.cross_entropy(z[0], torch.eye(CLASSES)[:5]),
    "autograd function": lambda z, y: Kernel.apply(z / 2).mean() + flat(z, y),
    "edited": edited,
    "hooked": hooked,
}


@pytest.mark.parametrize("program", WHOLE.values(), ids=WHOLE)
def test_any_other_use_computes_them_and_says_so(program):
    with pytest.warns(UserWarning, match="saves no memory"):
        assert_as_plain(program)


@pytest.mark.parametrize("target", [-3, CLASSES, 5 * CLASSES])
def test_a_target_that_is_no_class_raises(target):
    with pytest.raises(RuntimeError, match="out of bounds"):
        outcome(lambda z, y: flat(z, torch.full_like(y, target)), defers=True)


def test_logits_that_are_read_after_a_step_are_those_from_before():
    head, hidden = nn.Linear(WIDTH, CLASSES), torch.randn(9, WIDTH)
    expected = head(hidden).detach()
    Deferring(head)
    with torch.no_grad():
        logits, twin = head(hidden), copy.deepcopy(head)
        head.weight.data.zero_()
        again = twin(hidden)
        hidden.zero_()
        torch.testing.assert_close([logits.numpy(), again.numpy()], [expected.numpy()] * 2)


def test_a_checkpoint_may_return_them_unless_it_is_reentrant():
    head, hidden, targets = (
        nn.Linear(WIDTH, CLASSES),
        torch.randn(9, WIDTH, requires_grad=True),
        torch.arange(9),
    )
    expected = torch.func.grad(lambda rows: flat(head(rows), targets))(hidden)
    Deferring(head)
    flat(checkpoint(head, hidden, use_reentrant=False), targets).backward()
    transformed = torch.func.grad(lambda rows: flat(head(rows), targets))(hidden)
    torch.testing.assert_close([hidden.grad, transformed], [expected] * 2)
    with pytest.raises(shardwise.ShardwiseError, match="use_reentrant=False"):
        flat(checkpoint(head, hidden, use_reentrant=True), targets)


def test_the_peak_does_not_grow_with_rows_times_classes():
    def peak(chunked_loss):
        with shardwise.create_engine("single", chunked_loss=chunked_loss, device="cpu") as engine:
            model = engine.prepare(nn.Sequential(nn.Embedding(8, 32), nn.Linear(32, 2048)))
            tokens = torch.randint(8, (512,))
            with (
                warnings.catch_warnings(action="ignore"),
                torch.autograd.profiler.profile(profile_memory=True) as seen,
            ):
                engine.forward_backward(model, tokens, tokens, functional.cross_entropy)
        events = sorted(
            (e.start_ns(), e.nbytes()) for e in seen.kineto_results.events() if e.name() == "[memory]"
        )
        return torch.tensor([nbytes for _, nbytes in events]).cumsum(0).max() / (512 * 2048 * 4)

    assert peak(False) > 2.9
    assert peak(True) < 0.4


def test_a_model_without_a_plain_output_layer_is_refused():
    engine = shardwise.create_engine("single", chunked_loss=True)
    with engine, pytest.raises(shardwise.ConfigError, match=r"plain nn\.Linear"):
        engine.prepare(nn.Conv1d(2, 9, 1))
