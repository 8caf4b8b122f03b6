"""Checkpoints pass between our strategies, Lightning's own, and the plain module."""

import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader, DistributedSampler

from shardwise.engines.errors import CheckpointError, ShardwiseError
from shardwise.plugins.lightning import ShardedWeightAveraging, ShardwiseStrategy
from tests.plugins.lightning.scene import ENGINES, Task, assert_as_one_device, both_kinds, on_ranks, play

close = {"atol": 2e-6, "rtol": 0}


def saved(scene, path, module=None, **arguments):
    """Train for an epoch, at the end of which ModelCheckpoint writes `path`."""
    saving = callbacks.ModelCheckpoint(path.parent, path.stem)
    arguments["callbacks"] = [saving, *arguments.get("callbacks", [])]
    return scene.fit(module or Task("adam"), max_epochs=1, enable_checkpointing=True, **arguments)


def resumed(scene, path, module=None, **arguments):
    module = module or Task("adam")
    scene.trainer(**arguments).fit(module, scene.train_loader(), ckpt_path=path)
    return module.state_dict()


@pytest.fixture(scope="module")
def uninterrupted():
    return play(lambda scene: scene.fit(Task("adam")), None, 2)


@pytest.mark.parametrize("engine", ENGINES)
def test_stock_trainer_and_plain_module_read_our_file(ranks, engine, tmp_path, uninterrupted):
    path = tmp_path / "ours.ckpt"
    weights, _ = on_ranks(ranks(2), engine, lambda scene: saved(scene, path))
    torch.testing.assert_close(Task.load_from_checkpoint(path).state_dict(), weights, atol=0, rtol=0)
    torch.testing.assert_close(play(lambda scene: resumed(scene, path), None, 2), uninterrupted, **close)


@both_kinds
def test_stock_ddp_file_resumes_under_ours(ranks, engine, tmp_path, uninterrupted):
    def script(scene):
        data, path = scene.train_loader().dataset, tmp_path / "stock.ckpt"
        in_order = DataLoader(
            data, 2, sampler=DistributedSampler(data, shuffle=False)
        )  # which Lightning would shuffle
        saving = [callbacks.ModelCheckpoint(tmp_path, "stock")]
        scene.trainer(strategy="ddp", max_epochs=1, enable_checkpointing=True, callbacks=saving).fit(
            Task("adam"), in_order
        )
        return resumed(scene, path)

    torch.testing.assert_close(on_ranks(ranks(2), engine, script), [uninterrupted] * 2, **close)


@pytest.mark.parametrize(("engine", "other"), list(zip(ENGINES, ENGINES[1:] + ENGINES[:1], strict=True)))
def test_sharded_folder_resumes_under_another_engine(ranks, engine, other, tmp_path, uninterrupted):
    def script(scene):
        saved(
            scene,
            path := tmp_path / "ours.ckpt",
            strategy=ShardwiseStrategy(other, checkpoint_format="sharded"),
        )
        assert path.is_dir()
        return resumed(scene, path)

    torch.testing.assert_close(on_ranks(ranks(2), engine, script), [uninterrupted] * 2, **close)


@pytest.mark.parametrize("checkpoint_format", ["full", "sharded"])
@both_kinds
def test_best_is_kept_and_tested_and_a_finished_run_saves(ranks, engine, checkpoint_format, tmp_path):
    class Scored(Task):
        def validation_step(self, batch, batch_idx):
            self.log("score", [3.0, 1.0, 2.0][self.current_epoch] + self.global_rank)

    def script(scene):
        folder = tmp_path / str(scene.strategy)
        saving = callbacks.ModelCheckpoint(folder, "{score:.0f}", monitor="score", save_last=True)
        strategy = ShardwiseStrategy(engine, checkpoint_format=checkpoint_format)
        trainer = scene.trainer(
            strategy=strategy, callbacks=[saving], enable_checkpointing=True, max_epochs=3
        )
        trainer.fit(Scored(), scene.train_loader(4), scene.loader())
        trainer.save_checkpoint(folder / "end.ckpt")
        assert sorted(path.stem for path in folder.iterdir()) == ["end", "last", "score=1"]
        return [
            trainer.test(None, scene.loader(), path, verbose=False) for path in ("best", folder / "end.ckpt")
        ]

    best, end = assert_as_one_device(ranks(2), engine, script)
    assert best != end


