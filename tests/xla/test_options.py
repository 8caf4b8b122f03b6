"""What `xla_fsdp` refuses before it touches a device. These run without torch_xla too."""

import sys

import pytest

import shardwise
from shardwise.engines.errors import ConfigError


@pytest.mark.parametrize(
    "option",
    [
        *({"precision": "fp16"}, {"compile": True}, {"bucket_mb": 5}, {"reduce_dtype": "bf16"}),
        *({"device": "cuda"}, {"cpu_offload": True}, {"sharding": "hybrid"}, {"forward_prefetch": True}),
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_without_meaning_is_refused_by_name(option):
    with pytest.raises(ConfigError, match=f"Option '{next(iter(option))}'.*'xla_fsdp'"):
        shardwise.create_engine("xla_fsdp", **option)


def test_without_torch_xla_a_config_is_read_and_starting_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_xla", None)
    engine = shardwise.from_config({"engine": {"name": "xla_fsdp", "min_num_params": 1e7}})
    assert engine.options.min_num_params == 10**7
    with pytest.raises(shardwise.ShardwiseError, match=r'pip install "shardwise\[xla\]"'):
        engine.device  # noqa: B018


def test_several_ranks_are_refused(ranks):
    def script():
        with pytest.raises(shardwise.ShardwiseError) as refused:
            shardwise.create_engine("xla_fsdp").device  # noqa: B018
        return str(refused.value)

    assert all("one process drives all devices" in message for message in ranks(2).run(script))
