"""Checkpoints pass between `xla_fsdp` and the other engines."""

import pytest
import torch
from torch import nn

import shardwise
from tests.engines.checkpoint.training import Training, assert_equal, plain, resume, train_and_save
from tests.engines.conformance.harness import Net, assert_close, mse, sgd
from tests.xla.conftest import assert_sharded

pytestmark = pytest.mark.xla


@pytest.mark.parametrize("background", [False, True])
def test_other_engines_resume_from_xla(ranks, tmp_path, background):
    with shardwise.create_engine("xla_fsdp") as engine:
        training = Training(engine).train(2)
        engine.save(tmp_path, background=background, **training.objects)
        uninterrupted = training.train(2).state()
    expected = plain(4).state()
    assert_close(uninterrupted, expected, 1e-5)
    assert_close(resume("single", tmp_path), expected, 1e-5)
    assert_close(ranks(2).run(resume, "sharded_ddp", tmp_path)[0], expected, 1e-5)


def test_xla_resumes_from_another_engine_and_stays_sharded(ranks, tmp_path):
    ranks(2).run(train_and_save, "fsdp", tmp_path)
    with shardwise.create_engine("xla_fsdp") as engine:
        training = Training(engine, seed=1)
        engine.load(tmp_path, **training.objects)
        weight = training.model.stem.weight
        for tensor in (weight, training.optimizer.state[weight]["exp_avg"]):
            assert_sharded(tensor)
        training.train(1).state()  # reading a pending average leaves it whole, until its next update
        assert_sharded(training.train(1).average.parts()["stem.weight"].boxes[0].values)
        assert_close(training.state(), plain(4).state(), 1e-5)


def test_dropout_goes_on_bit_for_bit(tmp_path):
    def train(engine, model, optimizer):
        for _ in range(2):
            x, y = (torch.randn(8, width).to(engine.device) for width in (7, 5))
            engine.forward_backward(model, x, y, mse)
            engine.step(optimizer)
            engine.zero_grad(optimizer)
        return engine.full_state_dict(model)

    with shardwise.create_engine("xla_fsdp") as engine:
        model = nn.Sequential(nn.Dropout(), Net())
        model, optimizer = engine.prepare(model, sgd(model.parameters()))
        train(engine, model, optimizer)
        engine.save(tmp_path, model=model, optimizer=optimizer)
        uninterrupted = train(engine, model, optimizer)
        engine.load(tmp_path, model=model, optimizer=optimizer)
        assert_equal(train(engine, model, optimizer), uninterrupted)
