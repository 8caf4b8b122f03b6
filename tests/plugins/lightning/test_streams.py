"""Streams, samplers and stateful loaders: each sample once, and each rank resumes its own position."""

import os
import random
from unittest import mock

import pytest
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
)
from torchdata.stateful_dataloader import StatefulDataLoader

from shardwise.engines.errors import CheckpointError, ShardwiseError
from tests.plugins.lightning.scene import assert_as_one_device, both_packages, on_ranks, samples


def numbered(count):
    return TensorDataset(*samples(count).tensors, torch.arange(count))


class Recording:
    def on_fit_start(self):
        self.seen = []

    def training_step(self, batch, batch_idx):
        self.seen += [(self.current_epoch, index) for index in batch[2].tolist()]
        return self.loss(batch)


class Whole(IterableDataset):
    """Knows nothing of ranks."""

    def __init__(self, count, shuffles=False):
        self.count, self.shuffles = count, shuffles

    def __iter__(self):
        order = random.sample(range(self.count), self.count) if self.shuffles else range(self.count)
        return (numbered(self.count)[index] for index in order)


class Sized(Whole):
    def __len__(self):
        return self.count


@both_packages
@pytest.mark.parametrize(("kind", "count"), [(Whole, 13), (Sized, 11)])
def test_stream_that_does_not_split_itself_is_dealt_out(ranks, package, engine, kind, count):
    def script(scene):
        def loader():
            return DataLoader(kind(count), 2 if scene.strategy else 6)

        module, trainer = scene.module(), scene.trainer()
        trainer.fit(module, loader(), loader())
        loss, rows = trainer.callback_metrics["loss"], torch.cat(trainer.predict(module, loader()))
        return module.state_dict(), loss, trainer.strategy.reduce(rows.sum(0), reduce_op="sum")

    assert_as_one_device(ranks(3), engine, script, 1e-5, package=package)


@both_packages
def test_ranks_that_were_seeded_apart_see_each_sample_once_in_each_epoch(ranks, package, engine):
    def script(scene):
        found = []
        for loader in (
            DataLoader(numbered(20), 2, sampler=SubsetRandomSampler(range(11))),
            StatefulDataLoader(numbered(11), 2, shuffle=True),
            DataLoader(numbered(11), 2, sampler=SubsetRandomSampler(range(scene.rank, 11, 2))),
            DataLoader(Whole(11, shuffles=True), 2),
        ):
            module = scene.module(Recording)
            random.seed(torch.manual_seed(100 + scene.rank).initial_seed())
            scene.trainer().fit(module, loader)
            found.append(module.seen)
        return found

    for first, second in zip(*on_ranks(ranks(2), engine, script, package=package), strict=True):
        assert sorted(first + second) == [(epoch, index) for epoch in range(2) for index in range(11)]


def test_streams_that_begin_alike_and_then_differ_are_refused_and_the_remedy_works(ranks):
    def script(scene):
        def loader():
            batches = [numbered(9)[[index]] for index in (0, 1, 2 + scene.rank, 4 + scene.rank)]
            return (batch for batch in batches)

        with pytest.raises(ShardwiseError, match="now differ"):
            scene.trainer().fit(scene.module(), loader())
        scene.trainer(use_distributed_sampler=False, max_epochs=1).fit(
            module := scene.module(Recording), loader()
        )
        return [index for _, index in module.seen]

    assert on_ranks(ranks(2), "ddp", script) == [[0, 1, 2, 4], [0, 1, 3, 5]]


class Cursor(IterableDataset):
    """Every `step`-th sample from `first` on."""

    def __init__(self, count, first=0, step=1):
        self.indices, self.done = range(first, count, step), 0
        self.data = numbered(count)

    def __iter__(self):
        self.done %= len(self.indices)
        while self.done < len(self.indices):
            self.done += 1
            yield self.data[self.indices[self.done - 1]]

    def state_dict(self):
        return {"next": self.indices.start + self.done * self.indices.step}

    def load_state_dict(self, state):
        self.done, left = divmod(state["next"] - self.indices.start, self.indices.step)
        assert not left, "another rank's position"


class SizedCursor(Cursor):
    def __len__(self):
        return len(self.indices)


STATEFUL = {
    "shuffled": lambda rank: StatefulDataLoader(numbered(11), 2, shuffle=True),
    "a rank without a last sample": lambda rank: StatefulDataLoader(numbered(9), 2),
    "own sampler": lambda rank: StatefulDataLoader(
        numbered(20), 2, sampler=SubsetRandomSampler(range(5, 16))
    ),
    "distributed": lambda rank: StatefulDataLoader(data := numbered(11), 2, sampler=DistributedSampler(data)),
    "own stream": lambda rank: StatefulDataLoader(Cursor(12, rank, 2), 2),
    "own stream with a length": lambda rank: StatefulDataLoader(SizedCursor(12, rank, 2), 2),
    "shared stream": lambda rank: StatefulDataLoader(Cursor(10), 2),
    "workers": lambda rank: StatefulDataLoader(
        numbered(11), 2, shuffle=True, num_workers=1, multiprocessing_context="fork"
    ),
}