@pytest.mark.parametrize("checkpoint_format", ["full", "sharded"])
def test_module_built_on_the_meta_device_resumes(ranks, checkpoint_format, tmp_path, uninterrupted):
    def script(scene):
        strategy = ShardwiseStrategy("oss", checkpoint_format=checkpoint_format)
        saved(scene, path := tmp_path / "ours.ckpt", strategy=strategy)
        return resumed(scene, path, Task("adam").to("meta"))

    torch.testing.assert_close(on_ranks(ranks(2), "fsdp", script), [uninterrupted] * 2, **close)


def test_loss_scale_passes_to_a_stock_trainer_and_back(ranks, tmp_path):
    def ours(scene, path=None):
        strategy = ShardwiseStrategy("fsdp", precision="fp16", scaler={"init_scale": 4, "growth_interval": 1})
        if path is None:
            saved(scene, tmp_path / "ours.ckpt", strategy=strategy)
        else:
            resumed(scene, path, strategy=strategy, max_epochs=3)
        return strategy.engine.loss_scale

    def stock(scene):
        trainer = scene.trainer([MixedPrecision("16-mixed", "cpu")])
        trainer.fit(Task("adam"), scene.train_loader(), ckpt_path=tmp_path / "ours.ckpt")
        trainer.save_checkpoint(tmp_path / "stock.ckpt")
        return trainer.scaler.get_scale()

    assert on_ranks(ranks(2), "fsdp", ours) == [2**5] * 2
    assert play(stock, None, 2) == 2**8
    assert on_ranks(ranks(2), "fsdp", lambda scene: ours(scene, tmp_path / "stock.ckpt")) == [2**11] * 2


def test_hook_that_drops_keys_works_on_all_ranks_or_is_refused(ranks, tmp_path):
    class Dropping(Task):
        def on_save_checkpoint(self, checkpoint):
            del checkpoint["state_dict"]["head.bias"]

    def script(scene):
        saved(scene, tmp_path / "full.ckpt", Dropping())
        with pytest.raises(CheckpointError, match="checkpoint_format='full'"):
            saved(
                scene,
                tmp_path / "folder.ckpt",
                Dropping(),
                strategy=ShardwiseStrategy(checkpoint_format="sharded"),
            )

    on_ranks(ranks(2), "fsdp", script)
    assert Task().state_dict().keys() - torch.load(tmp_path / "full.ckpt")["state_dict"].keys() == {
        "head.bias"
    }


@pytest.mark.parametrize("checkpoint_format", ["full", "sharded"])
@both_kinds
def test_our_average_validates_saves_and_resumes_as_lightnings(ranks, engine, checkpoint_format, tmp_path):
    def script(scene):
        def arguments():
            kind = ShardedWeightAveraging if scene.strategy else callbacks.EMAWeightAveraging
            strategy = ShardwiseStrategy(engine, checkpoint_format=checkpoint_format)
            return {"strategy": strategy, "callbacks": [kind(decay=0.7, update_starting_at_step=1)]}

        saved(scene, path := tmp_path / f"{scene.strategy}.ckpt", Task(), **arguments())
        average = scene.trainer().test(Task(), scene.loader(), path, verbose=False)
        module, trainer = Task(), scene.trainer(max_epochs=3, **arguments())
        trainer.fit(module, scene.train_loader(), scene.loader(), ckpt_path=path)
        return average, module.state_dict(), trainer.callback_metrics["loss"]

    assert_as_one_device(ranks(2), engine, script)


@both_kinds
@pytest.mark.parametrize("kind", ["ema", "swa"])
def test_lightnings_averages_work_on_whole_weights_and_else_name_ours(ranks, engine, kind):
    def script(scene, module=None):
        swa = callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=1, annealing_epochs=1, device=None)
        return scene.fit(
            module, callbacks=[swa if kind == "swa" else callbacks.EMAWeightAveraging(decay=0.7)]
        )

    def refused(scene):
        with pytest.raises(ShardwiseError, match="ShardedWeightAveraging"):
            script(scene, module := Task())
        assert type(module.head.weight) is torch.nn.Parameter

    if engine == "fsdp":
        on_ranks(ranks(2), engine, refused)
    else:
        assert_as_one_device(ranks(2), engine, script)
