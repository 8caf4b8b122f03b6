"""Under `pipeline` a user supplies the layers and a loss function, and gets the results of one process."""

import functools

import pytest
import torch
from catalyst import dl
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from shardwise.engines.errors import ShardwiseError
from shardwise.plugins.catalyst import (
    PipelineParallelFairScaleEngine,
    ShardwiseCheckpointCallback,
    ShardwiseEngine,
    ShardwiseOptimizerCallback,
)
from tests.plugins.catalyst import task
from tests.plugins.catalyst.task import assert_same, assert_same_metrics, plain_loop, train
from tests.plugins.catalyst.test_training import OwnStep

CLIP = functools.partial(nn.utils.clip_grad_norm_, max_norm=0.2)


@pytest.mark.parametrize(("size", "stages"), [(2, 2), (3, 3), (4, 2)])
@pytest.mark.parametrize("class_weights", [None, torch.tensor([1.0, 5.0, 0.5])], ids=["plain", "weighted"])
def test_supervised_runner_gives_the_weights_and_metrics_of_one_process(ranks, size, stages, class_weights):
    def run(engine, replicas):
        callbacks = [dl.AccuracyCallback("logits", "targets"), dl.AUCCallback("logits", "targets")]
        runner = train(
            engine, ranks=replicas, callbacks=callbacks, criterion=nn.CrossEntropyLoss(class_weights)
        )
        return runner.model.state_dict(), runner.experiment_metrics

    expected = run(task.OneProcess(), 1)[1]
    for weights, metrics in ranks(size).run(run, ShardwiseEngine("pipeline", stages=stages), size // stages):
        assert_same(weights, plain_loop(criterion=nn.CrossEntropyLoss(class_weights))[-1])
        assert_same_metrics(metrics, expected)


def test_ranks_that_split_layers_share_their_batches_and_their_dropout(ranks):
    def run(engine):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3), nn.Dropout())
        runner = train(engine, model=model, ranks=1, callbacks=[dl.AccuracyCallback("logits", "targets")])
        return {**model.state_dict(), **runner.loader_metrics}

    def split():
        plan = {"0": "colwise", "2": "rowwise"}
        return run(ShardwiseEngine("fsdp", tensor_parallel={"size": 2, "plan": plan}))

    assert_same(ranks(2).run(split)[1], run(task.OneProcess()))


def test_prediction_needs_no_stages():
    model, loader = task.network(), task.loaders()["valid"]
    engine = PipelineParallelFairScaleEngine({"balance": [2, 3]})
    first = next(dl.SupervisedRunner().predict_loader(loader=loader, model=model, engine=engine))
    assert torch.equal(first["logits"], model(next(iter(loader))[0]))


class OneCall(dl.Runner):
    def handle_batch(self, batch):
        self.batch_metrics["loss"] = self.engine.forward_backward(self.model, *batch, cross_entropy)


@pytest.mark.parametrize(
    ("name", "runner"), [("pipeline", dl.SupervisedRunner), ("pipeline", OneCall), ("fsdp", OneCall)]
)
def test_accumulation_and_clipping_follow_forward_backward(ranks, name, runner):
    callbacks = [ShardwiseOptimizerCallback(accumulation_steps=3, max_norm=0.2)]
    replicas = 1 if name == "pipeline" else 2
    found = ranks(2).run(lambda: train(name, runner=runner(), ranks=replicas, callbacks=callbacks).model)[0]
    assert_same(found.state_dict(), plain_loop(accumulate=3, clip=CLIP)[-1])


def test_catalyst_21s_pipeline_saves_whole_weights_and_resumes_under_fsdp(ranks, tmp_path):
    def run(engine, epochs, replicas):
        callbacks = [dl.CheckpointCallback(str(tmp_path)), ShardwiseCheckpointCallback(tmp_path, resume=True)]
        return train(engine, ranks=replicas, callbacks=callbacks, num_epochs=epochs).model.state_dict()

    arguments = {"balance": [2, 3], "chunks": 3, "checkpoint": "except_last", "devices": [0, 1]}
    ranks(2).run(run, PipelineParallelFairScaleEngine(pipe_kwargs=arguments), 2, 1)
    assert_same(torch.load(tmp_path / "model.last.pth"), plain_loop()[-1])
    assert_same(ranks(2).run(run, "fsdp", 4, 2)[0], plain_loop(4)[-1])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"criterion": None}, "no criteria"),
        ({"runner": OwnStep()}, "backward was called"),
        (
            {"callbacks": [dl.BatchTransformCallback(torch.tanh, "on_batch_end", "logits", "logits")]},
            "a callback changes",
        ),
        (
            {"callbacks": [dl.MetricAggregationCallback("sum", ["loss"]), dl.BackwardCallback("sum")]},
            "backward was called",
        ),
    ],
)
def test_a_step_that_cannot_be_split_is_told_what_to_supply(ranks, arguments, cause):
    def run():
        with pytest.raises(ShardwiseError, match=f"{cause}.*the layers and one loss function"):
            train("pipeline", loaders={"train": DataLoader(task.dataset(), 6)}, **arguments)

    ranks(2).run(run)
