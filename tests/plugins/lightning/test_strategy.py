"""Names, options and their conflicts, which are all settled before any rank starts."""

import datetime
import importlib
import pickle
import warnings

import lightning.pytorch as pl
import pytest
import torch

from shardwise.engines import register_parallelism, registry
from shardwise.engines.data_parallel.parallelism import DataParallel
from shardwise.engines.errors import ConfigError
from shardwise.plugins.lightning import (
    DDPFullyShardedStrategy,
    DDPShardedStrategy,
    DDPSpawnShardedStrategy,
    ShardedNativeMixedPrecisionPlugin,
    ShardwiseStrategy,
    internals,
    legacy,
)
from tests.plugins.lightning.scene import Task, assert_as_one_device, on_ranks, play, pool_environment

PACKAGES = ["lightning.pytorch", "pytorch_lightning", "lightning.fabric", "lightning_fabric"]
every_package = pytest.mark.parametrize("package", PACKAGES)


def built(strategy, package="lightning.pytorch", **arguments):
    """The strategy of a new Trainer or Fabric."""
    module = importlib.import_module(package)
    host = module.Fabric if package.endswith("fabric") else module.Trainer
    return host(strategy=strategy, devices=2, **{"accelerator": "cpu"} | arguments).strategy


@every_package
@pytest.mark.parametrize(
    ("name", "engine", "start_method"),
    [
        ("shardwise_ddp", "ddp", "popen"),
        ("shardwise_zero1", "oss", "popen"),
        ("shardwise_fsdp_spawn", "fsdp", "spawn"),
        ("shardwise_sharded_ddp_fork", "sharded_ddp", "fork"),
        ("ddp_sharded", "sharded_ddp", "popen"),
        ("ddp_sharded_find_unused_parameters_false", "sharded_ddp", "popen"),
        ("ddp_sharded_spawn", "sharded_ddp", "spawn"),
        ("ddp_sharded_spawn_find_unused_parameters_false", "sharded_ddp", "spawn"),
        ("ddp_fully_sharded", "fsdp", "popen"),
        ("fsdp_native", "fsdp", "popen"),
        ("fsdp_native_full_shard_offload", "fsdp", "popen"),
    ],
)
def test_name_selects_engine_and_launcher(package, name, engine, start_method):
    strategy = built(name, package)
    assert (strategy.engine.name, strategy._start_method) == (engine, start_method)
    assert getattr(strategy.engine.options, "cpu_offload", False) == name.endswith("offload")
    assert type(strategy.launcher).__module__.startswith(package)


def test_builtin_names_are_left_alone():
    assert type(built("ddp")) is pl.strategies.DDPStrategy


def test_engine_registered_later_gets_a_name():
    register_parallelism("lightning_latecomer", DataParallel)
    try:
        assert {built("shardwise_lightning_latecomer", one).engine.name for one in PACKAGES} == {
            "lightning_latecomer"
        }
    finally:
        del registry._entries()["lightning_latecomer"]


def test_notebook_forks_unasked(monkeypatch):
    monkeypatch.setattr("lightning.pytorch.trainer.connectors.accelerator_connector._IS_INTERACTIVE", True)
    assert built("shardwise_fsdp").launcher.is_interactive_compatible


@every_package
def test_subclass_keeps_its_methods_and_survives_pickling(package):
    strategy = pickle.loads(
        pickle.dumps(built(Quiet("fsdp", cpu_offload=True), package, precision="bf16-mixed"))
    )
    assert isinstance(strategy, Quiet)
    assert (strategy.barrier(), strategy.world_size) == ("skipped", 2)
    assert (strategy.engine.options.cpu_offload, strategy.engine.options.precision) == (True, "bf16")


class Quiet(ShardwiseStrategy):
    def barrier(self):
        return "skipped"


@every_package
@pytest.mark.parametrize(
    ("host", "own", "shown", "engine"),
    [
        (None, None, "32-true", "fp32"),
        (None, "fp16", "16-mixed", "fp16"),
        (None, "bf16", "bf16-mixed", "bf16"),
        (32, "fp32", "32-true", "fp32"),
        ("16-mixed", "fp16", "16-mixed", "fp16"),
        ("16-mixed", None, "bf16-mixed", "bf16"),  # Lightning's own fallback on a CPU
        ("bf16-true", None, "bf16-true", "fp32"),
    ],
)
@pytest.mark.filterwarnings("ignore:You passed")
def test_precision_comes_from_either_side(package, host, own, shown, engine):
    strategy = built(ShardwiseStrategy(**{"precision": own} if own else {}), package, precision=host)
    plugin = strategy.precision if package.endswith("fabric") else strategy.precision_plugin
    assert (plugin.precision, strategy.engine.options.precision) == (shown, engine)


