"""The examples' real models end, under every engine, where one plain process does."""

import functools
import importlib
import pathlib
import subprocess
import sys

import pytest
import torch

import shardwise
from tests.engines.conformance.harness import ENGINES, Plain, assert_close

ROOT = pathlib.Path(__file__).parent.parent


class PlainLoop(Plain):
    """The further calls that the examples make, in torch alone."""

    data_world_size = 1

    def prepare_loader(self, loader):
        return loader

    def gather_samples(self, values):
        return values

    def average_weights(self, model, decay):
        return PlainAverage(model, decay)


class PlainAverage:
    def __init__(self, model, decay):
        swa = torch.optim.swa_utils
        self.model, self.average = (
            model,
            swa.AveragedModel(model, multi_avg_fn=swa.get_ema_multi_avg_fn(decay)),
        )

    def update(self):
        self.average.update_parameters(self.model)

    def applied(self):
        return torch.nn.utils.stateless._reparametrize_module(
            self.model, dict(self.average.module.named_parameters())
        )


def outcome(engine, example, **settings):
    """A sample of every tensor's values, which is enough to tell models apart and cheap to send."""
    model, result = importlib.import_module(f"examples.{example}").train(engine, **settings)
    state = engine.full_state_dict(model)
    return {
        key: value.flatten()[:: 1 + value.numel() // 5000].clone() for key, value in state.items()
    }, result


@functools.cache
def plain(example, batch_size, **settings):
    return outcome(PlainLoop(torch.device("cpu")), example, batch_size=2 * batch_size, **settings)


def on_two_ranks(ranks, make_engine, example, **settings):
    def script():
        with make_engine() as engine:
            return outcome(engine, example, **settings)

    return ranks(2).run(script, seconds=400)[0]


@pytest.mark.scripts
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("name", "lora"), [("ddp", True), ("oss", False), ("sharded_ddp", True), ("fsdp", False), ("fsdp", True)]
)
def test_distilgpt2_is_tuned_and_writes_as_in_one_process(ranks, name, lora):
    settings = {"lora": lora, "steps": 2, "batch_size": 1}
    make_engine = functools.partial(shardwise.create_engine, name, activation_checkpointing=lora)
    weights, samples = on_two_ranks(ranks, make_engine, "finetune_gpt2", **settings)
    expected_weights, expected_samples = plain("finetune_gpt2", **settings)
    assert_close(weights, expected_weights, 2e-6)
    assert samples == expected_samples
    assert any(value.any() for key, value in weights.items() if "lora_B" in key) == lora


@pytest.mark.parametrize("name", ENGINES)
def test_bert_learns_under_fp16_close_to_fp32(ranks, name):
    def make_engine():
        return importlib.import_module("examples.bert_masked_lm").make_engine(name)

    weights, losses = on_two_ranks(ranks, make_engine, "bert_masked_lm", steps=5, batch_size=4)
    assert_close(weights, plain("bert_masked_lm", 4, steps=5)[0], 2e-3)
    assert losses[-1] < losses[0] - 0.3


@pytest.mark.parametrize("name", ENGINES)
def test_the_digits_net_learns_and_each_digit_is_judged_once(ranks, name):
    make_engine = functools.partial(shardwise.create_engine, name, sync_bn=True)
    weights, hits = on_two_ranks(ranks, make_engine, "digits_cnn", epochs=2, batch_size=50)
    assert_close((weights, hits), plain("digits_cnn", 50, epochs=2), 2e-5)
    assert len(hits) == 347
    assert hits.float().mean() > 0.8


@pytest.mark.parametrize("name", ENGINES)
def test_the_gan_moves_towards_its_data(ranks, name):
    result = on_two_ranks(
        ranks, functools.partial(shardwise.create_engine, name), "gan", steps=30, batch_size=16
    )
    assert_close(result, plain("gan", 16, steps=30), 2e-6)
    assert result[1][0] > 1


@pytest.mark.scripts
@pytest.mark.cold
def test_the_quickstart_runs_as_a_script():
    done = subprocess.run(
        [sys.executable, ROOT / "examples/quickstart.py"], capture_output=True, text=True, check=True
    )
    assert float(done.stdout.split()[-1]) > 0.9
