"""Whatever the runner and the engine, training ends on the weights of one plain process."""

import functools

import pytest
import torch
import torch.distributed as dist
from catalyst import dl
from catalyst.contrib.losses import DiceLoss
from torch import nn
from torch.nn.functional import cross_entropy, one_hot
from torch.utils.data import DataLoader

from shardwise.engines import registry
from shardwise.engines.errors import ConfigError
from shardwise.plugins.catalyst import ShardwiseEngine, ShardwiseOptimizerCallback
from tests.plugins.catalyst import task
from tests.plugins.catalyst.task import ENGINES, assert_same, both_kinds, plain_loop, train


def weights(engine, **arguments):
    return train(engine, **arguments).model.state_dict()


@pytest.mark.parametrize(("engine", "size"), list(zip(ENGINES, [2, 3, 3, 2], strict=True)))
def test_supervised_runner_with_a_scheduler_matches(ranks, engine, size):
    for found in ranks(size).run(weights, engine, schedule=task.halving):
        assert_same(found, plain_loop(schedule=task.halving)[-1])


class OwnStep(dl.Runner):
    def handle_batch(self, batch):
        logits = self.model(batch[0])
        self.dtype = logits.dtype
        if self.is_train_loader:
            self.engine.backward(cross_entropy(logits, batch[1]))
            self.optimizer.step()
            self.optimizer.zero_grad()


@both_kinds
@pytest.mark.parametrize(
    ("precision", "dtype", "tolerance"),
    [("fp32", torch.float32, 1e-6), ("bf16", torch.bfloat16, 2e-2), ("fp16", torch.float16, 2e-3)],
)
def test_a_runner_that_steps_itself_gets_autocast_and_the_scaler(ranks, engine, precision, dtype, tolerance):
    def run():
        host = ShardwiseEngine(engine, precision=precision, scaler={"init_scale": 4, "growth_interval": 4})
        runner = train(host, runner=OwnStep())
        return runner.model.state_dict(), runner.dtype, host.core.loss_scale

    found, seen, scale = ranks(2).run(run)[0]
    assert_same(found, plain_loop()[-1], tolerance)
    assert (seen, scale) == (dtype, 16 if precision == "fp16" else 1)


class Overflow(dl.Callback):
    """In each epoch's last step, on one rank."""

    def __init__(self):
        super().__init__(dl.CallbackOrder.MetricAggregation)

    def on_batch_end(self, runner):
        if runner.loader_batch_step == runner.loader_batch_len and runner.engine.is_main_process:
            runner.batch_metrics["loss"] = runner.batch_metrics["loss"] * torch.inf


@both_kinds
@pytest.mark.parametrize(("mode", "ticks"), [("batch", 6), ("epoch", 2)])
def test_an_overflow_skips_the_batchs_tick_and_not_the_epochs(ranks, engine, mode, ticks):
    def run():
        host = ShardwiseEngine(engine, precision="fp16", scaler={"init_scale": 64})
        runner = train(host, schedule=task.halving, callbacks=[Overflow(), dl.SchedulerCallback(mode=mode)])
        assert type(runner.scheduler) is torch.optim.lr_scheduler.StepLR
        return runner.scheduler.last_epoch, host.core.loss_scale

    assert ranks(2).run(run) == [(ticks, 16)] * 2


@both_kinds
@pytest.mark.parametrize(
    ("options", "clip"),
    [
        ({"max_norm": 0.2}, functools.partial(nn.utils.clip_grad_norm_, max_norm=0.2)),
        ({"clip_value": 0.03}, functools.partial(nn.utils.clip_grad_value_, clip_value=0.03)),
    ],
)
def test_our_optimizer_callback_averages_and_clips(ranks, engine, options, clip):
    callback = ShardwiseOptimizerCallback(accumulation_steps=3, **options)
    found = ranks(2).run(weights, engine, callbacks=[callback])[0]
    assert_same(found, plain_loop(accumulate=3, clip=clip)[-1])


@both_kinds
def test_stock_accumulation_sums_as_it_does_in_one_process(ranks, engine):
    callbacks = [dl.OptimizerCallback("loss", accumulation_steps=2)]
    found = ranks(2).run(weights, engine, callbacks=callbacks)[0]
    assert_same(found, weights(task.OneProcess(), callbacks=callbacks))


