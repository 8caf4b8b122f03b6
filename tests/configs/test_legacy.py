"""Files written for Catalyst 21, VISSL, ClassyVision and MMF select the engine that does what they did."""

import warnings
from pathlib import Path

import pytest

from shardwise.configs import engine_block
from shardwise.configs.catalyst21 import CATALYST_ENGINES
from shardwise.engines.errors import ConfigError

FILES = Path(__file__).parent / "older"


def read(source, *overrides):
    """The block, and the warnings that reading it gave."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return engine_block(source, overrides), [
            str(one.message) for one in caught if "Apex" in str(one.message)
        ]


@pytest.mark.parametrize(
    ("file", "expected", "apex"),
    [
        (
            "catalyst21.yml",
            {
                "name": "sharded_ddp",
                "precision": "fp16",
                "sync_bn": True,
                "bucket_mb": 32,
                "reduce_dtype": "fp16",
                "scaler": {"init_scale": 1024, "growth_interval": 100},
            },
            False,
        ),
        ("vissl.yaml", {"name": "oss", "precision": "fp16", "sync_bn": True}, True),
        ("classy_vision.json", {"name": "sharded_ddp", "precision": "fp16"}, True),
        ("mmf.yaml", {"name": "oss", "precision": "fp16", "find_unused_parameters": True}, False),
    ],
)
def test_an_older_file_equals_the_block_one_would_write_today(file, expected, apex):
    block, warned = read(FILES / file)
    assert block == engine_block({"engine": expected})
    assert len(warned) == apex


@pytest.mark.parametrize(
    ("override", "name", "precision", "apex"),
    [
        ("config.MODEL.AMP_PARAMS.AMP_TYPE=pytorch", "oss", "fp16", False),
        ("config.MODEL.AMP_PARAMS.AMP_ARGS.opt_level=O0", "oss", "fp32", False),
        ("config.model.amp_params.use_amp=False", "oss", "fp32", False),
        ("config.OPTIMIZER.name=sgd", "ddp", "fp16", True),
        ("config.TRAINER.TASK_NAME=self_supervision_fsdp_task", "fsdp", "fp16", True),
        ("engine.name=zero2", "sharded_ddp", "fp16", True),
    ],
)
def test_overrides_apply_to_an_older_file(override, name, precision, apex):
    block, warned = read(FILES / "vissl.yaml", override)
    assert (block["name"], block["precision"], len(warned)) == (name, precision, apex)


@pytest.mark.parametrize(
    ("values", "name", "precision"),
    [
        ({"MODEL": {"AMP_PARAMS": {"USE_AMP": "yes", "AMP_TYPE": "PyTorch"}}}, "ddp", "fp16"),
        ({"OPTIMIZER": {"name": "zero"}}, "oss", "fp32"),
        ({"name": "classification_task", "amp_args": None}, "ddp", "fp32"),
        ({"amp_args": {"amp_type": "pytorch"}, "use_sharded_ddp": False}, "ddp", "fp16"),
        ({"training": {"fp16": "false"}}, "ddp", "fp32"),
        ({"engine": "fsdp", "training": {"fp16": True}}, "fsdp", "fp32"),
        ({"engine": {"_target_": "APEXEngine", "apex_kwargs": {"opt_level": "O0"}}}, "single", "fp32"),
        ({"engine": {"_target_": "catalyst.dl.FullySharedDataParallelFairScaleEngine"}}, "fsdp", "fp32"),
        (
            {"engine": {"_target_": "ShardwiseEngine", "name": "zero1", "precision": 16, "port": 1}},
            "oss",
            "fp16",
        ),
    ],
)
def test_each_older_key_has_its_meaning(values, name, precision):
    block, warned = read(values)
    assert (block["name"], block["precision"], warned) == (name, precision, [])


@pytest.mark.parametrize("target", CATALYST_ENGINES)
def test_a_catalyst_engines_name_gives_its_precision(target):
    block, warned = read({"engine": {"_target_": target}})
    assert block["precision"] == ("fp16" if "AMP" in target or "APEX" in target else "fp32")
    assert len(warned) == ("APEX" in target)


def test_fairscales_fsdp_arguments_translate():
    arguments = {"reshard_after_forward": False, "mixed_precision": True, "flatten_parameters": False}
    target = "FullySharedDataParallelFairScaleEngine"
    block, _ = read({"engine": {"_target_": target, "ddp_kwargs": arguments | {"move_params_to_cpu": True}}})
    assert block == engine_block(
        {"name": "fsdp", "sharding": "grad_op", "precision": 16, "cpu_offload": True}
    )


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"OPTIMIZER": {"use_zero": True}}, {"name": "oss"}),
        (
            {"MODEL": {"SHARDED_DDP_SETUP": {"USE_SDP": True, "reduce_buffer_size": 2**20}}},
            {"name": "sharded_ddp", "bucket_mb": 4},
        ),
        ({"MODEL": {"SHARDED_DDP_SETUP": {"USE_SDP": False, "reduce_buffer_size": -1}}}, {"name": "ddp"}),
        (
            {"MODEL": {"FSDP_CONFIG": {"AUTO_SETUP_FSDP": True, "fp32_reduce_scatter": True}}},
            {"name": "fsdp", "reduce_dtype": "fp32"},
        ),
        (
            {"MODEL": {"ACTIVATION_CHECKPOINTING": {"USE_ACTIVATION_CHECKPOINTING": True}}},
            {"name": "ddp", "activation_checkpointing": True},
        ),
    ],
)
def test_vissls_switches_translate(values, expected):
    assert engine_block({"config": values}) == engine_block({"engine": expected})


@pytest.mark.parametrize(
    ("group", "nodes", "warns"),
    [(None, 2, True), (None, 1, False), (0, 2, False), (8, 2, True), (16, 2, False)],
)
def test_vissls_batchnorm_groups_are_named_unless_they_hold_all_ranks(recwarn, group, nodes, warns):
    sync = {"CONVERT_BN_TO_SYNC_BN": True} | ({} if group is None else {"GROUP_SIZE": group})
    machines = {"NUM_NODES": nodes, "NUM_PROC_PER_NODE": 8}
    assert engine_block({"MODEL": {"SYNC_BN_CONFIG": sync}, "DISTRIBUTED": machines})["sync_bn"]
    assert any("GROUP_SIZE" in str(one.message) for one in recwarn) is warns


def test_a_fixed_apex_loss_scale_does_not_grow():
    block, _ = read({"amp_args": {"opt_level": "O2", "loss_scale": "128.0"}})
    assert block["scaler"]["init_scale"] == 128
    assert block["scaler"]["growth_interval"] > 10**9


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "engine: {_target_: ShardedDataParallelFairScaleEngine}",
            "mean 'SharedDataParallelFairScaleEngine'",
        ),
        ("engine: {_target_: AMPEngine, scaler_kwarg: {}}", "Did you mean 'scaler_kwargs'"),
        ("engine: {_target_: DataParallelEngine, ddp_kwargs: {reduce_fp61: 1}}", "mean 'reduce_fp16'"),
        ("engine: {_target_: DataParallelEngine, ddp_kwargs: {broadcast_buffers: no}}", "follow rank 0"),
        ("MODEL: {AMP_PARAMS: {USE_AMP: true, AMP_TYPE: pytoch}}", "AMP_TYPE.*Did you mean 'pytorch'"),
        ("MODEL: {AMP_PARAMS: {USE_APM: true}}", "Did you mean 'use_amp'"),
        ("amp_args: {opt_level: 01}", "opt_level.*O0, O1, O2, O3"),
        ("training: {fp16: sometimes}", "training.fp16.*true or false"),
    ],
)
def test_an_older_setting_that_cannot_translate_is_named(saved, text, message):
    with pytest.raises(ConfigError, match=f"train.yaml.*{message}"):
        engine_block(saved(text))
