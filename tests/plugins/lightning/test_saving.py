"""Checkpoints of modules that choose what to save, on disks and in object stores."""

import collections
import os
import types

import pytest
import torch
from torch import nn

from shardwise.engines.errors import CheckpointError
from shardwise.plugins.lightning import ShardedWeightAveraging, ShardwiseStrategy
from tests.plugins.lightning.scene import Task, assert_as_one_device, both_packages, on_ranks, play
from tests.s3 import s3  # noqa: F401


def trained(module):
    return {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}


def without_trunk(state):
    return {key: value for key, value in state.items() if not key.startswith("backbone.0")}


def drop_in_place(self, *args, **kwargs):
    state = nn.Module.state_dict(self)
    del state["backbone.0.weight"], state["backbone.0.bias"]
    return state


OVERRIDES = {
    "ignores its arguments": {"state_dict": drop_in_place},
    "takes none": {"state_dict": lambda self: without_trunk(nn.Module.state_dict(self))},
    "of parameters": {"state_dict": lambda self: collections.UserDict(trained(self))},
    "of their data": {
        "state_dict": lambda self: types.MappingProxyType({k: p.data for k, p in trained(self).items()})
    },
    "of copies": {"state_dict": lambda self: {key: p.detach().clone() for key, p in trained(self).items()}},
    "hook of parameters": {"on_save_checkpoint": lambda self, saved: saved.update(state_dict=trained(self))},
    "hook that converts": {
        "on_save_checkpoint": lambda self, saved: saved.update(
            state_dict={key: value.double() for key, value in without_trunk(saved["state_dict"]).items()}
        )
    },
    "hook on rank 0": {
        "on_save_checkpoint": lambda self, saved: self.global_rank or saved.update(state_dict=trained(self))
    },
}


def frozen(scene, **methods):
    module = scene.module(**methods)
    module.strict_loading = False
    module.backbone[0].requires_grad_(False)
    return module


def save_and_resume(scene, path, methods, **arguments):
    saving = scene.pl.callbacks.ModelCheckpoint(path.parent, path.stem)
    scene.fit(
        frozen(scene, **methods), max_epochs=1, enable_checkpointing=True, callbacks=[saving], **arguments
    )
    scene.trainer().fit(module := frozen(scene, **methods), scene.train_loader(), ckpt_path=path)
    return nn.Module.state_dict(module)


@both_packages
def test_kept_keys_are_saved_whole_and_resume_exactly(ranks, package, engine, tmp_path):
    def script(scene):
        paths = {name: tmp_path / f"{name} {scene.strategy}.ckpt" for name in OVERRIDES}
        resumed = [save_and_resume(scene, paths[name], methods) for name, methods in OVERRIDES.items()]
        return resumed, [dict(torch.load(path)["state_dict"]) for path in paths.values()]

    expected = play(lambda scene: scene.fit(frozen(scene)), None, 2, package=package)
    first = play(
        lambda scene: without_trunk(scene.fit(frozen(scene), max_epochs=1)), None, 2, package=package
    )
    for resumed, saved in on_ranks(ranks(2), engine, script, package=package):
        torch.testing.assert_close(resumed, [expected] * len(OVERRIDES))
        torch.testing.assert_close(saved, [first] * len(OVERRIDES), check_dtype=False, atol=1e-6, rtol=0)


def test_folder_holds_the_keys_that_state_dict_keeps(ranks, tmp_path):
    def script(scene):
        strategy = ShardwiseStrategy("fsdp", checkpoint_format="sharded")
        return save_and_resume(
            scene, tmp_path / f"{scene.strategy}.ckpt", OVERRIDES["takes none"], strategy=strategy
        )

    assert_as_one_device(ranks(2), "fsdp", script)


def test_module_with_a_compiled_part_resumes_under_its_own_keys(ranks, tmp_path):
    def build(self):
        Task.build(self)
        self.head = torch.compile(self.head, backend="eager")

    def script(scene):
        resumed = save_and_resume(scene, path := tmp_path / f"{scene.strategy}.ckpt", {"build": build})
        return resumed, torch.load(path)["state_dict"]

    assert_as_one_device(ranks(2), "sharded_ddp", script)


def run_until(scene, folder, epochs, checkpoint_format, ckpt_path="last"):
    saving = scene.pl.callbacks.ModelCheckpoint(folder, save_last=True)
    strategy = ShardwiseStrategy("fsdp", checkpoint_format=checkpoint_format)
    trainer = scene.trainer(
        strategy=strategy, callbacks=[saving], enable_checkpointing=True, max_epochs=epochs
    )
    trainer.fit(module := Task(), scene.train_loader(), ckpt_path=ckpt_path)
    return module.state_dict(), trainer.ckpt_path


