"""Loaders are written once for all engines, so these tests take one. The conformance suite takes the others."""

import pytest

from tests.engines.conformance.harness import Cluster


@pytest.fixture
def two(ranks):
    return Cluster(ranks(2), "ddp", {})


@pytest.fixture
def three(ranks):
    return Cluster(ranks(3), "ddp", {})
