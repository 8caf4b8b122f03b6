import pytest

from tests.engines.conformance.harness import Cluster


@pytest.fixture
def three(ranks):
    return Cluster(ranks(3), "ddp", {})


@pytest.fixture
def two(ranks):
    return Cluster(ranks(2), "ddp", {})


@pytest.fixture
def sharded(ranks):
    return Cluster(ranks(2), "fsdp", {})
