import pytest
import torch

from tests.engines.conformance.conftest import StrictPool

_needs_cuda = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=_needs_cuda)])
def backend(request, ranks):
    """Gives a pool of so many ranks, and the options that put an engine on it. Two CPU ranks stand in for NCCL."""

    def pool(size):
        if request.param == "cpu":
            return StrictPool(ranks(size)) if size == 2 else ranks(size), {}
        if size <= torch.cuda.device_count():
            return ranks(size, "nccl"), {"device": "cuda"}
        return ranks(size), {"device": "cuda:0"}

    return pool
