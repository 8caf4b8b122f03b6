import pytest
import torch

from tests.engines.conformance.harness import Cluster

_GPUS = torch.cuda.device_count()


@pytest.fixture(
    params=[
        pytest.param((2, "gloo", {}), id="2-stages"),
        pytest.param((3, "gloo", {}), id="3-stages"),
        pytest.param(
            (2, "nccl", {"device": "cuda"}),
            id="nccl",
            marks=[pytest.mark.gpu, pytest.mark.skipif(_GPUS < 1, reason="needs CUDA")],
        ),
        pytest.param(
            (2, "gloo", {"device": "cuda:0"}),
            id="2-on-one-gpu",
            marks=[pytest.mark.gpu, pytest.mark.skipif(_GPUS < 1, reason="needs CUDA")],
        ),
    ]
)
def pipe(request, ranks):
    size, backend, options = request.param
    return Cluster(ranks(size, backend), "pipeline", options)
