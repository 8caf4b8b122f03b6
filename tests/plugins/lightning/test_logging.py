"""Logged values are matched by name, whichever ranks log them and in whatever order."""

import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader, IterableDataset

from tests.plugins.lightning.scene import assert_as_one_device, both_packages, on_ranks, samples
from tests.value_reads import ValueReads

ANIMALS = ["cat", "dog", "cat", "dog", "dog", "cat", "emu", "cat", "dog"]


def log_animals(module, indices, **levels):
    for index in indices.tolist():
        for reduction in ("mean", "sum", "min", "max")[:: 1 if index % 2 else -1]:
            name = f"{ANIMALS[index]} {reduction}"
            module.log(name, index + 0.5, sync_dist=True, batch_size=1, reduce_fx=reduction, **levels)


@both_packages
def test_epoch_values_are_matched_by_name(ranks, package, engine):
    class Zoo:
        def __init__(self):
            super().__init__()
            self.totals = torch.nn.ModuleDict(
                {name: torchmetrics.SumMetric() for name in sorted(set(ANIMALS))}
            )

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            log_animals(self, batch)
            for index in batch.tolist() if dataloader_idx == 0 else ():
                self.totals[ANIMALS[index]].update(index)
                self.log(ANIMALS[index], self.totals[ANIMALS[index]])

        def on_validation_epoch_end(self):
            if self.global_rank == self.trainer.world_size - 1:
                self.log("late", 4.0, sync_dist=True)

    def script(scene):
        loaders = [DataLoader(range(9), 2), DataLoader(range(6), 2)]
        return scene.trainer().validate(scene.module(Zoo), loaders, verbose=False)

    found = assert_as_one_device(ranks(2), engine, script, package=package)
    assert (found[0]["emu mean/dataloader_idx_0"], found[0]["dog/dataloader_idx_0"]) == (6.5, 16)


@both_packages
def test_step_values_are_matched_by_name_before_callbacks_read_them(ranks, package, engine):
    def script(scene):
        def training_step(self, batch, batch_idx):
            for name in ("cat", "dog")[:: 1 - 2 * scene.rank]:
                self.log(name, {"cat": 1.0, "dog": 100.0}[name] + scene.rank + batch_idx, sync_dist=True)
            if scene.rank == 1:
                self.log("emu", 7.0 + batch_idx, sync_dist=True, on_epoch=True)
            return self.loss(batch)

        def read(self, trainer, *args):
            if scene.rank == 0:  # as a progress bar does
                seen.append({name: float(trainer.callback_metrics[name]) for name in ("cat", "dog", "emu")})

        seen, reading = [], scene.callback(on_train_batch_end=read, on_train_epoch_end=lambda *args: None)
        trainer = scene.trainer(max_epochs=1, callbacks=[reading])
        trainer.fit(scene.module(training_step=training_step), scene.train_loader(8))
        return seen, float(trainer.callback_metrics["emu_epoch"])

    steps = [{"cat": 1.5 + step, "dog": 100.5 + step, "emu": 7.0 + step} for step in range(2)]
    assert on_ranks(ranks(2), engine, script, package=package) == [(steps, 7.5), ([], 7.5)]


def test_value_read_in_the_hook_that_logged_it_is_combined(ranks):
    def script(scene):
        def on_train_epoch_end(self):
            self.log("score", 1.0 + scene.rank, sync_dist=True)
            self.read = float(self.trainer.callback_metrics["score"])

        scene.fit(module := scene.module(on_train_epoch_end=on_train_epoch_end), 4, max_epochs=1)
        return module.read

    assert on_ranks(ranks(2), "ddp", script) == [1.5, 1.5]


def test_logged_training_loss_of_uneven_batches_is_that_of_one_device(ranks):
    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch), sync_dist=True, on_step=True, on_epoch=True)
        return loss

    def script(scene):
        found = []
        for count in (8, 11):  # an idle rank, and a short batch
            trainer = scene.trainer(max_epochs=1)
            trainer.fit(scene.module(training_step=training_step), scene.train_loader(count))
            found.append(trainer.logged_metrics)
        return found

    assert_as_one_device(ranks(3), "sharded_ddp", script)


class Own(IterableDataset):
    def __init__(self, indices):
        self.indices = indices

    def __iter__(self):
        return (samples(9)[index] for index in self.indices)


@both_packages
def test_streams_of_unequal_length_log_steps_and_epochs_for_several_loaders(ranks, package, engine):
    def test_step(self, batch, batch_idx, dataloader_idx):
        self.log("loss", self.loss(batch), sync_dist=True, on_step=True, on_epoch=True)

    def script(scene):
        shares = [[range(2), range(2, 7)], [range(4), range(4, 5)]]
        own = [share[scene.rank] if scene.strategy else range(share[1].stop) for share in shares]
        return scene.trainer().test(
            scene.module(test_step=test_step), [DataLoader(Own(one)) for one in own], verbose=False
        )

    assert_as_one_device(ranks(2), engine, script, package=package)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_step_that_logs_adds_no_read_from_the_device(ranks, precision):
    def script(scene):
        def training_step(self, batch, batch_idx):
            self.log("loss", loss := self.loss(batch), sync_dist=True, on_epoch=True)
            return loss

        def watch(self, trainer, module, batch, batch_idx):
            if batch_idx == 20:
                reads.__enter__()
            elif batch_idx == 22:
                reads.__exit__(None, None, None)

        reads, callbacks = ValueReads(), [scene.callback(on_train_batch_start=watch)]
        module = scene.module(training_step=training_step)
        scene.fit(module, 96, callbacks=callbacks, max_epochs=1, precision=precision, gradient_clip_val=1.0)
        return reads.ours

    assert on_ranks(ranks(2), "sharded_ddp", script) == [[], []]
