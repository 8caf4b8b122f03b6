"""Every sample counts once, and no rank hangs, however the data divides."""

import os

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from shardwise.engines.errors import ShardwiseError
from shardwise.plugins.lightning.batches import unrepeated_batches, without_repeats
from tests.plugins.lightning.scene import (
    Task,
    assert_as_one_device,
    both_kinds,
    on_ranks,
    play,
    samples,
)


@given(st.integers(1, 40), st.integers(1, 5), st.integers(1, 6), st.booleans())
def test_ranks_get_equally_many_batches_and_each_sample_once(count, size, batch_size, regroup):
    seen, lengths, weights = [], set(), []
    for rank in range(size):
        sampler = DistributedSampler(range(count), size, rank)
        loader = without_repeats(DataLoader(range(count), batch_size, sampler=sampler), regroup=regroup)
        batches, unrepeated = [batch.tolist() for batch in loader], unrepeated_batches(loader)
        assert all(0 < len(batch) <= batch_size for batch in batches)
        lengths |= {len(batches), len(loader)}
        weights.append(unrepeated.last_weight if unrepeated else 1)
        seen += [
            index
            for batch in batches[: -1 if unrepeated and unrepeated.ends_on_filler else None]
            for index in batch
        ]
    assert sorted(seen) == list(range(count))
    assert len(lengths) == 1
    assert sum(weights) == pytest.approx(size)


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


def test_all_gather_of_unequal_outputs_repeats_rows_and_says_so(ranks):
    class Gathering(Task):
        def validation_step(self, batch, batch_idx):
            self.targets = batch[1]

        def on_validation_epoch_end(self):
            if self.global_rank == 0:
                self.gathered = self.all_gather(self.targets)
                return
            with pytest.warns(UserWarning, match="repeats some samples"):
                self.gathered = self.all_gather(self.targets)

    def script(scene):
        scene.trainer().validate(module := Gathering(), scene.loader(5, 8), verbose=False)
        return module.gathered

    for gathered in on_ranks(ranks(2), "ddp", script):
        torch.testing.assert_close(gathered, samples(5).tensors[1][torch.tensor([[0, 2, 4], [1, 3, 1]])])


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
def test_streams_of_unequal_length_train_to_the_shortest_and_validate_in_full(ranks, engine):
    def script(scene):
        train, validation = Stream(range(6)), Stream(range(8))
        if scene.strategy:
            train = Stream([[0, 2, 4], [1, 3, 5, 7, 9]][dist.get_rank()])
            validation = Stream([range(3), range(3, 8)][dist.get_rank()])
        module, trainer = Counted(), scene.trainer(num_sanity_val_steps=0)
        trainer.fit(module, DataLoader(train, 1 if scene.strategy else 2), DataLoader(validation))
        return module.state_dict(), trainer.callback_metrics

    assert_as_one_device(ranks(2), engine, script)


def test_loaders_of_unequal_length_are_refused_and_the_remedy_works(ranks):
    def own_loader():
        return DataLoader(torch.utils.data.Subset(samples(8), [[0, 2, 4], [1, 3, 5, 6, 7]][dist.get_rank()]))

    class Prepared(Task):
        def train_dataloader(self):
            if self.trainer.world_size == 1:
                return DataLoader(samples(8), batch_sampler=[[0, 1], [2, 3], [4, 5], [6], [7]])
            return self.trainer.strategy.engine.prepare_loader(own_loader(), shard=False)

    def script(scene):
        if scene.strategy:
            with pytest.raises(ShardwiseError, match=r"3, 5 training batches.*prepare_loader"):
                scene.trainer(use_distributed_sampler=False).fit(Task(), own_loader())
        scene.trainer().fit(module := Prepared())
        return module.state_dict()

    assert_as_one_device(ranks(2), "fsdp", script)
