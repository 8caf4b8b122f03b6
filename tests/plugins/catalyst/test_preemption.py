"""A signal to one rank saves on all, from where the run ends as an unbroken one."""

import signal

import pytest
from catalyst import dl
from torch import nn

from shardwise.plugins.catalyst import ShardwiseCheckpointCallback, ShardwiseOptimizerCallback
from tests.plugins.catalyst import task


class Signal(dl.Callback):
    def __init__(self, moment):
        super().__init__(dl.CallbackOrder.Internal)
        self.moment = moment

    def on_batch_start(self, runner):
        if (runner.epoch_step, runner.loader_key, runner.loader_batch_step) == self.moment:
            self.moment = None
            if runner.engine.process_index == 1:
                signal.raise_signal(signal.SIGUSR1)


@pytest.mark.parametrize(
    "moment", [(1, "train", 1), (2, "train", 4), (2, "valid", 2), (3, "train", 2)], ids=str
)
def test_run_that_a_signal_stopped_ends_as_an_unbroken_one(ranks, tmp_path, moment):
    def run(logdir, moment=None):
        saving = ShardwiseCheckpointCallback(tmp_path / logdir, resume=True)
        callbacks = [Signal(moment), ShardwiseOptimizerCallback(accumulation_steps=2), saving]
        model = task.network().insert(2, nn.Dropout())
        try:
            runner = task.train("fsdp", model=model, schedule=task.halving, callbacks=callbacks, num_epochs=3)
        except SystemExit as stop:
            return stop.code
        losses = {f"loss {epoch}": one["valid"]["loss"] for epoch, one in runner.experiment_metrics.items()}
        return model.state_dict() | losses | {"batches": runner.batch_step, "samples": runner.sample_step}

    assert ranks(2).run(run, "stopped", moment) == [128 + signal.SIGUSR1] * 2
    task.assert_same(ranks(2).run(run, "stopped")[0], ranks(2).run(run, "unbroken")[0])
