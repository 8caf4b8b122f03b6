"""Every sample counts once, and no rank hangs, however the data divides."""

import os

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from tests.plugins.lightning.scene import (
    Task,
    assert_as_one_device,
    both_kinds,
    on_ranks,
    play,
    samples,
)


@both_kinds
@pytest.mark.parametrize("count", [11, 7], ids=["short-batch", "idle-ranks"])
def test_training_samples_that_the_ranks_do_not_divide_count_once(ranks, engine, count):
    assert_as_one_device(ranks(3), engine, lambda scene: scene.fit(count=count))


def test_batchnorm_is_never_left_with_one_sample(ranks):
    def script(scene):
        module = Task()
        module.backbone.append(nn.BatchNorm1d(7))
        return scene.fit(module, count=7)

    first, second = on_ranks(ranks(2), "sharded_ddp", script)
    torch.testing.assert_close(first, second)


class Counted(Task):
    def __init__(self):
        super().__init__()
        self.error = torchmetrics.MeanAbsoluteError()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        if dataloader_idx == 0:
            self.error.update(self.predict_step(batch, batch_idx), batch[1])
            self.log("error", self.error)
        self.log("loss", self.loss(batch), sync_dist=True)
        self.log("samples", float(len(batch[0])), sync_dist=True, reduce_fx="sum")


@both_kinds
def test_validation_counts_each_sample_once(ranks, engine):
    def script(scene):
        # A short batch, one to regroup, single samples, and fewer samples than ranks.
        loaders = [scene.loader(*shape) for shape in [(5, 2), (7, 2), (4, 1), (2, 3)]]
        module, trainer = Counted(), scene.trainer()
        return [trainer.validate(module, loader, verbose=False) for loader in (*loaders, loaders)]

    assert assert_as_one_device(ranks(3), engine, script)[0][0]["samples"] == 5


@pytest.mark.parametrize("count", [5, 7], ids=["a filler", "a short batch"])
def test_all_gather_repeats_no_rows(ranks, count):
    class Gathering(Task):
        def on_validation_start(self):
            self.outputs, self.by_step = [], []

        def validation_step(self, batch, batch_idx):
            self.outputs.append(batch[1])
            self.last = self.all_gather(batch[1]).flatten(0, 1)

        def on_validation_epoch_end(self):
            self.gathered = self.all_gather(torch.cat(self.outputs)).flatten(0, 1)

    def script(scene):
        scene.trainer().validate(module := Gathering(), scene.loader(count), verbose=False)
        return module.last, module.gathered.sort(0).values

    targets = samples(count).tensors[1]
    torch.testing.assert_close(on_ranks(ranks(2), "ddp", script), [(targets[4:], targets.sort(0).values)] * 2)


def test_two_loaders_and_a_shuffle_are_those_of_one_device(ranks):
    def pairing(self, batch, batch_idx):
        return self.loss(batch[0]) + self.loss(batch[1])

    def script(scene):
        size, module = 2 if scene.strategy else 4, scene.module(training_step=pairing)
        generator = torch.Generator().manual_seed(3)
        loaders = [
            DataLoader(samples(15), size, shuffle=True, generator=generator),
            DataLoader(samples(7), size),
        ]
        scene.trainer().fit(module, loaders)
        return module.state_dict()

    assert_as_one_device(ranks(2), "sharded_ddp", script)


