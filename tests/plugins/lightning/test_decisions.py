"""What one rank alone decides or knows, all ranks follow, or all raise at once."""

import os
import signal
import time

import pytest
import torch

from shardwise.engines.errors import ShardwiseError
from shardwise.plugins.lightning import ShardwiseStrategy
from tests.plugins.lightning.scene import assert_as_one_device, both_packages, on_ranks, play


def is_last_rank(trainer):
    return trainer.global_rank == trainer.world_size - 1


@both_packages
def test_one_rank_stops_all_from_any_hook(ranks, package, engine):
    def stop(self, trainer, *args):
        trainer.should_stop = is_last_rank(trainer)

    def script(scene):
        found = {}
        for hook in (
            "fit_start",
            "train_epoch_start",
            "train_batch_end",
            "validation_end",
            "train_epoch_end",
        ):
            callbacks = [scene.callback(**{f"on_{hook}": stop})]
            trainer = scene.trainer(callbacks=callbacks, num_sanity_val_steps=0, val_check_interval=2)
            trainer.fit(module := scene.module(), scene.train_loader(), scene.loader(2))
            found[hook] = trainer.global_step, module.head.bias.detach() if trainer.global_step else None
        return found

    found = assert_as_one_device(ranks(2), engine, script, package=package)
    assert [steps for steps, _ in found.values()] == [0, 0, 1, 2, 3]


@both_packages
@pytest.mark.parametrize("logs", ["on rank 0", "on the last rank", "unlike"])
def test_monitored_value_leads_to_one_checkpoint_schedule_and_stop(ranks, package, engine, logs, tmp_path):
    def script(scene):
        def on_train_epoch_end(self):
            score = [3.0, 1.0, 2.0, 2.5, 0.0][self.current_epoch]
            if logs == "unlike":
                self.log("score", score + (2 * scene.rank - 1) * bool(scene.strategy) / 4)
            elif self.trainer.is_global_zero if logs == "on rank 0" else is_last_rank(self.trainer):
                self.log("score", score, rank_zero_only=True)

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "score"}}

        folder, stock = tmp_path / str(scene.strategy), scene.pl.callbacks
        saving = stock.ModelCheckpoint(folder, "{score:.2f}", monitor="score", save_top_k=2)
        callbacks = [saving, stock.EarlyStopping("score", patience=2)]
        trainer = scene.trainer(callbacks=callbacks, enable_checkpointing=True, max_epochs=5)
        module = scene.module(
            on_train_epoch_end=on_train_epoch_end, configure_optimizers=configure_optimizers
        )
        trainer.fit(module, scene.train_loader(4))
        trained = module.head.bias.detach().clone()
        assert sorted(saving.best_k_models) == [str(folder / f"score={score}.00.ckpt") for score in (1, 2)]
        return trainer.current_epoch, trained, trainer.test(module, scene.loader(), "best", verbose=False)

    assert assert_as_one_device(ranks(2), engine, script, package=package)[0] == 4


@both_packages
def test_ranks_share_the_loggers_version_and_rank_zeros_last_checkpoint(ranks, package, engine, tmp_path):
    def script(scene):
        (tmp_path / f"logs{scene.rank}/lightning_logs/version_{4 + scene.rank}").mkdir(parents=True)
        logger = scene.pl.loggers.CSVLogger(tmp_path / f"logs{scene.rank}")
        for epochs in (1, 2):  # rank 1 is told of a folder in which there is nothing
            saving = scene.pl.callbacks.ModelCheckpoint(tmp_path / f"saved{scene.rank}", save_last=True)
            trainer = scene.trainer(
                callbacks=[saving], enable_checkpointing=True, max_epochs=epochs, logger=logger
            )
            trainer.fit(module := scene.module(), scene.train_loader(), ckpt_path="last")
        assert trainer.ckpt_path == str(tmp_path / "saved0/last.ckpt")
        return logger.version, module.state_dict()

    expected = play(lambda scene: scene.fit(), None, 2)
    torch.testing.assert_close(on_ranks(ranks(2), engine, script, package=package), [(5, expected)] * 2)


