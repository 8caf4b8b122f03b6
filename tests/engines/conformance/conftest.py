"""The conformance suite: every test here runs under every data-parallel engine.

Of the two CPU clusters each case takes one, so that a test's engines take turns on them. `--half=second` takes the
other, and a test marked `only_on(...)` runs on each of the clusters that it names. A third cluster is a strict stand-in
for NCCL, which gets the most telling tests, or with `-k 3-strict` all.
"""

import re
import zlib

import pytest
import torch

from tests.engines.conformance.harness import ENGINES, Cluster
from tests.gpu_run import MOST_TELLING
from tests.ranks import NCCL_RANKS
from tests.strict_nccl import strict_nccl

_needs_cuda = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]

CLUSTERS = [
    pytest.param((2, "gloo", {"transport": "network"}), id="2-network"),
    pytest.param((3, "gloo", {"transport": "auto"}), id="3-shared"),
    pytest.param((3, "strict", {}), id="3-strict"),
    pytest.param((NCCL_RANKS, "nccl", {"device": "cuda"}), id="nccl", marks=_needs_cuda),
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
        elif cluster == "3-strict":
            # The stand-in keeps copies of what is in flight, so memory means nothing there.
            is_wanted = item.originalname in MOST_TELLING or cluster in config.getoption("keyword")
            left_out |= set() if is_wanted and item.path.name != "test_memory.py" else {item}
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


class StrictPool:
    """The same ranks, with each job under the stand-in."""

    def __init__(self, pool):
        self.size, self._pool = pool.size, pool

    def run(self, function, *args, **kwargs):
        def job(*args, **kwargs):
            with strict_nccl():
                return function(*args, **kwargs)

        return self._pool.run(job, *args, **kwargs)


@pytest.fixture(params=ENGINES)
def name(request):
    return request.param


@pytest.fixture(params=CLUSTERS)
def cluster(request, ranks, name):
    size, backend, options = request.param
    return Cluster(StrictPool(ranks(size)) if backend == "strict" else ranks(size, backend), name, options)


@pytest.fixture
def several(cluster):
    """A cluster for claims about ranks that differ."""
    assert cluster.size > 1
    return cluster
