"""Ranks that were seeded alike draw other noise for their samples, and the same for the whole batch."""

import random

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

from tests.engines.batch.programs import network, samples
from tests.engines.conformance.harness import Block, assert_close


def seed():
    torch.manual_seed(0), random.seed(0), numpy.random.seed(0)


class Noisy(Block):
    def __init__(self):
        super().__init__()
        self.draws = []

    def forward(self, x):
        keep, on_weights, on_rows = torch.rand([]), torch.randn(13), torch.randn_like(x)
        dropped = F.dropout(x, 0.5)
        self.draws.append(([keep, on_weights], [on_rows, dropped.detach() == 0]))
        return super().forward(dropped * keep + 0.1 * on_weights + 0.1 * on_rows)


def noisy_run(run, model, steps=4):
    model, optimizer = run.prepared(model)
    seed()
    for _ in range(steps):
        x, y = samples(4)
        run.engine.backward(F.mse_loss(model(x), y))
        run.step(optimizer)
    return run.weights(model), torch.rand(3)


def differ(first, second):
    return all(not torch.equal(a, b) for a, b in zip(first, second, strict=True))


def test_noise_for_rows_differs_and_a_draw_for_the_batch_does_not(two):
    def script(run):
        return noisy_run(run, network(noisy := Noisy()))[1], noisy.draws

    (after, draws), (others_after, others) = two.run(script)
    assert torch.equal(after, others_after)
    for (whole, rows), (others_whole, others_rows) in zip(draws, others, strict=True):
        assert_close(whole, others_whole, 0)
        assert differ(rows, others_rows)
    assert differ(draws[-1][0] + draws[-1][1], draws[-2][0] + draws[-2][1])


def test_dropout_differs_after_its_module_is_no_longer_watched(two):
    def script(run):
        model, masks = network(dropout := nn.Dropout()), []
        dropout.register_forward_hook(lambda module, args, output: masks.append(output == 0))
        noisy_run(run, model)
        return masks

    first, second = two.run(script)
    assert differ(first, second)
    assert differ(first[1:], first[:-1])


@pytest.mark.parametrize("how", ["option", "reentrant", "not reentrant"])
def test_a_recomputation_draws_what_the_forward_drew(two, how):
    class Holder(nn.Module):
        def __init__(self, recomputes):
            super().__init__()
            self.inner, self.recomputes = Noisy(), recomputes

        def forward(self, x):
            return (
                checkpoint(self.inner, x, use_reentrant=how == "reentrant")
                if self.recomputes
                else self.inner(x)
            )

    options = {"activation_checkpointing": [Noisy]} if how == "option" else {}
    expected = two.run(lambda run: noisy_run(run, network(Holder(False))))
    assert_close(two.run(lambda run: noisy_run(run, network(Holder(how != "option"))), **options), expected)


class Augmented(Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.tensor([torch.rand(()).item(), random.random(), numpy.random.rand()])


@pytest.mark.parametrize(
    ("start", "shard"),
    [
        (None, True),
        ("fork", True),
        pytest.param("forkserver", True, marks=pytest.mark.scripts),
        (None, False),
    ],
)
def test_augmentations_differ_and_shuffling_leaves_the_ranks_seeded_alike(two, start, shard):
    def script(run):
        seed()
        workers = {"num_workers": 1, "multiprocessing_context": start} if start else {}
        loader = run.engine.prepare_loader(DataLoader(Augmented(), 4, True, **workers), shard=shard)
        return torch.cat([*loader, *loader]), [torch.rand(()).item(), random.random(), numpy.random.rand()]

    (first, after), (second, others_after) = two.run(script)
    assert len(torch.cat([first, second]).unique()) == 2 * first.numel()
    assert after == others_after


def test_a_loops_noise_differs_also_after_its_first_backward_and_a_resume_repeats_it(two, tmp_path):
    def script(run):
        model, optimizer = run.prepared(network(nn.Dropout()))
        loader = run.engine.prepare_loader(DataLoader(list(zip(*samples(48), strict=True)), 4))
        seed()

        def go_on():
            draws = []
            for x, y in loader:
                for _ in range(2):
                    draws.append(z := torch.randn(len(x), 7))
                    run.engine.backward(F.mse_loss(model(x + z), y))
                    run.step(optimizer)
                if len(draws) == 8:
                    run.engine.save(tmp_path, model=model, optimizer=optimizer, loader=loader)
            return draws, run.weights(model)

        draws, weights = go_on()
        run.engine.load(tmp_path, model=model, optimizer=optimizer, loader=loader)
        assert_close(go_on(), (draws[8:], weights), 0)
        return draws

    assert differ(*two.run(script))
