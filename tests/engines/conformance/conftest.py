"""The conformance suite: every test here runs under every data-parallel engine, on every kind of cluster."""

import pytest
import torch

from tests.engines.conformance.harness import ENGINES, Cluster

_needs_cuda = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]

CLUSTERS = [
    pytest.param((2, "gloo", {"transport": "network"}), id="2-network"),
    pytest.param((3, "gloo", {"transport": "auto"}), id="3-shared"),
    pytest.param((torch.cuda.device_count(), "nccl", {"device": "cuda"}), id="nccl", marks=_needs_cuda),
    pytest.param((2, "gloo", {"device": "cuda:0"}), id="2-on-one-gpu", marks=_needs_cuda),
]


@pytest.fixture(params=ENGINES)
def name(request):
    return request.param


@pytest.fixture(params=CLUSTERS)
def cluster(request, ranks, name):
    size, backend, options = request.param
    return Cluster(ranks(size, backend), name, options)


@pytest.fixture
def several(cluster):
    """A cluster for claims about ranks that differ."""
    if cluster.size == 1:
        pytest.skip("needs two GPUs")
    return cluster
