"""A signal to one rank saves on all, between two optimizer steps, and exits with its status."""

import os
import signal

import pytest
import torch

from tests.cli.processes import Job
from tests.plugins.lightning.scene import on_ranks

SCRIPT = os.path.join(os.path.dirname(__file__), "launched.py")


@pytest.mark.parametrize(
    ("size", "hook", "number", "steps"),
    [
        (2, "on_before_backward", signal.SIGUSR1, 1),
        (1, "on_before_backward", signal.SIGHUP, 1),
        (2, "on_validation_batch_start", signal.SIGINT, 2),
    ],
)
def test_signal_saves_a_last_checkpoint_that_has_whole_steps(ranks, tmp_path, size, hook, number, steps):
    def fit(scene, callbacks=(), **arguments):
        trainer = scene.trainer(
            callbacks=list(callbacks), accumulate_grad_batches=2, num_sanity_val_steps=0, **arguments
        )
        trainer.fit(module := scene.module(), scene.train_loader(24), scene.loader(24))
        return module.state_dict()

    def script(scene):
        def send(self, trainer, *args):
            if scene.rank == size - 1 and not sent:
                sent.append(signal.raise_signal(number))

        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        sent, saving = [], scene.pl.callbacks.ModelCheckpoint(tmp_path)
        with pytest.raises(scene.pl.utilities.exceptions.SIGTERMException) as stop:
            fit(
                scene,
                [scene.callback(**{hook: send}), saving],
                enable_checkpointing=True,
                limit_train_batches=4,
            )
        return stop.value.code, signal.getsignal(signal.SIGTERM)

    assert on_ranks(ranks(size), "fsdp", script) == [(128 + number, signal.SIG_DFL)] * size
    expected = on_ranks(ranks(size), "ddp", lambda scene: fit(scene, max_steps=steps))[0]
    torch.testing.assert_close(torch.load(tmp_path / f"last-{steps}.ckpt")["state_dict"], expected)


@pytest.mark.scripts
@pytest.mark.parametrize("strategy", ["shardwise_fsdp", "shardwise_fsdp_fork"])
def test_signal_to_the_process_that_started_the_ranks_saves_and_ends_all(tmp_path, strategy):
    with Job(SCRIPT, "lightning.pytorch", tmp_path, strategy, env={"ENDLESS": "1"}) as job:
        job.wait_for("stepped")
        job.process.send_signal(signal.SIGUSR1)
        assert job.finish() == 128 + signal.SIGUSR1, job.text
        assert "Resume from" in job.text
    assert list(tmp_path.glob("*/checkpoints/last-*.ckpt"))
