"""Catalyst 21's sharded engines work by their old names, arguments and methods."""

import pytest
from catalyst import dl
from catalyst.registry import REGISTRY
from torch.nn.functional import cross_entropy

from shardwise.engines.errors import ConfigError
from shardwise.plugins import catalyst as plugin
from tests.plugins.catalyst.task import assert_same, plain_loop, train


class OldRunner(dl.Runner):
    def handle_batch(self, batch):
        x, y = self.engine.sync_device(batch)
        with self.engine.autocast():
            loss = cross_entropy(self.model(x), y)
        if self.is_train_loader:
            self.engine.zero_grad(loss, self.model, self.optimizer)
            self.engine.backward_loss(loss, self.model, self.optimizer)
            self.engine.optimizer_step(loss, self.model, self.optimizer)


@pytest.mark.parametrize(
    ("target", "arguments", "name", "scale", "tolerance"),
    [
        (
            "SharedDataParallel",
            {"ddp_kwargs": {"reduce_buffer_size": 16}, "sync_bn": True},
            "sharded_ddp",
            1,
            1e-6,
        ),
        (
            "SharedDataParallelAMP",
            {"scaler_kwargs": {"init_scale": 8, "growth_interval": 8}},
            "sharded_ddp",
            16,
            2e-3,
        ),
        ("FullySharedDataParallel", {"ddp_kwargs": {"reshard_after_forward": False}}, "fsdp", 1, 1e-6),
    ],
)
def test_an_old_runner_under_an_old_engine_matches(ranks, target, arguments, name, scale, tolerance):
    engine_class = getattr(plugin, target.replace("Parallel", "ParallelFairScale") + "Engine")

    def run():
        engine = engine_class("localhost", "12345", world_size=2, **arguments)
        weights = train(engine, runner=OldRunner()).model.state_dict()
        return weights, (engine.core.name, engine.core.loss_scale, engine.rank, engine.world_size)

    weights, facts = ranks(2).run(run)[1]
    assert facts == (name, scale, 1, 2)
    assert_same(weights, plain_loop()[-1], tolerance)


def test_an_argument_with_no_counterpart_is_named():
    with pytest.raises(ConfigError, match=r"ddp_kwargs.reduce_bufer_size.*reduce_buffer_size"):
        plugin.SharedDataParallelFairScaleEngine(ddp_kwargs={"reduce_bufer_size": 0})


@pytest.mark.parametrize("prefix", ["", "shardwise.plugins.catalyst."])
def test_catalysts_registry_builds_engines_from_yaml_values(prefix):
    engine = REGISTRY.get_from_params(
        _target_=f"{prefix}ShardwiseEngine", name="zero3", precision=16, min_num_params="1e7", port="2112"
    )
    options = engine.core.options
    assert (engine.core.name, options.precision, options.min_num_params) == ("fsdp", "fp16", 10**7)
    assert REGISTRY.get_from_params(_target_=f"{prefix}SharedDataParallelFairScaleAMPEngine").use_fp16


def test_the_engine_block_of_a_config_selects_the_engine():
    engine = plugin.ShardwiseEngine.from_config("ddp_bf16", ["engine=zero1"], world_size=2)
    assert (engine.core.name, engine.core.options.precision) == ("oss", "bf16")
