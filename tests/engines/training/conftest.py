import pytest

from tests.engines.conformance.harness import ENGINES, Cluster


@pytest.fixture
def on(ranks):
    """`on("oss", 3)` is a cluster of three ranks under that engine."""
    return lambda name, size=2, **options: Cluster(ranks(size), name, options)


@pytest.fixture(params=ENGINES)
def cluster(request, on):
    return on(request.param, 3 if request.param in ("ddp", "sharded_ddp") else 2)
