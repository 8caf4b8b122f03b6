"""A Trainer under each engine ends where a single-device Trainer does."""

import pytest
import pytorch_lightning
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.utilities import grad_norm
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from shardwise.engines.errors import ShardwiseError
from shardwise.plugins.lightning import ShardwiseStrategy
from tests.plugins.lightning.scene import (
    ENGINES,
    Regression,
    Task,
    assert_as_one_device,
    both_kinds,
    on_ranks,
    play,
    samples,
)

NORM = {"gradient_clip_val": 0.3, "accumulate_grad_batches": 2}
VALUE = {"gradient_clip_val": 0.02, "gradient_clip_algorithm": "value"}


@pytest.mark.parametrize(
    ("engine", "arguments"),
    [
        *((engine, NORM) for engine in ENGINES),
        ("ddp", {}),
        ("fsdp", {}),
        ("sharded_ddp", VALUE),
        ("fsdp", VALUE),
    ],
)
def test_fit_ends_on_the_weights_of_one_device(ranks, engine, arguments):
    weights = assert_as_one_device(ranks(3), engine, lambda scene: scene.fit(count=18, **arguments))
    assert not torch.allclose(weights["head.weight"], Task().head.weight, atol=1e-3)


@both_kinds
def test_other_namespace_trains_and_clips_alike(ranks, engine):
    def script(scene):
        module = type("Task", (Regression, pytorch_lightning.LightningModule), {})()
        return scene.fit(module, strategy=ShardwiseStrategy(engine), gradient_clip_val=0.3)

    assert_as_one_device(ranks(2), engine, script, package="pytorch_lightning")


@both_kinds
def test_stages_run_in_any_order_and_again_on_one_trainer(ranks, engine):
    def script(scene):
        module, trainer = Task(), scene.trainer(max_epochs=1)
        results = [trainer.test(module, scene.loader(), verbose=False)]
        for _ in range(2):
            trainer.predict(module, scene.loader())
            trainer.fit(module, scene.train_loader(), scene.loader())
            trainer.fit_loop.max_epochs += 1
            results.append(trainer.validate(module, scene.loader(), verbose=False))
        assert all(type(parameter) is nn.Parameter for parameter in module.parameters())
        return results, module.state_dict(), trainer.global_step, trainer.optimizers[0].state_dict()["state"]

    assert_as_one_device(ranks(2), engine, script)


@both_kinds
def test_training_goes_on_after_evaluating_under_inference_mode(ranks, engine):
    """Lightning's validate, test and predict run so under NCCL, but not under gloo."""

    class Checked(Task):
        def validation_step(self, batch, batch_idx):
            assert torch.is_inference_mode_enabled()
            super().validation_step(batch, batch_idx)

    def script(scene):
        module, trainer = Checked(), scene.trainer()
        loop = trainer.fit_loop.epoch_loop.val_loop
        loop.run = torch.inference_mode()(loop.run)
        trainer.fit(module, scene.train_loader(), scene.loader())
        return module.state_dict(), trainer.callback_metrics["loss"]

    assert_as_one_device(ranks(2), engine, script)


@both_kinds
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_trainer_precision_is_followed(ranks, engine, precision):
    dtype = torch.float64 if precision == "64-true" else torch.bfloat16

    class Checked(Task):
        def training_step(self, batch, batch_idx):
            assert self.backbone[0](batch[0]).dtype == dtype
            return self.loss(batch)

    tolerance = 1e-6 if precision == "64-true" else 0.02
    assert_as_one_device(ranks(2), engine, lambda scene: scene.fit(Checked(), precision=precision), tolerance)


@both_kinds
def test_fp16_skips_an_overflow_on_all_ranks_and_clips_unscaled_gradients(ranks, engine):
    class Overflowing(Task):
        def training_step(self, batch, batch_idx):
            overflows = self.current_epoch == 1 and batch_idx == 2 and self.global_rank == 1
            return self.loss(batch) * (torch.inf if overflows else 1)

        def backward(self, loss):
            self.backward_ran = True
            loss.backward()

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [{"scheduler": lr_scheduler.StepLR(optimizer, 1, 0.9), "interval": "step"}]

    def script(scene):
        strategy = ShardwiseStrategy(engine, precision="fp16", scaler={"init_scale": 256})
        module, trainer = (
            Overflowing(),
            scene.trainer(strategy=strategy, precision="16-mixed", gradient_clip_val=1.0),
        )
        trainer.fit(module, scene.train_loader())
        assert (trainer.precision, module.backward_ran) == ("16-mixed", True)
        return module.state_dict(), strategy.engine.loss_scale, module.lr_schedulers().last_epoch

    expected = play(lambda scene: scene.fit(Overflowing(), max_steps=5, gradient_clip_val=1.0), None, 2)
    for weights, scale, ticks in on_ranks(ranks(2), engine, script):
        torch.testing.assert_close(weights, expected, atol=2e-3, rtol=0)
        assert (scale, ticks) == (128, 5)


