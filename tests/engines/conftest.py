import sys

import pytest


@pytest.fixture(autouse=True)
def _plain_torch():
    """Fails in the test that spoils the reference, and not in whichever one a worker happens to run later."""
    yield
    assert "torch_xla" not in sys.modules, (
        "torch_xla has replaced nn.GRU and clip_grad_norm_ in this process, so the reference is not plain PyTorch. "
        "Set USE_TORCH_XLA=0, or accelerate imports it for transformers."
    )
