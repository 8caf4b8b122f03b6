"""Metrics, counters, early stopping and loggers see what they see in one process."""

import copy

import pytest
import torch
from catalyst import dl, metrics
from catalyst.callbacks.metric import LoaderMetricCallback
from catalyst.callbacks.sklearn_model import SklearnModelCallback
from sklearn.linear_model import LogisticRegression
from torch.nn.functional import cross_entropy, one_hot
from torch.utils.data import DataLoader

from shardwise.engines.errors import ShardwiseError
from shardwise.plugins.catalyst import ShardwiseEngine
from tests.plugins.catalyst import task
from tests.plugins.catalyst.task import assert_same_metrics, both_kinds, train


class Derived(dl.Callback):
    """Adds the inputs that the various metrics want."""

    def on_batch_end(self, runner):
        batch = runner.batch
        batch["scores"], batch["hot"] = batch["logits"].detach().softmax(1), one_hot(batch["targets"], 3)
        batch["first"], batch["is_first"] = batch["scores"][:, 0], batch["hot"][:, 0].float()
        batch["is_query"] = batch["features"][:, 0] > 0.5


class Recorder(dl.ILogger):
    def __init__(self):
        super().__init__(log_batch_metrics=True, log_epoch_metrics=True)
        self.rows = {}

    def log_metrics(self, metrics, scope, runner):
        if scope != "epoch":
            counters = (runner.batch_step, runner.sample_step, runner.loader_batch_step)
            row = {key: torch.as_tensor(value).item() for key, value in metrics.items()}
            self.rows[scope, runner.loader_key, runner.loader_sample_len, *counters] = row


def stock_callbacks():
    accumulated = metrics.FunctionalLoaderMetric(lambda first: first.median(), "median", ["first"])
    return [
        Derived(dl.CallbackOrder.Internal),
        dl.AccuracyCallback("logits", "targets", topk=(1, 2)),
        dl.AUCCallback("scores", "targets"),
        dl.PrecisionRecallF1SupportCallback("logits", "targets", num_classes=3),
        dl.DiceCallback("scores", "hot"),
        dl.R2SquaredCallback("first", "is_first"),
        dl.MRRCallback("scores", "hot", topk=(2,)),
        dl.FunctionalMetricCallback("first", "targets", lambda first, _: first.max(), "largest"),
        LoaderMetricCallback(accumulated, ["first"], ["first"]),
        dl.MetricAggregationCallback("both", ["loss", "accuracy01"], "sum"),
    ]


def logged(engine, **arguments):
    recorder = Recorder()
    runner = train(engine, loggers={"recorder": recorder}, **arguments)
    return recorder.rows, runner.experiment_metrics


@pytest.mark.parametrize(("engine", "size"), [("sharded_ddp", 3), ("fsdp", 2)])
def test_stock_metrics_match_at_every_batch_and_on_every_rank(ranks, engine, size):
    rows, epochs = logged(task.OneProcess(), callbacks=stock_callbacks())
    results = ranks(size).run(lambda: logged(engine, callbacks=stock_callbacks()))
    assert_same_metrics(results[0][0], rows)
    for _, found in results:
        assert_same_metrics(found, epochs)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_stock_metrics_work_in_mixed_precision(ranks, precision):
    engine = ShardwiseEngine("fsdp", precision=precision, scaler={"init_scale": 64})
    found = ranks(2).run(lambda: dict(train(engine, callbacks=stock_callbacks()).loader_metrics))[0]
    expected = train(task.OneProcess(), callbacks=stock_callbacks()).loader_metrics
    assert found.keys() == expected.keys()
    assert found["loss"] == pytest.approx(expected["loss"], abs=0.01)


