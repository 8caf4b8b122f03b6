import pytest

from tests.engines.conformance.harness import Cluster
from tests.engines.data.conftest import three, two  # noqa: F401


@pytest.fixture
def sharded(ranks):
    return Cluster(ranks(2), "fsdp", {})