def test_validation_by_the_clock_starts_on_all_ranks(ranks):
    def script(scene):
        def age(self, trainer, module, outputs, batch, batch_idx):
            if batch_idx == 1 and scene.rank == 1:
                trainer._last_val_time = time.monotonic() - 7200

        steps = []
        record = lambda self, trainer, module: steps.append(trainer.global_step)  # noqa: E731
        callbacks = [scene.callback(on_train_batch_end=age, on_validation_start=record)]
        arguments = {"val_check_interval": {"hours": 1}, "num_sanity_val_steps": 0, "max_epochs": 1}
        scene.trainer(callbacks=callbacks, **arguments).fit(
            scene.module(), scene.train_loader(), scene.loader()
        )
        return steps

    assert on_ranks(ranks(2), "fsdp", script) == [[2], [2]]


@both_packages
def test_sigterm_on_one_rank_ends_all_at_one_step_with_a_checkpoint(ranks, package, engine, tmp_path):
    def script(scene):
        def terminate(self, trainer, module, loss):
            if trainer.global_step == 1 and scene.rank == 1:
                os.kill(os.getpid(), signal.SIGTERM)

        callbacks = [
            scene.callback(on_before_backward=terminate),
            scene.pl.callbacks.OnExceptionCheckpoint(tmp_path),
        ]
        with pytest.raises(SystemExit):
            scene.fit(callbacks=callbacks, enable_checkpointing=True, default_root_dir=tmp_path)

    on_ranks(ranks(2), engine, script, package=package)
    saved = torch.load(tmp_path / "on_exception.ckpt")
    torch.testing.assert_close(saved["state_dict"], play(lambda scene: scene.fit(max_steps=2), None, 2))


CALLS = {
    "log_dir": lambda trainer: trainer.log_dir,
    "barrier": lambda trainer: trainer.strategy.barrier(),
    "reduce": lambda trainer: trainer.strategy.reduce(torch.ones(2)),
    "all_gather": lambda trainer: trainer.lightning_module.all_gather(torch.ones(2)),
    "save": lambda trainer: trainer.save_checkpoint("never written"),
}


@both_packages
def test_call_on_rank_zero_alone_raises_on_all_ranks(ranks, package, engine):
    def script(scene):
        for call in CALLS.values():
            alone = scene.callback(
                on_train_epoch_end=lambda _, one, __, call=call: one.is_global_zero and call(one)
            )
            with pytest.raises(ShardwiseError, match="parted ways") as caught:
                scene.fit(count=4, callbacks=[alone], strategy=ShardwiseStrategy(engine, timeout=60))
            assert caught.type is ShardwiseError

    on_ranks(ranks(2), engine, script, package=package)


@both_packages
def test_learning_rate_finder_suggests_what_it_does_on_one_device(ranks, package, engine, tmp_path):
    def script(scene):
        module = scene.module(
            lr=0.1, configure_optimizers=lambda self: torch.optim.SGD(self.parameters(), self.lr)
        )
        trainer = scene.trainer(default_root_dir=tmp_path, max_epochs=5)
        tuner = scene.pl.tuner.Tuner(trainer)
        found = tuner.lr_find(module, scene.train_loader(11), min_lr=1e-4, max_lr=0.5, num_training=14)
        trainer.fit_loop.max_epochs = 1
        trainer.fit(module, scene.train_loader(11))
        return found.results, module.lr, module.state_dict()

    assert assert_as_one_device(ranks(2), engine, script, 1e-5, package=package)[1] != 0.1


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_epoch_that_one_rank_alone_cuts_short_raises_on_all(ranks, engine):
    def script(scene):
        module = scene.module(
            on_train_batch_start=lambda self, batch, index: -1 if index and scene.rank else None
        )
        with pytest.raises(ShardwiseError) as caught:
            scene.fit(module, strategy=ShardwiseStrategy(engine, timeout=40))
        return f"{caught.value}{getattr(caught.value, '__notes__', '')}"

    assert all("parted ways" in message for message in on_ranks(ranks(2), engine, script))
