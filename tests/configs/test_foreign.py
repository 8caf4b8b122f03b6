"""DeepSpeed's and accelerate's files select the engine that does what they did, and lose nothing in silence."""

import json
import warnings
from pathlib import Path

import pytest

from shardwise.configs import engine_block
from shardwise.engines.errors import ConfigError

FILES = Path(__file__).parent / "older"
EXPECTED = {
    "deepspeed.json": {
        "name": "fsdp",
        "precision": "fp16",
        "master_weights": True,
        "scaler": {"init_scale": 4096, "growth_interval": 500},
        "cpu_offload": True,
        "bucket_mb": 4,
        "clip_norm": None,
    },
    "accelerate.yaml": {
        "name": "fsdp",
        "precision": "bf16",
        "master_weights": True,
        "sharding": "grad_op",
        "forward_prefetch": True,
        "wrap": ["LlamaDecoderLayer", "Embedding"],
    },
}
BF16 = {"precision": "bf16", "master_weights": True, "skip_nonfinite": True}
ON = {"enabled": True}


def read(source, *overrides):
    """The block, and all that reading it warned of."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return engine_block(source, overrides), "\n".join(str(one.message) for one in caught)


def ours(**block):
    return engine_block({"engine": block}), ""


def deepspeeds(**block):
    return ours(**{"clip_norm": "default"} | block)


def zero(stage=2, **keys):
    return {"zero_optimization": {"stage": stage, **keys}}


def fsdp(**keys):
    return {"distributed_type": "FSDP", "fsdp_config": keys}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("name", EXPECTED)
def test_a_file_equals_the_block_one_would_write_however_it_was_saved(saved, name, encoding):
    text = (FILES / name).read_text().replace("\n", "\r\n")
    text = text.replace("  ", "\t") if name.endswith("json") else f"# Größe\r\n{text}"
    assert read(saved(text.encode(encoding), name)) == ours(**EXPECTED[name])


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (zero(0), {"name": "ddp"}),
        (zero(1), {"name": "oss"}),
        (zero(0) | {"gradient_clipping": "0.5"}, {"name": "ddp", "clip_norm": 0.5}),
        (zero(0) | {"gradient_clipping": 0}, {"name": "ddp", "clip_norm": None}),
        (
            zero(0) | {"bf16": ON | {"check_grad_overflow": False}},
            {"name": "ddp", **BF16, "skip_nonfinite": False},
        ),
        (
            {"distributed_type": "DEEPSPEED", "deepspeed_config": {"gradient_clipping": 2}},
            {"name": "sharded_ddp", "clip_norm": 2},
        ),
        (fsdp(fsdp_backward_prefetch=1), {"name": "fsdp"}),
        (fsdp(fsdp_backward_prefetch="3"), {"name": "fsdp", "backward_prefetch": False}),
        (zero("2") | {"bf16": ON}, {"name": "sharded_ddp", **BF16}),
        ({"bfloat16": ON, "zero_optimization": True}, {"name": "oss", **BF16}),
        (zero(3, mics_shard_size=4), {"name": "fsdp", "sharding": "hybrid", "shard_size": 4}),
        (zero(reduce_bucket_size=2**20), {"name": "sharded_ddp", "bucket_mb": 4}),
        (zero(0) | {"communication_data_type": "bfp16"}, {"name": "ddp", "reduce_dtype": "bf16"}),
        (zero(0) | {"torch_autocast": ON | {"dtype": "bfloat16"}}, {"name": "ddp", "precision": "bf16"}),
        (
            {"fp16": ON | {"loss_scale": 128}},
            {
                "name": "ddp",
                "precision": "fp16",
                "master_weights": True,
                "scaler": {"init_scale": 128, "growth_interval": 2**31 - 1},
            },
        ),
        ({"distributed_type": False, "mixed_precision": False}, {"name": "single"}),
        ({"distributed_type": "MULTI_GPU", "mixed_precision": "fp16"}, {"name": "ddp", "precision": "fp16"}),
        (fsdp(fsdp_sharding_strategy=3), {"name": "fsdp", "sharding": "none"}),
        (fsdp(fsdp_version=2, fsdp_reshard_after_forward=False), {"name": "fsdp", "sharding": "grad_op"}),
        (
            fsdp(fsdp_version=1, fsdp_reshard_after_forward="HYBRID_SHARD"),
            {"name": "fsdp", "sharding": "hybrid"},
        ),
        (
            fsdp(fsdp_auto_wrap_policy="SIZE_BASED_WRAP", min_num_params=2000, offload_params=True),
            {"name": "fsdp", "min_num_params": 2000, "cpu_offload": True},
        ),
        (
            {
                "distributed_type": "DEEPSPEED",
                "mixed_precision": "bf16",
                "deepspeed_config": {"zero_stage": 1},
            },
            {"name": "oss", **BF16},
        ),
    ],
)
def test_each_key_has_its_meaning(values, expected):
    is_deepspeeds = values.get("distributed_type", "DEEPSPEED") == "DEEPSPEED"
    assert read(values) == (deepspeeds if is_deepspeeds else ours)(**expected)


@pytest.mark.parametrize("prefix", ["", "fsdp_"])
def test_trainers_fsdp_config_loads_alone_and_among_its_arguments(saved, prefix):
    keys = {
        "transformer_layer_cls_to_wrap": ["Block"],
        "backward_prefetch": "backward_pre",
        "cpu_offload": True,
    }
    keys = {prefix + key: value for key, value in keys.items()} | {"limit_all_gathers": "true", "xla": False}
    expected = {"name": "fsdp", "wrap": ["Block"], "cpu_offload": True}
    assert read(saved(json.dumps(keys), "fsdp.json")) == ours(**expected)
    assert read({"fsdp": "shard_grad_op auto_wrap", "fsdp_config": keys}) == ours(
        **expected, sharding="grad_op"
    )


def test_auto_takes_its_value_from_an_override_and_fp32_needs_no_master_weights():
    values = zero() | {"fp16": {"enabled": "auto"}, "bf16": {"enabled": "auto"}}
    assert read(values, "engine.precision=bf16") == deepspeeds(name="sharded_ddp", **BF16)
    assert read(values, "bf16.enabled=true", "zero_optimization.stage=1") == deepspeeds(name="oss", **BF16)
    assert read(zero() | {"bf16": ON}, "engine.precision=fp32") == deepspeeds(name="sharded_ddp")


def test_deepspeeds_comments_are_skipped_outside_strings(saved):
    text = '// mine\n{"tensorboard": {"path": "a // b"}, /* one\ntwo */ "zero_optimization": {"stage": 1} // 3\n}'
    assert read(saved(text, "ds.json")) == deepspeeds(name="oss")


@pytest.mark.parametrize(("stage", "name"), [(1, "oss"), (2, "sharded_ddp")])
@pytest.mark.parametrize(
    "keys", [{"offload_optimizer": {"device": "CPU", "pin_memory": True}}, {"cpu_offload": True}]
)
def test_the_optimizer_is_offloaded_at_the_first_two_stages(stage, name, keys):
    assert read(zero(stage, **keys)) == deepspeeds(name=name, cpu_offload=True)


def test_accelerates_context_ranks_hold_shards_too():
    sizes = {f"parallelism_config_{key}_size": 2 for key in ("dp_replicate", "dp_shard", "cp")}
    block, _ = read({"distributed_type": "FSDP", "parallelism_config": sizes})
    assert (block["context_parallel"], block["sharding"], block["shard_size"]) == ({"size": 2}, "hybrid", 4)


def test_narrow_master_weights_are_none():
    block, warned = read(zero() | {"bf16": ON | {"bf16_master_weights_and_grads": True}})
    assert (block["precision"], block["master_weights"]) == ("bf16", False)
    assert "bf16_master_weights_and_grads" in warned


def test_accelerate_finds_its_deepspeed_file_beside_it(saved):
    saved(json.dumps(zero(3) | {"bf16": ON}), "zero3.json")
    path = saved("distributed_type: DEEPSPEED\ndeepspeed_config: {deepspeed_config_file: zero3.json}")
    assert read(path) == deepspeeds(name="fsdp", **BF16)


@pytest.mark.parametrize(
    ("values", "key"),
    [
        (zero() | {"gradient_accumulation_steps": 4}, "microbatch_size"),
        (zero() | {"bf16": {"enabled": "auto"}}, "bf16.enabled"),
        (zero() | {"bf16": {"enabeld": True}}, "Did you mean 'enabled'"),
        (zero() | {"a_later_feature": ON}, "a_later_feature"),
        (zero(0, offload_optimizer={"device": "cpu"}), "offload_optimizer: Only sharded"),
        (zero(offload_param={"device": "cpu"}), "offload_param: Only fsdp"),
        (zero(3, offload_param={"device": "nvme"}), "NVMe"),
        (zero(3, zero_quantized_weights=True), "zero_quantized_weights"),
        (fsdp(fsdp_ignored_modules="head"), "fsdp_ignored_modules"),
        (fsdp(fsdp_sharding_strategy="HYBRID_SHARD_ZERO2"), "fsdp_sharding_strategy"),
    ],
)
def test_a_key_that_is_not_carried_over_is_named(values, key):
    assert key in read(values)[1]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (zero(4), "zero_optimization.stage"),
        (zero("auto"), "engine.name=zero3"),
        ({"fp16": ON, "bf16": ON}, "both enabled"),
        ({"distributed_type": "MEGATRON_LM"}, "pipeline"),
        ({"distributed_type": "MULTI_GPU", "mixed_precision": "fp8"}, "Use bf16"),
        (fsdp(fsdp_sharding_strategy="FULL_SHRAD"), "fsdp_sharding_strategy.*FULL_SHARD"),
        (
            {"distributed_type": "DEEPSPEED", "deepspeed_config": {"deepspeed_config_file": "no.json"}},
            "no.json",
        ),
    ],
)
def test_a_setting_that_cannot_translate_is_refused(values, message):
    with pytest.raises(ConfigError, match=message):
        engine_block(values)
