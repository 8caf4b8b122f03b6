"""Losses that do without the logits: `chunked_loss`, and one that reads the head's weight itself."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.engines.conformance.harness import Block, assert_close

CLASSES = 41


class Language(nn.Module):
    """Its head is tied to its embedding, and caps the logits."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(CLASSES, 7), nn.Linear(7, CLASSES, bias=False)
        self.blocks = nn.ModuleList(Block(7) for _ in range(2))
        self.head.weight = self.embedding.weight

    def forward(self, tokens, loss=None):
        hidden = self.blocks[1](self.blocks[0](self.embedding(tokens.clamp(min=0))))
        return (
            hidden
            if loss == "none"
            else torch.tanh(self.head(hidden) / 3) * 3
            if loss is None
            else loss(self, hidden)
        )


def tokens(run, seed):
    """Each rank and microbatch has another number of targets."""
    draws = run.rows(seed, 6)
    return (draws.abs() * 97 % CLASSES).long().masked_fill(draws > seed % 3 - 0.5, -100)


def next_token(logits, batch):
    return functional.cross_entropy(logits[:, :-1].reshape(-1, CLASSES), batch[:, 1:].flatten())


def training(loss_of):
    def script(run):
        warnings.filterwarnings("error", "chunked_loss")
        model, optimizer = run.prepared(Language())
        for step in range(5):
            microbatches = [(tokens(run, 2 * step + at),) for at in range(1 + step % 2)]
            for (batch,) in run.engine.accumulate(microbatches):
                with run.engine.autocast():
                    loss = loss_of(model, batch)
                run.engine.backward(loss)
            run.step(optimizer)
        return run.weights(model)

    return script


def after_the_model(model, batch):
    return next_token(model(batch), batch)


def in_the_model(model, batch):
    return model(batch, lambda model, hidden: next_token(model.head(hidden), batch))


@pytest.mark.parametrize("loss_of", [after_the_model, in_the_model])
def test_a_chunked_loss_is_the_mean_over_all_ranks_and_microbatches(cluster, loss_of):
    cluster.assert_parity(training(loss_of), chunked_loss=True)


@pytest.mark.parametrize("name", ["fsdp"])
@pytest.mark.parametrize(
    "options",
    [{"wrap": ["Block", "Linear"]}, {"activation_checkpointing": True, "cpu_offload": True}],
    ids=["small units", "recomputed"],
)
def test_it_needs_no_weight_of_a_unit_that_is_freed(cluster, options):
    cluster.assert_parity(training(after_the_model), chunked_loss=True, **options)


@pytest.mark.parametrize("name", ["ddp"])
def test_it_runs_in_a_compiled_model(cluster):
    def compiled(model, batch):
        return in_the_model(torch.compile(model, backend="eager"), batch)

    cluster.assert_parity(training(compiled), chunked_loss=True)


@pytest.mark.parametrize("name", ["sharded_ddp", "fsdp"])
def test_it_bears_the_loss_scale(cluster):
    options = {"precision": "fp16", "master_weights": True, "scaler": {"init_scale": 1024}}
    script = training(after_the_model)
    assert_close(cluster.run(script, chunked_loss=True, **options), cluster.run(script, **options), 1e-3)


class Fused(torch.autograd.Function):
    """As the libraries' kernels: each row's loss from the hidden states and the weight, which it saves."""

    @staticmethod
    def forward(ctx, hidden, weight, targets):
        ctx.save_for_backward(hidden, weight, targets)
        return functional.cross_entropy(hidden @ weight.T, targets, reduction="none")

    @staticmethod
    def backward(ctx, gradient):
        hidden, weight, targets = ctx.saved_tensors
        of_logits = ((hidden @ weight.T).softmax(1) - functional.one_hot(targets, CLASSES)) * gradient[
            :, None
        ]
        return of_logits @ weight, of_logits.T @ hidden, None


def fused(model, hidden, batch):
    return Fused.apply(hidden.flatten(0, 1), model.head.weight, batch.flatten().clamp(min=0)).mean()


@pytest.mark.parametrize("name", ["fsdp"])
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("is_a_unit", [False, True])
def test_a_fused_loss_may_read_the_heads_weight_outside_its_module(cluster, inside, is_a_unit):
    def script(run):
        model = Language()
        model.head = nn.Linear(7, CLASSES, bias=False)
        model, optimizer = run.prepared(model)
        for seed in range(3):
            batch = tokens(run, seed)
            if inside:
                loss = model(batch, lambda model, hidden, batch=batch: fused(model, hidden, batch))
            else:
                loss = fused(model, model(batch, "none"), batch)
            run.engine.backward(loss)
            run.step(optimizer)
        return run.weights(model)

    cluster.assert_parity(script, wrap=["Block", "Linear"] if is_a_unit else None)
