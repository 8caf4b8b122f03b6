"""Runs whose ranks log, decide or fail apart, and models that save themselves in their own way."""

import copy
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from catalyst import dl
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler

from shardwise.engines.errors import ConfigError, PeerError
from shardwise.plugins.catalyst import (
    ShardwiseCheckpointCallback,
    ShardwiseEngine,
    ShardwiseOptimizerCallback,
)
from shardwise.plugins.common import failures, memory
from tests.plugins.catalyst import task
from tests.plugins.catalyst.task import assert_same, plain_loop, train
from tests.plugins.catalyst.test_training import OwnStep
from tests.s3 import s3  # noqa: F401
from tests.value_reads import ValueReads


def callback(order=dl.CallbackOrder.Metric, **hooks):
    return type("Hooks", (dl.Callback,), hooks)(order)


def test_names_are_matched_whichever_ranks_have_them(ranks):
    def count(self, runner):
        rank = runner.engine.process_index
        for name in ("cats", "dogs")[:: 1 - 2 * rank]:
            runner.loader_metrics[name] = torch.tensor({"cats": 1.0, "dogs": 100.0}[name])
        runner.loader_metrics[f"only on {rank}"] = 7 + rank

    def run():
        metrics = train("ddp", callbacks=[callback(on_loader_end=count)], num_epochs=1).epoch_metrics["valid"]
        return [metrics[name] for name in ("cats", "dogs", "only on 0", "only on 1")]

    assert ranks(2).run(run) == [[1, 100, 7, 8]] * 2


@pytest.mark.parametrize("event", ["on_batch_end", "on_loader_start", "on_epoch_start"])
def test_one_rank_stops_all_where_one_process_would(ranks, event):
    def stop(self, runner):
        if runner.engine.process_index == runner.engine.num_processes - 1 and runner.epoch_step == 2:
            runner.need_early_stop = True

    def run(engine):
        runner = train(engine, callbacks=[callback(**{event: stop})], num_epochs=3)
        return runner.model.state_dict() | {"batches": runner.batch_step}

    assert_same(ranks(2).run(run, "fsdp")[0], run(task.OneProcess()))


@pytest.mark.parametrize("kind", [dl.CheckpointCallback, ShardwiseCheckpointCallback])
def test_score_that_one_rank_adds_to_the_epoch_chooses_the_best_on_all(ranks, kind, tmp_path):
    def score(self, runner):
        if runner.engine.process_index == 1:
            runner.epoch_metrics["own"] = {"error": abs(runner.epoch_step - 2)}

    def run():
        callbacks = [
            callback(on_epoch_end=score),
            kind(str(tmp_path), "own", "error", True, load_best_on_end=True),
        ]
        return train("fsdp", callbacks=callbacks, num_epochs=3).model.state_dict()

    for found in ranks(2).run(run):
        assert_same(found, plain_loop(3)[1])


class Selective(nn.Sequential):
    def state_dict(self):
        return {
            name: parameter.data for name, parameter in self.named_parameters() if parameter.requires_grad
        }


def test_state_dict_that_drops_a_frozen_trunk_is_saved_whole_and_resumes(ranks, tmp_path):
    def run(engine, logdir, epochs):
        model = Selective(*task.network())
        model[0].requires_grad_(False)
        saving = ShardwiseCheckpointCallback(tmp_path / logdir, "valid", "loss", resume=True)
        train(engine, model=model, callbacks=[saving], num_epochs=epochs)
        return model.state_dict()

    expected = run("single", "alone", 2)
    ranks(2).run(run, "fsdp", "ranks", 1)
    assert_same(ranks(2).run(run, "fsdp", "ranks", 2)[1], expected)
    assert_same(*(torch.load(tmp_path / logdir / "model.best.pth") for logdir in ("ranks", "alone")))


def test_only_our_checkpoints_go_to_an_object_store(ranks, s3, tmp_path, monkeypatch):  # noqa: F811
    url, connect = f"{s3.url}/logs", s3.connect

    def run(epochs):
        connect()
        saving = ShardwiseCheckpointCallback(url, "train", "loss", resume=True, load_best_on_end=True)
        return train("fsdp", callbacks=[saving], num_epochs=epochs).model.state_dict()

    ranks(2).run(run, 1)
    assert_same(ranks(2).run(run, 2)[1], plain_loop()[-1])
    with s3.fs.open(f"{url}/model.best.pth") as best:
        assert_same(torch.load(best), plain_loop()[-1])
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match="for a local folder"):
        train("single", callbacks=[dl.CheckpointCallback(url)])


class Stream(IterableDataset):
    def __len__(self):
        return task.SAMPLES

    def __iter__(self):
        return (task.dataset()[index] for index in torch.randperm(task.SAMPLES))


def test_stream_and_sampler_give_each_sample_once_although_catalyst_seeds_ranks_apart(ranks):
    def note(self, runner):
        self.seen += runner.engine.core.gather_samples(runner.batch["features"])[:, 0].tolist()

    def run():
        sampled = DataLoader(task.dataset(), 3, sampler=SubsetRandomSampler(range(task.SAMPLES)))
        noting = [callback(on_batch_end=note, seen=[]) for _ in range(2)]
        for loader, one in zip((DataLoader(Stream(), 3), sampled), noting, strict=True):
            train("ddp", loaders={"train": loader}, callbacks=[one], num_epochs=1)
        return [sorted(one.seen) for one in noting]

    assert ranks(2).run(run)[0] == [sorted(task.dataset().tensors[0][:, 0].tolist())] * 2


