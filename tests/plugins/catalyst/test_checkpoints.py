"""Checkpoints hold whole weights, the best one is the best, and a resumed run equals an unbroken one."""

import pytest
import torch
from catalyst import dl, utils
from torch import nn
from torch.utils.data import DataLoader

from shardwise.engines.errors import ConfigError
from shardwise.plugins.catalyst import ShardwiseCheckpointCallback, ShardwiseEngine
from tests.plugins.catalyst import task
from tests.plugins.catalyst.task import (
    ENGINES,
    assert_same,
    assert_same_metrics,
    both_kinds,
    plain_loop,
    train,
)


class SecondIsBest(dl.Callback):
    def __init__(self):
        super().__init__(dl.CallbackOrder.Metric)

    def on_loader_end(self, runner):
        runner.loader_metrics["error"] = abs(runner.epoch_step - 2)


@both_kinds
def test_stock_checkpoints_are_whole_and_the_best_is_the_best(ranks, engine, tmp_path):
    best = {"valid_loader": "valid", "valid_metric": "error", "minimize_valid_metric": True}
    arguments = {"callbacks": [SecondIsBest()], "logdir": str(tmp_path), "load_best_on_end": True, **best}
    found = ranks(2).run(lambda: train(engine, num_epochs=3, **arguments).model.state_dict())[1]
    history = plain_loop(3)
    assert_same(found, history[1])
    for name, epoch in {"best": 2, "0002": 2, "last": 3}.items():
        assert_same(torch.load(tmp_path / f"checkpoints/model.{name}.pth"), history[epoch - 1])


@both_kinds
def test_a_stock_runner_checkpoint_resumes_and_says_what_it_lacks(ranks, engine, tmp_path):
    def run(**resume):
        callback = dl.CheckpointCallback(str(tmp_path), mode="runner", **resume)
        runner = train(engine, schedule=task.halving, callbacks=[callback], num_epochs=4 if resume else 2)
        return runner.model.state_dict()

    def resumed():
        with pytest.warns(UserWarning, match="without the fp16 loss scale.*ShardwiseCheckpointCallback"):
            return run(resume_runner=str(tmp_path / "runner.last.pth"))

    ranks(2).run(run)
    assert_same(ranks(3).run(resumed)[0], plain_loop(4, schedule=task.halving)[-1])


@pytest.mark.parametrize("callback", [dl.CheckpointCallback, ShardwiseCheckpointCallback])
def test_a_dict_of_models_is_saved_in_catalysts_format(ranks, tmp_path, callback):
    class Pair(dl.Runner):
        def handle_batch(self, batch):
            self.model["a"](batch[0])

    def run():
        best = callback(str(tmp_path), "valid", "error", True, load_best_on_end=True)
        models = {"a": task.network(1), "b": task.network(2)}
        loaders = task.loaders(2)
        Pair().train(
            engine=ShardwiseEngine("fsdp"), model=models, loaders=loaders, callbacks=[SecondIsBest(), best]
        )

    ranks(2).run(run)
    models = {"a": task.network(), "b": task.network()}
    utils.unpack_checkpoint(utils.load_checkpoint(tmp_path / "model.best.pth"), model=models)
    assert_same(models["b"].state_dict(), task.network(2).state_dict())


@both_kinds
def test_engine_save_writes_whole_weights(ranks, engine, tmp_path):
    class Saving(dl.Callback):
        def on_experiment_end(self, runner):
            weights = runner.engine.unwrap_model(runner.model).state_dict()
            runner.engine.save({"weights": weights}, tmp_path / "own.pth")

    ranks(2).run(lambda: train(engine, callbacks=[Saving(0)]) and None)
    assert_same(torch.load(tmp_path / "own.pth")["weights"], plain_loop()[-1])


@pytest.mark.parametrize(("first", "second"), list(zip(ENGINES, [*ENGINES[1:], ENGINES[0]], strict=True)))
def test_two_epochs_and_two_resumed_elsewhere_equal_four(ranks, tmp_path, first, second):
    def run(engine, epochs):
        checkpoint = ShardwiseCheckpointCallback(tmp_path, "valid", "error", resume=True)
        runner = train(
            engine, schedule=task.halving, callbacks=[checkpoint, SecondIsBest()], num_epochs=epochs
        )
        return runner.model.state_dict(), runner.experiment_metrics, runner.sample_step

    ranks(2).run(run, first, 2)
    weights, metrics, samples = ranks(3).run(run, second, 4)[0]
    history = plain_loop(4, schedule=task.halving)
    assert_same(weights, history[-1])
    assert_same(torch.load(tmp_path / "model.best.pth"), history[1])
    callbacks = [SecondIsBest(), dl.SchedulerCallback()]
    unbroken = train(task.OneProcess(), schedule=task.halving, callbacks=callbacks, num_epochs=4)
    assert_same_metrics(metrics, unbroken.experiment_metrics)
    assert samples == unbroken.sample_step


@both_kinds
def test_resuming_restores_the_loss_scale_dropout_a_loaders_generator_and_patience(ranks, engine, tmp_path):
    def run(logdir, epochs, **resume):
        host = ShardwiseEngine(engine, precision="fp16", scaler={"init_scale": 2, "growth_interval": 3})
        shuffled = DataLoader(task.dataset(), 3, shuffle=True, generator=torch.Generator().manual_seed(1))
        stopping = dl.EarlyStoppingCallback(2, "train", "error", minimize=True)
        callbacks = [SecondIsBest(), stopping, ShardwiseCheckpointCallback(tmp_path / logdir)]
        model = task.network().insert(2, nn.Dropout())
        arguments = {"loaders": {"train": shuffled}, "callbacks": callbacks, "num_epochs": epochs, **resume}
        runner = train(host, model=model, **arguments)
        return model.state_dict() | {"scale": host.core.loss_scale, "epochs": runner.epoch_step}

    unbroken = ranks(2).run(run, "unbroken", 9)[0]
    assert (unbroken["scale"], unbroken["epochs"]) == (64, 4)
    ranks(2).run(run, "first", 3)
    assert_same(ranks(2).run(run, "second", 9, resume=str(tmp_path / "first/last"))[0], unbroken, 0)


def test_our_callback_loads_the_best_epoch_and_never_overwrites_a_run(tmp_path):
    callbacks = [
        SecondIsBest(),
        ShardwiseCheckpointCallback(tmp_path, "valid", "error", load_best_on_end=True),
    ]
    assert_same(train("fsdp", callbacks=callbacks, num_epochs=3).model.state_dict(), plain_loop()[-1])
    with pytest.raises(ConfigError, match=r"earlier run.*resume=True"):
        train("fsdp", callbacks=callbacks)


def test_a_resume_that_catalyst_would_ignore_is_refused():
    with pytest.raises(ConfigError, match=r"ignores train.*ShardwiseCheckpointCallback"):
        train("single", resume="model.last.pth")


def test_a_first_save_that_was_killed_does_not_block_the_logdir(tmp_path):
    (tmp_path / "last").mkdir()
    runner = train("single", callbacks=[ShardwiseCheckpointCallback(tmp_path, resume=True)])
    assert_same(runner.model.state_dict(), plain_loop()[-1])