@every_package
@pytest.mark.parametrize(
    ("host", "own"),
    [
        (32, "bf16"),
        ("bf16-mixed", "fp16"),
        ("16-mixed", "bf16"),
        ("bf16-mixed", "fp32"),
        ("bf16-true", "bf16"),
    ],
)
@pytest.mark.filterwarnings("ignore:You passed")
def test_conflicting_precisions_are_refused(package, host, own):
    with pytest.raises(ConfigError, match=f"precision='{host}.*precision='{own}'"):
        built(ShardwiseStrategy(precision=own), package, precision=host)


def test_requested_precision_is_none_outside_a_constructor():
    assert internals.requested_precision() is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "fdsp"}, "Did you mean 'fsdp'"),
        ({"name": "oss", "shard_size": 2}, "belongs to engine 'fsdp'"),
        ({"start_method": "spwan"}, "Did you mean 'spawn'"),
        ({"checkpoint_format": "shards"}, "Did you mean 'sharded'"),
        ({"sync_bn": False}, "sync_batchnorm=True"),
        ({"keep_sharded": True, "start_method": "spawn"}, "Remove keep_sharded"),
    ],
)
def test_bad_arguments_name_the_remedy(arguments, message):
    with pytest.raises(ConfigError, match=message):
        built(ShardwiseStrategy(**arguments), sync_batchnorm=True)


def test_device_option_cannot_overrule_the_trainer():
    with pytest.raises(ConfigError, match="accelerator= and devices="):
        built(ShardwiseStrategy(device="cuda")).setup_environment()


def test_config_selects_the_engine_and_contradicts_only_what_it_says(tmp_path):
    (path := tmp_path / "train.yaml").write_text("engine:\n  name: fsdp\n  cpu_offload: true\n")
    strategy = built(
        ShardwiseStrategy.from_config(path, start_method="spawn"), precision="bf16-mixed", sync_batchnorm=True
    )
    options = strategy.engine.options
    assert (strategy.engine.name, options.cpu_offload, options.precision, options.sync_bn) == (
        "fsdp",
        True,
        "bf16",
        True,
    )
    with pytest.raises(ConfigError, match="precision='fp32'"):
        built(ShardwiseStrategy.from_config(path, ["engine.precision=fp32"]), precision="bf16-mixed")


def test_old_arguments_become_options():
    minute = datetime.timedelta(minutes=1)
    sharded = built(DDPShardedStrategy(reduce_buffer_size=2**20, reduce_fp16=True, timeout=minute)).engine
    assert (sharded.name, sharded.options.bucket_mb, sharded.options.reduce_dtype) == (
        "sharded_ddp",
        4,
        "fp16",
    )
    assert sharded.options.timeout == 60
    assert built(DDPSpawnShardedStrategy())._start_method == "spawn"
    old = DDPFullyShardedStrategy(
        None, True, reshard_after_forward=False, compute_dtype=torch.bfloat16, min_num_params=9
    )
    options = built(old, "pytorch_lightning").engine.options
    assert (options.cpu_offload, options.sharding, options.precision, options.min_num_params) == (
        True,
        "grad_op",
        "bf16",
        9,
    )


def test_old_argument_without_effect_warns_once(monkeypatch):
    monkeypatch.setattr(legacy, "_warned", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        DDPFullyShardedStrategy(flatten_parameters=False)
        DDPFullyShardedStrategy(flatten_parameters=False)
    assert [str(one.message)[:34] for one in caught] == ["'flatten_parameters' has no effect"]


def test_old_classes_train_with_their_plugins_as_arguments(ranks):
    def script(scene):
        plugin = ShardedNativeMixedPrecisionPlugin(16, "cpu", torch.amp.GradScaler("cpu", init_scale=64.0))
        strategy = DDPShardedStrategy(
            None, [torch.device("cpu")] * 2, pool_environment(), precision_plugin=plugin
        )
        trainer = pl.Trainer(strategy=strategy, max_epochs=2, barebones=True)
        trainer.fit(module := Task(), scene.train_loader())
        return module.state_dict(), strategy.engine.loss_scale

    expected = play(lambda scene: scene.fit(), None, 2)
    torch.testing.assert_close(
        on_ranks(ranks(2), "sharded_ddp", script), [(expected, 64.0)] * 2, atol=3e-3, rtol=0
    )


def test_old_offload_name_trains(ranks):
    assert_as_one_device(ranks(2), "fsdp", lambda scene: scene.fit(strategy="fsdp_native_full_shard_offload"))


@pytest.mark.parametrize("package", PACKAGES[:2])
def test_old_precision_plugin_fits_our_strategies_only(package):
    plugin = ShardedNativeMixedPrecisionPlugin("bf16", "cuda")
    assert built("ddp_sharded", package, plugins=[plugin]).engine.options.precision == "bf16"
    if package == "lightning.pytorch":
        with pytest.raises(ConfigError, match="needs a shardwise strategy"):
            play(lambda scene: scene.fit(plugins=[plugin]), None, 1)
