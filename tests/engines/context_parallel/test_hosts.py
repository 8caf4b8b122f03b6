"""Each host trains a stock language model on sliced sequences, and ends where it does on one process."""

import pytest
import torch
from torch.utils.data import DataLoader

import shardwise
from tests.engines.context_parallel.models import batch, language_model

pytest.importorskip("transformers")
pytestmark = pytest.mark.scripts

TWO = {"context_parallel": {"size": 2}}


def loader(ranks):
    """Of 7 samples, so that the last batch leaves one group without any."""
    rows = batch("padded", 0, range(4))
    return DataLoader([{key: one[at] for key, one in rows.items()} for at in range(7)], batch_size=6 // ranks)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-6, rtol=1e-5)


@pytest.mark.parametrize("args", [{"gradient_checkpointing": True}, {"label_smoothing_factor": 0.1}], ids=str)
def test_trainer(ranks, tmp_path, args):
    from tests.plugins.transformers import tuning

    def run(engine):
        rows = dict.fromkeys(
            ["per_device_train_batch_size", "per_device_eval_batch_size"], 3 if engine else 6
        )
        trainer = tuning.make(engine, tmp_path, args=args | rows, eval_dataset=tuning.rows(7, seed=1))
        trainer.train()
        prediction = trainer.predict(trainer.eval_dataset)
        trainer.save_model(tmp_path / ("ours" if engine else "stock"))
        return tuning.outcome(trainer), prediction.predictions[:, :3], prediction.metrics["test_loss"]

    def job():
        return run(shardwise.create_engine("fsdp", **TWO))

    actual, expected = ranks(4).run(job)[0], run(None)
    tuning.assert_same(actual[0], expected[0])
    torch.testing.assert_close(actual[1:], expected[1:], atol=1e-5, rtol=1e-5)
    exported = tuning.transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
    assert_same(exported.state_dict(), expected[0][0])


def plain_loop():
    model = language_model("llama")
    optimizer = sgd(model)
    for inputs in loader(1):
        model(**inputs).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def test_lightning(ranks):
    from shardwise.plugins.lightning import ShardwiseStrategy
    from tests.plugins.lightning import scene

    class Tuning(scene.pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = language_model("llama")

        def training_step(self, inputs, index):
            return self.model(**inputs).loss

        def validation_step(self, inputs, index):
            self.log("likeliest", self.model(**inputs).logits.amax(-1).mean(), sync_dist=True)

        def configure_optimizers(self):
            return sgd(self)

    def script(scene):
        module, data = Tuning(), loader(1 if scene.strategy is None else 2)
        trainer = scene.trainer(max_epochs=1)
        trainer.fit(module, data, data)
        return module.model.state_dict(), trainer.callback_metrics["likeliest"].item()

    actual = ranks(4).run(lambda: scene.play(script, ShardwiseStrategy("sharded_ddp", **TWO), 4))[3]
    assert_same(actual, (plain_loop(), scene.play(script, None, 1)[1]))


def test_catalyst(ranks):
    from catalyst import dl

    from shardwise.plugins.catalyst import ShardwiseEngine

    def job():
        class Tuning(dl.Runner):
            def handle_batch(self, inputs):
                self.batch_metrics["loss"] = self.model(**inputs).loss

        model = language_model("llama")
        Tuning().train(
            engine=ShardwiseEngine("oss", **TWO),
            model=model,
            optimizer=sgd(model),
            loaders={"train": loader(2)},
            callbacks=[dl.BackwardCallback("loss"), dl.OptimizerCallback("loss")],
        )
        return model.state_dict()

    assert_same(ranks(4).run(job)[1], plain_loop())


def test_yaml(ranks, tmp_path):
    (path := tmp_path / "engine.yaml").write_text("engine:\n  name: fsdp\n  context_parallel: {size: 2}\n")

    def job():
        with shardwise.from_config(path) as engine:
            model = language_model("llama")
            model, optimizer = engine.prepare(model, sgd(model))
            for inputs in engine.prepare_loader(loader(engine.data_world_size)):
                engine.backward(model(**inputs).loss)
                engine.step(optimizer)
                engine.zero_grad(optimizer)
            return engine.data_rank, engine.full_state_dict(model)

    results = ranks(4).run(job)
    assert [rank for rank, _ in results] == [0, 0, 1, 1]
    assert_same(results[0][1], plain_loop())


def test_the_example_learns_as_in_one_process(ranks):
    from tests.test_examples import PlainLoop, outcome

    def job():
        from examples.long_sequences import make_engine

        with make_engine("fsdp") as engine:
            return outcome(engine, "long_sequences", steps=4, length=64)

    weights, losses = ranks(2).run(job)[0]
    assert_same(
        (weights, losses), outcome(PlainLoop(torch.device("cpu")), "long_sequences", steps=4, length=64)
    )
    assert losses[-1] < losses[0]


def test_trls_trainer_whose_loss_is_an_autograd_function(ranks, tmp_path):
    from tests.plugins.transformers import test_trl as trl

    def run(kind, engine):
        rows = dict.fromkeys(["per_device_train_batch_size", "per_device_eval_batch_size"], 6)
        args = trl.arguments(tmp_path, trl.trl.SFTConfig, bf16=False, num_train_epochs=1, **rows)
        data = trl.datasets.Dataset.from_dict({"prompt": trl.texts(0), "completion": trl.texts(1)[::-1]})
        return trl.run(kind, engine, args, data)

    actual = ranks(2).run(lambda: run(trl.Tuner, shardwise.create_engine("fsdp", **TWO)))[0]
    trl.assert_same_run(actual, run(trl.trl.SFTTrainer, None))