@pytest.mark.parametrize(
    ("kind", "package", "engine"),
    [
        (kind, *[("lightning.pytorch", "fsdp"), ("pytorch_lightning", "sharded_ddp")][position % 2])
        for position, kind in enumerate(STATEFUL)
    ],
)
def test_stateful_loader_resumes_as_if_never_stopped(ranks, kind, package, engine, tmp_path):
    class Estimating(Recording):
        def configure_optimizers(self):
            if kind in (
                "shuffled",
                "own stream with a length",
            ):  # starts the loader before the run is restored
                assert self.trainer.estimated_stepping_batches == 6
            return super().configure_optimizers()

    def script(scene):
        def run(path=None, **arguments):
            module = scene.module(Estimating)
            torch.manual_seed(hash((path, scene.rank)) % 1000)
            scene.trainer(**arguments).fit(module, STATEFUL[kind](scene.rank), ckpt_path=path)
            return module

        saving = scene.pl.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
        whole = run(callbacks=[saving], enable_checkpointing=True)
        for step in (1, 3, 4):  # within the first epoch, at its last batch, and within the second
            resumed = run(tmp_path / f"step={step}.ckpt")
            assert resumed.seen
            assert resumed.seen == whole.seen[-len(resumed.seen) :]
            torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)
        return whole.seen

    first, second = on_ranks(ranks(2), engine, script, package=package)
    assert len(first + second) == len(set(first + second))


@pytest.mark.parametrize("kind", ["distributed", "own stream"])
def test_checkpoint_with_the_loaders_own_states_resumes_within_its_epoch(ranks, kind, tmp_path):
    """As stock strategies write them, and as earlier releases did for each rank."""

    def script(scene):
        saving = scene.pl.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
        trainer = scene.trainer(callbacks=[saving], enable_checkpointing=True)
        trainer.fit(whole := scene.module(Recording), STATEFUL[kind](scene.rank))
        states = []
        for rank in range(2):
            next(iter(loader := STATEFUL[kind](rank)))
            states.append({"loaders": [loader.state_dict()], "datamodule": None})
        positions = {"ranks": states, "orders": [None], "own_streams": kind == "own stream"}
        torch.save(
            torch.load(tmp_path / "step=1.ckpt") | {"shardwise_positions": positions},
            path := tmp_path / f"{scene.rank}.ckpt",
        )
        scene.trainer().fit(resumed := scene.module(Recording), STATEFUL[kind](scene.rank), ckpt_path=path)
        return resumed.seen == whole.seen[2:]

    assert on_ranks(ranks(2), "ddp", script) == [True, True]


def test_stream_gives_the_weights_of_one_device_when_its_shares_end_unevenly(ranks):
    def script(scene):
        own = DataLoader(Cursor(11, scene.rank, 2), 2) if scene.strategy else DataLoader(Cursor(11), 4)
        scene.trainer().fit(module := scene.module(), own)
        return module.state_dict()

    assert_as_one_device(ranks(2), "sharded_ddp", script)


def test_each_rank_gets_its_datamodules_state_and_other_ranks_cannot_continue_its_stream(ranks, tmp_path):
    def run(scene, path=None):
        class Data(scene.pl.LightningDataModule):
            def train_dataloader(self):
                return StatefulDataLoader(Cursor(12, scene.rank, scene.ranks), 1)

            def state_dict(self):
                return {"rank": scene.rank}

            def load_state_dict(self, state):
                self.loaded = state["rank"]

        trainer = scene.trainer(max_steps=3 if path else 2)
        trainer.fit(scene.module(), data := Data(), ckpt_path=path)
        trainer.save_checkpoint(tmp_path / ("again.ckpt" if path else "saved.ckpt"))
        return getattr(data, "loaded", None)

    def refused(scene):
        with pytest.raises(CheckpointError, match="each of 2 ranks read for itself"):
            run(scene, tmp_path / "saved.ckpt")

    on_ranks(ranks(2), "ddp", run)
    assert on_ranks(ranks(2), "ddp", lambda scene: run(scene, tmp_path / "saved.ckpt")) == [0, 1]
    on_ranks(ranks(3), "ddp", refused)


def test_shared_stream_serves_a_step_that_draws_for_itself_and_a_pair_of_loaders(ranks):
    def drawing(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0])

    def pairing(self, batch, batch_idx):
        return self.loss(batch["stream"]) + self.loss(batch["shorter"])

    def script(scene):
        size, modules = (
            2 if scene.strategy else 4,
            [scene.module(training_step=one) for one in (drawing, pairing)],
        )
        scene.trainer().fit(modules[0], DataLoader(Sized(12), size))
        scene.trainer().fit(
            modules[1], {"stream": DataLoader(Whole(12), size), "shorter": DataLoader(Sized(8), size)}
        )
        return [module.state_dict() for module in modules]

    assert_as_one_device(ranks(2), "fsdp", script)


def test_stream_with_workers_that_splits_itself_is_kept_under_lightnings_worker_seeds(ranks):
    def script(scene):
        own = DataLoader(Cursor(8, scene.rank, 2), 2, num_workers=1, multiprocessing_context="fork")
        with mock.patch.dict(os.environ, PL_SEED_WORKERS="1"):
            scene.trainer().fit(module := scene.module(Recording), own)
        return [index for _, index in module.seen]

    assert on_ranks(ranks(2), "ddp", script) == [[0, 2, 4, 6] * 2, [1, 3, 5, 7] * 2]
