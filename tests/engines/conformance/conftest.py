"""The conformance suite: every test here runs under every data-parallel engine.

Of the two CPU clusters each case takes one, so that a test's engines take turns on them. `--half=second` takes the
other, and a test marked `only_on(...)` runs on each of the clusters that it names.
"""

import re
import zlib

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


def pytest_configure(config):
    config.addinivalue_line("markers", "only_on(*ids): the conformance clusters that this test runs on")


@pytest.hookimpl(trylast=True)  # after `-k`, so that a case which is asked for by its cluster runs
def pytest_collection_modifyitems(config, items):
    ids = {id(cluster.values[0]): cluster.id for cluster in CLUSTERS}
    twins, left_out = {}, set()
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if (cluster := ids.get(id(parameters.get("cluster")))) is None:
            continue
        if marker := item.get_closest_marker("only_on"):
            left_out |= set() if cluster in marker.args else {item}
        elif cluster in ("2-network", "3-shared"):
            twins.setdefault((item.nodeid.replace(cluster, "", 1), parameters["name"]), []).append(item)
    half = config.getoption("--half")
    for (case, name), pair in twins.items():
        if len(pair) == 2 and half != "both":
            turn = zlib.crc32(re.sub(rf"\b{name}\b", "", case).encode()) + (
                ENGINES.index(name) if name in ENGINES else 0
            )
            left_out.add(pair[(turn + (half == "second")) % 2])
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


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
