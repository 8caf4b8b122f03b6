import pytest
import torch

from tests.engines.conformance.conftest import StrictPool

_needs_cuda = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]


@pytest.fixture(params=["gloo", "strict", pytest.param("cuda", marks=_needs_cuda)])
def backend(request, ranks):
    """Gives a pool of so many ranks, and the options that put an engine on it."""

    def pool(size):
        if request.param != "cuda":
            return StrictPool(ranks(size)) if request.param == "strict" else ranks(size), {}
        if size <= torch.cuda.device_count():
            return ranks(size, "nccl"), {"device": "cuda"}
        return ranks(size), {"device": "cuda:0"}

    return pool