@both_kinds
def test_sync_batchnorm_uses_the_combined_batch(ranks, engine):
    def script(scene):
        module = Task()
        module.backbone.append(nn.BatchNorm1d(7))
        return scene.fit(module, sync_batchnorm=scene.strategy is not None, max_epochs=1)

    assert_as_one_device(ranks(2), engine, script, 1e-5)


@both_kinds
def test_configure_model_may_build_on_the_meta_device(ranks, engine):
    class Late(Task):
        def build(self):
            pass

        def configure_model(self):
            with torch.device("meta" if self.trainer.world_size > 1 else "cpu"):
                super().build()

    assert_as_one_device(ranks(2), engine, lambda scene: scene.fit(Late()))


class WithForward(Task):
    def forward(self, x):
        return self.head(self.backbone(x))

    def loss(self, batch):
        return nn.functional.mse_loss(self(batch[0]), batch[1])


@both_kinds
def test_step_may_mix_forward_submodules_and_bare_weights(ranks, engine):
    class Mixed(WithForward):
        def loss(self, batch):
            before = self.backbone[0](batch[0]).square().mean()
            loss = super().loss(batch) + self(-batch[0]).mean()
            return before + loss + sum(parameter.square().sum() for parameter in self.parameters()) / 100

    def script(scene):
        module, trainer = Mixed(), scene.trainer(accumulate_grad_batches=2)
        trainer.fit(module, scene.train_loader(), scene.loader())
        return module.state_dict(), trainer.callback_metrics["loss"]

    assert_as_one_device(ranks(2), engine, script)


@both_kinds
@pytest.mark.parametrize("task", [Task, WithForward])
def test_compiled_module_trains_alike(ranks, engine, task):
    def script(scene):
        module = task()
        torch.compiler.reset()
        scene.fit(torch.compile(module, backend="eager") if scene.strategy else module, max_epochs=1)
        return module.state_dict()

    assert_as_one_device(ranks(2), engine, script)


@both_kinds
def test_manual_optimization_toggles_clips_and_accumulates(ranks, engine):
    class Alternating(Task):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            first, second = self.optimizers()
            self.toggle_optimizer(first)
            first.zero_grad()
            self.manual_backward(self.loss(batch))
            self.clip_gradients(first, 0.2, "norm")
            first.step()
            self.untoggle_optimizer(first)
            with second.toggle_model(sync_grad=batch_idx % 2 == 1):
                self.manual_backward(self.loss(batch))
                if batch_idx % 2:
                    second.step()
                    second.zero_grad()
            self.lr_schedulers().step()

        def configure_optimizers(self):
            optimizers = [torch.optim.SGD(part.parameters(), 0.1, 0.9) for part in (self.backbone, self.head)]
            return optimizers, [lr_scheduler.StepLR(optimizers[0], 2, 0.5)]

    assert_as_one_device(ranks(2), engine, lambda scene: scene.fit(Alternating(), count=16))


@both_kinds
def test_schedulers_and_early_stopping_act_as_on_one_device(ranks, engine, tmp_path):
    class Scheduled(Task):
        def validation_step(self, batch, batch_idx):
            # Alone, rank 0 would see steady progress and rank 1 steady decline. Their mean is flat.
            slope = 0 if self.trainer.world_size == 1 else 2 * self.global_rank - 1
            self.log("unsynced", 9.0 + slope * self.current_epoch)
            self.log("flat", 1.0, sync_dist=True)

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [
                {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"},
                {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.8), "interval": "epoch"},
                {"scheduler": lr_scheduler.ReduceLROnPlateau(optimizer, patience=0), "monitor": "unsynced"},
            ]

    def script(scene):
        module, monitor = Scheduled(), callbacks.LearningRateMonitor("epoch")
        stopping = callbacks.EarlyStopping("flat", patience=2)
        trainer = scene.trainer(
            callbacks=[monitor, stopping], max_epochs=9, logger=True, default_root_dir=tmp_path
        )
        trainer.fit(module, scene.train_loader(), scene.loader(8))
        return module.state_dict(), monitor.lrs, trainer.current_epoch

    assert assert_as_one_device(ranks(2), engine, script)[2] == 3


