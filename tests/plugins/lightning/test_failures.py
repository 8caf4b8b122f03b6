"""What is left of a run that raises, that would not fit in memory at its end, or that is copied meanwhile."""

import copy
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from shardwise.engines.errors import CheckpointError, PeerError
from shardwise.plugins.common import failures, memory
from shardwise.plugins.lightning import ShardedWeightAveraging, ShardwiseStrategy
from tests.plugins.lightning.scene import assert_as_one_device, both_packages, on_ranks


@pytest.mark.parametrize(
    ("package", "engine", "hook"),
    [
        ("pytorch_lightning", "ddp", "setup"),
        ("lightning.pytorch", "fsdp", "on_before_backward"),
        ("pytorch_lightning", "sharded_ddp", "on_after_backward"),
        ("lightning.pytorch", "fsdp", "on_validation_batch_end"),
    ],
)
def test_error_on_all_ranks_leaves_a_plain_model_that_fits_again(ranks, package, engine, hook):
    def script(scene):
        def slip(self, trainer, *args, **kwargs):
            if trainer.global_step or hook == "setup":
                raise ValueError(f"a slip on rank {scene.rank}")

        module, trainer = scene.module(), scene.trainer(callbacks=[scene.callback(**{hook: slip})])
        before = set(threading.enumerate())
        with pytest.raises(ValueError, match="a slip"):
            trainer.fit(module, scene.train_loader(), scene.loader())
        assert {type(parameter) for parameter in module.parameters()} == {nn.Parameter}
        for thread in set(threading.enumerate()) - before:
            thread.join(5)
            assert not thread.is_alive()
        return scene.fit(copy.deepcopy(module), max_epochs=1), scene.fit(module, max_epochs=1)

    assert_as_one_device(ranks(2), engine, script, package=package)


def test_error_inside_the_step_on_all_ranks_is_survived_by_the_same_trainer(ranks):
    def script(scene):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            if self.fails and batch_idx == 1:
                raise ValueError("a slip")
            return loss

        module, trainer = scene.module(training_step=training_step, fails=True), scene.trainer()
        with pytest.raises(ValueError, match="a slip"):
            trainer.fit(module, scene.train_loader())
        module.fails = False
        return trainer.test(module, scene.loader(), verbose=False), scene.fit(module)

    assert_as_one_device(ranks(2), "fsdp", script)


@both_packages
def test_error_on_one_rank_ends_the_others_who_quote_it(ranks, package, engine, tmp_path):
    def script(scene):
        def slip(self, trainer, module, loss):
            if trainer.global_step == 1 and scene.rank == 1:
                raise KeyError("a missing label")

        strategy = ShardwiseStrategy(engine, timeout=100)
        callbacks = [
            scene.callback(on_before_backward=slip),
            scene.pl.callbacks.OnExceptionCheckpoint(tmp_path),
        ]
        trainer = scene.trainer(
            callbacks=callbacks, strategy=strategy, enable_checkpointing=True, default_root_dir=tmp_path
        )
        impatient = mock.patch.object(failures, "_GRACE_SECONDS", 0.3)
        with impatient, pytest.raises([PeerError, KeyError][scene.rank]) as caught:
            trainer.fit(scene.module(), scene.train_loader())
        with pytest.raises(CheckpointError, match="failed on some ranks only"):
            trainer.save_checkpoint("never written")
        dist.barrier()
        return f"{caught.value}{getattr(caught.value, '__notes__', '')}"

    secondary, cause = on_ranks(ranks(2), engine, script, package=package)
    assert "Rank 1 failed first" in secondary
    assert "a missing label" in secondary
    assert "stalled" not in secondary
    assert "failed first" not in cause
    assert "No checkpoint was saved" in cause


@both_packages
def test_model_that_the_node_cannot_hold_whole_stays_sharded(ranks, package, engine, tmp_path):
    def script(scene):
        module, trainer = scene.module(), scene.trainer()
        if scene.strategy is None:
            trainer.fit(module, scene.train_loader())
        else:
            with (
                mock.patch.object(memory, "free_bytes", return_value=1000),
                pytest.warns(UserWarning, match="would take.*stays sharded"),
            ):
                trainer.fit(module, scene.train_loader())
            assert (type(module.head.weight) is nn.Parameter) == (engine != "fsdp")
        trainer.save_checkpoint(path := tmp_path / f"{scene.strategy}.ckpt")
        saved = torch.load(path)
        return (
            saved["state_dict"],
            saved["optimizer_states"][0]["state"],
            trainer.test(module, scene.loader(), verbose=False),
        )

    assert_as_one_device(ranks(2), engine, script, package=package)


@both_packages
def test_callbacks_can_be_copied_during_fit(ranks, package, engine, tmp_path):
    def script(scene):
        def copy_all(self, trainer, module):
            self.trainer, self.strategy = trainer, trainer.strategy
            if trainer.is_global_zero:
                self.copies = None
                self.copies = copy.deepcopy(trainer.callbacks)

        stock = scene.pl.callbacks
        averaging = ShardedWeightAveraging if scene.strategy else stock.EMAWeightAveraging
        copying, saving = (
            scene.callback(on_train_epoch_end=copy_all),
            stock.ModelCheckpoint(tmp_path / str(scene.strategy)),
        )
        callbacks = [copying, averaging(decay=0.5), saving]
        weights = scene.fit(callbacks=callbacks, enable_checkpointing=True, enable_progress_bar=True)
        if scene.rank == 0:
            assert copying.copies[-1].best_model_path.endswith("epoch=0-step=3.ckpt")
        return weights

    assert_as_one_device(ranks(2), engine, script, package=package)


@both_packages
def test_empty_init_gives_initialised_weights(ranks, package, engine):
    def script(scene):
        trainer = scene.trainer()
        with trainer.init_module(empty_init=scene.strategy is not None):
            module = scene.module()
        trainer.fit(module, scene.train_loader())
        return module.state_dict()

    assert_as_one_device(ranks(2), engine, script, package=package)


@both_packages
@pytest.mark.parametrize("checkpoint_format", ["full", "sharded"])
def test_module_without_an_optimizer_saves_and_resumes(ranks, package, engine, checkpoint_format, tmp_path):
    def script(scene):
        folder, path = tmp_path / str(scene.strategy), None
        for epochs in (1, 2):
            saving = scene.pl.callbacks.ModelCheckpoint(folder)
            strategy = ShardwiseStrategy(engine, checkpoint_format=checkpoint_format)
            trainer = scene.trainer(
                strategy=strategy, callbacks=[saving], enable_checkpointing=True, max_epochs=epochs
            )
            trainer.fit(
                module := scene.module(configure_optimizers=lambda self: None),
                scene.train_loader(),
                ckpt_path=path,
            )
            path = saving.best_model_path
        return module.state_dict(), trainer.global_step

    assert_as_one_device(ranks(2), engine, script, package=package)


@both_packages
def test_weights_edited_inside_the_step_stay_edited(ranks, package, engine):
    class Edited:
        def build(self):
            super().build()
            self.scale = nn.Parameter(torch.tensor([3.0]))
            self.teacher = copy.deepcopy(self.backbone).requires_grad_(False)

        def training_step(self, batch, batch_idx):
            self.scale.data.clamp_(0, 1)
            with torch.no_grad():
                for slow, fast in zip(self.teacher.parameters(), self.backbone.parameters(), strict=True):
                    slow.lerp_(fast, 0.5)
            return self.loss(batch) * self.scale.sum() + self.head(self.teacher(batch[0])).square().mean()

    assert_as_one_device(ranks(2), engine, lambda scene: scene.fit(scene.module(Edited)), package=package)