def test_weights_edited_in_handle_batch_stay_edited_and_callbacks_can_be_copied(ranks):
    class Clamping(OwnStep):
        def handle_batch(self, batch):
            self.model[0].weight.data.clamp_(-0.2, 0.2)
            super().handle_batch(batch)

    def copy_all(self, runner):
        self.runner = runner
        if runner.engine.is_main_process:
            copy.deepcopy(runner.callbacks)

    def run(engine):
        stopping = dl.EarlyStoppingCallback(5, "_epoch_", "one", True)
        callbacks = [
            callback(0, on_epoch_end=lambda _, runner: runner.epoch_metrics["_epoch_"].update(one=1)),
            stopping,
        ]
        callbacks += [] if isinstance(engine, task.OneProcess) else [callback(on_epoch_end=copy_all)]
        return train(engine, runner=Clamping(), callbacks=callbacks).model.state_dict()

    assert_same(ranks(2).run(run, "fsdp")[0], run(task.OneProcess()))


def test_error_on_all_ranks_leaves_a_plain_model_that_trains_again(ranks):
    def slip(self, runner):
        raise ValueError("a slip")

    def run():
        runner, model, before = dl.SupervisedRunner(), task.network(), set(threading.enumerate())
        with pytest.raises(ValueError, match="a slip"):
            train("fsdp", runner=runner, model=model, callbacks=[callback(0, on_batch_end=slip)])
        assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
        for thread in set(threading.enumerate()) - before:
            thread.join(5)
            assert not thread.is_alive()
        return train("oss", runner=runner, model=model).model.state_dict()

    assert_same(ranks(2).run(run)[1], plain_loop()[-1])


def test_error_on_one_rank_ends_the_other_who_quotes_it(ranks):
    def slip(self, runner):
        if runner.engine.process_index == 1:
            raise KeyError("planted")

    def run():
        impatient = mock.patch.object(failures, "_GRACE_SECONDS", 0.3)
        with impatient, pytest.raises([PeerError, KeyError][dist.get_rank()]) as caught:
            train(ShardwiseEngine("fsdp", timeout=100), callbacks=[callback(on_batch_end=slip)])
        dist.barrier()
        return f"{caught.value}{getattr(caught.value, '__notes__', '')}"

    secondary, _ = ranks(2).run(run)
    assert "planted" in secondary
    assert "stalled" not in secondary


def test_model_that_the_node_cannot_hold_whole_stays_sharded_and_can_be_saved(ranks):
    def run():
        with (
            mock.patch.object(memory, "free_bytes", return_value=100),
            pytest.warns(UserWarning, match="stays sharded"),
        ):
            runner = train("fsdp")
        assert type(runner.model[0].weight) is not nn.Parameter
        with runner.engine.core as core:
            return core.full_state_dict(runner.model)

    assert_same(ranks(2).run(run)[0], plain_loop()[-1])


class Listening(dl.ILogger):
    def __init__(self):
        super().__init__(log_batch_metrics=True, log_epoch_metrics=True)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_step_with_metrics_and_a_logger_adds_no_read_from_the_device(ranks, precision):
    def run():
        def watch(self, runner):
            if runner.batch_step == 20:
                reads.__enter__()
            elif runner.batch_step == 22:
                reads.__exit__(None, None, None)
            reads._mark(runner.batch)

        reads = ValueReads()
        callbacks = [
            callback(0, on_batch_start=watch),
            dl.AccuracyCallback("logits", "targets"),
            ShardwiseOptimizerCallback(max_norm=1.0),
        ]
        train(
            ShardwiseEngine("sharded_ddp", precision=precision),
            criterion=nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.5]), ignore_index=2),
            loaders={"train": DataLoader(task.dataset(140), 3)},
            callbacks=callbacks,
            loggers={"listening": Listening()},
            num_epochs=1,
        )
        return reads.ours, bool(reads.all)

    assert ranks(2).run(run) == [([], True)] * 2


@pytest.mark.parametrize(("engine", "precision"), [("sharded_ddp", "bf16"), ("fsdp", "fp16")])
def test_master_weights_keep_updates_that_16_bits_would_lose(ranks, engine, precision, tmp_path):
    class Drifting(dl.Runner):
        def handle_batch(self, batch):
            self.batch_metrics["loss"] = self.model(torch.ones_like(batch[0][:1])).float().sum()

    def run(epochs):
        model = nn.Sequential(nn.Linear(5, 3, bias=False))
        nn.init.constant_(model[0].weight, 1 + 2.0**-20)
        Drifting().train(
            engine=ShardwiseEngine(
                engine, precision=precision, master_weights=True, scaler={"init_scale": 4}
            ),
            model=model,
            optimizer=torch.optim.SGD(model.parameters(), 2.0**-14),
            loaders={"train": DataLoader(task.dataset(12), 2)},
            callbacks=[ShardwiseOptimizerCallback(), ShardwiseCheckpointCallback(tmp_path, resume=True)],
            num_epochs=epochs,
        )
        return model[0].weight.unique().tolist()

    ranks(2).run(run, 1)
    assert ranks(2).run(run, 2) == [[1 + 2.0**-20 - 6 * 2.0**-14]] * 2