@pytest.mark.parametrize(
    "criterion",
    [
        nn.CrossEntropyLoss(reduction="sum"),
        nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.5])),
        nn.CrossEntropyLoss(ignore_index=2, reduction="sum"),
        nn.CrossEntropyLoss(ignore_index=2),
    ],
    ids=["sum", "class weights", "ignored sum", "ignored mean"],
)
def test_a_loss_that_does_not_divide_by_the_samples_matches(ranks, criterion):
    def loaders(size):
        return {"train": DataLoader(task.dataset(), batch_size=6 // size)}

    def run(engine, size):
        runner = train(engine, criterion=criterion, loaders=loaders(size))
        return runner.model.state_dict() | runner.loader_metrics

    expected = run(task.OneProcess(), 1)
    assert_same(ranks(3).run(run, "sharded_ddp", 3)[0], expected, 1e-5)
    assert_same(ranks(2).run(run, "fsdp", 2)[0], expected, 1e-5)


@both_kinds
def test_a_loss_over_the_whole_batch_matches(ranks, engine):
    def arguments():
        soft = dl.BatchTransformCallback(lambda x: x.softmax(1), "on_batch_end", "logits", "logits")
        hot = dl.BatchTransformCallback(lambda y: one_hot(y, 3).float(), "on_batch_end", "targets", "targets")
        return {"criterion": DiceLoss(), "callbacks": [soft, hot]}

    assert_same(ranks(3).run(weights, engine, **arguments())[0], weights(task.OneProcess(), **arguments()))


class Adversarial(dl.Runner):
    def handle_batch(self, batch):
        generator, critic = self.model["generator"], self.model["critic"]
        losses = {
            "critic": lambda: (
                (critic(generator(batch[0]).detach()) - critic(batch[0]).tanh()).square().mean()
            ),
            "generator": lambda: critic(generator(batch[0])).square().mean(),
        }
        for key, loss in losses.items():
            self.optimizer[key].zero_grad()
            self.engine.backward(loss())
            self.optimizer[key].step()


@both_kinds
@pytest.mark.parametrize("layout", ["an optimizer each", "one optimizer", "a shared layer"])
def test_dicts_of_models_and_optimizers_match(ranks, engine, layout):
    def run(host, size):
        torch.manual_seed(0)
        models = {"generator": nn.Sequential(nn.Linear(5, 5), nn.Tanh()), "critic": task.network()}
        if layout == "a shared layer":
            models["critic"].insert(0, models["generator"][0])
        optimizers = {"generator": task.sgd(models["generator"]), "critic": task.sgd(models["critic"][-3:])}
        if layout == "one optimizer":
            optimizers = dict.fromkeys(models, task.sgd(nn.ModuleDict(models)))
        loaders = {"train": task.loaders(size)["train"]}
        Adversarial().train(engine=host, model=models, optimizer=optimizers, loaders=loaders, num_epochs=2)
        return nn.ModuleDict(models).state_dict()

    assert_same(ranks(2).run(run, ShardwiseEngine(engine), 2)[1], run(task.OneProcess(), 1))


class Custom(dl.IRunner):
    """Builds everything on the ranks, each from its own seed."""

    num_epochs = 2

    def __init__(self, name, **arguments):
        super().__init__()
        self.name, self.arguments = name, arguments

    def get_engine(self):
        return ShardwiseEngine(self.name, **self.arguments)

    def get_loaders(self):
        return task.loaders(self.engine.num_processes)

    def get_model(self):
        return task.network(self.engine.process_index)

    def get_optimizer(self, model):
        return task.sgd(model)

    handle_batch = OwnStep.handle_batch


@both_kinds
def test_a_custom_irunner_matches(ranks, engine):
    assert_same(ranks(2).run(lambda: Custom(engine).run().model.state_dict())[1], plain_loop()[-1])


@both_kinds
def test_one_runner_trains_twice_evaluates_and_predicts(ranks, engine):
    def run(host, size):
        runner = train(host, num_epochs=1)
        arguments = {"criterion": runner.criterion, "optimizer": runner.optimizer, "seed": task.SEED + 1}
        runner.train(loaders=task.loaders(size), **arguments)
        valid = task.loaders(size)["valid"]
        metrics = runner.evaluate_loader(valid, [dl.AccuracyCallback("logits", "targets")])
        logits = torch.cat([batch["logits"] for batch in runner.predict_loader(loader=valid, engine=host)])
        return {**runner.model.state_dict(), **metrics, "logits": logits}

    expected = run(task.OneProcess(), 1)
    assert_same({key: expected[key] for key in task.network().state_dict()}, plain_loop()[-1])
    for found in ranks(2).run(run, ShardwiseEngine(engine), 2):
        assert_same(found, expected)


def test_a_model_and_a_loader_that_the_runner_prepares_itself_are_spread_and_released(ranks):
    class Distilling(OwnStep):
        def on_experiment_start(self, runner):
            super().on_experiment_start(runner)
            self.teacher, loader = self.engine.prepare(
                task.network(self.engine.process_index), task.loaders(2)["valid"]
            )
            self.taught = torch.cat([self.engine.core.gather_samples(self.teacher(x)) for x, _ in loader])

    def run():
        runner = train("fsdp", runner=Distilling())
        return runner.teacher.state_dict() | {"taught": runner.taught}

    teacher = task.network()
    assert_same(ranks(2).run(run)[1], teacher.state_dict() | {"taught": teacher(task.dataset(11).tensors[0])})


def test_a_third_party_engine_needs_no_further_code(ranks):
    def run():
        registry.register_parallelism("borrowed", type("Borrowed", (registry.parallelism_class("oss"),), {}))
        try:
            return weights("borrowed")
        finally:
            del registry._entries()["borrowed"]

    assert_same(ranks(2).run(run)[0], plain_loop()[-1])


def test_prediction_runs_under_autocast_and_leaves_the_model_plain():
    model, loader = task.network(), task.loaders()["valid"]
    engine = ShardwiseEngine("fsdp", world_size=2, precision="bf16")
    batches = dl.SupervisedRunner().predict_loader(loader=loader, model=model, engine=engine)
    found = torch.cat([batch["logits"] for batch in batches])
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(found, torch.cat([model(x) for x, _ in loader]).float())
    assert "forward" not in vars(model)


@pytest.mark.parametrize("engine", ["single", "auto", *ENGINES])
def test_a_lone_process_trains_and_is_left_without_a_process_group(engine):
    runner = train(engine)
    assert_same(runner.model.state_dict(), plain_loop()[-1])
    assert not dist.is_initialized()
    assert not {"handle_batch", "on_batch_start", "log_metrics"} & set(vars(runner))


def test_a_runner_that_failed_can_train_again():
    class Failing(dl.Callback):
        def on_batch_start(self, runner):
            raise KeyError("planted")

    runner, model = dl.SupervisedRunner(), task.network()
    with pytest.raises(KeyError, match="planted"):
        train("fsdp", runner=runner, model=model, callbacks=[Failing(0)])
    assert_same(train("oss", runner=runner, model=model).model.state_dict(), plain_loop()[-1])


@pytest.mark.parametrize("flag", ["overfit", "check", "timeit", "verbose"])
def test_the_debugging_flags_do_what_they_do_in_one_process(ranks, flag):
    def run(engine, size):
        return weights(engine, loaders={"train": DataLoader(task.dataset(), 6 // size)}, **{flag: True})

    assert_same(ranks(2).run(run, "sharded_ddp", 2)[0], run(task.OneProcess(), 1))


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        ([dl.BackwardCallback("loss", nn.utils.clip_grad_norm_)], "raises.*ShardwiseOptimizerCallback"),
        ([dl.OptimizerCallback("loss", grad_clip_fn=max)], "never clips.*ShardwiseOptimizerCallback"),
        ([dl.BackwardCallback("loss"), ShardwiseOptimizerCallback()], "Remove the BackwardCallback"),
    ],
)
def test_a_callback_that_cannot_work_is_refused_before_any_rank_starts(callbacks, message):
    with pytest.raises(ConfigError, match=message):
        train(ShardwiseEngine("ddp", world_size=2), callbacks=callbacks)
