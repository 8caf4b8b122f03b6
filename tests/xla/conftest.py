"""Four virtual CPU devices. Nothing here imports torch_xla before a test runs."""

import os

import pytest

DEVICES = 4


@pytest.fixture(autouse=True, scope="package")
def _virtual_devices():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PJRT_DEVICE", "CPU")
        patch.setenv("CPU_NUM_DEVICES", str(DEVICES))
        patch.setenv("TPU_SKIP_MDS_QUERY", "1")
        # Lightning asks for the TPU's type before it counts the chips, of which there are none.
        patch.setenv("TPU_ACCELERATOR_TYPE", "v4-8")
        patch.setenv("TF_CPP_MIN_LOG_LEVEL", os.environ.get("TF_CPP_MIN_LOG_LEVEL", "2"))
        yield


def held_by_each_device(tensor):
    """The elements that each device really has in memory."""
    import torch_xla
    from torch_xla.distributed.spmd import XLAShardedTensor

    torch_xla.sync(wait=True)
    return [shard.data.numel() for shard in XLAShardedTensor(tensor.detach()).local_shards]


def assert_sharded(tensor):
    longest = max(tensor.shape)
    assert held_by_each_device(tensor) == [tensor.numel() // longest * -(-longest // DEVICES)] * DEVICES


def compilations():
    from torch_xla.debug import metrics

    return (metrics.metric_data("CompileTime") or [0])[0]
