"""`shardwise_pipeline` trains the layers and the loss function that the module names."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from shardwise.engines.errors import ShardwiseError
from shardwise.plugins.lightning import ShardwiseStrategy
from tests.plugins.lightning.scene import RANK_BATCH, Task, on_ranks, play, samples
from tests.plugins.lightning.test_checkpoints import resumed, saved


class Layered(Task):
    def build(self):
        super().build()
        self.layers = nn.Sequential(*self.backbone, self.head)
        del self.backbone, self.head

    def configure_pipeline(self):
        return self.layers, nn.functional.mse_loss

    def loss(self, batch):
        return nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.log("samples", float(len(batch[0])), sync_dist=True, reduce_fx="sum")

    def predict_step(self, batch, batch_idx):
        return self.layers(batch[0])


def compare(pool, script, replicas):
    """The one device's batch is that of all replicas, not of all ranks."""
    expected = play(script, None, replicas)
    for result in on_ranks(pool, "pipeline", script):
        torch.testing.assert_close(result, expected, atol=2e-6, rtol=0)


@pytest.mark.parametrize("stages", [2, 3])
def test_all_stages_run_with_clipping_and_accumulation(ranks, stages):
    def script(scene):
        module, trainer = Layered(), scene.trainer(gradient_clip_val=0.3, accumulate_grad_batches=2)
        trainer.fit(module, scene.train_loader(9), scene.loader())
        assert ("train_loss" in trainer.callback_metrics) == (scene.strategy is not None)
        results = (
            trainer.validate(module, scene.loader(), verbose=False),
            trainer.predict(module, scene.loader()),
        )
        return module.state_dict(), results

    compare(ranks(stages), script, replicas=1)


def test_replicas_share_the_data(ranks):
    compare(
        ranks(3), lambda scene: scene.fit(Layered(), 11, strategy=ShardwiseStrategy("pipeline", stages=1)), 3
    )


@pytest.mark.parametrize("checkpoint_format", ["full", "sharded"])
def test_checkpoint_resumes_under_fsdp_and_back(ranks, checkpoint_format, tmp_path):
    def script(scene):
        if scene.strategy is None:
            return scene.fit(Layered("adam"), max_epochs=3)
        path, later = tmp_path / "pipeline.ckpt", tmp_path / "fsdp.ckpt"
        saved(
            scene,
            path,
            Layered("adam"),
            strategy=ShardwiseStrategy("pipeline", checkpoint_format=checkpoint_format),
        )
        trainer = scene.trainer(strategy=ShardwiseStrategy("fsdp", checkpoint_format=checkpoint_format))
        trainer.fit(Layered("adam"), DataLoader(samples(12), RANK_BATCH // 2), ckpt_path=path)
        trainer.save_checkpoint(later)
        return resumed(scene, later, Layered("adam"), max_epochs=3)

    compare(ranks(2), script, replicas=1)


def test_what_cannot_be_split_is_refused_with_what_to_supply(ranks):
    class Misshapen(Layered):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return {"x": batch[0], "y": batch[1]}

    def script(scene):
        manual, whole = Layered(), Layered()
        manual.automatic_optimization, whole.configure_pipeline = False, lambda: whole.layers
        for module, message in [
            (Task(), r"def configure_pipeline\(self\):\s+return self.layers, self.loss_fn"),
            (whole, "must return a submodule and a function"),
            (manual, "automatic_optimization"),
            (Misshapen(), r"pair \(input, target\), not dict"),
        ]:
            with pytest.raises(ShardwiseError, match=message):
                scene.fit(module)

    on_ranks(ranks(2), "pipeline", script)