def test_dataset_that_draws_anew_each_time_is_dealt_out(ranks):
    class Noise(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return torch.tensor([*os.urandom(5)]) / 255, torch.tensor([*os.urandom(3)]) / 255

    def script(scene):
        (trainer := scene.trainer(max_epochs=1)).fit(Task(), DataLoader(Noise(), 2))
        return trainer.global_step

    assert on_ranks(ranks(2), "ddp", script) == [2, 2]


def test_custom_batches_repeat_no_sample(ranks):
    class Batches(torch.utils.data.BatchSampler):
        pass

    def script(scene):
        size = 2 if scene.strategy else 1
        sampler = torch.utils.data.DistributedSampler(data := samples(9), size, scene.rank, shuffle=False)
        scene.trainer().fit(
            module := Task(), DataLoader(data, batch_sampler=Batches(sampler, 4 // size, False))
        )
        return module.state_dict()

    assert_as_one_device(ranks(2), "sharded_ddp", script)


def test_one_rank_may_look_at_a_trainers_loader(ranks):
    def script(scene):
        def look(self, trainer, module):
            if trainer.is_global_zero:
                seen.append((len(trainer.train_dataloader), len(next(iter(trainer.train_dataloader))[0])))

        seen = []
        scene.fit(callbacks=[scene.callback(on_train_epoch_end=look)], max_epochs=1)
        return seen

    assert on_ranks(ranks(2), "ddp", script) == [[(3, 2)], []]


def test_monitored_value_is_the_whole_sets_without_sync_dist(ranks, tmp_path):
    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch))

    def script(scene):
        best = scene.pl.callbacks.ModelCheckpoint(tmp_path / str(scene.strategy), monitor="loss")
        trainer = scene.trainer(callbacks=[best], enable_checkpointing=True)
        trainer.fit(scene.module(validation_step=validation_step), scene.train_loader(), scene.loader(5))
        return best.best_model_score

    assert_as_one_device(ranks(2), "ddp", script)


@both_kinds
def test_predict_returns_each_sample_once_when_a_rank_has_a_batch_fewer(ranks, engine):
    def script(scene):
        return torch.cat(scene.trainer().predict(Task(), scene.loader(5)))

    expected = play(script, None, 2)
    for rank, predictions in enumerate(on_ranks(ranks(2), engine, script)):
        torch.testing.assert_close(predictions, expected[rank::2])


def test_ranks_that_were_seeded_apart_still_share_one_order(ranks):
    def script(scene):
        os.environ["PL_GLOBAL_SEED"] = str(5 * dist.get_rank())
        try:
            return scene.fit()
        finally:
            del os.environ["PL_GLOBAL_SEED"]

    expected = play(lambda scene: scene.fit(), None, 2)
    torch.testing.assert_close(on_ranks(ranks(2), "sharded_ddp", script), [expected] * 2)


class Stream(IterableDataset):
    def __init__(self, indices):
        self.indices = indices

    def __iter__(self):
        return (samples(10)[index] for index in self.indices)


@both_kinds
def test_streams_of_unequal_length_train_and_validate_in_full(ranks, engine):
    def script(scene):
        train, validation = Stream(range(7)), Stream(range(8))
        if scene.strategy:
            train = Stream([[0, 2, 4], [1, 3, 5, 6]][dist.get_rank()])
            validation = Stream([range(3), range(3, 8)][dist.get_rank()])
        module, trainer = Counted(), scene.trainer(num_sanity_val_steps=0)
        trainer.fit(module, DataLoader(train, 1 if scene.strategy else 2), DataLoader(validation))
        return module.state_dict(), trainer.callback_metrics

    assert_as_one_device(ranks(2), engine, script)


def test_own_loaders_of_unequal_length_are_trained_on_in_full(ranks):
    def own_loader():
        return DataLoader(torch.utils.data.Subset(samples(8), [[0, 2, 4], [1, 3, 5, 6, 7]][dist.get_rank()]))

    class Prepared(Task):
        def train_dataloader(self):
            return self.trainer.strategy.engine.prepare_loader(own_loader(), shard=False)

    def script(scene):
        first, second = Task(), Prepared()
        if scene.strategy:
            scene.trainer(use_distributed_sampler=False).fit(first, own_loader())
            scene.trainer().fit(second)
        for module in () if scene.strategy else (first, second := Task()):
            scene.trainer().fit(
                module, DataLoader(samples(8), batch_sampler=[[0, 1], [2, 3], [4, 5], [6], [7]])
            )
        return first.state_dict(), second.state_dict()

    assert_as_one_device(ranks(2), "fsdp", script)


def test_predict_follows_one_order_of_a_sampler_that_the_ranks_seed_apart(ranks):
    def script(scene):
        order = torch.Generator().manual_seed(torch.distributed.get_rank())
        rows = scene.loader(9).dataset
        loader = DataLoader(rows, 2, sampler=torch.utils.data.SubsetRandomSampler(range(9), order))
        return torch.cat(scene.trainer().predict(Task(), loader))

    predictions = torch.cat(on_ranks(ranks(2), "ddp", script))
    assert len(predictions) == len(predictions.unique(dim=0)) == 9