@pytest.mark.parametrize("checkpoint_format", ["full", "sharded"])
def test_checkpoints_are_saved_pruned_and_resumed_in_an_object_store(ranks, s3, checkpoint_format):  # noqa: F811
    url, connect = f"{s3.url}/run", s3.connect

    def script(scene):
        connect()
        run_until(scene, url, 1, checkpoint_format)
        return run_until(scene, url, 2, checkpoint_format)

    for weights, path in on_ranks(ranks(2), "fsdp", script):
        assert path == f"{url}/last.ckpt"
        torch.testing.assert_close(weights, play(lambda scene: scene.fit(), None, 2))
    s3.fs.invalidate_cache()
    assert sorted(map(os.path.basename, s3.fs.ls(url))) == ["epoch=1-step=6.ckpt", "last.ckpt"]


@pytest.mark.parametrize("checkpoint_format", ["full", "sharded"])
def test_last_is_the_one_saved_last_whatever_the_clock_said(ranks, checkpoint_format, tmp_path):
    def script(scene):
        run_until(scene, tmp_path, 1, checkpoint_format)
        for path in [tmp_path / "last.ckpt", *(tmp_path / "last.ckpt").glob("*")]:
            os.utime(path, (4e9, 4e9))
        torch.distributed.barrier()
        run_until(scene, tmp_path, 1, checkpoint_format, ckpt_path=None)
        (tmp_path / "last-v7.ckpt").mkdir(exist_ok=True)  # as a save that was killed leaves it
        return run_until(scene, tmp_path, 1, checkpoint_format)[1]

    assert on_ranks(ranks(2), "fsdp", script) == [str(tmp_path / "last-v1.ckpt")] * 2


def test_average_of_a_module_that_drops_its_trunk_resumes(ranks, tmp_path):
    def script(scene):
        def run(epochs, path=None):
            callbacks = [ShardedWeightAveraging(0.5), scene.pl.callbacks.ModelCheckpoint(tmp_path)]
            trainer = scene.trainer(callbacks=callbacks, enable_checkpointing=True, max_epochs=epochs)
            trainer.fit(
                module := frozen(scene, **OVERRIDES["takes none"]), scene.train_loader(), ckpt_path=path
            )
            return nn.Module.state_dict(module), callbacks[1].best_model_path

        torch.testing.assert_close(run(2, run(1)[1])[0], run(2)[0])

    on_ranks(ranks(2), "fsdp", script)


class Wrapping(Task):
    def __init__(self, head):
        super().__init__()
        self.save_hyperparameters()
        self.head = head


def test_submodule_among_the_hyperparameters_is_saved_and_loads(ranks, tmp_path):
    def script(scene):
        saving = scene.pl.callbacks.ModelCheckpoint(tmp_path, "wrapping")
        return scene.fit(
            Wrapping(nn.Linear(7, 3)), callbacks=[saving], enable_checkpointing=True, max_epochs=1
        )

    weights, _ = on_ranks(ranks(2), "fsdp", script)
    loaded = Wrapping.load_from_checkpoint(tmp_path / "wrapping.ckpt", weights_only=False)
    torch.testing.assert_close(loaded.state_dict(), weights, atol=0, rtol=0)


@both_packages
def test_optimizer_that_a_callback_swaps_in_steps_and_is_saved_whole(ranks, package, engine, tmp_path):
    def swap(self, trainer, module):
        trainer.strategy.setup_optimizers(trainer)

    def script(scene):
        saving = scene.pl.callbacks.ModelCheckpoint(tmp_path / str(scene.strategy))
        weights = scene.fit(
            callbacks=[scene.callback(on_train_epoch_start=swap), saving], enable_checkpointing=True
        )
        return weights, torch.load(saving.best_model_path)["optimizer_states"][0]["state"]

    assert_as_one_device(ranks(2), engine, script, package=package)


def test_ranks_that_see_different_checkpoints_all_raise(ranks, tmp_path):
    def script(scene):
        saving = scene.pl.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
        scene.fit(count=4, callbacks=[saving], enable_checkpointing=True)
        with pytest.raises(CheckpointError, match=r"different steps \(1, 2\)"):
            scene.trainer().test(Task(), scene.loader(), tmp_path / f"epoch={scene.rank}.ckpt")
        with pytest.raises([CheckpointError, FileNotFoundError][scene.rank], match="not found"):
            scene.trainer().test(Task(), scene.loader(), tmp_path / f"epoch={7 * scene.rank}.ckpt")

    on_ranks(ranks(2), "sharded_ddp", script)