def test_metrics_that_compare_samples_with_each_other_match(ranks):
    def run(engine):
        cmc = dl.CMCScoreCallback("scores", "targets", "is_query", topk=[1, 2])
        if isinstance(engine, task.OneProcess):  # it names a DistributedType that accelerate has dropped
            cmc.on_experiment_start = lambda runner: None
        probe = SklearnModelCallback(
            "scores", "targets", "train", "valid", LogisticRegression, "predict_proba"
        )
        accuracy = dl.AccuracyCallback("sklearn_predict", "targets")
        on_valid = dl.ControlFlowCallbackWrapper(accuracy, loaders="valid")
        return train(engine, callbacks=[Derived(0), cmc, probe, on_valid]).experiment_metrics

    assert_same_metrics(ranks(3).run(run, "oss")[2], run(task.OneProcess()))


class OwnMeter(dl.Runner):
    """As in Catalyst's own examples, it reduces nothing."""

    def on_loader_start(self, runner):
        super().on_loader_start(runner)
        self.meter = metrics.AdditiveMetric()

    def handle_batch(self, batch):
        loss = self.batch_metrics["loss"] = cross_entropy(self.model(batch[0]), batch[1])
        self.meter.update(loss.item(), self.batch_size)

    def on_loader_end(self, runner):
        self.loader_metrics["loss"] = self.meter.compute()[0]
        self.loader_metrics |= self.engine.mean_reduce_ddp_metrics({"reduced": self.meter.compute()[0]})
        super().on_loader_end(runner)


@both_kinds
def test_a_runners_own_meter_is_weighted_by_samples(ranks, engine):
    def run(host, size):
        loaders = {"valid": task.loaders(size)["valid"]}
        return logged(host, runner=OwnMeter(), loaders=loaders)

    for found, expected in zip(ranks(2).run(run, engine, 2)[0], run(task.OneProcess(), 1), strict=True):
        assert_same_metrics(found, expected)


@both_kinds
def test_plateau_scheduling_and_early_stopping_decide_as_in_one_process(ranks, engine):
    arguments = {
        "schedule": lambda optimizer: torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0),
        "callbacks": [
            dl.SchedulerCallback(loader_key="valid", metric_key="loss"),
            dl.EarlyStoppingCallback(2, "valid", "loss", minimize=True, min_delta=0.01),
        ],
        "num_epochs": 20,
    }
    expected = train(task.OneProcess(), **copy.deepcopy(arguments)).experiment_metrics
    assert len(expected) < 20
    assert expected[len(expected)]["_epoch_"]["lr"] < 0.1
    for found in ranks(2).run(lambda: train(engine, **arguments).experiment_metrics):
        assert_same_metrics(found, expected)


def test_a_stop_on_one_rank_stops_all_after_the_epoch(ranks):
    class Impatient(dl.Callback):
        def on_epoch_end(self, runner):
            runner.need_early_stop = runner.engine.process_index == 1

    assert ranks(2).run(lambda: train("ddp", callbacks=[Impatient(0)]).epoch_step) == [1, 1]


def test_the_csv_logger_writes_each_epoch_once(ranks, tmp_path):
    ranks(2).run(lambda: train("fsdp", loggers={"csv": dl.CSVLogger(str(tmp_path))}) and None)
    header, *rows = (line.split(",") for line in (tmp_path / "valid.csv").read_text().splitlines())
    expected = [epoch["valid"]["loss"] for epoch in train(task.OneProcess()).experiment_metrics.values()]
    assert [float(row[header.index("loss")]) for row in rows] == pytest.approx(expected, abs=1e-6)


def test_samples_of_different_shapes_are_named(ranks):
    def run():
        def pad_by_rank(rows):
            return {"features": torch.zeros(len(rows), 5), "mask": torch.zeros(len(rows), 1 + rank)}

        rank = torch.distributed.get_rank()
        loader = DataLoader(range(4), batch_size=2, collate_fn=pad_by_rank)
        callback = dl.FunctionalMetricCallback("logits", "mask", lambda _, mask: mask.sum(), "count")
        with pytest.raises(ShardwiseError, match=r"batch\['mask'\].*Pad them"):
            dl.SupervisedRunner().evaluate_loader(loader, [callback], task.network(), ShardwiseEngine("ddp"))

    ranks(2).run(run)