@both_kinds
def test_backbone_finetuning_thaws_and_resumes(ranks, engine, tmp_path):
    def script(scene):
        path = tmp_path / f"{scene.strategy}.ckpt"
        trainer = scene.trainer(callbacks=[callbacks.BackboneFinetuning(1)])
        trainer.fit(Task(), scene.train_loader())
        trainer.save_checkpoint(path)
        module, trainer = Task(), scene.trainer(callbacks=[callbacks.BackboneFinetuning(1)], max_epochs=3)
        trainer.fit(module, scene.train_loader(), ckpt_path=path)
        return module.state_dict(), len(trainer.optimizers[0].param_groups)

    assert assert_as_one_device(ranks(2), engine, script)[1] == 2


@pytest.mark.parametrize(
    ("engine", "sharded"),
    [("ddp", set()), ("oss", {"state"}), ("sharded_ddp", {"state"}), ("fsdp", {"state", "parameters"})],
)
def test_ranks_hold_only_their_shards_while_fitting(ranks, engine, sharded):
    class Counting(Task):
        def on_train_end(self):
            whole = sum(parameter.numel() for parameter in self.parameters())
            state = [entry["momentum_buffer"] for entry in self.trainer.optimizers[0].state.values()]
            local = [getattr(parameter, "_local_tensor", parameter) for parameter in self.parameters()]
            held = {"state": state, "parameters": local}
            self.sharded = {
                kind for kind in held if sum(tensor.numel() for tensor in held[kind]) < 0.8 * whole
            }

    def script(scene):
        scene.fit(module := Counting(), max_epochs=1)
        return module.sharded

    assert on_ranks(ranks(2), engine, script) == [sharded] * 2


def test_kept_shards_serve_later_runs_of_the_trainer(ranks):
    def script(scene):
        module, trainer = Task(), scene.trainer(strategy=ShardwiseStrategy("fsdp", keep_sharded=True))
        trainer.fit(module, scene.train_loader())
        assert (type(module.head.weight) is nn.Parameter) == (scene.strategy is None)
        trainer.fit_loop.max_epochs += 1
        trainer.fit(module, scene.train_loader())
        return trainer.test(module, scene.loader(), verbose=False)

    assert_as_one_device(ranks(2), "fsdp", script)


def test_lone_rank_reads_its_loader_in_order(ranks):
    def script(scene):
        scene.trainer().fit(module := Task(), DataLoader(samples(9), 2))
        return module.state_dict()

    for engine in ("single", "fsdp"):
        assert_as_one_device(ranks(1), engine, script)


@pytest.mark.parametrize("engine", ["sharded_ddp", "fsdp"])
def test_pruning_works_on_whole_weights_and_else_is_refused(ranks, engine):
    def script(scene):
        pruning = callbacks.ModelPruning("l1_unstructured", amount=0.2, use_lottery_ticket_hypothesis=False)
        if scene.strategy != "shardwise_fsdp":
            return scene.fit(callbacks=[pruning])
        with pytest.raises(ShardwiseError, match="Use 'shardwise_sharded_ddp'"):
            scene.fit(callbacks=[pruning])

    (on_ranks if engine == "fsdp" else assert_as_one_device)(ranks(2), engine, script)


def test_hook_reads_whole_gradients_with_all_default_callbacks_on(ranks, tmp_path):
    class Watched(WithForward):
        def on_before_optimizer_step(self, optimizer):
            self.log_dict(grad_norm(self, 2))

    def script(scene):
        module = Watched()
        module.example_input_array = torch.zeros(2, 5)
        defaults = dict.fromkeys(
            ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], True
        )
        trainer = scene.trainer(default_root_dir=tmp_path, max_epochs=1, **defaults)
        trainer.fit(module, scene.train_loader(), scene.loader())
        return module.state_dict(), trainer.callback_metrics

    assert_as_one_device(ranks(2), "fsdp", script, 1e-5)
